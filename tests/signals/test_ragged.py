"""Cloning and the reward signals, on observations with text and ragged leaves."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import fastrl_buffers as fb
from tests.support.devices import devices
from tests.support.ragged import steps


class Orders(gym.Env):
    """The right action is in the text alone."""

    observation_space = spaces.Dict(
        noise=spaces.Box(-1, 1, (2,)),
        order=spaces.Text(9),
        map=spaces.Graph(spaces.Box(-1, 1, (1,), np.float64), spaces.Discrete(3)),
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        rng = self.np_random
        graph = spaces.GraphInstance(rng.random((rng.integers(1, 4), 1)), np.array([2]), np.zeros((1, 2), np.int32))
        obs = {"noise": rng.random(2, np.float32), "order": ["left", "right"][rng.integers(2)], "map": graph}
        return obs, 0.0, False, False, {}


def obey(obs):
    return (obs["order"] == "right").long()


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, obs):
        assert fb.graph(obs["map"]).edge_attr.dtype is torch.int64
        nodes = obs["map", "nodes"].padded()[0].sum(1)
        return self.layer(torch.cat([obs["noise"], nodes, 2 * obey(obs)[:, None] - 1], 1))


@pytest.fixture(scope="module")
def demos():
    return torch.cat([*fb.GymStepper(Orders, obey, num_envs=4, seed=0, max_steps=64)])


@devices
def test_cloning_learns_from_text(demos, device):
    policy = Reader().to(device)
    fb.Cloning(Orders(), demos.split(16), policy, lr=0.1, batch_size=16, seed=0).pretrain(5)
    assert torch.equal(policy(demos["obs"].to(device)).argmax(1).cpu(), demos["action"])


@devices
@pytest.mark.parametrize("kind", [fb.Curiosity, fb.GAIL])
def test_a_signal_gives_ragged_leaves_to_a_users_encoder(demos, kind, device):
    encoder, arguments = Reader(), [demos] if kind is fb.GAIL else []
    before = encoder.layer.weight.clone()
    signals = fb.RewardSignals([demos], {"own": kind(Orders(), *arguments, encoder=encoder, seed=0, device=device)})
    assert all(map(np.isfinite, signals.update(demos).values()))
    assert (encoder.layer.weight.cpu() != before).all()
    scored = next(signals)
    assert (scored["reward"] > 0).all()
    assert (scored["obs"] == demos["obs"]).all()
    sequences = demos.reshape(16, 4).set("mask", torch.ones(16, 4, dtype=torch.bool))
    torch.testing.assert_close(signals.score(sequences)["reward"].flatten(), scored["reward"])


def test_gail_with_only_text_has_no_gradient_penalty(demos):
    class OfText(nn.Linear):
        def forward(self, obs):
            return super().forward(obey(obs)[:, None].float())

    env = spaces.Dict(order=spaces.Text(9)), Orders.action_space
    assert fb.GAIL(env, demos, encoder=OfText(1, 2)).update(demos)["penalty"] == 0


def test_our_own_encoder_names_the_ragged_key_and_works_without_it(demos):
    with pytest.raises(TypeError, match=r"\('obs', '\w+'.*give it an encoder"):
        fb.Curiosity(Orders())
    signal = fb.Curiosity((spaces.Dict(noise=Orders.observation_space["noise"]), Orders.action_space))
    assert signal.update(demos)["loss"] > 0


def test_ragged_actions_are_refused(demos):
    env = Orders.observation_space, spaces.Text(5)
    for build in (
        lambda: fb.Cloning(env, demos, Reader()),
        lambda: fb.Curiosity(env, encoder=Reader()),
        lambda: fb.GAIL(env, demos, encoder=Reader(), use_actions=True),
    ):
        with pytest.raises(TypeError, match="'action' is text"):
            build()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("action", fb.Ragged([[1]] * 64), "'action' is ragged int64"),
        (("obs", "order"), torch.zeros(64), r"'order'\) as text, but the rows as numbers"),
        (("obs", "map", "nodes"), fb.Ragged([[1.0]] * 64), r"'nodes'\) as ragged float64 \[\*, 1\]"),
        (("obs", "map", "nodes"), fb.Ragged([[[torch.nan]]] * 64), r"'nodes'\) that are not finite"),
    ],
)
def test_demos_of_another_kind_are_refused(demos, key, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fb.Cloning(Orders(), demos.clone().set(key, value), Reader())


def test_a_signals_reward_cannot_be_ragged():
    class Tokens(fb.RewardSignal):
        def reward(self, steps):
            return steps["action"]

    with pytest.raises(TypeError, match="'tokens' is ragged"):
        next(fb.RewardSignals(steps(), {"tokens": Tokens()}))
