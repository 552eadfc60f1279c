"""Starts: what a buffer remembers for its sampler, and all that the sampler sees of that buffer."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy import empty
from torch import Tensor

from ..core.devices import fetch
from ..core.leaves import Key, as_array
from ..kernels import sumtree
from ..kernels.memory import FixedArrays
from ..storage.allocators import Allocator
from ..storage.serials import batches_of, slot_views
from ..storage.table import Table
from .argument_checks import as_integers, require_held
from .dead_ends import dead_ends_at

_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
_NO_ROWS, _NO_COUNTS = np.empty(0, np.int64), np.empty(0, np.int32)


class Drawn(tuple[np.ndarray, np.ndarray]):
    """The int64 starts and the float32 weights that our own code has drawn, as new arrays which need no check."""

    __slots__ = ()


class Starts:
    """The eligible starts of one buffer. A start is known by its `index`, which is its row's serial number.

    `len(starts)` counts them. One that `prioritize_ends` draws more often counts that many times.
    """

    # The arrays come from the allocator, so that processes share them. A checkpoint or pickle keeps only `by_slot` and
    # `highest_priority`, from which `repair` works out the rest. There is a sum tree if there are priorities or counts.
    # Without a unit, an `add` touches nothing here: new rows are taken in by the next `catch_up`.

    tree_arrays: FixedArrays

    def __init__(
        self,
        table: Table,
        capacity: int,
        allocator: Allocator,
        counts: np.ndarray | None,
        *,
        keeps: Mapping[str, np.ndarray],
        has_priorities: bool,
        tracks_lowest: bool,
        skips_dead_ends: bool,
    ) -> None:
        self._table, self._capacity, self._has_priorities = table, capacity, has_priorities
        self.oldest = self.written = 0  # The rows that are held, as of the last `catch_up`.
        self.skips_dead_ends = skips_dead_ends
        self._counts_rows = skips_dead_ends and counts is None  # Whether it counts the starts, as no unit does.
        if self._counts_rows:
            counts = allocator.array("counts", (capacity,), np.int32)
        self._searched_until = allocator.array("searched-until", (1,), np.int64)  # Later dead ends still count.
        self.counts = _NO_COUNTS if counts is None else counts  # By slot, the starts that each row stands for.
        # No row before this one has become eligible since a sampler last moved it on.
        self.earliest_change = allocator.array("earliest-change", (1,), np.int64)
        self._tree = self._new_tree(allocator, tracks_lowest) if has_priorities or counts is not None else None
        self.are_all_rows = self._tree is None  # Whether each row that is held is one start.
        self._kept = {
            name: (allocator.array(f"kept{i}", (capacity, *first.shape), first.dtype), first)
            for i, (name, first) in enumerate(keeps.items())
        }
        self._kept_until = allocator.array("kept-until", (1,), np.int64)  # Later rows lack their first values.
        self._is_counted = counts is not None

    def _new_tree(self, allocator: Allocator, tracks_lowest: bool) -> sumtree.Tree:
        level_starts = np.array(sumtree.level_starts(self._capacity), np.int64)
        nodes = int(level_starts[-1]) + 1
        priorities = sums = allocator.array("sums", (nodes,), np.float64)
        lows = allocator.array("lows", (nodes if tracks_lowest else 0,), np.float64)
        if self.counts is not _NO_COUNTS:
            priorities = allocator.array("priorities", (self._capacity if self._has_priorities else 0,), np.float64)
        arrays = sums, lows, priorities, self.counts, level_starts
        highest, filled = allocator.array("highest", (1,), np.float64), allocator.array("filled", (1,), np.int64)
        sizes = np.array([*map(len, arrays), self._capacity], np.int64)
        tree = sumtree.Tree(*arrays, highest, filled, self.earliest_change, sizes)
        self.tree_arrays = FixedArrays(tree)
        return tree

    # For samplers

    def __len__(self) -> int:
        if not self._is_counted:
            return self.written - self.oldest
        return int(self.counts.sum() if self._has_priorities else self.total)

    @property
    def index(self) -> np.ndarray:
        """The index of every start, oldest first."""
        held = np.arange(self.oldest, self.written)
        return held.repeat(self.counts[held % self._capacity]) if self._is_counted else held

    def draw(self, count: int, rng: np.random.Generator, beta: float = 0.0, distinct: bool = False) -> Drawn:
        """Draws evenly, or by priority if the sampler has `priority_of`. It returns the index and the weights.

        A weight is (the lowest priority / the start's own)**beta. Only without priorities can starts be `distinct`.
        """
        index, weights = empty(count, _INT64), empty(count, _FLOAT32)
        fractions = self._distinct_fractions(count, rng) if distinct else rng.random(count)
        if self._tree is None or (
            self._counts_rows and not self._has_priorities and len(self) == self.written - self.oldest
        ):
            sumtree.draw_evenly(self.oldest, self.written, fractions, index, weights)
        else:
            sumtree.draw(self.tree_arrays.handles, self.oldest, fractions, beta, index, weights)
        return Drawn((index, weights))

    def get(self, name: str, index: Any) -> np.ndarray:
        """Returns what the sampler `keeps` under this name for these rows."""
        return self.kept(name)[self._held(index) % self._capacity]

    def set(self, name: str, index: Any, values: Any) -> None:
        """Changes what the sampler `keeps` under this name for these rows."""
        kept, array = self.kept(name), as_array("values", values)
        if not np.can_cast(array.dtype, kept.dtype, "same_kind"):
            raise TypeError(
                f"{name!r} is kept as {kept.dtype}, which cannot hold {array.dtype}; its first value in `keeps` gives "
                "its dtype, so write 0.0 there for floats"
            )
        kept[self._held(index) % self._capacity] = array

    def read(self, key: Key, index: Any) -> np.ndarray:
        """Returns one stored key of these rows."""
        layout = self._table.layout
        if key not in layout.fields:
            raise KeyError(f"the buffer has no key {key!r}, but only {list(layout.keys)}")
        return as_array(key, self._table.read(self._held(index), layout.select([key]))[key])

    def kept(self, name: str) -> np.ndarray:
        """Returns all that is kept under this name, as the array in which a row lies at `index % capacity`."""
        if name not in self._kept:
            raise KeyError(f"the sampler keeps only {list(self._kept)}; add {name!r} to its `keeps`")
        first_new = self._kept_until.item()
        if first_new != self.written:
            for array, first in self._kept.values():
                start = max(first_new, self.oldest)
                slot = start % self._capacity
                stop = slot + self.written - start
                array[slot:stop] = first
                if stop > self._capacity:
                    array[: stop - self._capacity] = first
            self._kept_until[0] = self.written
        return self._kept[name][0]

    def _held(self, index: Any) -> np.ndarray:
        serials = as_integers("index", index)
        require_held(serials.ravel(), serials.ravel(), self.oldest, self.written)
        return serials

    def _distinct_fractions(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Cuts the range from 0 to 1 into a part for each start, and returns the middles of `count` distinct ones."""
        if self._has_priorities:
            raise ValueError("starts that are drawn by priority cannot be distinct; leave out distinct or priority_of")
        total = int(self.total)
        return (rng.choice(total, count, replace=False) + 0.5) / total

    # For the buffer

    def catch_up(self) -> float:
        """Takes in the rows that have come since the last call, and returns the `total`."""
        oldest, written = self.oldest, self.written = self._table.counters.serial_range(self._capacity)
        tree = self._tree
        if tree is None:
            return written - oldest
        if tree.filled.item() != written:
            if self._counts_rows:
                self._count_all_from(tree.filled.item())
            sumtree.catch_up(self.tree_arrays.handles, oldest, written, _NO_ROWS)
        if self.skips_dead_ends and self._table.layout.device_or_none is None:
            self.find_dead_ends()
        return tree.sums.item(-1)

    def has_new_rows(self) -> bool:
        """Whether rows have come since the last `catch_up` that are sure to be starts, with a priority above 0."""
        tree = self._tree
        return tree is not None and not self._is_counted and tree.filled.item() < self._table.counters.written

    def _count_all_from(self, first: int) -> None:
        for counts in slot_views(self.counts, max(first, self.oldest), self.written):
            counts[:] = 1

    def find_dead_ends(self, *others: Tensor) -> list[Tensor]:
        """Stops counting the dead ends among the rows that are new to it. Catch up beforehand.

        On a device it waits once, and brings any `others` of that device along to the host.
        """
        first = max(self._searched_until.item(), self.oldest)
        if not self.skips_dead_ends or first >= self.written:
            return fetch(others) if others else []
        marks = [dead_ends_at(self._table, np.arange(start, stop)) for start, stop in batches_of(first, self.written)]
        is_dead_end, fetched = marks[0] if len(marks) == 1 else torch.cat(marks), []
        if not is_dead_end.is_cpu:
            is_dead_end, *fetched = fetch([is_dead_end, *others])
        if len(found := first + is_dead_end.numpy().nonzero()[0]):
            self.counts[found % self._capacity] = 0
            sumtree.catch_up(self.tree_arrays.handles, self.oldest, self.written, found)
        self._searched_until[0] = self.written
        return fetched

    @property
    def total(self) -> float:
        """The sum of the priorities of all starts. Without priorities, each has 1."""
        return self.written - self.oldest if self._tree is None else self._tree.sums.item(-1)

    def at(self, places: np.ndarray) -> np.ndarray:
        """Returns `index[places]`, for int64 places that are known to be in range."""
        if not self._is_counted:
            return places + self.oldest
        if self._has_priorities:
            return self.index[places]
        return sumtree.starts_at(self.tree_arrays.handles, self.oldest, places)

    def among(self, serials: np.ndarray) -> np.ndarray:
        """Returns those of these rows that are held, and are eligible starts."""
        oldest, written = self.oldest, self.written
        if sumtree.unissued(serials - oldest, written - oldest) >= 0:
            serials = serials[(serials >= oldest) & (serials < written)]
        return serials[self.counts[serials % self._capacity] > 0] if self._is_counted else serials

    def priorities(self, serials: np.ndarray) -> np.ndarray:
        """Returns the priorities of rows that are held. They are all 1 under a sampler that has none."""
        self.catch_up()
        if self._tree is None or not self._has_priorities:
            return np.ones(len(serials))
        return self._tree.priorities[serials % self._capacity]

    def set_priorities(self, serials: np.ndarray, priorities: np.ndarray) -> None:
        """Catches up, and sets the priorities of those of these rows that are still held."""
        self.catch_up()
        if self.skips_dead_ends:  # A dead end is never given an error, and would keep the highest priority for good.
            self.find_dead_ends()
        sumtree.assign(self.tree_arrays.handles, self.oldest, serials, priorities)

    def lowest_priority(self) -> float:
        """Returns the lowest priority that can be drawn, or inf if that is not tracked."""
        self.catch_up()
        lows = _NO_ROWS if self._tree is None else self._tree.lows
        return lows.item(-1) if len(lows) and lows[-1] else np.inf

    def highest_priority(self) -> float:
        """Returns the priority that new rows get, which is the highest so far. 0 stands for the first, which is 1."""
        self.catch_up()
        return 0.0 if self._tree is None else self._tree.highest.item()

    def set_highest_priority(self, priority: float) -> None:
        """Sets the first priority of the rows that are added from now on. Earlier rows keep what the tree has."""
        if self._tree is not None:
            self._tree.highest[0] = priority
            self._tree.filled[0] = self._table.counters.written

    def by_slot(self) -> dict[str, np.ndarray]:
        """Returns "priorities", "counts" and what the sampler keeps, as far as they exist. All else follows."""
        self.catch_up()
        arrays = {} if self._tree is None else {"priorities": self._tree.priorities, "counts": self._tree.counts}
        if self._counts_rows:
            del arrays["counts"]
        kept = {name: self.kept(name) for name in self._kept}
        return {name: array[: self._capacity] for name, array in arrays.items() if len(array)} | kept

    def repair(self) -> None:
        """Works out the tree anew from the priorities and counts of the rows that are held."""
        self.catch_up()
        tree, oldest, written = self._tree, self.oldest, self.written
        if tree is not None:
            self._searched_until[0] = 0
            if self._counts_rows:
                self._count_all_from(oldest)
            first = max(0, written - self._capacity)
            dropped_slots = np.arange(first, oldest) % self._capacity  # No row has replaced those that have left.
            (tree.counts if len(tree.counts) else tree.priorities)[dropped_slots] = 0
            for start, stop in batches_of(first, written):
                sumtree.catch_up(self.tree_arrays.handles, oldest, written, np.arange(start, stop))
