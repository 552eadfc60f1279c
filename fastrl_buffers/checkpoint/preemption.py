"""Holds back a signal such as SIGTERM until the run has been saved."""

import os
import signal
import threading
from collections.abc import Callable, Iterable
from types import FrameType

_Handler = Callable[[int, FrameType | None], object] | int  # An int is SIG_DFL or SIG_IGN.


class HeldSignals:
    """A handler that holds the first of the given signals in `pending`, until `pass_on` is called.

    A second signal is passed on at once, so that a run which is stuck can still be stopped.
    """

    def __init__(self, numbers: Iterable[int]) -> None:
        try:
            self.numbers = tuple(map(signal.Signals, [numbers] if isinstance(numbers, int) else numbers))
        except (TypeError, ValueError):
            raise TypeError(f"save_on must be a list of signals, such as [signal.SIGTERM], not {numbers!r}") from None
        if any(number.name in ("SIGKILL", "SIGSTOP") for number in self.numbers):
            raise ValueError("save_on cannot hold SIGKILL or SIGSTOP, which no process can catch; use SIGTERM")
        if self.numbers and not _in_main_thread():
            raise ValueError("save_on works only in the main thread, which gets signals; build the Checkpointer there")
        self.pending: int | None = None
        self._previous_handlers: dict[int, _Handler] = {}
        self._pid = os.getpid()
        self._listening = False

    def listen(self) -> None:
        """Installs the handler. Outside the main thread, where Python allows no such change, it does nothing."""
        if _in_main_thread():
            self._listening = True
            for number in self.numbers:
                if number not in self._previous_handlers:
                    self._previous_handlers[number] = signal.signal(number, self._on_signal) or signal.SIG_DFL

    def stop(self) -> None:
        """Puts the previous handlers back.

        A handler that someone else has installed since `listen` stays. If it calls ours, the signal is not held.
        """
        self._listening = False
        if _in_main_thread():
            for number in list(self._previous_handlers):
                if signal.getsignal(number) == self._on_signal:
                    signal.signal(number, self._previous_handlers.pop(number))

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # A forked child inherits this handler, but it saves nothing and so holds nothing.
        hold = self._listening and self.pending is None and os.getpid() == self._pid
        self.pending = number
        if not hold:
            self.pass_on()

    def pass_on(self) -> None:
        """Calls the pending signal's previous handler. If it had none, SystemExit ends the process cleanly."""
        number = self.pending
        self.pending = None
        if number is None:
            return
        handler = self._previous_handlers.get(number, signal.SIG_DFL)
        owner = getattr(handler, "__self__", None)
        if isinstance(owner, HeldSignals):
            # An earlier Checkpointer may never be asked for another item, so it must not hold the signal again.
            owner.pending = number
            owner.pass_on()
        elif callable(handler):
            handler(number, None)
        elif handler == signal.SIG_DFL:
            raise SystemExit(128 + number)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
