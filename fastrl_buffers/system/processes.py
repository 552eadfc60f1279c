"""Telling processes apart, so that an object's copies in other processes can draw different random numbers."""

import os
import warnings
from typing import NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from .escaping import escaped


class Process:
    """The identity of a process. An object that remembers any but `current` was unpickled, or inherited by a fork."""

    def __init__(self, lineage: tuple[int, ...]) -> None:
        self.lineage = lineage  # For each fork that led to this process, its number among its parent's forks.
        self.forks = 0  # How often this process has forked.


current = Process(())


def _count_fork() -> None:
    current.forks += 1


def _enter_fork() -> None:
    global current
    current = Process((*current.lineage, current.forks))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_enter_fork)


def branch(rng: np.random.Generator, *stream: int) -> None:
    """Reseeds the generator in place, from its current state and the numbers in `stream`."""
    seeds = np.random.SeedSequence(int(rng.integers(2**62)), spawn_key=stream)
    rng.bit_generator.state = np.random.default_rng(seeds).bit_generator.state


def worker_seed() -> int | None:
    """Returns the seed of this DataLoader worker, or None outside one. torch draws one for each worker and epoch."""
    worker = get_worker_info()
    return None if worker is None else worker.seed


class LoaderWorker(NamedTuple):
    """One of the worker processes of a DataLoader, each of which has a copy of the graph."""

    number: int  # This worker's index, from 0.
    workers: int  # How many workers the DataLoader has.
    seed: int  # Different for each worker and each epoch.
    epoch_seed: int  # The same for all workers of an epoch.
    shares_out: bool  # Whether our sources must divide a fixed set of items among the workers, as nothing else does.
    filtered: bool  # Whether a `sharding_filter` divides the items.

    def refuse(self, processes: str) -> None:
        """Raises if there are several workers, for a stage whose `processes` cannot be shared among them."""
        if self.workers > 1:
            raise RuntimeError(
                f"the {self.workers} workers of a DataLoader cannot share {processes}; pass num_workers=0, and use a "
                "Prefetch to read ahead"
            )

    def warn_of_repeats(self, source: str) -> None:
        """Warns if several workers will each yield all the rows of `source`."""
        if self.workers > 1 and not self.filtered:
            warnings.warn(
                f"each of the DataLoader's {self.workers} workers reads all of {escaped(source)}, so its rows "
                "repeat unless your own code shares them out; give the DataLoader pipe.as_datapipe().sharding_filter()",
                stacklevel=2,
            )
