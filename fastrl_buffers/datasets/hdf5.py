"""Walks an HDF5 file without leaving it, through h5py's low-level API, which takes a third of the time of its other."""

import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core.files import BadFile, import_optional

MAX_COMPRESSION_RATIO = 1100  # Deflate cannot shrink data by more.
MAX_DEPTH = 32  # Levels of groups.


class StoredRows(NamedTuple):
    """Where an array's rows lie in its file. Threads can read them at once, while HDF5 lets only one in at a time."""

    path: Path
    row_shape: tuple[int, ...]
    dtype: np.dtype
    rows_per_chunk: int
    offsets: np.ndarray  # Of each chunk.
    deflated_sizes: np.ndarray | None  # Of each chunk, if they are compressed.

    def read(self, rows: list[int]) -> Iterator[np.ndarray]:
        """Yields these rising rows. Each is valid until the next is asked for."""
        values, unpacked_chunk = np.empty(self.row_shape, self.dtype), -1
        with self.path.open("rb", buffering=0) as file:
            for row in rows:
                chunk, place = divmod(row, self.rows_per_chunk)
                if self.deflated_sizes is None:
                    file.seek(self.offsets.item(chunk) + place * values.nbytes)
                    if file.readinto(values.data) != values.nbytes:
                        raise EOFError(f"the file ends inside row {row}")
                    yield values
                    continue
                if chunk != unpacked_chunk:
                    file.seek(self.offsets.item(chunk))
                    packed, unpacked_chunk = file.read(self.deflated_sizes.item(chunk)), chunk
                    unpacker = zlib.decompressobj()
                    unpacked = unpacker.decompress(packed, self.rows_per_chunk * values.nbytes + 1)
                    if not unpacker.eof:  # Only then has zlib tested its checksum.
                        raise EOFError(f"the chunk of row {row} does not end where it should")
                yield np.frombuffer(unpacked, self.dtype).reshape(self.rows_per_chunk, *self.row_shape)[place]


class Hdf5File:
    """An open file. Its arrays are h5py's `DatasetID`s, which have a `shape` and a `dtype`."""

    def __init__(self, path: Path, extra: str) -> None:
        self.path = path
        self._h5py = import_optional("h5py", extra)
        self._file = self._h5py.File(path)
        self._size = path.stat().st_size
        self.root = self._file.id

    def member(self, group: Any, name: str) -> Any:
        """Opens a group or an array, unless it is missing or is a link that may lead out of the file."""
        encoded = name.encode()
        if not group.links.exists(encoded):
            raise BadFile(self.path, f"its {name} is missing, though the metadata counts it")
        if group.links.get_info(encoded).type != self._h5py.h5l.TYPE_HARD:
            raise BadFile(self.path, f"its {name} is a link, which may leave the file")
        return self._h5py.h5o.open(group, encoded)

    def has(self, group: Any, name: str) -> bool:
        return bool(group.links.exists(name.encode()))

    def is_group(self, member: Any) -> bool:
        return isinstance(member, self._h5py.h5g.GroupID)

    def names(self, group: Any) -> list[str]:
        names: list[bytes] = []
        group.links.iterate(names.append)
        return [name.decode() for name in names]

    def attribute(self, group: Any, name: str) -> Any:
        """Returns None if the group has none of that name."""
        return self._h5py.AttributeManager(self._h5py.Group(group)).get(name)

    def arrays(
        self, group: Any, path: tuple[str, ...] = (), visited: set[Any] | None = None
    ) -> dict[tuple[str, ...], Any]:
        """All arrays in a group and below it, by their paths."""
        visited = set() if visited is None else visited
        if group in visited or len(path) > MAX_DEPTH:
            cause = f"is a link to a group that was read before, or lies over {MAX_DEPTH} groups deep"
            raise BadFile(self.path, f"its {self._name_of(group)} {cause}")
        visited.add(group)
        found: dict[tuple[str, ...], Any] = {}
        for name in self.names(group):
            member = self.member(group, name)
            if self.is_group(member):
                found |= self.arrays(member, (*path, name), visited)
            elif isinstance(member, self._h5py.h5d.DatasetID):
                found[*path, name] = member
        return found

    def read(self, array: Any) -> np.ndarray:
        """All of an array, if it passes `check`."""
        shape, dtype = array.shape, array.dtype
        self.check(array, dtype.itemsize * math.prod(shape))
        return self.read_whole(array, shape, dtype)

    def check(self, array: Any, nbytes: int) -> None:
        """Raises if an array lies in another file, or cannot hold the `nbytes` that it declares."""
        plist = array.get_create_plist()
        if plist.get_external_count() or plist.get_layout() == self._h5py.h5d.VIRTUAL:
            raise BadFile(
                self.path, f"its {self._name_of(array)} lies in another file, which may be outside the dataset's folder"
            )
        if nbytes > 1 << 20 and nbytes > MAX_COMPRESSION_RATIO * min(array.get_storage_size(), self._size):
            raise BadFile(
                self.path, f"its {self._name_of(array)} declares {nbytes:,} bytes, which the file does not hold"
            )

    def chunk_shape(self, array: Any) -> tuple[int, ...] | None:
        plist = array.get_create_plist()
        return plist.get_chunk() if plist.get_layout() == self._h5py.h5d.CHUNKED else None

    def stored_rows(self, array: Any) -> StoredRows | None:
        """Returns None unless all rows of an array of plain numbers lie whole in the file, as they are or deflated."""
        h5py, plist, dtype = self._h5py, array.get_create_plist(), array.dtype
        rows, row_shape, chunk = array.shape[0], array.shape[1:], self.chunk_shape(array)
        is_plain = dtype.kind in "iuf" and dtype.isnative and array.get_type() == h5py.h5t.py_create(dtype)
        filters = [plist.get_filter(index)[0] for index in range(plist.get_nfilters())]
        if not is_plain or self._file.userblock_size or filters not in ([], [h5py.h5z.FILTER_DEFLATE]):
            return None
        if chunk is None:
            offset = array.get_offset()
            return None if offset is None else StoredRows(self.path, row_shape, dtype, rows, np.array([offset]), None)
        if chunk[1:] != row_shape:
            return None
        chunks: list[Any] = []
        array.chunk_iter(chunks.append)
        chunks.sort(key=lambda each: each.chunk_offset)
        is_whole = [each.chunk_offset[0] for each in chunks] == [*range(0, rows, chunk[0])]
        if not is_whole or any(each.filter_mask for each in chunks):
            return None
        offsets, sizes = np.array([(each.byte_offset, each.size) for each in chunks]).T
        return StoredRows(self.path, row_shape, dtype, chunk[0], offsets, sizes if filters else None)

    def read_rows(self, array: Any, start: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """The rows from `start` on that have this shape together, of an array that has passed `check`."""
        if dtype.kind not in "biuf" or not math.prod(shape):
            return np.asarray(self._h5py.Dataset(array)[start : start + shape[0]])
        values, in_file = np.empty(shape, dtype), array.get_space()
        in_file.select_hyperslab((start, *[0] * (len(shape) - 1)), shape)
        array.read(self._h5py.h5s.create_simple(shape), in_file, values)
        return values

    def read_whole(self, array: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """All of an array that has passed `check`. The caller gives its shape and dtype, which are slow to look up."""
        if dtype.kind not in "biuf":
            return np.asarray(self._h5py.Dataset(array)[()])
        values = np.empty(shape, dtype)
        array.read(self._h5py.h5s.ALL, self._h5py.h5s.ALL, values)
        return values

    def _name_of(self, member: Any) -> str:
        return str(self._h5py.h5i.get_name(member).decode())

    def close(self) -> None:
        self._file.close()
