"""`Layout`, a stream's keys, dtypes and shapes, and the checks that make an item's rows safe to copy by address.

Rows are checked once, where they enter from an env or from a user's code. From there on they travel as `Rows`.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from numpy import empty, ndarray
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, from_numpy

from ..kernels.objects import SMALL_BYTES, Plan, Wanted, are_columns, copy_values, count_rows
from .leaves import (
    CPU,
    NUMPY_DTYPES,
    TORCH_DTYPES,
    Field,
    Key,
    RaggedField,
    as_tensor,
    as_tensors,
    check_leaf_keys,
    field_of,
    flatten,
    key_of,
    key_path,
    leaves_of,
    not_dense_error,
)
from .private_apis import Allocator, Matcher, cpu_allocator, inner_dict, tensor_matcher
from .ragged import MAX_ENTRY_BYTES, Ragged, empty_entries
from .rows import Rows

_HUGE_BYTES = 16 << 20  # Above this size numpy allocates faster than torch, since it asks for huge pages.
_MAX_MATCHERS = 256
_NEVER_RAGGED = frozenset(
    "reward env_reward discount span terminated truncated final_obs_missing env_id episode_id step_id".split()  # noqa: SIM905
)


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


def _needs_one_dimension(size: Sequence[int]) -> ValueError:
    return ValueError(
        f"an item needs one batch dimension, but its batch_size is {list(size)}; "
        "give it batch_size=[rows], or call .reshape(-1)"
    )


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
        fits_numpy: Whether numpy arrays can hold the rows: they are on the CPU, numpy has their dtypes, none is ragged.
        ragged_keys: The keys whose field is a `RaggedField`.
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
        self.ragged_keys = tuple(key for key, field in fields.items() if type(field) is RaggedField)
        for key in self.ragged_keys:
            _check_ragged_field(key, fields[key])
        is_plain = device == CPU and not self.ragged_keys
        self.fits_numpy = is_plain and all(field.dtype in NUMPY_DTYPES for field in fields.values())

        self.offsets: dict[Key, int] = {} if within is None else within.offsets
        self.width: int = 0 if within is None else within.width
        if within is None:
            for key, field in fields.items():
                self.offsets[key] = self.width
                self.width += field.nbytes
        columns = [(self.offsets[key], field.nbytes) for key, field in fields.items()]
        self.columns = np.array(columns, np.int64).reshape(-1, 2)
        self.nbytes = sum(size for _, size in columns)

        self._top_names = {key_path(key)[0] for key in fields}
        self._has_plain_keys = tuple not in map(type, fields)
        # With one key, an itemgetter would return no tuple.
        self._get_values = itemgetter(*self.keys) if len(fields) > 1 else lambda leaves: [leaves[key] for key in fields]
        self.array_specs: list[tuple[tuple[int, ...], Any]] = [
            (field.shape, NUMPY_DTYPES.get(field.dtype)) for field in fields.values()
        ]
        self._matchers: dict[int, Matcher] = {}  # By row count, a fast test for values like the last that passed.
        self._derived: dict[Any, Layout] = {}  # By their fields, the layouts of rows that were made from these.
        self._selections: dict[tuple[Key, ...], Layout] = {}
        self.twin: Layout | None = None  # The last other layout that was found to have the same keys and fields.
        self._allocators: dict[tuple[int, ...], Allocator] = {}  # By size.

    @classmethod
    def of(cls, leaves: Mapping[Key, Any], device: torch.device | None = None, time: tuple[int, ...] = ()) -> "Layout":
        """Returns the layout of these leaves. By default its device is that of the first leaf that is off the CPU."""
        if not leaves:
            raise ValueError("an item has no keys; it needs at least one tensor")
        check_leaf_keys(leaves)
        tensors = as_tensors(leaves)
        for key, leaf in tensors.items():
            if leaf.shape[1 : 1 + len(time)] != time:
                raise ValueError(f"{key!r} has shape {list(leaf.shape)}, but each sequence needs {list(time)} steps")
        device = device or next((leaf.device for leaf in tensors.values() if not leaf.is_cpu), CPU)
        return cls({key: field_of(leaf) for key, leaf in tensors.items()}, device, time=time)

    def with_fields(self, fields: dict[Key, Field]) -> "Layout":
        """Returns the layout of rows like these that have those fields. For the same fields, it is the same object."""
        name = tuple(fields.items())
        layout = self._derived.get(name)
        if layout is None:
            if not fields:
                raise ValueError("rows need at least one key")
            check_leaf_keys(fields)
            if len(self._derived) > _MAX_MATCHERS:
                self._derived.clear()
            layout = self._derived[name] = Layout(fields, self.device, time=self.time)
        return layout

    def with_key(self, key: str, dtype: np.dtype, shape: tuple[int, ...]) -> "Layout":
        """As `with_fields`, for these fields and a new or changed one."""
        layout = self._derived.get((key, dtype, shape))
        if layout is None:
            layout = self.with_fields(self.fields | {key: Field(TORCH_DTYPES[dtype], shape)})
            self._derived[key, dtype, shape] = layout
        return layout

    def to_json(self) -> list[Any]:
        """Returns `[key path, dtype name, shape]` for each key. A ragged one also has "text", or its values' shape."""
        return [[[*key_path(key)], *field.to_json()] for key, field in self.fields.items()]

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Layout":
        return cls({key_of(key): Field.from_json(*field) for key, *field in fields})

    def select(self, keys: Iterable[Key]) -> "Layout":
        """Returns the layout of some of the keys, each at the offset that it has in this layout's rows."""
        keys = tuple(keys)
        layout = self._selections.get(keys)
        if layout is None:
            if len(self._selections) > _MAX_MATCHERS:
                self._selections.clear()
            layout = self._selections[keys] = Layout({key: self.fields[key] for key in keys}, self.device, within=self)
        return layout

    def has(self, name: str) -> bool:
        """Whether `name` is a key, or has keys nested below it."""
        return name in self._top_names

    def check(self, leaves: Mapping[Key, Any], count: int) -> "Rows":
        """Checks that the leaves are `count` rows of this layout, and makes them safe to copy by address."""
        try:
            values = self._get_values(leaves)
        except KeyError:
            raise self._wrong_keys_error(leaves) from None
        if len(leaves) != len(values):
            raise self._wrong_keys_error(leaves)

        matches = self._matchers.get(count)
        if matches is not None and matches(*values):  # The usual case: the values are just like the last ones.
            return Rows(self, count, values)

        matches = self._array_matcher(count) if self.fits_numpy and values and type(values[0]) is ndarray else None
        if matches is None or not matches(*values):
            values = [self.conform(key, leaves[key], count) for key in self.keys]
            if self.ragged_keys:  # torch's guards cannot tell the kinds of entries apart.
                return Rows(self, count, values)
            matches = tensor_matcher(values)
        if len(self._matchers) > _MAX_MATCHERS:
            self._matchers.clear()
        self._matchers[count] = matches
        return Rows(self, count, values)

    def usual_tensors(self, item: TensorDict) -> Sequence[Tensor] | None:
        """Returns the leaves of a TensorDict that is just like the last of its size that `check` has passed."""
        size, leaves = item.batch_size, inner_dict(item) if self._has_plain_keys else leaves_of(item)
        has_time = size[1:] == self.time if self.time else len(size) == 1  # To slice a Size is slow.
        matches = self._matchers.get(size[0]) if has_time else None
        if matches is None or len(leaves) != len(self.keys):
            return None
        try:
            values = self._get_values(leaves)
        except KeyError:
            return None
        return values if matches(*values) else None

    def take_usual(self, item: Any, is_list_of_rows: bool = False) -> "Rows | None":
        """Returns the rows of an item that has a usual form, or None. Small ones that hold numbers are copied."""
        if type(item) is TensorDict:
            tensors = self.usual_tensors(item)
            return None if tensors is None else Rows(self, item.batch_size[0], tensors)
        count = count_rows(self.plan.table, id(item), is_list_of_rows) if self.fits_numpy else 0
        if count > 0 and type(item) is dict and tuple(item) == self.keys:
            arrays = tuple(item.values())
            if are_columns(self.plan.table, id(arrays), count):
                return Rows(self, count, arrays)
        if not 0 < count * self.nbytes <= SMALL_BYTES:
            return None
        columns = self.empty_arrays((count,))
        is_copied = copy_values(self.plan.table, id(item), is_list_of_rows, count, id(columns), 0)
        return Rows(self, count, columns) if is_copied else None

    def adopt(self, rows: "Rows") -> "Rows":
        """Returns rows of another layout as rows of this one. If the two agree, the values need no second check."""
        other = rows.layout
        if other is self:
            return rows
        if other is not self.twin:
            if (other.keys, other.fields, other.device, other.time) != (self.keys, self.fields, self.device, self.time):
                checked = self.check(*leaves_and_count(rows))
                return checked.shared() if rows.is_shared else checked
            self.twin = other
        return rows.with_layout(self)

    def empty(self, size: tuple[int, ...]) -> list[Tensor]:
        """Returns an uninitialised CPU tensor `[*size, ...]` for each key. A Ragged has empty entries."""
        allocate = self._allocators.get(size)
        if allocate is None:
            if self.ragged_keys:
                return [_empty_column(field, size) for field in self.fields.values()]
            if self.fits_numpy and math.prod(size) * self.nbytes > _HUGE_BYTES:
                return [*map(from_numpy, self.empty_arrays(size))]
            if len(self._allocators) > _MAX_MATCHERS:
                self._allocators.clear()
            specs = [((*size, *shape), dtype) for dtype, shape in self.fields.values()]
            allocate = self._allocators[size] = cpu_allocator(specs)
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
        plan = self.plan.table
        return lambda *values: are_columns(plan, id(values), count)

    @cached_property
    def plan(self) -> Plan:
        """How a kernel finds these rows in nested dicts that have nothing else. The layout must fit numpy."""
        specs = zip(self.keys, self.array_specs)
        return Plan.of_all([Wanted(key_path(key), dtype, shape) for key, (shape, dtype) in specs])

    def conform(self, key: Key, leaf: Any, count: int) -> Tensor:
        """Converts a leaf to a contiguous tensor on this layout's device. A wrong dtype or shape raises."""
        tensor, field = as_tensor(key, leaf), self.fields[key]
        dtype, shape = field.dtype, (count, *field.shape)
        if type(tensor) is Ragged or type(field) is RaggedField:
            tensor = _conformed_entries(key, tensor, field)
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
        return tensor if type(tensor) is Ragged else tensor.contiguous()

    def _wrong_keys_error(self, leaves: Mapping[Key, Any]) -> ValueError:
        faults = []
        if missing := [key for key in self.keys if key not in leaves]:
            faults.append(f"lacks {missing}")
        if extra := [key for key in leaves if key not in self.fields]:
            faults.append(f"has the new keys {extra}")
        return ValueError(f"this item {' and '.join(faults)}; every item needs the same keys as the first")


def _check_ragged_field(key: Key, field: Any) -> None:
    if key in _NEVER_RAGGED:
        raise not_dense_error(key, field.kind, "every stage and buffer")
    if not field.kind.value_bytes:
        raise ValueError(f"{key!r} is {field.kind}, which holds no number; store its lengths() in its place")


def _empty_column(field: Field, size: tuple[int, ...]) -> Tensor:
    if type(field) is RaggedField:
        return empty_entries(field.kind, size + field.shape)
    return torch.empty(size + field.shape, dtype=field.dtype, device=CPU)


def _conformed_entries(key: Key, tensor: Any, field: Any) -> Tensor:
    """Takes a column that is ragged, or should be. Entries that are all empty fit any kind."""
    if type(field) is not RaggedField:
        raise TypeError(
            f"{key!r} is {tensor.kind}, but these rows store it as {field}; give it in that form, or to let it vary, "
            "give it as a Ragged from the first item on"
        )
    if type(tensor) is not Ragged:
        remedy = "a str for each row" if field.kind.is_text else "it as fb.Ragged(rows)"
        raise TypeError(f"{key!r} has a fixed shape, but these rows store it as {field.kind}; give {remedy}")
    longest = int(tensor.host_lengths().max(initial=0))
    if tensor.kind != field.kind:
        if longest or tensor.is_text:
            raise TypeError(
                f"{key!r} is {tensor.kind}, but these rows store it as {field.kind}; convert it, or if the first "
                "item had only empty entries, give those their dtype and shape, as in torch.empty(0, 3, dtype=...)"
            )
        return empty_entries(field.kind, tensor.shape, tensor.device)
    if longest * field.kind.value_bytes > MAX_ENTRY_BYTES:
        raise ValueError(
            f"{key!r} has an entry of {longest * field.kind.value_bytes:,} bytes, past the limit of "
            f"{MAX_ENTRY_BYTES >> 30} GiB for one; split it among several rows"
        )
    return tensor


def rows_of(item: Any, like: Layout | None = None) -> Rows:
    """Checks an item, and returns it as Rows that share its memory. It is quick if they have the layout `like`."""
    if type(item) is Rows:
        return item
    if like is not None and type(item) is TensorDict and (tensors := like.usual_tensors(item)) is not None:
        return Rows(like, item.batch_size[0], tensors)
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
