"""Fetches single frames from a Minari dataset in hdf5, for `as_buffer`."""

import threading
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...core.files import BadFile, reading
from ...core.leaves import Key, as_array
from ...core.steps import next_key
from ...system.interrupts import signals_deferred
from ..frames import DECODING_COST, EpisodeFrames
from .episode_files import without_jpegs
from .spaces import space_leaves


class MinariFrames(EpisodeFrames):
    """Observations are read row by row. Images among the infos are read with their whole episode."""

    def __init__(self, reader: Any) -> None:
        super().__init__(reader)
        self._lock = threading.Lock()

    @cached_property
    def _observations(self) -> dict[Key, tuple[Any, int]]:
        """For `obs` and `next_obs`, each key's leaf of the space, and by how many rows it is ahead of that array."""
        leaves = list(space_leaves("obs", self.reader.observation_space))
        return {leaf.key: (leaf, 0) for leaf in leaves} | {next_key(leaf.key): (leaf, 1) for leaf in leaves}

    def read(self, camera: Key, episode: int, rows: list[int]) -> Iterator[np.ndarray]:
        if camera not in self._observations:
            yield from super().read(camera, episode, rows)
            return
        leaf, ahead = self._observations[camera]
        with reading(self.file_of(episode), part=f"{camera!r} of episode {episode}"):
            for stored in self._stored_rows(leaf, episode, [row + ahead for row in rows]):
                yield self._restored(leaf.key, without_jpegs(stored, leaf.space))[0]

    @signals_deferred()
    def _stored_rows(self, leaf: Any, episode: int, rows: list[int]) -> list[np.ndarray]:
        with self._lock:
            hdf5 = self.reader._fb_files.hdf5()
            array = hdf5.member(hdf5.member(hdf5.root, f"episode_{episode}"), "observations")
            for subscript in leaf.route:
                array = hdf5.member(array, f"_index_{subscript}" if isinstance(subscript, int) else subscript)
            (count, *shape), dtype, steps = array.shape, array.dtype, self.reader._fb_lengths[episode]
            if count != steps + 1:
                raise BadFile(hdf5.path, f"episode {episode} has {count} rows of {leaf.key!r} for {steps} steps")
            hdf5.check(array, count * dtype.itemsize * int(np.prod(shape)))
            return [hdf5.read_rows(array, row, (1, *shape), dtype) for row in rows]

    def _restored(self, key: Key, frames: np.ndarray) -> np.ndarray:
        notes = self.reader._fb_files.notes
        column = next((column for column in notes.columns if column.key == key), None) if notes else None
        return frames if column is None else as_array(key, column.restore(frames))

    def file_of(self, episode: int) -> Path:
        return self.reader._fb_files.files_of(episode)[-1]

    def cost(self, camera: Key) -> int:
        return DECODING_COST if camera in self._observations and self.reader._fb_files.is_jpeg else 0
