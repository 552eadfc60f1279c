"""evaluate: the returns of a fixed number of episodes."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from .core.checks import check_int
from .core.leaves import Key, to_tensordict
from .envs.gym_stepper import GymStepper
from .envs.make import is_id_or_factory, list_entries
from .envs.stepper import Stepper
from .stages.episode_stats import EpisodeStats


def evaluate(
    env: Any, policy: Callable[[Any], Any] | None = None, episodes: int = 20, **options: Any
) -> TensorDictBase:
    """Plays exactly `episodes` episodes, and returns their `return`, `length` and `terminated`, lane by lane.

    Each lane plays a share that is fixed beforehand, so short episodes are not favoured.

    Args:
        env: As for GymStepper. Envs that you have made yourself are left open. It may also be any stepper, such as an
            AsyncStepper or a MultiAgentStepper, which is reset first and is left open.
        policy: As for GymStepper. A stepper uses its own, unless one is given.
        options: GymStepper's, such as `num_envs` and `seed`. If episodes may never end, give `max_steps`.
    """
    episodes = check_int("episodes", episodes)
    with ExitStack() as cleanup:
        if isinstance(env, Stepper):
            if options:
                raise TypeError(f"env is a stepper already, so give it {list(options)} when you build it")
            stepper = env
            if policy is not None:
                cleanup.callback(setattr, stepper, "policy", stepper.policy)
                stepper.policy = policy
            stepper.reset()
        else:
            stepper = GymStepper(env, policy, **options)
            if all(map(is_id_or_factory, list_entries(env, None))):
                cleanup.callback(stepper.close)
        played = _play(stepper, episodes)
    dtypes = {"return": torch.float32, "length": torch.int64, "terminated": torch.bool}
    columns: dict[Key, Tensor] = {
        key: torch.tensor(np.array([each[key] for each in played]), dtype=dtypes[key]) for key in dtypes
    }
    return to_tensordict(columns, (episodes,))


def _play(stepper: Stepper, episodes: int) -> list[dict[str, Any]]:
    lanes = stepper._fb_backend.tracker.env_ids.tolist()
    shares = {lane: len(range(place, episodes, len(lanes))) for place, lane in enumerate(lanes)}
    played: list[dict[str, Any]] = []

    def count(episode: dict[str, Any]) -> None:
        if shares[episode["env_id"]]:
            shares[episode["env_id"]] -= 1
            played.append(episode)

    stats = EpisodeStats(stepper, count)
    for _ in stats:
        if stats.episodes and len(played) == episodes:  # To read `episodes` brings a device's rows up to date.
            return sorted(played, key=lambda episode: episode["env_id"])
    raise ValueError(
        f"max_steps={stepper.max_steps} ended the run after {len(played)} of {episodes} episodes; raise it, or give "
        "the env a TimeLimit"
    )
