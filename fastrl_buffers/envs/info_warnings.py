"""Warns of the names in `info` and `action_from_info` that the envs never report, such as misspelt ones."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..core.leaves import Key, key_path

Name = tuple[Any, ...]  # The subscripts that lead to an entry of an info.

_ENOUGH_ROWS = 2000  # A name that is missing from this many rows is taken to be wrong.
_LONGEST_EPISODE = 30_000  # After this many steps, no end of an episode is waited for. Atari's limit is 27,000.
_MOST_SHOWN = 30  # Names in a warning.
_AUTORESET_ENTRIES = ("final_info", "final_obs", "final_observation")


def names_in(infos: Iterable[Any]) -> set[Name]:
    """Returns the names at every level of single envs' infos."""
    names: set[Name] = set()
    for info in infos:
        if isinstance(info, Mapping):
            for name, value in info.items():
                names.add((name,))
                if isinstance(value, Mapping):
                    names.update((name, *inner) for inner in names_in([value]))
    return names


def names_in_vector(infos: Any, lanes: np.ndarray | None = None) -> set[Name]:
    """Returns the names at every level of a vector env's info. With a mask of `lanes`, only those that they have."""
    names: set[Name] = set()
    if not isinstance(infos, Mapping):
        return names
    for name, value in infos.items():
        is_mask = isinstance(name, str) and name.startswith("_") and name[1:] in infos
        if is_mask or name in _AUTORESET_ENTRIES:
            continue
        if lanes is None or _any_lane_has(infos.get(f"_{name}"), lanes):
            names.add((name,))
            names.update((name, *inner) for inner in names_in_vector(value, lanes))
    return names


def _any_lane_has(mask: Any, lanes: np.ndarray) -> bool:
    """Whether any of the lanes has the entry to which `mask` belongs. Without a mask, all lanes have it."""
    if isinstance(mask, np.ndarray) and mask.shape == lanes.shape:
        return bool(mask[lanes].any())
    return bool(lanes.any())


class InfoWatch:
    """Warns once of the names that no step's info has had. A backend calls `note_step` while any are `missing`.

    Some names come only with an episode's last step, so the warning waits for an episode to end.
    """

    def __init__(self, keys: Iterable[Key]) -> None:
        self.missing: list[Name] = [key_path(key)[1:] for key in keys]
        self.appeared: set[Name] = set()
        self._rows = 0
        self._steps = 0
        self._ended = False

    def note_step(self, names: set[Name], rows: int, ended: bool) -> None:
        """Counts a step whose info had these names. `ended` says whether an episode ended in it."""
        self.appeared |= names
        self.missing = [name for name in self.missing if name not in self.appeared]
        self._rows += rows
        self._steps += 1
        self._ended |= ended
        if (self._ended and self._rows >= _ENOUGH_ROWS) or self._steps >= _LONGEST_EPISODE:
            self._warn()

    def finish(self) -> None:
        """Warns at the end of the stream, if enough steps were seen to tell."""
        if self._ended or self._rows >= _ENOUGH_ROWS:
            self._warn()

    def _warn(self) -> None:
        missing = self.missing
        self.missing = []
        if missing:
            warnings.warn(
                f"no step's info has had {_listed(missing)} in {self._rows:,} steps, so the rows hold the default "
                f"from `info`, or under `action_from_info` the policy's action. The names that did appear: "
                f"{_listed(self.appeared) or 'none'}. Correct the name, unless the entry is only rare",
                stacklevel=2,
            )


def _listed(names: Iterable[Name]) -> str:
    shown = sorted({repr(name if len(name) > 1 else name[0]) for name in names})
    if len(shown) > _MOST_SHOWN:
        shown[_MOST_SHOWN:] = [f"and {len(shown) - _MOST_SHOWN} more"]
    return ", ".join(shown)
