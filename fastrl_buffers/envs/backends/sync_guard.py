"""SyncGuard: keeps a SyncVectorEnv from losing its envs' final observations and entries of their infos."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ...core.leaves import Key, key_path
from ..info import lookup
from ..info_warnings import InfoWatch
from ..row_schema import RowSchema


class SyncGuard(gym.Wrapper[Any, Any, Any, Any]):
    """Wraps one env of a SyncVectorEnv for the length of a step or a reset, and saves what that call would lose.

    A SyncVectorEnv keeps no copy of a final observation, which the env's reset may overwrite. It also stores each
    entry of info in the dtype of the first env to report it. So one env's int cuts the others' floats down, a bool
    does that to their ints, and a None becomes NaN or an error.
    """

    def __init__(self, env: gym.Env[Any, Any], schema: RowSchema, info_watch: InfoWatch) -> None:
        super().__init__(env)
        self._floats = [key for key, default in schema.info_defaults.items() if default.dtype.kind == "f"]
        self._ints = [key for key, default in schema.info_defaults.items() if default.dtype.kind in "iu"]
        name = schema.options.action_from_info
        if name:
            self._floats += [("info", name, *leaf.route) for leaf in schema.actions.leaves if leaf.dtype.kind == "f"]
        self._routes = [key_path(key)[1:] for key in schema.info_keys()]
        self._info_watch = info_watch

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        return obs, self._repaired(info)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            obs = copy.deepcopy(obs)
        return obs, reward, terminated, truncated, self._repaired(info)

    def _repaired(self, info: Any) -> Any:
        """Returns the info with each recorded entry in its column's kind of number, or left out if it is None."""
        for route in self._routes:
            stripped = _without_none(info, route)
            if stripped is not info:
                self._info_watch.appeared.add(route)  # The env knows the name, so it is not misspelt.
                info = stripped
        if self._floats:
            info = _widened(info, self._floats, float)
        if self._ints:
            info = _widened(info, self._ints, int)
        return info


def _without_none(info: Any, route: tuple[str, ...]) -> Any:
    """Returns a copy of the info without the None that lies on this route, or the info itself if there is none."""
    if not route or not isinstance(info, dict) or route[0] not in info:
        return info
    value = info[route[0]]
    if value is None:
        return {name: entry for name, entry in info.items() if name != route[0]}
    inner = _without_none(value, route[1:])
    return info if inner is value else {**info, route[0]: inner}


def _widened(info: Any, keys: Sequence[Key], number_type: type) -> Any:
    """Returns the info with narrower numbers under these keys made floats or ints. The env's own dicts stay as is."""
    narrower = "biu" if number_type is float else "b"
    for key in keys:
        value, _ = lookup(info, key)
        if isinstance(value, int | np.integer | np.bool_ | np.ndarray) and np.asarray(value).dtype.kind in narrower:
            info = _replaced(info, key_path(key)[1:], value * number_type(1))
    return info


def _replaced(info: Mapping[str, Any], route: tuple[str, ...], value: Any) -> dict[str, Any]:
    """Returns a copy of the info with this value at the end of the route."""
    name, rest = route[0], route[1:]
    return {**info, name: _replaced(info[name], rest, value) if rest else value}
