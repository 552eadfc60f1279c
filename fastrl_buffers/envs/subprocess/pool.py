"""WorkerPool: starts the worker processes, exchanges messages with them, watches them and stops them."""

import math
import multiprocessing
import os
import pickle
import select
import signal
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from time import monotonic
from typing import IO, Any

import numpy as np
from gymnasium.vector.utils import CloudpickleWrapper

from ...core import timers
from ...core.private_apis import finalizer
from ..options import Options
from .worker import GRACE, open_memory, serve

_STARTUP = 120.0  # Seconds beyond the timeout, in which a worker imports its modules and makes its envs.


class Worker:
    """The parent's handle on one worker process. `worker.py` lists the commands and their answers."""

    def __init__(self, number: int, lanes: slice, process: Any, connection: Connection) -> None:
        self.number = number
        self.lanes = lanes
        self.process = process
        self.connection = connection
        self.pending = 1  # How many answers it has yet to give. The first one reports its spaces.
        self.timeout_start = monotonic() + _STARTUP
        self.started = False  # Whether its first answer has come.
        # True while it starts and while a message is under way, so that it stays True if Ctrl-C cuts those short.
        self.needs_restart = True

    def send(self, command: str, argument: Any) -> None:
        message = pickle.dumps((command, argument, timers.running is not None))
        self.needs_restart = True
        with suppress(ConnectionError):  # `WorkerPool.poll` finds that it has died.
            self.connection.send_bytes(message)
        if not self.pending:
            self.timeout_start = monotonic()
        if command != "map":
            self.pending += 1
        self.needs_restart = command == "map" and not self.started  # A new worker still needs its first "reset".


class WorkerPool:
    """Deals the envs out among `num_workers` processes. It closes by itself at exit, or when it is collected."""

    def __init__(
        self,
        factories: Sequence[Any],
        num_workers: int,
        options: Options,
        start_method: str | None,
        timeout: float | None,
        rng: np.random.Generator,
    ) -> None:
        self._factories = factories
        self._options = options._replace(device=None)
        self._rng = rng  # It seeds the workers' global generators.
        self._context: Any = multiprocessing.get_context(start_method)
        self._timeout = timeout or math.inf
        self._next_health_check = 0.0
        self._poller = select.poll()
        self._by_descriptor: dict[int, Worker] = {}
        self.memory = open_memory()
        self.workers: list[Worker] = []
        self.close = finalizer(self, _shut_down, self.workers, self.memory)
        try:
            for i in range(num_workers):
                self._start(i, slice(i * len(factories) // num_workers, (i + 1) * len(factories) // num_workers))
        except BaseException:
            self.close()
            raise

    def _start(self, number: int, lanes: slice) -> Worker:
        parent_end, worker_end = self._context.Pipe()
        # Whatever is large goes by a file that the worker inherits. To send it would wait until the worker had started.
        with worker_end, open_memory() as recipe, _handle_of(recipe) as recipe_end, _handle_of(self.memory) as memory:
            factories: Any = self._factories[lanes]
            if self._context.get_start_method() != "fork":
                _write_factories(factories, recipe)
                factories = recipe_end
            arguments = worker_end, memory, factories, self._options, lanes, int(self._rng.integers(2**32))
            process = self._context.Process(target=serve, args=arguments, name=f"AsyncStepper-{number}", daemon=True)
            worker = Worker(number, lanes, process, parent_end)
            self.workers[number : number + 1] = [worker]  # Appends it, or replaces the worker of that number.
            process.start()
        self._by_descriptor[parent_end.fileno()] = worker
        self._poller.register(parent_end, select.POLLIN)
        return worker

    def _stop(self, worker: Worker) -> None:
        worker.needs_restart = True
        if not worker.connection.closed and worker.connection.fileno() in self._by_descriptor:
            del self._by_descriptor[worker.connection.fileno()]
            self._poller.unregister(worker.connection)
        _stop_processes([worker], grace=1.0)

    def replace(self, worker: Worker) -> Worker:
        """Stops the worker, and starts a new one for its lanes."""
        self._stop(worker)
        return self._start(worker.number, worker.lanes)

    def poll(self) -> Iterator[tuple[Worker, str, Any]]:
        """Waits for up to a second, and yields `(worker, name, result)` for each answer to a worker's newest command.

        For a worker that has died or passed the timeout, the name is "died", and the result is an error to raise.
        An exception from an env is raised here.
        """
        for descriptor, _ in self._poller.poll(max(0.0, self._next_health_check - monotonic()) * 1000):
            worker = self._by_descriptor[descriptor]
            worker.needs_restart = True
            try:
                name, result, details = pickle.loads(worker.connection.recv_bytes())
            except (EOFError, OSError):
                yield worker, "died", self._on_death(worker)
                continue
            is_first_answer = not worker.started
            worker.started = True
            worker.pending -= 1
            worker.timeout_start = monotonic()
            worker.needs_restart = is_first_answer and name == "error"
            if name == "error" and (is_first_answer or not worker.pending):
                error = result.fn
                error.add_note(f"It was raised in {self._describe(worker)}:\n{details}")
                raise error
            if not worker.pending:
                if details and timers.running is not None:
                    timers.running.add_worker(details)
                yield worker, name, result
        now = monotonic()
        if now >= self._next_health_check:
            self._next_health_check = now + min(1.0, self._timeout / 4)
            yield from self._check_health(now)

    def _check_health(self, now: float) -> Iterator[tuple[Worker, str, Exception]]:
        """Finds the workers that have passed the timeout, or have died while a process of theirs holds their pipe."""
        for worker in self.workers:
            is_dead = not worker.process.is_alive()
            is_late = worker.pending and now - worker.timeout_start > self._timeout
            if (is_dead or is_late) and not worker.connection.poll():
                yield worker, "died", self._on_death(worker) if is_dead else self._on_timeout(worker)

    def _on_death(self, worker: Worker) -> RuntimeError:
        """Cleans up after a worker that has died, and returns the error that says how."""
        worker.process.join(1)
        self._stop(worker)
        code = worker.process.exitcode
        cause = f"by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with exit code {code}"
        return RuntimeError(f"{self._describe(worker)} died {cause}")

    def _on_timeout(self, worker: Worker) -> TimeoutError:
        """Stops a worker that has passed the timeout, and returns the error that says so."""
        self._stop(worker)
        return TimeoutError(f"{self._describe(worker)} gave no answer within timeout={self._timeout:g} s")

    def _describe(self, worker: Worker) -> str:
        first = self._options.first_env_id + worker.lanes.start
        last = self._options.first_env_id + worker.lanes.stop - 1
        env_ids = f"{first} to {last}" if last > first else f"{first}"
        return f"worker {worker.number} (env_id {env_ids}, pid {worker.process.pid})"


def _handle_of(file: IO[bytes]) -> Connection:
    """Returns the file in the one form that every start method hands to a new process."""
    return Connection(os.dup(file.fileno()))


def _write_factories(factories: Any, file: IO[bytes]) -> None:
    try:
        pickle.dump(CloudpickleWrapper(factories), file)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(f"env cannot be sent to a worker ({error}); make that object inside the factory") from error
    file.seek(0)


def _stop_processes(workers: Sequence[Worker], grace: float) -> None:
    """Gives the workers `grace` seconds to exit, and then kills them and the processes that their envs started."""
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


def _shut_down(workers: list[Worker], memory: IO[bytes]) -> None:
    with memory:
        _stop_processes(workers, GRACE)
    while workers:
        workers.pop().process.close()
