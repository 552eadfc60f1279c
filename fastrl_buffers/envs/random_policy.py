"""The random policy. It draws from our own generator, so that the env's space is left alone."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from .row_builder import Lanes, RowBuilder
from .spaces import Leaf


class RandomActions:
    def __init__(self, ledger: RowBuilder, rng: np.random.Generator) -> None:
        self._ledger, self._rng = ledger, rng
        self._samplers = [self._sampler(leaf, (ledger.count, *leaf.shape)) for leaf in ledger.actions.leaves]

    def __call__(self, lanes: Lanes) -> list[Any]:
        ledger, action = self._ledger, [sample() for sample in self._samplers]
        if ledger.masks:
            mask = ledger.allowed()
            self._check(mask, lanes)
            ledger.choices.obey(action, mask, self._uniform(mask.shape))
        return action if lanes is None else [leaf[lanes] for leaf in action]

    def _check(self, mask: Any, lanes: Lanes) -> None:
        self._ledger.choices.check(mask[self._ledger.acting(lanes)])

    def _uniform(self, shape: tuple[int, ...]) -> Any:
        return self._rng.random(shape)

    def _sampler(self, leaf: Leaf, shape: tuple[int, ...]) -> Callable[[], Any]:
        space = leaf.space
        if isinstance(space, spaces.Box):
            box = batch_space(space, math.prod(shape[: len(shape) - len(space.shape)]))
            assert isinstance(box, spaces.Box)
            return spaces.Box(
                box.low.reshape(shape), box.high.reshape(shape), dtype=leaf.space.dtype, seed=self._rng
            ).sample
        start, count = _whole_numbers(space)
        return lambda: (self._rng.random(shape) * count).astype(np.int64) + start


class RandomTensors(RandomActions):
    """The same on a tensor env's device. Each step is seeded from the generator, which so holds all state."""

    def __init__(self, ledger: RowBuilder, rng: np.random.Generator) -> None:
        self._draw: dict[str, Any] = {"device": ledger.place, "generator": torch.Generator(ledger.place)}
        super().__init__(ledger, rng)

    def __call__(self, lanes: Lanes) -> list[Any]:
        self._draw["generator"].manual_seed(int(self._rng.integers(2**63)))
        return super().__call__(lanes)

    def _check(self, mask: Any, lanes: Lanes) -> None:
        """It would wait for the device."""

    def _uniform(self, shape: tuple[int, ...]) -> Any:
        return torch.rand(shape, **self._draw)

    def _sampler(self, leaf: Leaf, shape: tuple[int, ...]) -> Callable[[], Any]:
        space = leaf.space
        if space.dtype.kind != "f":
            start, count = (torch.tensor(array, device=self._ledger.place) for array in _whole_numbers(space))
            return lambda: (self._uniform(shape) * count).long() + start
        low, high = (torch.tensor(array, device=self._ledger.place) for array in (space.low, space.high))
        bounded, edge = low.isfinite() & high.isfinite(), torch.where(low.isfinite(), low, high.nan_to_num(posinf=0))

        def sample() -> torch.Tensor:  # With an open side: a normal draw, folded at the other side if there is one.
            share, normal = self._uniform(shape), torch.randn(shape, **self._draw)
            folded = torch.where(low.isfinite(), normal.abs(), torch.where(high.isfinite(), -normal.abs(), normal))
            return torch.where(bounded, low * (1 - share) + high * share, edge + folded).clip(low, high)

        return sample


def _whole_numbers(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The least value of each entry, and how many it can take."""
    if isinstance(space, spaces.Box):
        return space.low.astype(np.int64), space.high.astype(np.float64) - space.low + 1
    count = (
        2 if isinstance(space, spaces.MultiBinary) else space.n if isinstance(space, spaces.Discrete) else space.nvec
    )
    return np.asarray(getattr(space, "start", 0), np.int64), np.asarray(count, np.float64)
