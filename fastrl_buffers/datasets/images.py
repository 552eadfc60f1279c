"""Single images, through Pillow."""

import io
from typing import Any

import numpy as np

from ..core.files import import_optional

MAX_PIXELS = 1 << 26  # In one image or frame: twice 8K.


def open_image(data: bytes, extra: str) -> Any:
    """An image whose size is known, and which is not yet decoded. Some other formats would run a program."""
    image = import_optional("PIL.Image", extra).open(io.BytesIO(data), formats=("PNG", "JPEG", "TIFF"))
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"an image of {image.width}×{image.height} is past the limit of {MAX_PIXELS:,} pixels")
    return image


def encode_png(frame: np.ndarray, extra: str = "lerobot") -> bytes:
    data = io.BytesIO()
    import_optional("PIL.Image", extra).fromarray(frame).save(data, "PNG", compress_level=1)
    return data.getvalue()
