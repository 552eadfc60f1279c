"""Ring: a buffer's rows, with the links and priorities that go with them. It exists once the keys are known.

The table's rows are always whole. Everything else can be worked out from the rows and their priorities. So a change
sets `counters.dirty` while it runs, and the next caller who finds it still set calls `repair`.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from ..core.devices import send
from ..core.layout import Layout
from ..core.leaves import CPU, Key, key_path, keys_under
from ..core.rows import Rows
from ..core.settings import is_ours
from ..core.spec import Spec
from ..core.steps import FINAL_OBS_MISSING, IDS, MARKS, reads_next, refuse_keys
from ..kernels import memory, sampling, sumtree
from ..kernels.linked_append import append_and_link, append_values_and_link
from ..kernels.memory import handles_of
from ..kernels.objects import append_values
from ..storage.allocators import Allocator, CountingAllocator, SizeCounter
from ..storage.factory import absorb_any, gains_from_optimize_memory, new_buffer_table, undecoded, users_table
from ..storage.pool_choice import Compress, FrameOptions
from ..storage.serials import Counters, batches_of, slot_views
from ..storage.table import Encoding, Into, NewTable, Segment, Table
from .argument_checks import UnknownKey
from .base import Keys
from .dead_ends import dead_ends_at, may_have_dead_ends, swapped, with_spares
from .linked_rows import LinkedRows, state_without_links
from .row_reader import ADDED_TO_ROWS, RowReader, Steps
from .samplers import Sampler, kept_by, prioritized_in
from .starts import Starts
from .units import MOST_STEPS, Unit, checked_entries, dimensions_under, require_capacity

_BLOCKS = 4096  # Updates are counted for this many parts of the ring, so that a save can skip the unchanged ones.
_MOST_READERS = 64


Errors = tuple[np.ndarray, np.ndarray]  # One error for each row, and their priorities if the sampler has any.


class RowSource(Protocol):
    @property
    def checksum(self) -> str:
        """It tells apart sources of as many rows."""

    def new_table(self, counters: Counters) -> Table:
        """A table that reads the source's rows, which have all three ids."""


class RingSettings(NamedTuple):
    """Those of ReplayBuffer's arguments that shape its ring."""

    capacity: int
    sampler: Sampler
    unit: Unit | None
    optimize_memory: bool
    frame_axis: int | None
    storage_device: torch.device
    compress: Compress = False
    source: RowSource | None = None  # Where the rows lie, if they are a dataset's.
    table: NewTable | None = None  # A user's own.

    @property
    def frames(self) -> FrameOptions:
        return FrameOptions(self.optimize_memory, self.frame_axis, self.compress)

    def at_rate(self, fps: float | None) -> "RingSettings":
        """The settings for rows of this rate. They differ only if the unit counts in seconds, and has no rate yet."""
        unit = self.unit and self.unit._fb_at_rate(fps)  # noqa: SLF001
        if unit is self.unit:
            return self
        require_capacity(unit, self.capacity)
        return self._replace(unit=unit)

    def get_state(self) -> dict[str, Any]:
        """What may change in the sampler and the unit during a run, such as `beta`."""
        return {"sampler": self.sampler._fb_get_state(), "unit": {} if self.unit is None else self.unit._fb_get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        self.sampler._fb_set_state(state["sampler"])
        if self.unit is not None:
            self.unit._fb_set_state(state["unit"])


class Ring:
    """A buffer's contents: its table of rows, their links under a unit, and what the sampler sees of them.

    `layout` has the keys that the user adds. Under a unit, `table.layout` also has any ids that the user leaves out.
    """

    linked: LinkedRows  # Only under a unit.
    fewest_steps = 0  # Of the sequences that a user's unit has given. An `index` with fewer has been cut.

    def __init__(self, layout: Layout, settings: RingSettings, counters: Counters, allocator: Allocator) -> None:
        self.capacity, self.sampler, self.unit = settings.capacity, settings.sampler, settings.unit
        self.counters = counters
        self.generation = counters.generation  # If the counters move on from it, a load has replaced this ring.

        ids = {name: MARKS.fields[name] for name in IDS if self.unit and name not in layout.fields}
        stored = Layout(layout.fields | ids, settings.storage_device)
        self.layout = stored.select(layout.keys)
        if settings.source is not None:
            self.table = settings.source.new_table(counters)
            self.layout = self.table.layout
        elif settings.table is not None:
            self.table = users_table(settings.table, stored, self.capacity, counters, allocator)
        else:
            by_key = self.unit is not None and self.unit.reads_by_key
            self.table = new_buffer_table(stored, self.capacity, counters, allocator, settings.frames, by_key)

        beside_rows, sampler, unit = CountingAllocator(allocator), self.sampler, self.unit
        if unit:
            unit._fb_require_rate()  # noqa: SLF001
            self.linked = LinkedRows(
                self.table,
                self.layout,
                beside_rows,
                unit_name=type(unit).__name__,
                gives_is_first="is_first" in unit.adds,
                start_rule=unit.start_rule,
            )
        prioritized = prioritized_in(sampler)
        self.starts = Starts(
            self.table,
            self.capacity,
            beside_rows,
            self.linked.counts if unit else None,
            keeps=kept_by(sampler),
            has_priorities=sampler.priority_of is not None,
            tracks_lowest=prioritized is not None and prioritized.normalize == "buffer",
            skips_dead_ends=may_have_dead_ends(self.layout) and (unit is None or unit._fb_bootstraps),
        )
        self._bytes_beside_rows = beside_rows.nbytes
        self.readers: dict[Any, RowReader] = {}  # By the arguments of `reader`.
        self._tells_of_adds = sampler.on_add is not None
        self._tells_of_errors = sampler.on_update_priority is not None
        self._add_is_atomic = self.table.appends_atomically and not (unit or sampler.priority_of or sampler.on_add)
        is_plain = self.table.is_only_packed_rows and self.layout.fits_numpy and self.layout.width > 0
        self.takes_values = is_plain and not sampler.on_add and (not unit or self.linked.may_append_in_kernel)
        self._cuts_on_device = bool(self.layout.device_or_none and unit and unit.read_on_device) and (
            unit is not None and unit.start_rule.least_rows == 1
        )
        self._trusts_unit = is_ours(type(unit))

        self._block_rows = -(-self.capacity // _BLOCKS)
        self._updates_by_block = allocator.array("updates", (-(-self.capacity // self._block_rows),), np.int64)
        self.saved_segments: dict[str, Any] = {}  # By checkpoint folder, the files there that hold rows of this ring.

    @classmethod
    def for_rows(
        cls, leaves: dict[Key, Any], count: int, settings: RingSettings, counters: Counters, allocator: Allocator
    ) -> "Ring":
        """An empty ring for rows like these. Whatever is wrong with them is found before anything is allocated."""
        layout = Layout.of(leaves, CPU)
        refuse_keys("ReplayBuffer", layout.keys, ("index", "weight"))
        rows = Layout.of(leaves, settings.storage_device).check(leaves, count)
        if settings.unit:  # A dry run checks the rows' ids, and allocates nothing.
            cls(layout, settings, counters, SizeCounter()).linked.with_all_ids(rows)
        return cls.allocate(layout, settings, counters, allocator)

    @classmethod
    def allocate(cls, layout: Layout, settings: RingSettings, counters: Counters, allocator: Allocator) -> "Ring":
        """An empty ring for this layout, if there is room for it when it is full."""
        size = SizeCounter()
        cls(layout, settings, counters, size)
        if settings.unit:
            settings.unit.check(layout)
        what = f"capacity={settings.capacity:,} rows of {layout.width:,} bytes"
        remedy = "lower capacity, store smaller dtypes"
        if settings.compress:
            what += ", without their compressed frames,"
        elif settings.optimize_memory:
            remedy += ", use compress"
            what += ", with room for one new frame a row,"
        elif gains_from_optimize_memory(layout):
            remedy += ", use optimize_memory"
        allocator.require_room(size.nbytes, what, remedy)
        try:
            ring = cls(layout, settings, counters, allocator)
        except MemoryError as error:
            raise MemoryError(f"{what} cannot be allocated ({error}); lower capacity") from error
        allocator.publish_layout(layout)
        return ring

    def serial_range(self) -> tuple[int, int]:
        """The serial numbers of the oldest row that is held, and of the next row to be added."""
        return self.counters.serial_range(self.capacity)

    @property
    def nbytes(self) -> int:
        """The bytes of the rows held, with their share of the links, the priorities and what the sampler keeps."""
        oldest, written = self.serial_range()
        return self.table.nbytes + self._bytes_beside_rows * (written - oldest) // self.capacity

    def append_values(self, item: Any, is_one_row: bool) -> range | None:
        """Adds an item of a usual form, if the ring `takes_values`. Otherwise the result is empty, or None."""
        layout, counters = self.layout, self.counters
        data: Any = self.table.packed_rows
        if counters.dirty:
            return None
        if type(item) is Rows:
            if item.layout is not layout.twin:
                return None
            count, handles = item.count, item.handles
        elif type(item) is TensorDict and (tensors := layout.usual_tensors(item)) is not None:
            count, handles = item.batch_size[0], handles_of(tensors)
        else:
            count, handles = 0, b""  # The kernel may find arrays and numbers in it.

        if self.unit is None:
            if not count:
                return range(
                    *append_values(layout.plan.table, id(item), is_one_row, data, counters.array, layout.columns)
                )
            first = memory.append(data, counters.array, layout.columns, handles, count)
            return range(first, first + count)
        if (arrays := self.linked.kernel_arrays) is None:
            return None
        ring = data, counters.array, self.table.layout.columns, arrays.handles, self.starts.tree_arrays.handles
        if not count:
            return range(*append_values_and_link(layout.plan.table, id(item), is_one_row, *ring))
        return range(*append_and_link(*ring, handles, count))

    def add(self, rows: Rows, errors: Errors | None, only_while_there_is_room: bool = False) -> range:
        """Returns the serial numbers of the rows that went in."""
        counters, count = self.counters, rows.count
        first = counters.written
        if only_while_there_is_room and count > (room := self.capacity - first + self.serial_range()[0]):
            rows, count = Rows(rows.layout, room, [tensor[:room] for tensor in rows.tensors]), room
            errors = errors and (errors[0][:room], errors[1][:room])
        if errors is None and self._add_is_atomic:
            self.table.append(rows)
        elif count:
            self._add_and_follow_up(rows, errors)
        return range(first, first + count)

    def _add_and_follow_up(self, rows: Rows, errors: Errors | None) -> None:
        counters, count = self.counters, rows.count
        if self.unit is None:
            counters.dirty = 1
            self.table.append(rows)
        else:
            rows = rows.with_fixed_handles()
            self.linked.check(rows)
            if self._cuts_on_device and self.linked.may_link_by_lane(rows):
                self._link_anew(by_lane_only=True)
            oldest_before, first = counters.serial_range(self.capacity)
            counters.dirty = 1
            self.linked.link(self.linked.append(rows), first, False, oldest_before, self.starts)
        counters.dirty = 0
        if self._tells_of_adds:
            self.starts.catch_up()
            added = np.arange(counters.written - min(count, self.capacity), counters.written)
            self.sampler.on_add(self.starts, added)  # type: ignore[misc]
        if errors is not None:
            self.set_errors(np.arange(counters.written - count, counters.written), *errors)

    def require_exact_links(self) -> None:
        """From now on, the links can be followed on the host."""
        self.linked.needs_exact_links = True
        self._link_anew(by_lane_only=False)

    def _link_anew(self, *, by_lane_only: bool) -> None:
        if self.linked.by_lane_only != by_lane_only:
            self.counters.dirty = 1
            self.linked.by_lane_only = by_lane_only
            self.repair()

    def reader(self, keys: Keys, *, through_unit: bool = True, decoded: bool = True) -> RowReader:
        """The reader of these keys, for entries or for plain rows. Unless `decoded`, compressed frames stay numbers."""
        purpose = keys, through_unit, decoded
        if purpose not in self.readers:
            unit = self.unit if through_unit else None
            wanted = self._chosen_keys(keys, unit)
            needed = [] if unit is None else unit.keys_needed(self.layout)
            reader = RowReader(
                self.table if decoded else undecoded(self.table, except_for=needed),
                self.layout.select(key for key in self.layout.keys if key in wanted or key in needed),
                self.linked if self.unit else None,
                unwanted=(key for key in needed if key not in wanted),
            )
            if self.starts.skips_dead_ends:
                reader.counts = self.starts.counts
            reader.parts = None if unit is None else unit.prepare(reader.layout)
            if len(self.readers) > _MOST_READERS:
                self.readers.clear()
            self.readers[purpose] = reader
        return self.readers[purpose]

    def _chosen_keys(self, keys: Keys, unit: Unit | None) -> list[Key]:
        """The stored keys that a user's `keys` name. Those that a sample adds may be named too."""
        offered = list(self.layout.keys) if unit is None else unit.keys_offered(self.layout)
        if keys is None:
            return offered
        added = [*ADDED_TO_ROWS, *(() if unit is None else unit.adds)]
        for top in keys:
            if key_path(top)[0] not in added and not keys_under(offered, top):
                raise UnknownKey(top, offered)
        chosen = [key for top in keys for key in keys_under(offered, top)]
        if dimensions_under(unit) > 1 and FINAL_OBS_MISSING in offered and reads_next(chosen):
            chosen.append(FINAL_OBS_MISSING)  # Only it tells a loss which steps must not bootstrap.
        return chosen

    def read_entries(
        self,
        reader: RowReader,
        starts: np.ndarray,
        weights: np.ndarray,
        rng: np.random.Generator,
        spec: Spec,
        into: Into | None = None,
    ) -> dict[Key, Tensor]:
        """The leaves of the batch with these eligible starts, with its `index` and `weight`. Catch up beforehand."""
        unit = self.unit
        if unit is None:
            count = len(starts)
            if into:
                added: dict[Key, Tensor] = {"index": torch.from_numpy(starts), "weight": torch.from_numpy(weights)}
                return reader.table.read_into(starts, reader.layout, into) | added
            return reader.rows.read(sampling.read_rows, (count,), count, (starts, weights))[0]
        steps = Steps(reader, self.starts.oldest, starts, weights, rng, spec)
        steps.into = into
        if self.linked.by_lane_only and unit.read_on_device:
            leaves = unit.read_on_device(steps)
            leaves |= {"index": torch.from_numpy(starts), "weight": torch.from_numpy(weights)}
        elif self._trusts_unit:
            leaves = unit.read(steps)  # type: ignore[assignment]
        else:
            leaves = checked_entries(unit, steps)
            self.fewest_steps = min(self.fewest_steps or MOST_STEPS, leaves["index"].shape[-1])
        for key in reader.unwanted:
            leaves.pop(key, None)
        return leaves

    @property
    def swaps_dead_ends(self) -> bool:
        """Whether a sample must be read without a wait for the device, and so may have drawn dead ends."""
        reads_on_device = self.layout.device_or_none is not None and (self.unit is None or self.linked.by_lane_only)
        return reads_on_device and not self.sampler.distinct

    def read_swapped(
        self, reader: RowReader, starts: np.ndarray, weights: np.ndarray, rng: np.random.Generator, spec: Spec
    ) -> dict[Key, Tensor]:
        """As `read_entries`, with other starts in the places of any dead ends. Without any other, the weight is 0."""
        starts, weights = with_spares(starts, weights, self.starts.oldest, self.starts.written)
        index, weight = send(starts, self.layout.device), send(weights, self.layout.device)
        is_dead_end = dead_ends_at(self.table, index)
        chosen = swapped(is_dead_end)
        added: dict[Key, Tensor] = {"index": index[chosen], "weight": (weight * ~is_dead_end)[chosen]}
        if self.unit is None:
            return reader.table.read(added["index"], reader.layout) | added  # type: ignore[arg-type]
        steps = Steps(reader, self.starts.oldest, starts, weights, rng, spec)
        steps.chosen = chosen
        leaves = self.unit.read_on_device(steps)  # type: ignore[misc]
        return {key: leaf for key, leaf in leaves.items() if key not in reader.unwanted} | added

    def eligible_starts(self, keys: Keys = None, among: np.ndarray | None = None) -> np.ndarray:
        """Those of all rows, or `among` these, at which such keys can be read. Dead ends lack only the `next_` keys."""
        self.starts.catch_up()
        self.starts.find_dead_ends()
        oldest, written = self.serial_range()
        serials = np.arange(oldest, written) if among is None else among
        if self.starts.skips_dead_ends and not reads_next(keys):
            return serials[(serials >= oldest) & (serials < written)]
        return self.starts.among(serials)

    def set_errors(self, serials: np.ndarray, errors: np.ndarray, priorities: np.ndarray) -> None:
        """Sets the priorities of those of these rows that are still held, and tells the sampler their errors."""
        starts = self.starts
        if len(priorities):
            self.counters.dirty = 1
            starts.set_priorities(serials, priorities)
            self.counters.dirty = 0
        if self._tells_of_errors:
            starts.catch_up()
            is_held = serials >= starts.oldest
            self.sampler.on_update_priority(starts, serials[is_held], errors[is_held])  # type: ignore[misc]

    def highest_held_priority(self) -> float:
        """Of the eligible starts, or 0 if there is none. Other rows keep their first priority, which says nothing."""
        return float(self.starts.priorities(self.eligible_starts()).max(initial=0))

    def set_highest_priority(self, priority: float) -> None:
        """Sets the priority of the rows that are added from now on."""
        self.starts.catch_up()  # This gives the rows that are held theirs.
        self.starts.set_highest_priority(priority)

    def check_update(self, leaves: dict[Key, Any], count: int) -> Rows:
        """The new values as `update` takes them. It raises unless they fit keys that may be overwritten."""
        for key in leaves:
            if key not in self.layout.fields:
                raise ValueError(f"values has the key {key!r}, but the buffer stores only {list(self.layout.keys)}")
            if self.unit and key in MARKS.keys:
                raise ValueError(f"values has the key {key!r}, by which {self.unit} has linked the rows; leave it out")
        return self.layout.select(leaves).check(leaves, count)

    def update(self, serials: np.ndarray, rows: Rows) -> None:
        """Overwrites some keys. Rows that have left and negative numbers are skipped; of duplicates the last wins."""
        places = (serials >= self.serial_range()[0]).nonzero()[0]
        if not self.table.is_only_packed_rows:  # Such a one writes its rows in order, so the last wins anyway.
            places = places[::-1][np.unique(serials[places[::-1]], return_index=True)[1]]
        if len(places) < len(serials):
            serials, rows = serials[places], rows.take(places)
        self.counters.dirty = 1
        sumtree.count_in_blocks(serials, self.capacity, self._block_rows, self._updates_by_block)
        self.table.write(serials, rows)
        if self.starts.skips_dead_ends and rows.layout.fields.keys() & {FINAL_OBS_MISSING, "terminated"}:
            self.repair()
        self.counters.dirty = 0

    def revision(self, start: int, stop: int) -> int:
        """A number that grows whenever one of these rows, or another row of their blocks, is updated."""
        first_slot = start % self.capacity
        laps, last_slot = divmod(first_slot + stop - start - 1, self.capacity)
        stop_block = laps * len(self._updates_by_block) + last_slot // self._block_rows + 1
        views = slot_views(self._updates_by_block, first_slot // self._block_rows, stop_block)
        return sum(int(view.sum()) for view in views)

    def clear(self) -> None:
        self.counters.dirty = 1
        self.counters.oldest = self.counters.written
        if self.unit:
            self.linked.note_break()
        self.starts.set_highest_priority(0.0)
        self.repair()

    def repair(self) -> None:
        """Follows a clear, a Ctrl-C or a killed writer. It is the only work that grows with the rows held."""
        self.table.repair()
        self.relink()
        self.starts.repair()
        self.counters.dirty = 0

    def relink(self) -> None:
        """Works out the links and the eligible starts anew from the rows."""
        if self.unit:
            oldest, written = self.serial_range()
            self.linked.forget_lanes()
            for start, stop in batches_of(oldest, written):
                marks = self.linked.marks(np.arange(start, stop))
                self.linked.link(marks, start, True, oldest, self.starts)

    def readable_copy(self) -> "Ring":
        """A ring to read from while a change to this one is halfway. It shares the table, whose rows are whole."""
        shared = {id(part): part for part in (self.sampler, self.unit, self.table)}
        ring = copy.deepcopy(self, shared | {id(self.readers): {}})
        ring.relink()
        ring.starts.repair()
        return ring


# A ring as plain data, and a ring rebuilt from such data. Checkpoints and pickles both go through here.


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
