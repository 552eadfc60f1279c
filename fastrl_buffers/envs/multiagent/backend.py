"""The backends for envs of PettingZoo's parallel API: one with a lane for each agent, and one for each env."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from ...core import timers
from ...core.leaves import as_array
from ..backends.base import Backend, check_render_mode, check_step_result
from ..info import names_in, single_column
from ..lanes import Lanes
from ..options import Options
from ..row_schema import Choices, Extras, RowSchema
from ..spaces import SpaceCodec, reward_array, stack, stack_frames
from ..writer import StepColumns

# PaddedSpaces: gives all agents of a PettingZoo env one observation space and one action space.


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


# Backends


ByAgent = Mapping[Any, Any]  # One of the results of a ParallelEnv, by the agents' names.


class AgentResult(NamedTuple):
    """What an env last returned for one agent. `obs`, `reward` and `info` are None where it returned nothing."""

    obs: Any
    reward: Any
    terminated: bool
    truncated: bool
    info: Any
    alive: bool  # Whether the agent acts in the next step.


class ParallelEnvs(Backend):
    """Resets and steps the envs, for both backends. Agent `a` of env `i` has the slot `i * num_agents + a`."""

    joint: ClassVar[bool]

    def __init__(self, envs: Sequence[Any], options: Options, records_state: bool) -> None:
        self.envs = envs
        self.padding = PaddedSpaces(envs[0], options.action_mask)
        for i, env in enumerate(envs):
            if list(env.possible_agents) != self.padding.names or PaddedSpaces(env, None).spaces != self.padding.spaces:
                raise ValueError(f"env {i} has other agents or spaces than env 0; make all envs alike")
        check_render_mode(envs, options)
        self.records_state = records_state
        self._options = options
        self._num_agents = len(self.padding.names)
        absent = AgentResult(obs=None, reward=None, terminated=False, truncated=False, info=None, alive=False)
        self._results = [absent] * (len(envs) * self._num_agents)  # By slot.
        super().__init__(self._make_schema())
        self.schema.reserved |= {"final_obs_missing"}

    @abstractmethod
    def _make_schema(self) -> RowSchema: ...

    @property
    def num_envs(self) -> int:
        return len(self.envs)

    def _extra_obs_keys(self) -> list[str]:
        wanted = {"action_mask": self.padding.masked, "pixels": self._options.render, "state": self.records_state}
        return [key for key, is_wanted in wanted.items() if is_wanted]

    def _alive(self) -> Any:
        """Returns a mask `[envs, agents]` of the agents that act in the next step."""
        return np.array([result.alive for result in self._results]).reshape(-1, self._num_agents)

    def _slots(self, envs: np.ndarray) -> np.ndarray:
        """Returns the slots of all agents of these envs."""
        return (envs[:, None] * self._num_agents + np.arange(self._num_agents)).reshape(-1)

    def _keep_results(
        self, i: int, obs: ByAgent, reward: ByAgent, terminated: ByAgent, truncated: ByAgent, infos: ByAgent
    ) -> None:
        """Keeps what env `i` has returned. An agent that vanishes without a flag counts as truncated."""
        listed = set(self.envs[i].agents)
        unknown = listed.difference(self.padding.names)
        if unknown:
            raise ValueError(f"env has the agents {sorted(unknown)}, which are not in possible_agents; list them there")
        for slot, name in enumerate(self.padding.names, i * self._num_agents):
            own_obs = obs.get(name)
            is_terminated = terminated.get(name, False)
            is_truncated = truncated.get(name, False)
            ended = is_terminated or is_truncated
            alive = name in listed and own_obs is not None and not ended
            vanished = self._results[slot].alive and not alive and not ended
            self._results[slot] = AgentResult(
                own_obs, reward.get(name), is_terminated, is_truncated or vanished, infos.get(name), alive
            )

    def _reset(self, envs: np.ndarray, seed: int | None) -> None:
        first_lanes = envs if self.joint else envs * self._num_agents
        for i, options in zip(envs.tolist(), self.options_for(first_lanes) if len(envs) else ()):
            arguments = {"seed": None if seed is None else seed + i} | ({} if options is None else {"options": options})
            with timers.timed("env.reset"):
                self._reset_env(i, arguments)
            if not self._alive()[i].any():
                raise ValueError(f"env {i} has no agent with an observation after its reset; it needs at least one")

    def _reset_env(self, i: int, arguments: dict[str, Any]) -> None:
        obs, infos = self.envs[i].reset(**arguments)
        self._keep_results(i, obs, {}, {}, {}, infos)

    def _reset_finished(self) -> np.ndarray:
        """Resets the envs in which no agent is alive, and returns them. Under `sync_reset` it waits for all."""
        finished = (~self._alive().any(1)).nonzero()[0]
        if self._options.sync_reset and len(finished) < len(self.envs):
            return finished[:0]
        self._reset(finished, None)
        return finished

    def _step_slots(self, action: Sequence[np.ndarray], slots: np.ndarray) -> None:
        """Steps the envs of the slots. `action` has a row for each slot, which is used if its agent is alive."""
        actions_by_env: dict[int, dict[Any, Any]] = {}
        for row, slot in enumerate(slots.tolist()):
            if self._results[slot].alive:
                i, agent = divmod(slot, self._num_agents)
                own_action = self.padding.unpad_action(agent, [leaf[row] for leaf in action])
                actions_by_env.setdefault(i, {})[self.padding.names[agent]] = own_action
        for i, actions in actions_by_env.items():
            self._keep_results(i, *check_step_result(self.envs[i].step(actions)))

    def _agent_obs(self, slots: np.ndarray) -> list[np.ndarray]:
        """Returns each slot's padded observation, followed by any action mask."""
        agents = (slots % self._num_agents).tolist()
        results = [self._results[slot] for slot in slots]
        obs = self.padding.pad_observations(agents, [result.obs for result in results])
        if self.padding.masked:
            infos = [result.info for result in results]
            obs.append(self.padding.action_masks(agents, infos, [not result.alive for result in results]))
        return obs

    def _shared_obs(self, envs: np.ndarray) -> list[np.ndarray]:
        """Returns the frames and states that an env's agents share, with a row for each entry of `envs`."""
        if not (self._options.render or self.records_state):
            return []
        distinct, rows = np.unique(envs, return_inverse=True)
        shared = []
        if self._options.render:
            with timers.timed("env.render"):
                shared.append(stack_frames([self.envs[i].render() for i in distinct]))
        if self.records_state:
            states = [as_array("state", self.envs[i].state()) for i in distinct]
            shared.append(stack("state", states, states[0].shape))
        return [array[rows] for array in shared]

    def _read_step(self, slots: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[np.ndarray]]:
        """Returns each slot's reward, its two flags and its columns from info, for a step that makes so many `rows`."""
        _, rewards, terminated, truncated, infos, _ = zip(*[self._results[slot] for slot in slots])
        if self.info_watch.missing:
            self.info_watch.note_step(names_in(infos), rows, any(terminated) or any(truncated))
        no_reward = np.zeros_like(next((reward for reward in rewards if reward is not None), 0.0))
        return (
            reward_array([no_reward if reward is None else reward for reward in rewards], len(slots)),
            np.array(terminated, np.bool_),
            np.array(truncated, np.bool_),
            [single_column(key, default, infos) for key, default in self.schema.info_defaults.items()],
        )

    def close(self) -> None:
        for env in self.envs:
            env.close()


class AgentLanes(ParallelEnvs):
    """Gives each slot a lane. An episode lasts from when the agent appears until it leaves."""

    joint = False

    def _make_schema(self) -> RowSchema:
        schema = RowSchema(len(self._results), self.padding.spaces, self._options, self._extra_obs_keys())
        schema.lane_labels["agent_id"] = np.arange(schema.num_lanes) % self._num_agents
        schema.reserved |= {"agent_id"}
        return schema

    def _obs(self, slots: np.ndarray) -> list[np.ndarray]:
        return self._agent_obs(slots) + self._shared_obs(slots // self._num_agents)

    def reset_all(self, seed: int | None) -> None:
        self._reset(np.arange(len(self.envs)), seed)

    def prepare_step(self) -> np.ndarray:
        self._reset_finished()
        alive = self._alive().reshape(-1)
        newcomers = (alive & self.tracker.waiting).nonzero()[0]
        if len(newcomers):
            self.tracker.begin(newcomers, self._obs(newcomers))
        return alive.nonzero()[0]

    def step(self, action: list[np.ndarray], lanes: Lanes) -> None:
        assert lanes is not None
        self._step_slots(action, lanes)

    def read(self, result: None, action: list[np.ndarray], extras: Extras, lanes: Lanes) -> StepColumns | None:
        assert lanes is not None
        next_obs = self._obs(lanes)
        obs_missing = np.array([self._results[slot].obs is None for slot in lanes])
        for leaf, last in zip(next_obs[: len(self.schema.obs_keys)], self.tracker.last_obs):
            leaf[obs_missing] = last[lanes[obs_missing]]
        extras = extras | {"final_obs_missing": obs_missing}
        reward, terminated, truncated, info_columns = self._read_step(lanes, len(lanes))
        return StepColumns(lanes, action, extras, next_obs, reward, terminated, truncated, info_columns)


_ALIVE = -1  # Where `alive` lies in an observation of JointLanes.


class JointLanes(ParallelEnvs):
    """Gives each env a lane, whose rows have an agent axis. An episode lasts as long as any agent is alive."""

    joint = True

    def _make_schema(self) -> RowSchema:
        extra_obs = [*self._extra_obs_keys(), "alive"]
        return RowSchema(len(self.envs), self.padding.spaces, self._options, extra_obs, agent_shape=(self._num_agents,))

    def _by_env(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Reshapes arrays from `[slots, ...]` to `[envs, agents, ...]`."""
        return [array.reshape(len(array) // self._num_agents, self._num_agents, *array.shape[1:]) for array in arrays]

    def _obs(self, envs: np.ndarray) -> list[np.ndarray]:
        return [*self._by_env(self._agent_obs(self._slots(envs))), *self._shared_obs(envs), self._alive()[envs]]

    def reset_all(self, seed: int | None) -> None:
        envs = np.arange(len(self.envs))
        self._reset(envs, seed)
        self.tracker.begin(envs, self._obs(envs))

    def prepare_step(self) -> np.ndarray:
        envs = self._reset_finished()
        if len(envs):
            self.tracker.begin(envs, self._obs(envs))
        return (~self.tracker.waiting).nonzero()[0]

    def step(self, action: list[np.ndarray], lanes: Lanes) -> None:
        assert lanes is not None
        by_slot = [leaf.reshape(len(leaf) * self._num_agents, *leaf.shape[2:]) for leaf in action]
        self._step_slots(by_slot, self._slots(lanes))

    def read(self, result: None, action: list[np.ndarray], extras: Extras, lanes: Lanes) -> StepColumns | None:
        assert lanes is not None
        slots = self._slots(lanes)
        next_obs = self._obs(lanes)
        reward, agent_terminated, agent_truncated, info_columns = self._read_step(slots, len(lanes))
        if reward.ndim > 1:
            raise ValueError("joint=True needs one 'reward' an agent; for several signals each, use a lane per agent")
        has_obs = np.array([self._results[slot].obs is not None for slot in slots])
        cut_short = agent_truncated & ~agent_terminated
        reward, cut_short, has_obs, *info_columns = self._by_env([reward, cut_short, has_obs, *info_columns])
        if self._num_agents == 1:
            reward = reward[:, 0]

        alive = next_obs[_ALIVE]
        ended: np.ndarray = np.logical_not(alive.any(1))
        cut_short &= self.tracker.last_obs[_ALIVE][lanes]  # Only an agent that acted can be truncated.
        truncated: np.ndarray = ended & cut_short.any(1)
        terminated = ended & ~truncated

        obs_missing = cut_short & ~has_obs & ended[:, None]
        for leaf, last in zip(next_obs[: len(self.schema.obs_keys)], self.tracker.last_obs):
            leaf[obs_missing] = last[lanes][obs_missing]
        extras = extras | {"final_obs_missing": obs_missing.any(1)}

        # A truncated agent stays in this row's `next_alive`, so that its value is bootstrapped. It acts no more.
        shown = [*next_obs[:_ALIVE], alive | (cut_short & has_obs) | obs_missing]
        return StepColumns(
            lanes, action, extras, shown, reward, terminated, truncated, info_columns, obs_after=next_obs
        )
