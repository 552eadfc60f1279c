"""Runs in LeRobot's environment. Each input line names a dataset, and each output line is the seconds to read it."""

import json
import sys
import time

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

for line in sys.stdin:
    root, backend, keep = json.loads(line)
    dataset = LeRobotDataset("local/set", root=root, video_backend=backend, return_uint8=True)
    start = time.perf_counter()
    frames = [frame if keep else None for frame in map(dataset.__getitem__, range(len(dataset)))]
    seconds = time.perf_counter() - start
    if keep:
        stats = {name: {k: torch.tensor(v) for k, v in each.items()} for name, each in dataset.meta.stats.items()}
        torch.save((frames, stats), keep)
    print(seconds, flush=True)
