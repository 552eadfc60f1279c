"""Copies episodes from Minari datasets into another, with all that those hold of them, read by us or not."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from ...core.files import Folder, import_optional, read_json, reading
from ...system.interrupts import signals_deferred
from ..draft import Draft
from ..hdf5 import Hdf5File
from ..round_trip_notes import Notes
from ..side_files import Renumbering, SideFiles
from .episode_files import MAIN_FILE, MAX_ARROW_STEPS, METADATA, NOTES, own_files_of_minari
from .reader import MinariDataset
from .storing import BATCH_BYTES, EPISODE_OVERHEAD_BYTES, GuardedFile, store_episodes

_EPISODE_ARRAYS = ("observations", "actions", "rewards", "terminations", "truncations", "infos")
_IMPLIED_DETAILS = ("id", "total_steps", *(f"rewards_{name}" for name in ("sum", "mean", "std", "min", "max")))


class Source:
    """A Minari reader that is written, and what its dataset holds besides the rows."""

    def __init__(self, reader: MinariDataset, partial: bool, rows_only: bool) -> None:
        self.rows_only = rows_only
        self.reader, self.files = reader, reader._fb_copy()._fb_files
        notes = self.files.notes
        self.episodes = [n for n in reader.episodes if partial or not (notes and notes.is_partial(n))]
        self.lengths = reader._fb_lengths
        self.side_files: SideFiles | None = None
        if root := self.files.root:
            folder, numbers = Folder(root, METADATA, self.files.follows_links), range(self.files.total_episodes)
            self.side_files = SideFiles(folder, own_files_of_minari(root), numbers, rows_only)

    def beyond_rows(self) -> list[str]:
        """Names what only a copy can carry, and a stream of the reader's rows cannot."""
        if self.rows_only:
            return []
        with closing(self.files) as files:
            details = {name for number in self.episodes for name in files.details(number)}
            lost = [f"each episode's {name}" for name in sorted(details.difference(_IMPLIED_DETAILS))]
            if self.episodes and not self.files.notes and files.whole_episode(self.episodes[0])["infos"]:
                lost.append("the infos of each reset, and any that are no numbers")
            lost += [f"{name} in {MAIN_FILE}" for name in self.beside_episodes()]
        return lost + self.numbered_files()

    def numbered_files(self) -> list[str]:
        return (
            [f"the file {name}" for name in self.side_files.numbered] if self.side_files and not self.rows_only else []
        )

    def beside_episodes(self) -> list[str]:
        """The arrays, groups and attributes at the top of an HDF5 file that are no episodes."""
        if self.files.format != "hdf5":
            return []
        root = import_optional("h5py", "minari").Group(self.files.hdf5().root)
        return [*(name for name in root if not name.startswith("episode_")), *root.attrs]


def why_not_copied(sources: list[Source], env: Any) -> str | None:
    """Returns None if the episodes can be copied as they are stored, and otherwise what stands in the way."""
    if sources[0].rows_only:
        return "rows_only is set"
    if changes := [name for source in sources for name in source.reader.changing_arguments()]:
        return f"the reader's {changes[0]} changes the rows"
    with_spaces = [*(source.reader for source in sources), *([] if env is None else [env])]
    spaces_of = [(each.observation_space, each.action_space) for each in with_spaces]
    if any(each != spaces_of[0] for each in spaces_of):
        return "the spaces differ"
    notes = [source.files.notes for source in sources]
    if all(each is None or (not each.tasks and all(c.key == c.name for c in each.columns)) for each in notes):
        return None  # Minari has a place of its own for each key.
    forms = [each and (each.columns, each.tasks) for each in notes]
    return None if all(form == forms[0] for form in forms) else "the datasets differ in their keys or tasks"


def copy_episodes(sources: list[Source], draft: Draft, data_format: str, metadata: dict[str, Any]) -> Iterator[int]:
    """Yields the length of each episode, once it is written. `metadata` is for the new dataset's metadata.json."""
    first, folder = sources[0], draft.folder / "data"
    notes = first.files.notes and Notes(first.files.notes.columns)
    if notes and any(not source.files.notes or source.files.notes.columns != notes.columns for source in sources):
        notes = None
    episodes = [(source, number) for source in sources for number in source.episodes]
    for new, (source, number) in enumerate(episodes):
        if notes and source.files.notes:
            notes.tasks = source.files.notes.tasks
            notes.copy_episode(new, source.files.notes, number)
    _copy_side_files(sources, draft)

    storage_class = import_optional("minari.dataset.minari_storage", "minari").MinariStorage
    observation_space, action_space = first.reader.observation_space, first.reader.action_space
    storage = storage_class.new(folder, observation_space, action_space, None, data_format, jpeg_encoding=False)
    is_as_stored = {(each.files.format, each.files.is_jpeg) for each in sources} == {(data_format, first.files.is_jpeg)}
    count = 0
    for source in sources:
        with closing(source.files):
            if (others := source.beside_episodes()) and not (is_as_stored and source is first):
                raise ValueError(
                    f"{source.reader.path} has {others} beside its episodes, which only a copy as hdf5 can carry, and "
                    "in a merge only the first dataset's; pass rows_only=True to write just the rows"
                )
            if not is_as_stored:
                yield from _convert(source, storage, count)
            elif data_format == "hdf5":
                yield from _copy_groups(source, folder / MAIN_FILE, count)
            else:
                yield from _copy_folders(source, folder, count)
        count += len(source.episodes)

    steps = sum(source.lengths[number] for source, number in episodes)
    entries = read_json(folder / "metadata.json") | metadata | ({NOTES: notes.to_json()} if notes else {})
    entries |= {"total_episodes": count, "total_steps": steps, "dataset_size": storage.get_size()}
    if is_as_stored:
        del entries["jpeg_encoding"]
        entries |= {} if first.files.is_jpeg is None else {"jpeg_encoding": first.files.is_jpeg}
    (folder / "metadata.json").write_text(json.dumps(entries, default=sorted), "utf-8")


def _copy_side_files(sources: list[Source], draft: Draft) -> None:
    first = 0
    for source in sources:
        keeps_numbers = not first and source.episodes == list(range(source.files.total_episodes))
        if source.side_files:
            source.side_files.copy_to(draft, None if keeps_numbers else Renumbering.of(source.episodes, first, (), {}))
        first += len(source.episodes)


def _copy_groups(source: Source, file: Path, first: int) -> Iterator[int]:
    """The file is closed after each batch, since HDF5's memory grows for as long as it is open."""
    h5py, hdf5, episodes = import_optional("h5py", "minari"), source.files.hdf5(), source.episodes
    root, done = h5py.Group(hdf5.root), 0
    while done < len(episodes):
        start, nbytes = done, 0
        with (
            signals_deferred(),
            GuardedFile(file) as guarded,
            h5py.File(guarded, "a", track_order=True) as target,
            reading(hdf5.path),
        ):
            if not done:
                target.attrs.update(root.attrs)
                _copy_other_members(hdf5, root, target)
            while done < len(episodes) and nbytes < BATCH_BYTES:
                name, new_name = f"episode_{episodes[done]}", f"episode_{first + done}"
                arrays = hdf5.arrays(hdf5.member(hdf5.root, name))  # It refuses links to other files.
                nbytes += EPISODE_OVERHEAD_BYTES + sum(array.get_storage_size() for array in arrays.values())
                root.copy(name, target, new_name)
                target[new_name].attrs["id"] = first + done
                done += 1
        yield sum(source.lengths[number] for number in episodes[start:done])


def _copy_other_members(hdf5: Hdf5File, root: Any, target: Any) -> None:
    for name in hdf5.names(hdf5.root):
        if not name.startswith("episode_") and name not in target:
            hdf5.member(hdf5.root, name)  # It refuses a link to another file.
            root.copy(name, target)


def _copy_folders(source: Source, folder: Path, first: int) -> Iterator[int]:
    for new, number in enumerate(source.episodes, first):
        (folder / str(new)).mkdir(exist_ok=True)
        for file in source.files.files_of(number):
            shutil.copyfile(file, folder / str(new) / file.name)
        details = source.files.details(number) | {"id": new}
        (folder / str(new) / "metadata.json").write_text(json.dumps(details), "utf-8")
        yield source.lengths[number]


def _convert(source: Source, storage: Any, first: int) -> Iterator[int]:
    """Stores the episodes in another of Minari's formats. Their images are decoded, and stored exactly."""
    buffer_class = import_optional("minari.data_collector", "minari").EpisodeBuffer
    remedy = "leave out data_format, or pass rows_only=True to write just the rows"
    for new, number in enumerate(source.episodes, first):
        episode, details = source.files.whole_episode(number), source.files.details(number)
        if others := sorted(set(episode).difference(_EPISODE_ARRAYS)):
            raise ValueError(f"episode {number} of {source.reader.path} has {others}, which would be lost; {remedy}")
        if storage.FORMAT != "hdf5" and source.lengths[number] > MAX_ARROW_STEPS:
            raise ValueError(
                f"episode {number} of {source.reader.path} is too long for {storage.FORMAT}; write it as hdf5"
            )
        try:
            episode["infos"] = _storable(episode["infos"]) or None
            buffer = buffer_class(
                id=new, seed=details.pop("seed", None), options=details.pop("options", None), **episode
            )
            details = {name: value for name, value in details.items() if name not in ("id", "total_steps")}
            store_episodes(storage, [buffer], [details])
        except (TypeError, ValueError, NotImplementedError) as error:
            cause = f"episode {number} of {source.reader.path} cannot be stored as {storage.FORMAT} ({error})"
            raise ValueError(f"{cause}; {remedy}") from None
        yield source.lengths[number]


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
