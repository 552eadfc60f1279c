"""Copies episodes from Minari datasets into another, with all that those hold of them, read by us or not."""

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from ...core.files import Folder, import_optional, read_json, reading
from ...system.interrupts import signals_deferred
from ..draft import Draft
from ..round_trip_notes import Notes
from ..side_files import Renumbering, SideFiles
from .full_disk_guard import GuardedFile, store_episodes
from .reader import MAIN_FILE, MAX_ARROW_STEPS, METADATA, NOTES, MinariDataset, own_files_of_minari
from .spaces import space_leaves

_BATCH_BYTES = 16 << 20
_EPISODE_OVERHEAD_BYTES = 1 << 16
_EPISODE_ARRAYS = ("observations", "actions", "rewards", "terminations", "truncations", "infos")
_IMPLIED_DETAILS = ("id", "total_steps", *(f"rewards_{name}" for name in ("sum", "mean", "std", "min", "max")))


class Source:
    """A Minari reader that is written, and what its dataset holds besides the rows."""

    def __init__(self, reader: MinariDataset, partial: bool) -> None:
        self.reader, self.stored = reader, reader._fb_stored
        notes = self.stored.notes
        partial_episodes = {*notes.first_steps, *notes.unfinished} if notes and not partial else set()
        self.episodes = [number for number in reader.episodes if number not in partial_episodes]
        self.side_files: SideFiles | None = None
        if root := self.stored.root:
            self.side_files = SideFiles(Folder(root, METADATA, self.stored.follows_links), own_files_of_minari(root))

    def beyond_rows(self) -> list[str]:
        """Names what only a copy can carry, and a stream of the reader's rows cannot."""
        reader = self.reader
        leaves = (*space_leaves("obs", reader.observation_space), *space_leaves("action", reader.action_space))
        lost = [f"the Text {leaf.key!r}" for leaf in leaves if isinstance(leaf.space, spaces.Text)]
        with reader._fb_copy() as twin:
            details = {name for number in self.episodes for name in twin._fb_episode_details(number)}
            lost += [f"each episode's {name}" for name in sorted(details.difference(_IMPLIED_DETAILS))]
            if self.episodes and not self.stored.notes and twin._fb_episode_as_stored(self.episodes[0])["infos"]:
                lost.append("the infos of each reset, and any that are no numbers")
        return lost + [f"the file {name}" for name in (self.side_files.by_episode if self.side_files else ())]


def why_not_copied(sources: list[Source], env: Any) -> str | None:
    """Returns None if the episodes can be copied as they are stored, and otherwise what stands in the way."""
    if changes := [name for source in sources for name in source.reader._fb_changes()]:
        return f"the reader's {changes[0]} changes the rows"
    with_spaces = [*(source.reader for source in sources), *([] if env is None else [env])]
    spaces_of = [(each.observation_space, each.action_space) for each in with_spaces]
    if any(each != spaces_of[0] for each in spaces_of):
        return "the spaces differ"
    notes = [source.stored.notes for source in sources]
    forms = [each and (each.columns, each.tasks) for each in notes]
    return None if all(form == forms[0] for form in forms) else "the datasets differ in their keys or tasks"


def copy_episodes(sources: list[Source], draft: Draft, data_format: str, metadata: dict[str, Any]) -> Iterator[int]:
    """Yields the length of each episode, once it is written. `metadata` is for the new dataset's metadata.json."""
    first, folder = sources[0], draft.folder / "data"
    notes = first.stored.notes and Notes(first.stored.notes.columns)
    episodes = [(source, number) for source in sources for number in source.episodes]
    for new, (source, number) in enumerate(episodes):
        if notes and source.stored.notes:
            notes.tasks = source.stored.notes.tasks
            notes.copy_episode(new, source.stored.notes, number)
    _copy_side_files(sources, draft)

    storage_class = import_optional("minari.dataset.minari_storage", "minari").MinariStorage
    observation_space, action_space = first.reader.observation_space, first.reader.action_space
    storage = storage_class.new(folder, observation_space, action_space, None, data_format, jpeg_encoding=False)
    is_as_stored = all(source.stored.form == (data_format, first.stored.form[1]) for source in sources)
    count = 0
    for source in sources:
        with source.reader._fb_copy() as reader:
            if not is_as_stored:
                yield from _convert(reader, source.episodes, storage, count)
            elif data_format == "hdf5":
                yield from _copy_groups(reader, source.episodes, folder / MAIN_FILE, count)
            else:
                yield from _copy_folders(reader, source.episodes, folder, count)
        count += len(source.episodes)

    steps = sum(source.reader._fb_lengths[number] for source, number in episodes)
    entries = read_json(folder / "metadata.json") | metadata | ({NOTES: notes.to_json()} if notes else {})
    entries |= {"total_episodes": count, "total_steps": steps, "dataset_size": storage.get_size()}
    if is_as_stored:
        del entries["jpeg_encoding"]
        entries |= {} if first.stored.form[1] is None else {"jpeg_encoding": first.stored.form[1]}
    (folder / "metadata.json").write_text(json.dumps(entries, default=sorted), "utf-8")


def _copy_side_files(sources: list[Source], draft: Draft) -> None:
    first = 0
    for source in sources:
        numbers: dict[int, list[int]] = {}
        for new, old in enumerate(source.episodes, first):
            numbers.setdefault(old, []).append(new)
        keeps_numbers = not first and source.episodes == list(range(source.stored.total_episodes))
        if source.side_files:
            source.side_files.copy_to(draft, None if keeps_numbers else Renumbering(numbers, {}))
        first += len(source.episodes)


def _copy_groups(reader: MinariDataset, episodes: list[int], file: Path, first: int) -> Iterator[int]:
    """The file is closed after each batch, since HDF5's memory grows for as long as it is open."""
    h5py, source = import_optional("h5py", "minari"), reader._fb_hdf5()
    root, done = h5py.Group(source.root), 0
    while done < len(episodes):
        start, nbytes = done, 0
        with (
            signals_deferred(),
            GuardedFile(file) as guarded,
            h5py.File(guarded, "a", track_order=True) as target,
            reading(source.path),
        ):
            if not done:
                target.attrs.update(root.attrs)
                _copy_other_members(source, root, target)
            while done < len(episodes) and nbytes < _BATCH_BYTES:
                name, new_name = f"episode_{episodes[done]}", f"episode_{first + done}"
                arrays = source.arrays(source.member(source.root, name))  # It refuses links to other files.
                nbytes += _EPISODE_OVERHEAD_BYTES + sum(array.get_storage_size() for array in arrays.values())
                root.copy(name, target, new_name)
                target[new_name].attrs["id"] = first + done
                done += 1
        yield sum(reader._fb_lengths[number] for number in episodes[start:done])


def _copy_other_members(source: Any, root: Any, target: Any) -> None:
    for name in source.names(source.root):
        if not name.startswith("episode_") and name not in target:
            source.member(source.root, name)
            root.copy(name, target)


def _copy_folders(reader: MinariDataset, episodes: list[int], folder: Path, first: int) -> Iterator[int]:
    for new, number in enumerate(episodes, first):
        (folder / str(new)).mkdir()
        for file in reader._fb_episode_files(number):
            shutil.copyfile(file, folder / str(new) / file.name)
        details = reader._fb_episode_details(number) | {"id": new}
        (folder / str(new) / "metadata.json").write_text(json.dumps(details), "utf-8")
        yield reader._fb_lengths[number]


def _convert(reader: MinariDataset, episodes: list[int], storage: Any, first: int) -> Iterator[int]:
    """Stores the episodes in another of Minari's formats. Their images are decoded, and stored exactly."""
    buffer_class = import_optional("minari.data_collector", "minari").EpisodeBuffer
    remedy = "leave out data_format, or pass rows_only=True to write just the rows"
    for new, number in enumerate(episodes, first):
        episode, details = reader._fb_episode_as_stored(number), reader._fb_episode_details(number)
        if others := sorted(set(episode).difference(_EPISODE_ARRAYS)):
            raise ValueError(f"episode {number} of {reader.path} has {others}, which would be lost; {remedy}")
        if storage.FORMAT != "hdf5" and reader._fb_lengths[number] > MAX_ARROW_STEPS:
            raise ValueError(f"episode {number} of {reader.path} is too long for {storage.FORMAT}; write it as hdf5")
        try:
            episode["infos"] = _storable(episode["infos"]) or None
            buffer = buffer_class(
                id=new, seed=details.pop("seed", None), options=details.pop("options", None), **episode
            )
            details = {name: value for name, value in details.items() if name not in ("id", "total_steps")}
            store_episodes(storage, [buffer], [details])
        except (TypeError, ValueError, NotImplementedError) as error:
            cause = f"episode {number} of {reader.path} cannot be stored as {storage.FORMAT} ({error})"
            raise ValueError(f"{cause}; {remedy}") from None
        yield reader._fb_lengths[number]


def _storable(infos: Any) -> Any:
    """Gives infos a form that all of Minari's formats can read back: dicts of arrays, or of lists of scalars."""
    if isinstance(infos, np.ndarray) and infos.ndim == 1 and len(infos) and isinstance(infos[0], Mapping):
        infos = {name: np.array([entry[name] for entry in infos]) for name in infos[0]}
    if isinstance(infos, Mapping):
        return {name: _storable(values) for name, values in infos.items()}
    if not isinstance(infos, np.ndarray) or infos.ndim != 1:
        return infos
    if infos.dtype.kind in "biuf":
        return list(infos)
    return [value.decode() if isinstance(value, bytes) else value for value in infos.tolist()]
