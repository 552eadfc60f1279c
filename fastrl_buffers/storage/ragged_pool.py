"""RaggedPool: the entries of a ragged leaf, and of its `next_` twin, as they are."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.devices import send
from ..core.leaves import Field, Key, RaggedField
from ..core.ragged import bytes_of, ragged_of, values_in
from ..kernels import entries
from ..kernels.frame_log import HEADER
from ..kernels.memory import handles_of
from .allocators import Allocator
from .frame_log import FrameLog
from .lz4_pool import rows_that_share
from .pool import DamagedFrame, Filling, Pool

_MOST_RECENT = 1 << 14  # Several times the lanes of a step, so that few entries of one step take each other's place.
_MOST_REPEATED_BYTES = 16 << 20


class RaggedPool(FrameLog, Pool):
    """The entries lie on the host, and are read onto `device`. Equal ones that come close together share a record."""

    codec = None

    def __init__(
        self, allocator: Allocator, name: str, key: Key, field: RaggedField, rows: int, device: torch.device
    ) -> None:
        super().__init__(allocator, name, f"the entries of {key!r}")
        self.numbers = Field(torch.int64, (math.prod(field.shape),))
        self._field, self._device = field, device
        self._value_bytes = field.kind.value_bytes
        self._sharing_rows = rows_that_share(rows)
        self._recent = allocator.array(f"{name}-recent", (min(max(rows, 256), _MOST_RECENT),), entries.RECENT_RECORD)

    def store(self, leaves: list[Any], filling: Filling) -> list[Tensor]:
        parts = [leaf.entries_in_order() for leaf in leaves]
        arrays = [array for part in parts for array in (bytes_of(part.values), part.offsets)]
        if any(len(data) != offsets[-1] * self._value_bytes for data, offsets in zip(arrays[::2], arrays[1::2])):
            raise ValueError(f"the values of {self._what} have been resized; make a new Ragged of them")
        longest = max(int(part.lengths.max(initial=0)) for part in parts) * self._value_bytes
        scratch = np.empty((2, longest - longest % HEADER + 2 * HEADER), np.uint8)
        addresses, done = np.empty((len(parts), len(parts[0])), np.int64), 0
        sizes = max(map(len, arrays[::2])), self._value_bytes, self.numbers.shape[0]
        while True:
            serials, log = (filling.serial, self._sharing_rows), self._current_log()
            done = entries.store(log, self._recent, scratch, handles_of(arrays), sizes, serials, addresses, done)
            if done == addresses.size:
                return [*map(torch.from_numpy, addresses.reshape(len(leaves), leaves[0].shape[0], *self.numbers.shape))]
            self._add_slab()

    def read(self, numbers: list[Tensor]) -> list[Tensor]:
        leaves = []
        for column in numbers:
            addresses = column.numpy(force=True)
            leaves.append(self._read(addresses.ravel(), addresses.shape[:-1] + self._field.shape))
        return leaves

    def _read(self, addresses: np.ndarray, shape: tuple[int, ...]) -> Tensor:
        log, kind, offsets = self._current_log(), self._field.kind, np.empty(len(addresses) + 1, np.int64)
        damaged = entries.measure(log, addresses, self._value_bytes, offsets)
        if damaged < 0:
            nbytes = offsets.item(-1) * self._value_bytes
            if nbytes > _MOST_REPEATED_BYTES and len(shape) > 1:  # Padding repeats an episode's last entry.
                distinct, places = np.unique(addresses, return_inverse=True)
                if 2 * len(distinct) <= len(addresses):
                    return self._read(distinct, distinct.shape)[torch.from_numpy(places.reshape(shape))]
            data = np.empty(nbytes, np.uint8)
            damaged = entries.read(log, addresses, self._value_bytes, offsets, data)
        if damaged >= 0:
            raise DamagedFrame(damaged // self.numbers.shape[0])
        return ragged_of(send(values_in(data, kind), self._device), offsets, shape, kind.is_text)

    def export(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """It tests the checksums, so that a checkpoint that cannot be loaded never replaces one that can."""
        blob, places = super().export(numbers)
        if not entries.are_sound(blob, self._value_bytes):
            raise DamagedFrame
        return blob, places

    def absorb(self, blob: np.ndarray, wanted: np.ndarray, filling: Filling) -> np.ndarray:
        if not entries.are_sound(blob, self._value_bytes):
            raise DamagedFrame
        return super().absorb(blob, wanted, filling)

    def recount(self, columns: list[Tensor]) -> None:
        self._recent[:] = 0  # A writer that was killed may have left it half written.
        super().recount(columns)
