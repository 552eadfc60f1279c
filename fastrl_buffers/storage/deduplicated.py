"""optimize_memory: a table whose observations are numbers of frames in a pool."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.layout import Field, Key, Layout, Rows, key_path
from ..core.steps import is_next, next_key
from ..kernels import frames
from ..kernels.frames import FREE, SIZE, USED
from .allocators import Allocator, Files, SizeCounter
from .journaled import JournaledTable
from .table import PackedTable, runs, serial_range

_SMALL = 16  # A leaf of no more bytes than this is cheaper to store twice than to refer to.
_MOST_FRAMES = 2**31 - 1


class _Pool:
    """The frames of one leaf and its `next_` twin. A leaf of three or more dimensions is split along `axis`."""

    def __init__(
        self, arena: Allocator | SizeCounter, name: str, key: Key, field: Field, axis: int | None, rows: int
    ) -> None:
        self._arena, self._name, self._key, self._dtype = arena, name, key, field.dtype
        shape = list(field.shape)
        if axis is None or len(shape) < 3:
            self._axis, self._shape = 0, (1, *shape)
        elif -len(shape) <= axis < len(shape):
            self._axis, self._shape = axis % len(shape), (shape.pop(axis), *shape)
        else:
            raise ValueError(f"frame_axis={axis} is not an axis of {key!r}, whose rows have the shape {shape}")
        self._field, self.per_row = field, self._shape[0]
        nbytes = field.nbytes // self.per_row
        word = math.gcd(nbytes, 8)
        self._state = arena.array(f"{name}-state", (3,), np.int64)
        size = min(rows + rows // 16 + 2 * self.per_row, _MOST_FRAMES // 2)
        self._frames = arena.array(f"{name}-frames", (size, nbytes // word), f"u{word}", growing=True)
        self._refs = arena.array(f"{name}-refs", (max(size, len(self._frames)),), np.int32)
        self._recent = arena.array(f"{name}-recent", (1 << max(rows, 4096 * self.per_row).bit_length(),), np.int32)

    def _resize(self, size: int) -> None:
        """Also follows another process that has grown the files."""
        if size > len(self._frames):
            assert not isinstance(self._arena, SizeCounter)
            what = f"the {size:,} distinct frames that {self._key!r} is heading for"
            if size > _MOST_FRAMES:
                raise MemoryError(
                    f"{what} are more than {_MOST_FRAMES:,}; check frame_axis, pass frame_axis=None, or lower capacity"
                )
            refs = self._arena.grow(f"{self._name}-refs", self._refs[: len(self._frames)], size, what)
            grown = self._arena.grow(f"{self._name}-frames", self._frames, size, what)
            self._state[SIZE] = size  # First, so that no process uses frames that the others do not know of.
            self._refs, self._frames = refs, grown

    def follow(self) -> None:
        self._resize(self._state.item(SIZE))

    def intern(self, leaves: list[Tensor], fullness: float) -> list[Tensor]:
        """The numbers `[rows, frames]` of each leaf's frames. `fullness` is the share of the table in use.

        The leaves take turns row by row, so that a frame comes again soon after it was first seen.
        """
        count, words = len(leaves[0]), self._frames.shape[1]
        numbers = np.empty((count, len(leaves), self.per_row), np.int32)
        step = max(1, (1 << 20) // self._field.nbytes)
        for start in range(0, count, step):
            parts = [leaf[start : start + step] for leaf in leaves]
            given = torch.stack([part.movedim(self._axis + 1, 1) if self._axis else part for part in parts], 1)
            rest = given.reshape(-1).view(torch.uint8).numpy().view(self._frames.dtype).reshape(-1, words)
            self.number(rest, numbers[start : start + step].reshape(-1), fullness)
        return [torch.from_numpy(numbers[:, i].copy()) for i in range(len(leaves))]

    def number(self, given: np.ndarray, numbers: np.ndarray, fullness: float) -> None:
        """Fills in the `numbers` of frames that are `given` as rows of words."""
        while (done := frames.intern(self._frames, self._refs, self._recent, self._state, given, numbers)) < len(given):
            given, numbers = given[done:], numbers[done:]
            # At this rate a full table needs size / fullness. Early rows share least, so that is capped.
            self._resize(int(len(self._frames) * 1.125 * min(8, 1 / max(fullness, 1e-9))) + 1)

    @property
    def words(self) -> np.ndarray:
        """The frames that have been in use."""
        self.follow()
        return self._frames[: self._state.item(USED)]

    def copy_used(self, memo: dict[int, Any]) -> None:
        used = self.words
        memo[id(self._frames)] = copied = np.zeros(self._frames.shape, self._frames.dtype)
        copied[: len(used)] = used

    def release(self, numbers: Tensor) -> None:
        frames.release(self._refs, self._state, numbers.numpy().reshape(-1))

    def read(self, numbers: Tensor) -> Tensor:
        size = numbers.shape[:-1]
        if not size.numel():
            return torch.empty((*size, *self._field.shape), dtype=self._dtype, device="cpu")
        words = self._frames.take(numbers.numpy().reshape(-1), axis=0)
        leaf = torch.from_numpy(words.view(np.uint8).reshape(-1)).view(self._dtype)
        if self._axis:
            leaf = leaf.view(-1, *self._shape).movedim(1, self._axis + 1).contiguous()
        return leaf.view(*size, *self._field.shape)

    def recount(self, columns: list[Tensor]) -> None:
        """Sets the counts anew from all references that there are."""
        used = self._state.item(USED)
        refs = sum(np.bincount(numbers.numpy().reshape(-1), minlength=used) for numbers in columns)
        self._refs[:used], self._state[FREE] = refs + 1, 0
        frames.release(self._refs, self._state, np.arange(used, dtype=np.int32)[::-1].copy())


def twins(layout: Layout) -> list[list[Key]]:
    """The groups of keys that share a pool: each `x` with its `next_x`, and stacks in `obs` that have none."""
    groups = []
    for key, field in layout.fields.items():
        top, twin = key_path(key)[0], next_key(key)
        if field.nbytes > _SMALL and not is_next(key):
            if layout.fields.get(twin) == field:
                groups.append([key, twin])
            elif top == "obs" and len(field.shape) >= 3:
                groups.append([key])
    return groups


class DeduplicatedTable:
    """Reads and writes as a `PackedTable` does. After a write that was stopped, it needs `repair`."""

    def __init__(
        self, layout: Layout, capacity: int, counters: np.ndarray, arena: Allocator | SizeCounter, axis: int | None
    ) -> None:
        self.layout, self.capacity, self.counters = layout, capacity, counters
        self._groups = [
            (keys, _Pool(arena, f"pool{i}", keys[0], layout.fields[keys[0]], axis, capacity))
            for i, keys in enumerate(twins(layout))
        ]
        self._pools = {key: pool for keys, pool in self._groups for key in keys}
        numbers = {key: Field(torch.int32, (pool.per_row,)) for key, pool in self._pools.items()}
        inner = Layout(layout.fields | numbers)
        self.numbered: PackedTable
        if isinstance(arena, Files):
            self.numbered = JournaledTable(inner, capacity, counters, arena)
        else:
            data = arena.array("rows", (capacity, inner.width), np.uint8)
            self.numbered = PackedTable(inner, capacity, counters, data)
        self._parts: dict[tuple[Key, ...], Layout] = {inner.keys: inner}

    def _inner(self, keys: tuple[Key, ...]) -> Layout:
        if keys not in self._parts:
            self._parts[keys] = self.numbered.layout.select(keys)
        return self._parts[keys]

    def _numbered(self, rows: Rows) -> Rows:
        """The rows with numbers for frames. Those that the same append will overwrite get no frames."""
        leaves, skipped = rows.leaves(), max(0, rows.count - self.capacity)
        oldest, written = serial_range(self.counters, self.capacity)
        fullness = min(1, (written - oldest + rows.count) / self.capacity)
        for keys, pool in self._groups:
            pool.follow()
            if keys := [key for key in keys if key in leaves]:
                for key, numbers in zip(keys, pool.intern([leaves[key][skipped:] for key in keys], fullness)):
                    leaves[key] = torch.nn.functional.pad(numbers, (0, 0, skipped, 0)) if skipped else numbers
        return Rows(self._inner(rows.layout.keys), rows.count, list(leaves.values()))

    def _numbers(self, serials: np.ndarray, keys: tuple[Key, ...]) -> dict[Key, Tensor]:
        return self.numbered.read(serials, self._inner(tuple(key for key in keys if key in self._pools)))

    def _release(self, replaced: dict[Key, Tensor]) -> None:
        for key, numbers in replaced.items():
            self._pools[key].release(numbers)

    def append(self, rows: Rows) -> None:
        oldest, written = serial_range(self.counters, self.capacity)
        leaving = np.arange(oldest, min(written, written + rows.count - self.capacity))
        replaced = self._numbers(leaving, rows.layout.keys) if len(leaving) else {}
        self.numbered.append(self._numbered(rows))
        self._release(replaced)

    def write(self, serials: np.ndarray, rows: Rows) -> None:
        replaced = self._numbers(serials, rows.layout.keys)
        self.numbered.write(serials, self._numbered(rows))
        self._release(replaced)

    def read(self, serials: np.ndarray, part: Layout | None = None) -> dict[Key, Tensor]:
        leaves = self.numbered.read(serials, self._inner((part or self.layout).keys))
        for key, pool in self._pools.items():
            if key in leaves:
                pool.follow()
                leaves[key] = pool.read(leaves[key])
        return leaves

    @property
    def pooled_keys(self) -> list[list[Key]]:
        return [keys for keys, _ in self._groups]

    @property
    def nbytes(self) -> int:
        """About the bytes in use."""
        oldest, written = serial_range(self.counters, self.capacity)
        most = sum(min(pool.words.nbytes, (written - oldest) * self.layout.width) for _, pool in self._groups)
        return (written - oldest) * self.numbered.layout.width + most

    def _frames_in(self, rows: np.ndarray, keys: list[Key]) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """Views of the numbers under `keys` in packed rows, the distinct numbers, and each one's place among these."""
        layout = self.numbered.layout
        columns = [rows[:, layout.offsets[key] :][:, : layout.fields[key].nbytes].view(np.int32) for key in keys]
        return columns, *np.unique(columns, return_inverse=True)

    def export(self, start: int, stop: int) -> list[np.ndarray]:
        """Packed rows that stand alone, and then for each pool the frames that their numbers count."""
        arrays = [np.concatenate(runs(self.numbered.data, start, stop))]
        for keys, pool in self._groups:
            columns, distinct, places = self._frames_in(arrays[0], keys)
            for column, numbers in zip(columns, places):
                column[:] = numbers
            arrays.append(pool.words.take(distinct, axis=0))
        return arrays

    def absorb(self, rows: np.ndarray, pools: list[np.ndarray], fullness: float) -> None:
        """Takes in the frames of an `export`, as bytes, and renumbers its `rows` to match. It needs a `repair`."""
        for (keys, pool), data in zip(self._groups, pools, strict=True):
            columns, distinct, places = self._frames_in(rows, keys)
            given, new = data.view(pool.words.dtype).reshape(-1, pool.words.shape[1]), np.empty_like(distinct)
            if not np.array_equal(distinct, np.arange(len(given))):
                given = given[distinct]
            pool.number(given, new, fullness)
            for column, numbers in zip(columns, new[places]):
                column[:] = numbers

    def copy_used(self, memo: dict[int, Any]) -> None:
        self.numbered.copy_used(memo)
        for _, pool in self._groups:
            pool.copy_used(memo)

    def repair(self) -> None:
        self.numbered.repair()
        numbers = self._numbers(np.arange(*serial_range(self.counters, self.capacity)), self.layout.keys)
        for keys, pool in self._groups:
            pool.follow()
            pool.recount([numbers[key] for key in keys])
