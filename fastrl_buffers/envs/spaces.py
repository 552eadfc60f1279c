"""Values of gymnasium spaces as flat lists of arrays, one for each leaf, with lanes first."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from tensordict import TensorDictBase

from ..core.layout import Key, as_array


def numbers(name: Key, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """`value` as an array of exactly `shape`, which may share its memory."""
    if type(value) is not np.ndarray or value.dtype.kind not in "biuf":
        value = as_array(name, value)
    if value.shape != shape:
        raise wrong_shape(name, value.shape, shape)
    return value


def wrong_shape(name: Key, found: Sequence[int], shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"{name!r} has shape {list(found)}, but needs {list(shape)}: {list(shape[1:])} for each of {shape[0]} env(s)"
    )


def reward_shape(found: Sequence[int], count: int) -> tuple[int, ...]:
    """What rewards of the shape `found` must be: `[count]`, or `[count, K]` for two or more signals."""
    return (count, found[1]) if len(found) == 2 and found[1] > 1 else (count,)


def rewards(given: Any, count: int) -> np.ndarray:
    """The rewards of a vector env, or a sequence of single envs' own."""
    try:
        array = np.asarray(given)
        if array.shape == (count,) and array.dtype.kind in "biuf":
            return array
    except (ValueError, TypeError, RuntimeError):  # Ragged, or tensors that numpy cannot read.
        pass
    if isinstance(given, tuple | list) and len(given) == count:
        return stack("reward", given, reward_shape((count, *as_array("reward", given[0]).shape), count)[1:])
    return numbers("reward", array := as_array("reward", given), reward_shape(array.shape, count))


def frames(images: Any) -> np.ndarray:
    """One array of what each env rendered."""
    return stack("pixels", images, as_array("pixels", images[0]).shape)


def cast(name: Key, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A contiguous copy. Floats may be rounded, but no value is cut down to fit an integer or a bool."""
    if array.dtype is dtype or dtype.kind == "f" or array.dtype == dtype:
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
    key: Key
    route: tuple[Any, ...]  # The subscripts that lead to it in a value of the whole space.
    space: Any
    shape: tuple[int, ...]
    dtype: np.dtype  # In the stream.


class SpaceCodec:
    """One env's observation or action space. Floats are stored as `floats`, or with None as the space's.

    With a `team`, the space is one agent's, and that shape leads each leaf's own.
    """

    def __init__(self, name: str, space: Space[Any], floats: np.dtype | None, team: tuple[int, ...] = ()) -> None:
        self.name, self.space = name, space
        self.leaves = [leaf._replace(shape=(*team, *leaf.shape)) for leaf in self._walk(space, (), floats)]

    _keys = cached_property(lambda self: [leaf.key for leaf in self.leaves])
    _dtypes = cached_property(lambda self: [leaf.dtype for leaf in self.leaves])
    _own_dtypes = cached_property(lambda self: [leaf.space.dtype for leaf in self.leaves])

    def _walk(self, space: Any, route: tuple[Any, ...], floats: np.dtype | None) -> Iterator[Leaf]:
        key = (self.name, *map(str, route)) if route else self.name
        if isinstance(space, spaces.Dict | spaces.Tuple) and len(space):
            for name, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
                yield from self._walk(child, (*route, name), floats)
        elif isinstance(space, spaces.Discrete):
            yield Leaf(key, route, space, (), np.dtype(np.int64))
        elif isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
            dtype = np.dtype(space.dtype)
            yield Leaf(key, route, space, space.shape, floats if floats is not None and dtype.kind == "f" else dtype)
        else:
            wrappers = "TransformObservation or FilterObservation" if self.name == "obs" else "TransformAction"
            raise TypeError(
                f"{key!r} is a {type(space).__name__} space, which has no fixed shape of numbers; give it one "
                f"with the wrapper gymnasium.wrappers.{wrappers}"
            )

    def _pick(self, leaf: Leaf, value: Any) -> Any:
        for step in leaf.route:
            by_name = isinstance(value, Mapping)
            if by_name and (isinstance(value, TensorDictBase) or step not in value):
                step = str(step)
            if not (step in value if by_name else isinstance(value, Sequence) and step in range(len(value))):
                raise ValueError(f"{leaf.key!r} is missing: the value must nest as the space {self.space} does")
            value = value[step]
        return value

    def split(self, batch: Any, count: int) -> list[np.ndarray]:
        """The leaves of a vector env's value for `count` lanes, not yet cast or copied."""
        return [
            numbers(leaf.key, self._pick(leaf, batch) if leaf.route else batch, (count, *leaf.shape))
            for leaf in self.leaves
        ]

    def stack(self, values: Sequence[Any]) -> list[np.ndarray]:
        """The leaves of single envs' values, not yet cast."""
        return [
            stack(leaf.key, [self._pick(leaf, value) for value in values] if leaf.route else values, leaf.shape)
            for leaf in self.leaves
        ]

    def store(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Copies in the stream's dtypes."""
        return [*map(cast, self._keys, arrays, self._dtypes)]

    def for_env(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Copies in the space's dtypes."""
        return [*map(cast, self._keys, arrays, self._own_dtypes)]

    def nest(self, parts: Sequence[Any]) -> Any:
        """One part for each leaf, in the space's dicts and tuples."""
        return _nest(self.space, iter(parts))


def _nest(space: Space[Any], parts: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {name: _nest(child, parts) for name, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nest(child, parts) for child in space)
    return next(parts)


def stack(name: Key, values: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    """One array of the values, each of `shape`."""
    try:
        array = np.array(values)
        if array.shape[1:] == shape and array.dtype.kind in "biuf":
            return array
    except (ValueError, TypeError, RuntimeError):  # Ragged, or tensors that numpy cannot read.
        array = np.concatenate([numbers(name, as_array(name, value)[None], (1, *shape)) for value in values])
    return numbers(name, array, (len(values), *shape))
