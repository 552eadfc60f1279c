"""DQN's data path on real Pong: four steps, a batch of 32 3-step rows, and new priorities for them.

Each library steps an emulator of its own through the same actions. SB3 has no priorities, so it draws evenly and
updates nothing. The limit is the four steps alone.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import ale_py
import cpprb
import gymnasium as gym
import numpy as np
import tianshou.data as ts
import torch
from stable_baselines3.common import buffers as sb3
from tensordict import TensorDict
from tianshou.algorithm import Algorithm

import fastrl_buffers as fb

from ..harness import Jobs
from .estimators import GAMMA

ROWS, BATCH, STEPS, N = 8192, 32, 4, 3  # The rows take 460 MB, which is far more than any cache holds.
ALPHA, BETA = 0.6, 0.4
STACK = (4, 84, 84)
CHECKED = np.arange(0, ROWS - 100, 3)  # The rows that are compared. Each library holds them in the order of time.
ERRORS = np.random.default_rng(0).random(BATCH, np.float32)


def make_pong() -> gym.vector.VectorEnv:
    """Returns one emulator with the usual preprocessing. It resets within the step that ends an episode."""
    gym.register_envs(ale_py)
    return gym.make_vec("ALE/Pong-v5", 1, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)


def actions() -> Iterator[np.ndarray]:
    return itertools.cycle(list(np.random.default_rng(0).integers(6, size=(997, 1))))


def transitions() -> Iterator[tuple[np.ndarray, ...]]:
    """Yields the `obs`, `action`, `reward`, `next_obs` and `done` of each step, as arrays of one row."""
    env = make_pong()
    obs, _ = env.reset(seed=0)
    for action in actions():
        new_obs, reward, done, _, info = env.step(action)
        yield obs, action, reward, info["final_obs"] if done[0] else new_obs, done
        obs = new_obs


def filled(add: Callable[..., object], learn: Callable[[], object]) -> Callable[[], object]:
    """Fills a peer's buffer through `add`, and returns its job."""
    steps = transitions()
    for _ in range(ROWS - N):
        add(*next(steps))

    def job() -> None:
        for _ in range(STEPS):
            add(*next(steps))
        learn()

    return job


def check(ours: TensorDict, obs: Any, next_obs: Any, reward: Any, discount: Any) -> None:
    """Asserts that a peer's rows `CHECKED` are ours. Where the discount is 0, `next_obs` does not matter."""
    goes_on = ours["discount"].numpy() > 0
    assert not goes_on.all()
    assert ours["reward"].any()
    np.testing.assert_array_equal(obs, ours["obs"])
    np.testing.assert_array_equal(np.asarray(next_obs)[goes_on], ours["next_obs"][goes_on])
    np.testing.assert_allclose(np.ravel(reward), ours["reward"], atol=1e-6)
    np.testing.assert_allclose(np.ravel(discount), ours["discount"], atol=1e-6)


def with_sb3(ours: TensorDict) -> Callable[[], object]:
    spaces = gym.spaces.Box(0, 255, STACK, np.uint8), gym.spaces.Discrete(6)
    buffer = sb3.NStepReplayBuffer(ROWS, *spaces, "cpu", n_steps=N, gamma=GAMMA)

    def add(obs: Any, action: Any, reward: Any, next_obs: Any, done: Any) -> None:
        buffer.add(obs, next_obs, action, reward, done, [{}])

    job = filled(add, partial(buffer.sample, BATCH))
    rows = buffer._get_samples(CHECKED)  # noqa: SLF001
    check(ours, rows.observations, rows.next_observations, rows.rewards, rows.discounts * (1 - rows.dones))
    return job


def with_cpprb(ours: TensorDict) -> Callable[[], object]:
    frames = {"shape": STACK, "dtype": np.uint8}
    fields = {"obs": frames, "act": {"dtype": np.int64}, "rew": {}, "next_obs": frames, "done": {}}
    n_step = {"size": N, "gamma": GAMMA, "rew": "rew", "next": "next_obs"}
    buffer = cpprb.PrioritizedReplayBuffer(ROWS, fields, alpha=ALPHA, Nstep=n_step)

    def add(obs: Any, action: Any, reward: Any, next_obs: Any, done: Any) -> None:
        buffer.add(obs=obs, act=action, rew=reward, next_obs=next_obs, done=done)
        if done[0]:
            buffer.on_episode_end()

    job = filled(add, lambda: buffer.update_priorities(buffer.sample(BATCH, BETA)["indexes"], ERRORS))
    rows = {key: column[CHECKED] for key, column in buffer.get_all_transitions().items()}
    # cpprb leaves `done` at 0 where the episode ends with a row's third step, so those flags cannot be compared.
    done = np.where(ours["span"] == N, ours["terminated"], rows["done"][:, 0])
    check(ours, rows["obs"], rows["next_obs"], rows["rew"], GAMMA**N * (1 - done))
    return job


def with_tianshou(ours: TensorDict) -> Callable[[], object]:
    """Tianshou reads the last step's `obs_next` when it asks for the target's values. Here each value is 1."""
    buffer, next_obs = ts.PrioritizedReplayBuffer(ROWS, ALPHA, BETA), np.empty(0)

    def add(obs: Any, action: Any, reward: Any, next_obs: Any, done: Any) -> None:
        step = {"obs": obs[0], "act": action[0], "rew": reward[0], "obs_next": next_obs[0]}
        buffer.add(ts.Batch(step, terminated=done[0], truncated=False))

    def values(_: Any, places: np.ndarray) -> torch.Tensor:
        nonlocal next_obs
        next_obs = buffer.obs_next[places]
        return torch.ones(len(places))

    def learn() -> None:
        batch, places = buffer.sample(BATCH)
        Algorithm.compute_nstep_return(batch, buffer, places, values, GAMMA, N)
        buffer.update_weight(places, ERRORS)

    job = filled(add, learn)
    rows = Algorithm.compute_nstep_return(buffer[CHECKED], buffer, CHECKED, values, GAMMA, N)
    check(ours, rows.obs, next_obs, rows.returns[:, 0] - ours["discount"], ours["discount"])
    return job


def dqn() -> Jobs:
    our_actions, errors = actions(), torch.from_numpy(ERRORS)
    steps = fb.StepMerger(fb.GymStepper(make_pong(), lambda obs: next(our_actions), seed=0), N, gamma=GAMMA)
    buffer = fb.ReplayBuffer(ROWS, sampler=fb.Prioritized(ALPHA, BETA), seed=0)
    batches = fb.ExperienceReplay(steps, buffer, BATCH, warmup=ROWS - 3 * STEPS, steps_per_batch=STEPS)
    next(batches)
    rows = buffer[:][CHECKED]
    bare = transitions()
    return {
        "us": lambda: buffer.update_priority(next(batches)["index"], errors),
        "cpprb": with_cpprb(rows),
        "SB3": with_sb3(rows),
        "Tianshou": with_tianshou(rows),
        "limit": lambda: [next(bare) for _ in range(STEPS)],
    }
