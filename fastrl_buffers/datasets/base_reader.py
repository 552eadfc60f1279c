"""What all readers are: a source that emits a dataset episode by episode."""

import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase

from ..core.checks import check_int, check_keys
from ..core.files import BadFile, reading
from ..core.layout import Key, Layout, as_tensor, keys_under, to_tensordict
from ..core.pipe import Pipe, State
from ..core.settings import Setting
from ..core.steps import FLAGS, IDS, next_key
from ..system.processes import LoaderWorker, worker_seed

_ALWAYS = ("action", "reward", *FLAGS, "final_obs_missing", "task_index")


class Episode(NamedTuple):
    """Consecutive steps. They begin after step 0 if the first ones were lost."""

    leaves: dict[Key, Any]
    first_step: int = 0
    goes_on: bool = False  # It is a piece, and the recorded episode has more.

    @property
    def length(self) -> int:
        return len(self.leaves["reward"])


def pair(key: Key, seen: np.ndarray) -> dict[Key, np.ndarray]:
    """`x` and `next_x` from T+1 values."""
    return {key: seen[:-1], next_key(key): seen[1:].copy()}


class Dataset(Pipe):
    """A dataset's steps on one lane. An item is an episode, or a piece of a large one.

    `episodes` lists the dataset's own numbers of those that are read, and `rows` counts their steps. `tasks` has the
    text of each `task_index`. `fps` and the two spaces are None where the dataset does not tell them.
    """

    _fb_shown = ("_name", "rows")
    format: str
    _chosen_in_worker = False
    fps: float | None = None
    observation_space: Any = None
    action_space: Any = None

    def __init__(self, where: Path, env_id: int) -> None:
        super().__init__()
        self.path, self._name, self._env_id = where, where.resolve().name, check_int("env_id", env_id, -(2**63))
        self.tasks: dict[int, str] = {}
        self._place = (0, 0, 0, 0)  # Of the next row: in `episodes`, in that episode, and its two ids.
        self._layout: Layout | None = None

    env_id = Setting("_env_id")

    @property
    def episodes(self) -> list[int]:
        return self.__dict__["episodes"]

    @episodes.setter
    def episodes(self, episodes: list[int]) -> None:
        """A `worker_init_fn` may share them out itself."""
        self.__dict__["episodes"], self._chosen_in_worker = episodes, worker_seed() is not None

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        """Each worker reads its share of the episodes that are left, on a lane of its own."""
        self._release()
        if self._chosen_in_worker:
            return
        if not worker.shares_out:
            worker.warn_of_repeats(str(self.path))
            return
        position, start, episode_id, step_id = self._place
        self.episodes = self.episodes[:position] + self.episodes[position + worker.number :: worker.workers]
        self._place = position, 0 if worker.number else start, episode_id, step_id
        self._env_id = self._env_id * worker.workers + worker.number

    def _choose_episodes(self, episodes: Iterable[int] | None, lengths: Mapping[int, int]) -> None:
        if isinstance(episodes, str) or not isinstance(episodes, Iterable | None):
            raise TypeError(f"episodes must be a list of numbers, such as [0, 1], not {episodes!r}")
        self.episodes = []
        for given in lengths if episodes is None else episodes:
            number = check_int("episodes", given.item() if isinstance(given, torch.Tensor) else given, 0)
            if number not in lengths:
                known = f"run from {min(lengths)} to {max(lengths)}" if lengths else "are none"
                raise ValueError(f"episodes has {number}, which is not in {self.path}, whose episodes {known}")
            self.episodes += [number] * (lengths[number] > 0)
        self.rows = sum(lengths[number] for number in self.episodes)

    def _choose_keys(self, keys: Iterable[Key] | None, available: Mapping[Key, Key]) -> list[Key]:
        """Of the stream's keys, each with its name in the dataset, those that `keys` names in either way."""
        if keys is None:
            return list(available)
        chosen = {key for top in _ALWAYS for key in keys_under(available, top)}
        for wanted in check_keys("keys", keys):
            found = [
                key
                for key, name in available.items()
                if keys_under([key, next_key(key)], wanted) or f"{name}.".startswith(f"{wanted}.")
            ]
            if not found and wanted not in (*_ALWAYS, *IDS):
                raise ValueError(f"keys has {wanted!r}, but {self.path} has only {list(available)}")
            chosen.update(found)
        chosen.update([*map(next_key, chosen)])
        return [key for key in available if key in chosen]

    def _read(self, number: int, start: int) -> Episode:
        """An episode's steps from `start`, which is 0 unless the last piece `goes_on`."""
        raise NotImplementedError

    def _release(self) -> None:
        """Closes the files that are open. The next `_read` opens them again."""

    def next(self) -> TensorDictBase:
        position, start, episode_id, step_id = self._place
        if position >= len(self.episodes):
            self._release()
            raise StopIteration
        number = self.episodes[position]
        try:
            with reading(self.path):
                episode = self._read(number, start)
        except BaseException:
            self._release()
            raise
        leaves = {key: as_tensor(key, leaf) for key, leaf in episode.leaves.items()}
        try:
            layout = self._layout or Layout.of(leaves)
            self._layout, leaves = layout, layout.check(leaves, episode.length).leaves()
        except (TypeError, ValueError) as error:
            raise BadFile(self.path, f"episode {number} does not fit: {error}. keys= leaves keys out") from error

        # A flag inside a recorded episode ends the stream's, and the rest is another.
        opens = torch.cat([torch.tensor([True]), leaves["terminated"] | leaves["truncated"]])
        opens[-1] |= not episode.goes_on
        part, time = opens.cumsum(0) - 1, torch.arange(episode.length + 1)
        episode_ids = episode_id + part
        step_ids = time - time[opens][part] + (step_id if start else episode.first_step) * (part == 0)
        leaves["env_id"] = torch.full((episode.length,), self._env_id)
        item = to_tensordict(leaves | {"episode_id": episode_ids[:-1], "step_id": step_ids[:-1]}, (episode.length,))
        after = (position, start + episode.length) if episode.goes_on else (position + 1, 0)
        self._place = (*after, int(episode_ids[-1]), int(step_ids[-1]))
        return item

    def _fb_settings(self) -> dict[str, Any]:
        chosen = zlib.crc32(np.array(self.episodes, "<i8").tobytes())
        return {"env_id": self._env_id, "rows": self.rows, "episodes": f"{len(self.episodes)} (checksum {chosen:08x})"}

    def get_state(self) -> State:
        return {"place": self._place}

    def reset(self, initial_state: State | None = None) -> None:
        """Goes back to the first episode, or to a state's place."""
        super().reset(initial_state)
        self._place = initial_state["place"] if initial_state else (0, 0, self._place[2] + (self._place[3] > 0), 0)

    def close(self) -> None:
        super().close()
        self._release()
