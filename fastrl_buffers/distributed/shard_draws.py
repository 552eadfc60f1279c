"""Draws one batch from all shards. Each function returns None if a shard has too few rows by the time it is asked."""

import numpy as np
import torch

from ..core.leaves import take_rows
from ..replay import joining
from ..replay.argument_checks import as_integers
from ..replay.base import Keys
from ..replay.joining import Sample
from ..replay.ring import RingSettings
from ..replay.samplers import Prioritized
from ..replay.samplers import draw_positions as positions_from
from .parcels import open_parcel
from .shard_pool import ShardPool, index_of


def state_for_shards(settings: RingSettings) -> dict[str, dict[str, object]]:
    """The settings that users anneal. Without `share_out`, a sampler draws here, and its shards are Uniform."""
    unit = {} if settings.unit is None else settings.unit._fb_get_state()
    return {"sampler": {}, "unit": unit} if settings.sampler.share_out is None else settings.get_state()


def draw_in_shards(
    pool: ShardPool, settings: RingSettings, rng: np.random.Generator, count: int, keys: Keys, totals: np.ndarray
) -> Sample | None:
    """Each shard draws its share, by its sum of priorities in `totals`. The batch is shuffled."""
    sampler, state = settings.sampler, state_for_shards(settings)
    assert sampler.share_out is not None
    shares = as_integers("the result of share_out", sampler.share_out(count, totals, rng))
    if shares.shape != totals.shape or shares.sum() != count or (shares < 0).any() or shares[totals == 0].any():
        raise ValueError(f"share_out must share {count} entries among shards with the totals {totals}, not {shares}")
    parts = pool.call({shard: ("draw", share, keys, state) for shard, share in enumerate(shares.tolist()) if share})
    if not all(parts.values()):
        return None
    samples = [open_parcel(parcel) for parcel, _ in parts.values()]
    if isinstance(sampler, Prioritized):  # Each shard has weighed its entries against its own alone.
        lowest_drawn = min(priorities.min() for _, priorities in parts.values())
        lowest = min(lowest_drawn, *(status.lowest_priority for status in pool.statuses))
        for sample, (_, priorities) in zip(samples, parts.values()):
            _set_weights(sample, ((lowest / priorities) ** sampler.beta).astype(np.float32))
    for shard, sample in zip(parts, samples):
        sample["index"] = index_of(pool, shard, sample["index"])
    order = torch.from_numpy(rng.permutation(count))
    return {
        key: take_rows(leaf, order) for key, leaf in joining.concatenate(joining.pad_to_one_length(samples)).items()
    }


def draw_positions(
    pool: ShardPool, settings: RingSettings, rng: np.random.Generator, count: int, keys: Keys, totals: np.ndarray
) -> Sample | None:
    """The sampler draws among the starts of all shards. From the newest position back, the shards take turns."""
    sizes = totals.astype(np.int64)
    positions, weights = positions_from(settings.sampler, count, int(sizes.sum()), rng)
    shards, ages = _take_turns(sizes.sum() - 1 - positions, sizes)
    places, state = joining.entries_by_buffer(shards), state_for_shards(settings)
    parts = pool.call({shard: ("read_by_age", ages[own], keys, state) for shard, own in places.items()})
    if not all(parts.values()):
        return None
    samples = [open_parcel(parcel) for parcel in parts.values()]
    for shard, sample in zip(parts, samples):
        sample["index"] = index_of(pool, shard, sample["index"])
    batch = joining.in_order(joining.pad_to_one_length(samples), places.values())
    _set_weights(batch, weights)
    return batch


def _take_turns(ages: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each age among all starts, where 0 is the newest, the shard and the age among its `sizes[shard]` starts.

    The ages fall into bands: in the first all shards take turns, in the next all but the smallest, and so on.
    """
    largest_first = np.argsort(-sizes, kind="stable")
    own_age_at_band = np.append(0, np.sort(sizes))
    shards_in_band = np.arange(len(sizes), 0, -1)
    age_at_band = np.append(0, np.cumsum(np.diff(own_age_at_band) * shards_in_band))
    band = np.searchsorted(age_at_band, ages, "right") - 1
    rounds, turn = np.divmod(ages - age_at_band[band], shards_in_band[band])
    return largest_first[turn], own_age_at_band[band] + rounds


def _set_weights(sample: Sample, weights: np.ndarray) -> None:
    """Gives each entry its weight, at every step if it is a sequence."""
    shape = sample["index"].shape
    sample["weight"] = torch.from_numpy(weights.repeat(shape[1:].numel()).reshape(shape))
