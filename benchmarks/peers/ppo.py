"""PPO's data path: a rollout, its GAE and its minibatches, without the updates. Both sides call one policy.

The limit is a loop that only steps the envs and calls that policy.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import Tensor

import fastrl_buffers as fb

from ..harness import Jobs
from ..rows import BATCH
from .atari import make_pong
from .estimators import GAMMA, LAM
from .loops import bare_envs, make_cartpole, matching

ENVS, STEPS, EPOCHS = 8, 128, 4
LEARNER_KEYS = ("obs", "action", "log_prob", "value", "advantage", "value_target")  # All that SB3's batches have.


def choose(logits: Tensor) -> dict[str, Tensor]:
    log_probs = logits.log_softmax(1)
    action = log_probs.exp().multinomial(1)
    return {"action": action[:, 0], "log_prob": log_probs.gather(1, action)[:, 0]}


class LeanMlpPolicy(ActorCriticPolicy):
    """The networks of SB3's MlpPolicy, without the checks and distribution objects that take most of its time.

    The actor and the critic share no layer. SB3 asks for the values at every step, and AdvantageBuffer once a rollout.
    """

    def act(self, obs: Tensor) -> dict[str, Tensor]:
        return choose(self.action_net(self.mlp_extractor.policy_net(obs)))

    def predict_values(self, obs: Tensor) -> Tensor:
        return self.value_net(self.mlp_extractor.value_net(obs))

    def forward(self, obs: Tensor) -> tuple[Tensor, ...]:
        chosen = self.act(obs)
        return chosen["action"], self.predict_values(obs), chosen["log_prob"]


class LeanCnnPolicy(ActorCriticCnnPolicy):
    """The same for SB3's CnnPolicy. The actor and the critic share a NatureCNN, so each action comes with a value."""

    def act(self, obs: Tensor) -> dict[str, Tensor]:
        features = self.features_extractor(obs / 255)
        return choose(self.action_net(features)) | {"value": self.value_net(features)}

    def predict_values(self, obs: Tensor) -> Tensor:
        return self.value_net(self.features_extractor(obs / 255))

    def forward(self, obs: Tensor) -> tuple[Tensor, ...]:
        chosen = self.act(obs)
        return chosen["action"], chosen["value"], chosen["log_prob"]


class Playback(gym.Env):
    """Plays back 200 steps of recorded frames at a time. The emulator would hide the data path behind its own time."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(6)

    def __init__(self, stacks: np.ndarray) -> None:
        self._stacks = stacks
        self._place = self._end = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        if seed is not None:  # Each env has a stretch of the recording to itself.
            self._place = seed * len(self._stacks) // ENVS
        self._end = self._place + 200
        return self._stacks[self._place % len(self._stacks)].copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._place += 1
        obs = self._stacks[self._place % len(self._stacks)].copy()
        return obs, float(action == self._place % 6), self._place == self._end, False, {}


def recorded_pong(steps: int = ENVS * STEPS) -> np.ndarray:
    """Returns stacks of real frames. Two pixels of each hold its position, by which the results are compared."""
    with fb.GymStepper(make_pong(), seed=0, max_steps=steps) as stepper:
        stacks = np.concatenate([item["obs"].numpy() for item in stepper])
    stacks[:, 0, 0, 0], stacks[:, 0, 0, 1] = np.divmod(np.arange(len(stacks)), 256)
    return stacks


def cartpole() -> Jobs:
    return data_path(make_cartpole, LeanMlpPolicy, reuse_values=False)


def pixels() -> Jobs:
    return data_path(partial(Playback, recorded_pong()), LeanCnnPolicy, reuse_values=True)


def data_path(make_env: Callable[[], gym.Env], policy_class: type, *, reuse_values: bool) -> Jobs:
    env = DummyVecEnv([make_env] * ENVS)
    model = PPO(policy_class, env, n_steps=STEPS, gamma=GAMMA, gae_lambda=LAM, seed=0, device="cpu")
    callback = model._setup_learn(STEPS * ENVS, ConvertCallback(None))[1]  # noqa: SLF001
    policy, critic = model.policy.act, model.policy.predict_values

    def their_batches() -> Any:
        model.collect_rollouts(env, callback, model.rollout_buffer, STEPS)
        for _ in range(EPOCHS):
            yield from model.rollout_buffer.get(BATCH)

    pipe = fb.GymStepper(make_env, policy, num_envs=ENVS, seed=0)
    pipe = fb.AdvantageBuffer(pipe, critic, size=STEPS * ENVS, gamma=GAMMA, lam=LAM, reuse_values=reuse_values)
    pipe = fb.Minibatcher(pipe, BATCH, epochs=EPOCHS, keys=LEARNER_KEYS, seed=0)

    def our_batches() -> Any:
        for _ in range(EPOCHS * STEPS * ENVS // BATCH):
            yield next(pipe)

    torch.manual_seed(0)
    rows = torch.cat([*our_batches()])
    torch.manual_seed(0)
    batches = [*their_batches()]
    assert len(rows) == sum(len(batch.actions) for batch in batches)
    for batch in batches:
        same, known = matching(rows, batch.observations.numpy())
        columns = {"log_prob": batch.old_log_prob, "advantage": batch.advantages, "value_target": batch.returns}
        for key, column in columns.items():
            torch.testing.assert_close(same[key], column[known], atol=1e-4, rtol=1e-4)

    step = bare_envs(make_env, ENVS)
    obs = step(np.zeros(ENVS, np.int64))

    @torch.no_grad()
    def bare() -> None:
        nonlocal obs
        for _ in range(STEPS):
            obs = step(policy(torch.from_numpy(np.array(obs)))["action"].numpy())

    # As in a learner's loop, each batch is dropped when the next one comes.
    return {"us": lambda: sum(1 for _ in our_batches()), "SB3": lambda: sum(1 for _ in their_batches()), "limit": bare}
