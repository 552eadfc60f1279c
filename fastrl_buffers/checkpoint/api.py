"""The public functions `save`, `load` and `open_buffer`."""

import inspect
import os
import sys
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import torch

from ..core.checks import check_int
from ..core.files import PathLike, as_path, reading
from ..core.pipe import Pipe
from ..replay.buffer import ReplayBuffer
from ..replay.samplers import SamplerBase
from ..replay.saved_parts import build_part
from ..replay.units import Unit
from ..storage.factory import RowsNotSaved
from ..system.call_stack import calls_to
from .buffer_entry import decode_annealed, settings_of
from .buffer_saver import BufferSaver, every_buffer
from .encoding import decode, encode
from .folder import Checkpoint, drafting, manifests, opened
from .graph import Graph
from .mismatches import differences
from .unsaved_state import warn_of_unsaved_state


def save(pipe_or_buffer: Any, path: PathLike, extra: Any = None, *, keep: int = 1) -> Path:
    """Adds a checkpoint to the folder `path`, and returns the path of its manifest.

    The save is atomic: if it fails or is killed, the folder's earlier checkpoints still load.

    Args:
        pipe_or_buffer: The last stage of a graph, a buffer, a Mixer, a Cloning, or a list of these.
        path: The checkpoint folder. Data that the folder already holds is not written again.
        extra: Anything else to save, such as the state dicts of a model and its optimiser. It may hold numbers, text,
            bytes, tensors and arrays, in dicts, lists and tuples.
        keep: How many checkpoints to keep in the folder, including this one.
    """
    graph = Graph(pipe_or_buffer)
    path = as_path("path", path)
    keep = check_int("keep", keep)
    folder = _resolve_folder(path, graph, "save")
    with drafting(path) as draft:
        time = datetime.now(UTC).isoformat(timespec="seconds")
        encoded_extra = encode(extra, draft, "extra")
        with graph.paused():
            warn_of_unsaved_state(graph)
            state = encode(graph.get_state(), draft, "the graph's state")
            buffer_entries = [saver.write(draft) for saver in graph.savers]
        content = {
            "saved": time,
            "extra": encoded_extra,
            "pipes": len(graph.roots),
            "stages": graph.stage_entries(),
            "mixers": graph.mixer_entries(),
            "learners": graph.learner_entries(),
            "state": state,
            "buffers": buffer_entries,
        }
        manifest = draft.commit(content, keep)
        for saver in graph.savers:
            saver.committed(manifest)
        _remember_newest(graph, folder / manifest.name)
    return manifest


def load(pipe_or_buffer: Any, path: PathLike) -> Any:
    """Restores a graph from a checkpoint, and returns the checkpoint's `extra`. If it raises, nothing has changed.

    Args:
        pipe_or_buffer: What was given to `save`, built again by the same code. Buffers may also be loaded without
            the graph that they were saved in. With None, only `extra` is read.
        path: A checkpoint folder, whose newest checkpoint is loaded, or one of the folder's manifests.
    """
    graph = None if pipe_or_buffer is None else Graph(pipe_or_buffer)
    path = as_path("path", path)
    folder = _resolve_folder(path, graph, "load")
    with opened(path) as checkpoint:
        with reading(checkpoint.file):
            extra = decode(checkpoint.content["extra"], checkpoint)
        if graph is None:
            return extra
        _restore_graph(graph, checkpoint)
        newest = next(reversed(manifests(folder).values()), folder / checkpoint.file.name)
        _remember_newest(graph, newest)
    for stepper in graph.steppers_outside_foreign_threads():
        stepper._fb_restore_envs()
    return extra


def _restore_graph(graph: Graph, checkpoint: Checkpoint) -> None:
    """Reads and checks everything before it changes the graph. After that, only a user's stage or Ctrl-C can fail."""
    content = checkpoint.content
    with reading(checkpoint.file, passing=(RuntimeError, TimeoutError)):
        mismatches = list(graph.differences(content))
    _require_no_mismatch(checkpoint, mismatches)
    with ExitStack() as cleanup:
        with reading(checkpoint.file, passing=(MemoryError, OSError, RowsNotSaved)):
            state = decode(content["state"], checkpoint)
            for saver, entry in zip(graph.savers, content["buffers"]):
                cleanup.callback(saver.finish)
                saver.prepare(entry, checkpoint)
        with graph.undone_on_error():
            for saver in graph.savers:
                saver.install()
            graph.reset(state)


def _require_no_mismatch(checkpoint: Checkpoint, mismatches: list[str]) -> None:
    if mismatches:
        raise ValueError(
            f"{checkpoint.file} is of another graph: {'; '.join(mismatches)}. Build the graph as it was when saved"
        )


def open_buffer(
    path: PathLike,
    which: int | None = None,
    *,
    unit: Unit | None = None,
    sampler: SamplerBase | None = None,
    memmap_dir: str | os.PathLike[str] | None = None,
    storage_device: torch.device | str = "cpu",
    device: torch.device | str | None = None,
) -> ReplayBuffer:
    """Builds a new ReplayBuffer with the settings and rows of one in a checkpoint.

    Args:
        path: A checkpoint folder, whose newest checkpoint is read, or one of the folder's manifests.
        which: The number of the buffer or shard, as `fastrl-buffers info` lists it. It is needed if there are several.
        unit: The buffer's Hindsight, if it had one, since a checkpoint cannot store its reward function. Without it,
            such a buffer samples plain rows.
        sampler: The buffer's sampler, if that was or held a `Sampler` of your own. Without it, Uniform stands in.

    The other arguments are ReplayBuffer's.
    """
    path = as_path("path", path)
    folder = _resolve_folder(path, None, "open")  # noqa: F841 - `_resolve_folder` looks for it on the stack.
    with opened(path) as checkpoint:
        entry = _choose_buffer(checkpoint, which)
        with reading(checkpoint.file):
            arguments = dict(entry["settings"])
            annealed = decode_annealed(entry, checkpoint)
            for name, given in (("sampler", sampler), ("unit", unit)):
                arguments[name] = build_part(arguments[name], annealed[name]) if given is None else given
            if str(storage_device) == "cpu":
                arguments |= entry["storage"]
        with ExitStack() as closed_on_error:
            buffer = closed_on_error.enter_context(
                ReplayBuffer(**arguments, memmap_dir=memmap_dir, storage_device=storage_device, device=device)
            )
            for name, given in (("sampler", sampler), ("unit", unit)):
                if given is not None:
                    mismatches = differences("the buffer", {name: entry["settings"][name]}, settings_of(buffer))
                    _require_no_mismatch(checkpoint, list(mismatches))
            with reading(checkpoint.file, passing=(MemoryError, OSError, RowsNotSaved)):
                saver = BufferSaver(buffer)
                saver.prepare(entry, checkpoint)
                saver.install()
                saver.finish()
            closed_on_error.pop_all()
    return buffer


def _choose_buffer(checkpoint: Checkpoint, which: int | None) -> dict[str, Any]:
    """Returns the manifest's entry for buffer number `which`. None stands for the only buffer."""
    with reading(checkpoint.file):
        entries = every_buffer(checkpoint.content)
    count = len(entries)
    if not count:
        raise ValueError(f"{checkpoint.file} holds no buffer; load it into its graph")
    number = check_int("which", which or 0, 0)
    if number >= count or (which is None and count > 1):
        raise ValueError(f"{checkpoint.file} holds {count} buffer(s); pass which=, from 0 to {count - 1}")
    return entries[number]


def _resolve_folder(path: Path, graph: Graph | None, verb: Literal["save", "load", "open"]) -> Path:
    """Returns the checkpoint's folder, and raises if this call would deadlock.

    That happens when a signal handler needs a lock that is held by the very call which it interrupted. Such calls are
    found on the stack, so `save`, `load` and `open_buffer` must each keep the result in a local named `folder`.
    """
    folder = (path if path.is_dir() or verb == "save" else path.parent).resolve()
    remedy = f"a signal handler should set a flag, and {verb} at the next item, as Checkpointer's save_on does"
    inside_buffer = graph is not None and graph.interrupts_a_buffer()
    frames = [inspect.currentframe()]
    if inside_buffer:  # Another thread's save may be waiting for the buffer that this thread is inside.
        frames = list(sys._current_frames().values())  # noqa: SLF001
    conflicting = (save, load, open_buffer) if verb == "save" else (save,)
    for frame in frames:
        for call_locals in calls_to(conflicting, frame):
            if call_locals.get("folder") == folder:
                raise RuntimeError(f"cannot {verb} {folder} during a save or load of it; {remedy}")
    if inside_buffer and graph is not None and (verb == "load" or graph.has_prefetch()):
        raise RuntimeError(f"cannot {verb} inside another call to the same buffer; {remedy}")
    return folder


def _remember_newest(graph: Graph, manifest: Path) -> None:
    """Records a folder's newest manifest on the graph's pipes, so that a Checkpointer can spot other runs' saves."""
    for root in graph.roots:
        if isinstance(root, Pipe):
            root._fb_checkpoints = {**root._fb_checkpoints, manifest.parent: manifest}


def newest_seen_by(node: object, folder: Path) -> Path | None:
    """Returns the manifest that was the folder's newest when this pipe was last saved there or loaded from there."""
    return node._fb_checkpoints.get(folder.resolve()) if isinstance(node, Pipe) else None
