"""Prefetch: a thread that reads ahead."""

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from queue import SimpleQueue
from typing import Any

from tensordict import TensorDictBase

from ..core.checks import check_int
from ..core.pipe import Pipe, State
from ..core.settings import Setting


class _Puller:
    """A thread that keeps `ready` filled with items, and ends after putting an exception there.

    Each side looks at `ready` itself, and the queues only wake it, so an interrupt loses no signal that
    a later call would wait for. It holds no reference to its Prefetch, which can thus be collected.
    """

    def __init__(self, source: Iterator[Any], ready: deque[Any], depth: int) -> None:
        self.taken: SimpleQueue[None] = SimpleQueue()
        self.given: SimpleQueue[None] = SimpleQueue()
        self.pulling, self.stopped = threading.RLock(), False
        self.thread = threading.Thread(target=self._run, args=(source, ready, depth), name="Prefetch", daemon=True)

    def _run(self, source: Iterator[Any], ready: deque[Any], depth: int) -> None:
        while not self.stopped:
            if len(ready) >= depth:
                self.taken.get()
                continue
            with self.pulling:
                try:
                    ready.append(next(source))
                except BaseException as error:
                    ready.append(error)
                    self.stopped = True
            _wake(self.given)

    def stop(self, timeout: float | None = None) -> None:
        self.stopped = True
        _wake(self.taken)
        _wake(self.given)
        if self.thread.ident is not None and self.thread is not threading.current_thread():
            self.thread.join(timeout)


def _wake(queue: SimpleQueue[None]) -> None:
    if queue.empty():
        queue.put(None)


class Prefetch(Pipe):
    """Pulls up to `depth` items ahead in a thread, which starts with the first item that is asked for.

    An error in the source is raised here, in its place among the items, and the next call tries again.
    A policy upstream acts, and a buffer is sampled, up to `depth` items before your updates.
    """

    _fb_shown, _fb_threaded = ("_depth",), True

    def __init__(self, source: Iterable[Any], depth: int = 2) -> None:
        super().__init__(source)
        self._depth = check_int("depth", depth)
        self._ready_items: deque[Any] = deque()
        self._puller: _Puller | None = None
        self._finalizer: weakref.finalize | None = None

    depth = Setting("_depth")

    def _fb_stop_thread(self) -> None:
        if self._puller is not None:
            self._puller.stop()
        if self._finalizer is not None:
            self._finalizer.detach()

    def next(self) -> TensorDictBase:
        ready = self._ready_items
        while not ready:
            puller = self._puller
            if self._fb_halted:
                raise RuntimeError("this Prefetch is closed; build a new one")
            if puller is not None and not puller.stopped and puller.thread.is_alive():
                _wake(puller.taken)
                puller.given.get()
            elif not ready:
                self._fb_stop_thread()
                self._puller = puller = _Puller(self.source, ready, self._depth)
                self._finalizer = weakref.finalize(self, puller.stop, 2.0)  # An exit waits no longer for it.
                puller.thread.start()
        item = ready.popleft()
        if isinstance(item, BaseException):
            raise item
        if self._puller is not None:
            _wake(self._puller.taken)
        return item

    def _fb_pause(self) -> AbstractContextManager[Any]:
        """Waits for the pull that is under way, and holds off the next."""
        return self._puller.pulling if self._puller else nullcontext()

    def get_state(self) -> State:
        """The source's state, and the items that were read ahead of it."""
        with self._fb_pause():
            items = [item for item in self._ready_items if not isinstance(item, BaseException)]
            return super().get_state() | {"items": items}

    def reset(self, initial_state: State | None = None) -> None:
        self._fb_stop_thread()
        super().reset(initial_state)
        self._ready_items = deque(initial_state["items"] if initial_state else ())

    def close(self) -> None:
        """Waits for the step that is under way, and then closes the source."""
        self._fb_halt()
        self._fb_stop_thread()
        self._ready_items.clear()
        super().close()
