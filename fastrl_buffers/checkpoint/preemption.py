"""Holds a signal such as SIGTERM back until the run has been saved."""

import os
import signal
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any


class HeldSignals:
    """While it listens, the first of these signals is only noted in `pending`. A second one is passed on at once."""

    def __init__(self, numbers: Iterable[int]) -> None:
        try:
            self.numbers = tuple(map(signal.Signals, [numbers] if isinstance(numbers, int) else numbers))
        except (TypeError, ValueError):
            raise TypeError(f"save_on must be a list of signals, such as [signal.SIGTERM], not {numbers!r}") from None
        if any(number.name in ("SIGKILL", "SIGSTOP") for number in self.numbers):
            raise ValueError("save_on cannot hold SIGKILL or SIGSTOP, which no process can catch; use SIGTERM")
        if self.numbers and not _in_main_thread():
            raise ValueError("save_on needs the Checkpointer to be built in the main thread, which alone gets signals")
        self.pending: int | None = None
        self._previous: dict[int, Any] = {}
        self._pid, self._listening = os.getpid(), False

    def listen(self) -> None:
        if _in_main_thread():
            self._listening = True
            for number in self.numbers:
                if number not in self._previous:
                    self._previous[number] = signal.signal(number, self._note) or signal.SIG_DFL

    def stop(self) -> None:
        """Gives the signals back. One that somebody has taken over since, and hands on to us, passes through."""
        self._listening = False
        for number in list(self._previous) if _in_main_thread() else []:
            if signal.getsignal(number) == self._note:
                signal.signal(number, self._previous.pop(number))

    def _note(self, number: int, frame: FrameType | None) -> None:
        # A fork inherits the handler, and saves nothing.
        waits = self._listening and self.pending is None and os.getpid() == self._pid
        self.pending = number
        if not waits:
            self.pass_on()

    def pass_on(self) -> None:
        """Calls the handler that the pending signal had. Without one it exits, so that `with` blocks still end."""
        number, self.pending = self.pending, None
        if number is not None:
            handler = self._previous.get(number, signal.SIG_DFL)
            if isinstance(older := getattr(handler, "__self__", None), HeldSignals):
                older.pending = number  # Its run may never ask for another item, so the signal does not wait again.
                older.pass_on()
            elif callable(handler):
                handler(number, None)
            elif handler == signal.SIG_DFL:
                raise SystemExit(128 + number)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
