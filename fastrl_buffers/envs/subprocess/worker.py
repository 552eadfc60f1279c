"""The code that runs in a worker process.

Messages are plain tuples, which are the quickest to pickle. A command is `(name, argument, whether to time it)`, and
an answer is `(name, result, the worker's timers or None)`:

    name      argument                                     result
    "spaces"  none, since it is sent unasked at the start  each env's spaces, NormaliserReport and EnvNames; a Scoring
    "map"     the Plan of the shared memory                no answer is sent
    "reset"   the seed, and each lane's options            the observation
    "begin"   some lanes, and each one's options           None; their first observation goes to shared memory
    "step"    the arguments of `_step`                     what `_step` returns

A worker that meets an exception answers `("error", the exception, its traceback)`.
"""

import math
import mmap
import multiprocessing
import os
import pickle
import random
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from types import FrameType
from typing import IO, Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import CloudpickleWrapper

from ...core import timers
from ..backends.single import SingleEnvs, infos_of, spaces_of
from ..info import names_in
from ..make import make_envs
from ..options import Options
from ..resume.env_names import names_of
from ..resume.env_state import Normalisers
from ..scoring import give_up_games, scoring_of

# The arrays that a stepper shares with its workers. Their memory has no name, so it ends with the last process.


# For each field of `SharedArrays` in turn, the shapes and dtypes of its arrays. The last fields may be left out.
Plan = list[list[tuple[tuple[int, ...], np.dtype]]]
AFTER_STEP = 0  # In `SharedArrays.statistics`, those that a worker writes after each step.
FOR_RESET = 1  # Those that a worker reads at a reset. Only the parent writes them.
_ALIGNMENT = 64  # Bytes.
Begun = (
    tuple[np.ndarray, list[np.ndarray]] | None
)  # Lanes of a worker that were reset, and any ragged leaves of theirs.


class SharedArrays(NamedTuple):
    """Arrays with a row for each lane. A row belongs to the lane's worker from a command until its answer.

    The statistics come first, so that they can be shared before a reset has shown the shapes of the observations.
    """

    statistics: list[np.ndarray]  # Those of the envs' normalisers, in two arrays: AFTER_STEP and FOR_RESET.
    action: list[np.ndarray]
    next_obs: list[np.ndarray]  # The observation after the step.
    first_obs: list[np.ndarray]  # Where the step ended an episode, the observation after the reset.


def entries_in(arrays: list[np.ndarray], lanes: Any = slice(None)) -> list[np.ndarray]:
    """Returns the lanes' rows of the ragged leaves. Each process has its own array of those, so they must be sent."""
    return [array[lanes] for array in arrays if array.dtype.hasobject]


def put_entries(arrays: list[np.ndarray], lanes: Any, entries: list[np.ndarray]) -> None:
    for array, rows in zip((array for array in arrays if array.dtype.hasobject), entries):
        array[lanes] = rows


def no_arrays() -> SharedArrays:
    return SharedArrays([], [], [], [])


def open_memory() -> IO[bytes]:
    """Opens an empty file that has no name, in RAM if the system allows."""
    return open(os.memfd_create("fastrl_buffers"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def size_of(plan: Plan) -> int:
    return sum(_padded_size(shape, dtype) for field in plan for shape, dtype in field)


def map_arrays(descriptor: int, plan: Plan, lanes: slice = slice(None)) -> SharedArrays:
    """Maps the file, and returns these lanes' rows of the arrays in it."""
    memory = mmap.mmap(descriptor, size_of(plan))
    shared = no_arrays()
    offset = 0
    for arrays, field in zip(shared, plan):
        for shape, dtype in field:
            arrays.append(
                (np.zeros(shape, dtype) if dtype.hasobject else np.ndarray(shape, dtype, memory, offset))[lanes]
            )
            offset += _padded_size(shape, dtype)
    return shared


def _padded_size(shape: Sequence[int], dtype: np.dtype) -> int:
    return (math.prod(shape) * dtype.itemsize // _ALIGNMENT + 1) * _ALIGNMENT


# The worker


GRACE = 5.0  # The seconds that a worker has for closing its envs.


def serve(
    connection: Connection, memory: Connection, factories: Any, options: Options, lanes: slice, seed: int
) -> None:
    """Makes the envs of these lanes, and answers commands until the worker is terminated or the parent is gone.

    `memory` stands for the file of the shared arrays. `factories` is a list, or stands for a file with its pickle.
    """
    _set_up_process(seed)
    with suppress(EOFError, ConnectionError), ExitStack() as cleanup:
        try:
            if isinstance(factories, Connection):
                with factories, open(factories.fileno(), "rb", closefd=False) as recipe:
                    factories = pickle.load(recipe).fn
            envs = SingleEnvs(make_envs(factories, cleanup, options.render, _as_single_env), options)
            normalisers = [Normalisers(env) for env in envs.envs]
            spaces = _by_value([spaces_of(env) for env in envs.envs])
            reports = [env_normalisers.report() for env_normalisers in normalisers]
            answer = pickle.dumps(("spaces", (spaces, reports, names_of(envs.envs), scoring_of(envs.envs)), None))
        except Exception as error:
            connection.send_bytes(_error_answer(error))
            return
        cleanup.callback(signal.signal, signal.SIGTERM, signal.SIG_IGN)  # So that nothing cuts the closing short.
        shared = no_arrays()
        while True:
            connection.send_bytes(answer)
            command, argument, is_timed = pickle.loads(connection.recv_bytes())
            while command == "map":
                shared = map_arrays(memory.fileno(), argument, lanes)
                command, argument, is_timed = pickle.loads(connection.recv_bytes())
            clock = timers.Timers().start() if is_timed else None
            try:
                result: Any = None
                if command == "step":
                    result = _step(envs, normalisers, shared, *argument)
                elif command == "begin":
                    result = _begin(envs, shared, *argument)
                else:
                    result = _reset(envs, normalisers, shared, *argument)
                answer = pickle.dumps((command, result, clock.to_dict() if clock else None))
            except Exception as error:
                answer = _error_answer(error)
            if clock:
                clock.stop()


def _set_up_process(seed: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.setpgid(0, 0)  # So that the processes of its envs can be stopped with it.
    signal.signal(signal.SIGTERM, _exit_on_signal)
    multiprocessing.current_process().daemon = False  # An env may start processes of its own.
    threading.Thread(target=_watch_parent, daemon=True).start()
    torch.set_num_threads(1)
    for seed_globally in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed_globally(seed)  # Or all forks would draw the same numbers.
    timers.running = None


def _reset(
    envs: SingleEnvs, normalisers: list[Normalisers], shared: SharedArrays, seed: int | None, options: list[Any]
) -> list[np.ndarray]:
    for env_normalisers, row in zip(normalisers, shared.statistics[FOR_RESET]):
        env_normalisers.read(row)
    give_up_games(envs.envs)
    return envs.reset(np.arange(len(envs.envs)), seed, options)


def _begin(envs: SingleEnvs, shared: SharedArrays, lanes: np.ndarray, options: list[Any] | None = None) -> Begun:
    for array, leaf in zip(shared.first_obs, envs.tracker.copy_obs(envs.reset(lanes, None, options))):
        array[lanes] = leaf
    entries = entries_in(shared.first_obs, lanes)
    return (lanes, entries) if entries else None


def _step(
    envs: SingleEnvs,
    normalisers: list[Normalisers],
    shared: SharedArrays,
    chosen: list[int] | None,
    list_names: bool,
    resets: bool,
    action_entries: list[np.ndarray],
) -> tuple[Any, ...]:
    """Steps the chosen envs, or all if None. If it `resets` those that end, that saves the parent a round trip.

    Observations go to shared memory. It returns the rewards, the two flags, the columns from info, each lane's entry
    for `action_from_info`, the names in the infos, and then the ragged leaves after the step and after any reset.
    """
    lanes = None if chosen is None else np.array(chosen)
    rows = slice(None) if lanes is None else lanes
    if action_entries:
        put_entries(shared.action, rows, action_entries)
    with timers.timed("env.step"):
        results = envs.step([leaf[rows].copy() for leaf in shared.action], lanes)
    step = envs.stack(results, [], {}, lanes)  # The parent has the actions and extras.
    executed_actions = envs.executed_actions(results)
    names = names_in(infos_of(results)) if list_names else ()
    for array, leaf in zip(shared.next_obs, envs.tracker.copy_obs(step.next_obs)):
        array[rows] = leaf
    terminated, truncated = np.asarray(step.terminated).tolist(), np.asarray(step.truncated).tolist()
    begun = None
    if resets and (any(terminated) or any(truncated)):
        begun = _begin(envs, shared, np.arange(len(envs.envs))[rows][np.logical_or(terminated, truncated)])
    if shared.statistics[AFTER_STEP].size:
        for env_normalisers, row in zip(normalisers, shared.statistics[AFTER_STEP]):
            env_normalisers.write(row)
    columns = np.asarray(step.reward).tolist(), terminated, truncated, step.info, executed_actions, names
    return columns, entries_in(shared.next_obs, rows), begun


def _as_single_env(env: Any) -> gym.Env[Any, Any]:
    if not isinstance(env, gym.Env):
        raise TypeError(f"env must make a single gymnasium env, but gave {type(env).__name__}")
    return env


def _by_value(value: Any) -> CloudpickleWrapper:
    """Wraps a value so that it pickles even if its class is from a notebook. It arrives as the wrapper's `fn`."""
    return CloudpickleWrapper(value)


def _error_answer(error: Exception) -> bytes:
    """Pickles the answer for an exception. One that does not survive pickling is sent as a RuntimeError."""
    text = "".join(traceback.format_exception(error))
    try:
        message = pickle.dumps(("error", _by_value(error), text))
        pickle.loads(message)
    except Exception:
        message = pickle.dumps(("error", _by_value(RuntimeError(f"{type(error).__name__}: {error}")), text))
    return message


def _exit_on_signal(number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise SystemExit(128 + number)


def _watch_parent() -> None:
    """Ends this worker when the parent is gone.

    The parent's sentinel stays open while any of its forks lives, so its process id is watched too.
    """
    parent = multiprocessing.parent_process()
    parent_pid = os.getppid()
    assert parent is not None
    while parent.is_alive() and os.getppid() == parent_pid:
        parent.join(1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(GRACE)
    os.killpg(0, signal.SIGKILL)
