"""BufferInternals: the one door to a ReplayBuffer's insides, for the buffer itself and for the rest of the package.

Checkpoints, pickles, shards, Mixer, the views and the SB3 adapter all reach a buffer as `buffer._fb_internals`. They
touch its ring only inside `use`, which takes the locks and repairs what a stopped change has left.
"""

import os
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..core import ranks
from ..core.devices import fetch
from ..core.layout import Layout, leaves_and_count
from ..core.leaves import Key, as_tensor
from ..core.rows import Rows
from ..core.seeding import Stream, seeded_generator
from ..core.spec import UNKNOWN
from ..storage.allocators import Allocator, Ram
from ..storage.locks import ThreadLock
from ..storage.memmap import SharedFolder
from ..storage.serials import Counters
from ..storage.table import Into
from ..system import processes
from . import argument_checks
from .actor_lanes import ActorLanes
from .base import Keys, Lookup
from .intake import as_batch, batch_leaves, with_entries
from .ring import Errors, Ring, RingSettings
from .samplers import choose, choose_batches, priorities_for
from .units import dimensions_under, find_start, requirement_of

T = TypeVar("T")
Change = Callable[[Ring | None], object]


class BufferInternals:
    """A buffer's ring, locks and random generator. The arguments have been checked by ReplayBuffer."""

    def __init__(
        self, settings: RingSettings, *, device: torch.device | None, seed: int | None, freeze_when_full: bool
    ) -> None:
        self.settings = settings
        self.device = device  # Where samples go. None stands for the CPU.
        self.seed = seed
        self.freeze_when_full = freeze_when_full
        self.rng = seeded_generator(seed, Stream.SAMPLES, *filter(None, [ranks.rank()]))  # Each rank draws others.
        # The process in which `rng` was last seeded or branched. In any other, it is branched before a draw.
        self.rng_process: processes.Process | None = processes.current
        self.spec = UNKNOWN  # Of what the buffer is fed.
        self.is_closed = False
        self.gives_flat_rows = False  # Whether the last sample is known to be of rows on the CPU, with no nested key.

        self.counters = Counters.new()
        self.memmap_dir: str | os.PathLike[str] | None = None
        self.folder: SharedFolder | None = None
        self.actor_lanes: ActorLanes | None = None  # Only a copy from `attach` has them.
        self._ring: Ring | None = None  # The first `add` makes it.
        self._lock = ThreadLock()
        self._remove_folder: weakref.finalize | None = None

    # Where the arrays live

    def claim_folder(self, memmap_dir: str | os.PathLike[str]) -> SharedFolder:
        """Has a new buffer keep its arrays in files of its own."""
        folder, self._remove_folder = SharedFolder.claim(memmap_dir, self)
        self.share_folder(folder, memmap_dir)
        return folder

    @property
    def owns_folder(self) -> bool:
        return self._remove_folder is not None

    def share_folder(self, folder: SharedFolder, memmap_dir: str | os.PathLike[str] | None) -> None:
        """Has a new buffer use the arrays in this folder, which other buffers may use too."""
        self.folder, self.memmap_dir, self._lock = folder, memmap_dir, folder.thread_lock
        self.counters = Counters.new(folder.files.array("counters", Counters.SHAPE, np.int64))

    def allocator(self, generation: int) -> Allocator:
        return Ram() if self.folder is None else self.folder.allocator(generation)

    def close(self) -> None:
        with self._lock.mutex:
            self.is_closed, self._ring, self.counters = True, None, Counters.new()
            self.actor_lanes = None
            if self._remove_folder is not None:
                self._remove_folder()

    # Taking turns

    def use(self, action: Callable[[Ring | None], T], changes: bool = False) -> T:
        """Calls `action` under the locks, with the ring, or with None before the first `add`.

        If it `changes` the buffer and comes from a signal handler that has interrupted another call, it is put off
        until that call is done, and None is returned.
        """
        lock = self._lock
        with lock.mutex:
            if lock.busy:
                return self._use_from_signal_handler(action, changes)
            try:
                lock.busy = True
                if self.folder is None:  # No other process can replace the ring, so it is usually ready as it is.
                    ring = self._ring
                    result = action(self._repaired_ring() if ring is None or self.counters.dirty else ring)
                else:
                    with self.folder.locked():
                        result = action(self._repaired_ring())
                lock.busy = False  # Here too, so that no single interrupt can leave it set.
                return result
            finally:
                lock.busy = False
                while lock.deferred:
                    lock.deferred.popleft()()

    def change(self, change: Callable[[Ring], object]) -> None:
        """Makes a change to the ring under the locks. Before the first `add`, there is nothing to change."""
        self.use(lambda ring: ring and change(ring), True)

    def calls_under_way(self) -> bool:
        """Whether this thread is inside a call to this buffer, or to a copy that shares its files."""
        return self._lock.is_inside_a_call()

    def _use_from_signal_handler(self, action: Callable[[Ring | None], Any], changes: bool) -> Any:
        if changes:
            self._lock.deferred.append(partial(self.use, action, True))
            return None
        folder = self.folder
        if folder is not None:  # The interrupted call may not have that lock yet, or may have let go of it.
            self._lock.deferred.append(lambda: folder.locked().close())
            folder.lock()
        ring = self._current_ring()
        return action(ring.readable_copy() if ring is not None and self.counters.dirty else ring)

    def _repaired_ring(self) -> Ring | None:
        ring = self._ring
        if ring is None or ring.generation != self.counters.generation:
            ring = self._current_ring()
        if self.counters.dirty and ring is not None:
            ring.repair()
        return ring

    def _current_ring(self) -> Ring | None:
        """The ring, also if another process has just made it, by the first `add` or by a load."""
        if self._ring is None or self._ring.generation != self.counters.generation:
            if self.is_closed:
                raise RuntimeError("this ReplayBuffer is closed; build a new one")
            allocator = self.allocator(self.counters.generation)
            layout = allocator.published_layout()
            self._ring = None if layout is None else Ring(layout, self.settings, self.counters, allocator)
        return self._ring

    def install(self, ring: Ring | None, counters: np.ndarray) -> None:
        """Replaces the contents by a ring that was built elsewhere, and its counters' values. Call it inside `use`."""
        if ring is not None:
            ring.counters = ring.table.counters = self.counters
        self.counters.array[:], self._ring = counters, ring

    # Adding

    def serial_range(self) -> tuple[int, int]:
        """The serial numbers of the oldest row that is held, and of the next row to be added."""
        return self.counters.serial_range(self.settings.capacity)

    def layout(self) -> Layout | None:
        """That of the rows as they are added, or None before the first."""
        ring = self._ring or self.use(lambda ring: ring)
        return None if ring is None else ring.layout

    def create_ring(self, leaves: dict[Key, Any], count: int) -> Ring:
        """Fixes the buffer's keys as those of these rows. Call it inside `use`, if that finds no ring."""
        allocator = self.allocator(self.counters.generation)
        self._ring = Ring.for_rows(leaves, count, self.settings, self.counters, allocator)
        return self._ring

    def add(self, item: Any, error: Any, is_one_row: bool) -> range:
        """Adds a batch, or a tuple of one row. Returns the serial numbers, or none if the add is put off."""
        lock = self._lock
        with lock.mutex:  # It need not be marked as busy, since no signal handler can run inside one kernel.
            ring = self._ring
            is_free = error is None and not (lock.busy or self.freeze_when_full)
            if is_free and ring and ring.takes_values and (added := ring.append_values(item, is_one_row)):
                return added

        rows: Rows | None = None
        if type(item) is Rows:
            rows = item
        elif ring and not lock.busy:
            rows = ring.layout.take_usual(item, is_one_row)
        if rows is None:
            layout = self.layout()
            leaves, count = batch_leaves(as_batch(item[0], layout) if is_one_row else item, layout)
            if lock.busy or not count:
                return self._add_leaves(leaves, count, error)
            if layout is None:
                if error is not None:  # A call that is refused must fix no keys.
                    self._check_errors(error, count)
                self.use(lambda ring: self._ring_for(ring, leaves, count))
                return self.add(item, error, is_one_row)  # Now the buffer has a layout.
            rows = layout.check(leaves, count)
        return self._add_rows(rows, None if error is None else self._check_errors(error, rows.count))

    def _add_leaves(self, leaves: dict[Key, Any], count: int, error: Any) -> range:
        """Takes the first Rows, no rows, or those that may have to be put off."""
        errors = None if error is None else self._check_errors(error, count)
        if not count and not any(map(len, leaves.values())):
            return range(0)
        if self.calls_under_way():  # The add will be put off, and the caller may reuse its arrays.
            leaves = {key: as_tensor(key, leaf).clone() for key, leaf in leaves.items()}

        def add(ring: Ring | None) -> range:
            ring = self._ring_for(ring, leaves, count)
            return self._add_checked(ring, ring.layout.check(leaves, count), errors)

        return self.use(add, True) or range(0)

    def _ring_for(self, ring: Ring | None, leaves: dict[Key, Any], count: int) -> Ring:
        if self.folder is not None:
            self.folder.require_present()
        return ring or self.create_ring(leaves, count)

    def _add_rows(self, rows: Rows, errors: Errors | None) -> range:
        if self._ring is None or self._lock.busy or not rows.count:
            return self._add_leaves(*leaves_and_count(rows), errors and errors[0])
        return self.use(partial(self._add_to_ring, rows, errors), True)

    def _add_to_ring(self, rows: Rows, errors: Errors | None, ring: Ring | None) -> range:
        if self.folder is not None:
            self.folder.require_present()
        ring = ring or self.create_ring(*leaves_and_count(rows))
        return self._add_checked(ring, ring.layout.adopt(rows), errors)

    def _add_checked(self, ring: Ring, rows: Rows, errors: Errors | None) -> range:
        if self.actor_lanes is not None:
            rows = self.actor_lanes.as_stored(rows, ring)
        return ring.add(rows, errors, self.freeze_when_full)

    # Reading

    def can_sample(self, count: int) -> bool:
        ring, least = self._ring, count - 1 if self.settings.sampler.distinct else 0
        if ring and self.folder is None and (ring.starts.are_all_rows or (not least and ring.starts.has_new_rows())):
            # Then the counters tell, without a lock.
            return self.counters.written - self.counters.oldest > least and ring.capacity > least
        return self.use(_total_of_starts) > least

    def sample(
        self, count: int, keys: Keys = None, batches: int = 1, *, decoded: bool = True, into: Into | None = None
    ) -> dict[Key, Tensor]:
        """The leaves of that many batches, one after the other, on the storage device."""
        return self.use(partial(self._sample, count, keys, batches, decoded, into))

    def _sample(
        self, count: int, keys: Keys, batches: int, decoded: bool, into: Into | None, ring: Ring | None
    ) -> dict[Key, Tensor]:
        if ring is None:
            raise self._cannot_sample(count)
        sampler, starts, rng = ring.sampler, ring.starts, self.rng
        total, swaps = starts.catch_up(), starts.skips_dead_ends and ring.swaps_dead_ends
        if starts.skips_dead_ends and not swaps:
            starts.find_dead_ends()
            total = starts.total
        if total <= (count - 1 if sampler.distinct else 0):
            raise self._cannot_sample(count)
        if self.rng_process is not processes.current:
            self._branch_rng()
        reader = ring.readers.get((keys, True, decoded)) or ring.reader(keys, decoded=decoded)
        self.gives_flat_rows = ring.unit is None and ring.layout.is_flat
        if batches == 1:
            index, weights = choose(sampler, starts, count, rng)
        else:
            index, weights = choose_batches(sampler, starts, count, rng, batches)
        if swaps:
            return ring.read_swapped(reader, index, weights, rng, self.spec)
        return ring.read_entries(reader, index, weights, rng, self.spec, into)

    def _cannot_sample(self, count: int) -> ValueError:
        return ValueError(f"cannot sample batch_size={count}: {self.why_not_sample()}")

    def look_up(self, lookup: Lookup, decoded: bool = True, into: Into | None = None) -> dict[Key, Tensor]:
        """The answer to a request about some rows, on the storage device."""
        what, index, serials, keys, steps = lookup
        if what == "shift" and self.settings.unit is None:
            raise ValueError("shift follows the links that a unit makes; give the buffer one, such as unit=NStep(1)")

        def entries(ring: Ring | None) -> dict[Key, Tensor]:
            if ring is None:
                return {}
            if not len(starts := ring.eligible_starts(keys, serials)):
                return {}
            if self.rng_process is not processes.current:
                self._branch_rng()
            reader, weights = ring.reader(keys, decoded=decoded), np.ones(len(starts), np.float32)
            fitting = into if len(starts) == len(serials) else None
            return ring.read_entries(reader, starts.copy(), weights, self.rng, self.spec, fitting)

        def rows(ring: Ring | None) -> dict[Key, Tensor]:
            oldest, written = self.counters.serial_range(self.settings.capacity)
            argument_checks.require_held(serials, index, oldest, written)
            columns: dict[Key, np.ndarray] = {"index": serials.copy()}
            if what == "priorities":
                columns["priority"] = np.empty(0) if ring is None else ring.starts.priorities(serials)
            elif what == "shift" and steps is not None:
                if ring is not None:
                    ring.require_exact_links()
                moves = (serials, steps) if ring is None else ring.reader(None).shift(oldest, serials, steps)
                columns["index"], columns["moved"] = moves
            leaves = {key: torch.from_numpy(column) for key, column in columns.items()}
            if what == "rows" and ring is not None:
                reader = ring.reader(keys, through_unit=False, decoded=decoded)
                return reader.table.read(serials, reader.layout) | leaves
            return leaves

        return self.use(entries if what == "entries" else rows)

    def eligible_starts(self, keys: Keys = None) -> np.ndarray:
        return self.use(lambda ring: np.empty(0, np.int64) if ring is None else ring.eligible_starts(keys))

    def _branch_rng(self) -> None:
        """Gives a copy a random stream of its own, or it would draw the same batches as its original.

        A pickled copy of a buffer in RAM does repeat those batches, unless it is in a fork or a DataLoader's worker.
        """
        if self.folder is not None:
            self.counters.copies += 1
            processes.branch(self.rng, self.counters.copies)
        elif (seed := processes.worker_seed()) is not None:
            processes.branch(self.rng, seed)
        elif self.rng_process is not None and self.rng_process.lineage != processes.current.lineage:
            processes.branch(self.rng, *processes.current.lineage)
        self.rng_process = processes.current

    def why_not_sample(self) -> str:
        """For an error: why the batch that was just asked for cannot be drawn, and what to do."""
        oldest, written = self.serial_range()
        count, unit = written - oldest, self.settings.unit
        if self._ring is None or not count:
            return "the buffer is empty; add rows first, or ask can_sample"
        starts = len(self._ring.starts)
        if self._ring.starts.skips_dead_ends and not starts:
            return f"its {count} rows all have final_obs_missing, and so no successor; ask can_sample"
        if unit and not starts:
            return f"{unit} needs {requirement_of(unit)}, and the buffer's {count} rows hold none; ask can_sample"
        if self.settings.sampler.distinct:
            return f"without replacement the buffer needs that many to draw from, and it has {starts}; ask can_sample"
        return "every priority in the buffer is 0; give Prioritized an eps above 0, or let priority_of return more"

    def rows_at(self, position: Any) -> tuple[dict[Key, Tensor], tuple[int, ...]]:
        """The leaves of the rows at these positions, of which 0 is the oldest, and their batch size."""

        def read(ring: Ring | None) -> tuple[dict[Key, Tensor], tuple[int, ...]]:
            serials = argument_checks.serials_at(position, *self.serial_range())
            return ({} if ring is None else ring.table.read(serials, ring.layout)), serials.shape

        return self.use(read)

    def priorities_at(self, position: slice) -> np.ndarray:
        """The priorities of the rows at these positions."""

        def read(ring: Ring | None) -> np.ndarray:
            serials = argument_checks.serials_at(position, *self.serial_range())
            return np.empty(0) if ring is None else ring.starts.priorities(serials)

        return self.use(read)

    # Updates are checked first and made later, so that a Mixer can check all its buffers' parts before it makes any.

    def check_priority_update(self, index: Any, error: Any) -> Change:
        if type(index) is type(error) is Tensor and not index.is_cpu and index.device == error.device:
            index, error = self.use(partial(_fetch_with_dead_ends, [index, as_tensor("error", error)]))
        serials, error, start = self._check_index(index, error)
        errors, priorities = self._check_errors(error, len(serials))
        starts = serials if serials.ndim == 1 else serials[:, start].copy()
        return lambda ring: None if ring is None else ring.set_errors(starts, errors, priorities)

    def _check_errors(self, error: Any, count: int) -> Errors:
        errors = argument_checks.check_errors(error, count)
        if self._lock.busy:  # The change may be put off, and the caller may reuse its arrays.
            errors = errors.copy()
        return errors, priorities_for(self.settings.sampler, errors)

    def check_value_update(self, index: Any, values: Mapping[Any, Any]) -> Change:
        serials, values, start = self._check_index(index, with_entries(values, index, self.layout()))
        leaves = argument_checks.check_values(values, serials.shape)
        if serials.ndim == 2:
            serials = argument_checks.without_padding(serials, start).reshape(-1)
            leaves = {key: leaf.flatten(0, 1) for key, leaf in leaves.items()}
        ring = self.use(lambda ring: ring)
        if ring is None or not leaves:
            return lambda ring: None
        rows = ring.check_update(leaves, len(serials))
        return lambda ring: None if ring is None else ring.update(serials, rows)

    def _check_index(self, index: Any, per_entry: Any) -> tuple[np.ndarray, Any, int]:
        """As `as_one_batch`. If the serial numbers are `[batch, time]`, also the place in time of each one's start."""
        unit = self.settings.unit
        serials, per_entry = argument_checks.as_one_batch(index, per_entry, dimensions_under(unit))
        if self._lock.busy:  # The change may be put off, and the caller may reuse its arrays.
            serials = serials.copy()
        argument_checks.require_issued(serials, self.counters.written)
        if unit is None or serials.ndim == 1:
            return serials, per_entry, 0
        if not serials.shape[1]:
            raise ValueError(f"index has the shape {list(serials.shape)}, but each sequence needs a step")
        return serials, per_entry, find_start(unit, serials.shape[1], self._ring.fewest_steps if self._ring else 0)


def _total_of_starts(ring: Ring | None) -> float:
    return 0 if ring is None else ring.starts.catch_up()


def _fetch_with_dead_ends(tensors: list[Tensor], ring: Ring | None) -> list[Tensor]:
    """Brings the tensors to the host. The same wait serves to find the ring's new dead ends."""
    if ring is None or ring.layout.device != tensors[0].device:
        return fetch(tensors)
    ring.starts.catch_up()
    return ring.starts.find_dead_ends(*tensors)
