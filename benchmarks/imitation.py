"""`make imitate`: the imitation example with three seeds a row. It exits with 1 if a median is below its floor.

The experts are scripted, and 10 episodes of each are written as a Minari dataset.
`python -m benchmarks.imitation vail` runs only the rows that contain that word.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path

import torch

import fastrl_buffers as fb

from .harness import Table

EXPERTS = {
    "CartPole-v1": lambda obs: (obs @ torch.tensor([0.1, 0.5, 5.0, 1.5]) > 0).long(),
    "Acrobot-v1": lambda obs: 2 * (obs[:, 5] - obs[:, 4] > 0).long(),
}
RUNS = (  # The env, the steps, the flags, and what the median return must be.
    ("CartPole-v1", 100_000, "--signals gail", lambda score: score >= 450, "450"),
    ("CartPole-v1", 100_000, "--signals vail", lambda score: score >= 450, "450"),
    ("Acrobot-v1", 100_000, "--signals gail", lambda score: score >= -120, "-120"),
    ("benchmarks.sparse:Lake-v0", 100_000, "--signals env", lambda score: score == 0, "fails"),
    ("benchmarks.sparse:Lake-v0", 100_000, "--signals env curiosity", lambda score: score == 1, "1"),
    ("CartPole-v1", 100_000, "--signals env", lambda score: True, "none"),
    ("CartPole-v1", 100_000, "ppo", lambda score: True, "none"),  # The PPO example, which is tuned for CartPole.
    ("CartPole-v1", 100_000, "--signals env --clone", lambda score: score >= 475, "475"),
)
SEEDS = (0, 1, 2)


def record(env: str, folder: Path) -> None:
    steps = fb.EpisodeStats(fb.GymStepper(env, EXPERTS[env], seed=1000))
    fb.write_minari(takewhile(lambda item: item["episode_id"] < 10, steps), folder / env, progress=False)
    print(f"{env}: the expert's mean return is {steps.mean_return:.0f}")


def train(command: list[str]) -> tuple[float, float]:
    """Returns the evaluation score, and the step at which the env was solved."""
    run = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True, check=False)
    if run.returncode:
        sys.exit(run.stderr)
    solved = re.search(r"solved at step (\S+)", run.stdout)
    return float(run.stdout.split()[-1]), float(solved[1].replace(",", "") if solved else "inf")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        for env in EXPERTS:
            record(env, Path(folder))
        runs, solved = [run for run in RUNS if all(word in f"{run[0]} {run[2]}" for word in sys.argv[1:])], {}
        jobs = []
        for env, steps, flags, *_ in runs:
            command = f"fastrl_buffers.examples.imitation --env {env} --steps {steps} {flags}".split()
            if flags == "ppo":
                command = ["fastrl_buffers.examples.ppo", f"--steps={steps}"]
            elif env in EXPERTS:
                command += ["--demos", f"{folder}/{env}"]
            jobs.append([pool.submit(train, [*command, f"--seed={seed}"]) for seed in SEEDS])
        table = Table("Evaluation return", ("env", "steps", "flags", "seeds 0, 1, 2", "median", "floor", "solved at"))
        for (env, steps, flags, meets, floor), own in zip(runs, jobs):
            scores, when = zip(*(job.result() for job in own))
            median, solved[env, flags] = statistics.median(scores), min(statistics.median(when), steps)
            each, verdict = ", ".join(f"{score:.0f}" for score in scores), Table.verdict(floor, meets(median))
            table.row(env, f"{steps:,}", flags, each, f"{median:.0f}", verdict, f"{statistics.median(when):,.0f}")
    alone, cloned = (solved.get(("CartPole-v1", flags)) for flags in ("--signals env", "--signals env --clone"))
    if alone and cloned:
        print(f"\nWith cloning it takes {cloned / alone:.0%} of the steps:", Table.verdict("50%", cloned <= alone / 2))
    sys.exit(Table.failed)


if __name__ == "__main__":
    main()
