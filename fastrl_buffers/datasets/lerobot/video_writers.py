"""Appends episodes to a new mp4 file with PyAV: by encoding their frames, or by copying them from another video."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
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
    keeps_other_streams: bool


class FileInMemory:
    """Keeps each write by itself. To grow or free one large block would hold up all other threads for a whole step."""

    def __init__(self) -> None:
        self.nbytes = self._position = 0
        self._writes: list[tuple[int, bytes]] = []  # Each with its position.

    def write(self, data: bytes) -> int:
        self._writes.append((self._position, bytes(data)))
        self._position += len(data)
        self.nbytes = max(self.nbytes, self._position)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.nbytes)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            for position, data in self._writes:
                file.seek(position)
                file.write(data)

    def __del__(self) -> None:
        while self._writes:  # Other threads get their turns in between.
            self._writes.pop()


class EncodedVideo(NamedTuple):
    """An mp4 file with the frames of one episode."""

    file: FileInMemory
    frame_count: int


class Codec(NamedTuple):
    name: str  # As the metadata gives it.
    encoder: str  # FFmpeg's name for it.
    pixel_format: str
    options: dict[str, str]

    def in_real_time(self) -> "Codec":
        """The same at its quickest, for larger files. It holds no frames back."""
        if self.name == "av1":
            return self
        return self._replace(options=self.options | {"preset": "ultrafast", "tune": "zerolatency"})


CODECS = {  # Every second frame is a keyframe, as in LeRobot's own videos, since it reads frames at random.
    "lossless": Codec("h264", "libx264rgb", "rgb24", {"crf": "0", "g": "2", "preset": "veryfast"}),
    "h264": Codec("h264", "libx264", "yuv420p", {"crf": "23", "g": "2", "bf": "0"}),
    "av1": Codec("av1", "libsvtav1", "yuv420p", {"crf": "30", "g": "2", "preset": "12"}),
}
Span = tuple[float, float]  # The seconds in a video from an episode's timestamp 0 to the end of its last frame.


@contextmanager
def _scheduling_kept() -> Iterator[None]:
    """Gives this thread, and those that the block starts, the scheduling that this thread had before.

    Under root on Linux, the AV1 encoder takes real-time priority for its caller and its threads. They would starve
    the machine, and so would every later fork.
    """
    if sys.platform != "linux":
        yield
        return
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    threads = set(os.listdir("/proc/self/task"))
    try:
        yield
    finally:
        if (os.sched_getscheduler(0), os.sched_getparam(0)) != (policy, priority):
            for thread in (*(set(os.listdir("/proc/self/task")) - threads), "0"):
                with suppress(ProcessLookupError):
                    os.sched_setscheduler(int(thread), policy, priority)


class VideoEncoder:
    """Appends RGB frames to a new mp4 file. `name` is what messages call the video."""

    def __init__(self, path: Path | FileInMemory, name: str, codec: Codec, fps: Fraction) -> None:
        self.path, self._name = path, name
        self._av = import_pyav()
        self._container = self._av.open(str(path) if isinstance(path, Path) else path, "w", format="mp4")
        self._stream = self._container.add_stream(codec.encoder, fps, options=dict(codec.options))
        self._stream.pix_fmt = codec.pixel_format
        self._fps, self._is_av1 = fps, codec.name == "av1"
        self._frame_count = 0
        self._can_flush = False  # FFmpeg crashes if it is given a packet after it failed to write.

    def takes(self, frames: object) -> bool:
        return not isinstance(frames, Clip | EncodedVideo)

    def write(self, frames: Iterable[np.ndarray]) -> Span:
        """An episode begins with a key frame, so that it can be cut out without encoding anything again."""
        first = self._frame_count
        for pixels in frames:
            if self._frame_count and pixels.shape[:2] != (self._stream.height, self._stream.width):
                raise ValueError(f"{self._name} has frames of several sizes; pass image_size=")
            self.write_frame(pixels, is_key_frame=self._frame_count == first)
        return float(first / self._fps), float(self._frame_count / self._fps)

    def write_frame(self, pixels: np.ndarray, is_key_frame: bool = False) -> None:
        if not self._frame_count:
            self._stream.height, self._stream.width = pixels.shape[:2]
            if self._is_av1 and self._stream.width <= 24 and self._av.__version__.startswith("15."):
                raise ValueError(
                    f"{self._name} is {self._stream.width} pixels wide, at which the AV1 encoder of "
                    "av 15 would crash the process; pass video='h264', or upgrade av"
                )
            with _scheduling_kept():
                self._container.start_encoding()
        frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
        frame.pts = self._frame_count
        if is_key_frame:
            frame.pict_type = self._av.video.frame.PictureType.I
        self._frame_count += 1
        self._can_flush = False  # It stays so if the next line raises.
        self._container.mux(self._stream.encode(frame))
        self._can_flush = True

    def close(self) -> None:
        """It lets go of the encoder now, since a fork that collected it later would wait for threads that it lacks."""
        container, stream = self._container, self._stream
        del self._container, self._stream
        with container:
            if self._can_flush:
                container.mux(stream.encode())


def _span(clip: Clip, fps: Fraction, shift_seconds: float) -> Span:
    return clip.start_seconds + shift_seconds, float(clip.index.seconds[clip.frames].max() + shift_seconds + 1 / fps)


class VideoCopier:
    """Appends clips from videos of one kind to a new mp4 file, without decoding them.

    A clip is copied from key frame to key frame, so a few frames of its neighbours may come along.
    """

    def __init__(self, path: Path, like: VideoIndex, fps: Fraction) -> None:
        self.path, self._kind, self._fps = path, like.kind, fps
        self._container = import_pyav().open(str(path), "w", format="mp4")
        with open_mp4(like.path) as template:
            self._stream = self._container.add_stream_from_template(template.streams.video[0], opaque=True)
        self._stream.time_base = self._kind.time_base
        self._duration = max(1, round(1 / (fps * self._kind.time_base)))  # Of a frame.
        self._source: Path | None = None  # The video that the last packets are from.
        self._copied = range(0)  # Those packets, as far as they follow one another there.
        self._last_frame = 0  # Of the last clip.
        self._shift = 0  # What is added to their times.
        self._next_pts = 0
        self._last_dts: int | None = None

    def takes(self, clip: object) -> bool:
        """Whether the clip can be decoded behind the frames that the file has."""
        if not isinstance(clip, Clip) or clip.index.kind != self._kind or needs_whole_video(clip):
            return False
        with clip.index.path.open("rb", buffering=0) as file:
            return self._goes_on(clip) or clip.index.restarts_decoder(file, clip.index.groups_around(clip.frames).start)

    def _goes_on(self, clip: Clip) -> bool:
        """Whether the clip lies behind the last one in the same video, with no packet between them left out."""
        is_later = clip.index.path == self._source and clip.frames.min() > self._last_frame
        return is_later and self._copied.start <= clip.index.groups_around(clip.frames).start <= self._copied.stop

    def write(self, clip: Clip) -> Span:
        index, chosen = clip.index, clip.index.groups_around(clip.frames)
        if not self._goes_on(clip):
            self._source, self._copied = index.path, range(chosen.start, chosen.start)
            pts, dts = (int(index.packets[name][chosen.start]) for name in ("pts", "dts"))
            self._shift = self._next_pts - pts
            if self._last_dts is not None:  # The times of decoding must rise too.
                self._shift += self._duration * max(0, (self._last_dts - dts - self._shift) // self._duration + 1)
        first_pts = index.packets["pts"][self._copied.start]
        with index.path.open("rb", buffering=0) as file:
            for number in range(self._copied.stop, chosen.stop):
                packet = index.read_packet(file, number)
                if packet.pts >= first_pts:  # A frame from before the first key frame needs others that are left out.
                    packet.pts, packet.dts = packet.pts + self._shift, packet.dts + self._shift
                    self._next_pts, self._last_dts = max(self._next_pts, packet.pts + self._duration), packet.dts
                    packet.stream, packet.time_base, packet.duration = (
                        self._stream,
                        self._kind.time_base,
                        self._duration,
                    )
                    self._container.mux(packet)
        self._copied = range(self._copied.start, max(self._copied.stop, chosen.stop))
        self._last_frame = int(clip.frames.max())
        return _span(clip, self._fps, float(self._shift * self._kind.time_base))

    def close(self) -> None:
        self._container.close()


def needs_whole_video(clip: Clip) -> bool:
    return clip.keeps_other_streams and clip.index.has_other_streams


class WholeVideo:
    """A copy of a whole video, for one that has sound or other streams beside its frames."""

    def __init__(self, path: Path, like: VideoIndex, fps: Fraction) -> None:
        self.path, self._source, self._fps = path, like.path, fps
        self._starts: set[float] = set()  # Those of the clips so far. No two episodes may claim the same frames.
        shutil.copyfile(like.path, path)

    def takes(self, clip: object) -> bool:
        return isinstance(clip, Clip) and clip.index.path == self._source and clip.start_seconds not in self._starts

    def write(self, clip: Clip) -> Span:
        self._starts.add(clip.start_seconds)
        return _span(clip, self._fps, 0)

    def close(self) -> None:
        """The file is complete from the start."""


class VideoFromMemory:
    """The file for one `EncodedVideo`."""

    def __init__(self, path: Path, fps: Fraction) -> None:
        self.path, self._fps = path, fps

    def takes(self, video: object) -> bool:
        return False

    def write(self, video: EncodedVideo) -> Span:
        video.file.save(self.path)
        return 0.0, float(video.frame_count / self._fps)

    def close(self) -> None:
        """The file is complete once it has been written."""
