"""Times this library beside five peers, on one thread. Results are checked before they are timed."""

from collections.abc import Iterator
from pathlib import Path

from ..harness import Jobs, Table, race
from ..rows import CAPACITY, make_rows
from . import atari, buffers, chart, estimators, loops, ppo

PEERS = ("cpprb", "SB3", "TorchRL", "Tianshou", "flashbax")


def jobs() -> Iterator[tuple[str, Jobs, tuple[str, ...], float]]:
    """Yields each job's name, its contestants, its reference peers, and the floor of our lead over the fastest one."""
    rows = make_rows(CAPACITY)
    samples, adds = buffers.uniform(rows)
    yield "sample 256", samples, ("cpprb",), 2.6
    yield "add 16 rows", adds, ("SB3",), 0.9
    yield "prioritized sample and update, 256", buffers.prioritized(rows), ("cpprb",), 4
    for steps, lanes, floor in ((2048, 1, 36), (128, 8, 21), (128, 4096, 3)):
        yield f"gae {steps}×{lanes}", estimators.advantages(steps, lanes), ("SB3", "TorchRL"), floor
    yield "step, 3-step replay, sample 256; 1 env", loops.loop(1), ("SB3",), 2.5
    yield "step, 3-step replay, sample 256; 8 envs", loops.loop(8), ("SB3",), 1.9
    within, across = buffers.sequences()
    yield "add 1 row, sample 16×64 within episodes", within, ("TorchRL",), 30
    yield "add 1 row, sample 16×64 across episodes", across, ("flashbax",), 2
    yield "PPO's data path, CartPole", ppo.cartpole(), ("SB3",), 1.2
    yield "PPO's data path, pixels", ppo.pixels(), ("SB3",), 0.9
    yield "DQN's data path, Atari", atari.dqn(), ("cpprb", "Tianshou"), 0.95


def main() -> None:
    columns = ("job", "limit", "us", *PEERS, "over the fastest", "over the reference", "floor")
    table = Table("Microseconds a call", columns)
    results = {}
    for job, contestants, references, floor in jobs():
        times = results[job] = race(contestants)
        reference = min(references, key=times.__getitem__)
        cells = (
            f"{times[name]:,.{int(times[name] < 100)}f}" if name in times else "" for name in ("limit", "us", *PEERS)
        )
        over_fastest = min(times[peer] for peer in PEERS if peer in times) / times["us"]
        over_reference = times[reference] / times["us"]
        verdict = Table.verdict(f"{floor}×", over_reference >= floor)
        table.row(job, *cells, f"{over_fastest:.2f}×", f"{over_reference:.2f}× {reference}", verdict)
    chart.draw(results, PEERS, Path(__file__).parents[2] / "docs" / "peers.png")
