"""Named arrays in a mapping or an HDF5 file, behind one interface: a `Group` holds groups and `Array`s."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tensordict import is_non_tensor
from torch import Tensor

from ...core.files import BadFile
from ...core.leaves import as_array, as_objects, key_path
from ...core.ragged import Ragged, is_text
from ..hdf5 import MAX_DEPTH, Hdf5File, StoredRows

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
MAX_NAMES = 1 << 20  # In a mapping.
_READ_AHEAD_BYTES = 256 << 10
_TAKEN_BYTES = 64 << 20


class Array:
    """An array whose rows are fetched when they are asked for. Its `name` has "/" between its levels."""

    is_pickled = False
    is_ragged = False  # Whether it was given as a Ragged. Its rows are objects then: strings, or arrays.

    def __init__(self, path: Path, name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.path, self.name, self.shape, self.dtype = path, name, shape, dtype
        self.rows = shape[0] if shape else 0
        self.row_bytes = dtype.itemsize * math.prod(shape[1:])
        self.nbytes = dtype.itemsize * math.prod(shape)
        self.holds_numbers = dtype.kind in "biuf"

    def error(self, cause: str) -> BadFile:
        return BadFile(self.path, f"its {self.name} {cause}")

    def check(self) -> None:
        """Raises unless the file holds as much as the array declares. Reading does so too."""

    def require_written(self) -> None:
        """Raises if only a part of the array was ever written, so that the rest would read as zeros."""

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns rows that the caller may keep and change."""
        raise NotImplementedError

    def take(self, rows: Sequence[int]) -> Iterator[Any]:
        """Yields these rising rows one by one. Those that follow one another are read together."""
        most, first = 1 + _TAKEN_BYTES // max(1, self.row_bytes), 0
        for stop in range(1, len(rows) + 1):
            if stop == len(rows) or rows[stop] != rows[stop - 1] + 1 or stop - first == most:
                yield from self.read(rows[first], rows[stop - 1] + 1)
                first = stop

    def stored_rows(self) -> StoredRows | None:
        """Returns where the rows lie, if they can be read from the file without the format's library."""

    def whole(self) -> np.ndarray:
        raise NotImplementedError


class FileArray(Array):
    """An array in a file. Short runs of rows that follow one another are fetched together."""

    _is_checked = False
    _last_stop = -2  # Of the last rows that were asked for.
    _ahead_start = 0
    _ahead = np.empty(0)

    def check(self) -> None:
        if not self._is_checked:
            self._check()
            self._is_checked = True

    def read(self, start: int, stop: int) -> np.ndarray:
        follows = abs(start - self._last_stop) <= 1
        self._last_stop = stop
        if not self._ahead_start <= start < stop <= self._ahead_start + len(self._ahead):
            self.check()
            count = _READ_AHEAD_BYTES // max(self.row_bytes, 1) if follows and self.holds_numbers else 0
            count *= 8 * (stop - start) <= count  # To fetch few runs together would not pay for their copies.
            kept = self._ahead[start - self._ahead_start :] if start >= self._ahead_start else self._ahead[:0]
            rows = self._fetch(min(start + len(kept), stop), max(stop, min(start + count, self.rows)))
            rows = np.concatenate([kept[: stop - start], rows]) if len(kept) else rows
            if len(rows) == stop - start:
                return rows
            self._ahead_start, self._ahead = start, rows
        return self._ahead[start - self._ahead_start : stop - self._ahead_start].copy()

    def _check(self) -> None:
        raise NotImplementedError

    def _fetch(self, start: int, stop: int) -> np.ndarray:
        raise NotImplementedError


class Group:
    """Arrays and further groups, by name."""

    def names(self) -> list[str]:
        raise NotImplementedError

    def member(self, name: str) -> "Group | Array | None":
        raise NotImplementedError

    def arrays(self) -> dict[str, Array]:
        """All arrays in the group and below it, by their names from here."""
        raise NotImplementedError

    def attribute(self, name: str) -> Any:
        """Returns None if the group has none of that name."""

    def close(self) -> None:
        """Closes the group's file."""

    def find(self, name: str) -> "Group | Array | None":
        """Returns the member whose name may have several levels. The empty name is the group itself."""
        found: Group | Array | None = self
        for part in filter(None, name.split("/")):
            found = found.member(part) if isinstance(found, Group) else None
        return found


# Mappings


class Tree(Group):
    """Nested dicts, whose leaves are functions that open an array."""

    def __init__(self, members: dict[str, Any]) -> None:
        self._members = members

    def names(self) -> list[str]:
        return list(self._members)

    def member(self, name: str) -> Group | Array | None:
        found = self._members.get(name)
        if found is None:
            return None
        return Tree(found) if isinstance(found, dict) else found()

    def arrays(self) -> dict[str, Array]:
        found: dict[str, Array] = {}
        for name, member in self._members.items():
            if isinstance(member, dict):
                found |= {f"{name}/{inner}": array for inner, array in Tree(member).arrays().items()}
            else:
                found[name] = member()
        return found


def nest_by_name(path: Path, openers: Mapping[str, Callable[[], Array]]) -> dict[str, Any]:
    """Returns the members of a `Tree`, given a function that opens each array."""
    members: dict[str, Any] = {}
    for name, opener in openers.items():
        *groups, last = [part for part in name.split("/") if part] or [name]
        if len(groups) > MAX_DEPTH:
            raise _too_deep(path, name)
        branch = members
        for group in groups:
            branch = branch.setdefault(group, {}) if isinstance(branch, dict) else branch
        if not isinstance(branch, dict) or last in branch:
            raise BadFile(path, f"its {name} shares its name with another array or a group; give one another name")
        branch[last] = opener
    return members


def _too_deep(path: Path, name: str) -> BadFile:
    return BadFile(path, f"its {name:.80}... is nested past the limit of {MAX_DEPTH} levels, or holds itself")


class _MemoryArray(Array):
    def __init__(self, path: Path, name: str, values: np.ndarray, is_ragged: bool = False) -> None:
        super().__init__(path, name, values.shape, values.dtype)
        self._values, self.is_ragged = values, is_ragged

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._values[start:stop].copy()

    def whole(self) -> np.ndarray:
        return self._values


def tree_of_mapping(path: Path, mapping: Mapping[Any, Any]) -> Tree:
    """Returns the arrays that a mapping holds now. They share their memory with its own."""
    openers = {}
    for count, (name, value) in enumerate(_walk(path, mapping, ())):
        if count >= MAX_NAMES:
            raise BadFile(path, f"it has more than the limit of {MAX_NAMES:,} names; join its episodes' arrays")
        if value is not None:
            openers[name] = partial(_MemoryArray, path, name, _as_values(name, value), type(value) is Ragged)
    return Tree(nest_by_name(path, openers))


def _walk(path: Path, mapping: Mapping[Any, Any], above: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Yields each name with its value, which is None for a nested mapping."""
    for key in mapping.keys():  # noqa: SIM118 (iterating over a TensorDict gives its rows)
        parts = (*above, *map(str, key_path(key)))
        name = "/".join(parts)
        try:
            value = mapping[key]
        except ValueError:  # What np.load returns refuses to unpickle.
            value = np.array(None)
        if isinstance(value, Mapping) and not is_non_tensor(value):
            if len(parts) > MAX_DEPTH:
                raise _too_deep(path, name)
            yield name, None
            yield from _walk(path, value, parts)
        else:
            yield name, value


def _as_values(name: str, value: Any) -> np.ndarray:
    if type(value) is Ragged:
        return as_objects(name, value)
    if isinstance(value, Tensor):
        return as_array(name, value)
    if is_non_tensor(value):
        value = value.tolist()
    try:  # numpy's own strings would each take the room of the longest, and lose a NUL at their end.
        return np.asarray(value, object if isinstance(value, list | tuple) and is_text(value) else None)
    except ValueError:  # Its rows differ in length, as encoded images do.
        return np.fromiter(value, object)


# HDF5


class Hdf5Group(Group):
    def __init__(self, file: Hdf5File, group: Any, prefix: str = "") -> None:
        self._file, self._group, self._prefix = file, group, prefix

    def names(self) -> list[str]:
        return self._file.names(self._group)

    def member(self, name: str) -> Group | Array | None:
        if not self._file.has(self._group, name):
            return None
        found = self._file.member(self._group, name)
        if self._file.is_group(found):
            return Hdf5Group(self._file, found, f"{self._prefix}{name}/")
        return _Hdf5Array(self._file, self._prefix + name, found)

    def arrays(self) -> dict[str, Array]:
        found = {"/".join(parts): array for parts, array in self._file.arrays(self._group).items()}
        return {name: _Hdf5Array(self._file, self._prefix + name, array) for name, array in found.items()}

    def attribute(self, name: str) -> Any:
        return self._file.attribute(self._group, name)

    def close(self) -> None:
        self._file.close()


class _Hdf5Array(FileArray):
    def __init__(self, file: Hdf5File, name: str, array: Any) -> None:
        super().__init__(file.path, name, array.shape or (), array.dtype)
        self._file, self._array = file, array

    def _check(self) -> None:
        self._file.check(self._array, self.nbytes)

    def require_written(self) -> None:
        if len(self.shape) > 2 and self.nbytes and not self._array.get_storage_size():
            raise self.error("was never written, as after a recorder's crash; leave it out with keys= or episodes=")
        if chunk := self._file.chunk_shape(self._array):
            declared, written = (
                math.prod(-(-n // size) for n, size in zip(self.shape, chunk)),
                self._array.get_num_chunks(),
            )
            if 0 < written < declared:
                raise self.error(
                    f"declares {self.rows:,} rows, but only {written:,} of its {declared:,} chunks were written, as "
                    "after a recorder's crash; resize the file's arrays to the rows that they have"
                )

    def stored_rows(self) -> StoredRows | None:
        self.check()
        return self._file.stored_rows(self._array)

    def _fetch(self, start: int, stop: int) -> np.ndarray:
        if stop - start == self.rows:
            return self.whole()
        return self._file.read_rows(self._array, start, (min(stop, self.rows) - start, *self.shape[1:]), self.dtype)

    def whole(self) -> np.ndarray:
        self.check()
        return self._file.read_whole(self._array, self.shape, self.dtype)


def open_hdf5(path: Path) -> Group:
    file = Hdf5File(path, "hdf5")
    return Hdf5Group(file, file.root)


def holds_arrays(file: Path) -> bool:
    """Whether the file seems to be HDF5 or `.npz`."""
    with file.open("rb") as stream:
        return stream.read(8) == HDF5_SIGNATURE or file.suffix.lower() in (".npz", ".h5", ".hdf5")
