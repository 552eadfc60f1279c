"""What runs in a worker process. Commands and answers are pickled tuples whose first entry names their kind."""

import multiprocessing
import os
import pickle
import random
import signal
import threading
import time
import traceback
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import CloudpickleWrapper

from ...core import timers
from ..backends.single import SingleEnvs, spaces_of
from ..info_warnings import names_in
from ..make import open_each
from ..resume.env_state import Normalisers
from ..row_builder import Options
from .shared_memory import Block, empty_block, map_block

GRACE = 5.0  # The seconds that a worker has for closing its envs.


def serve(connection: Connection, recipes: Any, options: Options, own: slice, seed: int) -> None:
    """Makes the envs of the lanes `own`, and answers commands until it is terminated or the parent is gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.setpgid(0, 0)  # So that the processes of its envs can be stopped with it.
    signal.signal(signal.SIGTERM, _leave)
    multiprocessing.current_process().daemon = False  # An env may start processes of its own.
    threading.Thread(target=_watch_parent, daemon=True).start()
    torch.set_num_threads(1)
    for seed_globally in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed_globally(seed)  # Or all forks would draw the same numbers.
    timers.running = None
    with suppress(EOFError, ConnectionError), ExitStack() as made:
        memory = recv_handle(connection)
        try:
            envs = SingleEnvs(open_each(recipes.fn, made, options.render, _check), options)
            normalisers = [Normalisers(env) for env in envs.envs]
            reports = [each.report() for each in normalisers]
            answer = pickle.dumps(("spaces", (_by_value([spaces_of(env) for env in envs.envs]), reports)))
        except Exception as error:
            connection.send_bytes(_failure(error))
            return
        made.callback(signal.signal, signal.SIGTERM, signal.SIG_IGN)  # Nothing is to cut the closing short.
        block = empty_block()
        while True:
            connection.send_bytes(answer)
            kind, argument, timing = pickle.loads(connection.recv_bytes())
            while kind == "map":
                block = map_block(memory, argument, own)
                kind, argument, timing = pickle.loads(connection.recv_bytes())
            clock = timers.Timers().start() if timing else None
            try:
                if kind == "step":
                    result = _step(envs, normalisers, block, *argument)
                else:
                    result = _reset(envs, normalisers, block, argument)
                answer = pickle.dumps((kind, result, clock and clock.to_dict()))
            except Exception as error:
                answer = _failure(error)
            if clock:
                clock.stop()


def _reset(envs: SingleEnvs, normalisers: list[Normalisers], block: Block, seed: int | None) -> Any:
    for each, row in zip(normalisers, block.statistics[1]):
        each.read(row)
    return envs.reset(np.arange(len(envs.envs)), seed)


def _step(
    envs: SingleEnvs, normalisers: list[Normalisers], block: Block, chosen: list[int] | None, tell_names: bool
) -> tuple[Any, ...]:
    """Steps the chosen envs or all, and resets those that end, which saves the parent a round."""
    lanes = None if chosen is None else np.array(chosen)
    rows = slice(None) if lanes is None else lanes
    with timers.timed("env.step"):
        results = envs.step([leaf[rows].copy() for leaf in block.action], lanes)
    seen, reward, terminated, truncated, info, executed, infos = envs.read(results, lanes)
    names = names_in(infos) if tell_names else ()
    for shared, leaf in zip(block.after, envs.ledger.store(seen)):
        shared[rows] = leaf
    terminated, truncated = terminated.tolist(), truncated.tolist()
    if any(terminated) or any(truncated):
        ended = np.arange(len(envs.envs))[rows][np.logical_or(terminated, truncated)]
        for shared, leaf in zip(block.first, envs.ledger.store(envs.reset(ended))):
            shared[ended] = leaf
    if block.statistics[0].size:
        for each, row in zip(normalisers, block.statistics[0]):
            each.write(row)
    return reward.tolist(), terminated, truncated, info, executed, names


def _check(env: Any) -> None:
    if not isinstance(env, gym.Env):
        raise TypeError(f"env must make a single gymnasium env, but gave {type(env).__name__}")


def _by_value(value: Any) -> CloudpickleWrapper:
    """Pickles also classes and functions from a notebook's cells."""
    return CloudpickleWrapper(value)


def _failure(error: Exception) -> bytes:
    text = "".join(traceback.format_exception(error))
    try:
        message = pickle.dumps(("error", _by_value(error), text))
        pickle.loads(message)
    except Exception:
        message = pickle.dumps(("error", _by_value(RuntimeError(f"{type(error).__name__}: {error}")), text))
    return message


def _leave(number: int, frame: Any) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise SystemExit(128 + number)


def _watch_parent() -> None:
    """The parent's sentinel stays open while any of its forks lives, so its process id is watched too."""
    parent, first = multiprocessing.parent_process(), os.getppid()
    assert parent is not None
    while parent.is_alive() and os.getppid() == first:
        parent.join(1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(GRACE)
    os.killpg(0, signal.SIGKILL)
