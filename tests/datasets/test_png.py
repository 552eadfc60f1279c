"""PNGs as PyAV decodes them, beside Pillow's."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from fastrl_buffers.datasets.lerobot.cameras import decode_png


def png(rows):
    """The image with these filtered rows, in two chunks of data."""
    data, header = zlib.compress(rows.tobytes()), struct.pack(">II5B", rows.shape[1] // 3, len(rows), 8, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"tEXta\0b", b"IDAT" + data[:5], b"IDAT" + data[5:], b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


@pytest.mark.parametrize("width", [1, 2, 33])
@pytest.mark.parametrize("values", [range(256), [0, 1, 2, 254, 255]], ids=["noise", "ties"])
def test_all_filters_give_pillows_pixels(width, values):
    rng = np.random.default_rng(0)
    for first_filter in range(5):
        rows = rng.choice(values, (60, 1 + 3 * width)).astype(np.uint8)
        rows[:, 0] = first_filter, *rng.integers(0, 5, 59)
        assert np.array_equal(decode_png(png(rows)), Image.open(io.BytesIO(png(rows))))


def test_other_kinds_and_damaged_images_are_left_to_pillow():
    for mode, kind in [("L", "PNG"), ("RGBA", "PNG"), ("P", "PNG"), ("I;16", "PNG"), ("RGB", "JPEG")]:
        Image.new(mode, (4, 4)).save(file := io.BytesIO(), kind)
        assert decode_png(file.getvalue()) is None
    rows = np.arange(28, dtype=np.uint8).reshape(4, 7) % 5
    sound = png(rows)
    for place in range(len(sound)):
        for data in (sound[:place], sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :]):
            pixels = decode_png(data)
            assert pixels is None or np.array_equal(pixels, decode_png(sound))
