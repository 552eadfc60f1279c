"""LinkedRows: time order inside a buffer."""

from typing import Any

import numpy as np
from torch import Tensor

from ..core.layout import Layout
from ..core.leaves import keys_under
from ..core.rows import Rows
from ..core.steps import (
    IDS,
    MARKS,
    StepReader,
    has_own_is_first,
    host_columns,
    mark_places,
    next_key,
)
from ..core.whole_steps import lanes_of_rows, whole_step_lanes
from ..kernels import lanes, links
from ..kernels.linked_append import RingArrays
from ..kernels.memory import FixedArrays
from ..kernels.splices import may_splice, rows_before
from ..kernels.starts import StartRule, link_and_count
from ..storage.allocators import Allocator
from ..storage.serials import slot_views
from ..storage.table import Table
from .splices import refuse_splices
from .starts import Starts

_MOST_BUCKETS = 1 << 16  # Of the hash table that finds each lane's newest row.
_LONGEST_WALK = 32  # Steps. For a longer move, jumps pay.
_NO_JUMPS = np.empty((0, 2), np.int32)
IF_MERGED = "remove the StepMerger, and sample with NStep(n), or call first_last on Sequences(n, pad=True)"


class LinkedRows:
    """A table whose rows are linked to the step before and the step after in their lane (see `kernels/links.py`).

    `layout` has the keys that the user adds. The table also has those of the three ids that the user's rows lack,
    which are counted here. `counts` says by slot how many eligible starts each row stands for.

    A simulator's whole steps on a device are linked `by_lane_only`, since to read their marks would wait for it. Each
    row then leads to its lane's next, whatever lies between, and the unit finds ends and breaks on the device.
    """

    by_lane_only = False
    # For `kernels.linked_append`. Where ids are counted, it can only go on from rows that `append` has taken.
    kernel_arrays: FixedArrays | None = None
    _jumps = _NO_JUMPS  # Each process has its own, as in `links.add_jumps`.
    _jumps_until = 0  # Later rows have none yet.
    needs_exact_links = False  # It is set once something has followed the links on the host.

    def __init__(
        self,
        table: Table,
        layout: Layout,
        allocator: Allocator,
        *,
        unit_name: str,
        gives_is_first: bool,
        start_rule: StartRule,
    ) -> None:
        self.table = table
        self.layout = layout
        self.links = allocator.array("links", (table.capacity,), links.LINK)
        self.counts = allocator.array("counts", (table.capacity,), np.int32)
        self._heads = allocator.array("heads", (links.size_of_heads(min(table.capacity, _MOST_BUCKETS)),), np.int64)
        self._counted_ids = [name for name in IDS if name not in layout.fields]
        self._rules = np.array(["episode_id" in self._counted_ids, *start_rule], np.int64)
        self._reader = StepReader(unit_name, remedy_if_merged=IF_MERGED)
        self._gives_is_first = gives_is_first
        self.may_append_in_kernel = not (gives_is_first and has_own_is_first(layout)) and _pairs_are_alike(layout)
        self._after_break = False  # If so, the next rows without ids need not go on from the last ones.
        if not self._counted_ids:
            self._prepare_kernel(np.empty(0, lanes.MARK), np.empty((0, 2), np.int64), [])

    def _prepare_kernel(self, last_marks: np.ndarray, obs_pairs: np.ndarray, last_next_obs: list[np.ndarray]) -> None:
        sizes = np.array([len(self._heads), len(last_marks), len(obs_pairs), len(self._counted_ids)])
        places = mark_places(self.table.layout), mark_places(self.layout)
        arrays = RingArrays(self.links, self._heads, self._rules, *places, last_marks, obs_pairs, sizes)
        self.kernel_arrays = FixedArrays([*arrays, *last_next_obs])

    def with_all_ids(self, rows: Rows) -> Rows:
        """The rows with all three ids. It raises if they tell no time order."""
        return self._reader.read_rows(rows, self._after_break)

    def append(self, rows: Rows) -> Rows:
        """Appends the rows to the table, and returns them with all their marks, which `link` needs next."""
        if not self._counted_ids:
            self.table.append(rows)
            return rows
        position, written, self.kernel_arrays = self._reader.position(), self.table.counters.written, None
        try:
            rows = self.with_all_ids(rows).with_layout(self.table.layout)
            self.table.append(rows)
        except BaseException:
            if self.table.counters.written == written:
                self._reader.go_back(position)
            raise
        self._after_break = False
        if self.may_append_in_kernel and self.table.is_only_packed_rows and self.layout.fits_numpy:
            self._prepare_kernel(*self._reader.counting_state())
        return rows

    def link(self, rows: Rows, first: int, relinking: bool, oldest_before: int, starts: Starts) -> None:
        """Links in rows by their marks, and counts the starts that they make eligible.

        `first` is their first serial number, `relinking` says that they were linked before, and `oldest_before` is the
        oldest row that was held before they came.
        """
        rules = self._rules
        if self.by_lane_only:
            rows = Rows(MARKS, rows.count, _as_episodes_of_one_step(rows["env_id"]))
            rules = np.append(rules[:-1], 1)  # This rule crosses episodes.
        elif rows.layout.device_or_none is not None:
            rows = host_columns(rows, MARKS)
        link_and_count(
            self.links,
            self._heads,
            self.table.counters.array,
            starts.tree_arrays.handles,
            rules,
            rows.handles,
            mark_places(rows.layout),
            first,
            rows.count,
            oldest_before,
            relinking,
        )

    def check(self, rows: Rows) -> None:
        """Raises if sequences would get these rows wrong."""
        if self._counted_ids:
            return
        oldest = self.table.counters.serial_range(len(self.links))[0]
        is_on_host = rows.layout.device_or_none is None
        is_worth_a_wait = not (is_on_host or self.by_lane_only) and self._heads.item(links.WENT_BACK) > oldest
        if is_on_host or is_worth_a_wait:
            marks = rows if is_on_host else host_columns(rows, MARKS)
            arguments = self.links, self._heads, oldest, marks.handles, mark_places(marks.layout), rows.count
            if may_splice(*arguments):
                held = np.array(sorted(rows_before(*arguments)), np.int64)
                refuse_splices(self.table, self.links, held, rows)
        if self._gives_is_first and has_own_is_first(rows.layout):
            self._reader.ages_for_is_first(rows)

    def shift(self, oldest: int, serials: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `links.shift`. Jumps are kept from the first long move on, so no other buffer pays for them."""
        written = self.table.counters.written
        if self._jumps is _NO_JUMPS and len(steps) and np.abs(steps).max() > _LONGEST_WALK:
            self._jumps = np.empty((len(self.links), 2), np.int32)
        if self._jumps is not _NO_JUMPS and self._jumps_until != written:
            links.add_jumps(self.links, self._jumps, oldest, max(oldest, self._jumps_until), written)
            self._jumps_until = written
        return links.shift(self.links, self._jumps, oldest, serials, steps)

    def may_link_by_lane(self, rows: Rows) -> bool:
        return not (self.needs_exact_links or self._counted_ids) and lanes_of_rows(rows) is not None

    def forget_lanes(self) -> None:
        """Prepares for all rows to be linked again."""
        self._heads[:] = self._jumps_until = 0

    def note_break(self) -> None:
        """Lets the next rows without ids start afresh."""
        if self._counted_ids:
            self.kernel_arrays = None
        self._after_break = True

    def marks(self, serials: np.ndarray) -> Rows:
        """The three ids and the two flags of rows that are held."""
        part = self.table.layout.select(MARKS.keys)
        return part.check(self.table.read(serials, part), len(serials))

    @property
    def has_late_origins(self) -> bool:
        """Whether some episode has begun at another `step_id` than 0, as one does after a lost life."""
        return bool(self._heads[links.LATE_ORIGINS])

    def get_state(self, oldest: int, written: int) -> dict[str, Any]:
        """What cannot be worked out from the rows that are held."""
        state = {"reader": self._reader.get_state(), "cleared": self._after_break}
        if self.has_late_origins:  # A lane's oldest row has no row before it that would tell its origin.
            held = np.concatenate(slot_views(self.links, oldest, written))
            places = np.flatnonzero((held["origin"] != 0) & (held["previous"] < oldest))
            state["origins"] = oldest + places, held["origin"][places]
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        """Call it once the rows are in the table, and before they are linked."""
        if "origins" in state:
            serials, origins = state["origins"]
            marks, slots = self.marks(serials), serials % self.table.capacity
            for name, column in zip(IDS, marks.tensors):
                self.links[name][slots] = column.numpy(force=True)
            self.links["origin"][slots] = origins
        self._reader.reset(state["reader"])
        self._after_break = state["cleared"]


def _pairs_are_alike(layout: Layout) -> bool:
    """Whether each leaf of `next_obs` has the dtype of its `obs`, so that equal bytes are equal values."""
    pairs = ((key, next_key(key)) for key in keys_under(layout.keys, "obs") if next_key(key) in layout.fields)
    return all(layout.fields[key].dtype == layout.fields[following].dtype for key, following in pairs)


def _as_episodes_of_one_step(env_id: Tensor) -> list[np.ndarray]:
    """Marks in these lanes. It waits for the device only if they are no whole step."""
    whole = whole_step_lanes({"env_id": env_id})
    lane_ids = env_id.numpy(force=True) if whole is None else np.arange(whole.start, whole.stop, whole.step)
    zeros, flags = np.zeros(len(lane_ids), np.int64), np.ones(len(lane_ids), np.bool_)
    return [lane_ids, zeros, zeros, flags, flags]


def state_without_links() -> dict[str, Any]:
    """What a saved buffer without a unit has in place of `LinkedRows.get_state`."""
    return {"reader": StepReader("ReplayBuffer").get_state(), "cleared": False}
