"""The forms in which rows travel between Ray's processes: flat dicts of arrays, or with their frames compressed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.dtypes import NUMPY_DTYPES
from ..core.layout import Layout, leaves_and_count
from ..core.leaves import CPU, Key, as_tensor
from ..core.ragged import Ragged
from ..core.steps import VERSION
from ..storage.compressed_frames import CompressedFrames, undecoded_table_of
from ..storage.pool_choice import FrameOptions
from ..storage.table import Table

# Rows in the form in which they travel between Ray's processes: a flat dict of arrays, called leaves.


WireLeaves = dict[Key, Any]  # Each value is a numpy array, a Ragged, or a CPU tensor if numpy lacks its dtype.


def to_wire(leaves: Mapping[Key, Tensor]) -> WireLeaves:
    """Converts tensors to numpy arrays, which Ray sends as they are. It would pickle tensors, which is slow.

    A Ragged pickles itself as two arrays.
    """
    return {
        key: leaf.numpy(force=True) if leaf.dtype in NUMPY_DTYPES and type(leaf) is not Ragged else leaf.cpu()
        for key, leaf in leaves.items()
    }


def from_wire(leaves: Mapping[Key, Any]) -> dict[Key, Tensor]:
    """Converts the leaves back to tensors. Arrays in Ray's object store are read-only, so they are copied."""
    return {key: as_tensor(key, leaf) for key, leaf in leaves.items()}


def select_rows(leaves: Mapping[Key, Any], rows: np.ndarray) -> WireLeaves:
    """Returns these rows, which are given as positions or as a mask."""
    return {key: leaf[rows if isinstance(leaf, np.ndarray) else torch.from_numpy(rows)] for key, leaf in leaves.items()}


def rows_by_shard(leaves: Mapping[Key, Any], lanes: np.ndarray, num_shards: int) -> dict[int, WireLeaves]:
    """Splits rows among shards: lane `e` goes to shard `e % num_shards`. Shards that get no row are left out."""
    shard_of_row = lanes % num_shards
    shards = np.unique(shard_of_row).tolist()
    if len(shards) == 1:
        return {shards[0]: dict(leaves)}
    return {shard: select_rows(leaves, shard_of_row == shard) for shard in shards}


def fresh(leaves: Mapping[Key, Any], oldest_version: int) -> WireLeaves:
    """Returns the rows whose `policy_version` is `oldest_version` or later."""
    is_fresh = leaves[VERSION] >= oldest_version
    return dict(leaves) if is_fresh.all() else select_rows(leaves, is_fresh)


# Rows whose frames travel compressed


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
