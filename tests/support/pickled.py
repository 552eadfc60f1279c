"""Objects to pickle in mid-run. It uses only the public API, so that a release can make a stored file of them."""

from itertools import islice

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict

import fastrl_buffers as fb
from fastrl_buffers import sb3

SPACES = spaces.Box(0, 99, (2, 5)), spaces.Discrete(99), "cpu", 2
BUFFERS = {
    "sb3": lambda: sb3.ReplayBuffer(100, *SPACES, seed=0),
    "sb3, pooled, 3-step": lambda: sb3.ReplayBuffer(100, *SPACES, True, n_steps=3, gamma=0.5, seed=0),
    "prioritized": lambda: fb.ReplayBuffer(100, sampler=fb.Prioritized(), seed=0),
    "sequences": lambda: fb.ReplayBuffer(100, sampler=fb.Prioritized(), unit=fb.Sequences(3), seed=0),
}


def feed(buffer, times):
    for t in times:
        obs, done = np.full((2, 2, 5), t, np.float32), t % np.array([7, 11]) == 6
        if isinstance(buffer, sb3.ReplayBuffer):
            buffer.add(obs, obs + 1, np.array([t, t]), np.float32([t, -t]), done, [{}, {}])
        else:
            rows = {"obs": obs, "env_id": np.arange(2), "terminated": done, "truncated": done & False}
            buffer.add(rows, error=np.float32([t, 1]))
    return buffer


def filled(name):
    return feed(BUFFERS[name](), range(70))


def frames():
    """Items whose observations are two colour images, with a bar that moves down."""
    images = torch.zeros(62, 20, 20, 3, dtype=torch.uint8)
    images[range(62), torch.arange(62) % 20] = torch.arange(62, dtype=torch.uint8)[:, None, None] * 4
    stacks = torch.stack([images[:-1], images[1:]], 1)
    return list(TensorDict(obs=stacks[:-1], next_obs=stacks[1:], x=torch.arange(60), batch_size=[60]).split(5))


def sprites():
    """Rows whose frames are a dot that moves over a busy background. Their size is no multiple of four."""
    images = (torch.arange(35 * 37) ** 2 % 251).to(torch.uint8).repeat(41, 1)
    images[range(41), -1 - 31 * torch.arange(41)] = 255
    return TensorDict(obs=images[:-1].view(40, 35, 37), next_obs=images[1:].view(40, 35, 37), batch_size=[40])


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=9)


def goal_reward(achieved, desired, info):
    return -(achieved - desired).abs().sum(-1)


def replay(source, capacity=30, **options):
    return fb.ExperienceReplay(source, fb.ReplayBuffer(capacity, seed=0, **options), 4, steps_per_batch=3)


def steps(*without):
    return [item.exclude(*without) for item in fb.GymStepper(cartpole, seed=0, max_steps=150)]


def with_goals():
    items = steps()
    for item in items:
        for key in ("obs", "next_obs"):
            item[key] = {"achieved_goal": item[key][:, :2], "desired_goal": torch.zeros(1, 2)}
    return items


def with_frames(*without):
    items = steps(*without)
    for item in items:
        for key in ("obs", "next_obs"):
            item[key] = item[key][:, :, None, None].repeat(1, 1, 3, 2)
    return items


def mixed():
    fixed = fb.fill(steps(), fb.ReplayBuffer(150, seed=1, freeze_when_full=True))
    return fb.ExperienceReplay(steps(), fb.Mixer([fb.ReplayBuffer(9, seed=0), fixed], [1, 2]), 5, steps_per_batch=4)


GRAPHS = {
    "3-step prioritized": lambda: replay(fb.StepMerger(steps()), sampler=fb.Prioritized(normalize="buffer")),
    "distinct rows": lambda: replay(fb.FrameSkip(steps(), 2), sampler=fb.Uniform(replacement=False)),
    "episodes": lambda: replay(steps(), unit=fb.Episodes(2)),
    "hindsight": lambda: replay(with_goals(), unit=fb.Hindsight(goal_reward, length=2)),
    "frames without ids": lambda: replay(
        with_frames("env_id", "episode_id", "step_id"),
        sampler=fb.Prioritized(),
        unit=fb.Sequences(3, burn_in=1, stride=2, prioritize_ends=True),
        optimize_memory=True,
    ),
    "mixer": mixed,
}


def in_mid_run(name):
    torch.manual_seed(0)
    graph = GRAPHS[name]()
    list(islice(graph, 13))
    return graph
