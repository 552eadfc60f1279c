"""Samplers say which rows are drawn. They hold only settings, so one may serve several buffers.

The protocol is private. `_attach(capacity)` makes the state for one buffer, a `Draws`, whose methods
are told which serial numbers the buffer holds: `oldest` up to, but without, `written`.
"""

from typing import Literal, Protocol

import numpy as np

from .._checks import flag, real
from ..kernels import sumtree


class Draws(Protocol):
    def available(self, count: int, oldest: int, written: int) -> bool:
        """Whether `count` can be drawn from these rows."""

    def draw(self, rng: np.random.Generator, count: int, oldest: int, written: int) -> tuple[np.ndarray, np.ndarray]:
        """`count` serial numbers, and their weights."""

    def update(self, serials: np.ndarray, priorities: np.ndarray, oldest: int, written: int) -> None:
        """Sets the priorities of those rows that are still held."""


class Uniform:
    """Every row is equally likely. Without `replacement`, the rows of one batch are distinct."""

    def __init__(self, replacement: bool = True) -> None:
        self._replacement = flag("replacement", replacement)

    replacement = property(lambda self: self._replacement, doc="Whether a batch may hold a row twice.")

    def __repr__(self) -> str:
        return f"Uniform(replacement={self._replacement})"

    def _rows_needed(self, batch_size: int) -> int:
        return 1 if self._replacement else batch_size

    def _nbytes(self, capacity: int) -> int:
        return 0

    def _priorities(self, error: np.ndarray) -> np.ndarray:
        return _priorities(error, 1.0, 0.0)

    def _attach(self, capacity: int) -> Draws:
        return _EvenDraws(self._replacement)


class _EvenDraws:
    def __init__(self, replacement: bool) -> None:
        self._replacement = replacement

    def available(self, count: int, oldest: int, written: int) -> bool:
        return written - oldest >= (1 if self._replacement else count)

    def draw(self, rng: np.random.Generator, count: int, oldest: int, written: int) -> tuple[np.ndarray, np.ndarray]:
        if not self._replacement:
            return oldest + rng.choice(written - oldest, count, replace=False), np.ones(count, np.float32)
        found, weight = np.empty(count, np.int64), np.empty(count, np.float32)
        sumtree.draw_evenly(oldest, written, rng.random(count), found, weight)
        return found, weight

    def update(self, serials: np.ndarray, priorities: np.ndarray, oldest: int, written: int) -> None:
        pass


class Prioritized:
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
        self._alpha, self._eps, self._normalize = real("alpha", alpha), real("eps", eps), normalize
        self.beta = beta

    alpha = property(lambda self: self._alpha, doc="How much errors matter: 0 is uniform.")
    eps = property(lambda self: self._eps, doc="What is added to each |error|.")
    normalize = property(lambda self: self._normalize, doc="Whose largest weight is 1.")

    @property
    def beta(self) -> float:
        """How much of the bias `weight` corrects: 1 is all of it."""
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._beta = real("beta", beta)

    def __repr__(self) -> str:
        return f"Prioritized(alpha={self.alpha}, beta={self.beta}, eps={self.eps}, normalize={self.normalize!r})"

    def _rows_needed(self, batch_size: int) -> int:
        return 1

    def _nbytes(self, capacity: int) -> int:
        starts = sumtree.level_starts(capacity)
        return 8 * (2 * starts[-1] - starts[1])

    def _priorities(self, error: np.ndarray) -> np.ndarray:
        return _priorities(error, self._alpha, self._eps)

    def _attach(self, capacity: int) -> Draws:
        return _TreeDraws(self, capacity)


class _TreeDraws:
    """New rows get their priority when the tree is next used, so an interrupted add leaves none without."""

    def __init__(self, sampler: Prioritized, capacity: int) -> None:
        self._sampler = sampler
        starts = np.array(sumtree.level_starts(capacity))
        self._sums = np.zeros(starts[-1] + 1)
        lows = np.zeros(len(self._sums) if sampler.normalize == "buffer" else 0)  # Its leaves are never touched.
        self._tree = self._sums, lows, starts, capacity
        self._highest = np.ones(1)
        self._known = 0

    def _catch_up(self, oldest: int, written: int) -> None:
        if self._known != written:
            sumtree.fill(*self._tree, max(self._known, oldest), written, self._highest.item())
            self._known = written

    def available(self, count: int, oldest: int, written: int) -> bool:
        self._catch_up(oldest, written)
        return self._sums.item(-1) > 0

    def draw(self, rng: np.random.Generator, count: int, oldest: int, written: int) -> tuple[np.ndarray, np.ndarray]:
        self._catch_up(oldest, written)
        return sumtree.draw(*self._tree, oldest, rng.random(count), self._sampler.beta)

    def update(self, serials: np.ndarray, priorities: np.ndarray, oldest: int, written: int) -> None:
        self._catch_up(oldest, written)
        sumtree.assign(*self._tree, oldest, serials, priorities, self._highest)


def _priorities(error: np.ndarray, alpha: float, eps: float) -> np.ndarray:
    priorities, bad = sumtree.to_priorities(error, alpha, eps)
    if bad >= 0:
        raise ValueError(
            f"error[{bad}] is {error[bad]}, which gives no finite priority, so nothing was changed; "
            "check the loss for NaN and inf"
        )
    return priorities
