"""Small real envs, and every way of vectorising them."""

import copy
import itertools
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv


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
