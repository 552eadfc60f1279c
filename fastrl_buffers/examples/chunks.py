"""Clones an action-chunking policy, as ACT is (Zhao et al., 2023), from a LeRobot dataset of camera frames.

The frames stay in their videos. If there is no dataset at --demos, a scripted expert records one there,
and the policy is tried on that task. Your own dataset needs cameras and an `observation.state`.

python -m fastrl_buffers.examples.chunks  # evaluation return: 1.00, the share of episodes that are solved
python -m fastrl_buffers.examples.chunks --demos my-robot --size 96 128 --save policy.pt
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
from fastrl_buffers.examples._tasks import STRIDE

ENV, TASK = "Reach-v0", "Reach the green target."
DEMOS, FPS = 2500, 10  # The demos are counted in steps.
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
        fb.write_lerobot(steps, path, FPS, TASK, video="h264", partial=False)


def cameras_of(stats: TensorDictBase) -> list[Any]:
    """The keys of the cameras within `obs`. Their statistics have one entry for each colour."""
    means = [(key[:-1], leaf) for key, leaf in stats["obs"].items(True, True) if key[-1] == "mean"]
    return sorted(key for key, mean in means if mean.shape == (1, 1, 3))


class Policy(nn.Module):
    """A convolution finds keypoints in each frame, and an MLP turns those and the state into a chunk of actions."""

    def __init__(self, stats: TensorDictBase) -> None:
        super().__init__()
        self.cameras = cameras_of(stats)
        self.obs_norm = fb.Normalizer.from_stats(stats["obs"])
        self.action_norm = fb.Normalizer.from_stats(stats["action"])
        self.encoder = nn.Sequential(nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, KEYPOINTS, 1))
        inputs = HISTORY * (2 * KEYPOINTS * len(self.cameras) + len(stats["obs", "state", "mean"]))
        outputs = HORIZON * len(stats["action", "mean"])
        self.head = nn.Sequential(
            nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, outputs)
        )

    def forward(self, obs: TensorDictBase) -> Tensor:
        """From observations `[n, HISTORY, ...]` to normalised actions `[n, HORIZON, ...]`."""
        obs = self.obs_norm(obs)
        features = [self.keypoints(obs[camera]) for camera in self.cameras]
        return self.head(torch.cat([*features, obs["state"].flatten(1)], 1)).view(len(obs), HORIZON, -1)

    def keypoints(self, frames: Tensor) -> Tensor:
        """The expected column and row of each of the encoder's maps."""
        maps = self.encoder(frames.flatten(0, 1).permute(0, 3, 1, 2))
        heat = maps.flatten(2).softmax(2).view_as(maps)
        rows, columns = (torch.linspace(-2, 2, size) for size in maps.shape[2:])
        return torch.cat([heat.sum(2) @ columns, heat.sum(3) @ rows], 1).view(len(frames), -1)

    def act(self, obs: TensorDictBase) -> Tensor:
        return self.action_norm.inverse(self(obs))

    def loss(self, batch: TensorDictBase) -> Tensor:
        """The L1 error of the real actions. Those beyond an episode's end are padding."""
        return (self(batch["obs"]) - self.action_norm(batch["action"])).abs()[batch["mask", "action"]].mean()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--demos", type=Path, default="reach-demos", metavar="FOLDER", help="default: %(default)s")
    parser.add_argument("--episodes", type=int, nargs="+", metavar="NUMBER", help="read only these, such as 0 1 5")
    parser.add_argument("--size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"), help="resize the frames to this")
    parser.add_argument("--save", type=Path, metavar="FILE", help="save the policy's state dict after each epoch")
    parser.add_argument("--epochs", type=int, default=10, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args()
    if args.save and (args.save.is_dir() or not args.save.parent.is_dir()):
        parser.error(f"--save {args.save} must be a file in a folder that exists")
    return args


def main() -> None:
    args = parse()
    torch.manual_seed(args.seed)
    if not args.demos.exists():
        record_demos(args.demos, args.seed)

    unit = fb.Offsets({"obs": range(1 - HISTORY, 1), "action": range(HORIZON)})
    try:
        reader = fb.read_lerobot(args.demos, args.episodes, keys=["obs"], image_size=args.size and tuple(args.size))
    except (ValueError, OSError) as error:
        raise SystemExit(f"--demos {args.demos}: {error}") from error
    parts = reader.split(validation=0.1, seed=args.seed) if len(reader.episodes) > 1 else ()
    if not parts or ("obs", "state") not in parts[0].stats.keys(True) or not cameras_of(parts[0].stats):
        raise SystemExit(f"--demos {args.demos} needs two episodes or more, a colour camera and an observation.state")
    train, valid = (part.as_buffer(unit) for part in parts)
    policy = Policy(parts[0].stats)  # Those of the training episodes alone.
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
        if args.save:
            torch.save(policy.state_dict(), args.save)

    if list(reader.tasks.values()) == [TASK] and not args.size:  # A robot's dataset comes without an env.
        options = {"obs_history": HISTORY, "action_chunk": PLAYED, "num_envs": 10, "seed": args.seed}
        print(f"evaluation return: {fb.evaluate(ENV, policy.act, 100, **options)['return'].mean():.2f}")


if __name__ == "__main__":
    main()
