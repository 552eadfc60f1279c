"""`make robot`: an actor at 30 Hz with two 480×640 cameras records beside a busy learner, for five minutes.

`python -m benchmarks.robot SECONDS` runs it for another time.
"""

import multiprocessing
import statistics
import sys
import tempfile
import threading
import time
from itertools import islice
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import fastrl_buffers as fb

from .harness import Table

RATE, EPISODE_STEPS, SMALL = 30, 300, (96, 128)


class Robot(gym.Env):
    """Its cameras pan over smooth shades with sensor noise, which is what makes real frames slow to compress."""

    def __init__(self, height: int = 480, width: int = 640, episode_steps: int = EPISODE_STEPS) -> None:
        camera = gym.spaces.Box(0, 255, (height, width, 3), np.uint8)
        self.action_space = gym.spaces.Box(-1, 1, (6,))
        self.observation_space = gym.spaces.Dict(top=camera, wrist=camera, state=self.action_space)
        y, x = np.mgrid[:height, : width + 64]
        shades = np.stack([100 + 80 * np.sin(x / 40 + channel) * np.cos(y / 55) for channel in range(3)], -1)
        self.scenes = (shades + np.random.default_rng(0).normal(0, 3, (7, *shades.shape))).astype(np.uint8)
        self.width, self.episode_steps, self.steps = width, episode_steps, 0

    def observe(self) -> dict[str, np.ndarray]:
        views = [self.scenes[step % 7][:, step % 64 :][:, : self.width] for step in (self.steps, self.steps + 3)]
        return {"top": views[0], "wrist": views[1], "state": np.full(6, self.steps / 1000, np.float32)}

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self.steps = 0
        return self.observe(), {}

    def step(self, action: Any) -> Any:
        self.steps += 1
        return self.observe(), 0.0, self.steps == self.episode_steps, False, {}


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = [nn.Conv2d(6, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten()]
        self.layers = nn.Sequential(*layers, nn.Linear(32 * 10 * 14, 6), nn.Tanh())

    def forward(self, obs: Any) -> torch.Tensor:
        stride = obs["top"].shape[1] // SMALL[0]
        frames = torch.cat([obs[camera][:, ::stride, ::stride] for camera in ("top", "wrist")], -1)
        return self.layers(frames.permute(0, 3, 1, 2) / 255)


def learn(folder: Path, first_row: Any, last_row: Any, is_ready: Any) -> None:
    """It trains without a pause, and notes when each episode's first and last rows were in its buffer."""
    torch.set_num_threads(1)
    policy, weights = Policy(), fb.Weights(folder / "weights")
    optimizer, buffer = torch.optim.Adam(policy.parameters()), fb.ReplayBuffer(3000, optimize_memory=True)
    arrivals = fb.follow_lerobot(folder / "episodes", wait=False, image_size=SMALL)
    made_up = {camera: torch.randint(256, (32, *SMALL, 3), dtype=torch.uint8) for camera in ("top", "wrist")}
    for update in range(sys.maxsize):
        for steps in arrivals:
            buffer.add(steps)
            episode = int(steps["episode_id"][0])
            first_row[episode], last_row[episode] = first_row[episode] or time.monotonic(), time.monotonic()
        optimizer.zero_grad()
        policy(buffer.sample(32)["obs"] if len(buffer) else made_up).square().mean().backward()
        optimizer.step()
        if update % 50 == 0:
            weights.publish(policy)
            is_ready.set()


def note_saves(stage: fb.WriteLeRobot, times: list[float], episodes: int) -> None:
    while len(times) < episodes:
        times += [time.monotonic()] * (stage.saved - len(times))
        time.sleep(0.02)


def record(table: Table, folder: Path, video: bool | str, seconds: int) -> None:
    episodes, spawn = seconds * RATE // EPISODE_STEPS, multiprocessing.get_context("spawn")
    first_row, last_row, is_ready = spawn.RawArray("d", episodes), spawn.RawArray("d", episodes), spawn.Event()
    learner = spawn.Process(target=learn, args=(folder, first_row, last_row, is_ready), daemon=True)
    learner.start()
    is_ready.wait()

    policy, weights, saves = Policy(), fb.Weights(folder / "weights"), list[float]()
    robot = fb.GymStepper(Robot(), policy, rate=RATE, max_steps=episodes * EPISODE_STEPS)
    steps = fb.EpisodeStats(robot, on_episode=lambda episode: weights.load_into(policy))
    with fb.WriteLeRobot(steps, folder / "episodes", task="Look around.", video=video) as stage:
        (watcher := threading.Thread(target=note_saves, args=(stage, saves, episodes), daemon=True)).start()
        ends = [time.monotonic() for item in stage if item["terminated"]]
    watcher.join()
    while not last_row[-1] or time.monotonic() < last_row[-1] + 1:
        time.sleep(0.1)
    learner.kill()
    assert fb.read_lerobot(folder / "episodes").rows == robot.steps

    # Lossless video needs more than two cores here, so it has a looser ceiling for late steps, and none for delays.
    name, most_late, most_seconds = ("lossless", 0.3, None) if video is True else (video, 0.1, 2)
    late = 100 * robot.late_steps / robot.steps
    figure = Table.verdict(f"{robot.late_steps}, or {late:.3f}%", late < most_late)
    table.row(name, f"late steps of {robot.steps:,}", figure, f"{most_late}%")
    delays = {
        "seconds from an episode's end to `saved`": (np.subtract(saves, ends), None),
        "from there to its first rows in the learner": (np.subtract(first_row, saves), most_seconds),
        "and to its last rows": (np.subtract(last_row, saves), most_seconds),
    }
    for job, (each, ceiling) in delays.items():
        figure = f"{np.median(each):.2f}, at most {each.max():.2f}"
        table.row(name, job, Table.verdict(figure, ceiling is None or each.max() <= ceiling), ceiling or "")


def measure_growth(folder: Path) -> None:
    """Appends to a dataset of 10 episodes and to one of 1,000 in turn, and follows both."""

    def next_episode(size: int) -> tuple[float, float]:
        stage, arrivals = runs[size]
        list(islice(stage, 4))
        stage.flush()
        start = time.perf_counter()
        next(stage)
        stage.flush()
        saved = time.perf_counter()
        assert sum(map(len, arrivals)) == 5
        return saved - start, time.perf_counter() - saved

    runs = {}
    for size in (10, 1000):
        stage = fb.WriteLeRobot(fb.GymStepper(Robot(32, 32, 5)), folder / str(size), RATE, "Look around.")
        runs[size] = stage, fb.follow_lerobot(folder / str(size), wait=False)
        for _ in range(size):
            next_episode(size)
    rounds = np.array([[next_episode(size) for size in (1000, 10)] for _ in range(21)])
    table = Table("Milliseconds for the next episode", ("job", "ours", "beside", "ratio", "ceiling"))
    for job, (late, early) in zip(("append", "follow"), rounds.T):
        unit = 1e3 * statistics.median(late)
        table.at_most(f"{job}, after 1,000", unit, "after 10", unit * statistics.median(early / late), 1.5)


def main() -> None:
    torch.set_num_threads(1)
    table = Table("A robot at 30 Hz, beside a busy learner", ("video", "figure", "ours", "ceiling"))
    for video in (True, "h264"):
        with tempfile.TemporaryDirectory() as folder:
            record(table, Path(folder), video, int(sys.argv[1]) if sys.argv[1:] else 300)
    with tempfile.TemporaryDirectory() as folder:
        measure_growth(Path(folder))
    sys.exit(Table.failed)


if __name__ == "__main__":
    main()
