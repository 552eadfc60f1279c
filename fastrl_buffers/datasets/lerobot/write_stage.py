"""WriteLeRobot: a stage that appends each episode to a LeRobot dataset, beside the loop that takes the steps."""

import time
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from ...core.checks import check_bool, check_int
from ...core.files import PathLike, as_path, import_optional
from ...core.graph import graph_of
from ...core.pipe import Pipe, State
from ...core.rows import ONE_STEP, Rows, Want
from ...core.settings import KeptSetting, Setting
from ...core.spec import require_stream, spec_of
from ...core.tasks import tasks_of
from ..base_reader import Dataset
from .follower import LeRobotFollower
from .recording import Recording, import_libraries
from .recording_thread import RecordingThread
from .step_tasks import Task, check_task
from .target import Target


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
        import_libraries()
        require_stream("WriteLeRobot", spec_of(self.source), remedy_if_merged="write the steps before the StepMerger")
        self.path, self.task, self.video = path, task, video
        self.partial, self.max_queued_bytes = partial, max_queued_bytes
        self._target = Target(self.path, self.source, fps, metadata, robot_type, video)
        self._recording: Recording | None = None
        self._thread: RecordingThread | None = None
        self._when_dropped: weakref.finalize | None = None
        self._saved_earlier = 0  # By the recordings before this one. Each end of the stream ends one.
        self._held: Rows | None = None  # Rows stay here until they are queued, in case something raises before.

    @property
    def saved(self) -> int:
        """The number of episodes that this stage has put on the disk."""
        return self._saved_earlier + (0 if self._recording is None else self._recording.saved)

    def pull(self, want: Want = ONE_STEP) -> Rows:
        thread, recording = self._thread, self._recording
        if thread is None or recording is None or not thread.is_running:
            thread, recording = self._start_recording()
        while thread.queued_bytes > self.max_queued_bytes:
            time.sleep(0.001)
        if thread.has_failed:
            thread.flush()
        if recording.is_short_of_room:
            recording.require_room()
        if self._held is None:
            try:
                self._held = self.source.pull(Want(want.rows, until_episode_end=True))
            except StopIteration:
                thread.finish()
                raise
        rows, texts = self._held, tasks_of(self.source) if self.task is None else {}
        copy = recording.read(rows.leaves(), rows.count, self.task, texts) if rows.count else None
        self._held = None
        if copy is not None:
            thread.put(copy)
        return rows

    def _start_recording(self) -> tuple[RecordingThread, Recording]:
        self._saved_earlier, self._recording = self.saved, Recording("WriteLeRobot", self._target, self.partial)
        self._thread = RecordingThread(self._recording)
        if self._when_dropped is not None:
            self._when_dropped.detach()
        self._when_dropped = weakref.finalize(self, self._thread.finish)
        self._when_dropped.atexit = False
        return self._thread, self._recording

    def flush(self) -> None:
        """Waits until each episode that has ended is saved, or raises why it is not."""
        if self._thread is not None:
            self._thread.flush(is_last=self._fb_closed)

    def _fb_unsaved(self) -> str | None:
        if not any(isinstance(node, Dataset | LeRobotFollower) for node in graph_of(self)):
            return None
        return "which of a reader's rows a WriteLeRobot has written; copy those with write_lerobot(..., append=True)"

    def get_state(self) -> State:
        """It waits as `flush` does, so that the episodes that ended before a checkpoint are on the disk."""
        self.flush()
        return super().get_state() | {"held": None if self._held is None else self._held.to_tensordict()}

    def reset(self, initial_state: State | None = None) -> None:
        if self._thread is not None:
            self._thread.finish()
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
        return vars(self) | {"_thread": None, "_recording": None, "_when_dropped": None}
