"""FramePool: the distinct frames of a key, each stored once and known by its number."""

import math

import numpy as np
import torch
from torch import Tensor

from ..core.layout import Field, Key
from ..kernels import frames
from ..kernels.frames import FREE, SIZE, USED
from .allocators import Allocator

_MOST_FRAMES = 2**31 - 1  # Frame numbers are int32.
_BATCH_BYTES = 1 << 20  # Of the rows whose frames are stored at once.


class FramePool:
    """The frames of one key and of its `next_` twin, with a count of the references to each.

    A leaf of three or more dimensions is split into frames along `axis`, and any other is one frame. A frame is kept
    as a row of unsigned words. Where a method takes `fullness`, that is the share of the table's rows that is in use,
    from which the pool judges how far to grow.
    """

    def __init__(self, allocator: Allocator, name: str, key: Key, field: Field, axis: int | None, rows: int) -> None:
        self._allocator, self._name, self._key, self._field = allocator, name, key, field
        shape = list(field.shape)
        if axis is None or len(shape) < 3:
            self._axis, self.frames_per_row = 0, 1
        elif -len(shape) <= axis < len(shape):
            self._axis = axis % len(shape)
            self.frames_per_row = shape.pop(axis)
        else:
            raise ValueError(f"frame_axis={axis} is not an axis of {key!r}, whose rows have the shape {shape}")
        self._frame_shape = tuple(shape)

        frame_bytes = field.nbytes // self.frames_per_row
        word_bytes = math.gcd(frame_bytes, 8)
        size = min(rows + rows // 16 + 2 * self.frames_per_row, _MOST_FRAMES // 2)
        buckets = 1 << max(rows, 4096 * self.frames_per_row).bit_length()
        self._state = allocator.array(f"{name}-state", (3,), np.int64)
        self._frames = allocator.array(
            f"{name}-frames", (size, frame_bytes // word_bytes), f"u{word_bytes}", growing=True
        )
        self._references = allocator.array(f"{name}-refs", (max(size, len(self._frames)),), np.int32)
        self._recent = allocator.array(f"{name}-recent", (buckets,), np.int32)

    def _grow(self, size: int) -> None:
        if size <= len(self._frames):
            return
        what = f"the {size:,} distinct frames that {self._key!r} is heading for"
        if size > _MOST_FRAMES:
            raise MemoryError(
                f"{what} are more than {_MOST_FRAMES:,}; check frame_axis, pass frame_axis=None, or lower capacity"
            )
        references = self._allocator.grow(f"{self._name}-refs", self._references[: len(self._frames)], size, what)
        grown = self._allocator.grow(f"{self._name}-frames", self._frames, size, what)
        self._state[SIZE] = size  # First, so that no process uses frames that the others do not know of.
        self._references, self._frames = references, grown

    def follow_growth(self) -> None:
        """Maps the frames that another process has added room for."""
        self._grow(self._state.item(SIZE))

    @property
    def used_frames(self) -> np.ndarray:
        """The frames `[n, words]` that have ever been in use, by number."""
        self.follow_growth()
        return self._frames[: self._state.item(USED)]

    def store(self, leaves: list[Tensor], fullness: float) -> list[Tensor]:
        """Stores the frames of these leaves, and returns their numbers `[rows, frames_per_row]` for each leaf.

        The leaves take turns row by row, so that a frame comes again soon after it was first seen.
        """
        count = len(leaves[0])
        numbers = np.empty((count, len(leaves), self.frames_per_row), np.int32)
        step = max(1, _BATCH_BYTES // self._field.nbytes)
        for start in range(0, count, step):
            parts = [leaf[start : start + step] for leaf in leaves]
            stacked = torch.stack([part.movedim(self._axis + 1, 1) if self._axis else part for part in parts], 1)
            words = self.as_words(stacked.reshape(-1).view(torch.uint8).numpy())
            self.store_words(words, numbers[start : start + step].reshape(-1), fullness)
        return [torch.from_numpy(numbers[:, i].copy()) for i in range(len(leaves))]

    def as_words(self, data: np.ndarray) -> np.ndarray:
        """The bytes of whole frames, viewed as `[n, words]`."""
        return data.view(self._frames.dtype).reshape(-1, self._frames.shape[1])

    def store_words(self, words: np.ndarray, numbers: np.ndarray, fullness: float) -> None:
        """Stores frames `[n, words]`, and writes their numbers into `numbers`."""
        while True:
            stored = frames.intern(self._frames, self._references, self._recent, self._state, words, numbers)
            if stored == len(words):
                return
            words, numbers = words[stored:], numbers[stored:]
            # At this rate a full table needs size / fullness. Early rows share least, so that factor is capped.
            self._grow(int(len(self._frames) * 1.125 * min(8, 1 / max(fullness, 1e-9))) + 1)

    def release(self, numbers: Tensor) -> None:
        """Drops one reference to each of these frames."""
        frames.release(self._references, self._state, numbers.numpy().reshape(-1))

    def read(self, numbers: Tensor) -> Tensor:
        """The leaf whose frames have the `numbers` `[..., frames_per_row]`."""
        batch_size, dtype = numbers.shape[:-1], self._field.dtype
        if not batch_size.numel():
            return torch.empty((*batch_size, *self._field.shape), dtype=dtype, device="cpu")
        words = self._frames.take(numbers.numpy().reshape(-1), axis=0)
        leaf = torch.from_numpy(words.view(np.uint8).reshape(-1)).view(dtype)
        if self._axis:
            leaf = leaf.view(-1, self.frames_per_row, *self._frame_shape).movedim(1, self._axis + 1).contiguous()
        return leaf.view(*batch_size, *self._field.shape)

    def recount(self, columns: list[Tensor]) -> None:
        """Counts the references anew from `columns`, which hold all frame numbers that are in use."""
        used = self._state.item(USED)
        references = sum(np.bincount(numbers.numpy().reshape(-1), minlength=used) for numbers in columns)
        # Releasing one extra reference to every frame puts the unused frames on the free list.
        self._references[:used] = references + 1
        self._state[FREE] = 0
        frames.release(self._references, self._state, np.arange(used, dtype=np.int32)[::-1].copy())
