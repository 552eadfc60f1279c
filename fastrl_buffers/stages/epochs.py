"""Epochs: a source that goes through a buffer's eligible starts, each once an epoch."""

import secrets
from collections.abc import Iterable
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from ..core.checks import check_bool, check_int
from ..core.layout import Key
from ..core.pipe import Pipe, State
from ..core.seeding import Stream, seeded_generator
from ..core.setting_property import Setting, or_none
from ..replay.lookups import Lookup, ReadsByIndex, check_chosen_keys
from ..system.processes import LoaderWorker


class Epochs(Pipe):
    """Gives each eligible start of `buffer` once an epoch, shuffled, and read through the buffer's unit.

    An epoch has the starts that were eligible when it began, less those that leave the buffer before their turn. The
    buffer's sampler is not used, and `weight` is 1. Under a DataLoader, the workers share out the batches.

    Args:
        batch_size: The size of each batch but an epoch's last.
        epochs: How many epochs there are. With None, it never ends.
        keys: The keys to read, as in `ReplayBuffer.sample`.
        drop_last: Leave out an epoch's last batch if it is smaller than the others.
        seed: The seed for shuffling. All ranks need the same one.
        rank: This process's number among `world_size`.
        world_size: How many processes share out each epoch. All get equally many starts, for which up to
            `world_size - 1` are given twice.

    `epoch` is the number of the last batch's epoch, from 0.
    """

    _fb_shown = ("buffer", "_batch_size", "_epochs")

    def __init__(
        self,
        buffer: Any,
        batch_size: int,
        *,
        epochs: int | None = 1,
        keys: Iterable[Key] | None = None,
        drop_last: bool = False,
        seed: int | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        super().__init__()
        if not isinstance(buffer, ReadsByIndex):
            raise TypeError(f"buffer must be a ReplayBuffer, a Mixer or a ShardedBuffer, not {type(buffer).__name__}")
        self.buffer = buffer
        self._batch_size = check_int("batch_size", batch_size)
        self._epochs = or_none(check_int)("epochs", epochs)
        self._keys = check_chosen_keys("keys", keys)
        self._drop_last = check_bool("drop_last", drop_last)
        self._world_size = check_int("world_size", world_size)
        self._rank = check_int("rank", rank, 0, self._world_size - 1)
        if seed is None and self._world_size > 1:
            raise ValueError(f"world_size={world_size} needs a seed, the same on all ranks, or their shares overlap")
        self._seed = seed
        self._entropy = secrets.randbits(63) if seed is None else check_int("seed", seed, 0)
        self._shuffles = 0  # The epochs that were ever begun. A restart does not repeat their orders.
        self._worker, self._workers = 0, 1
        self._fb_rewind()

    batch_size = Setting("_batch_size", check_int)
    epochs = Setting("_epochs", or_none(check_int))
    keys = Setting("_keys", check_chosen_keys)
    drop_last = Setting("_drop_last", check_bool)
    seed = Setting("_seed")
    rank = Setting("_rank")
    world_size = Setting("_world_size")

    @property
    def epoch(self) -> int:
        return max(0, self._epochs_begun - 1)

    def _fb_is_endless(self) -> bool:
        return self._epochs is None

    def _fb_rewind(self) -> None:
        self._order = np.empty(0, np.int64)  # This rank's starts in this epoch. It is replaced, and never written to.
        self._position = 0
        self._epochs_begun = 0
        self._batches = 0  # Of all workers together.

    def next(self) -> TensorDictBase:
        while True:
            starts = self._order[self._position : self._position + self._batch_size]
            if len(starts) < (self._batch_size if self._drop_last else 1):
                self._fb_begin_epoch()
                continue
            is_own = self._batches % self._workers == self._worker
            leaves = self.buffer._fb_look_up(Lookup("entries", starts, starts, self._keys)) if is_own else {}
            batch = self.buffer._fb_to_batch(leaves) if leaves else None
            self._position, self._batches = self._position + len(starts), self._batches + 1
            if batch is not None:
                return batch

    def _fb_begin_epoch(self) -> None:
        if self._epochs is not None and self._epochs_begun >= self._epochs:
            raise StopIteration
        starts = self.buffer._fb_starts()
        if not len(starts):
            raise ValueError(f"{self.buffer} has no eligible start, so Epochs has nothing to give; add rows first")
        seeded_generator(self._entropy, Stream.EPOCHS, self._shuffles).shuffle(starts)
        share = -(-len(starts) // self._world_size)
        if self._drop_last and share < self._batch_size:
            raise ValueError(
                f"drop_last leaves no batch, since batch_size={self._batch_size} is above {share} starts; lower it"
            )
        if self._world_size > 1:
            starts = np.resize(starts, share * self._world_size)[self._rank :: self._world_size].copy()
        counts = starts, 0, self._epochs_begun + 1, self._shuffles + 1
        self._order, self._position, self._epochs_begun, self._shuffles = counts

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        """Every worker shuffles alike, and reads its share of the batches."""
        if self._world_size == 1:  # The workers are new in each loop over a DataLoader, and must not repeat an order.
            self._entropy ^= worker.epoch_seed % 2**63
        if worker.shares_out:
            self._worker, self._workers = worker.number, worker.workers
        else:
            worker.warn_of_repeats("the buffer of an Epochs")

    def _fb_settings(self) -> dict[str, Any]:
        return {"batch_size": self._batch_size, "rank": self._rank, "world_size": self._world_size}

    def get_state(self) -> State:
        return super().get_state() | {
            "order": self._order,
            "position": self._position,
            "epochs_begun": self._epochs_begun,
            "batches": self._batches,
            "entropy": self._entropy,
            "shuffles": self._shuffles,
        }

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._fb_rewind()
        if initial_state:
            self._order, self._position = initial_state["order"], initial_state["position"]
            self._epochs_begun, self._batches = initial_state["epochs_begun"], initial_state["batches"]
            self._entropy, self._shuffles = initial_state["entropy"], initial_state["shuffles"]
