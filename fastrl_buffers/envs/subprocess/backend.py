"""The backend for envs in worker processes. A step's rows are those of the workers that have answered."""

import os
import warnings
import weakref
from itertools import chain
from typing import Any

import numpy as np

from ...core.leaves import Key, as_tensors
from ...core.pipe import Pipe
from ..backends.base import Backend, PendingActions, common_spaces
from ..info import overwrite_actions
from ..lanes import Lanes
from ..options import Options
from ..resume.env_names import EnvNames
from ..resume.env_state import NormaliserReport
from ..row_schema import Extras, RowSchema, Spaces
from ..scoring import Scoring, combined
from ..spaces import reward_array
from ..writer import StepColumns
from .pool import Worker, WorkerPool
from .worker import AFTER_STEP, FOR_RESET, Begun, Plan, entries_in, map_arrays, no_arrays, put_entries, size_of

_MOST_RESTARTS = 3  # A worker is replaced at most this often without a step between.


class WorkerEnvs(Backend):
    """Sends actions to the idle workers of a pool, and reads the answers that have come.

    Args:
        min_ready: How many answers a step waits for.
        restart: Whether a worker that dies is replaced. If not, its death is an error until `fault` is cleared.
        seeds: Gives the envs' seeds in a worker that replaces another. With None they get no seed.
    """

    stepper: weakref.ref[Pipe] | None = None  # A wait ends with an error when another thread halts this stepper.

    def __init__(
        self, pool: WorkerPool, options: Options, min_ready: int, restart: bool, seeds: np.random.Generator | None
    ) -> None:
        self.pool = pool
        self.fault: Exception | None = None
        self.restarts = 0
        self._min_ready = min_ready
        self._seeds = seeds
        self._plan: Plan = []
        self._shared = no_arrays()

        # These six are indexed by the worker's number.
        self._deaths = [0] * len(pool.workers)  # Since its last step.
        self._stepping: dict[int, list[int]] = {}  # The lanes of its step that is not yet recorded.
        self._answers: dict[int, tuple[Any, ...]] = {}  # Its answer to that step, once that has come.
        self._spaces: dict[int, list[Spaces]] = {}
        self._reports: dict[int, list[NormaliserReport]] = {}
        self._names: dict[int, list[EnvNames]] = {}
        self.scoring = Scoring()

        self._replaces_workers = False  # Without the spaces, there is nothing to restart.
        self.wait(len(pool.workers))
        spaces = [env_spaces for number in sorted(self._spaces) for env_spaces in self._spaces[number]]
        schema = RowSchema(len(spaces), common_spaces(spaces), options)
        super().__init__(schema)
        self._replaces_workers = restart

        self._has_first_obs = np.zeros(schema.num_lanes, np.bool_)  # Waiting lanes whose env is reset, or ready to be.
        self._under_way = PendingActions(schema)

        self.env_names = [names for worker_names in self._names.values() for names in worker_names]
        self.normalisers = [report for number in sorted(self._reports) for report in self._reports[number]]
        width = max(len(report.statistics) for report in self.normalisers)
        statistics = ((schema.num_lanes, width), np.dtype(np.float64))
        self._share([[statistics, statistics]])
        for row, report in zip(self.statistics, self.normalisers):
            row[: len(report.statistics)] = report.statistics

    @property
    def statistics(self) -> np.ndarray:
        """The statistics of each lane's normalisers as of its newest row. `reset_all` gives them to the envs."""
        return self._shared.statistics[FOR_RESET]

    @property
    def busy(self) -> bool:
        """Whether any worker has yet to answer."""
        return any(worker.pending for worker in self.pool.workers)

    # Resetting

    def reset_all(self, seed: int | None) -> None:
        if self.fault is not None:
            raise self.fault.with_traceback(None)
        self._answers.clear()
        self._stepping.clear()
        self._has_first_obs[:] = False
        for worker in self.pool.workers:
            if worker.needs_restart:
                self._replace(worker, seed)
            else:
                self._send_reset(worker, seed)
        self.wait(len(self.pool.workers))
        if len(self._plan) == 1:  # Only the statistics are shared, since it takes a reset to show the frames' shape.
            schema = self.schema
            action = [((schema.num_lanes, *leaf.shape), leaf.own_dtype) for leaf in schema.actions.leaves]
            obs = [(leaf.shape, leaf.dtype) for leaf in self.tracker.last_obs]
            self._share([*self._plan, action, obs, obs])

    def _share(self, plan: Plan) -> None:
        """Lays out the shared memory by the plan, here and in each worker."""
        os.ftruncate(self.pool.memory.fileno(), size_of(plan))
        self._shared = map_arrays(self.pool.memory.fileno(), plan)
        for worker in self.pool.workers:
            worker.send("map", plan)
        self._plan = plan

    def _replace(self, worker: Worker, seed: int | None = None) -> None:
        """Starts a new worker in this one's place, and has it reset its envs."""
        worker = self.pool.replace(worker)
        worker.send("map", self._plan)
        if seed is None and self._seeds is not None:
            seed = int(self._seeds.integers(2**30))
        self._send_reset(worker, seed)

    def _send_reset(self, worker: Worker, seed: int | None) -> None:
        options = self.options_for(np.arange(worker.lanes.start, worker.lanes.stop))
        worker.send("reset", (None if seed is None else seed + worker.lanes.start, options))

    def _reset_with_options(self, lanes: np.ndarray) -> None:
        """Has the workers reset these lanes, and waits for them. `reset_options` runs in this process."""
        asked = []
        for worker in self.pool.workers:
            own = lanes[(worker.lanes.start <= lanes) & (lanes < worker.lanes.stop)]
            if len(own):
                worker.send("begin", (own - worker.lanes.start, self.options_for(own)))
                asked.append(worker.number)
        while any(self.pool.workers[number].pending for number in asked):
            self.wait(1)

    # Waiting for answers

    def wait(self, count: int) -> None:
        """Blocks until `count` workers have answered, or all that have an answer pending."""
        while count > 0 and self.busy:
            stepper = self.stepper() if self.stepper else None
            if stepper is not None and stepper._fb_halted:
                raise RuntimeError("this AsyncStepper is being closed")
            for worker, name, result in self.pool.poll():
                if name == "died":
                    self._on_death(worker, result)
                    continue
                count -= 1
                if name == "step":
                    self._answers[worker.number], entries, begun = result
                    self._deaths[worker.number] = 0
                    if entries:
                        put_entries(self._shared.next_obs, self._stepping[worker.number], entries)
                        self._keep_first_entries(worker, begun)
                elif name == "begin":
                    self._keep_first_entries(worker, result)
                elif name == "reset":
                    self.tracker.begin(np.arange(worker.lanes.start, worker.lanes.stop), result)
                elif name == "spaces":
                    spaces, reports, self._names[worker.number], scoring = result
                    self.scoring = combined([self.scoring, scoring])
                    self._spaces[worker.number] = spaces.fn
                    self._reports[worker.number] = reports

    def _keep_first_entries(self, worker: Worker, begun: Begun) -> None:
        if begun is not None:
            put_entries(self._shared.first_obs, begun[0] + worker.lanes.start, begun[1])

    def _on_death(self, worker: Worker, error: Exception) -> None:
        """Replaces a worker that has died or passed the timeout, or else raises the error."""
        self._deaths[worker.number] += 1
        if not worker.started and not self._spaces.get(worker.number):
            error.add_note('If it was spawned from a script, put the script\'s work under `if __name__ == "__main__":`')
            raise error
        if not self._replaces_workers or self._deaths[worker.number] > _MOST_RESTARTS:
            if self._replaces_workers:
                remedy = f"{_MOST_RESTARTS} restarts did not help"
            else:
                remedy = "call reset(), or pass restart=True"
            self._deaths[worker.number] = 0
            self.fault = type(error)(f"{error}; {remedy}")
            raise self.fault
        self._answers.pop(worker.number, None)
        self._stepping.pop(worker.number, None)
        self.tracker.break_off(worker.lanes)
        self._has_first_obs[worker.lanes] = False
        self.restarts += 1
        self._replace(worker)
        warnings.warn(f"{error}; it is restarted, and its envs begin new episodes", stacklevel=2)

    # Stepping

    def prepare_step(self) -> Lanes:
        num_lanes = self.schema.num_lanes
        beginning = self._has_first_obs.nonzero()[0]
        if len(beginning) and (not self.schema.options.sync_reset or len(beginning) == num_lanes):
            if self.reset_options is not None:
                self._reset_with_options(beginning)
                beginning = beginning[self._has_first_obs[beginning]]  # A worker may have been replaced meanwhile.
            self.tracker.begin(beginning, [leaf[beginning] for leaf in self._shared.first_obs])
            self._has_first_obs[:] = False
        idle = ~self.tracker.waiting
        for number in self._stepping:
            idle[self.pool.workers[number].lanes] = False
        lanes = idle.nonzero()[0]
        return None if len(lanes) == num_lanes else lanes

    def step(self, action: list[np.ndarray], lanes: Lanes) -> None:
        for array, leaf in zip(self._shared.action, action):
            array[slice(None) if lanes is None else lanes] = leaf
        chosen = range(self.schema.num_lanes) if lanes is None else set(lanes.tolist())
        list_names = bool(self.info_watch.missing)
        for worker in self.pool.workers:
            start, stop = worker.lanes.start, worker.lanes.stop
            own_lanes = [lane for lane in range(start, stop) if lane in chosen]
            if own_lanes:
                self._stepping[worker.number] = own_lanes
                within_worker = None if len(own_lanes) == stop - start else [lane - start for lane in own_lanes]
                entries = entries_in(self._shared.action, own_lanes)
                worker.send("step", (within_worker, list_names, self.reset_options is None, entries))
        self.wait(self._min_ready)

    def read(self, result: None, action: list[np.ndarray], extras: Extras, lanes: Lanes) -> StepColumns | None:
        """Holds the action and extras until their workers answer, and returns the steps of all who have."""
        if lanes is None and len(self._answers) == len(self.pool.workers):  # In lockstep, nothing need be held.
            return self._read_answers(action, extras, None)
        if lanes is None:
            lanes = np.arange(self.schema.num_lanes)
        given, held = _dtypes_and_shapes(extras), _dtypes_and_shapes(self._under_way.extras)
        if given != held:
            earlier_steps_are_under_way = sum(map(len, self._stepping.values())) > len(lanes)
            if earlier_steps_are_under_way:
                raise ValueError(f"policy gave the extras {given} after {held}; keep them alike")
            self._under_way.extras = {}
        self._under_way.put(lanes, action, extras)
        return self.collect()

    def collect(self) -> StepColumns | None:
        """Returns the steps that have been answered."""
        lanes = np.array([lane for number in sorted(self._answers) for lane in self._stepping[number]], np.int64)
        return self._read_answers(*self._under_way.take(lanes), lanes) if len(lanes) else None

    def _read_answers(self, action: list[np.ndarray], extras: Extras, lanes: Lanes) -> StepColumns:
        """Uses up all answers, which are those of the `lanes`."""
        numbers = sorted(self._answers)
        # Each of these has one entry for each worker.
        rewards, terminations, truncations, columns, executed_actions, names = zip(*map(self._answers.pop, numbers))
        for number in numbers:
            del self._stepping[number]
        if self.statistics.size:
            for number in numbers:
                own_lanes = self.pool.workers[number].lanes
                self.statistics[own_lanes] = self._shared.statistics[AFTER_STEP][own_lanes]

        chosen = slice(None) if lanes is None else lanes
        reward = [*chain(*rewards)]
        step = StepColumns(
            lanes,
            action,
            extras,
            next_obs=[leaf[chosen] for leaf in self._shared.next_obs],
            reward=reward_array(reward, len(reward)),
            terminated=np.array([*chain(*terminations)]),
            truncated=np.array([*chain(*truncations)]),
            info=[np.concatenate(parts) for parts in zip(*columns)],
        )
        if self.info_watch.missing:
            self.info_watch.note_step(set(chain(*names)), len(reward), step.has_flag())
        overwrite_actions(self.schema, action, [*chain(*executed_actions)])
        self._has_first_obs[chosen] = np.logical_or(step.terminated, step.truncated)
        return step

    def close(self) -> None:
        # The shared memory is let go, and a save after the close finds copies of the statistics.
        self._shared = no_arrays()._replace(statistics=[array.copy() for array in self._shared.statistics])
        self.pool.close()


def _dtypes_and_shapes(extras: Extras) -> dict[Key, tuple[Any, ...]]:
    return {key: (leaf.dtype, *leaf.shape[1:]) for key, leaf in as_tensors(extras).items()}
