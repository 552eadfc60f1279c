"""Actors on Ray: throughput from 1 to 4, their memory, and the costs from which larger clusters are modelled."""

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import gymnasium as gym
import psutil
import ray
import torch

import fastrl_buffers as fb

from .harness import Table

ROUNDS, ROUND_SECONDS = 5, 3.0
ROWS, WIDE = 128, 32_768  # A chunk's rows, and the bytes of a wide one.


class Sleepy(gym.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(0.005)
        return super().step(action)


def policy(obs: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"action": torch.randint(2, (len(obs),)), "pid": torch.full((len(obs),), os.getpid())}


def sleepy(first_env_id: int) -> fb.Pipe:
    return fb.StepMerger(fb.GymStepper(lambda: Sleepy(gym.make("CartPole-v1")), policy, first_env_id=first_env_id))


def quick(first_env_id: int) -> fb.Pipe:
    return fb.StepMerger(fb.EpisodeStats(fb.GymStepper("CartPole-v1", policy, num_envs=16, first_env_id=first_env_id)))


def ready_made(width: int, first_env_id: int) -> Iterator[dict[str, torch.Tensor]]:
    flags, ids = torch.zeros(ROWS, dtype=torch.bool), torch.zeros(ROWS, dtype=torch.int64)
    rows = {"obs": torch.ones(ROWS, width, dtype=torch.uint8), "terminated": flags, "truncated": flags}
    while True:
        yield rows | {"env_id": ids + first_env_id, "episode_id": ids, "step_id": ids}


def rate(pipe: fb.Pipe, ahead: int) -> float:
    """Returns rows a second, after skipping the `ahead` items that were made while another pipe had its turn."""
    for _ in range(ahead):
        next(pipe)
    rows, start = 0, time.perf_counter()
    while (spent := time.perf_counter() - start) < ROUND_SECONDS:
        rows += len(next(pipe))
    return rows / spent


def throughput() -> None:
    with ExitStack() as stack:
        pipes = {n: stack.enter_context(fb.RayStepper(sleepy, num_actors=n, chunk_size=16)) for n in (1, 2, 4)}
        for count, pipe in pipes.items():
            started = set()
            while len(started) < count:
                started.add(int(next(pipe)["pid"][0]))
        pipes[0] = sleepy(0)
        rounds = [{count: rate(pipe, 3 * count + 3) for count, pipe in pipes.items()} for _ in range(ROUNDS)]
    table = Table("An env that sleeps 5 ms a step", ("actors", "rows a second", "of linear", "floor"))
    for count in sorted(pipes):
        share = statistics.median(rates[count] / rates[1] / max(count, 1) for rates in rounds)
        verdict = Table.verdict("80%", share >= 0.8) if count == 4 else ""
        table.row(
            count or "none", f"{statistics.median(rates[count] for rates in rounds):.0f}", f"{share:.0%}", verdict
        )


def memory() -> None:
    table = Table("An actor's own memory", ("rows", "MB gained", "ceiling"))
    weights = {"weights": torch.ones(100_000)}
    with fb.RayStepper(quick, num_actors=1, on_weights=lambda pipe, weights: None) as pipe:
        sizes = []
        for stop in (200_000, 1_200_000):
            while pipe.steps < stop:
                actor = psutil.Process(int(next(pipe)["pid"][0]))
                pipe.publish(weights)
            sizes.append(actor.memory_info().rss - actor.memory_info().shared)
    gained = (sizes[1] - sizes[0]) / 1e6
    table.row("1,000,000, with new weights for each chunk", f"{gained:.1f}", Table.verdict("5", gained < 5))


def cpu_ms(job: Callable[[], object], processes: list[psutil.Process]) -> list[float]:
    """Returns the CPU milliseconds that a call costs each process, over all its threads."""
    for _ in range(50):
        job()
    before, calls, start = [sum(each.cpu_times()[:2]) for each in processes], 0, time.perf_counter()
    while time.perf_counter() - start < 2 * ROUND_SECONDS:
        job()
        calls += 1
    return [1e3 * (sum(each.cpu_times()[:2]) - then) / calls for each, then in zip(processes, before)]


def sample_and_update(buffer: fb.ShardedBuffer) -> None:
    buffer.update_priority(buffer.sample(ROWS)["index"], torch.ones(ROWS))


def costs() -> None:
    table = Table("CPU milliseconds", ("job", "process", "a call", "a MB more"))
    found: dict[tuple[str, str], list[float]] = defaultdict(list)
    for width in (8, WIDE):
        with fb.RayStepper(partial(ready_made, width), num_actors=1) as pipe:
            found["a chunk to the learner", "learner"] += cpu_ms(pipe.__next__, [psutil.Process()])
        buffer = fb.ShardedBuffer(4096, num_shards=1, sampler=fb.Prioritized())
        with buffer, fb.RayReplay(fb.RayStepper(partial(ready_made, width), num_actors=1), buffer, ROWS) as pipe:
            next(pipe)
            shard = next(each for each in psutil.Process().children(True) if "ray::Shard" in " ".join(each.cmdline()))
            jobs = {
                "a chunk straight to a shard": partial(pipe._fb_forward_chunks, needed=True),
                "a sample and its update": partial(sample_and_update, buffer),
            }
            for name, job in jobs.items():
                for process, ms in zip(("learner", "shard"), cpu_ms(job, [psutil.Process(), shard])):
                    found[name, process].append(ms)
    for (job, process), (narrow, wide) in found.items():
        table.row(job, process, f"{narrow:.2f}", f"{(wide - narrow) / (ROWS * WIDE / 1e6):.2f}")


def main() -> None:
    throughput()
    memory()
    costs()
    ray.shutdown()
