"""RayReplay: actors that write straight to shards, and a learner that samples beside them."""

import warnings
from contextlib import suppress
from typing import Any

from tensordict import TensorDictBase

from ..core.checks import check_int, check_keys
from ..core.files import import_optional
from ..core.layout import Layout
from ..core.pipe import Pipe, is_not_overridden
from ..core.settings import Setting
from ..replay.protocol import check_warmup
from .collector import Chunk
from .ray_stepper import RayStepper
from .sharded_buffer import ShardedBuffer, one_row


class RayReplay(Pipe):
    """Yields samples of `buffer`, while the rows of a RayStepper go from its actors straight to the shards.

    Only references pass through this process. Each batch takes in up to a chunk an actor, without waiting for any
    unless the buffer has a limiter.
    Samples begin once the buffer has held `warmup` rows. `error` names a key of the rows that sets their first
    priorities. It ends with its source, after the samples that a limiter still allows.
    """

    _fb_shown = ("buffer", "_batch_size")

    def __init__(
        self, source: RayStepper, buffer: ShardedBuffer, batch_size: int, *, warmup: int = 0, error: str | None = None
    ) -> None:
        if not isinstance(source, RayStepper):
            raise TypeError(f"source must be a RayStepper, not {type(source).__name__}; put other stages in make_pipe")
        if not isinstance(buffer, ShardedBuffer):
            raise TypeError(f"buffer must be a ShardedBuffer, not {type(buffer).__name__}; or use an ExperienceReplay")
        super().__init__(source)
        self.buffer, self._batch_size = buffer, check_int("batch_size", batch_size)
        self._warmup = check_warmup(warmup, buffer)
        self._error = None if error is None else check_keys("error", [error])[0]
        for owner, ours, method in (
            (source, RayStepper, "next"),
            (buffer, ShardedBuffer, "add"),
            (buffer, ShardedBuffer, "sample"),
        ):
            if not is_not_overridden(owner, method, getattr(ours, method)):
                warnings.warn(
                    f"RayReplay does not call {type(owner).__name__}.{method}, since rows go from the actors straight "
                    "to the shards; use an ExperienceReplay, or do that work in a stage",
                    stacklevel=2,
                )
        if source._shards:
            raise ValueError("source already feeds a RayReplay; build a new RayStepper (was a cell run twice?)")
        source._deal_to(buffer.num_shards)
        self._layout: list[object] = []  # The last that was found to fit.
        self._warm, self._waited = False, 0

    batch_size = Setting("_batch_size", check_int)
    warmup = Setting("_warmup")
    error = Setting("_error")

    def _fb_settings(self) -> dict[str, Any]:
        return {"batch_size": self._batch_size, "warmup": self._warmup}

    def _check(self, chunk: Chunk) -> None:
        if chunk.layout and chunk.layout != self._layout:
            layout = Layout.from_json(chunk.layout)
            if self._error is not None and self._error not in layout.fields:
                raise ValueError(f"error={self._error!r} is no key of the rows, which have {list(layout.keys)}")
            self.buffer._fixed(lambda: layout).check(one_row(layout), 1)
            self._layout = chunk.layout

    def _forward(self, needed: bool) -> int:
        """Sends on the chunks that have come, as far as the limiter allows. If one is `needed`, it is not asked.

        After a chunk that is all too stale it waits for the next, or a quick learner would never get another row.
        """
        source, fleet, wait = self.source, self.buffer._fleet, needed
        sent: list[tuple[dict[int, object], int]] = []
        try:
            while (wait or len(sent) < source.num_actors) and (chunk := source._peek(wait)) is not None:
                self._check(chunk)
                if not self.buffer._admits(True, count := source._usable(chunk), None if needed else 0):
                    break
                details = self._error, source._oldest_version(), fleet.highest
                source._take(chunk)
                sent.append((fleet.send({i: ("receive", part, *details) for i, part in chunk.parts.items()}), count))
                wait, needed = not count, needed and not count
        except StopIteration:
            if not sent:
                raise
        return sum(self._settle(*each) for each in sent)

    def _settle(self, calls: dict[int, object], count: int) -> int:
        """Of `count` rows, those that reached their shards. Others went with their actor, and are no longer counted."""
        arrived = 0
        for shard, call in calls.items():
            with suppress(import_optional("ray", "ray").exceptions.ObjectLostError):
                arrived += self.buffer._fleet.receive({shard: call})[shard]
        if lost := count - arrived:
            self.source.steps, self.source.dropped = self.source.steps - lost, self.source.dropped + lost
            self.buffer._admits(True, -lost, None)
        return arrived

    def next(self) -> TensorDictBase:
        buffer = self.buffer
        try:
            self._forward(needed=False)
        except StopIteration:
            if buffer._limiter is None:
                raise
        while True:
            self._warm = self._warm or len(buffer) >= self._warmup
            allowed = self._warm and buffer._admits(False, self._batch_size, 0)
            if allowed and (leaves := buffer._draw(self._batch_size)) is not None:
                self._waited = 0
                return buffer._delivered(leaves)
            rows = self._forward(needed=True)
            self._waited += rows * (allowed or not self._warm)
            if self._waited > max(2 * buffer.capacity, 10_000):
                self._waited = 0
                raise ValueError(
                    f"no batch can be drawn from {buffer}, whose shards stay at {buffer.sizes()} rows; lower "
                    f"warmup={self._warmup}, give each shard a lane, or choose a unit that fits the episodes"
                )

    def reset(self, initial_state: dict[str, object] | None = None) -> None:
        super().reset(initial_state)
        self._warm, self._layout = False, []
