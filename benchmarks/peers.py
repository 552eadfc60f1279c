"""Us beside cpprb, Stable-Baselines3 and TorchRL, on one thread. Results are checked before they are timed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cpprb
import gymnasium as gym
import numpy as np
import torch
import torchrl.data as rl
from stable_baselines3.common import buffers as sb3
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict import TensorDict
from torchrl.objectives.value import functional as rl_value

import fastrl_buffers as fb

from .harness import Table, race

CAPACITY, BATCH, GAMMA, LAM = 1_000_000, 256, 0.99, 0.95
OBS, ACTION = gym.spaces.Box(-np.inf, np.inf, (17,)), gym.spaces.Box(-1, 1, (6,))
Jobs = dict[str, Callable[[], Any]]


def make_rows(count: int) -> dict[str, np.ndarray]:
    """Random rows whose reward is their own position, by which a sample can be checked."""
    rng = np.random.default_rng(0)
    return {
        "obs": rng.random((count, 17), np.float32),
        "action": rng.random((count, 6), np.float32),
        "reward": np.arange(count, dtype=np.float32),
        "next_obs": rng.random((count, 17), np.float32),
        "terminated": rng.random(count) < 0.01,
        "truncated": np.zeros(count, np.bool_),
    }


def check_sample(rows: dict[str, np.ndarray], batch: Any, count: int = BATCH) -> np.ndarray:
    """Asserts that the batch holds `count` whole rows, and returns their positions."""
    if isinstance(batch, tuple):
        batch = dict(zip(("obs", "action", "next_obs", "terminated", "reward"), batch, strict=False))
    position = np.asarray(batch["reward"]).reshape(count).astype(np.int64)
    for key in ("obs", "action", "next_obs", "terminated"):
        np.testing.assert_array_equal(np.asarray(batch[key]).reshape(count, -1), rows[key][position].reshape(count, -1))
    return position


def filled(rows: dict[str, np.ndarray], sampler: Any = None) -> fb.ReplayBuffer:
    buffer = fb.ReplayBuffer(CAPACITY, sampler=sampler, seed=0)
    buffer.add(rows)
    return buffer


def filled_cpprb(rows: dict[str, np.ndarray], kind: type = cpprb.ReplayBuffer, **options: Any) -> Any:
    buffer = kind(CAPACITY, {key: {"shape": a.shape[1:] or 1, "dtype": a.dtype} for key, a in rows.items()}, **options)
    buffer.add(**rows)
    return buffer


def filled_torchrl(rows: dict[str, np.ndarray], **options: Any) -> Any:
    buffer = rl.TensorDictReplayBuffer(storage=rl.LazyTensorStorage(CAPACITY), **options)
    buffer.extend(TensorDict(rows, [CAPACITY]))
    return buffer


def sb3_add(buffer: sb3.ReplayBuffer, rows: dict[str, np.ndarray], start: int) -> Callable[[], None]:
    columns = [rows[key][start : start + 16] for key in ("obs", "next_obs", "action", "reward", "terminated")]
    return partial(buffer.add, *columns, [{}] * 16)


def uniform(rows: dict[str, np.ndarray]) -> tuple[Jobs, Jobs]:
    """Jobs that sample 256 rows, and jobs that add 16. Each library is given rows in its own format."""
    ours, cpp, torchrl = filled(rows), filled_cpprb(rows), filled_torchrl(rows)
    baselines = sb3.ReplayBuffer(CAPACITY, OBS, ACTION, "cpu", n_envs=16)
    for start in range(0, CAPACITY, 16):
        sb3_add(baselines, rows, start)()
    buffers = {"us": ours, "cpprb": cpp, "SB3": baselines, "TorchRL": torchrl}
    samples: Jobs = {name: partial(buffer.sample, BATCH) for name, buffer in buffers.items()}
    for job in samples.values():
        check_sample(rows, job())

    arrays = {key: column[100:116] for key, column in rows.items()}
    adds: Jobs = {
        "us": partial(ours.add, TensorDict(arrays, [16])),
        "cpprb": partial(cpp.add, **arrays),
        "SB3": sb3_add(baselines, rows, 100),
        "TorchRL": partial(torchrl.extend, TensorDict(arrays, [16])),
    }
    for job in adds.values():
        job()
    first_of_sb3 = (baselines.observations, baselines.actions, baselines.next_observations, baselines.dones)
    newest = [ours[-16:], {key: column[:16] for key, column in cpp.get_all_transitions().items()}, torchrl[:16]]
    for added in (*newest, tuple(column[0] for column in (*first_of_sb3, baselines.rewards))):
        assert check_sample(rows, added, 16).tolist() == list(range(100, 116))
    return samples, adds


def prioritized(rows: dict[str, np.ndarray]) -> Jobs:
    ours = filled(rows, fb.Prioritized(alpha=0.6, beta=0.4, eps=1e-6))
    cpp = filled_cpprb(rows, cpprb.PrioritizedReplayBuffer, alpha=0.6, eps=1e-6)
    errors = np.random.default_rng(1).random(CAPACITY, np.float32) + 0.01
    ours.update_priority(np.arange(CAPACITY), errors)
    cpp.update_priorities(np.arange(CAPACITY), errors)
    for batch, weight in ((ours.sample(50_000), "weight"), (cpp.sample(50_000, beta=0.4), "weights")):
        drawn, weights = errors[check_sample(rows, batch, 50_000)], np.asarray(batch[weight])
        np.testing.assert_allclose(drawn.mean(), np.average(errors, weights=errors**0.6), rtol=0.01)
        np.testing.assert_allclose(weights / weights.max(), (drawn.min() / drawn) ** (0.6 * 0.4), rtol=1e-3)

    array, tensor = errors[:BATCH], torch.from_numpy(errors[:BATCH])
    jobs: Jobs = {
        "us": lambda: ours.update_priority(ours.sample(BATCH)["index"], tensor),
        "cpprb": lambda: cpp.update_priorities(cpp.sample(BATCH, beta=0.4)["indexes"], array),
    }
    try:
        torchrl = filled_torchrl(rows, sampler=rl.PrioritizedSampler(CAPACITY, 0.6, 0.4, 1e-6))
        torchrl.update_priority(torch.arange(CAPACITY), torch.from_numpy(errors))
        check_sample(rows, torchrl.sample(BATCH))
        jobs["TorchRL"] = lambda: torchrl.update_priority(torchrl.sample(BATCH)["index"], tensor)
    except (ImportError, NameError, RuntimeError) as error:
        print(f"TorchRL's prioritized buffer is not run: {str(error).splitlines()[0][:100]}")
    return jobs


def advantages(steps: int, lanes: int) -> Jobs:
    """TorchRL runs the faster of its loop and its vectorised form, on its own batch-first layout."""
    generator = torch.Generator().manual_seed(0)
    reward, values = torch.randn(steps, lanes, generator=generator), torch.randn(steps + 1, lanes, generator=generator)
    ended, never = torch.rand(steps, lanes, generator=generator) < 0.01, torch.zeros(steps, lanes, dtype=torch.bool)
    ours = partial(fb.gae, reward, values[:-1], values[1:], ended, never, gamma=GAMMA, lam=LAM)

    rollout = sb3.RolloutBuffer(steps, gym.spaces.Discrete(2), gym.spaces.Discrete(2), "cpu", LAM, GAMMA, lanes)
    rollout.rewards[:], rollout.values[:], rollout.episode_starts[1:] = reward, values[:-1], ended[:-1]
    baselines = partial(rollout.compute_returns_and_advantage, values[-1], ended[-1].numpy())
    baselines()
    np.testing.assert_allclose(rollout.advantages, ours()[0], atol=1e-4)

    inputs = [tensor.T.contiguous()[..., None] for tensor in (values[:-1], values[1:], reward, ended, ended)]
    forms = {
        form.__name__: partial(form, GAMMA, LAM, *inputs)
        for form in (rl_value.generalized_advantage_estimate, rl_value.vec_generalized_advantage_estimate)
    }
    for form in forms.values():
        np.testing.assert_allclose(form()[0][..., 0].T, ours()[0], atol=1e-3)
    times = race(forms)
    return {"us": ours, "SB3": baselines, "TorchRL": forms[min(times, key=times.__getitem__)]}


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
    held = buffer[:]
    position = {row.tobytes(): i for i, row in enumerate(held["obs"].numpy())}
    batch = theirs.sample(BATCH)
    found = torch.tensor([position.get(row.tobytes(), -1) for row in batch.observations.numpy()])
    same, known = held[found[found >= 0]], found >= 0
    assert known.sum() > 0.95 * BATCH
    torch.testing.assert_close(same["next_obs"], batch.next_observations[known])
    torch.testing.assert_close(same["reward"], batch.rewards[known, 0])
    torch.testing.assert_close(same["discount"], (batch.discounts * (1 - batch.dones))[known, 0])
    return {"us": partial(next, ours), "SB3": lambda: (step(), theirs.sample(BATCH))}


def main() -> None:
    rows, names = make_rows(CAPACITY), ("us", "cpprb", "SB3", "TorchRL")
    samples, adds = uniform(rows)
    jobs = [
        ("sample 256", samples, 2.2),
        ("add 16 rows", adds, 0.8),
        ("prioritized sample and update, 256", prioritized(rows), 3),
        ("gae 2048×1", advantages(2048, 1), 20),
        ("gae 128×8", advantages(128, 8), 12),
        ("gae 128×4096", advantages(128, 4096), 1.2),
        ("step, 3-step replay, sample 256; 1 env", loop(1), 1.8),
        ("step, 3-step replay, sample 256; 8 envs", loop(8), 1.5),
    ]
    table = Table("Microseconds a call", ("job", *names, "over the fastest peer", "floor"))
    for job, contestants, floor in jobs:
        times = race(contestants)
        ratio = min(time for name, time in times.items() if name != "us") / times["us"]
        cells = (f"{times[name]:,.1f}" if name in times else "not run" for name in names)
        table.row(job, *cells, f"{ratio:.2f}×", Table.verdict(f"{floor}×", ratio >= floor))
