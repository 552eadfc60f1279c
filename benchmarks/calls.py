"""Counts the Python calls that a step takes in this package and in tensordict. It does not depend on the machine."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import fastrl_buffers as fb

from .harness import Table

REPEATS = 1024


def calls_in(job: Callable[[], object], repeats: int) -> int:
    calls = 0

    def count(frame: Any, event: str, _: Any) -> None:
        nonlocal calls
        calls += event == "call" and frame.f_globals.get("__name__", "").startswith(("fastrl_buffers", "tensordict"))

    for _ in range(repeats):  # This compiles the kernels.
        job()
    sys.setprofile(count)
    for _ in range(repeats):
        job()
    sys.setprofile(None)
    return calls


def replay_loop(num_envs: int) -> float:
    action = np.arange(num_envs) % 2
    steps = fb.StepMerger(fb.GymStepper("CartPole-v1", lambda obs: action, num_envs=num_envs, seed=0), 3)
    batches = fb.ExperienceReplay(steps, fb.ReplayBuffer(10_000, seed=0), 256, warmup=1000, steps_per_batch=num_envs)
    return calls_in(partial(next, batches), REPEATS) / REPEATS


def rollouts() -> float:
    chosen = {"action": torch.arange(8) % 2, "log_prob": torch.zeros(8)}
    steps = fb.GymStepper("CartPole-v1", lambda obs: chosen, num_envs=8, seed=0)
    batches = fb.Minibatcher(fb.AdvantageBuffer(steps, lambda obs: obs[:, 0], size=1024), 256, epochs=4, seed=0)
    return calls_in(partial(next, batches), REPEATS // 8) / REPEATS  # 16 batches come of 128 steps.


def main() -> None:
    table = Table("Python calls a step", ("job", "calls", "ceiling"))
    for job, calls, ceiling in (
        ("step, 3-step replay, sample 256; 1 env", replay_loop(1), 65),
        ("the same, 8 envs", replay_loop(8), 72),
        ("PPO's data path, 8 envs", rollouts(), 40),
    ):
        table.row(job, f"{calls:.0f}", Table.verdict(str(ceiling), calls <= ceiling))
