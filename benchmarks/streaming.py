"""The peak memory of writing and of reading a dataset, at one size and at ten times that."""

import multiprocessing
import resource
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

import fastrl_buffers as fb

from .harness import Table

LENGTH, SIDE, SIZES = 100, 96, (20, 200)
CEILING = 1.25  # Of the larger dataset's memory over the smaller one's.
FORMATS = {
    "LeRobot, PNG": (partial(fb.write_lerobot, fps=30, task="look"), fb.read_lerobot),
    "LeRobot, video": (partial(fb.write_lerobot, fps=30, task="look", video=True), fb.read_lerobot),
    "Minari, hdf5": (fb.write_minari, fb.read_minari),
    "Minari, arrow": (partial(fb.write_minari, data_format="arrow"), fb.read_minari),
}


def episodes(count: int) -> Iterator[dict[str, torch.Tensor]]:
    """Yields episodes whose frames are noise, which no format can compress."""
    for _ in range(count):
        seen, last = (
            torch.randint(256, (LENGTH + 1, SIDE, SIDE, 3), dtype=torch.uint8),
            torch.arange(LENGTH) == LENGTH - 1,
        )
        outcome = {"reward": last.float(), "terminated": last, "truncated": last}
        yield {"obs": seen[:-1], "next_obs": seen[1:], "action": torch.randn(LENGTH, 6)} | outcome


def peak(name: str, root: Path, count: int, writing: bool) -> float:
    """Returns the megabytes by which writing or reading raises peak memory. It must run in a new process."""
    write, read = FORMATS[name]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if writing:
        write(episodes(count), root, progress=False)
    else:
        assert sum(int(item["reward"].sum()) for item in read(root)) == count
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main() -> None:
    megabytes = [f"{count * LENGTH * SIDE**2 * 3 / 2**20:.0f} MB of frames" for count in SIZES]
    table = Table("Rise of peak memory in MB, libraries included", ("format", "job", *megabytes, "ceiling"))
    # A fork's peak starts from what it holds, and a spawned process's from its parent's peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
        for name in FORMATS:
            with tempfile.TemporaryDirectory() as folder:
                for job in ("write", "read"):
                    small, large = (
                        pool.submit(peak, name, Path(folder, str(n)), n, job == "write").result() for n in SIZES
                    )
                    verdict = table.verdict(f"{CEILING}×", large < CEILING * small)
                    table.row(name, job, f"{small:.0f}", f"{large:.0f}", verdict)
