"""`concat` plays finite sources one after another."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from ..core.layout import Layout
from ..core.pipe import State
from ..core.rows import ONE_STEP, Rows, Want
from ..stages.interleave import JoinedSources
from .base_reader import Dataset
from .single_pass import known_row_count, require_end

Reader = TypeVar("Reader", bound=Dataset)


def concat(sources: Iterable[Iterable[Any]]) -> "Concat":
    """Joins finite sources, such as readers, into one stream that plays them one after another.

    `episode_id` goes on counting from source to source, so no stage joins their rows. `task_index` is renumbered by
    the tasks' text, which the result's `tasks` has. Readers must have the same names for a key's entries, such as a
    robot's joints, and in the same order.
    """
    return Concat(sources)


class Concat(JoinedSources):
    """The source that `concat` returns. `rows` counts all rows, if each source is a reader."""

    def __init__(self, sources: Iterable[Iterable[Any]]) -> None:
        super().__init__(sources)
        for lanes in self._lanes[:-1]:
            require_end("sources", lanes)
        readers = [reader for source in self.sources for reader in readers_played(source, Dataset)]
        by_key = [{key: names for key, (_, names) in reader._fb_entry_names().items()} for reader in readers]
        require_same_names(by_key, "join that")
        self._first_episode = 0  # What is added to the `episode_id` of the source whose turn it is.
        self._next_episode = 0
        self._layout: Layout | None = None

    @property
    def sources(self) -> list[Any]:
        return [lanes.source for lanes in self._lanes]

    @property
    def rows(self) -> int | None:
        counts = [known_row_count(source) for source in self.sources]
        return None if None in counts else sum(filter(None, counts))

    def pull(self, want: Want = ONE_STEP) -> Rows:
        while self._turn < len(self._lanes):
            rows = self._pull_from(self._turn, want)
            if rows is None:
                self._turn, self._first_episode = self._turn + 1, self._next_episode
                continue
            self._layout = self._layout or rows.layout
            try:
                self._layout.adopt(rows)
            except (TypeError, ValueError) as error:
                cause = f"source {self._turn} does not fit the first: {error}. Use the readers' keys= and rename="
                raise type(error)(cause) from None
            episode_id = rows["episode_id"] + self._first_episode
            self._next_episode = max(self._next_episode, int(episode_id.max()) + 1)
            return rows.with_own_columns({"episode_id": episode_id})
        raise StopIteration

    def get_state(self) -> State:
        return super().get_state() | {"episodes": (self._first_episode, self._next_episode)}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._first_episode, self._next_episode = (
            initial_state["episodes"] if initial_state else [self._next_episode] * 2
        )


def readers_played(steps: Any, kind: type[Reader]) -> list[Reader]:
    """Returns the readers that `steps` is, or is a `concat` of, if all are of this kind. Otherwise it returns none."""
    if not isinstance(steps, Concat):
        return [steps] if isinstance(steps, kind) else []
    parts = [readers_played(source, kind) for source in steps.sources]
    return [reader for part in parts for reader in part] if all(parts) else []


def require_same_names(datasets: Iterable[Mapping[Any, Any]], after_reordering: str) -> None:
    """Raises if datasets name the entries of a feature differently. One that gives no names agrees with any."""
    first_names: dict[Any, list[str]] = {}
    for names_by_feature in datasets:
        for feature, given in names_by_feature.items():
            names = flat_names(given)
            first = first_names.setdefault(feature, names) if names else names
            if first != names and sorted(first) == sorted(names):
                raise ValueError(
                    f"{feature} has its entries in the order {first} in one dataset, and {names} in another; reorder "
                    f"one's with a stage, and {after_reordering}"
                )
            if first != names:
                raise ValueError(
                    f"{feature} has the entries {first} in one dataset, and {names} in another; if they mean the same, "
                    "give both the same `names` in meta/info.json, or in the readers' metadata['features']"
                )


def flat_names(names: Any) -> list[str]:
    """LeRobot has them as a list, as nested lists, as lists by group, or as the place of each name."""
    if isinstance(names, Mapping):
        are_places = all(isinstance(place, int) for place in names.values())
        names = sorted(names, key=names.__getitem__) if are_places else list(names.values())
    if isinstance(names, list | tuple):
        return [name for part in names for name in flat_names(part)]
    return [] if names is None else [str(names)]
