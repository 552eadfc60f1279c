"""GAE on dense tensors. flashbax and cpprb have none."""

from functools import partial

import gymnasium as gym
import numpy as np
import tianshou.data as ts
import torch
from stable_baselines3.common import buffers as sb3
from tianshou.algorithm import Algorithm
from torchrl.objectives.value import functional as rl_value

import fastrl_buffers as fb

from ..harness import Jobs, fastest

GAMMA, LAM = 0.99, 0.95


def advantages(steps: int, lanes: int) -> Jobs:
    """Returns the GAE jobs. TorchRL runs the faster of its loop and its vectorised form, on batch-first tensors."""
    generator = torch.Generator().manual_seed(0)
    reward, values = torch.randn(steps, lanes, generator=generator), torch.randn(steps + 1, lanes, generator=generator)
    ended, never = torch.rand(steps, lanes, generator=generator) < 0.01, torch.zeros(steps, lanes, dtype=torch.bool)
    ours = partial(fb.gae, reward, values[:-1], values[1:], ended, never, gamma=GAMMA, lam=LAM)

    rollout = sb3.RolloutBuffer(steps, gym.spaces.Discrete(2), gym.spaces.Discrete(2), "cpu", LAM, GAMMA, lanes)
    rollout.rewards[:], rollout.values[:], rollout.episode_starts[1:] = reward, values[:-1], ended[:-1]
    baselines = partial(rollout.compute_returns_and_advantage, values[-1], ended[-1].numpy())
    baselines()
    np.testing.assert_allclose(rollout.advantages, ours()[0], atol=1e-4)

    inputs = [tensor.T.contiguous()[..., None] for tensor in (values[:-1], values[1:], reward, ended, ended)]
    forms = [
        partial(form, GAMMA, LAM, *inputs)
        for form in (rl_value.generalized_advantage_estimate, rl_value.vec_generalized_advantage_estimate)
    ]
    for form in forms:
        np.testing.assert_allclose(form()[0][..., 0].T, ours()[0], atol=1e-3)

    value, next_value, rew, done, _ = (tensor.flatten().numpy() for tensor in inputs)
    cut = (np.arange(len(done)) % steps == steps - 1) & ~done  # Its lanes lie end to end.
    buffer = ts.ReplayBuffer.from_data(rew, rew, rew, done, cut, done | cut, rew)
    batch, places = buffer.sample(0)
    tianshou = partial(Algorithm.compute_episodic_return, batch, buffer, places, next_value, value, GAMMA, LAM)
    np.testing.assert_allclose(tianshou()[1].reshape(lanes, steps).T, ours()[0], atol=1e-4)

    moved = np.ones(11 * steps * lanes, np.uint8)  # A step reads 14 bytes and writes 8.
    return {"us": ours, "SB3": baselines, "TorchRL": fastest(forms), "Tianshou": tianshou, "limit": moved.copy}
