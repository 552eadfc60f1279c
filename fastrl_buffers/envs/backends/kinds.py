"""Recognises the kinds of vector env, and says what each autoreset mode means for the rows."""

import sys
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from ...core.leaves import Key, as_array
from ..lanes import Lanes
from ..row_schema import Extras, RowSchema
from ..spaces import checked_array
from ..writer import StepColumns
from .base import GymBackend

_SPACES = ("single_observation_space", "single_action_space")
_REMEDY = (
    "give its single envs to a GymStepper or an AsyncStepper, or wrap it as a gymnasium.vector.VectorEnv with "
    "num_envs, single_observation_space and single_action_space, as ManiSkillVectorEnv does for ManiSkill"
)


class IsaacLabEnvs(VectorEnv[Any, Any, Any]):
    """Isaac Lab's envs are each a `gym.Env` that holds a batch, and that resets its lanes within the step."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        self.env = env
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.render_mode = env.render_mode
        for name in ("num_envs", *_SPACES):
            setattr(self, name, env.get_wrapper_attr(name))

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        return self.complete(self.env.step(_with_discrete_columns(self.single_action_space, actions)))

    @staticmethod
    def complete(result: Any) -> Any:
        """Its info is the step's own, also in the lanes that have ended."""
        *values, info = result
        return *values, {"final_info": info, **info} if isinstance(info, Mapping) else info

    def render(self) -> Any:
        return self.env.render()

    def close(self, **options: Any) -> None:
        self.env.close()

    def __del__(self) -> None:
        """In gymnasium 1.2, a VectorEnv that is collected would close the user's simulator."""


def _with_discrete_columns(space: gym.Space[Any], action: Any) -> Any:
    """Isaac Lab takes a Discrete action as `[num_envs, 1]`."""
    if isinstance(space, gym.spaces.Dict):
        return {name: _with_discrete_columns(part, action[name]) for name, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(map(_with_discrete_columns, space, action))
    return action[:, None] if isinstance(space, gym.spaces.Discrete) else action


def as_known_env(env: Any) -> Any:
    """Returns a single env or a complete VectorEnv. For any other object, it raises an error that says what to use."""
    name = type(env).__name__
    if type(env).__module__.startswith("supersuit.vector"):
        raise TypeError(
            f"env is SuperSuit's {name}, whose lanes are agents; give its PettingZoo env to a MultiAgentStepper"
        )
    if isinstance(env, VectorEnv):
        if missing := [part for part in ("num_envs", *_SPACES) if not hasattr(env, part)]:
            raise TypeError(f"env is a VectorEnv without {missing}; set them on this {name}")
        return env
    if not isinstance(env, gym.Env):
        hint = f". It seems to be a batch of envs; {_REMEDY}" if hasattr(env, "num_envs") else ""
        if hasattr(env, "possible_agents"):
            hint = "; a PettingZoo env goes in a MultiAgentStepper"
        raise TypeError(f"env must be a gymnasium id, factory, env, list of these or VectorEnv, but gave {name}{hint}")
    inner: Any = env.unwrapped
    if all(hasattr(inner, part) for part in ("num_envs", *_SPACES)):
        if getattr(inner, "is_vector_env", False) and env.action_space != inner.single_action_space:
            return IsaacLabEnvs(env)
        if inner.num_envs > 1 and env.action_space != inner.single_action_space:
            raise TypeError(f"env is a batch of {inner.num_envs} envs, of a kind that is not known; {_REMEDY}")
    return env


def is_envpool(env: Any) -> bool:
    return any(cls.__module__.startswith("envpool.") for cls in type(env.unwrapped).__mro__)


def is_ale(env: Any) -> bool:
    return type(env.unwrapped).__module__.startswith("ale_py.")


def batch_size_of(env: Any) -> int:
    """How many lanes each step of a vector env returns. envpool and ALE may return only those that are done."""
    if is_envpool(env):
        return int(env.unwrapped.config["batch_size"])
    return int(env.unwrapped.batch_size if is_ale(env) else env.num_envs)


def is_pool(env: Any) -> bool:
    """Whether each step of a vector env returns only some of its lanes."""
    return bool(batch_size_of(env) < env.num_envs)


# What a vector env's autoreset mode means for its rows. The vector backend and the tensor backend both follow this.
#
# An episode ends at the observation `final`, and the lane's next episode begins at `first`:
#
#     mode       the last step returns                   what begins the next episode
#     NEXT_STEP  `final`                                 the next step, a filler that returns `first` and has no row
#     SAME_STEP  `first`, and `final` in info            the last step itself
#     DISABLED   `final`                                 the backend's `env.reset(options={"reset_mask": ...})`
#
# Under `sync_reset`, none of these begins an episode. A lane that has ended is stepped on without rows, until all have
# ended and the backend resets the whole env.


def autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    """Returns the env's autoreset mode. It raises if the env does not say, since a wrong guess gives wrong rows."""
    resets = maniskill_auto_reset(env)
    if resets is False:  # It declares SAME_STEP all the same.
        return AutoresetMode.DISABLED
    if hasattr(env.unwrapped, "autoreset_mode"):
        return AutoresetMode(env.unwrapped.autoreset_mode)
    # ALE writes its own mode into the `metadata` that all vector envs share unless they have their own.
    may_be_ales = env.metadata is VectorEnv.metadata and "ale_py" in sys.modules
    if "autoreset_mode" in env.metadata and not may_be_ales:
        return AutoresetMode(env.metadata["autoreset_mode"])
    if resets:
        return AutoresetMode.SAME_STEP
    raise ValueError(
        f"env is a {type(env.unwrapped).__name__} that does not say how it resets; set env.unwrapped.autoreset_mode to "
        "gymnasium.vector.AutoresetMode.SAME_STEP if the step that ends an episode returns the next one's first "
        "observation, as in most simulators, to NEXT_STEP if the step after it does, or else to DISABLED"
    )


def maniskill_auto_reset(env: Any) -> bool | None:
    """Returns ManiSkillVectorEnv's argument `auto_reset`, or None for another env."""
    while isinstance(env, VectorWrapper):
        env = env.env
    resets = getattr(env, "auto_reset", None)
    return resets if isinstance(resets, bool) else None


class FinalObsCheck:
    """Raises if an env's reset overwrites its final observation. It stops looking once one has been seen to survive."""

    def __init__(self, keys: list[Key]) -> None:
        self.is_done, self._keys, self._equal_lanes = False, keys, 0

    def look_at(self, previous: Sequence[Any], final: Sequence[Any], first: Sequence[Any]) -> None:
        """Takes the leaves of the lanes that have ended: before the step, after it, and after the reset."""
        for key, *leaves in zip(self._keys, previous, final, first):
            if leaves[0].dtype == object:  # A ragged leaf has no memory that could be reused.
                continue
            before, at_end, after_reset = (as_array(key, leaf).reshape(len(leaf), -1) for leaf in leaves)
            has_moved = (before != at_end).any(1)  # Other lanes tell nothing.
            if leaves[0].ndim == 1 or not has_moved.any():  # A single number is not reused.
                continue
            if (at_end != after_reset)[has_moved].any():
                self.is_done = True
                continue
            self._equal_lanes += has_moved.sum()
            if self._equal_lanes > 1:  # One episode may well end where the next begins.
                raise overwritten_final_obs(key)
            self.is_done = False
            return


def overwritten_final_obs(key: Key) -> ValueError:
    return ValueError(
        f"info['final_obs'] holds the next episode's first {key!r}, since the env's reset has overwritten it; have the "
        "env return a copy of its observation, or use NEXT_STEP autoreset"
    )


def has_one_object_per_lane(final_obs: Any) -> bool:
    """Whether `info["final_obs"]` holds an observation or None for each lane, as gymnasium's does, and is no batch."""
    return isinstance(final_obs, list) or (isinstance(final_obs, np.ndarray) and final_obs.dtype == object)


class AutoresetBackend(GymBackend):
    """The base of the backends for a vector env. It decides when envs are reset, and where episodes begin.

    Its masks are arrays or tensors, with one bool for each lane.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any], schema: RowSchema, mode: AutoresetMode) -> None:
        super().__init__(schema)
        self.env = env
        self.mode = mode
        self.resets_within_step = mode is AutoresetMode.SAME_STEP
        self.takes_filler_steps = mode is AutoresetMode.NEXT_STEP
        self.resets_by_itself = mode is not AutoresetMode.DISABLED

    @abstractmethod
    def read(self, result: Any, action: list[Any], extras: Extras, lanes: Lanes) -> StepColumns:
        """Each step has all lanes."""

    @abstractmethod
    def _after_reset(self, mask: np.ndarray, obs: Any, infos: Mapping[str, Any]) -> None:
        """Begins episodes in the lanes of the mask, with what a call to `env.reset` has returned."""

    @abstractmethod
    def _reset_masked(self, mask: Any, seed: int | None, options: dict[str, Any]) -> None:
        """Resets the lanes of the mask, which wait for their next episode, through the env's `reset_mask`."""

    @abstractmethod
    def _all_finished(self) -> bool:
        """Whether every lane has ended its episode since all were last reset. Only `sync_reset` asks."""

    def prepare_step(self) -> None:
        """Makes the resets that the env does not make by itself. All lanes of a vector env need an action."""
        if self.schema.options.sync_reset and self._all_finished():
            self.reset_all(None)
        elif not self.resets_by_itself and self.tracker.waiting.any():
            self._reset_waiting()

    def _reset_waiting(self, seed: int | None = None) -> None:
        """One call of a vector env's `reset` has one set of options, so with `reset_options` each lane gets a call."""
        waiting = self.tracker.waiting
        if self.reset_options is None:
            return self._reset_masked(waiting, seed, {})
        lanes = np.flatnonzero(as_array("waiting", waiting))
        for lane, options in zip(lanes, self.options_for(lanes)):
            mask = np.arange(len(waiting)) == lane
            self._reset_masked(
                mask if isinstance(waiting, np.ndarray) else waiting.new_tensor(mask), seed, options or {}
            )

    def _lanes_reset_by_step(self, ended: Any) -> Any:
        """Returns a mask of the lanes to which this step gave a first observation, or None if the env never resets."""
        if self.takes_filler_steps:
            return self.tracker.waiting
        return ended if self.resets_within_step else None

    def follow_reset(self, obs: Any, mask: Any, info: Mapping[str, Any] | None) -> GymBackend | None:
        shape = (self.schema.num_lanes,)
        mask = np.ones(shape, np.bool_) if mask is None else checked_array("mask", mask, shape)
        if mask.dtype != np.bool_:
            raise TypeError(f"mask must be bool, one entry for each env, not {mask.dtype}")
        self._after_reset(mask, obs, {})
        return None

    def follow_step(self, result: Any, action: Any, extras: dict[Key, Any]) -> StepColumns:
        schema = self.schema
        if isinstance(self.env, IsaacLabEnvs):
            result = IsaacLabEnvs.complete(result)
        row_action = schema.actions.copy_for_rows(schema.actions.split(action, schema.num_lanes))
        return self.read(result, row_action, schema.copy_extras(extras, schema.num_lanes), None)

    def close(self) -> None:
        self.env.close()
