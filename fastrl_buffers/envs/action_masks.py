"""Action masks. A mask is flat: one bool for each choice of each Discrete or MultiDiscrete entry, in order."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from ..core.leaves import as_array
from .spaces import SpaceCodec, checked_array


class Branch(NamedTuple):
    """One discrete decision of an action: a Discrete space, or one entry of a MultiDiscrete space."""

    leaf: int  # Which of the action's leaves holds it.
    position: int  # Where it lies in that leaf, once the leaf is flattened.
    first_value: int
    columns: slice  # Where its choices lie in a mask.


class Choices:
    """Knows where an action space's discrete choices lie in a mask, and reads masks from the info's entry `name`."""

    def __init__(self, actions: SpaceCodec, name: str | None) -> None:
        self.name = name
        self.size = 0  # The length of a mask.
        self.branches: list[Branch] = []
        for i, leaf in enumerate(actions.leaves):
            if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
                counts = leaf.space.n if isinstance(leaf.space, spaces.Discrete) else leaf.space.nvec
                for position, (count, start) in enumerate(zip(np.ravel(counts).tolist(), np.ravel(leaf.space.start))):
                    self.branches.append(Branch(i, position, int(start), slice(self.size, self.size + count)))
                    self.size += count
        if name is not None and not self.size:
            raise ValueError(f"action_mask={name!r} needs discrete actions, but they are {actions.space}; leave it out")

    def read_single(self, info: Any, ended: bool) -> np.ndarray:
        """Returns the mask in a single env's info. An env whose episode has ended may give none, which allows all."""
        entry = info.get(self.name) if isinstance(info, Mapping) else None
        if entry is None:
            self.check_present(ended)
            return np.ones(self.size, np.bool_)
        mask = self._flatten(entry) != 0
        if len(mask) != self.size:
            raise ValueError(f"info[{self.name!r}] has {len(mask)} entries, but needs {self.size}: one for each choice")
        return mask

    def _flatten(self, entry: Any) -> np.ndarray:
        if isinstance(entry, Mapping):
            raise TypeError(f"info[{self.name!r}] is a dict; give an array, or a tuple of them in the actions' order")
        if isinstance(entry, tuple | list):
            return np.concatenate([self._flatten(part) for part in entry])
        return as_array(("info", str(self.name)), entry).reshape(-1)

    def read_vector(self, infos: Mapping[str, Any], ended: np.ndarray) -> np.ndarray:
        """Returns the masks in a vector env's info. A lane whose episode has ended may give none, which allows all."""
        name = str(self.name)
        entry = infos.get(name)
        present = np.broadcast_to(infos.get(f"_{name}", name in infos), ended.shape)
        self.check_present(bool((present | ended).all()))
        if entry is None:
            return np.ones((len(ended), self.size), np.bool_)
        if isinstance(entry, Sequence) or entry.dtype == object:
            return np.array([self.read_single({name: mask}, True) for mask in entry])
        return (checked_array(("info", name), entry, (len(ended), self.size)) != 0) | ~present[:, None]

    def check_present(self, present: bool) -> None:
        if not present:
            raise ValueError(f"action_mask={self.name!r} needs that entry in the info of each reset and step; add it")

    def check_allows_an_action(self, mask: np.ndarray) -> None:
        starts = [branch.columns.start for branch in self.branches]
        if not np.logical_or.reduceat(mask, starts, axis=-1).all():
            raise ValueError("an 'action_mask' allows no action; make the env allow one, or end the episode there")

    def draw_allowed(self, action: list[Any], mask: Any, noise: Any) -> None:
        """Overwrites each discrete entry of `action` with a random choice that the mask allows.

        `noise` is uniform in [0, 1), and has the mask's shape. All three are arrays, or all are tensors.
        """
        scores = noise + mask
        for leaf, position, first_value, columns in self.branches:
            action[leaf].reshape(*mask.shape[:-1], -1)[..., position] = scores[..., columns].argmax(-1) + first_value
