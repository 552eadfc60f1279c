"""The agents of a PettingZoo env in one pair of spaces, to which each agent's values are padded with zeros."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ..action_masks import Choices
from ..spaces import SpaceCodec


def _corner(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def _widest(name: str, each: Sequence[Any]) -> Space[Any]:
    """A space that holds each of these, once they are padded."""
    first = each[0]
    if all(space == first for space in each):
        return first
    if all(type(space) is type(first) for space in each):
        if isinstance(first, spaces.Dict) and all(list(space) == list(first) for space in each):
            return spaces.Dict([(key, _widest(name, [space[key] for space in each])) for key in first])
        if isinstance(first, spaces.Tuple) and all(len(space) == len(first) for space in each):
            return spaces.Tuple([_widest(name, parts) for parts in zip(*each)])
        if isinstance(first, spaces.Discrete) and all(space.start == first.start for space in each):
            return max(each, key=lambda space: space.n)
        if isinstance(first, spaces.Box) and len({(space.dtype, len(space.shape)) for space in each}) == 1:
            low, high = np.zeros((2, len(each), *np.max([space.shape for space in each], 0)), first.dtype)
            for i, space in enumerate(each):
                low[i][_corner(space.shape)], high[i][_corner(space.shape)] = space.low, space.high
            if name == "observation":
                return spaces.Box(low.min(0), high.max(0), dtype=low.dtype.type)
            for box in each:  # Random actions and limits need one that has the bounds of all.
                if (box.low.shape == low.shape[1:]) and all(_lies_in(space, box) for space in each):
                    return box
    raise ValueError(
        f"the agents' {name} spaces {list(dict.fromkeys(map(str, each)))} differ by more than padding can mend; "
        "wrap the env to make them alike"
    )


def _lies_in(part: spaces.Box, box: spaces.Box) -> bool:
    corner = _corner(part.shape)
    return np.array_equal(part.low, box.low[corner]) and np.array_equal(part.high, box.high[corner])


class PaddedSpaces:
    def __init__(self, env: Any, action_mask: str | None) -> None:
        self.names = list(env.possible_agents)
        self._obs = [SpaceCodec("obs", env.observation_space(name), None) for name in self.names]
        self._actions = [SpaceCodec("action", env.action_space(name), None) for name in self.names]
        self.spaces = (
            _widest("observation", [codec.space for codec in self._obs]),
            _widest("action", [codec.space for codec in self._actions]),
        )
        self._leaves = SpaceCodec("obs", self.spaces[0], None).leaves
        common = Choices(SpaceCodec("action", self.spaces[1], None), action_mask)
        self._size, self._choices = common.size, [Choices(codec, action_mask) for codec in self._actions]
        self._columns = [  # Where each agent's own choices lie in the common mask.
            [
                wide.start + k
                for (*_, wide), (*_, own) in zip(common.entries, each.entries)
                for k in range(own.stop - own.start)
            ]
            for each in self._choices
        ]
        self.masked = action_mask is not None or any(each.size != common.size for each in self._choices)

    def action(self, agent: int, leaves: Sequence[Any]) -> Any:
        """A padded action, as the agent takes it."""
        codec = self._actions[agent]
        return codec.nest(
            [part[_corner(leaf.shape)] if leaf.shape else part for leaf, part in zip(codec.leaves, leaves)]
        )

    def observations(self, agents: Sequence[int], values: Sequence[Any]) -> list[np.ndarray]:
        """A row for each of the agents. A value that is None gives zeros."""
        arrays = [np.zeros((len(agents), *leaf.shape), leaf.dtype) for leaf in self._leaves]
        for row, (agent, value) in enumerate(zip(agents, values)):
            if value is not None:
                for array, part in zip(arrays, self._obs[agent].store(self._obs[agent].stack([value]))):
                    array[row : row + 1][_corner(part.shape)] = part
        return arrays

    def masks(self, agents: Sequence[int], infos: Sequence[Any], over: Sequence[bool]) -> np.ndarray:
        masks = np.zeros((len(agents), self._size), np.bool_)
        for row, agent in enumerate(agents):
            choices = self._choices[agent]
            masks[row, self._columns[agent]] = choices.name is None or choices.of_one(infos[row], over[row])
        return masks
