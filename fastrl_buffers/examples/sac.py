"""Soft actor-critic (Haarnoja et al., 2018), for bounded continuous actions.

python -m fastrl_buffers.examples.sac                 # evaluation return: about -130
python -m fastrl_buffers.examples.sac --offline 5000  # half of each batch from a fixed buffer
"""

import copy
import math
from typing import Any

import gymnasium as gym
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor, nn

import fastrl_buffers as fb
from fastrl_buffers.examples._run import Run, make_env, parse

CAPACITY = 1_000_000
WARMUP = 500
BATCH_SIZE = 128
GAMMA = 0.99
TAU = 0.005  # How far the target critics move towards the critics after each batch.
LEARNING_RATE = 1e-3


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, outputs))


class Actor(nn.Module):
    def __init__(self, obs_size: int, actions: Any) -> None:
        super().__init__()
        self.low, self.high = torch.tensor(actions.low).float(), torch.tensor(actions.high).float()
        self.net = mlp(obs_size, 2 * self.low.numel())

    def _in_bounds(self, raw: Tensor) -> Tensor:
        return torch.lerp(self.low, self.high, (raw.tanh().view(-1, *self.low.shape) + 1) / 2)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """A squashed Gaussian action, and its log-probability on the scale of -1 to 1."""
        mean, log_std = self.net(obs.float()).chunk(2, 1)
        noise, log_std = torch.randn_like(mean), log_std.clamp(-10, 2)
        raw = mean + log_std.exp() * noise
        squash = 2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw))  # log(1 - tanh(raw)**2)
        return self._in_bounds(raw), (-noise.square() / 2 - log_std - math.log(2 * math.pi) / 2 - squash).sum(1)

    def act(self, obs: Tensor) -> Tensor:
        return self(obs)[0]

    def best_action(self, obs: Tensor) -> Tensor:
        return self._in_bounds(self.net(obs.float()).chunk(2, 1)[0])


class Critics(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.nets = nn.ModuleList([mlp(inputs, 1), mlp(inputs, 1)])

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """Both estimates, `[batch, 2]`."""
        inputs = torch.cat([obs.float(), action.flatten(1)], 1)
        return torch.cat([net(inputs) for net in self.nets], 1)


class Learner(nn.Module):
    def __init__(self, actor: Actor, critics: Critics) -> None:
        super().__init__()
        self.actor, self.critics, self.targets = actor, critics, copy.deepcopy(critics)
        self.log_alpha = nn.Parameter(torch.zeros(()))
        self.acting: list[Tensor] = [*actor.parameters(), self.log_alpha]
        self.optimiser = torch.optim.Adam([*self.acting, *critics.parameters()], LEARNING_RATE, fused=True)

    def update(self, batch: TensorDictBase) -> None:
        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():
            action, log_prob = self.actor(batch["next_obs"])
            next_value = self.targets(batch["next_obs"], action).amin(1) - alpha * log_prob
            target = batch["reward"] + GAMMA * ~batch["terminated"] * next_value  # A truncation bootstraps.
        self.optimiser.zero_grad()
        (self.critics(batch["obs"], batch["action"]) - target[:, None]).square().mean().backward()

        action, log_prob = self.actor(batch["obs"])
        actor_loss = alpha * log_prob - self.critics(batch["obs"], action).amin(1)
        alpha_loss = self.log_alpha * (self.actor.low.numel() - log_prob.detach())  # Aims at an entropy of -1 each.
        (actor_loss + alpha_loss).mean().backward(inputs=self.acting)
        self.optimiser.step()
        for slow, fast in zip(self.targets.parameters(), self.critics.parameters()):
            slow.detach().lerp_(fast.detach(), TAU)


def offline_buffer(env_id: str, rows: int, seed: int) -> fb.ReplayBuffer:
    """Steps of random actions stand in for a dataset. Any source of steps could fill this buffer."""
    buffer = fb.ReplayBuffer(rows, seed=seed + 1)
    with fb.GymStepper(make_env(env_id), seed=seed + 1, max_steps=rows) as source:
        for steps in source:
            buffer.add(steps)
    return buffer


def main() -> None:
    args = parse(__doc__, actions=(spaces.Box,), env="Pendulum-v1", steps=20_000, offline=True)
    with gym.make(args.env) as env:
        obs_size, actions = spaces.flatdim(env.observation_space), env.action_space
    actor = Actor(obs_size, actions)
    if not (actor.high - actor.low).isfinite().all():
        raise SystemExit(f"--env {args.env} has the actions {actions}, but this example needs finite bounds")
    learner = Learner(actor, Critics(obs_size + spaces.flatdim(actions)))
    torch.set_flush_denormal(True)  # Adam's averages for dead units sink to numbers that CPUs are slow on.

    online = fb.ReplayBuffer(CAPACITY, seed=args.seed)
    offline = offline_buffer(args.env, args.offline, args.seed) if args.offline else None
    buffer = online if offline is None else fb.Mixer([online, offline], ratios=[1, 1])
    stepper = fb.GymStepper(make_env(args.env), actor.act, seed=args.seed, max_steps=args.steps, resume="replay")
    run = Run(stepper, args)
    replay = fb.ExperienceReplay(run.stats, buffer, BATCH_SIZE, warmup=args.offline + WARMUP)
    with run.resumable(replay, learner=learner, optimiser=learner.optimiser) as batches:
        for batch in batches:
            learner.update(batch)

    run.finish(actor.best_action)


if __name__ == "__main__":
    main()
