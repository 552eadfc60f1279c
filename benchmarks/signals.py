"""Three reward signals in one graph, beside a graph for each."""

import torch

import fastrl_buffers as fb

from .harness import Table, race

GAMMAS = (0.9, 0.95, 0.99)


def main() -> None:
    items = list(fb.GymStepper("CartPole-v1", num_envs=8, seed=0, max_steps=1024))

    def advantages(*gammas: float) -> torch.Tensor:
        steps = fb.RewardSignals(items, {str(gamma): fb.Extrinsic(gamma=gamma) for gamma in gammas})
        rollouts = fb.AdvantageBuffer(fb.StepMerger(steps), lambda obs: obs[:, :1].expand(-1, len(gammas)), size=1024)
        return next(rollouts)["advantage"]

    def apart() -> torch.Tensor:
        return torch.stack([advantages(gamma) for gamma in GAMMAS], 1)

    torch.testing.assert_close(advantages(*GAMMAS), apart())
    times = race({"together": lambda: advantages(*GAMMAS), "apart": apart})
    table = Table("Reward signals, microseconds", ("job", "together", "baseline", "ratio", "floor"))
    table.compare("3 signals, 3-step, GAE, 1,024 rows", times["together"], "3 runs", times["apart"], floor=1.3)
