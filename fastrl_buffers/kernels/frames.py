"""A pool that stores equal frames once. Rows refer to them by number.

`frames` is `[n, words]`. `refs[f]` counts the references to frame f; for a free frame it is minus the link
to the next free one. A link is a frame's number plus 1, or 0 for none. `recent` maps a frame's hash to the
frame last seen with it. That is only a guess: a frame is shared after comparing all its bytes.
"""

import numpy as np

from .jit import kernel

USED, FREE, SIZE = 0, 1, 2  # In `state`: the frames ever used, the link to the first free one, and the room.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LOW_HALF = np.uint64(0xFFFFFFFF)


@kernel
def hash_of(words: np.ndarray) -> np.uint64:
    """A 32-bit hash of unsigned words. It multiplies only halves of words, which a processor does several at a time."""
    total, salt = np.uint64(0), _GOLDEN
    for i in range(len(words)):
        word = np.uint64(words[i]) ^ salt
        total += (word & _LOW_HALF) * (word >> np.uint64(32)) + word
        salt += _GOLDEN
    return (total ^ total >> np.uint64(29)) * _GOLDEN >> np.uint64(32)


@kernel
def are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two arrays of unsigned words, of one dtype and length, are equal."""
    differing_bits = a.dtype.type(0)
    for i in range(len(a)):
        differing_bits = a.dtype.type(differing_bits | (a[i] ^ b[i]))
    return differing_bits == 0


@kernel
def intern(
    frames: np.ndarray,
    refs: np.ndarray,
    recent: np.ndarray,
    state: np.ndarray,
    incoming: np.ndarray,
    numbers: np.ndarray,
) -> int:
    """Stores the `incoming` frames that are new, and fills in the `numbers` of all. It returns how many found room."""
    for i in range(len(incoming)):
        frame = incoming[i]
        bucket = np.int64(hash_of(frame)) & (len(recent) - 1)
        number = np.int64(recent[bucket])
        if refs[number] <= 0 or not are_equal(frames[number], frame):
            if state[FREE]:
                number = state[FREE] - 1
                state[FREE] = -refs[number]
            elif state[USED] < len(frames):
                number = state[USED]
                state[USED] += 1
            else:
                return i
            target = frames[number]
            for word in range(len(frame)):
                target[word] = frame[word]
            refs[number], recent[bucket] = 0, number
        refs[number] += 1
        numbers[i] = number
    return len(incoming)


@kernel
def release(refs: np.ndarray, state: np.ndarray, numbers: np.ndarray) -> None:
    """Drops one reference to each of these frames, and frees those that have none left."""
    for number in numbers:
        refs[number] -= 1
        if refs[number] == 0:
            refs[number], state[FREE] = -state[FREE], number + 1


@kernel
def differing_rows(first: np.ndarray, second: np.ndarray, differs: np.ndarray) -> None:
    """Marks the rows in which two arrays of bytes `[rows, size]` differ."""
    size = first.shape[1]
    flat_first, flat_second = first.reshape(-1), second.reshape(-1)
    block = 1 + 1024 // max(1, size)  # Few rows differ, and a block of short ones is quicker to compare than each.
    for start in range(0, len(first), block):
        stop = min(start + block, len(first))
        may_differ = not are_equal(flat_first[start * size : stop * size], flat_second[start * size : stop * size])
        for i in range(start, stop):
            differs[i] = may_differ and not are_equal(first[i], second[i])
