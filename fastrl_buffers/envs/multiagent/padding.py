"""PaddedSpaces: gives all agents of a PettingZoo env one observation space and one action space."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ..action_masks import Choices
from ..spaces import SpaceCodec


class PaddedSpaces:
    """Converts between each agent's own values and those of the common `spaces`, to which they are padded with zeros.

    An agent is given by its position in `names`.
    """

    def __init__(self, env: Any, action_mask: str | None) -> None:
        self.names = list(env.possible_agents)
        self._obs = [SpaceCodec("obs", env.observation_space(name), None) for name in self.names]
        self._actions = [SpaceCodec("action", env.action_space(name), None) for name in self.names]
        observation_space = _widest("observation", [codec.space for codec in self._obs])
        action_space = _widest("action", [codec.space for codec in self._actions])
        self.spaces = observation_space, action_space
        self._leaves = SpaceCodec("obs", observation_space, None).leaves

        common = Choices(SpaceCodec("action", action_space, None), action_mask)
        self._size = common.size  # The length of a common action mask.
        self._choices = [Choices(codec, action_mask) for codec in self._actions]
        self._columns = [_columns_in_common_mask(own, common) for own in self._choices]
        # Whether rows need an `action_mask`.
        self.masked = action_mask is not None or any(own.size != common.size for own in self._choices)

    def unpad_action(self, agent: int, leaves: Sequence[Any]) -> Any:
        """Returns the agent's own part of a padded action, as a value of its own action space."""
        codec = self._actions[agent]
        return codec.nest(
            [part[_corner(leaf.shape)] if leaf.shape else part for leaf, part in zip(codec.leaves, leaves)]
        )

    def pad_observations(self, agents: Sequence[int], observations: Sequence[Any]) -> list[np.ndarray]:
        """Returns the leaves of the observations, with a row for each of the agents. None gives zeros."""
        arrays = [np.zeros((len(agents), *leaf.shape), leaf.dtype) for leaf in self._leaves]
        for row, (agent, obs) in enumerate(zip(agents, observations)):
            if obs is not None:
                codec = self._obs[agent]
                for array, part in zip(arrays, codec.copy_for_rows(codec.stack([obs]))):
                    array[row : row + 1][_corner(part.shape)] = part
        return arrays

    def action_masks(self, agents: Sequence[int], infos: Sequence[Any], ended: Sequence[bool]) -> np.ndarray:
        """Returns a common mask for each agent. It allows the agent's own choices, less any its info forbids."""
        masks = np.zeros((len(agents), self._size), np.bool_)
        for row, agent in enumerate(agents):
            choices = self._choices[agent]
            allowed = True if choices.name is None else choices.read_single(infos[row], ended[row])
            masks[row, self._columns[agent]] = allowed
        return masks


def _columns_in_common_mask(own: Choices, common: Choices) -> list[int]:
    """Returns where each of an agent's own choices lies in the common mask."""
    columns: list[int] = []
    for own_branch, common_branch in zip(own.branches, common.branches):
        start = common_branch.columns.start
        columns += range(start, start + own_branch.columns.stop - own_branch.columns.start)
    return columns


def _corner(shape: Sequence[int]) -> tuple[slice, ...]:
    """Returns the index at which an array of this shape lies in a padded one."""
    return tuple(map(slice, shape))


def _widest(name: str, agent_spaces: Sequence[Any]) -> Space[Any]:
    """Returns a space that holds the values of all these spaces, once they are padded."""
    first = agent_spaces[0]
    if all(space == first for space in agent_spaces):
        return first
    if all(type(space) is type(first) for space in agent_spaces):
        if isinstance(first, spaces.Dict) and all(list(space) == list(first) for space in agent_spaces):
            return spaces.Dict([(key, _widest(name, [space[key] for space in agent_spaces])) for key in first])
        if isinstance(first, spaces.Tuple) and all(len(space) == len(first) for space in agent_spaces):
            return spaces.Tuple([_widest(name, parts) for parts in zip(*agent_spaces)])
        if isinstance(first, spaces.Discrete) and all(space.start == first.start for space in agent_spaces):
            return max(agent_spaces, key=lambda space: space.n)
        if isinstance(first, spaces.Box) and len({(box.dtype, len(box.shape)) for box in agent_spaces}) == 1:
            if name == "observation":
                return _enclosing_box(agent_spaces)
            for box in agent_spaces:  # Random actions and limits need a box that has every agent's own bounds.
                if all(_is_corner_of(part, box) for part in agent_spaces):
                    return box
    raise ValueError(
        f"the agents' {name} spaces {list(dict.fromkeys(map(str, agent_spaces)))} differ by more than padding can "
        "make up for; wrap the env to make them alike"
    )


def _enclosing_box(boxes: Sequence[spaces.Box]) -> spaces.Box:
    """Returns the smallest Box that holds the padded values of all these."""
    shape = np.max([box.shape for box in boxes], 0)
    low, high = np.zeros((2, len(boxes), *shape), boxes[0].dtype)
    for i, box in enumerate(boxes):
        low[i][_corner(box.shape)] = box.low
        high[i][_corner(box.shape)] = box.high
    return spaces.Box(low.min(0), high.max(0), dtype=low.dtype.type)


def _is_corner_of(part: spaces.Box, box: spaces.Box) -> bool:
    """Whether `part` fits into the corner of `box`, and has the same bounds there."""
    corner = _corner(part.shape)
    return np.array_equal(part.low, box.low[corner]) and np.array_equal(part.high, box.high[corner])
