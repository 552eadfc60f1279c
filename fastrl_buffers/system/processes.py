"""Telling processes apart, so that an object's copies in other processes can draw and read other things."""

import multiprocessing
import os
import pickle
import secrets
from functools import cache
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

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
    shares_out: bool | None  # Whether our sources must divide their rows. None if no `as_datapipe` has said.
    filtered: bool  # Whether a `sharding_filter` divides the items.

    def refuse(self, processes: str) -> None:
        """Raises if there are several workers, for a stage whose `processes` cannot be shared among them."""
        if self.workers > 1:
            raise RuntimeError(
                f"the {self.workers} workers of a DataLoader cannot share {processes}; pass num_workers=0, and use a "
                "Prefetch to read ahead"
            )

    def takes_a_share_of(self, source: str) -> bool:
        """Whether a source with a fixed set of rows must give only this worker's. It raises if nobody has said."""
        if self.shares_out is None and self.workers > 1:
            raise RuntimeError(
                f"your own code may be sharing out {escaped(source)} among the DataLoader's {self.workers} workers; "
                "if it is, loop over pipe.as_datapipe(share_out=False), and otherwise pass share_out=True there"
            )
        return bool(self.shares_out)


_VISIT = np.dtype([(name, np.int64) for name in ("stage", "position", "pid", "number", "epoch_seed")])
_MOST_VISITS = 4096


@cache
def _table_of_visits() -> Any:
    """One table in shared memory serves all the stages of a process. Newer entries take the place of older ones."""
    return multiprocessing.RawArray("b", _MOST_VISITS * _VISIT.itemsize)


_sent_tables: WeakKeyDictionary[Any, bytes] = WeakKeyDictionary()  # By the process that is being started.
_received_table = cache(pickle.loads)


def _visits_in_new_process(stage: int, table: bytes) -> "WorkerVisits":
    return WorkerVisits(stage, _received_table(table))


class WorkerVisits:
    """Where a DataLoader's workers note that they run a copy of a stage, for its original and later workers to see."""

    def __init__(self, stage: int | None = None, table: Any = None) -> None:
        self._stage = 1 + secrets.randbits(62) if stage is None else stage
        self._table = _table_of_visits() if table is None else table

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is another stage, unless it is made for a process that is being started."""
        process = get_spawning_popen()
        if process is None:
            return WorkerVisits, ()
        if process not in _sent_tables:  # Shared memory can be sent just once, and not by the pickler of a DataPipe.
            _sent_tables[process] = bytes(ForkingPickler.dumps(_table_of_visits()))
        return _visits_in_new_process, (self._stage, _sent_tables[process])

    def note(self, worker: LoaderWorker, position: int) -> None:
        """Notes that this process goes on from `position`, the count of the items that the original has given."""
        visit = self._stage, position, os.getpid(), worker.number, worker.epoch_seed % 2**63
        np.frombuffer(self._table, _VISIT)[hash(visit) % _MOST_VISITS] = visit

    def _visits(self) -> np.ndarray:
        visits = np.frombuffer(self._table, _VISIT)
        return visits[visits["stage"] == self._stage]

    def are_under_way(self) -> bool:
        """Whether a worker that runs a copy is still alive."""
        pids = self._visits()["pid"].tolist()
        return bool(pids) and any(child.pid in pids for child in multiprocessing.active_children())

    def had_earlier_loop(self, worker: LoaderWorker, position: int) -> bool:
        """Whether the workers of an earlier loop than this one's went on from the same position."""
        visits = self._visits()
        is_earlier = (visits["epoch_seed"] != worker.epoch_seed % 2**63) | (visits["number"] == worker.number)
        return bool((is_earlier & (visits["position"] == position)).any())
