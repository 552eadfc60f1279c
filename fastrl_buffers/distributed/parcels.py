"""Rows whose frames travel compressed, between the processes of a ShardedBuffer with `compress`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..core.layout import Layout, leaves_and_count
from ..core.leaves import CPU, Key
from ..storage.compressed_frames import CompressedFrames, undecoded_table_of
from ..storage.pool_choice import FrameOptions
from ..storage.table import Table
from .wire import WireLeaves, from_wire, to_wire


class Parcel(NamedTuple):
    leaves: WireLeaves  # Under the keys of the `frames`, they have the numbers of those.
    frames: CompressedFrames


def parcel_of_sample(leaves: dict[Key, Tensor], table: Table, options: FrameOptions) -> Parcel | WireLeaves:
    """Leaves that were read from an `undecoded` table, with their frames as that table stores them."""
    wire = to_wire(leaves)
    frames = CompressedFrames.export(table, options, wire)
    return wire if frames is None else Parcel(wire, frames)


def parcel_of_rows(leaves: WireLeaves, options: FrameOptions) -> Parcel | WireLeaves:
    """Rows on their way to a shard. They lose nothing, even under "jpeg", since the shard encodes them itself."""
    if not options.compress:
        return leaves
    layout, count, lossless = Layout.of(leaves, CPU), leaves_and_count(leaves)[1], options._replace(compress=True)
    table = undecoded_table_of(layout.check(leaves, count), lossless)
    return parcel_of_sample(table.read(np.arange(count)), table, lossless)


def open_parcel(parcel: Parcel | Mapping[Key, Any]) -> dict[Key, Tensor]:
    if not isinstance(parcel, Parcel):
        return from_wire(parcel)
    return from_wire(parcel.leaves) | parcel.frames.decode(parcel.leaves)
