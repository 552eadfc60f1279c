"""PPO on several reward signals at once, each with its own value head, and with behavioural cloning.

python -m fastrl_buffers.examples.imitation --demos PATH                       # GAIL, with no reward of the env
python -m fastrl_buffers.examples.imitation --demos PATH --signals env --clone
python -m fastrl_buffers.examples.imitation --env FrozenLake8x8-v1 --signals env curiosity
"""

import argparse

import torch
from gymnasium import spaces
from torch import Tensor, nn

import fastrl_buffers as fb
from fastrl_buffers.datasets.detect_format import read_any
from fastrl_buffers.examples import ppo
from fastrl_buffers.examples._run import Run, make_env, parse

NUM_ENVS, ROLLOUT, BATCH_SIZE, EPOCHS = 16, 1024, 256, 10
LEARNING_RATE, CLIP, LAM = 1e-3, 0.2, 0.95  # The first falls to 0 over the run.
GAIL_GAMMA = 0.98  # The other signals keep 0.99.
PRETRAINING = 200  # Epochs.


class Agent(ppo.Agent):
    def __init__(self, obs_size: int, actions: spaces.Space[object], signals: int) -> None:
        super().__init__(obs_size, actions)
        self.critic = ppo.mlp(obs_size, signals, last_gain=0.01)


def flags(parser: argparse.ArgumentParser) -> None:
    names = ("env", "gail", "vail", "curiosity")
    parser.add_argument("--demos", metavar="PATH", help="a LeRobot or Minari dataset, or .demo files")
    parser.add_argument("--signals", nargs="+", choices=names, default=["gail"], help="default: gail")
    parser.add_argument("--clone", action="store_true", help="clone the demos, before the run and in its first half")


def make_signal(name: str, stepper: fb.GymStepper, args: argparse.Namespace) -> fb.RewardSignal:
    if name == "env":
        return fb.Extrinsic()
    if name == "curiosity":
        return fb.Curiosity(stepper, strength=0.1, seed=args.seed)
    demos = read_any(args.demos)
    return fb.GAIL(stepper, demos, gamma=GAIL_GAMMA, use_actions=True, vail=name == "vail", seed=args.seed)


def loss(agent: Agent, batch: dict[str, Tensor], advantage: Tensor) -> Tensor:
    """The policy learns from the combined advantage, and each value head from its own target."""
    ratio = (agent.distribution(batch["obs"]).log_prob(batch["action"]) - batch["log_prob"]).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return -gain.mean() + 0.5 * nn.functional.smooth_l1_loss(agent.value(batch["obs"]), batch["value_target"])


def main() -> None:
    args = parse(__doc__, actions=(spaces.Discrete, spaces.Box), more=flags)
    if args.demos is None and (args.clone or {"gail", "vail"} & set(args.signals)):
        raise SystemExit("--clone and the signals gail and vail need --demos PATH")
    with make_env(args.env) as env:
        agent = Agent(spaces.flatdim(env.observation_space), env.action_space, len(set(args.signals)))
    optimiser = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5, fused=True)

    envs = [lambda: make_env(args.env)] * NUM_ENVS
    stepper = fb.GymStepper(envs, agent.act, seed=args.seed, max_steps=args.steps, resume="replay")
    clonings = []
    try:
        chosen = {name: make_signal(name, stepper, args) for name in args.signals}
        if args.clone:
            schedule = {"steps": args.steps // 2, "strength": 0.5, "seed": args.seed}
            clonings.append(fb.Cloning(stepper, read_any(args.demos), agent.distribution, lr=optimiser, **schedule))
            clonings[0].pretrain(PRETRAINING)
    except (ValueError, TypeError, OSError, ImportError) as error:
        raise SystemExit(f"--demos: {error}") from error
    run = Run(stepper, args)
    signals = fb.RewardSignals(run.stats, chosen)
    rollouts = fb.AdvantageBuffer(signals, agent.value, size=ROLLOUT, lam=LAM)
    epochs = fb.Minibatcher(rollouts, BATCH_SIZE, epochs=EPOCHS, seed=args.seed)
    with run.resumable(epochs, clonings, agent=agent, optimiser=optimiser) as batches:
        for batch in batches:
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - run.done)
            optimiser.zero_grad()
            loss(agent, batch, signals.combine(batch["advantage"], normalize=True)).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5, foreach=True)
            optimiser.step()

            signals.update(batch)
            for cloning in clonings:
                cloning.update(stepper.steps)

    run.finish(agent.best_action)


if __name__ == "__main__":
    main()
