"""mp4 files through PyAV: decoded in order, and encoded an episode at a time."""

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

TOLERANCE = 1e-4  # The seconds by which a frame may miss its time.
_SEEK = 2.0  # Beyond this many seconds, seeking is quicker than decoding on.


@cache
def _pyav() -> Any:
    """Only the garbage collector frees a codec, which then joins its threads. A fork has none of them, and would hang.

    So from here on, a fork does not collect what it inherits.
    """
    av = import_optional("av", "lerobot")
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=gc.freeze)
    return av


class Decoder:
    def __init__(self, path: Path) -> None:
        av = _pyav()
        # Left to guess the format, FFmpeg would follow a playlist to other files and hosts.
        self.path, self._container = path, av.open(str(path.resolve()), format="mp4")
        self._stream = stream = self._container.streams.video[0]
        stream.thread_type, stream.codec_context.options = "AUTO", {"max_pixels": str(MAX_PIXELS)}
        self._converter = av.video.reformatter.VideoReformatter()
        self._frames: Iterator[Any] = self._container.decode(stream)
        self._frame: Any = None
        self.count = stream.frames  # 0 if the file does not tell.

    def _at(self, time: float, tolerance: float) -> Any:
        now = 0.0 if self._frame is None else self._frame.time
        if not now - tolerance <= time <= now + _SEEK:
            self._container.seek(int((time + tolerance) / self._stream.time_base), stream=self._stream)
            self._frames, self._frame = self._container.decode(self._stream), None
        while self._frame is None or self._frame.time < time - tolerance:
            if (frame := next(self._frames, None)) is None:
                raise BadFile(self.path, f"it ends before the frame at {time:.4f} s, so it is cut off or another's")
            if frame.is_corrupt:
                raise BadFile(self.path, f"its frame at {frame.time:.4f} s is damaged; get it again")
            self._frame = frame
        if self._frame.time > time + tolerance:
            raise BadFile(self.path, f"it has no frame at {time:.4f} s; the next is at {self._frame.time:.4f} s")
        return self._frame

    def read(self, start: float, timestamps: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """The frames at these times after `start`, as HWC. Nothing is allocated until one is known to fit `shape`."""
        tolerances = TOLERANCE + np.spacing(np.abs(timestamps).astype(np.float32))
        for i, (time, tolerance) in enumerate(zip(timestamps.tolist(), tolerances.tolist())):
            frame = self._at(start + time, tolerance)
            if not i:
                channels = channels_of(self.path, shape, frame.height, frame.width)
                frames = np.empty((len(timestamps), frame.height, frame.width, channels), np.uint8)
            converted = self._converter.reformat(frame, format="gray" if channels == 1 else "rgb24", threads=1)
            frames[i] = converted.to_ndarray().reshape(frames.shape[1:])
        return frames

    def close(self) -> None:
        self._container.close()


def channels_of(file: Path, shape: tuple[int, ...], height: int, width: int) -> int:
    """Those of a `shape` that is declared as HWC or as CHW."""
    for channels in (3, 1):
        if shape in ((height, width, channels), (channels, height, width)):
            return channels
    raise BadFile(file, f"it has images of {height}×{width}, but the metadata gives the shape {list(shape)}")


class Codec(NamedTuple):
    name: str
    encoder: str
    pixels: str
    options: dict[str, str]


CODECS = {  # As LeRobot's own, every second frame is a keyframe, since it reads frames at random.
    "lossless": Codec("h264", "libx264rgb", "rgb24", {"crf": "0", "g": "2", "preset": "veryfast"}),
    "h264": Codec("h264", "libx264", "yuv420p", {"crf": "23", "g": "2", "bf": "0"}),
    "av1": Codec("av1", "libsvtav1", "yuv420p", {"crf": "30", "g": "2", "preset": "12"}),
}


class Encoder:
    def __init__(self, path: Path, codec: Codec, fps: Fraction, height: int, width: int) -> None:
        self._av = av = _pyav()
        self._container, self.frames = av.open(str(path), "w", format="mp4"), 0
        self._stream = stream = self._container.add_stream(codec.encoder, fps, options=dict(codec.options))
        stream.height, stream.width, stream.pix_fmt = height, width, codec.pixels
        self._failed = False

    def write(self, frames: np.ndarray) -> None:
        for pixels in frames:
            frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, self.frames = self.frames, self.frames + 1
            self._failed = True  # Unless the next line returns.
            self._container.mux(self._stream.encode(frame))
            self._failed = False

    def close(self) -> None:
        with self._container:
            if not self._failed:  # FFmpeg crashes if it is given a packet after it failed to write the header.
                self._container.mux(self._stream.encode())
