"""ReplayBuffer, as users call it. It checks their arguments, and leaves the work to its `BufferInternals`."""

import copy
import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Size, Tensor

from ..core.checks import check_bool, check_device, check_float, check_int
from ..core.layout import Layout
from ..core.leaves import CPU, Key, to_tensordict, with_batch_size
from ..core.private_apis import tensordict_around
from ..core.rows import Rows
from ..core.settings import KeptSetting
from ..core.spec import Spec
from ..storage.memmap import SharedFolder
from ..storage.pool_choice import Compress, check_compress
from ..storage.table import NewTable
from . import argument_checks, feeding, old_pickles, pickling
from .actor_lanes import ActorLanes
from .base import BufferBase, Keys, Lookup, to_device
from .intake import one_row
from .internals import BufferInternals
from .ring import Ring, RingSettings
from .samplers import Sampler, Uniform, kept_by
from .saved_parts import publish_arguments, published_arguments
from .units import Unit, require_capacity


class ReplayBuffer(BufferBase):
    """Holds the newest `capacity` rows. The first `add` fixes their keys, dtypes and shapes, whatever they are.

    Args:
        capacity: The most rows that it holds.
        sampler: Which rows are drawn: `Uniform()`, the default, `Prioritized`, `Recent`, `OnlineQueue`, or a `Sampler`.
        unit: What is read at each drawn row: by default that row, or else `NStep`, `Offsets`, `Sequences`, `Episodes`
            or `Hindsight`, or a `Unit`.
        optimize_memory: Store equal frames of each key `x` and its `next_x` once. Rows read back bit for bit.
        compress: True is `optimize_memory` with each frame compressed, without loss. "jpeg" stores uint8 colour images
            as JPEG, which is lossy, and keeps other leaves exact.
        frame_axis: The axis along which frames are stacked, in a row's leaves of three or more dimensions. With
            None, `optimize_memory` takes each leaf as one frame.
        memmap_dir: A folder for scratch files that hold the rows in place of RAM. A copy of such a buffer,
            in this process or another, shares them.
        table: A subclass of `Table` that is to hold the rows, or a function `(layout, capacity)` that builds one.
        storage_device: The device on which the rows are kept.
        device: The device on which samples are put. By default it is the storage device.
        seed: The seed for sampling.
        freeze_when_full: Keep the first `capacity` rows, and ignore all later ones.

    `len(buffer)` counts the rows held, and `buffer[a:b]` copies some out, oldest first. Threads may share a buffer.
    Without a unit, a row that has `final_obs_missing` and is not terminated is kept, and never drawn.
    """

    def __init__(
        self,
        capacity: int,
        *,
        sampler: Sampler | None = None,
        unit: Unit | None = None,
        optimize_memory: bool = False,
        compress: Compress = False,
        frame_axis: int | None = 0,
        memmap_dir: str | os.PathLike[str] | None = None,
        table: NewTable | None = None,
        storage_device: torch.device | str = "cpu",
        device: torch.device | str | None = None,
        seed: int | None = None,
        freeze_when_full: bool = False,
    ) -> None:
        if not isinstance(sampler, Sampler | None):
            raise TypeError(f"sampler must be an instance such as Uniform() or Prioritized(), not {sampler!r}")
        if not isinstance(unit, Unit | None):
            raise TypeError(f"unit must be an instance such as Sequences(16) or Episodes(), not {unit!r}")
        capacity = check_int("capacity", capacity)
        accelerator = check_device(storage_device, "storage_device")  # None for the CPU.
        require_capacity(unit, capacity)
        check_bool("optimize_memory", optimize_memory)
        compress = check_compress(compress)
        for name, value in (("optimize_memory", optimize_memory), ("compress", compress), ("memmap_dir", memmap_dir)):
            if accelerator and value:
                raise ValueError(f"{name} needs storage_device='cpu'; pass device='{accelerator}' to sample onto it")
            if table is not None and value:
                raise ValueError(f"{name} chooses one of our own tables, so it does not go with table; drop one")
        if table is not None and not callable(table):
            raise TypeError(f"table must be a subclass of Table, which the first add builds, not {table!r}")
        if table is not None and accelerator:
            raise ValueError(f"table needs storage_device='cpu'; pass device='{accelerator}' to sample onto it")
        sampler = Uniform() if sampler is None else sampler
        kept_by(sampler)
        if frame_axis is not None:
            frame_axis = check_int("frame_axis", frame_axis, -64)
        self._fb_internals = BufferInternals(
            RingSettings(
                capacity, sampler, unit, optimize_memory, frame_axis, accelerator or CPU, compress, table=table
            ),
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

    capacity = KeptSetting("_fb_internals.settings.capacity")
    sampler = KeptSetting("_fb_internals.settings.sampler")
    unit = KeptSetting("_fb_internals.settings.unit")
    optimize_memory = KeptSetting("_fb_internals.settings.optimize_memory")
    compress = KeptSetting("_fb_internals.settings.compress")
    frame_axis = KeptSetting("_fb_internals.settings.frame_axis")
    memmap_dir = KeptSetting("_fb_internals.memmap_dir")
    table = KeptSetting("_fb_internals.settings.table")
    storage_device = KeptSetting("_fb_internals.settings.storage_device")
    device = KeptSetting(lambda self: self._fb_internals.device or CPU, _fb_set_device)
    seed = KeptSetting("_fb_internals.seed")
    freeze_when_full = KeptSetting("_fb_internals.freeze_when_full")

    def __len__(self) -> int:
        internals = self._fb_internals
        oldest, written = internals.counters.serial_range(internals.settings.capacity)
        return written - oldest

    @property
    def indices(self) -> range:
        """The serial numbers of the rows held, oldest first."""
        return range(*self._fb_internals.serial_range())

    @property
    def nbytes(self) -> int:
        """The bytes that its rows take now, with their frames as they are stored, their links and priorities."""
        return self._fb_internals.use(lambda ring: 0 if ring is None else ring.nbytes)

    def accept(self, spec: Spec) -> dict[int, int]:
        """Tells the buffer what stream it will be fed, as ExperienceReplay, Store and `fill` do.

        It raises for a stream that its unit would get wrong. Its `tasks` gain the stream's, and it returns the changes
        of `task_index` that the caller must make to the rows.
        """
        internals = self._fb_internals
        before = internals.spec.gamma, self.unit  # An NStep follows the gamma, and an Offsets in seconds the rate.
        own, changes = feeding.accept(self, internals.spec, self.unit, spec)
        internals.settings, internals.spec = internals.settings.at_rate(spec.fps), own
        if internals.owns_folder and internals.folder is not None and (own.gamma, self.unit) != before:
            publish_arguments(internals.folder, internals.settings, internals.freeze_when_full)
        return changes

    @property
    def spec(self) -> Spec:
        """The spec of the rows that it was fed."""
        return self._fb_internals.spec

    @property
    def sample_spec(self) -> Spec:
        """The spec of its samples."""
        return feeding.sample_spec(self.spec, self.unit)

    def _fb_set_tasks(self, tasks: Mapping[int, str]) -> None:
        self._fb_internals.spec = feeding.with_tasks(self.spec, tasks)

    tasks = BufferBase.tasks.setter(_fb_set_tasks)  # type: ignore[attr-defined]

    @classmethod
    def attach(
        cls,
        memmap_dir: str | os.PathLike[str],
        *,
        timeout: float = 0,
        sampler: Sampler | None = None,
        unit: Unit | None = None,
        device: torch.device | str | None = None,
    ) -> "ReplayBuffer":
        """Returns a copy of the buffer that another process has open in `memmap_dir`. The two share their rows.

        The steps that this copy adds get lanes of their own. An `env_id` that another attached copy is using is raised
        by 10**9. In a lane that has earlier rows, as after the actor's restart, `episode_id` counts on from those.

        Args:
            timeout: The seconds to wait for such a buffer, before raising FileNotFoundError.
            sampler: The buffer's sampler, if that is or holds a `Sampler` of your own, and this copy is to sample.
            unit: Likewise the buffer's Hindsight, or your own `Unit`. Neither one's code is in the folder.
            device: The device on which this copy's samples are put.
        """
        folder = SharedFolder.find(memmap_dir, check_float("timeout", timeout))
        buffer = ReplayBuffer(**published_arguments(folder, sampler, unit), device=device)
        buffer._fb_internals.share_folder(folder, memmap_dir)
        buffer._fb_internals.actor_lanes = ActorLanes(folder)
        return buffer

    def add(self, steps: Mapping[Any, Any] | Rows, error: Any = None) -> range:
        """Copies in the rows of a TensorDict, a mapping of arrays or Rows, and returns their serial numbers.

        `error`, one for each row, sets priorities. Numbers in lists take their column's dtype, and in a new buffer
        Python's floats become float32.
        """
        return self._fb_internals.add(steps, error, False)

    def add_one(self, row: Mapping[Any, Any] | None = None, /, *, error: Any = None, **values: Any) -> range:
        """Adds one row that has no batch dimension, as in `add_one(obs=obs, action=1, reward=0.5)`, or a mapping."""
        return self._fb_internals.add((values if row is None and values else one_row(row, values),), error, True)

    def add_rows(self, rows: Rows) -> range:
        """Adds Rows, as stages do. It is quicker than `add`, but calls an `add` of yours, with a TensorDict."""
        return self._fb_internals.add(rows, None, False)

    def _fb_added_layout(self) -> Layout | None:
        return self._fb_internals.layout()

    def can_sample(self, batch_size: int | tuple[int, int]) -> bool:
        """Whether `sample(batch_size)` would succeed."""
        if type(batch_size) is not int or batch_size < 1:
            batch_size = argument_checks.check_batch_shape(batch_size)[-1]
        return self._fb_internals.can_sample(batch_size)

    def sample(self, batch_size: int | tuple[int, int], keys: Iterable[Key] | None = None) -> TensorDictBase:
        """Draws exactly `batch_size` entries. Each row has its serial number as `index`, and an importance `weight`.

        `batch_size` may be `(updates, batch)`, for independent batches in one call. `keys` names the keys to read, each
        with all that is nested below it. What a sample adds, such as `index`, always comes.
        """
        if keys is not None or type(batch_size) is not int or not 0 < batch_size < 2**31:
            return super().sample(batch_size, keys)
        internals = self._fb_internals  # The usual call needs no further check, and mostly no move.
        leaves = internals.sample(batch_size)
        if internals.device is None and internals.gives_flat_rows:
            return tensordict_around(leaves, Size((batch_size,)))
        if internals.device is None and internals.settings.storage_device is CPU:
            return to_tensordict(leaves, leaves["index"].shape)
        return self._fb_to_batch(leaves)

    def _fb_sample(self, shape: tuple[int, ...], keys: Keys) -> dict[Key, Tensor]:
        *updates, count = shape
        leaves = self._fb_internals.sample(count, keys, *updates)
        return with_batch_size(leaves, shape) if updates else leaves

    @property
    def _fb_device(self) -> torch.device | None:
        return self._fb_internals.device

    def _fb_look_up(self, lookup: Lookup) -> dict[Key, Tensor]:
        return self._fb_internals.look_up(lookup)

    def _fb_starts(self, keys: Keys) -> np.ndarray:
        return self._fb_internals.eligible_starts(keys)

    def update_priority(self, index: Any, error: Any) -> None:
        """Sets priorities from one error for each row or sequence of `index`. Under Uniform it only checks them.

        Rows that have left the buffer are skipped. Where `index` names a row twice, the last error wins.
        """
        internals = self._fb_internals
        internals.use(internals.check_priority_update(index, error), True)

    def reset_max_priority(self) -> None:
        """Gives new rows the highest priority of the eligible starts now held, in place of the highest ever seen."""
        self._fb_internals.change(lambda ring: ring.set_highest_priority(ring.highest_held_priority()))

    def update(self, index: Any, values: Mapping[Any, Any]) -> None:
        """Overwrites the keys that `values` has, in the stored rows `index`.

        Rows that have left the buffer are skipped, as is a sequence's padding. Of duplicates, the last wins.
        """
        internals = self._fb_internals
        internals.use(internals.check_value_update(index, values), True)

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
        if "tasks" in vars(self):  # Up to version 3 they were an attribute.
            self.tasks = vars(self).pop("tasks")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        state = self.__getstate__()
        if isinstance(state, dict) and "_fb_pickled" in state:
            contents = state["_fb_pickled"]["contents"]
            memo[id(contents)] = contents  # They are a copy already.
        twin.__setstate__(copy.deepcopy(state, memo))
        return twin
