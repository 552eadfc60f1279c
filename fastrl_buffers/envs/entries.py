"""The values of Text, Sequence and Graph spaces, whose leaves are ragged.

Inside a stepper, such a leaf is a numpy array of objects with lanes first. Each is a `str`, or an array that nothing
writes to, or 0 for an empty entry. It becomes a `Ragged` for the policy and for the rows.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import is_non_tensor

from ..core.dtypes import NUMPY_DTYPES
from ..core.leaves import Key, as_objects
from ..core.ragged import Kind, Ragged, offsets_of, ragged_of, ragged_of_text
from ..core.spec import is_text_space

OBJECT = np.dtype(object)
LINKS = spaces.Box(0, np.iinfo(np.int64).max, (2,), np.int64)  # The space of one of a Graph's `edge_links`.


def is_ragged_space(space: Any) -> bool:
    return isinstance(space, spaces.Sequence | spaces.Graph) or is_text_space(space)


def parts_of(space: Any) -> dict[str | None, Any]:
    """Returns the space of one element of each part: of a Graph's by its name, and of a Sequence's under None."""
    if isinstance(space, spaces.Sequence):
        return {None: space.feature_space}
    parts = {"nodes": space.node_space, "edges": space.edge_space, "edge_links": LINKS}
    return {name: part for name, part in parts.items() if part is not None}


def objects_of(entries: Iterable[Any], shape: Sequence[int] = (-1,)) -> np.ndarray:
    return np.fromiter(entries, OBJECT).reshape(shape)


def text_column(key: Key, values: Iterable[Any]) -> np.ndarray:
    column = objects_of(values)
    for value in column:
        if not isinstance(value, str):
            raise TypeError(f"{key!r} is text, but was given {value!r:.60}; give a str for each env")
    return column


def values_by_lane(key: Key, batch: Any, shape: tuple[int, ...]) -> list[Any]:
    """Returns the values of a Ragged, or of tuples or lists, that have this shape. They come as one flat list."""
    if isinstance(batch, Ragged):
        batch = as_objects(key, batch)
    values = [batch.tolist() if is_non_tensor(batch) else batch]
    for size in shape:
        for value in values:
            is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
            if not is_list or len(value) != size:
                given = f"{len(value)} of them" if is_list else f"{value!r:.60}"
                raise ValueError(f"{key!r} needs {list(shape)} entries, one for each env, but was given {given}")
        values = [inner for value in values for inner in value]
    return values


def is_by_key(batch: Any) -> bool:
    """Whether a batch has a column for each leaf, as a policy gives it, and not a value for each lane."""
    if isinstance(batch, tuple):
        return any(isinstance(part, Ragged) for part in batch)
    return isinstance(batch, Mapping) and not is_non_tensor(batch)


def filled_in(entry: Any, kind: Kind) -> Any:
    """Returns an empty entry in the place of 0."""
    if type(entry) is not int:
        return entry
    return "" if kind.is_text else np.empty((0, *kind.shape), NUMPY_DTYPES[kind.dtype])


def as_ragged(objects: np.ndarray, kind: Kind) -> Ragged:
    """Returns a copy of the entries."""
    entries = [filled_in(entry, kind) for entry in objects.ravel().tolist()]
    if kind.is_text:
        return ragged_of_text(objects_of(entries, objects.shape))
    values = np.concatenate(entries or [filled_in(0, kind)])
    return ragged_of(torch.from_numpy(values), offsets_of([*map(len, entries)]), objects.shape)
