"""Sampler, the base of users' samplers, and Recent, which is written as one."""

import inspect
from contextlib import suppress
from typing import Any, Self

import numpy as np

from ..core.checks import check_int
from ..core.layout import as_array
from ..kernels import sumtree
from ..storage.allocators import Allocator
from .sampler_state import SamplerState, WrappingState
from .samplers import SamplerBase, Uniform

_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)


class Sampler(SamplerBase):
    """The base class of your own samplers. Subclass it and write `draw`:

        class Newest(fb.Sampler):
            def draw(self, count, size, rng):
                return rng.integers(max(0, size - 1000), size, count)

    It sees a buffer's eligible starts as positions, so it works with every unit. If it has the methods `state_dict()`
    and `load_state_dict(state)`, that state is in checkpoints. A load requires the same class, built with the same
    numbers and texts, but for a `seed` or a `device`.
    """

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        if cls.__init__ is object.__init__ and (arguments or options):
            raise TypeError(f"{cls.__name__}() takes no arguments")
        sampler = super().__new__(cls)
        with suppress(TypeError):  # `__init__` reports a wrong call, and an unpickled sampler is given no arguments.
            call = inspect.signature(cls.__init__).bind(sampler, *arguments, **options)
            call.apply_defaults()
            vars(sampler)["_first_arguments"] = _numbers_and_texts(call.arguments | call.kwargs)
        return sampler

    def draw(self, count: int, size: int, rng: np.random.Generator) -> Any:
        """Returns `count` positions from 0, the oldest start, to `size - 1`, or the pair `(positions, weights)`.

        The weights become the sample's `weight`, which is otherwise 1. `rng` is the buffer's seeded generator.
        """
        raise NotImplementedError(f"{type(self).__name__} must define draw(count, size, rng)")

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _fb_positions(self, count: int, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The result of `draw`, checked, as int64 positions and float32 weights that are the caller's to keep."""
        drawn, weights = self.draw(count, size, rng), None
        if isinstance(drawn, tuple) and len(drawn) == 2 and np.ndim(drawn[0]):
            drawn, weights = drawn
        name = f"{type(self).__name__}.draw"
        positions = as_array(f"the positions from {name}", drawn)
        if positions.dtype.kind not in "iu":
            raise TypeError(f"{name} must return integer positions, not {positions.dtype}")
        if positions.shape != (count,):
            raise ValueError(f"{name} must return count={count} positions, not the shape {list(positions.shape)}")
        checked = positions.astype(_INT64, "C")
        if (place := sumtree.unissued(checked, size)) >= 0:
            raise IndexError(
                f"{name} returned the position {positions[place]}, but positions go from 0 to size - 1 = {size - 1}"
            )
        return checked, np.ones(count, _FLOAT32) if weights is None else _checked_weights(name, weights, count)

    def _fb_has_state(self) -> bool:
        return hasattr(self, "state_dict") and hasattr(self, "load_state_dict")

    def _fb_arguments(self) -> dict[str, Any]:
        return {"class": type(self).__name__, "has_state_dict": self._fb_has_state()}

    def _fb_new_state(self, capacity: int, allocator: Allocator, counts: np.ndarray | None) -> SamplerState:
        return _PositionState(Uniform()._fb_new_state(capacity, allocator, counts), self)

    def _fb_why_not_draw(self, starts: int) -> str:
        return "the buffer has no eligible start; ask can_sample"

    def _fb_get_state(self) -> dict[str, Any]:
        return {"state_dict": self.state_dict()} if self._fb_has_state() else {}  # type: ignore[attr-defined]

    def _fb_set_state(self, state: dict[str, Any]) -> None:
        if self._fb_has_state():
            self.load_state_dict(state["state_dict"])  # type: ignore[attr-defined]


def _numbers_and_texts(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns those of a constructor's arguments that a load compares, as JSON."""
    plain: dict[str, Any] = {}
    for name, given in arguments.items():
        value = given.item() if isinstance(given, np.generic) else given
        if isinstance(value, tuple) and all(isinstance(entry, int | float | str) for entry in value):
            value = ", ".join(map(str, value))
        if name not in ("seed", "device") and isinstance(value, int | float | str | None):
            plain[f"argument {name}"] = str(value) if isinstance(value, float) and not np.isfinite(value) else value
    return plain


class _PositionState(WrappingState):
    """Turns the positions that a Sampler draws into serial numbers."""

    def __init__(self, inner: SamplerState, sampler: Sampler) -> None:
        super().__init__(inner)
        self._sampler = sampler

    def draw(self, rng: np.random.Generator, count: int, oldest: int, written: int) -> tuple[np.ndarray, np.ndarray]:
        positions, weights = self._sampler._fb_positions(count, int(self.inner.total_priority(oldest, written)), rng)
        return self.inner.starts_at(positions, oldest), weights


def _checked_weights(name: str, weights: Any, count: int) -> np.ndarray:
    array = as_array(f"the weights from {name}", weights)
    if array.shape != (count,) or array.dtype.kind not in "fiu":
        raise ValueError(f"{name} must return {count} real weights, not {array.dtype} of shape {list(array.shape)}")
    is_valid = (array >= 0) & (array <= np.finfo(_FLOAT32).max)
    if not is_valid.all():
        raise ValueError(f"{name} returned the weight {array[~is_valid][0]}, but each must be finite and at least 0")
    return array.astype(_FLOAT32)


class Recent(Sampler):
    """Draws evenly from the newest `window` eligible starts. `window` can be set at any time."""

    def __init__(self, window: int) -> None:
        self.window = window

    @property
    def window(self) -> int:
        """How many of the newest starts are drawn from."""
        return self._window

    @window.setter
    def window(self, window: int) -> None:
        self._window = check_int("window", window)

    def draw(self, count: int, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        positions, weights = np.empty(count, _INT64), np.empty(count, _FLOAT32)
        sumtree.draw_evenly(max(0, size - self._window), size, rng.random(count), positions, weights)
        return positions, weights

    def _fb_positions(self, count: int, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        is_own_draw = type(self) is Recent and "draw" not in self.__dict__  # Then it needs no check.
        return self.draw(count, size, rng) if is_own_draw else super()._fb_positions(count, size, rng)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._window})"

    @classmethod
    def _fb_from_saved(cls, arguments: dict[str, Any], state: dict[str, Any]) -> Self:
        return cls(arguments.get("argument window", state["window"]))

    def _fb_get_state(self) -> dict[str, Any]:
        return super()._fb_get_state() | {"window": self._window}

    def _fb_set_state(self, state: dict[str, Any]) -> None:
        self.window = state["window"]
        super()._fb_set_state(state)
