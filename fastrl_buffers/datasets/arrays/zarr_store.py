"""The arrays of a zarr store, in a folder or in a zip file."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...core.files import BadFile, import_optional
from ..hdf5 import MAX_DEPTH
from .sources import Array, FileArray, Group

MAX_ROWS = 1 << 32  # A store need not hold a chunk that is all zeros, so its size says nothing of what it declares.
_MARKERS = ("zarr.json", ".zgroup")


def zarr_marker(path: Path) -> Path | None:
    """Returns the file that is written anew with a zarr store, or None if `path` is no such store."""
    if path.is_file():
        return path if path.name.lower().endswith(".zarr.zip") else None
    return next((path / name for name in _MARKERS if (path / name).is_file()), None)


def array_markers(path: Path, names: Iterable[str]) -> list[str]:
    """Returns the files that are written anew with these arrays, if `path` is the folder of a zarr store."""
    markers = (f"{name}/{marker}" for name in names for marker in ("zarr.json", ".zarray"))
    return [marker for marker in markers if (path / marker).is_file()] if path.is_dir() else []


def open_zarr(path: Path) -> Group:
    zarr = import_optional("zarr", "zarr")
    from .zarr_chunks import NotingStore

    store = zarr.storage.ZipStore(path, mode="r") if path.is_file() else zarr.storage.LocalStore(path, read_only=True)
    return _ZarrGroup(path, zarr.open_group(NotingStore(store), mode="r", use_consolidated=False))


class _ZarrGroup(Group):
    def __init__(self, path: Path, group: Any) -> None:
        self._path, self._group = path, group
        if group.path.count("/") >= MAX_DEPTH:
            raise BadFile(path, f"its {group.path:.80}... is nested past the limit of {MAX_DEPTH} levels")

    def names(self) -> list[str]:
        return sorted(self._group)

    def member(self, name: str) -> Group | Array | None:
        found = self._group.get(name)
        if found is None:
            return None
        return _ZarrArray(self._path, found) if hasattr(found, "shape") else _ZarrGroup(self._path, found)

    def arrays(self) -> dict[str, Array]:
        found: dict[str, Array] = {}
        for name in self.names():
            member = self.member(name)
            if isinstance(member, Group):
                found |= {f"{name}/{inner}": array for inner, array in member.arrays().items()}
            elif member is not None:
                found[name] = member
        return found

    def attribute(self, name: str) -> Any:
        return self._group.attrs.get(name)

    def close(self) -> None:
        self._group.store.close()


class _ZarrArray(FileArray):
    def __init__(self, path: Path, array: Any) -> None:
        from .zarr_chunks import Chunks

        described = array.metadata.to_dict()
        codecs = [described.get(part) for part in ("compressor", "filters", "codecs")]
        self.is_pickled = "pickle" in json.dumps(codecs, default=repr).lower()
        super().__init__(path, array.path, array.shape, np.dtype(object) if self.is_pickled else array.dtype)
        self._chunks = Chunks(array)

    def _check(self) -> None:
        if self.is_pickled:
            raise self.error("holds pickled objects, which are never loaded")
        if self.rows > MAX_ROWS:
            raise self.error(f"declares {self.rows:,} rows, past the limit of {MAX_ROWS:,}")

    def _fetch(self, start: int, stop: int) -> np.ndarray:
        return self._select(slice(start, stop))

    def take(self, rows: Sequence[int]) -> Iterator[Any]:
        self.check()
        if isinstance(rows, range):
            return super().take(rows)
        return iter(self._select(np.array(rows)))  # One call unpacks each chunk once, on zarr's threads.

    def whole(self) -> np.ndarray:
        self.check()
        return self._select(slice(None))

    def _select(self, rows: slice | np.ndarray) -> np.ndarray:
        values, lost = self._chunks.read(rows)
        if lost is not None:
            raise self.error(
                f"lacks the file {lost}; get the store again. If those rows really are empty, store them: open the "
                "array under zarr.config.set({'array.write_empty_chunks': True}), and run array[:] = array[:]"
            )
        return values
