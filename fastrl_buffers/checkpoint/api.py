"""The public functions `save`, `load` and `open_buffer`."""

import os
import secrets
import threading
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import torch

from ..core.checks import check_int
from ..core.files import PathLike, as_path, reading
from ..replay.buffer import ReplayBuffer
from ..replay.samplers import Sampler
from ..replay.saved_parts import build_part
from ..replay.units import Unit
from ..stages.prefetch import is_reading_ahead
from ..storage.factory import RowsNotSaved
from . import runs
from .buffer_entry import decode_annealed, settings_of
from .buffer_saver import BufferSaver, every_buffer
from .encoding import decode, encode
from .folder import Checkpoint, Draft, drafting, manifests, opened
from .graph import Graph
from .mismatches import Origin, differences, outline_of
from .retention import count_flaws, expired, keep_of_graph
from .unsaved_state import require_all_state


def save(pipe_or_buffer: Any, path: PathLike, extra: Any = None, *, keep: int = 1) -> Path:
    """Adds a checkpoint to the folder `path`, and returns the path of its manifest.

    It raises a RuntimeError if the graph has state that a checkpoint cannot carry.

    The save is atomic: if it fails or is killed, the folder's earlier checkpoints still load. It deletes only
    checkpoints of the same graph, and never the last whose `extra` is finite for one whose `extra` is not.

    Args:
        pipe_or_buffer: The last stage of a graph, a buffer, a Mixer, a Cloning, or a list of these.
        path: The checkpoint folder. Data that the folder already holds is not written again.
        extra: Anything else to save, such as the state dicts of a model and its optimiser. It may hold numbers, text,
            bytes, tensors and arrays, in dicts, lists and tuples.
        keep: How many checkpoints of this graph to keep, including this one. If the folder keeps more, that holds.
    """
    graph = Graph(pipe_or_buffer)
    return write_checkpoint(graph, as_path("path", path), extra, check_int("keep", keep), by_checkpointer=False)


def write_checkpoint(graph: Graph, path: Path, extra: Any, keep: int, *, by_checkpointer: bool) -> Path:
    """As `save`. A Checkpointer's `keep` may be lower than the folder's, since it deletes only its own run's."""
    call = begin_call(path, graph, "save")
    folder = call.folder
    with call.under_way, drafting(path) as draft:
        older = draft.older
        if by_checkpointer:
            runs.require_no_rival(graph, folder, older)
        content = write_content(graph, extra, draft)
        if not by_checkpointer:
            keep = max(keep, keep_of_graph(older, outline_of(content)))
        checkpoint_id, flaws = secrets.token_hex(8), count_flaws(extra)
        place = runs.advance(graph, folder, older, checkpoint_id)
        origin = Origin(checkpoint_id, place.run, by_checkpointer, place.replaces, keep, flaws)
        manifest, summary = draft.commit(content | {"origin": origin._asdict()})
        for saver in graph.savers:
            saver.committed(manifest)
        draft.delete(expired(path, older, summary))
    return manifest


def write_content(graph: Graph, extra: Any, draft: Draft) -> dict[str, Any]:
    """Puts the data files into the draft, and returns what the manifest says of the graph and of `extra`."""
    time = datetime.now(UTC).isoformat(timespec="seconds")
    encoded_extra = encode(extra, draft, "extra")
    with graph.paused():
        require_all_state(graph)
        state = encode(graph.get_state(), draft, "the graph's state")
        buffer_entries = [saver.write(draft) for saver in graph.savers]
    return {
        "saved": time,
        "extra": encoded_extra,
        "pipes": len(graph.roots),
        "stages": graph.stage_entries(),
        "mixers": graph.mixer_entries(),
        "mixer_settings": graph.mixer_settings(),
        "learners": graph.learner_entries(),
        "state": state,
        "buffers": buffer_entries,
    }


def load(pipe_or_buffer: Any, path: PathLike) -> Any:
    """Restores a graph from a checkpoint, and returns the checkpoint's `extra`. If it raises, nothing has changed.

    Args:
        pipe_or_buffer: What was given to `save`, built again by the same code. Buffers may also be loaded without
            the graph that they were saved in. With None, only `extra` is read.
        path: A checkpoint folder, whose newest checkpoint of this graph is loaded, or one of the folder's manifests.
    """
    graph = None if pipe_or_buffer is None else Graph(pipe_or_buffer)
    path = as_path("path", path)
    call = begin_call(path, graph, "load")

    def is_wanted(checkpoint: Checkpoint) -> bool:
        if graph is not None:
            return not _mismatches(graph, checkpoint)
        with reading(checkpoint.file):
            return checkpoint.content["extra"] is not None

    with call.under_way, opened(path, is_wanted) as checkpoint:
        with reading(checkpoint.file):
            extra = decode(checkpoint.content["extra"], checkpoint)
        if graph is None:
            return extra
        _restore_graph(graph, checkpoint)
        origin = checkpoint.summary.origin
        newest = max(manifests(call.folder), default=0)
        runs.set_place(graph, call.folder, runs.Place(origin.run, newest, replaces=origin.replaces))
    for stepper in graph.steppers_outside_foreign_threads():
        stepper._fb_restore_envs()
    return extra


def _mismatches(graph: Graph, checkpoint: Checkpoint) -> list[str]:
    with reading(checkpoint.file, passing=(RuntimeError, TimeoutError)):
        return list(graph.differences(checkpoint.content))


def _restore_graph(graph: Graph, checkpoint: Checkpoint) -> None:
    """Reads and checks everything before it changes the graph. After that, only a user's stage or Ctrl-C can fail."""
    content = checkpoint.content
    _require_no_mismatch(checkpoint, _mismatches(graph, checkpoint))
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
            _require_no_mismatch(checkpoint, list(graph.followed_gamma_differences(content)))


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
    sampler: Sampler | None = None,
    memmap_dir: str | os.PathLike[str] | None = None,
    storage_device: torch.device | str = "cpu",
    device: torch.device | str | None = None,
) -> ReplayBuffer:
    """Builds a new ReplayBuffer with the settings and rows of one in a checkpoint.

    Args:
        path: A checkpoint folder, whose newest checkpoint with a buffer is read, or one of the folder's manifests.
        which: The number of the buffer or shard, as `fastrl-buffers info` lists it. It is needed if there are several.
        unit: The buffer's Hindsight, if it had one, since a checkpoint cannot store its reward function. Without it,
            the rows can be read, but `sample` raises.
        sampler: Likewise the buffer's sampler, if that was or held a `Sampler` of your own.

    The other arguments are ReplayBuffer's.
    """
    path = as_path("path", path)
    call = begin_call(path, None, "open")
    with call.under_way, opened(path, lambda checkpoint: bool(checkpoint.content["buffers"])) as checkpoint:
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


@dataclass(eq=False)
class _Call:
    """A call of `save`, `load` or `open_buffer`. Its lock serves as a flag that no Ctrl-C can leave set."""

    folder: Path
    verb: str
    thread: int = field(default_factory=threading.get_ident)
    under_way: threading.Lock = field(default_factory=threading.Lock)


_calls: set[weakref.ref[_Call]] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_calls.clear)


def begin_call(path: Path, graph: Graph | None, verb: Literal["save", "load", "open"]) -> _Call:
    """Raises if this call would deadlock, as when a signal handler needs a lock of the call that it interrupted."""
    call = _Call((path if path.is_dir() or verb == "save" else path.parent).resolve(), verb)
    remedy = f"a signal handler should set a flag, and {verb} at the next item, as Checkpointer's save_on does"
    inside_buffer = graph is not None and graph.interrupts_a_buffer()
    for other in [reference() for reference in list(_calls)]:
        if other is None or not other.under_way.locked() or other.folder != call.folder:
            continue
        # Another thread's save may be waiting for the buffer that this thread is inside.
        if "save" in (verb, other.verb) and (other.thread == call.thread or inside_buffer):
            raise RuntimeError(f"cannot {verb} {call.folder} during a save or load of it; {remedy}")
    prefetches = 0 if graph is None else len(graph.prefetches())
    if inside_buffer and (verb == "load" or prefetches):
        raise RuntimeError(f"cannot {verb} inside another call to the same buffer; {remedy}")
    if prefetches > 1 and is_reading_ahead():
        raise RuntimeError(f"cannot {verb} in a Prefetch's thread, which another may wait for; {verb} in your own loop")
    _calls.add(weakref.ref(call, _calls.discard))
    return call
