"""Sequences from a larger buffer, and memory-mapped storage."""

import tempfile
from functools import partial

import fastrl_buffers as fb

from .harness import Table, race
from .peers.buffers import our_sequences
from .rows import BATCH, CAPACITY, check_sample, episodes, filled, make_rows


def main() -> None:
    rows = episodes(CAPACITY)
    times = race({"1M": our_sequences(CAPACITY, rows), "10M": our_sequences(10 * CAPACITY, rows)})
    table = Table("Microseconds a call", ("job", "us", "against", "ratio", "target"))
    table.compare("add 1 row, sample 16×64 from 10M rows", times["10M"], "us at 1M", times["1M"])

    plain = make_rows(CAPACITY)
    with tempfile.TemporaryDirectory() as folder, fb.ReplayBuffer(CAPACITY, memmap_dir=folder, seed=0) as mapped:
        mapped.add(plain)
        jobs = {"memmap": partial(mapped.sample, BATCH), "RAM": partial(filled(plain).sample, BATCH)}
        assert (check_sample(plain, jobs["memmap"]()) == check_sample(plain, jobs["RAM"]())).all()
        times = race(jobs)
    table.compare("sample 256 from warm files", times["memmap"], "us in RAM", times["RAM"], at_least=1 / 1.5)
