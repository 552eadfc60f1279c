"""Turns a camera's frames into images that are small enough for a notebook to hold one for each step."""

import io
import math
from typing import NamedTuple

import numpy as np

from ..core.files import import_optional

_MAX_SIDE = 320  # A larger frame is scaled down to at most this many pixels each way.
_FRAMES_TRIED = 8  # An encoding is tried on about this many frames before it is used for all.


class _Encoding(NamedTuple):
    format: str
    side: int  # The most pixels each way.
    quality: int = 100


_ENCODINGS = (  # From the best to the smallest.
    _Encoding("png", _MAX_SIDE),
    _Encoding("jpeg", _MAX_SIDE, 85),
    _Encoding("jpeg", _MAX_SIDE, 60),
    _Encoding("jpeg", 240, 60),
    _Encoding("jpeg", 160, 50),
)


class Film(NamedTuple):
    """An encoded image for each step."""

    images: list[bytes]
    media_type: str
    relative_width: float  # A frame's width over its longer side.


def is_image(shape: tuple[int, ...]) -> bool:
    """Returns whether a row of this shape has two to four dimensions, and two of them are at least 5 long."""
    return 2 <= len(shape) <= 4 and sorted(shape)[-2] >= 5


def shrunk(frames: np.ndarray) -> np.ndarray:
    """Returns a small copy of the rows, as `[n, height, width]` or with 3 colours last. Of a stack it is the newest."""
    if frames.ndim == 5:
        frames = frames[:, -1]
    if frames.ndim == 4:
        if frames.shape[1] < frames.shape[3]:
            frames = np.moveaxis(frames, 1, 3)
        if frames.shape[3] != 3:
            frames = frames[..., -1]
    stride = math.ceil(max(frames.shape[1:3]) / _MAX_SIDE)
    return frames[:, ::stride, ::stride].copy()


def film_of(frames: np.ndarray, max_bytes: int) -> Film:
    """Encodes `shrunk` frames in the best way that fits into `max_bytes`, or else in the smallest."""
    frames = _as_uint8(frames)
    sample = frames[:: max(1, len(frames) // _FRAMES_TRIED)]
    for encoding in _ENCODINGS:
        estimate = len(frames) / len(sample) * sum(len(_encode(frame, encoding)) for frame in sample)
        if estimate <= max_bytes or encoding is _ENCODINGS[-1]:
            images = [_encode(frame, encoding) for frame in frames]
            if sum(map(len, images)) <= max_bytes:
                break
    return Film(images, f"image/{encoding.format}", frames.shape[2] / max(frames.shape[1:3]))


def _as_uint8(frames: np.ndarray) -> np.ndarray:
    """Black is 0 and white is 1, unless the values go beyond those, as a depth camera's do."""
    if frames.dtype == np.uint8:
        return frames
    values = np.nan_to_num(frames.real.astype(np.float32), posinf=0, neginf=0)
    low, high = float(values.min(initial=0)), float(values.max(initial=1))
    return ((values - low) / (high - low) * 255).astype(np.uint8)


def _encode(frame: np.ndarray, encoding: _Encoding) -> bytes:
    image, data = import_optional("PIL.Image", "plot").fromarray(frame), io.BytesIO()
    image.thumbnail((encoding.side, encoding.side))
    image.save(data, encoding.format, quality=encoding.quality, optimize=encoding.format == "jpeg")
    return data.getvalue()
