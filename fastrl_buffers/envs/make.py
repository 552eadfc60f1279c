"""The envs that a stepper's arguments `env` and `num_envs` stand for."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from ..core.checks import check_int


def is_recipe(entry: Any) -> bool:
    """Whether it is an id or a factory."""
    return isinstance(entry, str | EnvSpec) or (callable(entry) and not isinstance(entry, gym.Env | VectorEnv))


def entries(env: Any, num_envs: int | None) -> list[Any]:
    wanted = 1 if num_envs is None else check_int("num_envs", num_envs)
    return list(env) if isinstance(env, list | tuple) else [env] * (wanted if is_recipe(env) else 1)


def require_count(num_envs: int | None, count: int) -> None:
    if num_envs not in (None, count):
        raise ValueError(f"num_envs={num_envs} copies only an id or a factory, and env has {count}; leave it out")


def open_each(recipes: Sequence[Any], made: ExitStack, render: bool, check: Callable[[Any], None]) -> list[Any]:
    """An env for each entry. Those that it makes are registered with `made`."""
    envs = []
    for entry in recipes:
        if is_recipe(entry):
            options: dict[str, Any] = {"render_mode": "rgb_array"} if render else {}
            entry = entry() if callable(entry) else gym.make(entry, **options)
            made.callback(getattr(entry, "close", lambda: None))
        check(entry)
        envs.append(entry)
    if len(envs) != len({id(entry.unwrapped) for entry in envs}):
        raise ValueError("env holds one instance more than once; pass a factory that makes a new env for each lane")
    return envs
