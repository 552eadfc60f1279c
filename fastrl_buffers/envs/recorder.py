"""Recorder: makes GymStepper's rows for an env loop that the user runs."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from tensordict import TensorDictBase

from ..core.leaves import flatten
from ..core.outbox import Outbox
from ..core.rows import as_item
from ..core.settings import HasSettings
from .backends.base import GymBackend
from .backends.kinds import as_known_env
from .backends.single import SingleEnvs
from .backends.vector import vector_backend
from .options import Options, option_setting
from .writer import writer_for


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
        first_env_id: int | None = None,
        info: Mapping[str, Any] | None = None,
        float_dtype: torch.dtype | None = torch.float32,
        device: torch.device | str | None = None,
        action_from_info: str | None = None,
    ) -> None:
        if not isinstance(env, gym.Env | VectorEnv) and not hasattr(env, "num_envs"):
            raise TypeError(f"env must be a gymnasium Env or VectorEnv, not {type(env).__name__}")
        env = as_known_env(env)
        options = Options(first_env_id, info, float_dtype, device, action_from_info).checked()
        self.__use(vector_backend(env, options) if isinstance(env, VectorEnv) else SingleEnvs([env], options))
        self.__outbox = Outbox()
        self.__started = False
        self.steps = 0

    def __use(self, backend: GymBackend) -> None:
        self._fb_backend, self.__writer = backend, writer_for(backend.tracker)

    first_env_id = option_setting("first_env_id")
    info = option_setting("info")
    float_dtype = option_setting("float_dtype")
    device = option_setting("device")
    action_from_info = option_setting("action_from_info")

    def reset(self, obs: Any, mask: Any = None, *, info: Mapping[str, Any] | None = None) -> None:
        """Begins new episodes. Call it after each `env.reset`, with the observation and any `reset_mask`.

        `info` is the reset's. Only envpool and ALE with `batch_size < num_envs` need it.
        """
        if (successor := self._fb_backend.follow_reset(obs, mask, info)) is not None:
            self.__use(successor)
        self.__started = True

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
        backend = self._fb_backend
        if not self.__started or (not backend.resets_by_itself and np.count_nonzero(backend.tracker.waiting)):
            raise RuntimeError("an episode has not begun: call recorder.reset(obs) after each env.reset()")
        step = backend.follow_step((obs, reward, terminated, truncated, info), action, flatten(extras or {}))
        self.steps += self.__writer.write(step, self.__outbox)
        return as_item(self.__outbox.take())
