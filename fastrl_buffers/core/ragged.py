"""`Ragged`, a tensor whose elements are entries of any length: sequences, lists of entities, or text."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Size, Tensor

from .dtypes import NUMPY_DTYPES, SIGNED_DTYPES
from .private_apis import tensor_without_data

MAX_ENTRY_BYTES = 1 << 30
_TEXT_ERRORS = "surrogatepass"  # With it, UTF-8 holds every `str`.


class Kind(NamedTuple):
    """What the entries of a Ragged are. Each is `[length, *shape]`, and text is its bytes in UTF-8."""

    dtype: torch.dtype
    shape: tuple[int, ...] = ()
    is_text: bool = False

    @property
    def value_bytes(self) -> int:
        """The bytes that an entry has for each unit of its length."""
        return self.dtype.itemsize * math.prod(self.shape)

    def __str__(self) -> str:
        sizes = ", ".join(map(str, ("*", *self.shape)))
        return "text" if self.is_text else f"ragged {str(self.dtype).removeprefix('torch.')} [{sizes}]"


TEXT = Kind(torch.uint8, (), True)


class Entries:
    """Entry i is `values[offsets[i] : offsets[i + 1]]`. More may be appended, and so each keeps its number for good."""

    __slots__ = ("is_text", "offsets", "values")

    def __init__(self, values: Tensor, offsets: np.ndarray, is_text: bool) -> None:
        self.values, self.offsets, self.is_text = values, offsets, is_text

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @classmethod
    def joined(cls, parts: Sequence["Entries"]) -> "Entries":
        lengths = np.concatenate([part.lengths for part in parts])
        filled = [part.values for part in parts if len(part.values)] or [parts[0].values]
        return cls(torch.cat(filled), offsets_of(lengths), parts[0].is_text)

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def take(self, numbers: np.ndarray) -> "Entries":
        starts = self.offsets[numbers]
        lengths = self.offsets[numbers + 1] - starts
        values = _for_indexing(self.values).index_select(0, _ranges(starts, lengths, self.values))
        return Entries(
            values.view(self.values.dtype) if values.dtype != self.values.dtype else values,
            offsets_of(lengths),
            self.is_text,
        )


def _for_indexing(values: Tensor) -> Tensor:
    return values.view(SIGNED_DTYPES[values.dtype]) if values.dtype in SIGNED_DTYPES else values


def offsets_of(lengths: Any) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = lengths
    np.add.accumulate(offsets, out=offsets)
    return offsets


def _ranges(starts: np.ndarray, lengths: np.ndarray, beside: Tensor) -> Tensor:
    """Returns all `range(start, start + length)`, one after the other, on the device of a tensor."""
    offsets = offsets_of(lengths)
    return torch.from_numpy(np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(lengths)).to(beside.device)


class Ragged(Tensor):
    """A batch of entries whose first axis varies, or of texts. Its `shape` is the batch's, and `dtype` the values'.

    It can be indexed, joined, reshaped, moved and pickled like any tensor, also inside a TensorDict. `==` compares
    whole entries. To compute with it, take its `flat()` or `padded()` values.

    Args:
        entries: Tensors, arrays or lists `[length, ...]`, which are copied. Or strings, in lists that may be nested.
        dtype: That of the values. By default it is the entries' own, and Python's floats become float32.
    """

    # Each element is the number of one of the `_entries`. The numbers lie on the host, wherever the values are. They
    # are None for as long as the elements are all the entries in order.

    _entries: Entries
    _numbers: Tensor | None
    _shape: Size

    def __new__(cls, entries: Sequence[Any], dtype: torch.dtype | None = None) -> "Ragged":
        if isinstance(entries, str) or not isinstance(entries, Sequence | np.ndarray | Tensor):
            raise TypeError(f"Ragged takes a list with an entry for each row, not {type(entries).__name__}")
        if isinstance(entries, Ragged):
            return entries.clone().to(dtype or entries.dtype)
        return ragged_of_text(entries) if is_text(entries) else _ragged_of_arrays(entries, dtype)

    def __init__(self, entries: Sequence[Any], dtype: torch.dtype | None = None) -> None:
        pass

    @staticmethod
    def from_flat(values: Tensor, offsets: Any) -> "Ragged":
        """The inverse of `flat`. It shares the memory of `values`."""
        values, bounds = torch.as_tensor(values), torch.as_tensor(offsets).numpy(force=True)
        if not values.ndim:
            raise ValueError("values needs a first dimension, along which the entries lie")
        return ragged_of(values, checked_offsets(bounds, len(values)))

    @staticmethod
    def from_padded(values: Tensor, mask: Tensor) -> "Ragged":
        """The inverse of `padded`. Each entry has the values `[*batch, length, ...]` that the bool `mask` marks."""
        values, mask = torch.as_tensor(values), torch.as_tensor(mask)
        if mask.dtype is not torch.bool or not mask.ndim or mask.shape != values.shape[: mask.ndim]:
            raise ValueError(
                f"mask must be bool, and have the first dimensions of the values' {list(values.shape)}, but it is "
                f"{mask.dtype} {list(mask.shape)}"
            )
        return ragged_of(values[mask], offsets_of(mask.sum(-1).numpy(force=True).ravel()), mask.shape[:-1])

    def flat(self) -> tuple[Tensor, Tensor]:
        """Returns all entries' values `[total, ...]`, and `offsets`: entry i is `values[offsets[i] : offsets[i + 1]]`.

        The entries of a batch `[B, T]` come in the order of `reshape(-1)`. The values may be this Ragged's own memory.
        """
        entries = self.entries_in_order()
        offsets = torch.from_numpy(entries.offsets.copy())
        return entries.values, offsets if entries.values.is_cpu else offsets.to(entries.values.device)

    def padded(self, length: int | None = None, value: float = 0) -> tuple[Tensor, Tensor]:
        """Returns the entries `[*batch, length, ...]`, padded on the right, and a bool `mask` `[*batch, length]`.

        `length` defaults to that of the longest entry. It raises rather than cut one short.
        """
        entries = self.entries_in_order()
        values, lengths = entries.values, entries.lengths
        longest = int(lengths.max(initial=0))
        if length is None:
            length = longest
        elif length < longest:
            raise ValueError(f"length={length} would cut an entry of {longest} short; raise it, or leave it out")
        is_whole = not (values.is_floating_point() or values.is_complex() or values.dtype is torch.bool)
        if is_whole and not torch.iinfo(values.dtype).min <= value <= torch.iinfo(values.dtype).max:
            raise ValueError(
                f"value={value} does not fit {values.dtype}; cast what padded() gives, and fill by its mask"
            )
        padded = values.new_full((len(lengths) * length, *values.shape[1:]), value)
        places = _ranges(np.arange(len(lengths)) * length, lengths, values)
        _for_indexing(padded)[places] = _for_indexing(values)
        mask = torch.from_numpy(np.arange(length) < lengths[:, None]).to(values.device)
        return padded.view(*self._shape, length, *values.shape[1:]), mask.view(*self._shape, length)

    def lengths(self) -> Tensor:
        """Returns each entry's length, as int64 in the batch's shape. That of a text counts its bytes."""
        return torch.from_numpy(self.host_lengths()).to(self._entries.values.device)

    def jagged(self) -> Tensor:
        """Returns the entries as a tensor of `torch.nested`, whose one batch dimension is that of `flat`."""
        lengths = self.host_lengths().ravel().tolist() or [0]
        return torch.nested.nested_tensor_from_jagged(*self.flat(), min_seqlen=min(lengths), max_seqlen=max(lengths))

    def tolist(self) -> Any:
        """Returns the entries as strings or as tensors, in lists of the batch's shape."""
        entries = self.entries_in_order()
        items: Any
        if entries.is_text:
            data = entries.values.numpy(force=True).tobytes()
            items = [data[start:stop].decode(errors=_TEXT_ERRORS) for start, stop in pairwise(entries.offsets.tolist())]
        else:
            items = [*entries.values.split(entries.lengths.tolist())] if len(entries) else []
        if len(self._shape) == 1:
            return items
        return np.fromiter(items, object, len(items)).reshape(self._shape).tolist()

    def item(self) -> Any:
        """Returns its only entry, as a string or a tensor."""
        if self._shape.numel() != 1:
            raise ValueError(f"item needs a Ragged of one entry, not {list(self._shape)}; tolist gives them all")
        return self.reshape(()).tolist()

    @property
    def is_text(self) -> bool:
        """Whether the entries are strings."""
        return self._entries.is_text

    # torch's own forms of these would take the slow way through `__torch_function__`.
    shape: Any = property(attrgetter("_shape"))
    ndim: Any = property(lambda self: len(self._shape))
    dtype: Any = property(attrgetter("_entries.values.dtype"))
    device: Any = property(attrgetter("_entries.values.device"))
    is_cpu: Any = property(attrgetter("_entries.values.is_cpu"))
    requires_grad: Any = property(attrgetter("_entries.values.requires_grad"))

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return int(self.host_lengths().sum()) * self.kind.value_bytes

    def __repr__(self) -> str:  # type: ignore[override]
        shown: Any = self.reshape(-1)[:_MOST_SHOWN]
        parts = [f"{entry!r:.60}" for entry in shown.tolist()] if self.is_text else map(str, shown.lengths().tolist())
        listed = ", ".join([*parts, *["..."] * (self._shape.numel() > _MOST_SHOWN)])
        return f"Ragged({list(self._shape)} of {self.kind}: {'' if self.is_text else 'lengths '}[{listed}])"

    def __format__(self, specification: str) -> str:
        return format(repr(self), specification)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Its values go as bytes, since torch cannot unpickle tensors of some dtypes."""
        entries = self.entries_in_order()
        parts = bytes_of(entries.values), entries.offsets, tuple(self._shape), tuple(self.kind), self.device
        return _unpickled, parts

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else are_equal(torch.eq, self, other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else are_equal(torch.ne, self, other)

    def __contains__(self, entry: Any) -> bool:
        return bool((self == entry).any())

    __hash__ = object.__hash__

    # For the package

    @property
    def kind(self) -> Kind:
        values = self._entries.values
        return Kind(values.dtype, tuple(values.shape[1:]), self._entries.is_text)

    @property
    def numbers(self) -> Tensor:
        if self._numbers is None:
            with torch.inference_mode(False):  # Otherwise they could not be assigned outside that mode.
                self._numbers = torch.from_numpy(np.arange(self._shape.numel()).reshape(self._shape))
        return self._numbers

    def host_lengths(self) -> np.ndarray:
        if self._numbers is None:
            return self._entries.lengths.reshape(self._shape)
        offsets, numbers = self._entries.offsets, self._numbers.numpy()
        return np.asarray(offsets[numbers + 1] - offsets[numbers])

    def entries_in_order(self) -> Entries:
        """Returns just its own entries. They are a copy only if it has others too, or has these in another order."""
        entries = self._entries
        if self._numbers is None:
            return entries
        numbers = self._numbers.numpy().ravel()
        is_in_order = len(numbers) == len(entries) and (numbers == np.arange(len(numbers))).all()
        return entries if is_in_order else entries.take(numbers)

    def map_values(self, function: Callable[[Tensor], Tensor]) -> "Ragged":
        """Returns the same entries, with `function(values)` as their values. If that changes nothing, it is itself."""
        entries = self.entries_in_order()
        values = function(entries.values)
        if entries.is_text:
            values = values if values.dtype is torch.uint8 else entries.values.to(values.device)
        return self if values is self._entries.values else ragged_of(values, entries.offsets, self._shape, self.is_text)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        handler = HANDLERS.get(function.__name__)
        if handler is None:
            raise arithmetic_error(function.__name__)
        return handler(function, *arguments, **(keywords or {}))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        raise arithmetic_error(function.__name__)


_MOST_SHOWN = 6
HANDLERS: dict[str, Callable[..., Any]] = {}  # By the name of torch's function. `ragged_functions.py` adds them.


def arithmetic_error(name: str) -> TypeError:
    return TypeError(
        f"a Ragged has no {name.strip('_')!r}, since its entries differ in length; compute with the values that its "
        "flat() or padded() returns, and read text with tolist()"
    )


def _refusing(name: str) -> Callable[..., Any]:
    """torch's own operators would replace the error by one that names no remedy."""

    def refuse(*arguments: Any) -> Any:
        raise arithmetic_error(name)

    return refuse


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    for _form in (f"__{_name}__", f"__r{_name}__", f"__i{_name}__"):
        setattr(Ragged, _form, _refusing(_name))
for _name in ("lt", "le", "gt", "ge"):
    setattr(Ragged, f"__{_name}__", _refusing(_name))


# Making one


def ragged_of(values: Tensor, offsets: np.ndarray, shape: Sequence[int] | None = None, is_text: bool = False) -> Ragged:
    """The offsets are known to be sound."""
    return ragged_of_entries(
        Entries(values, offsets, is_text), None, Size((len(offsets) - 1,) if shape is None else shape)
    )


def ragged_of_entries(entries: Entries, numbers: Tensor | None, shape: Size) -> Ragged:
    ragged: Ragged = tensor_without_data(Ragged, shape, entries.values.dtype, entries.values.device)
    ragged.__dict__.update(_entries=entries, _numbers=numbers, _shape=shape)
    return ragged


def empty_entries(kind: Kind, shape: Sequence[int], device: torch.device | str = "cpu") -> Ragged:
    values = torch.empty((0, *kind.shape), dtype=kind.dtype, device=device)
    return ragged_of(values, np.zeros(math.prod(shape) + 1, np.int64), shape, kind.is_text)


def is_text(value: Any) -> bool:
    """Whether it is a string, or lists or an array of them, going by the first."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "UT" or (value.dtype.kind == "O" and value.size > 0 and is_text(value.flat[0]))
    return isinstance(value, str)


def ragged_of_text(texts: Any) -> Ragged:
    """Takes a string, or lists or an array of them."""
    array = np.array(texts, object)
    try:
        encoded = [str.encode(text, errors=_TEXT_ERRORS) for text in array.ravel().tolist()]
    except TypeError:
        other = next(text for text in array.ravel().tolist() if not isinstance(text, str))
        raise TypeError(f"text must have one str for each entry, but one is a {type(other).__name__}") from None
    values = np.frombuffer(bytearray().join(encoded), np.uint8)
    return ragged_of(torch.from_numpy(values), offsets_of([*map(len, encoded)]), array.shape, True)


def _ragged_of_arrays(entries: Any, dtype: torch.dtype | None) -> Ragged:
    """An empty entry need not have the dtype and the further dimensions of the others."""
    tensors = [
        torch.as_tensor(np.array(each) if isinstance(each, np.ndarray) else each, dtype=dtype) for each in entries
    ]
    for place, tensor in enumerate(tensors):
        if isinstance(tensor, Ragged) or not tensor.ndim:
            raise ValueError(f"each entry needs a first dimension, its length, but entry {place} is {tensor!r:.60}")
    filled = [tensor for tensor in tensors if len(tensor)] or [
        max(tensors, key=Tensor.dim, default=torch.empty(0, dtype=dtype))
    ]
    if len(shapes := {tuple(tensor.shape[1:]) for tensor in filled}) > 1:
        raise ValueError(
            f"only the first dimension of entries may vary, but the others are {sorted(map(list, shapes))}; make them "
            "alike, or give each its own key"
        )
    return ragged_of(torch.cat(filled), offsets_of([*map(len, tensors)]))


def values_of(leaf: Tensor) -> Tensor:
    """Returns all the numbers of a leaf, which may be ragged."""
    return leaf.entries_in_order().values if type(leaf) is Ragged else leaf


def checked_offsets(offsets: np.ndarray, total: int) -> np.ndarray:
    """Returns a copy of offsets that come from outside."""
    if offsets.dtype.kind in "iu" and offsets.ndim == 1 and len(offsets):
        offsets = offsets.astype(np.int64)
        if offsets[0] == 0 and offsets[-1] == total and (offsets[1:] >= offsets[:-1]).all():
            return offsets
    raise ValueError(f"offsets must be integers that go from 0 up to the number of values, {total:,}, and never fall")


def bytes_of(values: Tensor) -> np.ndarray:
    """Returns the values as flat uint8 on the host. They may share their memory."""
    if values.dtype in NUMPY_DTYPES:
        return values.numpy(force=True).ravel().view(np.uint8)
    flat = values.detach().cpu().resolve_conj().resolve_neg().contiguous().as_strided((values.numel(),), (1,))
    return flat.view(torch.uint8).numpy()


def values_in(data: np.ndarray, kind: Kind) -> Tensor:
    """The inverse of `bytes_of`. It shares their memory."""
    if kind.dtype in NUMPY_DTYPES:
        return torch.from_numpy(data.view(NUMPY_DTYPES[kind.dtype]).reshape(-1, *kind.shape))
    as_words = torch.from_numpy(data.view(f"i{kind.dtype.itemsize}").reshape(-1, *kind.shape))
    return as_words.view(kind.dtype)


def ragged_of_bytes(data: np.ndarray, offsets: np.ndarray, shape: Sequence[int], kind: Kind) -> Ragged:
    """Checks and copies data and offsets that come from outside."""
    total = len(data) // kind.value_bytes if kind.value_bytes else int(offsets.max(initial=0))
    offsets = checked_offsets(offsets, total)
    if len(offsets) != math.prod(shape) + 1 or total * kind.value_bytes != len(data) or (kind.is_text and kind != TEXT):
        raise ValueError(f"{len(offsets)} offsets and {len(data):,} bytes are no {list(shape)} entries of {kind}")
    values = (
        values_in(data.copy(), kind) if len(data) else torch.empty((total, *kind.shape), dtype=kind.dtype, device="cpu")
    )
    return ragged_of(values, offsets, shape, kind.is_text)


def _unpickled(
    data: np.ndarray, offsets: np.ndarray, shape: tuple[int, ...], kind: Any, device: torch.device
) -> Tensor:
    return ragged_of_bytes(data, offsets, shape, Kind(*kind)).to(device)


# Comparing


def as_operand(value: Any, other: Any) -> Any:
    """Lets strings stand beside a Ragged of text."""
    return ragged_of_text(value).to(other.device) if not isinstance(value, Tensor) and is_text(value) else value


def are_equal(function: Any, first: Any, second: Any) -> Tensor:
    """Entries are equal if their bytes are, so NaN equals NaN."""
    first, second = as_operand(first, second), as_operand(second, first)
    if not (isinstance(first, Ragged) and isinstance(second, Ragged)):
        raise arithmetic_error("comparison with numbers")
    pair: Any = [each.expand(torch.broadcast_shapes(first.shape, second.shape)) for each in (first, second)]
    lengths = pair[0].host_lengths().ravel()
    is_equal = (lengths == pair[1].host_lengths().ravel()) & (first.kind == second.kind)
    if len(places := np.flatnonzero(is_equal & (lengths * first.kind.value_bytes > 0))):
        ours, theirs = (bytes_of(each.reshape(-1)[places].entries_in_order().values) for each in pair)
        starts = offsets_of(lengths[places] * first.kind.value_bytes)[:-1]
        is_equal[places] = np.logical_and.reduceat(ours == theirs, starts)
    result = torch.from_numpy(is_equal if "eq" in function.__name__ else ~is_equal)
    return result.view(pair[0].shape).to(first.device)
