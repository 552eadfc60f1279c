"""Recognises the envs that hold a batch of envs in a way of their own."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode, VectorEnv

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
        return self.complete(self.env.step(actions))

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


def as_known_env(env: Any) -> Any:
    """Returns a single env or a complete VectorEnv. For any other object, it raises an error that says what to use."""
    name = type(env).__name__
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
