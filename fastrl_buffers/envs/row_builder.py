"""The bookkeeping that turns the steps of a fixed set of lanes into rows of the step stream."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_bool, check_device, check_int
from ..core.layout import CPU, NUMPY_DTYPES, Arrays, Key, as_array, as_tensor, flatten, key_path, to_tensordict
from ..core.steps import FLAGS, IDS, next_key
from ..kernels import counters
from .action_masks import Choices
from .info_warnings import InfoWatch
from .spaces import SpaceCodec, cast, numbers

Lanes = np.ndarray | None  # Positions in rising order, or None for all.
Item: TypeAlias = Arrays | TensorDictBase
_REWARD, _FLAG = np.dtype(np.float32), np.dtype(np.bool_)


class Options(NamedTuple):
    """The arguments of a stepper that say what its rows hold."""

    first_env_id: int
    info: Mapping[str, Any] | None
    float_dtype: torch.dtype | None
    device: torch.device | str | None
    action_from_info: str | None
    action_mask: str | None = None
    render: bool = False
    sync_reset: bool = False

    def checked(self) -> "Options":
        if self.float_dtype not in (None, torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise TypeError(f"float_dtype must be a torch float dtype or None, not {self.float_dtype!r}")
        if not isinstance(self.info, Mapping | None):
            raise TypeError(f"info must map names to their defaults, such as {{'lives': 0}}, not be {self.info!r}")
        for name in ("action_from_info", "action_mask"):
            if not isinstance(getattr(self, name), str | None):
                raise TypeError(f"{name} must be the name of an entry of info, not {getattr(self, name)!r}")
        check_device(self.device)
        check_bool("render", self.render)
        check_bool("sync_reset", self.sync_reset)
        return self._replace(first_env_id=check_int("first_env_id", self.first_env_id, 0))

    @property
    def views(self) -> list[str]:
        return ["action_mask"] * (self.action_mask is not None) + ["pixels"] * self.render


def _is_binary(space: Any) -> bool:
    """Whether it may be a mask of ones and zeros, and not one that is added to logits."""
    return not isinstance(space, Box) or bool((space.low >= 0).all())


class RowBuilder:
    """What each lane has seen last, its episode and its step. It is `waiting` from an episode's end until `begin`.

    What is seen is a list of arrays: the observation's leaves, then the `views`, such as `pixels`. Each becomes
    a pair `x` and `next_x`, and a view's first value fixes its shape. `team` leads the shapes of both spaces.
    """

    place: torch.device | None = None  # Where the leaves lie, if they are tensors.
    info_watch = InfoWatch(())  # An older pickle has none of its own.

    def __init__(
        self,
        count: int,
        spaces: tuple[Space[Any], Space[Any]],
        options: Options,
        views: Sequence[str] | None = None,
        team: tuple[int, ...] = (),
    ) -> None:
        self.count, self.options, self.device = count, options, check_device(options.device)
        dtype = options.float_dtype
        self._floats = floats = None if dtype is None else NUMPY_DTYPES.get(dtype, np.dtype(np.float32))
        self._bfloat = dtype is torch.bfloat16  # numpy has none, so it is cast last.
        self.observations = SpaceCodec("obs", spaces[0], floats, team)
        self.actions = SpaceCodec("action", spaces[1], floats, team)
        self.choices = Choices(self.actions, options.action_mask)
        self.info_defaults: dict[Key, np.ndarray] = {}
        for key, default in flatten({"info": options.info or {}}).items():
            array = as_array(key, default)
            self.info_defaults[key] = array.astype(self._stream_dtype(array))
        self.info_watch = InfoWatch(self.info_keys())

        self.views = list(options.views if views is None else views)
        self._obs_keys = [leaf.key for leaf in self.observations.leaves]
        self._seen_keys = seen = [*self._obs_keys, *self.views]
        after = map(next_key, seen)
        self._keys = [*seen, *(leaf.key for leaf in self.actions.leaves), *after, *self.info_defaults]
        self._keys += ["reward", *FLAGS, *IDS]
        self.reserved = {key_path(key)[0] for key in self._keys} - {"info"}
        self.labels: dict[Key, np.ndarray] = {}  # A constant of each lane, which goes with the ids.
        shapes = {leaf.key: leaf.shape for leaf in self.observations.leaves if _is_binary(leaf.space)}
        fits = self.choices.size and shapes.get(("obs", "action_mask")) == (*team, self.choices.size)
        self.masks = [
            i for i, key in enumerate(seen) if key == "action_mask" or (fits and key == ("obs", "action_mask"))
        ]

        self._ids: Any = np.zeros((3, count), np.int64)
        self._ids[0] = options.first_env_id + np.arange(count)
        self.waiting: Any = np.ones(count, np.bool_)
        self._all, self._real = np.arange(count), np.empty(count, np.int64)
        self.seen: list[Any] = [np.zeros((count, *leaf.shape), leaf.dtype) for leaf in self.observations.leaves]

    def _stream_dtype(self, array: np.ndarray) -> np.dtype:
        return self._floats if array.dtype.kind == "f" and self._floats else array.dtype

    def info_keys(self) -> list[Key]:
        """The entries of a step's info that `info` and `action_from_info` name."""
        keys = list(self.info_defaults)
        if self.options.action_from_info is not None:
            keys.append(("info", self.options.action_from_info))
        return keys

    @property
    def opening(self) -> Any:
        """Which lanes have taken no step in their episode."""
        return self._ids[2] == 0

    def next_episode_ids(self) -> Any:
        """The id that each lane's next `begin` gives."""
        return self._ids[1] + ~self.opening

    def abandon(self, next_episode_ids: Any) -> None:
        """Leaves all episodes where they are, which is a break, and waits for new ones with these ids."""
        self._ids[1], self._ids[2], self.waiting[:] = as_array("episode_id", next_episode_ids), 0, True

    def interleave_lanes(self, place: int, places: int) -> None:
        """Renumbers the lanes as Interleave does those of its source `place`."""
        self._ids[0] = self._ids[0] * places + place

    def position(self) -> dict[str, Any]:
        """Copies on the host of where each lane is."""
        ids, waiting, *seen = (as_array("obs", array).copy() for array in (self._ids, self.waiting, *self.seen))
        return {"ids": ids, "waiting": waiting, "seen": seen}

    def move_to(self, position: dict[str, Any]) -> None:
        self._ids[:], self.waiting[:] = position["ids"], position["waiting"]
        self.seen = [leaf.copy() for leaf in position["seen"]]

    def settings(self) -> dict[str, Any]:
        """What decides the rows' keys and lanes."""
        leaves = [(leaf.key, leaf.dtype, leaf.shape) for leaf in (*self.observations.leaves, *self.actions.leaves)]
        leaves += [(key, default.dtype, default.shape) for key, default in self.info_defaults.items()]
        keys = {repr(key): f"{dtype} {list(shape)}" for key, dtype, shape in leaves}
        chosen = {name: getattr(self.options, name) for name in ("first_env_id", "sync_reset")}
        discrete = [leaf for leaf in (*self.observations.leaves, *self.actions.leaves) if hasattr(leaf.space, "start")]
        chosen["space of"] = {repr(leaf.key): " ".join(str(leaf.space).split()) for leaf in discrete}
        return {"lanes": self.count, "key": keys | dict.fromkeys(map(repr, self.views), "recorded")} | chosen

    def playing(self) -> Lanes:
        """The lanes that are not waiting."""
        return (~self.waiting).nonzero()[0] if self.waiting.any() else None

    def acting(self, lanes: Lanes) -> np.ndarray:
        """Whose actions count in a step of these lanes: a bool for each lane, or for each agent of its team."""
        if "alive" in self.views:
            return self.seen[self._seen_keys.index("alive")] & ~self.waiting[:, None]
        return ~self.waiting if lanes is None else np.isin(self._all, lanes)

    def allowed(self) -> Any:
        """The choices that the `masks` leave."""
        return (self.seen[self.masks[0]] != 0) & (self.seen[self.masks[-1]] != 0)

    def store(self, seen: Sequence[Any]) -> list[Any]:
        """Copies in the stream's dtypes."""
        stored = self.observations.store(seen)
        for i, name in enumerate(self.views, len(stored)):
            if i == len(self.seen):
                self.seen.append(np.zeros((self.count, *seen[i].shape[1:]), self._stream_dtype(seen[i])))
            stored.append(
                cast(name, numbers(name, seen[i], (len(seen[0]), *self.seen[i].shape[1:])), self.seen[i].dtype)
            )
        return stored

    def begin(self, lanes: Any, seen: Sequence[Any]) -> None:
        """Opens new episodes on the `lanes`, given as positions. `seen` has one row for each of them."""
        for first, current in zip(self.store(seen), self.seen):
            current[lanes] = first
        counters.begin(self._ids, self.waiting, lanes)

    def play_on(self, mask: np.ndarray) -> None:
        """Opens new episodes from the observations at which the last ones ended."""
        self.begin(mask.nonzero()[0], [leaf[mask] for leaf in self.seen])

    def _tensors(self, keys: Sequence[Key], arrays: Iterable[Any]) -> dict[Key, Tensor]:
        tensors = dict(zip(keys, map(torch.from_numpy, arrays) if self.place is None else arrays))
        if self._bfloat:
            return {
                key: leaf.bfloat16() if leaf.is_floating_point() and key != "reward" else leaf
                for key, leaf in tensors.items()
            }
        return tensors

    def observed(self, everything: bool, lanes: Lanes) -> dict[Key, Tensor]:
        """Copies of what a policy may see: the observations, and if asked the views and ids."""
        keys, arrays = self._obs_keys, self.seen
        if everything:
            keys, arrays = [*self._seen_keys, *IDS, *self.labels], [*arrays, *self._ids, *self.labels.values()]
        if lanes is None:
            return self._tensors(keys, map(np.ndarray.copy if self.place is None else Tensor.clone, arrays))
        return self._tensors(keys, (leaf[lanes] for leaf in arrays))

    def copy_extras(self, extras: Mapping[Key, Any], count: int) -> dict[Key, Tensor]:
        """Checked copies of the leaves that are to ride along with one step of `count` lanes."""
        copies = {}
        for key, leaf in extras.items():
            tensor = as_tensor(key, leaf)
            if key_path(key)[0] in self.reserved or key in self.info_defaults or (key == "info" and self.info_defaults):
                raise ValueError(f"the extra {key!r} would replace a key of the step itself; rename it")
            if tensor.shape[:1] != (count,):
                raise ValueError(
                    f"the extra {key!r} has shape {list(tensor.shape)}, but needs a first dimension of "
                    f"{count}, one entry for each env"
                )
            copies[key] = tensor.to(self.device or CPU, memory_format=torch.contiguous_format, copy=True)
        return copies

    def executed(self, action: list[np.ndarray], entries: Sequence[Any]) -> None:
        """Overwrites the `action` of each lane whose entry of `action_from_info` is not None."""
        lanes = [i for i, entry in enumerate(entries) if entry is not None]
        if lanes:
            try:
                given = self.actions.store(self.actions.stack([entries[i] for i in lanes]))
            except (TypeError, ValueError) as error:
                raise type(error)(f"info[{self.options.action_from_info!r}] is no action: {error}") from error
            for leaf, taken in zip(action, given):
                leaf[lanes] = taken

    def record(
        self,
        action: list[Any],
        seen: list[Any],
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: list[Any],
        extras: dict[Key, Tensor],
        lanes: Lanes = None,
    ) -> Item:
        """One step of the `lanes`, as rows for those that are not waiting, which may be none.

        `action`, `info` and `extras` must be copies in the stream's dtypes already.
        """
        seen = self.store(seen)
        terminated, truncated = cast("terminated", terminated, _FLAG), cast("truncated", truncated, _FLAG)
        ids = self._ids
        if lanes is None:
            before, self.seen, lanes = self.seen, list(map(np.ndarray.copy, seen)), self._all
            numbered = ids[0].copy(), ids[1].copy(), ids[2].copy()
        else:
            before, numbered = [leaf[lanes] for leaf in self.seen], (ids[0][lanes], ids[1][lanes], ids[2][lanes])
            for leaf, after in zip(self.seen, seen):
                leaf[lanes] = after
        scalars = reward.astype(_REWARD, "C"), terminated, truncated, *numbered
        leaves = dict(zip(self._keys, (*before, *action, *seen, *info, *scalars)))
        if self.labels:
            leaves.update({key: column[lanes] for key, column in self.labels.items()})

        count = counters.advance(ids, self.waiting, lanes, terminated, truncated, self._real)
        if count < len(lanes):
            real = self._real[:count]
            leaves = {key: leaf[real] for key, leaf in leaves.items()}
            extras = {key: leaf.index_select(0, torch.from_numpy(real).to(leaf.device)) for key, leaf in extras.items()}
        if self.device or self._bfloat or (extras and any(leaf.dtype not in NUMPY_DTYPES for leaf in extras.values())):
            return to_tensordict(self._tensors([*leaves], leaves.values()) | extras, (count,), self.device)
        for key, leaf in extras.items():
            leaves[key] = leaf.numpy()
        return Arrays(leaves, count)
