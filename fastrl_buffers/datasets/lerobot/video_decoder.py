"""VideoDecoder: decodes chosen frames of mp4 files, with PyAV."""

import ctypes
import os
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from ...core.files import BadFile
from ..images import MAX_PIXELS
from .video_index import StreamKind, VideoIndex, import_pyav

_BT_709, _BT_601, _FULL_RANGE = 1, 5, 2  # As FFmpeg numbers them.
_DECODERS: "weakref.WeakSet[VideoDecoder]" = weakref.WeakSet()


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


def _abandon_decoders() -> None:
    for decoder in list(_DECODERS):
        decoder.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_decoders)
