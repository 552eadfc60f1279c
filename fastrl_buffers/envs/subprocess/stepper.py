"""AsyncStepper: GymStepper over worker processes."""

import multiprocessing
import os
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import torch

from ...core import timers
from ...core.checks import check_bool, check_float, check_int
from ...core.pipe import State
from ...core.seeding import Stream, seeded_generator
from ...core.settings import Setting, or_none
from ...system.processes import LoaderWorker
from ..action_limits import ActionLimits
from ..lanes import Lanes
from ..make import check_num_envs, is_id_or_factory, list_entries
from ..options import Options
from ..resume.env_saver import EnvSaver
from ..stepper import Run, Stepper
from ..writer import StepColumns
from .backend import WorkerEnvs
from .pool import WorkerPool


def _check_start_method(name: str, method: str) -> str:
    if method not in (methods := multiprocessing.get_all_start_methods()):
        raise ValueError(f"{name} must be one of {methods}, not {method!r}")
    return method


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
    _fb_step_scope = "wait"
    _fb_backend: WorkerEnvs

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
        previous: bool = False,
        obs_history: int | None = None,
        action_chunk: int | None = None,
        reset_options: Callable[[int, int], Any] | None = None,
        rate: float | None = None,
    ) -> None:
        options = Options(first_env_id, info, float_dtype, device, action_from_info, action_mask, render, sync_reset)
        options = options.checked()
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
        if os.name != "posix":
            raise RuntimeError("AsyncStepper needs Linux or macOS; give GymStepper an AsyncVectorEnv instead")
        factories = list_entries(env, num_envs)
        if not factories or not all(map(is_id_or_factory, factories)):
            raise TypeError("env must be an id, a factory or a list of these, since each worker makes its own envs")
        count = len(factories)
        check_num_envs(num_envs, count)
        options = options.with_lanes(count)
        self.num_workers = count if num_workers is None else num_workers
        self.min_ready, self.timeout, self.restart, self.start_method = min_ready, timeout, restart, start_method
        if self.num_workers > count:
            raise ValueError(f"num_workers must be at most the {count} envs, not {num_workers}; raise num_envs")
        if self.min_ready > self.num_workers:
            raise ValueError(f"min_ready must be at most the {self.num_workers} workers, not {self.min_ready}")
        self._fb_set_rate(self.rate)
        self.__acting_policy = policy  # That of the steps which are under way.

        # A spawned worker has not seen this process's calls to `gym.register`, so it is sent each id's spec.
        factories = [gym.registry.get(entry, entry) if isinstance(entry, str) else entry for entry in factories]
        env_seeds = seeded_generator(seed, Stream.WORKER_ENVS, options.first_env_id)
        process_seeds = seeded_generator(seed, Stream.WORKER_PROCESSES, options.first_env_id)
        self.__seeders = [env_seeds, process_seeds]
        pool = WorkerPool(factories, self.num_workers, options, start_method, self.timeout, process_seeds)
        try:
            workers = WorkerEnvs(pool, options, self.min_ready, restart, None if seed is None else env_seeds)
            workers.stepper = weakref.ref(self)
            self._fb_use(workers, WorkerEnvSaver(workers))
        except BaseException:
            pool.close()
            raise

    num_workers = Setting(check_int, fixed=True)
    min_ready = Setting(check_int, fixed=True)
    timeout = Setting(or_none(lambda name, seconds: check_float(name, seconds, 1e-3)), fixed=True)
    restart = Setting(check_bool, fixed=True)
    start_method = Setting(or_none(_check_start_method), fixed=True)

    @property
    def restarts(self) -> int:
        """How many workers `restart` has replaced."""
        return self._fb_backend.restarts

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        worker.refuse("an AsyncStepper's processes")

    def _fb_set_rate(self, rate: float | None) -> None:
        if rate is not None and self.min_ready < self.num_workers:
            raise ValueError(f"rate needs all workers to step together; pass min_ready={self.num_workers}")
        super()._fb_set_rate(rate)

    def _fb_step(self, run: Run, lanes: Lanes) -> StepColumns | None:
        """Steps the idle lanes. If there are none, it only collects the steps that are under way.

        So it does after the policy has been replaced, since the new one's extras may differ.
        """
        workers, old_policy_is_acting = self._fb_backend, False
        if self.policy is not self.__acting_policy:
            self.__acting_policy, old_policy_is_acting = self.policy, workers.busy
        if not old_policy_is_acting and (lanes is None or len(lanes)):
            return super()._fb_step(run, lanes)
        timers.within("wait", workers.wait, self.num_workers if old_policy_is_acting else 1)
        return workers.collect()

    def get_state(self) -> State:
        return super().get_state() | {"seeders": [rng.bit_generator.state for rng in self.__seeders]}

    def reset(self, initial_state: State | None = None) -> None:
        """Begins new episodes after a break, and replaces the workers that have died or passed the timeout."""
        super().reset(initial_state)
        self._fb_backend.fault = None
        if initial_state:
            for rng, state in zip(self.__seeders, initial_state["seeders"]):
                rng.bit_generator.state = state


# How the envs in an AsyncStepper's workers are saved and restored.


class WorkerEnvSaver(EnvSaver):
    """Saves the statistics of the envs' normalisers, which the workers write to shared memory at every step.

    So a save never waits for a worker, and works when one is stuck or dead.
    """

    def __init__(self, workers: WorkerEnvs) -> None:
        super().__init__(())
        self.env_names, self.scoring = workers.env_names, workers.scoring
        self._workers = workers
        self._normalisers = [report.class_names for report in workers.normalisers]  # For each lane.
        self.out_of_reach = sorted({name for report in workers.normalisers for name in report.unsaved})

    def lasting_state(self) -> State:
        saved_envs = super().lasting_state()
        if any(self._normalisers):
            saved_envs |= {"normalisers": self._normalisers, "statistics": self._workers.statistics.copy()}
        return saved_envs

    def require_fit(self, state: State) -> None:
        saved_envs = state["envs"]
        saved = saved_envs.get("normalisers")
        if saved and (saved != self._normalisers or saved_envs["statistics"].shape != self._workers.statistics.shape):
            raise ValueError(
                f"the state has the statistics of {_distinct(saved)}, which do not fit the envs here, whose "
                f"normalisers are {_distinct(self._normalisers)}; wrap the envs as they were when it was saved"
            )

    def load_lasting_state(self, saved_envs: State) -> None:
        if "statistics" in saved_envs:
            self._workers.statistics[:] = saved_envs["statistics"]
        elif any(self._normalisers):
            warnings.warn(
                f"the state has no statistics for {_distinct(self._normalisers)}, which therefore begin anew. It was "
                "saved without those wrappers, or in version 1 of the format",
                stacklevel=2,
            )


def _distinct(names_by_lane: list[list[str]]) -> list[str]:
    return sorted({name for names in names_by_lane for name in names})
