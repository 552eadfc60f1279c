"""The bookkeeping that turns the steps of a fixed set of lanes into rows of the step stream."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from tensordict import TensorDictBase
from torch import Tensor

from .._checks import usable_device, whole
from .._layout import NUMPY_DTYPES, Key, as_array, as_tensor, flatten, pack, path
from ..kernels import counters
from ..steps import FLAGS, IDS
from .spaces import SpaceCodec, cast

_OWN_KEYS = frozenset(("obs", "next_obs", "action", "reward", *FLAGS, *IDS))
_REWARD, _FLAG = np.dtype(np.float32), np.dtype(np.bool_)


class Ledger:
    """Each lane's observation, episode and step. A lane is `waiting` from an episode's end until `begin`."""

    def __init__(
        self,
        count: int,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        first_env_id: int,
        info: Mapping[str, Any] | None,
        float_dtype: torch.dtype | None,
        device: torch.device | str | None,
        action_from_info: str | None,
    ) -> None:
        if float_dtype not in (None, torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise TypeError(f"float_dtype must be a torch float dtype or None, not {float_dtype!r}")
        if not isinstance(info, Mapping | None):
            raise TypeError(f"info must map names to their defaults, such as {{'lives': 0}}, not be {info!r}")
        if not isinstance(action_from_info, str | None):
            raise TypeError(f"action_from_info must be the name of an entry of info, not {action_from_info!r}")
        self.action_from_info = action_from_info
        floats = None if float_dtype is None else NUMPY_DTYPES.get(float_dtype, np.dtype(np.float32))
        self._bfloat = float_dtype is torch.bfloat16  # numpy has none, so it is cast last.
        self.count, self.device = count, usable_device(device)
        self.observations = SpaceCodec("obs", observation_space, floats)
        self.actions = SpaceCodec("action", action_space, floats)
        self.info_defaults: dict[Key, np.ndarray] = {}
        for key, default in flatten({"info": info or {}}).items():
            array = as_array(key, default)
            self.info_defaults[key] = array.astype(floats if array.dtype.kind == "f" and floats else array.dtype)
        self._obs_keys = [leaf.key for leaf in self.observations.leaves]
        next_keys = [("next_obs", *path(key)[1:]) if key != "obs" else "next_obs" for key in self._obs_keys]
        self._keys = [*self._obs_keys, *(leaf.key for leaf in self.actions.leaves), *next_keys, *self.info_defaults]
        self._keys += ["reward", *FLAGS, *IDS]

        self._ids = np.zeros((3, count), np.int64)
        self._ids[0] = whole("first_env_id", first_env_id, 0) + np.arange(count)
        self.waiting, self._real = np.ones(count, np.bool_), np.empty(count, np.int64)
        self.obs = [np.zeros((count, *leaf.shape), leaf.dtype) for leaf in self.observations.leaves]

    @property
    def opening(self) -> np.ndarray:
        """Which lanes have taken no step in their episode."""
        return self._ids[2] == 0

    def next_episode_ids(self) -> np.ndarray:
        """The id that each lane's next `begin` gives."""
        return self._ids[1] + ~self.opening

    def abandon(self, next_episode_ids: np.ndarray) -> None:
        """Leaves all episodes where they are, which is a break, and waits for new ones with these ids."""
        self._ids[1], self._ids[2], self.waiting[:] = next_episode_ids, 0, True

    def begin(self, lanes: np.ndarray, obs: Sequence[np.ndarray]) -> None:
        """Opens new episodes on the `lanes`, given as positions. `obs` has one row for each of them."""
        for current, first in zip(self.obs, self.observations.store(obs)):
            current[lanes] = first
        counters.begin(self._ids, self.waiting, lanes)

    def play_on(self, mask: np.ndarray) -> None:
        """Opens new episodes from the observations at which the last ones ended."""
        self.begin(mask.nonzero()[0], [leaf[mask] for leaf in self.obs])

    def _tensors(self, keys: Sequence[Key], arrays: Iterable[np.ndarray]) -> dict[Key, Tensor]:
        tensors = dict(zip(keys, map(torch.from_numpy, arrays)))
        if self._bfloat:
            return {
                key: leaf.bfloat16() if leaf.is_floating_point() and key != "reward" else leaf
                for key, leaf in tensors.items()
            }
        return tensors

    def observed(self, ids: bool) -> dict[Key, Tensor]:
        """Copies of what a policy may see: the observations, and if asked the ids."""
        keys, arrays = ([*self._obs_keys, *IDS], [*self.obs, *self._ids]) if ids else (self._obs_keys, self.obs)
        return self._tensors(keys, map(np.ndarray.copy, arrays))

    def copy_extras(self, extras: Mapping[Key, Any]) -> dict[Key, Tensor]:
        """Checked copies of the leaves that are to ride along with one step of all lanes."""
        copies = {}
        for key, leaf in extras.items():
            tensor = as_tensor(key, leaf)
            if path(key)[0] in _OWN_KEYS or key in self.info_defaults or (key == "info" and self.info_defaults):
                raise ValueError(f"the extra {key!r} would replace a key of the step itself; rename it")
            if tensor.shape[:1] != (self.count,):
                raise ValueError(
                    f"the extra {key!r} has shape {list(tensor.shape)}, but needs a first dimension of "
                    f"{self.count}, one entry for each env"
                )
            copies[key] = tensor.to(self.device or "cpu", memory_format=torch.contiguous_format, copy=True)
        return copies

    def executed(self, action: list[np.ndarray], entries: Sequence[Any]) -> None:
        """Overwrites the `action` of each lane whose entry of `action_from_info` is not None."""
        lanes = [i for i, entry in enumerate(entries) if entry is not None]
        if lanes:
            try:
                given = self.actions.store(self.actions.stack([entries[i] for i in lanes]))
            except (TypeError, ValueError) as error:
                raise type(error)(f"info[{self.action_from_info!r}] is no action: {error}") from error
            for leaf, taken in zip(action, given):
                leaf[lanes] = taken

    def record(
        self,
        action: list[np.ndarray],
        next_obs: list[np.ndarray],
        reward: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        info: list[np.ndarray],
        extras: dict[Key, Tensor],
    ) -> TensorDictBase:
        """One step of all lanes, as rows for those that are not waiting, which may be none.

        `action`, `info` and `extras` must be copies in the stream's dtypes already.
        """
        next_obs = self.observations.store(next_obs)
        terminated, truncated = cast("terminated", terminated, _FLAG), cast("truncated", truncated, _FLAG)
        ids = self._ids
        scalars = reward.astype(_REWARD), terminated, truncated, ids[0].copy(), ids[1].copy(), ids[2].copy()
        leaves = self._tensors(self._keys, [*self.obs, *action, *next_obs, *info, *scalars])
        leaves.update(extras)

        self.obs = list(map(np.ndarray.copy, next_obs))
        count = counters.advance(ids, self.waiting, terminated, truncated, self._real)
        if count < self.count:
            real = torch.from_numpy(self._real[:count])
            leaves = {key: leaf.index_select(0, real.to(leaf.device)) for key, leaf in leaves.items()}
        return pack(leaves, (count,), self.device)
