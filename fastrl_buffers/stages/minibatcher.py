"""Minibatcher: shuffled epochs over each rollout."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from ..core.checks import check_int
from ..core.layout import Key, Layout, Rows, leaves_and_count, to_tensordict
from ..core.pipe import State
from ..core.seeding import Stream, seeded_generator
from ..core.settings import Setting
from ..core.steps import OrderedPipe, StepReader, marks_of
from ..kernels.lanes import cut_sequences
from ..storage.table import new_table
from ..storage.windows import read_windows, real_steps
from ..system import processes
from ..system.processes import LoaderWorker


class _Item:
    """One item of the source, as the entries (rows, or sequences of `length`) that batches are made of."""

    def __init__(self, rows: Rows, length: int | None, hidden: tuple[str, ...]) -> None:
        self.hidden = hidden
        self._table = new_table(rows.layout, rows.count)
        self._table.append(rows)
        self._part = rows.layout.select(key for key in rows.layout.keys if key not in hidden)
        self._sequences = None if length is None else cut_sequences(marks_of(rows), length)
        self.entries = rows.count if self._sequences is None else len(self._sequences[1])

    @cached_property
    def leaves(self) -> dict[Key, Any]:
        """For a state. They are copies, since the source may use its tensors again."""
        return self._table.read(np.arange(self._table.capacity))

    def batch(self, chosen: np.ndarray) -> TensorDictBase:
        device = self._part.target
        if self._sequences is None:
            return to_tensordict(self._table.read(chosen, self._part), chosen.shape, device)
        rows, span = (column[chosen] for column in self._sequences)
        return to_tensordict(
            read_windows(self._table, rows, real_steps(span, rows.shape[1]), self._part), rows.shape, device
        )


def _rows_only(item: Any) -> Any:
    if isinstance(item, TensorDictBase) and item.ndim == 2 and "mask" in item:
        raise ValueError(
            f"Minibatcher takes items with one batch dimension, but got the sequences {list(item.shape)}. For batches "
            "of unrolls, drop it and give the Unroller a batch_size. For epochs over sequences, drop the Unroller "
            "and give the Minibatcher a sequence_length"
        )
    return item


class Minibatcher(OrderedPipe):
    """Gives every row of each item once per epoch, shuffled. An epoch's last batch may be short.

    With `sequence_length`, batches are `[batch_size, sequence_length]`. Sequences are cut per lane, stop
    at episode ends and breaks, and are right-padded under `mask` with their last step and reward 0.
    """

    _fb_shown = ("_batch_size", "_epochs", "_sequence_length")

    def __init__(
        self,
        source: Iterable[Any],
        batch_size: int,
        *,
        epochs: int = 1,
        sequence_length: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(source)
        self._batch_size, self._epochs = check_int("batch_size", batch_size), check_int("epochs", epochs)
        self._sequence_length = None if sequence_length is None else check_int("sequence_length", sequence_length)
        self._rng, self._seed = seeded_generator(seed, Stream.MINIBATCHES), seed
        self._reader = StepReader(
            "Minibatcher with sequence_length",
            needs=("reward",),
            writes=("mask",),
            unmerged="remove the StepMerger or sequence_length",
        )
        self._item: _Item | None = None
        self._order = np.empty(0, np.int64)  # The entries that this epoch has still to give.
        self._epochs_left = 0

    def _set_epochs(self, epochs: int) -> None:
        before, self._epochs = self._epochs, check_int("epochs", epochs)
        self._epochs_left = min(self._epochs_left, max(0, self._epochs_left + self._epochs - before))

    batch_size = Setting("_batch_size", check_int)
    epochs = Setting("_epochs", assign=_set_epochs)
    sequence_length = Setting("_sequence_length")
    seed = Setting("_seed")

    def _fb_settings(self) -> dict[str, Any]:
        return {"batch_size": self._batch_size, "epochs": self._epochs, "sequence_length": self._sequence_length}

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        """Workers shuffle alike, so that they can share out the batches of one item."""
        processes.branch(self._rng, worker.epoch_seed)

    def next(self) -> TensorDictBase:
        if not len(self._order):
            if self._item is None or not self._epochs_left:
                self._item = None  # Its memory is free while the next rollout is gathered.
                self._item, self._epochs_left = self._pull(), self._epochs
            self._order, self._epochs_left = self._rng.permutation(self._item.entries), self._epochs_left - 1
        assert self._item is not None
        batch = self._item.batch(self._order[: self._batch_size])
        self._order = self._order[self._batch_size :]
        return batch

    def _pull(self) -> _Item:
        if self._sequence_length is not None:
            return _Item(self._reader.pull(self.source)[1], self._sequence_length, self._reader.supplied)
        count = 0
        while not count:
            leaves, count = leaves_and_count(_rows_only(next(self.source)))
        return _Item(Layout.of(leaves).check(leaves, count), None, ())

    def get_state(self) -> State:
        return super().get_state() | {
            "rng": self._rng.bit_generator.state,
            "item": self._item and (self._item.leaves, self._item.hidden),
            "order": self._order,
            "epochs_left": self._epochs_left,
        }

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._item, self._order = None, self._order[:0]
        if initial_state:
            self._rng.bit_generator.state = initial_state["rng"]
            if initial_state["item"]:
                leaves, hidden = initial_state["item"]
                self._item = _Item(Layout.of(leaves).check(*leaves_and_count(leaves)), self._sequence_length, hidden)
            self._order, self._epochs_left = initial_state["order"], initial_state["epochs_left"]
