"""`Dataset`, the base class of every format's reader: a source that emits a dataset episode by episode."""

import copy
import zlib
from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from itertools import accumulate
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gymnasium import Space
from tensordict import TensorDictBase
from torch import Tensor

from ..core.checks import check_float, check_float_dtype, check_int, check_keys
from ..core.files import BadFile, PathLike, as_path, reading
from ..core.layout import Layout
from ..core.leaves import Key, as_array, as_tensor, copied, flatten, keys_under
from ..core.pipe import Pipe, State, derived
from ..core.ragged import Ragged, is_text
from ..core.rows import ONE_STEP, Rows, Want, WantEpisodes
from ..core.seeding import Stream, seeded_generator
from ..core.settings import KeptSetting, is_ours
from ..core.spec import Spec
from ..core.steps import FLAGS, IDS, INT, next_key
from ..core.tally import Tally
from ..kernels import lanes
from ..replay.samplers import Sampler
from ..replay.units import Unit
from ..system.processes import LoaderWorker, worker_seed
from .as_buffer import DatasetBuffer
from .frames import CheckedFrames, Frames, frame_numbers
from .renaming import Rename, check_rename, renamed
from .statistics import Stats, as_tensordict, stats_of_items
from .text import names_task, task_of_each_row

_ID_FIELDS: dict[Key, Any] = dict.fromkeys(IDS, INT)
_ALWAYS_READ = ("action", "reward", *FLAGS, "final_obs_missing", "task_index")  # Whatever `keys=` says.


class Episode(NamedTuple):
    """The consecutive steps of one episode, of a piece of one, or of a run of whole episodes."""

    leaves: dict[Key, Any]  # An array or tensor `[steps, ...]` for each key.
    first_step: int = 0  # The episode's first `step_id`. It is above 0 if the first steps were lost.
    has_more: bool = False  # Whether another piece of the recorded episode follows.
    last_rows: np.ndarray | None = None  # Of each episode in a run.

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
    has the text of each `task_index`, and `metadata` what the format holds besides steps. `fps` and the two spaces are
    None where the dataset does not store them.

    For a format of your own, subclass it and write `read_episode`.

    Args:
        path: The dataset's file or folder, which errors name.
        lengths: The number of steps in each episode, as a list or by the episodes' numbers.
        episodes: The numbers of the episodes to read. By default all.
        keys: Those to keep besides actions, rewards and flags. By default all. "task" is the text of `task_index`.
        env_id: The `env_id` of every row.
        rename: `{old: new}`, for the keys that `read_episode` gives.
        float_dtype: The dtype of all floats but the reward. By default they keep their own.
    """

    # Our own formats give no `lengths`. They call `_choose_episodes` and `_choose_keys`, and write `_read`.

    _fb_shown = ("name", "rows")
    _fb_repeats = True
    path: Path
    name: str  # That of the dataset's file or folder.
    tasks: dict[int, str]
    rows: int
    format = "a format of your own"
    fps: float | None = None
    metadata: Mapping[str, Any] = MappingProxyType({})
    observation_space: Space[Any] | None = None
    action_space: Space[Any] | None = None
    _float_dtype: torch.dtype | None = None
    _fb_new_keys: Mapping[Key, Key] = MappingProxyType({})  # For the keys that `_read` gives, and that are renamed.
    _fb_keys: list[Key] | None = None  # Those that a user's own format keeps.
    _fb_adds_task = False  # Whether rows get the text of their `task_index`, as `task`.
    _fb_numbered: tuple[Any, ...] = ()  # The cameras whose rows are `frame_numbers`, in a reader made for `as_buffer`.
    _fb_on_arrays: Any = None  # In such a reader, it is called with the number and the arrays of each episode.
    _reads_runs = False
    _fb_row_bytes = 0  # About the size of a row, if that is known before one has been read.
    _stats: TensorDictBase | None = None
    _share = slice(0, None, 1)  # The indices into `episodes` that are this DataLoader worker's.

    def __init__(
        self,
        path: PathLike,
        lengths: Sequence[int] | Mapping[int, int] = (),
        episodes: Iterable[int] | None = None,
        *,
        keys: Iterable[Key] | None = None,
        env_id: int = -1,
        rename: Rename | None = None,
        float_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.path = as_path("path", path)
        self.tasks: dict[int, str] = {}
        self.name = self.path.resolve().name
        self._env_id = check_int("env_id", env_id, -(2**63))
        self._position = ReadPosition()
        self._layout: Layout | None = None  # Known once an item has been read.
        self._fb_keys = None if keys is None else check_keys("keys", keys)
        self._fb_rename = check_rename(rename)
        self._float_dtype = check_float_dtype(float_dtype)
        if not isinstance(lengths, Iterable):
            raise TypeError(f"lengths must list the steps of each episode, not be {lengths!r}")
        numbered = lengths.items() if isinstance(lengths, Mapping) else enumerate(lengths)
        self._choose_episodes(episodes, {number: check_int("lengths", length, 0) for number, length in numbered})

    env_id = KeptSetting("_env_id")

    @property
    def episodes(self) -> list[int]:
        return self._episodes

    @episodes.setter
    def episodes(self, episodes: list[int]) -> None:
        self._episodes = episodes
        self._chosen_in_worker = worker_seed() is not None  # A `worker_init_fn` may share out the episodes itself.

    @derived
    def spec(self) -> Spec:
        return Spec("steps", "time", None, self.fps, self.tasks or None, self.observation_space, self.action_space)

    def read_episode(self, number: int) -> Mapping[Any, Any]:
        """Returns an episode's arrays by key: `obs`, `action` and any others, each with a row for each step.

        `obs` may have one more row, the final observation. `next_obs`, `reward` and the flags are added if they are
        missing. Text is a list of `str`, and rows that differ in length are a `Ragged`. Of an
        array of images that reads on demand, such as h5py's or a memory map, `as_buffer` reads only the rows it needs.
        """
        raise NotImplementedError(f"{type(self).__name__} must define read_episode(number)")

    def as_buffer(
        self,
        unit: Unit | None = None,
        sampler: Sampler | None = None,
        seed: int | None = None,
        device: torch.device | str | None = None,
    ) -> DatasetBuffer:
        """A read-only ReplayBuffer of all the reader's rows. Images stay in their files until a sample needs them."""
        twin = self._fb_copy()
        twin._fb_adds_task |= names_task(unit) and bool(self.tasks)
        return DatasetBuffer(twin, unit=unit, sampler=sampler, seed=seed, device=device)

    # Curation

    def episode_table(self) -> list[dict[str, Any]]:
        """Lists each episode's own number as `episode`, and its `length`, `return` and `task`. It decodes no video."""
        if not self.episodes:
            return []
        with self._fb_new_frames().numbered_reader() as items:
            return [{"episode": number, **self._summary_of(next(items))} for number in self.episodes]

    def _summary_of(self, item: TensorDictBase) -> dict[str, Any]:
        task = self.tasks.get(int(item["task_index"][0])) if "task_index" in item else None
        if task is None and type(texts := item.get("task", None)) is Ragged and texts.is_text:
            task = str(texts.reshape(-1)[0].item())
        return {"length": len(item), "return": item["reward"].double().sum(0).tolist(), "task": task}

    def without(self, episodes: Iterable[int]) -> Self:
        """A new reader like this one, of its other episodes."""
        dropped = set(self._checked_episodes(episodes, self._fb_lengths))
        return self._fb_with_episodes([number for number in self.episodes if number not in dropped])

    def split(self, validation: float = 0.1, seed: int = 0) -> tuple[Self, Self]:
        """Two new readers, for training and for validation. The second has that share of the episodes, at least one."""
        count = max(1, round(check_float("validation", validation, 0, 1) * len(self.episodes)))
        if count >= len(self.episodes):
            raise ValueError(f"validation={validation} leaves none of {len(self.episodes)} episode(s) to train on")
        chosen = set(seeded_generator(seed, Stream.SPLITS).permutation(self.episodes)[:count].tolist())
        return self.without(chosen), self._fb_with_episodes([number for number in self.episodes if number in chosen])

    def _fb_with_episodes(self, episodes: list[int]) -> Self:
        twin = self._fb_copy()
        twin._choose_episodes(episodes, self._fb_lengths)  # noqa: SLF001
        twin._stats = None  # noqa: SLF001
        return twin

    @property
    def stats(self) -> TensorDictBase:
        """The `mean`, `std`, `min`, `max`, `count` and quantiles of each key, as in `stats["action", "q99"]`.

        They are those of this reader's episodes, and are worked out in one pass. The quantiles are `q01`, `q10`,
        `q50`, `q90` and `q99`. An image's statistics are for each channel, in the units of its rows. Text and
        ragged keys have none.
        """
        if self._stats is None:
            self._stats = as_tensordict(self._work_out_stats() if self.episodes else {})
        return self._stats

    @stats.setter
    def stats(self, stats: Any) -> None:
        self._stats = stats

    # For our own formats

    def _read(self, number: int, start: int) -> Episode:
        """Reads episode `number` from its row `start`, which is 0 unless the piece before had `has_more`."""
        arrays = self._with_frame_numbers(self._fb_arrays(number))
        try:
            return Episode(complete_steps(arrays, self._fb_lengths[number]))
        except (TypeError, ValueError) as error:
            raise BadFile(self.path, f"in episode {number}, {error}") from error

    def _fb_arrays(self, number: int) -> dict[Key, Any]:
        """Returns the arrays that `_read` makes an episode of. Only a format with `EpisodeFrames` needs it."""
        arrays = flatten(self.read_episode(number))
        arrays = {new: arrays[old] for new, old in renamed(arrays, self._fb_rename).items()}
        if self._fb_keys is None:
            return arrays
        return {key: arrays[key] for key in self._choose_keys(self._fb_keys, {key: key for key in arrays})}

    def _with_frame_numbers(self, arrays: dict[Key, Any]) -> dict[Key, Any]:
        if self._fb_on_arrays is not None:
            self._fb_on_arrays(self.episodes[self._position.episode], arrays)
        cameras = [key for key in self._fb_numbered if key in arrays]
        return arrays | {key: frame_numbers(self._position.episode, np.arange(len(arrays[key]))) for key in cameras}

    def _fb_new_frames(self) -> Frames:
        return CheckedFrames(self)

    def _read_run(self, number: int, count: int) -> Episode:
        """Reads `count` whole episodes from that number on. Only a format that `_reads_runs` has this."""
        raise NotImplementedError

    def _longest_run(self, number: int, count: int) -> int:
        """Returns how many of these episodes `_read_run` can take, or 1."""
        return count

    def _work_out_stats(self) -> dict[Key, Stats]:
        with self._fb_copy() as items:
            return stats_of_items(map(flatten, items))

    def _fb_entry_names(self) -> dict[Key, tuple[str, Any]]:
        """What the dataset calls each key and its entries, such as a robot's joints, as far as it says."""
        return {}

    def _fb_copy(self) -> Self:
        """A reader of the same rows, which is at their start and has no open file."""
        twin = copy.copy(self)  # A format's `__getstate__` leaves its open files out.
        twin._position, twin._layout, twin._fb_closed = ReadPosition(), None, False  # noqa: SLF001
        twin._fb_tally, twin._share = Tally(), Dataset._share  # noqa: SLF001
        return twin

    def _fb_rewind(self) -> None:
        """Goes back to the first row, and to the first `episode_id`."""
        self._position = ReadPosition()

    @property
    def _fb_has_advanced(self) -> bool:
        return self._position[:2] != (0, 0)

    def _fb_close_files(self) -> None:
        """Closes the files that are open. The next `_read` opens them again."""

    def _choose_episodes(self, episodes: Iterable[int] | None, lengths: Mapping[int, int]) -> None:
        """Sets `episodes` and `rows` from the user's choice, given the length of every episode. Empty ones drop out."""
        chosen = list(lengths) if episodes is None else self._checked_episodes(episodes, lengths)
        self._fb_lengths = lengths
        self.episodes = [*filter(lengths.__getitem__, chosen)]
        self.rows = sum(map(lengths.__getitem__, chosen))

    def _checked_episodes(self, episodes: Iterable[Any], known: Collection[int]) -> list[int]:
        if isinstance(episodes, str) or not isinstance(episodes, Iterable):
            raise TypeError(f"episodes must be a list of numbers, such as [0, 1], not {episodes!r}")
        numbers = []
        for value in episodes:
            numbers.append(check_int("episodes", value.item() if isinstance(value, Tensor) else value, 0))
            if numbers[-1] not in known:
                span = f"run from {min(known)} to {max(known)}" if known else "are none"
                raise ValueError(f"episodes has {numbers[-1]}, which is not in {self.path}, whose episodes {span}")
        return numbers

    def _choose_renamed(self, keys: Iterable[Key] | None, rename: Rename | None, present: Iterable[Key]) -> set[Key]:
        """Returns those of `_read`'s keys `present` that the user's `keys` want, and notes their new names."""
        old_by_new = renamed(present, check_rename(rename), drops=keys is not None)
        for key in keys_under(old_by_new, "obs"):
            if next_key(key) not in old_by_new:
                raise ValueError(
                    f"rename makes {old_by_new[key]!r} an observation, but {self.path} lacks its next value"
                )
        self._fb_new_keys = {old: new for new, old in old_by_new.items() if old != new}
        return {old_by_new[key] for key in self._choose_keys(keys, old_by_new)}

    def _choose_keys(self, keys: Iterable[Key] | None, available: Mapping[Key, Key]) -> list[Key]:
        """Returns the stream's keys to read for the user's `keys`.

        `available` maps each key of the stream to its name in the dataset. The user may give either, and
        "task" for the text of `task_index`.
        """
        if keys is None:
            return list(available)
        chosen = {key for top in _ALWAYS_READ for key in keys_under(available, top)}
        for wanted in check_keys("keys", keys):
            matches = [
                key
                for key, name in available.items()
                if keys_under([key, next_key(key), name], wanted) or f"{name}.".startswith(f"{wanted}.")
            ]
            if not matches and wanted == "task" and "task_index" in available and self.tasks:
                self._fb_adds_task = True
            elif not matches and wanted not in (*_ALWAYS_READ, *IDS):
                raise ValueError(f"keys has {wanted!r}, but {self.path} has only {list(available)}")
            chosen.update(matches)
        chosen |= {next_key(key) for key in chosen}
        return [key for key in available if key in chosen]

    # Reading

    def pull(self, want: Want = ONE_STEP) -> Rows:
        position = self._position
        if not position.row:
            others = (self._share.start - position.episode) % self._share.step
            position = position._replace(episode=position.episode + others)
        if position.episode >= len(self.episodes):
            self._fb_close_files()
            raise StopIteration
        number, count = self.episodes[position.episode], self._episodes_that_fit(position.episode, want)
        try:
            with reading(self.path) if is_ours(type(self)) else nullcontext():  # A user's own errors stay as they are.
                episode = self._read(number, position.row) if count == 1 else self._read_run(number, count)
        except BaseException:
            self._fb_close_files()
            raise
        rows = self._checked_rows(episode, number)

        episode_id, step_id = self._count_ids(episode, rows)
        layout = rows.layout.with_fields(rows.layout.fields | _ID_FIELDS)
        ids = [np.full(rows.count, self._env_id, np.int64), episode_id[:-1], step_id[:-1]]
        columns = dict(zip(rows.layout.keys, rows.values))
        columns.update(zip(IDS, ids if type(rows.values[0]) is np.ndarray else map(torch.from_numpy, ids)))
        next_ids = int(episode_id[-1]), int(step_id[-1])
        if episode.has_more:
            self._position = ReadPosition(position.episode, position.row + rows.count, *next_ids)
        else:
            self._position = ReadPosition(position.episode + count, 0, *next_ids)
        return Rows(layout, rows.count, [*columns.values()])

    def _episodes_that_fit(self, first: int, want: Want) -> int:
        """Returns how many of `episodes` it reads at once from this index on, which is at least 1."""
        if not self._reads_runs or type(want) is not WantEpisodes or self._share.step > 1:
            return 1
        numbers = self.episodes[first : first + want.rows // self._fb_lengths[self.episodes[first]]]
        if len(numbers) < 2:
            return 1
        count = bisect_right([*accumulate(map(self._fb_lengths.__getitem__, numbers))], want.rows)
        if numbers[:count] != [*range(numbers[0], numbers[0] + count)]:
            count = next(place for place, number in enumerate(numbers) if number != numbers[0] + place)
        return self._longest_run(numbers[0], count)

    def _checked_rows(self, episode: Episode, number: int) -> Rows:
        """Returns the episode's rows, which must have the keys, dtypes and shapes of the first episode."""
        leaves = episode.leaves
        if self._fb_new_keys:
            leaves = {self._fb_new_keys.get(key, key): leaf for key, leaf in leaves.items()}
        if self._fb_adds_task and "task_index" in leaves and not keys_under(leaves, "task"):
            leaves = leaves | {"task": task_of_each_row(leaves["task_index"], self.tasks)}
        if self._float_dtype is not None:
            leaves = {key: self._fb_with_float_dtype(key, as_tensor(key, leaf)) for key, leaf in leaves.items()}
        try:
            layout = self._layout or Layout.of(leaves)
            rows = layout.check(leaves, episode.length)
        except (TypeError, ValueError) as error:
            raise BadFile(self.path, f"episode {number} does not fit: {error}. keys= leaves keys out") from error
        self._layout = layout
        return rows

    def _fb_with_float_dtype(self, key: Key, leaf: Tensor) -> Tensor:
        if self._float_dtype and leaf.is_floating_point() and key != "reward":
            return leaf.to(self._float_dtype)
        return leaf

    def _count_ids(self, episode: Episode, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Returns the `episode_id` and `step_id` of the rows, and of the row that will follow them.

        A flag inside a recorded episode ends an episode of the stream, and the rest becomes another.
        """
        position = self._position
        episode_id, step_id = np.empty(rows.count + 1, np.int64), np.empty(rows.count + 1, np.int64)
        episode_id[0], step_id[0] = position.episode_id, position.step_id if position.row else episode.first_step
        ends = np.logical_or(*map(rows.array, FLAGS))
        if not episode.has_more:  # The next row starts a new episode, even if this one has no flag.
            ends[-1 if episode.last_rows is None else episode.last_rows] = True
        lanes.number_one_lane(ends, episode_id, step_id)
        return episode_id, step_id

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        """Gives each DataLoader worker its share of the episodes that are left, on a lane of its own."""
        self._fb_close_files()
        if self._chosen_in_worker or not worker.takes_a_share_of(str(self.path)):
            return
        self._share = slice(worker.number, None, worker.workers)
        if worker.number and self._position.row:  # Worker 0 finishes the episode that is under way.
            self._position = self._position._replace(episode=self._position.episode + 1, row=0)
        self._env_id = self._env_id * worker.workers + worker.number

    # For the notebook view

    def _fb_peek_layout(self) -> Layout | None:
        """Returns the layout of the rows without their ids, or None if there are no episodes. It does not advance."""
        if self._layout is not None or not self.episodes:
            return self._layout
        with self._fb_copy() as twin:
            twin.next()
            return twin._fb_peek_layout()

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
        self._fb_close_files()


# Completes the arrays of one recorded episode into the rows of the step stream.


def complete_steps(arrays: Mapping[Any, Any], length: int, last_rows: np.ndarray | None = None) -> dict[Key, Any]:
    """Adds what an episode of `length` steps lacks: `next_obs`, a reward of 0, and the flags.

    With one more observation than steps, that is the final one. Otherwise the last `next_obs` repeats `obs`, under
    `final_obs_missing`. The last step is truncated if it has no flag, and nothing shows that the episode went on.
    The steps may be those of several episodes, with these `last_rows`, if they have their `next_obs`.
    """
    leaves = {key: _as_column(key, leaf) for key, leaf in flatten(arrays).items() if key not in IDS}
    is_last = np.zeros(length, np.bool_)
    is_last[slice(-1, None) if last_rows is None else last_rows] = True
    is_cut_off = "truncated" not in leaves
    for key in keys_under(leaves, "obs"):
        values = leaves[key]
        if next_key(key) not in leaves and values.ndim:
            if len(values) == length:
                values = values[np.arange(length + 1).clip(max=length - 1)]
                leaves["final_obs_missing"], is_cut_off = is_last, True
            leaves[key], leaves[next_key(key)] = values[:-1], copied(values[1:])

    zeros = np.zeros(length, np.bool_)
    reward = leaves.get("reward", zeros)
    leaves["reward"] = (reward[:, 0] if reward.shape[1:] == (1,) else reward).astype(np.float32)
    for name in FLAGS:
        flags = leaves.get(name, zeros)
        leaves[name] = (flags[:, 0] if flags.shape[1:] == (1,) else flags).astype(np.bool_)
    for key, leaf in leaves.items():
        if leaf.shape[:1] != (length,) or (key in FLAGS and leaf.ndim > 1):
            raise ValueError(f"{key!r} has the shape {list(leaf.shape)}, but the episode has {length} steps")
    if is_cut_off:
        leaves["truncated"] |= is_last & ~leaves["terminated"]
    return leaves


def _as_column(key: Key, leaf: Any) -> Any:
    """Returns an array of numbers, or a Ragged."""
    is_ragged = (type(leaf) is Ragged or is_text(leaf)) and key not in ("reward", *FLAGS)
    return as_tensor(key, leaf) if is_ragged else as_array(key, leaf)
