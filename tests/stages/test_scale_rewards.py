"""ScaleRewards, against SB3's VecNormalize and a row-by-row reference."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import fastrl_buffers as fb
from tests.support import reference
from tests.support.envs import VECTORS, Counting, Party
from tests.support.graphs import same
from tests.support.streams import column, episode, fractions, ragged, sizes, to_items

FACTORIES = [partial(Counting, length, rewards=(1, -20, 3, 400, 0)) for length in (7, 2, 4)]


@pytest.mark.parametrize(
    "stepper",
    [
        partial(fb.GymStepper, FACTORIES),
        lambda **options: fb.GymStepper(VECTORS["sync-SAME_STEP"](FACTORIES), **options),
        partial(fb.AsyncStepper, FACTORIES, min_ready=3),
    ],
)
def test_it_gives_sb3s_rewards(stepper):
    theirs = VecNormalize(DummyVecEnv(FACTORIES), norm_obs=False, gamma=0.9, clip_reward=2)
    theirs.reset()
    with fb.ScaleRewards(stepper(max_steps=150), gamma=0.9, clip=2) as ours:
        for item in ours:
            np.testing.assert_allclose(item["reward"], theirs.step(np.zeros(3, int))[1], rtol=1e-5)
            assert item["env_reward"].tolist() == theirs.get_original_reward().tolist()
    assert ours.std == pytest.approx(theirs.ret_rms.var**0.5)


@given(ragged(), sizes, fractions)
def test_ragged_streams_agree_with_the_reference(rows, cut, gamma):
    returns = {}
    for run in reference.runs(rows):
        total = 0
        for row in run:
            total = returns[row["action"]] = gamma * total + row["reward"]
    items, seen, wanted = to_items(rows, cut), [], []
    for item in items:
        rounds = [[]]
        for row in (rows[serial] for serial in item["action"]):
            if rounds[-1] and row["env_id"] <= rounds[-1][-1]["env_id"]:
                rounds.append([])
            rounds[-1].append(row)
        for own in rounds:
            seen += [returns[row["action"]] for row in own]
            mean, square = sum(seen) / (len(seen) + 1e-4), (sum(x * x for x in seen) + 1e-4) / (len(seen) + 1e-4)
            wanted += [np.clip(row["reward"] / (square - mean**2 + 1e-8) ** 0.5, -10, 10) for row in own]
    np.testing.assert_allclose(column(fb.ScaleRewards(items, gamma), "reward"), wanted, rtol=1e-4)


@pytest.mark.filterwarnings("error")
def test_later_stages_report_the_envs_returns_and_do_not_warn():
    steps = fb.MultiAgentStepper(Party, joint=True, max_steps=9)
    stats = fb.EpisodeStats(fb.ScaleRewards(steps, gamma=[0.5, 0.9]))
    (rollout,) = fb.AdvantageBuffer(stats, lambda obs: obs, normalize=True)
    assert stats.mean_return.tolist() == [2, 6]
    assert (rollout["reward"] != rollout["env_reward"]).any()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_is_named_and_stays_out_of_the_statistics(value):
    items = to_items(episode([1, 2, value, 4]))
    pipe = fb.ScaleRewards(items)
    found = [next(pipe), next(pipe)]
    with pytest.raises(ValueError, match="'reward' has a NaN or an infinity"):
        next(pipe)
    same([*found, *pipe], fb.ScaleRewards([*items[:2], items[3]]))


def test_merged_rows_are_refused():
    with pytest.raises(ValueError, match="put it before the StepMerger"):
        next(fb.ScaleRewards(fb.StepMerger(fb.GymStepper(gym.make("CartPole-v1")))))


@pytest.mark.parametrize("stage", [fb.Store, partial(fb.ExperienceReplay, batch_size=2), fb.fill])
def test_scaled_rewards_are_kept_out_of_a_replay_buffer(stage):
    with pytest.raises(ValueError, match="track_only=True"):
        stage(fb.ScaleRewards(fb.GymStepper(FACTORIES, max_steps=9)), fb.ReplayBuffer(99))


def test_a_tracked_scale_leaves_the_rows_raw_and_scales_each_batch_alike():
    scaler, twin = (fb.ScaleRewards(fb.GymStepper(FACTORIES), clip=None, track_only=only) for only in (True, False))
    batches = fb.ExperienceReplay(scaler, buffer := fb.ReplayBuffer(99), 16, steps_per_batch=3).map(scaler.apply)
    for _ in range(20):
        batch, _ = next(batches), next(twin)
        assert batch["env_reward"].tolist() == buffer.read(batch["index"])["reward"].tolist()
        np.testing.assert_allclose(batch["reward"] * twin.std, batch["env_reward"], rtol=1e-6)
