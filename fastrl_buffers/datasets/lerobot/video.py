"""Decodes mp4 files in order, and encodes them an episode at a time, with PyAV."""

import gc
import os
from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.files import BadFile, import_optional
from ..images import MAX_PIXELS

_TOLERANCE_SECONDS = 1e-4  # By how much a frame may miss its timestamp.
_SEEK_BEYOND_SECONDS = 2.0  # To get further ahead than this, seeking is quicker than decoding on.


@cache
def _import_pyav() -> Any:
    """Imports PyAV, and keeps forked processes from collecting the objects that they inherit.

    Only the garbage collector frees a codec, which then joins its threads. A fork has none of them, and would hang.
    """
    av = import_optional("av", "lerobot")
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=gc.freeze)
    return av


class VideoDecoder:
    """Reads frames of one mp4 file by their times. Reading them in order decodes each frame once."""

    def __init__(self, path: Path) -> None:
        av = _import_pyav()
        self.path = path
        # Left to guess the format, FFmpeg would follow a playlist to other files and hosts.
        self._container = av.open(str(path.resolve()), format="mp4")
        self._stream = self._container.streams.video[0]
        self._stream.thread_type = "AUTO"
        self._stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        self._converter = av.video.reformatter.VideoReformatter()
        self._frames: Iterator[Any] = self._container.decode(self._stream)
        self._last_frame: Any = None
        self.frame_count: int = self._stream.frames  # 0 if the file does not say.

    def _frame_at(self, time: float, tolerance: float) -> Any:
        current = 0.0 if self._last_frame is None else self._last_frame.time
        if not current - tolerance <= time <= current + _SEEK_BEYOND_SECONDS:
            self._container.seek(int((time + tolerance) / self._stream.time_base), stream=self._stream)
            self._frames = self._container.decode(self._stream)
            self._last_frame = None
        while self._last_frame is None or self._last_frame.time < time - tolerance:
            frame = next(self._frames, None)
            if frame is None:
                raise BadFile(
                    self.path, f"it ends before the frame at {time:.4f} s, so it is cut off or of another episode"
                )
            if frame.is_corrupt:
                raise BadFile(self.path, f"its frame at {frame.time:.4f} s is damaged; get it again")
            self._last_frame = frame
        if self._last_frame.time > time + tolerance:
            raise BadFile(self.path, f"it has no frame at {time:.4f} s; the next is at {self._last_frame.time:.4f} s")
        return self._last_frame

    def read(self, start: float, timestamps: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Returns the frames at `start + timestamps` seconds, as `[frames, H, W, C]` bytes.

        `shape` is only what the metadata declares, so nothing is allocated until a real frame is known to fit it.
        """
        tolerances = _TOLERANCE_SECONDS + np.spacing(np.abs(timestamps).astype(np.float32))
        for i, (time, tolerance) in enumerate(zip(timestamps.tolist(), tolerances.tolist())):
            frame = self._frame_at(start + time, tolerance)
            if i == 0:
                channels = declared_channels(self.path, shape, frame.height, frame.width)
                frames = np.empty((len(timestamps), frame.height, frame.width, channels), np.uint8)
            converted = self._converter.reformat(frame, format="gray" if channels == 1 else "rgb24", threads=1)
            frames[i] = converted.to_ndarray().reshape(frames.shape[1:])
        return frames

    def close(self) -> None:
        self._container.close()


def declared_channels(file: Path, shape: tuple[int, ...], height: int, width: int) -> int:
    """Returns the number of channels in a declared `shape`, which must be HWC or CHW for images of this size."""
    for channels in (3, 1):
        if shape in ((height, width, channels), (channels, height, width)):
            return channels
    raise BadFile(file, f"it has images of {height}×{width}, but the metadata gives the shape {list(shape)}")


class Codec(NamedTuple):
    name: str  # As the metadata gives it.
    encoder: str  # FFmpeg's name for it.
    pixel_format: str
    options: dict[str, str]


CODECS = {  # Every second frame is a keyframe, as in LeRobot's own videos, since it reads frames at random.
    "lossless": Codec("h264", "libx264rgb", "rgb24", {"crf": "0", "g": "2", "preset": "veryfast"}),
    "h264": Codec("h264", "libx264", "yuv420p", {"crf": "23", "g": "2", "bf": "0"}),
    "av1": Codec("av1", "libsvtav1", "yuv420p", {"crf": "30", "g": "2", "preset": "12"}),
}


class VideoEncoder:
    """Appends RGB frames to a new mp4 file."""

    def __init__(self, path: Path, codec: Codec, fps: Fraction, height: int, width: int) -> None:
        self._av = _import_pyav()
        self._container = self._av.open(str(path), "w", format="mp4")
        self._stream = self._container.add_stream(codec.encoder, fps, options=dict(codec.options))
        self._stream.height = height
        self._stream.width = width
        self._stream.pix_fmt = codec.pixel_format
        self._failed = False
        self.frame_count = 0

    def write(self, frames: np.ndarray) -> None:
        for pixels in frames:
            frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = self.frame_count
            self.frame_count += 1
            self._failed = True  # It stays so if the next line raises.
            self._container.mux(self._stream.encode(frame))
            self._failed = False

    def close(self) -> None:
        with self._container:
            if not self._failed:  # FFmpeg crashes if it is given a packet after it failed to write the header.
                self._container.mux(self._stream.encode())
