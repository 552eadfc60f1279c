"""Rows whose frames travel compressed, between the processes of a ShardedBuffer with `compress`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..core.layout import CPU, Key, Layout, leaves_and_count
from ..storage.allocators import Ram
from ..storage.deduplicated import DeduplicatedTable
from ..storage.pool_choice import FrameOptions
from ..storage.serials import Counters
from ..storage.table import Table
from .wire import WireLeaves, from_wire, to_wire


class Parcel(NamedTuple):
    leaves: WireLeaves  # Under the `compressed_keys`, they have the numbers of their frames in `blobs`.
    compressed_keys: list[Key]
    layout: list[Any]  # Of the table that exported the frames, as JSON.
    options: FrameOptions
    blobs: list[np.ndarray]


def parcel_of_sample(leaves: dict[Key, Tensor], table: Table, options: FrameOptions) -> Parcel | WireLeaves:
    """Leaves that were read from an `undecoded` table, with their frames as that table stores them."""
    wire = to_wire(leaves)
    if not (isinstance(table, DeduplicatedTable) and table.undecoded_keys):
        return wire
    numbers = {key: wire[key] for key in table.undecoded_keys if key in wire}
    return Parcel(wire, list(numbers), table.layout.to_json(), options, table.export_frames(numbers))


def parcel_of_rows(leaves: WireLeaves, options: FrameOptions) -> Parcel | WireLeaves:
    """Rows on their way to a shard. They lose nothing, even under "jpeg", since the shard encodes them itself."""
    if not options.compress:
        return leaves
    layout, count, lossless = Layout.of(leaves, CPU), leaves_and_count(leaves)[1], options._replace(compress=True)
    table = DeduplicatedTable(layout, count, Counters.new(), Ram(), lossless)
    table.append(layout.check(leaves, count))
    view = table.undecoded()
    return parcel_of_sample(view.read(np.arange(count)), view, lossless)


def open_parcel(parcel: Parcel | Mapping[Key, Any]) -> dict[Key, Tensor]:
    if not isinstance(parcel, Parcel):
        return from_wire(parcel)
    table = DeduplicatedTable(Layout.from_json(parcel.layout), 1, Counters.new(), Ram(), parcel.options)
    numbers = {key: parcel.leaves[key] for key in parcel.compressed_keys}
    return from_wire(parcel.leaves) | table.decode_frames(numbers, parcel.blobs)
