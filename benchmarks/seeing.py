"""The audit on a million rows, and SB3's DQN on our buffer beside its own."""

import statistics
import time
from functools import partial

import gymnasium as gym
import torch
from stable_baselines3 import DQN

import fastrl_buffers as fb
from fastrl_buffers.sb3 import ReplayBuffer

from .harness import Table, race


def auditing() -> None:
    torch.manual_seed(0)  # Some critics' values are too even to tell gamma from.
    envs = gym.make_vec("CartPole-v1", 1000, "vector_entry_point")
    stepper = fb.GymStepper(envs, seed=0, max_steps=1_000_000)
    rollouts = list(fb.AdvantageBuffer(stepper, torch.nn.Linear(4, 1), size=50_000, normalize=True))
    table = Table("audit of a million rows with advantages", ("source", "seconds", "ceiling"))
    for name, source in (("rollouts", rollouts), ("a buffer", fb.fill(rollouts, fb.ReplayBuffer(stepper.steps)))):
        times = []
        for _ in range(5):
            start = time.perf_counter()
            report = fb.audit(source, None)
            times.append(time.perf_counter() - start)
        assert not report.findings, report
        assert report.summary["advantages"] == "fit gamma 0.99, lambda 0.95"
        table.row(name, f"{statistics.median(times):.2f}", Table.verdict("0.5", statistics.median(times) < 0.5))


def dqn() -> None:
    table = Table("8 steps of SB3's DQN with 2 updates, microseconds", ("n", "on ours", "baseline", "ratio", "floor"))
    for n in (1, 3):
        ours = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"n_steps": n, "gamma": 0.99}}
        jobs = {}
        for name, options in (("ours", ours), ("own", {"n_steps": n})):
            model = DQN("MlpPolicy", "CartPole-v1", learning_starts=5000, seed=0, device="cpu", **options).learn(5100)
            assert abs(model.replay_buffer.size() - 5100) < n
            jobs[name] = partial(model.learn, 8, reset_num_timesteps=False)
        times = race(jobs)
        table.compare(f"{n}-step", times["ours"], "its own", times["own"], floor=0.85)  # Most of the time is SB3's.


def main() -> None:
    auditing()
    dqn()
