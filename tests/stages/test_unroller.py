import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support.streams import by_lane, episode, ragged, sizes, to_items, to_rows


@given(ragged(), sizes, st.integers(1, 5), st.sampled_from([None, 1, 3]))
def test_unrolls_are_each_lanes_rows_in_order_with_breaks_as_truncations(rows, sizes, length, batch_size):
    found = list(fb.Unroller(to_items(rows, sizes), length, batch_size=batch_size))
    assert all(len(item) == (batch_size or len(item)) for item in found[:-1])
    unrolls = [to_rows([unroll]) for item in found for unroll in item]
    for lane, steps in by_lane(rows).items():
        expected = []
        for start in range(0, len(steps), length):
            real = [row | {"mask": True, "is_first": row["step_id"] == 0} for row in steps[start : start + length]]
            unroll = real + [real[-1] | {"mask": False, "is_first": False, "reward": 0.0}] * (length - len(real))
            for row, after in zip(real, unroll[1:]):
                goes_on = (row["episode_id"], row["step_id"] + 1) == (after["episode_id"], after["step_id"])
                row["truncated"] |= not (goes_on or row["terminated"])
            expected.append([row if row["mask"] else row | {"truncated": None} for row in unroll])
        own = [unroll for unroll in unrolls if unroll[0]["env_id"] == lane]
        assert [[row if row["mask"] else row | {"truncated": None} for row in unroll] for unroll in own] == expected


@given(ragged(), sizes, st.integers(1, 5), st.sampled_from([None, 1, 3]))
def test_without_cross_episodes_a_flag_ends_its_unroll(rows, sizes, length, batch_size):
    expected = []
    for steps in by_lane(rows).values():
        expected.append([])
        for row in steps:
            expected[-1].append(row["action"])
            if len(expected[-1]) == length or row["terminated"] or row["truncated"]:
                expected.append([])
    found = fb.Unroller(to_items(rows, sizes), length, batch_size=batch_size, cross_episodes=False)
    unrolls = [unroll["action"][unroll["mask"]].tolist() for item in found for unroll in item]
    assert sorted(unrolls) == sorted(filter(None, expected))


def test_an_unroller_reads_no_further_than_it_must():
    source = iter(to_items(episode(range(20)), (8,)))
    unrolls = fb.Unroller(source, 2, batch_size=2)
    assert [next(unrolls)["step_id"].tolist() for _ in range(2)] == [[[0, 1], [2, 3]], [[4, 5], [6, 7]]]
    assert next(source)["step_id"][0] == 8
    with pytest.raises(ValueError, match="drop the StepMerger"):
        next(fb.Unroller(fb.StepMerger(to_items(episode(range(20)))), 2))


def test_a_checkpoint_without_cross_episodes_is_refused_by_an_unroller_that_crosses(tmp_path):
    def build(cross):
        return fb.Unroller(to_items(episode(range(6))), 2, cross_episodes=cross)

    next(pipe := build(False))
    fb.save(pipe, tmp_path)
    with pytest.raises(ValueError, match="cross_episodes"):
        fb.load(build(True), tmp_path)
    fb.load(same := build(False), tmp_path)
    assert next(same)["step_id"].tolist() == [[2, 3]]
