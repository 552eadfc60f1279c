"""Real Pong frames: their memory, sampling them, shifting them, and prefetching them for a learner."""

import gc
import itertools
from functools import partial

import ale_py
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common import buffers as sb3
from tensordict import TensorDict
from torch import Tensor, nn

import fastrl_buffers as fb

from .footprint import resident
from .harness import Table, race

ROWS, FRAME, PAD = 40_000, 84 * 84, 4


def pong() -> tuple[fb.ReplayBuffer, float]:
    """Returns a buffer of 3-step rows that has wrapped around, and its resident memory in frames a row."""
    gym.register_envs(ale_py)
    buffer = fb.ReplayBuffer(ROWS, optimize_memory=True, seed=0)
    with fb.StepMerger(fb.GymStepper(gym.make_vec("ALE/Pong-v5", 8), seed=0, max_steps=1.25 * ROWS)) as steps:
        fb.ReplayBuffer(9, optimize_memory=True).add(next(steps))  # Loads the kernels.
        gc.collect()
        before = resident()
        for item in steps:
            buffer.add(item)
        return buffer, (resident() - before) / FRAME / ROWS


def same_rows_in_sb3(buffer: fb.ReplayBuffer) -> sb3.ReplayBuffer:
    """Copies the rows into SB3's plain buffer, which is its fastest. Each row's reward is its position."""
    theirs = sb3.ReplayBuffer(ROWS, gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(6), "cpu")
    for i in range(ROWS):
        row = buffer[i : i + 1].numpy()
        theirs.add(row["obs"], row["next_obs"], row["action"], np.array([i]), row["terminated"], [{}])
    batch = theirs.sample(32)
    ours = torch.stack([buffer[int(i)] for i in batch.rewards])
    assert torch.equal(ours["obs"], batch.observations)
    assert torch.equal(ours["next_obs"], batch.next_observations)
    return theirs


def grid_shift(images: Tensor, offsets: Tensor) -> Tensor:
    """Shifts images in the usual way: pads them, and samples the crop through a grid of pixel centres."""
    size = images.shape[-1] + 2 * PAD
    places = torch.arange(images.shape[-1]) + offsets[:, :, None]
    y, x = ((2 * places + 1) / size - 1).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), 3)
    padded = nn.functional.pad(images.float(), [PAD] * 4, "replicate")
    return nn.functional.grid_sample(padded, grid, align_corners=False)


def shifts(batch: TensorDict) -> dict[str, float]:
    ours, images = fb.RandomShift(itertools.repeat(batch), ["obs"], layout="CHW", pad=PAD), batch["obs"]
    every = torch.cartesian_prod(torch.arange(2 * PAD + 1), torch.arange(2 * PAD + 1))
    for before, after in zip(images[:8], next(ours)["obs"]):
        crops = grid_shift(before.expand(len(every), -1, -1, -1), every)
        assert (crops.round() == after).flatten(1).all(1).any()
    return race({"us": ours.__next__, "grid": lambda: grid_shift(images, torch.randint(2 * PAD + 1, (len(images), 2)))})


def learner(buffer: fb.ReplayBuffer) -> dict[str, float]:
    """Times an update of DQN's convolutional network on shifted batches of 32."""
    layers = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(3136, 512)]
    net = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())), nn.Linear(512, 6))
    optimiser = torch.optim.Adam(net.parameters(), 1e-4, fused=True)
    torch.set_flush_denormal(True)

    def update(batches: fb.Pipe) -> None:
        batch = next(batches)
        with torch.no_grad():
            target = batch["reward"] + batch["discount"] * net(batch["next_obs"]).amax(1)
        optimiser.zero_grad()
        (net(batch["obs"]).gather(1, batch["action"][:, None])[:, 0] - target).square().mean().backward()
        optimiser.step()

    def batches() -> fb.Pipe:
        return Scaled(fb.RandomShift(fb.Batches(buffer, 32), ["obs", "next_obs"], layout="CHW"))

    with fb.Prefetch(batches()) as ahead:
        # Several updates a call, so that little of the thread's work falls into the other job's turn.
        jobs = {"ahead": ahead, "plain": batches()}
        times = race({name: lambda pipe=pipe: [update(pipe) for _ in range(10)] for name, pipe in jobs.items()})
    return {name: time / 10 for name, time in times.items()}


class Scaled(fb.Pipe):
    def next(self) -> TensorDict:
        batch = next(self.source)
        return batch.clone(False).update({key: batch[key] / 255 for key in ("obs", "next_obs")})


def main() -> None:
    buffer, frames = pong()
    table = Table("Pong", ("measure", "result", "ceiling"))
    table.row("resident frames a row", f"{frames:.2f}", Table.verdict("1.1", frames <= 1.1))

    table = Table("Microseconds a call", ("job", "us", "against", "ratio", "floor"))
    times = race({"us": partial(buffer.sample, 32), "SB3": partial(same_rows_in_sb3(buffer).sample, 32)})
    table.compare("sample 32 Pong stacks", times["us"], "SB3", times["SB3"], floor=0.75)
    times = shifts(buffer.sample(256))
    table.compare("shift 256 stacks", times["us"], "pad and grid_sample", times["grid"], floor=25)
    times = learner(buffer)
    table.compare("an image learner's update with Prefetch", times["ahead"], "without", times["plain"])
