"""ShardedBuffer: ReplayBuffers in Ray actors, sampled as one."""

import hashlib
import os
import pickle
import secrets
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_device, check_float, check_int
from ..core.files import as_path
from ..core.layout import Layout
from ..core.leaves import CPU, Key, RaggedField, as_array, to_tensordict, with_batch_size
from ..core.ragged import empty_entries
from ..core.rows import Rows
from ..core.seeding import Stream, seeded_generator
from ..core.settings import KeptSetting
from ..core.spec import UNKNOWN, Spec
from ..core.steps import MARKS, require_fields
from ..replay import argument_checks, feeding, joining
from ..replay.base import Keys, Lookup, to_device
from ..replay.buffer import ReplayBuffer
from ..replay.intake import batch_leaves
from ..replay.joining import Sample, Update
from ..replay.protocol import RemoteBuffer
from ..replay.samplers import HOOKS, Sampler, priorities_for
from ..replay.units import Unit
from ..storage.pool_choice import Compress, FrameOptions
from ..storage.table import NewTable
from . import shard_draws
from .cluster import actor_options
from .parcels import open_parcel, parcel_of_rows, rows_by_shard, to_wire
from .rate_limiter import RateLimiter
from .shard import FirstPriority
from .shard_pool import ShardPool, index_of, locate
from .sharded_saver import ShardedBufferSaver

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
        sampler: Sampler | None = None,
        unit: Unit | None = None,
        optimize_memory: bool = False,
        compress: Compress = False,
        frame_axis: int | None = 0,
        memmap_dir: str | os.PathLike[str] | None = None,
        table: NewTable | None = None,
        device: torch.device | str | None = None,
        seed: int | None = None,
        limiter: RateLimiter | None = None,
        timeout: float | None = 600,
        ray_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._num_shards = check_int("num_shards", num_shards)
        min_rows = unit.start_rule.least_rows if isinstance(unit, Unit) else 1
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
            "compress": compress,
            "table": table,
        }
        self._settings = ReplayBuffer(self._capacity, **options)._fb_internals.settings  # This checks the options.
        if table is not None and memmap_dir is not None:
            raise ValueError("memmap_dir chooses one of our own tables, so it does not go with table; drop one")
        if sampler is not None and sampler.share_out is None:  # It draws here, among the starts of all shards.
            if type(sampler).choose is not Sampler.choose or sampler.keeps or any(getattr(sampler, h) for h in HOOKS):
                raise ValueError(
                    f"{sampler} runs in each shard, where it cannot see all starts; give it, or its fallback, a method "
                    "share_out that says how many entries each shard chooses, or use Uniform or Prioritized"
                )
            options["sampler"] = None
        buffer_options = [options | self._shard_options(shard) for shard in range(self._num_shards)]
        timeout = None if timeout is None else check_float("timeout", timeout)
        self._fb_pool = ShardPool(buffer_options, limiter, actor_options(ray_options), timeout)
        self._fb_spec = UNKNOWN
        self._owns_shards = True
        self._rows_without_lane = 0  # How many rows without an `env_id` have been added.
        self._unanswered_adds: dict[bytes, tuple[int, np.ndarray]] = {}  # By their rows' digest, the token and lanes.

    def _shard_options(self, shard: int) -> dict[str, Any]:
        capacity = len(range(shard, self._capacity, self._num_shards))
        options: dict[str, Any] = {"capacity": capacity, "seed": int(self._rng.integers(2**62))}
        if self._memmap_dir is not None:
            options["memmap_dir"] = as_path("memmap_dir", self._memmap_dir).absolute() / f"shard-{shard}"
        return options

    capacity = KeptSetting("_capacity")
    num_shards = KeptSetting("_num_shards")
    sampler = KeptSetting("_settings.sampler")
    unit = KeptSetting("_settings.unit")
    optimize_memory = KeptSetting("_settings.optimize_memory")
    compress = KeptSetting("_settings.compress")
    frame_axis = KeptSetting("_settings.frame_axis")
    memmap_dir = KeptSetting("_memmap_dir")
    table = KeptSetting("_settings.table")
    device = KeptSetting(
        lambda self: self._device or CPU, lambda self, device: setattr(self, "_device", check_device(device))
    )
    seed = KeptSetting("_seed")
    limiter = KeptSetting("_limiter")
    timeout = KeptSetting("_fb_pool.timeout")
    ray_options = KeptSetting("_ray_options")

    @property
    def _fb_frames(self) -> FrameOptions:
        return self._settings.frames

    @property
    def losses(self) -> int:
        """How often a shard was found to have been lost."""
        return self._fb_pool.losses

    def sizes(self) -> list[int]:
        """How many rows each shard holds."""
        return [status.rows for status in self._fb_pool.current_statuses()]

    @property
    def nbytes(self) -> int:
        """The bytes that the rows of all shards take now."""
        return sum(self._fb_pool.call_all("nbytes"))

    def accept(self, spec: Spec) -> dict[int, int]:
        """Tells the buffer what stream it will be fed, as `ReplayBuffer.accept` does."""
        self._fb_spec, changes = feeding.accept(self, self._fb_spec, self.unit, spec)
        return changes

    @property
    def spec(self) -> Spec:
        """The spec of the rows that it was fed."""
        return self._fb_spec

    @property
    def sample_spec(self) -> Spec:
        """The spec of its samples."""
        return feeding.sample_spec(self._fb_spec, self.unit)

    def _fb_set_tasks(self, tasks: Mapping[int, str]) -> None:
        self._fb_spec = feeding.with_tasks(self._fb_spec, tasks)

    tasks = RemoteBuffer.tasks.setter(_fb_set_tasks)  # type: ignore[attr-defined]

    @property
    def _fb_unit(self) -> Unit | None:
        return self._settings.unit

    @property
    def _fb_device(self) -> torch.device | None:
        return self._device

    def _fb_held(self) -> list[range]:
        return [range(status.written - status.rows, status.written) for status in self._fb_pool.current_statuses()]

    def _fb_index(self, serials: Any, buffer: int) -> Any:
        return index_of(self._fb_pool, buffer, serials)

    def _fb_locate(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows that a shard has lost are skipped."""
        serials, shards, is_lost = locate(self._fb_pool, index)
        return serials, np.where(is_lost, -1, shards)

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
            trial = ReplayBuffer(self.unit.start_rule.least_rows if self.unit else 1, unit=self.unit)
            trial.add(row_of_zeros(layout))  # Rows that a shard would refuse must not fix the layout.
            pool.layout = Layout.from_json(pool.call_coordinator("fix_layout", layout.to_json()))
        return pool.layout

    def add(self, steps: Mapping[Any, Any] | Rows, error: Any = None) -> Tensor:
        """Copies each row to its lane's shard, and returns their index. `error`, one for each row, sets priorities.

        Rows without `env_id` are spread evenly, unless a unit or shared frames need them in order on one shard.
        After a TimeoutError the rows may still go in. A retry with the same rows waits for that, and adds none twice.
        """
        leaves, count = batch_leaves(steps, self._fb_added_layout())
        if error is not None:
            error = argument_checks.check_errors(error, count).astype(np.float64)
            priorities_for(self.sampler, error)
        if not count and not any(map(len, leaves.values())):
            return torch.empty(0, dtype=torch.int64)
        layout = self._fb_fix_layout(lambda: Layout.of(leaves, CPU).check(leaves, count).layout)
        rows = to_wire(layout.check(leaves, count).leaves())
        if self._unanswered_adds and (retried := self._unanswered_adds.pop(_digest_of(rows), None)):
            token, lanes = retried
        else:
            self._wait_for_limiter(True, count)
            token, lanes = (
                secrets.randbits(63),
                rows["env_id"].copy() if "env_id" in rows else self._made_up_lanes(count),
            )
            self._rows_without_lane += 0 if "env_id" in rows else count
        calls, sent = {}, rows | ({} if error is None else {_ERROR_KEY: error})
        for shard, part in rows_by_shard(sent, lanes, self._num_shards).items():
            errors = part.pop(_ERROR_KEY, None)
            calls[shard] = ("add", parcel_of_rows(part, self._settings.frames), errors, self._fb_pool.highest_priority)
        index = np.empty(count, np.int64)
        try:
            answers = self._fb_pool.receive(self._fb_pool.send(calls, token))
        except TimeoutError:
            self._unanswered_adds[_digest_of(rows)] = token, lanes
            raise
        for shard, serials in answers.items():
            index[lanes % self._num_shards == shard] = index_of(self._fb_pool, shard, np.array(serials))
        return torch.from_numpy(index)

    def add_rows(self, rows: Rows) -> Tensor:
        """Adds Rows, as stages do."""
        return ShardedBuffer.add(self, rows)

    def _fb_added_layout(self) -> Layout | None:
        return self._fb_pool.layout

    def _fb_has_room_for(self, leaves: Mapping[Any, Any], count: int) -> bool:
        lanes = as_array("env_id", leaves["env_id"]) if "env_id" in leaves else self._made_up_lanes(count)
        shards = self._num_shards
        wanted = np.bincount(lanes % shards, minlength=shards) + self.sizes()
        return all(rows <= len(range(shard, self._capacity, shards)) for shard, rows in enumerate(wanted))

    def _made_up_lanes(self, count: int) -> np.ndarray:
        first = self._rows_without_lane
        if self.unit is not None or self._settings.optimize_memory or self._settings.compress:
            return np.zeros(count, np.int64)
        return np.arange(first, first + count)

    # Sampling

    def _total_priorities(self, batch_size: int) -> np.ndarray | None:
        """Each shard's sum of priorities, or None if the batch cannot be drawn."""
        totals = np.array([status.total_priority for status in self._fb_pool.current_statuses()], np.float64)
        return totals if totals.sum() > (batch_size - 1 if self.sampler.distinct else 0) else None

    def can_sample(self, batch_size: int | tuple[int, int]) -> bool:
        """Whether the rows allow `sample(batch_size)`. The limiter may still make it wait."""
        return self._total_priorities(argument_checks.check_batch_shape(batch_size)[-1]) is not None

    def _fb_draw_batch(self, batch_size: int, keys: Keys) -> Sample:
        self._wait_for_limiter(False, batch_size)
        leaves = self._fb_draw(batch_size, keys)
        if leaves is None:
            fullest = int(np.argmax([status.rows for status in self._fb_pool.statuses]))
            reason = self._fb_pool.call({fullest: ("why_not_sample",)})[fullest]
            raise ValueError(f"cannot sample batch_size={batch_size}. Of the fullest shard: {reason}")
        return leaves

    def _fb_draw(self, batch_size: int, keys: Keys = None) -> Sample | None:
        """Draws a batch that the limiter has counted. If none is drawn, it undoes that count, and returns None."""
        draw = shard_draws.draw_positions if self.sampler.share_out is None else shard_draws.draw_in_shards
        leaves = None
        try:
            while leaves is None and (totals := self._total_priorities(batch_size)) is not None:
                leaves = draw(self._fb_pool, self._settings, self._rng, batch_size, keys, totals)
        except (ValueError, TypeError, IndexError):  # Such as for an unknown key.
            self._fb_count(False, -batch_size, None)
            raise
        if leaves is None:
            self._fb_count(False, -batch_size, None)
        return leaves

    # Updating

    def _fb_update_all(self, method: str, updates: dict[int, Update]) -> None:
        pool, calls = self._fb_pool, {}
        for shard, (serials, values) in updates.items():
            if method == "update_priority":
                priorities_for(self.sampler, values)  # No shard may take its part unless all will.
            sent = to_wire(values) if method == "update" else values
            calls[shard] = "update", pool.statuses[shard].restarts, method, serials, sent
        pool.call(calls)

    def reset_max_priority(self) -> None:
        """Gives new rows the highest priority of the eligible starts that any shard now holds."""
        pool = self._fb_pool
        highest = max(pool.call_all("highest_held_priority"))
        pool.call_all("raise_highest_priority", FirstPriority(pool.highest_priority.resets + 1, highest))

    def clear(self) -> None:
        """Forgets all rows and priorities. The limiter starts again from its warmup."""
        self._fb_pool.call_all("clear")
        self._fb_pool.call_coordinator("facts", added=0, sampled=0)

    # Reading by index and by position

    def _fb_look_up(self, lookup: Lookup) -> Sample:
        pool, state = self._fb_pool, shard_draws.state_for_shards(self._settings)
        serials, shards = self._fb_locate(lookup.index)
        if (shards < 0).any() and lookup.what != "entries":
            raise IndexError(f"index {lookup.index[shards < 0][0]} has left the buffer, since its shard was lost")

        def ask(parts: dict[int, Lookup]) -> Sample:
            calls = {shard: ("look_up", pool.statuses[shard].restarts, part, state) for shard, part in parts.items()}
            answers = {shard: open_parcel(parcel) for shard, parcel in pool.call(calls).items()}
            found = [part | {"index": index_of(pool, shard, part["index"])} for shard, part in answers.items() if part]
            return joining.concatenate(joining.pad_to_one_length(found))

        return joining.look_up(lookup, serials, shards, ask)

    def _fb_starts(self, keys: Keys) -> np.ndarray:
        return self._fb_index_of_all(self._fb_pool.call_all("eligible_starts", keys))

    def __getitem__(self, position: int | slice | Tensor) -> TensorDictBase:
        """A copy of the rows at these positions. They go shard by shard, and in each oldest first."""
        leaves, shape = self._fb_look_up_positions("rows", position)
        del leaves["index"]
        return to_tensordict(to_device(with_batch_size(leaves, shape), self._device or CPU), shape, self._device)

    def _fb_priorities_at(self, position: slice) -> np.ndarray:
        return self._fb_look_up_positions("priorities", position)[0]["priority"].numpy()

    def _fb_look_up_positions(self, what: Any, position: Any) -> tuple[Sample, tuple[int, ...]]:
        """The answer for the rows at these positions, and their batch size."""
        pool, statuses = self._fb_pool, self._fb_pool.current_statuses()
        starts = np.cumsum([0, *(status.rows for status in statuses)])
        positions = argument_checks.serials_at(position, 0, int(starts[-1]))
        shards = np.searchsorted(starts, positions.ravel(), "right") - 1

        def ask(parts: dict[int, Lookup]) -> Sample:
            calls = {shard: ("look_up_positions", part) for shard, part in parts.items()}
            return joining.concatenate([open_parcel(parcel) for parcel in pool.call(calls).values()])

        lookup = Lookup(what, positions.ravel(), positions.ravel())
        return joining.look_up(lookup, positions.ravel() - starts[shards], shards, ask), positions.shape

    def _fb_saver(self) -> ShardedBufferSaver:
        return ShardedBufferSaver(self, self._fb_pool, self._settings, self._rng)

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


def _digest_of(rows: Mapping[Key, Any]) -> bytes:
    return hashlib.sha256(pickle.dumps(rows)).digest()


def row_of_zeros(layout: Layout) -> dict[Key, Tensor]:
    """Its ragged entries are empty."""
    return {
        key: empty_entries(field.kind, (1, *field.shape))
        if isinstance(field, RaggedField)
        else torch.zeros((1, *field.shape), dtype=field.dtype)
        for key, field in layout.fields.items()
    }
