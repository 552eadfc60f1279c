"""`make lerobot`: LeRobot itself opens what we write, and reads videos beside us. It exits with 1 below a floor."""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
import torch

import fastrl_buffers as fb
from fastrl_buffers.datasets.lerobot import new_files
from tests.support.datasets import SAMPLES, tagged, tags_in, varied
from tests.support.killed_robot import kill_at_random

from . import robot_training
from .harness import Table
from .lerobot_process import LeRobot, hwc

ROUNDS = 5
PONG = "Pong, 210×160"
ROBOT = "a robot's camera, 480×640"
FLOORS = {PONG: {"pyav": 5.7, "torchcodec": 1.5}, ROBOT: {"pyav": 2.3, "torchcodec": 0.6}}


def check(peer: LeRobot, root: Path, video: bool) -> None:
    steps, tasks = varied((34, 50)), ["push", "öffne die <Tür>", "1"]
    fb.write_lerobot(steps, root, fps=30, task=lambda step: tasks[step["step_id"] % 3], video=video)
    frames, stats = peer.call("frames", root)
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


def check_curation(peer: LeRobot, scratch: Path) -> None:
    """Copies the samples, appends to them, and has LeRobot index the results and merge them."""
    for version in ("v2.1", "v3.0"):
        sample, copy = SAMPLES / f"lerobot/{version}_mixed", scratch / f"copy-{version}"
        fb.write_lerobot(fb.read_lerobot(sample, [1]), copy)
        fb.write_lerobot(fb.read_lerobot(sample), copy, task="copied", append=True)
        fb.write_lerobot(fb.NanGuard(fb.read_lerobot(sample)), copy, task="encoded", append=True)
    copies = sorted(scratch.glob("copy-*"))
    peer.call("merge", copies, scratch / "merged")
    for root, parts in ((copies[0], copies[:1]), (scratch / "merged", copies)):
        ours = fb.concat([fb.read_lerobot(part) for part in parts])
        for frame, step in zip(peer.call("frames", root)[0], torch.cat(list(ours)), strict=True):
            assert frame["task"] == ours.tasks[int(step["task_index"])]
            assert torch.equal(frame["action"], step["action"])
            for camera, pixels in step["obs", "images"].items():
                assert torch.equal(hwc(frame[f"observation.images.{camera}"]), pixels)
    print("LeRobot indexes and merges what we have copied and appended")


def check_lerobots_tools(peer: LeRobot, scratch: Path) -> None:
    """LeRobot deletes an episode from our lossless video, and records another, to which we append."""
    (steps,) = tagged(10, 20, 30)
    steps.update({key: steps[key].repeat(1, 4, 4, 1) for key in ("obs", "next_obs")})
    root = fb.write_lerobot(steps, scratch / "lossless", 10, "ours", video=True)
    peer.call("delete", root, [1], scratch / "fewer")
    assert tags_in(fb.read_lerobot, scratch / "fewer") == [10, 30]

    root = fb.write_lerobot(steps, scratch / "resumed", 10, "ours")
    frame = {"observation.images.image": steps["obs"][0] + 30, "action": torch.tensor([40.0])}
    frame |= {"next.reward": torch.ones(1), "next.done": torch.tensor([False]), "next.truncated": torch.tensor([False])}
    torch.save([frame] * 3, scratch / "frames.pt")
    peer.call("record", root, scratch / "frames.pt")
    fb.write_lerobot(steps[:3], root, task="ours", append=True)
    copy = fb.write_lerobot(fb.read_lerobot(root).without([0]), scratch / "resumed-copy")
    for path, tags in ((root, [10, 20, 30, 40, 10]), (copy, [20, 30, 40, 10])):
        assert (
            tags_in(fb.read_lerobot, path) == [int(row["action"]) for row in peer.call("frames", path)[0][::3]] == tags
        )
    print("LeRobot deletes episodes from our datasets, and resumes their recording")


def check_kills(peer: LeRobot, scratch: Path) -> None:
    """Kills an actor or its learner 100 times, and has LeRobot open the dataset as each kill has left it."""

    def inspect(root: Path, saved: list[int]) -> None:
        tags = peer.call("first_actions", root)
        assert set(saved) <= set(tags)
        assert len(set(tags)) == len(tags)

    episodes, in_an_append = np.sum(
        [kill_at_random(scratch / f"kills-{seed}", 10, seed, inspect) for seed in range(10)], 0
    )
    print(f"100 kills, {in_an_append} of them in an append, lose or repeat none of {episodes} saved episodes")


def compare(table: Table, peer: LeRobot, name: str, root: Path, key: Any, feature: str) -> None:
    """Times both readers. Ours also builds `next_obs` and copies both into a buffer, while LeRobot only reads."""

    def ours() -> float:
        start = time.perf_counter()
        fb.fill(fb.read_lerobot(root), progress=False)
        return time.perf_counter() - start

    wanted = fb.fill(fb.read_lerobot(root), progress=False)[:][key]
    for backend in ("pyav", "torchcodec"):
        for frame, pixels in zip(peer.call("frames", root, backend)[0], wanted, strict=True):
            difference = (hwc(frame[feature]).int() - pixels).abs().float()
            assert difference.mean() <= (0 if backend == "pyav" else 2)  # Its FFmpeg rounds colours another way.
        rounds = [(ours(), peer.call("seconds_to_read", root, backend)) for _ in range(ROUNDS)]
        unit, ratio = statistics.median(us for us, _ in rounds), statistics.median(them / us for us, them in rounds)
        table.compare(name, 1e6 * unit / len(wanted), backend, 1e6 * unit * ratio / len(wanted), FLOORS[name][backend])


def compare_reading_in_order(peer: LeRobot, scratch: Path) -> None:
    gym.register_envs(ale_py)
    pong = fb.GymStepper(gym.make("ALE/Pong-v5", max_episode_steps=250), seed=0, max_steps=1000)
    robot = fb.read_lerobot(SAMPLES / "lerobot/g1_v2.1", [29, 30])
    sets = {PONG: (pong, "obs", "image"), ROBOT: (robot, ("obs", "images", "cam_high"), "cam_high")}
    for name, (steps, _, _) in sets.items():
        fb.write_lerobot(steps, scratch / name, fps=30, task="play", video="av1", progress=False)
    table = Table("Microseconds a frame of AV1", ("video", "us", "LeRobotDataset", "ratio", "floor"))
    for name, (_, key, camera) in sets.items():
        compare(table, peer, name, scratch / name, key, f"observation.images.{camera}")


def check_all(peer: LeRobot, scratch: Path) -> None:
    usual, new_files.FILE_EPISODES = new_files.FILE_EPISODES, 2  # So that there are several files.
    for video in (False, True):
        check(peer, scratch / f"video-{video}", video)
    new_files.FILE_EPISODES = usual
    check_curation(peer, scratch)
    check_lerobots_tools(peer, scratch)


PARTS = {
    "check": check_all,
    "kills": check_kills,
    "order": compare_reading_in_order,
    "batches": robot_training.compare_batches,
    "video": robot_training.compare_video_in_order,
    "images": robot_training.compare_images,
    "large": robot_training.measure_a_large_dataset,
}


def main() -> None:
    """The arguments are LeRobot's Python, and any names of parts."""
    with tempfile.TemporaryDirectory() as folder:
        peer = LeRobot(sys.argv[1], scratch := Path(folder))
        with peer.process:
            for part in sys.argv[2:] or PARTS:
                PARTS[part](peer, scratch)
    sys.exit(Table.failed)


if __name__ == "__main__":
    main()
