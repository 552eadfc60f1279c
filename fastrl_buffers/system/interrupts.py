"""Deferring Ctrl-C and other signals during calls into libraries that would lose the handlers' exceptions."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_SIGNALS = tuple(map(int, signal.valid_signals()))


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Delays Python's signal handlers until the block ends. It also works as a decorator.

    A handler raises its exception wherever Python happens to be. Inside a finalizer or a callback from C, of which
    numba and h5py have many, that exception is dropped or turned into another. The block must end soon, so it must not
    run a user's code.
    """
    if threading.current_thread() is not threading.main_thread():  # Handlers run only in the main thread.
        yield
        return
    handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}
    arrived: dict[int, FrameType | None] = {}
    deferring = True
    pid = os.getpid()

    def defer(number: int, frame: FrameType | None) -> None:
        if deferring and os.getpid() == pid:
            arrived[number] = frame
        else:  # The real handler was not restored: another thread has forked, or another signal's handler has raised.
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        deferring = False
        with ExitStack() as stack:  # Its callbacks run last to first, and each runs even if another raises.
            for number, frame in reversed(arrived.items()):
                stack.callback(handlers[number], number, frame)
            for number, handler in handlers.items():
                stack.callback(signal.signal, number, handler)
