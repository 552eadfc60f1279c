"""RowWriter: joins what a backend has read of a step with the observations before it, which makes the step's rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.layout import Layout, checked_rows
from ..core.leaves import NUMPY_DTYPES, Key, as_array, as_tensors, take_rows
from ..core.outbox import Outbox
from ..core.steps import FLAGS, IDS, MARKS, next_key
from ..core.whole_steps import note_whole_step
from ..kernels.objects import Plan, Wanted
from ..kernels.stepping import DECLINED, write_step
from .lanes import Lanes, LaneTracker, TensorTracker
from .row_schema import Extras
from .spaces import cast

REWARD_DTYPE = np.dtype(np.float32)
FLAG_DTYPE = np.dtype(np.bool_)
_NO_COLUMNS: dict[Key, np.ndarray] = {}


@dataclass(slots=True)
class StepColumns:
    """One step of some lanes, as a backend has read it. Each array has a row for each of the `lanes`.

    `action` and `info` have the rows' dtypes, and the `extras` are copies. A tensor env's columns are tensors on its
    device, and all of them are copies.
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
        self._tracker = tracker
        self._schema = tracker.schema
        self._fits_numpy = not (self._schema.device or self._schema.is_bfloat16)
        self._all_lanes = np.arange(self._schema.num_lanes)
        self._kept = np.empty(self._schema.num_lanes, np.int64)  # Room for a result of `write_step`.
        # These follow the dtypes of the steps, their extras and the shape of their reward, which may all change.
        self._layout = Layout({})  # As numpy holds the rows.
        self._plan = Plan([], {})
        self._further_keys: list[Key] = []
        self._in_kernel_order: Callable[[Sequence[Any]], Sequence[Any]] = tuple  # It sorts the layout's columns.
        self._tensor_layout: Layout | None = None  # Of the last rows that were made in torch.

    def write(self, step: StepColumns, outbox: Outbox) -> int:
        """Puts the step's rows into the outbox, and returns their count. A lane that is waiting gets no row."""
        schema, tracker, lanes = self._schema, self._tracker, step.lanes
        if schema.extra_obs:
            tracker.check_extra_obs(step.next_obs)
        last_obs = tracker.last_obs
        obs = last_obs if lanes is None else [leaf.take(lanes, 0) for leaf in last_obs]
        values = [*obs, *step.next_obs, step.terminated, step.truncated, step.reward, *step.action, *step.info]
        further, in_numpy = _NO_COLUMNS, self._fits_numpy  # Rows stay in numpy if it can hold them, which is quicker.
        if step.extras or schema.lane_labels:
            further, in_numpy = self._further_columns(step)
            values += further.values()
        positions = self._all_lanes if lanes is None else lanes
        if not self._plan.wanted or ((further or self._further_keys) and [*further] != self._further_keys):
            values = self._conformed(values, further, len(positions))

        while True:
            if not in_numpy:
                columns, start = self._layout.empty_arrays((len(positions),)), 0
            else:
                if outbox.layout is not self._layout or outbox.stop + len(positions) > outbox.capacity:
                    outbox.make_room(self._layout, len(positions))
                columns, start = outbox.columns, outbox.stop
            targets = self._in_kernel_order(columns)
            count = write_step(
                self._plan.table,
                id(values),
                id(targets),
                start,
                id(last_obs),
                len(last_obs),
                tracker.ids,
                tracker.waiting,
                positions,
                self._kept,
            )
            if count != DECLINED:
                break
            values = self._conformed(values, further, len(positions))

        if step.obs_after is not None:
            tracker.continue_from(lanes, step.obs_after)
        if step.began is not None:
            tracker.begin(step.began)
        if not in_numpy:
            return self._put_with_extras(columns, self._kept[:count], step.extras, outbox)
        outbox.stop += count
        return count

    def _further_columns(self, step: StepColumns) -> tuple[dict[Key, np.ndarray], bool]:
        """Returns the arrays that follow the ids, and whether the extras are among them, as numpy can hold them."""
        lanes, extras, in_numpy = step.lanes, step.extras, self._fits_numpy
        if in_numpy and Tensor in map(type, extras.values()):
            in_numpy = all(tensor.dtype in NUMPY_DTYPES for tensor in as_tensors(extras).values())
            if in_numpy:
                extras = {key: as_array(key, extra) for key, extra in extras.items()}
        further = extras if in_numpy else {}
        if labels := self._schema.lane_labels:
            further = {key: column if lanes is None else column.take(lanes) for key, column in labels.items()} | further
        return further, in_numpy

    def _conformed(self, values: list[Any], further: dict[Key, np.ndarray], count: int) -> list[np.ndarray]:
        """Plans for steps like this one, if it has not yet. Returns the values in a form that the kernel takes."""
        schema, last_obs = self._schema, self._tracker.last_obs
        obs_keys = schema.all_obs_keys
        keys = [*obs_keys, *map(next_key, obs_keys), *FLAGS, "reward", *(leaf.key for leaf in schema.actions.leaves)]
        keys += *schema.info_defaults, *further
        dtypes = [*(leaf.dtype for leaf in last_obs * 2), FLAG_DTYPE, FLAG_DTYPE, REWARD_DTYPE]
        dtypes += (value.dtype for value in values[len(dtypes) :])
        values = [*map(cast, keys, values, dtypes)]
        assert all(len(value) == count for value in values)
        rounded = len(values) - len(further)  # An extra keeps its dtype.
        wanted = [Wanted((i,), value.dtype, value.shape[1:], i < rounded) for i, value in enumerate(values)]
        if wanted != self._plan.wanted or [*further] != self._further_keys:
            fields = MARKS.fields | Layout.of(dict(zip(keys, values))).fields
            layout = Layout({key: fields[key] for key in (*schema.row_keys, *further)})
            in_kernel_order = itemgetter(*(layout.positions[key] for key in (*keys, *IDS)))
            planned = layout, Plan.of_all(wanted), [*further], in_kernel_order
            self._layout, self._plan, self._further_keys, self._in_kernel_order = planned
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
    return _TensorWriter(tracker) if isinstance(tracker, TensorTracker) else RowWriter(tracker)
