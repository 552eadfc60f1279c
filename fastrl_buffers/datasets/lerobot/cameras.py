"""Cameras: reads any frames of a LeRobot dataset, from its videos or from the images in its data files."""

import math
import threading
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...core.files import BadFile, import_optional, reading, require_file
from ..images import open_image
from .metadata import Metadata
from .video_decoder import VideoDecoder
from .video_index import VideoIndex

_SPARE_FRAMES = 2  # A camera may stop a moment after the rest of the recording.
_MOST_INDEXED_FRAMES = 2_000_000  # The indices of this many take 150 MB.
_MOST_IDLE_DECODERS = 16
_LEAST_TOLERANCE = 1e-4  # Seconds.


class Cameras:
    """Frames come as `[H, W, C]`. Threads may share it, and it keeps no file open.

    Args:
        image_size: The (height, width) to which frames are resized.
        tolerance: The seconds by which a frame may miss its timestamp. The default is half the time between frames.
        reads_ahead: Whether frames are mostly asked for in order.
    """

    def __init__(
        self, meta: Metadata, image_size: tuple[int, int] | None, tolerance: float | None, reads_ahead: bool
    ) -> None:
        self._meta, self._image_size, self._reads_ahead = meta, image_size, reads_ahead
        self._tolerance = 0.499 / meta.fps if tolerance is None else max(tolerance, _LEAST_TOLERANCE)
        self._indices: OrderedDict[str, VideoIndex] = OrderedDict()  # By file, with the one that was last used last.
        self._indexed_frames = 0
        self._idle: dict[str, list[VideoDecoder]] = {}  # By camera.
        self._lock = threading.Lock()

    def locate(self, camera: str, number: int, timestamps: np.ndarray) -> tuple[VideoIndex, np.ndarray]:
        """Returns the video that has an episode's frames at these timestamps, and their numbers in it."""
        entry = self._meta.entries[number]
        segment = entry.videos[camera]
        index = self._index(segment.file)
        if self._meta.has_a_file_per_episode and len(index.pts) > entry.length + _SPARE_FRAMES:
            raise BadFile(index.path, f"it has {len(index.pts)} frames, but episode {number} has {entry.length}")
        rounding = np.spacing(np.abs(timestamps).astype(np.float32))
        return index, index.frames_at(segment.start_seconds + timestamps, self._tolerance + rounding)

    def _index(self, name: str) -> VideoIndex:
        with self._lock:
            if name in self._indices:
                self._indices.move_to_end(name)
                return self._indices[name]
        with reading(file := self._meta.folder / name):
            index = VideoIndex(require_file(file, "download it"))
        with self._lock:
            self._indexed_frames += 0 if name in self._indices else len(index.pts)
            index = self._indices.setdefault(name, index)
            most = len(index.pts) * len(self._meta.features) if self._reads_ahead else _MOST_INDEXED_FRAMES
            while self._indexed_frames > most and len(self._indices) > len(self._meta.features):
                self._indexed_frames -= len(self._indices.popitem(last=False)[1].pts)
        return index

    def video_frames(self, camera: str, number: int, timestamps: np.ndarray) -> Iterator[np.ndarray]:
        """Yields an episode's frames at these timestamps. Each is valid until the next is asked for."""
        index, frames = self.locate(camera, number, timestamps)
        kind = index.kind
        channels = _declared_channels(index.path, camera, self._meta.features[camera].shape, kind.height, kind.width)
        with self._lock:
            idle = self._idle.setdefault(camera, [])
            decoder = next((each for each in reversed(idle) if each.kind == kind), None)
            if decoder is not None:
                idle.remove(decoder)
        with reading(index.path):
            decoder = decoder or VideoDecoder(kind, self._reads_ahead)
            yield from decoder.decode(
                index, frames.tolist(), (*(self._image_size or (kind.height, kind.width)), channels)
            )
        with self._lock:
            idle[:] = [*idle, decoder][-(1 if self._reads_ahead else _MOST_IDLE_DECODERS) :]

    def _encoded(self, file: Path, camera: str, cell: dict[str, Any] | None) -> tuple[Path, bytes]:
        """Returns the bytes of an image, and the file that they are from."""
        if not cell or not (cell["bytes"] or cell["path"]):
            raise BadFile(file, f"{camera} has empty values; leave it out with keys=")
        if cell["bytes"]:
            return file, cell["bytes"]
        file = require_file(self._meta.folder / cell["path"])
        return file, file.read_bytes()

    def embedded(self, file: Path, camera: str, column: Any) -> Any:
        """Returns an Arrow column of images in which each cell has its bytes."""
        cells = [{"bytes": self._encoded(file, camera, cell)[1], "path": cell["path"]} for cell in column.to_pylist()]
        pa = import_optional("pyarrow", "lerobot")
        return pa.array(cells, pa.struct([("bytes", pa.binary()), ("path", pa.string())]))

    def image(self, file: Path, camera: str, cell: dict[str, Any] | None) -> np.ndarray:
        """Decodes one cell of a column of images in this data file."""
        file, data = self._encoded(file, camera, cell)
        with reading(file, part=f"an image of {camera}"):
            image = open_image(data, "lerobot")
            channels = _declared_channels(file, camera, self._meta.features[camera].shape, image.height, image.width)
            is_depth = channels == 1 and image.mode in ("I;16", "I", "F")
            if not is_depth:
                image = image.convert("RGB" if channels == 3 else "L")
            if self._image_size is not None:  # A mean of depths would lie on no surface.
                filters = import_optional("PIL.Image", "lerobot").Resampling
                image = image.resize(self._image_size[::-1], filters.NEAREST if is_depth else filters.BILINEAR)
            return np.asarray(image).reshape(image.height, image.width, channels)


def stacked(frames: Iterator[np.ndarray], count: int) -> np.ndarray:
    """Nothing is allocated until a real frame has shown its size."""
    stack = np.empty(0)
    for place, frame in enumerate(frames):
        if not place:
            stack = np.empty((count, *frame.shape), frame.dtype)
        stack[place] = frame
    return stack


def frame_bytes(shape: tuple[int, ...], image_size: tuple[int, int] | None) -> int:
    return math.prod(shape) if image_size is None else 3 * math.prod(image_size)


def _declared_channels(file: Path, camera: str, shape: tuple[int, ...], height: int, width: int) -> int:
    """Returns the number of channels in a declared `shape`, which must be HWC or CHW for images of this size."""
    for channels in (3, 1):
        if shape in ((height, width, channels), (channels, height, width)):
            return channels
    raise BadFile(
        file, f"it has images of {height}×{width}, but the metadata gives the shape {list(shape)} to {camera}"
    )
