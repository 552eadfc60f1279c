"""RateLimiter, which keeps a ShardedBuffer's samples in proportion to its inserts, and the actor that applies it."""

import asyncio
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core.checks import check_float, check_int
from ..core.settings import HasSettings, Setting


class RateLimiter(HasSettings):
    """Keeps a ShardedBuffer's samples per insert within a band, by blocking whichever of `add` and `sample` is ahead.

        balance = (rows added - warmup) * samples_per_insert - entries sampled

    `add` waits while the balance is above `band`. `sample` waits until `warmup` rows have been added, and while the
    balance is below `-band`. So the balance overshoots the band by one call at most, and one of the two can always
    proceed. A call that has waited for `timeout` seconds raises a TimeoutError.
    """

    samples_per_insert = Setting(lambda name, value: check_float(name, value, 1e-6), fixed=True)
    band = Setting(check_float, fixed=True)
    warmup = Setting(lambda name, value: check_int(name, value, 0), fixed=True)
    timeout = Setting(check_float)

    def __init__(self, samples_per_insert: float, band: float, *, warmup: int = 0, timeout: float = 60) -> None:
        self.samples_per_insert, self.band, self.warmup, self.timeout = samples_per_insert, band, warmup, timeout

    def allows(self, adding: bool, added: int, sampled: int) -> bool:
        """Returns whether an add, or else a sample, may proceed after these totals."""
        balance = (added - self.warmup) * self.samples_per_insert - sampled
        if adding:
            return balance <= self.band
        return added >= self.warmup and balance >= -self.band

    def _fb_timeout_error(self, adding: bool) -> TimeoutError:
        """Returns the error for an add, or else a sample, that has waited for `timeout` seconds."""
        call, awaited = ("add", "samples") if adding else ("sample", "adds")
        return TimeoutError(
            f"{call} waited {self.timeout:g} s for more {awaited} under {self}; they must come from another thread or "
            "process, or use a RayReplay, or raise timeout"
        )

    def __repr__(self) -> str:
        return f"RateLimiter({self.samples_per_insert:g}, band={self.band:g}, warmup={self.warmup})"


# Coordinator: the Ray actor that holds the state shared by all users and shards of one ShardedBuffer.


class Coordinator:
    """Enforces the rate limiter, counts the shards' restarts, and holds the buffer's shared facts.

    The facts are `added` and `sampled`, the limiter's totals; `layout`, the keys and shapes of a row; and
    `checkpoint`, the manifest of the last save or load, paired with the id of this buffer's entry in it.

    Its methods run in one event loop, so a caller that waits does not block the others.
    """

    def __init__(self, limiter: RateLimiter | None) -> None:
        self._limiter = limiter
        self._changed = asyncio.Condition()
        self._shard_starts: Counter[int] = Counter()
        self._facts: dict[str, Any] = {"added": 0, "sampled": 0, "layout": None, "checkpoint": None}

    async def count(self, adding: bool, count: int, wait: float | None) -> bool:
        """Counts added rows or sampled entries if the limiter allows it within `wait` seconds. Returns whether it did.

        With `wait=None` they are counted whatever the limiter says.
        """

        def is_allowed() -> bool:
            if wait is None or self._limiter is None:
                return True
            return self._limiter.allows(adding, self._facts["added"], self._facts["sampled"])

        async with self._changed:
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._changed.wait_for(is_allowed)
            if not is_allowed():
                return False
            self._facts["added" if adding else "sampled"] += count
            self._changed.notify_all()
            return True

    async def note_shard_start(self, shard: int) -> tuple[int, tuple[Path, str] | None]:
        """Records that a shard has started. Returns how often it had started before, and the last checkpoint."""
        earlier_starts = self._shard_starts[shard]
        self._shard_starts[shard] += 1
        return earlier_starts, self._facts["checkpoint"]

    async def fix_layout(self, layout: list[Any]) -> list[Any]:
        """Returns the buffer's row layout. The first layout that any user proposes becomes the buffer's."""
        if not self._facts["layout"]:
            self._facts["layout"] = layout
        return list(self._facts["layout"])

    async def facts(self, **changes: Any) -> dict[str, Any]:
        """Applies any changes to the shared facts, and returns the facts as they were before."""
        async with self._changed:
            before = dict(self._facts)
            self._facts.update(changes)
            self._changed.notify_all()
        return before
