"""The random policy. It draws from the stepper's generator, and leaves that of the env's action space alone."""

import copy
import math
from collections.abc import Callable
from functools import partial
from operator import call
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from ..core.devices import send_floats
from .lanes import Lanes, LaneTracker
from .row_schema import RowSchema
from .spaces import Leaf


class RandomActions:
    """Draws random actions as arrays, among those that any action mask allows."""

    def __init__(self, tracker: LaneTracker, rng: np.random.Generator) -> None:
        schema = tracker.schema
        self._tracker = tracker
        self._rng = rng
        self._masks = find_masks(schema)
        self._samplers = [self._sampler(leaf, (schema.num_lanes, *leaf.shape)) for leaf in schema.actions.leaves]
        self._ragged_spaces = {leaf.route: copy.deepcopy(leaf.space) for leaf in schema.actions.leaves if leaf.kind}

    def draw(self, lanes: Lanes) -> list[Any]:
        """Returns the leaves of an action for the lanes."""
        action = [*map(call, self._samplers)]
        if self._ragged_spaces:
            self._draw_entries(action)
        if self._masks:
            last_obs = self._tracker.last_obs
            mask = (last_obs[self._masks[0]] != 0) & (last_obs[self._masks[-1]] != 0)
            self._check_mask(mask, lanes)
            self._tracker.schema.choices.draw_allowed(action, mask, self._uniform(mask.shape))
        return action if lanes is None else [leaf[lanes] for leaf in action]

    def _draw_entries(self, action: list[np.ndarray]) -> None:
        """Fills in the ragged leaves. Those of one space, such as a Graph, are drawn together."""
        codec, values = self._tracker.schema.actions, {}
        for leaf, objects in zip(codec.leaves, action):
            if leaf.kind:
                if leaf.route not in values:
                    values[leaf.route] = _draw_values(self._ragged_spaces[leaf.route], self._rng, objects.size)
                objects[:] = codec.entries_of(leaf, values[leaf.route]).reshape(objects.shape)

    def _check_mask(self, mask: Any, lanes: Lanes) -> None:
        """Raises an error if the mask allows nothing to a lane, or to an agent, whose action will count."""
        schema, waiting = self._tracker.schema, self._tracker.waiting
        if "alive" in schema.extra_obs:
            acting = self._tracker.last_obs[schema.all_obs_keys.index("alive")] & ~waiting[:, None]
        else:
            acting = ~waiting if lanes is None else lanes
        schema.choices.check_allows_an_action(mask[acting])

    def _uniform(self, shape: tuple[int, ...]) -> Any:
        return self._rng.random(shape)

    def _sampler(self, leaf: Leaf, shape: tuple[int, ...]) -> Callable[[], Any]:
        """Returns a function that draws this leaf of the action for all lanes."""
        space = leaf.space
        if leaf.kind:
            return partial(np.empty, shape, leaf.dtype)
        if isinstance(space, spaces.Box):
            batch = batch_space(space, math.prod(shape[: len(shape) - len(space.shape)]))
            assert isinstance(batch, spaces.Box)
            box = spaces.Box(
                batch.low.reshape(shape), batch.high.reshape(shape), dtype=leaf.space.dtype, seed=self._rng
            )
            return box.sample
        start, count = _integer_range(space)
        return partial(_draw_integers, self._rng, shape, start if start.any() else None, count)


class RandomTensors(RandomActions):
    """Draws random actions on a tensor env's device.

    torch's generator is seeded from the stepper's at each step, so a checkpoint needs only the stepper's.
    """

    def __init__(self, tracker: LaneTracker, rng: np.random.Generator) -> None:
        device = tracker.schema.env_device
        self._draw: dict[str, Any] = {"device": device, "generator": torch.Generator(device)}  # For `torch.rand`.
        super().__init__(tracker, rng)

    def draw(self, lanes: Lanes) -> list[Any]:
        self._draw["generator"].manual_seed(int(self._rng.integers(2**63)))
        return super().draw(lanes)

    def _check_mask(self, mask: Any, lanes: Lanes) -> None:
        """Checks nothing, since that would wait for the device."""

    def _uniform(self, shape: tuple[int, ...]) -> Any:
        return torch.rand(shape, **self._draw)

    def _sampler(self, leaf: Leaf, shape: tuple[int, ...]) -> Callable[[], Any]:
        space, device = leaf.space, self._draw["device"]
        if space.dtype.kind != "f":
            start, count = (send_floats(array, device) for array in _integer_range(space))
            return lambda: (self._uniform(shape) * count).long() + start
        low = send_floats(space.low, device)
        high = send_floats(space.high, device)
        bounded = low.isfinite() & high.isfinite()
        edge = torch.where(low.isfinite(), low, high.nan_to_num(posinf=0))  # The finite bound, or 0 without one.

        def sample() -> torch.Tensor:
            """Draws uniformly between two bounds, half a normal beside one bound, and a normal without bounds."""
            share = self._uniform(shape)
            normal = torch.randn(shape, **self._draw)
            folded = torch.where(low.isfinite(), normal.abs(), torch.where(high.isfinite(), -normal.abs(), normal))
            return torch.where(bounded, low * (1 - share) + high * share, edge + folded).clip(low, high)

        return sample


def find_masks(schema: RowSchema) -> list[int]:
    """Returns the positions of the action masks in an observation: one in a Dict `obs`, one from info, or both."""
    positions = []
    for i, leaf in enumerate(schema.observations.leaves):
        if leaf.key == ("obs", "action_mask") and schema.choices.size and leaf.space.shape == (schema.choices.size,):
            is_added_to_logits = isinstance(leaf.space, spaces.Box) and not (leaf.space.low >= 0).all()
            if not is_added_to_logits:
                positions.append(i)
    if "action_mask" in schema.extra_obs:
        positions.append(schema.all_obs_keys.index("action_mask"))
    return positions


def _draw_values(space: Any, rng: np.random.Generator, count: int) -> list[Any]:
    if isinstance(space, spaces.Text):  # Its own draws may follow the order of a set, which differs between processes.
        lengths, characters = rng.integers(space.min_length, space.max_length + 1, count), sorted(space.character_set)
        return ["".join(characters[i] for i in rng.integers(len(characters), size=length)) for length in lengths]
    space.seed(int(rng.integers(2**31)))
    return [space.sample() for _ in range(count)]


def _draw_integers(
    rng: np.random.Generator, shape: tuple[int, ...], start: np.ndarray | None, count: np.ndarray
) -> np.ndarray:
    drawn = (rng.random(shape) * count).astype(np.int64)
    return drawn if start is None else drawn + start


def _integer_range(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the least value of each entry of an integer space, and how many values the entry can take."""
    if isinstance(space, spaces.Box):
        return space.low.astype(np.int64), space.high.astype(np.float64) - space.low + 1
    if isinstance(space, spaces.MultiBinary):
        count: Any = 2
    else:
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.asarray(getattr(space, "start", 0), np.int64), np.asarray(count, np.float64)
