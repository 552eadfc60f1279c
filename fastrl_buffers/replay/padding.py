"""Padding: how a Mixer joins the samples of buffers whose vectors differ in width, or that lack some keys."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.devices import send
from ..core.layout import Layout
from ..core.leaves import CPU, NUMPY_DTYPES, Field, Key, RaggedField, key_of, key_path, keys_under
from ..core.ragged import empty_entries
from ..core.spec import REWARDS
from ..core.steps import BOOL, FLAGS, MERGED, refuse_keys
from .argument_checks import UnknownKey
from .base import Keys
from .joining import Sample, concatenate, require_alike
from .offsets import Offsets
from .units import Unit

_ALWAYS_MARKED = ("obs", "next_obs", "action")  # So that a loss need not know whether the buffers differ in them.
_NEVER_FILLED = ("reward", *FLAGS, *MERGED)  # A zero there would be learned from.
_ADDED = ("index", "weight", *MERGED)
_NO_TASK = -1
_LEAST_IMAGE_BYTES = 1024  # Smaller leaves are quicker to copy than to make room for.


class _Column(NamedTuple):
    """A key of one buffer's samples. Its leaf has the shape of the sample's `index`, then `steps`, then the field's."""

    steps: tuple[int, ...]
    field: Field

    @property
    def is_vector(self) -> bool:
        return type(self.field) is Field and len(self.field.shape) == 1

    def __str__(self) -> str:
        return f"{self.field} at each of {self.steps[0]} offsets" if self.steps else str(self.field)


class _Slot(NamedTuple):
    """A key of the joined samples."""

    widest: _Column
    own: Mapping[int, _Column]  # For each buffer that has the key.
    differs: bool
    present: np.ndarray | None  # For each buffer, which entries of a vector are real, or else whether the leaf is.


class Padding:
    """Joins the samples of buffers with these layouts and units. A layout is None while its buffer has had no row.

    What it gives follows from all the buffers, and not from those that happen to be in one batch.
    """

    def __init__(self, layouts: Sequence[Layout | None], units: Sequence[Unit | None], keys: Keys) -> None:
        self._columns = {
            source: _columns_of(layout, unit, keys)
            for source, (layout, unit) in enumerate(zip(layouts, units))
            if layout is not None
        }
        # The masks of Offsets come with their keys, and so are among the columns.
        self._added = [[*_ADDED, *(() if unit is None or isinstance(unit, Offsets) else unit.adds)] for unit in units]
        every_key = list(dict.fromkeys(key for columns in self._columns.values() for key in columns))
        refuse_keys("Mixer", every_key, ("present", "source"))
        for top in keys or ():
            if self._columns and not any(self.has(source, top) for source in self._columns):
                offered = (key for layout in layouts if layout is not None for key in layout.keys)
                raise UnknownKey(top, list(dict.fromkeys(offered)))
        for key in every_key:
            if nested := [other for other in keys_under(every_key, key) if other != key]:
                raise ValueError(
                    f"{key!r} is a leaf in one buffer, but another has {nested[0]!r} below it; name them alike, as "
                    "with a reader's rename= or the keys of Offsets"
                )
        slots = {key: self._slot_of(key, units) for key in every_key}
        self._slots = slots
        self._padded = {key for key, slot in slots.items() if slot.differs}
        gives_rows = all(unit is None or type(unit) is Offsets for unit in units)
        self._images = [key for key, slot in slots.items() if gives_rows and _is_image(slot, len(self._columns))]

    def has(self, source: int, top: Key) -> bool:
        """Whether that buffer's samples have this key, or keys below it."""
        return key_path(top)[0] in self._added[source] or bool(keys_under(self._columns.get(source, ()), top))

    def _slot_of(self, key: Key, units: Sequence[Unit | None]) -> _Slot:
        own = {source: columns[key] for source, columns in self._columns.items() if key in columns}
        first, widest = max(own.items(), key=lambda item: item[1].field.shape)
        lacking = [source for source in self._columns if source not in own]
        top, *below = key_path(key)
        if top == "mask" and isinstance(units[first], Offsets):  # It is False for the steps of keys that are filled in.
            lacks_the_keys = not any(keys_under(self._columns[source], key_of(below)) for source in lacking)
            return _Slot(widest, own, bool(lacking) and lacks_the_keys, None)
        if key in _NEVER_FILLED or any(top in added for added in self._added):
            return _Slot(widest, own, False, None)
        for source, column in own.items():
            is_narrower = column.is_vector and widest.is_vector and key not in REWARDS
            if column != widest and not (is_narrower and _without_width(column) == _without_width(widest)):
                raise ValueError(
                    f"{key!r} is {widest} in buffer {first} but {column} in buffer {source}, and pad only widens "
                    f"vectors; {_remedy(widest, column)}, or give the Mixer the keys to sample"
                )
        differs = bool(lacking) or any(column != widest for column in own.values())
        if not (differs or top in _ALWAYS_MARKED):
            return _Slot(widest, own, False, None)
        present = np.zeros((len(units), *(widest.field.shape if widest.is_vector else ())), np.bool_)
        for source, column in own.items():
            present[(source, slice(column.field.shape[0])) if widest.is_vector else source] = True
        return _Slot(widest, own, differs, present)

    def empty_images(self, counts: Mapping[int, int]) -> tuple[Sample, dict[int, Sample]]:
        """Returns the large leaves of a sample with that many entries of each buffer, and each buffer's part."""
        images: Sample = {}
        parts: dict[int, Sample] = {source: {} for source in counts}
        for key in self._images:
            slot = self._slots[key]
            steps, (dtype, shape) = slot.widest
            array = np.empty((sum(counts.values()), *steps, *shape), NUMPY_DTYPES[dtype])
            images[key] = torch.from_numpy(array)
            for source, (start, stop) in _places(counts).items():
                if source in slot.own:
                    parts[source][key] = torch.from_numpy(array[start:stop])
        return images, parts

    def join(self, samples: Mapping[int, Sample], images: Sample) -> Sample:
        """Returns one sample with the entries of these buffers' samples, whose sequences have one length.

        `images` is from `empty_images`, or has no key. The buffers may have written their parts there already.
        """
        if not samples:
            return {}
        counts = {source: sample["index"].shape[0] for source, sample in samples.items()}
        images = {key: leaf for key, leaf in images.items() if leaf.shape[0] == sum(counts.values())}
        padded = self._padded | images.keys()
        alike = {i: {key: leaf for key, leaf in sample.items() if key not in padded} for i, sample in samples.items()}
        require_alike(alike)
        leaves = concatenate(list(alike.values()))
        index, places, sources = leaves["index"], _places(counts), np.array(list(counts)).repeat(list(counts.values()))
        for key, slot in self._slots.items():
            size = (*index.shape, *slot.widest.steps)
            if key in padded:
                parts = {source: _checked(key, slot, source, samples[source]) for source in samples}
                leaves[key] = _joined(key, slot.widest.field, size, index.device, parts, places, images.get(key))
            if slot.present is not None and key in leaves:
                leaves["present", *key_path(key)] = send(_at_each_step(slot.present[sources], size), index.device)
        return leaves

    def as_stored(self, values: Sample, source: int) -> Sample:
        """Returns padded values without the keys and the entries of vectors that this buffer lacks."""
        stored = dict(values)
        for key in self._padded & values.keys():
            widest, own, *_ = self._slots[key]
            if source not in own:
                del stored[key]
            elif widest.is_vector and values[key].shape[-1:] == widest.field.shape:
                stored[key] = values[key][..., : own[source].field.shape[0]]
        return stored


def _columns_of(layout: Layout, unit: Unit | None, keys: Keys) -> dict[Key, _Column]:
    """Returns the stored keys that a sample of these `keys` has, and under Offsets their masks."""
    offered = layout.keys if unit is None else unit.keys_offered(layout)
    chosen = offered if keys is None else [key for top in keys for key in keys_under(offered, top)]
    if not isinstance(unit, Offsets):
        return {key: _Column((), layout.fields[key]) for key in chosen}
    columns: dict[Key, _Column] = {}
    for top, offsets in unit.offsets.items():
        for key in keys_under(chosen, top):
            columns[key] = _Column(np.shape(offsets), layout.fields[key])
            columns["mask", *key_path(top)] = _Column(np.shape(offsets), BOOL)
    return columns


def _is_image(slot: _Slot, buffers: int) -> bool:
    """Whether the leaf is large, and each buffer's part of it is contiguous."""
    field = slot.widest.field
    is_large = type(field) is Field and field.dtype in NUMPY_DTYPES and field.nbytes >= _LEAST_IMAGE_BYTES
    return is_large and set(slot.own.values()) == {slot.widest} and (slot.differs or len(slot.own) == buffers)


def _places(counts: Mapping[int, int]) -> dict[int, tuple[int, int]]:
    """Returns where each buffer's entries start and stop."""
    return dict(zip(counts, pairwise(accumulate(counts.values(), initial=0))))


def _without_width(column: _Column) -> tuple[tuple[int, ...], torch.dtype]:
    return column.steps, column.field.dtype


def _remedy(one: _Column, other: _Column) -> str:
    if one.steps != other.steps:
        return "read it at equally many offsets"
    if one.field.dtype != other.field.dtype:
        return "store it in one dtype, as with a reader's float_dtype="
    if {len(one.field.shape), len(other.field.shape)} == {0, 1}:
        return "store the scalar as a vector of one entry, by indexing it with [:, None] before it is added"
    return "store it in one shape, as with a reader's image_size="


def _checked(key: Key, slot: _Slot, source: int, sample: Sample) -> Tensor | None:
    """Returns the buffer's leaf, if it stores one. A user's unit or `sample` may have changed it."""
    leaf, column = sample.get(key), slot.own.get(source)
    expected = column and (column.field.dtype, (*sample["index"].shape, *column.steps, *column.field.shape))
    if expected != (None if leaf is None else (leaf.dtype, leaf.shape)):
        raise ValueError(
            f"buffer {source} does not sample {key!r} as it stores it, so pad cannot tell its vectors from its steps; "
            "store it alike in all buffers, or give the Mixer the keys to sample"
        )
    return leaf


def _joined(
    key: Key,
    field: Field,
    size: tuple[int, ...],
    device: torch.device,
    parts: Mapping[int, Tensor | None],
    places: Mapping[int, tuple[int, int]],
    leaf: Tensor | None,
) -> Tensor:
    """Returns a leaf `[*size, ...]` that has each buffer's part at its places. It may be given one to fill."""
    shape = (*size, *field.shape)
    if isinstance(field, RaggedField):
        gaps = (empty_entries(field.kind, (stop - start, *shape[1:]), device) for start, stop in places.values())
        return torch.cat([gap if part is None else part for part, gap in zip(parts.values(), gaps)])
    if leaf is None:
        leaf = torch.empty(shape, dtype=field.dtype, device=device)
    # numpy's slices and copies take a fraction of the time of torch's.
    is_numpy = device == CPU and field.dtype in NUMPY_DTYPES
    target: Any = leaf.numpy() if is_numpy else leaf
    for part, (start, stop) in zip(parts.values(), places.values()):
        if part is None:
            target[start:stop] = _NO_TASK if key == "task_index" else 0
        elif part.shape[1:] != shape[1:]:
            target[start:stop] = 0
            target[start:stop, ..., : part.shape[-1]] = part.numpy() if is_numpy else part
        elif not _lies_at(part, leaf, start):
            target[start:stop] = part.numpy() if is_numpy else part
    return leaf


def _lies_at(part: Tensor, leaf: Tensor, start: int) -> bool:
    """Whether a buffer has written its part straight into the leaf, from that entry on."""
    return (
        leaf.is_cpu
        and part.is_contiguous()
        and part.data_ptr() == leaf.data_ptr() + start * leaf.stride(0) * leaf.itemsize
    )


def _at_each_step(present: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Repeats `[batch, ...]` to `[*size, ...]`."""
    for steps in reversed(size[1:]):
        present = present[:, None].repeat(steps, 1)
    return present
