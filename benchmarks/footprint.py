"""The time of a call at growing capacities, memory overhead and leaks, and the wait for a first batch."""

import ctypes
import gc
import statistics
import subprocess
import sys
import time
from functools import partial
from itertools import islice

import psutil
import torch
from tensordict import TensorDict

import fastrl_buffers as fb

from .harness import Table, race
from .rows import BATCH, make_rows

FIRST_BATCH = """
import fastrl_buffers as fb
steps = fb.StepMerger(fb.GymStepper("CartPole-v1", num_envs=8, seed=0))
next(fb.ExperienceReplay(steps, fb.ReplayBuffer(1_000_000, sampler=fb.Prioritized()), 256))
"""


def resident() -> int:
    """The memory in use. It leaves out the pages of files, such as libraries, which the system may drop at any time.

    Freed memory goes back to the system first, or a buffer that reuses it would seem to take none.
    """
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def full_buffer(capacity: int, rows: TensorDict, sampler: fb.Prioritized | None = None) -> fb.ReplayBuffer:
    buffer = fb.ReplayBuffer(capacity, sampler=sampler, seed=0)
    while len(buffer) < capacity:
        buffer.add(rows)
    return buffer


def prioritized_round(buffer: fb.ReplayBuffer, rows: TensorDict, error: torch.Tensor) -> None:
    buffer.add(rows)
    buffer.update_priority(buffer.sample(BATCH)["index"], error)


def scaling(rows: TensorDict) -> None:
    few, error, jobs = rows[:16], torch.rand(BATCH), {}
    capacities = (100_000, 1_000_000, 10_000_000)
    for capacity in capacities:
        plain, prioritized = full_buffer(capacity, rows), full_buffer(capacity, rows, fb.Prioritized())
        jobs[f"add {capacity}"] = partial(plain.add, few)
        jobs[f"sample {capacity}"] = partial(plain.sample, BATCH)
        jobs[f"both {capacity}"] = partial(prioritized_round, prioritized, few, error)
    times = race(jobs)
    table = Table(
        "Microseconds a call, by capacity", ("rows", "add 16", "sample 256", "prioritized add, sample, update")
    )
    for capacity in capacities:
        table.row(f"{capacity:,}", *(f"{times[f'{job} {capacity}']:.1f}" for job in ("add", "sample", "both")))


def overhead(rows: TensorDict) -> float:
    """Returns the resident bytes of a full uniform buffer, over the bytes of its rows."""
    full_buffer(1000, rows).sample(BATCH)
    before = resident()
    buffer = full_buffer(1_000_000, rows)
    buffer.sample(BATCH)
    return (resident() - before) / (len(buffer) * rows.bytes() / len(rows))


def growth() -> float:
    """Returns the megabytes gained over a million steps through the whole graph, once its buffer is full."""
    steps = fb.StepMerger(fb.EpisodeStats(fb.GymStepper("CartPole-v1", num_envs=8, seed=0)))
    rollouts = fb.AdvantageBuffer(steps, lambda obs: obs[:, 0], size=1000)
    buffer = fb.ReplayBuffer(50_000, sampler=fb.Prioritized())
    with fb.ExperienceReplay(rollouts, buffer, BATCH, steps_per_batch=100) as batches:
        sizes = []
        for count in (1_000, 10_000):
            for batch in islice(batches, count):
                buffer.update_priority(batch["index"], batch["advantage"])
            sizes.append(resident())
        return (sizes[1] - sizes[0]) / 1e6


def start_up() -> float:
    """Returns the seconds to import this library and draw a batch, beyond importing torch and tensordict."""

    def seconds(code: str) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", code], check=True)
        return time.perf_counter() - start

    seconds(FIRST_BATCH)  # Warms numba's cache.
    return statistics.median(seconds(FIRST_BATCH) - seconds("import torch, tensordict") for _ in range(5))


def main() -> None:
    rows = TensorDict(make_rows(50_000), [50_000])
    table = Table("Footprint", ("measure", "result", "ceiling"))
    ratio, gained, wait = overhead(rows), growth(), start_up()
    table.row("a full uniform buffer, over its rows' bytes", f"{ratio:.2f}×", Table.verdict("1.1×", ratio <= 1.1))
    table.row("memory gained over a million steps", f"{gained:.1f} MB", Table.verdict("5 MB", gained < 5))
    table.row(
        "import and first batch, beyond torch and tensordict", f"{wait:.2f} s", Table.verdict("1.75 s", wait < 1.75)
    )
    scaling(rows)
