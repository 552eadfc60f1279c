"""Patches: the words of four bytes in which a frame differs from its key frame.

A payload has the new words as uint32, and then for each as uint8 how many words on from the one before it lies. If a
frame's size is no multiple of four, its last word overlaps the one before.
"""

import numpy as np

from .jit import inlined, kernel
from .memory import copy_memory, numbers_at

PATCH_BYTES = 5
_LONGEST_GAP = 0xFF  # After this many equal words, one is stored all the same.


@inlined
def _words(frame: np.ndarray) -> np.ndarray:
    return numbers_at(np.int64(frame.ctypes.data), len(frame) // 4, np.uint32)


@kernel
def count_patches(frame: np.ndarray, key_frame: np.ndarray) -> int:
    """Returns about how many a frame needs."""
    new, old, count = _words(frame), _words(key_frame), 0
    for i in range(len(new)):
        count += new[i] != old[i]
    return count


@kernel
def write_patches(frame: np.ndarray, key_frame: np.ndarray, payload: np.ndarray, work: np.ndarray) -> int:
    """Returns the size of the payload, or -1 if it has too little room. `work` has a frame's size."""
    new, old, room = _words(frame), _words(key_frame), len(payload) // PATCH_BYTES
    words, gaps = _words(payload), work
    count = last = 0
    for i in range((len(frame) + 3) // 4):
        if i == len(new) or new[i] != old[i] or i - last == _LONGEST_GAP:
            if count == room:
                return -1
            copy_memory(
                np.int64(words.ctypes.data) + 4 * count, np.int64(frame.ctypes.data) + min(4 * i, len(frame) - 4), 4
            )
            gaps[count] = i - last
            count, last = count + 1, i
    copy_memory(np.int64(payload.ctypes.data) + 4 * count, np.int64(work.ctypes.data), count)
    return PATCH_BYTES * count


@kernel
def apply_patches(payload: np.ndarray, frame: np.ndarray) -> None:
    """Turns a copy of the key frame into the frame. Whatever the payload is, it writes only inside the frame."""
    count, source, target = len(payload) // PATCH_BYTES, np.int64(payload.ctypes.data), np.int64(frame.ctypes.data)
    gaps, place = numbers_at(source + 4 * count, count, np.uint8), 0
    for i in range(count):
        place += 4 * int(gaps[i])
        copy_memory(target + min(place, len(frame) - 4), source + 4 * i, 4)
