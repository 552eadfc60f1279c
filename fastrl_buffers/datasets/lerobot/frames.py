"""Fetches any frames of a LeRobot dataset, for `as_buffer`."""

import threading
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ...core.leaves import Key
from ..frames import DECODING_COST, Cache, Frames
from .image_cells import ImageCells


class LeRobotFrames(Frames):
    """A camera is a feature's name. The row after an episode's last is its final observation."""

    def __init__(self, reader: Any) -> None:
        super().__init__(reader)
        self._files = reader._fb_files.twin(reads_ahead=False)
        self._timestamps: dict[int, np.ndarray] = {}  # By episode. The numbered reader collects them.
        self._cells = ImageCells(self._files.meta.folder)
        self._cache = Cache()
        self._tables_lock = threading.Lock()

    @cached_property
    def keys_by_camera(self) -> dict[Any, list[Key]]:
        return self.reader.keys_by_camera()

    def numbered_reader(self) -> Any:
        return self.reader.with_numbered_frames(self._timestamps)

    def read(self, camera: str, episode: int, rows: list[int]) -> Iterator[np.ndarray]:
        files, timestamps = self._files, self._timestamps[episode]
        has_final_obs = rows[-1] == len(timestamps)
        rows = rows[: len(rows) - has_final_obs]
        if rows and files.is_video(camera):
            yield from files.cameras.video_frames(camera, episode, timestamps, rows)
        elif rows:
            yield from (self._image(camera, episode, row) for row in rows)
        if has_final_obs:
            with self._tables_lock:
                file, table = files.final_obs(episode, [camera])
            yield files.cameras.image(file, camera, table[camera][0].as_py())

    def _image(self, camera: str, episode: int, row: int) -> np.ndarray:
        meta, cameras = self._files.meta, self._files.cameras
        found = self._cells.read(meta.entries[episode].data_file, camera, meta.first_row[episode] + row)
        if found is not None:
            return cameras.decoded_image(camera, *found)
        file, column = self._image_column(camera, episode)
        return cameras.image(file, camera, column[row].as_py())

    def _image_column(self, camera: str, episode: int) -> tuple[Any, Any]:
        """Returns the data file and the episode's encoded images, where one cannot be read without its neighbours."""
        with self._tables_lock:
            found = self._cache.get((camera, episode))
            if found is None:
                column = self._files.table(episode, [camera])[camera]
                found = self._files.data_file(episode), column
                self._cache.put((camera, episode), found, column.nbytes)
            return found

    def file_of(self, episode: int) -> Path:
        return self._files.data_file(episode)

    def cost(self, camera: str) -> int:
        return DECODING_COST

    def as_leaf(self, key: Key, frames: np.ndarray) -> Tensor:
        return self.reader.as_leaf(key, frames)

    def close_files(self) -> None:
        self._files.close_tables()
