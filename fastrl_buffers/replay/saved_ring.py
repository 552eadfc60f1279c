"""A ring as plain data, and a ring rebuilt from such data. Checkpoints and pickles both go through here."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..core.layout import Layout
from ..storage.allocators import Allocator
from ..storage.factory import absorb_any
from ..storage.serials import Counters, slot_views
from ..storage.table import Encoding, Segment
from .linked_rows import state_without_links
from .ring import Ring, RingSettings


class SavedRing(NamedTuple):
    """All that a ring is rebuilt from."""

    oldest: int
    written: int
    table_layout: Layout
    user_keys: int  # How many of that layout's keys the user added. The ids that a unit has counted come after them.
    encoding: Encoding
    rows: Sequence[Segment]
    by_row: Mapping[str, Sequence[Segment]]  # The arrays of `Starts.by_slot`, with one blob a segment.
    state: dict[str, Any]  # As `ring_state` gave it.


def ring_state(ring: Ring) -> dict[str, Any]:
    """The little that is in neither the table nor `Starts.by_slot`, and cannot be worked out from those."""
    oldest, written = ring.serial_range()
    state = ring.linked.get_state(oldest, written) if ring.unit else state_without_links()
    return state | {"first_priority": ring.starts.highest_priority()}


def rebuild_ring(saved: SavedRing, settings: RingSettings, counters: Counters, allocator: Allocator) -> Ring:
    """A new ring with the saved contents, on counters that no other ring uses. It may store rows in another way."""
    user_layout = Layout(dict(list(saved.table_layout.fields.items())[: saved.user_keys]))
    counters.oldest = counters.written = saved.oldest
    ring = Ring.allocate(user_layout, settings, counters, allocator)
    absorb_any(ring.table, saved.table_layout, saved.encoding, saved.rows)
    restore_ring_state(ring, saved.state, saved.by_row)
    return ring


def restore_ring_state(ring: Ring, state: dict[str, Any], by_row: Mapping[str, Sequence[Segment]]) -> None:
    """Gives a new ring, whose table has been filled, its links and priorities. The arguments are as in `SavedRing`."""
    # Version 1 has "highest", the highest priority that was ever set, and gave new rows at least 1.
    first_priority = state["first_priority"] if "first_priority" in state else max(1.0, state["highest"])
    ring.starts.set_highest_priority(first_priority)
    if ring.unit:
        ring.linked.set_state(state)
        ring.relink()
    for name, by_slot in ring.starts.by_slot().items():
        if name == "counts" and ring.linked.has_late_origins and "origins" not in state:
            continue  # The release that saved these counts did not open an episode after each flag.
        for segment in by_row[name]:
            segment.blobs[0].read_into(slot_views(by_slot, segment.first, segment.stop))
    ring.starts.repair()
