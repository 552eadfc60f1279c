"""A critic that is trained through the pipes reaches the values that the debug envs give in closed form."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import fastrl_buffers as fb

GAMMA = 0.8
ENVS = {
    "fastrl/Corridor-v0": (torch.arange(5), lambda obs: torch.nn.functional.one_hot(obs, 6).float()),
    "fastrl/Walk-v0": (torch.linspace(0, 0.95, 9)[:, None], lambda obs: obs ** torch.arange(3)),
    "fastrl/Endless-v0": (torch.linspace(0, 1, 9)[:, None], lambda obs: obs ** torch.arange(2)),
}
envs = pytest.mark.parametrize("env_id", ENVS)


class Critic:
    """Linear in some features. Each `fit` moves it towards the least-squares answer for one batch."""

    def __init__(self, env_id):
        self.probes, self.features = ENVS[env_id]
        self.weights = torch.zeros(self.features(self.probes).shape[1])

    def __call__(self, obs):
        return self.features(obs) @ self.weights

    def fit(self, obs, target, rate):
        self.weights += rate * (torch.linalg.pinv(self.features(obs)) @ target - self.weights)


def on_policy(steps, critic):
    for batch in fb.Minibatcher(fb.AdvantageBuffer(steps, critic, size=512, gamma=GAMMA, lam=0.8), 1024, seed=0):
        yield batch["obs"], batch["value_target"]


def merged_on_policy(steps, critic):
    return on_policy(fb.StepMerger(steps, 4, stride=2, gamma=GAMMA), critic)


def off_policy(steps, critic):
    merger, buffer = fb.StepMerger(steps, 3, gamma=GAMMA), fb.ReplayBuffer(50_000, seed=0)
    for batch in fb.ExperienceReplay(merger, buffer, 2048, steps_per_batch=512):
        yield batch["obs"], batch["reward"] + batch["discount"] * critic(batch["next_obs"])


def trained(env_id, graph, change=lambda steps: steps):
    critic, stepper = Critic(env_id), fb.GymStepper(env_id, num_envs=32, seed=0)
    for count, (obs, target) in zip(range(60), graph(map(change, stepper), critic), strict=False):
        critic.fit(obs, target, rate=1 / max(count - 25, 1))
    return critic(critic.probes).numpy()


graphs = pytest.mark.parametrize("graph", [on_policy, merged_on_policy, off_policy])


@pytest.mark.long
@envs
@graphs
def test_a_critic_reaches_the_true_values_of_a_debug_env(env_id, graph):
    truth = gym.make(env_id).unwrapped.true_value(ENVS[env_id][0], GAMMA)
    np.testing.assert_allclose(trained(env_id, graph), truth, rtol=0.03)


@graphs
def test_a_critic_misses_the_true_values_if_truncation_is_made_terminal(graph):
    values = trained("fastrl/Endless-v0", graph, lambda steps: steps.set("terminated", steps["truncated"]))
    assert values.max() < 0.7 / (1 - GAMMA)


@envs
def test_the_true_critic_gives_the_true_advantages(env_id):
    env, stepper = gym.make(env_id).unwrapped, fb.GymStepper(env_id, num_envs=8, seed=0)
    rows = next(fb.AdvantageBuffer(stepper, lambda obs: env.true_value(obs, GAMMA), size=4000, gamma=GAMMA, lam=0))
    truth = env.true_advantage(rows["obs"], rows["action"], GAMMA)
    np.testing.assert_allclose(rows["advantage"], truth, atol=1e-5)
    assert abs(truth.mean()) <= 4 * truth.std() / len(truth) ** 0.5


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
@envs
def test_the_debug_envs_pass_gymnasiums_check(env_id):
    check_env(gym.make(env_id).unwrapped)
