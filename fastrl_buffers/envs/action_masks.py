"""Action masks. A mask is flat: one bool for each choice of each Discrete or MultiDiscrete entry, in order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from ..core.layout import as_array
from .spaces import SpaceCodec, numbers


class Choices:
    """Where an action space's choices lie in a mask, and how to read one from the entry `name` of an info."""

    def __init__(self, actions: SpaceCodec, name: str | None) -> None:
        self.name, self.size = name, 0
        self.entries: list[tuple[int, int, int, slice]] = []  # The leaf, the place in it, the first value, the columns.
        for i, leaf in enumerate(actions.leaves):
            if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
                counts = leaf.space.n if isinstance(leaf.space, spaces.Discrete) else leaf.space.nvec
                for place, (count, start) in enumerate(zip(np.ravel(counts).tolist(), np.ravel(leaf.space.start))):
                    self.entries.append((i, place, int(start), slice(self.size, self.size + count)))
                    self.size += count
        if name is not None and not self.size:
            raise ValueError(f"action_mask={name!r} needs discrete actions, but they are {actions.space}; leave it out")

    def of_one(self, info: Any, over: bool) -> np.ndarray:
        """A single env's mask. Only when its episode is `over` may it give none, which allows all."""
        entry = info.get(self.name) if isinstance(info, Mapping) else None
        if entry is None:
            self.require(over)
            return np.ones(self.size, np.bool_)
        mask = self._flat(entry) != 0
        if len(mask) != self.size:
            raise ValueError(f"info[{self.name!r}] has {len(mask)} entries, but needs {self.size}: one for each choice")
        return mask

    def _flat(self, entry: Any) -> np.ndarray:
        if isinstance(entry, Mapping):
            raise TypeError(f"info[{self.name!r}] is a dict; give an array, or a tuple of them in the actions' order")
        if isinstance(entry, tuple | list):
            return np.concatenate([self._flat(part) for part in entry])
        return as_array(("info", str(self.name)), entry).reshape(-1)

    def of_vector(self, infos: Mapping[str, Any], over: np.ndarray) -> np.ndarray:
        """The same for all lanes of a vector env."""
        name = str(self.name)
        entry, present = infos.get(name), np.broadcast_to(infos.get(f"_{name}", name in infos), over.shape)
        self.require(bool((present | over).all()))
        if entry is None:
            return np.ones((len(over), self.size), np.bool_)
        if isinstance(entry, Sequence) or entry.dtype == object:
            return np.array([self.of_one({name: each}, True) for each in entry])
        return (numbers(("info", name), entry, (len(over), self.size)) != 0) | ~present[:, None]

    def require(self, present: bool) -> None:
        if not present:
            raise ValueError(f"action_mask={self.name!r} needs that entry in the info of each reset and step; add it")

    def obey(self, action: list[Any], mask: Any, noise: Any) -> None:
        """Draws the discrete entries of `action` anew among those allowed. It takes arrays or tensors."""
        scores = noise + mask
        for leaf, place, start, columns in self.entries:
            action[leaf].reshape(*mask.shape[:-1], -1)[..., place] = scores[..., columns].argmax(-1) + start

    def check(self, mask: np.ndarray) -> None:
        if not np.logical_or.reduceat(mask, [columns.start for *_, columns in self.entries], axis=-1).all():
            raise ValueError("an 'action_mask' allows no action; make the env allow one, or end the episode there")
