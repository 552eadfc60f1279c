"""`read_minari` reads Minari datasets, through the minari package."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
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
from ...core.layout import Key, key_path
from ...core.steps import next_key
from ...system.escaping import errors_escaped
from ...system.interrupts import signals_deferred
from ..base_reader import Dataset, Episode, split_into_transitions
from ..round_trip_notes import Notes
from ..wrong_format import wrong_format_error
from .spaces import read_space, space_leaves

NOTES = "fastrl_buffers"  # The entry for our notes in a dataset's metadata.
MAX_ARROW_STEPS = 32_767  # Arrow cuts a longer episode into batches, of which minari reads only the first.
_LENGTHS_AT_ONCE = 500  # A Ctrl-C waits until this many episodes' lengths have been read.
_MAX_COMPRESSION_RATIO = 1100  # Deflate cannot shrink data by more.


def read_minari(
    path_or_id: PathLike,
    episodes: Iterable[int] | None = None,
    *,
    keys: Iterable[Key] | None = None,
    env_id: int = -1,
    env: Any = None,
    follow_links: bool = False,
) -> Dataset:
    """Opens a Minari dataset in hdf5, arrow or parquet as a source of steps. Each item is an episode.

    Args:
        path_or_id: The dataset's folder, or the id of a dataset in Minari's own folder. Nothing is downloaded.
        episodes: The numbers of the episodes to read. By default all.
        keys: The observations and infos to keep. By default all that are numbers.
        env_id: The `env_id` of every row.
        env: An env that has the dataset's spaces. It is needed only if the dataset does not store them.
        follow_links: Whether to allow symbolic links to outside the dataset's folder.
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
        return MinariDataset(path, episodes, keys, env_id, env, follow_links)


class MinariDataset(Dataset):
    """The source that `read_minari` returns."""

    observation_space: Space[Any]
    action_space: Space[Any]

    def __init__(
        self,
        path: Path,
        episodes: Iterable[int] | None,
        keys: Iterable[Key] | None,
        env_id: int,
        env: Any,
        follow_links: bool,
    ) -> None:
        super().__init__(path, env_id)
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
        self._storage = _open_storage(data_format, file.parent, self, bool(metadata.get("jpeg_encoding", True)))

        self._lengths: dict[int, int] = {}
        for start in range(0, total_episodes, _LENGTHS_AT_ONCE):
            self._lengths |= self._read_lengths(range(start, min(total_episodes, start + _LENGTHS_AT_ONCE)))
        stored_steps = sum(self._lengths.values())
        if stored_steps != total_steps:
            raise BadFile(file, f"it counts {total_steps} steps, but its {total_episodes} episodes have {stored_steps}")

        self._choose_episodes(episodes, self._lengths)
        self.tasks = self._notes.tasks if self._notes else {}
        self._keys: set[Key] = set()
        if self.episodes:
            first_episode = self._read_all_keys(self.episodes[0])
            self._keys = set(self._choose_keys(keys, {key: key for key in first_episode}))

    def _data_path(self, name: str) -> Path:
        return self._folder / f"{self._data_dir}/{name}"

    @signals_deferred()
    def _read_lengths(self, numbers: range) -> dict[int, int]:
        lengths = {}
        if self._hdf5_file is not None:
            file = self._hdf5_file
            with reading(file), import_optional("h5py", "minari").File(file) as root:
                for number in numbers:
                    steps = _hdf5_member(file, root, f"episode_{number}").attrs["total_steps"]
                    lengths[number] = check_count(file, "total_steps", int(steps))
        else:
            for number in numbers:
                file = self._data_path(f"{number}/metadata.json")
                with reading(file):
                    lengths[number] = check_count(file, "total_steps", read_json(file)["total_steps"])
        return lengths

    def _check_episode_file(self, number: int) -> Path:
        """Checks that an episode's file holds what it declares and points at no other file, and returns its path."""
        if self._hdf5_file is not None:
            with reading(self._hdf5_file), import_optional("h5py", "minari").File(self._hdf5_file) as root:
                _check_hdf5(self._hdf5_file, root, f"episode_{number}", visited=set())
            return self._hdf5_file
        listed = sorted(os.listdir(self._data_path(str(number))))
        names = [name for name in listed if not name.startswith(("_", ".", "metadata.json"))]
        if not names:
            names = [f"part-0.{self._storage.FORMAT}"]  # So that the error names a missing file.
        files = [require_file(self._data_path(f"{number}/{name}")) for name in names]
        return files[-1]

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
                    values = values[subscript]
                array = checked(leaf.key, values, (rows, *leaf.space.shape))
                arrays[leaf.key] = array.astype(np.int64) if isinstance(leaf.space, spaces.Discrete) else array
            return arrays

        with reading(file):
            (episode,) = self._storage.get_episodes([number])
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


def _hdf5_member(file: Path, group: Any, name: str) -> Any:
    """Returns `group[name]`, unless that is missing or is a link that may lead out of the file."""
    link = group.get(name, getlink=True)
    if not isinstance(link, import_optional("h5py", "minari").HardLink):
        cause = "is missing, though the metadata counts it" if link is None else "is a link, which may leave the file"
        raise BadFile(file, f"its {name} {cause}")
    return group[name]


def _check_hdf5(file: Path, group: Any, name: str, visited: set[Any]) -> None:
    """Raises if `group[name]`, or anything in it, is a loop, lies in another file, or declares more than it holds."""
    member = _hdf5_member(file, group, name)
    if hasattr(member, "keys"):
        if member.id in visited:
            raise BadFile(file, f"its {member.name} is a link to a group that was read before")
        visited.add(member.id)
        for inner in member:
            _check_hdf5(file, member, inner, visited)
    elif member.external or member.is_virtual:
        raise BadFile(file, f"its {member.name} lies in another file, which may be outside the dataset's folder")
    elif member.nbytes > _MAX_COMPRESSION_RATIO * min(member.id.get_storage_size(), file.stat().st_size):
        raise BadFile(file, f"its {member.name} declares {member.nbytes:,} bytes, which the file does not hold")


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
