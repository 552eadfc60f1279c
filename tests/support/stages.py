"""One of each stage, over a small ragged stream."""

import pytest
import torch

import fastrl_buffers as fb
from tests.support.streams import episode, to_items


class Passing(fb.Pipe):
    def next(self):
        return next(self.source)


class Double(fb.Pipe):
    def next(self):
        item = next(self.source)
        return item.clone().set("reward", 2 * item["reward"])


class Pixels(fb.Pipe):
    def next(self):
        item = next(self.source)
        return item.clone().set("pixels", item["obs"][:, None, None] + torch.arange(9).view(3, 3).to(item["obs"]))


def items(without=()):
    rows = [row for i in range(4) for row in episode(range(i, 3 * i + 2), "truncated", number=i, first_obs=50.0 * i)]
    return to_items(rows, (1, 3, 2), without=without)


STAGES = {
    "own": Double,
    "stats": fb.EpisodeStats,
    "merger": fb.StepMerger,
    "guard": lambda source: fb.NanGuard(source, "drop"),
    "interleave": lambda source: fb.Interleave([source]),
    "scale": fb.ScaleRewards,
    "skip": lambda source: fb.FrameSkip(source, 2),
    "advantage": lambda source: fb.AdvantageBuffer(source, torch.sin, size=5),
    "minibatch": lambda source: fb.Minibatcher(source, 2, epochs=2, seed=0),
    "sequences": lambda source: fb.Minibatcher(source, 1, epochs=2, sequence_length=2, seed=0),
    "store": lambda source: fb.Store(source, fb.ReplayBuffer(9), lambda steps: steps["truncated"]),
    "prefetch": lambda source: fb.Prefetch(fb.StepMerger(source)),
    "shift": lambda source: fb.RandomShift(Pixels(source), ["pixels"], layout="CHW", seed=0),
    "graph": lambda source: STAGES["minibatch"](STAGES["advantage"](fb.StepMerger(fb.EpisodeStats(source)))),
}
stages = pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)
