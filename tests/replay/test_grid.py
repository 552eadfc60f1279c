"""Every sampler with every unit, storage and memory option, against the row-by-row reference."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support.grid import SAMPLERS, STORAGES, UNITS, check, fill, new_buffer, seen, sequences
from tests.support.streams import ragged, sizes, streams

pytestmark = pytest.mark.filterwarnings("ignore:the steps of env_id")


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("sampler", SAMPLERS)
@settings(max_examples=settings().max_examples // 8)
@given(ragged(lanes=(0, -1), least=20), sizes, st.integers(8, 30))
def test_every_sampler_unit_and_storage_agrees_with_the_reference(sampler, unit, storage, rows, cut, capacity):
    with new_buffer(storage, capacity, sampler=SAMPLERS[sampler], unit=UNITS[unit][0]) as buffer:
        held = fill(buffer, rows, cut)
        check(buffer, held, UNITS[unit][1](held))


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
