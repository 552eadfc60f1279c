"""`make lerobot`: LeRobot itself opens what we write, and reads videos beside us. It exits with 1 below a floor."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import ale_py
import gymnasium as gym
import torch

import fastrl_buffers as fb
from fastrl_buffers.datasets.lerobot import writer
from tests.support.datasets import SAMPLES, varied

from .harness import Table

ROUNDS = 5
PONG = "Pong, 210×160"
ROBOT = "a robot's camera, 480×640"
FLOORS = {PONG: {"pyav": 5.7, "torchcodec": 1.5}, ROBOT: {"pyav": 2.3, "torchcodec": 0.6}}


class LeRobot:
    def __init__(self, python: str, scratch: Path) -> None:
        variables = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(scratch / "hub")}
        command = [python, "-P", str(Path(__file__).with_name("lerobot_side.py"))]
        self._file = scratch / "frames.pt"
        self.process: Any = subprocess.Popen(
            command, -1, None, subprocess.PIPE, subprocess.PIPE, env=variables, text=True
        )

    def seconds(self, root: Path, backend: str, keep: str = "") -> float:
        print(json.dumps([str(root), backend, keep]), file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())

    def read(self, root: Path, backend: str = "pyav") -> tuple[list[dict[str, Any]], dict[str, Any]]:
        self.seconds(root, backend, str(self._file))
        return torch.load(self._file)


def hwc(image: torch.Tensor) -> torch.Tensor:
    return (image if image.dtype is torch.uint8 else (255 * image).round().byte()).permute(1, 2, 0)


def check(peer: LeRobot, root: Path, video: bool) -> None:
    steps, tasks = varied((34, 50)), ["push", "öffne die <Tür>", "1"]
    fb.write_lerobot(steps, root, fps=30, task=lambda step: tasks[step["step_id"] % 3], video=video)
    frames, stats = peer.read(root)
    names = {"observation.stack": ("obs", "stack"), "action.arm": ("action", "arm"), "action.grip": ("action", "grip")}
    names |= {"observation.on": ("obs", "on"), "next.reward": "reward", "next.done": "terminated"}
    for frame, step in zip(frames, steps, strict=True):
        assert (frame["task"], frame["episode_index"]) == (tasks[step["step_id"] % 3], step["episode_id"])
        assert all(frame[name].tolist() == step[key].tolist() for name, key in names.items())
        assert torch.equal(hwc(frame["observation.images.camera"]), step["obs", "camera"])
        assert torch.equal(hwc(frame["observation.images.planar"]), step["obs", "planar"].permute(1, 2, 0))
        assert torch.equal(hwc(frame["observation.images.pixels"]), step["pixels"])
    torch.testing.assert_close(stats["action.arm"]["mean"].float(), steps["action", "arm"].mean(0))
    assert stats["observation.images.camera"]["std"].shape == (3, 1, 1)
    print(f"LeRobot returns the same frames, pixels and tasks, from {'videos' if video else 'images'}")


def compare(table: Table, peer: LeRobot, name: str, root: Path, key: Any, feature: str) -> None:
    """Times both readers. Ours also builds `next_obs` and copies both into a buffer, while LeRobot only reads."""

    def ours() -> float:
        start = time.perf_counter()
        fb.fill(fb.read_lerobot(root), progress=False)
        return time.perf_counter() - start

    wanted = fb.fill(fb.read_lerobot(root), progress=False)[:][key]
    for backend in ("pyav", "torchcodec"):
        for frame, pixels in zip(peer.read(root, backend)[0], wanted, strict=True):
            difference = (hwc(frame[feature]).int() - pixels).abs().float()
            assert difference.mean() <= (0 if backend == "pyav" else 2)  # Its FFmpeg rounds colours another way.
        rounds = [(ours(), peer.seconds(root, backend)) for _ in range(ROUNDS)]
        unit, ratio = statistics.median(us for us, _ in rounds), statistics.median(them / us for us, them in rounds)
        table.compare(name, 1e6 * unit / len(wanted), backend, 1e6 * unit * ratio / len(wanted), FLOORS[name][backend])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        peer = LeRobot(sys.argv[1], scratch := Path(folder))
        with peer.process:
            usual = writer.FILE_EPISODES
            writer.FILE_EPISODES = 2  # So that there are several files.
            for video in (False, True):
                check(peer, scratch / f"video-{video}", video)
            writer.FILE_EPISODES = usual

            gym.register_envs(ale_py)
            pong = fb.GymStepper(gym.make("ALE/Pong-v5", max_episode_steps=250), seed=0, max_steps=1000)
            sets = {PONG: (pong, "obs", "image")}
            if SAMPLES.is_dir():
                robot = fb.read_lerobot(SAMPLES / "lerobot/g1_v2.1", [29, 30])
                sets[ROBOT] = robot, ("obs", "images", "cam_high"), "cam_high"
            for name, (steps, _, _) in sets.items():
                fb.write_lerobot(steps, scratch / name, fps=30, task="play", video="av1", progress=False)
            table = Table("Microseconds a frame of AV1", ("video", "us", "LeRobotDataset", "ratio", "floor"))
            for name, (_, key, camera) in sets.items():
                compare(table, peer, name, scratch / name, key, f"observation.images.{camera}")
    sys.exit(Table.failed)


if __name__ == "__main__":
    main()
