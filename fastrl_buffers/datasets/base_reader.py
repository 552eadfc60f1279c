"""`Dataset`, the base class of every format's reader: a source that emits a dataset episode by episode."""

import copy
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_int, check_keys
from ..core.files import BadFile, reading
from ..core.layout import Key, Layout, as_tensor, keys_under, to_tensordict
from ..core.pipe import Pipe, State
from ..core.setting_property import Setting
from ..core.steps import FLAGS, IDS, count_ids, next_key
from ..kernels import lanes
from ..system.processes import LoaderWorker, worker_seed

_ALWAYS_READ = ("action", "reward", *FLAGS, "final_obs_missing", "task_index")  # Whatever `keys=` says.


class Episode(NamedTuple):
    """The consecutive steps of one episode, or of a piece of one."""

    leaves: dict[Key, Any]  # An array or tensor `[steps, ...]` for each key.
    first_step: int = 0  # The episode's first `step_id`. It is above 0 if the first steps were lost.
    has_more: bool = False  # Whether another piece of the recorded episode follows.

    @property
    def length(self) -> int:
        return len(self.leaves["reward"])


class ReadPosition(NamedTuple):
    """Where a reader's next row lies in the dataset, and the ids that it will get."""

    episode: int = 0  # An index into `Dataset.episodes`.
    row: int = 0  # Within that episode.
    episode_id: int = 0
    step_id: int = 0


def split_into_transitions(key: Key, values: np.ndarray) -> dict[Key, np.ndarray]:
    """Splits the T+1 values of an episode into the T values of `key` and the T values of `next_<key>`."""
    return {key: values[:-1], next_key(key): values[1:].copy()}


class Dataset(Pipe):
    """A source of a dataset's steps, all on one lane. Each item is an episode, or a piece of a large one.

    `episodes` lists the episodes that are read, by their numbers in the dataset, and `rows` counts their steps. `tasks`
    has the text of each `task_index`. `fps` and the two spaces are None where the dataset does not store them.

    A format's subclass sets `format`, calls `_choose_episodes` and `_choose_keys` when it is built, and writes `_read`.
    """

    _fb_shown = ("_name", "rows")
    format: str
    fps: float | None = None
    observation_space: Space[Any] | None = None
    action_space: Space[Any] | None = None

    def __init__(self, path: Path, env_id: int) -> None:
        super().__init__()
        self.path = path
        self.tasks: dict[int, str] = {}
        self._name = path.resolve().name
        self._env_id = check_int("env_id", env_id, -(2**63))
        self._position = ReadPosition()
        self._layout: Layout | None = None  # Known once an item has been read.

    env_id = Setting("_env_id")

    @property
    def episodes(self) -> list[int]:
        return self._episodes

    @episodes.setter
    def episodes(self, episodes: list[int]) -> None:
        self._episodes = episodes
        self._chosen_in_worker = worker_seed() is not None  # A `worker_init_fn` may share out the episodes itself.

    # For subclasses

    def _read(self, number: int, start: int) -> Episode:
        """Reads episode `number` from its row `start`, which is 0 unless the piece before had `has_more`."""
        raise NotImplementedError

    def _close_files(self) -> None:
        """Closes the files that are open. The next `_read` opens them again."""

    def _choose_episodes(self, episodes: Iterable[int] | None, lengths: Mapping[int, int]) -> None:
        """Sets `episodes` and `rows` from the user's choice, given the length of every episode. Empty ones drop out."""
        if isinstance(episodes, str) or not isinstance(episodes, Iterable | None):
            raise TypeError(f"episodes must be a list of numbers, such as [0, 1], not {episodes!r}")
        requested: Iterable[Any] = lengths if episodes is None else episodes
        chosen = []
        for value in requested:
            number = check_int("episodes", value.item() if isinstance(value, Tensor) else value, 0)
            if number not in lengths:
                known = f"run from {min(lengths)} to {max(lengths)}" if lengths else "are none"
                raise ValueError(f"episodes has {number}, which is not in {self.path}, whose episodes {known}")
            if lengths[number] > 0:
                chosen.append(number)
        self.episodes = chosen
        self.rows = sum(lengths[number] for number in chosen)

    def _choose_keys(self, keys: Iterable[Key] | None, available: Mapping[Key, Key]) -> list[Key]:
        """Returns the stream's keys to read for the user's `keys`.

        `available` maps each key of the stream to its name in the dataset. The user may give either.
        """
        if keys is None:
            return list(available)
        chosen = {key for top in _ALWAYS_READ for key in keys_under(available, top)}
        for wanted in check_keys("keys", keys):
            matches = [
                key
                for key, name in available.items()
                if keys_under([key, next_key(key)], wanted) or f"{name}.".startswith(f"{wanted}.")
            ]
            if not matches and wanted not in (*_ALWAYS_READ, *IDS):
                raise ValueError(f"keys has {wanted!r}, but {self.path} has only {list(available)}")
            chosen.update(matches)
        chosen |= {next_key(key) for key in chosen}
        return [key for key in available if key in chosen]

    # Reading

    def next(self) -> TensorDictBase:
        position = self._position
        if position.episode >= len(self.episodes):
            self._close_files()
            raise StopIteration
        number = self.episodes[position.episode]
        try:
            with reading(self.path):
                episode = self._read(number, position.row)
        except BaseException:
            self._close_files()
            raise
        leaves = self._checked_tensors(episode, number)

        marks = self._count_ids(episode, leaves)
        leaves["env_id"] = torch.full((episode.length,), self._env_id)
        for name in ("episode_id", "step_id"):
            leaves[name] = torch.from_numpy(marks[name][:-1].copy())
        item = to_tensordict(leaves, (episode.length,))

        next_ids = int(marks["episode_id"][-1]), int(marks["step_id"][-1])
        if episode.has_more:
            self._position = ReadPosition(position.episode, position.row + episode.length, *next_ids)
        else:
            self._position = ReadPosition(position.episode + 1, 0, *next_ids)
        return item

    def _checked_tensors(self, episode: Episode, number: int) -> dict[Key, Tensor]:
        """Returns the episode's tensors, which must have the keys, dtypes and shapes of the first episode."""
        leaves = {key: as_tensor(key, leaf) for key, leaf in episode.leaves.items()}
        try:
            layout = self._layout or Layout.of(leaves)
            leaves = layout.check(leaves, episode.length).leaves()
        except (TypeError, ValueError) as error:
            raise BadFile(self.path, f"episode {number} does not fit: {error}. keys= leaves keys out") from error
        self._layout = layout
        return leaves

    def _count_ids(self, episode: Episode, leaves: dict[Key, Tensor]) -> np.ndarray:
        """Returns `lanes.MARK` records with the ids of the episode's rows, and of the row that will follow them.

        A flag inside a recorded episode ends an episode of the stream, and the rest becomes another.
        """
        position = self._position
        marks = np.zeros(episode.length + 1, lanes.MARK)
        marks["episode_id"][0] = position.episode_id
        marks["step_id"][0] = position.step_id if position.row else episode.first_step
        for name in FLAGS:
            marks[name][:-1] = leaves[name].numpy()
        if not episode.has_more:
            marks["truncated"][-2] = True  # The next row starts a new episode, even if this one has no flag.
        count_ids(marks)
        return marks

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        """Gives each DataLoader worker its share of the episodes that are left, on a lane of its own."""
        self._close_files()
        if self._chosen_in_worker:
            return
        if not worker.shares_out:
            worker.warn_of_repeats(str(self.path))
            return
        done = self._position.episode
        self.episodes = self.episodes[:done] + self.episodes[done + worker.number :: worker.workers]
        if worker.number:
            self._position = self._position._replace(row=0)  # Worker 0 finishes the episode that is under way.
        self._env_id = self._env_id * worker.workers + worker.number

    # For the notebook view

    @property
    def _fb_name(self) -> str:
        """The name of the dataset's file or folder."""
        return self._name

    def _fb_peek_layout(self) -> Layout | None:
        """Returns the layout of the rows without their ids, or None if there are no episodes. It does not advance.

        A reader that has read nothing has no open file, so it can be copied, and the copy reads one item.
        """
        if self._layout is not None or not self.episodes:
            return self._layout
        with copy.deepcopy(self) as duplicate:
            duplicate.reset()
            duplicate.next()
            return duplicate._fb_peek_layout()

    # State

    def _fb_settings(self) -> dict[str, Any]:
        checksum = zlib.crc32(np.array(self.episodes, "<i8").tobytes())
        episodes = f"{len(self.episodes)} (checksum {checksum:08x})"
        return {"env_id": self._env_id, "rows": self.rows, "episodes": episodes}

    def get_state(self) -> State:
        return {"place": tuple(self._position)}

    def reset(self, initial_state: State | None = None) -> None:
        """Goes back to the first episode, or to the position in a saved state. `episode_id` goes on counting."""
        super().reset(initial_state)
        if initial_state:
            self._position = ReadPosition(*initial_state["place"])
        else:
            mid_episode = self._position.step_id > 0
            self._position = ReadPosition(episode_id=self._position.episode_id + mid_episode)

    def close(self) -> None:
        super().close()
        self._close_files()
