"""Training from a robot's cameras: shuffled chunks of 480×640 AV1 video, that video in order, and shuffled PNGs.

The three alone are `python -m benchmarks.with_lerobot LEROBOTS_PYTHON batches video images`.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
import psutil
import torch

import fastrl_buffers as fb
from tests.support.lerobot import G1

from .harness import Table
from .lerobot_process import LeRobot, hwc

BATCH_SIZE, ROUNDS, LONG_RUN = 16, 5, 1000
IMAGE_BATCH_SIZE, IMAGE_BATCHES = 64, 100
CAMERA, FEATURE = ("obs", "images", "cam_high"), "observation.images.cam_high"
COLUMNS = ("job", "ours", "LeRobotDataset", "ratio", "floor")
UNIT = fb.Offsets({"obs": [-1, 0], "action": range(100)})
KEYS = ["obs", "action"]


def seconds_for(make_items: Callable[[], Iterable[Any]]) -> float:
    start = time.perf_counter()
    for _ in make_items():
        pass
    return time.perf_counter() - start


def add_row(
    table: Table, name: str, count: int, rounds: list[tuple[float, float]], floor: float | None, how: str
) -> None:
    """`rounds` has our seconds and theirs for `count` samples, and `how` says how they read."""
    rate = count / statistics.median(us for us, _ in rounds)
    ratio = statistics.median(them / us for us, them in rounds)
    verdict = "" if floor is None else Table.verdict(f"{floor}×", ratio >= floor)
    table.row(name, f"{rate:,.0f}", f"{rate / ratio:,.0f}, with {how}", f"{ratio:.2f}×", verdict)


def race_loaders(
    peer: LeRobot, ours: Callable[[], Iterable[Any]], *loader: Any
) -> tuple[list[tuple[float, float]], str]:
    """Times our batches beside those of a `loader` of `lerobot_side.py`, with its best number of workers."""

    def their_seconds(workers: int) -> float:
        return peer.call("seconds_an_epoch", *loader, workers)

    their_seconds(2)  # It starts the workers.
    workers = min((0, 2), key=their_seconds)
    return [(seconds_for(ours), their_seconds(workers)) for _ in range(ROUNDS)], f"{workers} workers"


def assert_alike(ours: Any, theirs: list[dict[str, Any]], most_difference: float) -> None:
    """Videos differ a little, since its FFmpeg rounds colours another way."""
    for row, item in zip(ours, theirs, strict=True):
        assert torch.equal(row["action"], item["action"])
        assert (hwc(item[FEATURE]).float() - row[CAMERA]).abs().mean() <= most_difference


def robot_video(scratch: Path) -> Path:
    return fb.write_lerobot(fb.read_lerobot(G1, [29, 30]), scratch / "robot", overwrite=True, progress=False)


def decode_alone(video: Path) -> Callable[[], Iterable[Any]]:
    """The limit: two threads decode each row's frames to RGB, from packets in memory, and never wait for each other."""
    with av.open(str(video)) as container:
        extradata = container.streams.video[0].codec_context.extradata
        packets = [packet for packet in container.demux(video=0) if packet.size]

    def decode(rows: np.ndarray) -> None:
        decoder, converter = av.CodecContext.create("libdav1d", "r"), av.video.reformatter.VideoReformatter()
        decoder.extradata, decoder.thread_count = extradata, 1
        for row in rows.tolist():
            first = next(number for number in range(max(0, row - 1), -1, -1) if packets[number].is_keyframe)
            for frame in [decoder.decode(packet)[0] for packet in packets[first : row + 1]][-2:]:
                converter.reformat(frame, format="rgb24", threads=1)

    def epoch() -> list[None]:
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(decode, np.array_split(np.random.permutation(len(packets)), 2)))

    return epoch


def compare_batches(peer: LeRobot, scratch: Path) -> None:
    """Each sample has 2 frames and 100 actions, as ACT and Diffusion Policy take."""
    root = robot_video(scratch)
    small = fb.read_lerobot(root, image_size=(240, 320))
    jobs: list[Any] = [
        ("from the video", fb.read_lerobot(root).as_buffer(UNIT), None, 1.6),
        ("from a 240×320 JPEG copy", fb.fill(small, fb.ReplayBuffer(small.rows, unit=UNIT, compress="jpeg")), 240, 5),
    ]
    table = Table("Samples a second", COLUMNS)
    for name, buffer, height, floor in jobs:
        epoch = partial(fb.Epochs, buffer, BATCH_SIZE, keys=KEYS)
        batch = next(epoch())
        assert_alike(batch, peer.call("chunks_at", root, height, batch["index"].tolist()), 2.5)
        rounds, how = race_loaders(peer, epoch, "chunk_loader", root, height, BATCH_SIZE)
        add_row(table, name, len(buffer), rounds, floor, how)
    rounds, how = race_loaders(peer, decode_alone(next(root.rglob("*.mp4"))), "chunk_loader", root, None, BATCH_SIZE)
    add_row(table, "the limit: the video's decoder alone", small.rows, rounds, None, how)


def compare_video_in_order(peer: LeRobot, scratch: Path) -> None:
    """Our times include opening the dataset and building `next_obs`. LeRobot only reads."""
    root = robot_video(scratch)
    steps = fb.fill(fb.read_lerobot(root), progress=False)
    rows = [*range(0, len(steps), 10)]
    assert_alike(steps.read(torch.tensor(rows)), peer.call("frames_at", root, rows), 2)
    ours = partial(fb.read_lerobot, root)
    rounds = [(seconds_for(ours), peer.call("seconds_to_read", root, "torchcodec")) for _ in range(5)]
    add_row(Table("Frames a second", COLUMNS), "read in order", len(steps), rounds, 1, "torchcodec")


def many_images(scratch: Path) -> Path:
    """150 copies of two episodes of 200 of the sample's steps, with 96×96 PNGs."""
    steps = torch.cat(list(fb.read_lerobot(G1, [29, 30], image_size=(96, 96), fit="crop")))[:401]
    episodes = steps[:400].select("obs", "action", "reward")
    is_last = torch.arange(400) % 200 == 199
    episodes.update({"next_obs": steps["obs"][1:], "terminated": is_last, "truncated": torch.zeros_like(is_last)})
    two = fb.write_lerobot([episodes], scratch / "two", 30, "stack", video=False, progress=False)
    return fb.write_lerobot(fb.concat([fb.read_lerobot(two) for _ in range(150)]), scratch / "images", progress=False)


def compare_images(peer: LeRobot, scratch: Path) -> None:
    """The rounds leave out what is done once: we find the images in their files, and LeRobot copies them to Arrow's."""
    root = many_images(scratch)
    start = time.perf_counter()
    buffer = fb.read_lerobot(root).as_buffer()
    batches = fb.Epochs(buffer, IMAGE_BATCH_SIZE, epochs=None, keys=KEYS)
    some_batches = partial(islice, batches, IMAGE_BATCHES)
    seconds_for(some_batches)
    first_seconds, batch = time.perf_counter() - start, next(batches)
    assert_alike(batch, peer.call("frames_at", root, batch["index"].tolist()), 0)
    samples, size = IMAGE_BATCHES * IMAGE_BATCH_SIZE, sum(file.stat().st_size for file in root.glob("data/*/*"))
    rounds, how = race_loaders(peer, some_batches, "sample_loader", root, samples, IMAGE_BATCH_SIZE)
    name = f"from {len(buffer):,} PNGs of 96×96, {size / 1e6:,.0f} MB"
    add_row(Table("Samples a second", COLUMNS), name, samples, rounds, 1.5, how)
    print(f"\nWe open it and give the first {IMAGE_BATCHES} batches in {first_seconds:.1f} s.")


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
