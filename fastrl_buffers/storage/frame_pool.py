"""FramePool: the distinct frames of a key, each stored once and known by its number."""

import math

import numpy as np
import torch
from torch import Tensor

from ..core.leaves import Field, Key
from ..kernels import frames, memory
from ..kernels.frames import FREE, SIZE, USED
from .allocators import Allocator
from .pool import Filling, FrameShape, Pool, layouts_by_count

_MOST_FRAMES = 2**31 - 1  # Frame numbers are int32.
_BATCH_BYTES = 1 << 20  # Of the rows whose frames are stored at once.


class FramePool(Pool):
    """The frames of one key and of its `next_` twin, as they are. A frame is kept as a row of unsigned words."""

    codec = None

    def __init__(self, allocator: Allocator, name: str, key: Key, shape: FrameShape, rows: int) -> None:
        self._allocator, self._name, self._key, self._shape = allocator, name, key, shape
        self.numbers = Field(torch.int32, (shape.count,))
        self._leaves = layouts_by_count(shape.frames_first)
        self._whole_frame = np.array([[0, shape.frame_bytes]])  # As the `columns` of `kernels.memory`.

        frame_bytes = shape.frame_bytes
        word_bytes = math.gcd(frame_bytes, 8)
        size = min(rows + rows // 16 + 2 * shape.count, _MOST_FRAMES // 2)
        buckets = 1 << max(rows, 4096 * shape.count).bit_length()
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

    def _follow_growth(self) -> None:
        """Maps the frames that another process has added room for."""
        self._grow(self._state.item(SIZE))

    @property
    def nbytes(self) -> int:
        self._follow_growth()
        return int(np.count_nonzero(self._references[: self._state.item(USED)] > 0)) * self._shape.frame_bytes

    def store(self, leaves: list[Tensor], filling: Filling) -> list[Tensor]:
        self._follow_growth()
        count, shape = len(leaves[0]), self._shape
        numbers = np.empty((count, len(leaves), shape.count), np.int32)
        step = max(1, _BATCH_BYTES // shape.field.nbytes)
        for start in range(0, count, step):
            # numpy stacks them, since torch's threads would spin on the cores that a video's decoder needs.
            parts = [shape.split(leaf[start : start + step]).contiguous().flatten(1) for leaf in leaves]
            words = self._as_words(np.stack([part.view(torch.uint8).numpy() for part in parts], 1).reshape(-1))
            self._store_words(words, numbers[start : start + step].reshape(-1), filling.fullness)
        return [torch.from_numpy(numbers[:, i].copy()) for i in range(len(leaves))]

    def _as_words(self, data: np.ndarray) -> np.ndarray:
        """The bytes of whole frames, viewed as `[n, words]`."""
        return data.view(self._frames.dtype).reshape(-1, self._frames.shape[1])

    def _store_words(self, words: np.ndarray, numbers: np.ndarray, fullness: float) -> None:
        """Stores frames `[n, words]`, and writes their numbers into `numbers`."""
        while True:
            stored = frames.intern(self._frames, self._references, self._recent, self._state, words, numbers)
            if stored == len(words):
                return
            words, numbers = words[stored:], numbers[stored:]
            # At this rate a full table needs size / fullness. Early rows share least, so that factor is capped.
            self._grow(int(len(self._frames) * 1.125 * min(8, 1 / max(fullness, 1e-9))) + 1)

    def release(self, numbers: Tensor) -> None:
        frames.release(self._references, self._state, numbers.numpy().reshape(-1))

    def read(self, numbers: list[Tensor]) -> list[Tensor]:
        self._follow_growth()
        table, leaves = self._frames.view(np.uint8), self._leaves[len(numbers)].empty(numbers[0].shape[:-1])
        for column, leaf in zip(numbers, leaves):
            memory.gather(table, column.numpy().ravel(), self._whole_frame, [leaf])
        return [*map(self._shape.join, leaves)]

    def export(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self._follow_growth()
        return self._frames.take(numbers, axis=0), np.arange(len(numbers))

    def absorb(self, blob: np.ndarray, wanted: np.ndarray, filling: Filling) -> np.ndarray:
        words = self._as_words(blob)
        if not np.array_equal(wanted, np.arange(len(words))):
            words = words[wanted]
        numbers = np.empty(len(wanted), np.int32)
        self._store_words(words, numbers, filling.fullness)
        return numbers

    def recount(self, columns: list[Tensor]) -> None:
        self._follow_growth()
        used = self._state.item(USED)
        references = sum(np.bincount(numbers.numpy().reshape(-1), minlength=used) for numbers in columns)
        # Releasing one extra reference to every frame puts the unused frames on the free list.
        self._references[:used] = references + 1
        self._state[FREE] = 0
        frames.release(self._references, self._state, np.arange(used, dtype=np.int32)[::-1].copy())
