"""EpisodeInfo: how EpisodeStats finds an episode's last value of an entry of info, and whether that was ever set."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..core.checks import check_keys
from ..core.dtypes import NUMPY_DTYPES
from ..core.layout import Layout
from ..core.leaves import Key, RaggedField, key_path, keys_under, not_dense_error
from ..core.rows import Rows

OWN_FIELDS = ("return", "length", "env_id", "episode_id", "terminated")  # Those of an episode's dict, before its info.


def check_info_names(name: str, names: Iterable[Key]) -> tuple[Key, ...]:
    return tuple(check_keys(name, names)) if names else ()


def name_of(key: Key) -> str:
    """Returns an entry's name in an episode's dict: "success", "log/speed", or "info/length" where that is taken."""
    name = "/".join(key_path(key)[1:])
    return f"info/{name}" if name in (*OWN_FIELDS, "agent_id") else name


class EpisodeInfo:
    """Both are sums over an episode's rows, as its return is: of the value where a row has a flag, and of being set.

    For text there is one sum, of the position of the row that has a flag.
    """

    def __init__(self, names: Sequence[Key], layout: Layout) -> None:
        self.keys: list[Key] = []
        for name in names:
            if not (below := keys_under(layout.keys, ("info", *key_path(name)))):
                recorded = [name_of(key) for key in keys_under(layout.keys, "info")]
                raise ValueError(
                    f"EpisodeStats has {name!r} in info, but the rows' info has only {recorded}; have the stepper "
                    "record it, as in info={'success': False}"
                )
            self.keys += below
        self._fields = [layout.fields[key] for key in self.keys]
        for key, field in zip(self.keys, self._fields):
            if isinstance(field, RaggedField) and not field.kind.is_text:
                raise not_dense_error(key, field.kind, "EpisodeStats")
        self.text_keys = [key for key in self.keys if key in layout.ragged_keys]

    def addends(self, rows: Rows, marks: np.ndarray) -> np.ndarray:
        """Returns the float64 columns `[rows, ...]` that are to be summed."""
        is_last = (marks["terminated"] | marks["truncated"])[:, None]
        columns: list[np.ndarray] = []
        for key in self.keys:
            if key in self.text_keys:
                columns.append(is_last * np.arange(rows.count, dtype=np.float64)[:, None])
                continue
            values = rows.array(key).reshape(rows.count, -1).astype(np.float64)
            columns += np.where(is_last, values, 0), (values != 0) & ~np.isnan(values)
        return np.hstack(columns)

    def of_episode(self, rows: Rows, sums: np.ndarray) -> dict[str, Any]:
        """The episode has ended among these rows."""
        entries, start = {}, 0
        for key, (dtype, shape) in zip(self.keys, self._fields):
            if key in self.text_keys:
                entries[name_of(key)] = rows[key][int(sums[start])].tolist()
                start += 1
                continue
            stop = start + 2 * math.prod(shape)
            last, times_set = sums[start:stop].reshape(2, *shape)
            last, once = last.astype(NUMPY_DTYPES.get(dtype, np.float32)), times_set > 0
            entries[name_of(key)] = last if shape else last.item()
            entries[f"{name_of(key)}_once"] = once if shape else once.item()
            start = stop
        return entries
