"""Named arrays in a mapping, an `.npz` file or an HDF5 file, behind one interface."""

import json
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ...core.files import BadFile
from ...core.layout import as_array, flatten, key_path
from ..hdf5 import Hdf5File

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MOST_METADATA_ENTRIES = 1000  # In one array that becomes part of a reader's `metadata`.


class Arrays:
    """Arrays of numbers in memory, whose names have "/" between their levels.

    Attributes:
        lengths: The size of each array's first dimension.
        demos: For robomimic's layout, the name of each demo's group by its number. The other attributes and methods
            are then about the demo that `enter` has chosen.
    """

    def __init__(self, arrays: Mapping[Any, Any]) -> None:
        self.metadata: dict[str, Any] = {}
        self.demos: dict[int, str] = {}
        self._arrays = {}
        for key, value in flatten(arrays).items():
            array = as_array(key, value) if isinstance(value, Tensor) else np.asarray(value)
            if array.dtype.kind in "biuf" and array.ndim:
                self._arrays["/".join(map(str, key_path(key)))] = array
        self.lengths = {name: len(array) for name, array in self._arrays.items()}

    def enter(self, demo: int) -> None:
        raise NotImplementedError

    def read(self, name: str, rows: slice) -> np.ndarray:
        """A copy of some rows."""
        return self._arrays[name][rows].copy()

    def close(self) -> None:
        """Closes a file. The next `read` opens it again."""


class NpzArrays(Arrays):
    """An array is loaded whole when it is first read, since a compressed one cannot be read in parts."""

    def __init__(self, path: Path) -> None:
        super().__init__({})
        self._path = path
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.filename.endswith(".npy"):
                    with archive.open(entry) as stream:
                        self._note(entry, stream)

    def _note(self, entry: zipfile.ZipInfo, stream: Any) -> None:
        formats = np.lib.format
        is_first_version = formats.read_magic(stream) == (1, 0)
        shape, _, dtype = (formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0)(stream)
        name = entry.filename.removesuffix(".npy")
        if dtype.hasobject:
            self.metadata.setdefault("pickled", []).append(name)
        elif dtype.kind in "biuf" and shape:
            if dtype.itemsize * np.prod(shape, dtype=object) > entry.file_size:
                raise BadFile(self._path, f"its {name} declares the shape {list(shape)}, which the file does not hold")
            self.lengths[name] = shape[0]

    def read(self, name: str, rows: slice) -> np.ndarray:
        if name not in self._arrays:
            with np.load(self._path, allow_pickle=False) as file:
                self._arrays[name] = file[name]
        return super().read(name, rows)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_arrays": {}}


class Hdf5Arrays(Arrays):
    """Only the rows that are asked for are read."""

    def __init__(self, path: Path) -> None:
        super().__init__({})
        self._path = path
        self._file: Hdf5File | None = None
        self._group: str | None = None  # The demo that is entered.
        file = self._opened(is_listed=False)
        tops = file.names(file.root)
        data = file.member(file.root, "data") if "data" in tops else None
        if data is not None and file.is_group(data):
            matches = (re.fullmatch(r"demo_(\d{1,18})", name) for name in file.names(data))
            self.demos = dict(sorted((int(match[1]), match[0]) for match in matches if match))
        if self.demos:
            self._read_robomimic_metadata(file, data, tops)
            return
        self._list(file)
        for path_in_file, array in file.arrays(file.root).items():
            if path_in_file[0] == "metadata" and np.prod(array.shape) <= _MOST_METADATA_ENTRIES:
                self.metadata["/".join(path_in_file[1:])] = _plain(file.read(array))

    def _read_robomimic_metadata(self, file: Hdf5File, data: Any, tops: list[str]) -> None:
        if (text := _plain(file.attribute(data, "env_args"))) is not None:
            self.metadata["env_args"] = text
            with suppress(ValueError, TypeError):
                self.metadata["env_args"] = json.loads(text)
        if "mask" in tops:
            numbers = {name: number for number, name in self.demos.items()}
            self.metadata["mask"] = {
                "/".join(path): sorted(numbers[name] for name in _plain(file.read(array)) if name in numbers)
                for path, array in file.arrays(file.member(file.root, "mask")).items()
            }

    def _opened(self, is_listed: bool = True) -> Hdf5File:
        if self._file is None:
            self._file = Hdf5File(self._path, "hdf5")
            if is_listed:
                self._list(self._file)
        return self._file

    def _list(self, file: Hdf5File) -> None:
        group = file.root if self._group is None else file.member(file.member(file.root, "data"), self._group)
        found = file.arrays(group).items()
        self._arrays = {
            "/".join(path): a for path, a in found if a.dtype.kind in "biuf" and a.shape and path[0] != "metadata"
        }
        self.lengths = {name: array.shape[0] for name, array in self._arrays.items()}

    def enter(self, demo: int) -> None:
        self._group = self.demos[demo]
        self._list(self._opened(is_listed=False))

    def read(self, name: str, rows: slice) -> np.ndarray:
        return self._opened().read(self._arrays[name], rows)

    def close(self) -> None:
        file, self._file, self._arrays = self._file, None, {}
        if file is not None:
            file.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file": None, "_arrays": {}}


def _plain(value: Any) -> Any:
    """Numbers, text and lists of them."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(entry) for entry in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def holds_arrays(file: Path) -> bool:
    """Whether the file seems to be HDF5 or `.npz`."""
    with file.open("rb") as stream:
        return stream.read(8) == HDF5_SIGNATURE or file.suffix.lower() in (".npz", ".h5", ".hdf5")


def open_arrays(file: Path) -> Arrays:
    return NpzArrays(file) if file.suffix.lower() == ".npz" else Hdf5Arrays(file)
