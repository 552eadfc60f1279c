"""Batches: an endless source of samples from a buffer."""

import math
import time
from collections.abc import Iterable

from tensordict import TensorDictBase

from ..core.checks import check_float
from ..core.leaves import Key
from ..core.pipe import Pipe, derived
from ..core.settings import Setting
from ..core.spec import Spec
from ..replay.argument_checks import check_batch_shape
from ..replay.base import check_chosen_keys
from ..replay.protocol import Buffer, check_batch_fits, check_buffer, sample_from
from .prefetch import idle
from .store import sample_spec


def _check_batch_size(name: str, batch_size: int | tuple[int, int]) -> int | tuple[int, ...]:
    shape = check_batch_shape(batch_size)
    return shape if len(shape) > 1 else shape[0]


def _check_wait(name: str, wait: bool | float) -> bool | float:
    return wait if isinstance(wait, bool) else check_float(name, wait)


class Batches(Pipe):
    """An endless source of samples from `buffer`.

    Args:
        batch_size: A number, or `(updates, batch)` for that many independent batches in each item.
        keys: The keys to read, as in `ReplayBuffer.sample`.
        wait: What happens while the buffer cannot sample. False raises an error. True waits until another thread or
            process has added enough, and a number waits that many seconds before it raises a TimeoutError.
    """

    buffer = Setting(lambda name, buffer: check_buffer(buffer), shown=True)
    batch_size = Setting(_check_batch_size, shown=True, saved=True)
    keys = Setting(check_chosen_keys)
    wait = Setting(_check_wait)

    def __init__(
        self,
        buffer: Buffer,
        batch_size: int | tuple[int, int],
        *,
        keys: Iterable[Key] | None = None,
        wait: bool | float = False,
    ) -> None:
        super().__init__()
        self.buffer, self.batch_size, self.keys, self.wait = buffer, batch_size, keys, wait

    _fb_way_to_end = "give its buffer, or Epochs(buffer, batch_size), in its place"

    def _fb_is_endless(self) -> bool:
        return True

    @derived
    def spec(self) -> Spec:
        spec = sample_spec(self.buffer)
        return spec.replace(batch_dims=2) if isinstance(self.batch_size, tuple) else spec

    def next(self) -> TensorDictBase:
        if self.wait is not False:
            self._wait_for_buffer()
        return sample_from(self.buffer, self.batch_size, self.keys)

    def _wait_for_buffer(self) -> None:
        deadline = time.monotonic() + (math.inf if self.wait is True else self.wait)
        while not self.buffer.can_sample(self.batch_size):
            check_batch_fits(check_batch_shape(self.batch_size)[-1], self.buffer)
            if self._fb_halted or self._fb_closed:
                raise RuntimeError("this Batches is closed; build a new one")
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"{self.buffer!r} still cannot sample batch_size={self.batch_size} after wait={self.wait:g} "
                    "seconds; check that another thread or process adds to it, or wait longer"
                )
            idle()
