"""Reading Minari beside Minari itself, appending to a growing dataset, and how long a save holds up an actor."""

import multiprocessing
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import minari
import numpy as np
import torch

import fastrl_buffers as fb

from .harness import Table

ROW_BYTES, ROWS = 100_000, 20_000


def seconds(job: Any) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def compare_minari(folder: Path) -> None:
    steps = fb.GymStepper("Pendulum-v1", num_envs=50, seed=0, max_steps=500 * 200)
    root = fb.write_minari(steps, folder / "swing-v0", progress=False)
    jobs = lambda: list(fb.read_minari(root)), lambda: list(minari.MinariDataset(root / "data").iterate_episodes())
    for ours, theirs in zip(jobs[0](), jobs[1](), strict=True):
        assert np.array_equal(ours["next_obs"], theirs.observations[1:])
    rounds = [[seconds(job) for job in jobs] for _ in range(7)]
    unit, ratio = statistics.median(us for us, _ in rounds), statistics.median(them / us for us, them in rounds)
    table = Table("Milliseconds to read 500 episodes of hdf5", ("job", "ours", "peer", "ratio", "ceiling"))
    table.at_most("read_minari", 1e3 * unit, "Minari", 1e3 * unit * ratio, 1.2)


def measure_appends(folder: Path) -> None:
    """Appends to a dataset of 10 episodes and to one of 1,000 in turn. Both have grown an episode at a time."""
    frames = torch.randint(256, (30, 32, 32, 3), dtype=torch.uint8)
    episode = fb.read_arrays({"observations": {"top": frames}, "actions": torch.randn(30, 6)})

    def append(size: int) -> None:
        fb.write_lerobot(episode, folder / str(size), 30, "Reach.", append=True, video="h264", progress=False)

    for size in (10, 1000):
        for _ in range(size):
            append(size)
    rounds = [[seconds(partial(append, size)) for size in (1000, 10)] for _ in range(15)]
    assert [len(fb.read_lerobot(folder / str(size)).episodes) for size in (1000, 10)] == [1015, 25]
    unit, ratio = (
        statistics.median(late for late, _ in rounds),
        statistics.median(early / late for late, early in rounds),
    )
    table = Table("Milliseconds to append an episode to LeRobot", ("job", "ours", "beside", "ratio", "ceiling"))
    table.at_most("after 1,000 episodes", 1e3 * unit, "after 10", 1e3 * unit * ratio, 1.5)


def act(folder: Path, longest: Any, started: Any, stop: Any) -> None:
    buffer, row = fb.ReplayBuffer.attach(folder), {"obs": torch.zeros(1, ROW_BYTES, dtype=torch.uint8)}
    buffer.add(row)
    started.set()
    while not stop.wait(0.01):
        longest.value = max(longest.value, seconds(lambda: buffer.add(row)))


def measure_a_save(folder: Path) -> None:
    context = multiprocessing.get_context("spawn")
    longest, started, stop = context.Value("d"), context.Event(), context.Event()
    with fb.ReplayBuffer(ROWS, memmap_dir=folder / "replay") as buffer:
        rows = {"obs": torch.randint(256, (ROWS // 100, ROW_BYTES), dtype=torch.uint8)}
        for _ in range(100):
            buffer.add(rows)
        actor = context.Process(target=act, args=(folder / "replay", longest, started, stop))
        actor.start()
        started.wait()
        save = seconds(lambda: fb.save(buffer, folder / "saved"))
        stop.set()
        actor.join()
    table = Table("A save of 2 GB beside an actor at 100 Hz", ("save", "the actor's longest add", "ceiling"))
    table.row(f"{save:.1f} s", f"{1e3 * longest.value:.0f} ms", Table.verdict("50 ms", longest.value <= 0.05))


def main() -> None:
    for part in (compare_minari, measure_appends, measure_a_save):
        with tempfile.TemporaryDirectory() as folder:
            part(Path(folder))
