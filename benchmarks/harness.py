"""Interleaved timing, and the tables that report it."""

import statistics
import time
from collections.abc import Callable, Iterable

ROUNDS = 75
ROUND_SECONDS = 0.03
MIN_ROUNDS, RACE_SECONDS = 21, 45  # Slow jobs stop short of ROUNDS after this many rounds and seconds.
Jobs = dict[str, Callable[[], object]]


def race(jobs: Jobs) -> dict[str, float]:
    """Returns each job's microseconds a call.

    The jobs take turns in short rounds, and each is timed against the first within a round, so that a slow
    spell of the machine hits all alike. The result is the median of those ratios, times the first's median.
    """
    calls = {name: max(1, round(ROUND_SECONDS / _warm_up(job))) for name, job in jobs.items()}
    rounds: list[dict[str, float]] = []
    deadline = time.perf_counter() + RACE_SECONDS
    while len(rounds) < MIN_ROUNDS or (len(rounds) < ROUNDS and time.perf_counter() < deadline):
        rounds.append({name: _seconds(job, calls[name]) for name, job in jobs.items()})
    first = next(iter(jobs))
    unit = 1e6 * statistics.median(times[first] for times in rounds)
    return {name: unit * statistics.median(times[name] / times[first] for times in rounds) for name in jobs}


def fastest(ways: list[Callable[[], object]]) -> Callable[[], object]:
    """Returns the fastest of a peer's ways to do one job."""
    times = race({str(place): way for place, way in enumerate(ways)})
    return ways[int(min(times, key=times.__getitem__))]


def _warm_up(job: Callable[[], object]) -> float:
    job()
    return _seconds(job, max(1, round(0.02 / _seconds(job, 3))))


def _seconds(job: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        job()
    return (time.perf_counter() - start) / calls


class Table:
    """Prints a Markdown table row by row, and remembers whether any result has broken its floor or ceiling."""

    failed = False

    def __init__(self, title: str, columns: Iterable[str]) -> None:
        columns = list(columns)
        print(f"\n{title}\n")
        self.row(*columns)
        print("|---" * len(columns) + "|")

    def row(self, *cells: object) -> None:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)

    def compare(self, job: str, ours: float, name: str, theirs: float, floor: float | None = None) -> None:
        """Prints our time beside that of `name`. `floor` is the least that their time over ours may be."""
        verdict = "" if floor is None else self.verdict(f"{floor:.3g}×", theirs / ours >= floor)
        self.row(job, f"{ours:,.0f}", f"{name}: {theirs:,.0f}", f"{theirs / ours:.2f}×", verdict)

    def at_most(self, job: str, ours: float, name: str, theirs: float, ceiling: float) -> None:
        """Prints our time beside that of `name`. `ceiling` is the most that our time over theirs may be."""
        verdict = self.verdict(f"{ceiling:.3g}×", ours / theirs <= ceiling)
        self.row(job, f"{ours:,.0f}", f"{name}: {theirs:,.0f}", f"{ours / theirs:.2f}×", verdict)

    @classmethod
    def verdict(cls, bound: str, holds: bool) -> str:
        """Returns the table cell for a floor or ceiling, and fails the run if it does not hold."""
        cls.failed |= not holds
        return bound if holds else f"{bound} FAILED"
