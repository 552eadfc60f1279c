"""Every sampler with every unit, storage and memory option, against the row-by-row reference."""

from itertools import cycle, islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support.grid import (
    HOSTS,
    SAMPLERS,
    STORAGES,
    UNITS,
    check,
    check_entries,
    fill,
    new_buffer,
    seen,
    seen_with_entries,
    sequences,
    without_entries,
)
from tests.support.streams import ragged, sizes, streams

pytestmark = [
    pytest.mark.usefixtures("small_frames_are_compressed"),
]


@pytest.mark.grid(2)
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("sampler", SAMPLERS)
@settings(max_examples=settings().max_examples // 25)
@given(ragged(lanes=(0, -1), least=20), sizes, st.integers(8, 30))
def test_every_sampler_unit_and_storage_agrees_with_the_reference(sampler, unit, storage, rows, cut, capacity):
    with new_buffer(storage, capacity, sampler=SAMPLERS[sampler], unit=UNITS[unit][0]) as buffer:
        held = fill(buffer, rows, cut)
        check(buffer, held, UNITS[unit][1](held))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("unit", UNITS)
@settings(max_examples=settings().max_examples // 25)
@given(ragged(lanes=(0, -1), least=20), sizes, st.integers(8, 30))
def test_text_and_ragged_leaves_agree_with_the_reference(unit, storage, rows, cut, capacity):
    """The samplers take turns, so that each meets each unit and each storage."""
    sampler = list(SAMPLERS.values())[(list(UNITS).index(unit) + [*HOSTS, "device"].index(storage)) % len(SAMPLERS)]
    with new_buffer(storage, capacity, sampler=sampler, unit=UNITS[unit][0]) as buffer:
        held = fill(buffer, rows, cut, observe=seen_with_entries)
        check(buffer, held, UNITS[unit][1](held), without_entries)


@pytest.mark.parametrize("unit", UNITS)
@settings(max_examples=settings().max_examples // 4)
@given(ragged(lanes=(0, -1, 7), least=20), sizes, st.integers(8, 30), st.integers(1, 5))
def test_the_queue_gives_each_start_once_as_it_becomes_eligible(unit, rows, cut, capacity, batch_size):
    buffer = fb.ReplayBuffer(capacity, sampler=fb.OnlineQueue(SAMPLERS["own"]), unit=UNITS[unit][0], seed=0)
    added, given = 0, set()
    for count in islice(cycle(cut), len(rows)):
        if added < len(rows):
            fill(buffer, rows[added : added + count], [count])
            added += count
        held = rows[:added][-capacity:]
        if starts := UNITS[unit][1](held):
            waiting = sorted({after[0]["action"] for _, after in starts} - given)[:batch_size]
            drawn = check_entries(batch := buffer.sample(batch_size), buffer.unit, held, starts)
            weights = batch["weight"].reshape(batch_size, -1)[:, 0].tolist()
            assert (drawn[: len(waiting)], weights) == (
                waiting,
                [1] * len(waiting) + [0.5] * (batch_size - len(waiting)),
            )
            given.update(waiting)


@pytest.mark.parametrize("unit", UNITS)
@settings(max_examples=settings().max_examples // 8)
@given(ragged(lanes=(0, -1), least=20), sizes, st.integers(8, 30), st.sampled_from(HOSTS), st.integers(1, 7))
def test_an_epoch_gives_each_eligible_start_once(unit, rows, cut, capacity, storage, batch_size):
    with new_buffer(storage, capacity, unit=UNITS[unit][0]) as buffer:
        held = fill(buffer, rows, cut)
        if starts := UNITS[unit][1](held):
            batches = fb.Epochs(buffer, batch_size, seed=0)
            drawn = [start for batch in batches for start in check_entries(batch, buffer.unit, held, starts)]
            assert sorted(drawn) == sorted({after[0]["action"] for _, after in starts})


@pytest.mark.parametrize("unit", UNITS)
@settings(max_examples=settings().max_examples // 8)
@given(ragged(lanes=(0, -1), least=20), sizes, st.sampled_from(list(SAMPLERS)), st.sampled_from(HOSTS))
def test_a_mixer_gives_the_entries_of_each_buffer(unit, rows, cut, sampler, storage):
    with (
        new_buffer(storage, 19, unit=UNITS[unit][0], sampler=SAMPLERS[sampler]) as first,
        new_buffer("ram-compressed", 11, unit=UNITS[unit][0]) as second,
    ):
        mixer, helds = fb.Mixer([first, second], [1, 1]), [fill(first, rows, cut), fill(second, rows[:15], cut)]
        batches = [mixer.sample(2) for _ in range(4) if mixer.can_sample(2)]
        for batch in [*batches, *(fb.Epochs(mixer, 8) if batches else [])]:
            for source in batch["source"].unique().tolist():
                own = batch[batch["source"].reshape(len(batch), -1)[:, 0] == source].exclude("source")
                own["index"] = mixer.read(own["index"], ["action"])["action"]
                check_entries(own, first.unit, helds[source], UNITS[unit][1](helds[source]))


@settings(max_examples=settings().max_examples * 3)
@given(streams(), sizes, st.integers(5, 45), st.sampled_from(list(SAMPLERS)), st.data())
def test_every_setting_of_sequences_agrees_with_the_reference(stream, cut, capacity, sampler, data):
    numbers = {"length": st.integers(1, 5), "burn_in": st.integers(0, 3), "stride": st.integers(1, 3)}
    options = data.draw(st.fixed_dictionaries(numbers | {"pad": st.booleans(), "prioritize_ends": st.booleans()}))
    options["cross_episodes"] = not options["prioritize_ends"] and data.draw(st.booleans())
    if options["pad"] and options["prioritize_ends"]:
        capacity = 45  # Late starts leave with the window that they were moved to, which the reference forgets.
    unit, starts = sequences(**options)
    buffer = fb.ReplayBuffer(capacity, sampler=SAMPLERS[sampler], unit=unit, seed=0)
    held = fill(buffer, stream[0], cut, stream[1])
    check(buffer, held, starts(held))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
@settings(max_examples=settings().max_examples // 8)
@given(ragged(lanes=(0, -1), least=20), sizes, st.integers(1, 15))
def test_a_buffer_agrees_with_the_reference_after_a_clear_and_an_update(sampler, storage, rows, cut, cleared):
    unit, starts = UNITS["crossing"]
    with new_buffer(storage, 12, sampler=SAMPLERS[sampler], unit=unit) as buffer:
        fill(buffer, rows[:cleared], cut)
        buffer.clear()
        assert not buffer.can_sample(1)
        held = fill(buffer, rows[cleared:], cut)
        changed = np.array([len(rows) - 1, 0, len(rows) - 3, len(rows) - 1])
        buffer.update(changed, {"next_obs": seen(torch.tensor([-1.0, -2, -3, -4]))})
        held = [*held[:-3], held[-3] | {"next_obs": -3.0}, held[-2], held[-1] | {"next_obs": -4.0}]
        check(buffer, held, starts(held))
