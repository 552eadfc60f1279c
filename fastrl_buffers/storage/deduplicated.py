"""DeduplicatedTable: the table of `optimize_memory`, `compress` and ragged leaves, which stores equal frames once."""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.devices import send
from ..core.layout import Layout
from ..core.leaves import Key, key_path
from ..core.rows import Rows
from .allocators import Allocator, Ram
from .frame_log import FrameLog
from .packed import new_packed_table
from .pool import DamagedFrame, Filling, Pool
from .pool_choice import FrameOptions, keys_to_pool, new_pool, ragged_groups
from .serials import Counters, batches_of
from .table import ArrayBlob, Into, Segment, Table

_SPARE_SHARE = 32  # Updates may make a log of compressed frames grow by one part in this many, before it is compacted.
_LEAST_SPARE_BYTES = 1 << 16
_MOVED_BYTES = 1 << 22  # Of the compressed frames that are moved at once.


class _Part(NamedTuple):
    """Some keys of the table."""

    packed: Layout  # As they lie in the packed rows.
    pooled: Layout  # Those of them that hold frame numbers.
    groups: list[tuple[list[Key], Pool]]  # The same keys, with their pools.


class DeduplicatedTable(Table):
    """Packed rows in which each pooled key holds the numbers of its frames, and a `Pool` for each group of keys.

    An export is those packed rows, and then for each pool the frames that they refer to. An entry of a ragged leaf
    counts as a frame. `new_table` makes the table of those rows, if that is to be another than packed rows.
    """

    appends_atomically = False  # One that is stopped leaves the pools' reference counts wrong.

    def __init__(
        self,
        layout: Layout,
        capacity: int,
        counters: Counters,
        allocator: Allocator,
        options: FrameOptions,
        new_table: Callable[[Layout], Table] | None = None,
    ) -> None:
        self.layout = layout
        self.capacity = capacity
        self._options = options
        frame_groups = keys_to_pool(layout, options.compress) if options.pools_frames else []
        self._groups = [
            (keys, new_pool(allocator, f"pool{i}", keys[0], layout, options, capacity))
            for i, keys in enumerate(frame_groups + ragged_groups(layout))
        ]
        self._pools = {key: pool for keys, pool in self._groups for key in keys}
        pooled_keys = [[list(key_path(key)) for key in keys] for keys, _ in self._groups]
        self.encoding = {"frame_axis": options.frame_axis, "keys": pooled_keys}
        if not options.pools_frames:
            self.encoding |= {"frame_axis": None, "only_ragged": True}
        if options.compress:
            codecs = [[pool.codec, *pool.numbers.shape] for _, pool in self._groups]
            self.encoding |= {"compress": options.compress, "codecs": codecs}

        numbers = {key: pool.numbers for key, pool in self._pools.items()}
        packed = Layout(layout.fields | numbers, layout.device)
        self._packed = (
            new_packed_table(packed, capacity, counters, allocator) if new_table is None else new_table(packed)
        )
        self._parts: dict[tuple[Key, ...], _Part] = {}
        self.undecoded_keys: list[Key] = []  # Those for which `read` gives frame numbers.

    @property
    def counters(self) -> Counters:
        return self._packed.counters

    @counters.setter
    def counters(self, counters: Counters) -> None:
        self._packed.counters = counters

    def append(self, rows: Rows) -> None:
        oldest, written = self._packed.counters.serial_range(self.capacity)
        part, last_leaving = self._part(rows.layout.keys), min(written, written + rows.count - self.capacity)
        replaced = self._packed.read(np.arange(oldest, last_leaving), part.pooled) if last_leaving > oldest else {}
        self._packed.append(self._store_frames(rows, part))
        self._release(replaced)

    def read(self, serials: np.ndarray, part: Layout | None = None) -> dict[Key, Tensor]:
        return self.read_into(serials, part or self.layout, {})

    def read_into(self, serials: np.ndarray, part: Layout, into: Into) -> dict[Key, Tensor]:
        packed, pooled, groups = self._part(part.keys)
        if into:
            leaves = self._packed.read_into(serials, packed, {key: into[key] for key in into.keys() - pooled.keys})
        else:
            leaves = self._packed.read(serials, packed)
        for keys, pool in groups:
            try:
                leaves.update(zip(keys, pool.read([leaves[key] for key in keys])))
            except DamagedFrame as damage:
                where = f" in the row with index {int(serials.reshape(-1)[damage.row or 0])}"
                raise _damage_error(keys, where) from None
        return leaves

    def as_stored(self, rows: Rows) -> Rows:
        if self._options.compress != "jpeg":
            return rows
        scratch = DeduplicatedTable(self.layout, rows.count, Counters.new(), Ram(), self._options)
        scratch.append(self.layout.adopt(rows))
        return self.layout.check(scratch.read(np.arange(rows.count)), rows.count)

    def write(self, serials: np.ndarray, rows: Rows) -> None:
        part = self._part(rows.layout.keys)
        replaced = self._packed.read(serials, part.pooled)
        logs = [(pool, pool.nbytes) for _, pool in part.groups if isinstance(pool, FrameLog)]
        self._packed.write(serials, self._store_frames(rows, part))
        self._release(replaced)
        for log, nbytes in logs:
            log.growth_by_updates += log.nbytes - nbytes
            if log.growth_by_updates > max(_LEAST_SPARE_BYTES, log.nbytes // _SPARE_SHARE):
                self._compact(log)

    def _compact(self, log: FrameLog) -> None:
        """Moves all frames of a log, since a page is freed only once no row refers to any of its frames."""
        oldest, written = self.counters.serial_range(self.capacity)
        part = self._packed.layout.select(key for key, pool in self._pools.items() if pool is log)
        for start, stop in batches_of(oldest, written, 1 + _MOVED_BYTES * (written - oldest) // log.nbytes):
            serials = np.arange(start, stop)
            old = self._packed.read(serials, part)
            try:
                moved = log.move(np.stack([numbers.numpy(force=True) for numbers in old.values()]))
            except DamagedFrame:
                raise _damage_error(list(part.keys)) from None
            self._packed.write(serials, Rows(part, len(serials), [send(column, part.device) for column in moved]))
            self._release(old)
        log.growth_by_updates = 0

    def repair(self) -> None:
        self._packed.repair()
        held = np.arange(*self.counters.serial_range(self.capacity))
        numbers = self._packed.read(held, self._part(self.layout.keys).pooled)
        for keys, pool in self._groups:
            pool.recount([numbers[key] for key in keys])

    @property
    def nbytes(self) -> int:
        rows = self._packed.nbytes
        return rows and rows + sum(pool.nbytes for _, pool in self._groups)

    def bytes_of_entries(self) -> dict[tuple[Key, ...], int]:
        return {tuple(keys): pool.nbytes for keys, pool in self._groups if keys[0] in self.layout.ragged_keys}

    def export(self, start: int, stop: int) -> list[list[np.ndarray]]:
        rows = np.concatenate(self._packed.export(start, stop)[0])
        return [[rows], *([blob] for blob in self.export_frames(self._number_columns(rows)))]

    def absorb(self, segments: Sequence[Segment]) -> None:
        for start, first, stop, blobs in segments:
            rows = blobs[0].read().reshape(stop - start, self._packed.layout.width)[first - start :]
            filling = Filling(first, (stop - self.counters.oldest) / self.capacity)
            self._absorb_frames(self._number_columns(rows), [blob.read() for blob in blobs[1:]], filling)
            self._packed.absorb([Segment(first, first, stop, [ArrayBlob(rows.reshape(-1))])])
        self.repair()

    # Frames that travel compressed

    def undecoded(self, except_for: Collection[Key] = ()) -> "DeduplicatedTable":
        """A view for reading, which gives the numbers of compressed frames in their place."""
        view = copy.copy(self)
        view._parts = {}  # noqa: SLF001
        groups = [keys for keys, pool in self._groups if pool.codec and not set(keys) & set(except_for)]
        view.undecoded_keys = [key for keys in groups for key in keys]
        return view

    def export_frames(self, numbers: dict[Key, np.ndarray]) -> list[np.ndarray]:
        """For each pool, a blob of the frames with these numbers. It overwrites them with their numbers in the blob."""
        blobs = []
        for keys, pool in self._groups:
            columns = [numbers[key] for key in keys if key in numbers]
            distinct = _distinct(columns)
            try:
                blob, new_numbers = pool.export(distinct)
            except DamagedFrame:
                raise _damage_error(keys) from None
            _renumber(columns, distinct, new_numbers)
            blobs.append(blob)
        return blobs

    def decode_frames(self, numbers: dict[Key, np.ndarray], blobs: Sequence[np.ndarray]) -> dict[Key, Tensor]:
        """The leaves that `export_frames` was given the numbers of. Call it on an empty table like that one."""
        numbers = {key: column.copy() for key, column in numbers.items()}
        self._absorb_frames(numbers, blobs, Filling(0, 1))
        leaves = {}
        for key, column in numbers.items():
            try:
                (leaves[key],) = self._pools[key].read([torch.from_numpy(column)])
            except DamagedFrame:
                raise _damage_error([key]) from None
        return leaves

    def _absorb_frames(self, numbers: dict[Key, np.ndarray], blobs: Sequence[np.ndarray], filling: Filling) -> None:
        """Stores the exported frames that have these numbers, and overwrites those with their new ones."""
        for (keys, pool), blob in zip(self._groups, blobs, strict=True):
            columns = [numbers[key] for key in keys if key in numbers]
            if columns:
                distinct = _distinct(columns)
                try:
                    _renumber(columns, distinct, pool.absorb(blob, distinct, filling))
                except DamagedFrame:
                    raise _damage_error(keys) from None

    def _part(self, keys: tuple[Key, ...]) -> _Part:
        if keys not in self._parts:
            pooled = [key for key in keys if key in self._pools and key not in self.undecoded_keys]
            groups = [([key for key in group if key in pooled], pool) for group, pool in self._groups]
            select = self._packed.layout.select
            self._parts[keys] = _Part(select(keys), select(pooled), [group for group in groups if group[0]])
        return self._parts[keys]

    def _store_frames(self, rows: Rows, part: _Part) -> Rows:
        """Stores the rows' frames, and returns the rows with numbers in their place."""
        leaves = rows.leaves()
        skipped = max(0, rows.count - self.capacity)  # The same append overwrites these, so they need no frames.
        oldest, written = self._packed.counters.serial_range(self.capacity)
        filling = Filling(written + skipped, min(1, (written - oldest + rows.count) / self.capacity))
        for keys, pool in part.groups:
            kept = [leaves[key][skipped:] if skipped else leaves[key] for key in keys]
            for key, numbers in zip(keys, pool.store(kept, filling)):
                numbers = torch.nn.functional.pad(numbers, (0, 0, skipped, 0)) if skipped else numbers
                leaves[key] = send(numbers, part.packed.device)
        return Rows(part.packed, rows.count, list(leaves.values()))

    def _release(self, frame_numbers: dict[Key, Tensor]) -> None:
        for key, numbers in frame_numbers.items():
            self._pools[key].release(numbers)

    def _number_columns(self, rows: np.ndarray) -> dict[Key, np.ndarray]:
        """For each pooled key, a view of its frame numbers in packed rows."""
        offsets = self._packed.layout.offsets
        return {
            key: rows[:, offsets[key] :][:, : pool.numbers.nbytes].view(f"i{pool.numbers.dtype.itemsize}")
            for key, pool in self._pools.items()
        }


def _distinct(columns: list[np.ndarray]) -> np.ndarray:
    """The numbers in the columns, sorted, and each once."""
    numbers = np.sort(np.concatenate([np.empty(0, np.int64), *(column.reshape(-1) for column in columns)]))
    return numbers[np.diff(numbers, prepend=numbers[:1] - 1) != 0]


def _renumber(columns: list[np.ndarray], distinct: np.ndarray, new_numbers: np.ndarray) -> None:
    for column in columns:
        column[:] = new_numbers[np.searchsorted(distinct, column)]


def _damage_error(keys: list[Key], where: str = "") -> ValueError:
    return ValueError(
        f"the data of {' or '.join(map(repr, keys))}{where} is damaged, and cannot be decoded; "
        "load an undamaged checkpoint, or clear the buffer"
    )
