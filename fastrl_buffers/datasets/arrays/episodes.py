"""Reads the episodes of one file of arrays, once `reader.py` has found out where they lie."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from ...core.files import BadFile, Folder, reading
from ...core.leaves import Key, keys_under
from ...core.steps import next_key
from ..base_reader import Dataset, Episode
from ..frames import frame_numbers
from .cameras import Camera, Images, RowNumbers
from .columns import Columns, StepArrays, Texts, why_not_rows
from .ends import Jumps, Marks, Run, Spans, require_rows
from .frames import ArrayFrames
from .layouts import ArrayLayout, Mark
from .npz import NpzFile
from .sources import Array, Group


class ArrayEpisodes(Dataset):
    """Either each episode is one of the `_groups`, or all lie in the same flat arrays, at their `_spans`.

    Its subclass surveys the file, and sets the attributes that have no value here.
    """

    cameras: dict[Key, Camera]
    keys_by_camera: dict[Key, list[Key]]
    _tree: Group | None  # The arrays of a mapping.
    _location: Path
    _open_file: Callable[[Path], Group]
    _folder: Folder
    _marker: Path  # The file that changes if the dataset is replaced.
    _array_markers: Sequence[str] = ()  # In a zarr store, one array can be replaced without the others.
    _array_layout: ArrayLayout
    _groups: dict[int, str]
    _spans: Spans
    _names: dict[Key, str]  # Of the array for each key.
    _first_names: set[str]  # Of all arrays of the first episode.
    _action: str  # The name of an array that has a row for each step.
    _columns: Columns
    _wants_all_keys: bool
    _gives_task: bool
    _root: Group | None = None  # While the file is open.
    _flat_arrays: StepArrays | None = None  # Likewise.

    def _read(self, number: int, start: int) -> Episode:
        return self._read_run(number, 1)

    def _read_run(self, number: int, count: int) -> Episode:
        return self.read_together(number, count, self._position.episode)

    @property
    def can_be_read_together(self) -> bool:
        """Whether one call of `read_together` can take all episodes."""
        return len(self.episodes) == 1 or (
            not self._groups and self.episodes[-1] - self.episodes[0] < len(self.episodes)
        )

    def read_together(self, number: int, count: int, episode_index: int) -> Episode:
        """Reads `count` episodes from that number on. `episode_index` is what `frame_numbers` is given for them."""
        if self._groups:
            arrays = self._step_arrays(self._group(number).arrays(), number)
            run = Run.of_all(arrays.rows)
        else:
            arrays = self._flat_arrays = self._flat_arrays or self._step_arrays(self._opened().arrays(), number)
            run = self._spans.run(number, count)
        try:
            with reading(self.path, passing=(MemoryError,)):
                leaves = arrays.read(run)
        except MemoryError:
            raise self._too_large(number, "does not fit in memory") from None
        for camera in self._fb_numbered:
            leaves |= {key: frame_numbers(episode_index, leaves[key]) for key in self.keys_by_camera[camera]}
        if self._gives_task:
            leaves["task_index"] = np.zeros(run.length, np.int64)
        return Episode(leaves, last_rows=run.last_rows)

    def _too_large(self, number: int, cause: str) -> BadFile:
        return BadFile(self.path, f"its episode {number} {cause}; read fewer of its arrays with keys=")

    def _step_arrays(self, arrays: dict[str, Array], number: int) -> StepArrays:
        """Returns those of the arrays of episode `number` that its steps need."""
        names = self._columns.names
        self._require([*names.values(), *self._mark_names()], arrays, number)
        rows, marks = arrays[self._action].rows, self._marks(arrays)
        arrays[self._action].require_written()
        if self._groups:
            self._check_group(arrays, rows, marks)
        columns = {key: self._as_column(key, arrays[name]) for key, name in names.items()}
        return StepArrays(self._array_layout, rows, columns, marks, self._jumps(arrays))

    def _as_column(self, key: Key, array: Array) -> Array:
        """Returns an array that gives the rows decoded."""
        if key not in self.cameras:
            return array if array.holds_numbers or array.is_ragged else Texts(array)
        array.require_written()
        if key in self._fb_numbered:
            return RowNumbers(array)
        return Images(array, self.cameras[key]) if self.cameras[key].changes_rows and array.rows else array

    def _require(self, names: Iterable[str], arrays: dict[str, Array], number: int) -> None:
        for name in names:
            if name not in arrays:
                remedy = "leave the episode out with episodes=, or an array that steps can do without with keys="
                raise BadFile(self.path, f"its episode {number} lacks {name}; {remedy}")

    def _check_group(self, arrays: dict[str, Array], rows: int, marks: Marks) -> None:
        """Raises unless a group's arrays are like those of the others."""
        require_rows([array for _, array in marks], rows)
        for key, name in self._columns.names.items():
            if cause := why_not_rows(key, arrays[name], self._columns.names, rows, 1):
                raise arrays[name].error(f"{cause}; leave that episode out with episodes=")
        for name in arrays.keys() - self._first_names if self._wants_all_keys else ():
            if arrays[name].holds_numbers and arrays[name].rows >= rows:
                raise arrays[name].error("is not in the first episode; choose arrays that all have with keys=")

    def _mark_names(self) -> dict[str, Mark]:
        marks = {name: self._array_layout.mark_of(key) for key, name in self._names.items()}
        return {name: mark for name, mark in marks.items() if mark is not None and mark is not Mark.UNUSED}

    def _marks(self, arrays: dict[str, Array]) -> Marks:
        return [(mark, arrays[name]) for name, mark in self._mark_names().items()]

    def _jumps(self, arrays: dict[str, Array]) -> Jumps | None:
        """Jumps are looked for in the vectors among the observations, or else in the first image."""
        if self._array_layout.declares_ends and not self._array_layout.may_jump:
            return None
        pairs = []
        for key in keys_under(self._names, "obs"):
            if next_key(key) in self._names:
                obs, next_obs = arrays[self._names[key]], arrays[self._names[next_key(key)]]
                is_sound = obs.shape == next_obs.shape and obs.rows == arrays[self._action].rows and obs.row_bytes
                if is_sound and obs.holds_numbers and next_obs.holds_numbers:
                    pairs.append((obs, next_obs))
        return Jumps([pair for pair in pairs if len(pair[0].shape) <= 2] or pairs[:1]) if pairs else None

    def _group(self, number: int) -> Group:
        """Returns the group that holds an episode's arrays."""
        return self._group_named(self._groups[number] if self._groups else "")

    def _group_named(self, name: str) -> Group:
        group = self._opened().find(name)
        if not isinstance(group, Group):
            raise BadFile(self.path, f"its {name} is no group of arrays; mend or delete it")
        return group

    def _opened(self) -> Group:
        if self._root is None:
            self.require_unchanged()
            self._root = self._tree or self._open_file(self._location)
        return self._root

    def _fb_close_files(self) -> None:
        root, self._root, self._flat_arrays = self._root, None, None
        if root is not None:
            root.close()

    # For `as_buffer`

    def _fb_new_frames(self) -> ArrayFrames:
        return ArrayFrames(self)

    def reader_of(self, number: int) -> Self:
        return self

    def name_of(self, key: Key, number: int) -> str:
        """Returns the whole name of the array that has this episode's rows of a key."""
        return f"{self._groups[number]}/{self._names[key]}" if self._groups else self._names[key]

    def array(self, name: str) -> Array:
        array = self._opened().find(name)
        if not isinstance(array, Array):
            raise BadFile(self.path, f"its {name} is missing; open the dataset anew")
        return array

    def require_unchanged(self) -> None:
        if self._tree is None:
            for name in (self._marker.name, *self._array_markers):
                self._folder.unchanged(name)

    @property
    def may_stay_open(self) -> bool:
        """Whether a fork can use the open file. HDF5 and zip files have state that it would share with its parent."""
        return self._open_file is NpzFile or not self._location.is_file()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_root": None, "_flat_arrays": None}
