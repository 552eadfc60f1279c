"""ShardedBuffer: ReplayBuffers in Ray actors, sampled as one."""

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
from ..core.settings import Setting
from ..core.steps import MARKS, require_fields
from ..replay import indices
from ..replay.buffer import RemoteBuffer, ReplayBuffer
from ..replay.device_transfer import deliver
from ..replay.samplers import Prioritized, Uniform
from ..replay.units import Unit
from ..storage.windows import of_one_length
from .cluster import chosen, deal, from_wire, placing, to_wire
from .rate_limiter import RateLimiter
from .shard import LIVES
from .shard_pool import ShardedBufferSaver, ShardPool

_LIFE = 48  # An index is `life << _LIFE | serial * num_shards + shard`.
_ERROR: Key = ()  # No row has this key, under which errors are dealt with their rows.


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
        self._count = count = check_int("num_shards", num_shards)
        self._capacity = check_int("capacity", capacity, count * (unit._least if isinstance(unit, Unit) else 1))
        if not isinstance(limiter, RateLimiter | None):
            raise TypeError(f"limiter must be a RateLimiter, not {limiter!r}")
        self._limiter, self._device, self._rng = limiter, check_device(device), seeded_generator(seed, Stream.SHARDS)
        options: dict[str, Any] = {"sampler": sampler, "unit": unit, "frame_axis": frame_axis}
        options["optimize_memory"] = optimize_memory
        self._settings = ReplayBuffer(self._capacity, **options)._settings
        each = [
            options | {"capacity": len(range(i, self._capacity, count)), "seed": int(self._rng.integers(2**62))}
            for i in range(count)
        ]
        for i, own in enumerate(each if memmap_dir is not None else ()):
            own["memmap_dir"] = as_path("memmap_dir", memmap_dir).absolute() / f"shard-{i}"
        self._memmap_dir, self._seed, self._ray_options = memmap_dir, seed, ray_options
        timeout = None if timeout is None else check_float("timeout", timeout)
        self._fleet, self._owned, self._dealt = ShardPool(each, limiter, placing(ray_options), timeout), True, 0

    capacity = Setting("_capacity", shared=True)
    num_shards = Setting("_count", shared=True)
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
    timeout = Setting("_fleet._timeout")
    ray_options = Setting("_ray_options")
    losses = property(lambda self: self._fleet.losses, doc="How often a shard was found to have been lost.")

    def sizes(self) -> list[int]:
        """The rows that each shard holds."""
        return [status.rows for status in self._fleet.survey()]

    def __len__(self) -> int:
        return sum(self.sizes())

    def _fixed(self, given: Callable[[], Layout]) -> Layout:
        """The layout of all shards. If there is none yet, it is the one given, once a buffer here has taken that."""
        if self._fleet.layout is None:
            layout, unit = given(), self.unit
            require_fields("ShardedBuffer", layout, {"env_id": MARKS.fields["env_id"]})
            ReplayBuffer(unit._least if unit else 1, unit=unit).add(one_row(layout))
            self._fleet.layout = Layout.from_json(self._fleet.coordinate("fix", layout.to_json()))
        return self._fleet.layout

    def _admits(self, adding: bool, count: int, wait: float | None) -> bool:
        return self._limiter is None or bool(self._fleet.coordinate("count", adding, count, wait))

    def _await(self, adding: bool, count: int) -> None:
        if self._limiter is not None and not self._admits(adding, count, self._limiter._timeout):
            raise self._limiter._timed_out(adding)

    def add(self, steps: Mapping[Any, Any], error: Any = None) -> None:
        """As a ReplayBuffer's. Rows without `env_id` are dealt out evenly, unless their order is needed."""
        leaves, count = leaves_and_count(steps)
        if error is not None:
            self.sampler._priorities(error := indices.errors(error, count))
        if not count and not any(map(len, leaves.values())):
            return
        layout = self._fixed(lambda: Layout.of(leaves, CPU).check(leaves, count).layout)
        wire = to_wire(layout.check(leaves, count).leaves())
        self._await(True, count)
        if (lanes := wire.get("env_id")) is None:
            ordered = self.unit is not None or self._settings.optimize_memory
            lanes, self._dealt = (self._dealt + np.arange(count)) * (not ordered), self._dealt + count
        parts = deal(wire if error is None else wire | {_ERROR: error}, lanes, self._count)
        errors = {i: part.pop(_ERROR, None) for i, part in parts.items()}
        self._fleet.ask({i: ("add", part, errors[i], self._fleet.highest) for i, part in parts.items()})

    def _shares(self, batch_size: int) -> np.ndarray | None:
        """Each shard's sum of priorities, if the batch can be drawn."""
        masses = np.array([status.mass for status in self._fleet.survey()], np.float64)
        return masses if masses.sum() > self.sampler._rows_needed(batch_size) - 1 else None

    def can_sample(self, batch_size: int) -> bool:
        """Whether the rows allow `sample(batch_size)`. The limiter may still make it wait."""
        return self._shares(check_int("batch_size", batch_size)) is not None

    def sample(self, batch_size: int) -> TensorDictBase:
        """As a ReplayBuffer's, with an `index` that finds its shard."""
        return self._delivered(self._sample(batch_size))

    def sample_numpy(self, batch_size: int) -> dict[str, Any]:
        """A sample as plain nested dicts of numpy arrays."""
        return as_arrays(self._sample(batch_size))

    def _delivered(self, leaves: dict[Key, Tensor]) -> TensorDictBase:
        return to_tensordict(deliver(leaves, self._device or CPU), leaves["index"].shape, self._device)

    def _sample(self, batch_size: int) -> dict[Key, Tensor]:
        self._await(False, batch_size := check_int("batch_size", batch_size))
        if (leaves := self._draw(batch_size)) is None:
            fullest = int(np.argmax([status.rows for status in self._fleet.statuses]))
            reason = self._fleet.ask({fullest: ("obstacle",)})[fullest]
            raise ValueError(f"cannot sample batch_size={batch_size}. Of the fullest shard: {reason}")
        return leaves

    def _draw(self, batch_size: int) -> dict[Key, Tensor] | None:
        """A batch that the limiter has counted. If there is none, that is taken back."""
        while (masses := self._shares(batch_size)) is not None:
            if isinstance(self.sampler, Uniform) and not self.sampler.replacement:
                counts = self._rng.multivariate_hypergeometric(masses.astype(np.int64), batch_size)
            else:
                counts = np.bincount(self._rng.choice(self._count, batch_size, p=masses / masses.sum()))
            parts = self._fleet.ask({i: ("draw", count) for i, count in enumerate(counts.tolist()) if count})
            if all(parts.values()):
                return self._joined(parts)
        self._admits(False, -batch_size, None)
        return None

    def _joined(self, parts: dict[int, dict[Key, Any]]) -> dict[Key, Tensor]:
        statuses, sampler, samples = self._fleet.statuses, self.sampler, []
        lowest = min(*(status.lowest for status in statuses), *(part["weight"].min() for part in parts.values()))
        for i, part in parts.items():
            index, weight = part["index"] * self._count + i | statuses[i].life << _LIFE, part["weight"]
            if isinstance(sampler, Prioritized):
                weight = ((lowest / weight) ** sampler.beta).astype(np.float32).repeat(index[0].size)
            samples.append(from_wire(part | {"index": index, "weight": weight.reshape(index.shape)}))
        samples = of_one_length(samples)
        order = torch.from_numpy(self._rng.permutation(sum(len(sample["index"]) for sample in samples)))
        return {key: torch.cat([sample[key] for sample in samples]).index_select(0, order) for key in samples[0]}

    def _route(self, method: str, index: np.ndarray, values: Callable[[np.ndarray], Any]) -> None:
        """Sends each shard its part of an update, but for the rows that it has lost."""
        lives, (serials, homes) = index >> _LIFE, np.divmod(index & (1 << _LIFE) - 1, self._count)
        for survey in (lambda: self._fleet.statuses, self._fleet.survey):  # Another user may have drawn them.
            life, written = np.array([(status.life, status.written) for status in survey()]).T
            wrong = (lives < 0) | (lives >= LIVES) | ((lives == life[homes]) & (serials >= written[homes]))
            if not wrong.any() and (lives == life[homes]).all():
                break
        if wrong.any():
            raise IndexError(f"index {index[wrong][0]} was never issued by this buffer; pass a sample's 'index'")
        owners = np.where(lives == life[homes], homes, -1)
        owners = owners if owners.ndim == 1 else owners.max(1, initial=-1)
        places = {i: owners == i for i in np.unique(owners).tolist() if i >= 0}
        self._fleet.ask({i: ("update", life[i], method, serials[at], values(at)) for i, at in places.items()})

    def update_priority(self, index: Any, error: Any) -> None:
        """As a ReplayBuffer's."""
        given = indices.for_unit(index, self.unit)
        self.sampler._priorities(errors := indices.errors(error, len(given)))
        self._route("update_priority", given, errors.__getitem__)

    def update(self, index: Any, values: Mapping[Any, Any]) -> None:
        """As a ReplayBuffer's."""
        given = indices.for_unit(index, self.unit)
        wire = to_wire(indices.values_for(values, given.shape))
        self._route("update", given, lambda at: chosen(wire, at))

    def clear(self) -> None:
        """As a ReplayBuffer's. The limiter starts again from its warmup."""
        self._fleet.ask_all("clear")
        self._fleet.coordinate("facts", added=0, sampled=0)

    def __getitem__(self, position: int | slice) -> TensorDictBase:
        """A copy of the rows at these positions. They go shard by shard, and in each oldest first."""
        count, answers = self._at_positions("read", position)
        parts = [*map(from_wire, answers)]
        leaves = {key: torch.cat([part[key] for part in parts]) for key in (parts[0] if parts else ())}
        rows = to_tensordict(deliver(leaves, self._device or CPU), (count,), self._device)
        return rows if isinstance(position, slice) else rows[0]

    def _priorities_at(self, position: slice) -> np.ndarray:
        return np.concatenate(self._at_positions("priorities", position)[1])

    def _at_positions(self, method: str, position: int | slice) -> tuple[int, list[Any]]:
        """How many positions these are, and what that method of each shard gives for its own."""
        starts = np.cumsum([0, *self.sizes()])
        positions = indices.positions(position, 0, int(starts[-1]))
        homes = np.searchsorted(starts, positions, "right") - 1
        calls = {i: (method, positions[homes == i] - starts[i]) for i in dict.fromkeys(homes.tolist())}
        return len(positions), list(self._fleet.ask(calls).values())

    def _keeper(self) -> ShardedBufferSaver:
        return ShardedBufferSaver(self._fleet, self.sampler, self._rng)

    def close(self) -> None:
        """The buffer that started the shards ends them; a copy only lets go."""
        self._fleet.close(self._owned)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _owned=False, _rng=seeded_generator(None, Stream.SHARDS))

    def __repr__(self) -> str:
        unit, rows = f", {self.unit}" if self.unit else "", sum(status.rows for status in self._fleet.statuses)
        return f"ShardedBuffer({rows:,} of {self._capacity:,} rows in {self._count} shards, {self.sampler}{unit})"


def one_row(layout: Layout) -> dict[Key, Tensor]:
    return {key: torch.zeros((1, *shape), dtype=dtype) for key, (dtype, shape) in layout.fields.items()}
