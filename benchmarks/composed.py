"""Times a graph with one more stage beside the same graph without it."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import fastrl_buffers as fb

from .harness import Table, race

Stage = Callable[[fb.Pipe], fb.Pipe]
SIZE = 512


class Clip(fb.Pipe):
    def pull(self, want: fb.Want) -> fb.Rows:
        rows = self.source.pull(want)
        return rows.replace({"reward": rows.numpy("reward").clip(-1, 1)})


def divided(item):
    return {"reward": item["reward"] / 1}


class ClipEachStep(fb.Pipe):
    def next(self):
        steps = next(self.source)
        return steps.clone(False).set("reward", steps["reward"].clamp(-1, 1))


# CartPole's rewards are all 1, so these leave them as they are, and the results can be compared.
STAGES: dict[str, Stage] = {
    "a stage that defines `pull`": Clip,
    "a `map`": lambda steps: steps.map(divided),
    "a `filter`": lambda steps: steps.filter(lambda item: item["step_id"] < 1000),
    "a NanGuard": fb.NanGuard,
    "an EpisodeStats": fb.EpisodeStats,
    "a ScaleRewards": fb.ScaleRewards,
    "a stage that defines `next`": ClipEachStep,
}


def steps(num_envs: int) -> fb.Pipe:
    action = np.arange(num_envs) % 2
    return fb.GymStepper("CartPole-v1", lambda obs: action, num_envs=num_envs, seed=0)


def rollouts(num_envs: int, stage: Stage) -> fb.Pipe:
    return fb.AdvantageBuffer(stage(steps(num_envs)), lambda obs: obs[:, 0], size=SIZE)


def replay_loop(num_envs: int, stage: Stage) -> fb.Pipe:
    merged = fb.StepMerger(stage(steps(num_envs)), 3)
    return fb.ExperienceReplay(merged, fb.ReplayBuffer(100_000, seed=0), 256, warmup=1000, steps_per_batch=num_envs)


def compare(table: Table, job: str, graph: Callable[[Stage], fb.Pipe], floors: dict[str, float], without: str) -> None:
    pipes = {"plain": graph(lambda steps: steps)} | {name: graph(STAGES[name]) for name in STAGES if name != without}
    firsts = {name: next(pipe) for name, pipe in pipes.items()}
    for name, item in firsts.items():
        keys = ["obs", "action", "next_obs"] if name == "a ScaleRewards" else firsts["plain"].keys()
        assert all(torch.equal(item[key], firsts["plain"][key]) for key in keys), name
    times = race({name: partial(next, pipe) for name, pipe in pipes.items()})
    for name in list(pipes)[1:]:
        table.compare(f"{job}, with {name}", times[name], "without", times["plain"], floors.get(name))


def main() -> None:
    table = Table("Composed graphs", ("job", "µs", "beside", "speed", "floor"))
    for num_envs, envs in ((1, "1 env"), (8, "8 envs")):
        floors = dict.fromkeys(("a `map`", "a NanGuard", "a ScaleRewards"), 0.85) if num_envs == 1 else {}
        compare(table, f"a rollout of {envs}", partial(rollouts, num_envs), floors, without="")
        floors = {"a stage that defines `pull`": 0.85, "a `map`": 0.6} if num_envs == 1 else {}
        compare(table, f"the replay loop of {envs}", partial(replay_loop, num_envs), floors, without="a ScaleRewards")
