"""A 16-way tree of float64 priorities, for drawing in proportion to them (Schaul et al., 2016).

All levels share one array: `starts[0]` is where the leaves begin, and the last level is the root.
A parent is always recomputed from its children, so rounding errors never build up. A leaf is its row's
priority times its count: how many starts the row stands for. Three arrays of a `Tree` may be empty:

    lows        has the form of `sums`, and holds the lowest priority that can be drawn below each node, or 0
    priorities  by slot; if empty, all are 1. Where nothing is counted, it is the leaves themselves
    counts      by slot; if empty, all are 1
"""

import numpy as np

from .jit import inlined, kernel, prefetch

FAN = 16
LARGEST = 1e280  # Any number of priorities below this have a finite sum.
Tree = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, int]  # Those four, `starts`, the capacity.


def level_starts(capacity: int) -> list[int]:
    """Where each level begins, from the leaves to the root, which is the last node."""
    starts, width = [0], capacity
    while width > 1 or len(starts) == 1:
        width = -(-width // FAN)
        starts.append(starts[-1] + width * FAN)
    return starts


@kernel
def refresh(tree: Tree, serials: np.ndarray) -> None:
    """Recomputes these rows' leaves, and all their ancestors. It overwrites `serials`."""
    sums, lows, priorities, counts, starts, capacity = tree
    nodes, count = serials, len(serials)
    for i in range(count):
        slot = nodes[i] = serials[i] % capacity
        priority, times = priorities[slot] if len(priorities) else 1.0, counts[slot] if len(counts) else 1
        sums[slot] = priority * times
        if len(lows):
            lows[slot] = priority if times else 0.0
    for level in range(len(starts) - 1):
        parents = 0
        for i in range(count):
            parent = nodes[i] // FAN
            if parents and nodes[parents - 1] == parent:
                continue
            nodes[parents] = parent
            parents += 1
            first, node = starts[level] + parent * FAN, starts[level + 1] + parent
            total = (_sum4(sums, first) + _sum4(sums, first + 4)) + (_sum4(sums, first + 8) + _sum4(sums, first + 12))
            sums[node] = total
            if len(lows):
                low = np.inf
                for child in range(first, first + FAN):
                    low = min(low, lows[child] if lows[child] > 0 else np.inf)
                lows[node] = low if total > 0 else 0.0
        count = parents


@kernel
def fill(tree: Tree, start: int, stop: int, priority: float) -> None:
    """Gives the rows with serial numbers `start:stop` one priority."""
    priorities, capacity, serials = tree[2], tree[5], np.empty(stop - start, np.int64)
    for i in range(len(serials)):
        serials[i] = start + i
        if len(priorities):
            priorities[serials[i] % capacity] = priority
    refresh(tree, serials)


@kernel
def assign(tree: Tree, oldest: int, serials: np.ndarray, given: np.ndarray, highest: np.ndarray) -> None:
    """Sets the priorities of those `serials` that are not before `oldest`, and raises `highest[0]` to them."""
    priorities, capacity, kept, count = tree[2], tree[5], np.empty(len(serials), np.int64), 0
    for i in range(len(serials)):
        if serials[i] >= oldest:
            kept[count], priorities[serials[i] % capacity] = serials[i], given[i]
            highest[0] = max(highest[0], given[i])
            count += 1
    refresh(tree, kept[:count])


@kernel
def to_priorities(error: np.ndarray, alpha: float, eps: float) -> tuple[np.ndarray, int]:
    """(|error| + eps)**alpha, and the position of the first error that is too large or NaN, or -1."""
    priorities = np.empty(len(error), np.float64)
    for i in range(len(error)):
        priorities[i] = (abs(np.float64(error[i])) + eps) ** alpha
        if not (np.isfinite(error[i]) and priorities[i] < LARGEST):
            return priorities, i
    return priorities, -1


@inlined
def _sum4(sums: np.ndarray, first: int) -> float:
    at = np.uint64(first)
    return (sums[at] + sums[at + np.uint64(1)]) + (sums[at + np.uint64(2)] + sums[at + np.uint64(3)])


@inlined
def _choose(a: float, b: float, c: float, d: float, rest: float) -> tuple[int, float]:
    """Which of four shares `rest` lies in, and how far into it. Rounding never leads into a share of 0."""
    late = (rest >= a + b) & (c + d > 0)
    left, right, rest = (c if late else a), (d if late else b), (rest - (a + b) if late else rest)
    second = (rest >= left) & (right > 0)
    return 2 * late + second, rest - left if second else rest


@inlined
def _prefetch_children(sums: np.ndarray, first: int) -> None:
    for offset in (0, 64, 8 * FAN - 1):
        prefetch(np.int64(sums.ctypes.data) + 8 * first + offset)


@kernel
def find(sums: np.ndarray, starts: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """The leaf at each fraction of the total, which must be above 0. It is never a leaf of priority 0.

    The whole batch descends one level at a time, so that its cache misses overlap.
    """
    nodes = np.zeros(len(fractions), np.int64)
    rest = np.empty(len(fractions), np.float64)
    for i in range(len(fractions)):
        rest[i] = fractions[i] * sums[starts[-1]]
    for level in range(len(starts) - 2, -1, -1):
        for i in range(len(nodes)):
            at = starts[level] + nodes[i] * FAN
            quarter, left = _choose(
                _sum4(sums, at), _sum4(sums, at + 4), _sum4(sums, at + 8), _sum4(sums, at + 12), rest[i]
            )
            at += 4 * quarter
            child, rest[i] = _choose(sums[at], sums[at + 1], sums[at + 2], sums[at + 3], left)
            nodes[i] = nodes[i] * FAN + 4 * quarter + child
            if level:
                _prefetch_children(sums, starts[level - 1] + nodes[i] * FAN)
    return nodes


@kernel
def draw(tree: Tree, oldest: int, fractions: np.ndarray, beta: float, found: np.ndarray, weight: np.ndarray) -> None:
    """Fills in the serial number at each fraction of the total, and its importance weight.

    (N * P)**-beta over its largest value is (lowest priority / priority)**beta, where the lowest is the
    tree's if `lows` is kept, and otherwise the batch's.
    """
    sums, lows, priorities, _, starts, capacity = tree
    slots, lowest = find(sums, starts, fractions), lows[starts[-1]] if len(lows) else np.inf
    for slot in slots:
        lowest = min(lowest, priorities[slot] if len(priorities) else 1.0)
    for i in range(len(slots)):
        weight[i] = (lowest / priorities[slots[i]]) ** beta if len(priorities) else 1.0
        found[i] = oldest + (slots[i] - oldest) % capacity


@kernel
def draw_evenly(oldest: int, written: int, fractions: np.ndarray, found: np.ndarray, weight: np.ndarray) -> None:
    """Fills in what `draw` comes to when the rows `oldest:written` have one priority, which needs no tree."""
    for i in range(len(fractions)):
        found[i], weight[i] = min(oldest + int(fractions[i] * (written - oldest)), written - 1), 1.0
