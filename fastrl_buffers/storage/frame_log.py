"""FrameLog: the memory of a `kernels.frame_log`. It grows slab by slab, and gives back the pages that fall free."""

import numpy as np
from torch import Tensor

from ..kernels import frame_log
from ..kernels.frame_log import FREE, HEADER, LIVE, NO_KEY, PAGE_BYTES, PAGE_ENTRY, SLABS, TAIL, USED, Log
from .allocators import Allocator
from .pool import DamagedFrame, Filling

_FIRST_SLAB_PAGES = 64
_GROWTH = 8  # A later slab adds one part in this many.
_SPARE_SHARE = 64  # Free pages are given back once they are more than one in this many, and more than a first slab.


class FrameLog:
    """The base of the pools of compressed frames and ragged entries. Each is known by its record's address."""

    def __init__(self, allocator: Allocator, name: str, what: str) -> None:
        self._allocator, self._name = allocator, name
        self._what = what  # For errors.
        self._state = allocator.array(f"{name}-state", (frame_log.STATE_SIZE,), np.int64)
        self._slabs: list[np.ndarray] = []
        self._log: Log = allocator.array(f"{name}-pages", (1,), PAGE_ENTRY), np.empty(0, np.int64), self._state
        self.growth_by_updates = 0  # In bytes, since its frames were last moved.
        self._most_pages = 0  # That were in use since free pages were last given back.

    def _current_log(self) -> Log:
        """The log, with the slabs that another process has added."""
        while len(self._slabs) < self._state.item(SLABS):
            self._add_slab()
        return self._log

    def _add_slab(self) -> None:
        pages, addresses, state = self._log
        count = max(_FIRST_SLAB_PAGES, len(addresses) // _GROWTH)
        slab = self._allocator.slab(f"{self._name}-slab{len(self._slabs)}", count * PAGE_BYTES, self._what)
        addresses = np.concatenate([addresses, slab.ctypes.data + PAGE_BYTES * np.arange(count)])
        pages = self._allocator.grow(f"{self._name}-pages", pages, len(addresses), self._what)
        state[SLABS] = max(state[SLABS], len(self._slabs) + 1)  # First, so that no process has pages unknown to others.
        self._slabs, self._log = [*self._slabs, slab], (pages, addresses, state)

    def release(self, numbers: Tensor) -> None:
        self._most_pages = max(self._most_pages, self._state.item(LIVE))
        frame_log.count_frames(self._current_log(), numbers.numpy(force=True).reshape(-1), -1)
        if self._most_pages - self._state.item(LIVE) > max(_FIRST_SLAB_PAGES, self._most_pages // _SPARE_SHARE):
            self._give_back_free_pages()

    def move(self, numbers: np.ndarray) -> np.ndarray:
        """Copies these frames to the log's end, and returns their new numbers. Each of those gets a reference."""
        distinct, places = np.unique(numbers, return_inverse=True)
        blob, in_blob = self.export(distinct)
        records = self._append_all(blob)
        moved, log = records[in_blob[places.reshape(numbers.shape)]], self._current_log()
        frame_log.count_frames(log, moved.reshape(-1), 1)
        frame_log.release_records(log, records)  # Each came with a reference to itself alone.
        return moved

    def _give_back_free_pages(self) -> None:
        is_free, first_page = self._log[0]["references"] == 0, 0
        for slab in self._slabs:
            in_slab = is_free[first_page:][: len(slab) // PAGE_BYTES]
            edges = np.flatnonzero(np.diff(in_slab, prepend=False, append=False)) * PAGE_BYTES
            for start, stop in edges.reshape(-1, 2).tolist():
                self._allocator.give_back(slab, start, stop)
            first_page += len(in_slab)
        self._most_pages = self._state.item(LIVE)

    def recount(self, columns: list[Tensor]) -> None:
        log = self._current_log()
        pages, state = log[0][: self._state.item(USED)], self._state
        pages["references"] = 0
        pages["references"][state[TAIL] // PAGE_BYTES :][:1] = 1
        for numbers in columns:
            frame_log.count_frames(log, numbers.numpy(force=True).reshape(-1), 1)
        free = np.flatnonzero(pages["references"] == 0)
        links = np.append(free + 1, 0)
        state[FREE], pages["next"][free], state[LIVE] = links[0], links[1:], len(pages) - len(free)
        self._give_back_free_pages()

    @property
    def nbytes(self) -> int:
        live = self._state.item(LIVE)
        return (live - 1) * PAGE_BYTES + self._state.item(TAIL) % PAGE_BYTES if live else 0

    def export(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The blob is the records as they are, key frames first. In it, a record names its key frame by its place."""
        log = self._current_log()
        keys = frame_log.key_frames(log, numbers)
        key_frames = np.unique(np.where(keys == NO_KEY, numbers, keys))
        addresses = np.concatenate([key_frames, numbers[keys != NO_KEY]])
        places_of_keys = np.append(np.full(len(key_frames), NO_KEY), np.searchsorted(key_frames, keys[keys != NO_KEY]))
        places = np.append(0, frame_log.record_lengths(log, addresses).cumsum())
        if places[-1] > self._state.item(USED) * PAGE_BYTES:
            raise DamagedFrame
        blob = np.empty(places[-1], np.uint8)
        if not frame_log.export(log, addresses, places, places_of_keys, blob):
            raise DamagedFrame
        order = np.argsort(addresses)
        return blob, order[np.searchsorted(addresses, numbers, sorter=order)]

    def absorb(self, blob: np.ndarray, wanted: np.ndarray, filling: Filling) -> np.ndarray:
        addresses = self._append_all(blob)
        if len(wanted) and not 0 <= wanted.min() <= wanted.max() < len(addresses):
            raise DamagedFrame
        return addresses[wanted]

    def _append_all(self, blob: np.ndarray) -> np.ndarray:
        """Appends the records of an export, and returns their addresses."""
        addresses, count, place = np.empty(len(blob) // HEADER, np.int64), 0, 0
        while True:
            count, place = frame_log.absorb(self._current_log(), blob, addresses, count, place)
            if place == len(blob):
                return addresses[:count]
            if place < 0:
                raise DamagedFrame
            self._add_slab()
