"""How items are represented inside the library, and the checks that make their rows safe to copy by address.

Users give and get TensorDicts. Inside, an item takes these cheaper forms:

    leaves   A flat dict from each key to its tensor or array `[rows, ...]`. A nested key is a tuple of strings.
    Rows     A list of values that are known to fit a `Layout`, in the order of its keys. Our stages hand them to each
             other, so rows are checked once, where they enter from an env or from a user's code.

A stream's `Layout` (its keys, dtypes and shapes) is worked out once, from the first item.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import empty, ndarray
from tensordict import TensorDict, TensorDictBase, is_non_tensor
from torch import Size, Tensor, from_numpy
from torch.compiler import is_dynamo_compiling

from .devices import as_signed, send
from .private_apis import (
    Allocator,
    Matcher,
    cpu_allocator,
    flat_tensordict,
    inner_dict,
    tensor_matcher,
    unchecked_tensordict,
)

Key = str | tuple[str, ...]
CPU = torch.device("cpu")
NUMPY_DTYPES = {  # numpy's dtype for each of torch's that has one.
    from_numpy(empty(0, code)).dtype: np.dtype(code)
    for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16")
}
_ARRAY_DTYPES = frozenset(NUMPY_DTYPES.values())
_LEAF_TYPES = frozenset((Tensor, ndarray))
_HUGE_BYTES = 16 << 20  # Above this size numpy allocates faster than torch, since it asks for huge pages.
_MAX_MATCHERS = 256
_array_properties = attrgetter("dtype", "shape", "flags.carray")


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
    for key, value in tree.items():
        if type(value) in _LEAF_TYPES or not isinstance(value, Mapping) or is_non_tensor(value):
            leaves[key] = value
        else:
            leaves.update({(*key_path(key), *key_path(inner)): leaf for inner, leaf in flatten(value).items()})
    return leaves


def nest(leaves: Mapping[Key, Any]) -> dict[str, Any]:
    """Returns the leaves as nested plain dicts. It is the inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for key, leaf in leaves.items():
        *parents, name = key_path(key)
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = leaf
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
    """Converts `value` to a plain dense tensor without gradients, which may share its memory. Errors cite `name`."""
    if isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_nested or value.is_quantized:
            raise TypeError(f"{name!r} is a sparse, nested or quantized tensor; make it a plain dense one")
        if type(value) is Tensor and not (value.requires_grad or value.is_conj() or value.is_neg()):
            return value
        return value.detach().as_subclass(Tensor).resolve_conj().resolve_neg()
    try:
        if is_non_tensor(value):
            raise TypeError("it is NonTensorData")
        array = np.asarray(value)
        if not (array.flags.carray and array.dtype.isnative and min(array.strides, default=0) >= 0):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        return from_numpy(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name!r} must be a tensor or an array of numbers ({error}); encode or drop it") from error


def as_array(name: Key, value: Any) -> np.ndarray:
    """Converts `value` to a numpy array, which may share its memory. A dtype that numpy lacks becomes float32."""
    if type(value) is Tensor and value.dtype in NUMPY_DTYPES:
        return value.numpy(force=True)
    if type(value) is ndarray and value.dtype in _ARRAY_DTYPES and value.flags.carray:
        return value
    tensor = as_tensor(name, value)
    if tensor.dtype not in NUMPY_DTYPES:
        tensor = tensor.float()
    return tensor.numpy(force=True)


def take_rows(leaf: Tensor, rows: Tensor) -> Tensor:
    """Returns a copy of these rows."""
    signed = as_signed(leaf)
    taken = signed.index_select(0, rows if rows.device == leaf.device else send(rows, leaf.device))
    return taken if signed is leaf else taken.view(leaf.dtype)


# Items


def as_item(item: "Rows | TensorDictBase") -> TensorDictBase:
    """Converts `Rows` on the CPU to the TensorDict that users get. Anything else is returned as it is."""
    return to_tensordict(item.leaves(), (item.count,)) if type(item) is Rows else item


def with_batch_size(leaves: Mapping[Key, Tensor], batch_size: tuple[int, ...]) -> dict[Key, Tensor]:
    """Returns leaves `[rows, ...]` as `[*batch_size, ...]`."""
    return {key: leaf.reshape((*batch_size, *leaf.shape[1:])) for key, leaf in leaves.items()}


def as_tensors(leaves: Mapping[Key, Any]) -> dict[Key, Tensor]:
    return {key: as_tensor(key, leaf) for key, leaf in leaves.items()}


def as_arrays(leaves: Mapping[Key, Any]) -> dict[str, Any]:
    """Converts leaves to nested plain dicts of numpy arrays."""
    return nest({key: as_array(key, leaf) for key, leaf in leaves.items()})


def to_tensordict(
    leaves: dict[Key, Tensor], batch_size: tuple[int, ...], device: torch.device | None = None
) -> TensorDict:
    """Builds a TensorDict of the leaves, moved to `device`. It does not check that they fit `batch_size`."""
    if device is not None:
        leaves = {key: leaf.to(device) for key, leaf in leaves.items()}
    nested = tuple in map(type, leaves)  # Whether any key is a tuple.
    if device is None and not nested and not is_dynamo_compiling():
        return flat_tensordict(leaves, Size(batch_size))
    return unchecked_tensordict(nest(leaves) if nested else leaves, Size(batch_size), device, nested=nested)


def leaves_and_count(item: Any) -> tuple[dict[Key, Any], int]:
    """Returns the leaves and row count of `Rows`, a TensorDict with one batch dimension, or a mapping of arrays."""
    item_type = type(item)  # Exact types are tested first, since `isinstance` with an abstract class is slow.
    if item_type is Rows:
        return dict(zip(item.layout.keys, item.values)), item.count

    if item_type is TensorDict or (item_type is not dict and isinstance(item, TensorDictBase)):
        size = item.batch_size
        if len(size) != 1:
            raise ValueError(
                f"an item needs one batch dimension, but its batch_size is {list(size)}; "
                "give it batch_size=[rows], or call .reshape(-1)"
            )
        leaves = inner_dict(item).copy() if item_type is TensorDict else dict(item.items())
        if not _LEAF_TYPES.issuperset(map(type, leaves.values())):
            leaves = flatten(leaves)
        return leaves, size[0]

    if item_type is not dict and not isinstance(item, Mapping):
        raise TypeError(f"an item must be a TensorDict or a mapping of arrays, not {item_type.__name__}")
    leaves = flatten(item)
    for key, leaf in leaves.items():  # The first leaf gives the count. `Layout.check` holds the others to it.
        shape = leaf.shape if isinstance(leaf, np.ndarray) else as_tensor(key, leaf).shape
        if not shape:
            raise ValueError(f"{key!r} is a scalar, but every key needs a first dimension that counts rows")
        return leaves, shape[0]
    return leaves, 0


# Layouts


class Field(NamedTuple):
    """One key's dtype, and its shape per row."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


class Layout:
    """The keys, dtypes and shapes of a stream's rows, and where each key lies in a row that is packed into bytes.

    The keys are packed side by side, in order. With `within`, they keep the offsets that they have in that layout.

    Attributes:
        fields: Each key's dtype and shape.
        device: The device of the rows.
        device_or_none: The `device` to give `to_tensordict`: None for the CPU, where nothing needs moving.
        offsets: Each key's first byte in a packed row.
        width: The bytes in a packed row.
        nbytes: The bytes of its own keys in a row, which is less than `width` in a selection.
        columns: Each key's offset and size in bytes, as the int64 `[keys, 2]` that `kernels.memory` takes.
        fits_numpy: Whether numpy arrays can hold the rows: they are on the CPU, and numpy has all their dtypes.
    """

    def __init__(self, fields: dict[Key, Field], device: torch.device = CPU, *, within: "Layout | None" = None) -> None:
        self.fields = fields
        self.keys = tuple(fields)
        self.device = device
        self.device_or_none = None if device == CPU else device
        self.fits_numpy = device == CPU and all(field.dtype in NUMPY_DTYPES for field in fields.values())

        self.offsets: dict[Key, int] = {} if within is None else within.offsets
        self.width: int = 0 if within is None else within.width
        if within is None:
            for key, field in fields.items():
                self.offsets[key] = self.width
                self.width += field.nbytes
        columns = [(self.offsets[key], field.nbytes) for key, field in fields.items()]
        self.columns = np.array(columns, np.int64).reshape(-1, 2)
        self.nbytes = sum(size for _, size in columns)

        self._get_values = itemgetter(*self.keys) if len(fields) > 1 else None  # With one key it returns no tuple.
        self._array_specs = [(field.shape, NUMPY_DTYPES.get(field.dtype)) for field in fields.values()]
        self._matchers: dict[int, Matcher] = {}  # By row count, a fast test for values like the last that passed.
        self._twin: Layout | None = None  # The last other layout that was found to have the same keys and fields.
        self._last_allocator: tuple[tuple[int, ...], Allocator] | tuple[None, None] = None, None  # With its size.

    @classmethod
    def of(cls, leaves: Mapping[Key, Any], device: torch.device | None = None) -> "Layout":
        """Returns the layout of these leaves. By default its device is that of the first leaf that is off the CPU."""
        if not leaves:
            raise ValueError("an item has no keys; it needs at least one tensor")
        _check_keys(leaves)
        tensors = as_tensors(leaves)
        device = device or next((leaf.device for leaf in tensors.values() if not leaf.is_cpu), CPU)
        return cls({key: Field(leaf.dtype, tuple(leaf.shape[1:])) for key, leaf in tensors.items()}, device)

    def to_json(self) -> list[Any]:
        """Returns `[key path, dtype name, shape]` for each key."""
        return [[[*key_path(key)], dtype_name(dtype), [*shape]] for key, (dtype, shape) in self.fields.items()]

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Layout":
        return cls({key_of(key): Field(dtype_named(dtype), tuple(shape)) for key, dtype, shape in fields})

    def select(self, keys: Iterable[Key]) -> "Layout":
        """Returns the layout of some of the keys, each at the offset that it has in this layout's rows."""
        return Layout({key: self.fields[key] for key in keys}, self.device, within=self)

    def has(self, name: str) -> bool:
        """Whether `name` is a key, or has keys nested below it."""
        return any(key_path(key)[0] == name for key in self.keys)

    def check(self, leaves: Mapping[Key, Any], count: int) -> "Rows":
        """Checks that the leaves are `count` rows of this layout, and makes them safe to copy by address."""
        try:
            values = self._get_values(leaves) if self._get_values else [leaves[key] for key in self.keys]
        except KeyError:
            raise self._wrong_keys_error(leaves) from None
        if len(leaves) != len(values):
            raise self._wrong_keys_error(leaves)

        matches = self._matchers.get(count)
        if matches is not None and matches(*values):  # The usual case: the values are just like the last ones.
            return Rows(self, count, values)

        matches = self._array_matcher(count) if self.fits_numpy else None
        if matches is None or not matches(*values):
            values = [self._conform(key, leaves[key], (count, *field.shape)) for key, field in self.fields.items()]
            matches = tensor_matcher(values)
        if len(self._matchers) > _MAX_MATCHERS:
            self._matchers.clear()
        self._matchers[count] = matches
        return Rows(self, count, values)

    def adopt(self, rows: "Rows") -> "Rows":
        """Returns rows of another layout as rows of this one. If the two agree, the values need no second check."""
        other = rows.layout
        if other is not self._twin:
            if (other.keys, other.fields, other.device) != (self.keys, self.fields, self.device):
                return self.check(*leaves_and_count(rows))
            self._twin = other
        return Rows(self, rows.count, rows.values)

    def empty(self, size: tuple[int, ...]) -> list[Tensor]:
        """Returns an uninitialised CPU tensor `[*size, ...]` for each key."""
        last_size, allocate = self._last_allocator
        if allocate is None or size != last_size:
            if self.fits_numpy and math.prod(size) * self.nbytes > _HUGE_BYTES:
                return [*map(from_numpy, self.empty_arrays(size))]
            allocate = cpu_allocator([((*size, *shape), dtype) for dtype, shape in self.fields.values()])
            self._last_allocator = size, allocate  # One attribute, so that no thread sees a mismatched pair.
        return allocate()

    def empty_arrays(self, size: tuple[int, ...]) -> list[np.ndarray]:
        """Returns an uninitialised numpy array `[*size, ...]` for each key. The layout must fit numpy."""
        return [empty(size + shape, dtype) for shape, dtype in self._array_specs]

    def __getstate__(self) -> dict[str, Any]:
        return {"fields": self.fields, "device": self.device, "offsets": self.offsets, "width": self.width}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Layout.__init__(self, self.fields, self.device, within=self)  # It keeps the offsets, and works out the rest.

    def _array_matcher(self, count: int) -> Matcher:
        """Returns a function that says whether its arguments are contiguous numpy arrays of `count` of these rows."""
        expected = [(dtype, (count, *shape), True) for shape, dtype in self._array_specs]
        return lambda *values: {*map(type, values)} == {ndarray} and [*map(_array_properties, values)] == expected

    def _conform(self, key: Key, leaf: Any, shape: tuple[int, ...]) -> Tensor:
        """Converts a leaf to a contiguous tensor on this layout's device. A wrong dtype or shape raises."""
        tensor = as_tensor(key, leaf)
        dtype = self.fields[key].dtype
        if tensor.dtype is not dtype:
            raise TypeError(f"{key!r} has dtype {tensor.dtype}, but these rows store it as {dtype}; cast it")
        if tensor.shape != shape:
            raise ValueError(
                f"{key!r} has shape {list(tensor.shape)}, but {shape[0]} rows of it need {list(shape)}: "
                "all keys share the first dimension, and the first item fixed the rest"
            )
        if tensor.device != self.device:
            if tensor.is_meta:
                raise ValueError(f"{key!r} is on the meta device and has no data; pass a real tensor")
            tensor = tensor.to(self.device)
        return tensor.contiguous()

    def _wrong_keys_error(self, leaves: Mapping[Key, Any]) -> ValueError:
        faults = []
        if missing := [key for key in self.keys if key not in leaves]:
            faults.append(f"lacks {missing}")
        if extra := [key for key in leaves if key not in self.fields]:
            faults.append(f"has the new keys {extra}")
        return ValueError(f"this item {' and '.join(faults)}; every item needs the same keys as the first")


def _check_keys(leaves: Mapping[Key, Any]) -> None:
    """Raises unless each key is a string or a tuple of several, and no key is both a leaf and the parent of others."""
    parents = {key_path(key)[:depth] for key in leaves for depth in range(1, len(key_path(key)))}
    for key in leaves:
        path = key_path(key)
        is_short_tuple = isinstance(key, tuple) and len(key) < 2
        if is_short_tuple or path in parents or not all(type(part) is str for part in path):
            raise TypeError(f"{key!r} cannot be a key: use a string, or a tuple of them for a nested leaf")


class Rows:
    """`count` rows whose `values` are contiguous, and have the dtypes, shapes and device of `layout`.

    There is one value for each of the layout's keys, in order. The values are all tensors, or all numpy arrays.
    """

    __slots__ = ("count", "layout", "values")

    def __init__(self, layout: Layout, count: int, values: Sequence[Any]) -> None:
        self.layout = layout
        self.count = count
        self.values = values

    @property
    def tensors(self) -> list[Tensor]:
        return [from_numpy(value) if type(value) is ndarray else value for value in self.values]

    def leaves(self) -> dict[Key, Tensor]:
        return dict(zip(self.layout.keys, self.tensors))
