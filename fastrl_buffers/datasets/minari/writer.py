"""`write_minari` writes steps as a Minari dataset, through the minari package."""

import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import Space

from ...core.checks import check_bool
from ...core.files import PathLike, as_path, import_optional, read_json
from ...core.iterable_source import spec_behind
from ...core.layout import Layout
from ...core.leaves import Key, key_path, nest
from ...core.steps import FLAGS, next_key
from ...core.tasks import tasks_of
from ..base_reader import Episode
from ..concat import readers_played
from ..draft import Draft, drafting
from ..episode_sorter import EpisodeSorter
from ..replacing import carry_beside_rows, make_room, sources_replaced
from ..round_trip_notes import Column, Notes
from ..single_pass import iterate_once, progress_bar, readers_of
from ..text import require_utf8
from .copying import Source, copy_episodes, why_not_copied
from .episode_files import MAX_ARROW_STEPS, METADATA, NOTES
from .reader import ABOUT_FILES, MinariDataset
from .spaces import TextBounds, is_within_bounds, nested_like, space_leaves, space_to_store
from .storing import in_batches, store_episodes

_CREDITS = ("author", "author_email")


def write_minari(
    steps: Any,
    path: PathLike,
    *,
    data_format: str | None = None,
    env: gym.Env[Any, Any] | str | None = None,
    metadata: Mapping[str, Any] | None = None,
    partial: bool = True,
    overwrite: bool = False,
    rows_only: bool = False,
    progress: bool | None = None,
) -> Path:
    """Writes a finite stream or a buffer as a Minari dataset, which `read_minari` reads back without loss.

    A Minari reader, or a `concat` of such, is copied with all that its dataset holds.

    Args:
        steps: A pipe, an iterable of TensorDicts, or a ReplayBuffer. Its envs may be interleaved.
        path: The folder to create.
        data_format: "hdf5" or "arrow". The default is that of a dataset that is copied, and otherwise "hdf5".
        env: An env or its id, whose spaces and spec are stored. By default the spaces are those of the stepper or
            reader upstream, or else Boxes without bounds.
        metadata: As a Minari reader's, which is the default: the `env_spec`, the reference scores and the credits.
        partial: Whether to keep episodes that lack their start or their end.
        overwrite: Whether to replace a dataset that is at `path`. That happens once the new one is complete.
        rows_only: Whether a copy may leave out what the reader's rows lack, such as the episodes' seeds.
        progress: Whether to show a progress bar. By default it shows once the work has taken 2 s.
    """
    minari = import_optional("minari", "minari")
    root = as_path("path", path)
    if data_format not in (None, "hdf5", "arrow"):
        raise ValueError(f"data_format must be 'hdf5' or 'arrow', not {data_format!r}")
    if isinstance(env, str):
        env = gym.make(env)
        env.close()  # Only its spaces and spec are needed.
    if not isinstance(env, gym.Env | None):
        raise TypeError(f"env must be a gymnasium env or its id, not {type(env).__name__}")
    check_bool("partial", partial)
    entries = _metadata_to_store(steps, metadata, env)
    entries |= {"dataset_id": _dataset_id(root), "minari_version": minari.__version__}

    with drafting(path if isinstance(path, Draft) else root) as draft:
        readers = readers_played(steps, MinariDataset)
        data_format = data_format or (readers[0]._fb_files.format if readers else "hdf5")
        import_optional("h5py" if data_format == "hdf5" else "pyarrow", "minari")
        played = [Source(reader, partial, check_bool("rows_only", rows_only)) for reader in readers]
        replaced = sources_replaced(steps, draft, rows_only) if overwrite else []
        make_room(draft, overwrite, [source.side_files for source in played or replaced if source.side_files])
        obstacle = why_not_copied(played, env) if played else "its rows are to take its place"
        if obstacle is None:
            _copy(played, draft, data_format, entries, progress)
            return root
        for source in played or replaced:
            if isinstance(source, Source) and "keys" in source.reader.changing_arguments() and not replaced:
                carry_beside_rows(source, draft, source.numbered_files(), obstacle)  # `keys` has said what to keep.
            else:
                carry_beside_rows(source, draft, source.beyond_rows(), obstacle)
        with closing(iterate_once("steps", steps, "write_minari", progress)) as items:
            sorter = EpisodeSorter("write_minari", ["obs"], partial)
            _write_steps(sorter, sorter.episodes_of(items), steps, env, draft, data_format, entries)
    return root


def _copy(sources: list[Source], draft: Draft, data_format: str, entries: Any, progress: bool | None) -> None:
    rows = sum(source.lengths[number] for source in sources for number in source.episodes)
    if not rows:
        raise ValueError("write_minari got no whole episode; choose some, or pass partial=True")
    with progress_bar("write_minari", rows, progress) as bar:
        for written in copy_episodes(sources, draft, data_format, entries):
            bar.update(written)


def _write_steps(
    sorter: EpisodeSorter,
    episodes: Iterator[Episode],
    steps: Any,
    env: Any,
    draft: Draft,
    data_format: str,
    entries: Any,
) -> None:
    notes = Notes(_plan_columns(sorter))
    notes.tasks = tasks_of(steps)
    observation_space = _choose_space("obs", "observation_space", sorter.layout, steps, env)
    action_space = _choose_space("action", "action_space", sorter.layout, steps, env)
    storage = import_optional("minari.dataset.minari_storage", "minari").MinariStorage.new(
        draft.folder / "data", observation_space, action_space, None, data_format, jpeg_encoding=False
    )
    bounds = TextBounds([*space_leaves("obs", observation_space), *space_leaves("action", action_space)])
    buffers = _episode_buffers(sorter, episodes, notes, data_format, observation_space, action_space, bounds)
    for batch in in_batches(buffers, sorter.layout.width):
        store_episodes(storage, batch)
    storage.update_metadata(entries | {NOTES: notes.to_json(), "dataset_size": storage.get_size()})
    if bounds:
        _store_spaces(draft, bounds.applied_to("obs", observation_space), bounds.applied_to("action", action_space))


def _store_spaces(draft: Draft, observation_space: Space[Any], action_space: Space[Any]) -> None:
    """Replaces those in metadata.json, which minari's storage does not allow."""
    serialize, file = import_optional("minari.serialization", "minari").serialize_space, draft.folder / METADATA
    entries = {"observation_space": serialize(observation_space), "action_space": serialize(action_space)}
    file.write_text(json.dumps(read_json(file) | entries), "utf-8")


def _metadata_to_store(steps: Any, metadata: Any, env: gym.Env[Any, Any] | None) -> dict[str, Any]:
    """Of several Minari readers upstream, it has all authors, and under `merged_from` what else they disagree on."""
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata must be a mapping such as a reader's, not {type(metadata).__name__}")
    if metadata is None:
        upstream = [node.metadata for node in readers_of(steps) if isinstance(node, MinariDataset)] or [{}]
        metadata = {name: value for name, value in upstream[0].items() if all(o.get(name) == value for o in upstream)}
        differing = [{name: value for name, value in each.items() if name not in metadata} for each in upstream]
        if any(differing):
            metadata["merged_from"] = differing
            for name in _CREDITS:
                if credits := {credit for each in upstream for credit in _as_set(each.get(name))}:
                    metadata[name] = sorted(credits)
    try:
        stored = {
            name: value for name, value in json.loads(json.dumps(dict(metadata))).items() if name not in ABOUT_FILES
        }
    except (TypeError, ValueError) as error:
        raise TypeError(f"metadata must hold only text, numbers, lists and dicts ({error})") from None
    if env is not None:
        stored["env_spec"] = _spec_of(env)
    stored |= {name: _as_set(stored[name]) for name in _CREDITS if name in stored}  # minari takes these as sets.
    for name in ("code_permalink", "algorithm_name"):
        if not isinstance(stored.get(name), str | None):
            raise TypeError(f"metadata's {name} must be text, not {stored[name]!r:.80}")
    return {name: value for name, value in stored.items() if value is not None}


def _as_set(credits: Any) -> set[str]:
    return set(map(str, credits)) if isinstance(credits, list | set) else {credits} - {None}


def _spec_of(env: gym.Env[Any, Any]) -> str | None:
    try:
        return env.spec.to_json() if env.spec else None
    except (TypeError, ValueError) as error:
        warnings.warn(f"env's spec cannot be stored ({error}), so Minari cannot make the env again", stacklevel=4)
        return None


def _choose_space(top: str, attribute: str, layout: Layout, steps: Any, env: gym.Env[Any, Any] | None) -> Space[Any]:
    """Returns the space to store for the keys under `top`: the env's, or else the one that the sources agree on."""
    if env is not None:
        return space_to_store(top, layout.fields, getattr(env, attribute), strict=True)
    return space_to_store(top, layout.fields, getattr(spec_behind(steps), attribute), strict=False)


def _plan_columns(sorter: EpisodeSorter) -> list[Column]:
    """Gives each key of the stream its place in the dataset. A key that Minari has no place for becomes an info."""
    columns: list[Column] = []
    for key in sorter.stored_keys():
        field = sorter.layout.fields[key]
        has_own_place = key_path(key)[0] in ("obs", "action", *FLAGS) or (key == "reward" and not field.shape)
        if has_own_place:
            if any("/" in part or part in ("", ".") for part in key_path(key)):
                raise ValueError(f"write_minari cannot store {key!r}, since HDF5 would take it for a path; rename it")
            columns.append(Column(key, key, field))
        else:
            columns.append(Column(key, _info_name(key, taken=[column.name for column in columns]), field))
    return columns


def _info_name(key: Key, taken: list[Key]) -> Key:
    """Returns a free name among the infos. They are kept flat, since Minari's arrow reader cannot nest them."""
    parts = key_path(key)
    if parts[0] == "info" and len(parts) > 1:
        parts = parts[1:]
    name = re.sub(r"[^\w.-]", "_", ".".join(parts))
    while name in ("", ".") or ("info", name) in taken:
        name += "_"
    return ("info", name)


def _episode_buffers(
    sorter: EpisodeSorter,
    episodes: Iterator[Episode],
    notes: Notes,
    data_format: str,
    observation_space: Space[Any],
    action_space: Space[Any],
    bounds: TextBounds,
) -> Iterator[Any]:
    """Yields each episode as one of minari's `EpisodeBuffer`s, and warns once of each key that leaves its space."""
    buffer_class = import_optional("minari.data_collector", "minari").EpisodeBuffer
    spaces_to_check = {leaf.key: leaf.space for leaf in space_leaves("obs", observation_space)}
    for leaf in space_leaves("action", action_space):
        if leaf.space.dtype.kind != "f":  # Continuous actions are recorded unclipped, so they may be out of bounds.
            spaces_to_check[leaf.key] = leaf.space
    spaces_to_check = {key: space for key, space in spaces_to_check.items() if key not in bounds}

    for number, episode in enumerate(episodes):
        if data_format != "hdf5" and episode.length > MAX_ARROW_STEPS:
            raise ValueError(
                f"an episode has {episode.length:,} steps, but Minari reads only {MAX_ARROW_STEPS:,} back from arrow; "
                "write it as hdf5"
            )
        leaves = notes.record_episode(number, episode)
        for key, space in list(spaces_to_check.items()):
            if not is_within_bounds(leaves[key], space):
                del spaces_to_check[key]
                warnings.warn(f"{key!r} has values outside {space}, the space that is stored; pass env=", stacklevel=3)

        with_final_obs = {key: np.concatenate([leaves[key], leaves[next_key(key)][-1:]]) for key in sorter.obs_keys}
        stored = leaves | with_final_obs
        for column in notes.columns:
            if column.is_text:
                _require_storable_text(column, set(stored[column.key].tolist()), data_format)
        bounds.add(stored)
        tree = nest(stored)
        rewards = leaves["reward"]
        yield buffer_class(
            observations=nested_like(observation_space, tree["obs"]),
            actions=nested_like(action_space, tree["action"]),
            rewards=rewards.reshape(episode.length, -1).sum(1) if rewards.ndim > 1 else rewards,
            terminations=leaves["terminated"],
            truncations=leaves["truncated"],
            infos=_infos(leaves, notes) or None,
        )


def _require_storable_text(column: Column, texts: set[str], data_format: str) -> None:
    require_utf8(column.key, texts)
    for text in texts:
        if data_format == "hdf5" and "\0" in text:
            raise ValueError(
                f"{column.key!r} has a NUL character in {text!r:.60}, which HDF5 cannot hold; remove it, or pass "
                "data_format='arrow'"
            )
        if key_path(column.name)[0] == "info" and text.endswith("\0"):
            raise ValueError(
                f"{column.key!r} has a NUL character at the end of {text!r:.60}, which Minari drops from an info; "
                "remove it"
            )


def _infos(leaves: dict[Key, np.ndarray], notes: Notes) -> dict[str, Any]:
    """Returns the keys that are stored as infos, each with zeros or "" in front for the reset's entry."""
    infos = {}
    for column in notes.columns:
        if key_path(column.name)[0] == "info":
            values = leaves[column.key]
            values = np.concatenate([np.full_like(values[:1], "" if column.is_text else 0), values])
            infos[column.name[1]] = values if column.field.shape else list(values)  # Arrow cannot read a 1-D array.
    return infos


def _dataset_id(root: Path) -> str:
    """Returns Minari's id for the folder. Inside Minari's own folder, the folders above it are its namespace."""
    root = root.resolve()
    minari_home = Path(os.getenv("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    parts = root.relative_to(minari_home).parts if minari_home in root.parents else [root.name]
    name = "/".join(re.sub(r"[^-\w]", "_", part) for part in parts)
    return name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"
