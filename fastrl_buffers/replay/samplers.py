"""Samplers say which rows are drawn. A new sampler subclasses `SamplerBase`.

A sampler holds only settings, so one may serve several buffers. What it must remember about a buffer is in a
`SamplerState`, which that buffer owns.
"""

from typing import Any, Literal

import numpy as np

from ..core.checks import check_bool, check_float
from ..core.setting_property import Setting
from ..kernels import sumtree
from ..storage.allocators import Allocator
from .parts import BufferPart
from .sampler_state import SamplerState, TreeState


class SamplerBase(BufferPart):
    """What the rest of the package may ask of a sampler."""

    _fb_keeps_priorities = False

    def _fb_new_state(self, capacity: int, allocator: Allocator, counts: np.ndarray | None) -> SamplerState:
        """The state for one buffer. Under a unit, `counts` has by slot the eligible starts that each row stands for."""
        raise NotImplementedError

    def _fb_rows_needed(self, batch_size: int) -> int:
        """The fewest rows, or eligible starts, from which such a batch can be drawn."""
        return 1

    def _fb_why_not_draw(self, starts: int) -> str:
        """For an error: why a batch cannot be drawn, although the buffer has that many eligible starts."""
        raise NotImplementedError

    def _fb_priorities(self, errors: np.ndarray) -> np.ndarray:
        """The priorities for these errors. It raises unless all are finite, even if it keeps no priorities."""
        return _checked_priorities(errors, 1.0, 0.0)

    def _fb_errors(self, priorities: np.ndarray) -> np.ndarray | None:
        """The errors that would give these priorities, or None if priorities do not depend on errors."""
        return None

    def _fb_share_out(self, rng: np.random.Generator, batch_size: int, totals: np.ndarray) -> np.ndarray:
        """How many entries of a batch come from each of several buffers, whose priorities sum to `totals`."""
        return np.bincount(rng.choice(len(totals), batch_size, p=totals / totals.sum()))


class Uniform(SamplerBase):
    """Draws every row with the same probability. Without `replacement`, the rows of one batch are distinct."""

    def __init__(self, replacement: bool = True) -> None:
        self._replacement = check_bool("replacement", replacement)

    replacement = Setting("_replacement", shared=True)

    def __repr__(self) -> str:
        return f"Uniform(replacement={self._replacement})"

    def _fb_arguments(self) -> dict[str, Any]:
        return {"replacement": self._replacement}

    def _fb_new_state(self, capacity: int, allocator: Allocator, counts: np.ndarray | None) -> SamplerState:
        if counts is None:
            return SamplerState(self._replacement)
        return TreeState(capacity, allocator, counts, replacement=self._replacement)

    def _fb_rows_needed(self, batch_size: int) -> int:
        return 1 if self._replacement else batch_size

    def _fb_why_not_draw(self, starts: int) -> str:
        return f"without replacement the buffer needs that many to draw from, and it has {starts}; ask can_sample"

    def _fb_share_out(self, rng: np.random.Generator, batch_size: int, totals: np.ndarray) -> np.ndarray:
        if self._replacement:
            return super()._fb_share_out(rng, batch_size, totals)
        return rng.multivariate_hypergeometric(totals.astype(np.int64), batch_size)


class Prioritized(SamplerBase):
    """Prioritized replay (Schaul et al., 2016): draws rows in proportion to their priority, (|error| + eps)**alpha.

    A new row gets the highest priority seen so far, which starts at 1. A sample's `weight` is (N * P)**-beta, where P
    is the row's probability among N rows. It is divided by the largest weight in the batch, or with
    `normalize="buffer"` by the largest that any row of the buffer could have. `beta` can be set at any time, to
    anneal it.
    """

    _fb_keeps_priorities = True

    def __init__(
        self, alpha: float = 0.6, beta: float = 0.4, eps: float = 1e-6, normalize: Literal["batch", "buffer"] = "batch"
    ) -> None:
        if normalize not in ("batch", "buffer"):
            raise ValueError(f"normalize must be 'batch' or 'buffer', not {normalize!r}")
        self._alpha = check_float("alpha", alpha)
        self._eps = check_float("eps", eps)
        self._normalize = normalize
        self.beta = beta
        self._first_arguments = {"beta": check_float("beta", beta)}

    alpha = Setting("_alpha", shared=True)
    eps = Setting("_eps", shared=True)
    normalize = Setting("_normalize", shared=True)

    @property
    def beta(self) -> float:
        """How much of the sampling bias `weight` corrects, from 0 for none to 1 for all."""
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._beta = check_float("beta", beta)

    def __repr__(self) -> str:
        return f"Prioritized(alpha={self.alpha}, beta={self.beta}, eps={self.eps}, normalize={self.normalize!r})"

    def _fb_arguments(self) -> dict[str, Any]:
        return {"alpha": self._alpha, "eps": self._eps, "normalize": self._normalize}

    def _fb_new_state(self, capacity: int, allocator: Allocator, counts: np.ndarray | None) -> SamplerState:
        return TreeState(capacity, allocator, counts, prioritized=self, tracks_lowest=self.normalize == "buffer")

    def _fb_why_not_draw(self, starts: int) -> str:
        return "every priority in the buffer is 0; give Prioritized an eps above 0"

    def _fb_priorities(self, errors: np.ndarray) -> np.ndarray:
        return _checked_priorities(errors, self._alpha, self._eps)

    def _fb_errors(self, priorities: np.ndarray) -> np.ndarray | None:
        return np.maximum(priorities ** (1 / self._alpha) - self._eps, 0) if self._alpha else None

    def _fb_weights(self, priorities: np.ndarray, lowest: float) -> np.ndarray:
        """The float32 importance weights for these priorities, where the priority `lowest` has the weight 1."""
        return ((lowest / priorities) ** self.beta).astype(np.float32)

    def _fb_get_state(self) -> dict[str, Any]:
        return {"beta": self.beta}

    def _fb_set_state(self, state: dict[str, Any]) -> None:
        self.beta = state["beta"]


def _checked_priorities(errors: np.ndarray, alpha: float, eps: float) -> np.ndarray:
    priorities = np.empty(len(errors), np.float64)
    bad = sumtree.to_priorities(errors, alpha, eps, priorities)
    if bad >= 0:
        raise ValueError(
            f"error[{bad}] is {errors[bad]}, which gives no finite priority, so nothing was changed; "
            "check the loss for NaN and inf"
        )
    return priorities
