"""`Rows`, the form in which rows travel between stages, and `Want`, which says how many a stage asks for."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from tensordict import TensorDictBase
from torch import Size, Tensor, from_numpy
from torch.compiler import is_dynamo_compiling

from ..kernels.memory import append_to_columns, handles_of, with_handle, with_handles_of
from .devices import copy_into, send
from .leaves import (
    NUMPY_DTYPES,
    TORCH_DTYPES,
    Key,
    as_array,
    as_tensor,
    copied,
    field_of,
    flatten,
    key_of,
    key_path,
    keys_under,
    overwritten,
    take_rows,
    to_tensordict,
)
from .private_apis import tensordict_around
from .whole_steps import keep_note

if TYPE_CHECKING:
    from .layout import Layout


class Want(NamedTuple):
    """What a call to `pull` asks for. A stage that works row by row hands it on to its source.

    Args:
        rows: How many rows the caller will take before any code downstream runs. A stepper takes as many steps of
            all its lanes as fit, and at least one. A source may give fewer rows, and one whose items are larger gives
            an item.
        until_episode_end: Whether the rows must stop with the first step in which an episode ends.
    """

    rows: int = 1
    until_episode_end: bool = False


class WantEpisodes(Want):
    """Lets a reader join episodes. Only its direct caller may ask so, since a user's stage expects one an item."""


ONE_STEP = Want()


def as_item(item: "Rows | TensorDictBase") -> TensorDictBase:
    """Gives up `Rows` for the TensorDict that users get, which is a copy only if they share memory with others."""
    if type(item) is not Rows:
        return item
    layout = item.layout
    leaves = dict(zip(layout.keys, item.copies() if item.is_shared else item.tensors))
    if layout.is_flat and not is_dynamo_compiling():
        return tensordict_around(leaves, Size((item.count, *layout.time)))
    return to_tensordict(leaves, (item.count, *layout.time), layout.device_or_none)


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
        layout: "Layout",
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
        from .layout import rows_of  # A Layout makes Rows, so its module imports this one.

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
        if key in self.layout.ragged_keys:
            raise TypeError(
                f"{key!r} is {column.kind}, which numpy cannot show; use rows[{key!r}], with flat() or tolist()"
            )
        if not column.is_cpu or column.dtype not in NUMPY_DTYPES:
            raise TypeError(f"{key!r} is {column.dtype} on {column.device}, which numpy cannot show; use rows[{key!r}]")
        return column.numpy()

    def replace(self, columns: Mapping[Any, Any]) -> "Rows":
        """Returns rows with these columns in the place of their own, or added to them. They are checked, not copied."""
        return self.with_columns(columns, False)

    def with_columns(self, columns: Mapping[Any, Any], copy: bool) -> "Rows":
        """As `replace`, inside the package."""
        layout, count, values, handles = self.layout, self.count, [*self._columns], self._handles
        if not layout.fits_numpy:
            return self._with_any_columns(columns, copy)
        are_arrays = type(values[0]) is ndarray
        for key, column in columns.items():  # The usual case is an array or a plain tensor, under a plain key.
            if type(column) is Tensor:
                try:  # The copy comes first, since a tensor that numpy has seen can never be resized.
                    column = (column.clone() if copy else column).numpy()
                except (TypeError, RuntimeError):
                    return self._with_any_columns(columns, copy)
            elif copy and type(column) is ndarray:
                column = column.copy()
            if type(column) is not ndarray or column.dtype not in TORCH_DTYPES or not column.flags.carray:
                return self._with_any_columns(columns, copy)
            position, shape = layout.positions.get(key), column.shape
            if not shape or shape[0] != count:
                return self._with_any_columns(columns, copy)
            if position is None or (shape[1:], column.dtype) != layout.array_specs[position]:
                if type(key) is not str or layout.time or (position is None and layout.has(key)):
                    return self._with_any_columns(columns, copy)
                layout = layout.with_key(key, column.dtype, shape[1:])
                position = layout.positions[key]
            values[position : position + 1] = [column if are_arrays else from_numpy(column)]
            if handles is not None:
                handles = with_handle(handles, position, column)
        return Rows(layout, count, values, self._start, handles, True)

    def _with_any_columns(self, columns: Mapping[Any, Any], copy: bool) -> "Rows":
        old, size = self.layout, (self.count, *self.layout.time)
        given = {key_of(key_path(key)): as_tensor(key, leaf) for key, leaf in flatten(columns).items()}
        given = copied(given) if copy else given
        fields = overwritten(old.fields, {key: field_of(leaf) for key, leaf in given.items()})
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
        handles = self._handles
        if handles is None:
            handles = handles_of(values := self.values)
            if values and type(values[0]) is ndarray:  # A tensor's memory may move, as in `share_memory_`.
                self._handles = handles
        return handles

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
        if layout.ragged_keys:
            return [keep_note(column, column.clone()) for column in self._columns]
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
        rows = self.with_columns(columns, False)
        rows.is_shared = self.is_shared
        return rows

    def shared(self) -> "Rows":
        """Returns the same rows, marked so that they are copied when they become a TensorDict."""
        return Rows(self.layout, self.count, self._columns, self._start, self._handles, True)

    def with_fixed_handles(self) -> "Rows":
        """Returns the same rows for several kernel calls, between which no user's code can move a tensor's memory."""
        if self._handles is not None or self.layout.device_or_none is not None:
            return self
        handles = self.handles
        return Rows(self.layout, self.count, self._columns, self._start, handles, self.is_shared)

    def followed_by(self, layout: "Layout", columns: Sequence[Any]) -> "Rows":
        """Returns rows of a layout that has further keys, given their columns. These must be of the same kind."""
        handles = self._handles and with_handles_of(self._handles, columns)
        return Rows(layout, self.count, [*self._columns, *columns], self._start, handles, self.is_shared)

    @property
    def are_arrays(self) -> bool:
        return type(self._columns[0]) is ndarray

    def with_layout(self, layout: "Layout") -> "Rows":
        """Returns the same rows under a layout that has the same keys and fields."""
        return Rows(layout, self.count, self._columns, self._start, self._handles, self.is_shared)


def concatenated(parts: Sequence[Rows]) -> Rows:
    """Returns a copy of the rows of all parts, which must fit the first one's layout."""
    layout = parts[0].layout
    columns = zip(*(layout.adopt(part).tensors for part in parts))
    return Rows(layout, sum(part.count for part in parts), [*map(torch.cat, columns)])
