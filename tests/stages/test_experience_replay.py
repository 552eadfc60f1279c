from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support.streams import episode, sizes, to_items


@given(sizes, st.sampled_from(["1", "8", "1/4", "1/10", "1/3", "5/2"]), st.integers(0, 30))
def test_steps_per_batch_holds_whatever_the_items_sizes(cut, ratio, warmup):
    items, buffer = to_items(episode([1] * 40), cut), fb.ReplayBuffer(100)
    expected, added, earning = [], 0, 0
    for item in items:
        added += len(item)
        earning += len(item) if added >= warmup else 0
        expected += [added] * (earning // Fraction(ratio) - len(expected))
    pipe = fb.ExperienceReplay(items, buffer, 3, warmup=warmup, steps_per_batch=float(Fraction(ratio)))
    assert [len(buffer) for batch in pipe if len(batch) == 3] == expected
    assert len(buffer) == 40


def test_rows_count_towards_batches_only_once_the_buffer_can_sample():
    buffer = fb.ReplayBuffer(100, sampler=fb.Uniform(replacement=False))
    assert [len(buffer) for _ in fb.ExperienceReplay(to_items(episode([1] * 6)), buffer, 5)] == [5, 6]


def test_each_batch_sees_the_priorities_set_after_the_one_before():
    buffer = fb.ReplayBuffer(4, sampler=fb.Prioritized(eps=0), seed=0)
    pipe = fb.ExperienceReplay(to_items(episode([1] * 4), (4,)), buffer, 50)
    assert len(next(pipe)["index"].unique()) == 4
    buffer.update_priority(torch.arange(4), torch.tensor([0, 0, 1, 0]))
    assert next(pipe)["index"].unique().tolist() == [2]


def test_a_buffer_that_was_cleared_is_filled_again():
    buffer = fb.ReplayBuffer(8)
    pipe = fb.ExperienceReplay(to_items(episode([1] * 8), (4,)), buffer, 50)
    next(pipe)
    buffer.clear()
    assert next(pipe)["obs"].min() >= 4


def test_experience_replay_stores_merged_rows_with_their_advantages():
    buffer = fb.ReplayBuffer(1000, sampler=fb.Prioritized(), seed=0)
    steps = fb.StepMerger(fb.EpisodeStats(fb.GymStepper("CartPole-v1", num_envs=4, seed=0, max_steps=400)), gamma=0.5)
    rollouts = fb.AdvantageBuffer(steps, lambda obs: obs[:, 0], size=64, lam=0)
    batches = list(fb.ExperienceReplay(rollouts, buffer, 32, steps_per_batch=40))
    assert (len(buffer), len(batches)) == (400, 10)
    for batch in batches:
        torch.testing.assert_close(batch["reward"], 2 - 2 * 0.5 ** batch["span"])
        torch.testing.assert_close(batch["value_target"], batch["reward"] + batch["discount"] * batch["next_obs"][:, 0])


def test_settings_that_could_never_give_a_batch_are_refused():
    with pytest.raises(ValueError, match="warmup=11 is never reached"):
        fb.ExperienceReplay([], fb.ReplayBuffer(10), 1, warmup=11)
    with pytest.raises(ValueError, match="batch_size=11 distinct rows"):
        fb.ExperienceReplay([], fb.ReplayBuffer(10, sampler=fb.Uniform(replacement=False)), 11)


@pytest.mark.parametrize(
    ("buffer", "warmup", "message"),
    [
        (fb.ReplayBuffer(1000, unit=fb.Sequences(200)), 0, "needs 200 consecutive"),
        (fb.Mixer([fb.ReplayBuffer(1000, unit=fb.Sequences(200))], [1]), 0, "needs 200 consecutive"),
        (fb.Mixer([fb.ReplayBuffer(10), fb.ReplayBuffer(1000)], [1, 1]), 500, "warmup=500 is never reached"),
    ],
)
def test_a_first_batch_that_never_comes_is_an_error(buffer, warmup, message):
    with pytest.raises(ValueError, match=message):
        next(fb.ExperienceReplay(fb.GymStepper("CartPole-v1", num_envs=32, seed=0), buffer, 4, warmup=warmup))
