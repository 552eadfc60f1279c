"""MultiAgentStepper: the source that steps PettingZoo envs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import numpy as np
import torch

from ...core.checks import check_bool
from ...core.settings import KeptSetting
from ..action_limits import ActionLimits
from ..backends.base import PendingActions
from ..lanes import Lanes
from ..make import check_num_envs, list_entries, make_envs
from ..options import Options
from ..results import TERMINATED, TRUNCATED
from ..resume.action_replay import RunReplay
from ..resume.env_saver import EnvSaver, wants_replay
from ..row_schema import Extras
from ..stepper import Stepper
from ..writer import StepColumns
from .backend import VANISHED, AgentLanes, JointLanes, Result


class MultiAgentStepper(Stepper):
    """Steps PettingZoo's envs, with one call of the policy for all agents that act, in all envs.

    In an AEC env, a row runs from an agent's turn to its next turn or its end, with all that it earned between.

    Args:
        env: A factory, an env, or a list of these.
        joint: False gives each agent a lane of its own, with its `agent_id`, and an episode lasts from when the agent
            appears until it leaves. True gives each env a lane: `obs`, `action`, `reward` and info get an agent axis,
            and `alive` says which agents act.
        state: Records `env.state()` as `state` and `next_state`. By default it does so if `joint` is True and the env
            has a `state_space`.

    The other arguments are GymStepper's. Spaces that differ between agents are padded with zeros to the widest, and
    an `action_mask` then marks each agent's own choices. `agents` names the agents in order.
    """

    _fb_backend: AgentLanes | JointLanes

    def __init__(
        self,
        env: Any,
        policy: Callable[[Any], Any] | None = None,
        *,
        joint: bool = False,
        state: bool | None = None,
        num_envs: int | None = None,
        seed: int | None = None,
        max_steps: int | None = None,
        first_env_id: int | None = None,
        info: Mapping[str, Any] | None = None,
        float_dtype: torch.dtype | None = torch.float32,
        device: torch.device | str | None = None,
        hidden: Any = None,
        action_mask: str | None = None,
        limits: ActionLimits | bool | None = None,
        render: bool = False,
        sync_reset: bool = False,
        resume: Literal["restart", "replay"] = "restart",
        previous: bool = False,
        obs_history: int | None = None,
        action_chunk: int | None = None,
        reset_options: Callable[[int, int], Any] | None = None,
        rate: float | None = None,
    ) -> None:
        options = Options(first_env_id, info, float_dtype, device, None, action_mask, render, sync_reset).checked()
        super().__init__(
            policy,
            seed=seed,
            max_steps=max_steps,
            hidden=hidden,
            limits=limits,
            previous=previous,
            obs_history=obs_history,
            action_chunk=action_chunk,
            reset_options=reset_options,
            rate=rate,
        )
        backend: type[AgentLanes | JointLanes] = JointLanes if check_bool("joint", joint) else AgentLanes
        replay = wants_replay(resume)
        entries = list_entries(env, num_envs)
        if not entries or any(isinstance(entry, str) for entry in entries):
            raise TypeError(f"env must be a factory, such as simple_spread_v4.parallel_env, or envs, not {env!r}")
        with ExitStack() as cleanup:  # Closes the envs made here if an argument turns out to be wrong.
            envs = make_envs(entries, cleanup, render=False, accept=_as_pettingzoo_env)
            if any(takes_turns := [hasattr(each, "agent_iter") for each in envs]):
                if joint or not all(takes_turns):
                    raise ValueError("an AEC env needs joint=False, and no ParallelEnv beside it; see aec_to_parallel")
                backend = TurnLanes
            check_num_envs(num_envs, len(envs))
            state = bool(joint and hasattr(envs[0], "state_space")) if state is None else check_bool("state", state)
            self._fb_use(backend(envs, options, state), RunReplay(envs) if replay else EnvSaver(envs))
            cleanup.pop_all()

    num_envs = KeptSetting("_fb_backend.num_envs", shown=True)
    joint = KeptSetting("_fb_backend.joint")
    state = KeptSetting("_fb_backend.records_state")

    @property
    def agents(self) -> list[Any]:
        """The agents' names, in the order of `agent_id` or of the agent axis."""
        return list(self._fb_backend.padding.names)


def _as_pettingzoo_env(env: Any) -> Any:
    if not getattr(env, "possible_agents", None):
        raise TypeError(f"env must be a PettingZoo env that lists its possible_agents, not {type(env).__name__}")
    return as_turn_based(env)


# The backend for envs of PettingZoo's AEC API, in which agents take turns.
#
# A row runs from an agent's turn to its next turn or its end, and has all that the agent earned between:
#
#     move       X: 0      O: 3      X: 1      O: 4      X: 2, which wins
#     finishes             X's 0     O's 3     X's 1     X's 2, reward 1, and O's 4, reward -1


class TurnLanes(AgentLanes):
    """Gives each agent a lane. Only the agent whose turn it is counts as alive."""

    def __init__(self, envs: Sequence[Any], options: Options, records_state: bool) -> None:
        super().__init__(envs, options, records_state)
        self.pending = self._pending = PendingActions(self.schema)
        self._is_open = [False] * len(self._results)  # By slot, whether an action waits for its result.
        self._finished: list[int] = []  # The slots whose rows this step has finished.
        # It hears of what an agent has earned before its first move, which no row holds.
        self.on_first_turn: Callable[[int, Result], None] | None = None

    def _reset_env(self, i: int, arguments: dict[str, Any]) -> None:
        self.envs[i].reset(**arguments)
        for slot in range(i * self._num_agents, (i + 1) * self._num_agents):
            self._results[slot], self._is_alive[slot], self._is_open[slot] = VANISHED, False, False
        self._go_to_next_turn(i)

    def step(self, action: list[np.ndarray], lanes: Lanes) -> None:
        self._finished, slots = [], (self._all_slots if lanes is None else lanes).tolist()
        actions = self.padding.unpad_actions([slot % self._num_agents for slot in slots], action)
        for slot, own_action in zip(slots, actions):
            self.envs[slot // self._num_agents].step(own_action)
            self._results[slot], self._is_alive[slot], self._is_open[slot] = VANISHED, False, True
            self._go_to_next_turn(slot // self._num_agents)

    def _go_to_next_turn(self, i: int) -> None:
        """Steps the agents that have ended out of the game, as the API asks, until one is to act or none is left."""
        env, names = self.envs[i], self.padding.names
        while env.agents:
            if env.agent_selection not in names:
                raise ValueError(f"env has the agent {env.agent_selection!r}, which is not in possible_agents; list it")
            obs, reward, terminated, truncated, info = env.last()
            if not (terminated or truncated):
                self._finish(i, env.agent_selection, (obs, reward, False, False, info))
                break
            obs, info = _deep_copy((obs, info))  # The env steps on before they are recorded.
            self._finish(i, env.agent_selection, (obs, reward, terminated, truncated, info))
            env.step(None)
        for slot, name in enumerate(names, i * self._num_agents):
            if self._is_open[slot] and name not in env.agents:
                self._finish(i, name, VANISHED)

    def _finish(self, i: int, name: Any, result: Result) -> None:
        slot = i * self._num_agents + self.padding.names.index(name)
        self._results[slot], self._is_alive[slot] = result, not (result[TERMINATED] or result[TRUNCATED])
        if self._is_open[slot]:
            self._is_open[slot] = False
            self._finished.append(slot)
        elif self.on_first_turn is not None:
            self.on_first_turn(slot, result)

    def read(self, result: None, action: list[np.ndarray], extras: Extras, lanes: Lanes) -> StepColumns | None:
        self._pending.put(self._all_slots if lanes is None else lanes, action, extras)
        if not self._finished:
            return None
        finished = np.array(sorted(self._finished))
        action, extras = self._pending.take(finished)
        return super().read(None, action, extras, finished)


def _deep_copy(value: Any) -> Any:
    """As `copy.deepcopy`, which is slow for the usual parts of a result."""
    if type(value) is dict:
        return {key: _deep_copy(part) for key, part in value.items()}
    if type(value) is tuple:
        return (*map(_deep_copy, value),)
    return value.copy() if type(value) is np.ndarray and not value.dtype.hasobject else copy.deepcopy(value)


def as_turn_based(env: Any) -> Any:
    """Takes an AEC env out of `turn_based_aec_to_parallel`, which would put every move into every agent's lane."""
    layer = env
    while layer is not None and type(layer).__name__ != "turn_based_aec_to_parallel_wrapper":
        layer = getattr(layer, "__dict__", {}).get("env")
    if layer is None:
        return env
    if layer is not env:
        raise TypeError("env is a turn-based game inside turn_based_aec_to_parallel; pass the AEC env itself")
    return env.aec_env
