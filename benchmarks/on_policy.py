"""`make mujoco`: the ppo example against CleanRL's published scores, and against the clock of SB3's PPO.

`python -m benchmarks.on_policy scores` or `speed` runs one part. It exits with 1 if a result is below its floor.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from fastrl_buffers.examples import ppo

from .harness import Table

ENVS = {"Hopper-v4": (2383, 272, 2100), "HalfCheetah-v4": (1443, 46, 1400)}  # CleanRL's mean and std, and our floor.
SEEDS, STEPS, TIMED_STEPS = (1, 2, 3), 1_000_000, 100_000
PICTURE = Path(__file__).parents[1] / "docs" / "mujoco.png"


def train(env: str, seed: int) -> np.ndarray:
    """Returns each episode's last step and its return."""
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--env={env}", f"--steps={STEPS}", f"--seed={seed}", f"--log={folder}/curve.csv"
        subprocess.run([sys.executable, "-m", ppo.__name__, *flags], capture_output=True, check=True)
        return np.loadtxt(f"{folder}/curve.csv", delimiter=",", skiprows=1)


def scores() -> None:
    table = Table(
        "Mean return of the last 100 training episodes", ("env", "seeds 1, 2, 3", "median", "CleanRL", "floor")
    )
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    with ThreadPoolExecutor(2) as pool:
        runs = {env: [pool.submit(train, env, seed) for seed in SEEDS] for env in ENVS}
        for axes, (env, (mean, std, floor)) in zip(figure.subplots(1, 2), ENVS.items()):
            curves = [run.result() for run in runs[env]]
            for seed, curve in zip(SEEDS, curves):
                means = [curve[max(0, i - 99) : i + 1, 1].mean() for i in range(len(curve))]
                axes.plot(curve[:, 0] / 1e6, means, label=f"seed {seed}")
            axes.axhspan(mean - std, mean + std, color="grey", alpha=0.3, label="CleanRL at 1M steps")
            axes.set(title=env, xlabel="million env steps", ylabel="mean of the last 100 returns")
            axes.legend()
            finals = [curve[-100:, 1].mean() for curve in curves]
            median, each = statistics.median(finals), ", ".join(f"{score:,.0f}" for score in finals)
            table.row(env, each, f"{median:,.0f}", f"{mean:,} ± {std}", Table.verdict(f"{floor:,}", median >= floor))
    figure.savefig(PICTURE, dpi=100)


def train_ours(env: str) -> None:
    sys.argv = ["ppo", f"--env={env}", f"--steps={TIMED_STEPS}"]
    ppo.train()


def train_sb3(env: str) -> None:
    """SB3's default networks, initialisation and Adam are the example's. It is given the same fused optimiser."""
    envs = VecNormalize(DummyVecEnv([partial(gym.make, env)]))
    optimiser = {"optimizer_kwargs": {"eps": 1e-5, "fused": True}}
    options = {"clip_range_vf": 0.2, "vf_coef": 0.25, "policy_kwargs": optimiser, "device": "cpu", "seed": 0}
    PPO("MlpPolicy", envs, lambda left: 3e-4 * left, n_steps=2048, batch_size=64, **options).learn(TIMED_STEPS)


def speed(env: str = "HalfCheetah-v4") -> None:
    torch.set_num_threads(1)
    seconds = {train_ours: 0.0, train_sb3: 0.0}
    for job in (train_ours, train_sb3, train_sb3, train_ours):  # In this order, a drift of the machine hits both alike.
        start = time.perf_counter()
        job(env)
        seconds[job] += (time.perf_counter() - start) / 2
    table = Table("Seconds for a whole run", ("job", "ours", "peer", "our speed", "floor"))
    table.compare(f"{TIMED_STEPS:,} steps of {env}", seconds[train_ours], "SB3", seconds[train_sb3], 1.3)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("speed", "scores"):
        {"scores": scores, "speed": speed}[part]()
    sys.exit(Table.failed)
