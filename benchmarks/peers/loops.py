"""Whole data paths on CartPole. The limit is a loop that only steps the envs and calls the policy, if any."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import tianshou.data as ts
import torch
from stable_baselines3 import PPO
from stable_baselines3.common import buffers as sb3
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict import TensorDict
from tianshou.algorithm import Algorithm

import fastrl_buffers as fb

from ..harness import Jobs
from ..rows import BATCH, CAPACITY
from .estimators import GAMMA, LAM


def bare_envs(num_envs: int) -> Callable[[np.ndarray], list[Any]]:
    """Returns a function that steps each env, resets those that end, and returns the observations."""
    envs = [gym.make("CartPole-v1") for _ in range(num_envs)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def step(action: np.ndarray) -> list[Any]:
        results = [env.step(action[i]) for i, env in enumerate(envs)]
        return [env.reset()[0] if result[2] or result[3] else result[0] for env, result in zip(envs, results)]

    return step


def tianshou_loop(action: np.ndarray, ours: TensorDict) -> Callable[[], Any]:
    """Uses Tianshou's buffer and n-step returns, without its slower Collector. Every state's value is 1."""
    env = DummyVecEnv([partial(gym.make, "CartPole-v1")] * len(action))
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

    env = DummyVecEnv([partial(gym.make, "CartPole-v1")] * num_envs)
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
        "limit": partial(bare_envs(num_envs), action),
    }


class LeanPolicy(ActorCriticPolicy):
    """The networks of SB3's MlpPolicy, without the checks and distribution objects that take most of its time."""

    def act(self, obs: torch.Tensor) -> dict[str, torch.Tensor]:
        log_probs = self.action_net(self.mlp_extractor.policy_net(obs)).log_softmax(1)
        action = log_probs.exp().multinomial(1)
        return {"action": action[:, 0], "log_prob": log_probs.gather(1, action)[:, 0]}

    def predict_values(self, obs: torch.Tensor) -> torch.Tensor:
        return self.value_net(self.mlp_extractor.value_net(obs))

    def forward(self, obs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        chosen = self.act(obs)
        return chosen["action"], self.predict_values(obs), chosen["log_prob"]


def on_policy(num_envs: int = 8, steps: int = 128, epochs: int = 4) -> Jobs:
    """A rollout, its GAE and its minibatches, without the updates. Both sides call one LeanPolicy.

    SB3 asks for the values at every step, and AdvantageBuffer once a rollout.
    """
    env = DummyVecEnv([partial(gym.make, "CartPole-v1")] * num_envs)
    model = PPO(LeanPolicy, env, n_steps=steps, gamma=GAMMA, gae_lambda=LAM, seed=0, device="cpu")
    callback = model._setup_learn(steps * num_envs, ConvertCallback(None))[1]  # noqa: SLF001

    def theirs() -> list[Any]:
        model.collect_rollouts(env, callback, model.rollout_buffer, steps)
        return [batch for _ in range(epochs) for batch in model.rollout_buffer.get(BATCH)]

    policy = model.policy.act
    pipe = fb.GymStepper("CartPole-v1", policy, num_envs=num_envs, seed=0)
    pipe = fb.AdvantageBuffer(pipe, model.policy.predict_values, size=steps * num_envs, gamma=GAMMA, lam=LAM)
    pipe = fb.Minibatcher(pipe, BATCH, epochs=epochs, seed=0)

    def ours() -> list[Any]:
        return [next(pipe) for _ in range(epochs * steps * num_envs // BATCH)]

    torch.manual_seed(0)
    rows = torch.cat(ours())
    torch.manual_seed(0)
    batches = theirs()
    assert len(rows) == sum(len(batch.actions) for batch in batches)
    for batch in batches:
        same, known = matching(rows, batch.observations.numpy())
        for key, column in (
            ("log_prob", batch.old_log_prob),
            ("advantage", batch.advantages),
            ("value_target", batch.returns),
        ):
            torch.testing.assert_close(same[key], column[known], atol=1e-4, rtol=1e-4)

    step = bare_envs(num_envs)
    obs = step(np.zeros(num_envs, np.int64))

    @torch.no_grad()
    def bare() -> None:
        nonlocal obs
        for _ in range(steps):
            obs = step(policy(torch.from_numpy(np.array(obs)))["action"].numpy())

    return {"us": ours, "SB3": theirs, "limit": bare}
