"""`compress=True` on eight real Atari games: bytes a row, and the time to sample and to add."""

import statistics
import subprocess
import sys
import time
from functools import partial

import ale_py
import gymnasium as gym
import torch

import fastrl_buffers as fb

from .footprint import resident
from .harness import Table, race

GAMES = ("Pong", "Breakout", "Seaquest", "MsPacman", "SpaceInvaders", "BeamRider", "Enduro", "BattleZone")
ROWS, ENVS, BATCH = 40_000, 8, 32


class Timed(gym.vector.VectorWrapper):
    """Counts the seconds inside ALE's `step`."""

    seconds = 0.0

    def step(self, actions):
        start = time.perf_counter()
        result = self.env.step(actions)
        self.seconds += time.perf_counter() - start
        return result


def atari(game: str) -> Timed:
    """ALE's own vector env with the usual preprocessing. It steps in as many threads as there are cores."""
    gym.register_envs(ale_py)
    return Timed(gym.make_vec(f"ALE/{game}-v5", ENVS))


def play(game: str, buffer: fb.ReplayBuffer, steps: int) -> tuple[float, float]:
    """Adds 3-step rows of random play. Returns the memory that they took, and the time of `add` over ALE's."""
    env, adding = atari(game), 0.0
    with fb.StepMerger(fb.GymStepper(env, seed=0, max_steps=steps), n=3) as items:
        warm_up = fb.ReplayBuffer(8, compress=True)  # It loads the kernels.
        for _ in range(100):
            warm_up.add(next(items))
        before, env.seconds = resident(), 0.0
        for item in items:
            start = time.perf_counter()
            buffer.add(item)
            adding += time.perf_counter() - start
        return resident() - before, adding / env.seconds


def measure(game: str) -> tuple[float, float, float, float]:
    """Returns the resident bytes a row, the share of adding, and the microseconds of a sample, also uncompressed."""
    compressed = fb.ReplayBuffer(ROWS, compress=True, seed=0)
    memory, adding = play(game, compressed, ROWS * 5 // 4)
    plain = fb.ReplayBuffer(ROWS, optimize_memory=True, seed=0)
    with fb.StepMerger(fb.GymStepper(atari(game), seed=0, max_steps=ROWS * 5 // 4), n=3) as items:
        for item in items:  # The same play again, so that each row can be compared.
            plain.add(item)
    for start in range(0, ROWS, 1000):
        assert (compressed[start : start + 1000] == plain[start : start + 1000]).all()
    times = race({"us": partial(compressed.sample, BATCH), "plain": partial(plain.sample, BATCH)})
    return memory / ROWS, adding, times["us"], times["plain"]


def n_step(table: Table) -> None:
    steps = list(fb.GymStepper(atari("MsPacman"), seed=0, max_steps=ROWS // 2))
    for name, options in (("optimize_memory", {"optimize_memory": True}), ("compress", {"compress": True})):
        merged = fb.fill(fb.StepMerger(steps, n=10), fb.ReplayBuffer(ROWS, seed=0, **options), progress=False)
        single = fb.fill(steps, fb.ReplayBuffer(ROWS, unit=fb.NStep(10), seed=0, **options), progress=False)
        ids = ("env_id", "episode_id", "step_id")
        held = merged.read(merged.indices, ids)
        places = {row: i for i, row in enumerate(zip(*(held[key].tolist() for key in ids)))}
        batch = single.sample(1000).exclude("index", "weight")
        rows = torch.tensor([places[row] for row in zip(*(batch[key].tolist() for key in ids))])
        assert (batch == merged[rows]).all()
        times = race({"us": partial(single.sample, BATCH), "merged": partial(merged.sample, BATCH)})
        table.at_most(f"NStep(10), {name}", times["us"], "merged rows", times["merged"], 1.5)


def main() -> None:
    columns = ("game", "resident bytes a row", "add, over ALE's time", "sample 32, µs", "over uncompressed")
    table, results = Table(f"compress=True, {ROWS:,} rows of 3-step 4×84×84 stacks", columns), []
    for game in GAMES:  # Each in a new process, which has no freed memory to reuse.
        output = subprocess.run([sys.executable, "-m", __name__, game], stdout=subprocess.PIPE, text=True, check=True)
        memory, adding, ours, plain = map(float, output.stdout.split())
        results.append((memory, adding, ours, ours / plain))
        table.row(game, f"{memory:,.0f}", f"{adding:.1%}", f"{ours:,.0f}", f"{ours / plain:.2f}×")
    memory, adding, ours, ratio = map(statistics.median, zip(*results))
    table.row("median", f"{memory:,.0f}", f"{adding:.1%}", f"{ours:,.0f}", f"{ratio:.2f}×")
    verdicts = Table.verdict("1,000", memory <= 1000), Table.verdict("10%", adding <= 0.1)
    table.row("ceiling", *verdicts, "", Table.verdict("4×", ratio <= 4))
    n_step(Table("Microseconds a sample of 32", ("job", "us", "against", "our time over theirs", "ceiling")))


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(*measure(sys.argv[1]))
