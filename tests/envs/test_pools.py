"""The real envpool and ALE, and envs that are batched or shaped in odd ways."""

from collections import defaultdict
from itertools import islice

import envpool
import gymnasium as gym
import numpy as np
import pytest
import torch
from ale_py.vector_env import AtariVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv

import fastrl_buffers as fb
from tests.support.envs import Counting
from tests.support.streams import to_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


def by_lane(items):
    lanes = defaultdict(list)
    for row in to_rows(items):
        lanes[row["env_id"]].append(row)
    return lanes


def assert_lanes_begin_alike(found, wanted, least):
    found, wanted = by_lane(found), by_lane(wanted)
    assert sum(map(len, found.values())) >= least
    for lane, rows in found.items():
        assert rows == wanted[lane][: len(rows)]


def balance(obs):
    return {"action": (obs[:, 2] > 0).long(), "angle": obs[:, 2]}


def cartpoles(**options):
    return envpool.make_gymnasium("CartPole-v1", num_envs=5, seed=0, max_episode_steps=7, **options)


def test_envpools_partial_batches_give_each_lane_the_rows_of_whole_batches():
    options = {"info": {"elapsed_step": 0}, "previous": True}
    found = fb.GymStepper(cartpoles(batch_size=2), balance, max_steps=100, **options)
    assert_lanes_begin_alike(found, fb.GymStepper(cartpoles(), balance, max_steps=600, **options), 100)


def test_a_recorder_takes_partial_batches():
    env, items = cartpoles(batch_size=2), []
    recorder = fb.Recorder(env)
    obs, info = env.reset()
    recorder.reset(obs, info=info)
    for _ in range(40):
        action, angle = (obs[:, 2] > 0).astype(np.int32), obs[:, 2]
        obs, *results, info = env.step(action, info["env_id"])
        items.append(recorder.step(action, obs, *results, info, extras={"angle": angle}))
    assert_lanes_begin_alike(items, fb.GymStepper(cartpoles(), balance, max_steps=600), 50)


def test_after_a_reset_a_pools_lanes_begin_with_true_first_steps():
    stepper = fb.GymStepper(cartpoles(batch_size=2), balance, max_steps=13, info={"elapsed_step": 0})
    items = []
    for _ in range(3):
        items += stepper
        stepper.reset()
    rows = torch.cat(items)
    assert len(rows) >= 39
    assert torch.equal(rows["step_id"] + 1, rows["info", "elapsed_step"])


@pytest.mark.long
@pytest.mark.parametrize("life_loss_info", [False, True])
def test_ales_partial_batches_give_each_lane_the_rows_of_whole_batches(life_loss_info):
    def rows(steps, **options):
        shape = {"img_height": 8, "img_width": 8, "stack_num": 1, "max_num_frames_per_episode": 200}
        env = AtariVectorEnv("breakout", 3, life_loss_info=life_loss_info, **shape, **options)
        return list(fb.GymStepper(env, lambda obs: obs.flatten(1).sum(1) % 2, seed=0, max_steps=steps))

    found = rows(200, batch_size=2)
    assert torch.cat(found)["terminated"].any() == life_loss_info
    assert_lanes_begin_alike(found, rows(630), 200)


@pytest.mark.parametrize("options", [{"sync_reset": True}, {"resume": "replay"}])
def test_what_needs_whole_batches_says_so(options):
    with pytest.raises(ValueError, match="batch_size=num_envs"):
        fb.GymStepper(cartpoles(batch_size=2), **options)


def test_a_resumed_envpool_plays_no_episode_again(tmp_path):
    def starts(stepper):
        return {tuple(row["obs"]) for row in to_rows(islice(stepper, 30)) if row["step_id"] == 0}

    played = starts(stepper := fb.GymStepper(cartpoles()))
    for _ in range(2):
        fb.save(stepper, tmp_path)
        fb.load(stepper := fb.GymStepper(cartpoles()), tmp_path)
        new = starts(stepper)
        assert len(new) > 10
        assert not played & new
        played |= new


def test_a_resumed_envpool_with_partial_batches_needs_another_seed(tmp_path):
    list(islice(stepper := fb.GymStepper(cartpoles(batch_size=2)), 9))
    fb.save(stepper, tmp_path)
    with pytest.raises(ValueError, match=r"give envpool\.make another seed"):
        fb.load(fb.GymStepper(cartpoles(batch_size=2)), tmp_path)


class Wrapped(Counting):
    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, np.array([reward / 2]), np.array([terminated]), [truncated], {"t": np.array([info["t"]])}


def test_a_scalar_may_have_a_dimension_of_1():
    stepper = fb.GymStepper([Wrapped, Wrapped], lambda obs: torch.ones(2, 1).long(), max_steps=4, info={"t": 0})
    rows = torch.cat(list(stepper))
    assert [rows[key].tolist() for key in ("reward", "truncated", "action", ("info", "t"))] == [
        [0.5] * 4,
        [False, False, True, True],
        [1] * 4,
        [1, 1, 2, 2],
    ]


class Batched(Counting):
    def reset(self, **options):
        return np.zeros((4, 1)), {}


class BareSimulator(Counting):
    num_envs, single_observation_space, single_action_space = 4, Counting.observation_space, gym.spaces.Discrete(9)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Batched, "wrap it as a gymnasium.vector.VectorEnv"),
        (BareSimulator, "ManiSkillVectorEnv"),
        (lambda: DummyVecEnv([Counting]), "give its single envs to a GymStepper"),
        (gym.vector.VectorEnv, r"without \['num_envs'"),
    ],
)
def test_a_batch_of_an_unknown_kind_is_told_what_to_use(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        next(fb.GymStepper(make))
