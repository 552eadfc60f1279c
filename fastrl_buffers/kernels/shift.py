"""Shifts images by whole pixels, repeating their edges. That equals a crop of a replicate-padded image."""

import numpy as np
import torch

from .jit import kernel


@kernel
def shift(images: np.ndarray, offsets: np.ndarray, pixel: int, result: np.ndarray) -> None:
    """Writes each sample's images into `result`, shifted by the sample's `offsets` `[samples, 2]`.

        result[n, p, y, x] = images[n, p, y + offsets[n, 0], x + offsets[n, 1]], with both indices clamped to the image

    `images` and `result` are bytes `[samples, planes, height, width * pixel]`, where a pixel has `pixel` bytes.
    """
    samples, planes, height, line = images.shape
    for n in range(samples):
        moved = max(pixel - line, min(line - pixel, offsets[n, 1] * pixel))
        left, right = max(0, -moved), max(0, moved)  # The bytes at either end of a line that repeat the edge.
        for p in range(planes):
            for y in range(height):
                source = images[n, p, max(0, min(height - 1, y + offsets[n, 0]))]
                target = result[n, p, y]
                inner, kept = target[left : line - right], source[right : line - left]
                for i in range(len(inner)):
                    inner[i] = kept[i]
                for i in range(left - 1, -1, -1):
                    target[i] = target[i + pixel]
                for i in range(line - right, line):
                    target[i] = target[i - pixel]


def gathered_shift(images: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Computes `shift` in torch, on any device, for `images` `[samples, planes, height, width, channels]`."""
    for axis in (2, 3):
        size = images.shape[axis]
        shape = [len(images), 1, 1, 1, 1]
        shape[axis] = size
        index = (torch.arange(size, device=images.device) + offsets[:, axis - 2, None]).clamp(0, size - 1)
        images = images.gather(axis, index.view(shape).expand(images.shape))
    return images
