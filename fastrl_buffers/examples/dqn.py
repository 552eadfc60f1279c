"""Double DQN (van Hasselt et al., 2016) with 3-step returns and prioritized replay.

python -m fastrl_buffers.examples.dqn    # evaluation return: 500
"""

import copy

import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor, nn

import fastrl_buffers as fb
from fastrl_buffers.examples._run import Run, make_env, parse

# After RL Baselines3 Zoo's settings for CartPole. Other envs may want their own.
NUM_ENVS = 4
CAPACITY = 100_000
WARMUP = 1_000
BATCH_SIZE = 64
STEPS_PER_BATCH = 2
BATCHES_PER_TARGET = 128
GAMMA = 0.99
LEARNING_RATE = 2.3e-3  # It falls to 0 over the run.
FINAL_EPSILON = 0.04
EXPLORATION = 0.16  # The share of the run over which epsilon falls from 1.
FIRST_BETA = 0.4  # It rises to 1 over the run.


class Agent(nn.Module):
    def __init__(self, obs_size: int, actions: int) -> None:
        super().__init__()
        self.actions = actions
        self.epsilon, self.updates = nn.Buffer(torch.tensor(1.0)), nn.Buffer(torch.tensor(0))  # They are saved with it.
        self.net = nn.Sequential(
            nn.Linear(obs_size, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, actions)
        )

    def forward(self, obs: Tensor) -> Tensor:
        return self.net(obs.float())

    def q(self, obs: Tensor, action: Tensor) -> Tensor:
        return self(obs).gather(1, action[:, None]).squeeze(1)

    def best_action(self, obs: Tensor) -> Tensor:
        return self(obs).argmax(1)

    def act(self, obs: Tensor) -> Tensor:
        """The policy: the best action, or with probability epsilon any."""
        explore = torch.rand(len(obs)) < self.epsilon
        return torch.where(explore, torch.randint(self.actions, (len(obs),)), self.best_action(obs))


def td_error(agent: Agent, target: Agent, batch: TensorDictBase) -> Tensor:
    """`discount` is gamma**span, or 0 after a terminal state, so no flag is needed here."""
    with torch.no_grad():
        next_value = target.q(batch["next_obs"], agent.best_action(batch["next_obs"]))
    return batch["reward"] + batch["discount"] * next_value - agent.q(batch["obs"], batch["action"])


def main() -> None:
    args = parse(__doc__, actions=(spaces.Discrete,))
    with make_env(args.env) as env:
        agent = Agent(spaces.flatdim(env.observation_space), spaces.flatdim(env.action_space))
    target = copy.deepcopy(agent)
    optimiser = torch.optim.Adam(agent.parameters(), LEARNING_RATE, fused=True)
    torch.set_flush_denormal(True)  # Adam's averages for dead units sink to numbers that CPUs are slow on.

    sampler = fb.Prioritized(beta=FIRST_BETA)
    buffer = fb.ReplayBuffer(CAPACITY, sampler=sampler, seed=args.seed)
    envs = [lambda: make_env(args.env)] * NUM_ENVS
    stepper = fb.GymStepper(envs, agent.act, seed=args.seed, max_steps=args.steps, resume="replay")
    run = Run(stepper, args)
    steps = fb.StepMerger(run.stats, n=3, gamma=GAMMA)
    replay = fb.ExperienceReplay(steps, buffer, BATCH_SIZE, warmup=WARMUP, steps_per_batch=STEPS_PER_BATCH)
    with run.resumable(replay, agent=agent, target=target, optimiser=optimiser) as batches:
        for batch in batches:
            done = run.done
            agent.epsilon.fill_(max(FINAL_EPSILON, 1 - (1 - FINAL_EPSILON) * done / EXPLORATION))
            sampler.beta = FIRST_BETA + (1 - FIRST_BETA) * done
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - done)

            error = td_error(agent, target, batch)
            huber = nn.functional.smooth_l1_loss(error, torch.zeros_like(error), reduction="none")
            optimiser.zero_grad()
            (batch["weight"] * huber).mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 10, foreach=True)
            optimiser.step()

            buffer.update_priority(batch["index"], error)
            if agent.updates.add_(1) % BATCHES_PER_TARGET == 0:
                target.load_state_dict(agent.state_dict())

    run.finish(agent.best_action)


if __name__ == "__main__":
    main()
