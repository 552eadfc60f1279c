"""ActionLimits: clips the policy's actions before the env is given them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from ..core.devices import send_floats
from ..core.leaves import Key, as_array, flatten
from ..core.settings import HasSettings, Setting
from .spaces import Leaf, SpaceCodec


class ActionLimits(HasSettings):
    """Clips Box actions on their way to the env: to the space, and to `low` and `high` if they are given.

    Joints whose `mask` is False are held at `rest`. Each argument is a number or one for each joint, or for a nested
    space a mapping of these. Rows keep the action as the policy gave it.
    """

    def __init__(self, low: Any = None, high: Any = None, *, mask: Any = None, rest: Any = 0.0) -> None:
        self.low, self.high, self.mask, self.rest = low, high, mask, rest

    low = Setting(fixed=True)
    high = Setting(fixed=True)
    mask = Setting(fixed=True)
    rest = Setting(fixed=True)

    @property
    def _arguments(self) -> dict[str, Any]:
        """Those that were given."""
        arguments = {"low": self.low, "high": self.high, "mask": self.mask, "rest": self.rest}
        return {name: value for name, value in arguments.items() if value is not None}

    def __repr__(self) -> str:
        return f"ActionLimits({', '.join(f'{name}={value!r}' for name, value in self._arguments.items())})"

    def _fb_bounds(self, boxes: dict[int, Leaf]) -> dict[int, list[np.ndarray]]:
        self._check_keys([leaf.key for leaf in boxes.values()])
        return {position: self._bounds(leaf) for position, leaf in boxes.items()}

    def _check_keys(self, box_keys: list[Key]) -> None:
        """Raises an error if an argument that is a mapping names something other than a Box action."""
        for name, value in self._arguments.items():
            if isinstance(value, Mapping):
                for key in flatten({"action": value}):
                    if key not in box_keys:
                        raise ValueError(f"limits has a {name} for {key!r}, but the Box actions are {box_keys}")

    def _bounds(self, leaf: Leaf) -> list[np.ndarray]:
        """Returns the lowest and the highest action of one Box. For a masked joint, both are its `rest`."""
        space = leaf.space
        low = np.maximum(self._argument_for(leaf, "low", -np.inf), space.low)
        high = np.minimum(self._argument_for(leaf, "high", np.inf), space.high)
        if space.dtype.kind != "f":
            low, high = np.ceil(low), np.floor(high)
        moves = self._argument_for(leaf, "mask", True)
        rest = self._argument_for(leaf, "rest", 0.0)
        if (low > high).any():
            raise ValueError(f"limits leave no {leaf.key!r} in {space}: low is {low} and high is {high}; widen them")
        if (np.logical_not(moves) & ((rest < low) | (rest > high))).any():
            raise ValueError(f"limits hold a masked joint at rest={rest}, outside {low} to {high}; give a rest inside")
        return [np.where(moves, bound, rest).astype(space.dtype) for bound in (low, high)]

    def _argument_for(self, leaf: Leaf, name: str, default: float) -> np.ndarray:
        """Returns the checked part of the argument `name` that applies to one Box."""
        by_key = flatten({"action": self._arguments.get(name, default)})
        value = as_array(name, by_key.get(leaf.key, by_key.get("action", default)))
        shape = leaf.space.shape
        if value.shape not in ((), shape, leaf.shape) or np.isnan(value).any():
            raise ValueError(f"limits needs {name} as one number, or in the shape {list(shape)}, not {value}")
        if name == "mask" and not np.isin(value, (0, 1)).all():
            raise ValueError(f"limits needs mask as True or False for each joint, not {value}")
        return value


def check_limits(name: str, limits: ActionLimits | bool | None) -> ActionLimits | bool | None:
    if not (limits is False or isinstance(limits, ActionLimits | None)):
        raise TypeError(f"{name} must be an ActionLimits, or False to clip nothing, not {limits!r}")
    return limits


class Clipper:
    """Clips the leaves of an action that have `bounds`. They are arrays, or with a `device` tensors."""

    def __init__(self, bounds: dict[int, list[np.ndarray]], actions: SpaceCodec, device: torch.device | None) -> None:
        self._keys, self._is_on_host = [leaf.key for leaf in actions.leaves], device is None
        self._bounds: dict[int, Any] = bounds
        if device is not None:
            self._bounds = {i: [send_floats(bound, device) for bound in pair] for i, pair in bounds.items()}

    def __call__(self, action: list[Any]) -> list[Any]:
        clipped = [*action]
        for i, (low, high) in self._bounds.items():
            if not self._is_on_host:  # To search tensors for NaN would wait for their device.
                clipped[i] = action[i].clamp(low, high)
                continue
            clipped[i] = np.minimum(np.maximum(action[i], low), high)
            if np.count_nonzero(np.isnan(clipped[i])):
                raise ValueError(f"the policy's {self._keys[i]!r} holds nan, which cannot be clipped; fix the policy")
        return clipped


def clipper_for(limits: ActionLimits | bool | None, actions: SpaceCodec, device: torch.device | None) -> Clipper | None:
    """Returns what a stepper's argument `limits` stands for, or None if there is nothing to clip."""
    boxes = {i: leaf for i, leaf in enumerate(actions.leaves) if isinstance(leaf.space, spaces.Box)}
    if isinstance(limits, ActionLimits):
        if not boxes:
            raise ValueError(f"limits needs Box actions, but they are {actions.space}; use action_mask for choices")
        return Clipper(limits._fb_bounds(boxes), actions, device)
    bounds = {i: [leaf.space.low, leaf.space.high] for i, leaf in boxes.items()}
    bounds = {i: pair for i, pair in bounds.items() if np.isfinite(pair).any()}
    return Clipper(bounds, actions, device) if bounds and limits is not False else None
