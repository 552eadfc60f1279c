"""Clones one action-chunking policy, as ACT is (Zhao et al., 2023), from several robots. It is told its task in words.

The datasets may differ in their cameras, joints, rates and formats, and their frames stay in their files. If --demos
is one folder that does not exist, scripted experts record two simulated robots there, and the policy is tried on both.

python -m fastrl_buffers.examples.chunks  # Its evaluation return is the share of episodes that are solved.
python -m fastrl_buffers.examples.chunks --demos my-robot --size 96 128 --save policy.pt
python -m fastrl_buffers.examples.chunks --demos my-robot aloha --weights 3 1 --size 96 128 --fps 50 --task "Fold it."
torchrun --standalone --nproc-per-node 2 -m fastrl_buffers.examples.chunks --checkpoint run
"""

import argparse
import os
import re
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, distributed, nn

import fastrl_buffers as fb
from fastrl_buffers.examples._tasks import TASKS, Arm, Gantry

HISTORY, PLAN = [-0.1, 0], np.arange(8) / 10  # In seconds, the observations that it sees and the actions that it plans.
PLAYED = 0.2  # It plans again after this many seconds.
BATCH_SIZE, LEARNING_RATE = 32, 3e-3  # The batch size is each rank's.
CHANNELS, KEYPOINTS, WORDS, WIDTH = 8, 4, 1024, 128

ROBOTS = {"Arm-v0": Arm, "Gantry-v0": Gantry}  # The simulated ones, with their datasets.
DATASETS = ("arm", "gantry.hdf5")
DEMO_SECONDS = 80  # Of each robot at each task.


def demonstrations(env_id: str, task: str, seed: int) -> fb.GymStepper:
    env: Any = gym.make(env_id, task=task)
    steps = DEMO_SECONDS * env.unwrapped.fps
    return fb.GymStepper(env, lambda obs: env.unwrapped.expert_action()[None], seed=seed, max_steps=steps)


def record_demos(folder: Path, seed: int) -> None:
    """The arm's are a LeRobot dataset of videos, and the gantry's an HDF5 file with a group for each episode."""
    import h5py  # type: ignore[import-untyped]

    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent))  # So that a kill leaves no half of the demos under their name.
    with h5py.File(draft / DATASETS[1], "w") as file:
        for number, task in enumerate(TASKS):
            with demonstrations("Arm-v0", task, 2 * seed + number) as steps:
                options: dict[str, Any] = {"video": "h264", "partial": False, "append": number > 0}
                fb.write_lerobot(steps, draft / DATASETS[0], Arm.fps, task, **options)
            with demonstrations("Gantry-v0", task, 2 * seed + number) as steps:
                rows = TensorDict.cat(list(steps))
            for episode_id in rows["episode_id"][rows["terminated"]]:
                episode, group = rows[rows["episode_id"] == episode_id], file.create_group(f"episode_{len(file)}")
                group.update({f"observations/{name}": leaf.numpy() for name, leaf in episode["obs"].items()})
                group.update(actions=episode["action"].numpy(), task=[task] * len(episode))
    draft.rename(folder)


def read(path: str, args: argparse.Namespace) -> fb.Dataset:
    options: dict[str, Any] = {"keys": ["obs", "task"], "image_size": args.size and tuple(args.size)}
    episodes = args.episodes
    if chosen := re.fullmatch(r"(.+)#(\d+(?:,\d+)*)", path):
        path, episodes = chosen[1], [*map(int, chosen[2].split(","))]
    try:
        if path.startswith("hf://") or Path(path, "meta", "info.json").exists():
            reader: fb.Dataset = fb.read_lerobot(path, episodes, float_dtype=torch.float32, **options)
        else:
            options |= {"fps": args.fps, "task": args.task}
            reader = fb.read_arrays(path, episodes, float_dtype=torch.float32, **options)
    except (ValueError, OSError) as error:
        raise SystemExit(f"--demos {path}: {error}") from error
    if reader.fps is None or len(reader.episodes) < 2:
        raise SystemExit(f"--demos {path} needs two episodes or more, and --fps if it does not store its rate")
    return reader


class Policy(nn.Module):
    """A convolution finds the task's keypoints in each frame, and an MLP turns those and the joints into actions.

    `stats` has each robot's statistics, and `batch` shows the cameras and the widths of all robots together.
    """

    def __init__(self, stats: Sequence[TensorDictBase], batch: TensorDictBase) -> None:
        super().__init__()
        obs = dict(sorted(batch.select("obs").items(True, True)))
        self.cameras = [key for key, leaf in obs.items() if leaf.dtype is torch.uint8 and leaf.shape[4:] == (3,)]
        self.vectors = [key for key, leaf in obs.items() if leaf.ndim == 3]
        self.widths = {key: batch[key].shape[-1] for key in (*self.vectors, "action")}
        own_stats = [each.select(*self.widths, strict=False) for each in stats]
        self.keys_of_robots = [[key for key in self.widths if key in each.keys(True)] for each in own_stats]
        self.norms = nn.ModuleList(fb.Normalizer.from_stats(each, mode="quantile") for each in own_stats)

        self.words, self.robots = nn.EmbeddingBag(WORDS, CHANNELS, mode="sum"), nn.Embedding(len(stats), CHANNELS)
        self.encoder, self.filters = nn.Conv2d(3, CHANNELS, 4, 2, 1), nn.Linear(CHANNELS, KEYPOINTS * CHANNELS)
        seen = 2 * KEYPOINTS * len(self.cameras) + sum(self.widths[key] for key in self.vectors)
        inputs, outputs = len(HISTORY) * seen + 2 * CHANNELS, len(PLAN) * self.widths["action"]
        self.head = nn.Sequential(
            nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs)
        )

    def normalised(self, batch: TensorDictBase, key: Any) -> Tensor:
        """Each robot's vectors, in -1..1 by its own statistics, and padded to the widest."""
        result = torch.zeros(len(batch), len(PLAN if key == "action" else HISTORY), self.widths[key])
        for robot in batch["source"].unique().tolist():
            if key in self.keys_of_robots[robot]:
                norms: Any = self.norms[robot]
                own, width = batch["source"] == robot, len(norms[key].mean)
                result[own, :, :width] = norms[key](batch[key][own, :, :width].float())
        return result

    def instruction(self, texts: list[str]) -> Tensor:
        """A bag of hashed words stands in for a language model."""
        words = [[zlib.crc32(word.encode()) % WORDS for word in text.lower().split()] for text in texts]
        starts = torch.tensor([0, *map(len, words[:-1])]).cumsum(0)
        return self.words(torch.tensor([word for own in words for word in own], dtype=torch.int64), starts)

    def keypoints(self, batch: TensorDictBase, camera: Any, filters: Tensor) -> Tensor:
        """The expected column and row of each filter's map, or zeros for a robot that lacks this camera."""
        result = torch.zeros(len(batch), len(HISTORY), KEYPOINTS, 2)
        if camera in batch.keys(True):
            own = batch["present", camera][:, 0]
            frames = batch[camera][own].flatten(0, 1).permute(0, 3, 1, 2) / 64
            features = self.encoder(frames).relu()
            maps = filters[own].repeat_interleave(len(HISTORY), 0) @ features.flatten(2)
            places = torch.cartesian_prod(*(torch.linspace(-2, 2, size) for size in features.shape[2:]))
            result[own] = (maps.softmax(2) @ places).view(-1, *result.shape[1:])
        return result.flatten(1)

    def plan(self, batch: TensorDictBase) -> Tensor:
        """Normalised actions `[batch, PLAN, widest]`."""
        task = self.instruction(batch["task"].tolist())
        filters = self.filters(task).view(len(batch), KEYPOINTS, CHANNELS)
        inputs = [self.keypoints(batch, camera, filters) for camera in self.cameras]
        inputs += [self.normalised(batch, key).flatten(1) for key in self.vectors]
        return self.head(torch.cat([*inputs, task, self.robots(batch["source"])], 1)).view(len(batch), len(PLAN), -1)

    def forward(self, batch: TensorDictBase) -> Tensor:
        """The L1 error of the real actions: those of joints that the robot has, before its episode's end."""
        is_real = batch["present", "action"] & batch["mask", "action"][..., None]
        return (self.plan(batch) - self.normalised(batch, "action")).abs()[is_real].mean()

    def act(self, obs: TensorDictBase, robot: int, task: str) -> Tensor:
        """From one robot's observations `[n, HISTORY, ...]` to its own actions `[n, PLAN, ...]`."""
        count, norms = len(obs), self.norms[robot]
        batch = TensorDict({"obs": obs, "task": fb.Ragged([task] * count), "source": [robot] * count}, [count])
        batch["present", "obs"] = obs.apply(lambda leaf: torch.ones(count, len(HISTORY), dtype=torch.bool))
        action_norm: fb.Normalizer = norms["action"]  # type: ignore[index]
        return action_norm.inverse(self.plan(batch)[..., : len(action_norm.mean)])


def solved(policy: Policy, robot: int, task: str, told: str, seed: int) -> float:
    """The share of new episodes in which a simulated robot does `task`, when the policy is `told` that text."""
    env_id, kind = list(ROBOTS.items())[robot]
    seen = [round(time * kind.fps) - 1 for time in HISTORY]  # Counted back from the newest observation.
    played = np.searchsorted(PLAN, np.arange(round(PLAYED * kind.fps)) / kind.fps, "right") - 1  # Each is held.

    def act(obs: TensorDictBase) -> Tensor:
        return policy.act(obs.apply(lambda leaf: leaf[:, seen]), robot, told)[:, played]

    options: dict[str, Any] = {"obs_history": -seen[0], "action_chunk": len(played), "num_envs": 25, "seed": seed}
    return float(fb.evaluate(lambda: gym.make(env_id, task=task), act, 50, **options)["return"].mean())


def train(paths: list[str], args: argparse.Namespace, rank: int, ranks: int) -> Policy:
    unit = fb.Offsets({"obs": HISTORY, "action": PLAN, "task": 0}, seconds=True)
    training, validation = zip(*(read(path, args).split(validation=0.1, seed=args.seed) for path in paths))
    weights = args.weights or [1] * len(paths)
    try:
        mixer, held_out = (
            fb.Mixer([reader.as_buffer(unit) for reader in readers], weights, pad=True)
            for readers in (training, validation)
        )
        example = mixer.sample(1)
    except ValueError as error:
        raise SystemExit(f"--demos or --weights: {error}") from error
    torch.manual_seed(args.seed)
    policy = Policy([reader.stats for reader in training], example)
    loss = nn.parallel.DistributedDataParallel(policy) if ranks > 1 else policy
    optimiser = torch.optim.Adam(policy.parameters(), LEARNING_RATE)

    batches = fb.Epochs(mixer, BATCH_SIZE, epochs=args.epochs, seed=args.seed, rank=rank, world_size=ranks)
    updates, total = 0, len(batches)
    if args.checkpoint and any(args.checkpoint.glob("checkpoint-*.json")):
        saved = fb.load(batches, args.checkpoint)  # The state that rank 0 has saved serves all ranks.
        policy.load_state_dict(saved["policy"])
        optimiser.load_state_dict(saved["optimiser"])
        updates = saved["updates"]

    for batch in batches:
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - updates / total)
        optimiser.zero_grad()
        loss(batch).backward()
        optimiser.step()
        updates += 1
        if rank == 0 and updates % (total // args.epochs) == 0:
            with torch.no_grad():
                losses = [policy(each) for each in fb.Epochs(held_out, 4 * BATCH_SIZE, seed=0, world_size=1)]
            print(f"epoch {batches.epoch}: validation loss {torch.stack(losses).mean():.3f}")
            if args.save:
                torch.save(policy.state_dict(), args.save)
        if rank == 0 and args.checkpoint and (updates % args.save_every == 0 or updates == total):
            extra = {"policy": policy.state_dict(), "optimiser": optimiser.state_dict(), "updates": updates}
            fb.save(batches, args.checkpoint, extra)
    return policy


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--demos", nargs="+", default=["reach-demos"], metavar="PATH", help="LeRobot's, or arrays")
    parser.add_argument("--weights", type=float, nargs="+", metavar="SHARE", help="of each dataset (default: equal)")
    parser.add_argument("--episodes", type=int, nargs="+", metavar="NUMBER", help="such as 0 1 5; for one, PATH#0,1,5")
    parser.add_argument("--size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"), help="resize the frames to this")
    parser.add_argument("--fps", type=float, help="the rate of the datasets that are arrays, such as HDF5")
    parser.add_argument("--task", metavar="TEXT", help="their task, if they have no array `task`")
    parser.add_argument("--save", type=Path, metavar="FILE", help="save the policy's state dict after each epoch")
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER", help="save the run there, and resume it if it is")
    parser.add_argument("--save-every", type=int, default=200, metavar="UPDATES", help="default: %(default)s")
    parser.add_argument("--epochs", type=int, default=10, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args()
    if args.save and (args.save.is_dir() or not args.save.parent.is_dir()):
        parser.error(f"--save {args.save} must be a file in a folder that exists")
    if min(args.epochs, args.save_every) < 1 or args.seed < 0:
        parser.error("--epochs and --save-every must be at least 1, and --seed at least 0")
    return args


def run(args: argparse.Namespace, rank: int = 0, ranks: int = 1) -> Policy:
    paths, folder = args.demos, Path(args.demos[0])
    is_one_folder = len(paths) == 1 and not folder.suffix and not set(paths[0]) & set("*?[:#")
    if rank == 0 and is_one_folder and not folder.exists():
        record_demos(folder, args.seed)
    if ranks > 1:
        distributed.barrier()
    is_simulated = is_one_folder and all((folder / name).exists() for name in DATASETS)
    if is_simulated:
        paths, args.fps = [str(folder / name) for name in DATASETS], Gantry.fps

    policy = train(paths, args, rank, ranks)
    if rank == 0 and is_simulated and not args.size:  # A real robot's dataset comes without an env.
        scores = []
        for robot, env_id in enumerate(ROBOTS):
            for task in TASKS:
                scores.append(solved(policy, robot, task, task, args.seed))
                print(f"{env_id}, {task!r}: {scores[-1]:.2f}")
        print(f"evaluation return: {np.mean(scores):.2f}")
    return policy


def main() -> None:
    args = parse()
    if "RANK" not in os.environ:  # torchrun sets it.
        run(args)
        return
    distributed.init_process_group("gloo")
    try:
        run(args, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
