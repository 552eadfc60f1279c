"""How the users of a buffer in one process take turns: its threads, its signal handlers and its forks."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable

_FORK_PATIENCE = 60.0  # Seconds. A fork that has waited this long finds the buffer as a killed writer leaves it.


class ThreadLock:
    """`mutex` is held during each call to a buffer.

    A signal handler runs in the thread that it interrupts, and so gets past the mutex. It sees from `busy` that it
    has interrupted a call, and leaves its own changes in `deferred`, which that call makes when it is done.
    """

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self.busy = False
        self.deferred: deque[Callable[[], object]] = deque()
        _ALL[id(self)] = self

    def is_inside_a_call(self) -> bool:
        """Whether this thread is, as a signal handler may find."""
        if not (self.busy and self.mutex.acquire(blocking=False)):
            return False
        try:
            return self.busy
        finally:
            self.mutex.release()


_ALL: "weakref.WeakValueDictionary[int, ThreadLock]" = weakref.WeakValueDictionary()
_forking = threading.local()


def _before_fork() -> None:
    """Waits for the calls that are under way, whose threads the child will not have."""
    _forking.locks = [lock for reference in _ALL.valuerefs() if (lock := reference()) is not None]
    _forking.taken = []
    for lock in _forking.locks:
        if lock.mutex.acquire(timeout=_FORK_PATIENCE):
            _forking.taken.append(lock.mutex)


def _in_parent() -> None:
    for mutex in _forking.taken:
        mutex.release()
    _forking.locks = _forking.taken = []


def _in_child() -> None:
    for lock in _ALL.values():
        lock.mutex, lock.busy = threading.RLock(), False
    _forking.locks = _forking.taken = []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
