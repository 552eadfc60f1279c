"""Starts by their position: the eligible starts of a ring are numbered from 0, oldest first."""

import numpy as np

from .jit import kernel
from .sumtree import FAN, find, tree_from


@kernel
def starts_at(tree: bytes, oldest: int, positions: np.ndarray) -> np.ndarray:
    """The serial numbers at these positions, in a sum tree of counts alone. The positions must be in range."""
    sums, _, _, _, level_starts, capacity = tree_from(tree)
    first = node = oldest % capacity
    before_oldest = 0.0  # The starts in the slots before the oldest row's. They are the newest.
    for level in range(len(level_starts) - 1):
        before_oldest += sums[level_starts[level] + node // FAN * FAN : level_starts[level] + node].sum()
        node //= FAN
    total, fractions = sums[-1], np.empty(len(positions), np.float64)
    for i in range(len(positions)):
        rank = before_oldest + positions[i]
        fractions[i] = (rank - total * (rank >= total) + 0.5) / total
    slots = find(sums, level_starts, fractions)
    for i in range(len(slots)):
        slots[i] += oldest - first + capacity * (slots[i] < first)
    return slots


@kernel
def take_waiting(
    given: np.ndarray,
    counts: np.ndarray,
    cursor: np.ndarray,
    oldest: int,
    written: int,
    starts: np.ndarray,
    weights: np.ndarray,
) -> int:
    """Fills `starts` with the oldest eligible ones that were never given, as far as there are any. Returns how many.

    `given` has by slot the serial number, plus 1, of the last row that was given from it. Without `counts`, every row
    is eligible. No start before `cursor[0]` is waiting, and the cursor is moved on.
    """
    serial, taken = min(max(cursor[0], oldest), written), 0
    slot = serial % len(given)
    while serial < written and taken < len(starts):
        if (len(counts) == 0 or counts[slot] > 0) and given[slot] != serial + 1:
            given[slot], starts[taken], weights[taken] = serial + 1, serial, 1.0
            taken += 1
        serial, slot = serial + 1, 0 if slot + 1 == len(given) else slot + 1
    cursor[0] = serial
    return taken
