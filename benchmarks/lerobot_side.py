"""Runs in LeRobot's environment. Each input line names a function, whose result is saved in the file `argv[1]`."""

import json
import sys
import time
from functools import cache
from pathlib import Path

import torch
from lerobot.datasets.aggregate import aggregate_datasets
from lerobot.datasets.dataset_tools import delete_episodes
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader, RandomSampler
from torchvision.transforms.v2 import Resize


def open_dataset(root, backend, **options):
    return LeRobotDataset("local/set", root=root, video_backend=backend, return_uint8=True, **options)


def frames(root, backend="pyav"):
    dataset = open_dataset(root, backend)
    stats = {name: {k: torch.tensor(v) for k, v in each.items()} for name, each in dataset.meta.stats.items()}
    return [dataset[i] for i in range(len(dataset))], stats


def first_actions(root):
    """Opens the dataset, decodes the last frame that it counts, and returns the first action of each episode."""
    dataset = open_dataset(root, "pyav")
    dataset[dataset.meta.total_frames - 1]
    starts = dataset.meta.episodes["dataset_from_index"][: dataset.meta.total_episodes]
    return [int(dataset.hf_dataset[start]["action"]) for start in starts]


def seconds_to_read(root, backend):
    dataset = open_dataset(root, backend)
    start = time.perf_counter()
    for i in range(len(dataset)):
        dataset[i]
    return time.perf_counter() - start


def merge(roots, target):
    aggregate_datasets(["local/set"] * len(roots), "local/merged", list(map(Path, roots)), Path(target))


def delete(root, episodes, target):
    delete_episodes(open_dataset(root, "pyav"), episodes, Path(target), "local/fewer")


def record(root, frames):
    """Resumes the recording of a dataset, with an episode of the frames that `torch.save` has put in that file."""
    dataset = LeRobotDataset.resume("local/set", root=root)
    for frame in torch.load(frames):
        dataset.add_frame({name: value.numpy() for name, value in frame.items()} | {"task": "resumed"})
    dataset.save_episode()
    dataset.finalize()


def chunks(root, height):
    """Each item has 2 frames and 100 actions."""
    offsets = {"observation.images.cam_high": [-1 / 30, 0], "action": [i / 30 for i in range(100)]}
    resize = height and Resize((height, height * 4 // 3))
    return open_dataset(root, "torchcodec", delta_timestamps=offsets, image_transforms=resize)


def chunks_at(root, height, rows):
    dataset = chunks(root, height)
    return [dataset[i] for i in rows]


def frames_at(root, rows):
    dataset = open_dataset(root, "torchcodec")
    return [dataset[i] for i in rows]


def worker_options(workers):
    context = "spawn" if workers else None  # A fork would inherit this process's decoders.
    return {"num_workers": workers, "persistent_workers": workers > 0, "multiprocessing_context": context}


@cache
def chunk_loader(root, height, batch_size, workers):
    return DataLoader(chunks(root, height), batch_size, shuffle=True, **worker_options(workers))


@cache
def sample_loader(root, samples, batch_size, workers):
    dataset = open_dataset(root, "torchcodec")
    sampler = RandomSampler(dataset, num_samples=samples)
    return DataLoader(dataset, batch_size, sampler=sampler, **worker_options(workers))


def seconds_an_epoch(loader, *arguments):
    batches = globals()[loader](*arguments)
    start = time.perf_counter()
    for _ in batches:
        pass
    return time.perf_counter() - start


if __name__ == "__main__":
    for line in sys.stdin:
        name, arguments = json.loads(line)
        torch.save(globals()[name](*arguments), sys.argv[1])
        print("\ndone", flush=True)
