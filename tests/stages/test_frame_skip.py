import gymnasium as gym
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support import reference
from tests.support.envs import Counting
from tests.support.streams import by_lane, column, episode, ragged, sizes, to_items, to_rows


@given(ragged(), sizes, st.integers(1, 4))
def test_skipped_steps_match_the_reference(rows, sizes, k):
    expected = [
        window[0]
        | {key: window[-1][key] for key in ("next_obs", "terminated", "truncated")}
        | {"reward": sum(row["reward"] for row in window), "step_id": window[0]["step_id"] // k}
        for window in reference.windows(rows, k, k)
        if len(window) == k or reference.flagged(window[-1])
    ]
    assert by_lane(to_rows(fb.FrameSkip(to_items(rows, sizes), k))) == by_lane(expected)


@pytest.mark.skipif(not hasattr(gym.wrappers, "RepeatAction"), reason="this gymnasium has no RepeatAction")
def test_frame_skip_gives_the_rows_of_an_env_that_repeats_its_action():
    def make():
        return Counting(7, "terminated", rewards=range(20))

    skipped = fb.FrameSkip(fb.GymStepper(make, lambda obs: [1], max_steps=14), 3)
    repeated = fb.GymStepper(gym.wrappers.RepeatAction(make(), 3), lambda obs: [1], max_steps=6)
    assert to_rows(skipped) == to_rows(repeated)


def test_skipped_steps_can_be_merged_and_a_lost_row_stays_a_break():
    rows = episode([1] * 8)
    del rows[5]
    assert column(fb.StepMerger(fb.FrameSkip(to_items(rows), 2), 3, gamma=0.5), "reward") == [3, 2, 2]
    with pytest.raises(ValueError, match="put it before the StepMerger"):
        next(fb.FrameSkip(fb.StepMerger(to_items(rows)), 2))


def test_a_stream_that_ends_within_a_step_and_goes_on_has_a_break():
    pipe = fb.FrameSkip(stepper := fb.GymStepper(Counting(99), max_steps=6), 4)
    items, stepper.max_steps = list(pipe), 16
    assert column(items + list(pipe), "step_id") == [0, 2, 3]
