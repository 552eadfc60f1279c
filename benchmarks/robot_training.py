"""Shuffled batches of 2 frames and 100 actions from a robot's 480×640 AV1 video, as ACT and Diffusion Policy take."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
import torch

import fastrl_buffers as fb
from tests.support.lerobot import G1

from .harness import Table
from .lerobot_process import LeRobot, hwc

BATCH_SIZE, ROUNDS, LONG_RUN = 16, 3, 1000
UNIT = fb.Offsets({"obs": [-1, 0], "action": range(100)})
KEYS = ["obs", "action"]


def seconds_an_epoch(buffer: fb.ReplayBuffer) -> float:
    start = time.perf_counter()
    for _ in fb.Epochs(buffer, BATCH_SIZE, keys=KEYS):
        pass
    return time.perf_counter() - start


def compare_batches(peer: LeRobot, scratch: Path) -> None:
    root = fb.write_lerobot(fb.read_lerobot(G1, [29, 30]), scratch / "robot", progress=False)
    small = fb.read_lerobot(root, image_size=(240, 320))
    jobs: list[Any] = [
        ("from the video", fb.read_lerobot(root).as_buffer(UNIT), None, 1.5),
        ("from a 240×320 JPEG copy", fb.fill(small, fb.ReplayBuffer(small.rows, unit=UNIT, compress="jpeg")), 240, 5),
    ]
    table = Table("Samples a second", ("job", "ours", "LeRobotDataset", "ratio", "floor"))
    for name, buffer, height, floor in jobs:
        batch = next(fb.Epochs(buffer, BATCH_SIZE, keys=KEYS))
        for ours, theirs in zip(batch, peer.call("chunks_at", root, height, batch["index"].tolist()), strict=True):
            assert torch.equal(ours["action"], theirs["action"])
            difference = hwc(theirs["observation.images.cam_high"]).float() - ours["obs", "images", "cam_high"]
            assert difference.abs().mean() < 2.5  # Its FFmpeg rounds colours another way, and JPEG is lossy.

        def their_seconds(workers: int, height: int | None = height) -> float:
            return peer.call("seconds_an_epoch", root, height, BATCH_SIZE, workers)

        their_seconds(2)  # It starts the workers.
        workers = min((0, 2), key=their_seconds)
        rounds = [(seconds_an_epoch(buffer), their_seconds(workers)) for _ in range(ROUNDS)]
        rate = len(buffer) / statistics.median(us for us, _ in rounds)
        ratio = statistics.median(them / us for us, them in rounds)
        peers = f"{rate / ratio:,.0f}, with {workers} workers"
        table.row(name, f"{rate:,.0f}", peers, f"{ratio:.2f}×", Table.verdict(f"{floor}×", ratio >= floor))


def train_on(root: Path) -> tuple[float, int]:
    """Returns the seconds from opening to the first batch, and the most memory that a long run adds."""
    fb.read_lerobot(root, [0]).as_buffer(UNIT).sample(1)  # It imports the decoders, and loads the kernels.
    process = psutil.Process()
    before, start = process.memory_info().rss, time.perf_counter()
    batches = fb.Epochs(fb.read_lerobot(root).as_buffer(UNIT), BATCH_SIZE, keys=KEYS)
    next(batches)
    seconds = time.perf_counter() - start
    return seconds, max(process.memory_info().rss for _ in islice(batches, LONG_RUN)) - before


def measure_a_large_dataset(peer: LeRobot, scratch: Path) -> None:
    """200 copies of an episode that has 450 of the sample's steps, with its frames as two cameras."""
    steps = torch.cat(list(fb.read_lerobot(G1, [29, 30])))[:451]
    steps["obs", "images", "wrist"] = steps["obs", "images", "cam_high"]
    is_last = torch.arange(450) == 449
    episode = steps[:450].select("obs", "action", "reward", "terminated")
    episode.update({"next_obs": steps["obs"][1:], "truncated": is_last})
    one = fb.write_lerobot([episode], scratch / "one", 30, "stack", video="av1", progress=False)
    del steps, episode
    root = fb.write_lerobot(fb.concat([fb.read_lerobot(one) for _ in range(200)]), scratch / "large", progress=False)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, memory = pool.submit(train_on, root).result()
    size = sum(file.stat().st_size for file in root.rglob("*.mp4"))
    table = Table(f"200 episodes × 450 steps × 2 cameras, {size / 1e9:.1f} GB of video", ("what", "ours", "ceiling"))
    table.row("open to first batch", f"{seconds:.1f} s", Table.verdict("10 s", seconds <= 10))
    table.row(f"memory over {LONG_RUN:,} batches", f"{memory / 1e6:,.0f} MB", Table.verdict("1 GB", memory <= 1e9))
