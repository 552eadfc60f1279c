"""The stages that meet a buffer: steps in, sampled batches out, or both at a fixed ratio."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from tensordict import TensorDict, TensorDictBase

from ..core.checks import check_float, check_int
from ..core.layout import leaves_and_count
from ..core.pipe import Pipe, State, is_not_overridden, pull
from ..core.settings import Setting
from ..replay.buffer import ReplayBuffer
from ..replay.protocol import Buffer, check_buffer, check_warmup

_ADD = ReplayBuffer.add  # Before anyone patches it.


class ExperienceReplay(Pipe):
    """Adds each item to `buffer`, and yields one sample of `batch_size` per `steps_per_batch` rows added.

    The ratio holds whatever the items' sizes, and 0.25 means four batches a row. Items earn batches from
    the one that brings the buffer to `warmup` rows and lets it sample. Each batch is drawn when it is
    asked for, so it sees the priorities updated after the one before.
    """

    _fb_shown = ("buffer", "_batch_size")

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
        self._credit, self._pay = 0, 1
        self._set_batch_size(batch_size)
        self._set_warmup(warmup)
        self._set_steps_per_batch(steps_per_batch)
        self._patience: float = max(buffer.capacity, 10_000)  # The rows that may come before the first batch is earned.

    def _set_batch_size(self, batch_size: int) -> None:
        batch_size, buffer = check_int("batch_size", batch_size), self.buffer
        if isinstance(buffer, ReplayBuffer) and buffer.sampler._rows_needed(batch_size) > buffer.capacity:
            raise ValueError(
                f"batch_size={batch_size} distinct rows never fit a capacity of {buffer.capacity}; lower it"
            )
        self._batch_size = batch_size

    def _set_warmup(self, warmup: int) -> None:
        self._warmup = check_warmup(warmup, self.buffer)

    def _set_steps_per_batch(self, steps_per_batch: float) -> None:
        """A row earns `_pay` and a batch costs `_price`: whole numbers, so that a ratio such as 1/3 never drifts."""
        ratio = Fraction(check_float("steps_per_batch", steps_per_batch, 1e-6)).limit_denominator(10**6)
        self._credit = self._credit * ratio.denominator // self._pay
        self._price, self._pay, self._steps_per_batch = ratio.numerator, ratio.denominator, str(ratio)

    batch_size = Setting("_batch_size", assign=_set_batch_size)
    warmup = Setting("_warmup", assign=_set_warmup)
    steps_per_batch = Setting(lambda self: self._price / self._pay, assign=_set_steps_per_batch)

    def _fb_settings(self) -> dict[str, Any]:
        return {"batch_size": self._batch_size, "warmup": self._warmup, "steps_per_batch": self._steps_per_batch}

    def _wait(self, count: int) -> None:
        """Raises, rather than step for ever, if a whole buffer of rows has brought no first batch."""
        self._patience -= count
        if self._patience < 0:
            self._patience = max(self.buffer.capacity, 10_000)
            if len(self.buffer) < self._warmup:
                raise ValueError(f"warmup={self._warmup} is never reached: the buffer stays at {len(self.buffer)} rows")
            self.buffer.sample(self._batch_size)  # Its error says what is needed.

    def next(self) -> TensorDictBase:
        buffer = self.buffer
        due = self._credit >= self._price and buffer.can_sample(self._batch_size)
        while not due:
            item = pull(self.source) if is_not_overridden(buffer, "add", _ADD) else next(self.source)
            buffer.add(item)
            count = item.batch_size[0] if type(item) is TensorDict else leaves_and_count(item)[1]
            if len(buffer) >= self._warmup and buffer.can_sample(self._batch_size):
                self._credit, self._patience = self._credit + self._pay * count, math.inf
                due = self._credit >= self._price
            else:
                self._wait(count)
        batch = buffer.sample(self._batch_size)
        self._credit -= self._price
        return batch

    def get_state(self) -> State:
        return super().get_state() | {"credit": self._credit}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._credit = initial_state["credit"] if initial_state else 0
