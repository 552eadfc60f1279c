"""Double DQN on Atari (Mnih et al., 2015), with n and gamma annealed as in BBF (Schwarzer et al., 2023).

The buffer holds a million steps, compressed. It needs the extra `atari`, and uses a GPU if there is one.

python -m fastrl_buffers.examples.atari                                  # Pong, which wants a GPU
python -m fastrl_buffers.examples.atari --env Catch-v0 --steps 8000      # evaluation return: about 48, on a CPU
"""

import copy
import importlib
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

import fastrl_buffers as fb
from fastrl_buffers.examples._run import Progress, parse

NUM_ENVS = 8
CAPACITY = 1_000_000
WARMUP = 20_000  # Or a tenth of a short run.
BATCH_SIZE = 32
STEPS_PER_BATCH = 4
LEARNING_RATE = 2.5e-4
TARGET_RATE = 0.005  # How far the target network moves towards the agent after each batch.
FINAL_EPSILON = 0.01
FIRST_N, FINAL_N = 10, 3
FIRST_GAMMA, FINAL_GAMMA = 0.97, 0.99
ANNEALING = 0.25  # The share of the run over which epsilon, n and gamma reach their final values.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ONE_STEP = fb.Want()


def make_envs(env_id: str, count: int) -> gym.vector.VectorEnv[Any, Any, Any]:
    """ALE's vector env skips, shrinks and stacks the frames. It would also clip the rewards, and so hide the score."""
    options: dict[str, Any] = {"reward_clipping": False} if env_id.startswith("ALE/") else {}
    return gym.make_vec(env_id, count, **options)


class LivesAndClippedRewards(fb.Pipe):
    """Ends an episode at each lost life, and clips rewards to their sign. The game itself goes on."""

    def __init__(self, source: fb.Pipe) -> None:
        super().__init__(source)
        self.lives = np.zeros(NUM_ENVS, np.int64)

    def pull(self, want: fb.Want = ONE_STEP) -> fb.Rows:
        rows = self.source.pull(ONE_STEP)  # In one step, each lane has one row at most.
        lanes, lives = rows.numpy("env_id"), rows.numpy(("info", "lives"))
        has_lost_a_life = (lives < self.lives[lanes]) & (rows.numpy("step_id") > 0)
        self.lives[lanes] = lives
        terminated = rows.numpy("terminated") | has_lost_a_life
        return rows.replace({"terminated": terminated, "reward": np.sign(rows.numpy("reward"))})


class Agent(nn.Module):
    def __init__(self, obs_shape: tuple[int, ...], actions: int) -> None:
        super().__init__()
        self.actions, self.epsilon = actions, nn.Buffer(torch.tensor(1.0))  # A buffer is saved with the agent.
        self.net = nn.Sequential()
        channels = obs_shape[0]
        for width, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            self.net.extend([nn.Conv2d(channels, width, kernel, stride), nn.ReLU()])
            channels = width
        features = self.net(torch.zeros(obs_shape)).numel()
        self.net.extend([nn.Flatten(), nn.Linear(features, 512), nn.ReLU(), nn.Linear(512, actions)])

    def forward(self, obs: Tensor) -> Tensor:
        return self.net(obs.to(DEVICE) / 255)

    def q(self, obs: Tensor, action: Tensor) -> Tensor:
        return self(obs).gather(1, action[:, None]).squeeze(1)

    def act(self, obs: Tensor) -> Tensor:
        """The policy: the best action, or with probability epsilon any."""
        explore = torch.rand(len(obs), device=DEVICE) < self.epsilon
        return torch.where(explore, torch.randint(self.actions, (len(obs),), device=DEVICE), self(obs).argmax(1)).cpu()


def loss_of(agent: Agent, target: Agent, batch: TensorDictBase) -> Tensor:
    """`discount` is gamma**span, or 0 after a lost life, so no flag is needed here."""
    with torch.no_grad():
        next_value = target.q(batch["next_obs"], agent(batch["next_obs"]).argmax(1))
    wanted = batch["reward"] + batch["discount"] * next_value
    return nn.functional.smooth_l1_loss(agent.q(batch["obs"], batch["action"]), wanted)


def main() -> None:
    with suppress(ImportError):  # Catch does without it.
        gym.register_envs(importlib.import_module("ale_py"))
    args = parse(__doc__, actions=(gym.spaces.Discrete,), env="ALE/Pong-v5", steps=1_000_000)
    envs = make_envs(args.env, NUM_ENVS)
    obs_shape = envs.single_observation_space.shape or ()
    if len(obs_shape) != 3 or min(obs_shape[1:]) < 36:
        raise SystemExit(f"--env {args.env} gives no stacks of frames; choose Catch-v0, or one such as ALE/Pong-v5")
    agent = Agent(obs_shape, gym.spaces.flatdim(envs.single_action_space)).to(DEVICE)
    target = copy.deepcopy(agent)
    optimiser = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1.5e-4, fused=True)
    move_target = torch.optim.swa_utils.get_ema_multi_avg_fn(1 - TARGET_RATE)
    torch.set_flush_denormal(True)  # Adam's averages for dead units sink to numbers that CPUs are slow on.

    n_step = fb.NStep(FIRST_N, FIRST_GAMMA)
    buffer = fb.ReplayBuffer(CAPACITY, unit=n_step, compress=True, device=DEVICE, seed=args.seed)
    stepper = fb.GymStepper(envs, agent.act, seed=args.seed, max_steps=args.steps, info={"lives": 0})
    progress = Progress(stepper, args)  # It comes first, and so sees whole games and their true scores.
    steps = LivesAndClippedRewards(progress.pipe)
    warmup = min(WARMUP, args.steps // 10)
    replay = fb.ExperienceReplay(steps, buffer, BATCH_SIZE, warmup=warmup, steps_per_batch=STEPS_PER_BATCH)
    with progress.resumable(replay, agent=agent, target=target, optimiser=optimiser) as batches:
        for batch in batches:
            annealed = min(1, progress.update() / ANNEALING)
            agent.epsilon.fill_(1 - (1 - FINAL_EPSILON) * annealed)
            n_step.n = round(FIRST_N * (FINAL_N / FIRST_N) ** annealed)
            n_step.gamma = 1 - (1 - FIRST_GAMMA) * ((1 - FINAL_GAMMA) / (1 - FIRST_GAMMA)) ** annealed

            optimiser.zero_grad()
            loss_of(agent, target, batch).backward()
            optimiser.step()
            move_target([*target.parameters()], [*agent.parameters()], 0)

    print(f"the buffer holds {len(buffer):,} steps in {buffer.nbytes / 1e6:,.0f} MB")
    agent.epsilon.fill_(0.001)
    progress.finish(agent.act, make_envs(args.env, min(NUM_ENVS, max(1, args.eval_episodes))))


if __name__ == "__main__":
    main()
