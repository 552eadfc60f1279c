"""What the rest of the package needs of anything that acts as a buffer."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from tensordict import TensorDictBase

from ..core.checks import check_int
from .base import Keys
from .buffer import ReplayBuffer
from .joining import JoinedBuffer


class Buffer(Protocol):
    """What the stages need: a ReplayBuffer, a Mixer, a ShardedBuffer, or a user's class with these members."""

    @property
    def capacity(self) -> int: ...

    def __len__(self) -> int: ...

    def add(self, steps: Any, error: Any = None) -> Any: ...

    def can_sample(self, batch_size: int) -> bool: ...

    def sample(self, batch_size: int) -> TensorDictBase: ...


class RemoteBuffer(JoinedBuffer):
    """The base of a buffer that has ReplayBuffer's methods, but keeps its rows in other processes."""

    sampler: Any

    def _fb_priorities_at(self, position: slice) -> np.ndarray:
        """The priorities of the rows `self[position]`."""
        raise NotImplementedError

    def _fb_has_room_for(self, leaves: Mapping[Any, Any], count: int) -> bool:
        """Whether these rows can be added without pushing others out of the part that takes them."""
        raise NotImplementedError

    def _fb_saver(self) -> Any:
        """An object with BufferSaver's methods. Its checkpoint entry lists a ReplayBuffer's entry for each shard."""
        raise NotImplementedError


AnyBuffer = ReplayBuffer | RemoteBuffer


def check_buffer(buffer: Buffer) -> Buffer:
    if not all(hasattr(buffer, name) for name in ("add", "sample", "can_sample", "capacity")):
        raise TypeError(f"buffer must be a ReplayBuffer or a Mixer, not {type(buffer).__name__}")
    return buffer


def sample_from(buffer: Any, batch_size: int | tuple[int, ...], keys: Keys) -> TensorDictBase:
    """A user's own `sample` may take no `keys`, so it is given them only if there are any."""
    return buffer.sample(batch_size) if keys is None else buffer.sample(batch_size, keys=keys)


def check_batch_fits(batch_size: int, buffer: Buffer) -> None:
    if isinstance(buffer, ReplayBuffer) and buffer.sampler.distinct and batch_size > buffer.capacity:
        raise ValueError(f"batch_size={batch_size} distinct rows never fit a capacity of {buffer.capacity}; lower it")


def check_warmup(warmup: int, buffer: Buffer) -> int:
    rows = check_int("warmup", warmup, 0)
    if rows > buffer.capacity:
        raise ValueError(f"warmup={warmup} is never reached with a capacity of {buffer.capacity}; lower it")
    return rows
