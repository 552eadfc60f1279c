"""Warns of the names in `info` and `action_from_info` that the envs never report, such as misspelt ones."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..core.layout import Key, key_path

Name = tuple[Any, ...]  # The subscripts that lead to an entry of an info.

_ENOUGH_ROWS = 2000
_LONGEST_EPISODE = 30_000  # Steps after which no end is expected any more. Atari's limit is 27,000.
_MOST_SHOWN = 30
_AUTORESET_ENTRIES = ("final_info", "final_obs", "final_observation")


def names_in(infos: Iterable[Any]) -> set[Name]:
    """The names at every level of single envs' infos."""
    names: set[Name] = set()
    for info in infos:
        if isinstance(info, Mapping):
            for name, value in info.items():
                names.add((name,))
                if isinstance(value, Mapping):
                    names.update((name, *inner) for inner in names_in([value]))
    return names


def names_in_vector(infos: Any, lanes: np.ndarray | None = None) -> set[Name]:
    """The names at every level of a vector env's info. With `lanes`, those that its masks give to one of them."""
    names: set[Name] = set()
    if not isinstance(infos, Mapping):
        return names
    for name, value in infos.items():
        is_mask = isinstance(name, str) and name.startswith("_") and name[1:] in infos
        if is_mask or name in _AUTORESET_ENTRIES:
            continue
        if lanes is None or _is_given(infos.get(f"_{name}"), lanes):
            names.add((name,))
            names.update((name, *inner) for inner in names_in_vector(value, lanes))
    return names


def _is_given(mask: Any, lanes: np.ndarray) -> bool:
    """Whether one of the lanes has an entry. Without a mask, all have it."""
    if isinstance(mask, np.ndarray) and mask.shape == lanes.shape:
        return bool(mask[lanes].any())
    return bool(lanes.any())


class InfoWatch:
    """Is told of each step for as long as some names are `missing`, and warns of them once.

    Some names come only with an episode's last step, so it waits for an episode to end.
    """

    def __init__(self, keys: Iterable[Key]) -> None:
        self.missing: list[Name] = [key_path(key)[1:] for key in keys]
        self.appeared: set[Name] = set()
        self._rows = self._steps = 0
        self._ended = False

    def see(self, names: set[Name], rows: int, ended: bool) -> None:
        """Takes note of a step with so many rows, in which an episode may have ended."""
        self.appeared |= names
        self.missing = [name for name in self.missing if name not in self.appeared]
        self._rows += rows
        self._steps += 1
        self._ended |= ended
        if (self._ended and self._rows >= _ENOUGH_ROWS) or self._steps >= _LONGEST_EPISODE:
            self._warn()

    def finish(self) -> None:
        """No more steps will come."""
        if self._ended or self._rows >= _ENOUGH_ROWS:
            self._warn()

    def _warn(self) -> None:
        missing, self.missing = self.missing, []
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
