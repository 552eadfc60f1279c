"""`read_demo` reads ML-Agents demonstrations, in the layout of 0.9 and in the current one.

A `.demo` file is a header, the brain settings and then one record for each moment, each a protobuf message.

Unity writes a record before the agent decides, so the action for an observation is in the next record. The exception
is the demos that Unity converted from the old layout and still ships. Their actions were moved one record up, which
left the last record without one. They are older than the separate fields for continuous and discrete actions.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core.files import BadFile, PathLike, as_path, reading, require_file
from ...core.leaves import Key
from ...system.escaping import errors_escaped
from ..base_reader import Dataset, Episode, split_into_transitions
from ..renaming import Rename
from ..wrong_format import wrong_format_error
from .records import BrainSettings, HeaderField, Message, Record, read_length_prefixed

_BRAIN_OFFSET = 33  # The header is padded to this many bytes.


def read_demo(
    path: PathLike,
    episodes: Iterable[int] | None = None,
    *,
    keys: Iterable[Key] | None = None,
    env_id: int = -1,
    rename: Rename | None = None,
    float_dtype: torch.dtype | None = None,
) -> Dataset:
    """Opens an ML-Agents `.demo` file, or all of those in a folder, as a source of steps. Each item is an episode.

    Args:
        path: The file or folder.
        episodes: The numbers of the episodes to read, counted over all files. By default all.
        keys: The observations and action masks to keep. By default all.
        env_id: The `env_id` of every row.
        rename: `{old: new}`, for keys and what lies below them, such as `{"obs": ("obs", "state")}`.
        float_dtype: The dtype of all floats but the reward. By default they keep their own.
    """
    path = as_path("path", path)
    with errors_escaped():
        if path.is_file() and path.suffix.lower() != ".demo" and not _looks_like_demo(require_file(path)):
            raise wrong_format_error(path)
        return DemoDataset(path, episodes, keys, env_id, rename, float_dtype)


def demo_files(folder: Path) -> list[Path]:
    """Returns a folder's `.demo` files. Hidden ones are left out: on some disks macOS adds a `._name` for each file."""
    return sorted(file for file in folder.iterdir() if file.suffix.lower() == ".demo" and file.name[0] != ".")


@contextmanager
def _memory_mapped(file: Path) -> Iterator[mmap]:
    with reading(file), file.open("rb") as handle, mmap(handle.fileno(), 0, access=ACCESS_READ) as data:
        yield data


def _read_message(data: mmap, offset: int) -> Message:
    return Message(read_length_prefixed(data, offset)[0])


def _looks_like_demo(file: Path) -> bool:
    """Returns whether the file begins with a header and brain settings. The format has no signature to check."""
    try:
        with _memory_mapped(file) as data:
            _read_message(data, 0)
            settings, offset = read_length_prefixed(data, _BRAIN_OFFSET)
            BrainSettings.parse(Message(settings), _read_message(data, offset))
    except BadFile:
        return False
    return True


class _EpisodeLocation(NamedTuple):
    """Where an episode's records lie. It has one step fewer than records, since the last record only ends a step."""

    file: Path
    offset: int
    record_count: int
    brain: BrainSettings
    is_converted: bool = False  # Whether each record holds its own action, and not the one that led to it.


class DemoDataset(Dataset):
    """The source that `read_demo` returns."""

    format = "ML-Agents demonstration"

    def __init__(
        self,
        path: Path,
        episodes: Iterable[int] | None,
        keys: Iterable[Key] | None,
        env_id: int,
        rename: Rename | None,
        float_dtype: torch.dtype | None,
    ) -> None:
        super().__init__(path, env_id=env_id, float_dtype=float_dtype)
        files = demo_files(path) if path.is_dir() else [path]
        if not files:
            raise FileNotFoundError(f"{path} holds no .demo file; name a file, or the folder that has them")
        self._has_action_masks = False  # Whether any record of any file has one.
        self._locations: list[_EpisodeLocation] = []
        for file in files:
            self._locations += self._find_episodes(require_file(file, "check the path"))
        self._choose_episodes(episodes, {i: location.record_count - 1 for i, location in enumerate(self._locations)})
        self._keys = self._choose_renamed(keys, rename, self._common_keys())

    def _find_episodes(self, file: Path) -> list[_EpisodeLocation]:
        """Walks through a file's records, and returns each episode that has a step."""
        with _memory_mapped(file) as data:
            header = _read_message(data, 0)
            version = header.integer(HeaderField.API_VERSION)
            if version not in (0, 1):
                raise BadFile(file, f"its api_version {version} is unknown, so it is no demo or a newer one")
            settings, offset = read_length_prefixed(data, _BRAIN_OFFSET)
            total = header.integer(HeaderField.RECORD_COUNT)
            if total < 1:
                raise BadFile(file, "its header counts no steps, so the recording was not closed; record it again")
            brain = BrainSettings.parse(Message(settings), _read_message(data, offset))

            locations = []
            episode_offset = offset
            record_count = 0
            has_typed_actions = Record(read_length_prefixed(data, offset)[0], brain).has_typed_action
            for i in range(total):
                if offset >= len(data):
                    raise BadFile(file, f"it is cut off after {i:,} of the {total:,} records in its header")
                record_data, offset = read_length_prefixed(data, offset)
                record = Record(record_data, brain)
                record_count += 1
                self._has_action_masks |= record.has_action_mask
                if record.done or i == total - 1:
                    if record_count > 1:
                        locations.append(_EpisodeLocation(file, episode_offset, record_count, brain))
                    last_episode_offset, episode_offset = episode_offset, offset
                    record_count = 0
            if brain.is_old_layout or record.has_action:
                return locations
            if not has_typed_actions:
                return [location._replace(is_converted=True) for location in locations]
        if locations and locations[-1].offset == last_episode_offset:  # The last step's action was not recorded.
            locations[-1] = locations[-1]._replace(record_count=locations[-1].record_count - 1)
        return [location for location in locations if location.record_count > 1]

    def _common_keys(self) -> list[Key]:
        """Returns the keys of the rows, and raises unless all files agree on them and on their dtypes and shapes."""
        fields_by_file: dict[Path, dict[Key, str]] = {}
        for location in self._locations:
            if location.file not in fields_by_file:
                first_step = self._read_all_keys(location._replace(record_count=2))
                fields = {key: f"{leaf.dtype}{list(leaf.shape[1:])}" for key, leaf in first_step.items()}
                fields_by_file[location.file] = fields
        expected = next(iter(fields_by_file.values()), {})
        for file, fields in fields_by_file.items():
            if fields != expected:
                raise BadFile(file, f"it has {fields}, but the files before it have {expected}; read them apart")
        return list(expected)

    def _read(self, number: int, start: int) -> Episode:
        return Episode(self._with_frame_numbers(self._fb_arrays(number)))

    def _fb_arrays(self, number: int) -> dict[Key, Any]:
        leaves = self._read_all_keys(self._locations[number])
        return {key: leaf for key, leaf in leaves.items() if key in self._keys}

    def _read_all_keys(self, location: _EpisodeLocation) -> dict[Key, np.ndarray]:
        with _memory_mapped(location.file) as data:
            records = []
            offset = location.offset
            for _ in range(location.record_count):
                record_data, offset = read_length_prefixed(data, offset)
                records.append(Record(record_data, location.brain))
            last = records[-1]

            seen = [record.observations() for record in records[:-1]]
            final = _final_observations(last, seen[-1])
            leaves = _as_transitions([*seen, final or seen[-1]])
            acting_records = records[:-1] if location.is_converted else records[1:]
            actions = [record.action() for record in acting_records]
            leaves |= {key: np.stack([action[key] for action in actions]) for key in actions[0]}
            if self._has_action_masks:
                leaves |= split_into_transitions("action_mask", np.stack([record.action_mask() for record in records]))
                leaves["next_action_mask"][-1] |= last.done  # A done record repeats the mask before it.

            done = np.zeros(len(records) - 1, np.bool_)
            done[-1] = last.done
            return leaves | {
                "reward": np.array([record.reward for record in records[1:]], np.float32),
                "terminated": done & (not last.timed_out),
                "truncated": done & last.timed_out,
                "final_obs_missing": done & (final is None),
            }


def _final_observations(last: Record, before: list[np.ndarray]) -> list[np.ndarray] | None:
    """Returns what the agent saw at an episode's last record, or None if the record does not tell.

    What a done record holds depends on the version of Unity's package: at first the next episode's start, then a
    repeat of the record before, then cleared sensors, and from 1.9.1 the final observation. A file has no version, but
    sensors have names from 1.9.0, which is the only such version to clear them.
    """
    if not last.done:
        return last.observations()
    if not last.names_its_sensors:
        return None
    final = last.observations()
    pairs = list(zip(before, final, strict=True))
    is_cleared = any(old.any() and not new.any() for old, new in pairs)
    is_repeated = all(np.array_equal(old, new) for old, new in pairs)
    return None if is_cleared or is_repeated else final


def _as_transitions(by_record: list[list[np.ndarray]]) -> dict[Key, np.ndarray]:
    """Returns `obs` and `next_obs`, given each record's observations."""
    by_sensor = [np.stack(values) for values in zip(*by_record, strict=True)]
    leaves: dict[Key, np.ndarray] = {}
    for i, values in enumerate(by_sensor):
        leaves |= split_into_transitions("obs" if len(by_sensor) == 1 else ("obs", str(i)), values)
    return leaves
