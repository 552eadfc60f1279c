"""Mixer, Store and `action_from_info`: online and offline data together."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support.envs import FORMS, NESTED, Counting, Echo
from tests.support.streams import column, episode, to_item, to_items, to_rows


def buffer_of(values, **options):
    buffer = fb.ReplayBuffer(20, seed=0, **options)
    buffer.add({"x": torch.tensor(values)})
    return buffer


def counts(batch, sources=2):
    return batch["source"].bincount(minlength=sources).tolist()


@given(st.lists(st.sampled_from([0, 0.01, 0.3, 1, 2]), min_size=1, max_size=4).filter(any), st.integers(1, 20))
def test_each_batch_is_full_and_within_one_of_the_ratio_and_rounding_favours_none(ratios, size):
    mixer, due = fb.Mixer([buffer_of([i]) for i in range(len(ratios))], ratios), torch.tensor(ratios) / sum(ratios)
    batches = [mixer.sample(size) for _ in range(40)]
    assert all(len(batch) == size and torch.equal(batch["x"], batch["source"]) for batch in batches)
    found = torch.tensor([counts(batch, len(ratios)) for batch in batches])
    assert (found - size * due).abs().max() < 1
    assert (found.sum(0) - 40 * size * due).abs().max() < 2


def test_the_share_of_a_side_that_cannot_sample_goes_to_the_other():
    online, offline = buffer_of([], sampler=fb.Uniform(replacement=False)), buffer_of([])
    mixer = fb.Mixer([online, offline], [1, 1])
    assert not mixer.can_sample(4)
    with pytest.raises(ValueError, match="no buffer with a ratio above 0"):
        mixer.sample(4)
    offline.add({"x": [7]})
    for expected in ([0, 4], [0, 4], [2, 2]):
        assert counts(mixer.sample(4)) == expected
        mixer.add({"x": [1]})
    assert (len(online), len(offline), len(mixer), mixer.capacity) == (3, 1, 4, 40)
    mixer.ratios = [1, 0]
    assert not mixer.can_sample(4)
    assert mixer.sample_numpy(3)["x"].tolist() == [1, 1, 1]


def test_updates_find_their_owner_and_a_bad_one_changes_nothing():
    buffers = [buffer_of(values, sampler=fb.Prioritized(eps=0)) for values in ([0, 1], [2, 3])]
    mixer = fb.Mixer(buffers, [1, 1])
    batch = mixer.sample(60)
    with pytest.raises(ValueError, match="error"):
        mixer.update_priority(batch["index"], torch.where(batch["source"] == 0, 0, torch.nan))
    assert buffers[0].can_sample(1)
    mixer.update_priority(batch["index"], batch["x"] % 3)
    mixer.update(batch["index"], {"x": batch["x"] + 10})
    assert mixer.sample(60)["x"].unique().tolist() == [11, 12]
    with pytest.raises(IndexError, match="go back to the Mixer"):
        buffers[0].update_priority(batch["index"][:1], [1])
    with pytest.raises(IndexError, match="never issued by a Mixer"):
        mixer.update_priority([0], [1])


def test_keys_that_differ_are_named_and_can_be_left_out():
    buffers = [fb.ReplayBuffer(9), buffer_of([1])]
    buffers[0].add({"x": [0], "log_prob": [0.5]})
    with pytest.raises(ValueError, match=r"'log_prob' is .* in buffer 0 but missing in buffer 1; .* keys"):
        fb.Mixer(buffers, [1, 1]).sample(2)
    assert set(fb.Mixer(buffers, [1, 1], keys=["x"]).sample(2).keys()) == {"x", "index", "weight", "source"}
    with pytest.raises(ValueError, match="keys names 'log_prob', but buffer 1"):
        fb.Mixer(buffers, [1, 1], keys=["log_prob"]).sample(2)
    with pytest.raises(ValueError, match=r"'x' is torch\.int64 .* but torch\.float32"):
        fb.Mixer([buffer_of([1]), buffer_of([1.0])], [1, 1]).sample(2)


def test_episodes_of_different_lengths_are_padded():
    buffers = [fb.ReplayBuffer(9, unit=fb.Episodes(), sampler=fb.Prioritized(eps=0)) for _ in range(2)]
    for buffer, rewards in zip(buffers, ([5], [1, 2, 3])):
        buffer.add(to_item(episode(rewards, "terminated")))
    mixer = fb.Mixer(buffers, [1, 1])
    batch = mixer.sample(2)
    assert batch["reward"].tolist() == [[5, 0, 0], [1, 2, 3]]
    assert (batch["mask"].sum(1).tolist(), batch["is_first"].sum(1).tolist()) == ([1, 3], [1, 1])
    mixer.update(batch["index"], {"reward": batch["reward"] + 1})
    mixer.update_priority(batch["index"], [1, 0])
    assert mixer.sample(2)["reward"].tolist() == [[6], [6]]
    with pytest.raises(ValueError, match="all give rows, or all sequences"):
        fb.Mixer([buffers[0], fb.ReplayBuffer(9)], [1, 1])


class Human(gym.Wrapper):
    """Takes over on some steps of each episode, and reports what it did."""

    def __init__(self, env, steps=(1,), action=2):
        super().__init__(env)
        self.steps, self.action = steps, action

    def step(self, action):
        takes_over = self.unwrapped.t in self.steps
        *results, info = self.env.step(self.action if takes_over else action)
        return *results, info | ({"executed": self.action, "intervened": True} if takes_over else {})


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_interventions_go_to_both_buffers_with_the_executed_action(form):
    env = form([lambda: Human(Counting(2)), lambda: Human(Counting(3), (0,))])
    options = {"max_steps": 12, "action_from_info": "executed", "info": {"intervened": False}}
    online, offline = fb.ReplayBuffer(50), fb.ReplayBuffer(50)
    stepper = fb.GymStepper(env, lambda obs: torch.zeros(2), **options)
    steps = fb.Store(stepper, offline, where=lambda steps: steps["info", "intervened"])
    with fb.ExperienceReplay(steps, fb.Mixer([online, offline], [1, 1]), 8, warmup=4) as batches:
        assert {tuple(counts(batch)) for batch in batches} == {(4, 4)}
    rows = to_rows([online[:]])
    assert [row["action"] for row in rows] == [2 * (row["step_id"] + row["env_id"] == 1) for row in rows]
    assert to_rows([offline[:]]) == [row for row in rows if row["action"]]


@pytest.mark.filterwarnings("ignore:.*Casting input x to numpy array")
@pytest.mark.parametrize("form", ["list", "sync-NEXT_STEP", "sync-SAME_STEP"])
def test_a_nested_action_from_info_replaces_the_policys(form):
    env = FORMS[form]([partial(Echo, NESTED), lambda: Human(Echo(NESTED), action=NESTED.sample())])
    for item in fb.GymStepper(env, action_from_info="executed", max_steps=8):
        assert (item["action"] == item["next_obs"]).all()


def test_an_executed_action_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"info\['executed'\] is no action"):
        next(fb.GymStepper(Human(Counting(), (0,), [1, 2]), action_from_info="executed"))


def test_a_wrong_where_is_named_and_loses_nothing():
    store = fb.Store(to_items(episode([1, 2, 3]), (2,)), fb.ReplayBuffer(9), lambda steps: steps["action"])
    with pytest.raises(ValueError, match="where must return one bool for each of 2 rows"):
        next(store)
    store.where = None
    assert column(store, "reward") == store.buffer[:]["reward"].tolist() == [1, 2, 3]


def test_setting_the_ratios_at_every_batch_starves_no_share():
    mixer, drawn = fb.Mixer([buffer_of([0]), buffer_of([1])], [1, 1]), 0
    for _ in range(100):
        mixer.ratios = [99, 1]
        drawn += mixer.sample(10)["source"].sum()
    assert drawn == 10


@pytest.mark.parametrize(
    ("entries", "expected"), [((np.array([0.75]), None), [0.75, 1]), ((np.array([0]), np.array([0.75])), [0, 0.75])]
)
def test_executed_actions_survive_a_vector_envs_merging_of_infos(entries, expected):
    class Reporting(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"executed": self.entry}

    env = gym.vector.SyncVectorEnv([lambda: Reporting(gym.make("Pendulum-v1"))] * 2)
    env.envs[0].entry, env.envs[1].entry = entries
    assert (
        next(fb.GymStepper(env, lambda obs: torch.ones(2, 1), action_from_info="executed"))["action"][:, 0].tolist()
        == expected
    )
