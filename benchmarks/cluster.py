"""`make cluster`: actors and shards on two Ray nodes, of which one is killed or cut off in mid-run.

Each trial has a cluster of its own. Name trials as arguments to run only those.
"""

import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count, islice
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import torch
from tensordict import TensorDictBase

import fastrl_buffers as fb

from .harness import Table
from .two_hosts import TwoHosts, has_second_node, on_second_node, run_isolated

SHORT_PATIENCE = {  # As in docs/cluster.md.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "1000",
    "RAY_health_check_failure_threshold": "5",
    "RAY_grpc_client_keepalive_time_ms": "2000",
    "RAY_grpc_client_keepalive_timeout_ms": "8000",
}


def report(title: str, results: Mapping[str, bool]) -> None:
    table = Table(title, ("check", "holds"))
    for check, holds in results.items():
        table.row(check, Table.verdict("yes", holds))


# Actors and shards on both nodes


def make_pipe(first_env_id: int) -> fb.Pipe:
    is_remote, ticks = on_second_node(), count()

    def policy(obs: torch.Tensor) -> dict[str, torch.Tensor]:
        marks = {"is_remote": torch.full((len(obs),), is_remote), "tick": torch.full((len(obs),), next(ticks))}
        return {"action": torch.randint(2, (len(obs),))} | marks

    return fb.GymStepper("CartPole-v1", policy, num_envs=4, seed=0, first_env_id=first_env_id)


def lanes_on(rows: TensorDictBase, is_remote: bool) -> int:
    return len(rows["env_id"][rows["is_remote"] == is_remote].unique())


@contextmanager
def replay_on_both_nodes() -> Iterator[tuple[fb.RayReplay, float]]:
    """Gives a RayReplay whose four actors have all sent rows, and the seconds that it took to start."""
    start, limiter = time.monotonic(), fb.RateLimiter(1, band=512)
    buffer = fb.ShardedBuffer(1_000_000, num_shards=4, unit=fb.Sequences(4), limiter=limiter)
    with buffer, fb.RayReplay(fb.RayStepper(make_pipe, num_actors=4, chunk_size=64), buffer, 64) as pipe:
        while len(buffer) < 5000 or len(buffer[:]["env_id"].unique()) < 16:
            next(pipe)
        yield pipe, time.monotonic() - start


def draw_until(pipe: fb.Pipe, is_done: Callable[[], bool]) -> tuple[TensorDictBase, float]:
    """Returns the entries drawn, and the learner's longest wait for a batch or for `is_done`, in seconds."""
    batches, times = [], [time.monotonic()]
    while not batches or not is_done():
        for batch in islice(pipe, 20):
            batches.append(batch)
            times.append(time.monotonic())
    return torch.cat(batches), float(np.diff([*times, time.monotonic()]).max())


def cut_briefly(hosts: TwoHosts, pipe: fb.RayReplay, seconds: float) -> None:
    buffer, stepper = pipe.buffer, pipe.source
    remote_rows = int(buffer[:]["is_remote"].sum())
    hosts.cut_link()
    mending = threading.Timer(seconds, hosts.mend_link)
    mending.start()
    _, stall = draw_until(pipe, lambda: not mending.is_alive() and buffer[:]["is_remote"].sum() > remote_rows + 2000)
    rows = buffer[:]
    ticks = [rows["tick"][rows["env_id"] == lane] for lane in rows["env_id"].unique()]
    results = {
        "no actor or shard was restarted": stepper.restarts == buffer.losses == 0,
        "the shards hold every row that was taken": len(rows) == stepper.steps and stepper.dropped == 0,
        "each lane has each step once, in order": all(torch.equal(lane, torch.arange(len(lane))) for lane in ticks),
    }
    report(f"After the link was cut for {seconds:g} s, which stalled the learner for {stall:.0f} s", results)


def seconds_until_given_up() -> float:
    start = time.monotonic()
    while has_second_node():
        time.sleep(0.1)
    return time.monotonic() - start


def lose_second_node(
    title: str, lose: Callable[[], None], pipe: fb.RayReplay, start_up: float, patience: float
) -> None:
    """`patience` is the most seconds that Ray's health checks should take to give the node up."""
    buffer, stepper = pipe.buffer, pipe.source
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always", RuntimeWarning)
        fb.save(pipe, folder)
        saved, remote_lanes = buffer.sizes(), lanes_on(buffer[:], is_remote=True)
        list(islice(pipe, 50))
        lose()
        with ThreadPoolExecutor() as thread:
            given_up = thread.submit(seconds_until_given_up)
            drawn, stall = draw_until(pipe, lambda: lanes_on(buffer[:], is_remote=False) == 16)
        rows = buffer[:]
    restart = start_up / 2  # The stall waits for two new processes, where the start-up waited for nine.
    places = torch.stack([rows["env_id"], rows["episode_id"], rows["step_id"]], 1)
    results = {
        "both nodes had actors": 0 < remote_lanes < 16,
        "the lost actors were restarted": stepper.restarts == remote_lanes // 4,
        "the lost shards were restored": 0 < buffer.losses == sum("is back at" in str(w.message) for w in told),
        "no shard has fewer rows than were saved": all(now >= then for now, then in zip(buffer.sizes(), saved)),
        "no row is there twice": len(places.unique(dim=0)) == len(rows),
        "no sequence crosses a break": torch.equal(drawn["next_obs"][:, :-1], drawn["obs"][:, 1:]),
        f"Ray gave the node up within {patience:g} s, after {given_up.result():.0f} s": given_up.result() < patience,
        f"the rest of the stall was under {restart:.0f} s": stall - given_up.result() < restart,
    }
    report(f"{title}, which stalled the learner for {stall:.0f} s", results)


def kill(hosts: TwoHosts) -> None:
    programs = {Path(word).name for process in psutil.process_iter() for word in process.cmdline()}
    report("After both nodes started", {"no API server runs": "raylet" in programs and "dashboard.py" not in programs})
    with replay_on_both_nodes() as (pipe, start_up):
        lose_second_node("After a node was killed", hosts.kill_second, pipe, start_up, patience=30)
    sys.exit(Table.failed)


def cut(hosts: TwoHosts) -> None:
    with replay_on_both_nodes() as (pipe, start_up):
        cut_briefly(hosts, pipe, seconds=10)
        lose_second_node("After the link was cut for good", hosts.cut_link, pipe, start_up, patience=70)
    sys.exit(Table.failed)


def cut_with_short_patience(hosts: TwoHosts) -> None:
    with replay_on_both_nodes() as (pipe, start_up):
        cut_briefly(hosts, pipe, seconds=2)
        lose_second_node("After a lasting cut with short health checks", hosts.cut_link, pipe, start_up, patience=13)
    sys.exit(Table.failed)


# The recipe "A robot on another host"

EPISODE_STEPS, RATE = 20, 20


class Robot(gym.Wrapper):
    """A pendulum that a person brakes when it swings fast. It tells when and where it took each step."""

    def __init__(self) -> None:
        super().__init__(gym.make("Pendulum-v1", max_episode_steps=EPISODE_STEPS))

    def step(self, action):
        speed = self.unwrapped.state[1]
        person = {"executed": np.float32([-np.sign(speed)]), "intervened": True} if abs(speed) > 3 else {}
        *results, info = self.env.step(person.get("executed", action))
        return *results, info | person | {"ms": time.monotonic_ns() // 10**6, "is_remote": on_second_node()}


def robot(hosts: TwoHosts) -> None:
    policy = torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Tanh())
    folder = Path(tempfile.mkdtemp()) / "episodes"

    def make_robot_pipe(first_env_id: int) -> fb.Pipe:
        info = {"intervened": False, "ms": 0, "is_remote": False}
        steps = fb.GymStepper(Robot(), policy, rate=RATE, action_from_info="executed", info=info)
        return fb.Returns(fb.WriteLeRobot(steps, folder, task="Swing up."))

    online, demonstrations = fb.ReplayBuffer(10_000), fb.ReplayBuffer(10_000)
    pinned = {"resources": {"robot": 1}}
    actor = fb.RayStepper(make_robot_pipe, num_actors=1, chunk_size=1, ray_options=pinned)
    steps = fb.Store(actor, demonstrations, where=lambda steps: steps["info", "intervened"])
    batches = fb.ExperienceReplay(steps, fb.Mixer([online, demonstrations], [1, 1]), 64)

    def learn(episodes: int) -> None:
        for _ in islice(batches, episodes * EPISODE_STEPS):
            actor.publish(policy)

    with batches, warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        learn(4)
        time.sleep(4)  # The learner is busy.
        learn(3)
        time.sleep(0.5)
        hosts.cut_link()
        threading.Timer(3, hosts.mend_link).start()
        learn(4)
        restarts_after_brief_cut, rows_before_loss = actor.restarts, len(online)

        time.sleep(0.5)
        hosts.cut_link()
        actor.timeout = 15
        with suppress(TimeoutError):
            learn(10)
        hosts.kill_second()
        hosts.mend_link()
        hosts.start_second()
        actor.timeout = 600
        learn(4)
        batch = next(batches)

    rows, on_disk = online[:], torch.cat(list(fb.read_lerobot(folder)))
    times, times_on_disk = rows["info", "ms"], on_disk["info", "ms"]
    gaps = times_on_disk.diff()
    within, between = gaps[on_disk["step_id"][1:] > 0].max(), gaps[on_disk["step_id"][1:] == 0].max()
    intervened = rows[rows["info", "intervened"]]
    results = {
        "the actor ran on the robot's host": bool(rows["info", "is_remote"].all()),
        "batches are half and half": int(batch["source"].sum()) == 32,
        "the interventions are in both buffers": torch.equal(demonstrations[:]["info", "ms"], intervened["info", "ms"]),
        "they hold the person's actions": torch.equal(intervened["action"][:, 0], -intervened["obs"][:, 2].sign()),
        "published weights reached the robot": bool(rows["policy_version"][-1] > rows["policy_version"][100] > 0),
        "the robot waited only between episodes": bool(within < 500 and between > 2000),
        "the brief cut lost no step": torch.equal(times[:rows_before_loss], times_on_disk[:rows_before_loss]),
        "only the lasting cut took a new actor": (restarts_after_brief_cut, actor.restarts) == (0, 1),
        "the learner has no step twice": bool((times.diff() > 0).all()),
        "the robot's disk has them all, once": bool(torch.isin(times, times_on_disk).all() and (gaps > 0).all()),
    }
    missed = int((~torch.isin(times_on_disk, times) & (times_on_disk < times[-1])).sum()) // EPISODE_STEPS
    title = f"A robot at {RATE} Hz, through a busy learner and two cuts"
    report(f"{title}: at most {within} ms between steps, and episodes only on its disk: {missed}", results)
    sys.exit(Table.failed)


def main() -> None:
    trials = {kill: {}, cut: {}, cut_with_short_patience: SHORT_PATIENCE, robot: SHORT_PATIENCE}
    chosen = [{trial.__name__: trial for trial in trials}[name] for name in sys.argv[1:]] or trials
    statuses = [run_isolated(__spec__.name, trial, trials[trial]) for trial in chosen]
    sys.exit(any(statuses))


if __name__ == "__main__":
    main()
