"""Sequences from a larger buffer, memory-mapped storage, and a second thread."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import fastrl_buffers as fb

from .harness import Table, race
from .peers.buffers import our_sequences
from .rows import BATCH, CAPACITY, check_sample, episodes, filled, make_rows


def on_threads(count: int, job: Callable[[], Any]) -> Any:
    torch.set_num_threads(count)
    try:
        return job()
    finally:
        torch.set_num_threads(1)


def threads(table: Table) -> None:
    pixels = fb.ReplayBuffer(20_000, seed=0)
    pixels.add({key: torch.randint(256, (20_000, 4, 84, 84), dtype=torch.uint8) for key in ("obs", "next_obs")})
    assert (on_threads(2, lambda: pixels[:512]) == pixels[:512]).all()
    wide = partial(fb.gae, *torch.randn(3, 128, 32_768), *(torch.rand(2, 128, 32_768) < 0.01))
    assert all(map(torch.equal, on_threads(2, wide), wide()))
    jobs = {"sample 512 stacks of 4×84×84": partial(pixels.sample, 512), "gae 128×32768": wide}
    for name, job in jobs.items():
        times = race({str(count): partial(on_threads, count, job) for count in (2, 1)})
        table.compare(f"{name}, on two threads", times["2"], "one", times["1"])


def main() -> None:
    rows = episodes(CAPACITY)
    times = race({"1M": our_sequences(CAPACITY, rows), "10M": our_sequences(10 * CAPACITY, rows)})
    table = Table("Microseconds a call", ("job", "us", "against", "ratio", "floor"))
    table.compare("add 1 row, sample 16×64 from 10M rows", times["10M"], "us at 1M", times["1M"])

    plain = make_rows(CAPACITY)
    with tempfile.TemporaryDirectory() as folder, fb.ReplayBuffer(CAPACITY, memmap_dir=folder, seed=0) as mapped:
        mapped.add(plain)
        jobs = {"memmap": partial(mapped.sample, BATCH), "RAM": partial(filled(plain).sample, BATCH)}
        assert (check_sample(plain, jobs["memmap"]()) == check_sample(plain, jobs["RAM"]())).all()
        times = race(jobs)
    table.compare("sample 256 from warm files", times["memmap"], "us in RAM", times["RAM"], floor=0.5)
    threads(table)
