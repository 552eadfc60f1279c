"""Decodes and encodes single images with Pillow."""

import io
from typing import TYPE_CHECKING

import numpy as np

from ..core.files import import_optional

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 1 << 26  # In one image or video frame. That is twice an 8K frame.


def open_image(data: bytes, extra: str) -> "Image":
    """Opens a PNG, JPEG or TIFF image and checks its size, without decoding its pixels yet.

    Other formats are refused, since Pillow runs an outside program for some. `extra` is the package extra to suggest
    if Pillow is missing.
    """
    image = import_optional("PIL.Image", extra).open(io.BytesIO(data), formats=("PNG", "JPEG", "TIFF"))
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"an image of {image.width}×{image.height} is past the limit of {MAX_PIXELS:,} pixels")
    return image


def encode_png(frame: np.ndarray) -> bytes:
    data = io.BytesIO()
    import_optional("PIL.Image", "lerobot").fromarray(frame).save(data, "PNG", compress_level=1)
    return data.getvalue()
