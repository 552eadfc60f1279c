"""Walks an HDF5 file without leaving it, through h5py's low-level API, which takes a third of the time of its other."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from ..core.files import BadFile, import_optional

MAX_COMPRESSION_RATIO = 1100  # Deflate cannot shrink data by more.
MAX_DEPTH = 32  # Levels of groups.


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
