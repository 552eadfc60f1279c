"""Sequences and memory-mapped storage."""

import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchrl.data as rl
from tensordict import TensorDict

import fastrl_buffers as fb

from .harness import Table, race
from .peers import BATCH, CAPACITY, check_sample, filled, make_rows

EPISODE, LENGTH, SEQUENCES = 1000, 64, 16


def episodes(count: int) -> TensorDict:
    """Episodes of one lane, whose reward is the step's number."""
    rows, step = TensorDict(make_rows(count), [count]), torch.arange(count) % EPISODE
    ids = {"env_id": 0 * step, "episode_id": torch.arange(count) // EPISODE, "step_id": step}
    return rows.update(ids | {"reward": step.float(), "terminated": step == EPISODE - 1})


def add_and_sample(add: Callable[[Any], Any], sample: Callable[[], Any]) -> Callable[[], Any]:
    steps = itertools.cycle(episodes(EPISODE).split(1))

    def job() -> Any:
        add(next(steps))
        return sample()

    for _ in range(20):
        assert (job()["reward"].view(SEQUENCES, LENGTH).diff() == 1).all()
    return job


def our_sequences(capacity: int, rows: TensorDict) -> Callable[[], Any]:
    buffer = fb.ReplayBuffer(capacity, unit=fb.Sequences(LENGTH), seed=0)
    while len(buffer) < capacity:
        buffer.add(rows)
    return add_and_sample(buffer.add, partial(buffer.sample, SEQUENCES))


def their_sequences(rows: TensorDict, **episodes_by: str) -> Callable[[], Any]:
    sampler = rl.SliceSampler(slice_len=LENGTH, truncated_key=None, **episodes_by)
    buffer = rl.TensorDictReplayBuffer(storage=rl.LazyTensorStorage(CAPACITY), sampler=sampler)
    buffer.extend(rows)
    return add_and_sample(buffer.extend, partial(buffer.sample, SEQUENCES * LENGTH))


def main() -> None:
    rows = episodes(CAPACITY)
    times = race(
        {
            "us": our_sequences(CAPACITY, rows),
            "10M": our_sequences(10 * CAPACITY, rows),
            "by flag": their_sequences(rows, end_key="terminated"),
            "by id": their_sequences(rows, traj_key="episode_id"),
        }
    )
    table = Table("Microseconds a call", ("job", "us", "against", "ratio", "target"))
    for way in ("by flag", "by id"):
        table.compare("add 1 row, sample 16×64", times["us"], f"TorchRL's SliceSampler {way}", times[way], at_least=30)
    table.compare("the same at 10M rows", times["10M"], "us at 1M", times["us"])

    plain = make_rows(CAPACITY)
    with tempfile.TemporaryDirectory() as folder, fb.ReplayBuffer(CAPACITY, memmap_dir=folder, seed=0) as mapped:
        mapped.add(plain)
        jobs = {"memmap": partial(mapped.sample, BATCH), "RAM": partial(filled(plain).sample, BATCH)}
        assert (check_sample(plain, jobs["memmap"]()) == check_sample(plain, jobs["RAM"]())).all()
        times = race(jobs)
    table.compare("sample 256 from warm files", times["memmap"], "us in RAM", times["RAM"], at_least=1 / 1.5)
