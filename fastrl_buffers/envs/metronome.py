"""Metronome: holds a stepper to a fixed number of steps a second."""

import time

from ..core import timers


class Metronome:
    """The beats lie on a fixed grid, so the time that a step takes, or that a sleep overshoots, does not add up.

    A step that misses its beat is taken at once. If it has missed the next beat too, the grid begins anew, so that no
    burst of steps makes up for a pause.
    """

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self._next_beat: float | None = None

    def wait(self) -> bool:
        """Sleeps until the next beat. Returns whether that had passed already."""
        now, period = time.monotonic(), 1 / self.rate
        beat = now if self._next_beat is None else self._next_beat
        if beat > now:
            with timers.timed("rate"):
                time.sleep(beat - now)
        self._next_beat = (beat if now - beat < period else now) + period
        return now > beat

    def __reduce__(self) -> tuple[type["Metronome"], tuple[float]]:
        """A copy may be in another process, with another clock."""
        return Metronome, (self.rate,)
