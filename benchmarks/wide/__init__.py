"""Times many small jobs through the public API, each beside a peer or a plain loop.

`python -m benchmarks.wide NAME ...` runs the jobs whose names begin so.
"""

import gc
import statistics
from collections.abc import Sequence

from ..harness import Table
from . import adding, files, graphs, replay, stages, start, steppers  # noqa: F401 - They register their jobs.
from .timing import CLEANUP, JOBS, SLOW, measure

FLOORS = {
    "add1_one": 1,
    "add_numpy_16": 1.5,
    "loop_vs_sb3_merge_1": 1,
    "loop_vs_sb3_merge_8": 0.9,
    "normalizer_call_8": 1,
    "normalizer_update_8": 1,
    "hindsight_1000_10000": 1,
    "hindsight_1000_200000": 1,
    "read_d4rl_1000000_1000": 0.3,
    "start_cold_readme": 0.12,
}
MEAN_FLOOR, WORST_FLOOR = 0.8, 0.12
NEVER_THE_WORST = ("start_", "checkpoint_", "add1_tensordict")  # Their time is numba's, the disk's and tensordict's.


def main(prefixes: Sequence[str] = ()) -> None:
    names = [name for name in JOBS if (name.startswith(tuple(prefixes)) if prefixes else name not in SLOW)]
    table = Table("Microseconds of CPU time a call", ("job", "ours", "peer", "our speed", "floor"))
    gc.freeze()  # Otherwise a full collection of the imports' objects lands in one side's round.
    ratios = {}
    for name in names:
        with CLEANUP:
            ratios[name], ours, peer = measure(*JOBS[name]())
        verdict = Table.verdict(f"{FLOORS[name]}×", ratios[name] >= FLOORS[name]) if name in FLOORS else ""
        table.row(name, f"{ours * 1e6:,.1f}", f"{peer * 1e6:,.1f}", f"{ratios[name]:.2f}×", verdict)
    gc.unfreeze()
    if not prefixes:
        mean = statistics.geometric_mean(ratios.values())
        worst = min((name for name in names if not name.startswith(NEVER_THE_WORST)), key=ratios.__getitem__)
        table.row("the geometric mean", "", "", f"{mean:.2f}×", Table.verdict(f"{MEAN_FLOOR}×", mean >= MEAN_FLOOR))
        verdict = Table.verdict(f"{WORST_FLOOR}×", ratios[worst] >= WORST_FLOOR)
        table.row(f"the worst, {worst}", "", "", f"{ratios[worst]:.2f}×", verdict)
