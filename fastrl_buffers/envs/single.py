"""Single envs, as lanes of one `Ledger`."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from .._layout import Key
from .info import single_column
from .ledger import Ledger
from .spaces import stack


class SingleEnvs:
    """Envs stepped one after another in this process, each reset just before it is next needed."""

    def __init__(self, envs: Sequence[gym.Env[Any, Any]], **settings: Any) -> None:
        self.envs, first = envs, envs[0]
        self.ledger = Ledger(len(envs), first.observation_space, first.action_space, **settings)
        for i, env in enumerate(envs):
            same = gym.spaces.utils.is_space_dtype_shape_equiv(env.observation_space, first.observation_space)
            if not same or env.action_space != first.action_space:
                raise ValueError(
                    f"env {i} has the spaces {env.observation_space} and {env.action_space}, but env 0 has "
                    f"{first.observation_space} and {first.action_space}; wrap them to match"
                )

    def restart(self, seed: int | None) -> None:
        obs = [env.reset(seed=None if seed is None else seed + i)[0] for i, env in enumerate(self.envs)]
        self.ledger.begin(np.arange(len(obs)), self.ledger.observations.stack(obs))

    def reset_waiting(self) -> None:
        lanes = self.ledger.waiting.nonzero()[0]
        if len(lanes):
            self.ledger.begin(lanes, self.ledger.observations.stack([self.envs[i].reset()[0] for i in lanes.tolist()]))

    def step(self, action: list[np.ndarray]) -> list[Any]:
        actions = self.ledger.actions
        if actions.leaves[0].route:
            return [env.step(actions.nest([leaf[i] for leaf in action])) for i, env in enumerate(self.envs)]
        lanes = action[0]
        return [env.step(lanes[i]) for i, env in enumerate(self.envs)]

    def record(self, action: list[np.ndarray], results: list[Any], extras: dict[Key, Tensor]) -> TensorDictBase:
        ledger = self.ledger
        obs, reward, terminated, truncated, infos = five_results(tuple(zip(*results, strict=True)))
        info = [single_column(key, default, infos) for key, default in ledger.info_defaults.items()]
        if ledger.action_from_info is not None:
            ledger.executed(action, [entries.get(ledger.action_from_info) for entries in infos])
        flags = stack("terminated", terminated, ()), stack("truncated", truncated, ())
        return ledger.record(action, ledger.observations.stack(obs), stack("reward", reward, ()), *flags, info, extras)

    def close(self) -> None:
        for env in self.envs:
            env.close()


def five_results(result: Any) -> Any:
    if len(result) != 5:
        raise ValueError(
            f"env.step must return (obs, reward, terminated, truncated, info), not {len(result)} values; "
            "wrap an env of the old gym API with shimmy"
        )
    return result
