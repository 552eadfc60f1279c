"""`read_minari` reads Minari datasets, through the minari package."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from ...core.files import (
    BadFile,
    Folder,
    PathLike,
    as_path,
    check_count,
    import_optional,
    read_json,
    reading,
    require_file,
)
from ...core.layout import Key, key_of, key_path, nest
from ...core.steps import next_key
from ...system.escaping import errors_escaped
from ...system.interrupts import signals_deferred
from ..base_reader import Dataset, Episode, split_into_transitions
from ..hdf5 import Hdf5File
from ..images import open_image
from ..renaming import Rename, as_keys
from ..round_trip_notes import Notes
from ..wrong_format import wrong_format_error
from .spaces import read_space, space_leaves

NOTES = "fastrl_buffers"  # The entry for our notes in a dataset's metadata.
MAX_ARROW_STEPS = 32_767  # Arrow cuts a longer episode into batches, of which minari reads only the first.
_LENGTHS_AT_ONCE = 500  # A Ctrl-C waits until this many episodes' lengths have been read.
ABOUT_FILES = (
    "total_episodes", "total_steps", "data_format", "jpeg_encoding", "observation_space", "action_space", "dataset_id",
    "dataset_size", "minari_version", NOTES,
)  # fmt: skip


def read_minari(
    path_or_id: PathLike,
    episodes: Iterable[int] | None = None,
    *,
    keys: Iterable[Key] | None = None,
    env_id: int = -1,
    env: Any = None,
    follow_links: bool = False,
    rename: Rename | None = None,
    float_dtype: torch.dtype | None = None,
) -> Dataset:
    """Opens a Minari dataset in hdf5, arrow or parquet as a source of steps. Each item is an episode.

    Args:
        path_or_id: The dataset's folder, or the id of a dataset in Minari's own folder. Nothing is downloaded.
        episodes: The numbers of the episodes to read. By default all.
        keys: The observations and infos to keep. By default all that are numbers.
        env_id: The `env_id` of every row.
        env: An env that has the dataset's spaces. It is needed only if the dataset does not store them.
        follow_links: Whether to allow symbolic links to outside the dataset's folder.
        rename: `{old: new}`, for keys and what lies below them, such as `{"obs": ("obs", "state")}`.
        float_dtype: The dtype of all floats but the reward. By default they keep their own.
    """
    path = as_path("path_or_id", path_or_id)
    with errors_escaped():
        if not path.exists():
            path = import_optional("minari.storage", "minari").get_dataset_path(str(path_or_id))
        if not path.exists():
            raise FileNotFoundError(
                f"{path_or_id} is no folder, and not at {path}; for an id, run `minari download` first"
            )
        if path.is_file():
            raise wrong_format_error(path)
        return MinariDataset(path, episodes, keys, env_id, env, follow_links, rename, float_dtype)


class MinariDataset(Dataset):
    """The source that `read_minari` returns."""

    observation_space: Space[Any]
    action_space: Space[Any]
    _open_file: Hdf5File | None = None

    def __init__(
        self,
        path: Path,
        episodes: Iterable[int] | None,
        keys: Iterable[Key] | None,
        env_id: int,
        env: Any,
        follow_links: bool,
        rename: Rename | None,
        float_dtype: torch.dtype | None,
    ) -> None:
        super().__init__(path, env_id=env_id, float_dtype=float_dtype)
        minari = import_optional("minari", "minari")
        self._data_dir = "." if (path / "metadata.json").is_file() else "data"  # The user may give data/ itself.
        self._folder = Folder(path, f"{self._data_dir}/metadata.json", follow_links)
        file = self._data_path("metadata.json")
        metadata = read_json(file)
        with reading(file):
            version = metadata["minari_version"]
            if version not in minari.supported_dataset_versions:
                raise BadFile(file, f"its version {version!r} is unknown to minari {minari.__version__}")
            data_format = metadata["data_format"]
            if data_format not in ("hdf5", "arrow", "parquet"):
                raise BadFile(file, f"its data_format {data_format!r} is unknown; it must be hdf5, arrow or parquet")
            self.format = f"Minari {data_format}"
            self.observation_space = read_space(file, metadata, "observation_space", env)
            self.action_space = read_space(file, metadata, "action_space", env)
            total_episodes = check_count(file, "total_episodes", metadata["total_episodes"])
            total_steps = check_count(file, "total_steps", metadata["total_steps"])
            self._notes = Notes.from_json(file, metadata[NOTES]) if NOTES in metadata else None
        # In the other formats, each episode has a folder of its own.
        self._hdf5_file = require_file(self._data_path("main_data.hdf5")) if data_format == "hdf5" else None
        self.metadata = {name: value for name, value in metadata.items() if name not in ABOUT_FILES}
        self.tasks = self._notes.tasks if self._notes else {}
        is_jpeg = metadata.get("jpeg_encoding")
        self._storage = None
        if self._hdf5_file is None:
            self._storage = _open_storage(data_format, file.parent, self, is_jpeg is not False)
        self._may_be_raw = is_jpeg is None  # Early versions of minari store images raw or as JPEG, and do not say.

        try:
            self._lengths: dict[int, int] = {}
            numbers = (
                range(total_episodes) if episodes is None else self._checked_episodes(episodes, range(total_episodes))
            )
            for start in range(0, len(numbers), _LENGTHS_AT_ONCE):
                self._lengths |= self._read_lengths(numbers[start : start + _LENGTHS_AT_ONCE])
            stored_steps = sum(self._lengths.values())
            if len(self._lengths) == total_episodes and stored_steps != total_steps:
                raise BadFile(
                    file, f"it counts {total_steps} steps, but its {total_episodes} episodes have {stored_steps}"
                )
            self._choose_episodes(numbers, self._lengths)
            self._keys: set[Key] = set()
            if self.episodes:
                present = list(self._read_all_keys(self.episodes[0]))
                rename = as_keys(rename, {key: _name_in_file(key) for key in present}, "/")
                self._keys = self._choose_renamed(keys, rename, present)
        finally:
            self._close_files()

    def _hdf5(self) -> Hdf5File:
        if self._open_file is None:
            assert self._hdf5_file is not None
            self._open_file = Hdf5File(self._hdf5_file, "minari")
        return self._open_file

    @signals_deferred()
    def _close_files(self) -> None:
        file, self._open_file = self._open_file, None
        if file is not None:
            file.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open_file": None}

    def _data_path(self, name: str) -> Path:
        return self._folder / f"{self._data_dir}/{name}"

    @signals_deferred()
    def _read_lengths(self, numbers: Sequence[int]) -> dict[int, int]:
        lengths = {}
        if self._hdf5_file is not None:
            file = self._hdf5_file
            with reading(file):
                hdf5 = self._hdf5()
                for number in numbers:
                    steps = hdf5.attribute(hdf5.member(hdf5.root, f"episode_{number}"), "total_steps")
                    lengths[number] = check_count(file, "total_steps", int(steps))
        else:
            for number in numbers:
                file = self._data_path(f"{number}/metadata.json")
                with reading(file):
                    lengths[number] = check_count(file, "total_steps", read_json(file)["total_steps"])
        return lengths

    def _check_episode_file(self, number: int) -> Path:
        """Checks that an episode's files are there, and returns the path of the last."""
        if self._hdf5_file is not None:
            return self._hdf5_file
        listed = sorted(os.listdir(self._data_path(str(number))))
        names = [name for name in listed if not name.startswith(("_", ".", "metadata.json"))]
        if not names:
            names = [f"part-0.{self.format.split()[1]}"]  # So that the error names a missing file.
        files = [require_file(self._data_path(f"{number}/{name}")) for name in names]
        return files[-1]

    def _read_hdf5_episode(self, number: int) -> dict[str, Any]:
        """Returns the episode as minari's storage would, which opens the file for each, and takes twice as long."""
        hdf5 = self._hdf5()
        arrays = hdf5.arrays(hdf5.member(hdf5.root, f"episode_{number}"))
        tree = nest({key_of(path): hdf5.read(array) for path, array in arrays.items()})
        return {"infos": None} | tree

    def _read_arrow_episode(self, number: int) -> dict[str, Any]:
        assert self._storage is not None
        try:
            (episode,) = self._storage.get_episodes([number])
        except TypeError:  # That is what minari raises when it takes raw pixels for the bytes of a JPEG.
            if not self._may_be_raw:
                raise
            self._storage, self._may_be_raw = (
                _open_storage(self._storage.FORMAT, self._storage.data_path, self, False),
                False,
            )
            return self._read_arrow_episode(number)
        return dict(episode)

    def _read(self, number: int, start: int) -> Episode:
        leaves = {key: leaf for key, leaf in self._read_all_keys(number).items() if key in self._keys}
        return self._notes.restore_episode(number, leaves) if self._notes else Episode(leaves)

    @signals_deferred()
    def _read_all_keys(self, number: int) -> dict[Key, Any]:
        file = self._check_episode_file(number)
        length = self._lengths[number]
        if self.format == "Minari arrow" and length > MAX_ARROW_STEPS:
            cause = f"it has {length:,} steps, but Minari reads only {MAX_ARROW_STEPS:,} of an episode from arrow"
            raise BadFile(file, f"{cause}; leave it out with episodes=, or record it as hdf5")

        def checked(key: Key, values: Any, shape: tuple[int, ...]) -> np.ndarray:
            array = np.asarray(values)
            if array.shape != shape:
                cause = f"episode {number} has {key!r} in the shape {list(array.shape)}"
                raise BadFile(file, f"{cause}, but the metadata calls for {list(shape)}")
            return array

        def arrays_of(top: str, space: Space[Any], nested_values: Any, rows: int) -> dict[Key, np.ndarray]:
            arrays = {}
            for leaf in space_leaves(top, space):
                if isinstance(leaf.space, spaces.Text):
                    continue
                values = nested_values
                for subscript in leaf.route:
                    is_in_hdf5_tuple = isinstance(values, Mapping) and isinstance(subscript, int)
                    values = values[f"_index_{subscript}" if is_in_hdf5_tuple else subscript]
                if _holds_jpegs(values, leaf.space):
                    values = np.stack([np.asarray(open_image(bytes(cell), "minari")) for cell in values])
                array = checked(leaf.key, values, (rows, *leaf.space.shape))
                arrays[leaf.key] = array.astype(np.int64) if isinstance(leaf.space, spaces.Discrete) else array
            return arrays

        with reading(file):
            episode = self._read_arrow_episode(number) if self._hdf5_file is None else self._read_hdf5_episode(number)
            leaves: dict[Key, Any] = {}
            for key, array in arrays_of("obs", self.observation_space, episode["observations"], length + 1).items():
                leaves |= split_into_transitions(key, array)
            leaves |= arrays_of("action", self.action_space, episode["actions"], length)
            leaves["reward"] = checked("reward", episode["rewards"], (length,)).astype(np.float32)
            leaves["terminated"] = checked("terminated", episode["terminations"], (length,)).astype(np.bool_)
            leaves["truncated"] = checked("truncated", episode["truncations"], (length,)).astype(np.bool_)
            leaves |= _numeric_infos(("info",), episode["infos"] or {}, length)
            return _as_written(leaves, self._notes) if self._notes else leaves


def _as_written(stored: dict[Key, Any], notes: Notes) -> dict[Key, Any]:
    """Gives the arrays of one of our own datasets the keys, dtypes and shapes that they had in the stream."""
    leaves = {}
    for column in notes.columns:
        leaves[column.key] = column.restore(stored[column.name])
        if key_path(column.name)[0] == "obs":
            leaves[next_key(column.key)] = column.restore(stored[next_key(column.name)])
    return leaves


def _open_storage(data_format: str, folder: Path, dataset: Dataset, jpeg: bool) -> Any:
    """Opens minari's storage for a folder. This is the one use of its private storage classes.

    Its public loader calls `gym.make` on whatever the file names, which would run a stranger's code.
    """
    storage_class = import_optional("minari.dataset._storages", "minari").get_minari_storage(data_format)
    return storage_class(folder, dataset.observation_space, dataset.action_space, jpeg_encoding=jpeg)


def _name_in_file(key: Key) -> str:
    top, *rest = key_path(key)
    return "/".join([{"obs": "observations", "action": "actions", "info": "infos"}.get(top, top), *rest])


def _holds_jpegs(values: Any, space: Any) -> bool:
    """Whether the rows of an image space are the bytes of files, which have fewer dimensions than its pixels."""
    return isinstance(values, np.ndarray) and space.dtype == np.uint8 and 0 < values.ndim <= 2 <= len(space.shape)


def _numeric_infos(key: tuple[str, ...], values: Any, length: int) -> dict[Key, np.ndarray]:
    """Returns the infos that have numbers for each step. Of T+1 entries, the first is the reset's, and is dropped."""
    if isinstance(values, np.ndarray) and values.ndim == 1 and len(values) and isinstance(values[0], Mapping):
        values = {name: [entry[name] for entry in values] for name in values[0]}  # Arrow gives a dict for each step.
    if isinstance(values, Mapping):
        leaves: dict[Key, np.ndarray] = {}
        for name, inner in values.items():
            leaves |= _numeric_infos((*key, name), inner, length)
        return leaves
    if isinstance(values, list):
        return _numeric_infos(key, np.array(values), length)
    array = np.asarray(values)
    if array.dtype.kind in "biuf" and array.shape[:1] in ((length,), (length + 1,)):
        return {key: array[-length:]}
    return {}
