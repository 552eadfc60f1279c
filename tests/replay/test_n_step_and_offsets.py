"""NStep and Offsets. `test_grid.py` checks them against the reference, under every sampler and storage."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support.grid import OFFSETS, UNITS, check, fill
from tests.support.streams import episode, ragged, sizes, to_item, to_items


def in_order(buffer):
    batch = next(fb.Epochs(buffer, len(buffer)))
    return batch[batch["index"].argsort()]


@given(ragged(), sizes, st.integers(1, 6), st.sampled_from([0.9, (1.0, 0.5)]), st.booleans())
def test_n_step_gives_step_mergers_rows_after_its_settings_change(rows, cut, n, gamma, bootstrap):
    items = to_items([row | {"reward": [row["reward"], 1.0], "next_hidden": row["action"]} for row in rows], cut)
    buffer = fb.ReplayBuffer(len(rows), unit=fb.NStep(9, 0.1, bootstrap_terminal=bootstrap))
    fb.fill(items, buffer, progress=False).sample(1)
    buffer.unit.n, buffer.unit.gamma = n, gamma
    merged = torch.cat(list(fb.StepMerger(items, n, gamma=gamma, bootstrap_terminal=bootstrap)))
    wanted = merged[merged["action"].argsort()]
    torch.testing.assert_close(in_order(buffer).exclude("index", "weight").to_dict(), wanted.to_dict())


def test_annealed_n_and_gamma_are_restored(tmp_path):
    buffer, loaded = (fb.ReplayBuffer(9, unit=fb.NStep(10)) for _ in range(2))
    buffer.add(to_item(episode([1, 2, 4], "terminated")))
    buffer.unit.n, buffer.unit.gamma = 2, 0.5
    fb.load(loaded, fb.save(buffer, tmp_path))
    for each in (loaded, fb.open_buffer(tmp_path)):
        rows = in_order(each)
        assert (rows["reward"].tolist(), rows["discount"].tolist()) == ([2, 4, 4], [0.25, 0, 0])


def test_offsets_on_a_worked_episode():
    buffer = fb.ReplayBuffer(9, unit=fb.Offsets({"obs": [-1, 0], "reward": range(3), "action": 1}))
    buffer.add(to_item(episode([1, 2, 3], "truncated", first_obs=10.0) + episode([9], number=1)))
    batch = in_order(buffer)
    assert batch["obs"].tolist() == [[10, 10], [10, 11], [11, 12], [0, 0]]
    assert batch["mask", "obs"].tolist() == [[0, 1], [1, 1], [1, 1], [0, 1]]
    assert batch["reward"].tolist() == [[1, 2, 3], [2, 3, 0], [3, 0, 0], [9, 0, 0]]
    assert (batch["action"].tolist(), batch["mask", "action"].tolist()) == ([1, 2, 2, 0], [1, 1, 0, 0])
    assert set(batch.keys()) == {"obs", "reward", "action", "mask", "index", "weight"}


@settings(max_examples=settings().max_examples // 4)
@given(ragged(lanes=(0, -1), least=20), sizes, st.integers(8, 30), st.booleans())
def test_offsets_on_rows_with_images_agree_with_the_reference(tmp_path_factory, rows, cut, capacity, pad):
    """Rows this large are stored key by key."""
    buffer = fb.ReplayBuffer(capacity, unit=fb.Offsets(OFFSETS, pad=pad))
    held = fill(buffer, [row | {"image": [row["action"]] * 600} for row in rows], cut)
    for each in (buffer, fb.open_buffer(fb.save(buffer, tmp_path_factory.mktemp("saved")))):
        check(each, held, UNITS["offsets" if pad else "offsets, no pad"][1](held))
        assert torch.equal(each[:]["image"][:, -1], each[:]["action"])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: fb.Offsets({}), TypeError, "offsets must map keys to steps"),
        (lambda: fb.Offsets({"obs": []}), ValueError, "'obs' from 1 to"),
        (lambda: fb.Offsets({"obs": [0.1]}), TypeError, "the offset of 'obs'"),
        (lambda: fb.Offsets({"obs": range(10**12)}), ValueError, "1,000,000"),
        (lambda: fb.Offsets({"obs": {"state": 0}}), TypeError, "name a nested key by a tuple"),
        (lambda: fb.Offsets({"obs": 0, ("obs", "x"): 1}), ValueError, "name each leaf once"),
        (lambda: fb.ReplayBuffer(3, unit=fb.Offsets({"obs": [-2, 1]}, pad=False)), ValueError, "capacity=3"),
        (lambda: fb.NStep(0), ValueError, "n must"),
        (lambda: fb.NStep(3, np.nan), ValueError, "gamma"),
    ],
)
def test_wrong_arguments_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize(
    ("unit", "item", "message"),
    [
        (fb.Offsets({"image": 0}), to_item(episode([1])), "Offsets names the key 'image'"),
        (fb.NStep(2), to_item(episode([1]), ["reward"]), "NStep needs the key 'reward'"),
        (fb.NStep(2), next(fb.StepMerger(to_items(episode([1])))), "merged"),
    ],
)
def test_rows_that_a_unit_cannot_read_are_refused_at_the_first_add(unit, item, message):
    buffer = fb.ReplayBuffer(9, unit=unit)
    with pytest.raises(ValueError, match=message):
        buffer.add(item)
    assert not len(buffer)
