"""A log of records of any size, in pages that are reused once no row refers to them.

Each record is a compressed frame, or an entry of a ragged leaf.

    log      The tuple `(pages, page_addresses, state)`: a `PAGE_ENTRY` for each page, where each page lies in this
             process's memory, and the counts that are named below.
    address  Of a record: its first page's number times `PAGE_BYTES`, plus its place in that page. A record that does
             not fit goes on in the page's `next`.
    record   A header of 16 bytes, and a payload that is padded with zeros to a multiple of 16. The header has the
             payload's size and checksum as uint32, and as int64 the address of its key frame. In place of `NO_KEY`,
             which an export has there, the log has `~size`. So a damaged size shows without the payload being read.

A row's reference to a record counts once for each page of that record, and of its key frame. The page that is being
filled has one more. Every address and size is checked before it is followed, so damage never leads outside the pages.
"""

from typing import Any

import numpy as np

from .frames import hash_of
from .jit import inlined, kernel, prefetch
from .memory import borrowed, bytes_at, copy_bytes, load, numbers_at

PAGE_BYTES = 1 << 14
HEADER = 16
NO_KEY = -1
_AHEAD = 8  # How many records are prefetched before their turn.
# A free page's `next` is the next free one plus 1, or 0 for none. `opened` is `OPENINGS` as of the page's last opening.
PAGE_ENTRY = np.dtype([("references", np.int64), ("next", np.int64), ("opened", np.int64)])

# In `state`: the pages ever used, those in use, the first free one plus 1, the address of the next record, how often a
# page has been opened, and the slabs of memory that hold the pages.
USED, LIVE, FREE, TAIL, OPENINGS, SLABS = range(6)
STATE_SIZE = 6
Log = tuple[np.ndarray, np.ndarray, np.ndarray]


@inlined
def borrowed_log(log: Log) -> Log:
    return borrowed(log[0]), borrowed(log[1]), borrowed(log[2])


@inlined
def record_length(payload_size: int) -> int:
    return HEADER + (payload_size + HEADER - 1) // HEADER * HEADER


@inlined
def _key_field(record: np.ndarray) -> Any:
    return load(np.int64(record.ctypes.data) + 8)


@inlined
def header_of(record: np.ndarray) -> tuple[Any, Any, Any]:
    """The payload's size, its checksum, and the address of the key frame."""
    halves = numbers_at(np.int64(record.ctypes.data), 2, np.uint32)
    return np.int64(halves[0]), np.int64(halves[1]), max(_key_field(record), NO_KEY)


@inlined
def _checksum_of(record: np.ndarray, size: int, key_checksum: int) -> np.int64:
    """It covers the key frame's checksum too, so that a frame is never decoded against another key."""
    words = numbers_at(np.int64(record.ctypes.data) + HEADER, (record_length(size) - HEADER) // 8, np.uint64)
    return (np.int64(hash_of(words)) + size + key_checksum) & 0xFFFFFFFF


@kernel
def verified_size(record: np.ndarray, key_checksum: int) -> int:
    """The size of the payload of a record that `fetch` gave, or -1 if it is damaged."""
    if len(record) < HEADER:
        return -1
    size, checksum, _ = header_of(record)
    return size if record_length(size) == len(record) and _checksum_of(record, size, key_checksum) == checksum else -1


@kernel
def seal(scratch: np.ndarray, size: int, key: int, key_checksum: int) -> np.ndarray:
    """Makes a record of the payload of `size` bytes that lies in `scratch`, after the room for a header."""
    record = scratch[: record_length(size)]
    record[HEADER + size :] = 0
    halves = record[:8].view(np.uint32)
    halves[0], halves[1] = size, _checksum_of(record, size, key_checksum)
    record[8:HEADER].view(np.int64)[0] = ~size if key == NO_KEY else key
    return record


@inlined
def _has_page(log: Log, page: int) -> bool:
    pages, page_addresses, state = log
    return 0 <= page < min(state[USED], len(pages), len(page_addresses))


@inlined
def _rest_of_page(log: Log, page: int, place: int) -> np.ndarray:
    return bytes_at(log[1][page] + place, PAGE_BYTES - place)


@inlined
def _header_at(log: Log, address: int) -> tuple[int, int, int]:
    """As `header_of`. The size is -1 if no record can lie at this address."""
    page, place = address // PAGE_BYTES, address % PAGE_BYTES
    if place % HEADER or not _has_page(log, page):
        return -1, 0, NO_KEY
    size, checksum, key = header_of(_rest_of_page(log, page, place))
    return (size if size < len(log[1]) * PAGE_BYTES else -1), checksum, key


@inlined
def _pages_spanned(address: int, size: int) -> int:
    return 0 if size < 0 else (address % PAGE_BYTES + record_length(size) - 1) // PAGE_BYTES + 1


@kernel
def _count_page(log: Log, page: int, change: int) -> None:
    pages, _, state = log
    pages[page]["references"] += change
    if pages[page]["references"] == 0:
        pages[page]["next"], state[FREE] = state[FREE], page + 1
        state[LIVE] -= 1


@kernel
def count_record(log: Log, address: int, change: int) -> int:
    """Changes the references to the pages of one record. It returns the address of the record's key frame."""
    size, _, key = _header_at(log, address)
    page = address // PAGE_BYTES
    for _ in range(_pages_spanned(address, size)):
        if not _has_page(log, page):
            break
        following = log[0][page]["next"]
        _count_page(log, page, change)
        page = following
    return key


@kernel
def count_frame(log: Log, address: int, change: int) -> None:
    """Adds `change` to the references to a record, and to its key frame."""
    key = count_record(log, address, change)
    if key != NO_KEY:
        count_record(log, key, change)


@kernel
def count_frames(log: Log, addresses: np.ndarray, change: int) -> None:
    log = borrowed_log(log)
    for i in range(len(addresses)):
        prefetch_record(log, addresses[min(i + _AHEAD, len(addresses) - 1)], HEADER)
        count_frame(log, addresses[i], change)


@kernel
def release_records(log: Log, addresses: np.ndarray) -> None:
    """Drops one reference to each of these records, and none to its key frame."""
    for address in addresses:
        count_record(log, address, -1)


@kernel
def is_intact(log: Log, address: int, openings: int) -> bool:
    """Whether a record and its key frame are still there. `openings` is `OPENINGS` as of just after it was appended."""
    for _ in range(2):
        size, _, key = _header_at(log, address)
        page = address // PAGE_BYTES
        for _ in range(max(1, _pages_spanned(address, size))):
            if not _has_page(log, page) or log[0][page]["references"] <= 0 or log[0][page]["opened"] > openings:
                return False
            page = log[0][page]["next"]
        if key == NO_KEY:
            break
        address = key
    return True


@kernel
def has_room(log: Log, length: int) -> bool:
    """Whether a record of this length can be appended."""
    _, page_addresses, state = log
    return len(page_addresses) - state[LIVE] > length // PAGE_BYTES + 1


@kernel
def _open_page(log: Log) -> int:
    pages, page_addresses, state = log
    page = state[FREE] - 1 if state[FREE] else state[USED]
    if not 0 <= page < min(len(pages), len(page_addresses)):
        raise ValueError("the list of this buffer's compressed frames is damaged; load its checkpoint")
    if state[FREE]:
        state[FREE] = pages[page]["next"]
    else:
        state[USED] += 1
    state[LIVE] += 1
    state[OPENINGS] += 1
    pages[page]["references"], pages[page]["next"], pages[page]["opened"] = 1, -1, state[OPENINGS]
    return page


@kernel
def append(log: Log, record: np.ndarray) -> int:
    """Appends a record, for which there must be room. It returns its address, and counts one reference to it alone."""
    pages, _, state = log
    if state[USED] == 0:
        state[TAIL] = _open_page(log) * PAGE_BYTES
    address = state[TAIL]
    page, place, done = address // PAGE_BYTES, address % PAGE_BYTES, 0
    if not _has_page(log, page):
        raise ValueError("the list of this buffer's compressed frames is damaged; load its checkpoint")
    while done < len(record):
        copied = copy_bytes(_rest_of_page(log, page, place), record[done:])
        done, place = done + copied, place + copied
        if place < PAGE_BYTES:
            pages[page]["references"] += 1
        else:  # The record takes over the reference that the page had for being filled.
            following = _open_page(log)
            pages[page]["next"] = following
            page, place = following, 0
    state[TAIL] = page * PAGE_BYTES + place
    return address


@kernel
def fetch(log: Log, address: int, scratch: np.ndarray) -> np.ndarray:
    """The record at an address. If it spans pages, it is put together in `scratch`. It is empty if it is damaged."""
    size, _, _ = _header_at(log, address)
    length = record_length(size)
    if size < 0 or length > len(scratch):
        return scratch[:0]
    page, place, done = address // PAGE_BYTES, address % PAGE_BYTES, 0
    if place + length <= PAGE_BYTES:
        return _rest_of_page(log, page, place)[:length]
    while done < length:
        if not _has_page(log, page):
            return scratch[:0]
        done += copy_bytes(scratch[done:length], _rest_of_page(log, page, place))
        page, place = log[0][page]["next"], 0
    return scratch[:length]


@inlined
def payload_size(log: Log, address: int) -> int:
    """That of a record without a key frame. It is -1 if no such record lies at this address, or its size is damaged."""
    size = _header_at(log, address)[0]
    if size < 0 or _key_field(_rest_of_page(log, address // PAGE_BYTES, address % PAGE_BYTES)) != ~size:
        return -1
    return size


@inlined
def copy_payload(log: Log, address: int, target: np.ndarray) -> bool:
    """Fills `target` from the payload of a record that has a `payload_size`. It returns False at damage."""
    page, place, done = address // PAGE_BYTES, address % PAGE_BYTES + HEADER, 0
    while done < len(target):
        if not _has_page(log, page):
            return False
        done += copy_bytes(target[done:], _rest_of_page(log, page, place))
        page, place = log[0][page]["next"], 0
    return True


@inlined
def prefetch_record(log: Log, address: Any, size: int) -> None:
    """Starts to load the first `size` bytes of a record."""
    if _has_page(log, address // PAGE_BYTES):
        start = log[1][address // PAGE_BYTES] + address % PAGE_BYTES
        for line in range(start, start + size, 64):
            prefetch(line)


@inlined
def key_of(log: Log, address: int) -> int:
    """The address of a record's key frame, or its own."""
    key = _header_at(log, address)[2]
    return address if key == NO_KEY else key


@kernel
def key_frames(log: Log, addresses: np.ndarray) -> np.ndarray:
    """For each record, the address of its key frame."""
    return np.array([_header_at(log, address)[2] for address in addresses], np.int64)


@kernel
def record_lengths(log: Log, addresses: np.ndarray) -> np.ndarray:
    return np.array([record_length(_header_at(log, address)[0]) for address in addresses], np.int64)


@kernel
def export(log: Log, addresses: np.ndarray, places: np.ndarray, keys: np.ndarray, blob: np.ndarray) -> bool:
    """Copies record i to `blob[places[i] : places[i + 1]]`, with `keys[i]` as its key. Returns False at damage."""
    for i in range(len(addresses)):
        target = blob[places[i] : places[i + 1]]
        record = fetch(log, addresses[i], target)
        if len(record) == 0:
            return False
        if record.ctypes.data != target.ctypes.data:
            copy_bytes(target, record)
        target[8:HEADER].view(np.int64)[0] = keys[i]
    return True


@kernel
def absorb(log: Log, blob: np.ndarray, addresses: np.ndarray, first: int, place: int) -> tuple[int, int]:
    """Appends the records of an export, from the `first`, which lies at `place`, for as long as there is room.

    It fills in their `addresses`, and returns the first record and the place that are left. The place is -1 at damage.
    """
    while place < len(blob):
        if len(blob) - place < HEADER or first >= len(addresses):
            return first, -1
        size, _, key = header_of(blob[place:])
        record = blob[place : place + record_length(size)]
        if len(record) < record_length(size) or not NO_KEY <= key < first:
            return first, -1
        if not has_room(log, len(record)):
            break
        addresses[first] = address = append(log, record)
        stored = _rest_of_page(log, address // PAGE_BYTES, address % PAGE_BYTES)
        stored[8:HEADER].view(np.int64)[0] = ~size if key == NO_KEY else addresses[key]
        first, place = first + 1, place + len(record)
    return first, place
