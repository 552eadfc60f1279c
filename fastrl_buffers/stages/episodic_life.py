"""EpisodicLife: ends an episode for the learner at each lost life, while the game goes on."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..core.checks import check_keys
from ..core.leaves import Key
from ..core.pipe import State
from ..core.rows import ONE_STEP, Rows, Want
from ..core.settings import Setting
from ..core.spec import spec_of
from ..core.steps import OrderedPipe, StepReader, marks_of
from ..kernels import lanes


class EpisodicLife(OrderedPipe):
    """Marks a row as `terminated` if it has fewer lives than the step before it. The ids run on.

    Later stages take each life for an episode, so put an EpisodeStats before it to see the game's score.

    Args:
        key: The rows' count of lives after each step. ALE's is recorded by giving the stepper `info={"lives": 0}`.
    """

    key = Setting(lambda name, key: check_keys(name, [key])[0], fixed=True, shown=True)

    def __init__(self, source: Iterable[Any], key: Key = ("info", "lives")) -> None:
        super().__init__(source)
        self.key = key
        self._reader = StepReader("EpisodicLife", self.source, remedy_if_merged="put it before the StepMerger")
        if (stage := spec_of(self.source).summed_by) is not None:
            raise ValueError(f"EpisodicLife would end episodes across which {stage} has summed; put it before that")
        self._newest = _no_rows()  # The marks and lives of the newest row of each game in progress.

    def pull(self, want: Want = ONE_STEP) -> Rows:
        rows = self._reader.pull(self.source, ONE_STEP if want.until_episode_end else want)
        if self.key not in rows.layout.fields or rows.layout.fields[self.key].shape:
            raise ValueError(
                f"EpisodicLife needs one number a row as {self.key!r}, but the rows have {list(rows.keys())}; give the "
                "stepper info={'lives': 0}"
            )
        known_marks, known_lives = self._newest
        marks, lives = np.concatenate([known_marks, marks_of(rows)]), np.append(known_lives, rows.array(self.key))
        after, successor = lanes.following(marks), lanes.successors(marks, np.ones(len(marks), np.int64))
        terminated = marks["terminated"].copy()
        terminated[successor[(successor >= 0) & (lives[successor] < lives)]] = True
        goes_on = (after < 0) & ~(marks["terminated"] | marks["truncated"])
        self._newest = marks[goes_on], lives[goes_on]
        return self._reader.without_added_ids(rows.with_own_columns({"terminated": terminated[len(known_marks) :]}))

    def get_state(self) -> State:
        return super().get_state() | {"newest": self._newest}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._newest = initial_state["newest"] if initial_state else _no_rows()


def _no_rows() -> tuple[np.ndarray, np.ndarray]:
    return np.empty(0, lanes.MARK), np.empty(0)
