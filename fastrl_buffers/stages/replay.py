"""ExperienceReplay: steps in, sampled batches out, at a fixed ratio."""

from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from tensordict import TensorDict, TensorDictBase

from .._checks import real, whole
from .._layout import unpack
from ..pipe import Pipe, State
from ..replay.buffer import ReplayBuffer


class ExperienceReplay(Pipe):
    """Adds each item to `buffer`, and yields one sample of `batch_size` per `steps_per_batch` rows added.

    The ratio holds whatever the items' sizes, and 0.25 means four batches a row. Items earn batches from
    the one that brings the buffer to `warmup` rows and lets it sample. Each batch is drawn when it is
    asked for, so it sees the priorities updated after the one before.
    """

    _shown = ("buffer", "_batch_size")

    def __init__(
        self,
        source: Iterable[Any],
        buffer: ReplayBuffer,
        batch_size: int,
        *,
        warmup: int = 0,
        steps_per_batch: float = 1,
    ) -> None:
        super().__init__(source)
        if not all(hasattr(buffer, name) for name in ("add", "sample", "can_sample", "capacity")):
            raise TypeError(f"buffer must be a ReplayBuffer, not {type(buffer).__name__}")
        self.buffer = buffer
        self._batch_size, self._warmup = whole("batch_size", batch_size), whole("warmup", warmup, 0)
        if self._warmup > buffer.capacity:
            raise ValueError(f"warmup={warmup} is never reached with a capacity of {buffer.capacity}; lower it")
        if isinstance(buffer, ReplayBuffer) and buffer.sampler._rows_needed(self._batch_size) > buffer.capacity:
            raise ValueError(
                f"batch_size={batch_size} distinct rows never fit a capacity of {buffer.capacity}; lower it"
            )
        # Whole numbers, so that a ratio such as 0.1 or 1/3 never drifts.
        ratio = Fraction(real("steps_per_batch", steps_per_batch, 1e-6)).limit_denominator(10**6)
        self._price, self._pay = ratio.numerator, ratio.denominator
        self._credit = 0

    def next(self) -> TensorDictBase:
        buffer = self.buffer
        due = self._credit >= self._price and buffer.can_sample(self._batch_size)
        while not due:
            item = next(self.source)
            buffer.add(item)
            if len(buffer) >= self._warmup and buffer.can_sample(self._batch_size):
                count = item.batch_size[0] if type(item) is TensorDict else unpack(item)[1]
                self._credit += self._pay * count
                due = self._credit >= self._price
        batch = buffer.sample(self._batch_size)
        self._credit -= self._price
        return batch

    def get_state(self) -> State:
        return super().get_state() | {"credit": self._credit}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._credit = initial_state["credit"] if initial_state else 0
