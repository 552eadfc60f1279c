"""Cameras: reads any frames of a LeRobot dataset, from its videos or from the images in its data files."""

import ctypes
import math
import os
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ...core.files import BadFile, import_optional, reading, require_file
from ..images import MAX_PIXELS, open_image
from ..resizing import ImageSize
from .metadata import Metadata, VideoSegment
from .video_index import StreamKind, VideoIndex, import_pyav

# VideoDecoder: decodes chosen frames of mp4 files, with PyAV.


_BT_709, _BT_601, _FULL_RANGE = 1, 5, 2  # As FFmpeg numbers them.
_DECODERS: "weakref.WeakSet[VideoDecoder]" = weakref.WeakSet()
_HELD: "list[VideoDecoder]" = []  # All of them, while the process forks.


@cache
def _one_thread() -> dict[str, int]:
    """Early versions of PyAV convert colours on one thread anyway, and have no argument for it."""
    try:
        import_pyav().VideoFrame(2, 2, "gray").reformat(format="rgb24", threads=1)
    except TypeError:
        return {}
    return {"threads": 1}


class VideoDecoder:
    """Decodes any video of one `kind`. It goes on from its last frame where that is quicker than a new start.

    With `reads_ahead`, FFmpeg's threads decode the frames that follow, which suits reading in order.
    """

    def __init__(self, kind: StreamKind, reads_ahead: bool) -> None:
        av = import_pyav()
        self.kind = kind
        self.is_inherited = False  # From the process that this is a fork of. It then lacks its threads.
        self._context = context = av.CodecContext.create(kind.codec, "r")
        context.extradata, context.height, context.width = kind.extradata, kind.height, kind.width
        for name, value in kind.colours:
            setattr(context, name, value)
        context.thread_type, context.thread_count = "AUTO", 0 if reads_ahead else 1
        context.options = {"max_pixels": str(MAX_PIXELS)}
        self._converter = av.video.reformatter.VideoReformatter()
        self._index: VideoIndex | None = None  # Of the video that it is in.
        self._next_packet = 0
        self._decoded: deque[Any] = deque()  # The first is the last frame that was asked for.
        _DECODERS.add(self)

    def abandon(self) -> None:
        """Keeps a fork from ever freeing the codec, which would wait for threads that only the parent has."""
        self.is_inherited = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._context))

    def decode(self, index: VideoIndex, frames: Sequence[int], shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        """Yields these frames upright, as uint8 of the `shape` (height, width, channels)."""
        with index.path.open("rb", buffering=0) as file:
            for number in frames:
                try:
                    frame = self._frame(index, file, number)
                except import_pyav().FFmpegError as error:
                    frame, cause = None, f" ({error})"
                else:
                    cause = ""
                if frame is None or frame.is_corrupt:
                    self._index = None
                    cause = f"its frame at {index.seconds[number]:.4f} s is damaged{cause}"
                    raise BadFile(index.path, f"{cause}; get it again")
                yield self._as_rgb(frame, *shape[:2])[..., : shape[2]]

    def _as_rgb(self, frame: Any, height: int, width: int) -> np.ndarray:
        """Before version 17, PyAV heeds a frame's colour space and range only if it is asked to change the former.

        RGB has no colour space of that kind, so which one it is asked for makes no other difference.
        """
        orientation = self.kind.orientation
        converted = self._converter.reformat(
            frame,
            *((height, width) if orientation.transposes else (width, height)),
            format="rgb24",
            interpolation="BILINEAR",
            dst_colorspace=_BT_601 if frame.colorspace == _BT_709 else _BT_709,
            src_color_range=frame.color_range,
            dst_color_range=_FULL_RANGE,
            **_one_thread(),
        )
        return orientation.apply(converted.to_ndarray())

    def _frame(self, index: VideoIndex, file: Any, number: int) -> Any:
        """Returns None if the decoder passes over the frame."""
        pts, key, decoded = int(index.pts[number]), index.key_packet(number), self._decoded
        goes_on = self._index is index and decoded and decoded[0].pts <= pts and key <= self._next_packet
        self._index = None  # It stays so if anything below raises.
        if not goes_on:
            self._context.flush_buffers()
            decoded.clear()
            self._next_packet = key
        while True:
            while decoded and decoded[0].pts < pts:
                decoded.popleft()
            if decoded or self._next_packet > len(index.packets):
                break
            is_at_end = self._next_packet == len(index.packets)
            decoded.extend(self._context.decode(None if is_at_end else index.read_packet(file, self._next_packet)))
            self._next_packet += 1
        self._index = index
        return decoded[0] if decoded and decoded[0].pts == pts else None


def _hold_decoders() -> None:
    """In a fork, the garbage collector may run before `_abandon_decoders` does, and must not free one."""
    _HELD.extend(_DECODERS)


def _abandon_decoders() -> None:
    for decoder in list(_DECODERS):
        decoder.abandon()
    _HELD.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_decoders, after_in_parent=_HELD.clear, after_in_child=_abandon_decoders)


# Cameras


_PNG_START, _PNG_OF_RGB = b"\x89PNG\r\n\x1a\n", b"\x08\x02"  # The second is the header's depth and colour type.
_SPARE_SECONDS = 1.0  # A camera may stop a moment after the rest of the recording.
_MOST_INDEXED_FRAMES = 2_000_000  # The indices of this many take 170 MB.
_MOST_IDLE_DECODERS = 16
_LEAST_TOLERANCE = 1e-4  # Seconds. LeRobot needs each frame to be this close to its timestamp.


class Cameras:
    """Frames come as `[H, W, C]`. Threads may share it, and it keeps no file open.

    Args:
        image_size: The size to which frames are fitted.
        tolerance: The seconds by which a frame may miss its timestamp. The default is half the time between frames.
        reads_ahead: Whether frames are mostly asked for in order.
    """

    def __init__(
        self, meta: Metadata, image_size: ImageSize | None, tolerance: float | None, reads_ahead: bool
    ) -> None:
        self._meta, self._image_size, self._reads_ahead = meta, image_size, reads_ahead
        self._goes_by_time_alone = tolerance is not None
        self._tolerance = 0.499 / meta.fps if tolerance is None else max(tolerance, _LEAST_TOLERANCE)
        self._indices: OrderedDict[str, VideoIndex] = OrderedDict()  # By file, with the one that was last used last.
        self._indexed_frames = 0
        self._idle: dict[str, list[VideoDecoder]] = {}  # By camera.
        self._lock = threading.Lock()

    def locate(self, camera: str, number: int, timestamps: np.ndarray) -> tuple[VideoIndex, np.ndarray]:
        """Returns the video that has an episode's frames, and each row's frame in it. It takes all rows' timestamps."""
        segment = self._meta.entries[number].videos[camera]
        index = self._index(segment.file)
        if number not in index.frames_by_episode:
            index.frames_by_episode[number] = self._match_frames(index, segment, number, timestamps)
        return index, index.frames_by_episode[number]

    def _match_frames(
        self, index: VideoIndex, segment: VideoSegment, number: int, timestamps: np.ndarray
    ) -> np.ndarray:
        """Each row gets the nearest frame, unless the two clocks disagree and there is just one frame for each row."""
        seconds, times = index.seconds, segment.start_seconds + timestamps
        nearest = index.nearest_frames(times)
        misses = np.abs(seconds[nearest] - times) - np.spacing(np.abs(timestamps).astype(np.float32))
        if not (self._goes_by_time_alone or (misses <= _LEAST_TOLERANCE).all()):
            own = self._frames_of(index, segment)
            if len(own) == len(times):
                return own
        spare = seconds[-1] - times.max()
        if self._meta.has_a_file_per_episode and spare > max(_SPARE_SECONDS, self._tolerance):
            raise BadFile(
                index.path,
                f"it has {len(seconds)} frames, but episode {number} has {len(times)}, so it may be another's; if the "
                f"camera ran on for {spare:.1f} s, pass tolerance={math.ceil(spare)}",
            )
        for row in np.flatnonzero(~(misses <= self._tolerance))[:1]:
            if times[row] > seconds[-1]:
                cause = f"it ends before the frame at {times[row]:.4f} s, so it is cut off or of another episode"
            else:
                found = seconds[nearest[row]]
                cause = f"it has no frame at {times[row]:.4f} s; the nearest is at {found:.4f} s, see tolerance="
            raise BadFile(index.path, cause)
        return nearest

    def _frames_of(self, index: VideoIndex, segment: VideoSegment) -> np.ndarray:
        """The frames that the metadata gives an episode. There are none unless it begins at a frame."""
        if self._meta.has_a_file_per_episode:
            return np.arange(len(index.seconds))
        bounds = np.array([segment.start_seconds, segment.end_seconds or 0])
        first, stop = index.seconds.searchsorted(bounds - self._tolerance)
        begins_at_frame = first < stop and abs(index.seconds[first] - segment.start_seconds) <= self._tolerance
        return np.arange(first, stop if begins_at_frame else first)

    def _index(self, name: str) -> VideoIndex:
        with self._lock:
            if name in self._indices:
                self._indices.move_to_end(name)
                return self._indices[name]
        with reading(self._meta.folder / name):
            index = VideoIndex(self._meta.folder.unchanged(name))
        with self._lock:
            self._indexed_frames += 0 if name in self._indices else len(index.pts)
            index = self._indices.setdefault(name, index)
            most = len(index.pts) * len(self._meta.features) if self._reads_ahead else _MOST_INDEXED_FRAMES
            while self._indexed_frames > most and len(self._indices) > len(self._meta.features):
                self._indexed_frames -= len(self._indices.popitem(last=False)[1].pts)
        return index

    def video_frames(self, camera: str, number: int, timestamps: np.ndarray, rows: Any) -> Iterator[np.ndarray]:
        """Yields the frames of these rows, as `locate` finds them. Each is valid until the next is asked for."""
        index, frames = self.locate(camera, number, timestamps)
        kind, declared = index.kind, self._meta.features[camera].shape
        is_declared_as_encoded = (kind.height, kind.width) in (declared[:2], declared[1:]) and not self._meta.notes
        size = (kind.height, kind.width) if is_declared_as_encoded else kind.upright_size
        channels = _declared_channels(index.path, camera, declared, *size)
        with self._lock:
            idle = self._idle.setdefault(camera, [])
            decoder = next((each for each in reversed(idle) if each.kind == kind and not each.is_inherited), None)
            if decoder is not None:
                idle.remove(decoder)
        with reading(index.path):
            decoder = decoder or VideoDecoder(kind, self._reads_ahead)
            fitted = self._image_size or ImageSize(*kind.upright_size)
            shape = (*fitted.scaled(*kind.upright_size), channels)
            yield from map(fitted.centred, decoder.decode(index, frames[rows].tolist(), shape))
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
        return self.decoded_image(camera, *self._encoded(file, camera, cell))

    def decoded_image(self, camera: str, file: Path, data: bytes) -> np.ndarray:
        with reading(file, part=f"an image of {camera}"):
            pixels, declared = decode_png(data), self._meta.features[camera].shape
            if pixels is not None and pixels.shape == declared and self._image_size is None:
                return pixels
            pillow = import_optional("PIL.Image", "lerobot")
            image = open_image(data, "lerobot") if pixels is None else pillow.fromarray(pixels)
            channels = _declared_channels(file, camera, declared, image.height, image.width)
            is_depth = channels == 1 and image.mode in ("I;16", "I", "F")
            if not is_depth and image.mode != (mode := "RGB" if channels == 3 else "L"):
                image = image.convert(mode)
            if self._image_size is not None:  # A mean of depths would lie on no surface.
                filters = pillow.Resampling
                height, width = self._image_size.scaled(image.height, image.width)
                image = image.resize((width, height), filters.NEAREST if is_depth else filters.BILINEAR)
            frame = np.asarray(image).reshape(image.height, image.width, channels)
            return frame if self._image_size is None else self._image_size.centred(frame)


def decode_png(data: bytes) -> np.ndarray | None:
    """Returns `[H, W, 3]` in two thirds of Pillow's time, or None unless it is a sound PNG of 8-bit RGB.

    Each gets a new decoder, since FFmpeg may take a second image for the changes to the first.
    """
    if not data.startswith(_PNG_START) or data[24:26] != _PNG_OF_RGB:
        return None
    av = import_pyav()
    decoder = av.CodecContext.create("png", "r")
    decoder.thread_count, decoder.options = 1, {"max_pixels": str(MAX_PIXELS), "err_detect": "crccheck+explode"}
    try:
        frames = decoder.decode(av.Packet(data))
    except av.FFmpegError:
        return None
    return frames[0].to_ndarray() if frames and frames[0].format.name == "rgb24" else None


def stacked(frames: Iterator[np.ndarray], count: int) -> np.ndarray:
    """Nothing is allocated until a real frame has shown its size."""
    stack = np.empty(0)
    for place, frame in enumerate(frames):
        if not place:
            stack = np.empty((count, *frame.shape), frame.dtype)
        stack[place] = frame
    return stack


def frame_bytes(shape: tuple[int, ...], image_size: ImageSize | None) -> int:
    return math.prod(shape) if image_size is None else 3 * image_size.height * image_size.width


def _declared_channels(file: Path, camera: str, shape: tuple[int, ...], height: int, width: int) -> int:
    """Returns the number of channels in a declared `shape`, which must be HWC or CHW for images of this size."""
    for channels in (3, 1):
        if shape in ((height, width, channels), (channels, height, width)):
            return channels
    raise BadFile(
        file, f"it has images of {height}×{width}, but the metadata gives the shape {list(shape)} to {camera}"
    )
