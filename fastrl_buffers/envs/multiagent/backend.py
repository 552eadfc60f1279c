"""The backends for envs of PettingZoo's parallel API: one with a lane for each agent, and one for each env."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space, spaces

from ...core import timers
from ...core.leaves import as_array
from ..backends.base import Backend, check_render_mode, check_step_result
from ..info import names_in, single_column
from ..lanes import Lanes
from ..options import Options
from ..results import INFO, OBS, REWARD, TERMINATED, ResultReader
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
        self.has_equal_obs = all(codec.space == observation_space for codec in self._obs)
        self._has_plain_actions = not self._actions[0].is_nested and all(
            codec.space.shape == action_space.shape for codec in self._actions
        )

        common = Choices(SpaceCodec("action", action_space, None), action_mask)
        self._size = common.size  # The length of a common action mask.
        self._choices = [Choices(codec, action_mask) for codec in self._actions]
        self._columns = [_columns_in_common_mask(own, common) for own in self._choices]
        # Whether rows need an `action_mask`.
        self.masked = action_mask is not None or any(own.size != common.size for own in self._choices)

    def unpad_actions(self, agents: Sequence[int], leaves: Sequence[np.ndarray]) -> Iterable[Any]:
        """Gives each agent's own part of its row of padded actions, as a value of its own action space."""
        if self._has_plain_actions:
            return leaves[0]
        codecs = [self._actions[agent] for agent in agents]
        return [
            codec.nest(
                [
                    part[row][_corner(leaf.shape)] if leaf.shape else part[row]
                    for leaf, part in zip(codec.leaves, leaves)
                ]
            )
            for row, codec in enumerate(codecs)
        ]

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


# What an env last returned for one agent, as a single env would. `obs`, `reward` and `info` may be None.
Result = tuple[Any, Any, Any, Any, Any]
VANISHED: Result = None, None, False, True, None


@dataclass(slots=True)
class _Slots:
    """The last results of some slots, as columns."""

    obs: list[np.ndarray]  # Padded, and followed by any action mask.
    obs_missing: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: list[np.ndarray]
    results: list[Result]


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
        self._has_shared_obs = options.render or records_state
        self._options = options
        self._num_agents = len(self.padding.names)
        self._results = [VANISHED] * (len(envs) * self._num_agents)  # By slot.
        self._is_alive = [False] * len(self._results)  # By slot, whether the agent acts in the next step.
        self._all_slots = np.arange(len(self._results))
        super().__init__(self._make_schema())
        self.schema.reserved |= {"final_obs_missing"}
        leaves = SpaceCodec("obs", self.padding.spaces[0], self.schema.float_dtype).leaves
        self._reader = ResultReader(leaves, self.schema.info_defaults, len(self._results), np.zeros((), np.float32))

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
        return np.array(self._is_alive).reshape(-1, self._num_agents)

    def _slots(self, envs: np.ndarray) -> np.ndarray:
        """Returns the slots of all agents of these envs."""
        return (envs[:, None] * self._num_agents + np.arange(self._num_agents)).reshape(-1)

    def _keep_results(
        self, i: int, obs: ByAgent, reward: ByAgent, terminated: ByAgent, truncated: ByAgent, infos: ByAgent
    ) -> None:
        """Keeps what env `i` has returned. An agent that vanishes without a flag counts as truncated."""
        names, listed = self.padding.names, self.envs[i].agents
        slots = slice(i * self._num_agents, (i + 1) * self._num_agents)
        results = [
            (obs.get(name), reward.get(name), terminated.get(name, False), truncated.get(name, False), infos.get(name))
            for name in names
        ]
        alive = [own is not None and not (ends or is_cut_off) for own, _, ends, is_cut_off, _ in results]
        if listed != names:
            listed = set(listed)
            if unknown := listed.difference(names):
                raise ValueError(
                    f"env has the agents {sorted(unknown)}, which are not in possible_agents; list them there"
                )
            alive = [is_alive and name in listed for is_alive, name in zip(alive, names)]
        if alive != self._is_alive[slots]:
            for agent, (was_alive, result) in enumerate(zip(self._is_alive[slots], results)):
                if was_alive and not (alive[agent] or result[TERMINATED]):
                    results[agent] = result[OBS], result[REWARD], False, True, result[INFO]
        self._results[slots], self._is_alive[slots] = results, alive

    def _reset(self, envs: np.ndarray, seed: int | None) -> None:
        first_lanes = envs if self.joint else envs * self._num_agents
        for i, options in zip(envs.tolist(), self.options_for(first_lanes)):
            arguments = {"seed": None if seed is None else seed + i} | ({} if options is None else {"options": options})
            with timers.timed("env.reset"):
                self._reset_env(i, arguments)
            if not any(self._is_alive[i * self._num_agents : (i + 1) * self._num_agents]):
                raise ValueError(f"env {i} has no agent with an observation after its reset; it needs at least one")

    def _reset_env(self, i: int, arguments: dict[str, Any]) -> None:
        obs, infos = self.envs[i].reset(**arguments)
        self._keep_results(i, obs, {}, {}, {}, infos)

    def _reset_finished(self) -> np.ndarray:
        """Resets the envs in which no agent is alive, and returns them. Under `sync_reset` it waits for all."""
        alive, agents = self._is_alive, self._num_agents
        finished = np.array([i for i in range(len(self.envs)) if True not in alive[i * agents : (i + 1) * agents]], int)
        if self._options.sync_reset and len(finished) < len(self.envs):
            return finished[:0]
        if len(finished):
            self._reset(finished, None)
        return finished

    def _step_slots(self, action: Sequence[np.ndarray], slots: Lanes) -> None:
        """Steps the envs of the slots. `action` has a row for each slot, which is used if its agent is alive."""
        names, agents = self.padding.names, self._num_agents
        chosen = range(len(self._results)) if slots is None else slots.tolist()
        actions = iter(self.padding.unpad_actions([slot % agents for slot in chosen], action))
        by_env: dict[int, dict[Any, Any]] = {}
        if slots is None and False not in self._is_alive:
            by_env = {i: dict(zip(names, actions)) for i in range(len(self.envs))}
        else:
            for slot, own_action in zip(chosen, actions):
                if self._is_alive[slot]:
                    by_env.setdefault(slot // agents, {})[names[slot % agents]] = own_action
        for i, own_actions in by_env.items():
            self._keep_results(i, *check_step_result(self.envs[i].step(own_actions)))

    def _read_slots(self, slots: Lanes) -> "_Slots":
        """Returns what the envs last gave for these slots."""
        results = self._results if slots is None else [self._results[slot] for slot in slots.tolist()]
        slots = self._all_slots if slots is None else slots
        columns = self._reader.read(results) if self.padding.has_equal_obs else None
        obs_missing = np.zeros(len(results), np.bool_)
        if columns is None:
            observations, rewards, terminated, truncated, infos = zip(*results) if results else [()] * 5
            obs_missing[:] = [obs is None for obs in observations]
            no_reward = np.zeros_like(next((reward for reward in rewards if reward is not None), 0.0))
            columns = [
                *self.padding.pad_observations((slots % self._num_agents).tolist(), observations),
                reward_array([no_reward if reward is None else reward for reward in rewards], len(results)),
                np.array(terminated, np.bool_),
                np.array(truncated, np.bool_),
                *(single_column(key, default, infos) for key, default in self.schema.info_defaults.items()),
            ]
        leaves = len(self.schema.obs_keys)
        obs = columns[:leaves]
        if self.padding.masked:
            ended = [not self._is_alive[slot] for slot in slots.tolist()]
            agents = (slots % self._num_agents).tolist()
            obs.append(self.padding.action_masks(agents, [result[INFO] for result in results], ended))
        reward, is_terminated, is_truncated, *info = columns[leaves:]
        return _Slots(obs, obs_missing, reward, is_terminated, is_truncated, info, results)

    def _shared_obs(self, envs: np.ndarray) -> list[np.ndarray]:
        """Returns the frames and states that an env's agents share, with a row for each entry of `envs`."""
        distinct, rows = np.unique(envs, return_inverse=True)
        shared = []
        if self._options.render:
            with timers.timed("env.render"):
                shared.append(stack_frames([self.envs[i].render() for i in distinct]))
        if self.records_state:
            states = [as_array("state", self.envs[i].state()) for i in distinct]
            shared.append(stack("state", states, states[0].shape))
        return [array[rows] for array in shared]

    def _watch_infos(self, step: "_Slots", rows: int) -> None:
        if self.info_watch.missing:
            names = names_in(result[INFO] for result in step.results)
            self.info_watch.note_step(names, rows, bool(step.terminated.any() or step.truncated.any()))

    def close(self) -> None:
        for env in self.envs:
            env.close()


class AgentLanes(ParallelEnvs):
    """Gives each slot a lane. An episode lasts from when the agent appears until it leaves."""

    joint = False

    def _make_schema(self) -> RowSchema:
        schema = RowSchema(len(self._results), self.padding.spaces, self._options, self._extra_obs_keys())
        schema.lane_labels["agent_id"] = np.arange(schema.num_lanes) % self._num_agents
        schema.reserved |= {"agent_id", "final_obs_missing"}
        return schema

    def _obs(self, slots: Lanes, read: _Slots) -> list[np.ndarray]:
        if not self._has_shared_obs:
            return read.obs
        return read.obs + self._shared_obs((self._all_slots if slots is None else slots) // self._num_agents)

    def reset_all(self, seed: int | None) -> None:
        self._reset(np.arange(len(self.envs)), seed)

    def prepare_step(self) -> Lanes:
        if False not in self._is_alive and not np.count_nonzero(self.tracker.waiting):
            return None
        self._reset_finished()
        alive = np.array(self._is_alive)
        newcomers = (alive & self.tracker.waiting).nonzero()[0]
        if len(newcomers):
            self.tracker.begin(newcomers, self._obs(newcomers, self._read_slots(newcomers)))
        return alive.nonzero()[0]

    def step(self, action: list[np.ndarray], lanes: Lanes) -> None:
        self._step_slots(action, lanes)

    def read(self, result: None, action: list[np.ndarray], extras: Extras, lanes: Lanes) -> StepColumns | None:
        step = self._read_slots(lanes)
        next_obs, obs_missing = self._obs(lanes, step), step.obs_missing
        if np.count_nonzero(obs_missing):
            for leaf, last in zip(next_obs[: len(self.schema.obs_keys)], self.tracker.last_obs):
                leaf[obs_missing] = last[obs_missing if lanes is None else lanes[obs_missing]]
        self._watch_infos(step, len(obs_missing))
        extras = extras | {"final_obs_missing": obs_missing}
        return StepColumns(lanes, action, extras, next_obs, step.reward, step.terminated, step.truncated, step.info)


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

    def _obs(self, envs: np.ndarray, read: _Slots | None = None) -> list[np.ndarray]:
        read = read or self._read_slots(self._slots(envs))
        shared = self._shared_obs(envs) if self._has_shared_obs else []
        return [*self._by_env(read.obs), *shared, self._alive()[envs]]

    def _slots_or_all(self, envs: np.ndarray) -> Lanes:
        return None if len(envs) == len(self.envs) else self._slots(envs)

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
        self._step_slots(by_slot, self._slots_or_all(lanes))

    def read(self, result: None, action: list[np.ndarray], extras: Extras, lanes: Lanes) -> StepColumns | None:
        assert lanes is not None
        step = self._read_slots(self._slots_or_all(lanes))
        next_obs = self._obs(lanes, step)
        self._watch_infos(step, len(lanes))
        if step.reward.ndim > 1:
            raise ValueError("joint=True needs one 'reward' an agent; for several signals each, use a lane per agent")
        by_slot = [step.reward, step.truncated & ~step.terminated, ~step.obs_missing, *step.info]
        reward, cut_short, has_obs, *info_columns = self._by_env(by_slot)
        if self._num_agents == 1:
            reward = reward[:, 0]

        alive = next_obs[_ALIVE]
        ended: np.ndarray = np.logical_not(alive.any(1))
        cut_short &= self.tracker.last_obs[_ALIVE][lanes]  # Only an agent that acted can be truncated.
        truncated: np.ndarray = ended & cut_short.any(1)
        terminated = ended & ~truncated

        obs_missing = cut_short & ~has_obs & ended[:, None]
        if np.count_nonzero(obs_missing):
            for leaf, last in zip(next_obs[: len(self.schema.obs_keys)], self.tracker.last_obs):
                leaf[obs_missing] = last[lanes][obs_missing]
        extras = extras | {"final_obs_missing": obs_missing.any(1)}

        # A truncated agent stays in this row's `next_alive`, so that its value is bootstrapped. It acts no more.
        shown = [*next_obs[:_ALIVE], alive | (cut_short & has_obs) | obs_missing]
        return StepColumns(
            lanes, action, extras, shown, reward, terminated, truncated, info_columns, obs_after=next_obs
        )
