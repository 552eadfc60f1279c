"""Checkpointer: a save every so many steps."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensordict import TensorDictBase

from .._checks import function, whole
from .._files import PathLike, as_path
from ..pipe import Pipe, State
from .api import load, save
from .folder import manifests
from .graph import Graph


class Checkpointer(Pipe):
    """The last stage of a graph. It passes items on, and saves the graph every so many steps and at its end.

    It saves when the next item is asked for, so the update from the one before is in the checkpoint.

    Args:
        path: The folder.
        every: The rows of the steppers between saves. Without a stepper, it counts items.
        keep: How many checkpoints stay.
        extra: A function that returns what else is to be saved.
        also: Further pipes, buffers and Clonings to save, which are not upstream.
    """

    _fb_shown = ("_every", "_keep")
    _fb_fixed = None

    def __init__(
        self,
        source: Iterable[Any],
        path: PathLike,
        *,
        every: int,
        keep: int = 1,
        extra: Callable[[], Any] | None = None,
        also: Sequence[Any] = (),
    ) -> None:
        super().__init__(source)
        self._path, self._every, self._keep = as_path("path", path), whole("every", every), whole("keep", keep)
        self._extra = (lambda: None) if extra is None else function("extra", extra)
        if not isinstance(also, list | tuple):
            raise TypeError(f"also must be a list of pipes and buffers, not {type(also).__name__}")
        self._also = [*also]
        self._steppers = [node for node in Graph([self, *also]).nodes if getattr(node, "_fb_steps_envs", False)]
        self._items, self._unsaved, self._new = 0, False, True
        self._round: int | None = None  # How often `every` had been reached at the last save.

    def resume(self) -> Any:
        """Loads the folder's newest checkpoint and returns its `extra`. If there is none yet, it returns None."""
        return load([self, *self._also], self._path) if manifests(self._path) else None

    def _rounds(self) -> int:
        return (sum(stepper.steps for stepper in self._steppers) if self._steppers else self._items) // self._every

    def _save(self) -> None:
        save([self, *self._also], self._path, self._extra(), keep=self._keep)
        self._round, self._unsaved = self._rounds(), False

    def next(self) -> TensorDictBase:
        if self._round is None:
            if self._new and not any(stepper.steps for stepper in self._steppers) and manifests(self._path):
                warnings.warn(f"{self._path} holds a run that this one will replace; call resume() first", stacklevel=3)
            self._round, self._new = self._rounds(), False
        if self._rounds() > self._round:
            self._save()
        if (item := next(self.source, None)) is None:
            if self._unsaved:
                self._save()
            raise StopIteration
        self._items, self._unsaved = self._items + 1, True
        return item

    def get_state(self) -> State:
        """Its source's, so that a graph without it takes the same checkpoints."""
        return self.source.state_dict()

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(None if initial_state is None else {"source": initial_state})
        if not self._fb_starting:
            self._round, self._unsaved, self._new = None, False, self._new and initial_state is None
