"""Fills the tensors of a sample, once its starts have been drawn.

Each kernel takes a `table` and its `columns`, as in `memory`, and the `handles` of the sample's tensors: one for each
column, and then those of the keys that a sample adds. Without columns, it fills only the added keys.
"""

import numpy as np

from .jit import kernel
from .links import windows
from .memory import gather_by_handles, numbers_in


@kernel
def read_rows(table: np.ndarray, columns: np.ndarray, handles: bytes, starts: np.ndarray, weights: np.ndarray) -> None:
    """The added keys are `index` and `weight`."""
    index = numbers_in(handles, -2, len(starts), np.int64)
    weight = numbers_in(handles, -1, len(starts), np.float32)
    for i in range(len(starts)):
        index[i], weight[i] = starts[i], weights[i]
    gather_by_handles(table, index, columns, handles)


@kernel
def read_sequences(
    table: np.ndarray,
    columns: np.ndarray,
    handles: bytes,
    links: np.ndarray,
    oldest: int,
    starts: np.ndarray,
    weights: np.ndarray,
    before: int,
    length: int,
) -> bool:
    """The added keys are `mask`, `is_first`, `index` and `weight`. Returns whether any sequence is padded."""
    shape = len(starts), before + length
    mask = numbers_in(handles, -4, shape, np.bool_)
    is_first = numbers_in(handles, -3, shape, np.bool_)
    index = numbers_in(handles, -2, shape, np.int64)
    weight = numbers_in(handles, -1, shape, np.float32)
    is_padded = windows(links, oldest, starts, before, index, mask, is_first)
    for w in range(len(starts)):
        weight[w] = weights[w]
    gather_by_handles(table, index.ravel(), columns, handles)
    return is_padded
