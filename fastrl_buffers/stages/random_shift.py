"""RandomShift: the image augmentation of DrQ (Kostrikov et al., 2021)."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..core.checks import check_int, check_keys
from ..core.devices import as_signed, send
from ..core.leaves import Key, keys_under
from ..core.pipe import Pipe, State
from ..core.ragged import Ragged
from ..core.rows import ONE_STEP, Rows, Want
from ..core.seeding import Stream, seeded_generator
from ..core.settings import Setting
from ..kernels.shift import gathered_shift, shift
from ..system import processes
from ..system.processes import LoaderWorker


def _check_layout(name: str, layout: str) -> str:
    if layout not in ("CHW", "HWC"):
        raise ValueError(f"{name} must be 'CHW' or 'HWC', not {layout!r}")
    return layout


def _check_pad(name: str, pad: int) -> int:
    return check_int(name, pad, least=0, most=1_000_000)


class RandomShift(Pipe):
    """Shifts images at random: it pads them by repeating their edges, and crops them back to size.

    Each sample and key gets its own shift, which is the same for all its time steps, stacked frames and channels.
    Dtypes and sizes are kept.

    Args:
        keys: The keys of the images. A key also stands for all the keys nested below it.
        layout: The order of the images' last dimensions, "CHW" or "HWC".
        pad: The largest shift in each direction, in whole pixels.
    """

    keys = Setting(check_keys, saved=True)
    layout = Setting(_check_layout, fixed=True, shown=True, saved=True)
    pad = Setting(_check_pad, shown=True, saved=True)
    seed = Setting(fixed=True)

    def __init__(
        self,
        source: Iterable[Any],
        keys: Iterable[Key],
        *,
        layout: Literal["CHW", "HWC"],
        pad: int = 4,
        seed: int | None = None,
    ) -> None:
        super().__init__(source)
        self.keys, self.layout, self.pad, self.seed = keys, layout, pad, seed
        self._rng = seeded_generator(seed, Stream.IMAGE_SHIFTS)

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        processes.branch(self._rng, worker.seed)

    def pull(self, want: Want = ONE_STEP) -> Rows:
        """It asks for one item at a time, so that a seed gives the same shifts whatever follows."""
        rows = self.source.pull(ONE_STEP)
        size = rows.count, *rows.layout.time
        samples = math.prod(size[: self.spec.batch_dims or 1]) if rows.layout.time else rows.count
        shifted: dict[Key, Tensor] = {}
        for top in self.keys:
            keys = keys_under(rows.keys(), top)
            if not keys:
                raise ValueError(f"RandomShift's keys names {top!r}, but the items have only {list(rows.keys())}")
            shifted |= {key: self._shift(key, rows[key], len(size), samples) for key in keys}
        return rows.with_own_columns(shifted)

    def _shift(self, key: Key, images: Tensor, batch_dims: int, samples: int) -> Tensor:
        if type(images) is Ragged:
            raise TypeError(f"{key!r} is {images.kind}, which is no image; give RandomShift only the keys of images")
        height_dim = images.ndim - (2 if self.layout == "CHW" else 3)
        if height_dim < batch_dims:
            raise ValueError(
                f"{key!r} has the shape {list(images.shape[batch_dims:])} for each step, which is no "
                f"{self.layout} image; give RandomShift only the keys of images"
            )
        offsets = self._rng.integers(-self.pad, self.pad + 1, (samples, 2))
        if not images.numel():
            return images.clone()
        height, width = images.shape[height_dim : height_dim + 2]
        planes = images.contiguous().view(samples, images.shape[:height_dim].numel() // samples, height, width, -1)
        if not images.is_cpu:
            return gathered_shift(as_signed(planes), send(offsets, images.device)).view(images.dtype).view(images.shape)
        # The kernel moves bytes, so it works for any dtype.
        source = planes.view(-1).view(torch.uint8).numpy().reshape(*planes.shape[:3], -1)
        result = np.empty_like(source)
        bytes_per_pixel = source.shape[3] // width
        shift(source, offsets, bytes_per_pixel, result)
        return torch.from_numpy(result.reshape(-1)).view(images.dtype).view(images.shape)

    def get_state(self) -> State:
        return super().get_state() | {"rng": self._rng.bit_generator.state}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        if initial_state:
            self._rng.bit_generator.state = initial_state["rng"]
