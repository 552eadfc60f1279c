"""How items are represented inside the library, and the checks that make their rows safe to copy by address.

Users give and get TensorDicts. Inside, an item takes these cheaper forms:

    leaves   A flat dict from each key to its tensor or array `[rows, ...]`. A nested key is a tuple of strings.
    Rows     Columns that are known to fit a `Layout`. Stages hand them to each other, so rows are checked once, where
             they enter from an env or from a user's code.

A stream's `Layout` (its keys, dtypes and shapes) is worked out once, from the first item.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import empty, ndarray
from tensordict import TensorDict, TensorDictBase, is_non_tensor, is_tensorclass
from torch import Size, Tensor, from_numpy
from torch.compiler import is_dynamo_compiling

from ..kernels.memory import append_to_columns, handles_of, with_handle
from .devices import as_signed, copy_into, send
from .private_apis import (
    Allocator,
    Matcher,
    cpu_allocator,
    flat_tensordict,
    inner_dict,
    tensor_matcher,
    unchecked_tensordict,
)
from .whole_steps import keep_note

Key = str | tuple[str, ...]
CPU = torch.device("cpu")
NUMPY_DTYPES = {  # numpy's dtype for each of torch's that has one.
    from_numpy(empty(0, code)).dtype: np.dtype(code)
    for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16")
}
_TORCH_DTYPES = {array_dtype: dtype for dtype, array_dtype in NUMPY_DTYPES.items()}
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
        if type(value) in _LEAF_TYPES or not _has_leaves(value):
            leaves[key] = value
        else:
            leaves.update({(*key_path(key), *key_path(inner)): leaf for inner, leaf in flatten(value).items()})
    return leaves


def _has_leaves(value: object) -> bool:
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
        has_odd_stride = any(stride < 0 or stride % (array.itemsize or 1) for stride in array.strides)
        if has_odd_stride or not (array.flags.carray and array.dtype.isnative):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        return from_numpy(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name!r} must be a tensor or an array of numbers ({error}); encode or drop it") from error


def as_array(name: Key, value: Any) -> np.ndarray:
    """Converts `value` to a numpy array, which may share its memory. A dtype that numpy lacks becomes float32."""
    if type(value) is Tensor and value.dtype in NUMPY_DTYPES:
        return value.numpy(force=True)
    if type(value) is ndarray and value.dtype in _TORCH_DTYPES and value.flags.carray:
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
    """Gives up `Rows` for the TensorDict that users get, which is a copy only if they share memory with others."""
    if type(item) is not Rows:
        return item
    layout = item.layout
    leaves = dict(zip(layout.keys, item.copies() if item.is_shared else item.tensors))
    if layout.is_flat and not is_dynamo_compiling():
        return flat_tensordict(leaves, Size((item.count, *layout.time)))
    return to_tensordict(leaves, (item.count, *layout.time), layout.device_or_none)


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
        if item.layout.time:
            raise _needs_one_dimension((item.count, *item.layout.time))
        return dict(zip(item.layout.keys, item.values)), item.count

    if item_type is TensorDict or (item_type is not dict and isinstance(item, TensorDictBase)):
        size = item.batch_size
        if len(size) != 1:
            raise _needs_one_dimension(size)
        return leaves_of(item), size[0]

    if item_type is not dict and not isinstance(item, Mapping):
        raise TypeError(f"an item must be a TensorDict or a mapping of arrays, not {item_type.__name__}")
    leaves = flatten(item)
    for key, leaf in leaves.items():  # The first leaf gives the count. `Layout.check` holds the others to it.
        shape = leaf.shape if isinstance(leaf, np.ndarray) else as_tensor(key, leaf).shape
        if not shape:
            raise ValueError(f"{key!r} is a scalar, but every key needs a first dimension that counts rows")
        return leaves, shape[0]
    return leaves, 0


def leaves_of(item: TensorDictBase) -> dict[Key, Any]:
    """As `flatten`, and quicker."""
    leaves = inner_dict(item).copy() if type(item) is TensorDict else dict(item.items())
    return leaves if _LEAF_TYPES.issuperset(map(type, leaves.values())) else flatten(leaves)


def _needs_one_dimension(size: Sequence[int]) -> ValueError:
    return ValueError(
        f"an item needs one batch dimension, but its batch_size is {list(size)}; "
        "give it batch_size=[rows], or call .reshape(-1)"
    )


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
        time: The further batch dimensions of rows that are sequences. Each key's shape begins with them.
        is_flat: Whether the rows are on the CPU, and no key is nested.
        fits_numpy: Whether numpy arrays can hold the rows: they are on the CPU, and numpy has all their dtypes.
    """

    def __init__(
        self,
        fields: dict[Key, Field],
        device: torch.device = CPU,
        *,
        within: "Layout | None" = None,
        time: tuple[int, ...] = (),
    ) -> None:
        self.fields = fields
        self.keys = tuple(fields)
        self.positions = {key: position for position, key in enumerate(fields)}
        self.time = time
        self.is_flat = device == CPU and tuple not in map(type, fields)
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
        self.array_specs = [(field.shape, NUMPY_DTYPES.get(field.dtype)) for field in fields.values()]
        self._matchers: dict[int, Matcher] = {}  # By row count, a fast test for values like the last that passed.
        self._derived: dict[Any, Layout] = {}  # By their fields, the layouts of rows that were made from these.
        self._twin: Layout | None = None  # The last other layout that was found to have the same keys and fields.
        self._last_allocator: tuple[tuple[int, ...], Allocator] | tuple[None, None] = None, None  # With its size.

    @classmethod
    def of(cls, leaves: Mapping[Key, Any], device: torch.device | None = None, time: tuple[int, ...] = ()) -> "Layout":
        """Returns the layout of these leaves. By default its device is that of the first leaf that is off the CPU."""
        if not leaves:
            raise ValueError("an item has no keys; it needs at least one tensor")
        _check_keys(leaves)
        tensors = as_tensors(leaves)
        for key, leaf in tensors.items():
            if leaf.shape[1 : 1 + len(time)] != time:
                raise ValueError(f"{key!r} has shape {list(leaf.shape)}, but each sequence needs {list(time)} steps")
        device = device or next((leaf.device for leaf in tensors.values() if not leaf.is_cpu), CPU)
        return cls({key: Field(leaf.dtype, tuple(leaf.shape[1:])) for key, leaf in tensors.items()}, device, time=time)

    def with_fields(self, fields: dict[Key, Field]) -> "Layout":
        """Returns the layout of rows like these that have those fields. For the same fields, it is the same object."""
        name = tuple(fields.items())
        layout = self._derived.get(name)
        if layout is None:
            if not fields:
                raise ValueError("rows need at least one key")
            _check_keys(fields)
            if len(self._derived) > _MAX_MATCHERS:
                self._derived.clear()
            layout = self._derived[name] = Layout(fields, self.device, time=self.time)
        return layout

    def with_key(self, key: str, dtype: np.dtype, shape: tuple[int, ...]) -> "Layout":
        """As `with_fields`, for these fields and one more."""
        layout = self._derived.get((key, dtype, shape))
        if layout is None:
            layout = self.with_fields(self.fields | {key: Field(_TORCH_DTYPES[dtype], shape)})
            self._derived[key, dtype, shape] = layout
        return layout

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
            values = [self.conform(key, leaves[key], count) for key in self.keys]
            matches = tensor_matcher(values)
        if len(self._matchers) > _MAX_MATCHERS:
            self._matchers.clear()
        self._matchers[count] = matches
        return Rows(self, count, values)

    def adopt(self, rows: "Rows") -> "Rows":
        """Returns rows of another layout as rows of this one. If the two agree, the values need no second check."""
        other = rows.layout
        if other is not self._twin:
            if (other.keys, other.fields, other.device, other.time) != (self.keys, self.fields, self.device, self.time):
                checked = self.check(*leaves_and_count(rows))
                return checked.shared() if rows.is_shared else checked
            self._twin = other
        return rows.with_layout(self)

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
        return [empty(size + shape, dtype) for shape, dtype in self.array_specs]

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("fields", "device", "offsets", "width", "time")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # It keeps the offsets, and works out the rest.
        Layout.__init__(self, self.fields, self.device, within=self, time=state.get("time", ()))

    def _array_matcher(self, count: int) -> Matcher:
        """Returns a function that says whether its arguments are contiguous numpy arrays of `count` of these rows."""
        expected = [(dtype, (count, *shape), True) for shape, dtype in self.array_specs]
        return lambda *values: {*map(type, values)} == {ndarray} and [*map(_array_properties, values)] == expected

    def conform(self, key: Key, leaf: Any, count: int) -> Tensor:
        """Converts a leaf to a contiguous tensor on this layout's device. A wrong dtype or shape raises."""
        tensor = as_tensor(key, leaf)
        dtype, shape = self.fields[key].dtype, (count, *self.fields[key].shape)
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
    """Rows on their way from one stage to the next. They have been checked once, and belong to whoever receives them.

    `rows[key]` is a column as a tensor, and `rows.numpy(key)` as an array. Neither is a copy, so never write to one:
    `replace` makes new Rows. A nested key is a tuple, as in a TensorDict. `len(rows)` counts the rows, or the
    sequences. `Rows.of` makes them from a TensorDict.
    """

    # Inside the package, `Rows(layout, count, columns)` wraps columns that are known to fit the layout: one for each
    # key, contiguous, and all tensors or all arrays. One with more than `count` rows has these from row `start` on.
    # `is_shared` says that other rows lie in the same memory, or that a user's code may still hold these.

    __slots__ = ("_columns", "_handles", "_start", "count", "is_shared", "layout")

    def __init__(
        self,
        layout: Layout,
        count: int,
        columns: Sequence[Any],
        start: int | None = None,
        handles: bytes | None = None,
        is_shared: bool = False,
    ) -> None:
        self.layout = layout
        self.count = count
        self._columns = columns
        self._start = start
        self._handles = handles
        self.is_shared = is_shared

    @staticmethod
    def of(item: Any) -> "Rows":
        """Checks and copies a TensorDict, or a mapping of tensors or arrays whose first dimension counts the rows."""
        return item if type(item) is Rows else rows_of(item).copy()

    def __len__(self) -> int:
        return self.count

    def __contains__(self, key: Key) -> bool:
        return key in self.layout.positions or bool(keys_under(self.layout.keys, key))

    def keys(self) -> tuple[Key, ...]:
        """Returns the keys of all columns."""
        return self.layout.keys

    def __getitem__(self, key: Key) -> Any:
        if not isinstance(key, str | tuple):
            raise TypeError(f"Rows are indexed by a key, not by {type(key).__name__}; rows.take(index) chooses rows")
        if key in self.layout.positions:
            column = self._column(self.layout.positions[key])
            return from_numpy(column) if type(column) is ndarray else column
        below = {inner: self[inner] for inner in self._keys_under(key)}
        return to_tensordict(below, (self.count, *self.layout.time), self.layout.device_or_none)[key]

    def __setitem__(self, key: Key, value: Any) -> None:
        raise TypeError(f"Rows cannot be changed; rows.replace({{{key!r}: value}}) returns new ones")

    def numpy(self, key: Key) -> np.ndarray:
        """Returns a column as an array. It must be on the CPU."""
        position = self.layout.positions.get(key)
        if position is None:
            raise KeyError(f"{key!r} is no single column; ask for one of {self._keys_under(key)}")
        column = self._column(position)
        if type(column) is ndarray:
            return column
        if not column.is_cpu or column.dtype not in NUMPY_DTYPES:
            raise TypeError(f"{key!r} is {column.dtype} on {column.device}, which numpy cannot show; use rows[{key!r}]")
        return column.numpy()

    def replace(self, columns: Mapping[Any, Any]) -> "Rows":
        """Returns rows with these columns in the place of their own, or added to them. They are checked, not copied."""
        layout, count, values, handles = self.layout, self.count, [*self._columns], self._handles
        if type(values[0]) is not ndarray:
            return self._with_any_columns(columns)
        for key, column in columns.items():  # The usual case is an array that is new, or like the one it replaces.
            position = layout.positions.get(key)
            if type(column) is Tensor and column.is_cpu and column.dtype in NUMPY_DTYPES:
                column = column.numpy(force=True)
            if type(column) is not ndarray or column.dtype not in _TORCH_DTYPES:
                return self._with_any_columns(columns)
            if position is None and layout.is_flat and type(key) is str and not layout.time:
                layout = layout.with_key(key, column.dtype, column.shape[1:])
                position, handles = len(values), handles and handles + bytes(8)
                values.append(column)
            if position is None:
                return self._with_any_columns(columns)
            shape, dtype = layout.array_specs[position]
            if column.dtype != dtype or column.shape != (count, *shape) or not column.flags.carray:
                return self._with_any_columns(columns)
            values[position] = column
            if handles is not None:
                handles = with_handle(handles, position, column)
        return Rows(layout, count, values, self._start, handles, True)

    def _with_any_columns(self, columns: Mapping[Any, Any]) -> "Rows":
        """As `replace`."""
        old, size = self.layout, (self.count, *self.layout.time)
        given = {key_of(key_path(key)): as_tensor(key, leaf) for key, leaf in flatten(columns).items()}
        fields = overwritten(old.fields, {key: Field(leaf.dtype, tuple(leaf.shape[1:])) for key, leaf in given.items()})
        for key, tensor in given.items():
            if tensor.shape[: len(size)] != size:
                raise ValueError(f"{key!r} has shape {list(tensor.shape)}, but must begin with the rows' {list(size)}")
        layout = old if fields == old.fields else old.with_fields(fields)
        new: dict[Key, Any] = {key: layout.conform(key, tensor, self.count) for key, tensor in given.items()}
        if type(self._columns[0]) is ndarray and layout.fits_numpy:
            kept, start = self._columns, self._start
            new = {key: tensor.numpy() for key, tensor in new.items()}
        else:
            kept, start = self.tensors, None
        values = [new[key] if key in new else kept[old.positions[key]] for key in layout.keys]
        return Rows(layout, self.count, values, start, is_shared=True)

    def select(self, *keys: Key | Iterable[Key]) -> "Rows":
        """Returns rows with only these keys, each with all that is nested below it. A list of keys serves too."""
        tops = [top for each in keys for top in ([each] if isinstance(each, str | tuple) else each)]
        chosen = {key for top in tops for key in ([top] if top in self.layout.positions else self._keys_under(top))}
        layout = self.layout.with_fields({key: field for key, field in self.layout.fields.items() if key in chosen})
        values = [self._columns[self.layout.positions[key]] for key in layout.keys]
        return Rows(layout, self.count, values, self._start, is_shared=self.is_shared)

    def take(self, index: Any) -> "Rows":
        """Returns a copy of some rows, given their positions, a slice, or a bool for each row."""
        if not isinstance(index, slice):
            index = as_array("index", index)
            if index.ndim != 1 or (index.size and index.dtype.kind not in "biu"):
                raise TypeError(f"index must be a list of positions or of bools, not {index.dtype} {list(index.shape)}")
            index = index if index.size else slice(0)
        positions = np.arange(self.count)[index]
        if type(self._columns[0]) is ndarray:
            return Rows(self.layout, len(positions), [column.take(positions, 0) for column in self.values])
        on_device = send(positions.copy(), self.layout.device)
        return Rows(self.layout, len(positions), [take_rows(column, on_device) for column in self.values])

    def to_tensordict(self) -> TensorDictBase:
        """Returns a copy as a TensorDict, which may be changed."""
        return as_item(self.shared())

    def __repr__(self) -> str:
        return f"Rows({self.count} of {list(self.layout.keys)})"

    def __reduce__(self) -> tuple[Any, ...]:
        """The handles are addresses, and the columns may hold other rows too."""
        return Rows, (self.layout, self.count, self.copies())

    def _column(self, position: int) -> Any:
        column, start = self._columns[position], self._start
        return column if start is None or len(column) == self.count else column[start : start + self.count]

    def _keys_under(self, top: Key) -> list[Key]:
        keys = keys_under(self.layout.keys, top)
        if not keys:
            raise KeyError(f"the rows have no key {top!r}, but only {list(self.layout.keys)}")
        return keys

    # For the package

    @property
    def values(self) -> Sequence[Any]:
        """The columns, in the order of the layout's keys. These Rows keep them alive, as their handles need."""
        start, count = self._start, self.count
        if start is not None:
            self._columns = [each if len(each) == count else each[start : start + count] for each in self._columns]
            self._start = None
        return self._columns

    @property
    def handles(self) -> bytes:
        """The columns as a kernel takes them, which are valid while these Rows live. They must be on the CPU."""
        return self._handles or handles_of(self.values)

    @property
    def tensors(self) -> list[Tensor]:
        values = self.values
        return [*map(from_numpy, values)] if values and type(values[0]) is ndarray else [*values]

    def array(self, key: Key) -> np.ndarray:
        """As `numpy`, but it brings a column to the host if need be."""
        return as_array(key, self._column(self.layout.positions[key]))

    def leaves(self) -> dict[Key, Tensor]:
        return dict(zip(self.layout.keys, self.tensors))

    def copies(self) -> list[Tensor]:
        """Returns a copy of each column."""
        layout = self.layout
        if layout.device_or_none is not None:
            copies = [*map(torch.empty_like, self._columns)]
            copy_into(copies, self._columns)
            return [*map(keep_note, self._columns, copies)]
        copies = layout.empty((self.count,))
        append_to_columns(layout.columns, self.handles, handles_of(copies), 0, self.count)
        return copies

    def copy(self) -> "Rows":
        return Rows(self.layout, self.count, self.copies())

    def with_own_columns(self, columns: Mapping[Any, Any]) -> "Rows":
        """As `replace`, for a stage that keeps neither these rows nor the columns."""
        rows = self.replace(columns)
        rows.is_shared = self.is_shared
        return rows

    def shared(self) -> "Rows":
        """Returns the same rows, marked so that they are copied when they become a TensorDict."""
        return Rows(self.layout, self.count, self._columns, self._start, self._handles, True)

    def with_layout(self, layout: Layout) -> "Rows":
        """Returns the same rows under a layout that has the same keys and fields."""
        return Rows(layout, self.count, self._columns, self._start, self._handles, self.is_shared)


def rows_of(item: Any, like: Layout | None = None) -> Rows:
    """Checks an item, and returns it as Rows that share its memory. It is quick if they have the layout `like`."""
    if type(item) is Rows:
        return item
    time: tuple[int, ...] = ()
    if (type(item) is TensorDict or isinstance(item, TensorDictBase)) and len(size := item.batch_size) > 1:
        leaves, count, time = flatten(item), size[0], tuple(size[1:])
    else:
        leaves, count = leaves_and_count(item)
    return checked_rows(leaves, count, time, like)


def checked_rows(leaves: dict[Key, Any], count: int, time: tuple[int, ...], like: Layout | None) -> Rows:
    """As `rows_of`, for an item's leaves and batch size."""
    if not (leaves or count):
        return Rows(Layout({}), 0, [])
    if like is not None and like.time == time:
        try:
            return like.check(leaves, count)
        except (TypeError, ValueError):
            pass  # Whether rows may change their layout is for the stage that takes them to say.
    return Layout.of(leaves, time=time).check(leaves, count)


def concatenated(parts: Sequence[Rows]) -> Rows:
    """Returns a copy of the rows of all parts, which must fit the first one's layout."""
    layout = parts[0].layout
    columns = zip(*(layout.adopt(part).tensors for part in parts))
    return Rows(layout, sum(part.count for part in parts), [*map(torch.cat, columns)])
