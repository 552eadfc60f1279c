"""PPO with an LSTM, for an env that hides part of its state. The plain ppo example fails on this one.

python -m fastrl_buffers.examples.recurrent_ppo  # CartPole without velocities; evaluation return: 470 to 500
"""

from typing import Any

import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torch.distributions import Categorical

import fastrl_buffers as fb
from fastrl_buffers.examples._run import Run, make_env, parse

NUM_ENVS, ROLLOUT = 8, 512  # Rows, over all envs.
SEQUENCE_LENGTH, NUM_BATCHES, EPOCHS = 8, 2, 10
GAMMA, LAM = 0.98, 0.9
LEARNING_RATE, CLIP = 5e-4, 0.2  # Both fall to 0 over the run.
WIDTH = 64

STATE = [("hidden", "0"), ("hidden", "1")]  # The LSTM's h and c.
INPUTS = ["obs", "prev_action", "is_first", *STATE]
OUTPUTS = ["action", "log_prob", ("next_hidden", "0"), ("next_hidden", "1")]


class Agent(nn.Module):
    def __init__(self, obs_size: int, actions: int) -> None:
        super().__init__()
        self.norm = fb.Normalizer(obs_size)
        self.embed_obs, self.embed_action = nn.Linear(obs_size, WIDTH), nn.Embedding(actions, WIDTH)
        self.lstm = nn.LSTMCell(WIDTH, WIDTH)
        nn.init.normal_(self.embed_action.weight, std=0.1)  # By default the action would drown the observation.
        nn.init.orthogonal_(self.embed_obs.weight, 5.6)
        self.actor = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, actions))
        self.critic = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1), nn.Flatten(-2))

    def step(self, obs: Tensor, prev_action: Tensor, is_first: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        """One step of the LSTM. Its state begins anew with each episode, also in the middle of a sequence."""
        keep = ~is_first[:, None]
        return self.lstm(self.embed_obs(self.norm(obs)) + keep * self.embed_action(prev_action), (h * keep, c * keep))

    def act(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        h, c = self.step(*inputs)
        distribution = Categorical(logits=self.actor(h), validate_args=False)
        action = distribution.sample()
        return action, distribution.log_prob(action), h, c

    def best_action(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        h, c = self.step(*inputs)
        return self.actor(h).argmax(1), h, c

    def value(self, *inputs: Tensor) -> Tensor:
        return self.critic(self.step(*inputs)[0])

    def unroll(self, batch: TensorDictBase) -> Tensor:
        """The LSTM's outputs `[sequences, time, WIDTH]`, from the state stored with each sequence's first step."""
        h, c = (batch[key][:, 0] for key in STATE)
        outputs = []
        for obs, prev_action, is_first in zip(*(batch[key].unbind(1) for key in ("obs", "prev_action", "is_first"))):
            h, c = self.step(obs, prev_action, is_first, h, c)
            outputs.append(h)
        return torch.stack(outputs, 1)


def loss(agent: Agent, batch: TensorDictBase, clip: float) -> Tensor:
    """PPO's loss, over the real steps."""
    outputs = agent.unroll(batch)
    log_prob = Categorical(logits=agent.actor(outputs), validate_args=False).log_prob(batch["action"])
    ratio, advantage = (log_prob - batch["log_prob"]).exp(), batch["advantage"]
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    error = (agent.critic(outputs) - batch["value_target"]).square()
    return (0.5 * error - gain)[batch["mask"]].mean()


def main() -> None:
    args = parse(__doc__, actions=(spaces.Discrete,), env="CartPoleNoVelocity-v1")
    with make_env(args.env) as env:
        agent = Agent(spaces.flatdim(env.observation_space), spaces.flatdim(env.action_space))
    optimiser = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5, fused=True)

    memory: dict[str, Any] = {"hidden": (torch.zeros(WIDTH), torch.zeros(WIDTH)), "previous": True}
    policy, critic = TensorDictModule(agent.act, INPUTS, OUTPUTS), TensorDictModule(agent.value, INPUTS, ["value"])
    envs = [lambda: make_env(args.env)] * NUM_ENVS
    stepper = fb.GymStepper(envs, policy, seed=args.seed, max_steps=args.steps, resume="replay", **memory)
    run = Run(stepper, args)
    steps = fb.ScaleRewards(run.stats, GAMMA)
    rollouts = fb.AdvantageBuffer(steps, critic, size=ROLLOUT, gamma=GAMMA, lam=LAM, normalize=True)
    sequences = fb.Minibatcher(
        fb.UpdateNormalizer(rollouts, agent.norm),
        num_batches=NUM_BATCHES,
        epochs=EPOCHS,
        sequence_length=SEQUENCE_LENGTH,
        cross_episodes=True,
        seed=args.seed,
    )
    real_shares = []
    with run.resumable(sequences, agent=agent, optimiser=optimiser) as batches:
        for batch in batches:
            left = 1 - run.done
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * left
            optimiser.zero_grad()
            loss(agent, batch, CLIP * left).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5, foreach=True)
            optimiser.step()
            real_shares.append(batch["mask"].float().mean().item())

    print(f"real steps in the batches: {torch.tensor(real_shares).mean():.1%}")
    run.finish(TensorDictModule(agent.best_action, INPUTS, ["action", *OUTPUTS[2:]]), **memory)


if __name__ == "__main__":
    main()
