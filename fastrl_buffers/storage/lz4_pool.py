"""Lz4Pool: frames that are compressed without loss. `kernels/lz4_frames.py` says how."""

import math

import numpy as np
import torch
from torch import Tensor

from ..core.leaves import Field, Key
from ..core.private_apis import lz4_functions
from ..kernels import lz4_frames
from ..kernels.memory import handles_of
from ..kernels.threads import share
from .allocators import Allocator
from .frame_log import FrameLog
from .pool import DamagedFrame, Filling, FrameShape, Pool, layouts_by_count

_RAW_FRAMES_BYTES = 1 << 22  # The newest frames are also kept raw, in up to this much memory, to compare new ones with.
_DECODING_COST = 4  # To decode a byte takes about as long as to copy this many.


def rows_that_share(capacity: int) -> int:
    """How many rows later a compressed frame may still be shared. Without a limit, one could hold its page for ever."""
    return min(capacity, max(capacity // 16, 1 << 14))


class Lz4Pool(FrameLog, Pool):
    codec = "lz4"

    def __init__(self, allocator: Allocator, name: str, key: Key, shape: FrameShape, rows: int) -> None:
        super().__init__(allocator, name, f"the compressed frames of {key!r}")
        self.numbers = Field(torch.int64, (shape.count,))
        self._shape = shape
        self._leaves, self._numbers = layouts_by_count(shape.frames_first), layouts_by_count(self.numbers)
        self._sharing_rows = rows_that_share(rows)
        buckets = min(max(rows // 8, 256, 8 * shape.count), 1 << 14)
        self._recent = allocator.array(f"{name}-recent", (buckets, lz4_frames.WAYS), lz4_frames.RECENT_ENTRY)
        raw_count = max(1, min(_RAW_FRAMES_BYTES // shape.frame_bytes, rows // 256))
        self._raw_frames = allocator.array(f"{name}-raw", (raw_count, shape.frame_bytes), np.uint8)
        self._raw_numbers = allocator.array(f"{name}-raw-numbers", (raw_count,), np.int64)
        self._scratch = lz4_frames.new_scratch(shape.frame_bytes)
        self._progress = allocator.array(f"{name}-progress", (3,), np.int64)

    def store(self, leaves: list[Tensor], filling: Filling) -> list[Tensor]:
        shape, rows = self._shape, leaves[0].shape[0]
        leaves, numbers = [*map(shape.split, leaves)], self._numbers[len(leaves)].empty((rows,))
        stored = 0
        while True:
            stored = lz4_frames.store(
                self._current_log(),
                lz4_functions(),
                self._scratch,
                self._recent,
                self._raw_frames,
                self._raw_numbers,
                self._progress,
                handles_of(leaves),
                handles_of(numbers),
                (len(leaves), shape.count, shape.frame_bytes),
                (filling.serial, self._sharing_rows),
                stored,
                rows,
            )
            if stored == rows * len(leaves) * shape.count:
                return numbers
            self._add_slab()

    def read(self, numbers: list[Tensor]) -> list[Tensor]:
        log, shape, layout = self._current_log(), self._shape, self._leaves[len(numbers)]
        batch_size = (*numbers[0].shape,)[:-1]
        leaves, count = layout.empty(batch_size), math.prod(batch_size)
        sizes = len(leaves), shape.count, shape.frame_bytes

        def decode(start: int, stop: int) -> None:
            scratch, handles = lz4_frames.new_scratch(shape.frame_bytes), (handles_of(numbers), handles_of(leaves))
            row = lz4_frames.read(log, lz4_functions()[1], scratch, *handles, sizes, start, stop)
            if row >= 0:
                raise DamagedFrame(row)

        share(decode, count, _DECODING_COST * count * layout.nbytes)
        return [shape.join(leaf) for leaf in leaves]

    def recount(self, columns: list[Tensor]) -> None:
        self._recent[:] = self._raw_numbers[:] = 0  # A writer that was killed may have left them half written.
        super().recount(columns)
