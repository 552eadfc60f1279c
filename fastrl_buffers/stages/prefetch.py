"""Prefetch: reads items ahead in a thread."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, Self

import torch
from tensordict import TensorDictBase

from ..core.checks import check_int
from ..core.graph import graph_of
from ..core.iterable_source import ForeignSource
from ..core.leaves import copied, flatten
from ..core.pipe import Pipe, State
from ..core.private_apis import in_torchdata_thread
from ..core.row_device import device_for_saved_rows, saved_devices
from ..core.settings import Setting, is_ours

# The settings that torch keeps for each thread, and that a thread which works for another must take over.


_AUTOCAST_DEVICES = ("cpu", "cuda", "mps")


def current_stream() -> torch.cuda.Stream | None:
    return torch.cuda.current_stream() if torch.cuda.is_initialized() else None


class ThreadSettings(NamedTuple):
    stream: torch.cuda.Stream | None  # None until CUDA is in use.
    autocast: list[tuple[str, torch.dtype]]  # For each kind of device on which it is enabled.

    @classmethod
    def current(cls) -> Self:
        enabled = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
        return cls(current_stream(), [(kind, torch.get_autocast_dtype(kind)) for kind in enabled])

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.stream is None and not self.autocast:
            return function(*arguments)
        with ExitStack() as entered:
            if self.stream is not None:
                torch.cuda.set_device(self.stream.device)  # A new thread is on device 0, and would get a context there.
                entered.enter_context(torch.cuda.stream(self.stream))
            for kind, dtype in self.autocast:
                entered.enter_context(torch.autocast(kind, dtype))
            return function(*arguments)

    def wait_for(self, earlier: "ThreadSettings") -> None:
        """Makes work under these settings come after what was queued under the `earlier` ones."""
        if self.stream is not None:
            self.stream.wait_stream(earlier.stream or torch.cuda.default_stream(self.stream.device))


# The stage


_EXIT_WAIT_SECONDS = 2.0  # The longest that an exit or a garbage collection waits for the thread.
_IDLE_SECONDS = 0.01
_STARTED: weakref.WeakValueDictionary[int, "Prefetch"] = weakref.WeakValueDictionary()  # By their `id`.


class _PrefetchThread(threading.Thread):
    """A class of its own, for `is_reading_ahead` and `idle`."""

    puller: "_Puller"


def idle() -> None:
    """Sleeps briefly, in a source that waits for rows. A Prefetch behind it can be paused or stopped meanwhile."""
    thread = threading.current_thread()
    if isinstance(thread, _PrefetchThread):
        thread.puller.idle()
    else:
        time.sleep(_IDLE_SECONDS)


class _Stopped(BaseException):
    """Ends the pull of a thread that was stopped while its source was idle. No consumer sees it."""


def is_reading_ahead() -> bool:
    """Whether this thread takes items ahead of the user's loop, for a Prefetch or for one of torchdata's nodes."""
    return type(threading.current_thread()) is _PrefetchThread or in_torchdata_thread()


@contextmanager
def not_read_ahead(sources: list[Any]) -> Iterator[None]:
    """Pauses every Prefetch behind these sources. The most downstream goes first, as it may be waiting for others."""
    wanted = set(map(id, sources))
    graphs = [] if is_reading_ahead() else [graph_of(prefetch) for prefetch in list(_STARTED.values())]
    with ExitStack() as stack:
        for graph in sorted(graphs, key=len, reverse=True):
            if wanted & set(map(id, graph)):
                stack.enter_context(graph[0].paused())
        yield


def _taker(source: Pipe) -> Callable[[], Any]:
    """Returns a function that takes the source's next item. It copies what a user's code may write to again."""
    if isinstance(source, ForeignSource) or not is_ours(source.next):
        return lambda: copied(next(source))
    return partial(next, source)


class _Puller:
    """A thread that keeps the deque `ready` filled with items. If the source raises, it appends the error and ends.

    The thread and the consumer each check `ready` themselves, and the two queues only wake them. So a Ctrl-C cannot
    lose a wake-up that a later call would wait for. The puller holds no reference to its Prefetch, which can therefore
    be garbage collected.
    """

    def __init__(self, take: Callable[[], Any], ready: deque[Any], depth: int) -> None:
        self.item_taken: SimpleQueue[None] = SimpleQueue()  # Wakes the thread.
        self.item_added: SimpleQueue[None] = SimpleQueue()  # Wakes the consumer.
        self.pulling = threading.RLock()  # Held during each pull from the source, except while that is `idle`.
        self.stopped = self.is_idle = False
        self.settings = ThreadSettings.current()  # The consumer's.
        self.thread = _PrefetchThread(target=self._run, args=(take, ready, depth), name="Prefetch", daemon=True)
        self.thread.puller = self

    def _run(self, take: Callable[[], Any], ready: deque[Any], depth: int) -> None:
        while not self.stopped:
            if len(ready) >= depth:
                self.item_taken.get()
                continue
            with self.pulling:
                try:
                    ready.append(self.settings.call(take))
                except _Stopped:
                    pass
                except BaseException as error:
                    ready.append(error)
                    self.stopped = True
            _wake(self.item_added)

    def idle(self) -> None:
        self.is_idle = True
        _wake(self.item_added)  # The consumer may be another Prefetch's thread, which is then idle too.
        self.pulling.release()
        time.sleep(_IDLE_SECONDS)
        self.pulling.acquire()
        self.is_idle = False
        if self.stopped:
            raise _Stopped

    def follow_the_consumer(self, ready: deque[Any]) -> None:
        """Only to another stream. A change of autocast would change the rows' dtypes."""
        settings = self.settings._replace(stream=current_stream())
        if settings != self.settings:
            with self.pulling:
                settings.wait_for(self.settings)
                for item in ready:  # Their memory must not be reused while the new stream still reads it.
                    if isinstance(item, TensorDictBase) and settings.stream is not None:
                        for leaf in flatten(item).values():
                            if isinstance(leaf, torch.Tensor) and leaf.device == settings.stream.device:
                                leaf.record_stream(settings.stream)
                self.settings = settings

    def stop(self, timeout: float | None = None) -> None:
        self.stopped = True
        _wake(self.item_taken)
        _wake(self.item_added)
        if self.thread.ident is not None and self.thread is not threading.current_thread():
            self.thread.join(timeout)


def _wake(queue: SimpleQueue[None]) -> None:
    if queue.empty():
        queue.put(None)


class Prefetch(Pipe):
    """Reads up to `depth` items ahead in a thread, which starts when the first item is asked for.

    An error in the source is raised here, in its place among the items, and the next call tries again. A policy
    upstream acts, and a buffer upstream is sampled, up to `depth` items ahead of your updates. The thread works on
    the CUDA stream of your last call, and under the autocast of the call that started it.
    """

    def __init__(self, source: Iterable[Any], depth: int = 2) -> None:
        super().__init__(source)
        self.depth = depth
        self._ready_items: deque[TensorDictBase | BaseException] = deque()
        self._puller: _Puller | None = None
        self._finalizer: weakref.finalize | None = None

    depth = Setting(check_int, fixed=True, shown=True)

    def _fb_stop_thread(self) -> None:
        if self._puller is not None:
            self._puller.stop()
        if self._finalizer is not None:
            self._finalizer.detach()

    def next(self) -> TensorDictBase:
        ready = self._ready_items
        if self._puller is not None:
            self._puller.follow_the_consumer(ready)
        while not ready:
            puller = self._puller
            if self._fb_halted:
                raise RuntimeError("this Prefetch is closed; build a new one")
            if puller is not None and not puller.stopped and puller.thread.is_alive():
                _wake(puller.item_taken)
                if puller.is_idle:
                    idle()
                else:
                    puller.item_added.get()
            elif not ready:  # The thread may have added a last item before it ended.
                self._fb_stop_thread()
                self._puller = puller = _Puller(_taker(self.source), ready, self.depth)
                self._finalizer = weakref.finalize(self, puller.stop, timeout=_EXIT_WAIT_SECONDS)
                _STARTED[id(self)] = self
                puller.thread.start()
        item = ready.popleft()
        if isinstance(item, BaseException):
            raise item
        if self._puller is not None:
            _wake(self._puller.item_taken)
        return item

    def paused(self) -> AbstractContextManager[Any]:
        """Returns a context manager that waits for the pull that is under way, and holds off the next one.

        Capture a CUDA graph inside it, since the thread's calls to CUDA would void the capture. Take no item inside.
        """
        return self._puller.pulling if self._puller else nullcontext()

    def get_state(self) -> State:
        """Returns the source's state, and the items that were read ahead and not yet taken."""
        with self.paused():
            items = [item for item in self._ready_items if not isinstance(item, BaseException)]
            return super().get_state() | {"items": items, **saved_devices(self)}

    def reset(self, initial_state: State | None = None) -> None:
        self._fb_stop_thread()
        super().reset(initial_state)
        items = initial_state["items"] if initial_state else []
        device = (
            device_for_saved_rows(self, initial_state) if initial_state and "stepper_device" in initial_state else None
        )
        self._ready_items = deque(
            item.to(device) if device and isinstance(item, TensorDictBase) else item for item in items
        )

    def close(self) -> None:
        """Waits for the step that is under way, and then closes the source."""
        self._fb_halt()
        self._fb_stop_thread()
        self._ready_items.clear()
        super().close()
