"""Minibatcher: cuts each rollout into shuffled minibatches, for several epochs."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_bool, check_int, check_keys
from ..core.devices import send
from ..core.layout import Layout, leaves_and_count
from ..core.leaves import Key, keys_under, to_tensordict
from ..core.pipe import State, derived
from ..core.ragged import Ragged
from ..core.row_device import device_for_saved_rows, saved_devices
from ..core.rows import ONE_STEP, Rows
from ..core.seeding import Stream, seeded_generator
from ..core.settings import Setting, or_none
from ..core.spec import Spec
from ..core.steps import MARKS, OrderedPipe, StepReader, marks_of
from ..kernels.windows import breaks, cut_sequences
from ..storage.factory import table_of_rows
from ..storage.windows import read_windows, real_steps
from ..system import processes
from ..system.processes import LoaderWorker

_MOST_ITEMS_WITHOUT_BATCH = 100
_FIRST_LOOK = 256  # The entries whose lengths are summed at first, to find where a batch ends.
_SIZES = ("batch_size", "num_batches", "budget")  # A Minibatcher has one of these.

Budget = tuple[Key, int]


def _check_budget(name: str, value: Any) -> Budget:
    try:
        key, limit = value if isinstance(value, tuple | list) else ()
        return check_keys(name, [key])[0], check_int(name, limit)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be a ragged key and a whole number above 0, such as ('tokens', 16_384), not {value!r}"
        ) from None


class Minibatcher(OrderedPipe):
    """Cuts each item into shuffled minibatches, `epochs` times over. Each row appears once in each epoch.

    An item `[B, T]` is shuffled along its first dimension. `epoch` is the number of the last batch's epoch, from 0.

    Args:
        batch_size: The size of each batch but an epoch's last. With sequences, it counts those. A single row that is
            left over joins the last batch, since its standard deviation would be NaN.
        num_batches: In place of `batch_size`, the batches in an epoch. Their sizes differ by one at most. There are
            fewer if each could not have two rows.
        budget: In place of `batch_size`, a ragged key and a number. A batch takes rows, or sequences, until that key's
            `lengths()` would sum to more. One that is over the budget by itself goes alone.
        drop_last: Leave out what does not fill a batch, so that all batches of an item have one size. Under a `budget`,
            that is an epoch's last batch, unless it reaches the budget.
        sequence_length: Batches are sequences `[batch, sequence_length]` of one lane, which stop at an episode's end or
            a break. A short one is padded on the right with its last step and reward 0. `mask` marks its real steps.
        cross_episodes: Sequences go on across episodes and breaks, as an Unroller's do, so that little is padded.
            `is_first` marks each episode's first step.
        keys: The keys that batches have, each with all that is nested below it. That saves most with images, since a
            learner seldom reads `next_obs`.
    """

    epoch: int
    _fb_batches_left = 1  # In this epoch, under `num_batches`.

    def __init__(
        self,
        source: Iterable[Any],
        batch_size: int | None = None,
        *,
        num_batches: int | None = None,
        budget: Budget | None = None,
        epochs: int = 1,
        sequence_length: int | None = None,
        cross_episodes: bool = False,
        drop_last: bool = False,
        seed: int | None = None,
        keys: Iterable[Key] | None = None,
    ) -> None:
        super().__init__(source)
        if sum(size is not None for size in (batch_size, num_batches, budget)) != 1:
            raise TypeError("batch_size must be given, or else num_batches or budget, and only one of the three")
        self.batch_size, self.num_batches, self.budget = batch_size, num_batches, budget
        self.epochs, self.drop_last = epochs, drop_last
        self.sequence_length, self.cross_episodes, self.seed, self.keys = sequence_length, cross_episodes, seed, keys
        if cross_episodes and sequence_length is None:
            raise ValueError("cross_episodes=True is about sequences; give a sequence_length too")
        self._rng = seeded_generator(seed, Stream.MINIBATCHES)
        self.epoch = 0
        self._reader = StepReader(
            "Minibatcher with sequence_length",
            None if sequence_length is None else self.source,
            needs=("reward",),
            writes=("mask",),
            remedy_if_merged="remove the StepMerger or sequence_length",
        )
        self._item: RolloutEntries | None = None
        self._order = np.empty(0, np.int64)  # The entries that are left in this epoch, shuffled.
        self._epochs_left = 0  # The epochs over this item that have not begun.

    @derived
    def spec(self) -> Spec:
        spec = super().spec
        kind = spec.kind if self.sequence_length is None else "sequences"
        return spec.replace(kind=kind, order="drawn" if spec.order == "drawn" else "shuffled")

    def _change_epochs(self, epochs: int) -> None:
        """Fewer epochs apply to the current item too. More epochs apply from the next item on."""
        self._epochs_left = max(0, self._epochs_left - max(0, self.epochs - epochs))

    def _change_batch_size(self, batch_size: int | None) -> None:
        check_int("batch_size", batch_size)
        self._unset_sizes_but("batch_size")

    def _change_num_batches(self, num_batches: int | None) -> None:
        """What is left of this epoch is cut into its share of them."""
        num_batches = check_int("num_batches", num_batches)
        self._unset_sizes_but("num_batches")
        if self._item is not None:
            self._fb_batches_left = max(1, num_batches * len(self._order) // self._item.entries)

    def _change_budget(self, budget: Budget | None) -> None:
        key, _ = _check_budget("budget", budget)
        if self._item is not None:
            _lengths_of(key, self._item.lengths)
        self._unset_sizes_but("budget")

    def _unset_sizes_but(self, name: str) -> None:
        """Of `batch_size`, `num_batches` and `budget`, the one that was assigned last holds."""
        for other in set(_SIZES) - {name}:
            self._fb_declared[other].forget(self)
            setattr(self, other, None)
            self._fb_assigned -= {other}

    batch_size = Setting(or_none(check_int), on_change=_change_batch_size, shown=True, saved=True)
    num_batches = Setting(or_none(check_int), on_change=_change_num_batches, shown=True, saved=True)
    budget = Setting(or_none(_check_budget), on_change=_change_budget, shown=True, saved=True)
    epochs = Setting(check_int, on_change=_change_epochs, shown=True, saved=True)
    sequence_length = Setting(or_none(check_int), fixed=True, shown=True, saved=True)
    cross_episodes = Setting(check_bool, fixed=True, saved=True)
    drop_last = Setting(check_bool)
    seed = Setting(fixed=True)
    keys = Setting(or_none(check_keys))

    def skip(self) -> None:
        """Drops the rest of the current item's batches and epochs, as an early stop does."""
        self._order, self._epochs_left = self._order[:0], 0

    def _fb_settings(self) -> dict[str, Any]:
        settings = super()._fb_settings()
        if self._fb_assigned.intersection(_SIZES):  # A load assigns that one again, and so unsets the others.
            return {name: value for name, value in settings.items() if name not in _SIZES}
        return settings

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        """Makes all workers shuffle alike, so that they can divide the batches of one item among them."""
        processes.branch(self._rng, worker.epoch_seed)

    def next(self) -> TensorDictBase:
        items_pulled = 0
        while not len(self._order):
            is_new_item = self._item is None or not self._epochs_left
            if is_new_item:
                self._item = None  # This frees its memory while the next rollout is gathered.
                self._item, self._epochs_left, self.epoch = self._pull_after(items_pulled), self.epochs, -1
                items_pulled += 1
            self._fb_begin_epoch()
        assert self._item is not None
        if self.budget is None:
            size = self.batch_size or -(-len(self._order) // self._fb_batches_left)
            avoids_one_row = self._item.has_single_rows and self.batch_size != 1
        else:
            size, avoids_one_row = self._item.count_within(self.budget, self._order), False
        size += avoids_one_row and len(self._order) == size + 1
        chosen = self._order[:size]
        if avoids_one_row and len(chosen) == 1 and self._item.has_advantages:
            chosen = chosen.repeat(2)  # A rollout of one row. Twice that row has the same means, and a finite spread.
        batch = self._item.batch(chosen)
        self._order, self._fb_batches_left = self._order[size:], max(1, self._fb_batches_left - 1)
        return batch

    def _fb_begin_epoch(self) -> None:
        assert self._item is not None
        order, batches = self._rng.permutation(self._item.entries), self.num_batches or 1
        if self._item.has_single_rows:
            batches = max(1, min(batches, len(order) // 2))
        if self.drop_last and self.budget is not None:
            order = self._item.in_full_batches(self.budget, order)
        elif self.drop_last:
            order = order[len(order) % (self.batch_size or batches) :]
        counts = order, batches, self._epochs_left - 1, self.epoch + 1
        # One statement assigns these, so that a Ctrl-C neither repeats nor skips an epoch.
        self._order, self._fb_batches_left, self._epochs_left, self.epoch = counts

    def _pull_after(self, fruitless_items: int) -> "RolloutEntries":
        """Pulls an item. It raises if `drop_last` has left no batch of all items so far, and they are many or all."""
        has_given_nothing = fruitless_items and not self._fb_tally.items
        try:
            if not (has_given_nothing and fruitless_items >= _MOST_ITEMS_WITHOUT_BATCH):
                return self._pull()
        except StopIteration:
            if not has_given_nothing:
                raise
        raise ValueError(
            f"drop_last has left no batch of {fruitless_items} item(s), which are too small; lower "
            f"{'budget' if self.budget else 'batch_size or num_batches'}"
        )

    def _pull(self) -> "RolloutEntries":
        if self.sequence_length is not None:
            return self._pull_for_sequences()
        rows = self.source.pull(ONE_STEP)
        while not rows.count:
            rows = self.source.pull(ONE_STEP)
        time, lengths = rows.layout.time, self._ragged_lengths(rows)
        rows = rows.select(self._chosen_keys(list(rows.keys()), always=["mask"] if time else []))
        return RolloutEntries(rows, None, (), lengths, time=time, may_keep=True)

    def _pull_for_sequences(self) -> "RolloutEntries":
        rows = self._reader.pull(self.source)
        leaves, always, lengths = rows.leaves(), ["mask"], self._ragged_lengths(rows)
        if self.cross_episodes:
            leaves["is_first"] = send(self._reader.ages_for_is_first(rows) == 0, rows.layout.device)
            always.append("is_first")
        chosen = self._chosen_keys([key for key in leaves if key not in self._reader.missing_ids], always)
        leaves = {key: leaf for key, leaf in leaves.items() if key in chosen or key in MARKS.keys}
        left_out = tuple(key for key in leaves if key not in chosen)
        rows = Layout.of(leaves).check(leaves, rows.count)
        return RolloutEntries(rows, self.sequence_length, left_out, lengths, cross_episodes=self.cross_episodes)

    def _ragged_lengths(self, rows: Rows) -> dict[Key, np.ndarray]:
        """Returns each row's length under every ragged key, since a budget may name one that `keys` leaves out."""
        lengths = {}
        for key in rows.layout.ragged_keys:
            column: Ragged = rows[key]
            lengths[key] = column.host_lengths().reshape(rows.count, -1).sum(1)
        if self.budget is not None:
            _lengths_of(self.budget[0], lengths)
        return lengths

    def _chosen_keys(self, present: list[Key], always: list[str]) -> list[Key]:
        """Returns those of an item's keys that its batches have. Those in `always` come whether named or not."""
        if self.keys is None:
            return present
        for top in self.keys:
            if top not in always and not keys_under(present, top):
                raise ValueError(f"keys has {top!r}, but the Minibatcher's items have only {present}; remove it")
        chosen = {key for top in (*self.keys, *always) for key in keys_under(present, top)}
        return [key for key in present if key in chosen]

    def get_state(self) -> State:
        return super().get_state() | {
            "rng": self._rng.bit_generator.state,
            "item": None if self._item is None else (self._item.leaves, self._item.left_out),
            "time": () if self._item is None else self._item.time,
            "lengths": {} if self._item is None else self._item.lengths,
            **saved_devices(self),
            "order": self._order,
            "epochs_left": self._epochs_left,
            "epoch": self.epoch,
            "batches_left": self._fb_batches_left,
        }

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._item = None
        self._order = self._order[:0]
        if initial_state:
            self._rng.bit_generator.state = initial_state["rng"]
            if initial_state["item"]:
                leaves, left_out = initial_state["item"]
                layout = Layout.of(leaves, device_for_saved_rows(self, initial_state))
                rows, time = layout.check(*leaves_and_count(leaves)), initial_state.get("time", ())
                lengths = initial_state.get("lengths", {})  # A checkpoint of a format below 4 lacks them.
                self._item = RolloutEntries(
                    rows, self.sequence_length, left_out, lengths, time=time, cross_episodes=self.cross_episodes
                )
            self._order = initial_state["order"]
            self._epochs_left = initial_state["epochs_left"]
            # A checkpoint of format 1 lacks these two.
            self.epoch = initial_state.get("epoch", max(0, self.epochs - self._epochs_left - 1))
            self._fb_batches_left = initial_state.get("batches_left", 1)


def _lengths_of(key: Key, lengths: dict[Key, np.ndarray]) -> np.ndarray:
    if key not in lengths:
        remedy = f"name one of {list(lengths)}" if lengths else "they have none, so give a batch_size in its place"
        raise ValueError(f"budget names {key!r}, which is no ragged key of the Minibatcher's items; {remedy}")
    return lengths[key]


class RolloutEntries:
    """The entries are the item's rows, or its sequences. The item is copied, unless it is ours to keep.

    Args:
        length: If given, the rows are cut into sequences of this length, with `cross_episodes` as Unroller does.
        left_out: The ids and flags that are kept only to cut those sequences: the ids that the source's item lacked,
            and any that `keys` does not name.
        lengths: For each ragged key of the source's item, the length of each row.
        time: The item's further batch dimensions, if its rows are sequences already.
    """

    time: tuple[int, ...] = ()
    _broken: np.ndarray | None = None  # In sequences that cross breaks, the rows that a break follows.

    def __init__(
        self,
        rows: Rows,
        length: int | None,
        left_out: tuple[Key, ...],
        lengths: dict[Key, np.ndarray],
        *,
        time: tuple[int, ...] = (),
        cross_episodes: bool = False,
        may_keep: bool = False,
    ) -> None:
        self.left_out = left_out
        self.lengths = lengths
        self.time = time
        self._table = table_of_rows(rows, may_keep=may_keep)
        self._batch_layout = rows.layout.select(key for key in rows.layout.keys if key not in left_out)
        self._sequences: tuple[np.ndarray, np.ndarray] | None = None
        self.entries = rows.count
        if length is not None:
            marks = marks_of(rows)
            sequence_rows, spans = self._sequences = cut_sequences(marks, length, cross_episodes)
            self.entries = len(spans)
            if cross_episodes:
                self._broken = breaks(marks, sequence_rows)

    @property
    def has_single_rows(self) -> bool:
        return self._sequences is None and not self.time

    @property
    def has_advantages(self) -> bool:
        return "advantage" in self._batch_layout.fields

    @cached_property
    def leaves(self) -> dict[Key, Tensor]:
        """All rows, for a saved state. They are copies, since the source may reuse its tensors."""
        return self._table.read(np.arange(self._table.capacity))

    def count_within(self, budget: Budget, order: np.ndarray) -> int:
        """Returns how many of the first entries in `order` fit the budget. That is at least one."""
        looked_at = _FIRST_LOOK
        while True:  # To sum all that are left, for each batch, would take quadratic time.
            count = int(self._lengths_at(budget[0], order[:looked_at]).cumsum().searchsorted(budget[1], "right"))
            if count < looked_at:
                return max(1, count)
            looked_at *= 4

    def in_full_batches(self, budget: Budget, order: np.ndarray) -> np.ndarray:
        """Returns the order without its last batch, unless that reaches the budget."""
        start = 0
        while (stop := start + self.count_within(budget, order[start:])) < len(order):
            start = stop
        return order if self._lengths_at(budget[0], order[start:]).sum() >= budget[1] else order[:start]

    def _lengths_at(self, key: Key, chosen: np.ndarray) -> np.ndarray:
        """A sequence's padding counts, since it repeats the entry of the last step."""
        lengths = _lengths_of(key, self.lengths)
        return lengths[chosen] if self._sequences is None else lengths[self._sequences[0][chosen]].sum(1)

    def batch(self, chosen: np.ndarray) -> TensorDictBase:
        """Returns the entries with the indices `chosen`."""
        layout = self._batch_layout
        if self._sequences is None:
            size = torch.Size((len(chosen), *self.time))
            return to_tensordict(self._table.read(chosen, layout), size, layout.device_or_none)
        sequence_rows, spans = self._sequences
        rows = sequence_rows[chosen]
        leaves = read_windows(self._table, rows, real_steps(spans[chosen], rows.shape[1]), layout)
        if self._broken is not None:
            leaves["is_first"] &= leaves["mask"]
            if "truncated" in leaves:
                leaves["truncated"] |= send(self._broken[chosen], layout.device)
        return to_tensordict(leaves, rows.shape, layout.device_or_none)
