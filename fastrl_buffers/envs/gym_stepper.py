"""GymStepper: the source that steps gymnasium envs."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Literal

import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from .action_limits import ActionLimits
from .backends import pool
from .backends.kinds import as_known_env, autoreset_mode, is_pool
from .backends.single import SingleEnvs
from .backends.vector import vector_backend
from .make import check_num_envs, list_entries, make_envs
from .options import Options
from .resume.action_replay import EpisodeReplay, RunReplay
from .resume.env_saver import EnvSaver, wants_replay
from .stepper import Stepper


class GymStepper(Stepper):
    """Steps gymnasium envs with a policy. Each item is one step, with a row for each env that made a transition.

    Args:
        env: An id, a factory, an env, a list of these, a `VectorEnv` in any autoreset mode, or Isaac Lab's.
        policy: A callable of `obs`, or a TensorDictModule. It returns the actions, or a mapping with `action` and
            extras, such as `log_prob`, which are added to the rows. Without a policy, actions are random.
        num_envs: How many copies of an id or a factory to make. The default is 1.
        seed: Each env is first reset with `seed + env_id`, and later with no seed. It also seeds random actions.
        max_steps: The stream ends with the item that brings it to this many rows or more.
        first_env_id: The `env_id` of the first env. The default is 0, or in a `torch.distributed` group the rank times
            the number of lanes, so that each rank has lanes and seeds of its own.
        info: `{name: default}` for the entries of each step's info to record as `("info", name)`.
        float_dtype: The dtype of float observations, actions and info in the rows. None keeps the spaces' own.
        device: Where the policy's input and the rows are put.
        hidden: The recurrent state at the start of an episode, for one env: a tensor, or a mapping or tuple of them.
        action_from_info: Where a step's info has an entry of this name, that entry is recorded as the `action`.
        action_mask: The entry of info that says which discrete actions are allowed. Random actions obey it, and it
            is recorded as `action_mask` and `next_action_mask`.
        limits: Box actions reach the env clipped to its space, and rows keep the policy's own. An `ActionLimits` clips
            them further and masks joints, and False clips nothing.
        render: Records the envs' frames as `pixels` and `next_pixels`.
        sync_reset: Finished envs wait until all have finished, and then all are reset.
        resume: What the envs do when a checkpoint is loaded. With "restart" they begin new episodes, after a break in
            the rows. "replay" restores them exactly by giving them their actions again, so it would move a real
            robot. For that it keeps each env's actions since its last reset, or all actions of a `VectorEnv`.
        previous: Gives the rows and a module policy `prev_action`, `prev_reward` and `is_first`. The first two are 0 at
            an episode's first step.
        obs_history: The policy is given this many observations `[n, obs_history, ...]`, oldest first. An episode's
            first one stands in for those before it. Rows keep one observation.
        action_chunk: The policy returns `[n, H, ...]`. Each lane plays the first `action_chunk` of those actions, or as
            many as its episode lasts, and only then is asked again. Rows hold the action that was played.
        reset_options: `reset_options(env_id, episode_id)` gives the `options` of the reset that begins that episode.
        rate: The most steps a second. `late_steps` counts those that came too late for it.

    `steps` counts the rows emitted so far. `policy`, `max_steps`, `limits` and `rate` may be set between items.
    """

    def __init__(
        self,
        env: Any,
        policy: Callable[[Any], Any] | None = None,
        *,
        num_envs: int | None = None,
        seed: int | None = None,
        max_steps: int | None = None,
        first_env_id: int | None = None,
        info: Mapping[str, Any] | None = None,
        float_dtype: torch.dtype | None = torch.float32,
        device: torch.device | str | None = None,
        hidden: Any = None,
        action_from_info: str | None = None,
        action_mask: str | None = None,
        limits: ActionLimits | bool | None = None,
        render: bool = False,
        sync_reset: bool = False,
        resume: Literal["restart", "replay"] = "restart",
        previous: bool = False,
        obs_history: int | None = None,
        action_chunk: int | None = None,
        reset_options: Callable[[int, int], Any] | None = None,
        rate: float | None = None,
    ) -> None:
        options = Options(first_env_id, info, float_dtype, device, action_from_info, action_mask, render, sync_reset)
        options = options.checked()
        replay = wants_replay(resume)
        super().__init__(
            policy,
            seed=seed,
            max_steps=max_steps,
            hidden=hidden,
            limits=limits,
            previous=previous,
            obs_history=obs_history,
            action_chunk=action_chunk,
            reset_options=reset_options,
            rate=rate,
        )
        with ExitStack() as cleanup:  # Closes the envs made here if an argument turns out to be wrong.
            envs = make_envs(list_entries(env, num_envs), cleanup, render, as_known_env)
            is_vector = any(isinstance(entry, VectorEnv) for entry in envs)
            if not envs or (is_vector and len(envs) > 1):
                raise ValueError("env must stand for one or more single envs, or for exactly one VectorEnv")
            if is_vector:
                check_num_envs(num_envs, envs[0].num_envs)
                if reset_options is not None and (sync_reset or autoreset_mode(envs[0]) is not AutoresetMode.DISABLED):
                    raise ValueError(
                        "reset_options cannot reach the resets that a vector env makes by itself, or under sync_reset; "
                        "give a list of envs, or a vector env with autoreset_mode=AutoresetMode.DISABLED"
                    )
                if replay and is_pool(envs[0]):
                    raise ValueError(f"resume='replay' cannot repeat the order in which lanes were done; {pool.REMEDY}")
                self._fb_use(vector_backend(envs[0], options), RunReplay(envs) if replay else EnvSaver(envs))
            else:
                check_num_envs(num_envs, len(envs))
                backend = SingleEnvs(envs, options)
                self._fb_use(backend, EpisodeReplay(backend) if replay else EnvSaver(envs))
            cleanup.pop_all()
