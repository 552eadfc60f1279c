"""Pull by demand: a stage that needs several rows before it can emit lends its source a `Block` to write them into.

    AdvantageBuffer needs 1,024 more rows        block.room = 1024
    the stepper takes 128 steps of 8 envs        block.count = 8, 16, ... 1024
    AdvantageBuffer checks and stores them once  block.count = 0

This is not reading ahead: the stage would have asked for each of those steps before any code downstream could run.
The policy and the envs do run between those steps. If they use the buffer, assign a setting or save the graph, the
block is first settled: its rows move on to where they would be by now, had they gone step by step.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..kernels.memory import FixedArrays
from .layout import Layout, Rows

_BYTES = 1 << 19  # A block is used again and again, and at this size it stays in the cache.
_MAX_VIEWS = 64


class Block:
    """Columns of numpy arrays that one stage owns, and that its source fills.

    The source may put the rows of several consecutive items into it, so long as they are at most `room` in all. The
    rows of one item always fit. The owner copies them out before it pulls again, also if the source raises.

    Attributes:
        room: The most rows that the source may gather. The owner needs that many before it can emit.
        skips_episode_ends: Whether a step in which an episode ends must stay out of it, and be an item of its own.
        count: The rows that are finished, and that the owner has not stored yet.
        counted: Those of them that a stepper has added to its `steps`.
        columns: An array `[capacity, ...]` for each key of `layout`.
    """

    __slots__ = ("_views", "capacity", "columns", "count", "counted", "layout", "room", "skips_episode_ends")

    def __init__(self) -> None:
        self.room = 1
        self.skips_episode_ends = False
        self.count = 0
        self.counted = 0
        self.capacity = 0
        self.layout: Layout | None = None
        self.columns = FixedArrays(())
        self._views: dict[int, Rows] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy needs none of its arrays: a block is empty between pulls, and is settled before a graph is copied."""
        return Block, ()

    def allocate(self, layout: Layout, least: int) -> None:
        """Gives an empty block new columns, for `least` rows or more."""
        capacity = max(least, _BYTES // layout.width)
        columns = FixedArrays(layout.empty_arrays((capacity,)))
        self.layout, self.capacity, self.columns, self._views = layout, capacity, columns, {}

    def rows(self, start: int = 0) -> Rows:
        """Returns a view of the finished rows from `start` on, which the next pull overwrites."""
        assert self.layout is not None
        return Rows(self.layout, self.count - start, FixedArrays(column[start : self.count] for column in self.columns))

    def rows_as(self, layout: Layout) -> Rows:
        """Returns `layout.adopt(self.rows())`, which it remembers for the next pull that brings as many rows."""
        rows = self._views.get(self.count)
        if rows is None or rows.layout is not layout:
            view = self.rows()
            rows = layout.adopt(view)
            if len(self._views) >= _MAX_VIEWS:
                self._views.clear()
            if rows.values is view.values:  # Otherwise they may be copies.
                self._views[self.count] = rows
        return rows

    def settle(self, store: Callable[[], object]) -> None:
        """In mid-pull, calls `store` for any rows that are here, and ends the pull with the step under way."""
        try:
            if self.count:
                store()
        finally:
            self.room, self.counted = 0, self.count

    def rescue(self, store: Callable[[], object]) -> None:
        """After an exception, calls `store` for any rows that are still here. Rows that it refuses are dropped."""
        try:
            if self.count:
                with suppress(Exception):  # The caller raises the first exception, which is often this one.
                    store()
        finally:
            self.count = 0
