"""Samplers say which rows are drawn. They hold only settings, so one may serve several buffers.

The protocol is private. `_attach` makes the state for one buffer, a `SamplerState`, whose methods are told which
serial numbers the buffer holds: `oldest` up to, but without, `written`. Under a unit it is given `counts`,
which say by slot how many eligible starts each row stands for.
"""

from typing import Any, Literal

import numpy as np

from ..core.checks import check_bool, check_float
from ..core.settings import Setting, WatchesNames
from ..kernels import sumtree
from ..storage.allocators import Allocator, SizeCounter
from ..storage.table import batches_of

_NONE = np.empty(0, np.int64)


class SamplerState:
    """Even draws among all rows, which need no state. Subclasses keep some."""

    def __init__(self, replacement: bool) -> None:
        self._replacement = replacement

    def available(self, count: int, oldest: int, written: int) -> bool:
        """Whether `count` can be drawn from these rows."""
        return written - oldest >= (1 if self._replacement else count)

    def draw(self, rng: np.random.Generator, count: int, oldest: int, written: int) -> tuple[np.ndarray, np.ndarray]:
        """`count` serial numbers, and their weights."""
        found, weight = np.empty(count, np.int64), np.empty(count, np.float32)
        fractions = rng.random(count) if self._replacement else _distinct(rng, written - oldest, count)
        sumtree.draw_evenly(oldest, written, fractions, found, weight)
        return found, weight

    def mass(self, oldest: int, written: int) -> tuple[float, float]:
        """The sum of the priorities that can be drawn, and the lowest of them, or inf where that is not kept."""
        return written - oldest, np.inf

    def update(self, serials: np.ndarray, priorities: np.ndarray, oldest: int, written: int) -> None:
        """Sets the priorities of those rows that are still held."""

    def recount(self, serials: np.ndarray, oldest: int, written: int) -> None:
        """Takes note of the counts of new rows, and of these older ones."""

    def forget(self) -> None:
        """Forgets the priorities seen so far."""

    def repair(self, oldest: int, written: int) -> None:
        """Works out the state anew from the priorities and counts of the rows that are held."""

    def by_slot(self) -> dict[str, np.ndarray]:
        """Those of the priorities and counts that are kept."""
        return {}

    def highest(self, oldest: int, written: int) -> float:
        """The highest priority seen so far. It brings `by_slot` up to date."""
        return 0.0

    def restore(self, highest: float, written: int) -> None:
        """Sets the highest priority seen. The rows up to `written` have theirs, or get them through `by_slot`."""


def _distinct(rng: np.random.Generator, total: int, count: int) -> np.ndarray:
    """Fractions that lie in the middle of `count` distinct ones of `total` equal parts."""
    return (rng.choice(total, count, replace=False) + 0.5) / total


class Uniform(WatchesNames):
    """Every row is equally likely. Without `replacement`, the rows of one batch are distinct."""

    def __init__(self, replacement: bool = True) -> None:
        self._replacement = check_bool("replacement", replacement)

    replacement = Setting("_replacement", shared=True)

    def __repr__(self) -> str:
        return f"Uniform(replacement={self._replacement})"

    def _arguments(self) -> dict[str, Any]:
        return {"replacement": self._replacement}

    def _rows_needed(self, batch_size: int) -> int:
        return 1 if self._replacement else batch_size

    def _priorities(self, error: np.ndarray) -> np.ndarray:
        return _priorities(error, 1.0, 0.0)

    def _attach(self, capacity: int, arena: Allocator | SizeCounter, counts: np.ndarray | None) -> SamplerState:
        return SamplerState(self._replacement) if counts is None else _TreeState(self, capacity, arena, counts)


class Prioritized(WatchesNames):
    """Draws rows in proportion to (|error| + eps)**alpha (Schaul et al., 2016).

    A new row gets the highest priority seen so far, at first 1. A sample's `weight` is (N * P)**-beta,
    divided by the largest in the batch, or with `normalize="buffer"` among the buffer's non-zero
    priorities. `beta` can be set at any time, to anneal it.
    """

    def __init__(
        self, alpha: float = 0.6, beta: float = 0.4, eps: float = 1e-6, normalize: Literal["batch", "buffer"] = "batch"
    ) -> None:
        if normalize not in ("batch", "buffer"):
            raise ValueError(f"normalize must be 'batch' or 'buffer', not {normalize!r}")
        self._alpha, self._eps, self._normalize = check_float("alpha", alpha), check_float("eps", eps), normalize
        self.beta = beta

    alpha = Setting("_alpha", shared=True)
    eps = Setting("_eps", shared=True)
    normalize = Setting("_normalize", shared=True)

    @property
    def beta(self) -> float:
        """How much of the bias `weight` corrects: 1 is all of it."""
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._beta = check_float("beta", beta)

    def __repr__(self) -> str:
        return f"Prioritized(alpha={self.alpha}, beta={self.beta}, eps={self.eps}, normalize={self.normalize!r})"

    def _arguments(self) -> dict[str, Any]:
        return {"alpha": self._alpha, "eps": self._eps, "normalize": self._normalize}

    def _rows_needed(self, batch_size: int) -> int:
        return 1

    def _priorities(self, error: np.ndarray) -> np.ndarray:
        return _priorities(error, self._alpha, self._eps)

    def _attach(self, capacity: int, arena: Allocator | SizeCounter, counts: np.ndarray | None) -> SamplerState:
        return _TreeState(self, capacity, arena, counts)


class _TreeState(SamplerState):
    """Draws by priority, by count or by both. New rows get their priority when the tree is next used."""

    def __init__(
        self, sampler: Uniform | Prioritized, capacity: int, arena: Allocator | SizeCounter, counts: np.ndarray | None
    ) -> None:
        super().__init__(not isinstance(sampler, Uniform) or sampler.replacement)
        self._prioritized = sampler if isinstance(sampler, Prioritized) else None
        starts = sumtree.level_starts(capacity)
        self._sums = priorities = arena.array("sums", (starts[-1] + 1,), np.float64)
        by_buffer = self._prioritized is not None and self._prioritized.normalize == "buffer"
        lows = arena.array("lows", (starts[-1] + 1 if by_buffer else 0,), np.float64)
        if counts is None:
            counts = np.zeros(0, np.int32)
        else:
            priorities = arena.array("priorities", (capacity if self._prioritized else 0,), np.float64)
        self._tree: sumtree.Tree = self._sums, lows, priorities, counts, np.array(starts), capacity
        self._highest, self._known = arena.array("highest", (1,), np.float64), arena.array("known", (1,), np.int64)

    def _catch_up(self, oldest: int, written: int, changed: np.ndarray = _NONE) -> None:
        if (known := self._known.item()) != written or len(changed):
            start, priority = max(known, oldest), max(1.0, self._highest.item())
            while written - start > 1 << 16:  # In batches, which need little memory.
                sumtree.fill(self._tree, start, start := start + (1 << 16), priority, _NONE)
            sumtree.fill(self._tree, start, written, priority, changed)
            self._known[0] = written

    def available(self, count: int, oldest: int, written: int) -> bool:
        self._catch_up(oldest, written)
        return self._sums.item(-1) > (0 if self._replacement else count - 1)

    def draw(self, rng: np.random.Generator, count: int, oldest: int, written: int) -> tuple[np.ndarray, np.ndarray]:
        self._catch_up(oldest, written)
        found, weight = np.empty(count, np.int64), np.empty(count, np.float32)
        fractions = rng.random(count) if self._replacement else _distinct(rng, int(self._sums[-1]), count)
        sumtree.draw(self._tree, oldest, fractions, self._prioritized.beta if self._prioritized else 0.0, found, weight)
        return found, weight

    def mass(self, oldest: int, written: int) -> tuple[float, float]:
        self._catch_up(oldest, written)
        return self._sums.item(-1), (self._tree[1].item(-1) if len(self._tree[1]) else 0) or np.inf

    def update(self, serials: np.ndarray, priorities: np.ndarray, oldest: int, written: int) -> None:
        if self._prioritized:
            self._catch_up(oldest, written)
            sumtree.assign(self._tree, oldest, serials, priorities, self._highest)

    def recount(self, serials: np.ndarray, oldest: int, written: int) -> None:
        self._catch_up(oldest, written, serials)

    def forget(self) -> None:
        self._highest[0] = 0

    def repair(self, oldest: int, written: int) -> None:
        self._catch_up(oldest, written)
        _, _, priorities, counts, _, capacity = self._tree
        first = max(0, written - capacity)
        (counts if len(counts) else priorities)[np.arange(first, oldest) % capacity] = 0
        for start, stop in batches_of(first, written):
            self._catch_up(oldest, written, np.arange(start, stop))

    def by_slot(self) -> dict[str, np.ndarray]:
        _, _, priorities, counts, _, capacity = self._tree
        return {
            name: array[:capacity] for name, array in (("priorities", priorities), ("counts", counts)) if len(array)
        }

    def highest(self, oldest: int, written: int) -> float:
        self._catch_up(oldest, written)
        return self._highest.item()

    def restore(self, highest: float, written: int) -> None:
        self._highest[0], self._known[0] = highest, written


def _priorities(error: np.ndarray, alpha: float, eps: float) -> np.ndarray:
    priorities = np.empty(len(error), np.float64)
    if (bad := sumtree.to_priorities(error, alpha, eps, priorities)) >= 0:
        raise ValueError(
            f"error[{bad}] is {error[bad]}, which gives no finite priority, so nothing was changed; "
            "check the loss for NaN and inf"
        )
    return priorities
