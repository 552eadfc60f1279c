"""`make learn`: trains the examples with three seeds each. It exits with 1 if a median is below its floor.

`python -m benchmarks.learn sac` runs one example. Ape-X's runs do not repeat, so it gets five seeds, alone and beside a
busy process, and four of each five must reach the floor. `hil_serl` runs an actor and a learner, and each of its seeds
must hold both bounds.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fastrl_buffers as fb

from .harness import Table

RUNS = (  # The example, its env, the steps, and the floor of the median return.
    ("ppo", "CartPole-v1", 100_000, 475),
    ("dqn", "CartPole-v1", 100_000, 475),
    ("ppo", "Pendulum-v1", 200_000, -250),
    ("atari", "Catch-v0", 20_000, 40),
    ("recurrent_ppo", "CartPoleNoVelocity-v1", 100_000, 475),
    ("sac", "Pendulum-v1", 20_000, -200),
)
SEEDS = (0, 1, 2)


def train(example: str, env: str, steps: int, seed: int) -> float:
    command = [sys.executable, "-m", f"fastrl_buffers.examples.{example}", f"--env={env}", f"--steps={steps}"]
    run = subprocess.run([*command, f"--seed={seed}"], capture_output=True, text=True, check=False)
    if run.returncode:
        sys.exit(run.stderr)
    return float(run.stdout.split()[-1])


def apex() -> None:
    table = Table("Ape-X on CartPole-v1, 150,000 steps", ("machine", "seeds 0 to 4", "floor", "seconds a run"))
    for machine, work in (("quiet", "pass"), ("beside a busy process", "while True: pass")):
        start, other = time.perf_counter(), subprocess.Popen([sys.executable, "-c", work])
        try:
            returns = [train("apex", "CartPole-v1", 150_000, seed) for seed in range(5)]
        finally:
            other.kill()
            other.wait()
        verdict = Table.verdict("475 on 4 of 5", sum(score >= 475 for score in returns) >= 4)
        each = ", ".join(f"{score:.0f}" for score in returns)
        table.row(machine, each, verdict, f"{(time.perf_counter() - start) / 5:.0f}")


def train_a_robot(run: Path, seed: int) -> float:
    """Runs the actor for as long as the learner takes, and returns the share that the policy solves alone."""
    command, flags = [sys.executable, "-m", "fastrl_buffers.examples.hil_serl"], [f"--run={run}", f"--seed={seed}"]
    with (
        subprocess.Popen([*command, "actor", *flags], stdout=subprocess.DEVNULL) as actor,
        subprocess.Popen([*command, "learner", *flags], stdout=subprocess.PIPE, text=True) as learner,
    ):
        try:
            while actor.poll() is None:  # The learner would wait for ever for an actor that has failed.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    printed, _ = learner.communicate(timeout=1)
                    break
        finally:
            actor.terminate()
            learner.terminate()
    if learner.returncode:
        sys.exit(f"hil_serl failed with seed {seed}")
    return float(printed.split()[-1])


def hil_serl() -> None:
    columns = ("seed", "solved alone", "floor", "intervened: first fifth", "last fifth", "ceiling", "steps", "seconds")
    table = Table("HIL-SERL on Plug-v0, at 10 steps a second", columns)
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as run:
            start = time.perf_counter()
            solved = train_a_robot(Path(run), seed)
            seconds = time.perf_counter() - start
            with fb.read_lerobot(Path(run, "episodes"), keys=[("info", "intervened")]) as episodes:
                intervened = fb.fill(episodes)[:]["info", "intervened"].float()
        first, *_, last = (float(fifth.mean()) for fifth in intervened.tensor_split(5))
        floor, ceiling = Table.verdict("90%", solved >= 0.9), Table.verdict("a quarter of the first", last < first / 4)
        shares = f"{first:.1%}", f"{last:.1%}"
        table.row(seed, f"{solved:.0%}", floor, *shares, ceiling, f"{len(intervened):,}", f"{seconds:.0f}")


def games() -> None:
    """One seed takes half an hour, so this runs only when it is named."""
    table = Table("The score of 50 episodes after 100,000 steps", ("game", "seed 0", "floor"))
    for game, floor in (("MsPacman", 800), ("RoadRunner", 4000)):
        score = train("atari", f"ALE/{game}-v5", 100_000, 0)
        table.row(game, f"{score:,.0f}", Table.verdict(f"{floor:,}", score >= floor))


def main() -> None:
    table = Table("Evaluation return", ("example", "env", "steps", "seeds 0, 1, 2", "median", "floor", "seconds a run"))
    for example, env, steps, floor in (run for run in RUNS if run[0] in sys.argv or not sys.argv[1:]):
        start = time.perf_counter()
        returns = [train(example, env, steps, seed) for seed in SEEDS]
        median, seconds = statistics.median(returns), (time.perf_counter() - start) / len(SEEDS)
        each = ", ".join(f"{score:.0f}" for score in returns)
        verdict = Table.verdict(str(floor), median >= floor)
        table.row(example, env, f"{steps:,}", each, f"{median:.0f}", verdict, f"{seconds:.0f}")
    if "apex" in sys.argv or not sys.argv[1:]:
        apex()
    if "hil_serl" in sys.argv or not sys.argv[1:]:
        hil_serl()
    if "games" in sys.argv:
        games()
    sys.exit(Table.failed)


if __name__ == "__main__":
    main()
