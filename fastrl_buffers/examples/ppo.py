"""Proximal policy optimisation (Schulman et al., 2017), for discrete and continuous actions.

python -m fastrl_buffers.examples.ppo                                   # evaluation return: 500
python -m fastrl_buffers.examples.ppo --env Pendulum-v1 --steps 200000  # about -160
python -m fastrl_buffers.examples.ppo --env Hopper-v5 --steps 1000000   # it needs the extra `mujoco`
python -m fastrl_buffers.examples.ppo --workers 2                       # the same run, with the envs in 2 processes
"""

import argparse
import math
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

import fastrl_buffers as fb
from fastrl_buffers.examples._run import Run, make_env, parse


class Settings(NamedTuple):
    num_envs: int
    rollout: int  # Rows, over all envs.
    epochs: int
    gamma: float
    lam: float
    batch_size: int | None = None  # Give this, or the next.
    num_batches: int | None = None
    learning_rate: float = 1e-3  # It falls to 0 over the run.
    clip: float = 0.2
    # CleanRL's recipe normalises observations, rewards and each batch's advantages, clips the values, and keeps `clip`.
    # The Zoo's normalises each rollout's advantages, and lets `clip` fall to 0.
    like_cleanrl: bool = False


SETTINGS = {  # After RL Baselines3 Zoo's for CartPole and for Pendulum, and CleanRL's for MuJoCo.
    "discrete": Settings(num_envs=8, rollout=256, epochs=20, gamma=0.98, lam=0.8, batch_size=256),
    "continuous": Settings(num_envs=4, rollout=4096, epochs=10, gamma=0.9, lam=0.95, batch_size=128),
    "mujoco": Settings(1, 2048, epochs=10, gamma=0.99, lam=0.95, num_batches=32, learning_rate=3e-4, like_cleanrl=True),
}


def mlp(inputs: int, outputs: int, last_gain: float) -> nn.Module:
    layers = [nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(self, obs_size: int, actions: Any, normalize: bool = False) -> None:
        super().__init__()
        self.norm = fb.Normalizer(obs_size) if normalize else nn.Identity()  # The rows stay raw.
        self.discrete = isinstance(actions, spaces.Discrete)
        self.action_shape = (int(actions.n),) if self.discrete else actions.shape
        self.actor = mlp(obs_size, math.prod(self.action_shape), last_gain=0.01)
        self.critic = mlp(obs_size, 1, last_gain=1.0)
        self.log_std = nn.Parameter(torch.zeros(self.action_shape), requires_grad=not self.discrete)
        self.log_constant = torch.tensor(-0.5 * math.log(2 * math.pi) * math.prod(self.action_shape))

    def distribution(self, obs: Tensor) -> Distribution:
        output = self.actor(self.norm(obs.float())).view(-1, *self.action_shape)
        if self.discrete:
            return Categorical(logits=output, validate_args=False)
        return Independent(Normal(output, self.log_std.exp(), validate_args=False), len(self.action_shape))

    def act(self, obs: Tensor) -> dict[str, Tensor]:
        """The policy. Whatever it returns besides `action` rides along in the rows."""
        if self.discrete:
            distribution = self.distribution(obs)
            action = distribution.sample()
            return {"action": action, "log_prob": distribution.log_prob(action)}
        mean = self.actor(self.norm(obs.float())).view(-1, *self.action_shape)
        noise = torch.randn_like(mean)
        return {"action": mean.addcmul(noise, self.log_std.exp()), "log_prob": self.log_density(noise)}

    def log_density(self, noise: Tensor) -> Tensor:
        """Of actions that lie this many standard deviations from the mean. It is quicker than a Normal's."""
        return self.log_constant - self.log_std.addcmul(noise, noise, value=0.5).flatten(1).sum(1)

    def log_prob_and_value(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        obs = self.norm(obs.float())
        output, value = self.actor(obs).view(-1, *self.action_shape), self.critic(obs).squeeze(-1)
        if self.discrete:
            return Categorical(logits=output, validate_args=False).log_prob(action), value
        return self.log_density((action - output) / self.log_std.exp()), value

    def best_action(self, obs: Tensor) -> Tensor:
        return self.distribution(obs).mode

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(self.norm(obs.float())).squeeze(-1)


def loss(agent: Agent, batch: TensorDictBase, clip: float, like_cleanrl: bool) -> Tensor:
    """The clipped surrogate objective, plus the critic's squared error."""
    advantage, (log_prob, value) = batch["advantage"], agent.log_prob_and_value(batch["obs"], batch["action"])
    error = (value - batch["value_target"]).square()
    if like_cleanrl:
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        clipped_value = value.clamp(batch["value"] - clip, batch["value"] + clip)
        error = 0.5 * torch.maximum(error, (clipped_value - batch["value_target"]).square())
    ratio = (log_prob - batch["log_prob"]).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    return -gain.mean() + 0.5 * error.mean()


def flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--settings", choices=SETTINGS, help="default: those that suit the env")


def train() -> tuple[Agent, Run]:
    args = parse(__doc__, actions=(spaces.Discrete, spaces.Box), workers=True, more=flags)
    with make_env(args.env) as env:
        kind = "discrete" if isinstance(env.action_space, spaces.Discrete) else "continuous"
        settings = SETTINGS[args.settings or ("mujoco" if "mujoco" in type(env.unwrapped).__module__ else kind)]
        agent = Agent(spaces.flatdim(env.observation_space), env.action_space, normalize=settings.like_cleanrl)
    parameters = list(agent.parameters())
    optimiser = torch.optim.Adam(parameters, settings.learning_rate, eps=1e-5, fused=True)

    # Nothing reads ahead: each rollout is gathered by the policy as the last update left it.
    envs, workers = [lambda: make_env(args.env)] * settings.num_envs, min(args.workers, settings.num_envs)
    common = {"seed": args.seed, "max_steps": args.steps}
    stepper = (
        fb.AsyncStepper(envs, agent.act, num_workers=workers, min_ready=workers, **common)
        if workers
        else fb.GymStepper(envs, agent.act, resume="replay" if args.checkpoint else "restart", **common)
    )
    run = Run(stepper, args)
    pipe: fb.Pipe = fb.ScaleRewards(run.stats, settings.gamma) if settings.like_cleanrl else run.stats
    pipe = fb.AdvantageBuffer(
        pipe,
        agent.value,
        size=settings.rollout,
        gamma=settings.gamma,
        lam=settings.lam,
        normalize=not settings.like_cleanrl,
    )
    if isinstance(agent.norm, fb.Normalizer):  # It sees each rollout once that has been learned from.
        pipe = fb.UpdateNormalizer(pipe, agent.norm)
    pipe = fb.Minibatcher(
        pipe, settings.batch_size, num_batches=settings.num_batches, epochs=settings.epochs, seed=args.seed
    )
    with run.resumable(pipe, agent=agent, optimiser=optimiser) as batches:
        for batch in batches:
            left = 1 - run.done
            optimiser.param_groups[0]["lr"] = settings.learning_rate * left
            optimiser.zero_grad()
            loss(agent, batch, settings.clip * (1 if settings.like_cleanrl else left), settings.like_cleanrl).backward()
            nn.utils.clip_grad_norm_(parameters, 0.5, foreach=True)
            optimiser.step()
    return agent, run


def main() -> None:
    agent, run = train()
    run.finish(agent.best_action)


if __name__ == "__main__":
    main()
