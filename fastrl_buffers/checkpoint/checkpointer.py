"""Checkpointer: a save every so many steps."""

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
from ..core.settings import Setting, or_none
from ..system.escaping import escaped
from .api import load, newest_seen, save
from .folder import manifests
from .graph import Graph
from .preemption import HeldSignals


class Checkpointer(Pipe):
    """The last stage of a graph. It passes items on, and saves the graph every so many steps and at its end.

    It saves when the next item is asked for, so the update from the one before is in the checkpoint.

    Args:
        path: The folder.
        every: The rows of the steppers between saves. Without a stepper, it counts items.
        keep: How many checkpoints stay.
        extra: A function that returns what else is to be saved.
        also: Further pipes, buffers and Clonings to save, which are not upstream.
        save_on: Signals such as `[signal.SIGTERM]`. Each waits until the next item is asked for, and the graph is
            saved. It then goes to the handler that it had, or else ends the process with a SystemExit.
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
        self._path, self._every, self._keep = as_path("path", path), check_int("every", every), check_int("keep", keep)
        self._extra = None if extra is None else check_callable("extra", extra)
        if not isinstance(also, list | tuple):
            raise TypeError(f"also must be a list of pipes and buffers, not {type(also).__name__}")
        self._also = [*also]
        self._steppers = [node for node in Graph([self, *also]).nodes if getattr(node, "_fb_steps_envs", False)]
        self._items, self._unsaved, self._new = 0, False, True
        self._round: int | None = None  # How often `every` had been reached at the last save.
        self._newest: Path | None = None  # The folder's newest checkpoint when this one began.
        self._fb_signals = HeldSignals(save_on)
        self._fb_signals.listen()
        if self._fb_signals.numbers:
            weakref.finalize(self, self._fb_signals.stop)

    path = Setting("_path")
    every = Setting("_every", assign=lambda self, every: self._set_every(every))
    keep = Setting("_keep", check_int)
    extra = Setting("_extra", or_none(check_callable))
    also = Setting("_also")
    save_on = Setting("_fb_signals.numbers")

    def _set_every(self, every: int) -> None:
        before, self._every = self._every, check_int("every", every)
        if self._round is not None:
            self._round = self._round * before // self._every

    def resume(self) -> Any:
        """Loads the folder's newest checkpoint and returns its `extra`. If there is none yet, it returns None."""
        return load([self, *self._also], self._path) if manifests(self._path) else None

    def _rounds(self) -> int:
        return (sum(stepper.steps for stepper in self._steppers) if self._steppers else self._items) // self._every

    def _folders_newest(self) -> Path | None:
        return next(reversed(manifests(self._path.resolve()).values()), None)

    def _save(self) -> None:
        known = [self._newest, None, *(newest_seen(node, self._path) for node in graph_of(self))]
        if (newest := self._folders_newest()) not in known:
            warnings.warn(
                f"another run has saved {escaped(str(newest))}, and each will resume from the other's checkpoints; "
                "give each Checkpointer a folder of its own",
                stacklevel=2,
            )
        save([self, *self._also], self._path, self._extra and self._extra(), keep=self._keep)
        self._round, self._unsaved = self._rounds(), False

    def _answer_signal(self) -> None:
        if self._fb_signals.pending is not None:
            try:
                if self._unsaved:
                    self._save()
            finally:
                self._fb_signals.pass_on()

    def next(self) -> TensorDictBase:
        if self._round is None:
            self._newest = self._folders_newest()
            if self._new and not any(stepper.steps for stepper in self._steppers) and self._newest:
                folder = escaped(str(self._path))
                warnings.warn(f"{folder} holds a run that this one will replace; call resume() first", stacklevel=3)
            self._round, self._new = self._rounds(), False
            self._fb_signals.listen()
        self._answer_signal()
        if self._rounds() > self._round:
            self._save()
        try:
            item = next(self.source, None)
        except Exception:
            self._answer_signal()  # The signal may have gone to the envs' processes too.
            raise
        if item is None:
            if self._unsaved:
                self._save()
            self._stop_listening()
            raise StopIteration
        self._items, self._unsaved = self._items + 1, True
        return item

    def _stop_listening(self) -> None:
        try:
            self._answer_signal()
        finally:
            self._fb_signals.stop()

    def close(self) -> None:
        try:
            self._stop_listening()
        finally:
            super().close()

    def get_state(self) -> State:
        """Its source's, so that a graph without it takes the same checkpoints."""
        return self.source.state_dict()

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(None if initial_state is None else {"source": initial_state})
        if not self._fb_starting:
            self._round, self._unsaved, self._new = None, False, self._new and initial_state is None
