"""The TensorDict that `map`, `filter` and their like give to a function. It copies only the columns that are read.

Most such functions read one or two keys. To make a tensor of each of the others would take longer than the function.
"""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any
from weakref import ref

from numpy import ndarray
from tensordict import TensorDictBase
from torch import Size, from_numpy

from .leaves import Key, leaves_of
from .private_apis import inner_dict, tensordict_around
from .rows import Rows, as_item
from .user_code import call_without_grad


class LazyEntries(MutableMapping[str, Any]):
    """A TensorDict's entries, for rows that it must not share. Whatever needs more than single keys gets them all.

    Attributes:
        rows: The rows whose other columns have not been copied yet, or None once all have.
        touched: The entries that were read or set.
        copies: The leaves that it has made itself.
    """

    __slots__ = ("copies", "rows", "touched")

    def __init__(self, rows: Rows) -> None:
        self.rows: Rows | None = rows
        self.touched: dict[str, Any] = {}
        self.copies: dict[Key, Any] = {}

    def get(self, name: str, default: Any = None) -> Any:
        """It calls no method of the rows, which `torch.compile` would not follow."""
        rows = self.rows
        if rows is not None and name not in self.touched:
            position = rows.layout.positions.get(name)
            if position is not None:
                column, start = rows._columns[position], rows._start  # noqa: SLF001
                if start is not None and len(column) != rows.count:
                    column = column[start : start + rows.count]
                copy = from_numpy(column.copy()) if isinstance(column, ndarray) else column.clone()
                self.touched[name] = self.copies[name] = copy
            elif rows.layout.has(name):
                self.all()
        return self.touched.get(name, default)

    def all(self) -> dict[str, Any]:
        """Copies the remaining columns, and returns all entries."""
        if self.rows is not None:
            item = as_item(self.rows)
            self.touched, self.copies, self.rows = inner_dict(item) | self.touched, leaves_of(item) | self.copies, None
        return self.touched

    def __getitem__(self, name: str) -> Any:
        self.get(name)
        return self.touched[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if self.rows is not None and name not in self.rows.layout.positions and self.rows.layout.has(name):
            self.all()
        self.touched[name] = value

    def __contains__(self, name: Any) -> bool:
        return name in self.touched or (self.rows is not None and self.rows.layout.has(name))

    def __delitem__(self, name: str) -> None:
        del self.all()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.all())

    def __len__(self) -> int:
        return len(self.all())

    def items(self) -> Any:
        return self.all().items()

    def values(self) -> Any:
        return self.all().values()

    def popitem(self) -> tuple[str, Any]:
        return self.all().popitem()

    def copy(self) -> dict[str, Any]:
        return self.all().copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.all(),)


def call_on_copy(name: str, function: Callable[..., Any], rows: Rows) -> tuple[Any, TensorDictBase | None, LazyEntries]:
    """Calls a user's function on the rows as a TensorDict. Returns its result, that item, and the item's entries.

    The item is None if the function has only read and set single keys of it, which the entries then have as `touched`.
    If it has returned such an item, the result is an empty dict of keys to set.
    """
    entries, layout = LazyEntries(rows), rows.layout
    if not (rows.is_shared and layout.fits_numpy):
        item = as_item(rows)
        entries.rows, entries.copies = None, leaves_of(item)
        return call_without_grad(name, function, item), item, entries

    item = tensordict_around(entries, Size((rows.count, *layout.time)))
    result = call_without_grad(name, function, item)
    if entries.rows is None or inner_dict(item) is not entries:
        return result, item, entries
    if result is item:
        result = {}
    reference = ref(item)
    del item
    if reference() is not None:  # The function has kept it. It must not pin the memory of other rows.
        entries.all()
        entries.copies = {}  # It may write to them again.
    return result, None, entries
