"""The Pool protocol: what a `DeduplicatedTable` needs of the place where the frames of a group of keys are kept."""

from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from ..core.layout import Layout
from ..core.leaves import Field, Key


class Filling(NamedTuple):
    """How far a table has got, as of the rows that are being stored."""

    serial: int  # The serial number of the first of them, or for an update, of the next row to be added.
    fullness: float  # The share of the table's rows that will be in use.


class DamagedFrame(Exception):
    """A pool cannot decode a frame. Its table says which one."""

    def __init__(self, row: int | None = None) -> None:
        self.row = row  # Among the rows that were asked for, if that is known.


def layouts_by_count(field: Field) -> dict[int, Layout]:
    """The layouts of one leaf with this field, and of a leaf and its `next_` twin."""
    return {1: Layout({"x": field}), 2: Layout({"x": field, "next_x": field})}


class Pool(Protocol):
    """Holds frames, each known by a number, and counts the rows' references to them."""

    codec: str | None  # How the frames are compressed.
    numbers: Field  # Of the frame numbers that stand for one leaf.

    def store(self, leaves: list[Tensor], filling: Filling) -> list[Tensor]:
        """Stores the frames of leaves with equally many rows, and returns their numbers. Each gets a reference.

        The leaves take turns row by row, so that a frame comes again soon after it was first seen.
        """

    def read(self, numbers: list[Tensor]) -> list[Tensor]:
        """The leaves that these numbers stand for. The numbers have one shape, with any batch dimensions."""

    def release(self, numbers: Tensor) -> None:
        """Drops one reference to each of these frames."""

    def recount(self, columns: list[Tensor]) -> None:
        """Counts the references anew from `columns`, which hold all frame numbers that are in use."""

    @property
    def nbytes(self) -> int:
        """The bytes of the frames that are in use."""

    def export(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A blob with these frames, whose numbers are distinct and sorted, and the number of each within it."""

    def absorb(self, blob: np.ndarray, wanted: np.ndarray, filling: Filling) -> np.ndarray:
        """Stores the `wanted` frames of an export's blob, and returns their new numbers. A `recount` must follow."""


# FrameShape: how a leaf is cut into frames, and put together from them.


class FrameShape(NamedTuple):
    """A leaf of this `field` is `count` frames of equal size, once its axis `axis` has been moved to the front."""

    field: Field
    axis: int
    count: int  # type: ignore[assignment]

    @classmethod
    def along(cls, key: Key, field: Field, axis: int | None) -> "FrameShape":
        """A leaf of three or more dimensions is split along `axis`, and any other is one frame."""
        shape = list(field.shape)
        if axis is None or len(shape) < 3:
            return cls(field, 0, 1)
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"frame_axis={axis} is not an axis of {key!r}, whose rows have the shape {shape}")
        return cls(field, axis % len(shape), shape[axis])

    @property
    def frame_bytes(self) -> int:
        return self.field.nbytes // self.count

    @property
    def frames_first(self) -> Field:
        """The leaf's field, with the axis of its frames moved to the front."""
        shape = list(self.field.shape)
        return Field(self.field.dtype, (shape.pop(self.axis), *shape))

    def split(self, leaf: Tensor) -> Tensor:
        """A contiguous leaf `[rows, ...]` as one in which each frame is contiguous."""
        return leaf.movedim(self.axis + 1, 1).contiguous() if self.axis else leaf

    def join(self, frames: Tensor) -> Tensor:
        """The inverse of `split`, for any batch dimensions."""
        first = -len(self.field.shape)
        return frames.movedim(first, first + self.axis).contiguous() if self.axis else frames
