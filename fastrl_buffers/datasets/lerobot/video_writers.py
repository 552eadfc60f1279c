"""Appends episodes to a new mp4 file with PyAV: by encoding their frames, or by copying them from another video."""

from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .video_index import VideoIndex, import_pyav, open_mp4


class Clip(NamedTuple):
    """An episode's frames in a video."""

    index: VideoIndex  # type: ignore[assignment]
    frames: np.ndarray
    start_seconds: float  # The time in that video of the episode's timestamp 0.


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
        self._av = import_pyav()
        self._container = self._av.open(str(path), "w", format="mp4")
        self._stream = self._container.add_stream(codec.encoder, fps, options=dict(codec.options))
        self._stream.height = height
        self._stream.width = width
        self._stream.pix_fmt = codec.pixel_format
        self._failed = False
        self._fps = fps
        self._frame_count = 0

    def write(self, frames: np.ndarray) -> float:
        """Returns the time of the first frame."""
        start = float(self._frame_count / self._fps)
        for pixels in frames:
            frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = self._frame_count
            self._frame_count += 1
            self._failed = True  # It stays so if the next line raises.
            self._container.mux(self._stream.encode(frame))
            self._failed = False
        return start

    def close(self) -> None:
        with self._container:
            if not self._failed:  # FFmpeg crashes if it is given a packet after it failed to write the header.
                self._container.mux(self._stream.encode())


class VideoCopier:
    """Appends clips from videos of one kind to a new mp4 file, without decoding them.

    A clip is copied from key frame to key frame, so a few frames of its neighbours may come along.
    """

    def __init__(self, path: Path, like: VideoIndex, fps: Fraction) -> None:
        self.kind = like.kind
        self._container = import_pyav().open(str(path), "w", format="mp4")
        with open_mp4(like.path) as template:
            self._stream = self._container.add_stream_from_template(template.streams.video[0], opaque=True)
        self._stream.time_base = self.kind.time_base
        self._duration = max(1, round(1 / (fps * self.kind.time_base)))  # Of a frame.
        self._next_pts = 0
        self._last_dts: int | None = None

    def write(self, clip: Clip) -> float:
        """Returns the time in this file of the clip's timestamp 0."""
        index, chosen = clip.index, clip.index.groups_around(clip.frames)
        pts, dts = index.packets["pts"][chosen], index.packets["dts"][chosen]
        shift = self._next_pts - int(pts.min())
        if self._last_dts is not None:  # The times of decoding must rise too.
            shift += self._duration * max(0, (self._last_dts - int(dts[0]) - shift) // self._duration + 1)
        with index.path.open("rb", buffering=0) as file:
            for number in range(chosen.start, chosen.stop):
                packet = index.read_packet(file, number)
                packet.pts, packet.dts, packet.duration = packet.pts + shift, packet.dts + shift, self._duration
                packet.stream, packet.time_base = self._stream, self.kind.time_base
                self._container.mux(packet)
        self._next_pts, self._last_dts = int(pts.max()) + shift + self._duration, int(dts[-1]) + shift
        return clip.start_seconds + float(shift * self.kind.time_base)

    def close(self) -> None:
        self._container.close()
