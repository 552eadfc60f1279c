"""RateLimiter: the rule that keeps a ShardedBuffer's samples in proportion to its inserts."""

from ..core.checks import check_float, check_int
from ..core.setting_property import Setting, WatchesNames


class RateLimiter(WatchesNames):
    """Keeps a ShardedBuffer's samples per insert within a band, by blocking whichever of `add` and `sample` is ahead.

        balance = (rows added - warmup) * samples_per_insert - entries sampled

    `add` waits while the balance is above `band`. `sample` waits until `warmup` rows have been added, and while the
    balance is below `-band`. So the balance overshoots the band by one call at most, and one of the two can always
    proceed. A call that has waited for `timeout` seconds raises a TimeoutError.
    """

    def __init__(self, samples_per_insert: float, band: float, *, warmup: int = 0, timeout: float = 60) -> None:
        self._ratio = check_float("samples_per_insert", samples_per_insert, 1e-6)
        self._band = check_float("band", band)
        self._warmup = check_int("warmup", warmup, 0)
        self._timeout = check_float("timeout", timeout)

    samples_per_insert = Setting("_ratio")
    band = Setting("_band")
    warmup = Setting("_warmup")
    timeout = Setting("_timeout", check_float)

    def _fb_allows(self, adding: bool, added: int, sampled: int) -> bool:
        """Returns whether an add, or else a sample, may proceed after these totals."""
        balance = (added - self._warmup) * self._ratio - sampled
        if adding:
            return balance <= self._band
        return added >= self._warmup and balance >= -self._band

    def _fb_timeout_error(self, adding: bool) -> TimeoutError:
        """Returns the error for an add, or else a sample, that has waited for `timeout` seconds."""
        call, awaited = ("add", "samples") if adding else ("sample", "adds")
        return TimeoutError(
            f"{call} waited {self._timeout:g} s for more {awaited} under {self}; they must come from another thread or "
            "process, or use a RayReplay, or raise timeout"
        )

    def __repr__(self) -> str:
        return f"RateLimiter({self._ratio:g}, band={self._band:g}, warmup={self._warmup})"
