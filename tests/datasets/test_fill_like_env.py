"""`fill(like=)` with an env or a stepper that has not moved."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule

import fastrl_buffers as fb
from tests.support.envs import Party


class Robot(gym.Env):
    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (4, 4, 3), np.uint8),
        joints=spaces.Box(-1, 1, (2,), np.float64),
        order=spaces.Text(5),
        contacts=spaces.Sequence(spaces.Box(0, 1, (3,), np.float64), stack=True),
    )
    action_space = spaces.Tuple([spaces.Box(-1, 1, (2,), np.float64), spaces.Discrete(3)])
    render_mode = "rgb_array"

    def __init__(self):
        self.calls = 0

    def reset(self, *, seed=None, options=None):
        return self.step(None)[::4]

    def step(self, action):
        self.calls += 1
        return self.observation_space.sample(), 1, False, False, {"intervened": True, "allowed": [1, 0, 1]}

    def close(self):
        self.calls += 1


def form(rows):
    return {key: (type(leaf), leaf.dtype, leaf.shape[1:]) for key, leaf in rows.items(True, True)}


def assert_fits(like, stepper, envs=()):
    """The demonstrations come from `stepper`, with wider floats and one more key."""

    def demonstrations():
        assert not any(env.calls for env in envs)  # `fill` has looked at `like` by now.
        live.append(next(stepper))
        wider = live[0].apply(lambda leaf: leaf.to(torch.float64) if leaf.dtype.is_floating_point else leaf)
        yield wider.set("timestamp", torch.zeros(len(wider)))

    live = []
    buffer = fb.fill(demonstrations(), fb.ReplayBuffer(20), like=like)
    assert form(buffer[:]) == form(live[0])
    buffer.add(next(stepper))


def test_an_env_its_id_and_a_vector_env():
    robot = Robot()
    assert_fits(robot, fb.GymStepper(Robot()), [robot])
    assert robot.calls == 0
    assert_fits("Pendulum-v1", fb.GymStepper("Pendulum-v1"))
    assert_fits(gym.make_vec("CartPole-v1", 3), fb.GymStepper("CartPole-v1"))


def recurrent(hidden):
    return {"0": torch.zeros(len(hidden), 2), "1": torch.zeros(len(hidden)).long()}, hidden


@pytest.mark.parametrize(
    "options",
    [
        {"info": {"intervened": False, "force": np.zeros(3), "arm": {"note": ""}}},
        {"float_dtype": None, "action_mask": "allowed"},
        {"float_dtype": torch.bfloat16, "previous": True},
        {"hidden": torch.zeros(5), "policy": TensorDictModule(recurrent, ["hidden"], ["action", "next_hidden"])},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_stepper_with_its_options(options):
    robots = [Robot(), Robot()]
    stepper = fb.GymStepper(robots, **options)
    assert_fits(stepper, stepper, robots)


def test_a_multi_agent_stepper():
    stepper = fb.MultiAgentStepper(Party)
    assert_fits(stepper, stepper)


def test_what_the_spaces_do_not_tell_is_refused_or_needs_defaults():
    demonstrations = [next(fb.GymStepper(Robot()))]
    stepper = fb.GymStepper(Robot(), info={"intervened": False})
    for like, message in (
        (stepper, "intervened.*defaults"),
        (fb.GymStepper(Robot(), render=True), "'pixels', whose shape no space tells"),
        (fb.EpisodeStats(stepper), "a stepper without later stages"),
    ):
        with pytest.raises(ValueError, match=message):
            fb.fill(demonstrations, fb.ReplayBuffer(9), like=like)
    buffer = fb.fill(demonstrations, fb.ReplayBuffer(9), like=stepper, defaults={("info", "intervened"): True})
    assert buffer[:]["info", "intervened"].tolist() == [True]


def test_a_stepper_with_a_rate_refuses_another_fps(tmp_path):
    fb.write_lerobot(fb.GymStepper("Pendulum-v1", max_steps=5), tmp_path / "demos", 29.97, "Swing up.")
    reader, buffer = fb.read_lerobot(tmp_path / "demos"), fb.ReplayBuffer(20)
    with pytest.raises(ValueError, match=r"fps=29\.97, but like is a stepper with rate=10"):
        fb.fill(reader, buffer, like=fb.GymStepper("Pendulum-v1", rate=10))
    assert not len(buffer)
    for rate in (30, None):
        fb.fill(reader, buffer, like=fb.GymStepper("Pendulum-v1", rate=rate))
    fb.fill(buffer[:].split(5), buffer, like=fb.GymStepper("Pendulum-v1", rate=10))  # These rows have no fps.
    assert len(buffer) == 20
