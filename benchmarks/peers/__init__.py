"""Us beside five peers, on one thread. Results are checked before they are timed."""

from collections.abc import Iterator
from pathlib import Path

from ..harness import Jobs, Table, race
from ..rows import CAPACITY, make_rows
from . import buffers, chart, estimators, loops

PEERS = ("cpprb", "SB3", "TorchRL", "Tianshou", "flashbax")


def jobs() -> Iterator[tuple[str, Jobs, tuple[str, ...], float]]:
    """Each job's name and contestants, and our aim over the faster of the peers that it names."""
    rows = make_rows(CAPACITY)
    samples, adds = buffers.uniform(rows)
    yield "sample 256", samples, ("cpprb",), 4
    yield "add 16 rows", adds, ("SB3",), 1.5
    yield "prioritized sample and update, 256", buffers.prioritized(rows), ("cpprb",), 6
    for steps, lanes, aim in ((2048, 1, 50), (128, 8, 25), (128, 4096, 2)):
        yield f"gae {steps}×{lanes}", estimators.advantages(steps, lanes), ("SB3", "TorchRL"), aim
    yield "step, 3-step replay, sample 256; 1 env", loops.loop(1), ("SB3",), 3
    yield "step, 3-step replay, sample 256; 8 envs", loops.loop(8), ("SB3",), 2.5
    within, across = buffers.sequences()
    yield "add 1 row, sample 16×64 within episodes", within, ("TorchRL",), 60
    yield "add 1 row, sample 16×64 across episodes", across, ("flashbax",), 1
    yield "PPO's rollout of 128×8, GAE, minibatches", loops.on_policy(), ("SB3",), 2


def main() -> None:
    table = Table("Microseconds a call", ("job", "limit", "us", *PEERS, "over the fastest", "over the named", "aim"))
    results = {}
    for job, contestants, named, aim in jobs():
        times = results[job] = race(contestants)
        best, rival = (
            min((name for name in names if name in times), key=times.__getitem__) for names in (PEERS, named)
        )
        cells = (
            f"{times[name]:,.{int(times[name] < 100)}f}" if name in times else "" for name in ("limit", "us", *PEERS)
        )
        lead, ratio = times[best] / times["us"], times[rival] / times["us"]
        table.row(
            job, *cells, f"{lead:.2f}×", f"{ratio:.2f}× {rival}", Table.verdict(f"{aim}×", ratio >= aim and lead >= 1)
        )
    chart.draw(results, PEERS, Path(__file__).parents[2] / "docs" / "peers.png")
