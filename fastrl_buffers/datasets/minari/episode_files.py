"""EpisodeFiles: reads a Minari dataset's metadata and episodes as they are stored, in hdf5, arrow or parquet."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from ...core.files import BadFile, Folder, check_count, check_nesting, import_optional, read_json, reading, require_file
from ...core.leaves import key_of, nest
from ...core.spec import is_text_space
from ...system.interrupts import signals_deferred
from ..hdf5 import Hdf5File
from ..images import open_image
from ..round_trip_notes import Notes
from .spaces import read_space

METADATA = "data/metadata.json"
MAIN_FILE = "main_data.hdf5"
NOTES = "fastrl_buffers"  # The entry for our notes in a dataset's metadata.
MAX_ARROW_STEPS = 32_767  # Arrow cuts a longer episode into batches, of which minari reads only the first.


def own_files_of_minari(root: Path) -> Callable[[str], bool]:
    """Returns a test of whether a file is one of the dataset's at `root`. Others in the folder may be anyone's."""
    with reading(root / METADATA):
        metadata = read_json(root / METADATA)
        data_format, total_episodes = str(metadata["data_format"]), int(metadata["total_episodes"])

    def is_own(name: str) -> bool:
        if data_format == "hdf5":
            return name in (METADATA, f"data/{MAIN_FILE}")
        match = re.fullmatch(rf"data/(\d{{1,18}})/(metadata\.json|[^/]*\.{re.escape(data_format)})", name)
        return name == METADATA or bool(match and int(match[1]) < total_episodes)

    return is_own


class EpisodeFiles:
    """In hdf5 all episodes share one file, which stays open until `close`. Otherwise each has a folder.

    Attributes:
        root: The folder that holds `data/`, or None if that folder has been given another name.
        is_jpeg: Whether images are stored as JPEG. It is None for early versions of minari, which do not say.
    """

    def __init__(self, path: Path, env: Any, follow_links: bool) -> None:
        minari = import_optional("minari", "minari")
        self.follows_links = follow_links
        self._data_dir = "." if (path / "metadata.json").is_file() else "data"  # The user may give data/ itself.
        self._folder = Folder(path, f"{self._data_dir}/metadata.json", follow_links)
        self.file = file = self._path("metadata.json")
        self.metadata = metadata = check_nesting(file, read_json(file))
        with reading(file):
            version = metadata["minari_version"]
            if version not in minari.supported_dataset_versions:
                raise BadFile(file, f"its version {version!r} is unknown to minari {minari.__version__}")
            self.format = metadata["data_format"]
            if self.format not in ("hdf5", "arrow", "parquet"):
                raise BadFile(file, f"its data_format {self.format!r} is unknown; it must be hdf5, arrow or parquet")
            self.observation_space = read_space(file, metadata, "observation_space", env)
            self.action_space = read_space(file, metadata, "action_space", env)
            self.total_episodes = check_count(file, "total_episodes", metadata["total_episodes"])
            self.total_steps = check_count(file, "total_steps", metadata["total_steps"])
            self.notes = Notes.from_json(file, metadata[NOTES]) if NOTES in metadata else None
        data_folder = file.parent.resolve() if self._data_dir == "." else file.parent
        self.root = data_folder.parent if data_folder.name == "data" else None
        self.is_jpeg = metadata.get("jpeg_encoding")
        self._hdf5_file = require_file(self._path(MAIN_FILE)) if self.format == "hdf5" else None
        self._open_file: Hdf5File | None = None
        self._storage = None if self._hdf5_file else self._open_storage(self.is_jpeg is not False)

    def _path(self, name: str) -> Path:
        return self._folder / f"{self._data_dir}/{name}"

    def _unchanged(self, name: str) -> Path:
        return self._folder.unchanged(f"{self._data_dir}/{name}")

    def _open_storage(self, jpeg: bool) -> Any:
        """Opens minari's storage for the folder. This is the one use of its private storage classes.

        Its public loader calls `gym.make` on whatever the file names, which would run a stranger's code.
        """
        storage_class = import_optional("minari.dataset._storages", "minari").get_minari_storage(self.format)
        return storage_class(self.file.parent, self.observation_space, self.action_space, jpeg_encoding=jpeg)

    def hdf5(self) -> Hdf5File:
        if self._open_file is None:
            self._open_file = Hdf5File(self._unchanged(MAIN_FILE), "minari")
        return self._open_file

    def _group(self, number: int) -> Any:
        return self.hdf5().member(self.hdf5().root, f"episode_{number}")

    @signals_deferred()
    def close(self) -> None:
        file, self._open_file = self._open_file, None
        if file is not None:
            file.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open_file": None}

    @signals_deferred()
    def lengths(self, numbers: Sequence[int]) -> dict[int, int]:
        lengths = {}
        for number in numbers:
            with reading(file := self._hdf5_file or self._path(f"{number}/metadata.json")):
                if self._hdf5_file:
                    steps = int(self.hdf5().attribute(self._group(number), "total_steps"))
                else:
                    steps = read_json(self._unchanged(f"{number}/metadata.json"))["total_steps"]
                lengths[number] = check_count(file, "total_steps", steps)
        return lengths

    def files_of(self, number: int) -> list[Path]:
        """Returns the files that hold an episode's steps, and checks that they are there."""
        if self._hdf5_file:
            return [self._hdf5_file]
        folder = self._unchanged(f"{number}/metadata.json").parent
        names = [name for name in sorted(os.listdir(folder)) if not name.startswith(("_", ".", "metadata.json"))]
        return [require_file(self._path(f"{number}/{name}")) for name in names or [f"part-0.{self.format}"]]

    @signals_deferred()
    def details(self, number: int) -> dict[str, Any]:
        """What Minari calls an episode's metadata, such as its `seed`, as plain values."""
        if not self._hdf5_file:
            file = self._path(f"{number}/metadata.json")
            return dict(check_nesting(file, read_json(file)))
        with reading(self._hdf5_file):
            attributes = import_optional("h5py", "minari").Group(self._group(number)).attrs.items()
            return nest({key_of(name.split("/")): np.asarray(value).tolist() for name, value in attributes})

    def arrays(self, number: int, is_wanted: Callable[[tuple[str, ...]], bool] = lambda path: True) -> dict[str, Any]:
        """An episode's nested arrays. From hdf5, it has only those whose path `is_wanted`, and they are not decoded.

        minari's own storage opens that file for each episode, and takes twice as long.
        """
        if self._hdf5_file:
            hdf5 = self.hdf5()
            arrays = hdf5.arrays(self._group(number)).items()
            tree = nest({key_of(path): hdf5.read(array) for path, array in arrays if is_wanted(path)})
            return {"observations": None, "infos": None} | tree
        assert self._storage is not None
        try:
            (episode,) = self._storage.get_episodes([number])
        except TypeError:  # That is what minari raises when it takes raw pixels for the bytes of a JPEG.
            if self.is_jpeg is not None or not self._storage.jpeg_encoding:
                raise
            self._storage = self._open_storage(jpeg=False)
            return self.arrays(number)
        return {name: value for name, value in episode.items() if name != "id"}

    @signals_deferred()
    def whole_episode(self, number: int) -> dict[str, Any]:
        """All of an episode's arrays, text included, decoded and nested as minari takes them."""
        with reading(self.files_of(number)[-1]):
            episode = self.arrays(number)
            if self._hdf5_file:
                episode["observations"] = _decoded(episode["observations"], self.observation_space)
                episode["actions"] = _decoded(episode["actions"], self.action_space)
            return episode


def without_jpegs(values: Any, space: Any) -> Any:
    """Decodes an image space's rows if they are the bytes of files, which have fewer dimensions than its pixels."""
    if isinstance(values, np.ndarray) and space.dtype == np.uint8 and 0 < values.ndim <= 2 <= len(space.shape):
        return np.stack([np.asarray(open_image(bytes(cell), "minari")) for cell in values])
    return values


def _decoded(stored: Any, space: Any) -> Any:
    """Turns what HDF5 holds of a space into dicts and tuples of arrays, and lists of text."""
    if isinstance(space, spaces.Dict):
        return {name: _decoded(stored[name], inner) for name, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_decoded(stored[f"_index_{i}"], inner) for i, inner in enumerate(space))
    return [text.decode() for text in stored] if is_text_space(space) else without_jpegs(stored, space)
