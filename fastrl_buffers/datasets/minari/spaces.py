"""Converts between the gymnasium spaces that a Minari dataset stores and the keys of the stream."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from ...core.dtypes import NUMPY_DTYPES
from ...core.files import BadFile, check_nesting, import_optional
from ...core.leaves import Field, Key, keys_under, nest
from ...core.spec import is_text_space
from ..text import is_text_field

_NO_TEXT = spaces.Text(0, min_length=0, charset="")


class SpaceLeaf(NamedTuple):
    """A part of a nested space that is not itself a Dict or a Tuple."""

    key: Key  # In the stream.
    route: tuple[str | int, ...]  # The subscripts that lead to it in a value of the whole space.
    space: Any


def space_leaves(top: str, space: Space[Any], route: tuple[str | int, ...] = ()) -> Iterator[SpaceLeaf]:
    """Yields the leaves of a space whose values go under the key `top`."""
    if isinstance(space, spaces.Dict):
        for name, inner in space.items():
            yield from space_leaves(top, inner, (*route, name))
    elif isinstance(space, spaces.Tuple):
        for position, inner in enumerate(space):
            yield from space_leaves(top, inner, (*route, position))
    else:
        yield SpaceLeaf((top, *map(str, route)) if route else top, route, space)


# Reading


def read_space(file: Path, metadata: Mapping[str, Any], name: str, env: object) -> Space[Any]:
    """Returns the space that the metadata stores under `name`, or else the env's attribute of that name."""
    if name not in metadata:
        if not hasattr(env, name):
            raise BadFile(file, f"it has no {name}, and making the env that it names would run its code; pass env=")
        return getattr(env, name)

    def check_box(entry: dict[str, Any]) -> dict[str, Any]:
        """Keeps a Box from allocating bounds of any size that the file declares."""
        if entry.get("type") == "Box" and not np.shape(entry["low"]) == np.shape(entry["high"]) == (*entry["shape"],):
            raise BadFile(file, f"its {name} declares the shape {entry['shape']}, but its bounds have another")
        return entry

    serialization = import_optional("minari.serialization", "minari")
    return serialization.deserialize_space(check_nesting(file, json.loads(metadata[name], object_hook=check_box)))


# Writing


def space_to_store(top: str, fields: Mapping[Key, Field], env_space: Space[Any] | None, strict: bool) -> Space[Any]:
    """Returns a space for the keys under `top`, with the bounds of `env_space` wherever that fits the rows.

    A key that does not fit becomes a Box without bounds, or with `strict` raises. Text for which the env has
    no Text gets one that holds only "", and that `TextBounds` makes fit.
    """
    env_leaves = {} if env_space is None else {leaf.key: leaf.space for leaf in space_leaves(top, env_space)}
    leaves: dict[Key, Space[Any]] = {}
    for key in keys_under(fields, top):
        if is_text_field(fields[key]):
            own = env_leaves.get(key)
            if strict and not is_text_space(own):
                raise ValueError(f"{key!r} is text, but env has {own} there; leave env out")
            leaves[key] = own if isinstance(own, spaces.Text) else _NO_TEXT
            continue
        dtype = NUMPY_DTYPES.get(fields[key].dtype, np.dtype(np.float32))
        shape = fields[key].shape
        space = _fitted(env_leaves.get(key), dtype, shape)
        if space is None and strict:
            raise ValueError(
                f"{key!r} is {dtype} of shape {list(shape)}, but env has {env_leaves.get(key)} there; leave env out"
            )
        leaves[key] = _unbounded_box(dtype, shape) if space is None else space
    return _nested_space(nest(leaves)[top])


class TextBounds:
    """The longest text and the characters that were seen of each key that has no Text space of its own."""

    def __init__(self, leaves: Iterable[SpaceLeaf]) -> None:
        self._longest = {leaf.key: 0 for leaf in leaves if leaf.space is _NO_TEXT}
        self._characters: dict[Key, set[str]] = {key: set() for key in self._longest}

    def __len__(self) -> int:
        return len(self._longest)

    def __contains__(self, key: Key) -> bool:
        return key in self._longest

    def add(self, arrays: Mapping[Key, np.ndarray]) -> None:
        for key in self._longest:
            texts = set(arrays[key].tolist())
            self._longest[key] = max(self._longest[key], *map(len, texts))
            self._characters[key].update(*texts)

    def applied_to(self, top: str, space: Space[Any]) -> Space[Any]:
        """Returns the space with a Text that holds all that was seen in the place of each of those keys."""
        leaves = {leaf.key: leaf.space for leaf in space_leaves(top, space)}
        for key in leaves.keys() & self._longest.keys():
            leaves[key] = spaces.Text(self._longest[key], min_length=0, charset="".join(sorted(self._characters[key])))
        return _nested_space(nest(leaves)[top])


def _fitted(space: Space[Any] | None, dtype: np.dtype, shape: tuple[int, ...]) -> Space[Any] | None:
    """Returns the space in the rows' dtype, or None if it does not describe such rows."""
    if isinstance(space, spaces.Discrete) and (dtype, shape) == (np.int64, ()):
        return spaces.Discrete(int(space.n), start=int(space.start))
    if isinstance(space, spaces.Box) and space.shape == shape and dtype.kind == space.low.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return spaces.Box(space.low.astype(dtype), space.high.astype(dtype), shape, dtype.type)
    if space is not None and (space.dtype, space.shape) == (dtype, shape):
        return space
    return None


def _unbounded_box(dtype: np.dtype, shape: tuple[int, ...]) -> spaces.Box:
    low: float
    high: float
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    elif dtype.kind == "b":
        low, high = 0, 1
    else:
        low, high = -np.inf, np.inf
    return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype.type)


def _nested_space(tree: dict[str, Any] | Space[Any]) -> Space[Any]:
    """Joins nested dicts of spaces into one space. A dict with the keys "0", "1", ... becomes a Tuple."""
    if not isinstance(tree, dict):
        return tree
    positions = [str(i) for i in range(len(tree))]
    if tree.keys() == set(positions):
        return spaces.Tuple(_nested_space(tree[position]) for position in positions)
    return spaces.Dict({name: _nested_space(inner) for name, inner in tree.items()})


def nested_like(space: Any, tree: Any) -> Any:
    """Returns nested dicts of arrays as Minari takes them: with tuples for a Tuple, and lists for a Text."""
    if isinstance(space, spaces.Tuple):
        return tuple(nested_like(inner, tree[str(i)]) for i, inner in enumerate(space))
    if isinstance(tree, dict):
        return {name: nested_like(inner, tree[name]) for name, inner in space.items()}
    return tree.tolist() if is_text_space(space) else tree


def is_within_bounds(values: np.ndarray, space: Space[Any]) -> bool:
    """Returns whether all rows lie in a Discrete, a Box or a Text. Other spaces are not checked."""
    if isinstance(space, spaces.Text):
        return all(map(space.contains, set(values.tolist())))
    if isinstance(space, spaces.Discrete):
        return bool(space.start <= values.min() and values.max() < space.start + space.n)
    if isinstance(space, spaces.Box):
        return not ((values.min(0) < space.low) | (values.max(0) > space.high)).any()
    return True
