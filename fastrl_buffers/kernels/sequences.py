"""Cuts a finished rollout into sequences, and finds the breaks inside them."""

import numpy as np

from .jit import kernel
from .lanes import continues, ends, following


@kernel
def _fill_sequence(marks: np.ndarray, after: np.ndarray, start: int, rows: np.ndarray, crossing: bool) -> int:
    """Fills `rows` with the consecutive steps from `start` on, repeating the last. Returns how many are real."""
    last, span = start, 1
    rows[0] = start
    for k in range(1, len(rows)):
        if after[last] >= 0 and (crossing or continues(marks[last], marks[after[last]])):
            last = after[last]
            span += 1
        rows[k] = last
    return span


@kernel
def cut_sequences(marks: np.ndarray, length: int, crossing: bool) -> tuple[np.ndarray, np.ndarray]:
    """Cuts the rows into sequences of up to `length` consecutive steps, so that each row is in exactly one.

    If `crossing`, a sequence goes on across flags and breaks.
    Returns the row indices `[sequences, length]`, padded with the last real row, and the spans `[sequences]`.
    """
    after = following(marks)
    position = np.zeros(len(marks), np.int64)  # Each row's index within its sequence.
    count = 0
    for i in range(len(marks)):
        count += position[i] == 0
        if after[i] >= 0 and (crossing or continues(marks[i], marks[after[i]])):
            position[after[i]] = (position[i] + 1) % length
    rows = np.empty((count, length), np.int64)
    spans = np.empty(count, np.int64)
    s = 0
    for i in range(len(marks)):
        if position[i] == 0:
            spans[s] = _fill_sequence(marks, after, i, rows[s], crossing)
            s += 1
    return rows, spans


@kernel
def breaks(marks: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns a mask of the `rows` `[unrolls, length]` that a break follows.

    Such a row has no flag, and the next row of its unroll does not continue it.
    """
    broken = np.zeros(rows.shape, np.bool_)
    for u in range(len(rows)):
        for k in range(rows.shape[1] - 1):
            broken[u, k] = not ends(marks[rows[u, k]]) and not continues(marks[rows[u, k]], marks[rows[u, k + 1]])
    return broken
