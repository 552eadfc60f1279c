"""`view_episode` shows one episode in a notebook, with a slider to step through it."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.checks import check_int, check_keys
from ..core.layout import leaves_and_count
from ..core.leaves import Key, as_array, as_objects, as_tensor, keys_under
from ..core.ragged import Ragged, is_text
from ..core.steps import FLAGS, IDS, is_next
from ..datasets.base_reader import Dataset
from ..datasets.concat import flat_names
from ..system.escaping import escaped, escaped_lines
from . import html
from .charts import Series, chart
from .film import film_of, is_image, shrunk
from .html import Markup, View
from .notebook_reprs import format_ranges, name_of
from .step_scan import StepScan, stored_items

_FRAME_BYTES = 2_700_000  # For all frames of a view. Base64 adds a third.
_FRAME_WIDTH = 300  # In pixels, where the pane has room.
_MOST_ENTRIES_CHARTED = 64  # Of one key.
_MOST_NUMBERS_SHOWN = 8
_MOST_CHARACTERS_SHOWN = 300
_CURVES = {"reward": html.GREEN, "value": html.BLUE, "advantage": html.ORANGE}
_STATE = ("obs", "state")
_NOTE_ON_RECORDED_ROWS = "episode_id counts in the order read. To see a dataset's own numbers, view its reader."

# The scripts are the same for every viewer, and hold nothing of the user's.
_ON_SLIDE = (
    "const viewer=this.parentNode;"
    "viewer.querySelectorAll('[data-step]').forEach(panel=>panel.hidden=panel.dataset.step!=this.value);"
    "viewer.querySelectorAll('[data-cursor]').forEach(line=>line.style.left=100*this.value/(+this.max||1)+'%')"
)
# JupyterLab would take the arrow keys to change cells. All other keys, such as Ctrl+S, must still reach it.
_ON_KEY = "if(/^(Arrow|Page|Home|End)/.test(event.key))event.stopPropagation()"

Leaves = dict[Key, np.ndarray]  # The array of a ragged leaf has a string or an array for each entry.


class _Choice(NamedTuple):
    """The episode to show, and where its rows are."""

    title: str
    items: Iterable[Any]
    rows: np.ndarray  # Their positions among the items' rows, in time order.
    step_ids: np.ndarray | None = None  # For rows that may lack them.
    note: str = ""


def view_episode(
    steps: Any,
    env_id: int | None = None,
    episode_id: int | None = None,
    *,
    episode: int | None = None,
    key: Key | list[Key] | None = None,
    max_steps: int = 500,
) -> View:
    """Shows an episode with a slider: its task, its cameras, and charts of its rewards, observations and actions.

    Args:
        steps: A dataset's reader, which stays where it is; or a TensorDict, a list of them, or a buffer.
        env_id, episode_id: The ids in the episode's rows. By default it is the first one that begins among the steps.
        episode: The dataset's own number of the episode, for a reader or its `as_buffer`. By default its first.
        key: The cameras to show, as "obs/images/top", ("obs", "images", "top") or a list of such. By default all.
        max_steps: The greatest number of steps to show.
    """
    max_steps = check_int("max_steps", max_steps)
    reader = steps if isinstance(steps, Dataset) else getattr(steps, "_fb_reader", None)
    has_ids = env_id is not None or episode_id is not None
    if has_ids and (steps is reader or (reader is not None and episode is not None)):
        raise ValueError(
            "leave out env_id and episode_id, and choose a dataset's episode by its own number, as in "
            "view_episode(reader, episode=3)"
        )
    if reader is None and episode is not None:
        raise ValueError(
            f"episode= is a dataset's own number, which a {type(steps).__name__} does not know; pass the dataset's "
            "reader, or choose by the rows' episode_id="
        )
    if reader is None:
        choice = _choose_by_ids(steps, env_id, episode_id)
    elif has_ids:
        choice = _choose_by_ids_in_dataset(reader, env_id, episode_id)
    else:
        choice = _choose_by_number(reader, episode)

    title = choice.title
    if len(choice.rows) > max_steps:
        title += f", of which the first {max_steps:,} are shown"
    leaves, frames = _read_rows(choice.items, choice.rows[:max_steps], key)
    if choice.step_ids is not None:
        leaves["step_id"] = choice.step_ids[:max_steps]
    leaves = _task_column(leaves, getattr(steps, "tasks", None)) | leaves
    names = {} if reader is None else {key: flat_names(own) for key, (_, own) in reader._fb_entry_names().items()}
    return View(_summary(title, choice.note, leaves), _page(title, choice.note, leaves, frames, names))


# Finding the episode


def _choose_by_number(reader: Dataset, episode: int | None) -> _Choice:
    if not reader.episodes:
        raise ValueError(f"steps is a reader without episodes; open {reader.path} with other episodes=")
    number = reader.episodes[0] if episode is None else check_int("episode", episode, 0)
    if number not in reader.episodes:
        raise ValueError(f"episode={number} is not among this reader's, which are {format_ranges(reader.episodes)}")
    length = reader._fb_lengths[number]
    return _Choice(f"{reader.name}, episode {number}: {length:,} steps", _pieces(reader, number), np.arange(length))


def _choose_by_ids(steps: Any, env_id: int | None, episode_id: int | None) -> _Choice:
    scan = StepScan(stored_items("steps", steps), None)
    rows = _find_episode(scan, env_id, episode_id)
    rows = rows[np.argsort(scan.marks["step_id"][rows], kind="stable")]
    note = _NOTE_ON_RECORDED_ROWS if scan.marks["env_id"][rows[0]] < 0 else ""
    return _Choice(_title(scan, rows), stored_items("steps", steps), rows, scan.marks["step_id"][rows], note)


def _choose_by_ids_in_dataset(reader: Dataset, env_id: int | None, episode_id: int | None) -> _Choice:
    """Takes the ids that the rows have in the reader's `as_buffer`. Only that episode's frames are decoded."""
    with reader._fb_copy()._fb_new_frames().numbered_reader() as twin:
        scan = StepScan(twin, None)
    rows = _find_episode(scan, env_id, episode_id)
    starts = np.cumsum([0, *(reader._fb_lengths[number] for number in reader.episodes)])
    place = int(np.searchsorted(starts, rows[0], "right")) - 1
    number = reader.episodes[place]
    title = f"{reader.name}, episode {number}, read as {_title(scan, rows)}"
    return _Choice(title, _pieces(reader, number), rows - starts[place])


def _find_episode(scan: StepScan, env_id: int | None, episode_id: int | None) -> np.ndarray:
    """Returns the positions of the episode's rows, in the order in which they were read."""
    marks = scan.marks
    chosen = np.ones(len(marks), bool)
    for name, requested in (("env_id", env_id), ("episode_id", episode_id)):
        present = marks[name][chosen]
        if requested is None:
            wanted = present[np.argmax(marks["step_id"][chosen] == 0)]
        else:
            wanted = check_int(name, requested, -(2**63))
        if wanted not in present:
            known = _format_numbers(np.unique(present))
            raise ValueError(f"{name}={requested} is not among these steps, which have {known}")
        chosen &= marks[name] == wanted
    rows = np.flatnonzero(chosen)
    starts = np.flatnonzero(marks["step_id"][rows] == marks["step_id"][rows[0]])
    if len(starts) > 1 and not scan.shuffled:
        return rows[: starts[1]]  # The rest is from another run with the same ids.
    return rows


def _title(scan: StepScan, rows: np.ndarray) -> str:
    first = scan.marks[rows[0]]
    title = f"lane {first['env_id']}, episode_id {first['episode_id']}: {len(rows):,} steps"
    if scan.marks["step_id"][rows].min() > 0 or not scan.flagged[rows].any():
        title += " (a part of it)"
    return title


# Reading it


def _pieces(reader: Dataset, number: int) -> Iterator[Any]:
    with reader._fb_with_episodes([number]) as twin:
        yield from twin


def _read_rows(items: Iterable[Any], rows: np.ndarray, requested: Key | list[Key] | None) -> tuple[Leaves, Leaves]:
    """Returns the numbers and text of the rows at these positions, and their frames, in the order of `rows`."""
    parts, cameras, start = [], [], 0
    for item in items:
        leaves, count = leaves_and_count(item)
        index = torch.from_numpy(np.sort(rows[(start <= rows) & (rows < start + count)]) - start)
        if len(index):
            tensors = {key: as_tensor(key, leaf) for key, leaf in leaves.items()}
            images = {key: leaf for key, leaf in tensors.items() if _holds_images(key, leaf)}
            cameras = _choose_cameras(images, requested)
            others = [key for key in tensors if key not in images and not is_next(key)]
            part = {key: _as_column(key, tensors[key][index]) for key in others}
            parts.append(part | {key: shrunk(as_array(key, images[key][index])) for key in cameras})
        start += count
        if start > rows.max():
            break
    ranks = np.argsort(np.argsort(rows))
    joined = {key: np.concatenate([part[key] for part in parts])[ranks] for key in parts[0]}
    frames = {key: joined.pop(key) for key in cameras}
    return joined, frames


def _holds_images(key: Key, leaf: torch.Tensor) -> bool:
    return type(leaf) is not Ragged and is_image(leaf.shape[1:]) and not keys_under([key], "action")


def _choose_cameras(images: Mapping[Key, torch.Tensor], requested: Key | list[Key] | None) -> list[Key]:
    if requested is None:
        in_colour = [key for key, leaf in images.items() if leaf.dtype == torch.uint8 and 3 in leaf.shape[1:]]
        keys = [*keys_under(images, "pixels"), *keys_under(images, "obs"), *in_colour]
        return [key for key in dict.fromkeys(keys) if not is_next(key)]
    by_name = {name_of(key): key for key in images}
    cameras = []
    for key in check_keys("key", requested if isinstance(requested, list) else [requested]):
        if name_of(key) not in by_name:
            raise ValueError(f"key={key!r} is no image of these steps, whose images are {[*by_name]}")
        cameras.append(key if key in images else by_name[name_of(key)])
    return [*dict.fromkeys(cameras)]


def _as_column(key: Key, leaf: torch.Tensor) -> np.ndarray:
    return as_objects(key, leaf) if type(leaf) is Ragged else as_array(key, leaf)


def _task_column(leaves: Leaves, tasks: Mapping[int, str] | None) -> Leaves:
    """Returns the text of each row's `task_index` as `task`, if there is any."""
    if not tasks or "task_index" not in leaves:
        return {}
    texts = [str(tasks.get(index, f"number {index}")) for index in leaves["task_index"].ravel().tolist()]
    return {"task": np.array(texts, object).reshape(leaves["task_index"].shape)}


# Showing it


def _summary(title: str, note: str, leaves: Leaves) -> str:
    if "reward" in leaves and "span" not in leaves and leaves["reward"].dtype != object:
        title += f", with the rewards summing to {_format_numbers(leaves['reward'].sum(0))}"
    texts = [f"{name_of(key)} at first: {_cut(rows.flat[0])}" for key, rows in leaves.items() if is_text(rows)]
    return "\n".join(escaped(line) for line in (title, *texts, note) if line)


def _page(title: str, note: str, leaves: Leaves, frames: Leaves, names: Mapping[Key, list[str]]) -> Markup:
    """`names` has those of each key's entries, where the dataset gives any."""
    curves = [name for name in _CURVES if name in leaves and leaves[name].dtype != object]
    named = [key for key in leaves if names.get(key) and key not in (*_CURVES, *FLAGS, *IDS, "task_index")]
    infos = [key for key in keys_under(leaves, "info") if leaves[key].dtype != object and leaves[key].ndim == 1]
    vectors = [*dict.fromkeys([*infos, *keys_under(leaves, "obs"), *keys_under(leaves, "action"), *named])]
    texts = [key for key, rows in leaves.items() if is_text(rows)]

    panels = _step_panels(leaves, frames, [*texts, "step_id", *vectors, *curves])
    charts = [_curve_charts(leaves, curves), *_entry_charts(leaves, vectors, names)]
    width = max(1, len(frames)) * (_FRAME_WIDTH + 8)
    left = html.tag("div", *panels, style=f"width:{width}px;min-width:0")
    right = html.tag("div", *charts, style="flex:1 1 260px;min-width:0;max-height:540px;overflow-y:auto")
    heading = [html.tag("b", escaped(title)), *([html.tag("div", note)] if note else [])]
    body = html.row(left, right, align="flex-start")
    return html.page(html.tag("div", *heading, *_slider(len(panels)), body, style="max-width:1040px"))


def _step_panels(leaves: Leaves, frames: Leaves, listed_keys: list[Key]) -> list[Markup]:
    """Returns a panel with each step's frames, text and numbers. All but the first are hidden."""
    cameras = [_camera(name_of(key), own, _FRAME_BYTES // len(frames)) for key, own in frames.items()]
    panels = []
    for t in range(len(leaves["step_id"])):
        facts = {escaped(name_of(key)): _format_step(leaves[key][t, ...]) for key in listed_keys}
        facts |= {name: "yes" for name in FLAGS if leaves[name][t]}
        pictures = html.row(*(camera[t] for camera in cameras), align="flex-start")
        hidden = {"hidden": "hidden"} if t else {}
        panels.append(html.tag("div", pictures, html.facts(facts), data_step=t, **hidden))
    return panels


def _camera(name: str, frames: np.ndarray, max_bytes: int) -> list[Markup]:
    """Returns each step's frame under the camera's name."""
    film = film_of(frames, max_bytes)
    sharp = "image-rendering:pixelated;" if film.media_type == "image/png" else ""
    style = f"display:block;width:{_FRAME_WIDTH * film.relative_width:.0f}px;max-width:100%;{sharp}margin:0 0 6px"
    caption = html.tag("div", escaped(name), style="font-size:11px;opacity:.7")
    images = (html.image(image, film.media_type, "The step's frame", style) for image in film.images)
    return [html.tag("div", caption, image, style=f"min-width:0;max-width:{_FRAME_WIDTH}px") for image in images]


def _curve_charts(leaves: Leaves, curves: list[str]) -> Markup:
    return _chart_grid(_chart(name, _entries(leaves[name]), cycle([_CURVES[name]])) for name in curves)


def _entry_charts(leaves: Leaves, keys: list[Key], names: Mapping[Key, list[str]]) -> list[Markup]:
    """Returns a chart for each entry of these keys. A state and an action of the same joints share their charts."""
    entries = {key: _entries(leaves[key]) for key in keys if leaves[key].dtype.kind in "biuf" and leaves[key].size}
    names = {key: own for key, own in names.items() if key in entries and len(own) == len(entries[key])}
    groups: dict[Key, list[Key]] = {key: [key] for key in entries}
    if _STATE in names and names[_STATE] == names.get("action"):
        groups[_STATE] += groups.pop("action")

    parts = []
    for first, group in groups.items():
        count = len(entries[first])
        colours = [html.ORANGE if keys_under([key], "action") else html.BLUE for key in group]
        legend = [html.tag("b", f"— {escaped(name_of(k))}", style=f"color:{c}") for k, c in zip(group, colours)]
        if count > _MOST_ENTRIES_CHARTED:
            legend.append(html.tag("div", f"the first {_MOST_ENTRIES_CHARTED} of {count:,} entries"))
        titles = names.get(first) or _entry_titles(first, leaves[first].shape[1:])
        charts = [
            _chart(escaped(_cut(title)), [entries[key][i] for key in group], colours)
            for i, title in zip(range(_MOST_ENTRIES_CHARTED), titles)
        ]
        parts += [html.row(*legend), _chart_grid(charts)]
    return parts


def _entry_titles(key: Key, shape: tuple[int, ...]) -> Iterator[str]:
    return (f"{name_of(key)}{list(index) if index else ''}" for index in np.ndindex(shape))


def _entries(rows: np.ndarray) -> np.ndarray:
    """Returns `[entries, steps]`."""
    return rows.reshape(len(rows), -1).T


def _chart(title: str, lines: Iterable[np.ndarray], colours: Iterable[str]) -> Markup:
    series = [Series("line", np.arange(len(line)), line, colour) for line, colour in zip(lines, colours)]
    return chart(title, "step", series, 62, cursor=True)


def _chart_grid(charts: Iterable[Markup]) -> Markup:
    return html.tag("div", *charts, style="display:grid;grid-template-columns:repeat(auto-fit,minmax(180px,1fr))")


def _slider(count: int) -> list[Markup]:
    """Returns the slider, and a hint that shows only in an untrusted notebook, where the slider does not work.

    The sanitiser that disables the slider also removes the style sheet that hides the hint. It removes the hint's data
    attribute too, so the style sheet of a trusted notebook in the same window does not hide it.
    """
    handlers = {"oninput": _ON_SLIDE, "onkeydown": _ON_KEY}
    style = "display:block;width:100%;margin:6px 0"
    slider = html.tag("input", type="range", min=0, max=count - 1, value=0, title="step", style=style, **handlers)
    advice = "To use the slider, trust this notebook or run the cell again."
    hint = html.tag("div", advice, data_fastrl_hint="", style="font-style:italic;margin-bottom:6px")
    return [slider, hint, html.tag("style", "[data-fastrl-hint]{display:none}")]


def _format_step(values: np.ndarray) -> str:
    """Returns what one step has under a key: its numbers, or a paragraph for each of its entries."""
    if values.dtype != object:
        return _format_numbers(values)
    entries = [*map(_format_entry, values.flat[:_MOST_NUMBERS_SHOWN]), *["…"] * (values.size > _MOST_NUMBERS_SHOWN)]
    return html.tag("div", *(html.tag("div", entry) for entry in entries), style="white-space:pre-wrap")


def _format_entry(entry: str | np.ndarray) -> str:
    if isinstance(entry, str):
        return escaped_lines(_cut(entry))
    return f"{list(entry.shape)} {_format_numbers(entry)}".rstrip()


def _cut(text: str) -> str:
    if len(text) <= _MOST_CHARACTERS_SHOWN:
        return text
    return f"{text[:_MOST_CHARACTERS_SHOWN]}… ({len(text):,} characters)"


def _format_numbers(values: np.ndarray) -> str:
    flat = values.reshape(-1)
    texts = [f"{value:.3g}" if flat.dtype.kind == "f" else str(value) for value in flat[:_MOST_NUMBERS_SHOWN]]
    if len(flat) > _MOST_NUMBERS_SHOWN:
        texts.append("…")
    return ", ".join(texts)
