"""ActionLimits: what an env is given in place of the policy's own action."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from ..core.layout import as_array, flatten
from ..core.settings import Setting, WatchesNames
from .spaces import Leaf, SpaceCodec


class ActionLimits(WatchesNames):
    """Clips Box actions on their way to the env: to the space, and to `low` and `high` if they are given.

    Joints whose `mask` is False are held at `rest`. Each argument is a number or one for each joint, or for a nested
    space a mapping of these. Rows keep the action as the policy gave it.
    """

    def __init__(self, low: Any = None, high: Any = None, *, mask: Any = None, rest: Any = 0.0) -> None:
        given = {"low": low, "high": high, "mask": mask, "rest": rest}
        self._given = {name: value for name, value in given.items() if value is not None}

    low = Setting(lambda self: self._given.get("low"))
    high = Setting(lambda self: self._given.get("high"))
    mask = Setting(lambda self: self._given.get("mask"))
    rest = Setting(lambda self: self._given.get("rest"))

    def __repr__(self) -> str:
        return f"ActionLimits({', '.join(f'{name}={value!r}' for name, value in self._given.items())})"

    def _clipper(self, actions: SpaceCodec, device: torch.device | None) -> Callable[[list[Any]], list[Any]]:
        """For an action's leaves: arrays, or with a `device` tensors, which are not searched for NaN."""
        boxes = {i: leaf for i, leaf in enumerate(actions.leaves) if isinstance(leaf.space, spaces.Box)}
        if not boxes:
            raise ValueError(f"limits needs Box actions, but they are {actions.space}; use action_mask for choices")
        keys = [leaf.key for leaf in boxes.values()]
        for name, value in self._given.items():
            for key in flatten({"action": value}) if isinstance(value, Mapping) else ():
                if key not in keys:
                    raise ValueError(f"limits has a {name} for {key!r}, but the Box actions are {keys}")
        bounds: dict[int, Any] = {i: self._bounds(leaf) for i, leaf in boxes.items()}
        if device is not None:
            bounds = {i: [torch.as_tensor(bound, device=device) for bound in pair] for i, pair in bounds.items()}

        def clip(action: list[Any]) -> list[Any]:
            for i, leaf in boxes.items() if device is None else ():
                if np.isnan(action[i]).any():
                    raise ValueError(f"the policy's {leaf.key!r} holds nan, which no limit can mend; fix the policy")
            return [part.clip(*bounds[i]) if i in bounds else part for i, part in enumerate(action)]

        return clip

    def _bounds(self, leaf: Leaf) -> list[np.ndarray]:
        space = leaf.space

        def setting(name: str, default: Any) -> np.ndarray:
            given = flatten({"action": self._given.get(name, default)})
            value = as_array(name, given.get(leaf.key, given.get("action", default)))
            if value.shape not in ((), space.shape, leaf.shape) or np.isnan(value).any():
                raise ValueError(f"limits needs {name} as one number, or in the shape {list(space.shape)}, not {value}")
            if name == "mask" and not np.isin(value, (0, 1)).all():
                raise ValueError(f"limits needs mask as True or False for each joint, not {value}")
            return value

        low, high = np.maximum(setting("low", -np.inf), space.low), np.minimum(setting("high", np.inf), space.high)
        if space.dtype.kind != "f":
            low, high = np.ceil(low), np.floor(high)
        moves, rest = setting("mask", True), setting("rest", 0.0)
        if (low > high).any():
            raise ValueError(f"limits leave no {leaf.key!r} in {space}: low is {low} and high is {high}; widen them")
        if (np.logical_not(moves) & ((rest < low) | (rest > high))).any():
            raise ValueError(f"limits hold a masked joint at rest={rest}, outside {low} to {high}; give a rest inside")
        return [np.where(moves, bound, rest).astype(space.dtype) for bound in (low, high)]
