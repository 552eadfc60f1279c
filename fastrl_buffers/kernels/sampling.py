"""Fills the tensors of a sample, once its starts have been drawn.

`read_rows` and `read_sequences` take a `table` and its `columns`, as in `memory`, and the `handles` of the sample's
tensors: one for each column, and then those of the keys that a sample adds. Without columns, they fill only those.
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


@kernel
def choose_offsets(
    handles: bytes,
    links: np.ndarray,
    oldest: int,
    starts: np.ndarray,
    weights: np.ndarray,
    before: int,
    length: int,
    places: np.ndarray,
    bounds: np.ndarray,
    serials: np.ndarray,
) -> bool:
    """Finds the rows of each named key, and fills in its mask, `index` and `weight`. Returns whether any is padded.

    Key k is read at the `places[bounds[k] : bounds[k + 1]]` of a window of `before + length` steps. Its serial numbers
    `[starts, time]` go into `serials` after those of the keys before. `handles` are of the masks and the added keys.
    """
    count = len(starts)
    rows = np.empty((count, before + length), np.int64)
    is_real, is_first = np.empty(rows.shape, np.bool_), np.empty(rows.shape, np.bool_)
    is_padded = windows(links, oldest, starts, before, rows, is_real, is_first)
    for k in range(len(bounds) - 1):
        steps, at = bounds[k + 1] - bounds[k], bounds[k] * count
        mask = numbers_in(handles, k, (count, steps), np.bool_)
        for w in range(count):
            for t in range(steps):
                place = places[bounds[k] + t]
                serials[at + w * steps + t], mask[w, t] = rows[w, place], is_real[w, place]
    index, weight = numbers_in(handles, -2, count, np.int64), numbers_in(handles, -1, count, np.float32)
    for w in range(count):
        index[w], weight[w] = starts[w], weights[w]
    return is_padded
