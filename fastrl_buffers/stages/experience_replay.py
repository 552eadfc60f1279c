"""ExperienceReplay: adds steps to a buffer and samples batches from it, at a fixed ratio."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from tensordict import TensorDictBase

from ..core.checks import check_float, check_int
from ..core.leaves import Key
from ..core.pipe import Pipe, State, derived
from ..core.rows import ONE_STEP
from ..core.settings import KeptSetting, Setting
from ..core.spec import Spec
from ..replay.base import check_chosen_keys
from ..replay.protocol import Buffer, check_batch_fits, check_buffer, check_warmup, sample_from
from .store import Feeder, sample_spec

_MIN_WARMUP_ROWS_ALLOWED = 10_000


@dataclass(slots=True)
class _Credit:
    """Each row earns credit and each batch spends it, in whole numbers, so that a ratio such as 1/3 never drifts."""

    balance: int = 0
    per_row: int = 1
    per_batch: int = 1
    rows_until_stalled: float = 0  # How many more rows may be added before the buffer must give its first batch.


class ExperienceReplay(Pipe):
    """Adds each item to `buffer`, and yields one sampled batch for every `steps_per_batch` rows added.

    Each batch is sampled when it is asked for, so it sees the priorities that were updated after the batch before. It
    takes one step at a time, so a policy always sees a current buffer.

    Args:
        batch_size: The size of each sample.
        warmup: No batch comes before the buffer holds this many rows, and the rows before then earn none.
        steps_per_batch: The rows to add for each batch, whatever the sizes of the items. 0.25 means four batches a row.
        keys: The keys to read, as in `ReplayBuffer.sample`.
    """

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
        self.buffer, self.batch_size, self.warmup, self.keys = buffer, batch_size, warmup, keys
        self._credit = _Credit(rows_until_stalled=self._rows_allowed_for_warmup())
        self._set_steps_per_batch(steps_per_batch)
        self._feed(buffer)

    @derived
    def spec(self) -> Spec:
        self._feeder.follow_stream()
        return sample_spec(self.buffer)

    def next(self) -> TensorDictBase:
        credit = self._credit
        batch_is_due = credit.balance >= credit.per_batch and self.buffer.can_sample(self.batch_size)
        while not batch_is_due:
            rows = self.source.pull(ONE_STEP)
            if not rows.count:
                continue
            self._feeder.add(rows)
            buffer, warmup = self.buffer, self.warmup
            if (not warmup or len(buffer) >= warmup) and buffer.can_sample(self.batch_size):
                credit.balance += credit.per_row * rows.count
                credit.rows_until_stalled = math.inf
                batch_is_due = credit.balance >= credit.per_batch
            else:
                self._count_warmup_rows(rows.count)
        self._feeder.follow_stream()
        batch = sample_from(self.buffer, self.batch_size, self.keys)
        credit.balance -= credit.per_batch
        return batch

    def _rows_allowed_for_warmup(self) -> int:
        return max(self.buffer.capacity, _MIN_WARMUP_ROWS_ALLOWED)

    def _count_warmup_rows(self, count: int) -> None:
        """Counts rows that were added before the first batch. It raises if that batch will never come."""
        self._credit.rows_until_stalled -= count
        if self._credit.rows_until_stalled < 0:
            self._credit.rows_until_stalled = self._rows_allowed_for_warmup()
            if len(self.buffer) < self.warmup:
                raise ValueError(f"warmup={self.warmup} is never reached: the buffer stays at {len(self.buffer)} rows")
            self.buffer.sample(self.batch_size)  # It raises an error that says what the buffer needs.

    def get_state(self) -> State:
        return super().get_state() | {"credit": self._credit.balance}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._credit.balance = initial_state["credit"] if initial_state else 0
        self._feeder.tell_again()

    # Settings

    def _feed(self, buffer: Buffer) -> None:
        check_batch_fits(self.batch_size, buffer)
        check_warmup(self.warmup, buffer)
        self._feeder = Feeder("ExperienceReplay", self.source, buffer)

    def _set_steps_per_batch(self, steps_per_batch: float) -> None:
        ratio = Fraction(check_float("steps_per_batch", steps_per_batch, 1e-6)).limit_denominator(10**6)
        credit = self._credit
        credit.balance = credit.balance * ratio.denominator // credit.per_row  # It stays worth as many rows.
        credit.per_row, credit.per_batch = ratio.denominator, ratio.numerator

    buffer = Setting(lambda name, buffer: check_buffer(buffer), on_change=_feed, shown=True)
    batch_size = Setting(
        check_int, on_change=lambda self, size: check_batch_fits(size, self.buffer), shown=True, saved=True
    )
    warmup = Setting(
        lambda name, rows: check_int(name, rows, 0),
        on_change=lambda self, rows: check_warmup(rows, self.buffer),
        saved=True,
    )
    steps_per_batch = KeptSetting(lambda self: self._credit.per_batch / self._credit.per_row, _set_steps_per_batch)
    keys = Setting(check_chosen_keys)

    def _fb_settings(self) -> dict[str, Any]:
        ratio = Fraction(self._credit.per_batch, self._credit.per_row)
        return super()._fb_settings() | {"steps_per_batch": str(ratio)}
