"""ShardedBuffer: ReplayBuffers in Ray actors, sampled as one."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_device, check_float, check_int
from ..core.files import as_path
from ..core.layout import CPU, Key, Layout, as_arrays, leaves_and_count, to_tensordict
from ..core.seeding import Stream, seeded_generator
from ..core.setting_property import Setting
from ..core.steps import MARKS, require_fields
from ..replay import argument_checks, joining
from ..replay.buffer import ReplayBuffer
from ..replay.device_transfer import to_device
from ..replay.protocol import RemoteBuffer
from ..replay.samplers import Prioritized, Uniform
from ..replay.units import Unit
from .cluster import actor_options
from .rate_limiter import RateLimiter
from .shard import MAX_RESTARTS, Status
from .shard_pool import ShardPool
from .sharded_saver import ShardedBufferSaver
from .wire import WireLeaves, from_wire, rows_by_shard, select_rows, to_wire

_RESTART_BITS = 48  # An index holds its shard's count of restarts above this many bits, and a joint index below.
_ERROR_KEY: Key = ()  # No row has this key, so the errors can be split among the shards as one more leaf.


class ShardedBuffer(RemoteBuffer):
    """A ReplayBuffer whose rows lie in `num_shards` Ray actors. Lane `e` is on shard `e % num_shards`.

    Each shard holds an even part of `capacity`. Draws and weights are those of one buffer with all their rows.
    A copy, such as a Ray task is given, shares the shards.

    Args:
        limiter: A `RateLimiter`.
        timeout: After this many seconds of waiting for a shard, a call raises. None waits for ever.
        ray_options: For each shard, such as `{"memory": 8e9}`. By default they are spread over the nodes.

    The other arguments are ReplayBuffer's. `memmap_dir` is a folder on each shard's node.
    """

    def __init__(
        self,
        capacity: int,
        *,
        num_shards: int,
        sampler: Uniform | Prioritized | None = None,
        unit: Unit | None = None,
        optimize_memory: bool = False,
        frame_axis: int | None = 0,
        memmap_dir: str | os.PathLike[str] | None = None,
        device: torch.device | str | None = None,
        seed: int | None = None,
        limiter: RateLimiter | None = None,
        timeout: float | None = 600,
        ray_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._num_shards = check_int("num_shards", num_shards)
        min_rows = unit._fb_min_rows if isinstance(unit, Unit) else 1
        self._capacity = check_int("capacity", capacity, self._num_shards * min_rows)
        if not isinstance(limiter, RateLimiter | None):
            raise TypeError(f"limiter must be a RateLimiter, not {limiter!r}")
        self._limiter = limiter
        self._device = check_device(device)
        self._rng = seeded_generator(seed, Stream.SHARDS)
        self._memmap_dir = memmap_dir
        self._seed = seed
        self._ray_options = ray_options

        options: dict[str, Any] = {
            "sampler": sampler,
            "unit": unit,
            "frame_axis": frame_axis,
            "optimize_memory": optimize_memory,
        }
        self._settings = ReplayBuffer(self._capacity, **options)._fb_internals.settings  # This checks the options.
        buffer_options = [options | self._shard_options(shard) for shard in range(self._num_shards)]
        timeout = None if timeout is None else check_float("timeout", timeout)
        self._fb_pool = ShardPool(buffer_options, limiter, actor_options(ray_options), timeout)
        self._owns_shards = True
        self._rows_without_lane = 0  # How many rows without an `env_id` have been added.

    def _shard_options(self, shard: int) -> dict[str, Any]:
        capacity = len(range(shard, self._capacity, self._num_shards))
        options: dict[str, Any] = {"capacity": capacity, "seed": int(self._rng.integers(2**62))}
        if self._memmap_dir is not None:
            options["memmap_dir"] = as_path("memmap_dir", self._memmap_dir).absolute() / f"shard-{shard}"
        return options

    capacity = Setting("_capacity", shared=True)
    num_shards = Setting("_num_shards", shared=True)
    sampler = Setting("_settings.sampler", shared=True)
    unit = Setting("_settings.unit", shared=True)
    optimize_memory = Setting("_settings.optimize_memory")
    frame_axis = Setting("_settings.frame_axis")
    memmap_dir = Setting("_memmap_dir")
    device = Setting(
        lambda self: self._device or CPU, assign=lambda self, device: setattr(self, "_device", check_device(device))
    )
    seed = Setting("_seed")
    limiter = Setting("_limiter")
    timeout = Setting("_fb_pool.timeout")
    ray_options = Setting("_ray_options")

    @property
    def losses(self) -> int:
        """How often a shard was found to have been lost."""
        return self._fb_pool.losses

    def sizes(self) -> list[int]:
        """How many rows each shard holds."""
        return [status.rows for status in self._fb_pool.current_statuses()]

    def __len__(self) -> int:
        return sum(self.sizes())

    # The limiter

    def _fb_count(self, adding: bool, count: int, wait: float | None) -> bool:
        """Counts added rows or sampled entries, as `Coordinator.count` does. Without a limiter it is always allowed."""
        return self._limiter is None or bool(self._fb_pool.call_coordinator("count", adding, count, wait))

    def _wait_for_limiter(self, adding: bool, count: int) -> None:
        if self._limiter is not None and not self._fb_count(adding, count, self._limiter.timeout):
            raise self._limiter._fb_timeout_error(adding)

    # Adding

    def _fb_fix_layout(self, propose: Callable[[], Layout]) -> Layout:
        """Returns the layout of all shards' rows. If they have none yet, it is the one that `propose` returns."""
        pool = self._fb_pool
        if pool.layout is None:
            layout = propose()
            require_fields("ShardedBuffer", layout, {"env_id": MARKS.fields["env_id"]})
            trial = ReplayBuffer(self.unit._fb_min_rows if self.unit else 1, unit=self.unit)
            trial.add(row_of_zeros(layout))  # Rows that a shard would refuse must not fix the layout.
            pool.layout = Layout.from_json(pool.call_coordinator("fix_layout", layout.to_json()))
        return pool.layout

    def add(self, steps: Mapping[Any, Any], error: Any = None) -> None:
        """Copies each row to its lane's shard. `error`, one for each row, sets priorities.

        Rows without `env_id` are spread evenly, unless a unit or `optimize_memory` needs them in order on one shard.
        """
        leaves, count = leaves_and_count(steps)
        if error is not None:
            error = argument_checks.check_errors(error, count).astype(np.float64)
            self.sampler._fb_priorities(error)
        if not count and not any(map(len, leaves.values())):
            return
        layout = self._fb_fix_layout(lambda: Layout.of(leaves, CPU).check(leaves, count).layout)
        rows = to_wire(layout.check(leaves, count).leaves())
        self._wait_for_limiter(True, count)

        lanes = rows["env_id"] if "env_id" in rows else self._made_up_lanes(count)
        if error is not None:
            rows[_ERROR_KEY] = error
        calls = {}
        for shard, part in rows_by_shard(rows, lanes, self._num_shards).items():
            errors = part.pop(_ERROR_KEY, None)
            calls[shard] = ("add", part, errors, self._fb_pool.highest_priority)
        self._fb_pool.call(calls)

    def _made_up_lanes(self, count: int) -> np.ndarray:
        first = self._rows_without_lane
        self._rows_without_lane += count
        if self.unit is not None or self._settings.optimize_memory:
            return np.zeros(count, np.int64)
        return np.arange(first, first + count)

    # Sampling

    def _total_priorities(self, batch_size: int) -> np.ndarray | None:
        """Each shard's sum of priorities, or None if the batch cannot be drawn."""
        totals = np.array([status.total_priority for status in self._fb_pool.current_statuses()], np.float64)
        return totals if totals.sum() > self.sampler._fb_rows_needed(batch_size) - 1 else None

    def can_sample(self, batch_size: int) -> bool:
        """Whether the rows allow `sample(batch_size)`. The limiter may still make it wait."""
        return self._total_priorities(check_int("batch_size", batch_size)) is not None

    def sample(self, batch_size: int) -> TensorDictBase:
        """Draws exactly `batch_size` entries from all shards. Each row's `index` also says which shard holds it."""
        return self._fb_to_batch(self._sample(batch_size))

    def sample_numpy(self, batch_size: int) -> dict[str, Any]:
        """Draws a sample as plain nested dicts of numpy arrays."""
        return as_arrays(self._sample(batch_size))

    def _fb_to_batch(self, leaves: dict[Key, Tensor]) -> TensorDictBase:
        return to_tensordict(to_device(leaves, self._device or CPU), leaves["index"].shape, self._device)

    def _sample(self, batch_size: int) -> dict[Key, Tensor]:
        batch_size = check_int("batch_size", batch_size)
        self._wait_for_limiter(False, batch_size)
        leaves = self._fb_draw(batch_size)
        if leaves is None:
            fullest = int(np.argmax([status.rows for status in self._fb_pool.statuses]))
            reason = self._fb_pool.call({fullest: ("why_not_sample",)})[fullest]
            raise ValueError(f"cannot sample batch_size={batch_size}. Of the fullest shard: {reason}")
        return leaves

    def _fb_draw(self, batch_size: int) -> dict[Key, Tensor] | None:
        """Draws a batch that the limiter has counted. If none can be drawn, it undoes that count and returns None."""
        while (totals := self._total_priorities(batch_size)) is not None:
            counts = self.sampler._fb_share_out(self._rng, batch_size, totals)
            parts = self._fb_pool.call({i: ("draw", count) for i, count in enumerate(counts.tolist()) if count})
            if all(parts.values()):
                return self._fb_join(parts)
        self._fb_count(False, -batch_size, None)
        return None

    def _fb_join(self, parts: dict[int, WireLeaves]) -> dict[Key, Tensor]:
        """One shuffled batch from the shards' samples, whose `weight` still holds each entry's priority."""
        statuses = self._fb_pool.statuses
        lowest_drawn = min(part["weight"].min() for part in parts.values())
        lowest = min(lowest_drawn, *(status.lowest_priority for status in statuses))
        samples = []
        for shard, part in parts.items():
            shape = part["index"].shape
            weights = self.sampler._fb_weights(part["weight"], lowest).repeat(math.prod(shape[1:])).reshape(shape)
            sample = from_wire(part | {"weight": weights})
            index = joining.joint_index(sample["index"], shard, self._num_shards)
            sample["index"] = index | statuses[shard].restarts << _RESTART_BITS
            samples.append(sample)
        batch = joining.concatenate(joining.pad_to_one_length(samples))
        order = torch.from_numpy(self._rng.permutation(len(batch["index"])))
        return {key: leaf.index_select(0, order) for key, leaf in batch.items()}

    # Updating

    def update_priority(self, index: Any, error: Any) -> None:
        """Sets priorities as `ReplayBuffer.update_priority` does. Rows that a shard has lost are skipped."""
        index = argument_checks.check_index(index, argument_checks.dimensions_under(self.unit))
        errors = argument_checks.check_errors(error, len(index))
        self.sampler._fb_priorities(errors)
        self._update_shards("update_priority", index, lambda entries: errors[entries])

    def update(self, index: Any, values: Mapping[Any, Any]) -> None:
        """Overwrites stored keys as `ReplayBuffer.update` does. Rows that a shard has lost are skipped."""
        index = argument_checks.check_index(index, argument_checks.dimensions_under(self.unit))
        leaves = to_wire(argument_checks.check_values(values, index.shape))
        self._update_shards("update", index, lambda entries: select_rows(leaves, entries))

    def _update_shards(self, method: str, index: np.ndarray, values_of: Callable[[np.ndarray], Any]) -> None:
        pool = self._fb_pool
        restarts = index >> _RESTART_BITS
        serials, shards = joining.split_index(index & ((1 << _RESTART_BITS) - 1), self._num_shards)

        def find_lost_and_unissued(statuses: list[Status]) -> tuple[np.ndarray, np.ndarray]:
            is_lost = restarts != np.array([status.restarts for status in statuses])[shards]
            is_unwritten = serials >= np.array([status.written for status in statuses])[shards]
            return is_lost, (restarts < 0) | (restarts >= MAX_RESTARTS) | (is_unwritten & ~is_lost)

        is_lost, is_unissued = find_lost_and_unissued(pool.statuses)
        if is_lost.any() or is_unissued.any():  # Another user may have drawn them after our statuses came.
            is_lost, is_unissued = find_lost_and_unissued(pool.current_statuses())
        if is_unissued.any():
            raise IndexError(f"index {index[is_unissued][0]} was never issued by this buffer; pass a sample's 'index'")
        calls = {
            shard: ("update", pool.statuses[shard].restarts, method, serials[entries], values_of(entries))
            for shard, entries in joining.entries_by_buffer(np.where(is_lost, -1, shards)).items()
        }
        pool.call(calls)

    def clear(self) -> None:
        """Forgets all rows and priorities. The limiter starts again from its warmup."""
        self._fb_pool.call_all("clear")
        self._fb_pool.call_coordinator("facts", added=0, sampled=0)

    # Reading by position

    def __getitem__(self, position: int | slice) -> TensorDictBase:
        """A copy of the rows at these positions. They go shard by shard, and in each oldest first."""
        count, parts = self._call_at_positions("rows_at", position)
        leaves = joining.concatenate([from_wire(part) for part in parts])
        rows = to_tensordict(to_device(leaves, self._device or CPU), (count,), self._device)
        return rows if isinstance(position, slice) else rows[0]

    def _fb_priorities_at(self, position: slice) -> np.ndarray:
        return np.concatenate(self._call_at_positions("priorities_at", position)[1])

    def _call_at_positions(self, method: str, position: int | slice) -> tuple[int, list[Any]]:
        """Calls a method of each shard with its own part of these positions. Returns their count, and the results."""
        starts = np.cumsum([0, *self.sizes()])
        positions = argument_checks.serials_at(position, 0, int(starts[-1]))
        step = int(positions[1] - positions[0]) if len(positions) > 1 else 1
        shards = np.searchsorted(starts, positions, "right") - 1
        calls = {}
        for shard in dict.fromkeys(shards.tolist()):
            own = positions[shards == shard] - starts[shard]
            calls[shard] = (method, range(own[0], own[-1] + step, step))
        return len(positions), list(self._fb_pool.call(calls).values())

    def _fb_saver(self) -> ShardedBufferSaver:
        return ShardedBufferSaver(self._fb_pool, self.sampler, self._rng)

    def close(self) -> None:
        """The buffer that started the shards ends them, whereas a copy only lets go of them."""
        self._fb_pool.close(end_shards=self._owns_shards)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _owns_shards=False, _rng=seeded_generator(None, Stream.SHARDS))

    def __repr__(self) -> str:
        unit = f", {self.unit}" if self.unit else ""
        rows = sum(status.rows for status in self._fb_pool.statuses)
        return f"ShardedBuffer({rows:,} of {self._capacity:,} rows in {self._num_shards} shards, {self.sampler}{unit})"


def row_of_zeros(layout: Layout) -> dict[Key, Tensor]:
    return {key: torch.zeros((1, *shape), dtype=dtype) for key, (dtype, shape) in layout.fields.items()}
