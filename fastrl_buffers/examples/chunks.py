"""Clones an action-chunking policy, as ACT is (Zhao et al., 2023), from a LeRobot dataset of camera frames.

The frames stay in their videos. If there is no dataset at --demos, a scripted expert records one there.

python -m fastrl_buffers.examples.chunks  # evaluation return: 1.00, the share of episodes that are solved
"""

import argparse
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

import fastrl_buffers as fb

from ._tasks import STRIDE

ENV, DEMOS, FPS = "Reach-v0", 2500, 10  # The demos are counted in steps.
HISTORY, HORIZON, PLAYED = 2, 8, 4  # The policy sees 2 observations, plans 8 actions, and plays 4 of them.
BATCH_SIZE, LEARNING_RATE = 32, 3e-3
KEYPOINTS = 8


def record_demos(path: Path, seed: int) -> None:
    env: Any = gym.make(ENV)

    def expert(obs: TensorDictBase) -> np.ndarray:
        """It knows where the target is, and heads straight for it."""
        offset = env.unwrapped.target - env.unwrapped.hand
        return np.array([offset * min(1, STRIDE / np.linalg.norm(offset))])

    with fb.GymStepper(env, expert, seed=seed, max_steps=DEMOS) as steps:
        fb.write_lerobot(steps, path, FPS, "Reach the green target.", video="h264", partial=False)


class Policy(nn.Module):
    """A convolution finds keypoints in each frame, and an MLP turns those and the state into a chunk of actions."""

    def __init__(self, stats: TensorDictBase) -> None:
        super().__init__()
        self.obs_norm = fb.Normalizer.from_stats(stats["obs"])
        self.action_norm = fb.Normalizer.from_stats(stats["action"])
        self.encoder = nn.Sequential(nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, KEYPOINTS, 1))
        inputs = HISTORY * (2 * KEYPOINTS + len(stats["obs", "state", "mean"]))
        outputs = HORIZON * len(stats["action", "mean"])
        self.head = nn.Sequential(
            nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, outputs)
        )

    def forward(self, obs: TensorDictBase) -> Tensor:
        """From observations `[n, HISTORY, ...]` to normalised actions `[n, HORIZON, ...]`."""
        obs = self.obs_norm(obs)
        maps = self.encoder(obs["image"].flatten(0, 1).permute(0, 3, 1, 2))
        heat, places = maps.flatten(2).softmax(2).view_as(maps), torch.linspace(-2, 2, maps.shape[-1])
        keypoints = torch.cat([heat.sum(2) @ places, heat.sum(3) @ places], 1).view(len(obs), -1)
        return self.head(torch.cat([keypoints, obs["state"].flatten(1)], 1)).view(len(obs), HORIZON, -1)

    def act(self, obs: TensorDictBase) -> Tensor:
        return self.action_norm.inverse(self(obs))

    def loss(self, batch: TensorDictBase) -> Tensor:
        """The L1 error of the real actions. Those beyond an episode's end are padding."""
        return (self(batch["obs"]) - self.action_norm(batch["action"])).abs()[batch["mask", "action"]].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--demos", type=Path, default="reach-demos", metavar="FOLDER", help="default: %(default)s")
    parser.add_argument("--epochs", type=int, default=10, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    if not args.demos.exists():
        record_demos(args.demos, args.seed)

    reader = fb.read_lerobot(args.demos, keys=["obs"])
    unit = fb.Offsets({"obs": range(1 - HISTORY, 1), "action": range(HORIZON)})
    train, valid = (part.as_buffer(unit) for part in reader.split(validation=0.1, seed=args.seed))
    policy = Policy(reader.stats)
    optimiser = torch.optim.Adam(policy.parameters(), LEARNING_RATE)
    for epoch in range(args.epochs):
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - epoch / args.epochs)
        for batch in fb.Epochs(train, BATCH_SIZE, seed=args.seed + epoch):
            optimiser.zero_grad()
            policy.loss(batch).backward()
            optimiser.step()
        with torch.no_grad():
            losses = [policy.loss(batch) for batch in fb.Epochs(valid, BATCH_SIZE)]
        print(f"epoch {epoch}: validation loss {torch.stack(losses).mean():.3f}")

    options = {"obs_history": HISTORY, "action_chunk": PLAYED, "num_envs": 10, "seed": args.seed + 10_000}
    print(f"evaluation return: {fb.evaluate(ENV, policy.act, 100, **options)['return'].mean():.2f}")


if __name__ == "__main__":
    main()
