"""Whatever form an env's results have, and however that changes from step to step, the rows are the same."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastrl_buffers as fb

ARRAYS = [
    lambda values: np.array(values, np.float32),
    lambda values: np.array(values, np.float64),
    lambda values: np.array(values, ">f4"),
    lambda values: np.array(values, np.int32),
    lambda values: np.array(values, np.float32).repeat(2)[::2],
    lambda values: torch.tensor(values),
    list,
]
NUMBERS = [float, int, np.float32, np.float64, np.int16, np.array, torch.tensor]
FLAGS = [bool, np.bool_, int, np.array]
forms = st.tuples(*map(st.sampled_from, (ARRAYS, NUMBERS, FLAGS, [tuple, list])))


class Changing(gym.Env):
    observation_space = gym.spaces.Dict(x=gym.spaces.Box(0, 99, (2,)), pair=gym.spaces.Tuple([gym.spaces.Discrete(99)]))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, forms):
        self.forms, self.t = forms, 0

    def reset(self, *, seed=None, options=None):
        return {"x": np.float32([self.t, 0]), "pair": (self.t,)}, {}

    def step(self, action):
        array, number, flag, sequence = self.forms[self.t % len(self.forms)]
        self.t += 1
        info = [{}, {"n": None}, {"n": number(self.t)}][self.t % 3]
        obs = {"x": array([self.t, 0]), "pair": sequence([self.t])}
        return sequence([obs, number(self.t), flag(self.t % 4 == 0), flag(False), info])


@given(st.lists(forms, min_size=1, max_size=4), st.lists(forms, min_size=1, max_size=3))
def test_each_form_gives_the_same_rows(first, second):
    steps = torch.stack(list(fb.GymStepper([Changing(first), Changing(second)], info={"n": -1.0}, max_steps=16)))
    t = torch.arange(1, 9)[:, None].expand(8, 2)
    assert torch.equal(steps["next_obs", "x"][..., 0], t.float())
    assert torch.equal(steps["obs", "pair", "0"], t - 1)
    assert torch.equal(steps["reward"], t.float())
    assert torch.equal(steps["terminated"], t % 4 == 0)
    assert torch.equal(steps["info", "n"], torch.where(t % 3 == 2, t, -1).float())
    assert torch.equal(steps["step_id"], (t - 1) % 4)


def test_an_observation_that_float32_cannot_hold_is_not_rounded_in_silence():
    env = Changing([(lambda values: np.array(values) * 1e300, float, bool, tuple)])
    with pytest.warns(RuntimeWarning, match="overflow"):
        next(fb.GymStepper(env))


def test_extras_may_come_and_go_and_keep_their_dtype():
    extras = [{}, {"a": np.float32([1])}, {"a": np.float64([0.1])}, {"b": np.float64([0.2])}, {}]
    given = iter(extras)
    steps = fb.GymStepper("CartPole-v1", lambda obs: {"action": np.zeros(1, int)} | next(given))
    for wanted, item in zip(extras, steps):
        found = {key: item[key].numpy() for key in ("a", "b") if key in item}
        assert [(k, v.dtype, v.item()) for k, v in found.items()] == [(k, v.dtype, v.item()) for k, v in wanted.items()]
