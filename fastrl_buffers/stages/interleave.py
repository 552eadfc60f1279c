"""Interleave: joins several step streams into one."""

from ..core.rows import ONE_STEP, Rows, Want
from .joined_sources import JoinedSources


class Interleave(JoinedSources):
    """Takes an item from each source in turn, until all have ended.

    Lanes are kept apart: lane `e` of source `i` becomes `e * len(sources) + i`, so `env_id % len(sources)` gives
    the source's index. Ids that a source lacks are added. `task_index` is renumbered by the tasks' text, which `tasks`
    has.
    """

    _fb_separates_lanes = True

    def pull(self, want: Want = ONE_STEP) -> Rows:
        for _ in self._lanes:
            turn, self._turn = self._turn, (self._turn + 1) % len(self._lanes)
            if (rows := self._pull_from(turn, ONE_STEP)) is not None:
                return rows
        raise StopIteration
