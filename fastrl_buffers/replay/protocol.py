"""What the stages need of a buffer."""

from typing import Any, Protocol

from tensordict import TensorDictBase

from ..core.checks import check_int


class Buffer(Protocol):
    """A ReplayBuffer, a Mixer or a ShardedBuffer."""

    @property
    def capacity(self) -> int: ...

    def __len__(self) -> int: ...

    def add(self, steps: Any, error: Any = None) -> None: ...

    def can_sample(self, batch_size: int) -> bool: ...

    def sample(self, batch_size: int) -> TensorDictBase: ...


def check_buffer(buffer: Buffer) -> Buffer:
    if not all(hasattr(buffer, name) for name in ("add", "sample", "can_sample", "capacity")):
        raise TypeError(f"buffer must be a ReplayBuffer or a Mixer, not {type(buffer).__name__}")
    return buffer


def check_warmup(warmup: int, buffer: Buffer) -> int:
    if check_int("warmup", warmup, 0) > buffer.capacity:
        raise ValueError(f"warmup={warmup} is never reached with a capacity of {buffer.capacity}; lower it")
    return check_int("warmup", warmup, 0)
