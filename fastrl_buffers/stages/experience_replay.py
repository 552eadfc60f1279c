"""ExperienceReplay: adds steps to a buffer and samples batches from it, at a fixed ratio."""

import math
from collections.abc import Iterable
from fractions import Fraction
from functools import cached_property
from typing import Any

from tensordict import TensorDict, TensorDictBase

from ..core.blocks import Block
from ..core.checks import check_float, check_int
from ..core.graph import graph_of
from ..core.layout import Key, leaves_and_count
from ..core.pipe import Pipe, State, pull, settle_blocks
from ..core.setting_property import Setting
from ..replay.buffer import ReplayBuffer
from ..replay.internals import BufferInternals
from ..replay.lookups import Keys, check_chosen_keys
from ..replay.protocol import Buffer, check_buffer, check_warmup, sample_from

_ORIGINAL_METHODS = ReplayBuffer.add, ReplayBuffer.can_sample, ReplayBuffer.__len__
_MIN_WARMUP_ROWS_ALLOWED = 10_000


def _takes_blocks(buffer: Buffer) -> bool:
    """Whether it is a ReplayBuffer that takes blocks. A user's override or patch must be called, with TensorDicts."""
    cls = type(buffer)
    if not issubclass(cls, ReplayBuffer) or (cls.add, cls.can_sample, cls.__len__) != _ORIGINAL_METHODS:
        return False
    return "add" not in buffer.__dict__ and "can_sample" not in buffer.__dict__


class ExperienceReplay(Pipe):
    """Adds each item to `buffer`, and yields one sampled batch for every `steps_per_batch` rows added.

    Each batch is sampled when it is asked for, so it sees the priorities that were updated after the batch before.

    Args:
        batch_size: The size of each sample.
        warmup: The rows that the buffer must hold before the first batch. Rows begin to earn batches with the
            item that completes the warmup.
        steps_per_batch: The rows to add for each batch, whatever the sizes of the items. 0.25 means four batches a row.
        keys: The keys to read, as in `ReplayBuffer.sample`.
    """

    _fb_shown = ("buffer", "_batch_size")
    _fb_keys: Keys = None
    _fb_written: int | None = None  # The buffer's count of rows just before the current block was added.
    _fb_is_earning = False  # Whether the last rows that were added earned batches.
    _fb_is_watched = False  # Whether other code has used the buffer during a pull. If so, rows go in item by item.

    def __init__(
        self,
        source: Iterable[Any],
        buffer: Buffer,
        batch_size: int,
        *,
        warmup: int = 0,
        steps_per_batch: float = 1,
        keys: Iterable[Key] | None = None,
    ) -> None:
        super().__init__(source)
        self.buffer = check_buffer(buffer)
        self._fb_keys = check_chosen_keys("keys", keys)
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
        batch_is_due = self._credit >= self._credit_per_batch and buffer.can_sample(self._batch_size)
        while not batch_is_due:
            if _takes_blocks(buffer):
                self._fb_add_by_demand(buffer._fb_internals)  # type: ignore[attr-defined]
            else:
                self._fb_add(next(self.source))
            batch_is_due = self._fb_is_earning and self._credit >= self._credit_per_batch
        batch = sample_from(buffer, self._batch_size, self._fb_keys)
        self._credit -= self._credit_per_batch
        return batch

    def _fb_add_by_demand(self, internals: BufferInternals) -> None:
        """Adds the source's next item, or as many items as are sure to come before the next batch."""
        block = self._fb_block
        credit_to_earn = self._credit_per_batch - self._credit
        is_nearly_due = self._fb_is_earning and credit_to_earn <= self._credit_per_row
        block.room = 1 if is_nearly_due else self._fb_room(internals, credit_to_earn)
        self._fb_written = None
        try:
            try:
                if block.room > 1:
                    internals.before_next_use = self._fb_notice_watcher
                item = pull(self.source, block)
            finally:
                internals.before_next_use = None
            if block.count:
                self._fb_add_block(internals, block)
        except BaseException:
            block.rescue(lambda: self._fb_add_block(internals, block))
            raise
        if item is not block:
            self._fb_add(item)

    def _fb_notice_watcher(self) -> None:
        """Runs when a policy, an env, a callback or another thread is about to use the buffer during a pull."""
        self._fb_is_watched = True
        settle_blocks()
        self._fb_block.room = 0
        for stage in graph_of(self):
            if isinstance(stage, Pipe):
                stage._fb_end_block()

    def _fb_settle(self, block: Block | None) -> None:
        own = self._fb_block
        own.settle(lambda: self._fb_add_block(self.buffer._fb_internals, own))  # type: ignore[attr-defined]

    def _fb_room(self, internals: BufferInternals, credit_to_earn: int) -> int:
        """Returns how many rows may be added in one go, with the same batches as if they came item by item."""
        if self._fb_is_watched or internals.folder is not None:  # Another process may look at a folder unnoticed.
            return 1
        capacity = internals.settings.capacity
        oldest, written = internals.counters.serial_range(capacity)
        held = written - oldest
        if self._fb_is_earning and held >= self._warmup and held:
            if internals.settings.unit is not None:  # Any row may push out the last eligible start, and earn nothing.
                return 1
            room = -(-credit_to_earn // self._credit_per_row)
        else:  # Only the item that completes the warmup earns batches, so it must come alone.
            room = self._warmup - held - 1
        return room if room < capacity else capacity

    def _fb_add_block(self, internals: BufferInternals, block: Block) -> None:
        """Adds the block's rows. If it is interrupted and called again, it adds them only if they are not in yet."""
        internals.before_next_use = None
        written = internals.counters.written
        if self._fb_written is None or self._fb_written == written:
            self._fb_written = written
            held, can_sample = internals.add_block(block, self._batch_size)
        else:
            held, can_sample = len(self.buffer), self.buffer.can_sample(self._batch_size)
        count, block.count, self._fb_written = block.count, 0, None
        self._fb_count_rows(count, held >= self._warmup and can_sample)

    def _fb_add(self, item: Any) -> None:
        buffer = self.buffer
        buffer.add(item)
        count = item.batch_size[0] if type(item) is TensorDict else leaves_and_count(item)[1]
        self._fb_count_rows(count, len(buffer) >= self._warmup and buffer.can_sample(self._batch_size))

    def _fb_count_rows(self, count: int, is_earning: bool) -> None:
        """Counts rows that have just been added. They earn batches if the buffer is warm, and can give one."""
        self._fb_is_earning = is_earning
        if is_earning:
            self._rows_until_stalled = math.inf
            self._credit += self._credit_per_row * count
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
    keys = Setting("_fb_keys", check_chosen_keys)
    warmup = Setting("_warmup", assign=_set_warmup)
    steps_per_batch = Setting(lambda self: self._credit_per_batch / self._credit_per_row, assign=_set_steps_per_batch)

    def _fb_settings(self) -> dict[str, Any]:
        steps_per_batch = str(Fraction(self._credit_per_batch, self._credit_per_row))
        return {"batch_size": self._batch_size, "warmup": self._warmup, "steps_per_batch": steps_per_batch}
