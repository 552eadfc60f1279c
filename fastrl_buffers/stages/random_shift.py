"""RandomShift: the image augmentation of DrQ (Kostrikov et al., 2021)."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_int, check_keys
from ..core.layout import Key, as_tensor, flatten, keys_under
from ..core.pipe import Pipe, State
from ..core.seeding import Stream, seeded_generator
from ..core.settings import Setting
from ..kernels.shift import gathered_shift, shift
from ..system import processes
from ..system.processes import LoaderWorker


class RandomShift(Pipe):
    """Pads the images under `keys` by repeating their edges, and crops them back at a random place.

    Each sample and key gets its own shift of up to `pad` whole pixels each way, which holds for all its
    time steps, stacked frames and channels. `layout` names the last dimensions, "CHW" or "HWC". A key
    may be the top of nested ones. Dtypes and sizes are kept.
    """

    _fb_shown = ("_layout", "_pad")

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
        if layout not in ("CHW", "HWC"):
            raise ValueError(f"layout must be 'CHW' or 'HWC', not {layout!r}")
        self._keys, self._layout, self._pad = check_keys("keys", keys), layout, check_int("pad", pad, 0, 1_000_000)
        self._rng, self._seed = seeded_generator(seed, Stream.IMAGE_SHIFTS), seed

    keys = Setting("_keys", check_keys)
    layout = Setting("_layout")
    pad = Setting("_pad", lambda name, pad: check_int(name, pad, 0, 1_000_000))
    seed = Setting("_seed")

    def _fb_settings(self) -> dict[str, Any]:
        return {"layout": self._layout, "pad": self._pad, "keys": self._keys}

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        processes.branch(self._rng, worker.seed)

    def next(self) -> TensorDictBase:
        item = next(self.source)
        if not isinstance(item, TensorDictBase) or not item.ndim:
            raise TypeError("RandomShift needs TensorDicts whose first batch dimension counts the samples")
        leaves, shifted = flatten(item), item.clone(False)
        for top in self._keys:
            if not keys_under(leaves, top):
                raise ValueError(f"RandomShift's keys names {top!r}, but the items have only {list(leaves)}")
            for key in keys_under(leaves, top):
                shifted.set(key, self._shift(key, as_tensor(key, leaves[key]), item.ndim))
        return shifted

    def _shift(self, key: Key, images: Tensor, batch_dims: int) -> Tensor:
        first = images.ndim - (2 if self._layout == "CHW" else 3)  # The place of the height.
        if first < batch_dims:
            raise ValueError(
                f"{key!r} has the shape {list(images.shape[batch_dims:])} for each step, which is no "
                f"{self._layout} image; give RandomShift only the keys of images"
            )
        offsets = self._rng.integers(-self._pad, self._pad + 1, (len(images), 2))
        if not images.numel():
            return images.clone()
        height, width = images.shape[first : first + 2]
        planes = images.contiguous().view(len(images), images.shape[1:first].numel(), height, width, -1)
        if not images.is_cpu:
            return gathered_shift(planes, torch.from_numpy(offsets).to(images.device)).view(images.shape)
        source = planes.view(-1).view(torch.uint8).numpy().reshape(*planes.shape[:3], -1)
        result = np.empty_like(source)
        shift(source, offsets, source.shape[3] // width, result)
        return torch.from_numpy(result.reshape(-1)).view(images.dtype).view(images.shape)

    def get_state(self) -> State:
        return super().get_state() | {"rng": self._rng.bit_generator.state}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        if initial_state:
            self._rng.bit_generator.state = initial_state["rng"]
