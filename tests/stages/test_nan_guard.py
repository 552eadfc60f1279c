import pytest
import torch
from gymnasium.wrappers import TransformObservation
from hypothesis import given
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support import reference
from tests.support.envs import Counting
from tests.support.streams import IDS, by_lane, column, episode, ragged, sizes, to_item, to_items, to_rows


@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_error_for_a_nan_or_inf_names_the_key_lane_episode_and_step(value, dtype):
    item = to_item(episode([1, 2, 3], lane=7, number=4)).set(("info", "force"), torch.zeros(3, 2, 2, dtype=dtype))
    item["info", "force"][2, 1, 0] = float(value)
    with pytest.raises(ValueError, match=rf"\('info', 'force'\) holds {value} at env_id 7, episode_id 4, step_id 2"):
        next(fb.NanGuard([item]))
    with pytest.raises(ValueError, match="at row 2 of an item"):
        next(fb.NanGuard([item.exclude(*IDS)]))
    assert len(next(fb.NanGuard([item], ignore=["info"]))) == 3


def test_finite_values_whose_sum_overflows_pass():
    item = to_item(episode([3e38, 3e38])).set("nothing", torch.zeros(2, 0))
    assert to_rows(fb.NanGuard([item])) == to_rows([item])
    large = to_item(episode([3e38, 3e38])).set("image", torch.full((2, 300_000), 3e38))
    assert len(next(fb.NanGuard([large]))) == 2


@pytest.mark.filterwarnings("ignore:.*NanGuard drops")
@given(ragged(), sizes, st.dictionaries(st.integers(0, 39), st.sampled_from(["obs", "reward", "next_obs"])))
def test_no_window_crosses_a_dropped_row(rows, sizes, faults):
    spoiled = [row | ({faults[i]: torch.nan} if i in faults else {}) for i, row in enumerate(rows)]
    kept = [row for i, row in enumerate(rows) if i not in faults]
    guard = fb.NanGuard(to_items(spoiled, sizes), "drop")
    assert by_lane(to_rows(fb.StepMerger(guard, 3, gamma=0.5))) == by_lane(reference.merged(kept, 3, 0.5))
    assert guard.dropped == len(rows) - len(kept)


def test_a_drop_is_a_break_also_without_ids_and_warns_once():
    items = to_items(episode([1, 1, torch.nan, 1, torch.inf, 1]), without=IDS)
    with pytest.warns(UserWarning, match="'reward' holds nan at env_id 0, episode_id 0, step_id 2") as caught:
        assert column(fb.StepMerger(fb.NanGuard(items, "drop"), 3, gamma=1), "reward") == [2, 1, 1, 1]
    assert len(caught) == 1


def test_after_the_guard_raises_the_stream_goes_on_with_a_break():
    pipe = fb.StepMerger(
        fb.NanGuard(fb.GymStepper(Counting(5, rewards=[1, torch.nan, 4, 8, 16]), max_steps=5)), gamma=1
    )
    with pytest.raises(ValueError, match="step_id 1"):
        next(pipe)
    assert column(pipe, "reward") == [1, 28, 24, 16]


@pytest.mark.filterwarnings("ignore:.*NanGuard drops")
def test_the_count_of_dropped_rows_is_part_of_the_state():
    items = to_items(episode([torch.nan, torch.inf, 1, torch.nan, 2]))
    guard, fresh = fb.NanGuard(items, "drop"), fb.NanGuard(items, "drop")
    next(guard)
    fresh.reset(guard.state_dict())
    assert (fresh.dropped, column(fresh, "reward"), fresh.dropped) == (2, [2], 3)


def test_among_many_steps_only_the_row_with_the_nan_is_lost():
    steps = fb.GymStepper(Counting(9, rewards=[1, 1, 1, torch.nan, 1, 1, 1, 1, 1]), max_steps=9)
    rollouts = fb.AdvantageBuffer(fb.NanGuard(steps), lambda obs: obs[:, 0], size=20)
    with pytest.raises(ValueError, match="step_id 3"):
        next(rollouts)
    assert column(rollouts, "step_id") == [0, 1, 2, 4, 5, 6, 7, 8]


def test_a_nan_that_makes_the_policy_fail_is_reported_in_place_of_that_failure():
    def policy(obs):
        return torch.distributions.Categorical(logits=obs.expand(-1, 2)).sample()

    env = TransformObservation(Counting(9), lambda obs: obs * (torch.nan if obs[0] == 14 else 1), None)
    rollouts = fb.AdvantageBuffer(fb.NanGuard(fb.GymStepper(env, policy)), lambda obs: obs[:, 0], size=20)
    with pytest.raises(ValueError, match="'next_obs' holds nan at env_id 0, episode_id 0, step_id 3"):
        next(rollouts)


def test_a_nan_in_a_sequence_is_named_by_its_own_step():
    unrolls = fb.Unroller(to_items(episode([1, 1, 1, 1, torch.nan, 1])), 3)
    with pytest.raises(ValueError, match="'reward' holds nan at env_id 0, episode_id 0, step_id 4"):
        list(fb.NanGuard(unrolls))
