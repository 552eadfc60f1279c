"""GymStepper: the source that steps gymnasium envs."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Literal

import gymnasium as gym
import torch
from gymnasium.vector import VectorEnv

from .action_limits import ActionLimits
from .backends.single import SingleEnvs
from .backends.vector import VectorEnvs
from .loop import Stepper, replays
from .make import entries, open_each, require_count
from .resume.action_replay import EpisodeReplay, Restart, RunReplay
from .row_builder import Options


class GymStepper(Stepper):
    """Steps envs with a policy, and emits one item a step with a row for each real transition.

    Args:
        env: An id, a factory, an env, a list of these, or a `VectorEnv` in any autoreset mode.
        policy: A callable of `obs`, or a TensorDictModule. It gives the actions, or a mapping with
            `action` and extras that ride along. Without one, actions are random.
        num_envs: How many copies of an id or a factory to make. The default is 1.
        seed: A lane is first reset with `seed + env_id`, and later with no seed. It also seeds random actions.
        max_steps: The stream ends with the item that brings it to this many rows or more.
        first_env_id: The `env_id` of the first lane.
        info: `{name: default}` for the entries of each step's info to record as `("info", name)`.
        float_dtype: For float observations, actions and info. None keeps the spaces' own.
        device: Where the policy's input and the rows are put.
        hidden: One lane's initial recurrent state, a tensor or a mapping of them.
        action_from_info: Where a step's info has this entry, it is recorded as the `action`.
        action_mask: The entry of info that says which choices are allowed. It binds random actions, and is
            recorded as `action_mask` and `next_action_mask`.
        limits: An `ActionLimits`, which clips actions and masks joints on their way to the env.
        render: Records the envs' frames as `pixels` and `next_pixels`.
        sync_reset: Finished envs wait until all have finished, and then all are reset.
        resume: After a load, "restart" begins new episodes behind a break. "replay" brings the envs back exactly,
            by giving them their actions again, so it would move a real robot. It keeps each env's actions since its
            reset, or all those of a `VectorEnv`.

    `steps` counts the rows emitted so far. `policy` and `max_steps` may be set between items.
    """

    def __init__(
        self,
        env: Any,
        policy: Callable[[Any], Any] | None = None,
        *,
        num_envs: int | None = None,
        seed: int | None = None,
        max_steps: int | None = None,
        first_env_id: int = 0,
        info: Mapping[str, Any] | None = None,
        float_dtype: torch.dtype | None = torch.float32,
        device: torch.device | str | None = None,
        hidden: Any = None,
        action_from_info: str | None = None,
        action_mask: str | None = None,
        limits: ActionLimits | None = None,
        render: bool = False,
        sync_reset: bool = False,
        resume: Literal["restart", "replay"] = "restart",
    ) -> None:
        options = Options(first_env_id, info, float_dtype, device, action_from_info, action_mask, render, sync_reset)
        options, replay = options.checked(), replays(resume)
        super().__init__(policy, seed, max_steps, options.first_env_id, hidden, limits)
        with ExitStack() as made:  # Closes the envs made here if an argument turns out to be wrong.
            envs = open_each(entries(env, num_envs), made, render, _check)
            vector = any(isinstance(entry, VectorEnv) for entry in envs)
            if not envs or (vector and len(envs) > 1):
                raise ValueError("env must stand for one or more single envs, or for exactly one VectorEnv")
            require_count(num_envs, envs[0].num_envs if vector else len(envs))
            self._use(lanes := VectorEnvs(envs[0], options) if vector else SingleEnvs(envs, options))
            if replay and isinstance(lanes, SingleEnvs):
                self._resume = EpisodeReplay(lanes)
            else:
                self._resume = (RunReplay if replay else Restart)(envs)
            made.pop_all()


def _check(env: Any) -> None:
    if not isinstance(env, gym.Env | VectorEnv):
        hint = "; a PettingZoo env goes in a MultiAgentStepper" if hasattr(env, "possible_agents") else ""
        raise TypeError(
            f"env must be a gymnasium id, factory, env, list of these or VectorEnv, but gave {type(env).__name__}{hint}"
        )
