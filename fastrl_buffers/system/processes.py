"""Which process an object is used in, so that its copies in other processes draw numbers of their own."""

import os
import warnings
from typing import NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from .escaping import escaped


class Process:
    """Stands for a process. An object that refers to another than `current` was pickled, or inherited by a fork."""

    def __init__(self, lineage: tuple[int, ...]) -> None:
        self.lineage = lineage  # For each fork that led to it, which of its parent's forks that was.
        self.forks = 0


current = Process(())


def _count_fork() -> None:
    current.forks += 1


def _enter_fork() -> None:
    global current
    current = Process((*current.lineage, current.forks))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_enter_fork)


def branch(rng: np.random.Generator, *stream: int) -> None:
    """Moves the generator to a stream of its own, which follows from its state and from these numbers."""
    seeds = np.random.SeedSequence(int(rng.integers(2**62)), spawn_key=stream)
    rng.bit_generator.state = np.random.default_rng(seeds).bit_generator.state


def worker_seed() -> int | None:
    """In a DataLoader's worker, its seed: another for each worker and epoch, drawn from torch's generator."""
    worker = get_worker_info()
    return None if worker is None else worker.seed


class LoaderWorker(NamedTuple):
    """One of the worker processes of a DataLoader, each of which has a copy of the graph."""

    number: int
    workers: int
    seed: int  # Another for each worker and each epoch.
    epoch_seed: int  # The same for all workers of an epoch.
    shares_out: bool  # Whether it is for us to share out a fixed set of items: nothing else is known to.
    filtered: bool  # Whether a `sharding_filter` does.

    def refuse(self, processes: str) -> None:
        if self.workers > 1:
            raise RuntimeError(
                f"the {self.workers} workers of a DataLoader cannot share {processes}; pass num_workers=0, and use a "
                "Prefetch to read ahead"
            )

    def warn_of_repeats(self, source: str) -> None:
        if self.workers > 1 and not self.filtered:
            warnings.warn(
                f"each of the DataLoader's {self.workers} workers reads all of {escaped(source)}, so its rows "
                "repeat unless your own code shares them out; give the DataLoader pipe.as_datapipe().sharding_filter()",
                stacklevel=2,
            )
