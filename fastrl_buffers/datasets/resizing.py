"""The arguments `image_size` and `fit` of the readers."""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from ..core.checks import check_int
from ..core.files import import_optional
from .images import MAX_PIXELS

Fit = Literal["stretch", "pad", "crop"]
_LONGEST_SIDE = 1 << 15


class ImageSize(NamedTuple):
    """The size that frames get. "pad" and "crop" keep their proportions, and add black or cut off, on both sides."""

    height: int
    width: int
    fit: Fit = "stretch"

    @classmethod
    def of(cls, size: Any, fit: Any) -> "ImageSize | None":
        """Checks a reader's arguments."""
        if fit not in get_args(Fit):
            raise ValueError(f"fit must be 'stretch', 'pad' or 'crop', not {fit!r}")
        if size is None:
            if fit != "stretch":
                raise ValueError(f"fit={fit!r} needs a size to fit frames to; pass image_size=(height, width)")
            return None
        if not isinstance(size, tuple | list) or len(size) != 2:
            raise TypeError(f"image_size must be the pair (height, width), not {size!r}")
        height = check_int("image_size", size[0], 1, _LONGEST_SIDE)
        return cls(height, check_int("image_size", size[1], 1, min(_LONGEST_SIDE, MAX_PIXELS // height)), fit)

    def scaled(self, height: int, width: int) -> tuple[int, int]:
        """Returns the size to which such a frame is scaled, before it is `centred`."""
        if self.fit == "stretch":
            return self.height, self.width
        factor = (min if self.fit == "pad" else max)(self.height / height, self.width / width)
        size = max(1, round(height * factor)), max(1, round(width * factor))
        if size[0] * size[1] > MAX_PIXELS:
            raise ValueError(f"a frame of {height}×{width} is too narrow for fit='crop'; pass fit='pad'")
        return size

    def centred(self, frame: np.ndarray) -> np.ndarray:
        """Returns the middle of a frame `[H, W, ...]` that is too large, or puts one that is too small on black."""
        height, width = frame.shape[:2]
        top, left = abs(height - self.height) // 2, abs(width - self.width) // 2
        if height >= self.height and width >= self.width:
            return frame[top : top + self.height, left : left + self.width]
        padded = np.zeros((self.height, self.width, *frame.shape[2:]), frame.dtype)
        padded[top : top + height, left : left + width] = frame
        return padded

    def resized(self, frame: np.ndarray) -> np.ndarray:
        """Fits a frame `[H, W]` or `[H, W, C]`.

        With one channel it takes the nearest pixel, since a mean of depths or of labels would be neither.
        """
        height, width = self.scaled(*frame.shape[:2])
        if (height, width) == frame.shape[:2]:
            return self.centred(frame)
        if frame.shape[2:] in ((), (1,)):
            rows = (2 * np.arange(height) + 1) * frame.shape[0] // (2 * height)
            columns = (2 * np.arange(width) + 1) * frame.shape[1] // (2 * width)
            return self.centred(frame[rows[:, None], columns])
        pillow = import_optional("PIL.Image", "hdf5")

        def scaled(pixels: np.ndarray) -> np.ndarray:
            return np.asarray(pillow.fromarray(pixels).resize((width, height), pillow.Resampling.BILINEAR))

        if frame.dtype == np.uint8 and frame.shape[2] == 3:
            return self.centred(scaled(frame))
        channels = np.stack([scaled(channel) for channel in np.moveaxis(frame, 2, 0).astype(np.float32)], 2)
        return self.centred((channels if frame.dtype.kind == "f" else channels.round()).astype(frame.dtype))
