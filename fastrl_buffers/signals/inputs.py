"""Observations and actions of any space as floats for a network, and the loss of a guess at an action."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor
from torch.nn import functional

from ..core.graph import graph_of
from ..core.layout import Key
from ..core.pipe import Pipe
from ..core.steps import next_key
from ..envs.spaces import Leaf, SpaceCodec


def spaces_of(env: Any) -> tuple["Inputs", "Inputs"]:
    """For one env's observations and actions."""
    for each in graph_of(env) if isinstance(env, Pipe) else [env]:
        single = "single_" if hasattr(each, "single_action_space") else ""
        pair = [getattr(each, f"{single}{name}_space", None) for name in ("observation", "action")]
        pair = list(each) if isinstance(each, tuple) else pair
        if len(pair) == 2 and isinstance(pair[0], Space) and isinstance(pair[1], Space):
            return Inputs("obs", pair[0]), Inputs("action", pair[1])
    raise TypeError(
        f"env must tell its spaces, which this {type(env).__name__} does not; pass a gymnasium env, a stepper, or the "
        "pair (observation_space, action_space)"
    )


def choices(leaf: Leaf) -> list[int]:
    """The size of each branch of a discrete leaf. Any other has none."""
    space = leaf.space
    sizes = space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", ())
    return [int(size) for size in np.ravel(sizes)]


def is_image(leaf: Leaf) -> bool:
    """A Box of three dimensions, or of two that holds bytes, with at least 8 pixels each way."""
    if not isinstance(leaf.space, spaces.Box) or not (len(leaf.shape) == 3 or leaf.dtype == np.uint8):
        return False
    return len(leaf.shape) in (2, 3) and sorted(leaf.shape)[-2] >= 8


def width(leaf: Leaf) -> int:
    return sum(choices(leaf)) or math.prod(leaf.shape)


def counted(leaf: Leaf, value: Tensor) -> Tensor:
    """A discrete leaf's choices `[n, branches]`, from 0."""
    chosen = value.reshape(len(value), -1).long() - torch.as_tensor(np.ravel(leaf.space.start), device=value.device)
    if ((chosen < 0) | (chosen >= chosen.new_tensor(choices(leaf)))).any():
        raise ValueError(f"{leaf.key!r} has values from {value.min()} to {value.max()}, outside its space {leaf.space}")
    return chosen


class Inputs:
    def __init__(self, name: str, space: Space[Any]) -> None:
        self.leaves = SpaceCodec(name, space, None).leaves
        self.width, self._clips = sum(map(width, self.leaves)), name == "action"

    def pick(self, steps: Mapping[Key, Any], device: torch.device, after: bool = False) -> list[Tensor]:
        """The leaves of these steps, or with `after` those of their `next_obs`."""
        values = []
        for leaf in self.leaves:
            key = next_key(leaf.key) if after else leaf.key
            if not isinstance(value := steps.get(key), Tensor) or value.shape[1:] != leaf.shape:
                found = f"of shape {list(value.shape[1:])}" if isinstance(value, Tensor) else "without it"
                raise ValueError(f"the env has {key!r} of shape {list(leaf.shape)}, but got rows {found}")
            values.append(value.detach().to(device))
        return values

    def floats(self, values: list[Tensor]) -> list[Tensor]:
        """Choices one-hot, bytes of images over 255, and actions clipped to their bounds as an env does."""
        results = []
        for leaf, value in zip(self.leaves, values):
            if sizes := choices(leaf):
                places = counted(leaf, value) + torch.as_tensor(np.cumsum([0, *sizes[:-1]]), device=value.device)
                value = torch.zeros(len(value), sum(sizes), device=value.device).scatter_(1, places, 1.0)
            elif is_image(leaf) and leaf.dtype == np.uint8:
                value = value / 255
            elif self._clips and isinstance(leaf.space, spaces.Box):
                value = value.float()
                value = value.clamp(value.new_tensor(leaf.space.low), value.new_tensor(leaf.space.high))
            results.append(value.float())
        return results

    def flat(self, values: list[Tensor]) -> Tensor:
        """`floats`, as `[n, width]`."""
        return torch.cat([value.reshape(len(value), -1) for value in self.floats(values)], 1)

    def loss(self, guess: Tensor, values: list[Tensor]) -> Tensor:
        """For `[n, width]`: a softmax for each branch, a sigmoid for each bit and squared errors, summed a row."""
        total, parts = guess.new_zeros(len(guess)), guess.split([width(leaf) for leaf in self.leaves], 1)
        for leaf, part, value, target in zip(self.leaves, parts, values, self.floats(values)):
            if sizes := choices(leaf):
                for logits, chosen in zip(part.split(sizes, 1), counted(leaf, value).unbind(1)):
                    total = total + functional.cross_entropy(logits, chosen, reduction="none")
            elif isinstance(leaf.space, spaces.MultiBinary):
                bits = functional.binary_cross_entropy_with_logits(part, target.reshape(part.shape), reduction="none")
                total = total + bits.sum(1)
            else:
                total = total + (part - target.reshape(part.shape)).square().sum(1)
        return total.mean()
