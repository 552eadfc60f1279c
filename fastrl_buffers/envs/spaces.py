"""Converts values of gymnasium spaces to and from flat lists of arrays, with one array for each leaf of the space.

The first axis of each array runs over the lanes.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from tensordict import TensorDictBase
from torch import Tensor

from ..core.devices import send_floats
from ..core.dtypes import NUMPY_DTYPES
from ..core.leaves import Key, as_array, as_tensor, key_path
from ..core.ragged import TEXT, Kind
from ..core.spec import is_text_space
from .entries import (
    OBJECT,
    is_by_key,
    is_ragged_space,
    objects_of,
    parts_of,
    text_column,
    values_by_lane,
)

_TORCH_DTYPES = {numpy_dtype: dtype for dtype, numpy_dtype in NUMPY_DTYPES.items()}


def checked_array(name: Key, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the value as an array of numbers, which must have this shape. It may share the value's memory."""
    if type(value) is not np.ndarray or value.dtype.kind not in "biuf":
        value = as_array(name, value)
    elif not value.flags.c_contiguous:
        value = value.copy()
    return value if value.shape == shape else as_scalars(name, value, shape)


def as_scalars(name: Key, batch: Any, shape: tuple[int, ...]) -> Any:
    """Takes a batch whose shape is not `shape`. It raises, unless these are scalars with a dimension of 1."""
    if len(shape) != 1 or batch.shape != (*shape, 1):
        raise wrong_shape(name, batch.shape, shape)
    return batch[:, 0]


def wrong_shape(name: Key, actual: Sequence[int], shape: tuple[int, ...]) -> ValueError:
    """Returns the error for a batch whose shape is `actual`, and should be `shape`."""
    needed = f"{list(shape)}: {list(shape[1:])} for each of {shape[0]} env(s)"
    message = f"{name!r} has shape {list(actual)}, but needs {needed}"
    if key_path(name)[0] in ("obs", "terminated") and len(actual) == len(shape) + 1:
        message += ". If the env is itself a batch of envs, wrap it as a gymnasium.vector.VectorEnv"
    return ValueError(message)


def reward_shape(actual: Sequence[int], count: int) -> tuple[int, ...]:
    """Returns the shape that rewards like these must have: `[count]`, or `[count, K]` for two or more signals."""
    return (count, actual[1]) if len(actual) == 2 and actual[1] > 1 else (count,)


def reward_array(rewards: Any, count: int) -> np.ndarray:
    """Returns one array of the rewards of `count` lanes, given a vector env's batch or a list of single envs' own."""
    try:
        array = np.asarray(rewards)
        if array.shape == (count,) and array.dtype.kind in "biuf":
            return array if array.dtype.kind == "f" else array.astype(np.float32)
    except (ValueError, TypeError, RuntimeError):  # Ragged, or tensors that numpy cannot read.
        pass
    if isinstance(rewards, tuple | list) and len(rewards) == count:
        shape = reward_shape((count, *as_array("reward", rewards[0]).shape), count)
        return stack("reward", rewards, shape[1:])
    array = as_array("reward", rewards)
    return checked_array("reward", array, reward_shape(array.shape, count))


def stack_frames(images: Any) -> np.ndarray:
    """Returns one array of the images that the envs have rendered."""
    return stack("pixels", images, as_array("pixels", images[0]).shape)


def cast(name: Key, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Returns a contiguous copy in the dtype. Floats may be rounded, but an integer or a bool must be exact."""
    if array.dtype is dtype:
        return array.copy()
    if dtype.kind == "f" or array.dtype == dtype:
        return array.astype(dtype, "C")
    with np.errstate(invalid="ignore"):
        result = array.astype(dtype, order="C")
    if (result != array).any():
        raise TypeError(
            f"{name!r} holds the {array.dtype} value {array[result != array][0]}, which does not fit its dtype "
            f"{dtype}; give whole numbers, or declare it with a float dtype or default"
        )
    return result


class Leaf(NamedTuple):
    """A part of a space that is one array, and so one column of the rows."""

    key: Key  # The column's key.
    route: tuple[Any, ...]  # The subscripts that lead to its `space` in a value of the whole space.
    space: Any  # A Box, Discrete, MultiDiscrete or MultiBinary. If it is ragged, a Sequence, a Graph, or one of text.
    shape: tuple[int, ...]  # In one row.
    dtype: np.dtype  # In the rows. If it is ragged, that of objects: see `entries.py`.
    kind: Kind | None = None  # If it is ragged, that of its entries, in the space's own dtype.
    part: str | None = None  # In a Graph, "nodes", "edges" or "edge_links".
    element: "Leaf | None" = None  # In a Sequence or a Graph, the leaf of one element.

    @property
    def own_dtype(self) -> np.dtype:
        """That in which the env takes and gives it."""
        return self.dtype if self.kind else np.dtype(self.space.dtype)


def leaves_of_space(key: Key, space: Any, float_dtype: np.dtype | None, route: tuple[Any, ...] = ()) -> Iterator[Leaf]:
    """Yields the leaves of the part of a space that has this key, and lies at `route`."""
    if isinstance(space, spaces.Dict | spaces.Tuple) and (len(space) or route):  # An empty part has no leaf.
        for name, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves_of_space((*key_path(key), str(name)), child, float_dtype, (*route, name))
    elif isinstance(space, spaces.Discrete):
        yield Leaf(key, route, space, (), np.dtype(np.int64))
    elif isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
        dtype = np.dtype(space.dtype)
        yield Leaf(
            key, route, space, space.shape, float_dtype if float_dtype is not None and dtype.kind == "f" else dtype
        )
    elif is_text_space(space):
        yield Leaf(key, route, space, (), OBJECT, TEXT)
    elif isinstance(space, spaces.Sequence | spaces.Graph):
        for part, of_elements in parts_of(space).items():
            for element in leaves_of_space(key if part is None else (*key_path(key), part), of_elements, None):
                if element.kind:
                    raise _unfit_space(element.key, "a space of varying size inside another")
                kind = Kind(_TORCH_DTYPES[element.dtype], element.shape)
                yield Leaf(element.key, route, space, (), OBJECT, kind, part, element)
    else:
        raise _unfit_space(key, f"a {type(space).__name__} space")


def _unfit_space(key: Key, what: str) -> TypeError:
    wrappers = "TransformObservation or FilterObservation" if key_path(key)[0] == "obs" else "TransformAction"
    return TypeError(
        f"{key!r} is {what}, which has no fixed shape of numbers, and is no Text, Sequence or Graph of such; give it "
        f"one with the wrapper gymnasium.wrappers.{wrappers}"
    )


class SpaceCodec:
    """Converts the values of one env's observation or action space to arrays, and back.

    Args:
        name: The key of the rows that holds the values: "obs" or "action".
        float_dtype: The dtype in which rows hold floats. None keeps the space's own.
        agent_shape: `(agents,)` if the space is one agent's and a row holds all agents. It leads each leaf's shape.
    """

    def __init__(
        self, name: str, space: Space[Any], float_dtype: np.dtype | None, agent_shape: tuple[int, ...] = ()
    ) -> None:
        self.name = name
        self.space = space
        self.leaves = [
            leaf._replace(shape=(*agent_shape, *leaf.shape)) for leaf in leaves_of_space(name, space, float_dtype)
        ]
        self.is_nested = _is_nested(space)  # Whether a value for the env needs `nest`.

    @cached_property
    def _keys(self) -> list[Key]:
        return [leaf.key for leaf in self.leaves]

    @cached_property
    def _dtypes(self) -> list[np.dtype]:
        return [leaf.dtype for leaf in self.leaves]

    @cached_property
    def _own_dtypes(self) -> list[np.dtype]:
        return [leaf.own_dtype for leaf in self.leaves]

    def _pick(self, leaf: Leaf, value: Any, route: tuple[Any, ...] | None = None) -> Any:
        """Returns what lies at a route in the value. By default that is the leaf's, in a value of the whole space."""
        for subscript in leaf.route if route is None else route:
            if isinstance(value, Mapping):
                if isinstance(value, TensorDictBase) or subscript not in value:
                    subscript = str(subscript)
                is_there = subscript in value
            else:
                is_there = isinstance(value, Sequence) and subscript in range(len(value))
            if not is_there:
                raise ValueError(f"{leaf.key!r} is missing: the value must nest as the space {self.space} does")
            value = value[subscript]
        return value

    def split(self, batch: Any, count: int) -> list[np.ndarray]:
        """Returns the leaves of a vector env's batch of `count` values, not yet cast or copied."""
        has_ragged_parts = isinstance(self.space, spaces.Tuple) and any(leaf.kind for leaf in self.leaves)
        if has_ragged_parts and isinstance(batch, list) and batch and all(type(each) is tuple for each in batch):
            raise ValueError(
                f"{self.name!r} is a list of tuples, but a Tuple space takes a batch for each of its parts; if there "
                "is a tuple for each env, give tuple(zip(*tuples))"
            )
        return [
            self._split_entries(leaf, self._pick(leaf, batch), count)
            if leaf.kind
            else checked_array(leaf.key, self._pick(leaf, batch) if leaf.route else batch, (count, *leaf.shape))
            for leaf in self.leaves
        ]

    def _split_entries(self, leaf: Leaf, batch: Any, count: int) -> np.ndarray:
        """Takes a batch of the ragged space in which the leaf lies."""
        shape = (count, *leaf.shape)
        if leaf.element is None or not is_by_key(batch):
            return self.entries_of(leaf, values_by_lane(leaf.key, batch, shape)).reshape(shape)
        column = self._pick(leaf, batch, (*filter(None, [leaf.part]), *leaf.element.route))
        return objects_of((_entry(leaf.element, each) for each in values_by_lane(leaf.key, column, shape)), shape)

    def entries_of(self, leaf: Leaf, values: Sequence[Any]) -> np.ndarray:
        """Returns copies of a ragged leaf's entries, given values of the space in which it lies."""
        element = leaf.element
        if element is None:
            return text_column(leaf.key, values)
        entries = []
        for value in values:
            if leaf.part is not None:
                if not hasattr(value, leaf.part):
                    raise TypeError(f"{leaf.key!r} needs a GraphInstance for each env, not {type(value).__name__}")
                value = getattr(value, leaf.part)
            if value is None and leaf.part in ("edges", "edge_links"):
                value = ()
            elif element.route and leaf.part is None and not leaf.space.stack:
                value = [self._pick(leaf, each, element.route) for each in value]
            else:
                value = self._pick(leaf, value, element.route)
            entries.append(_entry(element, value))
        return objects_of(entries)

    def split_chunks(self, batch: Any, count: int, steps: int) -> list[Tensor]:
        """Returns the leaves of a batch `[count, H, ...]`, where H is at least `steps`."""
        chunks = [as_tensor(leaf.key, self._pick(leaf, batch)) for leaf in self.leaves]
        for leaf, chunk in zip(self.leaves, chunks):
            if chunk.ndim < 2 or (len(chunk), *chunk.shape[2:]) != (count, *leaf.shape) or chunk.shape[1] < steps:
                wanted = ", ".join(map(str, (count, "H", *leaf.shape)))
                raise ValueError(
                    f"{leaf.key!r} has shape {list(chunk.shape)}, but action_chunk={steps} needs [{wanted}], where H "
                    f"is at least {steps}"
                )
        return chunks

    def stack(self, values: Sequence[Any]) -> list[np.ndarray]:
        """Returns the stacked leaves of single envs' values, not yet cast."""
        leaves = []
        for leaf in self.leaves:
            own = [self._pick(leaf, value) for value in values] if leaf.route else values
            leaves.append(self.entries_of(leaf, own) if leaf.kind else stack(leaf.key, own, leaf.shape))
        return leaves

    def copy_for_rows(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns copies of the leaves in the rows' dtypes."""
        return [*map(cast, self._keys, arrays, self._dtypes)]

    def copy_for_env(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns copies of the leaves in the space's own dtypes."""
        return [*map(cast, self._keys, arrays, self._own_dtypes)]

    def nest(self, parts: Sequence[Any]) -> Any:
        """Puts one part for each leaf into the space's dicts and tuples, which makes a value for the env."""
        return _nest(self.space, iter(parts))


class _ArrayCodec(SpaceCodec):
    """The codec of a space that is not nested, as most are. It does the same without the loops over leaves."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        leaf = self.leaves[0]
        self._shape, self._dtype, self._own_dtype = leaf.shape, leaf.dtype, leaf.own_dtype

    def split(self, batch: Any, count: int) -> list[np.ndarray]:
        return [checked_array(self.name, batch, (count, *self._shape))]

    def stack(self, values: Sequence[Any]) -> list[np.ndarray]:
        return [stack(self.name, values, self._shape)]

    def copy_for_rows(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        (array,) = arrays
        return [array.copy() if array.dtype is self._dtype else cast(self.name, array, self._dtype)]

    def copy_for_env(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        (array,) = arrays
        return [array.copy() if array.dtype is self._own_dtype else cast(self.name, array, self._own_dtype)]

    def nest(self, parts: Sequence[Any]) -> Any:
        return parts[0]


def codec_of(name: str, space: Space[Any], float_dtype: np.dtype | None, agent_shape: tuple[int, ...]) -> SpaceCodec:
    return (SpaceCodec if _is_nested(space) else _ArrayCodec)(name, space, float_dtype, agent_shape)


def _is_nested(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple) or is_ragged_space(space)


def _entry(element: Leaf, values: Any) -> np.ndarray:
    """Returns a checked copy of the elements of one entry."""
    array = as_array(element.key, values)
    if array.shape[:1] == (0,):
        return np.empty((0, *element.shape), element.dtype)
    if not array.ndim or array.shape[1:] != element.shape:
        needed = ", ".join(map(str, ("length", *element.shape)))
        raise ValueError(f"{element.key!r} has an entry of shape {list(array.shape)}, but each needs [{needed}]")
    return cast(element.key, array, element.dtype)


def _nest(space: Space[Any], parts: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {name: _nest(child, parts) for name, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nest(child, parts) for child in space)
    if not is_ragged_space(space):
        return next(parts)
    leaves = [*leaves_of_space("action", space, None)]
    own = [next(parts) for _ in leaves]
    if isinstance(own[0], np.ndarray) and own[0].dtype == OBJECT:  # A vector env takes a tuple of the lanes' values.
        return tuple(_ragged_value(space, leaves, entries) for entries in zip(*own))
    return _ragged_value(space, leaves, own)


def _ragged_value(space: Any, leaves: list[Leaf], entries: Sequence[Any]) -> Any:
    """Returns a new value of a ragged space, given an entry for each of its leaves."""
    if leaves[0].element is None:
        return entries[0]
    arrays = [entry.astype(leaf.element.own_dtype) for leaf, entry in zip(leaves, entries) if leaf.element]
    if isinstance(space, spaces.Graph):
        remaining = iter(arrays)
        parts = {name: _nest(part, remaining) for name, part in parts_of(space).items()}
        has_edges = len(parts["edge_links"]) > 0
        edges, links = (parts.get(name) if has_edges else None for name in ("edges", "edge_links"))
        return spaces.GraphInstance(parts["nodes"], edges, links)
    if len({*map(len, arrays)}) > 1:
        raise ValueError(f"{[leaf.key for leaf in leaves]} are one Sequence, but their lengths differ; make them alike")
    if space.stack:
        return _nest(space.feature_space, iter(arrays))
    return tuple(_nest(space.feature_space, iter(element)) for element in zip(*arrays))


def stack(name: Key, values: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    """Returns one array of the values, each of which must have this shape."""
    try:
        array = np.array(values)
        if array.shape[1:] == shape and array.dtype.kind in "biuf":
            return array
    except (ValueError, TypeError, RuntimeError):  # Ragged, or tensors that numpy cannot read.
        array = np.concatenate([checked_array(name, as_array(name, value)[None], (1, *shape)) for value in values])
    return checked_array(name, array, (len(values), *shape))


# The same for envs that return tensors, whose values stay on their device.


def checked_tensor(name: Key, value: Any, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Returns the value as a tensor on the device, which must have this shape. It may share the value's memory."""
    tensor = as_tensor(name, value)
    if tensor.shape != shape:
        tensor = as_scalars(name, tensor, shape)
    return tensor if tensor.device == device else send_floats(tensor, device)


def cast_tensor(name: Key, tensor: Tensor, dtype: np.dtype, copy: bool = True) -> Tensor:
    """Returns a contiguous copy in the dtype. Floats become integers only on the CPU, where they can be checked."""
    if tensor.is_floating_point() and dtype.kind != "f":
        if tensor.is_cpu:
            return torch.from_numpy(cast(name, as_array(name, tensor), dtype))
        raise TypeError(f"{name!r} is {tensor.dtype}, but needs the dtype {dtype}; cast it")
    return tensor.to(_TORCH_DTYPES[dtype], memory_format=torch.contiguous_format, copy=copy)


class TensorCodec(SpaceCodec):
    """A `SpaceCodec` whose leaves are tensors on a device."""

    def __init__(self, codec: SpaceCodec, device: torch.device) -> None:
        self.name = codec.name
        self.space = codec.space
        self.leaves, self.is_nested = codec.leaves, codec.is_nested
        self._device = device

    def split(self, batch: Any, count: int) -> list[Any]:
        return [
            checked_tensor(leaf.key, self._pick(leaf, batch), (count, *leaf.shape), self._device)
            for leaf in self.leaves
        ]

    def copy_for_rows(self, arrays: Sequence[Any]) -> list[Any]:
        return [cast_tensor(leaf.key, tensor, leaf.dtype) for leaf, tensor in zip(self.leaves, arrays)]

    def cast_for_rows(self, tensors: Sequence[Any]) -> list[Tensor]:
        """As `copy_for_rows`, but the results may share the tensors' memory."""
        return [cast_tensor(leaf.key, tensor, leaf.dtype, copy=False) for leaf, tensor in zip(self.leaves, tensors)]

    def copy_for_env(self, arrays: Sequence[Any]) -> list[Any]:
        return [cast_tensor(leaf.key, tensor, leaf.space.dtype) for leaf, tensor in zip(self.leaves, arrays)]
