"""Shard: the Ray actor that holds one part of a ShardedBuffer's rows, in a ReplayBuffer."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..checkpoint.buffer_entry import BufferEntry
from ..checkpoint.buffer_saver import BufferSaver
from ..checkpoint.folder import Checkpoint, Draft
from ..core.files import import_optional, reading
from ..core.layout import leaves_and_count
from ..core.leaves import Key
from ..core.steps import VERSION
from ..replay.base import Keys, Lookup
from ..replay.buffer import ReplayBuffer
from ..replay.ring import Ring
from ..replay.samplers import Prioritized
from .parcels import Parcel, WireLeaves, fresh, open_parcel, parcel_of_sample, to_wire

MAX_RESTARTS = 1 << 14  # After this many, the count of restarts begins again at 0.
_REMEMBERED_ADDS = 1024


Sent = Parcel | WireLeaves


class FirstPriority(NamedTuple):
    """What new rows get. Of two, the one with more `resets` is newer, and so compares as the greater."""

    resets: int = 0  # How often `reset_max_priority` has been called.
    priority: float = 0.0


class Status(NamedTuple):
    """The state of a shard, which comes with each of its answers."""

    restarts: int = 0  # It is part of each index, so that the index of a lost row never finds a new row.
    restore_note: str = ""  # What became of the rows at the last restart.
    rows: int = 0
    written: int = 0
    total_priority: float = 0.0
    lowest_priority: float = np.inf
    highest_priority: FirstPriority = FirstPriority()


class Shard:
    """Every method is called through `call`. After Ray restarts a shard, it loads its part of the last checkpoint."""

    def __init__(self, number: int, options: dict[str, Any], coordinator: str) -> None:
        ray = import_optional("ray", "ray")
        self._buffer = ReplayBuffer(**options)
        self._internals = self._buffer._fb_internals
        self._saver = BufferSaver(self._buffer)
        self._results_of_adds: dict[int, Any] = {}  # By token.
        self._resets = 0
        self._priority_before_rows = 0.0  # The first priority, until there is a ring to keep it.
        restarts, checkpoint = ray.get(ray.get_actor(coordinator).note_shard_start.remote(number))
        self._restarts = restarts % MAX_RESTARTS
        self._restore_note = self._restore(number, checkpoint) if restarts else ""

    def _restore(self, number: int, last_checkpoint: tuple[Path, str] | None) -> str:
        """Loads this shard's rows if it can, and returns the end of a sentence that says how that went."""
        if last_checkpoint is None:
            return "is empty now, since the buffer was never saved"
        manifest, buffer_id = last_checkpoint
        try:  # It does not take the folder's lock, whose holder may be waiting for this shard.
            checkpoint = Checkpoint(manifest)
            entries = [entry for entry in checkpoint.content["buffers"] if entry.get("id") == buffer_id]
            if not entries:
                raise ValueError(f"{checkpoint.file} is of another buffer")
            self.prepare_load(entries[0]["shards"][number], checkpoint.file)
        except (ValueError, OSError) as error:
            return f"is empty now, since it could not be restored ({error})"
        self._saver.install()
        self._saver.finish()
        return f"is back at {checkpoint.file}, with {len(self._buffer):,} rows"

    def call(self, token: int, method: str, *arguments: Any) -> tuple[Any, Status]:
        """Returns the result of a method, and the status after it.

        Ray repeats a call whose answer was lost. Each call has a random `token`, so that no rows are added twice.
        """
        if token in self._results_of_adds:
            return self._results_of_adds[token], self._internals.use(self._status)
        result = getattr(self, method)(*arguments)
        if method in ("add", "add_chunk"):
            self._results_of_adds[token] = result
            if len(self._results_of_adds) > _REMEMBERED_ADDS:
                del self._results_of_adds[next(iter(self._results_of_adds))]
        return result, self._internals.use(self._status)

    def _status(self, ring: Ring | None) -> Status:
        oldest, written = self._internals.serial_range()
        status = Status(self._restarts, self._restore_note, written - oldest, written)
        if ring is None:
            return status._replace(highest_priority=FirstPriority(self._resets, self._priority_before_rows))
        return status._replace(
            total_priority=ring.starts.catch_up(),
            lowest_priority=ring.starts.lowest_priority(),
            highest_priority=FirstPriority(self._resets, ring.starts.highest_priority()),
        )

    def report(self) -> None:
        """Does nothing. It is called for the status that comes with the answer."""

    # Adding and updating

    def add(self, rows: Sent, error: Any, highest_priority: FirstPriority) -> range:
        """Adds rows. `highest_priority` is the highest that any shard has seen, which rows without an error get."""
        leaves = open_parcel(rows) if isinstance(rows, Parcel) else rows
        highest_priority = max(highest_priority, self._internals.use(self._status).highest_priority)
        self._internals.use(lambda ring: ring or self._internals.create_ring(*leaves_and_count(leaves)), True)
        self.raise_highest_priority(highest_priority)
        return self._buffer.add(leaves, error)

    def add_chunk(self, rows: Sent, error_key: Key | None, oldest_version: int, highest_priority: FirstPriority) -> int:
        """Adds those of an actor's rows whose policy is recent enough, and returns how many they were."""
        leaves = fresh(to_wire(open_parcel(rows)) if isinstance(rows, Parcel) else rows, oldest_version)
        count = len(leaves[VERSION])
        if count:
            self.add(leaves, None if error_key is None else leaves[error_key], highest_priority)
        return count

    def raise_highest_priority(self, highest: FirstPriority) -> None:
        if highest > self._internals.use(self._status).highest_priority:
            self._resets, self._priority_before_rows = highest
            self._internals.change(lambda ring: ring.set_highest_priority(highest.priority))

    def highest_held_priority(self) -> float:
        return self._internals.use(lambda ring: 0.0 if ring is None else ring.highest_held_priority())

    def update(self, restarts: int, method: str, index: np.ndarray, values: Any) -> None:
        """Calls the buffer's `update` or `update_priority`, unless the rows were lost in a restart since then."""
        if restarts == self._restarts:
            getattr(self._buffer, method)(index, values)

    def clear(self) -> None:
        self._priority_before_rows = 0.0
        self._buffer.clear()

    # Reading

    def draw(self, count: int, keys: Keys, state: dict[str, Any]) -> tuple[Sent, np.ndarray | None] | None:
        """Returns a sample and under Prioritized each entry's priority, or None if there are too few rows by now."""
        if not self._buffer.can_sample(count):
            return None
        settings = self._internals.settings
        settings.set_state(state)
        leaves = self._internals.sample(count, keys, decoded=False)
        priorities = None
        if isinstance(settings.sampler, Prioritized):
            index = leaves["index"].numpy()
            starts = index if settings.unit is None or index.ndim == 1 else index[:, settings.unit.start_step]
            priorities = self._internals.use(lambda ring: None if ring is None else ring.starts.priorities(starts))
        return self._to_send(leaves, keys, through_unit=True), priorities

    def read_by_age(self, ages: np.ndarray, keys: Keys, state: dict[str, Any]) -> Sent | None:
        """Returns the entries at these eligible starts, of which 0 is the newest, or None if there are too few."""

        def find_starts(ring: Ring | None) -> np.ndarray | None:
            size = int(self._status(ring).total_priority)
            if ring is None or ages.max() >= size:
                return None
            return ring.starts.at(size - 1 - ages)

        starts = self._internals.use(find_starts)
        return None if starts is None else self.look_up(self._restarts, Lookup("entries", starts, starts, keys), state)

    def look_up(self, restarts: int, lookup: Lookup, state: dict[str, Any]) -> Sent:
        if restarts != self._restarts:
            if lookup.what == "entries" or not len(lookup.index):
                return {}
            raise IndexError(f"index {lookup.index[0]} has left the buffer, since its shard was lost")
        self._internals.settings.set_state(state)
        leaves = self._internals.look_up(lookup._replace(serials=lookup.serials.copy()), decoded=False)
        return self._to_send(leaves, lookup.keys, through_unit=lookup.what == "entries")

    def _to_send(self, leaves: dict[Key, Tensor], keys: Keys, through_unit: bool) -> Sent:
        def pack(ring: Ring | None) -> Sent:
            if ring is None or not leaves:
                return to_wire(leaves)
            table = ring.reader(keys, through_unit=through_unit, decoded=False).table
            return parcel_of_sample(leaves, table, self._internals.settings.frames)

        return self._internals.use(pack)

    def eligible_starts(self, keys: Keys) -> np.ndarray:
        return self._internals.eligible_starts(keys)

    def nbytes(self) -> int:
        return self._buffer.nbytes

    def why_not_sample(self) -> str:
        return self._internals.why_not_sample()

    def look_up_positions(self, lookup: Lookup) -> Sent:
        """As `look_up`, where `lookup.serials` are positions among the rows that are held."""
        oldest, written = self._internals.serial_range()
        if (lookup.serials >= written - oldest).any():
            raise IndexError("a shard lost its rows while they were read; try again")
        state = self._internals.settings.get_state()
        return self.look_up(self._restarts, lookup._replace(serials=oldest + lookup.serials), state)

    # Checkpoints

    def write(self, folder: Path, state: dict[str, Any]) -> tuple[BufferEntry, dict[str, Any]]:
        """Writes the shard's files, and returns its entry and their list. The caller locks the folder, and commits."""
        if not (folder / "data").is_dir():
            raise FileNotFoundError(f"{folder} does not exist on a shard's node; use a shared file system")
        self._internals.settings.set_state(state)
        draft = Draft(folder)
        entry = self._saver.write(draft)
        return entry, draft.synced()

    def prepare_load(self, entry: BufferEntry, manifest: Path) -> None:
        with reading(manifest, passing=(MemoryError, OSError)):
            self._saver.prepare(entry, Checkpoint(manifest))
        self._priority_before_rows = 0.0

    def call_saver(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the shard's BufferSaver."""
        return getattr(self._saver, method)(*arguments)

    def close(self) -> None:
        self._buffer.close()
