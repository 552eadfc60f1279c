import math

import gymnasium as gym
import pytest
from hypothesis import given

import fastrl_buffers as fb
from tests.support import reference
from tests.support.envs import Counting
from tests.support.streams import episode, sizes, streams, to_item, to_items, to_rows


@given(streams(), sizes)
def test_episode_returns_and_lengths_agree_with_the_reference(stream, cut):
    rows, without = stream
    items, seen = to_items(rows, cut, without=without), []
    stats = fb.EpisodeStats(items, seen.append)
    assert [to_rows([passed]) for passed in stats] == [to_rows([item]) for item in items]
    expected = reference.episodes(rows)
    assert [(found["env_id"], found["return"], found["length"]) for found in seen] == expected
    assert list(zip(stats.returns, stats.lengths, strict=True)) == [found[1:] for found in expected]


def test_recent_episodes_agree_with_gymnasiums_wrapper():
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"), buffer_length=5)
    stats = fb.EpisodeStats(fb.GymStepper(env, seed=0, max_steps=400), window=5)
    assert math.isnan(stats.mean_return)
    list(stats)
    assert (stats.returns, stats.lengths, stats.episodes) == (env.return_queue, env.length_queue, env.episode_count)
    assert stats.episodes > 5
    assert stats.mean_return == pytest.approx(sum(env.return_queue) / 5)


def test_a_failing_callback_loses_neither_the_item_nor_other_episodes():
    item, seen = to_item(episode([0], "terminated") + episode([2, 2], "truncated", lane=3, number=7)), []
    stats = fb.EpisodeStats([item], lambda found: (1 / found["return"], seen.append(found)))
    with pytest.raises(ZeroDivisionError):
        next(stats)
    assert to_rows([next(stats)]) == to_rows([item])
    assert seen == [{"return": 4, "length": 2, "env_id": 3, "episode_id": 7, "terminated": False}]
    assert list(stats.returns) == [0, 4]


def test_episode_stats_refuses_merged_rows():
    with pytest.raises(ValueError, match="put it before the StepMerger"):
        next(fb.EpisodeStats(fb.StepMerger(to_items(episode([1] * 5)))))


def test_a_steppers_item_that_a_failing_callback_holds_back_is_saved(tmp_path):
    stats = fb.EpisodeStats(fb.GymStepper(Counting(1)), lambda found: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        next(stats)
    fb.save(stats, tmp_path)
    fb.load(fresh := fb.EpisodeStats(fb.GymStepper(Counting(1))), tmp_path)
    item = next(fresh)
    assert (item["obs"].tolist(), item["episode_id"].tolist(), fresh.episodes) == ([[10]], [0], 1)
