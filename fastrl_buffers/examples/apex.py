"""Ape-X (Horgan et al., 2018): DQN whose actors run on Ray, set first priorities and write to a sharded buffer.

python -m fastrl_buffers.examples.apex                     # evaluation return: 500
RAY_ADDRESS=auto python -m fastrl_buffers.examples.apex    # on a cluster that is running
"""

import copy

import torch
from gymnasium import spaces
from torch import Tensor, nn

import fastrl_buffers as fb
from fastrl_buffers.examples._run import Run, make_env, parse
from fastrl_buffers.examples.dqn import Agent, td_error

ACTORS, ENVS_PER_ACTOR, SHARDS = 2, 8, 2
CAPACITY = 100_000
WARMUP = 2_000
BATCH_SIZE = 256
SAMPLES_PER_INSERT = 16
BATCHES_PER_TARGET = 50
LEARNING_RATE = 2e-3  # It falls to 0 over the run.
ONE_STEP = fb.Want()


def make_agent(obs_size: int, actions: int) -> Agent:
    """DQN's agent, with each hidden layer normalised. Without that, it needs twice the samples per insert."""
    agent = Agent(obs_size, actions)
    for place, layer in enumerate(list(agent.net)[:-1]):
        if isinstance(layer, nn.Linear):
            agent.net[place + 1] = nn.Sequential(nn.LayerNorm(layer.out_features, elementwise_affine=False), nn.ReLU())
    return agent


class Explorer(nn.Module):
    """An actor's policy. Each env has its own epsilon, from 0.4 down to 0.4**5, for the whole run."""

    def __init__(self, agent: Agent, actor: int) -> None:
        super().__init__()
        self.agent = agent
        self.epsilon = 0.4 ** torch.linspace(1, 5, ACTORS * ENVS_PER_ACTOR)[actor::ACTORS]

    def forward(self, obs: Tensor) -> Tensor:
        explore = torch.rand(len(obs)) < self.epsilon
        return torch.where(explore, torch.randint(self.agent.actions, (len(obs),)), self.agent.best_action(obs))


class Scored(fb.Pipe):
    """Adds each row's TD error, so that new rows need not all get the highest priority."""

    def __init__(self, source: fb.Pipe, agent: Agent) -> None:
        super().__init__(source)
        self.agent = agent

    def pull(self, want: fb.Want = ONE_STEP) -> fb.Rows:
        rows = self.source.pull(want)
        with torch.no_grad():
            return rows.replace({"error": td_error(self.agent, self.agent, rows)})


def main() -> None:
    args = parse(__doc__, actions=(spaces.Discrete,), steps=150_000)
    with make_env(args.env) as env:
        agent = make_agent(spaces.flatdim(env.observation_space), spaces.flatdim(env.action_space))
    target = copy.deepcopy(agent)
    optimiser = torch.optim.Adam(agent.parameters(), LEARNING_RATE, fused=True)
    torch.set_flush_denormal(True)

    def make_pipe(first_env_id: int) -> fb.Pipe:
        """It runs in each actor, on a copy of the agent."""
        envs, policy = [lambda: make_env(args.env)] * ENVS_PER_ACTOR, Explorer(agent, first_env_id // ENVS_PER_ACTOR)
        steps = fb.GymStepper(envs, policy, seed=args.seed, first_env_id=first_env_id)
        return steps.pipe(fb.EpisodeStats).pipe(fb.StepMerger, n=3).pipe(Scored, agent)

    stepper = fb.RayStepper(
        make_pipe,
        num_actors=ACTORS,
        lanes_per_actor=ENVS_PER_ACTOR,
        max_steps=args.steps,
        seed=args.seed,
        on_weights=lambda pipe, weights: pipe.agent.load_state_dict(weights),
    )
    limiter = fb.RateLimiter(SAMPLES_PER_INSERT, band=4 * BATCH_SIZE, warmup=WARMUP)
    buffer = fb.ShardedBuffer(CAPACITY, num_shards=SHARDS, sampler=fb.Prioritized(), limiter=limiter, seed=args.seed)
    run = Run(stepper, args)
    replay = fb.RayReplay(stepper, buffer, BATCH_SIZE, error="error")
    with buffer, run.resumable(replay, agent=agent, target=target, optimiser=optimiser) as batches:
        for batch in batches:
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - run.done)
            error = td_error(agent, target, batch)
            huber = nn.functional.smooth_l1_loss(error, torch.zeros_like(error), reduction="none")
            optimiser.zero_grad()
            (batch["weight"] * huber).mean().backward()
            optimiser.step()

            buffer.update_priority(batch["index"], error)
            stepper.publish(agent)
            if agent.updates.add_(1) % BATCHES_PER_TARGET == 0:
                target.load_state_dict(agent.state_dict())

    run.finish(agent.best_action)


if __name__ == "__main__":
    main()
