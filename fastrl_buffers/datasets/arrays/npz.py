"""Reads rows of the arrays in an `.npz` file, without loading the arrays whole.

The file is a zip archive of `.npy` files, each a header and then the values. A stored one is read in place. A deflated
one can only be unpacked from its start, so the unpacker's state is kept at bookmarks, from which a later read goes on.
In a small file, an array is loaded whole instead if it is small too, or is read out of order.
"""

import io
import os
import struct
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...core.files import BadFile
from ..hdf5 import MAX_COMPRESSION_RATIO
from .sources import FileArray, Tree, nest_by_name

_MOST_BOOKMARKS = 1024  # In one file. Each takes about 50 kB.
_LEAST_BOOKMARK_SPACING = 128 << 10
_PACKED_PIECE_BYTES = 16 << 10
_PIECE_BYTES = 1 << 20
_ZIP_HEADER_BYTES = 30  # Before each file. They end with the sizes of its name and of an extra field, which follow.
_DIRECTORY_RECORD = b"PK\x01\x02"  # The signature of a file's record in the archive's directory.
_MOST_HEADER_BYTES = 10_012  # Of an `.npy` file. It is numpy's own limit.
_SMALL_BYTES = 128 << 20  # So much may be loaded whole.
_SMALL_ARRAY_BYTES = 16 << 20  # Its checksum is then tested before any row is given out.
_MOST_EXPANSION = 20  # Of a larger array that can only be loaded whole.


class NpzFile(Tree):
    def __init__(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                archive.open(entry).close()  # It raises if the archive's directory is damaged, and unpacks nothing.
                if _DIRECTORY_RECORD in entry.comment:  # zipfile takes the later records for this one's comment.
                    raise zipfile.BadZipFile("its list of arrays is damaged")
            entries = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
        if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
            raise BadFile(path, "it is packed in a way that numpy never writes; give read_arrays what np.load returns")
        self._nbytes = sum(entry.file_size for entry in entries)
        openers = {entry.filename.removesuffix(".npy"): partial(self._open, path, entry) for entry in entries}
        super().__init__(nest_by_name(path, openers))
        self._descriptor = os.open(path, os.O_RDONLY)
        self._close = weakref.finalize(self, os.close, self._descriptor)

    def _open(self, path: Path, entry: zipfile.ZipInfo) -> FileArray:
        if entry.compress_type == zipfile.ZIP_DEFLATED:
            spacing = max(_LEAST_BOOKMARK_SPACING, self._nbytes // _MOST_BOOKMARKS)
            content: _StoredEntry = _DeflatedEntry(self._descriptor, entry, spacing)
        else:
            content = _StoredEntry(self._descriptor, entry)
        return _NpyArray(path, entry, content, is_small=self._nbytes <= _SMALL_BYTES)

    def close(self) -> None:
        self._close()


class _StoredEntry:
    """The bytes of one file in the archive. Their checksum is tested once all of them have been read in order."""

    def __init__(self, descriptor: int, entry: zipfile.ZipInfo) -> None:
        self._descriptor, self._entry = descriptor, entry
        name_size, extra_size = struct.unpack(
            "<HH", os.pread(descriptor, 4, entry.header_offset + _ZIP_HEADER_BYTES - 4)
        )
        self._origin = entry.header_offset + _ZIP_HEADER_BYTES + name_size + extra_size
        self._summed = self._checksum = 0

    def read(self, start: int, stop: int) -> np.ndarray:
        self._sum_up_to(start)
        values, filled = np.empty(stop - start, np.uint8), 0
        for piece in self.pieces(start, stop):
            values[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
            filled += len(piece)
        self._sum_up_to(self._entry.file_size)
        return values

    def pieces(self, start: int, stop: int) -> Iterator[bytes]:
        while start < stop:
            piece = self._packed(start, min(stop - start, _PIECE_BYTES))
            if not piece:
                raise EOFError(f"{self._entry.filename} ends early")
            self._add_to_checksum(start, piece)
            start += len(piece)
            yield piece

    def _packed(self, offset: int, size: int) -> bytes:
        size = max(0, min(size, self._entry.compress_size - offset))
        return os.pread(self._descriptor, size, self._origin + offset)

    def _sum_up_to(self, position: int) -> None:
        """Reads a short gap that nobody asks for, so that the checksum gets past it."""
        if 0 < position - self._summed <= _PIECE_BYTES:
            for _ in self.pieces(self._summed, position):
                pass

    def _add_to_checksum(self, position: int, piece: bytes) -> None:
        if position <= self._summed < position + len(piece):
            checksum = zlib.crc32(piece[self._summed - position :], self._checksum)
            if position + len(piece) == self._entry.file_size and checksum != self._entry.CRC:
                raise zipfile.BadZipFile(f"the checksum of {self._entry.filename} is wrong")
            self._summed, self._checksum = position + len(piece), checksum


class _DeflatedEntry(_StoredEntry):
    def __init__(self, descriptor: int, entry: zipfile.ZipInfo, spacing: int) -> None:
        super().__init__(descriptor, entry)
        self._spacing = spacing
        self._position = self._packed_position = 0
        self._unpacker = zlib.decompressobj(-zlib.MAX_WBITS)
        self._bookmarks: list[tuple[int, Any]] = [(0, self._unpacker.copy())]  # At each multiple of the spacing.

    def pieces(self, start: int, stop: int) -> Iterator[bytes]:
        nearest = min(start // self._spacing, len(self._bookmarks) - 1)
        if not nearest * self._spacing <= self._position <= start:
            self._packed_position, unpacker = self._bookmarks[nearest]
            self._position, self._unpacker = nearest * self._spacing, unpacker.copy()
        while self._position < start:
            self._unpack(start)
        while self._position < stop:
            yield self._unpack(stop)

    def _unpack(self, stop: int) -> bytes:
        """Returns the next bytes, which end at `stop` or before."""
        size = min(stop - self._position, self._spacing - self._position % self._spacing, _PIECE_BYTES)
        packed = self._packed(self._packed_position, _PACKED_PIECE_BYTES)
        piece = self._unpacker.decompress(packed, size)
        if not piece and (not packed or self._unpacker.eof):
            raise EOFError(f"{self._entry.filename} ends early")
        self._packed_position += len(packed) - len(self._unpacker.unconsumed_tail)
        self._position += len(piece)
        if self._position == len(self._bookmarks) * self._spacing:
            self._bookmarks.append((self._packed_position, self._unpacker.copy()))
        self._add_to_checksum(self._position - len(piece), piece)
        return piece


class _NpyArray(FileArray):
    def __init__(self, path: Path, entry: zipfile.ZipInfo, content: _StoredEntry, is_small: bool) -> None:
        self._entry, self._content, self._is_small = entry, content, is_small
        self._loaded: np.ndarray | None = None
        self._fetched_to = 0
        header = io.BytesIO(b"".join(content.pieces(0, min(entry.file_size, _MOST_HEADER_BYTES))))
        formats = np.lib.format
        is_first_version = formats.read_magic(header) == (1, 0)
        read_header = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
        shape, self._is_fortran, dtype = read_header(header)
        super().__init__(path, entry.filename.removesuffix(".npy"), shape, dtype)
        self._header_bytes = header.tell()
        self.is_pickled = dtype.hasobject

    def _check(self) -> None:
        if self.is_pickled:
            raise self.error("holds pickled objects, which are never loaded; save plain arrays")
        packed_bytes = min(self._entry.compress_size, self.path.stat().st_size)
        ratio = 1 if self._entry.compress_type == zipfile.ZIP_STORED else MAX_COMPRESSION_RATIO
        held_bytes = min(self._entry.file_size, ratio * packed_bytes) - self._header_bytes
        if min(self.shape, default=0) < 0 or self.nbytes > held_bytes:
            raise self.error(f"declares the shape {list(self.shape)}, which the file does not hold")
        if self.nbytes < self._entry.file_size - self._header_bytes:
            raise self.error(f"holds more than its shape {list(self.shape)} and its dtype take, so it is damaged")
        if self._is_fortran and self.nbytes > max(_SMALL_BYTES, _MOST_EXPANSION * packed_bytes):
            raise self.error(
                f"is in Fortran order, so all its {self.nbytes:,} bytes would be loaded to read one row; "
                "save np.ascontiguousarray of it, or give read_arrays what np.load returns"
            )

    def _fetch(self, start: int, stop: int) -> np.ndarray:
        pays_to_load = self.nbytes <= _SMALL_ARRAY_BYTES or 0 < start < self._fetched_to
        if self._loaded is None and (self._is_fortran or (self._is_small and pays_to_load)):
            self._loaded = self.whole()
        if self._loaded is not None:
            return self._loaded[start:stop].copy()
        self._fetched_to = stop
        first = self._header_bytes + start * self.row_bytes
        values = self._content.read(first, first + (stop - start) * self.row_bytes)
        return np.ndarray((stop - start, *self.shape[1:]), self.dtype, values)

    def whole(self) -> np.ndarray:
        self.check()
        values = self._content.read(self._header_bytes, self._header_bytes + self.nbytes)
        return np.ndarray(self.shape, self.dtype, values, order="F" if self._is_fortran else "C")
