"""Hands episodes to minari's storage, in batches, so that a full disk raises and time grows with the episodes alone."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from ...system.interrupts import signals_deferred

BATCH_BYTES = 16 << 20
EPISODE_OVERHEAD_BYTES = 1 << 16  # What an episode counts for in a batch, besides its rows.


def in_batches(episodes: Iterator[Any], row_bytes: int) -> Iterator[list[Any]]:
    """Groups episodes into batches of about `BATCH_BYTES`, for each of which the file is opened once.

    HDF5's memory grows for as long as its file is open, and Minari rewrites its metadata each time it closes the file.
    """
    batch = []
    nbytes = 0
    for episode in episodes:
        batch.append(episode)
        nbytes += row_bytes * len(episode) + EPISODE_OVERHEAD_BYTES
        if nbytes >= BATCH_BYTES:
            yield batch
            batch.clear()  # The caller still has the list, and must not hold two batches.
            nbytes = 0
    if batch:
        yield batch


def store_episodes(storage: Any, episodes: list[Any], details: list[dict[str, Any]] | None = None) -> None:
    """Appends episodes to minari's storage, each with its further `details`. The caller must store `dataset_size`.

    This is the one use of the private path that minari's HDF5 storage hands to h5py. An open file can take its place.
    """
    with ExitStack() as stack:
        storage.get_size = lambda: 0.0  # minari would measure all the dataset's files again after each episode.
        stack.callback(delattr, storage, "get_size")
        if storage.FORMAT == "hdf5":
            path = storage._file_path  # noqa: SLF001
            stack.callback(setattr, storage, "_file_path", path)
            stack.enter_context(signals_deferred())
            storage._file_path = stack.enter_context(GuardedFile(path))  # noqa: SLF001
        storage.update_episodes(episodes)
        if details and any(details):
            storage.update_episode_metadata(details, [episode.id for episode in episodes])


# Hides a full disk from HDF5, which crashes the process after a failed write.


class GuardedFile:
    """A binary file for h5py to write, which holds back the error of a failed write until its `with` block ends.

    Until then later writes are kept in memory, since HDF5 reads back what it has written.
    """

    def __init__(self, path: Path) -> None:
        self._file = path.open("r+b", buffering=0)
        self._size = path.stat().st_size
        self._position = 0
        self._error: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []  # The position and bytes of each write since the error.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()
        if self._error is not None:
            raise self._error

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int) -> bytes:
        """Reads from the disk and from the writes in memory. Bytes that were never written read as zeros."""
        start, stop = self._position, self._position + size
        self._file.seek(start)
        data = bytearray(self._file.read(size).ljust(size, b"\0"))
        for position, written in self._unwritten:
            low, high = max(start, position), min(stop, position + len(written))
            if low < high:
                data[low - start : high - start] = written[low - position : high - position]
        self._position = stop
        return bytes(data)

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data)
        if self._error is None:
            try:
                self._file.seek(self._position)
                done = 0
                while done < len(view):
                    done += self._file.write(view[done:])
            except OSError as error:
                self._error = error.with_traceback(None)  # A traceback would keep a view of HDF5's memory alive.
        if self._error is not None:
            self._unwritten.append((self._position, view.tobytes()))
        self._position += len(view)
        self._size = max(self._size, self._position)
        return len(view)

    def truncate(self, size: int) -> int:
        if self._error is None:
            try:
                self._file.truncate(size)
            except OSError as error:
                self._error = error
        self._size = size
        return size

    def flush(self) -> None:
        """Does nothing, since the file has no buffer."""
