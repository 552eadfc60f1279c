"""PPO on several ranks of DistributedDataParallel. Each rank steps envs of its own, and the same command resumes a run.

torchrun --standalone --nproc-per-node 2 -m fastrl_buffers.examples.ppo_ddp --checkpoint run
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor, distributed, nn

import fastrl_buffers as fb
from fastrl_buffers.examples import ppo
from fastrl_buffers.examples._run import make_env

NUM_ENVS, ROLLOUT = 4, 128  # For each rank. All ranks must take equally many steps and batches.
NUM_BATCHES, EPOCHS = 1, 20
GAMMA, LAM, CLIP = 0.98, 0.8, 0.2
LEARNING_RATE = 1e-3  # It falls to 0 over the run.


class Loss(nn.Module):
    """DDP averages the gradients of what its module's `forward` computes."""

    def __init__(self, agent: ppo.Agent) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, batch: TensorDictBase, clip: float) -> Tensor:
        return ppo.loss(self.agent, batch, clip, like_cleanrl=False)


def newest_save(folder: Path) -> Path | None:
    """The subfolder that all ranks have completed."""
    return folder / (folder / "newest").read_text() if (folder / "newest").exists() else None


def save_on_all_ranks(pipe: fb.Pipe, folder: Path, extra: dict[str, Any]) -> None:
    """Saves go to two subfolders in turn, so that a kill between two ranks' saves leaves the last one whole."""
    name = "b" if newest_save(folder) == folder / "a" else "a"
    fb.save(pipe, folder / name / f"rank-{distributed.get_rank()}", extra=extra)
    distributed.barrier()
    if distributed.get_rank() == 0:
        (folder / "next").write_text(name)
        (folder / "next").replace(folder / "newest")
    distributed.barrier()


def train(args: argparse.Namespace) -> None:
    rank = distributed.get_rank()
    torch.manual_seed(args.seed * distributed.get_world_size() + rank)  # DDP gives all ranks the weights of rank 0.
    with make_env(args.env) as env:
        agent = ppo.Agent(spaces.flatdim(env.observation_space), env.action_space, normalize=True)
    loss = nn.parallel.DistributedDataParallel(Loss(agent))
    optimiser = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5)

    envs = [lambda: make_env(args.env)] * NUM_ENVS
    stepper = fb.GymStepper(envs, agent.act, seed=args.seed, max_steps=args.steps, resume="replay")
    rollouts = fb.AdvantageBuffer(
        fb.EpisodeStats(stepper), agent.value, size=ROLLOUT, gamma=GAMMA, lam=LAM, normalize=True
    )
    assert isinstance(agent.norm, fb.Normalizer)
    batches = fb.Minibatcher(
        fb.UpdateNormalizer(rollouts, agent.norm, sync=True), num_batches=NUM_BATCHES, epochs=EPOCHS, seed=args.seed
    )
    updates = 0
    if args.checkpoint and (saved := newest_save(args.checkpoint)):
        extra = fb.load(batches, saved / f"rank-{rank}")
        agent.load_state_dict(extra["agent"])
        optimiser.load_state_dict(extra["optimiser"])
        torch.set_rng_state(extra["torch"])
        updates = extra["updates"]

    for batch in fb.Progress(batches, args.env) if rank == 0 else batches:
        left = max(0, 1 - stepper.steps / args.steps)
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * left
        optimiser.zero_grad()
        loss(batch, CLIP * left).backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimiser.step()
        updates += 1
        if args.checkpoint and updates % args.save_every == 0:
            states = {"agent": agent.state_dict(), "optimiser": optimiser.state_dict(), "torch": torch.get_rng_state()}
            save_on_all_ranks(batches, args.checkpoint, states | {"updates": updates})

    if rank == 0:
        scores = fb.evaluate(lambda: make_env(args.env), agent.best_action, seed=args.seed)
        print(f"evaluation return: {scores['return'].mean():.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--env", default="CartPole-v1", help="a gymnasium id (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=50_000, help="env steps of each rank (default: %(default)s)")
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER", help="save the run there, and resume it if it is")
    parser.add_argument("--save-every", type=int, default=500, metavar="UPDATES", help="default: %(default)s")
    args = parser.parse_args()
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    try:
        train(args)
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
