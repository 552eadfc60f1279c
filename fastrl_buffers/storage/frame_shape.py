"""FrameShape: how a leaf is cut into frames, and put together from them."""

from typing import NamedTuple

from torch import Tensor

from ..core.leaves import Field, Key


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
