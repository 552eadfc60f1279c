"""Which process an object is used in, so that its copies in other processes draw numbers of their own."""

import os

import numpy as np
from torch.utils.data import get_worker_info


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
