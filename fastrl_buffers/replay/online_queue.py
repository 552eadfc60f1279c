"""OnlineQueue: DreamerV3's sampling (Hafner et al., 2023), in which all new data is learned from at once."""

from typing import Any

import numpy as np

from ..core.setting_property import Setting
from ..kernels.positions import take_waiting
from ..kernels.sumtree import Tree
from ..storage.allocators import Allocator
from .position_samplers import Sampler
from .sampler_state import SamplerState, WrappingState
from .samplers import Prioritized, SamplerBase, Uniform

_NO_COUNTS = np.empty(0, np.int32)


class OnlineQueue(SamplerBase):
    """Gives each start once as it becomes eligible, oldest first, and fills the rest of a batch from `fallback`.

    `fallback` is any other sampler, by default `Uniform()`. Starts from the queue come first, and have the `weight` 1.
    """

    def __init__(self, fallback: Uniform | Prioritized | Sampler | None = None) -> None:
        if not isinstance(fallback, Uniform | Prioritized | Sampler | None):
            raise TypeError(f"fallback must be an instance such as Uniform() or Prioritized(), not {fallback!r}")
        self._fallback = Uniform() if fallback is None else fallback
        self._fb_keeps_priorities = self._fallback._fb_keeps_priorities

    fallback = Setting("_fallback", shared=True)

    def __repr__(self) -> str:
        return f"OnlineQueue({self._fallback})"

    def _fb_arguments(self) -> dict[str, Any]:
        return {"fallback": self._fallback._fb_describe()}

    def _fb_new_state(self, capacity: int, allocator: Allocator, counts: np.ndarray | None) -> SamplerState:
        return _QueueState(self._fallback._fb_new_state(capacity, allocator, counts), capacity, allocator, counts)

    def _fb_rows_needed(self, batch_size: int) -> int:
        return self._fallback._fb_rows_needed(batch_size)

    def _fb_why_not_draw(self, starts: int) -> str:
        return self._fallback._fb_why_not_draw(starts)

    def _fb_priorities(self, errors: np.ndarray) -> np.ndarray:
        return self._fallback._fb_priorities(errors)

    def _fb_errors(self, priorities: np.ndarray) -> np.ndarray | None:
        return self._fallback._fb_errors(priorities)

    def _fb_share_out(self, rng: np.random.Generator, batch_size: int, totals: np.ndarray) -> np.ndarray:
        return self._fallback._fb_share_out(rng, batch_size, totals)

    def _fb_get_state(self) -> dict[str, Any]:
        return self._fallback._fb_get_state()

    def _fb_set_state(self, state: dict[str, Any]) -> None:
        self._fallback._fb_set_state(state)


class _QueueState(WrappingState):
    """Remembers which starts were given. The arrays are as in `take_waiting`."""

    def __init__(self, inner: SamplerState, capacity: int, allocator: Allocator, counts: np.ndarray | None) -> None:
        super().__init__(inner)
        self._given = allocator.array("given", (capacity,), np.int64)
        if counts is None:
            self._counts, self._cursor = _NO_COUNTS, allocator.array("cursor", (1,), np.int64)
        else:  # An add moves this cursor back to any older start that it makes eligible.
            self._counts, self._cursor = counts, self.tree_arrays[Tree._fields.index("earliest_change")]

    def draw(self, rng: np.random.Generator, count: int, oldest: int, written: int) -> tuple[np.ndarray, np.ndarray]:
        if self._cursor.item() == written:
            return self.inner.draw(rng, count, oldest, written)
        starts, weights = np.empty(count, np.int64), np.empty(count, np.float32)
        taken = take_waiting(self._given, self._counts, self._cursor, oldest, written, starts, weights)
        if taken < count:
            try:
                starts[taken:], weights[taken:] = self.inner.draw(rng, count - taken, oldest, written)
            except BaseException:  # A user's sampler has failed, so the starts go back into the queue.
                self._cursor[0] = self._given[starts[:taken] % len(self._given)] = 0
                raise
        return starts, weights

    def by_slot(self, oldest: int, written: int) -> dict[str, np.ndarray]:
        return self.inner.by_slot(oldest, written) | {"given": self._given}
