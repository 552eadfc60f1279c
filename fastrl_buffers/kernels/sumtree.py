"""A sum tree of float64 priorities, for drawing rows in proportion to them (Schaul et al., 2016).

Each node has 16 children, and holds their sum. A parent is always recomputed from its children, so rounding errors
never build up. A leaf is its row's priority times its count, which is how many eligible starts the row stands for.
"""

from typing import Any, NamedTuple

import numpy as np

from .jit import inlined, kernel, prefetch
from .links import lap_of, slot_of
from .memory import numbers_at, numbers_in

FAN = 16
LARGEST = 1e280  # Any number of priorities below this have a finite sum.
_FILL_BATCH = 1 << 16  # New rows get their priorities in batches of this many, which need little memory.


class Tree(NamedTuple):
    """The arrays of a tree. Kernels are given their `handles_of`, since numba is slow to take so many arrays."""

    sums: np.ndarray  # All nodes, level by level, from the leaves to the root.
    lows: np.ndarray  # For each node, the lowest priority that can be drawn below it, or 0 if there is none. Or empty.
    priorities: np.ndarray  # By slot. If it is empty, all are 1. Without counts, it is `sums` itself.
    counts: np.ndarray  # By slot, int32. If it is empty, all are 1.
    level_starts: np.ndarray  # Where each level begins in `sums`.
    highest: np.ndarray  # Its one entry is the priority that new rows get, or 0 for the first one, which is 1.
    filled: np.ndarray  # Its one entry is a serial number. The rows below it are in the tree.
    earliest_change: np.ndarray  # Its one entry is lowered to the serial number of each row whose count changes.
    sizes: np.ndarray  # The lengths of the first five arrays, and then the capacity.


PlainTree = tuple[Any, ...]  # Inside a kernel: the first five arrays of a `Tree`, and its capacity.
_HIGHEST, _FILLED, _EARLIEST, _SIZES = map(Tree._fields.index, ("highest", "filled", "earliest_change", "sizes"))


@inlined
def tree_from(handles: bytes) -> PlainTree:
    """The arrays that the handles of a `Tree` stand for."""
    sizes = numbers_in(handles, _SIZES, 6, np.int64)
    return (
        numbers_in(handles, 0, sizes[0], np.float64),
        numbers_in(handles, 1, sizes[1], np.float64),
        numbers_in(handles, 2, sizes[2], np.float64),
        numbers_in(handles, 3, sizes[3], np.int32),
        numbers_in(handles, 4, sizes[4], np.int64),
        sizes[5],
    )


def level_starts(capacity: int) -> list[int]:
    """Where each level begins, from the leaves to the root, which is the last node."""
    starts, width = [0], capacity
    while width > 1 or len(starts) == 1:
        width = -(-width // FAN)
        starts.append(starts[-1] + width * FAN)
    return starts


@inlined
def _slot(serial: int, oldest: int, first: int, capacity: int) -> int:
    """The slot of a row that is held, found without a slow division. `first` is the slot of the oldest row."""
    slot = first + serial - oldest
    return slot - capacity * (slot >= capacity)


@inlined
def _families(sums: np.ndarray) -> np.ndarray:
    """All nodes but the root, as `[parents, FAN]`: a family is the children of one parent."""
    return numbers_at(np.int64(sums.ctypes.data), (len(sums) // FAN, FAN), np.float64)


@inlined
def _sum4(families: np.ndarray, family: int, first: int) -> float:
    at = np.uint64(family)
    return (families[at, first] + families[at, first + 1]) + (families[at, first + 2] + families[at, first + 3])


@inlined
def _to_parents(nodes: np.ndarray, width: int) -> np.ndarray:
    """Overwrites the nodes by their parents, in a level of `width` nodes. It drops most of the repeats."""
    if width <= len(nodes):
        for parent in range(width):
            nodes[parent] = parent
        return nodes[:width]
    count, last = 0, -1
    for node in nodes:
        parent = node // FAN
        nodes[np.uint64(count)] = parent
        count += parent != last
        last = parent
    return nodes[:count]


@kernel
def _refresh(tree: PlainTree, nodes: np.ndarray) -> None:
    """Recomputes the leaves of the slots `nodes`, and all their ancestors. It uses `nodes` as scratch space."""
    sums, lows, priorities, counts, starts, _ = tree
    families = _families(sums)
    if len(counts) or len(lows):  # Otherwise the leaves are the priorities themselves.
        for slot in nodes:
            priority, times = priorities[slot] if len(priorities) else 1.0, counts[slot] if len(counts) else 1
            sums[slot] = priority * times
            if len(lows):
                lows[slot] = priority if times else 0.0
    for level in range(len(starts) - 1):
        first, above = starts[level] // FAN, starts[level + 1]
        nodes = _to_parents(nodes, above // FAN - first)
        for node in nodes:
            at = first + node
            left = _sum4(families, at, 0) + _sum4(families, at, 4)
            sums[np.uint64(above + node)] = left + (_sum4(families, at, 8) + _sum4(families, at, 12))
        if len(lows):
            for node in nodes:
                low = np.inf
                for child in range((first + node) * FAN, (first + node + 1) * FAN):
                    low = min(low, lows[child] if lows[child] > 0 else np.inf)
                lows[above + node] = low if sums[above + node] > 0 else 0.0


@kernel
def _fill(tree: PlainTree, start: int, stop: int, priority: float, changed: np.ndarray) -> None:
    """Gives the rows `start:stop` one priority. It takes in their counts, and those of the older rows `changed`."""
    _, _, priorities, _, _, capacity = tree
    slots, lap = np.empty(stop - start + len(changed), np.int64), lap_of(max(0, stop - capacity), capacity)
    for i in range(len(slots)):
        slots[i] = slot_of(capacity, lap, start + i if start + i < stop else changed[start + i - stop])
        if len(priorities) and start + i < stop:
            priorities[slots[i]] = priority
    _refresh(tree, slots)


@kernel
def catch_up(handles: bytes, oldest: int, written: int, changed: np.ndarray) -> None:
    """Puts the new rows into the tree, at the highest priority, and reads anew the counts of the rows `changed`."""
    tree, filled = tree_from(handles), numbers_in(handles, _FILLED, 1, np.int64)
    start, priority = max(filled[0], oldest), numbers_in(handles, _HIGHEST, 1, np.float64)[0] or 1.0
    earliest_change = numbers_in(handles, _EARLIEST, 1, np.int64)
    for serial in changed:
        earliest_change[0] = min(earliest_change[0], serial)
    while True:
        stop = min(written, start + _FILL_BATCH)
        _fill(tree, start, stop, priority, changed[: len(changed) if stop == written else 0])
        if stop == written:
            break
        start = stop
    filled[0] = written


@kernel
def assign(handles: bytes, oldest: int, serials: np.ndarray, new: np.ndarray) -> None:
    """Sets `new` priorities for those `serials` that are still held. All rows must be in the tree."""
    tree, highest = tree_from(handles), numbers_in(handles, _HIGHEST, 1, np.float64)
    _, _, priorities, _, _, capacity = tree
    slots, count = np.empty(len(serials), np.int64), 0
    first, most = oldest % capacity, highest[0] or 1.0
    for i in range(len(serials)):
        if 0 <= serials[i] - oldest < capacity:
            slots[count] = _slot(serials[i], oldest, first, capacity)
            priorities[slots[count]] = new[i]
            most = max(most, new[i])
            count += 1
    highest[0] = most
    _refresh(tree, slots[:count])


@kernel
def to_priorities(error: np.ndarray, alpha: float, eps: float, priorities: np.ndarray) -> None:
    """Fills in (|error| + eps)**alpha."""
    for i in range(len(error)):
        priorities[i] = (abs(np.float64(error[i])) + eps) ** alpha


@kernel
def first_bad(error: np.ndarray, priorities: np.ndarray) -> int:
    """The position of the first error that is not finite, or whose priority, if there are any, is unfit. Or -1."""
    for i in range(len(error)):
        if not np.isfinite(error[i]) or (len(priorities) and not 0 <= priorities[i] < LARGEST):
            return i
    return -1


@kernel
def copy_weights(weights: np.ndarray, copy: np.ndarray) -> int:
    """Returns the position of the first weight that is negative or is no finite float32, or -1."""
    for i in range(len(weights)):
        copy[i] = weights[i]
        if not 0 <= copy[i] < np.inf:
            return i
    return -1


@kernel
def unissued(serials: np.ndarray, written: int) -> int:
    """The flat position of the first serial number that is negative or not below `written`, or -1."""
    for i, serial in enumerate(serials.flat):
        if not 0 <= serial < written:
            return i
    return -1


@kernel
def count_in_blocks(serials: np.ndarray, capacity: int, block_rows: int, counts: np.ndarray) -> None:
    """Counts each of these rows for the block of a ring in which it lies."""
    for serial in serials:
        counts[np.uint64(serial) % np.uint64(capacity) // np.uint64(block_rows)] += 1


@inlined
def _choose(a: float, b: float, c: float, before: np.ndarray, rest: float) -> tuple[int, float]:
    """Of four consecutive shares that begin with `a`, `b` and `c`: which one `rest` lies in, and how far into it."""
    chosen = (rest >= a) + (rest >= a + b) + (rest >= a + b + c)
    before[1], before[2], before[3] = a, a + b, a + b + c  # To look one up is faster than to branch.
    return chosen, rest - before[np.uint64(chosen)]


@kernel
def find(sums: np.ndarray, starts: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """The leaf at each fraction of the total, which must be above 0. It is never a leaf of priority 0.

    The whole batch descends one level at a time, so that its cache misses overlap.
    """
    families, nodes, rest = _families(sums), np.empty(len(fractions), np.int64), np.empty(len(fractions), np.float64)
    before = np.empty(4, np.float64)
    before[0] = 0
    for i in range(len(fractions)):
        nodes[i], rest[i] = 0, fractions[i] * sums[-1]
    for level in range(len(starts) - 2, -1, -1):
        first, below = starts[level] // FAN, np.int64(sums.ctypes.data) + 8 * starts[level - 1]
        for i in range(len(nodes)):
            family = first + nodes[i]
            quarter, left = _choose(
                _sum4(families, family, 0), _sum4(families, family, 4), _sum4(families, family, 8), before, rest[i]
            )
            at = np.uint64(family * FAN + 4 * quarter)
            child, rest[i] = _choose(sums[at], sums[at + np.uint64(1)], sums[at + np.uint64(2)], before, left)
            child += 4 * quarter
            while child and sums[np.uint64(family * FAN + child)] == 0:  # Rounding has led past the last share.
                child, rest[i] = child - 1, np.inf
            nodes[i] = nodes[i] * FAN + child
            for offset in (0, 64):
                if level:
                    prefetch(below + 8 * FAN * nodes[i] + offset)
    return nodes


@kernel
def draw(
    handles: bytes, oldest: int, fractions: np.ndarray, beta: float, serials: np.ndarray, weight: np.ndarray
) -> None:
    """Fills in the serial number at each fraction of the total, and its importance weight.

    (N * P)**-beta over its largest value is (lowest priority / priority)**beta, where the lowest is the
    tree's if `lows` is kept, and otherwise the batch's.
    """
    sums, lows, priorities, _, starts, capacity = tree_from(handles)
    slots, lowest = find(sums, starts, fractions), lows[starts[-1]] if len(lows) else np.inf
    for slot in slots:
        lowest = min(lowest, priorities[slot] if len(priorities) else 1.0)
    first = oldest % capacity
    for i in range(len(slots)):
        ratio = lowest / priorities[slots[i]] if len(priorities) else 1.0
        weight[i] = np.float32(ratio) ** np.float32(beta) if ratio > 1e-30 else ratio**beta  # float32's is faster.
        serials[i] = oldest + slots[i] - first + capacity * (slots[i] < first)


@kernel
def draw_evenly(oldest: int, written: int, fractions: np.ndarray, serials: np.ndarray, weight: np.ndarray) -> None:
    """As `draw`, where the rows `oldest:written` all have the same priority, so that no tree is needed."""
    for i in range(len(fractions)):
        serials[i], weight[i] = min(oldest + int(fractions[i] * (written - oldest)), written - 1), 1.0


# Starts by their position: the eligible starts of a ring are numbered from 0, oldest first.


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
