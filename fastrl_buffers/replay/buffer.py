"""ReplayBuffer: the verbs on a ring of rows."""

import copy
import inspect
import os
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_bool, check_device, check_int
from ..core.layout import CPU, Key, Rows, as_arrays, as_tensor, leaves_and_count, to_tensordict
from ..core.seeding import Stream, seeded_generator
from ..core.settings import Setting, WatchesNames
from ..storage.allocators import Allocator, Folder, Ram
from ..storage.locks import calls_to
from ..storage.table import serial_range
from ..system import processes
from . import indices
from .device_transfer import deliver
from .ring import COPIES, COUNTERS, DIRTY, GENERATION, Ring, Settings
from .samplers import Prioritized, Uniform
from .units import Unit

T = TypeVar("T")


class ReplayBuffer(WatchesNames):
    """Holds the newest `capacity` rows. The first `add` fixes their keys, dtypes and shapes, whatever they are.

    Args:
        capacity: The most rows held.
        sampler: Which rows are drawn: `Uniform()`, the default, or `Prioritized()`.
        unit: What is read at each: by default the row, or `Sequences`, `Episodes` or `Hindsight`.
        optimize_memory: Store equal frames of each `x` and `next_x` once. Rows read back bit for bit.
        frame_axis: The axis of a row's leaf along which frames are stacked, in leaves of three or more
            dimensions. None keeps leaves whole.
        memmap_dir: A folder for scratch files that hold the rows in place of RAM. A copy of such a buffer,
            in this process or another, shares them.
        storage_device: Where the rows are kept.
        device: Where samples are put; by default the storage device.
        seed: For sampling.
        freeze_when_full: Keep the first `capacity` rows, and ignore all later ones.

    `len(buffer)` counts the rows held, and `buffer[a:b]` copies some out, oldest first. Threads may share it.
    """

    def __init__(
        self,
        capacity: int,
        *,
        sampler: Uniform | Prioritized | None = None,
        unit: Unit | None = None,
        optimize_memory: bool = False,
        frame_axis: int | None = 0,
        memmap_dir: str | os.PathLike[str] | None = None,
        storage_device: torch.device | str = "cpu",
        device: torch.device | str | None = None,
        seed: int | None = None,
        freeze_when_full: bool = False,
    ) -> None:
        if not isinstance(sampler, Uniform | Prioritized | None):
            raise TypeError(f"sampler must be an instance such as Uniform() or Prioritized(), not {sampler!r}")
        if not isinstance(unit, Unit | None):
            raise TypeError(f"unit must be an instance such as Sequences(16) or Episodes(), not {unit!r}")
        self._capacity, storage = check_int("capacity", capacity), check_device(storage_device, "storage_device")
        if unit and unit._least > self._capacity:
            raise ValueError(f"capacity={capacity} is too small for {unit}, which needs {unit._needs}")
        for name, chosen in (
            ("optimize_memory", check_bool("optimize_memory", optimize_memory)),
            ("memmap_dir", memmap_dir),
        ):
            if storage and chosen:
                raise ValueError(f"{name} needs storage_device='cpu'; pass device='{storage}' to sample onto it")
        axis = None if frame_axis is None else check_int("frame_axis", frame_axis, -64)
        self._settings = Settings(self._capacity, sampler or Uniform(), unit, optimize_memory, axis, storage or CPU)
        self._device = storage if device is None else check_device(device)
        self._rng, self._freeze = (
            seeded_generator(seed, Stream.SAMPLES),
            check_bool("freeze_when_full", freeze_when_full),
        )
        self._ring: Ring | None = None
        self._seed, self._memmap_dir = seed, memmap_dir
        self._closed = False
        self._process: processes.Process | None = processes.current  # Where `_rng` is this buffer's own.
        self._arena: Ram | Folder = Ram()
        self._remove: weakref.finalize | None = None
        if memmap_dir is not None:
            self._arena, self._remove = Folder.claim(memmap_dir, self)
        self._counters = self._arena.array("counters", (COUNTERS,), np.int64)

    def _set_device(self, device: torch.device | str | None) -> None:
        self._device = check_device(self._settings.storage_device if device is None else device)

    _seed: int | None = None  # Older pickles lack these two.
    _memmap_dir: str | os.PathLike[str] | None = None
    capacity = Setting("_capacity", shared=True)
    sampler = Setting("_settings.sampler", shared=True)
    unit = Setting("_settings.unit", shared=True)
    optimize_memory = Setting("_settings.optimize_memory")
    frame_axis = Setting("_settings.frame_axis")
    memmap_dir = Setting("_memmap_dir")
    storage_device = Setting("_settings.storage_device")
    device = Setting(lambda self: self._device or CPU, assign=_set_device)
    seed = Setting("_seed")
    freeze_when_full = Setting("_freeze")

    def __len__(self) -> int:
        oldest, written = serial_range(self._counters, self._capacity)
        return written - oldest

    def _use(self, action: Callable[[Ring | None], T], changes: bool = False) -> T:
        """Calls `action` under the buffer's locks, with the ring if there is one yet. Every call comes through here."""
        arena = self._arena
        with arena.threads:
            if arena.busy and self._calls_under_way() > 1:
                return self._interrupt(action, changes)
            try:
                arena.busy = True
                if not isinstance(arena, Folder):
                    return action(self._settled())
                with arena.processes:
                    return action(self._settled())
            finally:
                arena.busy = False
                while arena.deferred:
                    arena.deferred.popleft()()

    def _calls_under_way(self) -> int:
        """Those to `_use` in this thread, by this buffer or a copy. A Ctrl-C may leave `busy` set without any."""
        return sum(call.get("arena") is self._arena for call in calls_to([ReplayBuffer._use], inspect.currentframe()))

    def _interrupt(self, action: Callable[[Ring | None], Any], changes: bool) -> Any:
        """For a call from a signal handler, while another is halfway. It reads at once, but its changes wait."""
        arena = self._arena
        if changes:
            arena.deferred.append(partial(self._use, action, True))
            return None
        if isinstance(arena, Folder):
            arena.deferred.append(lambda: arena.processes.close())  # The other call may have let go of the lock.
            arena.lock()
        ring = self._current_ring()
        return action(ring.stand_in(self._settings) if ring is not None and self._counters[DIRTY] else ring)

    def _settled(self) -> Ring | None:
        """The ring, if there is one yet, fit for use. The caller holds the locks."""
        ring = self._ring
        if ring is None or ring.generation != self._counters.item(GENERATION):
            ring = self._current_ring()
        if self._counters.item(DIRTY) and ring is not None:
            ring.repair()
        return ring

    def _current_ring(self) -> Ring | None:
        """Follows another process that has made the first add, or a load."""
        if self._ring is None or self._ring.generation != self._counters.item(GENERATION):
            if self._closed:
                raise RuntimeError("this ReplayBuffer is closed; build a new one")
            layout = self._section().announced()
            self._ring = None if layout is None else Ring(layout, self._settings, self._counters, self._section())
        return self._ring

    def _section(self) -> Allocator:
        return self._arena.section(self._counters.item(GENERATION))

    def add(self, steps: Mapping[Any, Any], error: Any = None) -> None:
        """Copies in a TensorDict or a mapping of arrays. `error`, one a row, sets the rows' priorities."""
        leaves, count = leaves_and_count(steps)
        priorities = None if error is None else self.sampler._priorities(indices.errors(error, count))
        if not count and not any(map(len, leaves.values())):
            return
        if self._arena.busy and self._calls_under_way():  # The rows go in after this call has returned.
            leaves = {key: as_tensor(key, leaf).clone() for key, leaf in leaves.items()}

        def add(ring: Ring | None) -> None:
            if isinstance(self._arena, Folder):
                self._arena.require_present()
            if ring is None:
                ring = self._ring = Ring.create(leaves, count, self._settings, self._counters, self._section())
            rows = ring.layout.check(leaves, count)
            if not self._freeze or (room := self._capacity - len(self)) >= count:
                ring.add(rows, priorities)
            elif room:
                rows = Rows(rows.layout, room, [tensor[:room] for tensor in rows.tensors])
                ring.add(rows, None if priorities is None else priorities[:room])

        self._use(add, True)

    def can_sample(self, batch_size: int) -> bool:
        """Whether `sample(batch_size)` would succeed."""
        count = check_int("batch_size", batch_size)
        return self._use(
            lambda ring: ring is not None and ring.draws.available(count, *serial_range(self._counters, self._capacity))
        )

    def sample(self, batch_size: int) -> TensorDictBase:
        """Exactly `batch_size` entries, with each row's serial number as `index` and an importance `weight`."""
        leaves = self._sample(batch_size)
        if self._device is not None or self._settings.storage_device != CPU:
            leaves = deliver(leaves, self._device or CPU)
        return to_tensordict(leaves, leaves["index"].shape, self._device)

    def sample_numpy(self, batch_size: int) -> dict[str, Any]:
        """A sample as plain nested dicts of numpy arrays. Floats that numpy lacks become float32."""
        return as_arrays(self._sample(batch_size))

    def _sample(self, batch_size: int) -> dict[Key, Tensor]:
        count = check_int("batch_size", batch_size)

        def sample(ring: Ring | None) -> dict[Key, Tensor]:
            oldest, written = serial_range(self._counters, self._capacity)
            if ring is None or not ring.draws.available(count, oldest, written):
                raise ValueError(f"cannot sample batch_size={count}: {self._obstacle()}")
            if self._process is not processes.current:
                self._take_own_draws()
            starts, weight = ring.draws.draw(self._rng, count, oldest, written)
            leaves = ring.read(oldest, starts, self._rng)
            if ring.unit is not None and ring.unit._start is not None:
                weight = weight[:, None].repeat(leaves["index"].shape[1], 1)
            leaves["weight"] = torch.from_numpy(weight)
            return leaves

        return self._use(sample)

    def _take_own_draws(self) -> None:
        """A copy would draw its original's batches. Only a snapshot is meant to, outside of a DataLoader's workers."""
        if isinstance(self._arena, Folder):
            self._counters[COPIES] += 1
            processes.branch(self._rng, self._counters.item(COPIES))
        elif (seed := processes.worker_seed()) is not None:
            processes.branch(self._rng, seed)
        elif self._process is not None and self._process.lineage != processes.current.lineage:
            processes.branch(self._rng, *processes.current.lineage)
        self._process = processes.current

    def _obstacle(self) -> str:
        if self._ring is None or not len(self):
            return "the buffer is empty; add rows first, or ask can_sample"
        starts = int(self._ring.counts.sum()) if self.unit else len(self)
        if self.unit and not starts:
            return f"{self.unit} needs {self.unit._needs}, and the buffer's {len(self)} rows hold none; ask can_sample"
        if isinstance(self.sampler, Uniform):
            return f"without replacement the buffer needs that many to draw from, and it has {starts}; ask can_sample"
        return "every priority in the buffer is 0; give Prioritized an eps above 0"

    def _serials(self, index: Any) -> tuple[np.ndarray, int]:
        """The checked serial numbers, and if they are `[batch, time]` the place of each sequence's start."""
        unit = self._settings.unit
        serials = indices.for_unit(index, unit)
        indices.require_issued(serials, serial_range(self._counters, self._capacity)[1])
        if unit is None or serials.ndim == 1:
            return serials, 0
        if not serials.shape[1]:
            raise ValueError(f"index has the shape {list(serials.shape)}, but each sequence needs a step")
        return serials, unit._start_in(serials.shape[1])

    def _change(self, change: Callable[[Ring], None]) -> None:
        self._use(lambda ring: None if ring is None else change(ring), True)

    def _priority_update(self, index: Any, error: Any) -> Callable[[Ring], None]:
        serials, start = self._serials(index)
        priorities = self.sampler._priorities(indices.errors(error, len(serials)))
        starts = serials if serials.ndim == 1 else serials[:, start].copy()
        return lambda ring: ring.prioritize(starts, priorities)

    def update_priority(self, index: Any, error: Any) -> None:
        """Sets priorities from one error for each row or sequence of `index`. Under Uniform it only checks them.

        Rows that have left the buffer are skipped, and of duplicates the last wins.
        """
        self._change(self._priority_update(index, error))

    def _value_update(self, index: Any, values: Mapping[Any, Any]) -> Callable[[Ring], None]:
        serials, start = self._serials(index)
        leaves = indices.values_for(values, serials.shape)
        if serials.ndim == 2:
            serials = indices.without_padding(serials, start).reshape(-1)
            leaves = {key: leaf.flatten(0, 1) for key, leaf in leaves.items()}
        ring = self._use(lambda ring: ring)
        if ring is None or not leaves:
            return lambda ring: None
        return partial(Ring.update, serials=serials, rows=ring.checked_update(leaves, len(serials)))

    def update(self, index: Any, values: Mapping[Any, Any]) -> None:
        """Overwrites some stored keys of the rows `index`, by the same rules. A sequence's padding is skipped."""
        self._change(self._value_update(index, values))

    def clear(self) -> None:
        """Forgets all rows and priorities. The keys stay fixed, and serial numbers go on."""
        self._change(Ring.clear)

    def __getitem__(self, position: int | slice) -> TensorDictBase:
        """A copy of the rows at these positions, as they were added. Position 0 is the oldest row."""

        def read(ring: Ring | None) -> tuple[np.ndarray, dict[Key, Tensor]]:
            serials = indices.positions(position, *serial_range(self._counters, self._capacity))
            return serials, ring.table.read(serials, ring.layout) if ring else {}

        serials, leaves = self._use(read)
        rows = to_tensordict(deliver(leaves, self._device or CPU), (len(serials),), self._device)
        return rows if isinstance(position, slice) else rows[0]

    def _priorities_at(self, position: slice) -> np.ndarray:
        """Those of the rows `self[position]`, under Prioritized."""

        def read(ring: Ring | None) -> np.ndarray:
            assert ring is not None
            ring.draws.highest(*(span := serial_range(self._counters, self._capacity)))
            return ring.draws.by_slot()["priorities"][indices.positions(position, *span) % self._capacity]

        return self._use(read)

    def close(self) -> None:
        """Releases the storage. The buffer that made memory-mapped files removes them; a copy only lets go."""
        with self._arena.threads:
            self._closed, self._ring, self._counters = True, None, np.zeros(COUNTERS, np.int64)
            if self._remove is not None:
                self._remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """In RAM, a snapshot: pickle and copy read the state later, when another thread may be adding again."""
        if isinstance(self._arena, Folder):
            return vars(self) | {"_ring": None, "_counters": None, "_remove": None, "_process": None}
        with self._arena.threads:
            state = vars(self) | {"_arena": Ram(), "_rng": copy.deepcopy(self._rng), "_counters": self._counters.copy()}
            if self._ring is not None:
                state["_ring"], state["_counters"] = self._ring.snapshot(self._settings)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state["_counters"] is None:
            self._counters = self._arena.array("counters", (COUNTERS,), np.int64)
        else:  # A snapshot. It draws what its original would, unless it turns out to be in a worker or a fork.
            self._process = processes.Process(processes.current.lineage)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = twin = type(self).__new__(type(self))
        state = self.__getstate__()
        ring = state.get("_ring") if isinstance(state, dict) else None
        if ring is not None:  # The snapshot's rows need no second copy.
            memo |= {id(ring.table): ring.table, id(ring.table.counters): ring.table.counters}
        twin.__setstate__(copy.deepcopy(state, memo))
        return twin

    def __repr__(self) -> str:
        unit = f", {self.unit}" if self.unit else ""
        return f"ReplayBuffer({len(self):,} of {self._capacity:,} rows, {self.sampler}{unit})"


class RemoteBuffer(WatchesNames):
    """The base of a buffer with ReplayBuffer's methods, whose rows are in other processes."""

    sampler: Any

    def __len__(self) -> int:
        raise NotImplementedError

    def _priorities_at(self, position: slice) -> np.ndarray:
        raise NotImplementedError

    def _keeper(self) -> Any:
        """What acts as its checkpoint's `Keeper`. Its entry has one of a ReplayBuffer for each of its `shards`."""
        raise NotImplementedError


AnyBuffer = ReplayBuffer | RemoteBuffer
