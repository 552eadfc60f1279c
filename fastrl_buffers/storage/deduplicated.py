"""DeduplicatedTable: the table of `optimize_memory`, which stores equal frames once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..core.layout import Field, Key, Layout, Rows, key_path
from ..core.steps import is_next, next_key
from .allocators import Allocator
from .frame_pool import FramePool
from .journaled import new_packed_table
from .serials import Counters, slot_views
from .table import Segment, Table

_SMALL = 16  # A leaf of no more bytes than this is cheaper to store twice than to refer to.


def keys_to_pool(layout: Layout) -> list[list[Key]]:
    """The groups of keys that share a pool: each `x` with its `next_x`, and frame stacks in `obs` that have none."""
    groups = []
    for key, field in layout.fields.items():
        if field.nbytes <= _SMALL or is_next(key):
            continue
        if layout.fields.get(next_key(key)) == field:
            groups.append([key, next_key(key)])
        elif key_path(key)[0] == "obs" and len(field.shape) >= 3:
            groups.append([key])
    return groups


class DeduplicatedTable(Table):
    """Packed rows in which each pooled key holds the numbers of its frames, and a `FramePool` for each group of keys.

    An export is those packed rows, and then for each pool the frames that they refer to.
    """

    appends_atomically = False  # One that is stopped leaves the pools' reference counts wrong.

    def __init__(
        self, layout: Layout, capacity: int, counters: Counters, allocator: Allocator, frame_axis: int | None
    ) -> None:
        self.layout = layout
        self.capacity = capacity
        self._groups = [
            (keys, FramePool(allocator, f"pool{i}", keys[0], layout.fields[keys[0]], frame_axis, capacity))
            for i, keys in enumerate(keys_to_pool(layout))
        ]
        self._pools = {key: pool for keys, pool in self._groups for key in keys}
        pooled_keys = [[list(key_path(key)) for key in keys] for keys, _ in self._groups]
        self.encoding = {"frame_axis": frame_axis, "keys": pooled_keys}

        numbers = {key: Field(torch.int32, (pool.frames_per_row,)) for key, pool in self._pools.items()}
        self._packed = new_packed_table(Layout(layout.fields | numbers), capacity, counters, allocator)
        self._parts = {layout.keys: self._packed.layout}  # By their keys, the parts that have been selected of it.

    @property
    def counters(self) -> Counters:
        return self._packed.counters

    @counters.setter
    def counters(self, counters: Counters) -> None:
        self._packed.counters = counters

    def append(self, rows: Rows) -> None:
        oldest, written = self.counters.serial_range(self.capacity)
        leaving = np.arange(oldest, min(written, written + rows.count - self.capacity))
        replaced = self._frame_numbers(leaving, rows.layout.keys) if len(leaving) else {}
        self._packed.append(self._store_frames(rows))
        self._release(replaced)

    def read(self, serials: np.ndarray, part: Layout | None = None) -> dict[Key, Tensor]:
        leaves = self._packed.read(serials, self._packed_part((part or self.layout).keys))
        for key, pool in self._pools.items():
            if key in leaves:
                pool.follow_growth()
                leaves[key] = pool.read(leaves[key])
        return leaves

    def write(self, serials: np.ndarray, rows: Rows) -> None:
        replaced = self._frame_numbers(serials, rows.layout.keys)
        self._packed.write(serials, self._store_frames(rows))
        self._release(replaced)

    def repair(self) -> None:
        self._packed.repair()
        numbers = self._frame_numbers(np.arange(*self.counters.serial_range(self.capacity)), self.layout.keys)
        for keys, pool in self._groups:
            pool.follow_growth()
            pool.recount([numbers[key] for key in keys])

    @property
    def nbytes(self) -> int:
        raw = super().nbytes
        return self._packed.nbytes + sum(min(pool.used_frames.nbytes, raw) for _, pool in self._groups)

    def export(self, start: int, stop: int) -> list[list[np.ndarray]]:
        rows = np.concatenate(slot_views(self._packed.data, start, stop))
        blobs = [[rows]]
        for keys, pool in self._groups:
            columns = self._number_columns(rows, keys)
            distinct, places = np.unique(columns, return_inverse=True)
            for column, numbers in zip(columns, places):
                column[:] = numbers
            blobs.append([pool.used_frames.take(distinct, axis=0)])
        return blobs

    def absorb(self, segments: Sequence[Segment]) -> None:
        for start, first, stop, blobs in segments:
            rows = blobs[0].read().reshape(stop - start, self._packed.layout.width)[first - start :]
            fullness = (stop - self.counters.oldest) / self.capacity
            for (keys, pool), blob in zip(self._groups, blobs[1:], strict=True):
                self._absorb_frames(self._number_columns(rows, keys), pool, pool.as_words(blob.read()), fullness)
            before, after = slot_views(self._packed.data, first, stop)
            before[:] = rows[: len(before)]
            after[:] = rows[len(before) :]
            self.counters.written = stop
        self.repair()

    @staticmethod
    def _absorb_frames(columns: list[np.ndarray], pool: FramePool, frames: np.ndarray, fullness: float) -> None:
        """Stores the exported `frames` that `columns` refer to, and writes their new numbers into the columns."""
        distinct, places = np.unique(columns, return_inverse=True)
        if not np.array_equal(distinct, np.arange(len(frames))):
            frames = frames[distinct]
        new_numbers = np.empty_like(distinct)
        pool.store_words(frames, new_numbers, fullness)
        for column, numbers in zip(columns, new_numbers[places]):
            column[:] = numbers

    def _packed_part(self, keys: tuple[Key, ...]) -> Layout:
        if keys not in self._parts:
            self._parts[keys] = self._packed.layout.select(keys)
        return self._parts[keys]

    def _store_frames(self, rows: Rows) -> Rows:
        """Stores the rows' frames, and returns the rows with numbers in their place."""
        leaves = rows.leaves()
        skipped = max(0, rows.count - self.capacity)  # The same append overwrites these, so they need no frames.
        oldest, written = self.counters.serial_range(self.capacity)
        fullness = min(1, (written - oldest + rows.count) / self.capacity)
        for group, pool in self._groups:
            pool.follow_growth()
            keys = [key for key in group if key in leaves]
            if keys:
                for key, numbers in zip(keys, pool.store([leaves[key][skipped:] for key in keys], fullness)):
                    leaves[key] = torch.nn.functional.pad(numbers, (0, 0, skipped, 0)) if skipped else numbers
        return Rows(self._packed_part(rows.layout.keys), rows.count, list(leaves.values()))

    def _frame_numbers(self, serials: np.ndarray, keys: tuple[Key, ...]) -> dict[Key, Tensor]:
        """The frame numbers that these rows have under those of the keys that are pooled."""
        return self._packed.read(serials, self._packed_part(tuple(key for key in keys if key in self._pools)))

    def _release(self, frame_numbers: dict[Key, Tensor]) -> None:
        for key, numbers in frame_numbers.items():
            self._pools[key].release(numbers)

    def _number_columns(self, rows: np.ndarray, keys: list[Key]) -> list[np.ndarray]:
        """For each of these pooled keys, a view of its frame numbers in packed rows."""
        layout = self._packed.layout
        return [rows[:, layout.offsets[key] :][:, : layout.fields[key].nbytes].view(np.int32) for key in keys]
