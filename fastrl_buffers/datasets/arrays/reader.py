"""`read_arrays` reads named arrays of steps, in any of the layouts that `layouts.py` describes."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...core.checks import check_keys
from ...core.files import BadFile, Folder, PathLike, as_path, reading, require_file
from ...core.leaves import Key, keys_under
from ...core.steps import IDS, next_key
from ...system.escaping import errors_escaped
from ..base_reader import Dataset, Episode
from ..renaming import Rename
from ..wrong_format import wrong_format_error
from .columns import Columns, StepArrays, as_column, choose_columns, why_not_rows
from .ends import Jumps, Marks, Run, Spans, require_rows
from .layouts import LAYOUTS, Mark
from .naming import find_groups, name_arrays
from .npz import NpzFile
from .sources import Array, Group, holds_arrays, open_hdf5, tree_of_mapping

MAX_EPISODE_BYTES = 64 << 30
_BYTES_ADDED_TO_A_ROW = 32  # By its ids and flags.
_MOST_METADATA_BYTES = 8000  # In one array that becomes part of a reader's `metadata`.


def read_arrays(
    mapping_or_path: Mapping[Any, Any] | PathLike,
    episodes: Iterable[int] | None = None,
    *,
    layout: str | None = None,
    keys: Iterable[Key] | None = None,
    rename: Rename | None = None,
    env_id: int = -1,
    float_dtype: torch.dtype | None = None,
) -> Dataset:
    """Opens named arrays as a source of steps. Each item is an episode. Nothing is ever unpickled.

    Where there is no `next_obs`, it is built, and never across an episode's end.

    Args:
        mapping_or_path: A mapping of arrays, an `.npz` file or an HDF5 file.
        episodes: The numbers of the episodes to read. By default all.
        layout: How the arrays store episodes, such as "d4rl" or "ogbench". By default their names tell.
        keys: The arrays to read besides actions, rewards and flags. By default all that have a row for each step,
            but for text, which must be named.
        rename: `{its name: our key}`, such as `{"states": "obs", "done": "terminated"}`.
        env_id: The `env_id` of every row.
        float_dtype: The dtype of all floats but the reward. By default they keep their own.
    """
    if layout not in (None, *LAYOUTS):
        raise ValueError(f"layout must be one of {list(LAYOUTS)}, not {layout!r}")
    with errors_escaped():
        if isinstance(mapping_or_path, Mapping):
            path = Path("the mapping")
            tree = tree_of_mapping(path, mapping_or_path)
        else:
            path, tree = as_path("mapping_or_path", mapping_or_path), None
            if path.is_dir():
                raise BadFile(path, "it is a folder; give one .npz or HDF5 file, and join several readers with concat")
            if not holds_arrays(require_file(path, "give an .npz or HDF5 file")):
                raise wrong_format_error(path)
        return ArraysDataset(path, tree, episodes, layout, keys, rename, env_id, float_dtype)


class ArraysDataset(Dataset):
    """The source that `read_arrays` returns. `tree` has the arrays of a mapping, and is None for a file.

    Either each episode is one of the `_groups`, or all lie in the same flat arrays, at their `_spans`.
    """

    _root: Group | None = None  # While the file is open.
    _flat_arrays: StepArrays | None = None  # Likewise.

    def __init__(
        self,
        path: Path,
        tree: Group | None,
        episodes: Iterable[int] | None,
        layout: str | None,
        keys: Iterable[Key] | None,
        rename: Rename | None,
        env_id: int,
        float_dtype: torch.dtype | None,
    ) -> None:
        super().__init__(path, env_id=env_id, float_dtype=float_dtype)
        self._tree, self._folder = tree, Folder(path.parent, path.name, follow_links=True)
        self._wants_all_keys = keys is None
        try:
            self._survey(episodes, layout, None if keys is None else check_keys("keys", keys), rename)
        finally:
            self._fb_close_files()

    def _survey(
        self, episodes: Iterable[int] | None, layout: str | None, keys: list[Key] | None, rename: Rename | None
    ) -> None:
        """Finds the layout, the episodes and the columns. Of a file with groups, the first gives the names."""
        with reading(self.path):
            candidates, self._groups = find_groups(self.path, self._opened(), layout)
            arrays = self._group(min(self._groups, default=0)).arrays()
        self._first_names, self._reads_runs = set(arrays), not self._groups
        self._array_layout, self._names = name_arrays(
            self.path, arrays, candidates, layout is not None, rename, drops=keys is not None
        )
        self.format = self._array_layout.title
        self._action = self._names[keys_under(self._names, "action")[0]]
        wanted = self._choose_keys(keys, self._names)
        with reading(self.path):
            lengths = self._measure_groups() if self._groups else self._find_spans(arrays)
        self._choose_episodes(episodes, lengths)

        longest = max(self.episodes, key=lengths.__getitem__, default=min(self._groups, default=0))
        with reading(self.path):
            if self._groups:  # In a short episode, an array could have a row for each step by chance.
                arrays = self._group(longest).arrays()
            self._columns = self._choose_columns(wanted, arrays, 1 if self._groups else len(lengths), longest, keys)
            self.metadata = self._read_metadata(arrays)
            row_bytes = sum(array.row_bytes for array in self._step_arrays(arrays, longest).columns.values())
        self._fb_row_bytes = row_bytes + _BYTES_ADDED_TO_A_ROW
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

    # Reading

    def _read(self, number: int, start: int) -> Episode:
        return self._read_run(number, 1)

    def _read_run(self, number: int, count: int) -> Episode:
        if self._groups:
            arrays = self._step_arrays(self._group(number).arrays(), number)
            run = Run.of_all(arrays.rows)
        else:
            arrays = self._flat_arrays = self._flat_arrays or self._step_arrays(self._opened().arrays(), number)
            run = self._spans.run(number, count)
        try:
            return Episode(arrays.read(run), last_rows=run.last_rows)
        except MemoryError:
            raise self._too_large(number, "does not fit in memory") from None

    def _too_large(self, number: int, cause: str) -> BadFile:
        return BadFile(self.path, f"its episode {number} {cause}; read fewer of its arrays with keys=")

    def _step_arrays(self, arrays: dict[str, Array], number: int) -> StepArrays:
        """Returns those of the arrays of episode `number` that its steps need."""
        names, cameras, _ = self._columns
        self._require([*names.values(), *self._mark_names()], arrays, number)
        rows, marks = arrays[self._action].rows, self._marks(arrays)
        arrays[self._action].require_written()
        if self._groups:
            self._check_group(arrays, rows, marks)
        columns = {key: as_column(arrays[name], name in cameras, self._array_layout) for key, name in names.items()}
        return StepArrays(self._array_layout, rows, columns, marks, self._jumps(arrays))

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
            open_file = NpzFile if self.path.suffix.lower() == ".npz" else open_hdf5
            self._root = self._tree or open_file(self._folder.unchanged(self.path.name))
        return self._root

    def _fb_close_files(self) -> None:
        root, self._root, self._flat_arrays = self._root, None, None
        if root is not None:
            root.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_root": None, "_flat_arrays": None}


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
