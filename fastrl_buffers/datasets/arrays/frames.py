"""Fetches single frames from the arrays of `read_arrays`, for `as_buffer`."""

import threading
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...core.files import reading
from ...core.leaves import Key
from ...system.interrupts import signals_deferred
from ..frames import DECODING_COST, Frames
from ..hdf5 import StoredRows
from .sources import Array

_READING_COST = 8  # A byte of a sample is read, perhaps unpacked, and copied into new pages.


class ArrayFrames(Frames):
    """A camera is its key. Its rows are those of its array, which may hold many episodes."""

    def __init__(self, reader: Any) -> None:
        super().__init__(reader)
        self._stored_rows: dict[tuple[Path, str], StoredRows | None] = {}  # By file and array.
        self._lock = threading.Lock()  # For the rest, which threads cannot share.
        self._open: Any = None  # The reader of the file that is open.
        self._arrays: dict[Key, Array] = {}  # Of the open file, the last for each camera.

    @cached_property
    def keys_by_camera(self) -> dict[Any, list[Key]]:
        return self.reader.reader_of(self.reader.episodes[0]).keys_by_camera

    def file_of(self, episode: int) -> Path:
        return self.reader.reader_of(episode).path

    def read(self, camera: Key, episode: int, rows: list[int]) -> Iterator[np.ndarray]:
        file, name = self.reader.reader_of(episode), self.reader.name_of(camera, episode)
        with reading(file.path, part=f"its {name}"):
            file.require_unchanged()
            for row, stored in zip(rows, self._rows(file, camera, name, rows), strict=True):
                yield file.cameras[camera].frame(stored, file.path, name, row)

    def _rows(self, file: Any, camera: Key, name: str, rows: list[int]) -> Iterable[Any]:
        if (file.path, name) not in self._stored_rows:
            with self._lock, signals_deferred():
                self._stored_rows[file.path, name] = self._array(file, camera, name).stored_rows()
        stored = self._stored_rows[file.path, name]
        if stored is not None:
            return stored.read(rows)
        with self._lock:
            return list(self._array(file, camera, name).take(rows))

    def _array(self, file: Any, camera: Key, name: str) -> Array:
        if self._open is None or self._open.path != file.path:
            self._close()
            self._open = file._fb_copy()
        if camera not in self._arrays or self._arrays[camera].name != name:
            self._arrays[camera] = self._open.array(name)
        return self._arrays[camera]

    def cost(self, camera: Key) -> int:
        first = self.reader.reader_of(self.reader.episodes[0])
        return DECODING_COST if first.cameras[camera].changes_rows else _READING_COST

    def close_files(self) -> None:
        if self._open is not None and not self._open.may_stay_open:
            self._close()

    def _close(self) -> None:
        file, self._open, self._arrays = self._open, None, {}
        if file is not None:
            file._fb_close_files()
