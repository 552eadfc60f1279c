"""Envs in worker processes, as lanes of one `RowBuilder`. A step's rows are those of the workers that have answered."""

import os
import warnings
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor, from_numpy

from ...core.layout import Key, to_tensordict
from ..backends.single import common_spaces
from ..resume.env_state import NormaliserReport
from ..row_builder import Item, Lanes, Options, RowBuilder
from ..spaces import rewards
from .pool import Worker, WorkerPool
from .shared_memory import Plan, empty_block, map_block, size_of

_MOST_FAILURES = 3  # A worker is restarted this often without a step between.


class WorkerEnvs:
    """`seeds` gives those of workers that take the place of lost ones. Without `revive`, a loss is a `fault`."""

    owner: Any = None  # The stepper, which another thread may halt.

    def __init__(
        self, crew: WorkerPool, options: Options, min_ready: int, revive: bool, seeds: np.random.Generator | None
    ) -> None:
        self.crew, self._min_ready, self._seeds, self._revive = crew, min_ready, seeds, False
        self.fault: Exception | None = None
        self.restarts, self._failures = 0, [0] * len(crew.workers)
        self._steps: dict[int, Any] = {}  # The answers to steps that are not yet recorded, by worker.
        self._sent: dict[int, list[int]] = {}  # The lanes of each worker's newest step.
        self._spaces: dict[int, Any] = {}
        self._reports: dict[int, list[NormaliserReport]] = {}
        self._plan: Plan = []
        self._block = empty_block()
        self.wait(len(crew.workers))
        each = [pair for i in sorted(self._spaces) for pair in self._spaces[i]]
        self.ledger = ledger = RowBuilder(len(each), common_spaces(each), options)
        self._revive = revive
        self._fresh = np.zeros(ledger.count, np.bool_)  # Waiting lanes whose next episode is in the block.
        self._action = [np.zeros((ledger.count, *leaf.shape), leaf.dtype) for leaf in ledger.actions.leaves]
        self._extras: dict[Key, Tensor] = {}  # With `_action`, that of the steps under way.
        self.normalisers = [report for i in sorted(self._reports) for report in self._reports[i]]
        width = max(len(report.statistics) for report in self.normalisers)
        self._share([[((ledger.count, width), np.dtype(np.float64))] * 2])
        for row, report in zip(self.statistics, self.normalisers):
            row[: len(report.statistics)] = report.statistics

    @property
    def statistics(self) -> np.ndarray:
        """Those of each lane's normalisers, as of its newest row. Its env is given them whenever all are reset."""
        return self._block.statistics[1]

    @property
    def busy(self) -> bool:
        return any(worker.owed for worker in self.crew.workers)

    def restart(self, seed: int | None) -> None:
        if self.fault is not None:
            raise self.fault.with_traceback(None)
        self._steps.clear()
        self._sent.clear()
        self._fresh[:] = False
        for worker in self.crew.workers:
            if worker.torn:
                self._replace(worker, seed)
            else:
                worker.tell("reset", None if seed is None else seed + worker.lanes.start)
        self.wait(len(self.crew.workers))
        if len(self._plan) == 1:  # Only a reset shows the shapes of the views.
            ledger = self.ledger
            action = [((ledger.count, *leaf.shape), leaf.space.dtype) for leaf in ledger.actions.leaves]
            seen = [(leaf.shape, leaf.dtype) for leaf in ledger.seen]
            self._share([*self._plan, action, seen, seen])

    def _share(self, plan: Plan) -> None:
        os.ftruncate(self.crew.memory.fileno(), size_of(plan))
        self._block = map_block(self.crew.memory.fileno(), plan)
        for worker in self.crew.workers:
            worker.tell("map", plan)
        self._plan = plan

    def _replace(self, worker: Worker, seed: int | None = None) -> None:
        worker = self.crew.replace(worker)
        worker.tell("map", self._plan)
        if seed is None and self._seeds is not None:
            seed = int(self._seeds.integers(2**30))
        worker.tell("reset", None if seed is None else seed + worker.lanes.start)

    def wait(self, least: int) -> None:
        """Blocks until `least` workers have answered, or all that owe an answer."""
        while least > 0 and self.busy:
            if self.owner is not None and self.owner._fb_halted:
                raise RuntimeError("this AsyncStepper is being closed")
            for worker, kind, result in self.crew.hear():
                least -= kind != "lost"
                if kind == "step":
                    self._steps[worker.number], self._failures[worker.number] = result, 0
                elif kind == "reset":
                    self.ledger.begin(np.arange(worker.lanes.start, worker.lanes.stop), result)
                elif kind == "spaces":
                    self._spaces[worker.number], self._reports[worker.number] = result[0].fn, result[1]
                else:
                    self._lost(worker, result)

    def _lost(self, worker: Worker, error: Exception) -> None:
        self._failures[worker.number] += 1
        if not worker.started and not self._spaces.get(worker.number):
            error.add_note('If it was spawned from a script, put the script\'s work under `if __name__ == "__main__":`')
            raise error
        if not self._revive or self._failures[worker.number] > _MOST_FAILURES:
            remedy = f"{_MOST_FAILURES} restarts did not help" if self._revive else "call reset(), or pass restart=True"
            self.fault, self._failures[worker.number] = type(error)(f"{error}; {remedy}"), 0
            raise self.fault
        self._steps.pop(worker.number, None)
        self._sent.pop(worker.number, None)
        self.ledger.waiting[worker.lanes], self._fresh[worker.lanes] = True, False
        self.restarts += 1
        self._replace(worker)
        warnings.warn(f"{error}; it is restarted, and its lanes have a break", stacklevel=2)

    def ready(self) -> Lanes:
        ledger = self.ledger
        lanes = self._fresh.nonzero()[0]
        if len(lanes) and (not ledger.options.sync_reset or len(lanes) == ledger.count):
            ledger.begin(lanes, [leaf[lanes] for leaf in self._block.first])
            self._fresh[:] = False
        idle = ~ledger.waiting
        for number in self._sent:
            idle[self.crew.workers[number].lanes] = False
        lanes = idle.nonzero()[0]
        return None if len(lanes) == ledger.count else lanes

    def step(self, action: list[np.ndarray], lanes: Lanes) -> None:
        for shared, leaf in zip(self._block.action, action):
            shared[slice(None) if lanes is None else lanes] = leaf
        chosen = range(self.ledger.count) if lanes is None else set(lanes.tolist())
        for worker in self.crew.workers:
            start, stop = worker.lanes.start, worker.lanes.stop
            if own := [lane for lane in range(start, stop) if lane in chosen]:
                self._sent[worker.number] = own
                among_own = None if len(own) == stop - start else [lane - start for lane in own]
                worker.tell("step", (among_own, bool(self.ledger.info_watch.missing)))
        self.wait(self._min_ready)

    def record(self, action: list[Any], result: None, extras: dict[Key, Tensor], lanes: Lanes) -> Item:
        if lanes is None and len(self._steps) == len(self.crew.workers):
            return self._rows(action, extras, None)
        lanes = np.arange(self.ledger.count) if lanes is None else lanes
        if _fields(extras) != _fields(self._extras):
            if sum(map(len, self._sent.values())) > len(lanes):
                raise ValueError(
                    f"policy gave the extras {_fields(extras)} after {_fields(self._extras)}; keep them alike"
                )
            self._extras = {key: leaf.new_empty((self.ledger.count, *leaf.shape[1:])) for key, leaf in extras.items()}
        for held, leaf in zip(self._action, action):
            held[lanes] = leaf
        for key, extra in extras.items():
            self._extras[key] = self._extras[key].index_put((from_numpy(lanes),), extra)
        return self.collect()

    def collect(self) -> Item:
        """The rows of the steps that have been answered."""
        lanes = np.array([lane for number in sorted(self._steps) for lane in self._sent[number]], np.int64)
        if not len(lanes):
            return to_tensordict({}, (0,))
        extras = {key: leaf[from_numpy(lanes)] for key, leaf in self._extras.items()}
        return self._rows([leaf[lanes] for leaf in self._action], extras, lanes)

    def _rows(self, action: list[np.ndarray], extras: dict[Key, Tensor], lanes: Lanes) -> Item:
        ledger, numbers = self.ledger, sorted(self._steps)
        *scalars, info, executed, names = zip(*map(self._steps.pop, numbers))
        for number in numbers:
            del self._sent[number]
        if self.statistics.size:
            for number in numbers:
                own = self.crew.workers[number].lanes
                self.statistics[own] = self._block.statistics[0][own]
        reward, terminated, truncated = ([*chain(*lists)] for lists in scalars)
        if ledger.info_watch.missing:
            ledger.info_watch.see(set(chain(*names)), len(reward), any(terminated) or any(truncated))
        ledger.executed(action, [*chain(*executed)])
        chosen = slice(None) if lanes is None else lanes
        seen, flags = [leaf[chosen] for leaf in self._block.after], (np.array(terminated), np.array(truncated))
        columns = [np.concatenate(parts) for parts in zip(*info)]
        rows = ledger.record(action, seen, rewards(reward, len(reward)), *flags, columns, extras, lanes)
        self._fresh[chosen] = ledger.waiting[chosen]
        return rows

    def close(self) -> None:
        self._block = empty_block()._replace(statistics=[array.copy() for array in self._block.statistics])
        self.crew.close()
        self.ledger.info_watch.finish()


def _fields(extras: dict[Key, Tensor]) -> dict[Key, Any]:
    return {key: (leaf.dtype, *leaf.shape[1:]) for key, leaf in extras.items()}
