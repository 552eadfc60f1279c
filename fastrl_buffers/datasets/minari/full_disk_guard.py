"""Hides a full disk from HDF5, which crashes the process after a failed write."""

import os
from pathlib import Path
from typing import Self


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
