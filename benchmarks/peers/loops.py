"""The data path of off-policy learning on CartPole. The limit is a loop that only steps the envs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import tianshou.data as ts
import torch
from stable_baselines3.common import buffers as sb3
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict import TensorDict
from tianshou.algorithm import Algorithm

import fastrl_buffers as fb

from ..harness import Jobs
from ..rows import BATCH, CAPACITY
from .estimators import GAMMA

make_cartpole = partial(gym.make, "CartPole-v1")


def bare_envs(make_env: Callable[[], gym.Env], num_envs: int) -> Callable[[np.ndarray], list[Any]]:
    """Returns a function that steps each env, resets those that end, and returns the observations."""
    envs = [make_env() for _ in range(num_envs)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def step(action: np.ndarray) -> list[Any]:
        results = [env.step(action[i]) for i, env in enumerate(envs)]
        return [env.reset()[0] if result[2] or result[3] else result[0] for env, result in zip(envs, results)]

    return step


def tianshou_loop(action: np.ndarray, ours: TensorDict) -> Callable[[], Any]:
    """Uses Tianshou's buffer and n-step returns, without its slower Collector. Every state's value is 1."""
    env = DummyVecEnv([make_cartpole] * len(action))
    env.seed(0)
    buffer, obs, never = ts.VectorReplayBuffer(CAPACITY, len(action)), env.reset(), np.zeros(len(action), np.bool_)

    def step() -> None:
        nonlocal obs
        new_obs, reward, done, infos = env.step(action)
        next_obs = new_obs.copy()
        for i in done.nonzero()[0]:
            next_obs[i] = infos[i]["terminal_observation"]
        buffer.add(ts.Batch(obs=obs, act=action, rew=reward, terminated=done, truncated=never, obs_next=next_obs))
        obs = new_obs

    def sample() -> ts.Batch:
        batch, places = buffer.sample(BATCH)
        return Algorithm.compute_nstep_return(batch, buffer, places, lambda _, at: torch.ones(len(at)), GAMMA, 3)

    for _ in range(100_100 // len(action)):
        step()
    batch = sample()
    same, known = matching(ours, batch.obs)
    torch.testing.assert_close(same["reward"] + same["discount"], batch.returns[known, 0])
    return lambda: (step(), sample())


def matching(held: TensorDict, obs: np.ndarray) -> tuple[TensorDict, torch.Tensor]:
    """Returns our rows that have these observations, and a mask of the observations that were found."""
    position = {row.tobytes(): i for i, row in enumerate(held["obs"].numpy())}
    found = torch.tensor([position.get(row.tobytes(), -1) for row in obs])
    assert (found >= 0).sum() > 0.95 * len(obs)
    return held[found[found >= 0]], found >= 0


def loop(num_envs: int) -> Jobs:
    """Step CartPole, store, and sample 256 3-step rows, from buffers that hold 100,000 at the start."""
    action = np.arange(num_envs) % 2
    steps = fb.StepMerger(fb.GymStepper("CartPole-v1", lambda obs: action, num_envs=num_envs, seed=0), 3, gamma=GAMMA)
    buffer = fb.ReplayBuffer(CAPACITY, seed=0)
    ours = fb.ExperienceReplay(steps, buffer, BATCH, warmup=100_000, steps_per_batch=num_envs)
    next(ours)

    env = DummyVecEnv([make_cartpole] * num_envs)
    spaces = env.observation_space, env.action_space
    theirs = sb3.NStepReplayBuffer(CAPACITY, *spaces, "cpu", n_envs=num_envs, n_steps=3, gamma=GAMMA)
    env.seed(0)
    obs = env.reset()

    def step() -> None:
        nonlocal obs
        new_obs, reward, done, infos = env.step(action)
        next_obs = new_obs.copy()
        for i in done.nonzero()[0]:
            next_obs[i] = infos[i]["terminal_observation"]
        theirs.add(obs, next_obs, action, reward, done, infos)
        obs = new_obs

    for _ in range(100_100 // num_envs):
        step()
    held, batch = buffer[:], theirs.sample(BATCH)
    same, known = matching(held, batch.observations.numpy())
    torch.testing.assert_close(same["next_obs"], batch.next_observations[known])
    torch.testing.assert_close(same["reward"], batch.rewards[known, 0])
    torch.testing.assert_close(same["discount"], (batch.discounts * (1 - batch.dones))[known, 0])
    return {
        "us": partial(next, ours),
        "SB3": lambda: (step(), theirs.sample(BATCH)),
        "Tianshou": tianshou_loop(action, held),
        "limit": partial(bare_envs(make_cartpole, num_envs), action),
    }
