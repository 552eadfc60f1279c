"""Counts the values of images."""

import numpy as np

from .jit import kernel


@kernel
def count_values(histogram: np.ndarray, pixels: np.ndarray) -> None:
    """Adds the uint8 `pixels` `[n, channels]` to the `histogram` `[channels, 256]`."""
    for i in range(len(pixels)):
        for channel in range(pixels.shape[1]):
            histogram[channel, pixels[i, channel]] += 1
