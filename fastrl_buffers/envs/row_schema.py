"""RowSchema: the keys, shapes and dtypes of a stepper's rows."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from ..core.checks import check_device
from ..core.devices import fit_floats, send
from ..core.dtypes import NUMPY_DTYPES
from ..core.leaves import CPU, Key, as_array, as_tensor, flatten, key_path
from ..core.ragged import TEXT, Kind, Ragged
from ..core.steps import FLAGS, IDS, next_key
from .entries import OBJECT, as_ragged
from .options import Options
from .spaces import SpaceCodec, TensorCodec, checked_array, codec_of

# Action masks. A mask is flat: one bool for each choice of each Discrete or MultiDiscrete entry, in order.


class Branch(NamedTuple):
    """One discrete decision of an action: a Discrete space, or one entry of a MultiDiscrete space."""

    leaf: int  # Which of the action's leaves holds it.
    position: int  # Where it lies in that leaf, once the leaf is flattened.
    first_value: int
    columns: slice  # Where its choices lie in a mask.


class Choices:
    """Knows where an action space's discrete choices lie in a mask, and reads masks from the info's entry `name`."""

    def __init__(self, actions: SpaceCodec, name: str | None) -> None:
        self.name = name
        self.size = 0  # The length of a mask.
        self.branches: list[Branch] = []
        for i, leaf in enumerate(actions.leaves):
            if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
                counts = leaf.space.n if isinstance(leaf.space, spaces.Discrete) else leaf.space.nvec
                for position, (count, start) in enumerate(zip(np.ravel(counts).tolist(), np.ravel(leaf.space.start))):
                    self.branches.append(Branch(i, position, int(start), slice(self.size, self.size + count)))
                    self.size += count
        if name is not None and not self.size:
            raise ValueError(f"action_mask={name!r} needs discrete actions, but they are {actions.space}; leave it out")

    def read_single(self, info: Any, ended: bool) -> np.ndarray:
        """Returns the mask in a single env's info. An env whose episode has ended may give none, which allows all."""
        entry = info.get(self.name) if isinstance(info, Mapping) else None
        if entry is None:
            self.check_present(ended)
            return np.ones(self.size, np.bool_)
        mask = self._flatten(entry) != 0
        if len(mask) != self.size:
            raise ValueError(f"info[{self.name!r}] has {len(mask)} entries, but needs {self.size}: one for each choice")
        return mask

    def _flatten(self, entry: Any) -> np.ndarray:
        if isinstance(entry, Mapping):
            raise TypeError(f"info[{self.name!r}] is a dict; give an array, or a tuple of them in the actions' order")
        if isinstance(entry, tuple | list):
            return np.concatenate([self._flatten(part) for part in entry])
        return as_array(("info", str(self.name)), entry).reshape(-1)

    def read_vector(self, infos: Mapping[str, Any], ended: np.ndarray) -> np.ndarray:
        """Returns the masks in a vector env's info. A lane whose episode has ended may give none, which allows all."""
        name = str(self.name)
        entry = infos.get(name)
        present = np.broadcast_to(infos.get(f"_{name}", name in infos), ended.shape)
        self.check_present(bool((present | ended).all()))
        if entry is None:
            return np.ones((len(ended), self.size), np.bool_)
        if isinstance(entry, Sequence) or entry.dtype == object:
            return np.array([self.read_single({name: mask}, True) for mask in entry])
        return (checked_array(("info", name), entry, (len(ended), self.size)) != 0) | ~present[:, None]

    def check_present(self, present: bool) -> None:
        if not present:
            raise ValueError(f"action_mask={self.name!r} needs that entry in the info of each reset and step; add it")

    def check_allows_an_action(self, mask: np.ndarray) -> None:
        starts = [branch.columns.start for branch in self.branches]
        if not np.logical_or.reduceat(mask, starts, axis=-1).all():
            raise ValueError("an 'action_mask' allows no action; make the env allow one, or end the episode there")

    def draw_allowed(self, action: list[Any], mask: Any, noise: Any) -> None:
        """Overwrites each discrete entry of `action` with a random choice that the mask allows.

        `noise` is uniform in [0, 1), and has the mask's shape. All three are arrays, or all are tensors.
        """
        scores = noise + mask
        for leaf, position, first_value, columns in self.branches:
            action[leaf].reshape(*mask.shape[:-1], -1)[..., position] = scores[..., columns].argmax(-1) + first_value


# The schema


Spaces = tuple[Space[Any], Space[Any]]  # The observation space and the action space of one env or agent.
Extras = dict[Key, Any]  # Further columns of one step. Each is a tensor, or a numpy array if the envs give arrays.


class RowSchema:
    """Describes the rows of one stepper. Nothing in it changes from step to step.

    Args:
        extra_obs: The keys that are recorded like `obs`, each as a pair such as `pixels` and `next_pixels`. The
            default is those that the options ask for.
        agent_shape: `(agents,)` if a row holds all agents of an env. It leads the shapes of both spaces.
    """

    def __init__(
        self,
        num_lanes: int,
        spaces: Spaces,
        options: Options,
        extra_obs: Sequence[str] | None = None,
        agent_shape: tuple[int, ...] = (),
    ) -> None:
        self.num_lanes = num_lanes
        self.reward_shape = () if agent_shape == (1,) else agent_shape  # Unless the env gives several signals.
        self.options = options.with_lanes(num_lanes)
        self.device = check_device(options.device)  # Where the rows and the policy's input are put.
        self.env_device: torch.device | None = None  # Where the env's tensors lie. None if it gives numpy arrays.

        # numpy has no bfloat16, so such floats are float32 until they become tensors.
        self.is_bfloat16 = options.float_dtype is torch.bfloat16
        self.float_dtype: np.dtype | None = None
        if options.float_dtype is not None:
            self.float_dtype = NUMPY_DTYPES.get(options.float_dtype, np.dtype(np.float32))

        observation_space, action_space = spaces
        self.observations = codec_of("obs", observation_space, self.float_dtype, agent_shape)
        self.actions = codec_of("action", action_space, self.float_dtype, agent_shape)
        self.choices = Choices(self.actions, options.action_mask)
        self.extra_obs = list(options.extra_obs if extra_obs is None else extra_obs)
        self.info_defaults: dict[Key, np.ndarray] = {}
        for key, default in flatten({"info": options.info or {}}).items():
            array = np.array(default, OBJECT) if isinstance(default, str) else as_array(key, default)
            self.info_defaults[key] = array.astype(self.stored_dtype(array))
        self.lane_labels: dict[Key, np.ndarray] = {}  # Columns with a constant for each lane, such as `agent_id`.

        self.obs_keys = [leaf.key for leaf in self.observations.leaves]
        self.all_obs_keys: list[Key] = [*self.obs_keys, *self.extra_obs]
        self.row_keys: list[Key] = [
            *self.all_obs_keys,
            *(leaf.key for leaf in self.actions.leaves),
            *map(next_key, self.all_obs_keys),
            *self.info_defaults,
            "reward",
            *FLAGS,
            *IDS,
        ]
        self.kinds = self._kinds()  # Of the ragged keys.
        self.reserved = {key_path(key)[0] for key in self.row_keys} - {"info"}  # Names that no extra may have.

    def _kinds(self) -> dict[Key, Kind]:
        kinds = {key: TEXT for key, default in self.info_defaults.items() if default.dtype == OBJECT}
        kinds |= {leaf.key: leaf.kind for leaf in self.actions.leaves if leaf.kind}
        for leaf in self.observations.leaves:
            if leaf.kind:
                kinds[leaf.key] = kinds[next_key(leaf.key)] = leaf.kind
        return kinds

    def ragged(self, key: Key, objects: np.ndarray) -> Tensor:
        """Returns a copy of a ragged key's entries as the rows have them, on the host."""
        ragged, dtype = as_ragged(objects, self.kinds[key]), self.options.float_dtype
        return ragged.to(dtype) if dtype is not None and self.kinds[key].dtype.is_floating_point else ragged

    def for_tensors(self, env_device: torch.device) -> "RowSchema":
        """Returns the schema of the same rows, for an env that has turned out to return tensors on this device."""
        for key, kind in self.kinds.items():
            raise TypeError(
                f"{key!r} is {kind}, which cannot be recorded from an env that works on tensors; add it as one of the "
                "policy's extras or in a map, or have the env work on numpy arrays"
            )
        schema = copy.copy(self)
        schema.env_device = env_device
        row_device = env_device if self.options.device is None else self.device or CPU
        schema.device = None if row_device == env_device == CPU else row_device
        schema.observations = TensorCodec(self.observations, env_device)
        schema.actions = TensorCodec(self.actions, env_device)
        return schema

    def stored_dtype(self, array: np.ndarray) -> np.dtype:
        """Returns the dtype in which rows hold such an array."""
        return self.float_dtype if array.dtype.kind == "f" and self.float_dtype else array.dtype

    def info_keys(self) -> list[Key]:
        """Returns the entries of a step's info that the options `info` and `action_from_info` name."""
        keys = list(self.info_defaults)
        if self.options.action_from_info is not None:
            keys.append(("info", self.options.action_from_info))
        return keys

    def to_tensors(self, keys: Sequence[Key], arrays: Iterable[Any]) -> dict[Key, Tensor]:
        """Returns the arrays as tensors by key. They share their memory, unless they are cast to bfloat16."""
        if self.kinds:
            tensors = {
                key: self.ragged(key, each) if each.dtype == OBJECT else torch.from_numpy(each)
                for key, each in zip(keys, arrays)
            }
        else:
            tensors = dict(zip(keys, map(torch.from_numpy, arrays) if self.env_device is None else arrays))
        if self.is_bfloat16:
            for key, tensor in tensors.items():
                if tensor.is_floating_point() and key != "reward":
                    tensors[key] = tensor.bfloat16()
        return tensors

    def held(self, key: Key, value: Any) -> Any:
        """Returns a value in the form in which it is kept between steps: an array if it can be, as the extras are."""
        if self.device or self.env_device:
            return send(as_tensor(key, value), self.device or CPU)
        is_array = type(value) is np.ndarray or (value.dtype in NUMPY_DTYPES and type(value) is not Ragged)
        return as_array(key, value) if is_array else value.cpu()

    def copy_rows(self, keys: Sequence[Key], arrays: Sequence[Any], lanes: np.ndarray | None) -> dict[Key, Tensor]:
        """Returns copies of the lanes' rows of the first arrays, as tensors under these keys."""
        arrays = arrays[: len(keys)]
        if lanes is not None:
            return self.to_tensors(
                keys, [array.take(lanes, 0) if self.env_device is None else array[lanes] for array in arrays]
            )
        return self.to_tensors(keys, [array.copy() if self.env_device is None else array.clone() for array in arrays])

    def copy_extras(self, extras: Mapping[Key, Any], count: int) -> Extras:
        """Checks and copies the extras of one step of `count` lanes: further columns, such as a `log_prob`."""
        copies = {}
        for key, leaf in extras.items():
            column = copies[key] = self._copy_of(key, leaf)
            if key_path(key)[0] in self.reserved or key in self.info_defaults or (key == "info" and self.info_defaults):
                raise ValueError(f"the extra {key!r} would replace a key of the step itself; rename it")
            if column.shape[:1] != (count,):
                raise ValueError(
                    f"the extra {key!r} has shape {list(column.shape)}, but needs a first dimension of "
                    f"{count}, one entry for each env"
                )
        return copies

    def _copy_of(self, key: Key, leaf: Any) -> np.ndarray | Tensor:
        """Returns a contiguous copy. If the rows are made in numpy, it is an array, which is quicker to copy."""
        if type(leaf) is not Tensor or leaf.layout is not torch.strided or leaf.is_nested:
            leaf = as_tensor(key, leaf)
            if type(leaf) is Ragged:
                return leaf.clone().to(self.device or CPU)
        if leaf.dtype in NUMPY_DTYPES and not (self.device or self.env_device):
            return leaf.numpy(force=True).copy()
        device = self.device or CPU
        return fit_floats(as_tensor(key, leaf), device).to(device, memory_format=torch.contiguous_format, copy=True)

    def settings(self) -> dict[str, Any]:
        """Returns what a stepper must share with a checkpoint to load it. The keys are part of the format."""
        leaves = [*self.observations.leaves, *self.actions.leaves]
        columns = {repr(leaf.key): f"{leaf.kind or leaf.dtype} {list(leaf.shape)}" for leaf in leaves}
        for key, default in self.info_defaults.items():
            columns[repr(key)] = f"{self.kinds.get(key, default.dtype)} {list(default.shape)}"
        for key in self.extra_obs:
            columns[repr(key)] = "recorded"
        discrete = [leaf for leaf in leaves if hasattr(leaf.space, "start")]
        return {
            "lanes": self.num_lanes,
            "key": columns,
            "first_env_id": self.options.first_env_id,
            "sync_reset": self.options.sync_reset,
            "space of": {repr(leaf.key): " ".join(str(leaf.space).split()) for leaf in discrete},
        }
