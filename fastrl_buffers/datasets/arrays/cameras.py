"""Finds the arrays that hold images, and makes frames of their rows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.files import BadFile
from ...core.leaves import Key, key_path
from ..frames import is_image
from ..images import open_image
from ..resizing import ImageSize
from .sources import Array

_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")
_LEAST_FILE_BYTES = 64
_ROWS_PROBED = 16  # The first may be damaged.
_LEAST_SIDE, _LEAST_SIDE_OF_BYTES = 32, 5  # Smaller arrays of floats may be points, and are not resized.


class Camera(NamedTuple):
    """How the rows of one array become frames."""

    is_encoded: bool  # Whether they are JPEG or PNG files.
    swaps_colours: bool  # Whether those have red and blue exchanged.
    size: ImageSize | None
    channels_first: bool = False

    @property
    def changes_rows(self) -> bool:
        return self.is_encoded or self.size is not None

    def frame(self, stored: Any, path: Path, name: str, row: int) -> np.ndarray:
        """Returns the frame that a row stores. The error for a damaged one names that file, array and row."""
        try:
            return self._converted(stored)
        except (OSError, ValueError) as error:
            cause = f"its {name} has no sound image in row {row} ({error})"
            raise BadFile(path, f"{cause}; leave it out with keys=") from None

    def _converted(self, stored: Any) -> np.ndarray:
        if self.is_encoded:
            data = _as_bytes(stored)  # A JPEG that is cut off would take its padding for pixels.
            image = open_image(data.rstrip(b"\0") if data.startswith(_SIGNATURES[0]) else data, "hdf5")
            stored = np.asarray(image.convert("RGB") if image.mode in ("P", "CMYK") else image)
            is_swapped = self.swaps_colours and image.mode == "RGB"
        else:
            is_swapped = False
        if self.size is not None and self.channels_first:
            return self.size.resized(stored.transpose(1, 2, 0)).transpose(2, 0, 1)
        frame = stored if self.size is None else self.size.resized(stored)
        return _red_for_blue(frame) if is_swapped else frame


def _red_for_blue(frame: np.ndarray) -> np.ndarray:
    """A channel at a time, since numpy copies a reversed last axis several times as slowly."""
    swapped = frame.copy()
    swapped[..., 0], swapped[..., 2] = frame[..., 2], frame[..., 0]
    return swapped


def holds_image_files(array: Array) -> bool:
    """Whether one of the first rows is a JPEG or PNG file: padded bytes, a byte string, or an array of its own."""
    is_padded = array.dtype == np.uint8 and len(array.shape) == 2 and array.shape[1] >= _LEAST_FILE_BYTES
    is_strings = array.dtype.kind in "SVO" and len(array.shape) == 1 and not array.is_pickled
    first_rows = array.read(0, min(array.rows, _ROWS_PROBED)) if array.rows and (is_padded or is_strings) else ()
    return any(_as_bytes(row).startswith(_SIGNATURES) for row in first_rows)


def _as_bytes(row: Any) -> bytes:
    if isinstance(row, np.void | np.ndarray):
        return row.tobytes()
    return bytes(row) if isinstance(row, bytes | bytearray) else b""


def find_cameras(
    columns: Mapping[Key, Array], encoded: set[Key], swaps_colours: bool, size: ImageSize | None
) -> dict[Key, Camera]:
    """Returns a camera for each column that is `encoded`, is to be resized, or is large enough to stay in its file."""
    shapes = {key: array.shape[1:] for key, array in columns.items() if array.holds_numbers}
    last = {key for key, shape in shapes.items() if _has_channels(shape[::-1], columns[key], (1, 3, 4))}
    first = {key for key, shape in shapes.items() if _has_channels(shape, columns[key], (1, 3))}
    sizes = {shapes[key][:2] for key in last} | {shapes[key][1:] for key in first}
    cameras = {key: Camera(True, swaps_colours, size) for key in encoded}
    for key, shape in shapes.items():
        is_grey = len(shape) == 2 and (shape in sizes or (columns[key].dtype.kind == "u" and min(shape) >= _LEAST_SIDE))
        if key in encoded:
            continue
        if size is not None and (is_grey or key in last or key in first) and key_path(key)[0] != "action":
            cameras[key] = Camera(False, False, size, channels_first=key in first)
        elif is_image(key, shape):
            cameras[key] = Camera(False, False, None)
    return cameras


def _has_channels(shape: tuple[int, ...], array: Array, channels: tuple[int, ...]) -> bool:
    """Whether the shape is that of an image with its channels first."""
    least = _LEAST_SIDE_OF_BYTES if array.dtype == np.uint8 else _LEAST_SIDE
    return len(shape) == 3 and shape[0] in channels and min(shape[1:]) >= least


class Images(Array):
    """The frames of a camera whose rows are decoded or resized."""

    def __init__(self, stored: Array, camera: Camera) -> None:
        self._stored, self._camera = stored, camera
        first = camera.frame(stored.read(0, 1)[0], stored.path, stored.name, 0)
        super().__init__(stored.path, stored.name, (stored.rows, *first.shape), first.dtype)

    def read(self, start: int, stop: int) -> np.ndarray:
        frames = np.empty((stop - start, *self.shape[1:]), self.dtype)
        for row, stored in enumerate(self._stored.take(range(start, stop)), start):
            frame = self._camera.frame(stored, self.path, self.name, row)
            if frame.shape != self.shape[1:]:
                raise self.error(f"has a frame of {list(frame.shape)} in row {row}, but begins with {self.shape[1:]}")
            frames[row - start] = frame
        return frames


class RowNumbers(Array):
    """Stands for an array of images, and reads none of them."""

    def __init__(self, stored: Array) -> None:
        super().__init__(stored.path, stored.name, (stored.rows,), np.dtype(np.int64))

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, min(stop, self.rows))
