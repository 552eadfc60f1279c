"""Minibatcher: cuts each rollout into shuffled minibatches, for several epochs."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from ..core.checks import check_bool, check_int, check_keys
from ..core.devices import send
from ..core.layout import Key, Layout, Rows, flatten, keys_under, leaves_and_count
from ..core.pipe import State, pull
from ..core.row_device import device_for_saved_rows, stepper_device
from ..core.seeding import Stream, seeded_generator
from ..core.setting_property import Setting, or_none
from ..core.steps import MARKS, OrderedPipe, StepReader, marks_of
from ..system import processes
from ..system.processes import LoaderWorker
from .rollout_entries import RolloutEntries


class Minibatcher(OrderedPipe):
    """Cuts each item into shuffled minibatches, `epochs` times over. Each row appears once in each epoch.

    An item `[B, T]` is shuffled along its first dimension. `epoch` is the number of the last batch's epoch, from 0.

    Args:
        batch_size: The size of each batch but an epoch's last. With sequences, it counts those.
        num_batches: In place of `batch_size`, the batches in an epoch. Their sizes differ by one at most.
        drop_last: Leave out what does not fill a batch, so that all batches of an item have one size.
        sequence_length: Batches are sequences `[batch, sequence_length]` of one lane, which stop at an episode's end or
            a break. A short one is padded on the right with its last step and reward 0. `mask` marks its real steps.
        cross_episodes: Sequences go on across episodes and breaks, as an Unroller's do, so that little is padded.
            `is_first` marks each episode's first step.
        keys: The keys that batches have, each with all that is nested below it. That saves most with images, since a
            learner seldom reads `next_obs`.
    """

    _fb_keys: list[Key] | None = None
    _fb_num_batches: int | None = None
    _fb_drop_last = False
    _fb_cross_episodes = False
    _fb_batches_left = 1  # In this epoch, under `num_batches`.
    _fb_epoch = 0
    _fb_has_warned = False

    def __init__(
        self,
        source: Iterable[Any],
        batch_size: int | None = None,
        *,
        num_batches: int | None = None,
        epochs: int = 1,
        sequence_length: int | None = None,
        cross_episodes: bool = False,
        drop_last: bool = False,
        seed: int | None = None,
        keys: Iterable[Key] | None = None,
    ) -> None:
        super().__init__(source)
        if (batch_size is None) == (num_batches is None):
            raise TypeError("batch_size must be given, or else num_batches, and not both")
        self._batch_size = or_none(check_int)("batch_size", batch_size)
        self._fb_num_batches = or_none(check_int)("num_batches", num_batches)
        self._epochs = check_int("epochs", epochs)
        self._sequence_length = or_none(check_int)("sequence_length", sequence_length)
        self._fb_cross_episodes = check_bool("cross_episodes", cross_episodes)
        if cross_episodes and sequence_length is None:
            raise ValueError("cross_episodes=True is about sequences; give a sequence_length too")
        self._fb_drop_last = check_bool("drop_last", drop_last)
        self._fb_keys = or_none(check_keys)("keys", keys)
        self._rng = seeded_generator(seed, Stream.MINIBATCHES)
        self._seed = seed
        self._reader = StepReader(
            "Minibatcher with sequence_length",
            needs=("reward",),
            writes=("mask",),
            remedy_if_merged="remove the StepMerger or sequence_length",
        )
        self._item: RolloutEntries | None = None
        self._order = np.empty(0, np.int64)  # The entries that are left in this epoch, shuffled.
        self._epochs_left = 0  # The epochs over this item that have not begun.

    @property
    def _fb_shown(self) -> tuple[str, ...]:  # type: ignore[override]
        return "num_batches" if self._batch_size is None else "_batch_size", "_epochs", "_sequence_length"

    def _set_epochs(self, epochs: int) -> None:
        """Fewer epochs apply to the current item too. More epochs apply from the next item on."""
        epochs = check_int("epochs", epochs)
        removed = max(0, self._epochs - epochs)
        self._epochs_left = max(0, self._epochs_left - removed)
        self._epochs = epochs

    def _fb_set_batch_size(self, batch_size: int) -> None:
        self._batch_size, self._fb_num_batches = check_int("batch_size", batch_size), None

    def _fb_set_num_batches(self, num_batches: int) -> None:
        """What is left of this epoch is cut into its share of them."""
        self._batch_size, self._fb_num_batches = None, check_int("num_batches", num_batches)
        if self._item is not None:
            self._fb_batches_left = max(1, self._fb_num_batches * len(self._order) // self._item.entries)

    batch_size = Setting("_batch_size", assign=_fb_set_batch_size)
    num_batches = Setting("_fb_num_batches", assign=_fb_set_num_batches)
    epochs = Setting("_epochs", assign=_set_epochs)
    sequence_length = Setting("_sequence_length")
    cross_episodes = Setting("_fb_cross_episodes")
    drop_last = Setting("_fb_drop_last", check_bool)
    seed = Setting("_seed")
    keys = Setting("_fb_keys", or_none(check_keys))

    @property
    def epoch(self) -> int:
        return vars(self).get("epoch", self._fb_epoch)

    @epoch.setter
    def epoch(self, epoch: Any) -> None:
        self.__dict__["epoch"] = epoch  # A subclass may have its own attribute of this name.

    def skip(self) -> None:
        """Drops the rest of the current item's batches and epochs, as an early stop does."""
        self._order, self._epochs_left = self._order[:0], 0

    def _fb_settings(self) -> dict[str, Any]:
        settings = {"batch_size": self._batch_size, "epochs": self._epochs, "sequence_length": self._sequence_length}
        if self._fb_num_batches is not None:  # A checkpoint that does not name these two has the defaults.
            settings["num_batches"] = self._fb_num_batches
        if self._fb_cross_episodes:
            settings["cross_episodes"] = True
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
                self._item, self._epochs_left, self._fb_epoch = self._pull(), self._epochs, -1
                items_pulled += 1
            if items_pulled == 3:
                self._fb_warn_once("drop_last leaves no batch of these items; lower batch_size or num_batches")
            self._fb_begin_epoch()
        assert self._item is not None
        size = self._batch_size or -(-len(self._order) // self._fb_batches_left)
        chosen = self._order[:size]
        if len(chosen) == 1 and self._batch_size != 1 and self._item.has_single_rows:
            remedy = "pass num_batches in place of batch_size" if self._batch_size else "lower num_batches"
            self._fb_warn_once(
                f"Minibatcher leaves a batch of one row out of {self._item.entries}, whose standard deviation is NaN; "
                f"{remedy}"
            )
        batch = self._item.batch(chosen)
        self._order, self._fb_batches_left = self._order[size:], max(1, self._fb_batches_left - 1)
        return batch

    def _fb_begin_epoch(self) -> None:
        assert self._item is not None
        order, batches = self._rng.permutation(self._item.entries), self._fb_num_batches or 1
        if self._fb_drop_last:
            order = order[len(order) % (self._batch_size or batches) :]
        counts = order, batches, self._epochs_left - 1, self._fb_epoch + 1
        # One statement assigns these, so that a Ctrl-C neither repeats nor skips an epoch.
        self._order, self._fb_batches_left, self._epochs_left, self._fb_epoch = counts

    def _fb_warn_once(self, message: str) -> None:
        if not self._fb_has_warned:
            self._fb_has_warned = True
            warnings.warn(message, stacklevel=5)

    def _pull(self) -> RolloutEntries:
        if self._sequence_length is not None:
            return self._pull_for_sequences()
        count = 0
        while not count:
            item = pull(self.source)
            if isinstance(item, TensorDictBase) and item.ndim > 1:
                leaves, (count, *time) = flatten(item), item.batch_size
            else:
                (leaves, count), time = leaves_and_count(item), []
        chosen = self._chosen_keys(list(leaves), always=["mask"] if time else [])
        rows = Layout.of(leaves := {key: leaves[key] for key in chosen}).check(leaves, count)
        return RolloutEntries(rows, None, (), time=tuple(time), may_keep=type(item) is Rows)

    def _pull_for_sequences(self) -> RolloutEntries:
        _, rows = self._reader.pull(self.source)
        leaves, always = rows.leaves(), ["mask"]
        if self._fb_cross_episodes:
            leaves["is_first"] = send(self._reader.ages(marks_of(rows)) == 0, rows.layout.device)
            always.append("is_first")
        chosen = self._chosen_keys([key for key in leaves if key not in self._reader.missing_ids], always)
        leaves = {key: leaf for key, leaf in leaves.items() if key in chosen or key in MARKS.keys}
        left_out = tuple(key for key in leaves if key not in chosen)
        rows = Layout.of(leaves).check(leaves, rows.count)
        return RolloutEntries(rows, self._sequence_length, left_out, cross_episodes=self._fb_cross_episodes)

    def _chosen_keys(self, present: list[Key], always: list[str]) -> list[Key]:
        """Returns those of an item's keys that its batches have. Those in `always` come whether named or not."""
        if self._fb_keys is None:
            return present
        for top in self._fb_keys:
            if top not in always and not keys_under(present, top):
                raise ValueError(f"keys has {top!r}, but the Minibatcher's items have only {present}; remove it")
        chosen = {key for top in (*self._fb_keys, *always) for key in keys_under(present, top)}
        return [key for key in present if key in chosen]

    def get_state(self) -> State:
        return super().get_state() | {
            "rng": self._rng.bit_generator.state,
            "item": None if self._item is None else (self._item.leaves, self._item.left_out),
            "time": () if self._item is None else self._item.time,
            "stepper_device": stepper_device(self),
            "order": self._order,
            "epochs_left": self._epochs_left,
            "epoch": self._fb_epoch,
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
                self._item = RolloutEntries(
                    rows, self._sequence_length, left_out, time=time, cross_episodes=self._fb_cross_episodes
                )
            self._order = initial_state["order"]
            self._epochs_left = initial_state["epochs_left"]
            # A checkpoint of format 1 lacks these two.
            self._fb_epoch = initial_state.get("epoch", max(0, self._epochs - self._epochs_left - 1))
            self._fb_batches_left = initial_state.get("batches_left", 1)
