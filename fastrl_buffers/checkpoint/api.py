"""save, load and open_buffer."""

import inspect
import os
import sys
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from ..core.checks import check_int
from ..core.files import PathLike, as_path, reading
from ..core.pipe import Pipe
from ..replay.buffer import ReplayBuffer
from ..replay.samplers import Prioritized, Uniform
from ..replay.units import Episodes, Sequences, Unit
from ..storage.locks import calls_to
from . import buffer_entry as buffers
from . import encoding as tree
from .buffer_entry import Contents
from .buffer_saver import every_buffer
from .differences import differences
from .folder import Checkpoint, drafting, manifests, opened
from .graph import Graph

_PARTS = {kind.__name__: kind for kind in (Uniform, Prioritized, Sequences, Episodes)}


def _free_folder(path: Path, graph: Graph | None, verb: str) -> Path:
    """The checkpoint's folder. A signal handler is refused if it would wait for the very call that it interrupted."""
    folder = (path if path.is_dir() or verb == "save" else path.parent).resolve()
    remedy = f"a signal handler should set a flag, and {verb} at the next item, as Checkpointer's save_on does"
    in_buffer = graph is not None and graph.interrupts_a_buffer()
    # Another thread's save may be waiting for the buffer that this one is inside.
    for frame in sys._current_frames().values() if in_buffer else [inspect.currentframe()]:
        for call in calls_to((save, load, open_buffer) if verb == "save" else (save,), frame):
            if call.get("folder") == folder:
                raise RuntimeError(f"cannot {verb} {folder} during a save or load of it; {remedy}")
    if in_buffer and graph is not None and (verb == "load" or graph.reads_ahead()):
        raise RuntimeError(f"cannot {verb} inside another call to the same buffer; {remedy}")
    return folder


def _note_newest(graph: Graph, file: Path) -> None:
    for root in graph.roots:
        if isinstance(root, Pipe):
            root._fb_checkpoints = {**root._fb_checkpoints, file.parent: file}


def newest_seen(node: Any, folder: Path) -> Path | None:
    """The folder's newest checkpoint when this pipe was last saved there, or loaded from there."""
    return node._fb_checkpoints.get(folder.resolve()) if isinstance(node, Pipe) else None


def save(pipe_or_buffer: Any, path: PathLike, extra: Any = None, *, keep: int = 1) -> Path:
    """Adds a checkpoint to the folder `path`, all at once or not at all, and returns its manifest's path.

    Args:
        pipe_or_buffer: The last stage of a graph, a buffer, a Mixer, a Cloning, or a list of these.
        path: Only what this folder does not hold yet is written.
        extra: Whatever else is to be saved with it, such as state dicts: numbers, text, bytes, tensors and arrays,
            in dicts, lists and tuples.
        keep: How many checkpoints stay in the folder, with this one.
    """
    graph, path, keep = Graph(pipe_or_buffer), as_path("path", path), check_int("keep", keep)
    folder = _free_folder(path, graph, "save")
    graph.warn_of_unsaved()
    with drafting(path) as draft:
        content: dict[str, Any] = {"saved": datetime.now(UTC).isoformat(timespec="seconds")}
        content |= {"extra": tree.encode(extra, draft, "extra")}
        with graph.paused():
            state = tree.encode(graph.get_state(), draft, "the graph's state")
            entries = [keeper.write(draft) for keeper in graph.keepers]
        described = {"pipes": len(graph.roots), "stages": graph.stages(), "mixers": graph.mixed()}
        described |= {"learners": graph.learning()}
        file = draft.commit(content | described | {"state": state, "buffers": entries}, keep)
        for keeper in graph.keepers:
            keeper.committed(file)
        _note_newest(graph, folder / file.name)
    return file


def load(pipe_or_buffer: Any, path: PathLike) -> Any:
    """Takes a graph that the same code has built to where a checkpoint was saved, and returns its `extra`.

    `path` is the folder, for its newest checkpoint, or one of its manifests. Buffers may be loaded without the
    graph that they were saved in, and with None only `extra` is read. If it raises, nothing has changed.
    """
    graph = None if pipe_or_buffer is None else Graph(pipe_or_buffer)
    folder = _free_folder(path := as_path("path", path), graph, "load")
    with opened(path) as checkpoint:
        with reading(checkpoint.file):
            extra = tree.decode(checkpoint.content["extra"], checkpoint)
        if graph is None:
            return extra
        _load(graph, checkpoint)
        _note_newest(graph, [folder / checkpoint.file.name, *manifests(folder).values()][-1])
    for stepper in graph.steppers_within_reach():
        stepper._fb_restore_envs()
    return extra


def _load(graph: Graph, checkpoint: Checkpoint) -> None:
    """Everything is read and checked first. After that, only a user's stage or Ctrl-C can make it fail."""
    content = checkpoint.content
    with reading(checkpoint.file, passing=(RuntimeError, TimeoutError)):
        found = list(graph.differences(content))
    _refuse(checkpoint, found)
    with ExitStack() as unused:
        with reading(checkpoint.file, passing=(MemoryError, OSError)):
            state = tree.decode(content["state"], checkpoint)
            for keeper, saved in zip(graph.keepers, content["buffers"]):
                unused.callback(keeper.finish)
                keeper.prepare(saved, checkpoint)
        with graph.undone_on_error():
            for keeper in graph.keepers:
                keeper.install()
            graph.reset(state)


def _refuse(checkpoint: Checkpoint, found: list[str]) -> None:
    if found:
        raise ValueError(f"{checkpoint.file} is of another graph: {'; '.join(found)}. Build it as it was when saved")


def open_buffer(
    path: PathLike,
    which: int | None = None,
    *,
    unit: Unit | None = None,
    memmap_dir: str | os.PathLike[str] | None = None,
    storage_device: torch.device | str = "cpu",
    device: torch.device | str | None = None,
) -> ReplayBuffer:
    """A new buffer with the settings and contents of a saved one.

    Args:
        path: As for `load`.
        which: Of several buffers or shards, its number, as `fastrl-buffers info` lists them.
        unit: A checkpoint holds no functions, so a Hindsight must be given again. Without it, samples are plain rows.

    The other arguments are ReplayBuffer's.
    """
    folder = _free_folder(path := as_path("path", path), None, "open")  # noqa: F841  A signal handler looks for it.
    with opened(path) as checkpoint:
        with reading(checkpoint.file):
            count = len(every_buffer(checkpoint.content))
        if not count:
            raise ValueError(f"{checkpoint.file} holds no buffer; load it into its graph")
        if (which is None and count > 1) or (which := check_int("which", which or 0, 0)) >= count:
            raise ValueError(f"{checkpoint.file} holds {count} buffer(s); pass which=, from 0 to {count - 1}")
        with reading(checkpoint.file):
            saved = every_buffer(checkpoint.content)[which or 0]
            settings = saved["settings"] | {name: _built(saved["settings"][name]) for name in ("sampler", "unit")}
            settings |= saved["storage"] if str(storage_device) == "cpu" else {}
        places: dict[str, Any] = {"memmap_dir": memmap_dir, "storage_device": storage_device, "device": device}
        with ExitStack() as made:
            buffer = made.enter_context(ReplayBuffer(**settings | {"unit": unit or settings["unit"]}, **places))
            if unit is not None:
                _refuse(checkpoint, list(differences("the buffer", saved["settings"], buffers.settings_of(buffer))))
            with reading(checkpoint.file, passing=(MemoryError, OSError)):
                Contents.read(buffer, saved, checkpoint).install()
            made.pop_all()
    return buffer


def _built(part: dict[str, Any] | None) -> Any:
    if part is None or part["kind"] == "Hindsight":
        return None
    return _PARTS[part["kind"]](**{name: value for name, value in part.items() if name != "kind"})
