"""Turns observations and actions of any space into floats for a network, and scores a network's predicted actions.

A leaf is a part of a nested space that is not itself a Dict or a Tuple. A discrete leaf has one branch for each choice
that it makes: a Discrete has one, and a MultiDiscrete several. A ragged leaf stays as it is, and only a user's own
network can take it.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor
from torch.nn import functional

from ..core.graph import graph_of
from ..core.leaves import Key, not_dense_error
from ..core.pipe import Pipe
from ..core.ragged import Ragged
from ..core.steps import next_key
from ..envs.spaces import Leaf, SpaceCodec


def inputs_for(env: object) -> tuple["SpaceInputs", "SpaceInputs"]:
    """Returns the inputs for the observations and for the actions of an env, a stepper or a pair of spaces."""
    # A RayStepper has no spec before its first rows, but waits for them when it is asked for its spaces.
    candidates = [env.spec, *graph_of(env)] if isinstance(env, Pipe) else [env]
    for candidate in candidates:
        observation_space, action_space = _spaces_of(candidate)
        if isinstance(observation_space, Space) and isinstance(action_space, Space):
            return SpaceInputs("obs", observation_space), SpaceInputs("action", action_space)
    raise TypeError(
        f"env must tell its spaces, which this {type(env).__name__} does not; pass a gymnasium env, a stepper, or the "
        "pair (observation_space, action_space)"
    )


def _spaces_of(env: object) -> tuple[object, object]:
    """Returns what may be the observation space and the action space of a single env."""
    if isinstance(env, tuple):
        return (env[0], env[1]) if len(env) == 2 else (None, None)
    prefix = "single_" if hasattr(env, "single_action_space") else ""
    return getattr(env, f"{prefix}observation_space", None), getattr(env, f"{prefix}action_space", None)


def branch_sizes(leaf: Leaf) -> list[int]:
    """Returns the number of choices in each branch of a discrete leaf. For any other leaf, the list is empty."""
    space = leaf.space
    sizes = space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", ())
    return [int(size) for size in np.ravel(sizes)]


def is_image(leaf: Leaf) -> bool:
    """Returns whether the leaf is a Box of three dimensions, or of two with bytes, with at least 8 pixels each way."""
    if not isinstance(leaf.space, spaces.Box):
        return False
    has_image_dimensions = len(leaf.shape) == 3 or (len(leaf.shape) == 2 and leaf.dtype == np.uint8)
    return has_image_dimensions and sorted(leaf.shape)[-2] >= 8


def flat_width(leaf: Leaf) -> int:
    """Returns the number of floats that one value of the leaf becomes, with choices one-hot."""
    return sum(branch_sizes(leaf)) or math.prod(leaf.shape)


def check_kind(leaf: Leaf, key: Key, value: Tensor) -> None:
    """Raises unless the value is ragged just where the leaf is, with entries like its own in all but their dtype."""
    if leaf.kind is None:
        if type(value) is Ragged:
            raise not_dense_error(key, value.kind, "the env's space")
    elif type(value) is not Ragged or value.kind._replace(dtype=leaf.kind.dtype) != leaf.kind:
        actual = value.kind if type(value) is Ragged else "numbers of a fixed shape"
        raise TypeError(f"the env has {key!r} as {leaf.kind}, but the rows as {actual}; use rows of this env")


def choice_indices(leaf: Leaf, value: Tensor) -> Tensor:
    """Returns a discrete leaf's values as indices from 0, `[n, branches]`. It raises if one is outside the space."""
    indices = value.reshape(len(value), -1).long() - torch.as_tensor(np.ravel(leaf.space.start), device=value.device)
    if ((indices < 0) | (indices >= indices.new_tensor(branch_sizes(leaf)))).any():
        raise ValueError(f"{leaf.key!r} has values from {value.min()} to {value.max()}, outside its space {leaf.space}")
    return indices


class SpaceInputs:
    """Converts the values of one space, "obs" or "action", for a network. They are lists with a tensor a leaf."""

    def __init__(self, name: str, space: Space[Any]) -> None:
        self.leaves = SpaceCodec(name, space, None).leaves
        self.width = sum(map(flat_width, self.leaves))
        self._clips_to_bounds = name == "action"

    def require_dense(self, owner: str, remedy: str) -> None:
        for leaf in self.leaves:
            if leaf.kind is not None:
                raise TypeError(f"{leaf.key!r} is {leaf.kind}, but {owner} needs numbers of a fixed shape; {remedy}")

    def read(self, steps: Mapping[Key, Any], device: torch.device, after_step: bool = False) -> list[Tensor]:
        """Returns this space's values in the steps. With `after_step`, it reads `next_obs` in place of `obs`."""
        values = []
        for leaf in self.leaves:
            key = next_key(leaf.key) if after_step else leaf.key
            value = steps.get(key)
            if isinstance(value, Tensor):
                check_kind(leaf, key, value)
            if not isinstance(value, Tensor) or value.shape[1:] != leaf.shape:
                actual = f"of shape {list(value.shape[1:])}" if isinstance(value, Tensor) else "without it"
                raise ValueError(f"the env has {key!r} of shape {list(leaf.shape)}, but got rows {actual}")
            values.append(value.detach().to(device))
        return values

    def to_floats(self, values: list[Tensor]) -> list[Tensor]:
        """Makes choices one-hot, divides image bytes by 255, and clips actions to their bounds as an env does."""
        floats = []
        for leaf, value in zip(self.leaves, values):
            sizes = branch_sizes(leaf)
            if sizes:
                branch_starts = torch.as_tensor(np.cumsum([0, *sizes[:-1]]), device=value.device)
                ones = choice_indices(leaf, value) + branch_starts
                value = torch.zeros(len(value), sum(sizes), device=value.device).scatter_(1, ones, 1.0)
            elif is_image(leaf) and leaf.dtype == np.uint8:
                value = value / 255
            elif self._clips_to_bounds and isinstance(leaf.space, spaces.Box):
                value = value.float()
                value = value.clamp(value.new_tensor(leaf.space.low), value.new_tensor(leaf.space.high))
            floats.append(value if leaf.kind and not value.is_floating_point() else value.float())
        return floats

    def to_flat(self, values: list[Tensor]) -> Tensor:
        """Returns the floats of all leaves side by side, as `[n, width]`."""
        return torch.cat([value.reshape(len(value), -1) for value in self.to_floats(values)], 1)

    def loss(self, prediction: Tensor, values: list[Tensor]) -> Tensor:
        """Returns the mean loss of a prediction `[n, width]` of the values.

        A row's loss sums a cross-entropy for each discrete branch and each bit, and a squared error for all else.
        """
        total = prediction.new_zeros(len(prediction))
        parts = prediction.split([flat_width(leaf) for leaf in self.leaves], 1)
        for leaf, part, value, target in zip(self.leaves, parts, values, self.to_floats(values)):
            sizes = branch_sizes(leaf)
            if sizes:
                for logits, chosen in zip(part.split(sizes, 1), choice_indices(leaf, value).unbind(1)):
                    total = total + functional.cross_entropy(logits, chosen, reduction="none")
            elif isinstance(leaf.space, spaces.MultiBinary):
                bits = functional.binary_cross_entropy_with_logits(part, target.reshape(part.shape), reduction="none")
                total = total + bits.sum(1)
            else:
                total = total + (part - target.reshape(part.shape)).square().sum(1)
        return total.mean()
