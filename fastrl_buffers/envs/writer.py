"""RowWriter: joins what a backend has read of a step with the observations before it, which makes the step's rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.dtypes import NUMPY_DTYPES
from ..core.layout import Layout, checked_rows
from ..core.leaves import Key, as_array, as_tensors, take_rows
from ..core.outbox import Outbox
from ..core.ragged import Ragged
from ..core.steps import FLAGS, IDS, MARKS, marks_first, next_key
from ..core.whole_steps import note_whole_step
from ..kernels.objects import Plan, Wanted
from ..kernels.stepping import DECLINED, write_step
from .lanes import Lanes, LaneTracker, TensorTracker
from .row_schema import Extras
from .spaces import cast

REWARD_DTYPE = np.dtype(np.float32)
FLAG_DTYPE = np.dtype(np.bool_)


@dataclass(slots=True)
class StepColumns:
    """One step of some lanes, as a backend has read it. Each array has a row for each of the `lanes`.

    They may be overwritten by the backend's next step. `action` and `info` have the rows' dtypes, and the `extras` are
    copies. A tensor env's columns are tensors on its device, and all of them are copies.
    """

    lanes: Lanes
    action: list[Any]
    extras: Extras
    next_obs: list[Any]
    reward: Any
    terminated: Any
    truncated: Any
    info: list[Any]
    began: Any = None  # The lanes in which the env began an episode during the step, as `LaneTracker.begin` takes them.
    obs_after: list[Any] | None = None  # What the lanes act on next, if that is not `next_obs`, as after such a reset.

    def has_flag(self) -> bool:
        """Whether an episode ended."""
        return bool(np.count_nonzero(self.terminated) or np.count_nonzero(self.truncated))


class RowWriter:
    """Makes the rows of each step, and moves the tracker's lanes on."""

    def __init__(self, tracker: LaneTracker) -> None:
        self._last_numbers: list[np.ndarray] = []  # What the kernel takes for a last observation that has objects.
        self._tracker = tracker
        self._schema = tracker.schema
        self._fits_numpy = not (self._schema.device or self._schema.is_bfloat16 or self._schema.kinds)
        obs_keys, action_keys = self._schema.all_obs_keys, (leaf.key for leaf in self._schema.actions.leaves)
        self._value_keys = [
            *obs_keys,
            *map(next_key, obs_keys),
            *FLAGS,
            "reward",
            *action_keys,
            *self._schema.info_defaults,
        ]
        self._all_lanes = np.arange(self._schema.num_lanes)
        self._kept = np.empty(self._schema.num_lanes, np.int64)  # Room for a result of `write_step`.
        # These follow the dtypes of the steps, their extras and the shape of their reward, which may all change.
        self._layout = Layout({})  # As numpy holds the rows.
        self._plan = Plan([], {})
        self._further_keys: list[Key] = []
        self._places = np.empty(0, np.int64)  # Of the plan's values, and then of the ids, among the layout's keys.
        self._tensor_layout: Layout | None = None  # Of the last rows that were made in torch.
        self._takes_more = True  # Whether a step needs more than its own columns, or than numpy, or has no plan yet.

    def write(self, step: StepColumns, outbox: Outbox) -> int:
        """Puts the step's rows into the outbox, and returns their count. A lane that is waiting gets no row."""
        tracker, lanes = self._tracker, step.lanes
        obs = tracker.last_obs if lanes is None else [leaf.take(lanes, 0) for leaf in tracker.last_obs]
        values = [*obs, *step.next_obs, step.terminated, step.truncated, step.reward, *step.action, *step.info]
        if self._takes_more or [*step.extras] != self._further_keys:
            return self._write_with_more(values, step, outbox)
        count = self._write([*values, *step.extras.values()] if step.extras else values, step, outbox)
        return self._write_with_more(values, step, outbox) if count == DECLINED else count

    def _write(self, values: list[Any], step: StepColumns, outbox: Outbox) -> int:
        """Writes values that may fit the plan into the outbox's columns, and moves their lanes on."""
        tracker, lanes = self._tracker, self._all_lanes if step.lanes is None else step.lanes
        if outbox.layout is not self._layout or outbox.stop + len(lanes) > outbox.capacity:
            outbox.make_room(self._layout, len(lanes))
        count = write_step(
            self._plan.table,
            id(values),
            id(outbox.columns),
            self._places,
            outbox.stop,
            id(self._last_numbers or tracker.last_obs),
            tracker.ids,
            tracker.waiting,
            lanes,
            self._kept,
        )
        if count != DECLINED:
            if step.obs_after is not None:
                tracker.continue_from(step.lanes, step.obs_after)
            if step.began is not None:
                tracker.begin(step.began)
            outbox.stop += count
        return count

    def _write_with_more(self, values: list[Any], step: StepColumns, outbox: Outbox) -> int:
        """Adds any further columns to the values, and converts those that the kernel declines."""
        if self._schema.extra_obs:
            self._tracker.check_extra_obs(step.next_obs)
        further, in_numpy = self._further_columns(step)  # Rows stay in numpy if it can hold them, which is quicker.
        values += further.values()
        target = outbox if in_numpy else Outbox(least_bytes=0)
        is_planned = bool(self._plan.wanted) and [*further] == self._further_keys
        count = self._write(values, step, target) if is_planned else DECLINED
        if count == DECLINED:
            count = self._write(self._conformed(values, further), step, target)
            assert count != DECLINED
        return count if in_numpy else self._put_with_extras(target.columns, self._kept[:count], step.extras, outbox)

    def _further_columns(self, step: StepColumns) -> tuple[dict[Key, np.ndarray], bool]:
        """Returns the arrays that follow the ids, and whether the extras are among them, as numpy can hold them."""
        lanes, extras, in_numpy = step.lanes, step.extras, self._fits_numpy
        types = {*map(type, extras.values())}
        in_numpy = in_numpy and Ragged not in types
        if in_numpy and Tensor in types:
            in_numpy = all(tensor.dtype in NUMPY_DTYPES for tensor in as_tensors(extras).values())
            if in_numpy:
                extras = {key: as_array(key, extra) for key, extra in extras.items()}
        further = extras if in_numpy else {}
        if labels := self._schema.lane_labels:
            further = {key: column if lanes is None else column.take(lanes) for key, column in labels.items()} | further
        return further, in_numpy

    def _conformed(self, values: list[Any], further: dict[Key, np.ndarray]) -> list[np.ndarray]:
        """Plans for steps like this one, if it has not yet. Returns the values in a form that the kernel takes."""
        schema, last_obs = self._schema, self._last_numbers or self._tracker.last_obs
        keys = [*self._value_keys, *further]
        dtypes = [*(leaf.dtype for leaf in last_obs * 2), FLAG_DTYPE, FLAG_DTYPE, REWARD_DTYPE]
        dtypes += (value.dtype for value in values[len(dtypes) :])
        values = [*map(cast, keys, values, dtypes)]
        rounded = len(values) - len(further)  # An extra keeps its dtype.
        wanted = [Wanted((i,), value.dtype, value.shape[1:], i < rounded) for i, value in enumerate(values)]
        if wanted != self._plan.wanted or [*further] != self._further_keys:
            fields = MARKS.fields | Layout.of(dict(zip(keys, values))).fields
            layout = marks_first(
                Layout({key: fields[key] for key in (*schema.row_keys, *further)})
            )  # As stages keep it.
            places = np.array([layout.positions[key] for key in (*keys, *IDS)])
            takes_more = bool(schema.lane_labels or schema.extra_obs) or not self._fits_numpy
            planned = layout, Plan.of_all(wanted), [*further], places, takes_more
            self._layout, self._plan, self._further_keys, self._places, self._takes_more = planned
        return values

    def _put_with_extras(self, columns: list[np.ndarray], kept: np.ndarray, extras: Extras, outbox: Outbox) -> int:
        """Finishes in torch the rows that numpy cannot hold. `kept` has their places among the step's lanes."""
        tensors = as_tensors(extras)
        if len(kept) < len(columns[0]):
            columns = [column[: len(kept)] for column in columns]
            tensors = {key: take_rows(leaf, torch.from_numpy(kept.copy())) for key, leaf in tensors.items()}
        return self._put(self._schema.to_tensors(self._layout.keys, columns) | tensors, outbox)

    def _put(self, leaves: dict[Key, Tensor], outbox: Outbox) -> int:
        """Puts one step's rows into the outbox, on the rows' device, and returns their count."""
        if self._schema.device is not None:
            leaves = {key: leaf.to(self._schema.device) for key, leaf in leaves.items()}
        rows = checked_rows(leaves, len(leaves["reward"]), (), self._tensor_layout)
        self._tensor_layout = rows.layout
        outbox.put(rows)
        return rows.count


class _RaggedWriter(RowWriter):
    """Has the kernel write each entry's place among the lanes, and then puts the entry there."""

    _entries: dict[Key, np.ndarray]  # Of the step that is being written.

    def write(self, step: StepColumns, outbox: Outbox) -> int:
        return super().write(replace(step, obs_after=step.obs_after or step.next_obs), outbox)

    def _write_with_more(self, values: list[Any], step: StepColumns, outbox: Outbox) -> int:
        self._entries = {
            key: value.flatten() for key, value in zip(self._value_keys, values) if key in self._schema.kinds
        }
        self._last_numbers = [*map(_places_for_objects, self._tracker.last_obs)]
        return super()._write_with_more([*map(_places_for_objects, values)], step, outbox)

    def _put(self, leaves: dict[Key, Tensor], outbox: Outbox) -> int:
        ragged = {key: self._schema.ragged(key, entries[leaves[key].numpy()]) for key, entries in self._entries.items()}
        return super()._put(leaves | ragged, outbox)


def _places_for_objects(array: np.ndarray) -> np.ndarray:
    return np.arange(array.size).reshape(array.shape) if array.dtype.hasobject else array


class _TensorWriter(RowWriter):
    """Makes the rows of a tensor env on its device. It waits for the device only if a lane may have no row."""

    _tracker: TensorTracker

    def write(self, step: StepColumns, outbox: Outbox) -> int:
        schema, tracker = self._schema, self._tracker
        waiting = tracker.waiting
        *obs, ids = map(_fit_for_autograd, (*tracker.last_obs, tracker.ids))
        if step.obs_after is not None:  # The lanes that ended have begun again within the step.
            tracker.advance_and_begin(step.obs_after, step.began)
        else:
            tracker.advance_all([leaf.clone() for leaf in step.next_obs], step.terminated | step.truncated)
            if step.began is not None:
                tracker.begin(step.began)

        values = *obs, *step.action, *step.next_obs, *step.info, step.reward, step.terminated, step.truncated
        columns = schema.to_tensors(schema.row_keys, (*values, *ids.unbind())) | step.extras
        if tracker.lanes_may_wait:
            kept = (~waiting).nonzero()[:, 0]
            if len(kept) < schema.num_lanes:
                columns = {key: column.index_select(0, kept.to(column.device)) for key, column in columns.items()}
        elif schema.device is not None:
            columns["env_id"] = columns["env_id"].to(schema.device)
            note_whole_step(columns["env_id"], tracker.env_id_range)
        return self._put(columns, outbox)


def _fit_for_autograd(tensor: Tensor) -> Tensor:
    """autograd refuses a tensor that an earlier step has made in inference mode, but takes its copy."""
    return tensor.clone() if tensor.is_inference() and not torch.is_inference_mode_enabled() else tensor


def writer_for(tracker: LaneTracker) -> RowWriter:
    if isinstance(tracker, TensorTracker):
        return _TensorWriter(tracker)
    return _RaggedWriter(tracker) if tracker.schema.kinds else RowWriter(tracker)
