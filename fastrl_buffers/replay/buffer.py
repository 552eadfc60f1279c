"""ReplayBuffer, as users call it. It checks their arguments, and leaves the work to its `BufferInternals`."""

import copy
import os
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_bool, check_device, check_float, check_int
from ..core.layout import CPU, Key, as_arrays, leaves_and_count, to_tensordict, with_batch_size
from ..core.setting_property import Computed, Setting, WatchesNames
from ..storage.memmap import SharedFolder
from ..storage.pool_choice import Compress, check_compress
from . import argument_checks, old_pickles, pickling
from .attaching import publish_arguments, published_arguments
from .device_transfer import to_device
from .internals import BufferInternals
from .lookups import Lookup, ReadsByIndex, check_chosen_keys
from .ring import Ring, RingSettings
from .samplers import SamplerBase, Uniform
from .units import Unit


class ReplayBuffer(ReadsByIndex, WatchesNames):
    """Holds the newest `capacity` rows. The first `add` fixes their keys, dtypes and shapes, whatever they are.

    Args:
        capacity: The most rows that it holds.
        sampler: Which rows are drawn: `Uniform()`, the default, `Prioritized`, `Recent`, `OnlineQueue`, or a `Sampler`.
        unit: What is read at each drawn row: by default that row, or else `NStep`, `Offsets`, `Sequences`, `Episodes`
            or `Hindsight`.
        optimize_memory: Store equal frames of each key `x` and its `next_x` once. Rows read back bit for bit.
        compress: True is `optimize_memory` with each frame compressed, without loss. "jpeg" stores uint8 colour images
            as JPEG, which is lossy, and keeps other leaves exact.
        frame_axis: The axis along which frames are stacked, in a row's leaves of three or more dimensions. With
            None, `optimize_memory` takes each leaf as one frame.
        memmap_dir: A folder for scratch files that hold the rows in place of RAM. A copy of such a buffer,
            in this process or another, shares them.
        storage_device: The device on which the rows are kept.
        device: The device on which samples are put. By default it is the storage device.
        seed: The seed for sampling.
        freeze_when_full: Keep the first `capacity` rows, and ignore all later ones.

    `len(buffer)` counts the rows held, and `buffer[a:b]` copies some out, oldest first. Threads may share a buffer.
    `tasks` has the text of each `task_index`, which `fill` takes from its source. Checkpoints keep it.
    """

    tasks: Mapping[int, str] = MappingProxyType({})

    def __init__(
        self,
        capacity: int,
        *,
        sampler: SamplerBase | None = None,
        unit: Unit | None = None,
        optimize_memory: bool = False,
        compress: Compress = False,
        frame_axis: int | None = 0,
        memmap_dir: str | os.PathLike[str] | None = None,
        storage_device: torch.device | str = "cpu",
        device: torch.device | str | None = None,
        seed: int | None = None,
        freeze_when_full: bool = False,
    ) -> None:
        if not isinstance(sampler, SamplerBase | None):
            raise TypeError(f"sampler must be an instance such as Uniform() or Prioritized(), not {sampler!r}")
        if not isinstance(unit, Unit | None):
            raise TypeError(f"unit must be an instance such as Sequences(16) or Episodes(), not {unit!r}")
        capacity = check_int("capacity", capacity)
        accelerator = check_device(storage_device, "storage_device")  # None for the CPU.
        if unit and unit._fb_min_rows > capacity:
            raise ValueError(f"capacity={capacity} is too small for {unit}, which needs {unit._fb_requirement()}")
        check_bool("optimize_memory", optimize_memory)
        compress = check_compress(compress)
        for name, value in (("optimize_memory", optimize_memory), ("compress", compress), ("memmap_dir", memmap_dir)):
            if accelerator and value:
                raise ValueError(f"{name} needs storage_device='cpu'; pass device='{accelerator}' to sample onto it")
        sampler = Uniform() if sampler is None else sampler
        if frame_axis is not None:
            frame_axis = check_int("frame_axis", frame_axis, -64)
        self._fb_internals = BufferInternals(
            RingSettings(capacity, sampler, unit, optimize_memory, frame_axis, accelerator or CPU, compress),
            device=accelerator if device is None else check_device(device),
            seed=seed,
            freeze_when_full=check_bool("freeze_when_full", freeze_when_full),
        )
        if memmap_dir is not None:
            publish_arguments(
                self._fb_internals.claim_folder(memmap_dir), self._fb_internals.settings, freeze_when_full
            )

    def _fb_set_device(self, device: torch.device | str | None) -> None:
        internals = self._fb_internals
        internals.device = check_device(internals.settings.storage_device if device is None else device)

    capacity = Setting("_fb_internals.settings.capacity", shared=True)
    sampler = Setting("_fb_internals.settings.sampler", shared=True)
    unit = Setting("_fb_internals.settings.unit", shared=True)
    optimize_memory = Setting("_fb_internals.settings.optimize_memory")
    compress = Setting("_fb_internals.settings.compress")
    frame_axis = Setting("_fb_internals.settings.frame_axis")
    memmap_dir = Setting("_fb_internals.memmap_dir")
    storage_device = Setting("_fb_internals.settings.storage_device")
    device = Setting(lambda self: self._fb_internals.device or CPU, assign=_fb_set_device)
    seed = Setting("_fb_internals.seed")
    freeze_when_full = Setting("_fb_internals.freeze_when_full")

    def __len__(self) -> int:
        oldest, written = self._fb_internals.serial_range()
        return written - oldest

    @Computed
    def indices(self) -> range:
        """The serial numbers of the rows held, oldest first."""
        return range(*self._fb_internals.serial_range())

    @Computed
    def nbytes(self) -> int:
        """The bytes that its rows take now, with their frames as they are stored."""
        return self._fb_internals.use(lambda ring: 0 if ring is None else ring.table.nbytes)

    @classmethod
    def attach(
        cls,
        memmap_dir: str | os.PathLike[str],
        *,
        timeout: float = 0,
        sampler: SamplerBase | None = None,
        unit: Unit | None = None,
        device: torch.device | str | None = None,
    ) -> "ReplayBuffer":
        """Returns a copy of the buffer that another process has open in `memmap_dir`. The two share their rows.

        Args:
            timeout: The seconds to wait for such a buffer, before raising FileNotFoundError.
            sampler: The buffer's sampler, if that is or holds a `Sampler` of your own, and this copy is to sample.
            unit: Likewise the buffer's Hindsight. Neither one's code is in the folder.
            device: The device on which this copy's samples are put.
        """
        folder = SharedFolder.find(memmap_dir, check_float("timeout", timeout))
        buffer = ReplayBuffer(**published_arguments(folder, sampler, unit), device=device)
        buffer._fb_internals.share_folder(folder, memmap_dir)
        return buffer

    def add(self, steps: Mapping[Any, Any], error: Any = None) -> range:
        """Copies in the rows of a TensorDict, or of a mapping of arrays, and returns their serial numbers.

        `error`, one for each row, sets priorities.
        """
        leaves, count = leaves_and_count(steps)
        priorities = None if error is None else self.sampler._fb_priorities(argument_checks.check_errors(error, count))
        if count or any(map(len, leaves.values())):
            return self._fb_internals.add(leaves, count, priorities)
        return range(0)

    def can_sample(self, batch_size: int | tuple[int, int]) -> bool:
        """Whether `sample(batch_size)` would succeed."""
        return self._fb_internals.can_sample(argument_checks.check_batch_shape(batch_size)[-1])

    def sample(self, batch_size: int | tuple[int, int], keys: Iterable[Key] | None = None) -> TensorDictBase:
        """Draws exactly `batch_size` entries. Each row has its serial number as `index`, and an importance `weight`.

        `batch_size` may be `(updates, batch)`, for independent batches in one call. `keys` names the keys to read, each
        with all that is nested below it. What a sample adds, such as `index`, always comes.
        """
        internals = self._fb_internals
        if (
            keys is None and type(batch_size) is int and 0 < batch_size < 2**31
        ):  # The usual call needs no further check.
            leaves = internals.sample(batch_size)
        else:
            leaves = self._fb_sample(batch_size, keys)
        if internals.device is None and internals.settings.storage_device == CPU:
            return to_tensordict(leaves, leaves["index"].shape)
        return self._fb_to_batch(leaves)

    def sample_numpy(self, batch_size: int | tuple[int, int], keys: Iterable[Key] | None = None) -> dict[str, Any]:
        """Draws a sample as plain nested dicts of numpy arrays. Float dtypes that numpy lacks become float32."""
        return as_arrays(self._fb_sample(batch_size, keys))

    def _fb_sample(self, batch_size: Any, keys: Iterable[Key] | None) -> dict[Key, Tensor]:
        *updates, count = shape = argument_checks.check_batch_shape(batch_size)
        leaves = self._fb_internals.sample(count, check_chosen_keys("keys", keys), *updates)
        return with_batch_size(leaves, shape) if updates else leaves

    def _fb_to_batch(self, leaves: dict[Key, Tensor]) -> TensorDictBase:
        internals = self._fb_internals
        if internals.device is not None or internals.settings.storage_device != CPU:
            leaves = to_device(leaves, internals.device or CPU)
        return to_tensordict(leaves, leaves["index"].shape, internals.device)

    def _fb_look_up(self, lookup: Lookup) -> dict[Key, Tensor]:
        return self._fb_internals.look_up(lookup)

    def _fb_starts(self) -> np.ndarray:
        return self._fb_internals.eligible_starts()

    def update_priority(self, index: Any, error: Any) -> None:
        """Sets priorities from one error for each row or sequence of `index`. Under Uniform it only checks them.

        Rows that have left the buffer are skipped. Where `index` names a row twice, the last error wins.
        """
        internals = self._fb_internals
        internals.change(internals.check_priority_update(index, error))

    def reset_max_priority(self) -> None:
        """Gives new rows the highest priority of the eligible starts now held, in place of the highest ever seen."""
        self._fb_internals.change(lambda ring: ring.set_highest_priority(ring.highest_held_priority()))

    def update(self, index: Any, values: Mapping[Any, Any]) -> None:
        """Overwrites the keys that `values` has, in the stored rows `index`.

        Rows that have left the buffer are skipped, as is a sequence's padding. Of duplicates, the last wins.
        """
        internals = self._fb_internals
        internals.change(internals.check_value_update(index, values))

    def clear(self) -> None:
        """Forgets all rows and priorities. The keys stay fixed, and serial numbers go on counting."""
        self._fb_internals.change(Ring.clear)

    def __getitem__(self, position: int | slice | Tensor) -> TensorDictBase:
        """A copy of the rows at these positions, as they were added. Position 0 is the oldest row."""
        device = self._fb_internals.device
        leaves, batch_size = self._fb_internals.rows_at(position)
        return to_tensordict(to_device(leaves, device or CPU), batch_size, device)

    def _fb_priorities_at(self, position: slice) -> np.ndarray:
        """The priorities of the rows `self[position]`. A RemoteBuffer has this method too."""
        return self._fb_internals.priorities_at(position)

    def close(self) -> None:
        """Releases the storage. The buffer that made memory-mapped files removes them, whereas a copy leaves them."""
        self._fb_internals.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        unit = f", {self.unit}" if self.unit else ""
        return f"ReplayBuffer({len(self):,} of {self.capacity:,} rows, {self.sampler}{unit})"

    def __getstate__(self) -> dict[str, Any]:
        state = {"_fb_pickled": pickling.state_of(self._fb_internals)}
        return {name: value for name, value in vars(self).items() if name != "_fb_internals"} | state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(old_pickles.upgrade_buffer(state))
        self._fb_internals = pickling.internals_from(vars(self).pop("_fb_pickled"))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        state = self.__getstate__()
        if isinstance(state, dict) and "_fb_pickled" in state:
            contents = state["_fb_pickled"]["contents"]
            memo[id(contents)] = contents  # They are a copy already.
        twin.__setstate__(copy.deepcopy(state, memo))
        return twin
