"""Keeps the entries of ragged leaves as records of a `frame_log`. A record's payload is the entry's bytes."""

import numpy as np

from .frame_log import (
    HEADER,
    NO_KEY,
    OPENINGS,
    Log,
    append,
    borrowed_log,
    copy_payload,
    count_record,
    fetch,
    has_room,
    header_of,
    is_intact,
    payload_size,
    prefetch_record,
    record_length,
    seal,
    verified_size,
)
from .frames import are_equal
from .jit import inlined, kernel
from .memory import borrowed, copy_bytes, numbers_in

# The last record that was appended with some checksum. `openings` is as `is_intact` takes it, and 0 for no record.
RECENT_RECORD = np.dtype([(name, np.int64) for name in ("checksum", "address", "openings", "serial")])
WAYS = 4  # The places that one checksum may take among the recent records.
_AHEAD = 8  # How many records are prefetched before their turn.
_AHEAD_BYTES = 512


@inlined
def _place_of(recent: np.ndarray, checksum: int) -> int:
    """Returns the place of the recent record with this checksum, or else that of the oldest among its `WAYS`."""
    first = oldest = checksum % (len(recent) // WAYS) * WAYS
    for place in range(first, first + WAYS):
        if recent[place]["checksum"] == checksum or recent[place]["openings"] == 0:
            return place
        if recent[place]["serial"] < recent[oldest]["serial"]:
            oldest = place
    return oldest


@kernel
def store(
    log: Log,
    recent: np.ndarray,
    scratch: np.ndarray,
    handles: bytes,
    sizes: tuple[int, int, int],
    serials: tuple[int, int],
    addresses: np.ndarray,
    done: int,
) -> int:
    """Stores entries from number `done` on, for as long as there is room. Returns how many are stored then.

    The leaves take turns entry by entry. An entry that equals a recent one shares its record.

    Args:
        scratch: `[2, bytes]`, each with room for the longest record.
        handles: Those of each leaf's bytes and of its offsets, in turn.
        sizes: The bytes of the longest leaf, those of one value, and the entries of a row.
        serials: The first row's serial number, and how many rows later a record may still be shared.
        addresses: `[leaves, entries]`, which it fills in.
    """
    log, scratch, (leaves, count), (most_bytes, value_bytes, per_row) = (
        borrowed_log(log),
        borrowed(scratch),
        addresses.shape,
        sizes,
    )
    for turn in range(done, leaves * count):
        leaf, i = turn % leaves, turn // leaves
        data, offsets = (
            numbers_in(handles, 2 * leaf, most_bytes, np.uint8),
            numbers_in(handles, 2 * leaf + 1, count + 1, np.int64),
        )
        size = copy_bytes(scratch[0, HEADER:], data[offsets[i] * value_bytes : offsets[i + 1] * value_bytes])
        record, serial = seal(scratch[0], size, NO_KEY, 0), serials[0] + i // per_row
        checksum = header_of(record)[1]
        seen = recent[_place_of(recent, checksum)]
        is_there = (
            seen["openings"] > 0
            and seen["checksum"] == checksum
            and serial - seen["serial"] <= serials[1]
            and is_intact(log, seen["address"], seen["openings"])
        )
        held = fetch(log, seen["address"], scratch[1]) if is_there else record[:0]
        if len(held) == len(record) and are_equal(held, record):
            count_record(log, seen["address"], 1)
        elif has_room(log, len(record)):
            seen["address"] = append(log, record)
            seen["checksum"], seen["openings"], seen["serial"] = checksum, log[2][OPENINGS], serial
        else:
            return turn
        addresses[leaf, i] = seen["address"]
    return leaves * count


@kernel
def measure(log: Log, addresses: np.ndarray, value_bytes: int, offsets: np.ndarray) -> int:
    """Fills in the `offsets` of these entries. Returns the place of the first that is damaged, or -1."""
    log = borrowed_log(log)
    offsets[0] = 0
    for i in range(len(addresses)):
        prefetch_record(log, addresses[min(i + 2 * _AHEAD, len(addresses) - 1)], HEADER)
        size = payload_size(log, addresses[i])
        if size < 0 or size % value_bytes:
            return i
        offsets[i + 1] = offsets[i] + size // value_bytes
    return -1


@kernel
def read(log: Log, addresses: np.ndarray, value_bytes: int, offsets: np.ndarray, data: np.ndarray) -> int:
    """Copies the entries to their `offsets` in the bytes `data`. It returns as `measure`."""
    log, target = borrowed_log(log), borrowed(data)
    for i in range(len(addresses)):
        ahead = min(i + 2, len(addresses) - 1)
        prefetch_record(log, addresses[ahead], min(_AHEAD_BYTES, (offsets[ahead + 1] - offsets[ahead]) * value_bytes))
        if not copy_payload(log, addresses[i], target[offsets[i] * value_bytes : offsets[i + 1] * value_bytes]):
            return i
    return -1


@kernel
def are_sound(blob: np.ndarray, value_bytes: int) -> bool:
    """Whether an export is just the records of whole entries, each with its checksum."""
    place = 0
    while place + HEADER <= len(blob):
        size, _, key = header_of(blob[place:])
        if key != NO_KEY or size % value_bytes or verified_size(blob[place : place + record_length(size)], 0) < 0:
            return False
        place += record_length(size)
    return place == len(blob)
