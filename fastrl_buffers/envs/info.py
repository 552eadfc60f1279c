"""Entries of envs' info dicts as columns. A key is `("info", name, ...)`, and its default fixes dtype and shape."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from ..core.layout import Key, key_path
from .info_warnings import Name, names_in_vector
from .spaces import cast, numbers, stack


def lookup(infos: Any, key: Key, present: Any = True) -> tuple[Any, Any]:
    """The entry or None, and the lanes that have it: a vector env keeps a mask beside each level."""
    for name in key_path(key)[1:]:
        if not isinstance(infos, Mapping):
            return None, present
        infos, present = infos.get(name), present & infos.get(f"_{name}", True)
    return infos, present


def single_column(key: Key, default: np.ndarray, infos: Sequence[Any]) -> np.ndarray:
    values = [lookup(info, key)[0] for info in infos]
    values = [default if value is None else value for value in values]
    return cast(key, stack(key, values, default.shape), default.dtype)


def widened(info: Any, keys: Sequence[Key], kind: type) -> Any:
    """A single env's info, with narrower numbers under these keys made floats or ints. Its own dicts are left alone."""
    narrower = "biu" if kind is float else "b"
    for key in keys:
        value = lookup(info, key)[0]
        if isinstance(value, int | np.integer | np.bool_ | np.ndarray) and np.asarray(value).dtype.kind in narrower:
            info = _replaced(info, key_path(key)[1:], value * kind(1))
    return info


def _replaced(tree: Mapping[str, Any], route: tuple[str, ...], value: Any) -> dict[str, Any]:
    return {**tree, route[0]: _replaced(tree[route[0]], route[1:], value) if route[1:] else value}


def without_none(info: Any, route: tuple[str, ...]) -> Any:
    """A copy of a single env's info without the None that lies on this route, or the info itself if none does."""
    if not route or not isinstance(info, dict) or route[0] not in info:
        return info
    value = info[route[0]]
    if value is None:
        return {name: entry for name, entry in info.items() if name != route[0]}
    inner = without_none(value, route[1:])
    return info if inner is value else {**info, route[0]: inner}


def _final_info_has_all_lanes(infos: Mapping[str, Any]) -> bool:
    """Whether it is ManiSkill's, whose `final_info` is the step's whole info, and whose outer info is the reset's.

    Its mark is an outer mask for `elapsed_steps`, which says who has finished, and none in `final_info`.
    """
    final = infos.get("final_info")
    if "_elapsed_steps" not in infos or not isinstance(final, Mapping):
        return False
    return "elapsed_steps" in final and "_elapsed_steps" not in final


class VectorInfo:
    """Finds each lane's own entries in a vector env's info. `renewed` marks the lanes reset within the step."""

    guarded = False  # Whether the envs' infos are mended before gymnasium merges them.
    _merged = False  # Whether gymnasium merges the infos of single envs.
    _complete = False  # Whether `final_info` is sure to hold all that a last step reported.
    _settled: frozenset[Key] = frozenset()  # The keys that `final_info` has had, or whose loss has been reported.
    _warned: frozenset[str] = frozenset()

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self._count, self._has_statistics = env.num_envs, False
        self._kinds: dict[Key, bool] = {}  # Whether each key first came as floats.
        self._merged = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self._complete = self._merged and env is env.unwrapped
        while isinstance(env, VectorWrapper):
            self._has_statistics |= isinstance(env, RecordEpisodeStatistics)
            env = env.env

    def _is_added_outside(self, key: Key) -> bool:
        return self._has_statistics and key[1] == "episode"

    def sources(self, key: Key, infos: Any, renewed: Any, every_lane: Any) -> list[tuple[Any, Any]]:
        """The infos that may hold the step's own entry, each with the lanes that it speaks for. The last one wins."""
        if renewed is None or self._is_added_outside(key):
            return [(infos, every_lane)]
        final_lanes = every_lane if _final_info_has_all_lanes(infos) else renewed
        return [(infos, ~renewed), (infos.get("final_info"), final_lanes)]

    def may_lose(self, key: Key, infos: Any) -> bool:
        """Whether only the outer info has the entry. In a renewed lane, that one may be the reset's."""
        if self._complete or key in self._settled or self._is_added_outside(key):
            return False
        if lookup(infos.get("final_info"), key)[0] is not None:
            self._settled |= {key}
            return False
        return lookup(infos, key)[0] is not None

    def report_loss(self, key: Key) -> None:
        self._settled |= {key}
        self._warn_once(
            f"{key!r} is lost on each episode's last row: under SAME_STEP autoreset, the env gives it beside the next "
            "episode's first observation, and not in info['final_info']. That row holds the default, or under "
            "`action_from_info` the policy's action. Use NEXT_STEP autoreset, or put the entry in final_info"
        )

    def _check_loss(self, key: Key, infos: Any, renewed: np.ndarray | None) -> None:
        if renewed is not None and self.may_lose(key, infos) and lookup(infos, key, renewed)[1].any():
            self.report_loss(key)

    def column(self, key: Key, default: np.ndarray, infos: Mapping[str, Any], renewed: np.ndarray | None) -> np.ndarray:
        column = np.broadcast_to(default, (self._count, *default.shape)).copy()
        self._check_loss(key, infos, renewed)
        for source, wanted in self.sources(key, infos, renewed, np.ones(self._count, np.bool_)):
            values, present = lookup(source, key, wanted)
            lanes = present.nonzero()[0]
            if values is not None and len(lanes):
                if isinstance(values, np.ndarray) and values.dtype == object:
                    values = stack(key, [default if each is None else each for each in values[lanes]], default.shape)
                else:
                    values = numbers(key, values, column.shape)[lanes]
                    self._check_kind(key, values.dtype.kind == "f")
                    if self._merged and not self.guarded:
                        self._check_nan(key, values, default)
                column[lanes] = cast(key, values, default.dtype)
        return column

    def entries(self, name: str, infos: Any, renewed: np.ndarray | None, skipped: np.ndarray) -> list[Any]:
        """Each lane's own entry, as its env gave it, or None."""
        self._check_loss(("info", name), infos, renewed)
        entries = [None] * self._count
        for source, wanted in self.sources(("info", name), infos, renewed, ~skipped):
            for lane in (wanted & ~skipped).nonzero()[0].tolist():
                entries[lane] = _of_lane(source or {}, name, lane)
        return entries

    def names(self, infos: Any, renewed: np.ndarray | None, skipped: np.ndarray) -> set[Name]:
        """The names that the steps have reported. gymnasium's masks tell them from those of the resets."""
        if renewed is None:
            return names_in_vector(infos, ~skipped)
        outer_lanes = ~skipped & ~renewed if self._complete else ~skipped
        return names_in_vector(infos, outer_lanes) | names_in_vector(infos.get("final_info"), renewed)

    def _check_kind(self, key: Key, floats: bool) -> None:
        if self._kinds.setdefault(key, floats) != floats:
            self._warn_once(
                f"{key!r} comes now as ints and now as floats, and a vector env cuts floats down when its first "
                "lane reports an int; make the env always report a float, or pass a list of envs"
            )

    def _check_nan(self, key: Key, values: np.ndarray, default: np.ndarray) -> None:
        if values.dtype.kind == "f" and np.isnan(values).any() and not np.isnan(default).all():
            self._warn_once(
                f"{key!r} holds nan, which is also what a vector env makes of a None among floats, so the default "
                "cannot take its place; make the env leave the entry out instead of reporting None, or pass a "
                "list of envs"
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned |= {message}
            warnings.warn(message, stacklevel=3)


def _of_lane(infos: Mapping[str, Any], name: str, lane: int) -> Any:
    value, present = infos.get(name), infos.get(f"_{name}")
    if value is None or (present is not None and not present[lane]):
        return None
    if isinstance(value, Mapping):
        return {inner: _of_lane(value, inner, lane) for inner in value}
    floats = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return None if floats and np.isnan(value[lane]).all() else value[lane]  # What a None becomes among floats.
