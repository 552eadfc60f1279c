"""VideoIndex: where each frame of an mp4 file lies, so that frames can be read without keeping the file open."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from ...core.files import BadFile, import_optional
from ..images import MAX_PIXELS

_PACKET = np.dtype(
    [
        *((name, np.int64) for name in ("pts", "dts", "place", "size")),
        ("checksum", np.uint64),
        ("is_key", np.bool_),
        ("is_hidden", np.bool_),  # An edit list hides the frame, though others may need it to be decoded.
    ]
)
_COLOUR_SETTINGS = ("color_range", "colorspace", "color_primaries", "color_trc")


def import_pyav() -> Any:
    return import_optional("av", "lerobot")


def open_mp4(path: Path) -> Any:
    """Left to guess the format, FFmpeg would follow a playlist to other files and hosts."""
    return import_pyav().open(str(path.resolve()), format="mp4", options={"max_pixels": str(MAX_PIXELS)})


class Orientation(NamedTuple):
    """What turns a decoded frame upright, in this order."""

    transposes: bool = False
    flips_rows: bool = False
    flips_columns: bool = False

    def apply(self, frame: np.ndarray) -> np.ndarray:
        frame = frame.swapaxes(0, 1) if self.transposes else frame
        return frame[:: -1 if self.flips_rows else 1, :: -1 if self.flips_columns else 1]


class StreamKind(NamedTuple):
    """All that a decoder is set up with. Videos of one kind can share a decoder, and be joined without encoding."""

    codec: str
    extradata: bytes | None
    height: int  # As the frames are encoded, before they are turned upright.
    width: int
    colours: tuple[tuple[str, int], ...]
    time_base: Any
    orientation: Orientation

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation.transposes else (self.height, self.width)


class VideoIndex:
    """`packets` are in the order of decoding, and each holds one frame.

    The frames that a player shows are numbered in the order of time. `pts` and `seconds` have the time of each.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_mp4(path) as container:
            stream = container.streams.video[0]
            context = stream.codec_context
            context.thread_count = 1
            colours = tuple((name, int(getattr(context, name))) for name in _COLOUR_SETTINGS)
            settings = context.name, context.extradata, context.height, context.width, colours, stream.time_base
            self.has_other_streams = len(container.streams) > 1  # Such as sound.
            found: list[tuple[Any, ...]] = []
            first_frames: list[Any] = []
            for packet in container.demux(stream):
                if packet.size:
                    place = packet.pts, packet.dts, packet.pos, packet.size
                    found.append((*place, xxh3_64_intdigest(packet), packet.is_keyframe, packet.is_discard))
                if not first_frames:
                    with suppress(import_pyav().FFmpegError):  # A damaged frame is reported when it is asked for.
                        first_frames = packet.decode()
        self.packets = np.array(found, _PACKET)
        if not self.packets["is_key"][:1].any() or self.packets["is_hidden"].all():
            raise BadFile(path, "it does not begin with a key frame, so it is empty or cut off; get it again")
        self.kind = StreamKind(*settings, _orientation(path, first_frames[0]) if first_frames else Orientation())
        by_time = np.argsort(self.packets["pts"], kind="stable")
        self._packet_of_frame = by_time[~self.packets["is_hidden"][by_time]]
        self.pts = self.packets["pts"][self._packet_of_frame]
        self.seconds = self.pts * float(self.kind.time_base)
        self._keys = np.flatnonzero(self.packets["is_key"])
        self._key_pts = self.packets["pts"][self._keys]
        self.frames_by_episode: dict[int, np.ndarray] = {}  # For `Cameras`, which forgets them with the index.

    def nearest_frames(self, times: np.ndarray) -> np.ndarray:
        seconds = self.seconds
        after = np.searchsorted(seconds, times).clip(max=len(seconds) - 1)
        before = (after - 1).clip(min=0)
        return np.where(times - seconds[before] <= seconds[after] - times, before, after)

    def key_packet(self, frame: int) -> int:
        """The packet at which the decoding of this frame must begin."""
        return int(self._keys[max(0, self._key_pts.searchsorted(self.pts[frame], "right") - 1)])

    def groups_around(self, frames: np.ndarray) -> slice:
        """The packets of the whole groups, from key frame to key frame, that are needed to decode these frames."""
        later_keys = self._keys[self._keys.searchsorted(self._packet_of_frame[frames].max(), "right") :]
        return slice(self.key_packet(frames.min()), int(later_keys[0]) if len(later_keys) else len(self.packets))

    def read_packet(self, file: Any, number: int) -> Any:
        """Reads a packet from the open file. It raises unless the file still has the bytes that were indexed."""
        pts, dts, place, size, checksum, is_key, _ = self.packets[number].tolist()
        packet = import_pyav().Packet(size)
        file.seek(place)
        if file.readinto(packet) != size or xxh3_64_intdigest(packet) != checksum:
            cause = f"its frame at {float(pts * self.kind.time_base):.4f} s is damaged, or the file was replaced"
            raise BadFile(self.path, f"{cause} after the dataset was opened; open the dataset anew")
        packet.pts, packet.dts, packet.is_keyframe = pts, dts, is_key
        return packet

    def restarts_decoder(self, file: Any, key_packet: int) -> bool:
        """Whether a decoder forgets all that came before this key frame, so that it may follow any other video.

        In H.264 and HEVC only an IDR frame does that. The key frames of an open group of pictures are none.
        """
        if self.kind.codec not in ("h264", "hevc"):
            return self.kind.codec in ("libdav1d", "av1", "vp9")
        data, place = bytes(self.read_packet(file, key_packet)), 0
        while place + 4 < len(data):  # Each unit of the packet has four bytes for its size, and then its type.
            if data[place + 4] & 31 == 5 if self.kind.codec == "h264" else data[place + 4] >> 1 in (19, 20):
                return True
            place += 4 + int.from_bytes(data[place : place + 4])
        return False


def _orientation(path: Path, frame: Any) -> Orientation:
    """Reads the video's display matrix, which sends the pixel (x, y) to (a x + c y, b x + d y)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    if (a or d) and (b or c):
        raise BadFile(path, f"it is tagged as rotated by {frame.rotation} degrees; only right angles can be read")
    return Orientation(transposes=bool(b or c), flips_rows=b + d < 0, flips_columns=a + c < 0)
