"""RecordingThread: does a Recording's work beside the loop that takes the steps."""

import os
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from ...core.private_apis import finalizer
from ..episode_sorter import CopiedRows
from ..single_pass import BATCH_BYTES
from .recording import Recording

_ITEM_BYTES = 4096  # About what Python needs to hold an item, however small.


class _Request(NamedTuple):
    """Asks the thread to save now, also if that has failed before."""

    is_last: bool  # Whether the episodes that are under way end here, and the thread with them.
    answer: SimpleQueue[BaseException | None]


class RecordingThread:
    """Only its thread encodes and saves, so Ctrl-C stops neither halfway. A signal handler may call any method.

    It finishes before the process exits. It holds no reference to its stage, which can therefore be garbage collected.

    Attributes:
        has_failed: Whether the last attempt to save raised. It makes no other until it is asked to.
    """

    def __init__(self, recording: Recording) -> None:
        self.has_failed = self._has_stopped = False
        self._recording, self._process = recording, os.getpid()
        self._jobs: SimpleQueue[CopiedRows | _Request] = SimpleQueue()
        self._bytes_put = self._bytes_taken = 0  # Each is written by only one thread.
        self._thread = threading.Thread(target=self._run, name="WriteLeRobot", daemon=True)
        self._finish_at_exit = finalizer(None, self.finish)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        """It is not in a fork, which leaves its parent's episodes to the parent."""
        return self._process == os.getpid() and not self._has_stopped

    @property
    def queued_bytes(self) -> int:
        return self._bytes_put - self._bytes_taken

    def put(self, rows: CopiedRows) -> None:
        self._jobs.put(rows)
        self._bytes_put += rows.nbytes + _ITEM_BYTES

    def flush(self, is_last: bool = False) -> None:
        """Waits until all episodes that have ended are saved, or raises why they are not."""
        if not self.is_running:
            return
        self._jobs.put(request := _Request(is_last, SimpleQueue()))
        if threading.current_thread() is self._thread:  # The garbage collector may run there.
            return
        while self._thread.is_alive() or not request.answer.empty():  # An earlier request may end the thread.
            with suppress(Empty):
                if (error := request.answer.get(timeout=0.1)) is not None:
                    raise error
                break

    def finish(self) -> None:
        self.flush(is_last=True)

    def _run(self) -> None:
        while not self._has_stopped:
            batch, request = self._take_batch()
            is_last = request is not None and request.is_last
            self._recording.encode(batch, is_last)
            error = self._save() if request or not self.has_failed else None
            self._has_stopped = is_last and not self._recording.holds_steps
            if request:
                request.answer.put(error)
        self._finish_at_exit()  # It has nothing left to do, and the call lets go of this object.

    def _take_batch(self) -> tuple[list[CopiedRows], _Request | None]:
        """Waits for a job, and returns the rows that are queued, up to a batch or a request."""
        batch, limit = list[CopiedRows](), self._bytes_taken + BATCH_BYTES
        while not batch or (self._bytes_taken < limit and not self._jobs.empty()):
            job = self._jobs.get()
            if isinstance(job, _Request):
                return batch, job
            batch.append(job)
            self._bytes_taken += job.nbytes + _ITEM_BYTES
        return batch, None

    def _save(self) -> BaseException | None:
        try:
            self._recording.save()
        except BaseException as error:
            self.has_failed = True
            return error
        self.has_failed = False
        return None
