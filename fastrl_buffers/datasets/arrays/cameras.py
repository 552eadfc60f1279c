"""Arrays whose rows are JPEG or PNG files: padded bytes, byte strings, or arrays of several lengths."""

from typing import Any

import numpy as np

from ..images import open_image
from .sources import Array

_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")
_LEAST_FILE_BYTES = 64


def holds_image_files(array: Array) -> bool:
    """Whether the array's first row is a JPEG or PNG file."""
    is_padded = array.dtype == np.uint8 and len(array.shape) == 2 and array.shape[1] >= _LEAST_FILE_BYTES
    is_strings = array.dtype.kind in "SVO" and len(array.shape) == 1 and not array.is_pickled
    return bool(array.rows) and (is_padded or is_strings) and _as_bytes(array.read(0, 1)[0]).startswith(_SIGNATURES)


def _as_bytes(row: Any) -> bytes:
    if isinstance(row, np.void | np.ndarray):
        return row.tobytes()
    return bytes(row) if isinstance(row, bytes | bytearray) else b""


class Frames(Array):
    """The decoded rows of an array of image files. With `is_swapped`, the files have red and blue exchanged."""

    def __init__(self, files: Array, is_swapped: bool) -> None:
        self._files, self._is_swapped = files, is_swapped
        first = self._decode(files.read(0, 1)[0], 0)
        super().__init__(files.path, files.name, (files.rows, *first.shape), first.dtype)

    def read(self, start: int, stop: int) -> np.ndarray:
        frames = np.empty((stop - start, *self.shape[1:]), self.dtype)
        for row, file in enumerate(self._files.read(start, stop), start):
            frame = self._decode(file, row)
            if frame.shape != self.shape[1:]:
                raise self.error(f"has a frame of {list(frame.shape)} in row {row}, but begins with {self.shape[1:]}")
            frames[row - start] = frame
        return frames

    def _decode(self, file: Any, row: int) -> np.ndarray:
        try:
            image = open_image(_as_bytes(file), "hdf5")
            frame = np.asarray(image.convert("RGB") if image.mode in ("P", "CMYK") else image)
        except (OSError, ValueError) as error:
            raise self._files.error(f"has no sound image in row {row} ({error}); leave it out with keys=") from None
        return frame[..., ::-1] if self._is_swapped and image.mode == "RGB" else frame
