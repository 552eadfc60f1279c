"""What a sampler remembers about one buffer, and how it draws from that buffer.

The methods are told which rows the buffer holds: the serial numbers from `oldest` up to, but without, `written`.
"""

from typing import Protocol

import numpy as np
from numpy import empty

from ..kernels import positions, sumtree
from ..kernels.memory import FixedArrays
from ..storage.allocators import Allocator
from ..storage.serials import batches_of

_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
_NO_ROWS = np.empty(0, np.int64)


class SamplerState:
    """Draws evenly among all rows, and so keeps no state. A sampler that keeps some has a subclass.

    Its arrays come from the allocator, so that processes share them. A checkpoint or pickle keeps only `by_slot` and
    `highest_priority`, from which `repair` must work out the rest.
    """

    tree_arrays: FixedArrays  # A `sumtree.Tree`. Under a unit there must be one, whose counts each `add` keeps current.

    def __init__(self, replacement: bool) -> None:
        self._replacement = replacement

    def can_draw(self, count: int, oldest: int, written: int) -> bool:
        return written - oldest >= (1 if self._replacement else count)

    def draw(self, rng: np.random.Generator, count: int, oldest: int, written: int) -> tuple[np.ndarray, np.ndarray]:
        """`count` serial numbers, and their importance weights. Call it only if `can_draw` has just said yes."""
        serials, weights = empty(count, _INT64), empty(count, _FLOAT32)
        fractions = rng.random(count) if self._replacement else _distinct_fractions(rng, written - oldest, count)
        sumtree.draw_evenly(oldest, written, fractions, serials, weights)
        return serials, weights

    def starts_at(self, places: np.ndarray, oldest: int) -> np.ndarray:
        """The serial numbers at these positions among the eligible starts, under a sampler without priorities."""
        return places + oldest

    def set_priorities(self, serials: np.ndarray, priorities: np.ndarray, oldest: int, written: int) -> None:
        """Sets the priorities of those of these rows that are still held."""

    def repair(self, oldest: int, written: int) -> None:
        """Works out the state anew from the priorities and counts of the rows that are held."""

    def by_slot(self, oldest: int, written: int) -> dict[str, np.ndarray]:
        """The arrays that are kept by slot, such as "priorities" and "counts". All else follows from them."""
        return {}

    def total_priority(self, oldest: int, written: int) -> float:
        """The sum of the priorities of all that can be drawn."""
        return written - oldest

    def lowest_priority(self, oldest: int, written: int) -> float:
        """The lowest priority that can be drawn, or inf if that is not tracked."""
        return np.inf

    def highest_priority(self, oldest: int, written: int) -> float:
        """The priority that new rows get, which is the highest so far. 0 stands for the first one, which is 1."""
        return 0.0

    def set_highest_priority(self, priority: float, written: int) -> None:
        """Sets the first priority of the rows from `written` on. Earlier rows keep theirs."""


class HasBeta(Protocol):
    @property
    def beta(self) -> float: ...


class TreeState(SamplerState):
    """Draws through a sum tree: by priority if there is a `prioritized` sampler, by `counts` if given, or by both.

    Without a unit, an `add` does not touch the tree. New rows get their priority when the tree is next used.
    """

    def __init__(
        self,
        capacity: int,
        allocator: Allocator,
        counts: np.ndarray | None,
        *,
        replacement: bool = True,
        prioritized: HasBeta | None = None,
        tracks_lowest: bool = False,
    ) -> None:
        super().__init__(replacement)
        self._prioritized = prioritized
        level_starts = np.array(sumtree.level_starts(capacity), np.int64)
        nodes = int(level_starts[-1]) + 1
        sums = allocator.array("sums", (nodes,), np.float64)
        lows = allocator.array("lows", (nodes if tracks_lowest else 0,), np.float64)
        if counts is None:
            priorities, counts = sums, np.zeros(0, np.int32)
        else:
            priorities = allocator.array("priorities", (capacity if prioritized else 0,), np.float64)
        arrays = sums, lows, priorities, counts, level_starts
        highest, filled = allocator.array("highest", (1,), np.float64), allocator.array("filled", (1,), np.int64)
        earliest_change = allocator.array("earliest-change", (1,), np.int64)
        sizes = np.array([*map(len, arrays), capacity], np.int64)
        self._tree = sumtree.Tree(*arrays, highest, filled, earliest_change, sizes)
        self._capacity = capacity
        self.tree_arrays = FixedArrays(self._tree)

    def _catch_up(self, oldest: int, written: int) -> None:
        """Puts the new rows into the tree."""
        if self._tree.filled.item() != written:
            sumtree.catch_up(self.tree_arrays.handles, oldest, written, _NO_ROWS)

    def can_draw(self, count: int, oldest: int, written: int) -> bool:
        self._catch_up(oldest, written)
        return self._tree.sums.item(-1) > (0 if self._replacement else count - 1)

    def draw(self, rng: np.random.Generator, count: int, oldest: int, written: int) -> tuple[np.ndarray, np.ndarray]:
        serials, weights = empty(count, _INT64), empty(count, _FLOAT32)
        fractions = (
            rng.random(count) if self._replacement else _distinct_fractions(rng, int(self._tree.sums[-1]), count)
        )
        beta = self._prioritized.beta if self._prioritized else 0.0
        sumtree.draw(self.tree_arrays.handles, oldest, fractions, beta, serials, weights)
        return serials, weights

    def starts_at(self, places: np.ndarray, oldest: int) -> np.ndarray:
        return positions.starts_at(self.tree_arrays.handles, oldest, places)

    def set_priorities(self, serials: np.ndarray, priorities: np.ndarray, oldest: int, written: int) -> None:
        if self._prioritized:
            self._catch_up(oldest, written)
            sumtree.assign(self.tree_arrays.handles, oldest, serials, priorities)

    def repair(self, oldest: int, written: int) -> None:
        self._catch_up(oldest, written)
        tree = self._tree
        first = max(0, written - self._capacity)
        dropped_slots = np.arange(first, oldest) % self._capacity  # Their rows have left, and none has replaced them.
        (tree.counts if len(tree.counts) else tree.priorities)[dropped_slots] = 0
        for start, stop in batches_of(first, written):
            sumtree.catch_up(self.tree_arrays.handles, oldest, written, np.arange(start, stop))

    def by_slot(self, oldest: int, written: int) -> dict[str, np.ndarray]:
        self._catch_up(oldest, written)
        arrays = {"priorities": self._tree.priorities, "counts": self._tree.counts}
        return {name: array[: self._capacity] for name, array in arrays.items() if len(array)}

    def total_priority(self, oldest: int, written: int) -> float:
        self._catch_up(oldest, written)
        return self._tree.sums.item(-1)

    def lowest_priority(self, oldest: int, written: int) -> float:
        self._catch_up(oldest, written)
        lows = self._tree.lows
        return lows.item(-1) if len(lows) and lows[-1] else np.inf

    def highest_priority(self, oldest: int, written: int) -> float:
        self._catch_up(oldest, written)
        return self._tree.highest.item()

    def set_highest_priority(self, priority: float, written: int) -> None:
        self._tree.highest[0] = priority
        self._tree.filled[0] = written


class WrappingState(SamplerState):
    """The base of a state that draws in its own way, and leaves counts and priorities to an `inner` one."""

    def __init__(self, inner: SamplerState) -> None:
        self.inner = inner
        if hasattr(inner, "tree_arrays"):
            self.tree_arrays = inner.tree_arrays

    def can_draw(self, count: int, oldest: int, written: int) -> bool:
        return self.inner.can_draw(count, oldest, written)

    def set_priorities(self, serials: np.ndarray, priorities: np.ndarray, oldest: int, written: int) -> None:
        self.inner.set_priorities(serials, priorities, oldest, written)

    def repair(self, oldest: int, written: int) -> None:
        self.inner.repair(oldest, written)

    def by_slot(self, oldest: int, written: int) -> dict[str, np.ndarray]:
        return self.inner.by_slot(oldest, written)

    def total_priority(self, oldest: int, written: int) -> float:
        return self.inner.total_priority(oldest, written)

    def highest_priority(self, oldest: int, written: int) -> float:
        return self.inner.highest_priority(oldest, written)

    def set_highest_priority(self, priority: float, written: int) -> None:
        self.inner.set_highest_priority(priority, written)


def _distinct_fractions(rng: np.random.Generator, total: int, count: int) -> np.ndarray:
    """Cuts the range from 0 to 1 into `total` equal parts, and returns the middles of `count` distinct ones."""
    return (rng.choice(total, count, replace=False) + 0.5) / total
