"""`read_arrays` reads named arrays of steps, in any of the layouts that `layouts.py` describes."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core.checks import check_float, check_keys
from ...core.files import BadFile, Folder, PathLike, as_path, reading, require_file
from ...core.leaves import Key, keys_under
from ...core.steps import IDS
from ...system.escaping import errors_escaped
from ..base_reader import Dataset
from ..frames import next_twin
from ..renaming import Rename
from ..resizing import Fit, ImageSize
from ..wrong_format import wrong_format_error
from .cameras import find_cameras
from .columns import Columns, choose_columns
from .ends import Spans
from .episode_folder import EpisodeFolder, is_pattern
from .episodes import ArrayEpisodes
from .layouts import LAYOUTS, Mark
from .naming import find_groups, name_arrays
from .npz import NpzFile
from .sources import Array, Group, holds_arrays, open_hdf5, tree_of_mapping
from .zarr_store import array_markers, open_zarr, zarr_marker

MAX_EPISODE_BYTES = 64 << 30
_LEAST_FPS = 1e-6
_BYTES_ADDED_TO_A_ROW = 32  # By its ids and flags.
_MOST_METADATA_BYTES = 8000  # In one array that becomes part of a reader's `metadata`.


class _Options(NamedTuple):
    """The arguments of `read_arrays` that say how each file is read."""

    layout: str | None
    keys: list[Key] | None
    rename: Rename | None
    image_size: ImageSize | None
    fps: float | None
    task: str | None


def read_arrays(
    mapping_or_path: Mapping[Any, Any] | PathLike,
    episodes: Iterable[int] | None = None,
    *,
    layout: str | None = None,
    keys: Iterable[Key] | None = None,
    rename: Rename | None = None,
    env_id: int = -1,
    float_dtype: torch.dtype | None = None,
    image_size: tuple[int, int] | None = None,
    fit: Fit = "stretch",
    fps: float | None = None,
    task: str | None = None,
) -> Dataset:
    """Opens named arrays as a source of steps. Each item is an episode. Nothing is ever unpickled.

    Where there is no `next_obs`, it is built, and never across an episode's end.

    Args:
        mapping_or_path: A mapping of arrays, an `.npz` file, an HDF5 file or a zarr store. Or a folder, or a pattern
            such as "aloha/episode_*.hdf5", with a file for each episode.
        episodes: The numbers of the episodes to read. By default all.
        layout: How the arrays store episodes, such as "d4rl" or "ogbench". By default their names tell.
        keys: The arrays to read besides actions, rewards and flags. By default all that have a row for each step,
            but for text, which must be named.
        rename: `{its name: our key}`, such as `{"states": "obs", "done": "terminated"}`.
        env_id: The `env_id` of every row.
        float_dtype: The dtype of all floats but the reward. By default they keep their own.
        image_size: The (height, width) to which all frames are resized.
        fit: How frames of other proportions get that size: "stretch", "pad" with black, or "crop" to the middle.
        fps: The steps in a second, which arrays do not store.
        task: The text of the task, for arrays that have none. Rows then have a `task_index` of 0.
    """
    if layout not in (None, *LAYOUTS):
        raise ValueError(f"layout must be one of {list(LAYOUTS)}, not {layout!r}")
    if not isinstance(task, str | None):
        raise TypeError(f"task must be a text, such as 'pick up the cube', not {task!r}")
    keys = None if keys is None else check_keys("keys", keys)
    fps = None if fps is None else check_float("fps", fps, _LEAST_FPS)
    options = _Options(layout, keys, rename, ImageSize.of(image_size, fit), fps, task)
    with errors_escaped():
        if isinstance(mapping_or_path, Mapping):
            path = Path("the mapping")
            return ArraysDataset(path, options, tree_of_mapping(path, mapping_or_path), episodes, env_id, float_dtype)
        path = as_path("mapping_or_path", mapping_or_path)
        if is_pattern(path) or (path.is_dir() and not zarr_marker(path)):
            return EpisodeFolder(path, partial(ArraysDataset, options=options), episodes, env_id, float_dtype)
        return ArraysDataset(path, options, None, episodes, env_id, float_dtype)


class ArraysDataset(ArrayEpisodes):
    """The source that `read_arrays` returns. It surveys a file, or the `tree` of a mapping's arrays."""

    fields: dict[Key, str]  # The dtype and shape of each column, as text.

    def __init__(
        self,
        path: Path,
        options: _Options,
        tree: Group | None = None,
        episodes: Iterable[int] | None = None,
        env_id: int = -1,
        float_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(path, env_id=env_id, float_dtype=float_dtype)
        marker = None if tree else zarr_marker(path)
        if not (tree or marker or holds_arrays(require_file(path, "give an .npz or HDF5 file, or a zarr store"))):
            raise wrong_format_error(path)
        self._open_file = open_zarr if marker else NpzFile if path.suffix.lower() == ".npz" else open_hdf5
        self._tree, self._marker = tree, (marker or path).absolute()
        self._folder = Folder(self._marker.parent, self._marker.name, follow_links=True)
        self._location = path.absolute()
        self._wants_all_keys, self._gives_task = options.keys is None, options.task is not None
        self.fps, self.tasks = options.fps, {} if options.task is None else {0: options.task}
        try:
            self._survey(episodes, options)
        finally:
            self._fb_close_files()

    def _survey(self, episodes: Iterable[int] | None, options: _Options) -> None:
        """Finds the layout, the episodes and the columns. Of a file with groups, the first gives the names."""
        layout, keys, rename, *_ = options
        with reading(self.path):
            candidates, self._groups = find_groups(self.path, self._opened(), layout)
            arrays = self._group(min(self._groups, default=0)).arrays()
        self._first_names, self._reads_runs = set(arrays), not self._groups
        self._array_layout, self._names = name_arrays(
            self.path, arrays, candidates, layout is not None, rename, drops=keys is not None
        )
        self.format = self._array_layout.title
        self._action = self._names[keys_under(self._names, "action")[0]]
        if self._gives_task and (own := self._names.get("task_index") or self._names.get("task")):
            raise ValueError(f"{self.path} has a {own} of its own; leave task= out, or give that array another name")
        given: dict[Key, Key] = {"task_index": "task_index"} if self._gives_task else {}
        wanted = [key for key in self._choose_keys(keys, self._names | given) if key not in given]
        with reading(self.path):
            lengths = self._measure_groups() if self._groups else self._find_spans(arrays)
        self._choose_episodes(episodes, lengths)

        longest = max(self.episodes, key=lengths.__getitem__, default=min(self._groups, default=0))
        with reading(self.path):
            if self._groups:  # In a short episode, an array could have a row for each step by chance.
                arrays = self._group(longest).arrays()
            self._columns = self._choose_columns(wanted, arrays, 1 if self._groups else len(lengths), longest, keys)
            self.metadata = self._read_metadata(arrays)
            self._find_cameras(arrays, options.image_size)
            columns = self._step_arrays(arrays, longest).columns
        if self._open_file is open_zarr and not self._tree:
            names = [arrays[self._action].name, *(columns[key].name for key in self.cameras)]
            self._array_markers = array_markers(self._location, names)
            self.require_unchanged()
        self.fields = {key: f"{array.dtype}{list(array.shape[1:])}" for key, array in columns.items()}
        self._fb_row_bytes = sum(array.row_bytes for array in columns.values()) + _BYTES_ADDED_TO_A_ROW
        nbytes = lengths.get(longest, 0) * self._fb_row_bytes
        if nbytes > MAX_EPISODE_BYTES:
            raise self._too_large(longest, f"takes {nbytes:,} bytes, past the limit of {MAX_EPISODE_BYTES >> 30} GiB")

    def _measure_groups(self) -> dict[int, int]:
        lengths = {}
        for number in self._groups:
            action = self._group(number).find(self._action)
            if not isinstance(action, Array):
                raise BadFile(self.path, f"its {self._groups[number]} lacks {self._action}; mend or delete that group")
            lengths[number] = action.rows
        return lengths

    def _find_spans(self, arrays: dict[str, Array]) -> dict[int, int]:
        """Notes where the episodes lie in flat arrays, and returns their lengths."""
        arrays[self._action].check()
        rows, marks = arrays[self._action].rows, self._marks(arrays)
        ids = {key: arrays[self._names[key]] for key in IDS if key in self._names}
        has_final_rows = self._array_layout.has_final_rows and not keys_under(self._names, "next_obs")
        self._spans = Spans(marks, ids, self._jumps(arrays), rows, has_final_rows)
        lengths = self._spans.lengths()
        obs = arrays[self._names[keys_under(self._names, "obs")[0]]]
        if any(mark is Mark.CUTS for mark, _ in marks) and obs.rows != rows + len(lengths):
            raise obs.error(
                f"has {obs.rows:,} rows for {rows:,} actions, and not one more in each of the {len(lengths):,} "
                "episodes that 'indices' gives; if that has the rows where episodes stop, pass "
                "rename={'indices': 'episode_ends'}, and if not, rename={'indices': ('info', 'indices')}"
            )
        return lengths

    def _choose_columns(
        self, wanted: list[Key], arrays: dict[str, Array], episodes: int, number: int, keys: list[Key] | None
    ) -> Columns:
        marks = {key: self._array_layout.mark_of(key) for key in wanted}
        names = {key: self._names[key] for key in wanted if marks[key] in (None, Mark.GOES_ON) and key not in IDS}
        self._require(names.values(), arrays, number)
        named = [key for key, name in names.items() if keys and (key in keys or name in keys)]
        columns = choose_columns(names, arrays, arrays[self._action].rows, episodes, named)
        columns.left_out.update({self._names[key]: "is not needed" for key in wanted if marks[key] is Mark.UNUSED})
        return columns

    def _find_cameras(self, arrays: dict[str, Array], size: ImageSize | None) -> None:
        columns = {key: arrays[name] for key, name in self._columns.names.items()}
        self.cameras = find_cameras(columns, self._columns.encoded, self._array_layout.swaps_colours, size)
        steps = arrays[self._action].rows
        self.keys_by_camera = {key: [key, *next_twin(key, columns, columns[key].rows > steps)] for key in self.cameras}

    def _read_metadata(self, arrays: dict[str, Array]) -> dict[str, Any]:
        metadata: dict[str, Any] = {}
        left_out = dict(self._columns.left_out)
        for name in self._names.values():
            array = arrays.get(name) if name.startswith("metadata/") else None
            if array and array.nbytes <= _MOST_METADATA_BYTES and not array.is_pickled:
                metadata[name.removeprefix("metadata/")] = _plain(array.whole())
                left_out.pop(name, None)
        if self._groups:
            folder = next(iter(self._groups.values())).rpartition("/")[0]
            beside = {f"{folder}/{name}".lstrip("/") for name in self._group_named(folder).names()}
            left_out |= dict.fromkeys(sorted(beside - set(self._groups.values())), "is in no episode's group")
        if self._array_layout is LAYOUTS["robomimic"]:
            metadata |= _robomimic_metadata(self._opened(), self._groups)
        return metadata | {"left_out": left_out} if left_out else metadata


def _robomimic_metadata(root: Group, groups: dict[int, str]) -> dict[str, Any]:
    """Returns the env's arguments, and the episodes of each mask."""
    metadata = {}
    data, masks = root.member("data"), root.member("mask")
    if isinstance(data, Group) and (text := _plain(data.attribute("env_args"))) is not None:
        metadata["env_args"] = text
        with suppress(ValueError, TypeError, RecursionError):
            metadata["env_args"] = json.loads(text)
    if isinstance(masks, Group):
        numbers = {group.removeprefix("data/"): number for number, group in groups.items()}
        metadata["mask"] = {
            name: sorted(numbers[demo] for demo in _plain(array.whole().reshape(-1)) if demo in numbers)
            for name, array in masks.arrays().items()
        }
    return metadata


def _plain(value: Any) -> Any:
    """Numbers, text and lists of them."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(entry) for entry in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
