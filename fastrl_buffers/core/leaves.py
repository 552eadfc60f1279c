"""Leaves: an item as a flat dict from each key to its tensor or array. A nested key is a tuple of strings."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from tensordict import TensorDict, TensorDictBase, is_non_tensor, is_tensorclass
from torch import Size, Tensor, from_numpy
from torch.compiler import is_dynamo_compiling

from .devices import as_signed, send
from .dtypes import NUMPY_DTYPES, TORCH_DTYPES
from .private_apis import inner_dict, tensordict_around, unchecked_tensordict
from .ragged import TEXT, Kind, Ragged, is_text, ragged_of_text

Key = str | tuple[str, ...]
CPU = torch.device("cpu")
_LEAF_TYPES = frozenset((Tensor, ndarray))


# Keys


def key_path(key: Key) -> tuple[str, ...]:
    """Returns the key as a tuple: "obs" gives ("obs",)."""
    return key if isinstance(key, tuple) else (key,)


def key_of(parts: Sequence[str]) -> Key:
    """Returns the key with these parts. It is the inverse of `key_path`."""
    return tuple(parts) if parts[1:] else parts[0]


def keys_under(keys: Iterable[Key], top: Key) -> list[Key]:
    """Returns the keys that are `top` or are nested below it."""
    prefix = key_path(top)
    return [key for key in keys if key_path(key)[: len(prefix)] == prefix]


def flatten(tree: Mapping[Any, Any]) -> dict[Key, Any]:
    """Returns the leaves of nested mappings. A top-level leaf keeps its string key, and a nested one gets a tuple."""
    leaves: dict[Key, Any] = {}
    for key, value in (inner_dict(tree) if type(tree) is TensorDict and not is_dynamo_compiling() else tree).items():
        if type(value) in _LEAF_TYPES or not _has_leaves(value):
            leaves[key] = value
        else:
            top = key_path(key)
            for inner, leaf in flatten(value).items():
                leaves[top + inner if isinstance(inner, tuple) else (*top, inner)] = leaf
    return leaves


def _has_leaves(value: object) -> bool:
    if type(value) is dict or type(value) is TensorDict:  # The other tests are slow.
        return True
    if type(value) in (Ragged, list, str):
        return False
    return (isinstance(value, Mapping) or is_tensorclass(value)) and not is_non_tensor(value)


def overwritten(leaves: dict[Key, Any], new: dict[Key, Any]) -> dict[Key, Any]:
    """Returns `leaves | new`, where a new key also takes the place of those that are nested below or above it."""
    merged = leaves | new
    if len(merged) > len(leaves) and tuple in map(type, merged):
        for key in leaves.keys() - new.keys():
            if keys_under(new, key) or any(keys_under([key], top) for top in new):
                del merged[key]
    return merged


def nest(leaves: Mapping[Key, Any]) -> dict[str, Any]:
    """Returns the leaves as nested plain dicts. It is the inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for key, leaf in leaves.items():
        if type(key) is not tuple:
            tree[key] = leaf  # type: ignore[index]
            continue
        branch = tree
        for parent in key[:-1]:
            branch = branch.get(parent) or branch.setdefault(parent, {})
        branch[key[-1]] = leaf
    return tree


# Single values


def dtype_name(dtype: torch.dtype) -> str:
    """Returns the name under which files store a dtype, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    """Returns the dtype that has this `dtype_name`."""
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} names no dtype of torch")
    return dtype


def as_tensor(name: Key, value: Any) -> Tensor:
    """Converts `value` to a plain dense tensor or a Ragged, without gradients. It may share the value's memory.

    Errors cite `name`.
    """
    if isinstance(value, Tensor):
        if type(value) is Ragged:
            return value.detach() if value.requires_grad else value
        if value.layout is not torch.strided or value.is_nested or value.is_quantized:
            raise TypeError(f"{name!r} is a sparse, nested or quantized tensor; make it a plain dense one, or a Ragged")
        if type(value) is Tensor and not (value.requires_grad or value.is_conj() or value.is_neg()):
            return value
        return value.detach().as_subclass(Tensor).resolve_conj().resolve_neg()
    try:
        if (
            type(value) is ndarray
            and value.flags.carray
            and value.size
            and 1 not in value.shape
            and value.dtype in TORCH_DTYPES
        ):
            return from_numpy(value)  # Its strides are the usual ones.
        if is_non_tensor(value):
            value = value.tolist()
            if not is_text(value):
                raise TypeError("it is NonTensorData")
        if is_text(value):
            return ragged_of_text(value)
        array = np.asarray(value)
        has_odd_stride = any(stride < 0 or stride % (array.itemsize or 1) for stride in array.strides)
        if has_odd_stride or not (array.flags.carray and array.dtype.isnative):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        return from_numpy(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{name!r} must be a tensor, an array of numbers or text ({error}); encode or drop it, or if its rows "
            "differ in length, give it as fb.Ragged(rows)"
        ) from error


def as_dense(name: Key, value: Any) -> Tensor:
    """As `as_tensor`, where a Ragged will not do."""
    tensor = as_tensor(name, value)
    if type(tensor) is Ragged:
        raise not_dense_error(name, tensor.kind)
    return tensor


def not_dense_error(name: Key, kind: Kind, owner: str = "it") -> TypeError:
    return TypeError(
        f"{name!r} is {kind}, but {owner} needs numbers of a fixed shape there; make those from its padded() or "
        "flat(), or keep it under another key"
    )


def as_array(name: Key, value: Any) -> np.ndarray:
    """Converts `value` to a numpy array, which may share its memory. A dtype that numpy lacks becomes float32."""
    if type(value) is Tensor and value.dtype in NUMPY_DTYPES:
        return value.numpy(force=True)
    if type(value) is ndarray and value.dtype in TORCH_DTYPES and value.flags.carray:
        return value
    tensor = as_dense(name, value)
    if tensor.dtype not in NUMPY_DTYPES:
        tensor = tensor.float()
    return tensor.numpy(force=True)


def take_rows(leaf: Tensor, rows: Tensor) -> Tensor:
    """Returns a copy of these rows."""
    if type(leaf) is Ragged:
        return leaf.index_select(0, rows).clone()
    signed = as_signed(leaf)
    taken = signed.index_select(0, rows if rows.device == leaf.device else send(rows, leaf.device))
    return taken if signed is leaf else taken.view(leaf.dtype)


def put_rows(leaf: Tensor, rows: Tensor, values: Tensor) -> None:
    """Overwrites these rows."""
    as_signed(leaf).index_copy_(0, send(rows, leaf.device), send(as_signed(values), leaf.device))


# Items


def copied(item: Any) -> Any:
    """Returns a copy of the tensors and arrays of any item, which need not have rows."""
    if isinstance(item, ndarray):
        return item.copy()
    if type(item) is dict:
        return {key: copied(value) for key, value in item.items()}
    return item.clone() if isinstance(item, Tensor | TensorDictBase) else item


def with_batch_size(leaves: Mapping[Key, Tensor], batch_size: tuple[int, ...]) -> dict[Key, Tensor]:
    """Returns leaves `[rows, ...]` as `[*batch_size, ...]`."""
    if len(batch_size) == 1:
        return dict(leaves)
    return {key: leaf.reshape((*batch_size, *leaf.shape[1:])) for key, leaf in leaves.items()}


def as_tensors(leaves: Mapping[Key, Any]) -> dict[Key, Tensor]:
    return {key: as_tensor(key, leaf) for key, leaf in leaves.items()}


def as_arrays(leaves: Mapping[Key, Any]) -> dict[str, Any]:
    """Converts leaves to nested plain dicts of numpy arrays."""
    arrays: dict[Any, Any] = {
        key: as_objects(key, leaf) if type(leaf) is Ragged else as_array(key, leaf) for key, leaf in leaves.items()
    }
    return nest(arrays) if tuple in map(type, arrays) else arrays


def as_objects(name: Key, ragged: Any) -> np.ndarray:
    """Returns the entries as strings or as arrays, in an array of objects that has the batch's shape."""
    entries = ragged.cpu().reshape(-1).tolist()
    objects = entries if ragged.is_text else (as_array(name, entry) for entry in entries)
    return np.fromiter(objects, object, len(entries)).reshape(ragged.shape)


def to_tensordict(
    leaves: dict[Key, Tensor], batch_size: tuple[int, ...], device: torch.device | None = None
) -> TensorDict:
    """Builds a TensorDict of the leaves, moved to `device`. It does not check that they fit `batch_size`."""
    if device is not None:
        leaves = {key: leaf.to(device) for key, leaf in leaves.items()}
    nested = tuple in map(type, leaves)  # Whether any key is a tuple.
    if device is None and not is_dynamo_compiling():
        size = batch_size if type(batch_size) is Size else Size(batch_size)
        return _nested_tensordict(nest(leaves), size) if nested else tensordict_around(leaves.copy(), size)
    return unchecked_tensordict(nest(leaves) if nested else leaves, Size(batch_size), device, nested=nested)


def _nested_tensordict(tree: dict[str, Any], size: Size) -> TensorDict:
    for key, value in tree.items():
        if type(value) is dict:
            tree[key] = _nested_tensordict(value, size)
    return tensordict_around(tree, size)


def are_plain_leaves(entries: dict[Any, Any]) -> bool:
    """Whether each entry is a tensor or an array, under a key that is not nested."""
    return _LEAF_TYPES.issuperset(map(type, entries.values())) and tuple not in map(type, entries)


def leaves_of(item: TensorDictBase) -> dict[Key, Any]:
    """As `flatten`, and quicker."""
    leaves = inner_dict(item).copy() if type(item) is TensorDict else dict(item.items())
    return leaves if _LEAF_TYPES.issuperset(map(type, leaves.values())) else flatten(leaves)


# Fields


class Field(NamedTuple):
    """One key's dtype, and its shape per row."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def with_shape(self, shape: tuple[int, ...]) -> "Field":
        return Field(self.dtype, shape)

    def to_json(self) -> list[Any]:
        return [dtype_name(self.dtype), [*self.shape]]

    @staticmethod
    def from_json(dtype: str, shape: Sequence[int], entry: Sequence[int] | str | None = None) -> "Field":
        if entry is None:
            return Field(dtype_named(dtype), tuple(shape))
        return RaggedField(TEXT if entry == "text" else Kind(dtype_named(dtype), tuple(entry)), tuple(shape))  # type: ignore[arg-type]

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {list(self.shape)}"


class RaggedField(Field):
    """That of a Ragged. Its `shape` counts the entries of a row, and is () unless a row has several steps or agents."""

    kind: Kind

    def __new__(cls, kind: Kind, shape: tuple[int, ...] = ()) -> "RaggedField":
        field = tuple.__new__(cls, (kind.dtype, shape))
        field.kind = kind
        return field

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.kind, self.shape

    @property
    def nbytes(self) -> int:
        """Those of the numbers that stand for its entries in a table's row."""
        return 8 * math.prod(self.shape)

    def with_shape(self, shape: tuple[int, ...]) -> Field:
        return RaggedField(self.kind, shape)

    def to_json(self) -> list[Any]:
        return [*super().to_json(), "text" if self.kind.is_text else [*self.kind.shape]]

    def __eq__(self, other: object) -> bool:
        return type(other) is RaggedField and (self.kind, self.shape) == (other.kind, other.shape)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.kind, self.shape))

    def __str__(self) -> str:
        return f"{list(self.shape)} of {self.kind}" if self.shape else str(self.kind)

    __repr__ = __str__


def field_of(leaf: Tensor) -> Field:
    """Returns that of a column `[rows, ...]`."""
    shape = tuple(leaf.shape[1:])
    return RaggedField(leaf.kind, shape) if type(leaf) is Ragged else Field(leaf.dtype, shape)


def check_leaf_keys(leaves: Mapping[Key, Any]) -> None:
    """Raises unless each key is a string or a tuple of several, and no key is both a leaf and the parent of others."""
    parents = {key_path(key)[:depth] for key in leaves for depth in range(1, len(key_path(key)))}
    for key in leaves:
        path = key_path(key)
        is_short_tuple = isinstance(key, tuple) and len(key) < 2
        if is_short_tuple or path in parents or not all(type(part) is str for part in path):
            raise TypeError(f"{key!r} cannot be a key: use a string, or a tuple of them for a nested leaf")
