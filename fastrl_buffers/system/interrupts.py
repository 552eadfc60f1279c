"""Holding back Ctrl-C and other signals while a library runs that would lose their exceptions."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_SIGNALS = tuple(map(int, signal.valid_signals()))


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Python's signal handlers run after the block instead of inside it. It also decorates a function.

    A handler raises wherever Python happens to be. In a finalizer or in a callback from C, of which numba and h5py
    have many, the exception is dropped or becomes another. The block must end soon, so it runs no code of the user's.
    """
    if threading.current_thread() is not threading.main_thread():  # Handlers run only in the main thread.
        yield
        return
    handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}
    arrived: dict[int, FrameType | None] = {}
    deferring, process = True, os.getpid()

    def defer(number: int, frame: FrameType | None) -> None:
        if deferring and os.getpid() == process:
            arrived[number] = frame
        else:  # The handler was not put back: another thread has forked, or another signal's handler has raised.
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        deferring = False
        with ExitStack() as steps:  # They run last to first, and each runs even if another raises.
            for number, frame in reversed(arrived.items()):
                steps.callback(handlers[number], number, frame)
            for number, handler in handlers.items():
                steps.callback(signal.signal, number, handler)
