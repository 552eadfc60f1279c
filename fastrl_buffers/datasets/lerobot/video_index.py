"""VideoIndex: where each frame of an mp4 file lies, so that frames can be read without keeping the file open."""

import gc
import os
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.files import BadFile, import_optional
from ..images import MAX_PIXELS

_PACKET = np.dtype(
    [("pts", np.int64), ("dts", np.int64), ("place", np.int64), ("size", np.int64), ("is_key", np.bool_)]
)
_COLOUR_SETTINGS = ("color_range", "colorspace", "color_primaries", "color_trc")


@cache
def import_pyav() -> Any:
    """Imports PyAV, and keeps forked processes from collecting the objects that they inherit.

    Only the garbage collector frees a codec, which then joins its threads. A fork has none of them, and would hang.
    """
    av = import_optional("av", "lerobot")
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=gc.freeze)
    return av


def open_mp4(path: Path) -> Any:
    """Left to guess the format, FFmpeg would follow a playlist to other files and hosts."""
    return import_pyav().open(str(path.resolve()), format="mp4", options={"max_pixels": str(MAX_PIXELS)})


class StreamKind(NamedTuple):
    """All that a decoder is set up with. Videos of one kind can share a decoder, and be joined without encoding."""

    codec: str
    extradata: bytes | None
    height: int
    width: int
    colours: tuple[tuple[str, int], ...]
    time_base: Any


class VideoIndex:
    """`packets` are in the order of decoding, and each holds one frame. Frames are numbered in the order of time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_mp4(path) as container:
            stream = container.streams.video[0]
            context = stream.codec_context
            colours = tuple((name, int(getattr(context, name))) for name in _COLOUR_SETTINGS)
            self.kind = StreamKind(
                context.name, context.extradata, context.height, context.width, colours, stream.time_base
            )
            found = [(p.pts, p.dts, p.pos, p.size, p.is_keyframe) for p in container.demux(stream) if p.size]
        self.packets = np.array(found, _PACKET)
        if not self.packets["is_key"][:1].any():
            raise BadFile(path, "it does not begin with a key frame, so it is empty or cut off; get it again")
        self._packet_of_frame = np.argsort(self.packets["pts"], kind="stable")
        self.pts = self.packets["pts"][self._packet_of_frame]
        self._keys = np.flatnonzero(self.packets["is_key"])
        self._key_pts = self.packets["pts"][self._keys]
        self._seconds = self.pts * float(self.kind.time_base)

    def frames_at(self, times: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
        """The number of the frame that is nearest to each time. It raises unless that is within the tolerance."""
        seconds = self._seconds
        after = np.searchsorted(seconds, times).clip(max=len(seconds) - 1)
        before = (after - 1).clip(min=0)
        frames = np.where(times - seconds[before] <= seconds[after] - times, before, after)
        for i in np.flatnonzero(~(np.abs(seconds[frames] - times) <= tolerance))[:1]:
            if times[i] > seconds[-1]:
                cause = f"it ends before the frame at {times[i]:.4f} s, so it is cut off or of another episode"
            else:
                nearest = seconds[frames[i]]
                cause = f"it has no frame at {times[i]:.4f} s; the nearest is at {nearest:.4f} s, see tolerance="
            raise BadFile(self.path, cause)
        return frames

    def key_packet(self, frame: int) -> int:
        """The packet at which the decoding of this frame must begin."""
        return int(self._keys[max(0, self._key_pts.searchsorted(self.pts[frame], "right") - 1)])

    def groups_around(self, frames: np.ndarray) -> slice:
        """The packets of the whole groups, from key frame to key frame, that hold these frames."""
        later_keys = self._keys[self._keys > self._packet_of_frame[frames].max()]
        return slice(self.key_packet(frames.min()), int(later_keys[0]) if len(later_keys) else len(self.packets))

    def read_packet(self, file: Any, number: int) -> Any:
        """Reads a packet from the open file."""
        pts, dts, place, size, is_key = self.packets[number].tolist()
        packet = import_pyav().Packet(size)
        file.seek(place)
        if file.readinto(packet) != size:
            raise BadFile(self.path, "it was cut off while it was being read; get it again")
        packet.pts, packet.dts, packet.is_keyframe = pts, dts, is_key
        return packet
