"""An actor and a learner that share a folder, of which one or the other is killed at random moments."""

import multiprocessing
import os
import random
import signal
import time

import gymnasium as gym
import numpy as np
import torch

import fastrl_buffers as fb
from tests.support.datasets import tags_in

LENGTH, MOST_EPISODES = 6, 100_000


class TaggedRobot(gym.Env):
    """Each episode takes the next tag, which is its every action and the shade of its frames."""

    observation_space = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = gym.spaces.Box(0, MOST_EPISODES, ())

    def __init__(self, last_tag=None):
        self.last_tag = multiprocessing.RawValue("q", 0) if last_tag is None else last_tag

    def reset(self, *, seed=None, options=None):
        self.last_tag.value += 1
        self.tag, self.steps = self.last_tag.value, 0
        return np.full((16, 16, 3), self.tag % 251, np.uint8), {}

    def step(self, action):
        self.steps += 1
        frame, info = np.full((16, 16, 3), self.tag % 251, np.uint8), {"executed": np.float32(self.tag)}
        return frame, 0.0, self.steps == LENGTH, False, info


def robot_steps(robot=None, **options):
    return fb.GymStepper(robot or TaggedRobot(), action_from_info="executed", **options)


def act(folder, last_tag, is_saved):
    policy, weights, ended = torch.nn.Linear(2, 2), fb.Weights(folder / "weights"), []
    steps = fb.WriteLeRobot(robot_steps(TaggedRobot(last_tag), rate=200), folder / "episodes", task="Go on.")
    for item in steps:
        if item["terminated"]:
            ended.append(int(item["action"]))
            version = weights.load_into(policy)
            assert not version or policy.weight.unique().tolist() == policy.bias.unique().tolist()
        is_saved[ended[: steps.saved]] = 1


def learn(folder, rows_by_tag, loops):
    policy, weights = torch.nn.Linear(2, 2), fb.Weights(folder / "weights")
    arrivals, buffer = fb.follow_lerobot(folder / "episodes", wait=False), fb.ReplayBuffer(20_000)
    stored = fb.Store(arrivals, buffer)
    if (folder / "has a checkpoint").exists():
        fb.load(stored, folder / "checkpoint")
    while True:
        for _ in stored:
            if random.random() < 0.3:
                fb.save(stored, folder / "checkpoint")
                (folder / "has a checkpoint").touch()
        if len(buffer):
            rows_by_tag[:] = np.bincount(buffer[:]["action"].long(), minlength=MOST_EPISODES)
        loops += 1
        torch.nn.utils.vector_to_parameters(torch.full((6,), random.random()), policy.parameters())
        weights.publish(policy)


def warm_up(folder):
    """Loads the kernels and imports that the forks need, which would otherwise be killed before they got far."""
    list(fb.WriteLeRobot(robot_steps(rate=200, max_steps=LENGTH), folder / "episodes", task="Go on."))
    stored = fb.Store(fb.follow_lerobot(folder / "episodes", wait=False), fb.ReplayBuffer(99))
    list(stored)
    fb.save(stored, folder / "checkpoint")
    fb.load(stored, folder / "checkpoint")
    assert len(stored.buffer[:]) == LENGTH


def shared(dtype, size):
    return np.frombuffer(multiprocessing.RawArray("b", size * np.dtype(dtype).itemsize), dtype)


def kill_at_random(folder, kills, seed, inspect=lambda root, saved: None):
    """Checks after each kill that all saved episodes are in the dataset and in the learner's buffer, once.

    `inspect` is given the dataset as the kill has left it, and the saved tags. This returns the number of episodes,
    and of kills that fell in an append.
    """
    rng, fork, root = random.Random(seed), multiprocessing.get_context("fork"), folder / "episodes"
    is_saved, rows_by_tag, loops = shared(np.int8, MOST_EPISODES), shared(np.int8, MOST_EPISODES), shared(np.int64, 1)
    jobs = {act: (folder, multiprocessing.RawValue("q", 0), is_saved), learn: (folder, rows_by_tag, loops)}
    running, in_mid_append = {}, 0

    def start(side):
        running[side] = fork.Process(target=side, args=jobs[side], daemon=True)
        running[side].start()

    warm_up(folder / "warm-up")
    try:
        for side in rng.sample(list(jobs), 2):
            start(side)
        for _ in range(kills):
            time.sleep(rng.uniform(0, 0.4))
            victim, other = rng.sample(list(jobs), 2)
            os.kill(running[other].pid, signal.SIGSTOP)  # So that it repairs nothing before `inspect` has looked.
            running[victim].kill()
            running[victim].join()
            assert running[victim].exitcode == -signal.SIGKILL
            saved = np.flatnonzero(is_saved)
            in_mid_append += victim is act and (root / ".fastrl-buffers.draft").exists()
            if root.exists():
                inspect(root, saved.tolist())
            os.kill(running[other].pid, signal.SIGCONT)
            start(victim)

            wanted = loops[0] + 2  # That loop began after the kill.
            while loops[0] < wanted:
                assert all(process.is_alive() for process in running.values())
                time.sleep(0.01)
            assert rows_by_tag[saved].tolist() == [LENGTH] * len(saved)
            assert rows_by_tag.max() <= LENGTH
    finally:
        for process in running.values():
            process.kill()
            process.join()
    tags = tags_in(fb.read_lerobot, root) if root.exists() else []
    assert tags == sorted(set(tags))
    assert set(np.flatnonzero(is_saved)) | set(np.flatnonzero(rows_by_tag)) <= set(tags)
    return len(tags), in_mid_append
