"""Frames in a `frame_log`, compressed without loss.

Frames that follow one another form a group, whose first is its key frame. A group is of one of two kinds:

    patched   The key frame is raw, which its size says. The others are `patches` of it. They are the quickest to read.
    LZ4       The key frame is compressed as it is. The others are first XORed with it, which leaves mostly zeros.

A new group is patched if the last frames differed from their key frames in few places, as they do unless the whole
picture moves. A frame that cannot be shortened is a raw key frame.

Equal frames share a record if they come soon after each other. `recent` finds a candidate by the frame's hash, and the
bytes are then compared: with their copy in `raw_frames` if that is still there, and otherwise with the decoded record.
"""

from typing import Any

import numpy as np

from . import frame_log
from .frame_log import HEADER, NO_KEY, OPENINGS, Log, header_of, record_length
from .frames import are_equal, hash_of
from .jit import inlined, kernel
from .memory import address_in, borrowed, bytes_at, call_codec, copy_bytes, numbers_in
from .patches import PATCH_BYTES, apply_patches, count_patches, write_patches

# `number` counts the frames stored, from 1, and is 0 in an empty entry. `serial` is that of the row that brought the
# frame. `group_bytes` and `group_frames` add up the frame, its key frame, and the frames between the two.
RECENT_ENTRY = np.dtype(
    [(name, np.int64) for name in ("hash", "number", "serial", "address", "openings", "key", "group_bytes")]
    + [("size", np.int32), ("group_frames", np.int32)]
)
WAYS = 4  # A hash may lie in this many entries of `recent`, which has the shape `[buckets, WAYS]`.
# In `progress`: the frames stored, the flat place in `recent` of the last frame seen, and `_AVERAGED` times the
# mean size that the patches of about that many last frames had, or would have had.
STORED, PREVIOUS, PATCH_SIZES = range(3)
_AVERAGED = 4096
_ADDRESS, _CHECKSUM, _STORED_SIZE = range(3)  # In `last_key`, of the key frame that a decoder holds.
_MOST_GROUP_FRAMES, _MOST_PATCHED_FRAMES = 64, 256
_LEAST_SHRINKAGE = 9  # Patches must be this many times as small as their frames, on average.
_PREFETCHED_BYTES = 512  # About what the record of a small frame takes.
_MEMO = 64  # A read remembers where it has put this many frames, since neighbouring stacks share most of theirs.


@inlined
def _decode(
    decompress: int, record: np.ndarray, key_checksum: int, key_frame: np.ndarray, is_patched: bool, frame: np.ndarray
) -> bool:
    """Decodes a record into `frame`, given its decoded key frame if it has one. It returns False at damage."""
    size = frame_log.verified_size(record, key_checksum)
    if size < 0:
        return False
    payload = record[HEADER : HEADER + size]
    if is_patched:
        copy_bytes(frame, key_frame)
        apply_patches(payload, frame)
        return True
    if size == len(frame):
        copy_bytes(frame, payload)
    elif call_codec(decompress, payload, frame) != len(frame):
        return False
    if header_of(record)[2] != NO_KEY:
        for i in range(len(frame)):
            frame[i] ^= key_frame[i]
    return True


@kernel
def _decode_key(log: Log, decompress: int, key: int, scratch: np.ndarray, frame: np.ndarray) -> tuple[int, int]:
    """Decodes the key frame at this address. It returns its checksum, or -1 at damage, and its payload's size."""
    record = frame_log.fetch(log, key, scratch)
    if len(record) == 0 or header_of(record)[2] != NO_KEY or not _decode(decompress, record, 0, frame, False, frame):
        return -1, 0
    return header_of(record)[1], header_of(record)[0]


def new_scratch(frame_bytes: int) -> np.ndarray:
    """Room for one call to `read` or `store` to work in."""
    return np.empty((5, frame_bytes // HEADER * HEADER + 2 * HEADER), np.uint8)


@inlined
def _decoder_in(scratch: np.ndarray, frame_bytes: int) -> tuple[np.ndarray, ...]:
    """Room for two records and for a key frame, and the address, checksum and stored size of the one there."""
    last_key = scratch[3, : 2 * HEADER].view(np.int64)
    last_key[_ADDRESS] = NO_KEY
    return scratch[0], scratch[1], scratch[2, :frame_bytes], last_key


@inlined
def _load_key(log: Log, decompress: int, decoder: Any, key: int) -> int:
    """Has the decoder hold this key frame. It returns its checksum, or -1 at damage."""
    _, scratch, key_frame, last_key = decoder
    if last_key[_ADDRESS] != key:
        last_key[_ADDRESS] = key
        last_key[_CHECKSUM], last_key[_STORED_SIZE] = _decode_key(log, decompress, key, scratch, key_frame)
    return last_key[_CHECKSUM]


@inlined
def _read_frame(log: Log, decompress: int, decoder: Any, address: int, frame: np.ndarray) -> bool:
    scratch, _, key_frame, last_key = decoder
    record = frame_log.fetch(log, address, scratch)
    if len(record) == 0:
        return False
    key = header_of(record)[2]
    key_checksum = 0 if key == NO_KEY else _load_key(log, decompress, decoder, key)
    is_patched = key != NO_KEY and last_key[_STORED_SIZE] == len(frame)
    return key_checksum >= 0 and _decode(decompress, record, key_checksum, key_frame, is_patched, frame)


@kernel
def read(
    log: Log,
    decompress: int,
    scratch: np.ndarray,
    numbers: bytes,
    leaves: bytes,
    shape: tuple[int, int, int],
    start: int,
    stop: int,
) -> int:
    """Decodes the rows `start:stop`. It returns the first row with a damaged frame, or -1.

    `numbers` and `leaves` are handles: of the addresses `[rows, frames]` of each leaf, and of the leaves to fill.
    `shape` is the count of leaves, the frames in one, and a frame's bytes.
    """
    leaf_count, frames_per_row, frame_bytes = shape
    log, decoder = frame_log.borrowed_log(log), _decoder_in(borrowed(scratch), frame_bytes)
    memo_addresses, memo_targets = np.full(_MEMO, -1, np.int64), np.empty(_MEMO, np.int64)
    share = -(-frame_bytes // (leaf_count * frames_per_row))  # With each frame, this much of the next row's key loads.
    for row in range(start, stop):
        next_key = frame_log.key_of(
            log, numbers_in(numbers, 0, (stop, frames_per_row), np.int64)[min(row + 1, stop - 1), 0]
        )
        for leaf in range(leaf_count):
            addresses = numbers_in(numbers, leaf, (stop, frames_per_row), np.int64)
            for f in range(frames_per_row):
                frame_log.prefetch_record(log, addresses[min(row + 2, stop - 1), f], _PREFETCHED_BYTES)
                frame_log.prefetch_record(log, next_key + (leaf * frames_per_row + f) * share, share)
                address, target = addresses[row, f], address_in(leaves, leaf) + (row * frames_per_row + f) * frame_bytes
                frame, slot = bytes_at(target, frame_bytes), address // HEADER % _MEMO
                if address >= 0 and memo_addresses[slot] == address:
                    copy_bytes(frame, bytes_at(memo_targets[slot], frame_bytes))
                elif not _read_frame(log, decompress, decoder, address, frame):
                    return row
                memo_addresses[slot], memo_targets[slot] = address, target
    return -1


@kernel
def _is_stored(log: Log, decompress: int, decoder: Any, entry: Any, raw: Any, frame: np.ndarray) -> bool:
    """Whether the entry's record has just this frame. `raw` is `raw_frames`, their numbers, and room for one more."""
    raw_frames, raw_numbers, decoded = raw
    slot = entry["number"] % len(raw_numbers)
    if not frame_log.is_intact(log, entry["address"], entry["openings"]):
        return False
    if raw_numbers[slot] == entry["number"]:
        return are_equal(raw_frames[slot], frame)
    return _read_frame(log, decompress, decoder, entry["address"], decoded) and are_equal(decoded, frame)


@inlined
def _is_worth_joining(log: Log, previous: Any) -> bool:
    """Whether the next frame should share this one's key. A new key pays once a frame costs more than their mean."""
    frames = previous["group_frames"]
    is_cheap = frames == 1 or np.int64(previous["size"]) * frames < previous["group_bytes"]
    is_open = 0 < frames < _MOST_PATCHED_FRAMES and is_cheap
    return is_open and frame_log.is_intact(log, previous["address"], previous["openings"])


@inlined
def _patches_are_small(progress: np.ndarray, frame_bytes: int) -> bool:
    return _LEAST_SHRINKAGE * progress[PATCH_SIZES] <= _AVERAGED * frame_bytes


@kernel
def _append_frame(
    log: Log,
    codec: tuple[int, int],
    decoder: Any,
    previous: Any,
    entry: Any,
    frame: np.ndarray,
    work: np.ndarray,
    progress: np.ndarray,
) -> None:
    """Compresses a frame into the log, and describes its record in `entry`, which may be `previous`."""
    compress, decompress = codec
    scratch, _, key_frame, last_key = decoder
    payload, key, key_checksum, size = scratch[HEADER : HEADER + len(frame) - 1], previous["key"], -1, -1
    if _is_worth_joining(log, previous):
        key_checksum = _load_key(log, decompress, decoder, key)
    if key_checksum >= 0:
        patch_size = PATCH_BYTES * count_patches(frame, key_frame)
        excess = min(patch_size, len(frame) // 2) * _AVERAGED - progress[PATCH_SIZES]
        progress[PATCH_SIZES] += excess // min(max(1, progress[STORED]), _AVERAGED)
        is_patched = last_key[_STORED_SIZE] == len(frame)
        if is_patched and _patches_are_small(progress, len(frame)):
            size = write_patches(frame, key_frame, payload[: len(frame) // 3], work)
        elif not is_patched and previous["group_frames"] < _MOST_GROUP_FRAMES:
            for i in range(len(frame)):
                work[i] = frame[i] ^ key_frame[i]
            size = call_codec(compress, work, payload) or -1

    if size < 0:  # It begins a group.
        key, key_checksum, size = NO_KEY, 0, call_codec(compress, frame, payload)
        patched_size = progress[PATCH_SIZES] // _AVERAGED + len(frame) // _MOST_GROUP_FRAMES
        if size <= 0 or (_patches_are_small(progress, len(frame)) and patched_size <= 2 * size):
            size = copy_bytes(scratch[HEADER:], frame)
    address = frame_log.append(log, frame_log.seal(scratch, size, key, key_checksum))
    if key == NO_KEY:
        entry["key"], entry["group_bytes"], entry["group_frames"] = address, size, 1
    else:
        frame_log.count_record(log, key, 1)
        group = key, previous["group_bytes"] + size, previous["group_frames"] + 1
        entry["key"], entry["group_bytes"], entry["group_frames"] = group
    entry["address"], entry["openings"], entry["size"] = address, log[2][OPENINGS], size


@kernel
def store(
    log: Log,
    codec: tuple[int, int],
    scratch: np.ndarray,
    recent: np.ndarray,
    raw_frames: np.ndarray,
    raw_numbers: np.ndarray,
    progress: np.ndarray,
    leaves: bytes,
    numbers: bytes,
    shape: tuple[int, int, int],
    serials: tuple[int, int],
    first: int,
    rows: int,
) -> int:
    """Stores the frames of `rows` rows, from frame `first` on, and fills in their addresses. Each gets a reference.

    It returns how many frames are then stored, which is not all if the log has run out of room. `codec` has the
    addresses of LZ4's two functions. `serials` is the serial number of the first row, and how many rows later a frame
    may still be shared. The other arguments are as in `read`.
    """
    leaf_count, frames_per_row, frame_bytes = shape
    first_serial, sharing_rows = serials
    log, scratch = frame_log.borrowed_log(log), borrowed(scratch)
    decoder, work = _decoder_in(scratch, frame_bytes), scratch[4, :frame_bytes]
    entries, raw_frames, raw_numbers = borrowed(recent).reshape(-1), borrowed(raw_frames), borrowed(raw_numbers)
    for i in range(first, rows * leaf_count * frames_per_row):
        row, leaf, f = i // (leaf_count * frames_per_row), i // frames_per_row % leaf_count, i % frames_per_row
        frame = bytes_at(address_in(leaves, leaf) + (row * frames_per_row + f) * frame_bytes, frame_bytes)
        frame_hash = np.int64(hash_of(frame[: frame_bytes // 8 * 8].view(np.uint64)))
        bucket = place = int(frame_hash % len(recent) * WAYS)
        for way in range(bucket, bucket + WAYS):  # It finds the entry with this hash, or else the oldest.
            if entries[way]["hash"] == frame_hash:
                place = way
                break
            place = way if entries[way]["number"] < entries[place]["number"] else place

        entry = entries[place]
        is_young = entry["number"] > 0 and first_serial + row - entry["serial"] <= sharing_rows
        is_candidate = entry["hash"] == frame_hash and is_young
        if is_candidate and _is_stored(log, codec[1], decoder, entry, (raw_frames, raw_numbers, work), frame):
            frame_log.count_frame(log, entry["address"], 1)
        elif frame_log.has_room(log, record_length(frame_bytes)):
            _append_frame(log, codec, decoder, entries[progress[PREVIOUS] % len(entries)], entry, frame, work, progress)
            progress[STORED] += 1
            entry["hash"], entry["number"], entry["serial"] = frame_hash, progress[STORED], first_serial + row
            slot = progress[STORED] % len(raw_numbers)
            raw_numbers[slot] = progress[STORED]
            copy_bytes(raw_frames[slot], frame)
        else:
            return i
        progress[PREVIOUS] = place
        numbers_in(numbers, leaf, (rows, frames_per_row), np.int64)[row, f] = entry["address"]
    return rows * leaf_count * frames_per_row
