"""PPO's data path for a simulator of 4,096 envs, beside a plain preallocated loop in rsl_rl's manner.

Both sides step the same env with the same networks for 24 steps, clip the actions to its space, keep episode
statistics, work out GAE with bootstraps at truncations, and hand out 5 epochs of 4 minibatches. Nothing is learned,
which would add the same time to both. It runs on the CPU, and on CUDA if there is one.
"""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fastrl_buffers as fb
from tests.support.simulators import Simulator

from .harness import Table, race

LANES, STEPS, EPOCHS, BATCHES, OBS, ACTIONS = 4096, 24, 5, 4, 48, 12
GAMMA, LAM = 0.99, 0.95
KEYS = ["obs", "action", "log_prob", "value", "advantage", "value_target"]


class Agent(nn.Module):
    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(
                *(part for pair in zip((OBS, *widths), widths) for part in (nn.Linear(*pair), nn.ELU())), last
            )
            for last in (nn.Linear((OBS, *widths)[-1], size) for size in (ACTIONS, 1))
        )

    def forward(self, obs: Tensor) -> dict[str, Tensor]:
        action = self.actor(obs)
        return {"action": action, "log_prob": -action.square().sum(1), "value": self.critic(obs)[:, 0]}


def make_env(device: str) -> Simulator:
    env = Simulator(device, LANES, OBS, ACTIONS)
    env.lengths = 100 + torch.arange(LANES, device=device) % 900
    env.lengths[:8] = 10
    return env


class PlainLoop:
    """As rsl_rl does, it bootstraps a truncation from the value before the step, which needs no final observation."""

    def __init__(self, agent: Agent, device: str) -> None:
        self.agent, self.env = agent, make_env(device)
        self.obs = self.env.reset()[0]
        shapes = dict.fromkeys([*KEYS, "reward", "done"], ()) | {"obs": (OBS,), "action": (ACTIONS,)}
        self.rows = {key: torch.zeros(STEPS, LANES, *shape, device=device) for key, shape in shapes.items()}
        self.sums = torch.zeros(2, LANES, device=device)
        self.returns, self.lengths = deque[float](maxlen=100), deque[float](maxlen=100)

    @torch.no_grad()
    def collect(self) -> None:
        rows = self.rows
        for t in range(STEPS):
            step = self.agent(self.obs)
            rows["obs"][t].copy_(self.obs)
            self.obs, reward, terminated, truncated, _ = self.env.step(step["action"].clamp(-1, 1))
            step |= {"reward": reward + GAMMA * step["value"] * truncated, "done": terminated | truncated}
            for key, value in step.items():
                rows[key][t].copy_(value)
            self.sums[0] += reward
            self.sums[1] += 1
            ended = step["done"].nonzero()[:, 0]
            self.returns.extend(self.sums[0, ended].tolist())
            self.lengths.extend(self.sums[1, ended].tolist())
            self.sums[:, ended] = 0
        later, next_value = 0, self.agent.critic(self.obs)[:, 0]
        for t in reversed(range(STEPS)):
            discount = GAMMA * (1 - rows["done"][t])
            later = rows["reward"][t] + discount * next_value - rows["value"][t] + discount * LAM * later
            rows["advantage"][t], next_value = later, rows["value"][t]
        rows["value_target"] = rows["advantage"] + rows["value"]

    def batches(self) -> Iterator[dict[str, Tensor]]:
        self.collect()
        order = torch.randperm(STEPS * LANES, device=self.obs.device)  # rsl_rl uses one order for all epochs.
        for _ in range(EPOCHS):
            for chosen in order.chunk(BATCHES):
                yield {key: self.rows[key].flatten(0, 1)[chosen] for key in KEYS}


def rollouts(agent: Agent, device: str) -> fb.AdvantageBuffer:
    steps = fb.EpisodeStats(fb.GymStepper(make_env(device), agent))
    return fb.AdvantageBuffer(steps, agent.critic, size=STEPS * LANES, gamma=GAMMA, lam=LAM, reuse_values=True)


def check(agent: Agent, device: str) -> None:
    """Lanes with a truncation are left out, since the plain loop only approximates their bootstraps."""
    ours, plain = next(rollouts(agent, device)).view(STEPS, LANES), PlainLoop(agent, device)
    plain.collect()
    is_exact = ~ours["truncated"].any(0)
    assert ours["terminated"].any()
    assert is_exact.sum() > LANES / 2
    for key in KEYS:
        torch.testing.assert_close(ours[key][:, is_exact], plain.rows[key][:, is_exact], rtol=1e-3, atol=1e-2)


def run(batches: Any, device: str) -> None:
    pipe = batches()
    for _ in range(EPOCHS * BATCHES):
        next(pipe)
    if device == "cuda":
        torch.cuda.synchronize()


def main(devices: Sequence[str] = ()) -> None:
    table = Table("Microseconds for a rollout and its minibatches", ("job", "ours", "peer", "ratio", "ceiling"))
    for device in devices or ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        for name, widths in (("a linear policy", ()), ("MLPs of 128×3", (128, 128, 128))):
            agent = Agent(widths).to(device)
            check(agent, device)
            ours = fb.Minibatcher(rollouts(agent, device), num_batches=BATCHES, epochs=EPOCHS, keys=KEYS)
            jobs = {"ours": lambda ours=ours: ours, "plain": PlainLoop(agent, device).batches}
            times = race({side: partial(run, batches, device) for side, batches in jobs.items()})
            table.at_most(f"{device}, {name}", times["ours"], "plain loop", times["plain"], 1.3)


if __name__ == "__main__":
    main(sys.argv[1:])
    sys.exit(Table.failed)
