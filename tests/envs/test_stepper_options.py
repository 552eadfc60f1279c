"""Frames, synchronised resets, action masks and limits, on every kind of env."""

from functools import partial
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule

import fastrl_buffers as fb
from tests.support.envs import FORMS, Counting, Echo
from tests.support.streams import to_rows

STEPPERS = {
    name: lambda factories, form=form, **options: fb.GymStepper(form(factories), **options)
    for name, form in FORMS.items()
} | {"workers": lambda factories, **options: fb.AsyncStepper(factories, min_ready=len(factories), **options)}


class Rich(Counting):
    """Draws its obs into one image that it overwrites, and allows only the action obs % 3."""

    render_mode, metadata = "rgb_array", {"render_modes": ["rgb_array"]}

    def __init__(self, length):
        super().__init__(length)
        self.image = np.zeros((2, 2, 3), np.uint8)

    def render(self):
        self.image[:] = self.obs[0]
        return self.image

    def legal(self):
        return {"legal": np.eye(3, dtype=np.int8)[int(self.obs[0]) % 3]}

    def reset(self, **options):
        return super().reset(**options)[0], self.legal()

    def step(self, action):
        *results, _ = super().step(action)
        return *results, {} if self.t == self.length == 3 else self.legal()


RICH = [partial(Rich, length) for length in (2, 1, 3)]


@pytest.mark.parametrize("kind", STEPPERS)
def test_frames_are_those_before_and_after_each_step(kind):
    if "SAME_STEP" in kind:
        with pytest.raises(ValueError, match="use NEXT_STEP"):
            fb.GymStepper(env := FORMS[kind](RICH), render=True)
        return env.close()
    with STEPPERS[kind](RICH, render=True, max_steps=20) as stepper:
        for item in list(stepper):
            assert item["pixels"].dtype is torch.uint8
            assert (item["pixels"] == item["obs"][..., None, None]).all()
            assert (item["next_pixels"] == item["next_obs"][..., None, None]).all()


def test_an_id_is_made_so_that_it_renders(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with fb.GymStepper("CartPole-v1", render=True, seed=0) as stepper:
        first, second = islice(stepper, 2)
    env = gym.make("CartPole-v1", render_mode="rgb_array")
    env.reset(seed=0)
    assert np.array_equal(first["pixels"][0], env.render())
    assert torch.equal(first["next_pixels"], second["pixels"])


@pytest.mark.parametrize("kind", STEPPERS)
def test_with_sync_reset_finished_envs_wait_for_the_rest(kind):
    with STEPPERS[kind](RICH, sync_reset=True, action_mask="legal") as stepper:
        items = list(islice(stepper, 14))
    rows = to_rows(items)
    assert all(row["next_obs"][0] == row["obs"][0] + 1 and row["obs"][0] % 10 == row["step_id"] for row in rows)
    assert [row["episode_id"] for row in rows[:18]] == [0] * 6 + [1] * 6 + [2] * 6
    if kind != "piped-NEXT_STEP":  # There a lane that ended last takes a filler step after the reset.
        assert [item["env_id"].tolist() for item in items[:6]] == [[0, 1, 2], [0, 2], [2]] * 2


@pytest.mark.parametrize("kind", STEPPERS)
def test_masks_ride_along_and_bind_random_actions(kind):
    with STEPPERS[kind](RICH, action_mask="legal", max_steps=30) as stepper:
        rows = to_rows(list(stepper))
    for row in rows:
        assert row["action"] == row["obs"][0] % 3
        assert row["action_mask"] == [choice == row["obs"][0] % 3 for choice in range(3)]
        assert row["next_action_mask"] == [
            row["step_id"] == 2 or choice == row["next_obs"][0] % 3 for choice in range(3)
        ]


def test_taxis_masks_reach_a_module():
    policy = TensorDictModule(lambda mask: (torch.rand(mask.shape) + mask).argmax(1), ["action_mask"], ["action"])
    taxi = next(name for name in gym.registry if name.startswith("Taxi"))
    for chosen in (policy, None):
        rows = to_rows(fb.GymStepper(taxi, chosen, num_envs=2, action_mask="action_mask", seed=0, max_steps=300))
        oracle = gym.make(taxi).unwrapped
        assert all(row["action_mask"] == oracle.action_mask(row["obs"]).tolist() for row in rows)
        assert all(row["action_mask"][row["action"]] for row in rows)


class Fixed(gym.Env):
    """Gives one mask for a nested action, in its info or in its observation."""

    action_space = spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[5, 0]), spaces.Box(0, 1), spaces.Discrete(3)])

    def __init__(self, mask, key="action_mask"):
        self.observation_space = spaces.Dict({key: spaces.MultiBinary(8)})
        self.obs, self.info = {key: np.int8([0, 1, 1, 0, 1, 1, 1, 1])}, {"legal": mask}

    def reset(self, *, seed=None, options=None):
        return self.obs, self.info

    def step(self, action):
        return self.obs, 0, False, False, self.info


@pytest.mark.parametrize("form", ["list", "sync-NEXT_STEP"])
@pytest.mark.parametrize(
    ("key", "name", "last"), [("action_mask", None, {0, 1, 2}), ("other", "legal", {2}), ("action_mask", "legal", {2})]
)
def test_a_mask_covers_each_discrete_entry_evenly(form, key, name, last):
    env = FORMS[form]([partial(Fixed, (([0, 1], [1, 0, 1]), np.array([0, 0, 1])), key)])
    rows = to_rows(fb.GymStepper(env, action_mask=name, seed=0, max_steps=300))
    pairs = [tuple(row["action", "0"]) for row in rows]
    assert (set(pairs), {row["action", "2"] for row in rows}) == ({(6, 0), (6, 2)}, last)
    assert 120 < pairs.count((6, 0)) < 180


@pytest.mark.parametrize("form", ["list", "sync-NEXT_STEP"])
@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Counting, "needs that entry in the info"),
        (partial(Fixed, np.ones(3)), "'legal'.* has .*3.* but needs .*8"),
        (partial(Fixed, np.array([0, 0, 1, 1, 1, 1, 1, 1])), "allows no action"),
        (partial(gym.make, "Pendulum-v1"), "needs discrete actions"),
    ],
)
def test_wrong_masks_are_named(form, env, message):
    with pytest.raises(ValueError, match=message):
        next(fb.GymStepper(FORMS[form]([env]), action_mask="legal"))


BOX = spaces.Box(-1, 1, (3,))


@pytest.mark.parametrize("kind", ["list", "sync-SAME_STEP", "workers"])
@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        (fb.ActionLimits(), [-1, 0.25, 1]),
        (fb.ActionLimits([-0.5, 0.5, -9], 7), [-0.5, 0.5, 1]),
        (fb.ActionLimits(mask=[False, True, True]), [0, 0.25, 1]),
        (fb.ActionLimits(high=torch.tensor(0.5), mask=[1, 0, 1], rest=[9, -0.5, 9]), [-1, -0.5, 0.5]),
    ],
)
def test_the_env_gets_limited_actions_and_the_row_keeps_the_policys(kind, limits, expected):
    with STEPPERS[kind]([partial(Echo, BOX)], policy=lambda obs: [[-5, 0.25, np.inf]], limits=limits) as stepper:
        (row,) = to_rows([next(stepper)])
    assert (row["next_obs"], row["action"]) == (expected, [-5, 0.25, np.inf])


def test_limits_clip_each_box_of_a_nested_action():
    env = Echo(spaces.Dict(arm=BOX, grip=spaces.Box(0, 9, (1,), np.int16), mode=spaces.Discrete(4)))
    action = {"arm": [[2.0, 2, -2]], "grip": [[300]], "mode": [3]}
    (row,) = to_rows([next(fb.GymStepper(env, lambda obs: action, limits=fb.ActionLimits(high={"grip": 4.5})))])
    assert [row["next_obs", key] for key in action] == [[1, 1, -1], [4], 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"low": [0, 0]}, r"low as one number, or in the shape \[3\]"),
        ({"high": np.nan}, "high as one number"),
        ({"low": 2}, "leave no 'action'"),
        ({"mask": [0, 1, 2]}, "True or False for each joint"),
        ({"low": 0.5, "mask": False}, "give a rest inside"),
        ({"low": {"arm": 0}}, r"low for \('action', 'arm'\)"),
        ({}, "holds nan"),
    ],
)
def test_wrong_limits_and_nan_never_reach_the_env(options, message):
    with pytest.raises(ValueError, match=message):
        next(fb.GymStepper(Echo(BOX), lambda obs: obs * np.nan, limits=fb.ActionLimits(**options)))


def test_a_mask_that_is_added_to_logits_does_not_bind_random_actions():
    space = gym.spaces.Dict(action_mask=gym.spaces.Box(-1e9, 0, (3,)))
    env = gym.wrappers.TransformObservation(Counting(), lambda obs: {"action_mask": np.float32([0, 0, -1e9])}, space)
    assert {int(item["action"]) for item in fb.GymStepper(env, seed=0, max_steps=30)} == {0, 1, 2}
