"""Checkpointer: the stage that saves its graph every so many steps."""

import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from tensordict import TensorDictBase

from ..core.checks import check_bool, check_callable, check_int
from ..core.files import PathLike, as_path
from ..core.pipe import Pipe, State
from ..core.settings import KeptSetting, Setting, or_none
from ..stages.prefetch import is_reading_ahead
from ..system.processes import LoaderWorker
from . import runs
from .api import load, write_checkpoint
from .folder import current_manifests, manifests, prepared
from .graph import Graph
from .unsaved_state import require_all_state


class Checkpointer(Pipe):
    """A last stage that passes items on, and saves the graph every so many steps and when the stream ends.

    It saves when the next item is asked for, so the checkpoint includes your update from the item before. Nothing
    may read ahead of it. If the graph has state that a checkpoint cannot carry, the first item raises.

    A folder belongs to one run. The first item raises FileExistsError if the folder holds checkpoints that this graph
    has not resumed, or if another Checkpointer is running in it.

    Args:
        path: The checkpoint folder.
        every: How many rows the steppers make between saves. In a graph without a stepper, it counts items.
        keep: How many of this run's checkpoints to keep.
        extra: A function that returns anything else to save, such as a model's state dict.
        also: Further pipes, buffers and Clonings to save, which are not upstream.
        save_on: Signals to save on, such as `[signal.SIGTERM]`. Such a signal is held until the next item is asked
            for, and the graph is saved. The signal then goes to its previous handler, or without one ends the
            process with a SystemExit.
        overwrite: Replace the checkpoints that the folder holds, unless they were resumed. They are deleted once this
            run has a checkpoint of its own.
    """

    _fb_in_checkpoint = False
    _fb_repeats = False
    _overwrite = False
    _folder: Path | None = None  # `path` in full, from when this Checkpointer has first held it.
    _takes_over: str | None = None  # The name of the hold that was on the folder when this one was built or resumed.

    def __init__(
        self,
        source: Iterable[Any],
        path: PathLike,
        *,
        every: int,
        keep: int = 1,
        extra: Callable[[], Any] | None = None,
        also: Sequence[Any] = (),
        save_on: Iterable[int] = (),
        overwrite: bool = False,
    ) -> None:
        super().__init__(source)
        self._path = as_path("path", path)
        self._every = check_int("every", every)
        self.keep = check_int("keep", keep)
        self.extra = None if extra is None else check_callable("extra", extra)
        if not isinstance(also, list | tuple):
            raise TypeError(f"also must be a list of pipes and buffers, not {type(also).__name__}")
        self._also = list(also)
        self._steppers = [node for node in Graph([self, *also]).nodes if getattr(node, "_fb_steps_envs", False)]
        self._items = 0
        self._has_unsaved_items = False
        self._saved_interval: int | None = None  # `_fb_interval()` at the last save. None until the first item.
        self._overwrite = check_bool("overwrite", overwrite)
        self._note_predecessor()
        self._held_signals = HeldSignals(save_on)
        self._held_signals.listen()
        if self._held_signals.numbers:
            weakref.finalize(self, self._held_signals.stop)

    path = KeptSetting("_path")
    every = KeptSetting("_every", assign=lambda self, every: self._set_every(every), shown=True)
    keep = Setting(check_int, shown=True)
    extra = Setting(or_none(check_callable))
    also = KeptSetting("_also")
    save_on = KeptSetting("_held_signals.numbers")
    overwrite = KeptSetting("_overwrite")

    def _set_every(self, every: int) -> None:
        previous = self._every
        self._every = check_int("every", every)
        if self._saved_interval is not None:
            self._saved_interval = self._saved_interval * previous // self._every

    def resume(self) -> Any:
        """Loads this graph's newest checkpoint and returns its `extra`. In a folder without any, it returns None."""
        path = self._folder or self._path
        if self.extra is not None and manifests(path) and (path / "data").is_dir():
            runs.require_extra(path, current_manifests(path))
        extra = load([self, *self._also], path) if manifests(path) else None
        self._note_predecessor()
        return extra

    def _note_predecessor(self) -> None:
        """A Checkpointer that already runs in this process, as after a notebook's cell is run again, will give way."""
        hold = runs.hold_on(self._folder or self._path.resolve())
        self._takes_over = None if hold is None else hold.name

    def _own_hold(self) -> runs.Hold | None:
        hold = None if self._folder is None else runs.hold_on(self._folder)
        return hold if hold is not None and hold.owner() is self else None

    def _hold_folder(self) -> Path:
        """Returns the folder, once this Checkpointer has it to itself. It raises if the folder is another run's."""
        folder = self._folder or self._path.resolve()
        if self._own_hold() is None:
            graph = Graph([self, *self._also])
            with prepared(folder):
                hold = runs.take_hold(folder, self, self._takes_over)
                try:
                    if self._folder is None:
                        runs.begin(graph, folder, current_manifests(folder), self._overwrite)
                    else:  # It has ended, or has given way to another. That is no reason to overwrite again.
                        runs.require_no_rival(graph, folder, current_manifests(folder))
                except BaseException:
                    hold.release()
                    raise
            self._folder = folder
        return folder

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        raise RuntimeError(
            "a Checkpointer in a DataLoader's worker would save items that you have not taken yet; pass num_workers=0, "
            "and put a Prefetch before the Checkpointer"
        )

    def next(self) -> TensorDictBase:
        if is_reading_ahead():
            raise RuntimeError(
                "a Checkpointer that is read ahead would save items that you have not taken yet; put the Prefetch "
                "before the Checkpointer"
            )
        self._hold_folder()
        if self._saved_interval is None:
            self._saved_interval = self._fb_interval()
            self._held_signals.listen()
        self._handle_pending_signal()
        if self._fb_interval() > self._saved_interval:
            self._save()
        try:
            item = next(self.source, None)
        except Exception:
            self._handle_pending_signal()  # The signal may be the cause, if it reached the envs' processes too.
            raise
        if item is None:
            if self._has_unsaved_items:
                self._save()
            self._finish()
            raise StopIteration
        if not self._items:  # A pipe that is hidden inside a generator is known from its first item on.
            graph = Graph([self, *self._also])
            with graph.paused():
                require_all_state(graph)
        self._items += 1
        self._has_unsaved_items = True
        return item

    def _fb_interval(self) -> int:
        """Returns how many times the run has completed `every` steps. A save is due when this number rises."""
        steps = sum(stepper.steps for stepper in self._steppers) if self._steppers else self._items
        return steps // self._every

    def _save(self) -> None:
        folder = self._hold_folder()
        extra = None if self.extra is None else self.extra()
        write_checkpoint(Graph([self, *self._also]), folder, extra, self.keep, by_checkpointer=True)
        self._saved_interval = self._fb_interval()
        self._has_unsaved_items = False

    def _handle_pending_signal(self) -> None:
        """If a signal is being held, saves the graph and then passes the signal on."""
        if self._held_signals.pending is not None:
            try:
                if self._has_unsaved_items:
                    self._save()
            finally:
                self._held_signals.pass_on()

    def _finish(self) -> None:
        """Lets go of the signals and of the folder."""
        try:
            self._handle_pending_signal()
        finally:
            self._held_signals.stop()
            self._saved_interval = None  # A source may go on after its end, as a follower does.
            if (hold := self._own_hold()) is not None:
                hold.release()

    def close(self) -> None:
        try:
            self._finish()
        finally:
            super().close()

    def get_state(self) -> State:
        """Returns its source's state, so that the same checkpoint loads into a graph with or without a Checkpointer."""
        return self.source.state_dict()

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(None if initial_state is None else {"source": initial_state})
        if self._fb_starting:
            return
        self._saved_interval = None
        self._has_unsaved_items = False


# Holds back a signal such as SIGTERM until the run has been saved.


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
