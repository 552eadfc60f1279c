"""Reads and writes parquet files a few rows at a time, and converts their columns to and from numpy.

pyarrow is optional and has no type hints, so its tables and arrays are typed `Any`.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...core.files import BadFile, import_optional, require_file
from ..text import as_texts

_MAX_EPISODE_STEPS = 1 << 24  # Six days at 30 steps a second.
_MAX_EPISODE_VALUES = 1 << 31  # A file of a few bytes can expand to any number of zeros.
_IMPLIED_COLUMNS = ("timestamp", "frame_index", "episode_index", "index")  # Some datasets leave these out.
_ROWS_AT_ONCE = 64
_ROW_GROUP_BYTES = 4 << 20
_MOST_PENDING_TABLES = 8
_COLUMN_OVERHEAD_BYTES = 1024  # What Arrow needs to hold a column, however short.


class ParquetCursor:
    """Reads ranges of rows from some columns of a file. Reading on from the last range is cheap, even in one row group.

    Args:
        columns: The names of the columns to read.
        optional: Those of further columns, which are read if the file has them.
        rows: The number of rows that the metadata gives the file.
        batch_size: The number of rows to decode at a time.
    """

    def __init__(self, path: Path, columns: list[str], optional: Iterable[str], rows: int, batch_size: int) -> None:
        self.path = path
        self._batch_size = batch_size
        parquet = import_optional("pyarrow.parquet", "lerobot")
        self._file = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        metadata = self._file.metadata
        group_sizes = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
        self._group_starts = np.cumsum([0, *group_sizes])  # The last entry is the number of rows.
        if self._group_starts[-1] != rows:
            raise BadFile(path, f"it has {self._group_starts[-1]} rows, but the metadata gives it {rows}")
        missing = set(columns).difference(self._file.schema_arrow.names)
        if missing:
            raise BadFile(path, f"it lacks the columns {sorted(missing)}, which the metadata lists")
        self._columns = [*columns, *(name for name in optional if name in self._file.schema_arrow.names)]
        self._batches: Iterator[Any] = iter(())
        self._measured = -1, 0.0  # The last result of `_values_per_row`, with its argument.
        self._unread: Any = ()  # The rest of the last decoded batch.
        self._next_row = math.inf  # The row at which `_unread` begins. The first read must seek.

    def read(self, start: int, count: int) -> Any:
        """Returns an Arrow table of `count` rows from row `start`."""
        group = int(np.searchsorted(self._group_starts, start, "right")) - 1
        if count > _MAX_EPISODE_STEPS or count * self._values_per_row(group) > _MAX_EPISODE_VALUES:
            raise BadFile(
                self.path,
                f"an episode of {count:,} steps is past the limit of {_MAX_EPISODE_STEPS:,} steps or "
                f"{_MAX_EPISODE_VALUES:,} numbers; leave it out with episodes=, or its widest features with keys=",
            )
        if not self._group_starts[group] <= self._next_row <= start:
            self._batches = self._batches_from(group)
            self._unread = ()
            self._next_row = int(self._group_starts[group])
        while self._next_row < start:
            self._take(start - self._next_row)
        parts = []
        while self._next_row < start + count:
            parts.append(self._take(start + count - self._next_row))
        return import_optional("pyarrow", "lerobot").Table.from_batches(parts)

    def _values_per_row(self, group: int) -> float:
        """How many numbers a row of that group has on average, in the columns that are read."""
        if self._measured[0] != group:
            metadata, prefixes = self._file.metadata.row_group(group), tuple(f"{name}." for name in self._columns)
            chunks = map(metadata.column, range(metadata.num_columns))
            values = sum(chunk.num_values for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes))
            self._measured = group, values / max(1, metadata.num_rows)
        return self._measured[1]

    def _take(self, most: float) -> Any:
        """Returns the next rows, as many as one batch still has and at most `most`."""
        if not len(self._unread):
            self._unread = next(self._batches, ())
        size = int(min(len(self._unread), most))
        if not size:
            raise BadFile(
                self.path, f"it ends after {self._next_row} of the {self._group_starts[-1]} rows that it declares"
            )
        rows = self._unread[:size]
        self._unread = self._unread[size:]
        self._next_row += size
        return rows

    def _batches_from(self, first_group: int) -> Iterator[Any]:
        for group in range(first_group, len(self._group_starts) - 1):
            yield from self._file.iter_batches(self._batch_size, [group], self._columns, use_threads=False)

    def close(self) -> None:
        self._batches = iter(())  # The generator refers back to this cursor, and would keep it alive.
        self._unread = ()
        self._file.close()


def column_to_numpy(file: Path, table: Any, name: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """Returns a copy of a column of numbers, text or nested lists, checked against its declared dtype and shape."""
    values = table[name].combine_chunks()
    if isinstance(values, import_optional("pyarrow", "lerobot").ExtensionArray):
        values = values.storage
    stored_shape: list[int | list[int]] = []  # Where the lists differ in length, it has some of their lengths.
    while not values.null_count and hasattr(values, "value_lengths"):
        lengths = values.value_lengths().unique().to_pylist()
        stored_shape.append(lengths[0] if len(lengths) == 1 else lengths[:5])
        values = values.flatten()
    if values.null_count:
        raise BadFile(file, f"{name} has empty values; leave it out with keys=")
    is_scalar_in_list = stored_shape == [1] and shape == ()
    if stored_shape != list(shape) and not is_scalar_in_list:
        raise BadFile(
            file, f"{name} has the shape {stored_shape or [1]}, but the metadata gives it {list(shape) or [1]}"
        )

    if dtype == "string":
        try:
            return as_texts(values.to_pylist()).reshape(len(table), *shape)
        except ValueError as error:
            raise BadFile(file, f"{name} {error}; leave it out with keys=") from None
    array = values.to_numpy(zero_copy_only=False).reshape(len(table), *shape)
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    may_round = dtype in ("float32", "float64")  # Many datasets declare float32 and hold float64.
    if array.dtype.kind not in "biuf" or not (may_round or np.array_equal(cast, array, equal_nan=True)):
        raise BadFile(file, f"{name} holds {array.dtype}, but the metadata gives it {dtype}")
    return cast


def column_from_numpy(array: np.ndarray) -> Any:
    """Returns rows as an Arrow column. As in LeRobot, a vector is a list of fixed size, and a matrix is plain lists."""
    pa = import_optional("pyarrow", "lerobot")
    values = pa.array(array.reshape(-1))
    if array.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(values, array.shape[1])
    for size in reversed(array.shape[1:]):
        offsets = pa.array(np.arange(0, len(values) + 1, size), pa.int32())
        values = pa.ListArray.from_arrays(offsets, values)
    return values


class ParquetAppender:
    """Appends rows to a new parquet file. Small additions are gathered into row groups of a few megabytes.

    Args:
        schema: What the rows are cast to, by default the schema of the first. Columns that rows lack are empty.
        is_optional: Whether a column may be left out if the schema has no place for it. Any other then raises.
    """

    def __init__(self, path: Path, schema: Any, is_optional: Callable[[str], bool] | None) -> None:
        self.path, self.schema = path, schema
        self._is_optional = is_optional or (lambda column: False)
        self._pa = import_optional("pyarrow", "lerobot")
        self._writer: Any = None
        self._rows: list[dict[str, Any]] = []
        self._pending: list[Any] = []
        self._pending_bytes = 0

    def add_row(self, row: dict[str, Any]) -> None:
        """Takes Python's values, whose types are the same in each row. Arrow is much quicker to convert many rows."""
        if self._rows and (len(self._rows) == _ROWS_AT_ONCE or row.keys() != self._rows[0].keys()):
            self._convert_rows()
        self._rows.append(row)

    def _convert_rows(self) -> None:
        rows, self._rows = self._rows, []
        if rows:
            self.add({name: [row[name] for row in rows] for name in rows[0]})

    def add(self, columns: dict[str, Any]) -> None:
        self._convert_rows()
        table = self._pa.table(columns)
        self.schema = schema = self.schema or table.schema
        if table.schema != schema:
            for name in set(columns).difference(schema.names):
                if not (self._is_optional(name) or name in _IMPLIED_COLUMNS or table[name].null_count == len(table)):
                    raise _no_place_for(name, "the episodes before have no such column")
            table = self._pa.Table.from_arrays([self._conformed(table, field) for field in schema], schema=schema)
        self._pending.append(table)
        self._pending_bytes += table.get_total_buffer_size() + _COLUMN_OVERHEAD_BYTES * len(columns)
        if self._pending_bytes > _ROW_GROUP_BYTES:
            self._flush()
        elif len(self._pending) == _MOST_PENDING_TABLES:
            # Joining the tables frees their many small blocks of memory. Those lie among the large blocks that earlier
            # frames have left, which malloc then cannot reuse, so memory would grow by an episode with each table.
            self._pending = [self._pa.concat_tables(self._pending).combine_chunks()]

    def _conformed(self, table: Any, field: Any) -> Any:
        place = table.schema.get_field_index(field.name)
        if place < 0:
            return self._pa.nulls(len(table), field.type)
        column = table.column(place)
        if column.type == field.type:
            return column
        column = column.combine_chunks()
        if hasattr(field.type, "value_type") and not hasattr(column.type, "value_type"):  # A scalar goes in a list.
            column = self._pa.FixedSizeListArray.from_arrays(column, 1)
        elif hasattr(column.type, "value_type") and not hasattr(field.type, "value_type"):
            column = column.flatten()
        try:
            if len(column) == len(table):
                return column.cast(field.type)
        except (self._pa.ArrowInvalid, self._pa.ArrowNotImplementedError, self._pa.ArrowTypeError):
            pass
        if self._is_optional(field.name):
            return self._pa.nulls(len(table), field.type)
        raise _no_place_for(field.name, f"the episodes before have {field.type} there, and not {column.type}")

    def _flush(self) -> None:
        tables = self._pending
        if not tables:
            return
        self._pending = []
        self._pending_bytes = 0
        if self._writer is None:
            self._writer = import_optional("pyarrow.parquet", "lerobot").ParquetWriter(self.path, self.schema)
        self._writer.write_table(self._pa.concat_tables(tables).combine_chunks())

    def close(self) -> None:
        try:
            self._convert_rows()
            self._flush()
        finally:
            if self._writer is not None:
                self._writer.close()


def _no_place_for(column: str, cause: str) -> ValueError:
    return ValueError(f"the column {column} would be lost, since {cause}; write a new dataset, or pass rows_only=True")


def parquet_rows(file: Path, is_wanted: Callable[[str], bool] = lambda column: True) -> Iterator[dict[str, Any]]:
    with import_optional("pyarrow.parquet", "lerobot").ParquetFile(require_file(file)) as table:
        for batch in table.iter_batches(1024, columns=list(filter(is_wanted, table.schema_arrow.names))):
            yield from batch.to_pylist()
