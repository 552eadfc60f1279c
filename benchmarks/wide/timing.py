"""The list of jobs, and how each is timed.

A job returns `(ours, peer)`, two functions that do the same work, and perhaps a clock. Times are CPU time.
"""

import contextlib
import multiprocessing
import time
from collections.abc import Callable
from functools import partial

import numpy as np

JOBS: dict[str, Callable[[], tuple]] = {}
SLOW: set[str] = set()  # These run only when they are named.
CLEANUP = contextlib.ExitStack()  # It is closed after each job.
ROUND_SECONDS, JOB_SECONDS = 0.008, 0.5


def job(*cases, slow=()):
    """Registers a function once for each case, which is an argument or a tuple of them."""

    def register(function):
        for case in [*cases, *slow]:
            arguments = case if isinstance(case, tuple) else (case,)
            name = "_".join([function.__name__, *map(str, arguments)])
            JOBS[name] = partial(function, *arguments)
            if case in slow:
                SLOW.add(name)
        return function

    return register


def measure(ours, peer, clock=time.process_time) -> tuple[float, float, float]:
    """Returns the median of the peer's time over ours, in interleaved rounds, and each side's median seconds a call."""

    def seconds(function, calls):
        start = clock()
        for _ in range(calls):
            function()
        return (clock() - start) / calls

    def usual_seconds(function):
        """The first calls may load kernels."""
        fewest = min(seconds(function, 1) for _ in range(3))
        return max(1e-7, fewest if fewest > 0.002 else min(seconds(function, 20) for _ in range(3)))

    usual = (1, 1) if clock is reported else (usual_seconds(ours), usual_seconds(peer))  # A process needs no warm-up.
    calls = [max(1, int(ROUND_SECONDS / each)) for each in usual]
    rounds = int(np.clip(JOB_SECONDS / np.dot(usual, calls), 3, 15))
    times = np.array([(seconds(ours, calls[0]), seconds(peer, calls[1])) for _ in range(rounds)])
    return np.median(times[:, 1] / times[:, 0]), *np.median(times, 0)


class _Reported:
    """A clock that child processes advance, by the CPU time that they report."""

    seconds = 0.0

    def __call__(self) -> float:
        return self.seconds


reported = _Reported()


def with_workers() -> float:
    """The CPU time of this process and its live children, on Linux."""
    clocks = [~child.pid << 3 | 2 for child in multiprocessing.active_children()]
    return time.process_time() + sum(map(time.clock_gettime, clocks))
