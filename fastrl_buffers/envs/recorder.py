"""Recorder: GymStepper's bookkeeping for an env loop that the user keeps."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from tensordict import TensorDictBase

from ..core.layout import as_item, as_tensor, flatten
from ..core.settings import WatchesNames
from .backends.single import SingleEnvs
from .backends.vector import VectorEnvs
from .loop import option
from .row_builder import Options
from .spaces import numbers


class Recorder(WatchesNames):
    """Turns what your own calls to `env` return into rows of the step stream. It never calls the env.

        recorder = fb.Recorder(env)
        obs, _ = env.reset()
        recorder.reset(obs)
        steps = recorder.step(action, *env.step(action))

    `env` is an env or a `VectorEnv` in any autoreset mode, and the other arguments are GymStepper's.
    `steps` counts the rows returned so far.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any] | VectorEnv[Any, Any, Any],
        *,
        first_env_id: int = 0,
        info: Mapping[str, Any] | None = None,
        float_dtype: torch.dtype | None = torch.float32,
        device: torch.device | str | None = None,
        action_from_info: str | None = None,
    ) -> None:
        if not isinstance(env, gym.Env | VectorEnv):
            raise TypeError(f"env must be a gymnasium Env or VectorEnv, not {type(env).__name__}")
        options = Options(first_env_id, info, float_dtype, device, action_from_info).checked()
        self._envs = VectorEnvs(env, options) if isinstance(env, VectorEnv) else SingleEnvs([env], options)
        self._started = False
        self.steps = 0

    first_env_id, info, float_dtype, device = map(option, ("first_env_id", "info", "float_dtype", "device"))
    action_from_info = option("action_from_info")

    def reset(self, obs: Any, mask: Any = None) -> None:
        """Call it after each `env.reset`, with its observation and, for a vector env, any `reset_mask`."""
        envs, ledger = self._envs, self._envs.ledger
        if isinstance(envs, SingleEnvs):
            if mask is not None:
                raise ValueError("mask chooses lanes of a vector env; leave it out for a single env")
            ledger.begin(np.arange(1), ledger.observations.stack([obs]))
        else:
            chosen = np.ones(ledger.count, np.bool_) if mask is None else numbers("mask", mask, (ledger.count,))
            if chosen.dtype != np.bool_:
                raise TypeError(f"mask must be bool, one entry for each env, not {chosen.dtype}")
            envs.was_reset(obs, {}, chosen)
        self._started = True

    def step(
        self,
        action: Any,
        obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any],
        *,
        extras: Mapping[Any, Any] | None = None,
    ) -> TensorDictBase:
        """The rows for `action` and the five results of `env.step(action)`, with `extras` riding along.

        All are shaped as the env takes and gives them. If every lane took the filler step of NEXT_STEP
        autoreset, the result has no rows; stages and buffers accept and skip such an item.
        """
        envs, ledger = self._envs, self._envs.ledger
        autoresets = isinstance(envs, VectorEnvs) and envs.mode is not AutoresetMode.DISABLED
        if not self._started or (not autoresets and ledger.waiting.any()):
            raise RuntimeError("an episode has not begun: call recorder.reset(obs) after each env.reset()")
        result: Any = (obs, reward, terminated, truncated, info)
        leaves = flatten(extras or {})
        if isinstance(envs, SingleEnvs):
            given, result = ledger.actions.stack([action]), [result]
            leaves = {key: as_tensor(key, leaf)[None] for key, leaf in leaves.items()}
        else:
            given = ledger.actions.split(action, ledger.count)
        rows = as_item(envs.record(ledger.actions.store(given), result, ledger.copy_extras(leaves, ledger.count), None))
        self.steps += len(rows)
        return rows
