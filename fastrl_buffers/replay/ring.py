"""What a buffer holds once its keys are known: the rows, and the links and priorities that go with them.

The rows are always whole (see `_tables`). All else can be worked out from them and the priorities, so a
change raises the flag `DIRTY` while it runs, and whoever finds that flag up calls `repair`.
"""

import copy
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.layout import CPU, Key, Layout, Rows, key_path
from ..core.steps import IDS, MARKS, StepReader, marks_of, refuse_keys
from ..kernels import links
from ..kernels.memory import OLDEST, WRITTEN
from ..storage.allocators import Allocator, Files, SizeCounter
from ..storage.deduplicated import DeduplicatedTable, twins
from ..storage.journaled import JournaledTable
from ..storage.table import PackedTable, TensorTable, batches_of, runs, serial_range
from .samplers import Prioritized, Uniform
from .units import Unit

DIRTY, COPIES, GENERATION, COUNTERS = 2, 3, 4, 5  # A buffer's counters go on from its table's.
_BLOCKS = 4096  # Updates are counted for this many parts of the ring.


class Settings(NamedTuple):
    capacity: int
    sampler: Uniform | Prioritized
    unit: Unit | None
    optimize_memory: bool
    frame_axis: int | None
    storage_device: torch.device


def _new_table(layout: Layout, settings: Settings, counters: np.ndarray, arena: Allocator | SizeCounter) -> Any:
    capacity = settings.capacity
    if settings.optimize_memory:
        return DeduplicatedTable(layout, capacity, counters, arena, settings.frame_axis)
    if isinstance(arena, Files):
        return JournaledTable(layout, capacity, counters, arena)
    if layout.device == CPU:
        return PackedTable(layout, capacity, counters, arena.array("rows", (capacity, layout.width), np.uint8))
    try:
        return None if isinstance(arena, SizeCounter) else TensorTable(layout, capacity, counters)
    except torch.OutOfMemoryError as error:
        raise MemoryError(
            f"capacity={capacity:,} rows of {layout.width:,} bytes need {capacity * layout.width / 1e9:,.1f} GB, "
            f"more than is free on {layout.device}; lower capacity, or leave storage_device out"
        ) from error


class Ring:
    """`layout` is the rows' as the user sees them. Under a unit, the table also keeps the ids that they lack."""

    _rows_alone = False  # For pickles that lack it.

    def __init__(self, given: Layout, settings: Settings, counters: np.ndarray, arena: Allocator | SizeCounter) -> None:
        self.capacity, self.unit, self._counters = settings.capacity, settings.unit, counters
        self.generation = counters.item(GENERATION)  # A load replaces the ring with one of another.
        self._missing = [name for name in IDS if self.unit and name not in given.fields]
        full = Layout(given.fields | {name: MARKS.fields[name] for name in self._missing}, settings.storage_device)
        self.layout = full.select(given.keys)
        self.table: PackedTable | TensorTable | DeduplicatedTable = _new_table(full, settings, counters, arena)
        # Whether nothing else has to change with an append, even one that is stopped after it has dropped old rows.
        self._rows_alone = not (self.unit or settings.optimize_memory) and isinstance(settings.sampler, Uniform)
        linked = self.capacity if self.unit else 0
        self.links, self.counts = (
            arena.array("links", (linked,), links.LINK),
            arena.array("counts", (linked,), np.int32),
        )
        self._heads = arena.array("heads", (min(linked, 1 << 16) + 1,), np.int64)
        self.draws = settings.sampler._attach(self.capacity, arena, self.counts if self.unit else None)
        remedy = "remove the StepMerger, and call first_last on samples of Sequences(n, pad=True)"
        self._reader = StepReader(type(self.unit).__name__, unmerged=remedy)
        self._cleared = False  # If so, rows without ids need not go on from the last ones.
        self._block = -(-self.capacity // _BLOCKS)
        self._updates = arena.array("updates", (-(-self.capacity // self._block),), np.int64)
        self.saved: dict[str, Any] = {}  # By checkpoint folder, which of its files hold rows of this ring.

    @classmethod
    def create(
        cls, leaves: dict[Key, Any], count: int, settings: Settings, counters: np.ndarray, arena: Allocator
    ) -> "Ring":
        """A ring for rows like these. Whatever is wrong with them is found before anything is allocated."""
        given = Layout.of(leaves, CPU)
        refuse_keys("ReplayBuffer", given.keys, ("index", "weight"))
        Layout.of(leaves, settings.storage_device).check(leaves, count)
        if settings.unit:
            cls(given, settings, counters, SizeCounter())._in_order(leaves, count)
        return cls.allocate(given, settings, counters, arena)

    @classmethod
    def allocate(cls, given: Layout, settings: Settings, counters: np.ndarray, arena: Allocator) -> "Ring":
        cls(given, settings, counters, tally := SizeCounter())
        if settings.unit:
            settings.unit._admit(given)
        what = f"capacity={settings.capacity:,} rows of {given.width:,} bytes"
        remedy = "lower capacity, store smaller dtypes"
        if settings.optimize_memory:
            what += ", with room for one new frame a row,"
        elif twins(given):
            remedy += ", use optimize_memory"
        arena.require(tally.nbytes, what, remedy)
        try:
            ring = cls(given, settings, counters, arena)
        except MemoryError as error:
            raise MemoryError(f"{what} cannot be allocated ({error}); lower capacity") from error
        arena.announce(given)
        return ring

    def _in_order(self, leaves: dict[Key, Any], count: int) -> Rows:
        """What tells the rows' time order, with all ids."""
        tops = (*MARKS.keys, "span", *(("obs", "next_obs") if len(self._missing) == len(IDS) else ()))
        order = {key: leaf for key, leaf in leaves.items() if key_path(key)[0] in tops}
        return self._reader.read(order, count, self._cleared)

    def add(self, rows: Rows, priorities: np.ndarray | None) -> None:
        if self._rows_alone and priorities is None:
            return self.table.append(rows)
        counters = self._counters
        counters[DIRTY] = 1
        suspect = None
        if self.unit is None:
            self.table.append(rows)
        else:
            suspect = self._add_linked(rows)
        if priorities is not None:
            oldest, written = serial_range(counters, self.capacity)
            self.draws.update(np.arange(written - rows.count, written), priorities, oldest, written)
        counters[DIRTY] = 0
        if suspect is not None:
            warnings.warn(
                f"the steps of env_id {suspect} go back in time. If several steppers add to this buffer, give each "
                "its own first_env_id, or their sequences will be spliced",
                stacklevel=3,
            )

    def _add_linked(self, rows: Rows) -> int | None:
        oldest, first = serial_range(self._counters, self.capacity)
        if self._missing:
            rows = self._append_with_ids(rows)
        else:
            self.table.append(rows)
        return self._link(marks_of(rows), first, oldest, again=False)

    def _append_with_ids(self, rows: Rows) -> Rows:
        """If the rows are refused, so are the ids that were counted for them."""
        state, written = self._reader.get_state(), serial_range(self._counters, self.capacity)[1]
        try:
            ids = self._in_order(rows.leaves(), rows.count).leaves()
            tensors = rows.tensors + [ids[name].to(self.layout.device) for name in self._missing]
            self.table.append(rows := Rows(self.table.layout, rows.count, tensors))
        finally:
            if written == serial_range(self._counters, self.capacity)[1]:
                self._reader.reset(state)
        self._cleared = False
        return rows

    def _link(self, marks: np.ndarray, first: int, oldest_before: int, again: bool) -> int | None:
        """Links in the rows from `first` on whose marks these are. Returns a lane that seems to have two writers."""
        assert self.unit is not None
        rule = self.unit._cross, "episode_id" in self._missing, again
        backwards = links.extend(self.links, self._heads, oldest_before, first, marks, rule)
        oldest, written = serial_range(self._counters, self.capacity)
        self.draws.recount(self.unit._mark(self, oldest, max(first, oldest), first + len(marks)), oldest, written)
        return None if backwards < 0 else int(marks[backwards]["env_id"])

    def prioritize(self, serials: np.ndarray, priorities: np.ndarray) -> None:
        self._counters[DIRTY] = 1
        self.draws.update(serials, priorities, *serial_range(self._counters, self.capacity))
        self._counters[DIRTY] = 0

    def checked_update(self, leaves: dict[Key, Any], count: int) -> Rows:
        for key in leaves:
            if key not in self.layout.fields:
                raise ValueError(f"values has the key {key!r}, but the buffer stores only {list(self.layout.keys)}")
            if self.unit and key in MARKS.keys:
                raise ValueError(f"values has the key {key!r}, by which {self.unit} has linked the rows; leave it out")
        return self.layout.select(leaves).check(leaves, count)

    def update(self, serials: np.ndarray, rows: Rows) -> None:
        """Overwrites those of the rows that are held, which no negative one is. Of duplicates the last wins."""
        distinct, places = np.unique(serials[::-1], return_index=True)
        kept = distinct >= serial_range(self._counters, self.capacity)[0]
        chosen = torch.from_numpy(len(serials) - 1 - places[kept]).to(self.layout.device)
        rows = Rows(rows.layout, len(chosen), [tensor.index_select(0, chosen) for tensor in rows.tensors])
        self._counters[DIRTY] = 1
        self._updates[distinct[kept] % self.capacity // self._block] += 1
        self.table.write(distinct[kept], rows)
        self._counters[DIRTY] = 0

    def revision(self, start: int, stop: int) -> int:
        """A number that grows whenever one of these rows, or a neighbour, is updated."""
        first, last = start % self.capacity, start % self.capacity + stop - start - 1
        blocks = last // self.capacity * len(self._updates) + last % self.capacity // self._block + 1
        return sum(int(run.sum()) for run in runs(self._updates, first // self._block, blocks))

    def read(self, oldest: int, starts: np.ndarray, rng: np.random.Generator) -> dict[Key, Tensor]:
        return self.read_rows(starts) if self.unit is None else self.unit._read(self, oldest, starts, rng)

    def read_rows(self, serials: np.ndarray) -> dict[Key, Tensor]:
        """The rows as they were added, with their `index`."""
        leaves = self.table.read(serials, self.layout)
        leaves["index"] = torch.from_numpy(serials)
        return leaves

    def clear(self) -> None:
        self._counters[DIRTY] = 1
        self._counters[OLDEST] = serial_range(self._counters, self.capacity)[1]
        self._cleared = True
        self.draws.forget()
        self.repair()

    def repair(self) -> None:
        """The only work in proportion to the rows held. It follows a clear, an interrupt or a killed writer."""
        self.table.repair()
        self._repair_draws()

    def _repair_draws(self) -> None:
        oldest, written = serial_range(self._counters, self.capacity)
        if self.unit is not None:
            self._heads[:] = 0
            for start, stop in batches_of(oldest, written):
                self._link(self._marks(np.arange(start, stop)), start, oldest, again=True)
        self.draws.repair(oldest, written)
        self._counters[DIRTY] = 0

    def snapshot(self, settings: Settings) -> tuple["Ring", np.ndarray]:
        """A copy with rows of its own, and its counters. It shares the sampler and the unit."""
        memo: dict[int, Any] = {id(settings.sampler): settings.sampler, id(self.unit): self.unit}
        self.table.copy_used(memo)
        return copy.deepcopy((self, self._counters), memo)

    def stand_in(self, settings: Settings) -> "Ring":
        """A ring to read from while a change to this one is halfway. It shares the rows, which are always whole."""
        shared = settings.sampler, self.unit, self.table
        ring = copy.deepcopy(self, {id(part): part for part in shared})
        ring._repair_draws()
        return ring

    def _marks(self, serials: np.ndarray) -> np.ndarray:
        order = self.table.layout.select(MARKS.keys)
        return marks_of(order.check(self.table.read(serials, order), len(serials)))

    @property
    def ids_outrun_flags(self) -> bool:
        """Whether an episode has begun at another `step_id` than 0."""
        return bool(self._heads[-1])

    def get_state(self) -> dict[str, Any]:
        """What is neither a row nor in `draws.by_slot`, and cannot be worked out from those."""
        oldest, written = serial_range(self._counters, self.capacity)
        state = {"reader": self._reader.get_state(), "cleared": self._cleared}
        state["highest"] = self.draws.highest(oldest, written)
        if self.ids_outrun_flags:
            own = np.concatenate(runs(self.links, oldest, written))
            places = np.flatnonzero((own["origin"] != 0) & (own["previous"] < oldest))
            state["origins"] = oldest + places, own["origin"][places]
        return state

    def restore(self, state: dict[str, Any]) -> None:
        """Once the rows are in place. Where rows without ids show that the env restarted, that is a break."""
        if "origins" in state:
            serials, origins = state["origins"]
            marks, slots = self._marks(serials), serials % self.capacity
            for name in IDS:
                self.links[name][slots] = marks[name]
            self.links["origin"][slots] = origins
        self._reader.reset(state["reader"])
        self._cleared = state["cleared"] or bool(state["reader"]["next_obs"])
        self.draws.restore(state["highest"], self._counters.item(WRITTEN))
        if self.unit is not None or isinstance(self.table, DeduplicatedTable):
            self.repair()

    def adopt(self, counters: np.ndarray) -> None:
        """Moves to a buffer's counters, which have been set to this ring's."""
        self._counters = self.table.counters = counters
        if isinstance(self.table, DeduplicatedTable):
            self.table.numbered.counters = counters

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.links.dtype != links.LINK:  # An older pickle. The next call links its rows anew.
            self.links, self._heads = np.zeros(len(self.links), links.LINK), np.zeros(len(self._heads) + 1, np.int64)
            self._counters[DIRTY] |= self.unit is not None
