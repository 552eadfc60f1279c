"""Chooses the kind of table. No other module needs to know which kinds there are."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
import torch

from ..core.layout import Layout
from ..core.leaves import CPU, Key
from ..core.rows import Rows
from .allocators import Allocator, Ram, SizeCounter
from .deduplicated import DeduplicatedTable
from .packed import PackedTable, new_packed_table
from .pool_choice import FrameOptions, keys_to_pool
from .serials import Counters, batches_of
from .table import CheckedTable, Encoding, NewTable, Segment, Table
from .tensors import ColumnTable, KeptRows, TensorTable

_BATCH_BYTES = 1 << 24  # Of the rows that are converted at once.
_LARGE_ROW_BYTES = 4096  # Smaller rows are read so much faster from a packed table that the copy pays.


def new_table(layout: Layout, capacity: int) -> Table:
    """A table for a stage's own use, on the layout's device."""
    if layout.ragged_keys:
        return DeduplicatedTable(
            layout, capacity, Counters.new(), Ram(), FrameOptions(), partial(new_table, capacity=capacity)
        )
    return (PackedTable if layout.device == CPU else TensorTable)(layout, capacity)


def table_of_rows(rows: Rows, *, may_keep: bool) -> Table:
    """A full table for a stage's own use. If it `may_keep` the rows, large ones such as images are not copied."""
    if rows.layout.ragged_keys:
        return KeptRows(rows if may_keep else rows.copy())
    if may_keep and rows.layout.width >= _LARGE_ROW_BYTES:
        return KeptRows(rows)
    table = new_table(rows.layout, rows.count)
    table.append(rows)
    return table


def new_buffer_table(
    layout: Layout, capacity: int, counters: Counters, allocator: Allocator, options: FrameOptions, by_key: bool
) -> Table:
    """The table for a ReplayBuffer with these settings. `by_key` says that small keys are read at the most rows."""
    if options.pools_frames:
        return DeduplicatedTable(layout, capacity, counters, allocator, options)
    if layout.ragged_keys:
        of_numbers = partial(
            new_buffer_table, capacity=capacity, counters=counters, allocator=allocator, options=options, by_key=by_key
        )
        return DeduplicatedTable(layout, capacity, counters, allocator, options, of_numbers)
    if layout.device == CPU and by_key and layout.width >= _LARGE_ROW_BYTES and not allocator.is_shared:
        return ColumnTable(layout, capacity, counters, allocator)
    if layout.device == CPU:
        return new_packed_table(layout, capacity, counters, allocator)
    if isinstance(allocator, SizeCounter):  # It counts the host's memory, and must take none of the device's.
        return TensorTable(layout, 0, counters)
    try:
        return TensorTable(layout, capacity, counters)
    except torch.OutOfMemoryError as error:
        raise MemoryError(
            f"capacity={capacity:,} rows of {layout.width:,} bytes need {capacity * layout.width / 1e9:,.1f} GB, "
            f"more than is free on {layout.device}; lower capacity, or leave storage_device out"
        ) from error


def users_table(new: NewTable, layout: Layout, capacity: int, counters: Counters, allocator: Allocator) -> Table:
    """The table of a ReplayBuffer that was given one. Where it keeps its rows is unknown, so a dry run counts none."""
    if layout.ragged_keys:  # It is given the numbers of their entries.
        of_numbers = partial(users_table, new, capacity=capacity, counters=counters, allocator=allocator)
        return DeduplicatedTable(layout, capacity, counters, allocator, FrameOptions(), of_numbers)
    if isinstance(allocator, SizeCounter):
        return Table(layout, capacity, counters)
    return CheckedTable(new, layout, capacity, counters)


def undecoded(table: Table, except_for: Collection[Key] = ()) -> Table:
    """A view of the table that reads the numbers of compressed frames in their place, but for these keys."""
    return table.undecoded(except_for) if isinstance(table, DeduplicatedTable) else table


def gains_from_optimize_memory(layout: Layout) -> bool:
    return bool(keys_to_pool(layout))


class RowsNotSaved(ValueError):
    """The saved rows are a dataset's, or the table's are, and the two differ."""


def can_absorb(table: Table, layout: Layout, encoding: Encoding) -> bool:
    """Whether the table exports its rows just as one of that layout and encoding does."""
    return table.encoding == encoding and table.layout.to_json() == layout.to_json()


def absorb_any(table: Table, layout: Layout, encoding: Encoding, segments: Sequence[Segment]) -> None:
    """As `table.absorb`, for segments from a table of any encoding, whose layout may have further keys."""
    if can_absorb(table, layout, encoding):
        table.absorb(segments)
        return
    if "dataset" in (encoding or {}) or "dataset" in (table.encoding or {}):
        raise RowsNotSaved(
            "a buffer from as_buffer is saved without its rows, and loads only into one of the same episodes and keys"
        )
    wanted = layout.select(table.layout.keys)
    for segment in segments:
        source = _table_of(segment, layout, encoding)
        for start, stop in batches_of(segment.first, segment.stop, 1 + _BATCH_BYTES // max(1, layout.width)):
            table.append(table.layout.check(source.read(np.arange(start, stop), wanted), stop - start))


def _table_of(segment: Segment, layout: Layout, encoding: Encoding) -> Table:
    """A table of the kind that exported the segment, with just the segment's rows."""
    counters, capacity = Counters.new(), segment.stop - segment.first
    counters.oldest = counters.written = segment.first
    table: Table
    if encoding is None:
        table = PackedTable(layout, capacity, counters)
    else:
        options = FrameOptions("only_ragged" not in encoding, encoding["frame_axis"], encoding.get("compress", False))
        table = DeduplicatedTable(layout, capacity, counters, Ram(), options)
        if table.encoding != encoding:
            raise ValueError(f"it pools the keys {encoding['keys']}")
    table.absorb([segment])
    return table
