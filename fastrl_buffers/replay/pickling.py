"""A buffer's state for pickle and copy: plain data with a version, which names no private class.

Apart from the sampler, the unit and any table's class or dataset's reader, it holds only builtin values, arrays,
tensors and devices. A buffer in RAM is stored with its contents, in the form that a checkpoint uses. One with
`memmap_dir` is stored as the path of its files.
"""

from pathlib import Path
from typing import Any

import numpy as np

from ..core.layout import Layout
from ..core.leaves import CPU
from ..storage.allocators import Ram
from ..storage.memmap import SharedFolder
from ..storage.serials import Counters, batches_of, slot_views
from ..storage.table import ArrayBlob, Segment
from ..system import processes
from . import feeding
from .internals import BufferInternals
from .old_pickles import upgrade_encoding
from .ring import Ring, RingSettings, SavedRing, rebuild_ring, ring_state

# Version 4 lacks ragged keys, version 3 also `table` and `spec`, and version 2 also `compress` and `source`.
# `old_pickles.py` upgrades version 1.
VERSION = 5
_SEGMENT_BYTES = 1 << 26  # As the rows are stored. Each segment repeats the frames that it shares with the one before.
State = dict[str, Any]


def state_of(internals: BufferInternals) -> State:
    """A snapshot, which shares no array with the buffer: pickle reads it later, when another thread may be adding."""
    settings = internals.settings
    state = {
        "version": VERSION,
        "capacity": settings.capacity,
        "sampler": settings.sampler,
        "unit": settings.unit,
        **settings.frames._asdict(),
        "storage_device": settings.storage_device,
        "device": internals.device,
        "seed": internals.seed,
        "freeze_when_full": internals.freeze_when_full,
        "memmap_dir": internals.memmap_dir,
        "folder": None if internals.folder is None else str(internals.folder.path),
        "closed": internals.is_closed,
        "source": settings.source,
        "table": settings.table,
        "spec": feeding.plain_fields(internals.spec),
    }

    def changing_parts(ring: Ring | None) -> State:
        return {"rng": internals.rng.bit_generator.state, "contents": None if ring is None else _contents_of(ring)}

    if internals.is_closed or internals.folder is not None:
        return state | changing_parts(None)
    return state | internals.use(changing_parts)


def _contents_of(ring: Ring) -> State:
    oldest, written = ring.serial_range()
    table = ring.table
    rows_per_segment = 1 + _SEGMENT_BYTES * (written - oldest) // max(1, table.nbytes)
    segments = [
        {"start": start, "stop": stop, "blobs": [np.concatenate(arrays) for arrays in table.export(start, stop)]}
        for start, stop in batches_of(oldest, written, rows_per_segment)
    ]
    by_slot = ring.starts.by_slot()
    return {
        "oldest": oldest,
        "written": written,
        "layout": table.layout.to_json(),
        "user_keys": len(ring.layout.keys),
        "encoding": table.encoding,
        "segments": segments,
        "by_row": {name: np.concatenate(slot_views(array, oldest, written)) for name, array in by_slot.items()},
        "state": ring_state(ring),
    }


def require_known_version(state: State, version: int, owner: str) -> None:
    if state["version"] not in range(2, version + 1):
        raise ValueError(
            f"this {owner} was pickled in format version {state['version']!r}, not {version}; upgrade fastrl_buffers"
        )


def internals_from(state: State) -> BufferInternals:
    require_known_version(state, VERSION, "ReplayBuffer")
    settings = RingSettings(
        capacity=state["capacity"],
        sampler=state["sampler"],
        unit=state["unit"],
        optimize_memory=state["optimize_memory"],
        frame_axis=state["frame_axis"],
        storage_device=CPU if state["storage_device"] == CPU else state["storage_device"],
        compress=state.get("compress", False),
        source=state.get("source"),
        table=state.get("table"),
    )
    internals = BufferInternals(
        settings, device=state["device"], seed=state["seed"], freeze_when_full=state["freeze_when_full"]
    )
    internals.rng.bit_generator.state = state["rng"]
    internals.spec = feeding.restored(internals.spec, state.get("spec", {}))
    internals.is_closed = state["closed"]
    if state["folder"] is not None:
        internals.share_folder(SharedFolder.attach(Path(state["folder"])), state["memmap_dir"])
        internals.rng_process = None
        return internals
    # A snapshot draws what its original would, unless it turns out to be in a fork or in a DataLoader's worker.
    internals.rng_process = processes.Process(processes.current.lineage)
    if state["contents"] is not None:
        ring = rebuild_ring(_saved_ring(state["contents"], settings), settings, Counters.new(), Ram())
        internals.install(ring, ring.counters.array)
    return internals


def _saved_ring(contents: State, settings: RingSettings) -> SavedRing:
    def segment(start: int, stop: int, blobs: list[Any]) -> Segment:
        return Segment(start, start, stop, [ArrayBlob(blob) if type(blob) is np.ndarray else blob for blob in blobs])

    oldest, written = contents["oldest"], contents["written"]
    by_row = {name: [] if a is None else [segment(oldest, written, [a])] for name, a in contents["by_row"].items()}
    return SavedRing(
        oldest=oldest,
        written=written,
        table_layout=Layout.from_json(contents["layout"]),
        user_keys=contents["user_keys"],
        encoding=upgrade_encoding(contents["encoding"], settings.source),
        rows=[segment(saved["start"], saved["stop"], saved["blobs"]) for saved in contents["segments"]],
        by_row=by_row,
        state=contents["state"],
    )
