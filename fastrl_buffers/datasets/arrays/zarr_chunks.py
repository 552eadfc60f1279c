"""Tells a chunk that a zarr store has lost from one that it has left out. Importing this needs zarr.

zarr reads any missing chunk as the array's fill value. Version 2 stores every chunk that is written, but version 3
leaves out one that holds only that value, and the metadata does not say which was done. So the rest of the array must.
"""

import math
from typing import Any

import numpy as np
from zarr.storage import WrapperStore

_PROBED_CHUNKS = 16
_LEAST_SIDE = 5  # Of a colour frame.


class NotingStore(WrapperStore[Any]):
    """Notes the files that zarr asks for in vain."""

    def __init__(self, store: Any) -> None:
        super().__init__(store)
        self.missing: list[str] = []

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        found = await super().get(key, prototype, byte_range)
        if found is None:
            self.missing.append(key)
        return found


class Chunks:
    """Reads an array of a `NotingStore`. A shard counts as one chunk, since it is one file."""

    def __init__(self, array: Any) -> None:
        self._array, self._chunk_shape = array, array.shards or array.chunks
        self._fill = np.asarray(0 if array.fill_value is None else array.fill_value)
        shape = array.shape
        self._is_camera = len(shape) == 4 and any(
            frame[0] == 3 and min(frame[1:]) >= _LEAST_SIDE for frame in (shape[1:], shape[:0:-1])
        )
        # A column is the chunks that differ only in their rows, by its place along the other axes.
        self._sparse_columns: set[tuple[int, ...]] = set()

    def read(self, selection: Any) -> tuple[np.ndarray, str | None]:
        """Returns the selected values, and the name of a file among them that was lost, if there is one."""
        values, missing = self._read(selection)
        if not missing or not self._array.ndim or values.dtype.kind not in "biuf":
            return values, None
        if self._is_camera and self._empty_rows(values).any():
            return values, missing[0]
        return values, next(filter(self._is_lost, missing), None)

    def _read(self, selection: Any) -> tuple[np.ndarray, list[str]]:
        missing = self._array.store.missing
        missing.clear()
        values = np.asarray(self._array.oindex[selection] if self._array.ndim else self._array[...])
        return values, sorted(missing)

    def _is_lost(self, file: str) -> bool:
        place, *others = map(int, file.replace(".", "/").split("/")[-self._array.ndim :])
        column = tuple(others)
        if column in self._sparse_columns:
            return False
        empty_rows, changes = [], []
        for chunk in filter(len, (self._stored_chunk(other, column) for other in self._places_to_probe(place))):
            empty_rows.append(self._empty_rows(chunk))
            if empty_rows[-1].all():  # Its writer stores empty chunks.
                return True
            changes.append((chunk[1:] != chunk[:-1]).any(tuple(range(1, chunk.ndim))))
        if not empty_rows or np.concatenate(empty_rows).any():
            self._sparse_columns.add(column)
            return False
        # What is measured moves at most steps, and is not exactly zero for a whole chunk and at no other time.
        moves = np.concatenate(changes)
        is_measured = self._array.dtype.kind == "f" and self._array.ndim > 1 and 2 * moves.sum() > len(moves)
        has_several_rows = min(self._chunk_shape[0], self._array.shape[0] - place * self._chunk_shape[0]) > 1
        return self._is_camera or bool(is_measured and has_several_rows)

    def _places_to_probe(self, place: int) -> list[int]:
        """Returns the neighbours of a chunk in its column, and others from all over it."""
        count = math.ceil(self._array.shape[0] / self._chunk_shape[0])
        places = {place - 1, place + 1, *range(0, count, math.ceil(count / _PROBED_CHUNKS))}
        return sorted(other for other in places if 0 <= other < count)

    def _stored_chunk(self, place: int, column: tuple[int, ...]) -> np.ndarray:
        """Returns no rows if it is missing."""
        region = (slice(n * size, (n + 1) * size) for n, size in zip((place, *column), self._chunk_shape))
        values, missing = self._read(tuple(region))
        return values[:0] if missing else values

    def _empty_rows(self, values: np.ndarray) -> np.ndarray:
        is_fill = np.isnan(values) if np.isnan(self._fill) else values == self._fill
        return is_fill.all(tuple(range(1, values.ndim)))
