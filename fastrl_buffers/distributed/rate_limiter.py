"""RateLimiter: the rule that keeps a ShardedBuffer's samples in proportion to its inserts."""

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

    def _fb_allows(self, adding: bool, added: int, sampled: int) -> bool:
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
