"""Which keys of a row go into pools, and into which kind. The rules are part of the checkpoint's format."""

from typing import Literal, NamedTuple

import numpy as np

from ..core.files import import_optional
from ..core.layout import Layout
from ..core.leaves import Field, Key, RaggedField, key_path
from ..core.steps import is_next, next_key
from .allocators import Allocator
from .frame_pool import FramePool
from .jpeg_pool import JpegPool, channel_axis
from .lz4_pool import Lz4Pool
from .pool import FrameShape, Pool
from .ragged_pool import RaggedPool

Compress = bool | Literal["jpeg"]
_SMALL = 16  # A leaf of no more bytes than this is cheaper to store twice than to refer to.
_LEAST_COMPRESSED = 1024  # The bytes of the smallest frame that is compressed.
_MOST_COMPRESSED = 1 << 30  # LZ4 counts bytes in 32 bits.
_MOST_CHANNELS = 4


class FrameOptions(NamedTuple):
    """ReplayBuffer's arguments that say how frames are stored."""

    optimize_memory: bool = False
    frame_axis: int | None = 0
    compress: Compress = False

    @property
    def pools_frames(self) -> bool:
        return bool(self.optimize_memory or self.compress)


def check_compress(value: object) -> Compress:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if not isinstance(value, str) or value != "jpeg":
        raise ValueError(f"compress must be False, True or 'jpeg', not {value!r}")
    import_optional("simplejpeg", "jpeg")
    return "jpeg"


def keys_to_pool(layout: Layout, compress: Compress = False) -> list[list[Key]]:
    """The groups of keys that share a pool: each `x` with its `next_x`, and frame stacks in `obs` that have none.

    With `compress`, any other image has a pool too.
    """
    groups = []
    for key, field in layout.fields.items():
        if field.nbytes <= _SMALL or is_next(key) or key in layout.ragged_keys:
            continue
        if layout.fields.get(next_key(key)) == field:
            groups.append([key, next_key(key)])
        elif key_path(key)[0] == "obs" and len(field.shape) >= 3:
            groups.append([key])
    if compress:
        pooled = {key for group in groups for key in group} | set(layout.ragged_keys)
        groups += [[key] for key, field in layout.fields.items() if key not in pooled and _is_image(key, field)]
    return groups


def ragged_groups(layout: Layout) -> list[list[Key]]:
    """The same for the ragged keys, all of which need a pool."""
    fields = layout.fields
    twins = {
        key: next_key(key)
        for key in layout.ragged_keys
        if not is_next(key) and fields.get(next_key(key)) == fields[key]
    }
    return [[key, twins[key]] if key in twins else [key] for key in layout.ragged_keys if key not in twins.values()]


def _is_image(key: Key, field: Field) -> bool:
    """Floats count only in an observation. Elsewhere they are mostly latents, which do not compress and are updated."""
    may_be_pixels = not field.dtype.is_floating_point or key_path(key)[0] in ("obs", "next_obs")
    return may_be_pixels and len(field.shape) >= 2 and field.nbytes >= _LEAST_COMPRESSED


def new_pool(allocator: Allocator, name: str, key: Key, layout: Layout, options: FrameOptions, rows: int) -> Pool:
    field = layout.fields[key]
    if isinstance(field, RaggedField):
        return RaggedPool(allocator, name, key, field, rows, layout.device)
    shape = FrameShape.along(key, field, options.frame_axis)
    if not options.compress or field.nbytes < _LEAST_COMPRESSED:
        return FramePool(allocator, name, key, shape, rows)
    if options.compress == "jpeg" and channel_axis(field) is not None:
        return JpegPool(allocator, name, key, field, rows)
    is_one_image = shape.axis == 0 and len(field.shape) == 3 and field.shape[2] <= _MOST_CHANNELS < field.shape[0]
    if is_one_image:  # It is `[H, W, C]`, and its lines are no frames.
        shape = FrameShape(field, 0, 1)
    if not _LEAST_COMPRESSED <= shape.frame_bytes <= _MOST_COMPRESSED:
        return FramePool(allocator, name, key, shape, rows)
    return Lz4Pool(allocator, name, key, shape, rows)
