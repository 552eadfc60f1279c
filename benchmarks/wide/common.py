"""The data and the plain loops that the jobs share."""

import itertools
import tempfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from tensordict import TensorDict

import fastrl_buffers as fb

GAMMA, ROWS = 0.99, 200_000
RNG = np.random.default_rng(0)
SCRATCH = tempfile.TemporaryDirectory(prefix="wide-")
_NUMBERS = itertools.count()
cartpole = partial(gym.make, "CartPole-v1")
close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def box(*shape):
    return Box(-np.inf, np.inf, shape, np.float32)


def path(name):
    return Path(SCRATCH.name, name)


def new_path():
    return path(f"out{next(_NUMBERS)}-v0")


def repeat(function, times):
    def run():
        for _ in range(times):
            function()

    return run


def stream(lanes, steps, length, width=17):
    """Arrays `[steps, lanes, ...]` of staggered episodes of `length` steps, whose keys are in the stepper's form."""
    age = np.arange(steps)[:, None] + RNG.integers(length, size=lanes) * (lanes > 1)
    obs, episode = floats(steps + 1, lanes, width), age // length
    return {
        "obs": obs[:-1],
        "next_obs": obs[1:],
        "action": floats(steps, lanes, 6),
        "reward": floats(steps, lanes),
        "terminated": age % length == length - 1,
        "truncated": np.zeros((steps, lanes), bool),
        "env_id": np.tile(np.arange(lanes), (steps, 1)),
        "episode_id": episode,
        "step_id": np.where(episode == 0, np.arange(steps)[:, None], age % length),
    }


def flat(arrays):
    return {key: value.reshape(-1, *value.shape[2:]) for key, value in arrays.items()}


def as_steps(arrays):
    return TensorDict({key: torch.tensor(value) for key, value in arrays.items()}, [len(arrays["reward"])])


def tensors(arrays):
    return {key: torch.from_numpy(value) for key, value in arrays.items()}


class Ring:
    """The plain numpy buffer of Spinning Up or CleanRL, `[time, ...]`."""

    def __init__(self, capacity):
        self.capacity, self.count, self.columns = capacity, 0, None

    def add(self, **row):
        if self.columns is None:
            self.columns = {k: np.zeros((self.capacity, *np.shape(v)), np.asarray(v).dtype) for k, v in row.items()}
        at, columns = self.count % self.capacity, self.columns
        for key, value in row.items():
            columns[key][at] = value
        self.count += 1


class DictEnv(gym.Env):
    def __init__(self, keys):
        self.observation_space, self.action_space = Dict({f"k{i}": box(4) for i in range(keys)}), Discrete(2)
        self.obs, self.age = {key: np.ones(4, np.float32) for key in self.observation_space}, 0

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return dict(self.obs), {}

    def step(self, action):
        self.age += 1
        return dict(self.obs), 1.0, self.age == 100, False, {}


def recorded(lanes, length=50, ids=True):
    """Two endless streams of the same steps: TensorDicts, and dicts of arrays. Without `ids`, only `env_id` stays."""
    arrays = stream(lanes, 5 * length, length)
    arrays["episode_id"] %= 4  # The last four episodes' worth then repeat without a break.
    keys = [*arrays] if ids else [*arrays][:7]
    steps = [{key: arrays[key][t] for key in keys} for t in range(length, 5 * length)]
    return itertools.cycle([*map(as_steps, steps)]), itertools.cycle(steps)


def stepper(lanes, **options):
    action = np.arange(lanes) % 2
    return fb.GymStepper("CartPole-v1", lambda obs: action, num_envs=lanes, seed=0, **options)


def plain_stepper(make, lanes, act, after=None):
    """`act(obs, done)` gives the actions and extras, and `after(infos)` more extras."""
    envs, ring = [make() for _ in range(lanes)], Ring(128)
    obs, done = np.stack([env.reset(seed=i)[0] for i, env in enumerate(envs)]), np.ones(lanes, bool)

    def step():
        nonlocal obs, done
        with torch.no_grad():
            action, extras = act(torch.from_numpy(obs), done)
        following, reward, terminated, truncated, infos = zip(*(env.step(a) for env, a in zip(envs, action)))
        following, done = np.array(following), np.logical_or(terminated, truncated)
        ring.add(
            obs=obs,
            next_obs=following,
            action=action,
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            **extras,
            **(after(infos) if after else {}),
        )
        obs = following.copy()
        for i in done.nonzero()[0]:
            obs[i] = envs[i].reset()[0]
        return following

    return step


def filled(**options):
    buffer, columns = fb.ReplayBuffer(ROWS, **options), flat(stream(8, ROWS // 8, 200))
    buffer.add(columns)
    return buffer, columns


def consume(pipe, rows):
    def run():
        count = 0
        while count < rows:
            count += next(pipe).numel()

    return run
