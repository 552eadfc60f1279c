"""Interleave: joins several step streams into one."""

from tensordict import TensorDictBase

from ..core.layout import flatten, to_tensordict
from ..core.tasks import renumbered
from .joined_sources import JoinedSources


class Interleave(JoinedSources):
    """Takes an item from each source in turn, until all have ended.

    Lanes are kept apart: lane `e` of source `i` becomes `e * len(sources) + i`, so `env_id % len(sources)` gives
    the source's index. Ids that a source lacks are added. `task_index` is renumbered by the tasks' text, which `tasks`
    has.
    """

    _fb_separates_lanes = True

    def next(self) -> TensorDictBase:
        for _ in self._lanes:
            turn, self._turn = self._turn, (self._turn + 1) % len(self._lanes)
            item = next(self._lanes[turn], None)
            if item is not None and any(self._task_changes):
                return to_tensordict(renumbered(flatten(item), self._task_changes[turn]), item.shape, item.device)
            if item is not None:
                return item
        raise StopIteration
