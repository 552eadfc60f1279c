"""WriteLeRobot: a stage that appends each episode to a LeRobot dataset, beside the loop that takes the steps."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...core.checks import check_bool, check_int
from ...core.files import PathLike, as_path, import_optional
from ...core.pipe import Pipe, State
from ...core.rows import ONE_STEP, Rows, Want
from ...core.settings import KeptSetting, Setting
from ...core.spec import require_stream, spec_of
from ...core.tasks import tasks_of
from ..episode_sorter import CopiedRows
from ..single_pass import BATCH_BYTES
from .recording import Recording, Target
from .step_tasks import Task, call_for_each_row, check_task

_ITEM_BYTES = 4096  # About what Python needs to hold an item, however small.


class _Queue:
    """Does a recording's work in a thread. Python lets that finish what is queued before the process exits.

    It holds no reference to its stage, which can therefore be garbage collected.

    Attributes:
        has_failed: Whether the last attempt to save raised. No other is made until `flush` is called.
    """

    def __init__(self, recording: Recording) -> None:
        self.recording, self.process, self.has_failed = recording, os.getpid(), False
        self._waiting: deque[CopiedRows] = deque()
        self._bytes_put = self._bytes_taken = 0  # Each is written by only one thread.
        self._executor = ThreadPoolExecutor(1, "WriteLeRobot")
        self._thread = self._executor.submit(threading.current_thread).result()
        self._working = threading.Lock()

    @property
    def nbytes(self) -> int:
        return self._bytes_put - self._bytes_taken

    def put(self, rows: CopiedRows) -> None:
        self._waiting.append(rows)
        self._bytes_put += rows.nbytes + _ITEM_BYTES
        self._executor.submit(self._work_on_a_batch)

    def _take_batch(self) -> list[CopiedRows]:
        batch, limit = [], self._bytes_taken + BATCH_BYTES
        while self._waiting and self._bytes_taken < limit:
            batch.append(self._waiting.popleft())
            self._bytes_taken += batch[-1].nbytes + _ITEM_BYTES
        return batch

    def _work_on_a_batch(self) -> None:
        with self._working:
            if batch := self._take_batch():
                self.recording.encode(batch, is_last=False)
                if not self.has_failed:
                    self._save(checks_room=True)

    def _work_on_all(self, is_last: bool, checks_room: bool) -> None:
        with self._working:
            while self._waiting:
                self.recording.encode(self._take_batch(), is_last=False)
            self.recording.encode([], is_last)
            self._save(checks_room)

    def _save(self, checks_room: bool) -> None:
        try:
            self.recording.save()
            if checks_room:
                self.recording.require_room()
        except BaseException:
            self.has_failed = True
            raise
        self.has_failed &= not checks_room

    def flush(self, is_last: bool = False, checks_room: bool = False) -> None:
        """Waits until all episodes that have ended are saved, or raises why they are not."""
        self._executor.submit(self._work_on_all, is_last, checks_room).result()

    def finish_without_the_stage(self) -> None:
        """For the garbage collector, which may run in any thread, and for the exit, when the thread has ended."""
        if self.process != os.getpid():
            return
        if threading.current_thread() is self._thread:
            self._executor.submit(self._work_on_all, is_last=True, checks_room=False)
            return
        with self._working:
            is_needed = self._waiting or self.recording.holds_steps
        if is_needed:
            self._work_on_all(is_last=True, checks_room=False)


class WriteLeRobot(Pipe):
    """Passes steps on, and appends each episode to a LeRobot dataset once it has ended.

    A thread encodes the frames as they come, and writes to the disk. `saved` counts this stage's episodes that would
    survive a kill. If one cannot be saved, or the disk is nearly full, the next item raises before it takes a step.
    The episodes then stay in memory, and each later item or `flush` tries again.

    Args:
        path: The dataset's folder. A dataset that is there is appended to.
        fps: The number of steps a second. The default is the `rate` of the stepper upstream.
        task: As for `write_lerobot`. It may be assigned between steps.
        metadata: As for `write_lerobot`.
        video: How a new dataset stores images. True is lossless H.264, and False PNG. "h264" and "av1" are lossy.
        robot_type: The name of the robot.
        partial: Whether to keep episodes that lack their start or their end, such as the one that `close` cuts short.
        max_queued_bytes: While more than this waits to be encoded, the next step waits too.
    """

    _fb_shown = ("saved",)
    _fb_repeats = False  # A second pass would write the same episodes again.

    path = Setting(as_path, fixed=True, shown=True)
    fps = KeptSetting(lambda self: self._target.info["fps"])
    task = Setting(check_task)
    video = Setting(fixed=True)
    partial = Setting(check_bool, fixed=True)
    max_queued_bytes = Setting(check_int)

    def __init__(
        self,
        source: Iterable[Any],
        path: PathLike,
        fps: float | None = None,
        task: Task | None = None,
        *,
        metadata: Mapping[str, Any] | None = None,
        video: bool | str = True,
        robot_type: str | None = None,
        partial: bool = True,
        max_queued_bytes: int = 512 << 20,
    ) -> None:
        super().__init__(source)
        import_optional("pyarrow.parquet", "lerobot")
        require_stream("WriteLeRobot", spec_of(self.source), remedy_if_merged="write the steps before the StepMerger")
        self.path, self.task, self.video = path, task, video
        self.partial, self.max_queued_bytes = partial, max_queued_bytes
        self._target = Target(self.path, self.source, fps, metadata, robot_type, video)
        self._queue: _Queue | None = None
        self._held: Rows | None = None  # Rows stay here until `task` returns, in case that raises.

    @property
    def saved(self) -> int:
        """The number of episodes that this stage has put on the disk."""
        return 0 if self._queue is None else self._queue.recording.saved

    def pull(self, want: Want = ONE_STEP) -> Rows:
        queue = self._own_queue() or self._start_queue()
        while queue.nbytes > self.max_queued_bytes:
            time.sleep(0.001)
        if queue.has_failed:
            queue.flush(checks_room=True)
        if self._held is None:
            try:
                self._held = self.source.pull(Want(want.rows, until_episode_end=True))
            except StopIteration:
                queue.flush(is_last=True)
                raise
        rows, task = self._held, self.task
        tasks = call_for_each_row(task, rows.to_tensordict()) if callable(task) else task
        self._held = None
        if rows.count:
            texts = tasks_of(self.source) if task is None else {}
            queue.put(queue.recording.read(rows.leaves(), rows.count, tasks, texts))
        return rows

    def flush(self) -> None:
        """Waits until each episode that has ended is saved, or raises why it is not."""
        if queue := self._own_queue():
            queue.flush(is_last=self._fb_closed)

    def _own_queue(self) -> _Queue | None:
        """A fork leaves its parent's episodes to the parent."""
        return self._queue if self._queue is not None and self._queue.process == os.getpid() else None

    def _start_queue(self) -> _Queue:
        self._queue = _Queue(Recording("WriteLeRobot", self._target, self.partial))
        weakref.finalize(self, self._queue.finish_without_the_stage)
        return self._queue

    def get_state(self) -> State:
        """It waits as `flush` does, so that no checkpoint is ahead of the dataset."""
        self.flush()
        return super().get_state() | {"held": None if self._held is None else self._held.to_tensordict()}

    def reset(self, initial_state: State | None = None) -> None:
        if queue := self._own_queue():
            queue.flush(is_last=True)
        super().reset(initial_state)
        held = initial_state["held"] if initial_state else None
        self._held = None if held is None else Rows.of(held)

    def close(self) -> None:
        """Closes the source, and saves what is left. If that raises, `flush` tries again."""
        try:
            super().close()
        finally:
            self.flush()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_queue": None}
