"""ReplayBuffer: a ring of rows, and the verbs on it."""

import contextlib
import math
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from .._checks import generator, usable_device, whole
from .._layout import CPU, Layout, as_array, pack, unpack
from .._tables import PackedTable
from ..steps import refuse_keys
from .samplers import Draws, Prioritized, Uniform


class ReplayBuffer:
    """Holds the newest `capacity` rows in RAM, and samples them onto `device`. Threads may share it.

    The first `add` fixes the keys, dtypes and shapes, whatever they are. `sampler` is `Uniform()` by
    default. `len(buffer)` counts the rows held, and `buffer[a:b]` copies some out, oldest first.
    """

    def __init__(
        self,
        capacity: int,
        *,
        sampler: Uniform | Prioritized | None = None,
        device: torch.device | str | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(sampler, Uniform | Prioritized | None):
            raise TypeError(f"sampler must be an instance such as Uniform() or Prioritized(), not {sampler!r}")
        self._capacity, self._sampler = whole("capacity", capacity), sampler or Uniform()
        self._device, self._rng = usable_device(device), generator(seed, 2)
        self._table: PackedTable | None = None
        self._draws: Draws = Uniform()._attach(0)
        self._cleared = 0  # The serial number at the last `clear`.
        self._lock = threading.RLock()

    @property
    def capacity(self) -> int:
        """The most rows held."""
        return self._capacity

    @property
    def sampler(self) -> Uniform | Prioritized:
        """What draws the rows."""
        return self._sampler

    def _held(self) -> tuple[int, int]:
        """The serial numbers of the oldest row, and of the next one to be added."""
        written = 0 if self._table is None else self._table.written
        return max(self._cleared, written - self._capacity), written

    def __len__(self) -> int:
        oldest, written = self._held()
        return written - oldest

    def add(self, steps: Mapping[Any, Any], error: Any = None) -> None:
        """Copies in a TensorDict or a mapping of arrays. `error`, one a row, sets the rows' priorities."""
        leaves, count = unpack(steps)
        priorities = None if error is None else self._priorities(error, count)
        if not count and not any(map(len, leaves.values())):
            return
        with self._lock:
            if self._table is None:
                layout = Layout.of(leaves, CPU)
                refuse_keys("ReplayBuffer", layout.keys, ("index", "weight"))
                rows = layout.check(leaves, count)
                self._table, self._draws = self._allocate(layout)
            else:
                rows = self._table.layout.check(leaves, count)
            self._table.append(rows)
            if priorities is not None:
                oldest, written = self._held()
                self._draws.update(np.arange(written - count, written), priorities, oldest, written)

    def _allocate(self, layout: Layout) -> tuple[PackedTable, Draws]:
        """Pages are only taken as they are filled, so without this check a run would die hours later."""
        needed, limit = self._capacity * layout.width + self._sampler._nbytes(self._capacity), _memory_limit()
        if needed <= limit:
            with contextlib.suppress(MemoryError):
                return PackedTable(layout, self._capacity), self._sampler._attach(self._capacity)
        raise MemoryError(
            f"capacity={self._capacity:,} rows of {layout.width:,} bytes need {needed / 1e9:,.1f} GB "
            f"({needed:,} bytes), more than this machine can give of its {limit / 1e9:,.1f} GB of memory; "
            "lower capacity, or store smaller dtypes"
        )

    def can_sample(self, batch_size: int) -> bool:
        """Whether `sample(batch_size)` would succeed."""
        with self._lock:
            return self._draws.available(whole("batch_size", batch_size), *self._held())

    def sample(self, batch_size: int) -> TensorDictBase:
        """Exactly `batch_size` rows, with each one's serial number as `index` and its importance `weight`."""
        batch_size = whole("batch_size", batch_size)
        with self._lock:
            oldest, written = self._held()
            if self._table is None or not self._draws.available(batch_size, oldest, written):
                raise ValueError(f"cannot sample batch_size={batch_size}: {self._obstacle(batch_size)}")
            index, weight = self._draws.draw(self._rng, batch_size, oldest, written)
            leaves = self._table.read(index)
        leaves["index"], leaves["weight"] = torch.from_numpy(index), torch.from_numpy(weight)
        return pack(leaves, (batch_size,), self._device)

    def _obstacle(self, batch_size: int) -> str:
        if not len(self):
            return "the buffer is empty; add rows first, or ask can_sample"
        if len(self) < self._sampler._rows_needed(batch_size):
            return f"without replacement the buffer needs that many rows, and it has {len(self)}; ask can_sample"
        return "every priority in the buffer is 0; give Prioritized an eps above 0"

    def update_priority(self, index: Any, error: Any) -> None:
        """Sets the priorities of the rows `index` from their errors. Under Uniform it only checks them.

        Rows that have left the buffer are skipped, and of duplicates the last wins.
        """
        with self._lock:
            oldest, written = self._held()
            serials = _serials(index, written)
            self._draws.update(serials, self._priorities(error, len(serials)), oldest, written)

    def _priorities(self, error: Any, count: int) -> np.ndarray:
        errors = as_array("error", error)
        if errors.shape not in ((count,), (count, 1)) and (errors.ndim or count != 1):
            raise ValueError(f"error needs one number for each of {count} rows, but has shape {list(errors.shape)}")
        if errors.dtype.kind not in "fiu":
            raise TypeError(f"error must hold real numbers, not {errors.dtype}")
        return self._sampler._priorities(errors.astype(np.float64).reshape(count))

    def update(self, index: Any, values: Mapping[Any, Any]) -> None:
        """Overwrites some stored keys of the rows `index`, by the same rules as `update_priority`."""
        leaves, count = unpack(values)
        with self._lock:
            oldest, written = self._held()
            serials = _serials(index, written)
            if count != len(serials):
                raise ValueError(f"values has {count} rows, but index has {len(serials)}; give one row an index")
            if self._table is None or not count:
                return
            layout = self._table.layout
            for key in leaves:
                if key not in layout.fields:
                    raise ValueError(f"values has the key {key!r}, but the buffer stores only {list(layout.keys)}")
            self._table.write(np.where(serials < oldest, -1, serials), layout.select(leaves).check(leaves, count))

    def clear(self) -> None:
        """Forgets all rows and priorities. The keys stay fixed, and serial numbers go on."""
        with self._lock:
            if self._table is not None:
                self._cleared, self._draws = self._table.written, self._sampler._attach(self._capacity)

    def __getitem__(self, position: int | slice) -> TensorDictBase:
        """A copy of the rows at these positions, as they were added. Position 0 is the oldest row."""
        if not isinstance(position, slice) and not (hasattr(position, "__index__") and np.ndim(position) == 0):
            raise TypeError(f"a buffer's position must be an integer or a slice, not {type(position).__name__}")
        with self._lock:
            try:
                chosen = range(*self._held())[position]
            except IndexError:
                raise IndexError(f"position {position} is outside a buffer of {len(self)} rows") from None
            serials = np.arange(chosen.start, chosen.stop, chosen.step) if isinstance(chosen, range) else [chosen]
            leaves = self._table.read(np.asarray(serials)) if self._table else {}
        rows = pack(leaves, (len(serials),), self._device)
        return rows if isinstance(position, slice) else rows[0]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def __repr__(self) -> str:
        return f"ReplayBuffer({len(self):,} of {self._capacity:,} rows, {self._sampler})"


def _serials(index: Any, written: int) -> np.ndarray:
    """A private int64 copy of `index`, all of which the buffer has issued."""
    given = as_array("index", index)
    if given.ndim > 1:
        raise ValueError(f"index must have one dimension, like a sample's 'index', not the shape {list(given.shape)}")
    if given.dtype.kind not in "iu" and given.size:
        raise TypeError(f"index must hold integers, like a sample's 'index', not {given.dtype}")
    serials = given.astype(np.int64).reshape(-1)
    if serials.size and serials.view(np.uint64).max() >= written:  # Negative ones read as huge.
        wrong = serials[(serials < 0) | (serials >= written)][0]
        raise IndexError(
            f"index {wrong} was never issued: this buffer has been given {written} rows; pass a sample's 'index'"
        )
    return serials


def _memory_limit() -> float:
    """The machine's memory in bytes, or its container's. Windows tells neither, but refuses to overcommit."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
