"""JpegPool: the frames of a colour camera, each as a JPEG file."""

import math

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_128_digest

from ..core.files import import_optional
from ..core.leaves import Field, Key
from ..kernels import frame_log
from ..kernels.frame_log import HEADER, NO_KEY, OPENINGS
from ..kernels.threads import share
from .allocators import Allocator
from .frame_log import FrameLog
from .lz4_pool import rows_that_share
from .pool import DamagedFrame, Filling, Pool

_QUALITY = 90
_SIDES = range(16, 65_501)  # A smaller image is mostly JPEG's header, and the format allows no larger one.
_REMEMBERED_FRAMES = 1 << 14
_DECODING_COST = 40  # To decode a byte takes about as long as to copy this many.


def channel_axis(field: Field) -> int | None:
    """For uint8 images `[..., H, W, 3]` or `[..., 3, H, W]`, the axis of the colours. For any other leaf, None."""
    if field.dtype is torch.uint8 and len(field.shape) >= 3:
        for axis in (-1, -3):
            sides = list(field.shape[-3:])
            if sides.pop(axis) == 3 and all(side in _SIDES for side in sides):
                return axis
    return None


class JpegPool(FrameLog, Pool):
    """Equal images share a record if one process adds them soon after each other. They are known by a 128-bit hash."""

    codec = "jpeg"

    def __init__(self, allocator: Allocator, name: str, key: Key, field: Field, rows: int) -> None:
        super().__init__(allocator, name, f"the compressed frames of {key!r}")
        self.numbers = Field(torch.int64, (math.prod(field.shape[:-3]),))
        self._field = field
        self._is_channels_first = channel_axis(field) == -3
        self._image_shape = field.shape[-3:]
        self._image_bytes = math.prod(self._image_shape)
        self._sharing_rows = rows_that_share(rows)
        self._recent: dict[bytes, tuple[int, int, int]] = {}  # By hash: the address, `OPENINGS` and the serial number.

    def store(self, leaves: list[Tensor], filling: Filling) -> list[Tensor]:
        images = [leaf.numpy().reshape(len(leaf), *self.numbers.shape, *self._image_shape) for leaf in leaves]
        numbers = np.empty((len(leaves), len(leaves[0]), *self.numbers.shape), np.int64)
        for row, leaf, frame in np.ndindex(len(leaves[0]), len(leaves), *self.numbers.shape):
            numbers[leaf, row, frame] = self._store_image(images[leaf][row, frame], filling.serial + row)
        return [*map(torch.from_numpy, numbers)]

    def _store_image(self, image: np.ndarray, serial: int) -> int:
        digest = xxh3_128_digest(image.data)
        if digest in self._recent:
            address, openings, first_serial = self._recent[digest]
            log = self._current_log()
            if serial - first_serial <= self._sharing_rows and frame_log.is_intact(log, address, openings):
                frame_log.count_frame(log, address, 1)
                return address
        address = self._append(self._encode(image))
        self._recent[digest] = address, self._state.item(OPENINGS), serial
        if len(self._recent) > _REMEMBERED_FRAMES:
            del self._recent[next(iter(self._recent))]
        return address

    def _encode(self, image: np.ndarray) -> np.ndarray:
        """The image as JPEG, or its raw bytes if they are no more."""
        pixels = np.stack(list(image), -1) if self._is_channels_first else image
        encoded = import_optional("simplejpeg", "jpeg").encode_jpeg(pixels, _QUALITY)
        return np.frombuffer(encoded, np.uint8) if len(encoded) < image.nbytes else image.reshape(-1)

    def _append(self, payload: np.ndarray) -> int:
        scratch = np.empty(len(payload) + 2 * HEADER, np.uint8)
        scratch[HEADER : HEADER + len(payload)] = payload
        record = frame_log.seal(scratch, len(payload), NO_KEY, 0)
        while not frame_log.has_room(self._current_log(), len(record)):
            self._add_slab()
        return frame_log.append(self._log, record)

    def read(self, numbers: list[Tensor]) -> list[Tensor]:
        log = self._current_log()
        addresses = np.stack([column.numpy() for column in numbers])
        leaves = [np.empty((column.numel(), *self._image_shape), np.uint8) for column in numbers]
        images = [image for leaf in leaves for image in leaf]
        distinct, firsts, places = np.unique(addresses.reshape(-1), return_index=True, return_inverse=True)

        def decode(start: int, stop: int) -> None:
            scratch = np.empty(self._image_bytes + 2 * HEADER, np.uint8)
            for address, first in zip(distinct[start:stop].tolist(), firsts[start:stop].tolist()):
                if not self._decode(frame_log.fetch(log, address, scratch), images[first]):
                    raise DamagedFrame(first % len(leaves[0]) // self.numbers.shape[0])

        share(decode, len(distinct), _DECODING_COST * len(distinct) * self._image_bytes)
        for place, first in enumerate(firsts[places].tolist()):
            if place != first:
                images[place][:] = images[first]
        return [torch.from_numpy(leaf).view(*addresses.shape[1:-1], *self._field.shape) for leaf in leaves]

    def _decode(self, record: np.ndarray, image: np.ndarray) -> bool:
        """Decodes a record into `image`. It returns False at damage."""
        size = frame_log.verified_size(record, 0)
        if size < 0:
            return False
        payload = record[HEADER : HEADER + size]
        if size == image.nbytes:
            image.reshape(-1)[:] = payload
            return True
        pixels = image.transpose(1, 2, 0) if self._is_channels_first else image
        simplejpeg = import_optional("simplejpeg", "jpeg")
        try:
            if simplejpeg.decode_jpeg_header(payload)[:2] != pixels.shape[:2]:
                return False
            if self._is_channels_first:
                image[:] = simplejpeg.decode_jpeg(payload).transpose(2, 0, 1)
            else:
                simplejpeg.decode_jpeg(payload, buffer=image)
        except ValueError:
            return False
        return True
