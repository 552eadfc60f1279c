"""RateLimiter, and the actor that holds what all users of a ShardedBuffer share."""

import asyncio
from collections import Counter
from contextlib import suppress
from typing import Any

from ..core.checks import check_float, check_int
from ..core.settings import Setting, WatchesNames


class RateLimiter(WatchesNames):
    """Keeps a ShardedBuffer's samples per insert within a band, by blocking whichever side is ahead.

        balance = (rows added - warmup) * samples_per_insert - entries sampled

    An `add` waits while the balance is above `band`. A `sample` waits until `warmup` rows have been added, and while
    it is below `-band`. So it leaves the band by one call at most, and one side can always go on. After `timeout`
    seconds, the side that waits raises a TimeoutError.
    """

    def __init__(self, samples_per_insert: float, band: float, *, warmup: int = 0, timeout: float = 60) -> None:
        self._ratio, self._band = check_float("samples_per_insert", samples_per_insert, 1e-6), check_float("band", band)
        self._warmup, self._timeout = check_int("warmup", warmup, 0), check_float("timeout", timeout)

    samples_per_insert = Setting("_ratio")
    band = Setting("_band")
    warmup = Setting("_warmup")
    timeout = Setting("_timeout", check_float)

    def _allows(self, adding: bool, added: int, sampled: int) -> bool:
        balance = (added - self._warmup) * self._ratio - sampled
        return balance <= self._band if adding else added >= self._warmup and balance >= -self._band

    def _timed_out(self, adding: bool) -> TimeoutError:
        own, other = ("add", "samples") if adding else ("sample", "adds")
        return TimeoutError(
            f"{own} waited {self._timeout:g} s for more {other} under {self}; they must come from another thread or "
            "process, or use a RayReplay, or raise timeout"
        )

    def __repr__(self) -> str:
        return f"RateLimiter({self._ratio:g}, band={self._band:g}, warmup={self._warmup})"


class Coordinator:
    """Its methods run in one event loop, so a caller that waits holds up no other."""

    def __init__(self, limiter: RateLimiter | None) -> None:
        self._limiter, self._changed = limiter, asyncio.Condition()
        self._births: Counter[int] = Counter()
        self._facts: dict[str, Any] = {"added": 0, "sampled": 0, "layout": None, "checkpoint": None}

    async def count(self, adding: bool, count: int, wait: float | None) -> bool:
        """Counts rows or samples, if the limiter allows it within `wait` seconds. With None, it is not asked."""
        facts, limiter = self._facts, self._limiter

        def allowed() -> bool:
            return wait is None or limiter is None or limiter._allows(adding, facts["added"], facts["sampled"])

        async with self._changed:
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._changed.wait_for(allowed)
            if admitted := allowed():
                facts["added" if adding else "sampled"] += count
                self._changed.notify_all()
        return admitted

    async def born(self, shard: int) -> tuple[int, Any]:
        """How often the shard has started before, and the last checkpoint."""
        self._births[shard] += 1
        return self._births[shard] - 1, self._facts["checkpoint"]

    async def fix(self, layout: list[Any]) -> list[Any]:
        """The layout of the first rows that anyone has added."""
        self._facts["layout"] = self._facts["layout"] or layout
        return list(self._facts["layout"])

    async def facts(self, **changes: Any) -> dict[str, Any]:
        """Returns them as they were before."""
        async with self._changed:
            before = dict(self._facts)
            self._facts.update(changes)
            self._changed.notify_all()
        return before
