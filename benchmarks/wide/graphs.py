"""Whole graphs, with a stage or a merge of the user's."""

import itertools
from functools import partial

import numpy as np
import torch
from gymnasium.spaces import Discrete
from stable_baselines3.common import buffers as sb3
from stable_baselines3.common.vec_env import DummyVecEnv
from torchdata.nodes import Mapper

import fastrl_buffers as fb

from .common import GAMMA, ROWS, box, cartpole, stepper
from .timing import job


def shaped(steps):
    return steps.clone(False).set("reward", steps["reward"] / 10)


class Shape(fb.Pipe):
    def next(self):
        return shaped(next(self.source))


def with_all_actions(window, gamma):
    return fb.first_last(window, gamma).set("actions", window["action"])


MIDDLES = {
    "none": lambda steps: steps,
    "pipe": Shape,
    "map": lambda steps: steps.map(lambda item: {"reward": item["reward"] / 10}),
    "generator": lambda steps: (shaped(item) for item in steps),
    "mapper": lambda steps: Mapper(steps, shaped),
    "nanguard": fb.NanGuard,
    "interleave": lambda steps: fb.Interleave([steps]),
}


def our_loop(lanes, middle="none", **merging):
    rows = fb.StepMerger(MIDDLES[middle](stepper(lanes)), 3, gamma=GAMMA, **merging)
    return partial(next, fb.ExperienceReplay(rows, fb.ReplayBuffer(ROWS), 256, warmup=300, steps_per_batch=lanes))


def sb3_loop(lanes):
    env, action = DummyVecEnv([cartpole] * lanes), np.arange(lanes) % 2
    buffer = sb3.NStepReplayBuffer(ROWS, box(4), Discrete(2), "cpu", n_envs=lanes, n_steps=3, gamma=GAMMA)
    obs = env.reset()

    def step():
        nonlocal obs
        new, reward, done, infos = env.step(action)
        following = new.copy()
        for i in done.nonzero()[0]:
            following[i] = infos[i]["terminal_observation"]
        buffer.add(obs, following, action, reward, done, infos)
        obs = new
        return buffer.sample(256)

    return step


def our_rollouts(lanes, middle):
    return partial(next, fb.AdvantageBuffer(MIDDLES[middle](stepper(lanes)), torch.nn.Linear(4, 1), size=128 * lanes))


@job(("none", 1), ("none", 8), ("pipe", 1), ("pipe", 8), ("map", 1), ("map", 8), ("merge", 1), ("merge", 8))
def loop_vs_sb3(middle, lanes):
    """Step, 3-step, add and sample 256, with a stage or a merge of the user's. Peer: SB3's loop."""
    return our_loop(lanes, merge=with_all_actions) if middle == "merge" else our_loop(lanes, middle), sb3_loop(lanes)


@job(*itertools.product(("pipe", "generator", "mapper", "nanguard", "interleave"), (1,)), ("pipe", 8))
def loop_vs_tuned(middle, lanes):
    """The same. Peer: our own graph without that stage."""
    return our_loop(lanes, middle), our_loop(lanes)


@job(("pipe", 1), ("pipe", 8), ("nanguard", 1), ("nanguard", 8))
def rollout_vs_tuned(middle, lanes):
    """128 steps and their GAE. Peer: our own graph without that stage."""
    return our_rollouts(lanes, middle), our_rollouts(lanes, "none")
