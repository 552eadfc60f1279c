"""RowWriter: joins what a backend has read of a step with the observations before it, which makes the step's rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.layout import Layout, checked_rows
from ..core.leaves import NUMPY_DTYPES, Key, as_array, as_tensors, take_rows
from ..core.outbox import Outbox
from ..core.steps import FLAGS, IDS, MARKS, next_key
from ..core.whole_steps import note_whole_step
from .lanes import Lanes, LaneTracker, TensorTracker
from .row_schema import Extras
from .spaces import cast

REWARD_DTYPE = np.dtype(np.float32)
FLAG_DTYPE = np.dtype(np.bool_)
_dtype_of = attrgetter("dtype")


@dataclass(slots=True)
class StepColumns:
    """One step of some lanes, as a backend has read it. Each array has a row for each of the `lanes`.

    `action` and `info` have the rows' dtypes, and the `extras` are copies. The reward and the flags are arrays, or all
    three are tuples of numbers. A tensor env's columns are tensors on its device, and all of them are copies.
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
        if type(self.terminated) is tuple:
            return any(self.terminated) or any(self.truncated)
        return bool(np.count_nonzero(self.terminated) or np.count_nonzero(self.truncated))


class RowWriter:
    """Makes the rows of each step, and moves the tracker's lanes on."""

    def __init__(self, tracker: LaneTracker) -> None:
        self._tracker = tracker
        self._schema = tracker.schema
        self._fits_numpy = not (self._schema.device or self._schema.is_bfloat16)
        self._signature: list[Any] = []  # What may change from step to step: dtypes, the extras, the reward's shape.
        self._layout = Layout({})  # Of steps with that signature, as numpy holds them.
        self._exact_casts: list[tuple[int, np.dtype]] = []  # By position, the values that must fit another dtype.
        self._tensor_layout: Layout | None = None  # Of the last rows that were made in torch.

    def write(self, step: StepColumns, outbox: Outbox) -> int:
        """Puts the step's rows into the outbox, and returns their count. A lane that is waiting gets no row."""
        schema, tracker, lanes = self._schema, self._tracker, step.lanes
        if schema.extra_obs:
            tracker.check_extra_obs(step.next_obs)

        # The values go in the order of the rows' keys. The ids follow them, and then the further columns.
        obs = tracker.last_obs if lanes is None else [leaf[lanes] for leaf in tracker.last_obs]
        values = [*obs, *step.action, *step.next_obs, *step.info]
        signature = [*map(_dtype_of, values)]
        values += step.reward, step.terminated, step.truncated
        if type(step.reward) is not tuple:
            signature += *map(_dtype_of, values[-3:]), step.reward.shape[1:]
        further: dict[Key, np.ndarray] = {}
        in_numpy = self._fits_numpy  # Rows stay in numpy wherever it can hold them, since that is quicker.
        if step.extras or schema.lane_labels:
            further, in_numpy = self._further_columns(step)
            for key, column in further.items():
                signature += key, column.dtype, column.shape[1:]
        if signature != self._signature:
            self._plan_for(values, further, signature)
        for position, dtype in self._exact_casts:
            values[position] = cast(self._layout.keys[position], values[position], dtype)

        count = len(step.reward)
        if not in_numpy:
            columns = self._layout.empty_arrays((count,))
            return self._put_with_extras(columns, self._fill(columns, 0, values, further, step), step.extras, outbox)
        if outbox.layout is not self._layout or outbox.stop + count > outbox.capacity:
            outbox.make_room(self._layout, count)
        kept = self._fill(outbox.columns, outbox.stop, values, further, step)
        if kept is not None:
            count = len(kept)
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
            further = {key: column if lanes is None else column[lanes] for key, column in labels.items()} | further
        return further, in_numpy

    def _plan_for(self, values: list[Any], further: dict[Key, np.ndarray], signature: list[Any]) -> None:
        """Works out the layout and the casts for steps like this one."""
        schema = self._schema
        values = [*map(np.asarray, values)]
        leaves: dict[Key, Any] = dict(zip(schema.row_keys, values))
        leaves.update(zip(map(next_key, schema.all_obs_keys), self._tracker.last_obs))  # These have the rows' dtypes.
        leaves["reward"] = leaves["reward"].astype(REWARD_DTYPE)
        stored = Layout.of({key: leaf for key, leaf in leaves.items() if key not in FLAGS} | further).fields
        fields = {key: stored.get(key) or MARKS.fields[key] for key in (*schema.row_keys, *further)}
        if [*fields.items()] != [*self._layout.fields.items()]:
            self._layout = Layout(fields)

        # Writing to a column casts the value. Floats may be rounded there, but integers and bools need a check.
        dtypes = [NUMPY_DTYPES[field.dtype] for field in fields.values()]
        casts = [(i, dtypes[i]) for i, value in enumerate(values) if dtypes[i].kind != "f" and value.dtype != dtypes[i]]
        self._exact_casts, self._signature = casts, signature

    def _fill(
        self,
        columns: Sequence[np.ndarray],
        start: int,
        values: list[Any],
        further: dict[Key, np.ndarray],
        step: StepColumns,
    ) -> np.ndarray | None:
        """Writes a step into the columns from row `start` on, and moves its lanes on.

        If some lanes get no row, it closes the gaps, and returns the places of the others among the lanes.
        """
        first_id = len(values)
        rows = slice(start, start + len(step.reward))
        for column, value in zip(columns, values):
            column[rows] = value
        if further:
            for column, value in zip(columns[first_id + len(IDS) :], further.values()):
                column[rows] = value

        flags_and_ids = columns[first_id - len(FLAGS) : first_id + len(IDS)]
        kept = self._tracker.advance(step.lanes, step.obs_after or step.next_obs, flags_and_ids, start)
        if step.began is not None:
            self._tracker.begin(step.began)
        if kept is None:
            return None
        for column in columns:
            column[start : start + len(kept)] = column[kept]
        return kept - start

    def _put_with_extras(
        self, columns: list[np.ndarray], kept: np.ndarray | None, extras: Extras, outbox: Outbox
    ) -> int:
        """Finishes in torch the rows that numpy cannot hold."""
        tensors = as_tensors(extras)
        if kept is not None:
            columns = [column[: len(kept)] for column in columns]
            tensors = {key: take_rows(leaf, torch.from_numpy(kept)) for key, leaf in tensors.items()}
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
