"""`read_minari` reads Minari datasets, through the minari package."""

import copy
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from gymnasium import Space, spaces

from ...core.checks import check_keys
from ...core.files import (
    BadFile,
    PathLike,
    as_path,
    import_optional,
    reading,
)
from ...core.leaves import Key, key_of, key_path, keys_under
from ...core.spec import is_text_space
from ...core.steps import next_key
from ...system.escaping import errors_escaped
from ...system.interrupts import signals_deferred
from ..base_reader import Dataset, Episode, split_into_transitions
from ..draft import finish_or_undo_write
from ..frames import EpisodeFrames, Frames
from ..renaming import Rename, as_keys, check_rename
from ..round_trip_notes import Notes
from ..text import as_texts, holds_text
from ..wrong_format import wrong_format_error
from .episode_files import MAX_ARROW_STEPS, NOTES, EpisodeFiles, without_jpegs
from .frames import MinariFrames
from .spaces import space_leaves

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
        keys: The observations and infos to keep. By default all, but for the infos that are another program's text.
            "task" is the text of each row's `task_index`.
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
        rename: Rename | None,
        float_dtype: torch.dtype | None,
    ) -> None:
        super().__init__(path, env_id=env_id, float_dtype=float_dtype)
        self._fb_files = files = EpisodeFiles(path, env, follow_links)
        self.format = f"Minari {files.format}"
        self.observation_space, self.action_space = files.observation_space, files.action_space
        self.metadata = {name: value for name, value in files.metadata.items() if name not in ABOUT_FILES}
        self._notes = files.notes
        self.tasks = files.notes.tasks if files.notes else {}
        changes = {"rename": rename, "float_dtype": float_dtype, "keys": keys is not None}
        self._changes = [name for name, is_given in changes.items() if is_given]
        try:
            every = range(files.total_episodes)
            numbers = every if episodes is None else self._checked_episodes(episodes, every)
            lengths: dict[int, int] = {}
            for start in range(0, len(numbers), _LENGTHS_AT_ONCE):
                lengths |= files.lengths(numbers[start : start + _LENGTHS_AT_ONCE])
            if len(lengths) == len(every) and (steps := sum(lengths.values())) != files.total_steps:
                cause = f"it counts {files.total_steps} steps, but its {len(every)} episodes have {steps}"
                raise BadFile(files.file, cause)
            self._choose_episodes(numbers, lengths)
            self._keys: set[Key] = set()
            if self.episodes:
                keys = None if keys is None else check_keys("keys", keys)
                present = self._keys_present({*(keys or ()), *check_rename(rename)})
                rename = as_keys(rename, {key: _name_in_file(key) for key in present}, "/")
                self._keys = self._choose_renamed(keys, rename, present)
        finally:
            files.close()

    def _keys_present(self, named: set[Key]) -> list[Key]:
        """Returns the keys of the first episode. An info that is another program's text counts only if it is named."""
        leaves = self._read_keys(self.episodes[0], lambda key: True)
        text_infos = () if self._notes else [key for key in keys_under(leaves, "info") if holds_text(leaves[key])]
        return [key for key in leaves if key not in text_infos or key in named or _name_in_file(key) in named]

    def changing_arguments(self) -> list[str]:
        """The arguments by which its rows differ from what the dataset stores."""
        return self._changes

    def _fb_close_files(self) -> None:
        self._fb_files.close()

    def _fb_copy(self) -> Self:
        twin = super()._fb_copy()
        twin._fb_files = copy.copy(self._fb_files)
        return twin

    def _read(self, number: int, start: int) -> Episode:
        leaves = self._with_frame_numbers(self._fb_arrays(number))
        return self._notes.restore_episode(number, leaves) if self._notes else Episode(leaves)

    def _fb_arrays(self, number: int) -> dict[Key, Any]:
        """Cameras that are numbered are not read."""
        unread = keys_under(self._fb_numbered, "obs")
        takes_all = "keys" not in self._changes
        leaves = self._read_keys(number, lambda key: key not in unread and (takes_all or self._is_wanted(key)))
        rows = np.arange(self._fb_lengths[number])
        leaves |= dict.fromkeys([*unread, *map(next_key, unread)], rows)
        leaves = {key: leaf for key, leaf in leaves.items() if key in self._keys}
        for key, leaf in () if self._notes else leaves.items():
            if leaf.dtype.kind in "OS":
                leaves[key] = self._texts(number, key, leaf)
        return leaves

    def _fb_new_frames(self) -> Frames:
        return MinariFrames(self) if self.format == "Minari hdf5" else EpisodeFrames(self)

    def _texts(self, number: int, key: Key, values: Any) -> np.ndarray:
        try:
            return as_texts(values)
        except ValueError as error:
            file = self._fb_files.files_of(number)[-1]
            raise BadFile(file, f"in episode {number}, {key!r} {error}; leave it out with keys=") from None

    def _is_wanted(self, stored_key: Key) -> bool:
        """Whether the chosen keys need this array. With our notes, any info may stand for one of them."""
        return stored_key in self._keys or key_path(stored_key)[0] not in (("obs",) if self._notes else ("obs", "info"))

    @signals_deferred()
    def _read_keys(self, number: int, is_wanted: Callable[[Key], bool]) -> dict[Key, Any]:
        file, length = self._fb_files.files_of(number)[-1], self._fb_lengths[number]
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
                if not is_wanted(leaf.key):
                    continue
                values = nested_values
                for subscript in leaf.route:
                    is_in_hdf5_tuple = isinstance(values, Mapping) and isinstance(subscript, int)
                    values = values[f"_index_{subscript}" if is_in_hdf5_tuple else subscript]
                if is_text_space(leaf.space):
                    arrays[leaf.key] = checked(leaf.key, np.asarray(values, object), (rows,))
                    continue
                array = checked(leaf.key, without_jpegs(values, leaf.space), (rows, *leaf.space.shape))
                arrays[leaf.key] = array.astype(np.int64) if isinstance(leaf.space, spaces.Discrete) else array
            return arrays

        with reading(file):
            episode = self._fb_files.arrays(number, lambda path: is_wanted(_key_at(path)))
            leaves: dict[Key, Any] = {}
            for key, array in arrays_of("obs", self.observation_space, episode["observations"], length + 1).items():
                leaves |= split_into_transitions(key, array)
            leaves |= arrays_of("action", self.action_space, episode["actions"], length)
            leaves["reward"] = checked("reward", episode["rewards"], (length,)).astype(np.float32)
            leaves["terminated"] = checked("terminated", episode["terminations"], (length,)).astype(np.bool_)
            leaves["truncated"] = checked("truncated", episode["truncations"], (length,)).astype(np.bool_)
            leaves |= _infos(("info",), episode["infos"] or {}, length)
            return _as_written(leaves, self._notes, is_wanted) if self._notes else leaves


def _as_written(stored: dict[Key, Any], notes: Notes, is_wanted: Callable[[Key], bool]) -> dict[Key, Any]:
    """Gives the arrays of one of our own datasets the keys, dtypes and shapes that they had in the stream."""
    leaves = {}
    for column in (column for column in notes.columns if is_wanted(column.name)):
        names = {column.key: column.name}
        if key_path(column.name)[0] == "obs":
            names[next_key(column.key)] = next_key(column.name)
        for key, name in names.items():
            leaves[key] = column.restore(as_texts(stored[name]) if column.is_text else stored[name])
    return leaves


def _name_in_file(key: Key) -> str:
    top, *rest = key_path(key)
    return "/".join([_GROUP_NAMES.get(top, top), *rest])


def _key_at(path: tuple[str, ...]) -> Key:
    top = next((top for top, name in _GROUP_NAMES.items() if name == path[0]), path[0])
    return key_of((top, *(part.removeprefix("_index_") if top != "info" else part for part in path[1:])))


def _infos(key: tuple[str, ...], values: Any, length: int) -> dict[Key, np.ndarray]:
    """Returns the infos with numbers or text for each step. Of T+1 entries, the reset's is dropped."""
    if isinstance(values, np.ndarray) and values.ndim == 1 and len(values) and isinstance(values[0], Mapping):
        values = {name: [entry[name] for entry in values] for name in values[0]}  # Arrow gives a dict for each step.
    if isinstance(values, Mapping):
        leaves: dict[Key, np.ndarray] = {}
        for name, inner in values.items():
            leaves |= _infos((*key, name), inner, length)
        return leaves
    if isinstance(values, list):
        return _infos(key, np.array(values), length)
    array = np.asarray(values)
    if (array.dtype.kind in "biuf" or holds_text(array)) and array.shape[:1] in ((length,), (length + 1,)):
        return {key: array[-length:]}
    return {}
