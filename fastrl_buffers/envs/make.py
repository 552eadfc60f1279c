"""Makes the envs that a stepper's arguments `env` and `num_envs` stand for."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from ..core.checks import check_int


def is_id_or_factory(entry: Any) -> bool:
    """Whether the entry says how to make an env, and is not an env itself."""
    return isinstance(entry, str | EnvSpec) or (callable(entry) and not isinstance(entry, gym.Env | VectorEnv))


def list_entries(env: Any, num_envs: int | None) -> list[Any]:
    """Returns the argument `env` as a list of ids, factories and envs. A lone id or factory comes `num_envs` times."""
    copies = 1 if num_envs is None else check_int("num_envs", num_envs)
    if isinstance(env, list | tuple):
        return list(env)
    return [env] * copies if is_id_or_factory(env) else [env]


def check_num_envs(num_envs: int | None, count: int) -> None:
    """Raises an error if `num_envs` is given, and differs from the `count` of envs that `env` stands for."""
    if num_envs not in (None, count):
        raise ValueError(f"num_envs={num_envs} copies only an id or a factory, and env has {count}; leave it out")


def make_envs(entries: Sequence[Any], cleanup: ExitStack, render: bool, accept: Callable[[Any], Any]) -> list[Any]:
    """Returns an env for each entry. `cleanup` closes those that are made here.

    `accept` returns an env in the form in which the stepper takes it, or raises an error.
    """
    envs, instances = [], set()
    for entry in entries:
        env = entry
        if is_id_or_factory(entry):
            options: dict[str, Any] = {"render_mode": "rgb_array"} if render else {}
            env = entry() if callable(entry) else gym.make(entry, **options)
            if hasattr(env, "close"):
                cleanup.callback(env.close)
        envs.append(accept(env))
        instances.add(id(env.unwrapped))
    if len(instances) < len(envs):
        raise ValueError("env holds one instance more than once; pass a factory that makes a new env for each lane")
    return envs
