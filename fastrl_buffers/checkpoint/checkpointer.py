"""Checkpointer: the stage that saves its graph every so many steps."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase

from ..core.checks import check_callable, check_int
from ..core.files import PathLike, as_path
from ..core.graph import graph_of
from ..core.pipe import Pipe, State
from ..core.setting_property import Setting, or_none
from ..system.escaping import escaped
from .api import load, newest_seen_by, save
from .folder import manifests
from .graph import Graph
from .preemption import HeldSignals


class Checkpointer(Pipe):
    """A last stage that passes items on, and saves the graph every so many steps and when the stream ends.

    It saves when the next item is asked for, so the checkpoint includes your update from the item before.

    Args:
        path: The checkpoint folder.
        every: How many rows the steppers make between saves. In a graph without a stepper, it counts items.
        keep: How many checkpoints to keep in the folder.
        extra: A function that returns anything else to save, such as a model's state dict.
        also: Further pipes, buffers and Clonings to save, which are not upstream.
        save_on: Signals to save on, such as `[signal.SIGTERM]`. Such a signal is held until the next item is asked
            for, and the graph is saved. The signal then goes to its previous handler, or without one ends the
            process with a SystemExit.
    """

    _fb_shown = ("_every", "_keep")
    _fb_in_checkpoint = False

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
    ) -> None:
        super().__init__(source)
        self._path = as_path("path", path)
        self._every = check_int("every", every)
        self._keep = check_int("keep", keep)
        self._extra = None if extra is None else check_callable("extra", extra)
        if not isinstance(also, list | tuple):
            raise TypeError(f"also must be a list of pipes and buffers, not {type(also).__name__}")
        self._also = list(also)
        self._steppers = [node for node in Graph([self, *also]).nodes if getattr(node, "_fb_steps_envs", False)]
        self._items = 0
        self._has_unsaved_items = False
        self._is_new_run = True  # Until its first item, or until it is restored from a state.
        self._saved_interval: int | None = None  # `_fb_interval()` at the last save. None until the first item.
        self._newest_at_start: Path | None = None  # The folder's newest manifest before the first item.
        self._held_signals = HeldSignals(save_on)
        self._held_signals.listen()
        if self._held_signals.numbers:
            weakref.finalize(self, self._held_signals.stop)

    path = Setting("_path")
    every = Setting("_every", assign=lambda self, every: self._set_every(every))
    keep = Setting("_keep", check_int)
    extra = Setting("_extra", or_none(check_callable))
    also = Setting("_also")
    save_on = Setting("_held_signals.numbers")

    def _set_every(self, every: int) -> None:
        previous = self._every
        self._every = check_int("every", every)
        if self._saved_interval is not None:
            self._saved_interval = self._saved_interval * previous // self._every

    def resume(self) -> Any:
        """Loads the folder's newest checkpoint and returns its `extra`. If there is none yet, it returns None."""
        return load([self, *self._also], self._path) if manifests(self._path) else None

    def next(self) -> TensorDictBase:
        if self._saved_interval is None:
            self._newest_at_start = self._newest_manifest()
            self._warn_if_not_resumed()
            self._saved_interval = self._fb_interval()
            self._is_new_run = False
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
            self._stop_listening()
            raise StopIteration
        self._items += 1
        self._has_unsaved_items = True
        return item

    def _fb_interval(self) -> int:
        """Returns how many times the run has completed `every` steps. A save is due when this number rises."""
        steps = sum(stepper.steps for stepper in self._steppers) if self._steppers else self._items
        return steps // self._every

    def _newest_manifest(self) -> Path | None:
        return next(reversed(manifests(self._path.resolve()).values()), None)

    def _warn_if_not_resumed(self) -> None:
        if self._is_new_run and self._newest_at_start and not any(stepper.steps for stepper in self._steppers):
            folder = escaped(str(self._path))
            warnings.warn(f"{folder} holds a run that this one will replace; call resume() first", stacklevel=4)

    def _save(self) -> None:
        newest = self._newest_manifest()
        expected = [self._newest_at_start, *(newest_seen_by(node, self._path) for node in graph_of(self))]
        if newest is not None and newest not in expected:
            warnings.warn(
                f"another run has saved {escaped(str(newest))}, and each will resume from the other's checkpoints; "
                "give each Checkpointer a folder of its own",
                stacklevel=2,
            )
        extra = None if self._extra is None else self._extra()
        save([self, *self._also], self._path, extra, keep=self._keep)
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

    def _stop_listening(self) -> None:
        try:
            self._handle_pending_signal()
        finally:
            self._held_signals.stop()

    def close(self) -> None:
        try:
            self._stop_listening()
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
        if initial_state is not None:
            self._is_new_run = False
