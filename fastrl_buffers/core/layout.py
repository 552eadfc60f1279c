"""TensorDicts at the edges, flat lists of checked tensors or arrays inside."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import empty, ndarray
from tensordict import TensorDict, TensorDictBase, is_non_tensor
from torch import Tensor, from_numpy

from .private_apis import cpu_allocator, inner_dict, tensor_matcher, unchecked_tensordict

Key = str | tuple[str, ...]
CPU = torch.device("cpu")
NUMPY_DTYPES = {
    from_numpy(empty(0, code)).dtype: np.dtype(code)
    for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16")
}
_LEAVES, _ARRAY_DTYPES = frozenset((Tensor, ndarray)), frozenset(NUMPY_DTYPES.values())
_HUGE = 16 << 20  # Bytes from which numpy allocates faster, since it asks for huge pages.
_form = attrgetter("dtype", "shape", "flags.carray")


class Arrays(NamedTuple):
    """An item on its way between two of our stages, which saves them a tensor a key and a TensorDict."""

    leaves: dict[Key, np.ndarray]
    size: int


def as_item(item: Any) -> TensorDictBase:
    """An item as users get it."""
    if type(item) is not Arrays:
        return item
    return to_tensordict(dict(zip(item.leaves, map(from_numpy, item.leaves.values()))), (item.size,))


def flatten(tree: Mapping[Any, Any]) -> dict[Key, Any]:
    """The leaves of nested mappings, under a string at the top and a tuple of strings below it."""
    leaves: dict[Key, Any] = {}
    for key, value in tree.items():
        if type(value) in _LEAVES or not isinstance(value, Mapping) or is_non_tensor(value):
            leaves[key] = value
        else:
            leaves.update({(*key_path(key), *key_path(inner)): leaf for inner, leaf in flatten(value).items()})
    return leaves


def key_path(key: Key) -> tuple[str, ...]:
    return key if isinstance(key, tuple) else (key,)


def key_of(parts: Sequence[str]) -> Key:
    """The inverse of `path`."""
    return tuple(parts) if parts[1:] else parts[0]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is no dtype of torch")
    return dtype


def keys_under(keys: Iterable[Key], top: Key) -> list[Key]:
    """Those of the keys that are `top`, or lie below it."""
    return [key for key in keys if key_path(key)[: len(key_path(top))] == key_path(top)]


def to_tensordict(
    leaves: dict[Key, Tensor], batch_size: tuple[int, ...], device: torch.device | None = None
) -> TensorDict:
    """A TensorDict of leaves that are known to fit `batch_size`, moved to `device`.

    The one use of tensordict's private constructor, which skips checks that cost ten times its time.
    """
    if device is not None:
        leaves = {key: leaf.to(device) for key, leaf in leaves.items()}
    nested = tuple in map(type, leaves)
    return unchecked_tensordict(nest(leaves) if nested else leaves, torch.Size(batch_size), device, nested=nested)


def nest(leaves: Mapping[Key, Any]) -> dict[str, Any]:
    """The inverse of `flatten`, in plain dicts."""
    tree: dict[str, Any] = {}
    for key, leaf in leaves.items():
        *parents, name = key_path(key)
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = leaf
    return tree


def as_tensor(name: Key, value: Any) -> Tensor:
    """A plain dense tensor without gradients, which may share memory with `value`."""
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
    """An array on the host, which may share memory with `value`."""
    if type(value) is Tensor and value.dtype in NUMPY_DTYPES:
        return value.numpy(force=True)
    if type(value) is ndarray and value.dtype in _ARRAY_DTYPES and value.flags.carray:
        return value
    tensor = as_tensor(name, value)
    return (tensor if tensor.dtype in NUMPY_DTYPES else tensor.float()).numpy(force=True)


def as_arrays(leaves: Mapping[Key, Any]) -> dict[str, Any]:
    return nest({key: as_array(key, leaf) for key, leaf in leaves.items()})


def leaves_and_count(item: Any) -> tuple[dict[Key, Any], int]:
    """The leaves and row count of a TensorDict with one batch dimension, or of a mapping of arrays.

    The one use of a TensorDict's private dict, which saves a tenth of an `add`.
    """
    if type(item) is Arrays:
        return item
    if type(item) is TensorDict or (type(item) is not dict and isinstance(item, TensorDictBase)):  # That is slow.
        size = item.batch_size
        if len(size) != 1:
            raise ValueError(
                f"an item needs one batch dimension, but its batch_size is {list(size)}; "
                "give it batch_size=[rows], or call .reshape(-1)"
            )
        leaves = inner_dict(item).copy() if type(item) is TensorDict else dict(item.items())
        return (leaves if _LEAVES.issuperset(map(type, leaves.values())) else flatten(leaves)), size[0]
    if type(item) is not dict and not isinstance(item, Mapping):
        raise TypeError(f"an item must be a TensorDict or a mapping of arrays, not {type(item).__name__}")
    leaves = flatten(item)
    for key, leaf in leaves.items():
        shape = leaf.shape if isinstance(leaf, np.ndarray) else as_tensor(key, leaf).shape
        if not shape:
            raise ValueError(f"{key!r} is a scalar, but every key needs a first dimension that counts rows")
        return leaves, shape[0]
    return leaves, 0


def _array_recogniser(layout: "Layout", count: int) -> Callable[..., bool]:
    """Tells if its arguments are contiguous numpy arrays that hold `count` rows of the layout."""
    forms = [(dtype, (count, *shape), True) for shape, dtype in layout._array_forms]
    return lambda *values: {*map(type, values)} == {ndarray} and [*map(_form, values)] == forms


class Field(NamedTuple):
    """One key's dtype, and its shape per row."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


class Layout:
    """The keys, dtypes and shapes of a stream's rows, and their places in a packed row of `width` bytes."""

    def __init__(self, fields: dict[Key, Field], device: torch.device = CPU, *, within: "Layout | None" = None) -> None:
        self.fields, self.device = fields, device
        self.target = None if device == CPU else device  # As `pack` takes it: on the CPU nothing needs moving.
        self.keys = tuple(fields)
        self.offsets: dict[Key, int] = within.offsets if within else {}
        self.width: int = within.width if within else 0
        for key, field in () if within else fields.items():
            self.offsets[key] = self.width
            self.width += field.nbytes
        places = [(self.offsets[key], field.nbytes) for key, field in fields.items()]
        self.columns = np.array(places, np.int64).reshape(-1, 2)
        self.plain = device == CPU and all(field.dtype in NUMPY_DTYPES for field in fields.values())  # Arrays hold it.
        self._pick = itemgetter(*self.keys) if len(fields) > 1 else None
        self._known: dict[int, Callable[..., bool]] = {}  # By row count, what tells values that passed `check`.
        self._array_forms = [(shape, NUMPY_DTYPES.get(dtype)) for dtype, shape in fields.values()]
        self._allocator: tuple[Any, Any] = None, None  # For the last size given to `empty`.

    @classmethod
    def of(cls, leaves: Mapping[Key, Any], device: torch.device | None = None) -> "Layout":
        """The layout of these leaves, on `device`, or else on the first one that they use besides the CPU."""
        if not leaves:
            raise ValueError("an item has no keys; it needs at least one tensor")
        parents = {key_path(key)[:depth] for key in leaves for depth in range(1, len(key_path(key)))}
        for key in leaves:
            if (
                key == key_path(key)[:1]
                or key_path(key) in parents
                or not all(type(part) is str for part in key_path(key))
            ):
                raise TypeError(f"{key!r} cannot be a key: use a string, or a tuple of them for a nested leaf")
        tensors = {key: as_tensor(key, leaf) for key, leaf in leaves.items()}
        device = device or next((leaf.device for leaf in tensors.values() if not leaf.is_cpu), CPU)
        return cls({key: Field(leaf.dtype, tuple(leaf.shape[1:])) for key, leaf in tensors.items()}, device)

    def to_json(self) -> list[Any]:
        return [[[*key_path(key)], dtype_name(dtype), [*shape]] for key, (dtype, shape) in self.fields.items()]

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Layout":
        return cls({key_of(key): Field(dtype_named(dtype), tuple(shape)) for key, dtype, shape in fields})

    def select(self, keys: Iterable[Key]) -> "Layout":
        """Some of the keys, each at the place that it has in this layout's rows."""
        return Layout({key: self.fields[key] for key in keys}, self.device, within=self)

    def has(self, name: str) -> bool:
        """Whether `name` is a key, or the top of nested ones."""
        return any(key_path(key)[0] == name for key in self.keys)

    def check(self, leaves: Mapping[Key, Any], count: int) -> "Rows":
        """Checks that the leaves are `count` rows of this layout, and makes them safe to copy by address."""
        try:
            values = self._pick(leaves) if self._pick else [leaves[key] for key in self.keys]
        except KeyError:
            raise self._other_keys(leaves) from None
        if len(leaves) != len(values):
            raise self._other_keys(leaves)
        known = self._known.get(count)
        if known is None or not known(*values):
            if not (self.plain and (known := _array_recogniser(self, count))(*values)):
                values = [self._conform(key, leaves[key], (count, *field.shape)) for key, field in self.fields.items()]
                known = tensor_matcher(values)
            if len(self._known) > 256:
                self._known.clear()
            self._known[count] = known  # type: ignore[assignment]
        return Rows(self, count, values)

    def empty(self, size: tuple[int, ...]) -> list[Tensor]:
        """Uninitialised CPU tensors for a batch of rows."""
        cached, allocate = self._allocator
        if cached != size:
            if self.plain and math.prod(size) * self.width > _HUGE:
                return [*map(from_numpy, self.empty_arrays(size))]
            allocate = cpu_allocator([((*size, *shape), dtype) for dtype, shape in self.fields.values()])
            self._allocator = size, allocate
        return allocate()

    def empty_arrays(self, size: tuple[int, ...]) -> list[np.ndarray]:
        """The same in numpy, for a layout that is `plain`."""
        return [empty(size + shape, dtype) for shape, dtype in self._array_forms]

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("fields", "device", "offsets", "width")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Layout.__init__(self, self.fields, self.device, within=self)

    def _conform(self, key: Key, leaf: Any, shape: tuple[int, ...]) -> Tensor:
        tensor, dtype = as_tensor(key, leaf), self.fields[key].dtype
        if tensor.dtype is not dtype:
            raise TypeError(f"{key!r} has dtype {tensor.dtype}, but these rows store it as {dtype}; cast it")
        if tensor.shape != shape:
            raise ValueError(
                f"{key!r} has shape {list(tensor.shape)}, but {shape[0]} rows of it need {list(shape)}: "
                "all keys share the first dimension, and the first item fixed the rest"
            )
        if tensor.is_meta and self.device != tensor.device:
            raise ValueError(f"{key!r} is on the meta device and has no data; pass a real tensor")
        return (tensor if tensor.device == self.device else tensor.to(self.device)).contiguous()

    def _other_keys(self, leaves: Mapping[Key, Any]) -> ValueError:
        missing = [key for key in self.keys if key not in leaves]
        extra = [key for key in leaves if key not in self.fields]
        faults = [f"{words} {keys}" for words, keys in (("lacks", missing), ("has the new keys", extra)) if keys]
        return ValueError(f"this item {' and '.join(faults)}; every item needs the same keys as the first")


class Rows:
    """`count` rows whose `values` are contiguous, and have the dtypes, shapes and device of `layout`.

    They are all tensors, or all numpy arrays.
    """

    __slots__ = ("count", "layout", "values")

    def __init__(self, layout: Layout, count: int, values: Sequence[Any]) -> None:
        self.layout, self.count, self.values = layout, count, values

    @property
    def tensors(self) -> list[Tensor]:
        return [from_numpy(value) if type(value) is ndarray else value for value in self.values]

    def leaves(self) -> dict[Key, Tensor]:
        return dict(zip(self.layout.keys, self.tensors))
