"""Entries of envs' info dicts as columns. A key is `("info", name, ...)`, and its default fixes dtype and shape."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from .._layout import Key, path
from .spaces import cast, numbers, stack


def lookup(infos: Any, key: Key, present: Any = True) -> tuple[Any, Any]:
    """The entry or None, and the lanes that have it: a vector env keeps a mask beside each level."""
    for name in path(key)[1:]:
        if not isinstance(infos, Mapping):
            return None, present
        infos, present = infos.get(name), present & infos.get(f"_{name}", True)
    return infos, present


def single_column(key: Key, default: np.ndarray, infos: Sequence[Any]) -> np.ndarray:
    values = [lookup(info, key)[0] for info in infos]
    values = [default if value is None else value for value in values]
    return cast(key, stack(key, values, default.shape), default.dtype)


def with_floats(info: Any, keys: Sequence[Key]) -> Any:
    """A single env's info, with ints under these keys made floats. The env's own dicts are left alone."""
    for key in keys:
        value = lookup(info, key)[0]
        if isinstance(value, int | np.integer | np.ndarray) and np.asarray(value).dtype.kind in "biu":
            info = _replaced(info, path(key)[1:], value * 1.0)
    return info


def _replaced(tree: Mapping[str, Any], route: tuple[str, ...], value: Any) -> dict[str, Any]:
    return {**tree, route[0]: _replaced(tree[route[0]], route[1:], value) if route[1:] else value}


class VectorInfo:
    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self._count, self._has_statistics = env.num_envs, False
        self._kinds: dict[Key, bool] = {}  # Whether each key first came as floats.
        while isinstance(env, VectorWrapper):
            self._has_statistics |= isinstance(env, RecordEpisodeStatistics)
            env = env.env

    def column(self, key: Key, default: np.ndarray, infos: Mapping[str, Any], renewed: np.ndarray | None) -> np.ndarray:
        """Where a lane was `renewed` within the step, the step's own info is in `final_info`."""
        column = np.broadcast_to(default, (self._count, *default.shape)).copy()
        sources: list[Any] = [(infos, np.ones(self._count, np.bool_))]
        if renewed is not None and not (self._has_statistics and key[1] == "episode"):  # That is added outside.
            sources = [(infos, ~renewed), (infos.get("final_info"), renewed)]
        for source, wanted in sources:
            values, present = lookup(source, key, wanted)
            lanes = present.nonzero()[0]
            if values is not None and len(lanes):
                if isinstance(values, np.ndarray) and values.dtype == object:
                    values = stack(key, list(values[lanes]), default.shape)
                else:
                    values = numbers(key, values, column.shape)[lanes]
                    self._check_kind(key, values.dtype.kind == "f")
                column[lanes] = cast(key, values, default.dtype)
        return column

    def entries(self, name: str, infos: Any, renewed: np.ndarray | None, skipped: np.ndarray) -> list[Any]:
        """Each lane's own entry, as its env gave it, or None."""
        sources = [infos.get("final_info") if renewed is not None and renewed[i] else infos for i in range(self._count)]
        return [None if skipped[i] else _of_lane(source or {}, name, i) for i, source in enumerate(sources)]

    def _check_kind(self, key: Key, floats: bool) -> None:
        if self._kinds.setdefault(key, floats) != floats:
            warnings.warn(
                f"{key!r} comes now as ints and now as floats, and a vector env cuts floats down when its first "
                "lane reports an int; make the env always report a float, or pass a list of envs",
                stacklevel=2,
            )


def _of_lane(infos: Mapping[str, Any], name: str, lane: int) -> Any:
    value, present = infos.get(name), infos.get(f"_{name}")
    if value is None or (present is not None and not present[lane]):
        return None
    if isinstance(value, Mapping):
        return {inner: _of_lane(value, inner, lane) for inner in value}
    floats = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return None if floats and np.isnan(value[lane]).all() else value[lane]  # What a None becomes among floats.
