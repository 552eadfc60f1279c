"""Minibatcher: cuts each rollout into shuffled minibatches, for several epochs."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_int, check_keys
from ..core.layout import Key, Layout, Rows, keys_under, leaves_and_count, to_tensordict
from ..core.pipe import State, pull
from ..core.seeding import Stream, seeded_generator
from ..core.setting_property import Setting, or_none
from ..core.steps import MARKS, OrderedPipe, StepReader, marks_of
from ..kernels.lanes import cut_sequences
from ..storage.factory import table_of_rows
from ..storage.windows import read_windows, real_steps
from ..system import processes
from ..system.processes import LoaderWorker


class _Rollout:
    """One item of the source, from which minibatches are read. It is copied, unless it is ours to keep.

    Its entries are its rows, or with `length` its sequences of that length. `left_out` are the ids and flags that
    are kept only to cut those sequences: the ids that the source's item lacked, and any that `keys` does not name.
    """

    def __init__(self, rows: Rows, length: int | None, left_out: tuple[Key, ...], *, may_keep: bool = False) -> None:
        self.left_out = left_out
        self._table = table_of_rows(rows, may_keep=may_keep)
        self._batch_layout = rows.layout.select(key for key in rows.layout.keys if key not in left_out)
        self._sequences: tuple[np.ndarray, np.ndarray] | None = None
        self.entries = rows.count
        if length is not None:
            sequence_rows, spans = cut_sequences(marks_of(rows), length)
            self._sequences = sequence_rows, spans
            self.entries = len(spans)

    @cached_property
    def leaves(self) -> dict[Key, Tensor]:
        """All rows, for a saved state. They are copies, since the source may reuse its tensors."""
        return self._table.read(np.arange(self._table.capacity))

    def batch(self, chosen: np.ndarray) -> TensorDictBase:
        """Returns the entries with the indices `chosen`."""
        layout = self._batch_layout
        if self._sequences is None:
            return to_tensordict(self._table.read(chosen, layout), chosen.shape, layout.device_or_none)
        sequence_rows, spans = self._sequences
        rows = sequence_rows[chosen]
        real = real_steps(spans[chosen], rows.shape[1])
        return to_tensordict(read_windows(self._table, rows, real, layout), rows.shape, layout.device_or_none)


def _refuse_sequences(item: object) -> None:
    if isinstance(item, TensorDictBase) and item.ndim == 2 and "mask" in item:
        raise ValueError(
            f"Minibatcher takes items with one batch dimension, but got the sequences {list(item.shape)}. For batches "
            "of unrolls, drop it and give the Unroller a batch_size. For epochs over sequences, drop the Unroller "
            "and give the Minibatcher a sequence_length"
        )


class Minibatcher(OrderedPipe):
    """Cuts each item into shuffled minibatches, `epochs` times over. An epoch's last batch may be short.

    Each row appears once in each epoch. With `sequence_length`, batches are sequences `[batch_size, sequence_length]`.
    A sequence stays in one lane, and stops at an episode's end or a break. A short one is padded on the right with its
    last step and reward 0, and `mask` marks its real steps.

    `keys` names the keys that batches have, each with all that is nested below it. That saves most with images, since a
    learner seldom reads `next_obs`.
    """

    _fb_shown = ("_batch_size", "_epochs", "_sequence_length")
    _fb_keys: list[Key] | None = None

    def __init__(
        self,
        source: Iterable[Any],
        batch_size: int,
        *,
        epochs: int = 1,
        sequence_length: int | None = None,
        seed: int | None = None,
        keys: Iterable[Key] | None = None,
    ) -> None:
        super().__init__(source)
        self._batch_size = check_int("batch_size", batch_size)
        self._epochs = check_int("epochs", epochs)
        self._sequence_length = None if sequence_length is None else check_int("sequence_length", sequence_length)
        self._fb_keys = or_none(check_keys)("keys", keys)
        self._rng = seeded_generator(seed, Stream.MINIBATCHES)
        self._seed = seed
        self._reader = StepReader(
            "Minibatcher with sequence_length",
            needs=("reward",),
            writes=("mask",),
            remedy_if_merged="remove the StepMerger or sequence_length",
        )
        self._item: _Rollout | None = None
        self._order = np.empty(0, np.int64)  # The entries that are left in this epoch, shuffled.
        self._epochs_left = 0  # The epochs over this item that have not begun.

    def _set_epochs(self, epochs: int) -> None:
        """Fewer epochs apply to the current item too. More epochs apply from the next item on."""
        epochs = check_int("epochs", epochs)
        removed = max(0, self._epochs - epochs)
        self._epochs_left = max(0, self._epochs_left - removed)
        self._epochs = epochs

    batch_size = Setting("_batch_size", check_int)
    epochs = Setting("_epochs", assign=_set_epochs)
    sequence_length = Setting("_sequence_length")
    seed = Setting("_seed")
    keys = Setting("_fb_keys", or_none(check_keys))

    def _fb_settings(self) -> dict[str, Any]:
        return {"batch_size": self._batch_size, "epochs": self._epochs, "sequence_length": self._sequence_length}

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        """Makes all workers shuffle alike, so that they can divide the batches of one item among them."""
        processes.branch(self._rng, worker.epoch_seed)

    def next(self) -> TensorDictBase:
        if not len(self._order):
            if self._item is None or not self._epochs_left:
                self._item = None  # This frees its memory while the next rollout is gathered.
                self._item, self._epochs_left = self._pull(), self._epochs
            # Each of these pairs is assigned in one statement, so that a Ctrl-C neither repeats nor skips an epoch.
            self._order, self._epochs_left = self._rng.permutation(self._item.entries), self._epochs_left - 1
        assert self._item is not None
        batch = self._item.batch(self._order[: self._batch_size])
        self._order = self._order[self._batch_size :]
        return batch

    def _pull(self) -> _Rollout:
        if self._sequence_length is not None:
            return self._pull_for_sequences()
        count = 0
        while not count:
            item = pull(self.source)
            _refuse_sequences(item)
            leaves, count = leaves_and_count(item)
        leaves = {key: leaves[key] for key in self._chosen_keys(list(leaves))}
        return _Rollout(Layout.of(leaves).check(leaves, count), None, (), may_keep=type(item) is Rows)

    def _pull_for_sequences(self) -> _Rollout:
        _, rows = self._reader.pull(self.source)
        chosen = self._chosen_keys([key for key in rows.layout.keys if key not in self._reader.missing_ids])
        leaves = {key: leaf for key, leaf in rows.leaves().items() if key in chosen or key in MARKS.keys}
        left_out = tuple(key for key in leaves if key not in chosen)
        return _Rollout(Layout.of(leaves).check(leaves, rows.count), self._sequence_length, left_out)

    def _chosen_keys(self, present: list[Key]) -> list[Key]:
        """Returns those of an item's keys that its batches have."""
        if self._fb_keys is None:
            return present
        tops = [key for key in self._fb_keys if key != "mask" or self._sequence_length is None]  # Sequences add `mask`.
        for top in tops:
            if not keys_under(present, top):
                raise ValueError(f"keys has {top!r}, but the Minibatcher's items have only {present}; remove it")
        chosen = {key for top in tops for key in keys_under(present, top)}
        return [key for key in present if key in chosen]

    def get_state(self) -> State:
        return super().get_state() | {
            "rng": self._rng.bit_generator.state,
            "item": None if self._item is None else (self._item.leaves, self._item.left_out),
            "order": self._order,
            "epochs_left": self._epochs_left,
        }

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._item = None
        self._order = self._order[:0]
        if initial_state:
            self._rng.bit_generator.state = initial_state["rng"]
            if initial_state["item"]:
                leaves, left_out = initial_state["item"]
                rows = Layout.of(leaves).check(*leaves_and_count(leaves))
                self._item = _Rollout(rows, self._sequence_length, left_out)
            self._order = initial_state["order"]
            self._epochs_left = initial_state["epochs_left"]
