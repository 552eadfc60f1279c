"""`read_arrays` reads flat arrays of steps, and knows the layouts of D4RL, OGBench and robomimic."""

import re
import warnings
from collections.abc import Iterable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...core.files import BadFile, PathLike, as_path, reading, require_file
from ...core.layout import Key, key_of, keys_under
from ...core.steps import FLAGS, IDS, find_jumps, next_key
from ...storage.serials import batches_of
from ...system.escaping import errors_escaped, escaped
from ..base_reader import Dataset, Episode
from ..renaming import Rename, as_keys, renamed
from ..transitions import complete_steps
from ..wrong_format import wrong_format_error
from .sources import Arrays, holds_arrays, open_arrays

_OUR_NAMES = {
    "observations": "obs",
    "next_observations": "next_obs",
    "actions": "action",
    "rewards": "reward",
    "terminals": "terminated",
    "terminations": "terminated",
    "dones": "terminated",
    "timeouts": "truncated",
    "truncations": "truncated",
    "infos": "info",
}
_LIKELY_NAMES = {
    "reward": r"r|rews?",
    "terminated": r"d|done|terminal|is_terminal",
    "truncated": r"time_?outs?|truncation|is_last",
}
_ALL = slice(None)
_ROWS_COMPARED_AT_ONCE = 1024


def read_arrays(
    mapping_or_path: Mapping[Any, Any] | PathLike,
    episodes: Iterable[int] | None = None,
    *,
    keys: Iterable[Key] | None = None,
    rename: Rename | None = None,
    env_id: int = -1,
    float_dtype: torch.dtype | None = None,
) -> Dataset:
    """Opens flat arrays as a source of steps. Each item is an episode. Nothing is ever unpickled.

    Where there is no `next_obs`, it is built, and never across an episode's end.

    Args:
        mapping_or_path: A mapping of arrays, an `.npz` file or an HDF5 file, as D4RL, OGBench and robomimic have them.
        episodes: The numbers of the episodes to read. By default all.
        keys: The arrays to read besides actions, rewards and flags. By default all that have a row for each step.
        rename: `{its name: our key}`, such as `{"states": "obs", "done": "terminated"}`.
        env_id: The `env_id` of every row.
        float_dtype: The dtype of all floats but the reward. By default they keep their own.
    """
    with errors_escaped():
        if isinstance(mapping_or_path, Mapping):
            path, arrays = Path("the mapping"), Arrays(mapping_or_path)
        else:
            path = require_file(as_path("mapping_or_path", mapping_or_path), "give an .npz or HDF5 file")
            if not holds_arrays(path):
                raise wrong_format_error(path)
            with reading(path):
                arrays = open_arrays(path)
        try:
            return ArraysDataset(path, arrays, episodes, keys, rename, env_id, float_dtype)
        finally:
            arrays.close()


class ArraysDataset(Dataset):
    """The source that `read_arrays` returns."""

    def __init__(
        self,
        path: Path,
        arrays: Arrays,
        episodes: Iterable[int] | None,
        keys: Iterable[Key] | None,
        rename: Rename | None,
        env_id: int,
        float_dtype: torch.dtype | None,
    ) -> None:
        super().__init__(path, env_id=env_id, float_dtype=float_dtype)
        self._arrays, self.metadata = arrays, arrays.metadata
        if arrays.demos:
            with reading(path):
                arrays.enter(next(iter(arrays.demos)))
        names = self._name_arrays(rename, drops=keys is not None)
        self._action = names[keys_under(names, "action")[0]]
        self.format = "robomimic" if arrays.demos else "D4RL" if names.get("reward") == "rewards" else "flat arrays"
        is_final_obs_flagged = False  # Whether a flag marks a row that is only an observation.
        has_only_terminals = names.get("terminated") == "terminals" and not {"reward", "truncated"} & set(names)
        if has_only_terminals and not arrays.demos and "terminals" not in (rename or {}):
            self.format, names["truncated"] = "OGBench", names.pop("terminated")
            is_final_obs_flagged = not keys_under(names, "next_obs")
        self._is_final_obs_flagged = is_final_obs_flagged
        self._warn_of_likely_names(names)
        self._names = {key: names[key] for key in self._choose_keys(keys, names)}

        with reading(path):
            self._spans = self._find_demos() if arrays.demos else self._find_episodes(names)
        self._choose_episodes(episodes, {number: len(span) for number, span in self._spans.items()})

    def _name_arrays(self, rename: Rename | None, drops: bool) -> dict[Key, str]:
        """Returns the name of the array for each key. Those without a row for each step are left out."""
        lengths, names = self._arrays.lengths, {}
        for name in lengths:
            top, *rest = name.split("/")
            key = key_of((_OUR_NAMES.get(top, top), *rest))
            names[key_of((top, *rest)) if key in names else key] = name
        names = {new: names[old] for new, old in renamed(names, as_keys(rename, names, "/"), drops).items()}
        for top, usual in (("obs", "observations"), ("action", "actions")):
            if not keys_under(names, top):
                pickled = self.metadata.get("pickled")
                unread = (
                    f" Its {pickled} are pickled objects, which are never loaded; save plain arrays." if pickled else ""
                )
                raise BadFile(
                    self.path,
                    f"it has no array {usual!r}, but only {list(lengths)}; say which that is with "
                    f"rename={{'its name': {top!r}}}.{unread}",
                )
        steps = lengths[names[keys_under(names, "action")[0]]]
        for key, name in list(names.items()):
            is_obs = bool(keys_under([key], "obs"))
            if lengths[name] != steps and not (is_obs and lengths[name] == steps + 1):
                if any(keys_under([key], top) for top in ("obs", "next_obs", "action", "reward", *FLAGS)):
                    raise BadFile(self.path, f"its {name} has {lengths[name]} rows, but there are {steps} actions")
                del names[key]
        return names

    def _warn_of_likely_names(self, names: dict[Key, str]) -> None:
        """Without its reward or a flag, a file would be read with zeros there, or as one long episode."""
        for key, pattern in _LIKELY_NAMES.items():
            for name in names:
                if key not in names and isinstance(name, str) and re.fullmatch(pattern, name, re.IGNORECASE):
                    advice = f"if {name!r} is that, pass rename={{{name!r}: {key!r}}}"
                    warnings.warn(escaped(f"{self.path} has no array for {key!r}; {advice}"), stacklevel=4)

    def _find_demos(self) -> dict[int, range]:
        spans = {}
        for number, group in self._arrays.demos.items():
            self._arrays.enter(number)
            spans[number] = range(self._arrays.lengths.get(self._action, 0))
            if self._action not in self._arrays.lengths:
                raise BadFile(self.path, f"its data/{group} lacks {self._action}")
        return spans

    def _find_episodes(self, names: dict[Key, str]) -> dict[int, range]:
        """Returns the rows of each episode's steps."""
        arrays, steps = self._arrays, self._arrays.lengths[self._action]
        is_end = np.zeros(steps, np.bool_)
        for name in (names[flag] for flag in FLAGS if flag in names):
            flags = arrays.read(name, _ALL)
            if flags.size != steps or not np.isin(flags, (0, 1)).all():
                raise BadFile(self.path, f"its {name} must be one 0 or 1 for each step; rename it if it is no flag")
            is_end |= flags.reshape(steps) != 0
        if self._is_final_obs_flagged and "valids" in names:  # OGBench's compact form also flags each last step.
            is_end = arrays.read("valids", _ALL).reshape(steps) == 0
        for name in (names[key] for key in IDS[:2] if key in names):
            is_end[:-1] |= np.diff(arrays.read(name, _ALL).reshape(steps)) != 0
        first_obs = keys_under(names, "obs")[0]
        if "truncated" not in names and next_key(first_obs) in names:  # Only the observations show a time limit.
            for start, stop in batches_of(0, steps - 1, _ROWS_COMPARED_AT_ONCE):
                following = arrays.read(names[first_obs], slice(start + 1, stop + 1))
                is_end[start:stop] |= find_jumps(arrays.read(names[next_key(first_obs)], slice(start, stop)), following)
        bounds = np.unique([0, *(np.flatnonzero(is_end) + 1), steps]).tolist()
        return {
            number: range(start, stop - self._is_final_obs_flagged)
            for number, (start, stop) in enumerate(pairwise(bounds))
        }

    def _read(self, number: int, start: int) -> Episode:
        arrays, span = self._arrays, self._spans[number]
        if arrays.demos:
            arrays.enter(number)
        steps, leaves = arrays.lengths[self._action], {}
        for key, name in self._names.items():
            if name not in arrays.lengths:
                raise BadFile(self.path, f"its episode {number} lacks {name}; leave that out with keys=")
            has_final_obs = self._is_final_obs_flagged or arrays.lengths[name] > steps == span.stop
            extra = has_final_obs and bool(keys_under([key], "obs"))
            leaves[key] = arrays.read(name, slice(span.start, span.stop + extra))
        has_one_more_obs = (
            not self._is_final_obs_flagged and max(arrays.lengths[name] for name in self._names.values()) > steps
        )
        if arrays.demos and "terminated" in leaves:
            leaves["terminated"][:-1] = 0  # It stays on after a success, while the demo goes on.
        if self._is_final_obs_flagged:
            del leaves["truncated"]
        try:
            leaves = complete_steps(leaves, len(span))
        except ValueError as error:
            raise BadFile(self.path, f"in episode {number}, {error}") from None
        if has_one_more_obs:  # Only the last episode has its final observation.
            leaves.setdefault("final_obs_missing", np.zeros(len(span), np.bool_))
        return Episode(leaves)

    def _close_files(self) -> None:
        self._arrays.close()
