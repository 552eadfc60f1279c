"""Shard: the Ray actor that holds one part of a ShardedBuffer's rows, in a ReplayBuffer."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..checkpoint.buffer_entry import BufferEntry
from ..checkpoint.buffer_saver import BufferSaver
from ..checkpoint.folder import Checkpoint, Draft
from ..core.files import import_optional, reading
from ..core.layout import Key, leaves_and_count
from ..core.steps import VERSION
from ..replay.buffer import ReplayBuffer
from ..replay.ring import Ring
from .wire import WireLeaves, fresh, to_wire

MAX_RESTARTS = 1 << 14  # After this many, the count of restarts begins again at 0.
_REMEMBERED_ADDS = 1024


class Status(NamedTuple):
    """The state of a shard, which comes with each of its answers."""

    restarts: int = 0  # It is part of each index, so that the index of a lost row never finds a new row.
    restore_note: str = ""  # What became of the rows at the last restart.
    rows: int = 0
    written: int = 0
    total_priority: float = 0.0
    lowest_priority: float = np.inf
    highest_priority: float = 0.0


class Shard:
    """Every method is called through `call`. After Ray restarts a shard, it loads its part of the last checkpoint."""

    def __init__(self, number: int, options: dict[str, Any], coordinator: str) -> None:
        ray = import_optional("ray", "ray")
        self._buffer = ReplayBuffer(**options)
        self._internals = self._buffer._fb_internals
        self._saver = BufferSaver(self._buffer)
        self._results_of_adds: dict[int, Any] = {}  # By token.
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
            return status
        return status._replace(
            total_priority=ring.sampler_state.total_priority(oldest, written),
            lowest_priority=ring.sampler_state.lowest_priority(oldest, written),
            highest_priority=ring.sampler_state.highest_priority(oldest, written),
        )

    def report(self) -> None:
        """Does nothing. It is called for the status that comes with the answer."""

    # Adding and updating

    def add(self, leaves: WireLeaves, error: Any, highest_priority: float) -> None:
        """Adds rows. `highest_priority` is the highest that any shard has seen, which rows without an error get."""
        self._internals.use(lambda ring: ring or self._internals.create_ring(*leaves_and_count(leaves)), True)
        self.raise_highest_priority(highest_priority)
        self._buffer.add(leaves, error)

    def add_chunk(self, leaves: WireLeaves, error_key: Key | None, oldest_version: int, highest_priority: float) -> int:
        """Adds those of an actor's rows whose policy is recent enough, and returns how many they were."""
        leaves = fresh(leaves, oldest_version)
        count = len(leaves[VERSION])
        if count:
            self.add(leaves, None if error_key is None else leaves[error_key], highest_priority)
        return count

    def raise_highest_priority(self, priority: float) -> None:
        def change(ring: Ring) -> None:
            oldest, written = ring.serial_range()
            own = ring.sampler_state.highest_priority(oldest, written)
            ring.sampler_state.set_highest_priority(max(priority, own), written)

        self._internals.change(change)

    def update(self, restarts: int, method: str, index: np.ndarray, values: Any) -> None:
        """Calls the buffer's `update` or `update_priority`, unless the rows were lost in a restart since then."""
        if restarts == self._restarts:
            getattr(self._buffer, method)(index, values)

    def clear(self) -> None:
        self._buffer.clear()

    # Reading

    def draw(self, count: int) -> WireLeaves | None:
        """Returns a sample whose `weight` is each entry's priority, or None if the shard has too few rows by now."""
        if not self._buffer.can_sample(count):
            return None
        leaves = to_wire(self._internals.sample(count))
        unit, index = self._internals.settings.unit, leaves["index"]
        starts = index if unit is None or index.ndim == 1 else index[:, unit._fb_start_step]
        leaves["weight"] = self._internals.use(lambda ring: ring and ring.priorities(starts))
        return leaves

    def why_not_sample(self) -> str:
        return self._internals.why_not_sample()

    def rows_at(self, positions: range) -> WireLeaves:
        return to_wire(self._internals.rows_at(self._as_slice(positions))[0])

    def priorities_at(self, positions: range) -> np.ndarray:
        return self._internals.priorities_at(self._as_slice(positions))

    def _as_slice(self, positions: range) -> slice:
        if max(positions[0], positions[-1]) >= len(self._buffer):
            raise IndexError("a shard lost its rows while they were read; try again")
        return slice(positions.start, positions.stop if positions.stop >= 0 else None, positions.step)

    # Checkpoints

    def write(self, folder: Path) -> tuple[BufferEntry, dict[str, Any]]:
        """Writes the shard's files, and returns its entry and their list. The caller locks the folder, and commits."""
        if not (folder / "data").is_dir():
            raise FileNotFoundError(f"{folder} does not exist on a shard's node; use a shared file system")
        draft = Draft(folder)
        entry = self._saver.write(draft)
        return entry, draft.synced()

    def prepare_load(self, entry: BufferEntry, manifest: Path) -> None:
        with reading(manifest, passing=(MemoryError, OSError)):
            self._saver.prepare(entry, Checkpoint(manifest))

    def call_saver(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the shard's BufferSaver."""
        return getattr(self._saver, method)(*arguments)

    def close(self) -> None:
        self._buffer.close()
