"""`make stress`: a long run, ten times the usual sizes, and lanes that come and go. Nothing here is timed."""

import multiprocessing
import sys
import tempfile
import warnings
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
import torch
from tensordict import TensorDict

import fastrl_buffers as fb

from .harness import Table
from .rows import episodes


def usage() -> np.ndarray:
    """Returns the megabytes, threads and file handles of this process and its children."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return np.sum([(one.memory_info().rss / 1e6, one.num_threads(), one.num_fds()) for one in family], 0)


def report(table: Table, run: str, readings: list[np.ndarray], megabytes: float) -> None:
    """Compares the medians of the second and the last quarter, since a reading may fall into a save."""
    _, early, _, late = (np.median(part, 0) for part in np.array_split(np.array(readings), 4))
    flat = bool((late - early <= (megabytes, 0, 0)).all())
    cells = [f"{before:,.0f} → {after:,.0f}" for before, after in zip(early, late)]
    table.row(run, *cells, Table.verdict(f"+{megabytes} MB, +0, +0", flat))


def long_run(folder: Path, steps: int) -> list[np.ndarray]:
    actor, critic = torch.nn.Linear(4, 2), torch.nn.Linear(4, 1)

    def policy(obs: torch.Tensor) -> torch.Tensor:
        return actor(obs).softmax(1).multinomial(1)[:, 0]

    stepper = fb.AsyncStepper("CartPole-v1", policy, num_envs=64, num_workers=2, seed=0, max_steps=steps)
    pipe: Any = fb.AdvantageBuffer(fb.StepMerger(fb.EpisodeStats(fb.NanGuard(stepper))), critic, size=1024)
    buffer = fb.ReplayBuffer(200_000, sampler=fb.Prioritized(), seed=0)
    pipe = fb.Prefetch(fb.ExperienceReplay(pipe, buffer, 256, steps_per_batch=256))
    readings = []
    with fb.Checkpointer(pipe, folder, every=100_000, keep=2) as batches:
        for number, batch in enumerate(batches):
            buffer.update_priority(batch["index"], batch["advantage"])
            if number % 100 == 0:
                readings.append(usage())
    assert stepper.steps >= steps
    assert sum(file.stat().st_size for file in folder.rglob("*")) < 3 * buffer[:].bytes()
    return readings


def passing_lanes() -> Iterator[TensorDict]:
    """Yields steps of ever new lanes, each of which lives for three items."""
    age = torch.arange(3).repeat_interleave(100)
    for now in count():
        lane, obs = (now - age) * 100 + torch.arange(100).repeat(3), age.float()
        ids = {"env_id": lane, "episode_id": 0 * age, "step_id": age}
        yield TensorDict(
            ids | {"obs": obs, "next_obs": obs + 1, "reward": obs, "terminated": age == 2, "truncated": age < 0}, [300]
        )


def many_lanes() -> list[np.ndarray]:
    buffer, readings = fb.ReplayBuffer(50_000, unit=fb.Sequences(3), sampler=fb.Prioritized(), seed=0), []
    stats = fb.EpisodeStats(fb.Store(passing_lanes(), buffer))
    rollouts = fb.AdvantageBuffer(fb.StepMerger(stats), torch.zeros_like, size=300)
    for number, _ in enumerate(zip(rollouts, fb.Unroller(passing_lanes(), 8, cross_episodes=False))):
        if number % 100 == 99:
            readings.append(usage())
            assert (buffer.sample(64)["env_id"].diff() == 0).all()
        if stats.episodes >= 2_000_000:
            return readings
    raise AssertionError("the stream is endless")


def restarts() -> list[np.ndarray]:
    buffer, readings = fb.ReplayBuffer(1000, unit=fb.Sequences(4), seed=0), []
    stepper = fb.AsyncStepper("CartPole-v1", num_envs=4, num_workers=2, min_ready=2, restart=True, seed=0)
    with fb.StepMerger(fb.Store(stepper, buffer)) as pipe, warnings.catch_warnings(action="ignore"):
        while stepper.restarts < 200:
            assert len(list(islice(pipe, 20))) == 20
            readings.append(usage())
            multiprocessing.active_children()[0].kill()
    return readings


def capacity() -> bool:
    """Checks that a huge buffer wraps, and that a row at the far end of the sum tree is drawn by its priority."""
    rows, buffer = (
        {"id": torch.arange(1_000_000)},
        fb.ReplayBuffer(100_000_000, sampler=fb.Prioritized(1.0, eps=0), seed=0),
    )
    for start in range(0, 105_000_000, 1_000_000):
        buffer.add({"id": rows["id"] + start})
    buffer.update_priority([99_999_999], [1e8])
    batch = buffer.sample(10_000)
    return torch.equal(batch["id"], batch["index"]) and 4800 < (batch["id"] == 99_999_999).sum() < 5200


def lanes() -> bool:
    env = gym.make_vec("CartPole-v1", 40_960, vectorization_mode="vector_entry_point")
    merged = fb.StepMerger(stepper := fb.GymStepper(env, seed=0, max_steps=2_000_000), 3, gamma=1)
    rows = torch.cat(list(fb.AdvantageBuffer(merged, lambda obs: 0 * obs[:, 0], size=10**9, lam=1)))
    episode = rows["env_id"] * 100 + rows["episode_id"]
    steps_left = torch.bincount(episode)[episode] - rows["step_id"]
    return len(rows) == stepper.steps and torch.equal(rows["advantage"], steps_left.float())


def keys() -> bool:
    rows = episodes(3000)
    rows.update(
        {
            ("info", str(i)): torch.randint(99, (3000, i % 40)).to((torch.uint8, torch.float32)[i % 2])
            for i in range(500)
        }
    )
    buffer = fb.ReplayBuffer(3000, seed=0)
    *_, batch = fb.ExperienceReplay(fb.StepMerger(rows.split(100)), buffer, 256, steps_per_batch=100)
    return bool((batch["info"] == rows["info"][batch["index"]]).all())


def sequence_length() -> bool:
    rows, buffer = episodes(200_000), fb.ReplayBuffer(150_000, unit=fb.Sequences(640, burn_in=320), seed=0)
    for part in rows.split(777):
        buffer.add(part)
    batch = buffer.sample(160)
    whole = batch["mask"][:, 320:].all() and (batch["step_id"][:, 320:].diff() == 1).all()
    return bool(whole and torch.equal(batch["obs"], rows["obs"][batch["index"]]))


def main(steps: int = 10_000_000) -> None:
    torch.set_num_threads(1)
    table = Table("Early and late in a run", ("run", "MB", "threads", "file handles", "ceiling"))
    with tempfile.TemporaryDirectory() as folder:
        report(table, f"{steps:,} steps, with workers, prefetch and checkpoints", long_run(Path(folder), steps), 20)
    report(table, "2,000,000 lanes of three steps each", many_lanes(), 5)
    report(table, "200 workers killed and restarted", restarts(), 5)
    table = Table("Ten times the usual", ("size", "result"))
    for name, check in (
        ("a capacity of 100,000,000", capacity),
        ("40,960 lanes", lanes),
        ("500 keys", keys),
        ("sequences of 960", sequence_length),
    ):
        table.row(name, Table.verdict("right", check()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
    sys.exit(Table.failed)
