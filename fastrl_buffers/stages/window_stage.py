"""`Windows`, the base of the stages that turn windows of consecutive steps into items.

With n=3 and stride 1, an episode of five steps gives these sliding windows. Each is finished by its last step:

    step        0   1   2   3   4 (terminated)
    window 0    0   1   2
    window 1        1   2   3
    window 2            2   3   4
    window 3                3   4
    window 4                    4

A break or the end of the stream cuts windows short, as the episode's end does here.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ..core.checks import check_int
from ..core.devices import send
from ..core.layout import Layout, checked_rows
from ..core.leaves import Field, Key
from ..core.pipe import State
from ..core.rows import ONE_STEP, Rows, Want
from ..core.spec import ENV_REWARD, REWARDS
from ..core.steps import MERGED, OrderedPipe, StepReader, comes_from_last_step, marks_of
from ..kernels.returns import n_step, sum_windows
from ..kernels.windows import (
    ACROSS_EPISODES,
    AGE,
    FIRST,
    NEWEST,
    SLIDING,
    SPAN,
    all_rows,
    count_rounds,
    cut_short,
    cut_windows,
    longest_span,
)
from ..storage.pending_steps import StepLog
from .discounted import Discounting

MAX_WINDOW = 1_000_000
_LOG_BYTES = 1 << 18  # Small enough to stay in cache, large enough that a new log is rarely needed.
_FEW_ROWS = 64  # A log of wide rows may be larger, until it holds this many.
_RAGGED_ROWS = 256  # Of a log whose rows vary in size.
_NO_WINDOWS = np.empty((0, 2), np.int64)
_NONE_GROWING = np.empty((0, 3), np.int64)


class OpenWindows:
    """The steps that a stage holds, and their windows. `kernels.windows.cut_windows` describes the arrays.

    At first no row of the `log` is in a window. Their `ages` default to their step ids.

    Attributes:
        log: Copies of the steps, in order of arrival.
        order: For each row of the log, its age and the next row of its window.
        first_unassigned: The first row of the log that has not been added to windows yet.
        growing: The windows that more steps may extend.
        finished: The windows that are finished, but have not been emitted yet.
        spare_steps: How many more steps each lane is sure to take without finishing a window, or else less than 0.
    """

    def __init__(self, log: StepLog | None = None, ages: np.ndarray | None = None) -> None:
        self.log = log
        self.order = np.zeros((0 if log is None else log.table.capacity, 2), np.int64)
        if log is not None:
            self.order[: log.count, AGE] = log.marks["step_id"][: log.count] if ages is None else ages
        self.first_unassigned, self.growing, self.finished = 0, _NONE_GROWING, _NO_WINDOWS
        self.spare_steps = -1

    def has_unassigned_rows(self) -> bool:
        return self.log is not None and self.first_unassigned < self.log.count

    def suits_kernel(self) -> bool:
        """Whether `merge_steps` can go on from here."""
        log = self.log
        return log is None or (log.is_packed and self.first_unassigned == log.count)

    def waiting_rows(self) -> np.ndarray:
        """Returns the rows of the log that windows still need, in order of arrival."""
        if self.log is None:
            return np.empty(0, np.int64)
        windows = np.concatenate([self.finished, self.growing[:, [FIRST, SPAN]]])
        is_waiting = np.zeros(self.log.count, np.bool_)
        is_waiting[all_rows(self.order, windows)] = is_waiting[self.first_unassigned :] = True
        return is_waiting.nonzero()[0]

    def waiting(self) -> tuple[dict[Key, torch.Tensor], np.ndarray]:
        """Returns copies of those rows, and their ages."""
        rows = self.waiting_rows()
        return {} if self.log is None else self.log.table.read(rows), self.order[rows, AGE]

    def with_room_for(self, rows: Rows) -> "OpenWindows":
        """Returns windows with a new log, which has only the steps that still wait, and room for these `rows`."""
        waiting = self.waiting_rows()
        fitting = _RAGGED_ROWS if rows.layout.ragged_keys else _LOG_BYTES // rows.layout.width
        capacity = max(4 * (len(waiting) + rows.count), fitting, min(_FEW_ROWS, 16 * fitting))
        log = StepLog(rows.layout, capacity) if self.log is None else self.log.with_rows(waiting, rows.layout, capacity)
        return OpenWindows(log, self.order[waiting, AGE])


class Windows(OrderedPipe):
    """Holds steps until their windows are finished. A subclass writes `_merged`, which makes an item of those."""

    _window_kind = SLIDING
    _stops_before_dead_ends = False
    _fb_last_joiner: "Joiner | None" = None

    def __init__(self, source: Iterable[Any], **reader_options: Any) -> None:
        super().__init__(source)
        self._reader = StepReader(self._fb_name, self.source, **reader_options)
        self._fb_open = OpenWindows()

    # What a subclass defines.

    _fb_name: str  # For error messages.

    def _length_and_stride(self) -> tuple[int, int]:
        """Returns the most steps in a window, and the steps from the start of one to the start of the next."""
        raise NotImplementedError

    def _merged(self, log: StepLog, order: np.ndarray, windows: np.ndarray) -> Rows | None:
        """Returns the item for some finished windows, or None to skip them."""
        raise NotImplementedError

    def _steps_wanted(self, want: Want) -> Want:
        """Returns how many steps it can take without reading ahead of a caller that has this `want`."""
        return ONE_STEP

    def _windows_per_item(self) -> int | None:
        """Returns the number of windows in an item, or None for all that are finished."""
        return None

    def _ages_of(self, steps: Rows) -> np.ndarray | None:
        """Returns the number of steps since each row's episode began, or None if the stage does without that."""
        return self._reader.ages(marks_of(steps))

    # Making the next item.

    def pull(self, want: Want = ONE_STEP) -> Rows:
        needed = self._windows_per_item() or 1
        while True:
            held = self._fb_open
            if (held.spare_steps >= 0 or not held.has_unassigned_rows()) and len(held.finished) < needed:
                try:
                    steps = self._reader.pull(self.source, self._steps_wanted(want))
                except StopIteration as end:
                    return self._fb_emit_last(end)
                self._fb_append(steps)
                if self._fb_open.spare_steps >= 0:  # To add many steps to their windows at once is quicker.
                    continue
            item = self._fb_emit(stream_ended=False)
            if item is not None:
                return item

    def _fb_append(self, steps: Rows) -> None:
        held = self._fb_open
        if held.log is None or not held.log.fits(steps):
            held = self._fb_open = held.with_room_for(steps)
        assert held.log is not None
        if (ages := self._ages_of(steps)) is not None:
            held.order[held.log.count : held.log.count + steps.count, AGE] = ages
        spare_steps, held.spare_steps = held.spare_steps, -1
        held.log.append(steps)
        if spare_steps > 0:
            held.spare_steps = spare_steps - count_rounds(held.log.marks, held.log.count - steps.count, held.log.count)

    def _fb_emit_last(self, end: StopIteration) -> Rows:
        """Returns an item of the windows that the stream's `end` has finished, or raises that end if there is none."""
        while len(self._fb_open.growing) or len(self._fb_open.finished) or self._fb_open.has_unassigned_rows():
            item = self._fb_emit(stream_ended=not self._fb_open.has_unassigned_rows())
            if item is not None:
                return item
        raise end

    def _fb_emit(self, stream_ended: bool) -> Rows | None:
        """Adds the log's new rows to their windows, and returns an item if enough windows are finished."""
        held = self._fb_open
        log = held.log
        assert log is not None
        length, stride = self._length_and_stride()
        rule = length, stride, self._window_kind
        missing = log.final_obs_missing if self._stops_before_dead_ends else log.final_obs_missing[:, :0]
        finished, growing = cut_windows(
            log.marks, missing, held.order, held.growing, held.first_unassigned, log.count, rule
        )
        if stream_ended:  # No row was new, so none has finished a window. The end finishes all that were growing.
            finished, growing = cut_short(held.order, growing[growing[:, NEWEST].argsort()], stride), _NONE_GROWING
            if self._window_kind == SLIDING:
                finished = finished[finished[:, FIRST].argsort()]
        if len(held.finished):
            finished = np.concatenate([held.finished, finished])

        item, count = None, self._windows_per_item() or len(finished)
        if len(finished) and (stream_ended or len(finished) >= count):
            item, finished = self._merged(log, held.order, finished[:count]), finished[count:]
        # The state moves on only here, and in one statement, so that a failed merge or a Ctrl-C cannot tear it.
        held.finished, held.growing, held.first_unassigned = finished, growing, log.count
        if self._window_kind == ACROSS_EPISODES:
            held.spare_steps = length - 1 - longest_span(growing)
        return item

    def _fb_joiner(self, log: StepLog) -> "Joiner":
        joiner = self._fb_last_joiner
        if joiner is None or joiner.steps is not log.layout:
            joiner = self._fb_last_joiner = Joiner(log.layout)
        return joiner

    def _fb_checked(self, leaves: dict[Key, torch.Tensor], size: tuple[int, ...]) -> Rows:
        """Returns the leaves of an item that a subclass has made as Rows."""
        rows = checked_rows(leaves, size[0], size[1:], self._fb_tally.layout)
        self._fb_tally.layout = rows.layout
        return rows

    # Saving and restoring.

    def _fb_cut_again(self, *new_setting: object) -> None:
        """Takes the waiting rows out of their windows, since the windows' length is about to change."""
        rows, ages = self._fb_open.waiting()
        self._fb_open = OpenWindows(StepLog.of(rows), ages)

    def get_state(self) -> State:
        rows, ages = self._fb_open.waiting()
        return super().get_state() | {"waiting": rows, "ages": ages}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        if initial_state:
            self._fb_open = OpenWindows(StepLog.of(initial_state["waiting"]), initial_state.get("ages"))
        else:
            self._fb_open = OpenWindows()


def check_window(name: str, steps: int) -> int:
    if check_int(name, steps) > MAX_WINDOW:
        raise ValueError(
            f"{name} must be at most {MAX_WINDOW:,}, not {steps}; for whole episodes, pass their longest length"
        )
    return check_int(name, steps)


def n_step_columns(
    log: StepLog, order: np.ndarray, windows: np.ndarray, discounting: Discounting
) -> tuple[np.ndarray, dict[Key, np.ndarray]]:
    """Returns the windows' first and last steps `[2, windows]`, and their rewards, `span` and `discount`."""
    reward, discount = (np.empty((len(windows), *log.signals), np.float32) for _ in range(2))
    span = np.empty(len(windows), np.int64)
    ends = n_step(log.marks, log.rewards, order, windows, *discounting, reward, span, discount)
    columns: dict[Key, np.ndarray] = {}
    if ENV_REWARD in log.layout.fields:
        columns[ENV_REWARD] = np.empty((len(windows), *log.layout.fields[ENV_REWARD].shape), np.float32)
        sum_windows(log.env_rewards, order, windows, discounting[0], columns[ENV_REWARD].ravel())
    return ends, columns | {"reward": reward, "span": span, "discount": discount}


class Joiner:
    """Joins windows of steps that have the layout `steps`. See `comes_from_last_step`."""

    def __init__(self, steps: Layout) -> None:
        self.steps = steps
        self._from_first = steps.select(
            key for key in steps.keys if not comes_from_last_step(key) and key not in REWARDS
        )
        self._from_last = steps.select(filter(comes_from_last_step, steps.keys))
        computed: dict[Key, Field] = {key: steps.fields[key] for key in (ENV_REWARD, "reward") if key in steps.fields}
        computed |= {"span": MERGED["span"], "discount": steps.fields["reward"]}
        self.merged = Layout(self._from_first.fields | self._from_last.fields | computed)  # Of n-step rows.

        # Where each key of a merged row lies in the first step or in the last, as `memory.gather_ends` takes it.
        self.end_columns = np.zeros((2, len(self.merged.keys), 2), np.int64)
        for end, part in enumerate((self._from_first, self._from_last)):
            self.end_columns[end, [self.merged.keys.index(key) for key in part.keys]] = part.columns

    def join(self, log: StepLog, ends: np.ndarray, computed: dict[Key, np.ndarray]) -> dict[Key, torch.Tensor]:
        """Returns a row for each pair of `ends`, as leaves. The `computed` columns include the rewards."""
        leaves = log.table.read(ends[0], self._from_first) | log.table.read(ends[1], self._from_last)
        device = log.layout.device_or_none
        for key, column in computed.items():
            leaves[key] = torch.from_numpy(column) if device is None else send(column, device)
        return leaves
