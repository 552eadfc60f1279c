"""Reads entries of the envs' info dicts as columns of the rows.

A column's key is `("info", name, ...)`, and its default fixes its dtype and shape.
"""

from collections.abc import Iterable, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from ..core.leaves import Key, key_path
from .entries import objects_of, text_column, values_by_lane
from .row_schema import RowSchema
from .spaces import cast, checked_array, stack

# Finds the misspelt names in `info` and `action_from_info`.


Name = tuple[Any, ...]  # The subscripts that lead to an entry of an info.

_ENOUGH_ROWS = 2000  # A stream with so many is judged at its end, even if no episode has ended.
_LONGEST_EPISODE = 30_000  # After this many steps, no end of an episode is waited for. Atari's limit is 27,000.
_SIMILAR = 0.75  # As difflib measures it. "success" and "is_success" have 0.82.
_AUTORESET_ENTRIES = ("final_info", "final_obs", "final_observation")


def names_in(infos: Iterable[Any]) -> set[Name]:
    """Returns the names at every level of single envs' infos."""
    names: set[Name] = set()
    for info in infos:
        if isinstance(info, Mapping):
            for name, value in info.items():
                names.add((name,))
                if isinstance(value, Mapping):
                    names.update((name, *inner) for inner in names_in([value]))
    return names


def names_in_vector(infos: Any, lanes: np.ndarray | None = None) -> set[Name]:
    """Returns the names at every level of a vector env's info. With a mask of `lanes`, only those that they have."""
    names: set[Name] = set()
    if not isinstance(infos, Mapping):
        return names
    for name, value in infos.items():
        is_mask = isinstance(name, str) and name.startswith("_") and name[1:] in infos
        if is_mask or name in _AUTORESET_ENTRIES:
            continue
        if lanes is None or _any_lane_has(infos.get(f"_{name}"), lanes):
            names.add((name,))
            names.update((name, *inner) for inner in names_in_vector(value, lanes))
    return names


def _any_lane_has(mask: Any, lanes: np.ndarray) -> bool:
    """Whether any of the lanes has the entry to which `mask` belongs. Without a mask, all lanes have it."""
    if isinstance(mask, np.ndarray) and mask.shape == lanes.shape:
        return bool(mask[lanes].any())
    return bool(lanes.any())


class InfoWatch:
    """Raises for a name that no step's info has had, if a similar one has come. Any other may just be rare.

    A backend calls `note_step` while any are `missing`. Some names come only with an episode's last step, so the error
    waits for an episode to end.
    """

    def __init__(self, keys: Iterable[Key]) -> None:
        self._wanted: list[Name] = [key_path(key)[1:] for key in keys]
        self.missing = self._wanted
        self.appeared: set[Name] = set()
        self._compared: set[Name] = set()  # Those that have appeared, and are like none that is missing.
        self._rows = self._steps = 0
        self._ended = False

    def note_step(self, names: set[Name], rows: int, ended: bool) -> None:
        """Counts a step whose info had these names. `ended` says whether an episode ended in it."""
        self.appeared |= names
        self.missing = [name for name in self.missing if name not in self.appeared]
        self._rows += rows
        self._steps += 1
        self._ended |= ended
        if self._ended or self._steps >= _LONGEST_EPISODE:
            self._refuse_misspelt()

    def finish(self) -> None:
        """Is called at the end of the stream."""
        if self._rows >= _ENOUGH_ROWS:
            self._refuse_misspelt()

    def _refuse_misspelt(self) -> None:
        for seen in self.appeared - self._compared:
            for name in self.missing:
                if _are_similar(name, seen) and not any(seen == wanted[: len(seen)] for wanted in self._wanted):
                    raise ValueError(
                        f"no step's info has had {_shown(name)} in {self._rows:,} steps, but {_shown(seen)} has come; "
                        "correct the name. If it is right and only rare, name both in the stepper's info"
                    )
            self._compared.add(seen)


def _are_similar(one: Name, other: Name) -> bool:
    """Whether two names differ by a slip of the pen, or only in how they are nested."""
    if len(one) != len(other):
        return bool(one[-1] == other[-1])
    slips = [(str(a).lower(), str(b).lower()) for a, b in zip(one, other) if a != b]
    return all(SequenceMatcher(None, *slip).ratio() >= _SIMILAR for slip in slips)


def _shown(name: Name) -> str:
    return repr(name if len(name) > 1 else name[0])


# Columns


def lookup(infos: Any, key: Key, present: Any = True) -> tuple[Any, Any]:
    """Returns the info's entry or None, and a mask of those lanes in `present` that have it.

    A vector env keeps a mask `_name` beside each entry `name`, at every level of its info.
    """
    for name in key_path(key)[1:]:
        if not isinstance(infos, Mapping):
            return None, present
        present = present & infos.get(f"_{name}", True)
        infos = infos.get(name)
    return infos, present


def single_column(key: Key, default: np.ndarray, infos: Sequence[Any]) -> np.ndarray:
    """Returns one column from the infos of single envs, with the default where the entry is absent or None."""
    values = [lookup(info, key)[0] for info in infos]
    values = [default[()] if value is None else value for value in values]
    return (
        text_column(key, values)
        if default.dtype.hasobject
        else cast(key, stack(key, values, default.shape), default.dtype)
    )


def overwrite_actions(schema: RowSchema, action: list[np.ndarray], entries: Sequence[Any]) -> None:
    """Replaces each lane's `action` by its info's entry for `action_from_info`, unless that is None."""
    lanes = [i for i, entry in enumerate(entries) if entry is not None]
    if not lanes:
        return
    try:
        executed = schema.actions.copy_for_rows(schema.actions.stack([entries[i] for i in lanes]))
    except (TypeError, ValueError) as error:
        raise type(error)(f"info[{schema.options.action_from_info!r}] is no action: {error}") from error
    for leaf, executed_leaf in zip(action, executed):
        leaf[lanes] = executed_leaf


class VectorInfo:
    """Finds what each lane's step has reported in a vector env's info, and raises where the env has lost it.

    Under SAME_STEP autoreset, a lane that ends is reset within the step. Its part of the outer info is then the
    reset's, and the step's own is in `final_info`. The argument `autoreset` is a mask of those lanes, or None.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any], batch_size: int | None = None) -> None:
        self.guarded = False  # Whether an `InfoGuard` repairs each env's info before gymnasium merges them.
        self._count = batch_size or env.num_envs
        self._is_merged = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)  # From single envs' infos.
        self._final_info_is_complete = self._is_merged and env is env.unwrapped  # No wrapper adds to the outer info.
        self._came_as_floats: dict[Key, bool] = {}  # By key, whether its first values were floats.
        self._checked_for_loss: set[Key] = set()  # The keys that `final_info` has had.
        self._has_statistics = False
        while isinstance(env, VectorWrapper):
            self._has_statistics |= isinstance(env, RecordEpisodeStatistics)
            env = env.env

    def column(
        self, key: Key, default: np.ndarray, infos: Mapping[str, Any], autoreset: np.ndarray | None
    ) -> np.ndarray:
        """Returns one column for all lanes, with the default where the entry is absent or None."""
        column = np.broadcast_to(default, (self._count, *default.shape)).copy()
        self._check_loss(key, infos, autoreset)
        for source, source_lanes in self.sources(key, infos, autoreset, np.ones(self._count, np.bool_)):
            values, present = lookup(source, key, source_lanes)
            lanes = present.nonzero()[0]
            if values is None or not len(lanes):
                continue
            if default.dtype.hasobject:
                texts = objects_of(values_by_lane(key, values, column.shape))[lanes]
                values = text_column(key, (default.item() if text is None else text for text in texts))
            elif isinstance(values, np.ndarray) and values.dtype == object:
                values = stack(key, [default if value is None else value for value in values[lanes]], default.shape)
            else:
                values = checked_array(key, values, column.shape)[lanes]
                if self._is_merged and not self.guarded and self._count > 1:
                    self._refuse_if_corrupted(key, values, default)
            column[lanes] = cast(key, values, default.dtype)
        return column

    def entries(self, name: str, infos: Any, autoreset: np.ndarray | None, skipped: np.ndarray) -> list[Any]:
        """Returns each lane's entry `name` as its env gave it. It is None if missing, or if the lane is skipped."""
        self._check_loss(("info", name), infos, autoreset)
        entries = [None] * self._count
        for source, source_lanes in self.sources(("info", name), infos, autoreset, ~skipped):
            for lane in (source_lanes & ~skipped).nonzero()[0].tolist():
                entries[lane] = _entry_of_lane(source or {}, name, lane)
        return entries

    def names(self, infos: Any, autoreset: np.ndarray | None, skipped: np.ndarray) -> set[Name]:
        """Returns the names that the lanes' steps have reported. gymnasium's masks tell them from those of resets."""
        if autoreset is None:
            return names_in_vector(infos, ~skipped)
        outer_lanes = ~skipped & ~autoreset if self._final_info_is_complete else ~skipped
        return names_in_vector(infos, outer_lanes) | names_in_vector(infos.get("final_info"), autoreset)

    def sources(self, key: Key, infos: Any, autoreset: Any, every_lane: Any) -> list[tuple[Any, Any]]:
        """Returns the infos that may hold the step's entry, each with a mask of its lanes. The last one wins."""
        if autoreset is None or self._is_episode_statistic(key):
            return [(infos, every_lane)]
        final_lanes = every_lane if _final_info_has_all_lanes(infos) else autoreset
        return [(infos, ~autoreset), (infos.get("final_info"), final_lanes)]

    def may_lose(self, key: Key, infos: Any) -> bool:
        """Whether only the outer info has the entry, where it may be the reset's in a lane that has ended."""
        if self._final_info_is_complete or key in self._checked_for_loss or self._is_episode_statistic(key):
            return False
        if lookup(infos.get("final_info"), key)[0] is not None:
            self._checked_for_loss.add(key)
            return False
        return lookup(infos, key)[0] is not None

    def _is_episode_statistic(self, key: Key) -> bool:
        """Whether the entry is RecordEpisodeStatistics', which is in the outer info and describes the ended episode."""
        return self._has_statistics and key[1] == "episode"

    def _check_loss(self, key: Key, infos: Any, autoreset: np.ndarray | None) -> None:
        if autoreset is not None and self.may_lose(key, infos):
            _, lost = lookup(infos, key, autoreset)
            if lost.any():
                raise lost_entry(key)

    def _refuse_if_corrupted(self, key: Key, values: np.ndarray, default: np.ndarray) -> None:
        """For values that gymnasium has merged unguarded, as it does under a Recorder."""
        is_float = values.dtype.kind == "f"
        if self._came_as_floats.setdefault(key, is_float) != is_float:
            raise ValueError(
                f"{key!r} comes now as ints and now as floats, and a vector env cuts floats down when its first "
                "lane reports an int; make the env always report a float"
            )
        if is_float and np.isnan(values).any() and not np.isnan(default).all():
            raise ValueError(
                f"{key!r} holds nan, which is also what a vector env makes of a None among floats; make the env leave "
                "the entry out in place of None, or give it the default nan"
            )


def lost_entry(key: Key) -> ValueError:
    return ValueError(
        f"{key!r} is lost on each episode's last row: under SAME_STEP autoreset, the env gives it beside the next "
        "episode's first observation, and not in info['final_info']; use NEXT_STEP autoreset, or put it in final_info"
    )


def _final_info_has_all_lanes(infos: Mapping[str, Any]) -> bool:
    """Whether the info is ManiSkill's, whose `final_info` is the step's whole info and whose outer info is the reset's.

    Such an info has an outer mask for `elapsed_steps`, which says which lanes have ended, and none in `final_info`.
    """
    final = infos.get("final_info")
    if "_elapsed_steps" not in infos or not isinstance(final, Mapping):
        return False
    return "elapsed_steps" in final and "_elapsed_steps" not in final


def _entry_of_lane(infos: Mapping[str, Any], name: str, lane: int) -> Any:
    """Returns one lane's part of the entry `name` of a vector env's info, or None if the lane has none."""
    value, present = infos.get(name), infos.get(f"_{name}")
    if value is None or (present is not None and not present[lane]):
        return None
    if isinstance(value, Mapping):
        return {inner: _entry_of_lane(value, inner, lane) for inner in value}
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and np.isnan(value[lane]).all():
        return None  # gymnasium makes NaN of a None among floats.
    return value[lane]
