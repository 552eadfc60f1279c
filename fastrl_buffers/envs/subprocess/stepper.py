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
from ...core.settings import KeptSetting
from ...system.processes import LoaderWorker
from ..action_limits import ActionLimits
from ..episode_counter import Lanes
from ..loop import Stepper
from ..make import check_num_envs, is_id_or_factory, list_entries
from ..options import Options
from ..policy_runner import Policy, PolicyOptions
from ..resume.worker_env_saver import WorkerEnvSaver
from .backend import WorkerEnvs
from .pool import WorkerPool


class AsyncStepper(Stepper):
    """Steps envs in worker processes, so that a slow one holds up no other. The policy runs in this process.

    Args:
        env: An id, a factory, or a list of these.
        num_workers: The envs are divided among this many processes. By default each env has its own.
        min_ready: An item holds the rows of all workers that have answered, once this many have. If it equals
            `num_workers`, the workers run in lockstep, and the items are the same as GymStepper's.
        timeout: The seconds that a worker may take for a step or a reset.
        restart: If True, a worker that dies or passes the timeout is replaced with a warning, and its envs begin new
            episodes. Otherwise that is an error, until `reset()`. An env's exception is always raised.
        start_method: "fork", "spawn" or "forkserver". The default is that of multiprocessing.

    The other arguments are GymStepper's, apart from `resume`: after a load, the envs always begin new episodes, with
    the saved statistics of their NormalizeObservation and NormalizeReward.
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
        previous: bool = False,
        obs_history: int | None = None,
        action_chunk: int | None = None,
        reset_options: Callable[[int, int], Any] | None = None,
        rate: float | None = None,
    ) -> None:
        options = Options(first_env_id, info, float_dtype, device, action_from_info, action_mask, render, sync_reset)
        options = options.checked()
        policy_options = PolicyOptions(previous, obs_history, action_chunk)
        super().__init__(
            policy, seed, max_steps, options.first_env_id, hidden, limits, policy_options, reset_options, None
        )
        if os.name != "posix":
            raise RuntimeError("AsyncStepper needs Linux or macOS; give GymStepper an AsyncVectorEnv instead")
        factories = list_entries(env, num_envs)
        if not factories or not all(map(is_id_or_factory, factories)):
            raise TypeError("env must be an id, a factory or a list of these, since each worker makes its own envs")
        count = len(factories)
        check_num_envs(num_envs, count)
        self._num_workers = count if num_workers is None else check_int("num_workers", num_workers)
        if self._num_workers > count:
            raise ValueError(f"num_workers must be at most the {count} envs, not {num_workers}; raise num_envs")
        self._min_ready = check_int("min_ready", min_ready)
        if self._min_ready > self._num_workers:
            raise ValueError(f"min_ready must be at most the {self._num_workers} workers, not {self._min_ready}")
        self._fb_set_rate(rate)
        self._timeout = None if timeout is None else check_float("timeout", timeout, 1e-3)
        self._restarts_workers = check_bool("restart", restart)
        start_methods = multiprocessing.get_all_start_methods()
        if start_method not in (None, *start_methods):
            raise ValueError(f"start_method must be one of {start_methods}, not {start_method!r}")
        self._start_method = start_method
        self._fb_policy_changed = False  # If so, steps of the old policy may be under way, whose extras can differ.

        # A spawned worker has not seen this process's calls to `gym.register`, so it is sent each id's spec.
        factories = [gym.registry.get(entry, entry) if isinstance(entry, str) else entry for entry in factories]
        env_seeds = seeded_generator(seed, Stream.WORKER_ENVS, options.first_env_id)
        process_seeds = seeded_generator(seed, Stream.WORKER_PROCESSES, options.first_env_id)
        self._seeders = [env_seeds, process_seeds]
        pool = WorkerPool(factories, self._num_workers, options, start_method, self._timeout, process_seeds)
        try:
            self._workers = WorkerEnvs(
                pool, options, self._min_ready, self._restarts_workers, None if seed is None else env_seeds
            )
            self._workers.stepper = weakref.ref(self)
            self._fb_use_backend(self._workers)
            self._resume = WorkerEnvSaver(self._workers)
        except BaseException:
            pool.close()
            raise

    num_workers = KeptSetting("_num_workers")
    min_ready = KeptSetting("_min_ready")
    timeout = KeptSetting("_timeout")
    restart = KeptSetting("_restarts_workers")
    start_method = KeptSetting("_start_method")

    @property
    def restarts(self) -> int:
        """How many workers `restart` has replaced."""
        return self._workers.restarts

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        worker.refuse("an AsyncStepper's processes")

    def _fb_set_rate(self, rate: float | None) -> None:
        if rate is not None and self._min_ready < self._num_workers:
            raise ValueError(f"rate needs all workers to step together; pass min_ready={self._num_workers}")
        super()._fb_set_rate(rate)

    def _set_policy(self, policy: Policy | None) -> None:
        if policy is not self.policy:
            self._fb_policy_changed = True
        super()._set_policy(policy)

    def _step(self, lanes: Lanes) -> int:
        """Steps the idle lanes. If there are none, or steps of an old policy are under way, it only collects rows."""
        old_steps_are_under_way = self._fb_policy_changed and self._workers.busy
        self._fb_policy_changed = False
        if not old_steps_are_under_way and (lanes is None or len(lanes)):
            return super()._step(lanes)
        timers.within("wait", self._workers.wait, self._num_workers if old_steps_are_under_way else 1)
        return self._workers.collect()

    def get_state(self) -> State:
        return super().get_state() | {"seeders": [rng.bit_generator.state for rng in self._seeders]}

    def reset(self, initial_state: State | None = None) -> None:
        """Begins new episodes after a break, and replaces the workers that have died or passed the timeout."""
        super().reset(initial_state)
        self._workers.fault = None
        if initial_state:
            for rng, state in zip(self._seeders, initial_state["seeders"]):
                rng.bit_generator.state = state
