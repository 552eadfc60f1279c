"""Small real envs, and every way of vectorising them."""

import copy
import itertools
import os
import random
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from pettingzoo import ParallelEnv

import fastrl_buffers as fb

TAXI = max(name for name in gym.registry if name.startswith("Taxi-"))  # Its version differs with gymnasium's.


class Counting(gym.Env):
    """obs = 10 * episode + t, with episodes from 1, in one array that it overwrites. `end` names its flag."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(3)

    def __init__(self, length=2, end="truncated", rewards=(1,), faults=()):
        self.length, self.end, self.rewards, self.faults = length, end, itertools.cycle(rewards), dict(faults)
        self.obs, self.episode, self.calls, self.closes, self.seeds = np.zeros(1, np.float32), 0, 0, 0, []

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        self.episode, self.t = self.episode + 1, 0
        self.obs[:] = 10 * self.episode
        return self.obs, {"t": -1, "only_at_reset": 1}

    def step(self, action):
        self.t, self.calls = self.t + 1, self.calls + 1
        self.obs += 1
        if self.calls in self.faults:
            raise self.faults[self.calls]
        over = self.t == self.length
        info = {"t": self.t} | ({"score": {"final": 0.5}} if over else {})
        return self.obs, next(self.rewards), over and self.end == "terminated", over and self.end == "truncated", info

    def close(self):
        self.closes += 1


class Echo(gym.Env):
    """Observes the action that it was given, which must lie in its space. Episodes last two steps."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        return action, 0.0, False, self.t == 2, {}


def make_all(factories):
    return [factory() for factory in factories]


def copying(factory):
    return gym.wrappers.TransformObservation(factory(), copy.deepcopy, None)


def vectorise(kind, factories, **options):
    """Workers that reset within the step lose a final observation that the env overwrites, so they get copies."""
    if kind is AsyncVectorEnv and options["autoreset_mode"] is AutoresetMode.SAME_STEP:
        factories = [partial(copying, factory) for factory in factories]
    return kind(factories, **options)


VECTORS = {
    f"{name}-{mode.name}": partial(vectorise, kind, autoreset_mode=mode, **options)
    for mode in AutoresetMode
    for name, kind, options in (
        ("sync", SyncVectorEnv, {"copy": False}),
        ("async", AsyncVectorEnv, {"copy": False}),
        ("piped", AsyncVectorEnv, {"shared_memory": False}),
    )
}
FORMS = {"list": make_all} | VECTORS


LENGTHS = (2, 1, 3)


class CountingTensors(VectorEnv):
    """Three `Counting` envs as a simulator has them: in tensors that it overwrites, and with no branch on them."""

    num_envs, single_observation_space, single_action_space = 3, Counting.observation_space, Counting.action_space

    def __init__(self, device="cpu", mode=AutoresetMode.SAME_STEP, final="final_obs", actions=None):
        self.autoreset_mode, self.final, self.single_action_space = mode, final, actions or self.single_action_space
        self.lengths = torch.tensor(LENGTHS, device=device)
        self.t, self.episode, self.over = (torch.zeros_like(self.lengths) for _ in range(3))
        self.obs, self.choices = torch.zeros(3, 1, device=device), torch.arange(3, device=device)

    def renew(self, mask):
        self.episode += mask
        self.t *= ~mask
        return self.obs.copy_((10 * self.episode + self.t)[:, None])

    def info(self):
        return {"t": self.t.clone(), "legal": self.t[:, None] % 3 == self.choices}

    def reset(self, *, seed=None, options=None):
        self.over = self.t < 0
        return self.renew((options or {}).get("reset_mask", ~self.over)), self.info()

    def step(self, action):
        self.action = action
        self.t += 1
        self.renew(self.over & (self.autoreset_mode is AutoresetMode.NEXT_STEP))
        self.over, info = self.t == self.lengths, self.info()
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            final = {self.final: self.obs + 99 * ~self.over[:, None], "final_info": info}
            self.renew(self.over)
            info = self.info() | final
        return self.obs, torch.ones_like(self.obs[:, 0]).half(), self.t < 0, self.over, info


NESTED = spaces.Dict(
    a=spaces.Dict(b=spaces.Box(0, 3, (2,))), t=spaces.Tuple((spaces.Discrete(4), spaces.MultiBinary(2)))
)


class Troubled(Counting):
    """Tells its process id, sleeps `delay` a step, and calls `trouble` at step `at` of its life."""

    def __init__(self, length=50, delay=0.0, at=None, trouble=None, farewell=None):
        super().__init__(length)
        self.delay, self.at, self.trouble, self.farewell = delay, at, trouble, farewell

    def step(self, action):
        with fb.timed("physics"):
            time.sleep(self.delay)
        if self.calls + 1 == self.at:
            self.at = None
            self.trouble()
        *results, info = super().step(action)
        return *results, info | {"pid": os.getpid()}

    def close(self):
        if self.farewell:
            Path(self.farewell, str(os.getpid())).touch()


class Weather(gym.Env):
    """It has a generator of its own, which its first reset makes. With `hidden`, only the reward tells of it."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, hidden=False):
        self.hidden = hidden

    def reset(self, *, seed=None, options=None):
        self.own, self.t = getattr(self, "own", None) or random.Random(seed), 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t, value = self.t + 1, self.own.random()
        return np.full(1, 0 if self.hidden else value, np.float32), value * self.hidden, self.t == 4, False, {}


class Hooked(Weather):
    def state_dict(self):
        return self.own.getstate()

    def load_state_dict(self, state):
        self.own = random.Random()
        self.own.setstate(state)


class Party(ParallelEnv):
    """Each agent follows a text, a character for each moment from the reset on.

    "+" is present, "x" just terminated, "t" just truncated, and " " absent. obs = 10 * agent + t + 1, and an agent's
    reward is its number + 1.
    """

    def __init__(self, *texts):
        self.texts = dict(zip("abc", texts or ("++x", "+++t"), strict=False))
        self.possible_agents, self.state_space = list(self.texts), spaces.Box(0, 99, (1,))

    def observation_space(self, agent):
        return spaces.Box(0, 99, ())

    def action_space(self, agent):
        return spaces.Discrete(2)

    def state(self):
        return np.array([self.t], np.float64)

    def results(self):
        now = {name: mark for name, text in self.texts.items() if (mark := text[self.t : self.t + 1].strip())}
        self.agents, number = [name for name, mark in now.items() if mark == "+"], "abc".index
        return (
            {name: np.float32(10 * number(name) + self.t + 1) for name in now},
            {name: number(name) + 1 for name in now},
            {name: mark == "x" for name, mark in now.items()},
            {name: mark == "t" for name, mark in now.items()},
            {name: {"t": self.t} for name in now},
        )

    def reset(self, seed=None, options=None):
        self.t = 0
        return self.results()[::4]

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        return self.results()


def plain_loop(seed, count):
    env, rows = gym.make("CartPole-v1", max_episode_steps=25), []
    obs, _ = env.reset(seed=seed)
    while len(rows) < count:
        next_obs, _, terminated, truncated, _ = env.step(int(obs[0] * 1e4) % 2)
        rows.append((obs.tolist(), next_obs.tolist(), terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    return rows
