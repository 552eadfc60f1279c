"""Graphs that between them hold every stage, for the test that resumes each at many points."""

import tempfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import torch
from mpe2 import simple_spread_v4
from tensordict.nn import TensorDictModule
from torchdata import nodes

import fastrl_buffers as fb
from tests.support import ragged
from tests.support.own_parts import ByError, Pairs, RowByRow
from tests.support.pickled import frames
from tests.support.stages import STAGES, items
from tests.support.streams import IDS

STORED = Path(__file__).parents[1] / "stored"
SCRATCH = tempfile.TemporaryDirectory()
FLAT = {"observations": torch.arange(6.0), "actions": torch.arange(6), "timeouts": torch.arange(6) % 2}


def stepper(env="CartPole-v1", policy=None, **options):
    return fb.GymStepper(env, policy, **{"num_envs": 2, "seed": 0, "max_steps": 70, "resume": "replay"} | options)


def recurrent(obs, hidden):
    after = torch.sin(hidden + obs[:, :2])
    return (after[:, 0] > after[:, 1]).long(), after


def off_policy(**options):
    buffer = fb.ReplayBuffer(24, sampler=fb.Prioritized(), seed=0, **options)
    return Learner(fb.ExperienceReplay(fb.StepMerger(fb.EpisodeStats(stepper())), buffer, 4, steps_per_batch=3))


class Learner(fb.Pipe):
    """A stage of a user's, with state of its own. It updates priorities and anneals beta."""

    count = 0

    def next(self):
        batch, buffer = next(self.source), self.source.buffer
        buffer.update_priority(batch["index"], batch["obs"][:, 0] * self.count)
        self.count, buffer.sampler.beta = self.count + 1, buffer.sampler.beta * 1.01
        return batch

    def get_state(self):
        return super().get_state() | {"count": self.count}

    def reset(self, initial_state=None):
        super().reset(initial_state)
        self.count = initial_state["count"] if initial_state else self.count


class Trainer(fb.Pipe):
    def next(self):
        self.source.update(batch := next(self.source))
        return batch


def imitating():
    steps = stepper(max_steps=16)
    gail = fb.GAIL(steps, stepper(seed=5), vail=True, use_actions=True, hidden=4, seed=0)
    signals = {"env": fb.Extrinsic(), "curiosity": fb.Curiosity(steps, hidden=4, seed=0), "gail": gail}
    return fb.StepMerger(Trainer(fb.RewardSignals(steps, signals)))


def mixed():
    fixed = fb.fill(stepper(seed=1), fb.ReplayBuffer(99, seed=1))
    return fb.ExperienceReplay(stepper(), fb.Mixer([fb.ReplayBuffer(9, seed=0), fixed], [1, 2]), 5, steps_per_batch=4)


def sampled():
    batches = fb.Batches(fb.fill(stepper(), fb.ReplayBuffer(70, unit=fb.Sequences(3), seed=0)), 2)
    return nodes.Mapper(batches, torch.clone)


def sequences(without):
    buffer = fb.ReplayBuffer(7, unit=fb.Sequences(2, pad=True, prioritize_ends=True), seed=0)
    return fb.ExperienceReplay(items(without), buffer, 3)


def filled(**options):
    return fb.fill(stepper(), fb.ReplayBuffer(70, seed=0, **options))


def replay(source=stepper, **options):
    return fb.ExperienceReplay(source(), fb.ReplayBuffer(24, seed=0, **options), 4, steps_per_batch=10)


class InTurn(fb.Sampler):
    """A user's sampler with state."""

    drawn = 0

    def draw(self, count, size, rng):
        self.drawn += count
        return torch.arange(self.drawn - count, self.drawn) % size

    def state_dict(self):
        return {"drawn": self.drawn}

    def load_state_dict(self, state):
        self.drawn = state["drawn"]


def annealed():
    def anneal(batch):
        pipe.buffer.unit.n += 1
        pipe.buffer.unit.gamma *= 0.9
        pipe.buffer.sampler.window += 2
        return batch

    pipe = replay(sampler=fb.Recent(3), unit=fb.NStep(1))
    return nodes.Mapper(pipe, anneal)


def short_cartpole():
    return gym.make("CartPole-v1", max_episode_steps=9)


def on_policy(between=lambda source: source):
    policy = TensorDictModule(recurrent, ["obs", "hidden"], ["action", "next_hidden"])
    steps = between(stepper(short_cartpole, policy, hidden=torch.ones(2)))
    return fb.Minibatcher(fb.AdvantageBuffer(steps, lambda obs: obs[:, 0], size=24), 8, epochs=2, seed=0)


def normalised():
    norm = fb.Normalizer((4,))
    steps = stepper(
        short_cartpole, lambda obs: (norm(obs)[..., 0] > 0).long(), previous=True, obs_history=2, action_chunk=2
    )
    rollouts = fb.AdvantageBuffer(fb.ScaleRewards(steps), lambda obs: norm(obs)[:, 0], size=24)
    cuts = {"num_batches": 3, "sequence_length": 3, "cross_episodes": True}
    return fb.Minibatcher(fb.UpdateNormalizer(rollouts, norm), epochs=2, seed=0, **cuts)


def halved(item):
    return {"reward": item["reward"] / 2}


def mixed_epochs():
    small = fb.fill(stepper(max_steps=6), fb.ReplayBuffer(6))
    return fb.Epochs(fb.Mixer([filled(), small], [2, 1]), 20, seed=0)


def two_branches():
    rare, usual = stepper().demux(2, lambda item: item["env_id"].bool() | (item["step_id"] % 2 == 1))
    return fb.Interleave([fb.StepMerger(usual, 2), fb.StepMerger(rare, 2)])


def with_lives():
    return [item.set(("info", "lives"), 9 - item["step_id"] // 2) for item in items()]


def tracked_scale():
    scaler = fb.ScaleRewards(stepper(), track_only=True)
    return fb.ExperienceReplay(scaler, fb.ReplayBuffer(40, seed=0), 3, steps_per_batch=4).map(scaler.apply)


def grouped():
    """The episodes of two keys take turns, so some always wait."""
    steps = stepper(short_cartpole, max_steps=250).map(lambda item: {"parity": item["episode_id"] % 2})
    scored = steps.map(lambda item: {"reward": item["action"].float()})
    return fb.Groups(fb.Returns(scored, gamma=1), 3, "parity", normalize=True, drop_equal=True)


def budgeted():
    groups = fb.Groups(fb.Returns(ragged.steps(lanes=4, count=6, length=2)), 2, "episode_id", batch_size=2)
    return fb.Minibatcher(groups, budget=("action", 3), epochs=2, seed=0, keys=["advantage", ("obs", "number")])


def recording():
    return fb.WriteLeRobot(stepper(short_cartpole, max_steps=20), tempfile.mkdtemp(dir=SCRATCH.name), 10, "Go.")


def without_ids(stage):
    return lambda: stage(items(IDS))


GRAPHS = {name: partial(lambda stage: stage(items()), stage) for name, stage in STAGES.items()}
GRAPHS |= {f"{name}, no ids": without_ids(STAGES[name]) for name in ("graph", "guard", "interleave", "sequences")}
GRAPHS |= {
    "off-policy": off_policy,
    "on-policy": on_policy,
    "unrolls": lambda: fb.Unroller(stepper(), 4),
    "batches of unrolls": lambda: fb.Unroller(items(), 2, batch_size=1),
    "signals": imitating,
    "mixer": mixed,
    "batches": sampled,
    "unit": partial(sequences, ()),
    "unit, no ids": partial(sequences, IDS),
    "Prefetch": partial(on_policy, fb.Prefetch),
    "Mapper": partial(on_policy, lambda source: nodes.Mapper(source, torch.clone)),
    "Prefetcher": partial(on_policy, lambda source: nodes.Prefetcher(source, 3)),
    "DataPipe": partial(on_policy, lambda source: source.as_datapipe().map(torch.clone)),
    "interleaved steppers": lambda: fb.Interleave([stepper(max_steps=20), stepper(seed=5, max_steps=30)]),
    "agents": lambda: fb.MultiAgentStepper(
        partial(simple_spread_v4.parallel_env, max_cycles=4), seed=0, max_steps=33, resume="replay"
    ),
    "lerobot": lambda: fb.read_lerobot(STORED / "lerobot_v1"),
    "follower": lambda: fb.follow_lerobot(STORED / "lerobot_v1", wait=False),
    "recording": recording,
    "minari": lambda: fb.read_minari(STORED / "minari_v1"),
    "concat": lambda: fb.concat([fb.read_arrays(FLAT), fb.read_arrays(FLAT, [1])]),
    "as_buffer": lambda: fb.Epochs(fb.read_lerobot(STORED / "lerobot_v1").as_buffer(seed=0), 2, seed=0),
    "epochs": lambda: fb.Epochs(filled(unit=fb.Offsets({"obs": [-1, 0], "action": range(3)})), 30, epochs=2, seed=0),
    "annealed": annealed,
    "normalised": normalised,
    "returns": lambda: fb.Returns(items(), 0.5),
    "groups": grouped,
    "budget": budgeted,
    "minibatches of unrolls": lambda: fb.Minibatcher(fb.Unroller(items(), 2, batch_size=5), num_batches=2, seed=0),
    "queue": lambda: replay(sampler=fb.OnlineQueue(fb.Prioritized()), unit=fb.Sequences(3)),
    "own sampler": lambda: replay(sampler=InTurn()),
    "own parts": lambda: replay(sampler=ByError(), unit=Pairs(), table=RowByRow),
    "map and filter": partial(on_policy, lambda source: source.map(halved).filter(lambda item: item["step_id"] != 3)),
    "demux": two_branches,
    "lives": lambda: fb.Progress(fb.EpisodicLife(fb.EpisodeStats(with_lives(), info=["lives"]))),
    "tracked scale": tracked_scale,
    "missing final observations": lambda: fb.StepMerger(fb.read_arrays(FLAT), 2),
    "mixed epochs": mixed_epochs,
    "compressed": partial(replay, frames, compress=True),
    "jpeg": partial(replay, frames, compress="jpeg"),
}


def same(found, wanted):
    found, wanted = ([item.to_dict() for item in each] for each in (found, wanted))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
