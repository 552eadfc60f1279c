"""Recorder: makes GymStepper's rows for an env loop that the user runs."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from tensordict import TensorDictBase

from ..core.layout import as_item, as_tensor, flatten
from ..core.settings import HasSettings
from .backends.kinds import IsaacLabEnvs, as_known_env
from .backends.pool import PoolEnvs
from .backends.single import SingleEnvs
from .backends.vector import VectorEnvs, vector_backend
from .options import Options, option_setting
from .spaces import checked_array


class Recorder(HasSettings):
    """Turns what your own calls to `env` return into rows of the step stream. It never calls the env.

        recorder = fb.Recorder(env)
        obs, _ = env.reset()
        recorder.reset(obs)
        steps = recorder.step(action, *env.step(action))

    `env` is any env that GymStepper takes, and the other arguments are GymStepper's.
    `steps` counts the rows returned so far.
    """

    steps: int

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
        if not isinstance(env, gym.Env | VectorEnv) and not hasattr(env, "num_envs"):
            raise TypeError(f"env must be a gymnasium Env or VectorEnv, not {type(env).__name__}")
        env = as_known_env(env)
        options = Options(first_env_id, info, float_dtype, device, action_from_info).checked()
        self._envs: Any = vector_backend(env, options) if isinstance(env, VectorEnv) else SingleEnvs([env], options)
        self._started = False
        self.steps = 0

    first_env_id = option_setting("first_env_id")
    info = option_setting("info")
    float_dtype = option_setting("float_dtype")
    device = option_setting("device")
    action_from_info = option_setting("action_from_info")

    def reset(self, obs: Any, mask: Any = None, *, info: Mapping[str, Any] | None = None) -> None:
        """Begins new episodes. Call it after each `env.reset`, with the observation and any `reset_mask`.

        `info` is the reset's. Only envpool and ALE with `batch_size < num_envs` need it.
        """
        envs = self._envs
        schema = envs.builder.schema
        if isinstance(envs, SingleEnvs):
            if mask is not None:
                raise ValueError("mask chooses lanes of a vector env; leave it out for a single env")
            envs.builder.begin(np.arange(1), schema.observations.stack([obs]))
        elif isinstance(envs, PoolEnvs):
            if info is None or mask is not None:
                raise ValueError(
                    "with batch_size < num_envs, give the reset's info, which names the lanes, and no mask"
                )
            envs.after_reset(obs, info)
        elif type(envs) is VectorEnvs and mask is None and (successor := envs.tensor_backend(obs, {}, None)):
            self._envs = successor
        else:
            shape = (schema.num_lanes,)
            mask = np.ones(shape, np.bool_) if mask is None else checked_array("mask", mask, shape)
            if mask.dtype != np.bool_:
                raise TypeError(f"mask must be bool, one entry for each env, not {mask.dtype}")
            envs.after_reset(mask, obs, {})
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
        """Returns the rows for `action` and the five results of `env.step(action)`. `extras` are further columns.

        All arguments are shaped as the env takes and gives them. If every env took the filler step of NEXT_STEP
        autoreset, the result has no rows; stages and buffers accept and skip such an item.
        """
        envs = self._envs
        schema = envs.builder.schema
        autoresets = not isinstance(envs, SingleEnvs) and getattr(envs, "mode", None) is not AutoresetMode.DISABLED
        if not self._started or (not autoresets and envs.builder.counter.waiting.any()):
            raise RuntimeError("an episode has not begun: call recorder.reset(obs) after each env.reset()")
        result: Any = (obs, reward, terminated, truncated, info)
        extra_leaves = flatten(extras or {})
        count, lanes = (envs.batch_size, envs.acting) if isinstance(envs, PoolEnvs) else (schema.num_lanes, None)
        if isinstance(envs, SingleEnvs):  # The backend takes a batch of one.
            action_leaves = schema.actions.stack([action])
            result = [result]
            extra_leaves = {key: as_tensor(key, leaf)[None] for key, leaf in extra_leaves.items()}
        else:
            action_leaves = schema.actions.split(action, count)
            if isinstance(envs.env, IsaacLabEnvs):
                result = IsaacLabEnvs.complete(result)
        row_action = schema.actions.copy_for_rows(action_leaves)
        self.steps += envs.record(row_action, result, schema.copy_extras(extra_leaves, count), lanes)
        return as_item(envs.builder.outbox.take())
