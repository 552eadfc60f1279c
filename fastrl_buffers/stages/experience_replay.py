"""ExperienceReplay: adds steps to a buffer and samples batches from it, at a fixed ratio."""

import math
from collections.abc import Iterable
from fractions import Fraction
from functools import cached_property
from typing import Any

from tensordict import TensorDict, TensorDictBase

from ..core.blocks import Block
from ..core.checks import check_float, check_int
from ..core.layout import Rows, leaves_and_count
from ..core.pipe import Pipe, State, is_not_overridden, pull
from ..core.setting_property import Setting
from ..replay.buffer import ReplayBuffer
from ..replay.internals import BufferInternals
from ..replay.protocol import Buffer, check_buffer, check_warmup

_ORIGINAL_ADD = ReplayBuffer.add  # A user's override or patch of it must be called, and with TensorDicts.
_MIN_WARMUP_ROWS_ALLOWED = 10_000


class ExperienceReplay(Pipe):
    """Adds each item to `buffer`, and yields one sampled batch for every `steps_per_batch` rows added.

    Each batch is sampled when it is asked for, so it sees the priorities that were updated after the batch before.

    Args:
        batch_size: The size of each sample.
        warmup: The rows that the buffer must hold before the first batch. Rows begin to earn batches with the
            item that completes the warmup.
        steps_per_batch: The rows to add for each batch, whatever the sizes of the items. 0.25 means four batches a row.
    """

    _fb_shown = ("buffer", "_batch_size")
    _fb_batch_is_due = False
    _fb_is_earning = False  # Whether the last rows that were added earned batches.
    _fb_is_watched: bool | None = None  # Whether other code has used the buffer during a pull. None before the first.

    def __init__(
        self,
        source: Iterable[Any],
        buffer: Buffer,
        batch_size: int,
        *,
        warmup: int = 0,
        steps_per_batch: float = 1,
    ) -> None:
        super().__init__(source)
        self.buffer = check_buffer(buffer)
        # Each row earns credit and each batch spends it, in whole numbers, so that a ratio such as 1/3 never drifts.
        self._credit = 0
        self._credit_per_row = 1
        self._credit_per_batch = 1
        self._set_batch_size(batch_size)
        self._set_warmup(warmup)
        self._set_steps_per_batch(steps_per_batch)
        self._rows_until_stalled: float = self._rows_allowed_for_warmup()

    @cached_property
    def _fb_block(self) -> Block:
        return Block()

    def next(self) -> TensorDictBase:
        buffer = self.buffer
        self._fb_batch_is_due = self._credit >= self._credit_per_batch and buffer.can_sample(self._batch_size)
        while not self._fb_batch_is_due:
            if isinstance(buffer, ReplayBuffer) and is_not_overridden(buffer, "add", _ORIGINAL_ADD):
                self._fb_add_by_demand(buffer._fb_internals)
            else:
                self._fb_add(next(self.source))
        batch = buffer.sample(self._batch_size)
        self._credit -= self._credit_per_batch
        return batch

    def _fb_add_by_demand(self, internals: BufferInternals) -> None:
        """Adds the source's next item, or as many items as are sure to come before the next batch."""
        block = self._fb_block
        block.room = self._fb_room(internals)
        written = -1  # The buffer's count of rows just before the block was added.

        def add_block() -> None:
            nonlocal written
            count = block.count
            if written in (-1, internals.counters.written):  # Or else an add that was interrupted has gone through.
                written = internals.counters.written
                internals.add(block.first(count), count, None)
            block.count = 0
            self._fb_earn_batches(count)

        internals.was_used = False
        try:
            item = pull(self.source, block)
            self._fb_is_watched = internals.was_used or bool(self._fb_is_watched)
            if block.count:
                add_block()
        except BaseException:
            block.rescue(add_block)
            raise
        if type(item) is Rows:
            internals.add(item, item.count, None)
            self._fb_earn_batches(item.count)
        elif item is not block:
            self._fb_add(item)

    def _fb_room(self, internals: BufferInternals) -> int:
        """Returns how many rows may be added in one go, with the same batches as if they came item by item."""
        if self._fb_is_watched is not False or internals.folder is not None:
            return 1  # A policy, a callback, a thread or a process may look at the buffer between two steps.
        oldest, written = internals.serial_range()
        if self._fb_is_earning and written - oldest >= max(self._warmup, 1):
            room = -((self._credit - self._credit_per_batch) // self._credit_per_row)
        else:  # Only the item that completes the warmup earns batches, so it must come alone.
            room = self._warmup - (written - oldest) - 1
        return min(room, internals.settings.capacity)

    def _fb_add(self, item: Any) -> None:
        self.buffer.add(item)
        self._fb_earn_batches(item.batch_size[0] if type(item) is TensorDict else leaves_and_count(item)[1])

    def _fb_earn_batches(self, count: int) -> None:
        """Counts rows that have just been added."""
        buffer = self.buffer
        self._fb_is_earning = len(buffer) >= self._warmup and buffer.can_sample(self._batch_size)
        if self._fb_is_earning:
            self._rows_until_stalled = math.inf
            self._credit += self._credit_per_row * count
            self._fb_batch_is_due = self._credit >= self._credit_per_batch
        else:
            self._count_warmup_rows(count)

    def _rows_allowed_for_warmup(self) -> int:
        """Returns how many rows may be added before the buffer must be able to give its first batch."""
        return max(self.buffer.capacity, _MIN_WARMUP_ROWS_ALLOWED)

    def _count_warmup_rows(self, count: int) -> None:
        """Counts rows that were added before the first batch. It raises if that batch will never come."""
        self._rows_until_stalled -= count
        if self._rows_until_stalled < 0:
            self._rows_until_stalled = self._rows_allowed_for_warmup()
            if len(self.buffer) < self._warmup:
                raise ValueError(f"warmup={self._warmup} is never reached: the buffer stays at {len(self.buffer)} rows")
            self.buffer.sample(self._batch_size)  # It raises an error that says what the buffer needs.

    def get_state(self) -> State:
        return super().get_state() | {"credit": self._credit}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._credit = initial_state["credit"] if initial_state else 0

    # Settings

    def _set_batch_size(self, batch_size: int) -> None:
        batch_size, buffer = check_int("batch_size", batch_size), self.buffer
        if isinstance(buffer, ReplayBuffer) and buffer.sampler._fb_rows_needed(batch_size) > buffer.capacity:
            raise ValueError(
                f"batch_size={batch_size} distinct rows never fit a capacity of {buffer.capacity}; lower it"
            )
        self._batch_size = batch_size

    def _set_warmup(self, warmup: int) -> None:
        self._warmup = check_warmup(warmup, self.buffer)

    def _set_steps_per_batch(self, steps_per_batch: float) -> None:
        ratio = Fraction(check_float("steps_per_batch", steps_per_batch, 1e-6)).limit_denominator(10**6)
        self._credit = self._credit * ratio.denominator // self._credit_per_row  # It stays worth as many rows.
        self._credit_per_row = ratio.denominator
        self._credit_per_batch = ratio.numerator

    batch_size = Setting("_batch_size", assign=_set_batch_size)
    warmup = Setting("_warmup", assign=_set_warmup)
    steps_per_batch = Setting(lambda self: self._credit_per_batch / self._credit_per_row, assign=_set_steps_per_batch)

    def _fb_settings(self) -> dict[str, Any]:
        steps_per_batch = str(Fraction(self._credit_per_batch, self._credit_per_row))
        return {"batch_size": self._batch_size, "warmup": self._warmup, "steps_per_batch": steps_per_batch}
