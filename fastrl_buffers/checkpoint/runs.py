"""Whose a checkpoint folder is.

A run is a line of checkpoints, each saved by a graph that had saved or loaded the one before. Each manifest names its
run, and a graph remembers its `Place` in each folder. While a Checkpointer runs, it also has a `Hold` on its folder.
"""

import os
import secrets
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from ..system.disk import locked
from ..system.escaping import escaped
from .graph import Graph
from .inventory import Manifest
from .mismatches import Origin

_RUN_LOCK = "run.lock"
_OWN_FOLDER = "give each run a folder of its own"


class Place(NamedTuple):
    """Where a graph stands in a folder, as of its last save or load."""

    run: str
    newest: int  # The number of the folder's newest manifest before that.
    last_save: str | None = None  # Its id. It is noted before the commit, since a Ctrl-C may come right after that.
    replaces: tuple[str, ...] = ()  # The runs that `overwrite=True` has given up.

    def saved_since(self, manifests: list[Manifest]) -> list[Origin]:
        """Returns the checkpoints that other graphs have saved since. Here and below, `manifests` is newest first."""
        newer = takewhile(lambda manifest: manifest.number > self.newest, manifests)
        return [origin for origin in _origins(newer) if origin.id != self.last_save]

    def is_among(self, manifests: list[Manifest]) -> bool:
        """Whether the folder still has its run. It may have been deleted, and used again."""
        return any(origin.run == self.run for origin in _origins(manifests))

    def has_rival(self, manifests: list[Manifest]) -> bool:
        """Whether the folder has a checkpoint from another Checkpointer, which this graph does not know of."""
        unknown = self.saved_since(manifests)
        if not self.is_among(manifests):
            unknown += [origin for origin in _origins(manifests) if origin.run not in self.replaces]
        return any(origin.by_checkpointer for origin in unknown)


def _origins(manifests: Iterable[Manifest]) -> Iterator[Origin]:
    return (manifest.summary.origin for manifest in manifests if manifest.summary is not None)


def _newest(manifests: list[Manifest]) -> int:
    return manifests[0].number if manifests else 0


def _place_of(graph: Graph, folder: Path) -> Place | None:
    return getattr(graph.last_stage(), "_fb_checkpoints", {}).get(folder)


def set_place(graph: Graph, folder: Path, place: Place) -> None:
    if (stage := graph.last_stage()) is not None:
        stage._fb_checkpoints = {**getattr(stage, "_fb_checkpoints", {}), folder: place}


def begin(graph: Graph, folder: Path, manifests: list[Manifest], overwrite: bool) -> None:
    """Lets a Checkpointer go on with its graph's run, or begin a new one."""
    place = _place_of(graph, folder)
    if place is not None and place.is_among(manifests) and not (overwrite and place.has_rival(manifests)):
        require_no_rival(graph, folder, manifests)
    elif overwrite or not manifests:
        runs = {origin.run for origin in _origins(manifests)}
        set_place(graph, folder, Place(secrets.token_hex(8), _newest(manifests), replaces=tuple(runs)))
    else:
        raise FileExistsError(
            escaped(
                f"{folder} holds a run that this one has not resumed; call resume() if it is this graph's, choose "
                "another folder, or pass overwrite=True to replace it"
            )
        )


def require_extra(folder: Path, manifests: list[Manifest]) -> None:
    """Raises if a plain save has left out the `extra` that the run's Checkpointer saves, which a resume would lack."""
    newest, *older = (manifest.summary and manifest.summary.origin for manifest in manifests)
    if newest and not newest.by_checkpointer and newest.flaws is None:
        for manifest, origin in zip(manifests[1:], older):
            if origin and origin.run == newest.run and origin.by_checkpointer and origin.flaws is not None:
                raise ValueError(
                    escaped(
                        f"{folder / manifests[0].name} was saved without the run's extra; to go on from the last "
                        f"checkpoint that has it, call load(pipe, {str(folder / manifest.name)!r})"
                    )
                )


def require_no_rival(graph: Graph, folder: Path, manifests: list[Manifest]) -> None:
    if (_place_of(graph, folder) or Place("", 0)).has_rival(manifests):
        raise FileExistsError(
            escaped(f"another run has saved to {folder}; call resume() to go on from there, or {_OWN_FOLDER}")
        )


def advance(graph: Graph, folder: Path, manifests: list[Manifest], checkpoint_id: str) -> Place:
    """Moves the graph on to the checkpoint that it is about to commit, and returns its new place."""
    place = _place_of(graph, folder) or Place(checkpoint_id, _newest(manifests))
    moved_on = {origin.run for origin in place.saved_since(manifests)}
    run = checkpoint_id if place.run in moved_on else place.run  # A run that two graphs have continued becomes two.
    replaces = set(place.replaces) - moved_on
    if replaces:
        replaces &= {origin.run for origin in _origins(manifests)}
    place = Place(run, _newest(manifests), checkpoint_id, tuple(sorted(replaces)))
    set_place(graph, folder, place)
    return place


class Hold:
    """Keeps other Checkpointers out of a folder until it is released, or its owner is collected or killed."""

    def __init__(self, folder: Path, owner: object) -> None:
        lock = ExitStack()
        try:
            lock.enter_context(locked(folder / _RUN_LOCK, wait=False))
        except BlockingIOError:
            raise _in_use(folder, "another process") from None
        self.name = secrets.token_hex(8)
        self.owner = weakref.ref(owner)
        self.release = weakref.finalize(owner, lock.close)


_holds: dict[Path, Hold] = {}  # This process's newest on each folder.


def hold_on(folder: Path) -> Hold | None:
    """Returns the hold that a Checkpointer of this process has on the folder now."""
    hold = _holds.get(folder)
    return hold if hold is not None and hold.release.alive else None


def take_hold(folder: Path, owner: object, takes_over: str | None) -> Hold:
    """Gives `owner` the folder. `takes_over` names a hold in this process that must give way."""
    if (hold := hold_on(folder)) is not None:
        if hold.name != takes_over and hold.owner() is not owner:
            raise _in_use(folder, "this process")
        hold.release()
    hold = _holds[folder] = Hold(folder, owner)
    return hold


def _in_use(folder: Path, where: str) -> FileExistsError:
    return FileExistsError(escaped(f"another run, in {where}, is saving to {folder}; close that one, or {_OWN_FOLDER}"))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_holds.clear)  # A fork does not inherit their locks.
