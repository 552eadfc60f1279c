"""What runs in each of a ShardedBuffer's actors."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..checkpoint.buffer_saver import BufferSaver
from ..checkpoint.folder import Checkpoint, Draft
from ..core.files import import_optional, reading
from ..core.layout import Key, leaves_and_count
from ..core.steps import VERSION
from ..replay.buffer import ReplayBuffer
from ..replay.ring import Ring
from ..replay.samplers import Prioritized
from ..storage.table import serial_range
from .cluster import fresh, to_wire

LIVES = 1 << 14


class Status(NamedTuple):
    """It comes with every answer."""

    life: int = 0  # Another after each restart, so that no index of the rows that were lost finds a new one.
    fate: str = ""  # What became of the rows at that restart.
    rows: int = 0
    written: int = 0
    mass: float = 0.0
    lowest: float = np.inf
    highest: float = 0.0


class Shard:
    def __init__(self, number: int, options: dict[str, Any], coordinator: str) -> None:
        ray, self._buffer = import_optional("ray", "ray"), ReplayBuffer(**options)
        lives, checkpoint = ray.get(ray.get_actor(coordinator).born.remote(number))
        self._keeper, self._life = BufferSaver(self._buffer), lives % LIVES
        self._added: dict[int, Any] = {}
        self._fate = self._restore(number, checkpoint) if lives else ""

    def _restore(self, number: int, last: tuple[Path, str] | None) -> str:
        if last is None:
            return "is empty now, since the buffer was never saved"
        try:  # Without the folder's lock, whose holder may be waiting for this shard.
            checkpoint = Checkpoint(last[0])
            found = [saved for saved in checkpoint.content["buffers"] if saved.get("id") == last[1]]
            if not found:
                raise ValueError(f"{checkpoint.file} is of another buffer")
            self.prepare(found[0]["shards"][number], checkpoint.file)
        except (ValueError, OSError) as error:
            return f"is empty now, since it could not be restored ({error})"
        self._keeper.install()
        self._keeper.finish()
        return f"is back at {checkpoint.file}, with {len(self._buffer):,} rows"

    def call(self, token: int, name: str, *arguments: Any) -> tuple[Any, Status]:
        """The result of a method, and the status after it. Its arguments may have been given as references."""
        result = self._added[token] if token in self._added else getattr(self, name)(*arguments)
        if name in ("add", "receive"):  # Ray repeats a call whose answer was lost.
            self._added[token] = result
            if len(self._added) > 1024:
                del self._added[next(iter(self._added))]
        ring, span = self._buffer._settled(), serial_range(self._buffer._counters, self._buffer.capacity)
        draws = (*ring.draws.mass(*span), ring.draws.highest(*span)) if ring else ()
        return result, Status(self._life, self._fate, span[1] - span[0], span[1], *draws)

    def survey(self) -> None:
        pass

    def add(self, leaves: dict[Key, Any], error: Any, highest: float) -> None:
        """`highest` is the highest priority that any shard has seen."""
        if (buffer := self._buffer)._settled() is None:
            buffer._ring = Ring.create(*leaves_and_count(leaves), buffer._settings, buffer._counters, buffer._section())
        self.expect(highest)
        self._buffer.add(leaves, error)

    def receive(self, leaves: dict[Key, Any], error: Key | None, oldest_version: int, highest: float) -> int:
        """Adds an actor's rows, whose key `error` has their errors. Returns how many were fresh enough."""
        leaves = fresh(leaves, oldest_version)
        if len(leaves[VERSION]):
            self.add(leaves, None if error is None else leaves[error], highest)
        return len(leaves[VERSION])

    def expect(self, highest: float) -> None:
        if (ring := self._buffer._settled()) is not None:
            oldest, written = serial_range(self._buffer._counters, self._buffer.capacity)
            ring.draws.restore(max(highest, ring.draws.highest(oldest, written)), written)

    def draw(self, count: int) -> dict[Key, Any] | None:
        """A sample whose `weight` is each entry's bare priority. None if the rows have gone since the survey."""
        buffer = self._buffer
        if not buffer.can_sample(count):
            return None
        leaves, ring = to_wire(buffer._sample(count)), buffer._settled()
        if ring is not None and isinstance(buffer.sampler, Prioritized):
            starts = (
                leaves["index"][:, ring.unit._start] if ring.unit and leaves["index"].ndim == 2 else leaves["index"]
            )
            leaves["weight"] = ring.draws.by_slot()["priorities"][starts % buffer.capacity]
        return leaves

    def update(self, life: int, method: str, index: np.ndarray, values: Any) -> None:
        if life == self._life:
            getattr(self._buffer, method)(index, values)

    def clear(self) -> None:
        self._buffer.clear()

    def obstacle(self) -> str:
        return self._buffer._obstacle()

    def read(self, positions: np.ndarray) -> dict[Key, Any]:
        ring, oldest = self._buffer._settled(), serial_range(self._buffer._counters, self._buffer.capacity)[0]
        if ring is None or positions.max() >= len(self._buffer):
            raise IndexError("a shard lost its rows while they were read; try again")
        return to_wire(ring.table.read(oldest + positions, ring.layout))

    def priorities(self, positions: np.ndarray) -> np.ndarray:
        return self._buffer._priorities_at(slice(positions[0], positions[-1] + 1))

    def write(self, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        """The shard's entry and files. The caller holds the folder's lock, and commits."""
        if not (folder / "data").is_dir():
            raise FileNotFoundError(f"{folder} does not exist on a shard's node; use a shared file system")
        entry = self._keeper.write(draft := Draft(folder))
        return entry, draft.synced()

    def prepare(self, saved: dict[str, Any], file: Path) -> None:
        with reading(file, passing=(MemoryError, OSError)):
            self._keeper.prepare(saved, Checkpoint(file))

    def keep(self, method: str, *arguments: Any) -> Any:
        return getattr(self._keeper, method)(*arguments)

    def close(self) -> None:
        self._buffer.close()
