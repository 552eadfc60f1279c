"""AsyncStepper: GymStepper over worker processes."""

import multiprocessing
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import torch

from ...core import timers
from ...core.checks import check_bool, check_float, check_int
from ...core.pipe import State
from ...core.seeding import Stream, seeded_generator
from ...core.settings import Setting
from ...system.processes import LoaderWorker
from ..action_limits import ActionLimits
from ..loop import Stepper
from ..make import entries, is_recipe, require_count
from ..resume.action_replay import WorkerRestart
from ..row_builder import Item, Lanes, Options
from .backend import WorkerEnvs
from .pool import WorkerPool


class AsyncStepper(Stepper):
    """Steps envs in worker processes, so that a slow one holds up no other. The policy runs in this process.

    Args:
        env: An id, a factory, or a list of these.
        num_workers: The envs are dealt out among this many processes. By default each env has its own.
        min_ready: An item holds the rows of all workers that have answered, once this many have. With
            `num_workers`, the workers run in lockstep, and the items are GymStepper's.
        timeout: The seconds that a worker may take for a step or a reset.
        restart: A worker that dies or passes the timeout is replaced, behind a break, with a warning. Otherwise
            that is an error, until `reset()`. An env's exception is always raised.
        start_method: "fork", "spawn" or "forkserver". The default is that of multiprocessing.

    The other arguments are GymStepper's, apart from `resume`: after a load, the envs always restart, with the
    statistics of their NormalizeObservation and NormalizeReward.
    `restarts` counts the workers that `restart` has replaced.
    """

    _fb_shown = ("num_envs", "num_workers", "steps")
    _step_scope = "wait"

    def __init__(
        self,
        env: Any,
        policy: Callable[[Any], Any] | None = None,
        *,
        num_envs: int | None = None,
        num_workers: int | None = None,
        min_ready: int = 1,
        timeout: float | None = None,
        restart: bool = False,
        start_method: str | None = None,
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
    ) -> None:
        options = Options(first_env_id, info, float_dtype, device, action_from_info, action_mask, render, sync_reset)
        options = options.checked()
        super().__init__(policy, seed, max_steps, options.first_env_id, hidden, limits)
        if os.name != "posix":
            raise RuntimeError("AsyncStepper needs Linux or macOS; give GymStepper an AsyncVectorEnv instead")
        recipes = entries(env, num_envs)
        if not recipes or not all(map(is_recipe, recipes)):
            raise TypeError("env must be an id, a factory or a list of these, since each worker makes its own envs")
        require_count(num_envs, len(recipes))
        self._num_workers = len(recipes) if num_workers is None else check_int("num_workers", num_workers)
        if self._num_workers > len(recipes):
            raise ValueError(f"num_workers must be at most the {len(recipes)} envs, not {num_workers}; raise num_envs")
        if (min_ready := check_int("min_ready", min_ready)) > self._num_workers:
            raise ValueError(f"min_ready must be at most the {self._num_workers} workers, not {min_ready}")
        timeout, restart = (
            None if timeout is None else check_float("timeout", timeout, 1e-3),
            check_bool("restart", restart),
        )
        if start_method not in (None, *(methods := multiprocessing.get_all_start_methods())):
            raise ValueError(f"start_method must be one of {methods}, not {start_method!r}")
        self._min_ready, self._timeout, self._restarts_workers = min_ready, timeout, restart
        self._start_method = start_method

        # A spawned worker has not seen this process's calls to `gym.register`.
        recipes = [gym.registry.get(entry, entry) if isinstance(entry, str) else entry for entry in recipes]
        self._seeders = [
            seeded_generator(seed, stream, options.first_env_id)
            for stream in (Stream.WORKER_ENVS, Stream.WORKER_PROCESSES)
        ]
        crew = WorkerPool(recipes, self._num_workers, options, start_method, timeout, self._seeders[1])
        try:
            seeds = None if seed is None else self._seeders[0]
            self._workers = WorkerEnvs(crew, options, min_ready, restart, seeds)
            self._workers.owner = weakref.proxy(self)
            self._use(self._workers)
            self._resume = WorkerRestart(self._workers)
        except BaseException:
            crew.close()
            raise
        self._draining = False  # Steps of an earlier policy may be under way, whose extras can differ.

    num_workers = Setting("_num_workers", shared=True)
    min_ready = Setting("_min_ready")
    timeout = Setting("_timeout")
    restart = Setting("_restarts_workers")
    start_method = Setting("_start_method")
    restarts = property(lambda self: self._workers.restarts, doc="How many workers `restart` has replaced.")

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        worker.refuse("an AsyncStepper's processes")

    def _set_policy(self, policy: Callable[[Any], Any] | None) -> None:
        self._draining |= policy is not self.policy
        super()._set_policy(policy)

    def _step(self, lanes: Lanes) -> Item:
        draining, self._draining = self._draining and self._workers.busy, False
        if not draining and (lanes is None or len(lanes)):
            return super()._step(lanes)
        timers.within("wait", self._workers.wait, self._num_workers if draining else 1)
        return self._workers.collect()

    def get_state(self) -> State:
        return super().get_state() | {"seeders": [rng.bit_generator.state for rng in self._seeders]}

    def reset(self, initial_state: State | None = None) -> None:
        """Starts new episodes behind a break, and replaces the workers that were lost."""
        super().reset(initial_state)
        self._workers.fault = None
        for rng, state in zip(self._seeders, initial_state["seeders"] if initial_state else ()):
            rng.bit_generator.state = state
