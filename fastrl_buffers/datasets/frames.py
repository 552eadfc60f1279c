"""`Frames` is all that a format supplies for `as_buffer`: how its images are fetched."""

import math
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from xxhash import xxh3_64

from ..core.files import BadFile, Folder
from ..core.leaves import Key, as_array, as_tensor, key_path, keys_under
from ..core.ragged import Ragged, bytes_of, values_of
from ..core.steps import next_key

CACHE_BYTES = 256 << 20  # Of images that cannot be read without their neighbours.
DECODING_COST = 100  # To decode a byte takes about as long as to copy this many.
_LEAST_IMAGE_VALUES = 512
_ROW_BITS = 32


def is_image(key: Key, shape: Sequence[int]) -> bool:
    """Whether values of this shape stay in their files. Depth maps and point clouds do too."""
    return len(shape) >= 2 and math.prod(shape) >= _LEAST_IMAGE_VALUES and key_path(key)[0] != "action"


def next_twin(key: Key, stored: Container[Key], has_final_row: bool = False) -> list[Key]:
    """Returns the `next_` key that is built from a camera's frames, if there is one and it is not `stored` itself."""
    return [next_key(key)] if (has_final_row or key_path(key)[0] == "obs") and next_key(key) not in stored else []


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
    """Fetches the images of a reader. A camera is whatever name the format has for one array of images."""

    def __init__(self, reader: Any) -> None:
        self.reader = reader

    @cached_property
    def keys_by_camera(self) -> dict[Any, list[Key]]:
        """The stream's key for each camera, and then its `next_` twin if that comes from the same frames."""
        raise NotImplementedError

    def numbered_reader(self) -> Any:
        """Returns a reader of whole episodes, whose rows have `frame_numbers` in place of their images."""
        twin = self.reader._fb_copy()
        twin._fb_numbered = tuple(self.keys_by_camera)
        return twin

    def read(self, camera: Any, episode: int, rows: list[int]) -> Iterable[np.ndarray]:
        """Yields the frames of these rising rows. Each need only be valid until the next is asked for."""
        raise NotImplementedError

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


class EpisodeFrames(Frames):
    """Takes the images from the arrays of a whole episode, and keeps those that were last used."""

    def __init__(self, reader: Any) -> None:
        super().__init__(reader)
        self._cache = Cache()

    @cached_property
    def keys_by_camera(self) -> dict[Any, list[Key]]:
        arrays = self.reader._fb_arrays(self.reader.episodes[0])
        cameras = {}
        for key, array in arrays.items():
            has_rows = type(array) is not Ragged and (isinstance(array, list) or len(getattr(array, "shape", ())) > 0)
            if has_rows and len(array) and is_image(key, np.shape(array[0])):
                cameras[key] = [self.reader._fb_new_keys.get(key, key), *next_twin(key, arrays)]
        return cameras

    def read(self, camera: Any, episode: int, rows: list[int]) -> Iterable[np.ndarray]:
        array = self._cache.get((camera, episode))
        if array is None:
            arrays = self._arrays(episode, camera)
            for name in self.keys_by_camera:
                if _is_in_memory(arrays[name]) and self._cache.get((name, episode)) is None:
                    kept = as_array(name, arrays[name]).copy()  # The next episode may be read into the same array.
                    self._cache.put((name, episode), kept, kept.nbytes)
            array = arrays[camera]
        return (as_array(camera, array[row]) for row in rows)

    def _arrays(self, episode: int, camera: Any) -> dict[Key, Any]:
        """Returns an episode's arrays, of which that camera's is wanted now."""
        return self.reader._fb_arrays(episode)


class CheckedFrames(EpisodeFrames):
    """For a reader that does not itself notice when its episodes are replaced, such as a user's own.

    If `path` is a folder, nothing says which of its files are the dataset's, and a log may grow beside them. So there
    it compares an episode's arrays with those that it had when the rest of the rows were read.
    """

    def __init__(self, reader: Any) -> None:
        super().__init__(reader)
        path = reader.path
        self._folder = Folder(path.parent, path.name, follow_links=True) if path.is_file() else None
        self._checksums: dict[tuple[Key, int], int] = {}  # By camera and episode.

    def numbered_reader(self) -> Any:
        twin = super().numbered_reader()
        if self._folder is None:
            twin._fb_on_arrays = self._note
        return twin

    def _note(self, episode: int, arrays: dict[Key, Any]) -> None:
        for camera in self.keys_by_camera:
            self._checksums[camera, episode] = _checksum(arrays, camera)

    def read(self, camera: Any, episode: int, rows: list[int]) -> Iterable[np.ndarray]:
        if self._folder is not None:
            self._folder.unchanged(self.reader.path.name)
        return super().read(camera, episode, rows)

    def _arrays(self, episode: int, camera: Any) -> dict[Key, Any]:
        arrays = super()._arrays(episode, camera)
        for name in self.keys_by_camera if self._folder is None else ():
            is_used = name == camera or _is_in_memory(arrays.get(name))
            if is_used and (checksum := _checksum(arrays, name)) != self._checksums[name, episode]:
                arrays = super()._arrays(episode, camera)
                if _checksum(arrays, name) == checksum:  # Otherwise every read differs, as with added noise.
                    cause = f"its episode {episode} was replaced or changed after the dataset was opened"
                    raise BadFile(self.reader.path, f"{cause}; open the dataset anew")
        return arrays


def _is_in_memory(array: Any) -> bool:
    """Any other array may read its rows on demand, and hold a file open to do so."""
    return type(array) in (np.ndarray, Tensor, list)


def _checksum(arrays: dict[Key, Any], camera: Key) -> int:
    """That of the actions and of a camera's frames. Of frames that are read on demand, it takes the middle one."""
    frames = arrays.get(camera, [])
    checksum = xxh3_64(seed=len(frames))
    for key in keys_under(arrays, "action"):
        checksum.update(bytes_of(values_of(as_tensor(key, arrays[key]))).data)
    for frame in frames if _is_in_memory(frames) or not len(frames) else [frames[len(frames) // 2]]:
        checksum.update(as_array(camera, frame).ravel().view(np.uint8).data)
    return checksum.intdigest()
