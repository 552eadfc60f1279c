"""Worker processes as the parent sees them: started, told, heard, watched and stopped."""

import math
import multiprocessing
import multiprocessing.util
import os
import pickle
import select
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.reduction import send_handle
from time import monotonic
from typing import IO, Any

import numpy as np
from gymnasium.vector.utils import CloudpickleWrapper

from ...core import timers
from ..row_builder import Options
from .shared_memory import open_memory
from .worker import GRACE, serve

_STARTUP = 120.0  # Seconds beyond the timeout, in which a worker imports its modules and makes its envs.


class Worker:
    def __init__(self, number: int, lanes: slice, process: Any, connection: Any) -> None:
        self.number, self.lanes, self.process, self.connection = number, lanes, process, connection
        self.owed = 1  # Answers. The first tells its spaces.
        self.since = monotonic() + _STARTUP  # When its timeout began to run.
        self.started = False
        self.torn = True  # An interrupt may have cut its start or a message in two.

    def tell(self, kind: str, argument: Any) -> None:
        message = pickle.dumps((kind, argument, timers.running is not None))
        self.torn = True
        with suppress(ConnectionError):  # `Crew.hear` finds that it has died.
            self.connection.send_bytes(message)
        if not self.owed:
            self.since = monotonic()
        self.owed += kind != "map"
        self.torn = kind == "map" and not self.started  # A new worker is whole once it has been told to reset.


class WorkerPool:
    def __init__(
        self,
        recipes: Sequence[Any],
        count: int,
        options: Options,
        start_method: str | None,
        timeout: float | None,
        rng: np.random.Generator,
    ) -> None:
        self._rng = rng  # For the workers' global generators.
        self._context: Any = multiprocessing.get_context(start_method)
        self._recipes, self._options = recipes, options._replace(device=None)
        self._timeout, self._patrol = timeout or math.inf, 0.0
        self._poll = select.poll()
        self._by_descriptor: dict[int, Worker] = {}
        self.memory = open_memory()
        self.workers: list[Worker] = []
        self.close = _finalizer(self, _dismiss, self.workers, self.memory)
        try:
            for i in range(count):
                self._start(i, slice(i * len(recipes) // count, (i + 1) * len(recipes) // count))
        except BaseException:
            self.close()
            raise

    def _start(self, number: int, lanes: slice) -> Worker:
        ours, theirs = self._context.Pipe()
        recipes: Any = self._recipes[lanes]
        arguments = theirs, CloudpickleWrapper(recipes), self._options, lanes, int(self._rng.integers(2**32))
        process = self._context.Process(target=serve, args=arguments, name=f"AsyncStepper-{number}", daemon=True)
        self.workers[number : number + 1] = [worker := Worker(number, lanes, process, ours)]
        with theirs:
            try:
                process.start()
            except (pickle.PicklingError, TypeError) as error:
                raise TypeError(
                    f"env cannot be sent to a worker ({error}); make that object inside the factory"
                ) from error
        with suppress(ConnectionError):
            send_handle(ours, self.memory.fileno(), process.pid)
        self._by_descriptor[ours.fileno()] = worker
        self._poll.register(ours, select.POLLIN)
        return worker

    def stop(self, worker: Worker) -> None:
        worker.torn = True
        if not worker.connection.closed and worker.connection.fileno() in self._by_descriptor:
            del self._by_descriptor[worker.connection.fileno()]
            self._poll.unregister(worker.connection)
        _stop([worker], 1.0)

    def replace(self, worker: Worker) -> Worker:
        self.stop(worker)
        return self._start(worker.number, worker.lanes)

    def name(self, worker: Worker) -> str:
        first, last = (self._options.first_env_id + lane for lane in (worker.lanes.start, worker.lanes.stop - 1))
        return (
            f"worker {worker.number} (env_id {first}{f' to {last}' if last > first else ''}, pid {worker.process.pid})"
        )

    def hear(self) -> Iterator[tuple[Worker, str, Any]]:
        """Blocks for up to a second. Yields each answer to a newest command, or "lost" and the error to raise."""
        for descriptor, _ in self._poll.poll(max(0.0, self._patrol - monotonic()) * 1000):
            worker = self._by_descriptor[descriptor]
            worker.torn = True
            try:
                kind, result, *more = pickle.loads(worker.connection.recv_bytes())
            except (EOFError, OSError):
                yield self._lose(worker, True)
                continue
            starting, worker.started = not worker.started, True
            worker.owed, worker.since, worker.torn = worker.owed - 1, monotonic(), starting and kind == "error"
            if kind == "error" and (starting or not worker.owed):
                result.fn.add_note(f"It was raised in {self.name(worker)}:\n{more[0]}")
                raise result.fn
            if not worker.owed:
                if more and more[0] and timers.running is not None:
                    timers.running._add_worker(more[0])
                yield worker, kind, result
        if (now := monotonic()) >= self._patrol:
            self._patrol = now + min(1.0, self._timeout / 4)
            for worker in self.workers:
                dead = not worker.process.is_alive()  # A process of its env may hold its connection open.
                if (dead or (worker.owed and now - worker.since > self._timeout)) and not worker.connection.poll():
                    yield self._lose(worker, dead)

    def _lose(self, worker: Worker, dead: bool) -> tuple[Worker, str, Exception]:
        if dead:
            worker.process.join(1)
        self.stop(worker)
        if not dead:
            return (
                worker,
                "lost",
                TimeoutError(f"{self.name(worker)} gave no answer within timeout={self._timeout:g} s"),
            )
        code = worker.process.exitcode
        cause = f"by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with exit code {code}"
        return worker, "lost", RuntimeError(f"{self.name(worker)} died {cause}")


def _finalizer(owner: object, function: Callable[..., None], *arguments: Any) -> Callable[[], None]:
    """Runs once: when called, when `owner` is collected, or at exit, and never in a fork.

    The one use of multiprocessing's undocumented `Finalize`. Unlike `atexit`, it is sure to run before
    multiprocessing waits without limit for its children.
    """
    return multiprocessing.util.Finalize(owner, function, arguments, exitpriority=10)


def _stop(workers: Sequence[Worker], grace: float) -> None:
    deadline = monotonic() + grace
    processes = [worker.process for worker in workers if worker.process.pid and not worker.connection.closed]
    try:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join(max(0.0, deadline - monotonic()))
    finally:
        for process in processes:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
        for worker in workers:
            worker.connection.close()


def _dismiss(workers: list[Worker], memory: IO[bytes]) -> None:
    with memory:
        _stop(workers, GRACE)
    while workers:
        workers.pop().process.close()
