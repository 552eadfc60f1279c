"""Data-Efficient Rainbow (van Hasselt et al., 2019) on Atari, with the settings of Dopamine's DER.gin.

Its network is like the paper's small one, without noisy layers, so that a CPU trains it in half an hour. It needs the
extra `atari`, and uses a GPU if there is one. The buffer can hold a million steps, compressed.

python -m fastrl_buffers.examples.atari                                  # MsPacman, for 100,000 steps
python -m fastrl_buffers.examples.atari --env ALE/RoadRunner-v5
python -m fastrl_buffers.examples.atari --env Catch-v0 --steps 5000      # a small task that needs no ALE
"""

import copy
import importlib
from contextlib import suppress
from typing import Any

import gymnasium as gym
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

import fastrl_buffers as fb
from fastrl_buffers.examples._run import Run, parse

CAPACITY = 1_000_000
WARMUP = 1_600
BATCH_SIZE = 32  # One batch follows each step.
N_STEP, GAMMA = 10, 0.99
LEARNING_RATE = 1e-4
BATCHES_PER_TARGET = 2_000
TRAINING_EPSILON, EVALUATION_EPSILON = 0.01, 0.001
EXPLORATION = 2_000  # The batches over which epsilon falls from 1.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ATOMS = torch.linspace(-10, 10, 51, device=DEVICE)  # The returns over which each action has a distribution.


def make_envs(env_id: str, count: int) -> gym.vector.VectorEnv[Any, Any, Any]:
    """ALE's vector env skips, shrinks and stacks the frames. It would also clip the rewards, and so hide the score."""
    options: dict[str, Any] = {"reward_clipping": False, "repeat_action_probability": 0.0}
    return gym.make_vec(env_id, count, **options if env_id.startswith("ALE/") else {})


class Agent(nn.Module):
    def __init__(self, obs_shape: tuple[int, ...], actions: int) -> None:
        super().__init__()
        self.actions = actions
        self.epsilon, self.updates = nn.Buffer(torch.tensor(1.0)), nn.Buffer(torch.tensor(0))  # They are saved with it.
        self.encoder = nn.Sequential(nn.Conv2d(obs_shape[0], 32, 5, 5), nn.ReLU(), nn.Conv2d(32, 64, 6, 5), nn.ReLU())
        features = self.encoder(torch.zeros(obs_shape)).numel()
        self.head = nn.Sequential(nn.Linear(features, 256), nn.ReLU(), nn.Linear(256, (1 + actions) * len(ATOMS)))

    def forward(self, obs: Tensor) -> Tensor:
        """The logits `[batch, actions, atoms]` of each action's return: the state's, plus the action's advantage."""
        order = torch.channels_last if torch.is_grad_enabled() else torch.preserve_format  # For a CPU's backward pass.
        features = self.encoder(obs.to(DEVICE, torch.float32, memory_format=order).div_(255)).flatten(1)
        value, advantage = self.head(features).view(len(obs), -1, len(ATOMS)).split([1, self.actions], 1)
        return value + advantage - advantage.mean(1, keepdim=True)

    def logits_of(self, obs: Tensor, action: Tensor) -> Tensor:
        return self(obs)[torch.arange(len(obs)), action]

    def best_action(self, obs: Tensor) -> Tensor:
        return (self(obs).softmax(2) @ ATOMS).argmax(1)

    def act(self, obs: Tensor) -> Tensor:
        """The policy: the best action, or with probability epsilon any."""
        explore = torch.rand(len(obs), device=DEVICE) < self.epsilon
        any_action = torch.randint(self.actions, (len(obs),), device=DEVICE)
        return torch.where(explore, any_action, self.best_action(obs)).cpu()


def losses(agent: Agent, target: Agent, batch: TensorDictBase) -> Tensor:
    """Each row's cross-entropy. `discount` is gamma**span, or 0 after a lost life, so no flag is needed here."""
    with torch.no_grad():
        chances = target.logits_of(batch["next_obs"], agent.best_action(batch["next_obs"])).softmax(1)
        returns = (batch["reward"][:, None] + batch["discount"][:, None] * ATOMS).clamp(ATOMS[0], ATOMS[-1])
        nearness = (1 - (returns[:, :, None] - ATOMS).abs() / (ATOMS[1] - ATOMS[0])).relu()
        wanted = (chances[:, None] @ nearness)[:, 0]  # Each return's chance goes to the two atoms beside it.
    return nn.functional.cross_entropy(agent.logits_of(batch["obs"], batch["action"]), wanted, reduction="none")


def main() -> None:
    with suppress(ImportError):  # Catch does without it.
        gym.register_envs(importlib.import_module("ale_py"))
    args = parse(__doc__, actions=(gym.spaces.Discrete,), env="ALE/MsPacman-v5", video=False, eval_episodes=50)
    envs = make_envs(args.env, 1)
    obs_shape = envs.single_observation_space.shape or ()
    if len(obs_shape) != 3 or min(obs_shape[1:]) < 30:
        raise SystemExit(f"--env {args.env} gives no stacks of frames; choose Catch-v0, or one such as ALE/Pong-v5")
    agent = Agent(obs_shape, gym.spaces.flatdim(envs.single_action_space)).to(DEVICE)
    target = copy.deepcopy(agent)
    optimiser = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1.5e-4, fused=True)
    torch.set_flush_denormal(True)  # Adam's averages for dead units sink to numbers that CPUs are slow on.

    sampler, unit = fb.Prioritized(alpha=0.5, beta=0.5), fb.NStep(N_STEP, GAMMA)
    buffer = fb.ReplayBuffer(CAPACITY, sampler=sampler, unit=unit, compress=True, device=DEVICE, seed=args.seed)
    run = Run(fb.GymStepper(envs, agent.act, seed=args.seed, max_steps=args.steps, info={"lives": 0}), args)
    # The statistics come first, and so see whole games and their true scores.
    steps = fb.EpisodicLife(run.stats).map(lambda item: {"reward": item["reward"].sign()})
    replay = fb.ExperienceReplay(steps, buffer, BATCH_SIZE, warmup=WARMUP)
    with run.resumable(replay, agent=agent, target=target, optimiser=optimiser) as batches:
        for batch in batches:
            loss = losses(agent, target, batch)
            optimiser.zero_grad()
            (batch["weight"] * loss).mean().backward()
            optimiser.step()

            buffer.update_priority(batch["index"], loss)
            agent.epsilon.copy_((1 - agent.updates / EXPLORATION).clamp(min=TRAINING_EPSILON))
            if agent.updates.add_(1) % BATCHES_PER_TARGET == 0:
                target.load_state_dict(agent.state_dict())

    print(f"the buffer holds {len(buffer):,} steps in {buffer.nbytes / 1e6:,.0f} MB")
    agent.epsilon.fill_(EVALUATION_EPSILON)
    run.finish(agent.act, make_envs(args.env, min(10, max(1, args.eval_episodes))))


if __name__ == "__main__":
    main()
