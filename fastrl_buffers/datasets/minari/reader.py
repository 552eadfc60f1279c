"""`read_minari` reads Minari datasets, through the minari package."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces

from ...core.files import (
    BadFile,
    Folder,
    PathLike,
    as_path,
    check_count,
    check_nesting,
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
from ..draft import finish_or_undo_write
from ..hdf5 import Hdf5File
from ..images import open_image
from ..renaming import Rename, as_keys
from ..round_trip_notes import Notes
from ..wrong_format import wrong_format_error
from .spaces import read_space, space_leaves

METADATA = "data/metadata.json"
MAIN_FILE = "main_data.hdf5"
NOTES = "fastrl_buffers"  # The entry for our notes in a dataset's metadata.
MAX_ARROW_STEPS = 32_767  # Arrow cuts a longer episode into batches, of which minari reads only the first.
_LENGTHS_AT_ONCE = 500  # A Ctrl-C waits until this many episodes' lengths have been read.
_GROUP_NAMES = {"obs": "observations", "action": "actions", "info": "infos"}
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
        finish_or_undo_write(path)
        return MinariDataset(path, episodes, keys, env_id, env, follow_links, rename, float_dtype)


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


class Stored(NamedTuple):
    """How a dataset lies on the disk."""

    root: Path | None  # The folder that holds `data/`. It is None if that folder has been given another name.
    follows_links: bool
    form: tuple[str, bool | None]  # The data format, and whether images are JPEG. Early versions do not say.
    total_episodes: int
    notes: Notes | None


class MinariDataset(Dataset):
    """The source that `read_minari` returns."""

    observation_space: Space[Any]
    action_space: Space[Any]
    _open_file: Hdf5File | None = None
    _changes: Sequence[str] = ()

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
        metadata = check_nesting(file, read_json(file))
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
        self._hdf5_file = require_file(self._data_path(MAIN_FILE)) if data_format == "hdf5" else None
        self.metadata = {name: value for name, value in metadata.items() if name not in ABOUT_FILES}
        self.tasks = self._notes.tasks if self._notes else {}
        is_jpeg = metadata.get("jpeg_encoding")
        data_folder = file.parent.resolve() if self._data_dir == "." else file.parent
        root = data_folder.parent if data_folder.name == "data" else None
        self._fb_stored = Stored(root, follow_links, (data_format, is_jpeg), total_episodes, self._notes)
        changes = {"rename": rename, "float_dtype": float_dtype, "keys": keys is not None}
        self._changes = [name for name, is_given in changes.items() if is_given]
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
                present = list(self._read_keys(self.episodes[0], lambda key: True))
                rename = as_keys(rename, {key: _name_in_file(key) for key in present}, "/")
                self._keys = self._choose_renamed(keys, rename, present)
        finally:
            self._close_files()

    def _fb_changes(self) -> list[str]:
        """The arguments by which its rows differ from what the dataset stores."""
        return list(self._changes)

    def _fb_hdf5(self) -> Hdf5File:
        if self._open_file is None:
            self._open_file = Hdf5File(self._folder.unchanged(f"{self._data_dir}/{MAIN_FILE}"), "minari")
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
                hdf5 = self._fb_hdf5()
                for number in numbers:
                    steps = hdf5.attribute(hdf5.member(hdf5.root, f"episode_{number}"), "total_steps")
                    lengths[number] = check_count(file, "total_steps", int(steps))
        else:
            for number in numbers:
                file = self._data_path(f"{number}/metadata.json")
                with reading(file):
                    lengths[number] = check_count(file, "total_steps", read_json(file)["total_steps"])
                self._folder.unchanged(f"{self._data_dir}/{number}/metadata.json")
        return lengths

    def _fb_episode_files(self, number: int) -> list[Path]:
        """Returns the files that hold an episode's steps, and checks that they are there."""
        if self._hdf5_file is not None:
            return [self._hdf5_file]
        folder = self._folder.unchanged(f"{self._data_dir}/{number}/metadata.json").parent
        names = [name for name in sorted(os.listdir(folder)) if not name.startswith(("_", ".", "metadata.json"))]
        if not names:
            names = [f"part-0.{self.format.split()[1]}"]  # So that the error names a missing file.
        return [require_file(self._data_path(f"{number}/{name}")) for name in names]

    @signals_deferred()
    def _fb_episode_details(self, number: int) -> dict[str, Any]:
        """What Minari calls an episode's metadata, such as its `seed`, as plain values."""
        if self._hdf5_file is None:
            file = self._data_path(f"{number}/metadata.json")
            return dict(check_nesting(file, read_json(file)))
        with reading(self._hdf5_file):
            hdf5, h5py = self._fb_hdf5(), import_optional("h5py", "minari")
            attributes = h5py.Group(hdf5.member(hdf5.root, f"episode_{number}")).attrs.items()
            return nest({key_of(name.split("/")): np.asarray(value).tolist() for name, value in attributes})

    @signals_deferred()
    def _fb_episode_as_stored(self, number: int) -> dict[str, Any]:
        """All of an episode's arrays, text included, nested as minari takes them."""
        with reading(self._fb_episode_files(number)[-1]):
            if self._hdf5_file is None:
                return {name: value for name, value in self._read_arrow_episode(number).items() if name != "id"}
            episode = self._read_hdf5_episode(number, lambda key: True)
            episode["observations"] = _as_minari_gives(episode["observations"], self.observation_space)
            return episode | {"actions": _as_minari_gives(episode["actions"], self.action_space)}

    def _read_hdf5_episode(self, number: int, is_wanted: Callable[[Key], bool]) -> dict[str, Any]:
        """Returns the episode as minari's storage would, which opens the file for each, and takes twice as long."""
        hdf5 = self._fb_hdf5()
        arrays = hdf5.arrays(hdf5.member(hdf5.root, f"episode_{number}"))
        tree = nest({key_of(path): hdf5.read(array) for path, array in arrays.items() if is_wanted(_key_at(path))})
        return {"observations": None, "infos": None} | tree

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
        leaves = self._read_keys(number, self._is_wanted if "keys" in self._changes else lambda key: True)
        leaves = {key: leaf for key, leaf in leaves.items() if key in self._keys}
        return self._notes.restore_episode(number, leaves) if self._notes else Episode(leaves)

    def _is_wanted(self, stored_key: Key) -> bool:
        """Whether the chosen keys need this array. With our notes, any info may stand for one of them."""
        return stored_key in self._keys or key_path(stored_key)[0] not in (("obs",) if self._notes else ("obs", "info"))

    @signals_deferred()
    def _read_keys(self, number: int, is_wanted: Callable[[Key], bool]) -> dict[Key, Any]:
        file = self._fb_episode_files(number)[-1]
        length = self._lengths[number]
        if self.format == "Minari arrow" and length > MAX_ARROW_STEPS:
            cause = f"it has {length:,} steps, but Minari reads only {MAX_ARROW_STEPS:,} of an episode from arrow"
            raise BadFile(file, f"{cause}; leave it out with episodes=, or record it as hdf5")

        def checked(key: Key, values: Any, shape: tuple[int, ...]) -> np.ndarray:
            array = np.asarray(values)
            if len(shape) == 1 and array.shape == (*shape, 1):  # Minari's own tutorial stores rewards and flags so.
                return array[:, 0]
            if array.shape != shape:
                cause = f"episode {number} has {key!r} in the shape {list(array.shape)}"
                raise BadFile(file, f"{cause}, but the metadata calls for {list(shape)}")
            return array

        def arrays_of(top: str, space: Space[Any], nested_values: Any, rows: int) -> dict[Key, np.ndarray]:
            arrays = {}
            for leaf in space_leaves(top, space):
                if isinstance(leaf.space, spaces.Text) or not is_wanted(leaf.key):
                    continue
                values = nested_values
                for subscript in leaf.route:
                    is_in_hdf5_tuple = isinstance(values, Mapping) and isinstance(subscript, int)
                    values = values[f"_index_{subscript}" if is_in_hdf5_tuple else subscript]
                array = checked(leaf.key, _without_jpegs(values, leaf.space), (rows, *leaf.space.shape))
                arrays[leaf.key] = array.astype(np.int64) if isinstance(leaf.space, spaces.Discrete) else array
            return arrays

        with reading(file):
            is_hdf5 = self._hdf5_file is not None
            episode = self._read_hdf5_episode(number, is_wanted) if is_hdf5 else self._read_arrow_episode(number)
            leaves: dict[Key, Any] = {}
            for key, array in arrays_of("obs", self.observation_space, episode["observations"], length + 1).items():
                leaves |= split_into_transitions(key, array)
            leaves |= arrays_of("action", self.action_space, episode["actions"], length)
            leaves["reward"] = checked("reward", episode["rewards"], (length,)).astype(np.float32)
            leaves["terminated"] = checked("terminated", episode["terminations"], (length,)).astype(np.bool_)
            leaves["truncated"] = checked("truncated", episode["truncations"], (length,)).astype(np.bool_)
            leaves |= _numeric_infos(("info",), episode["infos"] or {}, length)
            return _as_written(leaves, self._notes, is_wanted) if self._notes else leaves


def _as_written(stored: dict[Key, Any], notes: Notes, is_wanted: Callable[[Key], bool]) -> dict[Key, Any]:
    """Gives the arrays of one of our own datasets the keys, dtypes and shapes that they had in the stream."""
    leaves = {}
    for column in (column for column in notes.columns if is_wanted(column.name)):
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
    return "/".join([_GROUP_NAMES.get(top, top), *rest])


def _key_at(path: tuple[str, ...]) -> Key:
    top = next((top for top, name in _GROUP_NAMES.items() if name == path[0]), path[0])
    return key_of((top, *(part.removeprefix("_index_") if top != "info" else part for part in path[1:])))


def _without_jpegs(values: Any, space: Any) -> Any:
    """Decodes an image space's rows if they are the bytes of files, which have fewer dimensions than its pixels."""
    if isinstance(values, np.ndarray) and space.dtype == np.uint8 and 0 < values.ndim <= 2 <= len(space.shape):
        return np.stack([np.asarray(open_image(bytes(cell), "minari")) for cell in values])
    return values


def _as_minari_gives(stored: Any, space: Any) -> Any:
    """Turns what HDF5 holds of a space into dicts and tuples of arrays, and lists of text."""
    if isinstance(space, spaces.Dict):
        return {name: _as_minari_gives(stored[name], inner) for name, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_as_minari_gives(stored[f"_index_{i}"], inner) for i, inner in enumerate(space))
    return [text.decode() for text in stored] if isinstance(space, spaces.Text) else _without_jpegs(stored, space)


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
