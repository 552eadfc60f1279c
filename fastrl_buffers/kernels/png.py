"""Decodes the usual kind of PNG, which has 8-bit RGB and is not interlaced. Pillow takes twice as long for a photo."""

import struct
import zlib
from typing import Any

import numpy as np

from .jit import inlined, kernel

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PLAIN_RGB = bytes([8, 2, 0, 0, 0])  # The depth, the colour type, and the compression, filter and interlace methods.
_HEADER_END = 33
_NONE, _LEFT, _ABOVE, _AVERAGE, _PAETH = range(5)  # What a row's bytes are predicted by.


def decode_png(data: bytes, most_pixels: int) -> np.ndarray | None:
    """Returns `[H, W, 3]`, or None for an image that is of another kind, too large or damaged."""
    if not data.startswith(_START) or data[24:29] != _PLAIN_RGB:
        return None
    width, height = struct.unpack_from(">II", data, len(_START))
    if not 0 < width * height <= most_pixels:
        return None
    place, parts = _HEADER_END, []
    while place + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, place)
        if kind == b"IDAT":
            parts.append(data[place + 8 : place + 8 + length])
        place += length + 12
    inflater, size = zlib.decompressobj(), height * (1 + 3 * width)
    try:
        rows = inflater.decompress(b"".join(parts), size + 1)
    except zlib.error:
        return None
    if len(rows) != size or not inflater.eof:
        return None
    pixels = np.zeros((1 + height, 3 * width), np.uint8)
    is_sound = _undo_filters(np.frombuffer(rows, np.uint8).reshape(height, -1), pixels)
    return pixels[1:].reshape(height, width, 3) if is_sound else None


@kernel
def _undo_filters(rows: np.ndarray, pixels: np.ndarray) -> bool:
    """Each of `rows` names its filter in its first byte. `pixels` has one more row, of zeros, above the image."""
    for y in range(len(rows)):
        kind, errors, above, row = rows[y, 0], rows[y, 1:], pixels[y], pixels[y + 1]
        if kind == _NONE:
            for i in range(len(row)):
                row[i] = errors[i]
        elif kind == _ABOVE:
            for i in range(len(row)):
                row[i] = errors[i] + above[i]
        elif kind == _LEFT:
            _undo_from_left(_LEFT, errors, above, row)
        elif kind == _AVERAGE:
            _undo_from_left(_AVERAGE, errors, above, row)
        elif kind == _PAETH:
            _undo_from_left(_PAETH, errors, above, row)
        else:
            return False
    return True


@inlined
def _undo_from_left(kind: int, errors: np.ndarray, above: np.ndarray, row: np.ndarray) -> None:
    """Each byte waits for its channel's last one, so the three channels go side by side, in registers."""
    red = green = blue = corner_red = corner_green = corner_blue = np.int64(0)
    for x in range(len(row) // 3):
        i = 3 * x
        above_red, above_green, above_blue = np.int64(above[i]), np.int64(above[i + 1]), np.int64(above[i + 2])
        red = (errors[i] + _predicted(kind, red, above_red, corner_red)) & 255
        green = (errors[i + 1] + _predicted(kind, green, above_green, corner_green)) & 255
        blue = (errors[i + 2] + _predicted(kind, blue, above_blue, corner_blue)) & 255
        row[i], row[i + 1], row[i + 2] = red, green, blue
        corner_red, corner_green, corner_blue = above_red, above_green, above_blue


@inlined
def _predicted(kind: int, left: Any, above: Any, corner: Any) -> Any:
    if kind == _LEFT:
        return left
    if kind == _AVERAGE:
        return (left + above) >> 1
    # Paeth's is the neighbour that is nearest to `left + above - corner`. Masks choose it, since no branch could be
    # foreseen: a negative number, shifted by 63, has all bits set.
    from_left, from_above, from_corner = abs(above - corner), abs(left - corner), abs(left + above - 2 * corner)
    nearer = above ^ ((above ^ corner) & ((from_corner - from_above) >> 63))
    return left ^ ((left ^ nearer) & ((min(from_above, from_corner) - from_left) >> 63))
