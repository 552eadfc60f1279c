"""A ReplayBuffer's entry in a checkpoint's manifest: how it is written, and how a ring is read from it."""

from typing import Any

from ..core.layout import Layout
from ..core.spec import Spec
from ..replay.buffer import ReplayBuffer
from ..replay.feeding import plain_fields
from ..replay.ring import Ring, RingSettings, SavedRing, rebuild_ring, ring_state
from ..storage.allocators import Allocator
from ..storage.factory import can_absorb
from ..storage.serials import Counters, batches_of, slot_views
from ..storage.table import Segment
from .encoding import decode, encode
from .folder import Checkpoint, Draft
from .segments import FileBlob, read_segments, remember_segments, write_segments
from .upgrades import pools_of

BufferEntry = dict[str, Any]


def settings_of(buffer: ReplayBuffer) -> dict[str, Any]:
    """What a buffer must share with the one that was saved. Where and how it stores its rows may differ."""
    return {
        "capacity": buffer.capacity,
        "freeze_when_full": buffer._fb_internals.freeze_when_full,
        "sampler": buffer.sampler._fb_describe(),
        "unit": buffer.unit and buffer.unit._fb_describe(),
    }


def encode_annealed(settings: RingSettings, draft: Draft) -> dict[str, Any]:
    """The part of an entry that has the state of the sampler and the unit."""
    return {"annealed": encode(settings.get_state(), draft, "the state of a buffer's sampler and unit")}


def decode_annealed(entry: BufferEntry, checkpoint: Checkpoint) -> dict[str, Any]:
    """The state for `RingSettings.set_state`."""
    if checkpoint.version == 1:
        return {"sampler": {"beta": entry["beta"]}, "unit": {}}
    return dict(decode(entry["annealed"], checkpoint))


def spec_entries(spec: Spec) -> dict[str, Any]:
    """The part of an entry that says what the buffer was fed."""
    fields = plain_fields(spec)
    return {"tasks": list(fields.pop("tasks", {}).items()), "spec": fields}


def saved_spec(entry: BufferEntry) -> dict[str, Any]:
    """The fields that `spec_entries` was given. Older entries have only the tasks."""
    return dict(entry.get("spec", {})) | ({"tasks": dict(entry["tasks"])} if entry["tasks"] else {})


def describe_keys(layout: Layout) -> dict[str, str]:
    return {repr(key): str(field) for key, field in layout.fields.items()}


def user_layout(entry: BufferEntry) -> Layout:
    """The layout of the rows as they were added, without the ids that a unit has counted for them."""
    return Layout.from_json(entry["layout"][: entry["given"]])


def write_entry(buffer: ReplayBuffer, ring: Ring | None, draft: Draft) -> BufferEntry:
    """Puts the buffer's files into the draft, and returns its entry. Call it inside `BufferInternals.use`."""
    internals = buffer._fb_internals
    oldest, written = internals.serial_range()
    entry: BufferEntry = encode_annealed(internals.settings, draft) | {
        "settings": settings_of(buffer),
        "oldest": oldest,
        "written": written,
        "rng": internals.rng.bit_generator.state,
        "layout": None,
        **spec_entries(internals.spec),
        "storage": internals.settings.frames._asdict(),
    }
    if ring is None:
        return entry
    rows_per_file = 1 << max(13, (written - oldest).bit_length() - 6)  # Of the priorities and counts.
    batches = batches_of(oldest, written, rows_per_file)
    entry |= {
        "layout": ring.table.layout.to_json(),
        "given": len(ring.layout.keys),
        "pools": ring.table.encoding,
        "segments": write_segments(ring, draft),
        "state": encode(ring_state(ring), draft, "a buffer's state"),
        "part": rows_per_file,
        "by_row": {
            name: [draft.put(*slot_views(by_slot, start, stop)) for start, stop in batches]
            for name, by_slot in ring.starts.by_slot().items()
        },
    }
    remember_segments(ring, draft.folder, entry["segments"])
    return entry


def read_ring(
    entry: BufferEntry, checkpoint: Checkpoint, settings: RingSettings, counters: Counters, allocator: Allocator
) -> Ring:
    """A new ring with the entry's rows and priorities."""
    oldest, written = entry["oldest"], entry["written"]
    if not 0 <= oldest <= written <= oldest + settings.capacity:
        raise ValueError(f"its rows {oldest} to {written} do not fit a capacity of {settings.capacity}")
    batches = batches_of(oldest, written, entry["part"])
    saved = SavedRing(
        oldest=oldest,
        written=written,
        table_layout=Layout.from_json(entry["layout"]),
        user_keys=entry["given"],
        encoding=pools_of(entry, checkpoint.version, settings.source),
        rows=read_segments(entry["segments"], checkpoint, oldest, written, settings.capacity),
        by_row={
            name: [
                Segment(start, start, stop, [FileBlob(checkpoint, file)])
                for (start, stop), file in zip(batches, files, strict=True)
            ]
            for name, files in entry["by_row"].items()
        },
        state=decode(entry["state"], checkpoint),
    )
    ring = rebuild_ring(saved, settings, counters, allocator)
    if ring.unit and saved.state["reader"]["next_obs"]:
        ring.linked.note_break()  # If the next rows show that the env has restarted since, that is no error.
    if can_absorb(ring.table, saved.table_layout, saved.encoding):  # Then it would write the same files.
        remember_segments(ring, checkpoint.folder, entry["segments"])
    return ring
