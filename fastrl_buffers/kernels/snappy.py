"""Finds the blocks of a Snappy stream that can be decompressed on their own."""

from typing import Any

import numpy as np

from .jit import kernel

BLOCK = 1 << 16  # The bytes of one, once it is decompressed.


@kernel
def find_blocks(stored: np.ndarray, place: int, blocks: np.ndarray) -> bool:
    """Walks Snappy's elements from `place` on, and fills in `blocks`. It returns whether each block stands alone."""
    done, count = 0, 0  # The decompressed bytes, and the blocks.
    while place < len(stored):
        if done % BLOCK == 0:
            if count == len(blocks) - 1:
                return False
            blocks[count] = place
            count += 1
        tag: Any = np.int64(stored[place])
        kind, length = tag & 3, (tag >> 2) + 1
        extra = max(0, length - 60) if kind == 0 else 1 << (kind - 1)  # The bytes of a number that follows the tag.
        if place + extra >= len(stored):
            return False
        number: Any = 0
        for i in range(extra):
            number |= np.int64(stored[place + 1 + i]) << 8 * i
        place += 1 + extra
        if kind == 0:  # Literal bytes follow. The other kinds repeat what lies `number` bytes back.
            length = number + 1 if extra else length
            place += length
        elif kind == 1:
            length, number = (tag >> 2 & 7) + 4, number | tag >> 5 << 8
        if (kind != 0 and number > done % BLOCK) or done % BLOCK + length > BLOCK:
            return False
        done += length
    blocks[count] = place
    return count == len(blocks) - 1
