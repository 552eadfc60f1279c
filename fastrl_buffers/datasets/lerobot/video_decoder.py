"""VideoDecoder: decodes chosen frames of mp4 files, with PyAV."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from ...core.files import BadFile
from ..images import MAX_PIXELS
from .video_index import StreamKind, VideoIndex, import_pyav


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

    def decode(self, index: VideoIndex, frames: Sequence[int], shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        """Yields these frames as uint8 of the `shape` (height, width, channels)."""
        height, width, channels = shape
        options = {"format": "gray" if channels == 1 else "rgb24", "interpolation": "BILINEAR"} | _one_thread()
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
                    seconds = float(index.pts[number] * index.kind.time_base)
                    raise BadFile(index.path, f"its frame at {seconds:.4f} s is damaged{cause}; get it again")
                yield self._converter.reformat(frame, width, height, **options).to_ndarray().reshape(shape)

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
