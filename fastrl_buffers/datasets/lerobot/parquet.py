"""Arrays to and from the columns of parquet files, which are read a few rows at a time."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...core.files import BadFile, import_optional


class Cursor:
    """Reads `names` from a file that should have `rows` rows. Going on is cheap, even in one large row group."""

    def __init__(self, path: Path, names: list[str], rows: int, batch_size: int) -> None:
        self.path, self._names, self._batch_size = path, names, batch_size
        self._file = import_optional("pyarrow.parquet", "lerobot").ParquetFile(
            path, buffer_size=1 << 20, pre_buffer=False
        )
        meta = self._file.metadata
        self._groups = np.cumsum([0, *(meta.row_group(i).num_rows for i in range(meta.num_row_groups))])
        if self._groups[-1] != rows:
            raise BadFile(path, f"it has {self._groups[-1]} rows, but the metadata gives it {rows}")
        if missing := set(names).difference(self._file.schema_arrow.names):
            raise BadFile(path, f"it lacks the columns {sorted(missing)}, which the metadata lists")
        self._batches: Iterator[Any] = iter(())
        self._held: Any = ()  # What is left of the last batch. It begins at the row `_at`.
        self._at = math.inf

    def read(self, start: int, count: int) -> Any:
        """A table of these rows."""
        group = int(np.searchsorted(self._groups, start, "right")) - 1
        if not self._groups[group] <= self._at <= start:
            self._batches, self._held, self._at = self._from(group), (), int(self._groups[group])
        parts = []
        while self._at < start + count:
            if not len(self._held) and (batch := next(self._batches, None)) is not None:
                self._held = batch
            if not (size := int(min(len(self._held), (start if self._at < start else start + count) - self._at))):
                raise BadFile(self.path, f"it ends after {self._at} of the {self._groups[-1]} rows that it declares")
            parts += [self._held[:size]] * (self._at >= start)
            self._held, self._at = self._held[size:], self._at + size
        return import_optional("pyarrow", "lerobot").Table.from_batches(parts)

    def _from(self, first: int) -> Iterator[Any]:
        for group in range(first, len(self._groups) - 1):
            yield from self._file.iter_batches(self._batch_size, [group], self._names, use_threads=False)

    def close(self) -> None:
        self._batches, self._held = iter(()), ()  # The generator refers to this cursor.
        self._file.close()


def to_numpy(file: Path, table: Any, name: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """A copy of a column of numbers, or of lists of them."""
    pa, values = import_optional("pyarrow", "lerobot"), table[name].combine_chunks()
    found: list[Any] = []
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    while not values.null_count and hasattr(values, "value_lengths"):
        sizes = values.value_lengths().unique().to_pylist()
        values, found = values.flatten(), [*found, sizes[0] if len(sizes) == 1 else sizes[:5]]
    if values.null_count:
        raise BadFile(file, f"{name} has empty values; leave it out with keys=")
    if found != list(shape) and (found, shape) != ([1], ()):
        raise BadFile(file, f"{name} has the shape {found or [1]}, but the metadata gives it {list(shape) or [1]}")
    array = values.to_numpy(zero_copy_only=False).reshape(len(table), *shape)
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    rounded = dtype in ("float32", "float64")  # Many datasets declare float32 and hold float64.
    if array.dtype.kind not in "biuf" or not (rounded or np.array_equal(cast, array, equal_nan=True)):
        raise BadFile(file, f"{name} holds {array.dtype}, but the metadata gives it {dtype}")
    return cast


def from_numpy(array: np.ndarray) -> Any:
    """Nested lists. LeRobot's vectors are of fixed size, and its matrices are not."""
    pa = import_optional("pyarrow", "lerobot")
    values = pa.array(array.reshape(-1))
    if array.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(values, array.shape[1])
    for size in reversed(array.shape[1:]):
        values = pa.ListArray.from_arrays(pa.array(np.arange(0, len(values) + 1, size), pa.int32()), values)
    return values


class Tables:
    """A parquet file that grows. Small parts are gathered into row groups of a few megabytes."""

    def __init__(self, path: Path) -> None:
        self._path, self._pa = path, import_optional("pyarrow", "lerobot")
        self._writer: Any = None
        self._parts: list[Any] = []
        self._bytes = 0

    def add(self, columns: dict[str, Any]) -> None:
        self._parts.append(part := self._pa.table(columns))
        self._bytes += part.nbytes + 1024 * len(columns)  # What Arrow needs to hold a column, however short.
        if self._bytes > 4 << 20:
            self._flush()

    def _flush(self) -> None:
        parts, self._parts, self._bytes = self._parts, [], 0
        if parts:
            if self._writer is None:
                self._writer = import_optional("pyarrow.parquet", "lerobot").ParquetWriter(self._path, parts[0].schema)
            self._writer.write_table(self._pa.concat_tables(parts))

    def close(self) -> None:
        try:
            self._flush()
        finally:
            if self._writer is not None:
                self._writer.close()
