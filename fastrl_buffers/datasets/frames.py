"""`Frames` is all that a format supplies for `as_buffer`: how its images are fetched."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..core.files import Folder
from ..core.leaves import Key, as_array, as_tensor, key_path
from ..core.ragged import Ragged
from ..core.steps import next_key

CACHE_BYTES = 256 << 20  # Of images that cannot be read without their neighbours.
DECODING_COST = 100  # To decode a byte takes about as long as to copy this many.
_LEAST_IMAGE_VALUES = 512
_ROW_BITS = 32


def is_image(key: Key, shape: Sequence[int]) -> bool:
    """Whether values of this shape stay in their files. Depth maps and point clouds do too."""
    return len(shape) >= 2 and math.prod(shape) >= _LEAST_IMAGE_VALUES and key_path(key)[0] != "action"


def frame_numbers(place: Any, rows: Any) -> Any:
    """Returns the numbers that stand for frames, given their episode's place in `episodes` and their rows."""
    return (place << _ROW_BITS) + rows


def rows_by_place(numbers: np.ndarray) -> Iterator[tuple[int, list[int]]]:
    """Undoes `frame_numbers` for rising numbers."""
    for place, run in groupby(numbers.tolist(), lambda number: number >> _ROW_BITS):
        yield place, [number - (place << _ROW_BITS) for number in run]


class Cache:
    """Keeps what was last used, up to `CACHE_BYTES`, and at least one entry."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._nbytes = 0

    def get(self, name: Hashable) -> Any:
        if name not in self._entries:
            return None
        self._entries.move_to_end(name)
        return self._entries[name][0]

    def put(self, name: Hashable, value: Any, nbytes: int) -> None:
        self._entries[name] = value, nbytes
        self._nbytes += nbytes
        while len(self._entries) > 1 and self._nbytes > CACHE_BYTES:
            self._nbytes -= self._entries.popitem(last=False)[1][1]


class Frames:
    """Fetches the images of a reader. This one takes them from the arrays of a whole episode.

    A format that can do better overrides `read`. A camera is whatever name the format has for one array of images.
    """

    def __init__(self, reader: Any) -> None:
        self.reader = reader
        self.cache = Cache()
        path = reader.path
        self._folder = Folder(path.parent, path.name, follow_links=True) if path.is_file() else None

    @cached_property
    def keys_by_camera(self) -> dict[Any, list[Key]]:
        """The stream's key for each camera, and then its `next_` twin if that comes from the same frames."""
        arrays = self.reader._fb_arrays(self.reader.episodes[0])
        cameras = {}
        for key, array in arrays.items():
            has_rows = type(array) is not Ragged and (isinstance(array, list) or len(getattr(array, "shape", ())) > 0)
            if has_rows and len(array) and is_image(key, np.shape(array[0])):
                has_twin = key_path(key)[0] == "obs" and next_key(key) not in arrays
                cameras[key] = [self.reader._fb_new_keys.get(key, key), *[next_key(key)] * has_twin]
        return cameras

    def numbered_reader(self) -> Any:
        """Returns a reader of whole episodes, whose rows have `frame_numbers` in place of their images."""
        twin = self.reader._fb_copy()
        twin._fb_numbered = tuple(self.keys_by_camera)
        return twin

    def read(self, camera: Any, episode: int, rows: list[int]) -> Iterable[np.ndarray]:
        """Yields the frames of these rising rows. Each need only be valid until the next is asked for."""
        if self._folder is not None:
            self._folder.unchanged(self.reader.path.name)
        array = self.cache.get((camera, episode))
        if array is None:
            arrays = self.reader._fb_arrays(episode)
            for name in self.keys_by_camera:
                # Any other array may read its rows on demand, and hold a file open to do so.
                is_in_memory = type(arrays[name]) in (np.ndarray, Tensor, list)
                if is_in_memory and self.cache.get((name, episode)) is None:
                    kept = as_array(name, arrays[name]).copy()  # The next episode may be read into the same array.
                    self.cache.put((name, episode), kept, kept.nbytes)
            array = arrays[camera]
        return (as_array(camera, array[row]) for row in rows)

    def file_of(self, episode: int) -> Path:
        return self.reader.path

    def cost(self, camera: Any) -> int:
        """How many bytes could be copied while `read` gives one. It is 0 if threads may not share `read`."""
        return 0

    def as_leaf(self, key: Key, frames: np.ndarray) -> Tensor:
        """Returns frames as the rows have them under this key, but for `float_dtype`."""
        return as_tensor(key, frames)

    def close_files(self) -> None:
        """It is called after each sample, so that no fork inherits an open file."""
        self.reader._fb_close_files()
