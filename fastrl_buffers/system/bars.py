"""The progress bar that all of the package shows."""

import os
import threading
from types import TracebackType

from tqdm import tqdm


class Bar(tqdm):
    """A bar that an exception takes off the screen."""

    monitor_interval = 0  # No thread is left behind.

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if kind is not None:
            self.leave = False
        self.close()


def _give_bars_a_lock() -> None:
    """tqdm's own lock is shared with forks, so one that is killed while it holds that would stop all other writers."""
    Bar.set_lock(threading.RLock())


_give_bars_a_lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_give_bars_a_lock)
