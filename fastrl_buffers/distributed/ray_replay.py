"""RayReplay: the stage that samples a ShardedBuffer while actors write their rows straight to its shards."""

from contextlib import suppress
from types import MethodType
from typing import Any

from tensordict import TensorDictBase

from ..core.checks import check_int, check_keys
from ..core.files import import_optional
from ..core.layout import Layout
from ..core.pipe import Pipe, State, derived
from ..core.settings import Setting
from ..core.spec import Spec, require_unscaled
from ..replay.protocol import check_warmup
from ..stages.store import sample_spec
from .collector import Chunk
from .ray_stepper import RayStepper
from .sharded_buffer import ShardedBuffer, row_of_zeros

_ShardCalls = dict[int, Any]  # By shard, a Ray reference to the result of a call that is under way.


class RayReplay(Pipe):
    """Yields samples of a ShardedBuffer, while a RayStepper's actors send their rows straight to its shards.

    Only references to the rows pass through this process. Before each batch, it forwards the chunks that are ready,
    up to one per actor. It does not wait for chunks that are not ready, unless the buffer's limiter requires more
    rows. The stream ends when the source does, after the samples that a limiter still allows.

    Args:
        warmup: Sampling begins once the buffer has held this many rows.
        error: The key of the rows whose values set their first priorities, such as a TD error.
    """

    source: RayStepper

    def __init__(
        self, source: RayStepper, buffer: ShardedBuffer, batch_size: int, *, warmup: int = 0, error: str | None = None
    ) -> None:
        if not isinstance(source, RayStepper):
            raise TypeError(f"source must be a RayStepper, not {type(source).__name__}; put other stages in make_pipe")
        if not isinstance(buffer, ShardedBuffer):
            raise TypeError(f"buffer must be a ShardedBuffer, not {type(buffer).__name__}; or use an ExperienceReplay")
        super().__init__(source)
        self.buffer = buffer
        self.batch_size = batch_size
        self.warmup = check_warmup(warmup, buffer)
        self.error = None if error is None else check_keys("error", [error])[0]
        _refuse_overrides(source, RayStepper, "pull", "next")
        _refuse_overrides(buffer, ShardedBuffer, "add", "sample")
        actors = source._fb_actors
        if actors.num_shards:
            raise ValueError("source already feeds a RayReplay; build a new RayStepper (was a cell run twice?)")
        actors.num_shards = buffer.num_shards
        actors.frames = buffer._fb_frames
        actors.drop_orders()  # The chunks in flight are not split among the shards.
        self._checked_layout: list[Any] = []  # The last chunk layout that was found to fit the buffer.
        self._warmed_up = False
        self._rows_without_batch = 0  # Rows added while no batch could be drawn, other than for the limiter.

    buffer = Setting(fixed=True, shown=True)
    batch_size = Setting(check_int, shown=True, saved=True)
    warmup = Setting(fixed=True, saved=True)
    error = Setting(fixed=True)

    @derived
    def spec(self) -> Spec:
        return sample_spec(self.buffer)

    def next(self) -> TensorDictBase:
        buffer = self.buffer
        try:
            self._fb_forward_chunks(needed=False)
        except StopIteration:
            if buffer.limiter is None:
                raise
        while True:
            self._warmed_up = self._warmed_up or len(buffer) >= self.warmup
            allowed = self._warmed_up and buffer._fb_count(False, self.batch_size, 0)
            if allowed and (leaves := buffer._fb_draw(self.batch_size)) is not None:
                self._rows_without_batch = 0
                return buffer._fb_to_batch(leaves)
            rows = self._fb_forward_chunks(needed=True)
            if allowed or not self._warmed_up:
                self._rows_without_batch += rows
            if self._rows_without_batch > max(2 * buffer.capacity, 10_000):
                self._rows_without_batch = 0
                raise ValueError(
                    f"no batch can be drawn from {buffer}, whose shards stay at {buffer.sizes()} rows; lower "
                    f"warmup={self.warmup}, give each shard a lane, or choose a unit that fits the episodes"
                )

    def _fb_forward_chunks(self, needed: bool) -> int:
        """Sends the chunks that are ready to the shards, as far as the limiter allows. Returns the rows that arrived.

        If a chunk is `needed`, it waits for one, and sends that one without asking the limiter. After a chunk whose
        rows are all too stale it waits for the next, or a fast learner would never get another row.
        """
        source = self.source
        pool = self.buffer._fb_pool
        wait = needed
        sent: list[tuple[_ShardCalls, int]] = []
        try:
            while wait or len(sent) < source.num_actors:
                chunk = source._fb_peek(wait)
                if chunk is None:
                    break
                if not self._accept(chunk):
                    continue
                count = chunk.count_fresh(source._fb_oldest_version())
                if not self.buffer._fb_count(True, count, None if needed else 0):
                    break
                details = self.error, source._fb_oldest_version(), pool.highest_priority
                source._fb_take(chunk)
                sent.append((pool.send({i: ("add_chunk", part, *details) for i, part in chunk.parts.items()}), count))
                wait = count == 0
                needed = needed and count == 0
        except StopIteration:
            if not sent:
                raise
        return sum(self._await_shards(calls, count) for calls, count in sent)

    def _accept(self, chunk: Chunk) -> bool:
        """Tells the buffer of the chunk's stream, and raises unless its rows fit and have the `error` key.

        If the buffer renumbers the tasks, it returns False, and the actors make their chunks again with those numbers.
        """
        if chunk.graph_info is None and chunk.layout in ([], self._checked_layout):
            return True
        require_unscaled("RayReplay", self.source.spec)
        task_changes, actors = self.buffer.accept(self.source.spec), self.source._fb_actors
        if task_changes != actors.task_changes:
            actors.task_changes = task_changes
            actors.drop_orders()
            return False
        if chunk.layout:
            layout = Layout.from_json(chunk.layout)
            if self.error is not None and self.error not in layout.fields:
                raise ValueError(f"error={self.error!r} is not a key of the rows, which have {list(layout.keys)}")
            if self.error in layout.ragged_keys:
                raise TypeError(f"error={self.error!r} is {layout.fields[self.error]}; name a key of one number a row")
            self.buffer._fb_fix_layout(lambda: layout).check(row_of_zeros(layout), 1)
            self._checked_layout = chunk.layout
        return True

    def _await_shards(self, calls: _ShardCalls, count: int) -> int:
        """Waits until the shards have added a chunk of `count` rows, and returns how many of the rows arrived.

        Rows are lost if their actor dies before a shard has fetched them. They then count as dropped.
        """
        arrived = 0
        for shard, call in calls.items():
            with suppress(import_optional("ray", "ray").exceptions.ObjectLostError):
                arrived += self.buffer._fb_pool.receive({shard: call})[shard]
        lost = count - arrived
        if lost:
            self.source.steps -= lost
            self.source.dropped += lost
            self.buffer._fb_count(True, -lost, None)
        return arrived

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._warmed_up = False
        self._checked_layout = []


def _refuse_overrides(owner: object, base: type, *methods: str) -> None:
    for method in reversed(methods):
        if getattr(owner, method) != MethodType(getattr(base, method), owner):
            raise TypeError(
                f"RayReplay would not call {type(owner).__name__}.{method}, since rows go from the actors straight "
                "to the shards; use an ExperienceReplay, or do that work in a stage"
            )
