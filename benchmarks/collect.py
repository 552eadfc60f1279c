"""Collecting steps: worker processes beside gymnasium's, and what the timers cost."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

import fastrl_buffers as fb

from .harness import Table, race

ENVS, ROUNDS, ROUND_SECONDS, CHECKED_STEPS = 8, 15, 0.5, 50


class Sleepy(gym.Wrapper):
    """Takes 2 ms a step, and 30 ms one time in ten."""

    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(0.03 if self.np_random.random() < 0.1 else 0.002)
        return super().step(action)


def pong() -> gym.Env:
    gym.register_envs(ale_py)
    return gym.make("ALE/Pong-v5")


def constant(action: Any) -> Callable[[Any], np.ndarray]:
    return lambda obs: np.stack([action] * len(obs))


def rows_a_second(jobs: dict[str, Callable[[], int]]) -> dict[str, float]:
    """Returns each job's rows a second. Jobs take turns as in `race`, in rounds long enough to even out sleeps."""

    def rate(job: Callable[[], int]) -> float:
        job()  # These rows were made while another job had its turn.
        rows, start = 0, time.perf_counter()
        while (spent := time.perf_counter() - start) < ROUND_SECONDS:
            rows += job()
        return rows / spent

    rounds = [{name: rate(job) for name, job in jobs.items()} for _ in range(ROUNDS)]
    first = next(iter(jobs))
    unit = statistics.median(rates[first] for rates in rounds)
    return {name: unit * statistics.median(rates[name] / rates[first] for rates in rounds) for name in jobs}


def beside_gymnasium(table: Table, name: str, make: Callable[[], gym.Env], action: Any, floor: float) -> None:
    """Times AsyncStepper beside gymnasium's AsyncVectorEnv, which only steps and builds no rows.

    Both reset within the step, so that each of gymnasium's steps is a real transition.
    """
    policy = constant(action)
    ours = partial(fb.AsyncStepper, make, policy, num_envs=ENVS, seed=0, start_method="fork")
    peer = AsyncVectorEnv([make] * ENVS, context="fork", autoreset_mode=AutoresetMode.SAME_STEP)
    with closing(peer), ours() as free, ours(min_ready=ENVS) as lockstep, ours(num_workers=2) as two:
        obs = peer.reset(seed=0)[0]
        wanted = np.stack([obs] + [peer.step(policy(obs))[0] for _ in range(CHECKED_STEPS)], 1)
        steppers = {"8 workers": free, "8 workers in lockstep": lockstep, "2 workers": two}
        for stepper in steppers.values():
            check(stepper, torch.from_numpy(wanted))
        jobs = {how: (lambda stepper=stepper: len(next(stepper))) for how, stepper in steppers.items()}
        rates = rows_a_second({"peer": lambda: len(peer.step(policy(obs))[1])} | jobs)
    for how in steppers:
        ratio = rates[how] / rates["peer"]
        verdict = table.verdict(f"{floor}×", ratio >= floor) if how == "8 workers" else ""
        table.row(name, how, f"{rates[how]:,.0f}", f"{rates['peer']:,.0f}", f"{ratio:.2f}×", verdict)


def check(stepper: fb.AsyncStepper, wanted: torch.Tensor) -> None:
    rows = next(stepper)
    while rows["env_id"].bincount(minlength=ENVS).min() < wanted.shape[1]:
        rows = torch.cat([rows, next(stepper)])
    for lane, obs in enumerate(wanted):
        assert torch.equal(rows["obs"][rows["env_id"] == lane][: len(obs)], obs.to(rows["obs"].dtype))


def timers() -> None:
    """Measures what timers cost. When off, that is a None test a stage, and an empty scope a policy call or reset."""
    scopes, clock = 1000, fb.Timers()

    def nothing() -> None:
        for _ in range(scopes):
            pass

    def scoped() -> None:
        for _ in range(scopes):
            with fb.timed("scope"):
                pass

    def switched_on(job: Callable[[], Any]) -> None:
        with clock:
            job()

    steps = fb.StepMerger(fb.GymStepper("CartPole-v1", constant(1), num_envs=ENVS, seed=0))
    graph = fb.ExperienceReplay(steps, fb.ReplayBuffer(100_000, seed=0), 256, steps_per_batch=ENVS)

    def batches() -> None:
        for _ in range(20):
            next(graph)

    times = race(
        {
            "loop": nothing,
            "off": scoped,
            "on": partial(switched_on, scoped),
            "graph": batches,
            "timed graph": partial(switched_on, batches),
        }
    )
    with fb.Timers() as counted:
        batches()
    on, off = ((times[name] - times["loop"]) / scopes for name in ("on", "off"))
    most = off * (entered(counted.to_dict()) - 1) / times["graph"]
    table = Table("Timers", ("measure", "result", "ceiling"))
    table.row("a scope, on", f"{on:.2f} µs", table.verdict("1.5 µs", on < 1.5))
    table.row("a scope, off", f"{off:.2f} µs", "")
    table.row("a CartPole graph, off: its scopes at that price", f"{most:.2%}", table.verdict("1.2%", most < 0.012))
    table.row("the same graph, on", f"{times['timed graph'] / times['graph'] - 1:.1%}", "")


def entered(tree: dict[str, Any]) -> int:
    return tree["count"] + sum(map(entered, tree["children"].values()))


def main() -> None:
    table = Table("Rows a second from 8 envs", ("env", "AsyncStepper", "us", "AsyncVectorEnv", "ratio", "floor"))
    beside_gymnasium(table, "sleepy", Sleepy, 1, floor=2.3)
    beside_gymnasium(table, "Pong", pong, 2, floor=0.7)
    beside_gymnasium(table, "HalfCheetah", partial(gym.make, "HalfCheetah-v5"), np.full(6, 0.5, np.float32), floor=0.9)
    timers()
