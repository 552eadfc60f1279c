"""A ShardedBuffer's `index`, which tells a row's shard, its serial number there, and that shard's count of restarts."""

from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from ..replay import joining
from .shard import MAX_RESTARTS, Status
from .shard_pool import ShardPool

_RESTART_BITS = 48  # The count of restarts lies above this many bits, and a joint index below.
_Array = TypeVar("_Array", np.ndarray, Tensor)


class Located(NamedTuple):
    serials: np.ndarray
    shards: np.ndarray
    is_lost: np.ndarray  # Whether the shard has restarted since the row was added.


def index_of(pool: ShardPool, shard: int, serials: _Array) -> _Array:
    """The index of rows that this shard has just told of."""
    return joining.joint_index(serials, shard, len(pool.statuses)) | pool.statuses[shard].restarts << _RESTART_BITS


def locate(pool: ShardPool, index: np.ndarray) -> Located:
    """Finds the rows. It raises for an index that was never issued."""
    restarts = index >> _RESTART_BITS
    serials, shards = joining.split_index(index & ((1 << _RESTART_BITS) - 1), len(pool.statuses))

    def find_lost_and_unissued(statuses: list[Status]) -> tuple[np.ndarray, np.ndarray]:
        is_lost = restarts != np.array([status.restarts for status in statuses])[shards]
        is_unwritten = serials >= np.array([status.written for status in statuses])[shards]
        return is_lost, (restarts < 0) | (restarts >= MAX_RESTARTS) | (is_unwritten & ~is_lost)

    is_lost, is_unissued = find_lost_and_unissued(pool.statuses)
    if is_lost.any() or is_unissued.any():  # Another user may have drawn them after our statuses came.
        is_lost, is_unissued = find_lost_and_unissued(pool.current_statuses())
    if is_unissued.any():
        raise IndexError(f"index {index[is_unissued][0]} was never issued by this buffer; pass a sample's 'index'")
    return Located(serials, shards, is_lost)
