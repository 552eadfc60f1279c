"""`view_episode` shows one episode in a notebook, with a slider to step through it."""

import math
from typing import Any

import numpy as np
import torch

from ..core.checks import check_int, check_keys
from ..core.layout import leaves_and_count
from ..core.leaves import Key, as_array, as_objects, as_tensor, key_path, keys_under
from ..core.ragged import Ragged, is_text
from ..core.steps import FLAGS, is_next
from ..datasets.images import encode_png
from ..system.escaping import escaped, escaped_lines
from . import html
from .charts import Series, chart
from .html import Markup, View
from .step_scan import StepScan, stored_items

_MAX_FRAME_SIDE = 320  # A larger frame is scaled down to at most this many pixels each way.
_PANEL_WIDTH = 300  # Of a step's frame and numbers, in pixels, where the pane has room.
_MOST_NUMBERS_SHOWN = 8
_MOST_CHARACTERS_SHOWN = 300

# The scripts are the same for every viewer, and hold nothing of the user's.
_ON_SLIDE = (
    "const viewer=this.parentNode;"
    "viewer.querySelectorAll('[data-step]').forEach(panel=>panel.hidden=panel.dataset.step!=this.value);"
    "viewer.querySelectorAll('[data-cursor]').forEach(line=>line.style.left=100*this.value/(+this.max||1)+'%')"
)
# JupyterLab would take the arrow keys to change cells. All other keys, such as Ctrl+S, must still reach it.
_ON_KEY = "if(/^(Arrow|Page|Home|End)/.test(event.key))event.stopPropagation()"

Leaves = dict[Key, np.ndarray]  # The array of a ragged leaf has a string or an array for each entry.


def view_episode(
    steps: Any,
    env_id: int | None = None,
    episode_id: int | None = None,
    *,
    key: Key | None = None,
    max_steps: int = 500,
) -> View:
    """Shows an episode with a slider: each step's frame, numbers and text, and curves of reward, value and advantage.

    Args:
        steps: A TensorDict, a list of them, or a buffer.
        env_id, episode_id: The episode to show. By default the first one that begins among the steps.
        key: The key of the frames. By default `pixels`, or else the first image in `obs`.
        max_steps: The greatest number of steps to show.
    """
    max_steps = check_int("max_steps", max_steps)
    scan = StepScan(stored_items("steps", steps), None)
    rows = _find_episode(scan, env_id, episode_id)
    title = _title(scan, rows, max_steps)
    rows = rows[:max_steps]
    rows = rows[np.argsort(scan.marks["step_id"][rows], kind="stable")]
    episode = _read_rows(steps, rows) | {"step_id": scan.marks["step_id"][rows]}

    curves: list[str] = [name for name in ("reward", "value", "advantage") if name in scan.columns]
    panels = html.tag("div", *_step_panels(episode, key, curves), style=f"width:{_PANEL_WIDTH}px;min-width:0")
    charts = html.tag("div", *_curve_charts(episode, curves), style="flex:1 1 260px;min-width:0")
    body = html.row(panels, charts, align="flex-start")
    viewer = html.tag("div", html.tag("b", title), *_slider(len(rows)), body, style="max-width:820px")
    text = title
    if "reward" in episode and "span" not in episode:
        text += f", with the rewards summing to {_format_numbers(episode['reward'].sum(0))}"
    for text_key in _text_keys(episode):
        text += "\n" + escaped(f"{_name_of(text_key)} at first: {_cut(episode[text_key].flat[0])}")
    return View(text, html.page(viewer))


# Finding the episode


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


def _title(scan: StepScan, rows: np.ndarray, max_steps: int) -> str:
    first = scan.marks[rows[0]]
    title = f"lane {first['env_id']}, episode {first['episode_id']}: {len(rows):,} steps"
    if scan.marks["step_id"][rows].min() > 0 or not scan.flagged[rows].any():
        title += " (a part of it)"
    if len(rows) > max_steps:
        title += f", of which the first {max_steps:,} are shown"
    return title


def _read_rows(steps: Any, rows: np.ndarray) -> Leaves:
    """Returns all keys of the rows at these positions, in the order of `rows`."""
    parts = []
    start = 0
    for item in stored_items("steps", steps):
        leaves, count = leaves_and_count(item)
        in_item = np.sort(rows[(start <= rows) & (rows < start + count)]) - start
        if len(in_item):
            index = torch.from_numpy(in_item)
            parts.append({key: _as_column(key, as_tensor(key, leaf)[index]) for key, leaf in leaves.items()})
        start += count
    ranks = np.argsort(np.argsort(rows))
    return {key: np.concatenate([part[key] for part in parts])[ranks] for key in parts[0]}


def _as_column(key: Key, leaf: torch.Tensor) -> np.ndarray:
    return as_objects(key, leaf) if type(leaf) is Ragged else as_array(key, leaf)


# Showing it


def _name_of(key: Key) -> str:
    return "/".join(key_path(key))


def _text_keys(episode: Leaves) -> list[Key]:
    """Returns those that hold text, but for the ones that the next step shows."""
    return [key for key, rows in episode.items() if is_text(rows) and not is_next(key)]


def _is_image(rows: np.ndarray) -> bool:
    """Returns whether each row has two to four dimensions, and two of them are at least 5 long."""
    return rows.dtype != object and 3 <= rows.ndim <= 5 and sorted(rows.shape[1:])[-2] >= 5


def _choose_frame_key(image_keys: list[Key], requested: Key | None) -> Key | None:
    if requested is None:
        candidates = keys_under(image_keys, "pixels") + keys_under(image_keys, "obs")
        return candidates[0] if candidates else None
    (key,) = check_keys("key", [requested])
    if key not in image_keys:
        raise ValueError(f"key={key!r} is no image of these steps, whose images are {image_keys}")
    return key


def _step_panels(episode: Leaves, requested_key: Key | None, curves: list[str]) -> list[Markup]:
    """Returns a panel with each step's frame and numbers. All but the first are hidden."""
    image_keys = [key for key, rows in episode.items() if _is_image(rows)]
    frame_key = _choose_frame_key(image_keys, requested_key)
    vector_obs = [key for key in keys_under(episode, "obs") if key not in image_keys]
    listed_keys = ["step_id", *vector_obs, *keys_under(episode, "action"), *_text_keys(episode), *curves]
    panels = []
    for t in range(len(episode["step_id"])):
        facts = {_name_of(key): _format_step(episode[key][t, ...]) for key in listed_keys}
        facts |= {name: "yes" for name in FLAGS if episode[name][t]}
        frame = [_frame(episode[frame_key][t])] if frame_key else []
        hidden = {"hidden": "hidden"} if t else {}
        panels.append(html.tag("div", *frame, html.facts(facts), data_step=t, **hidden))
    return panels


def _curve_charts(episode: Leaves, curves: list[str]) -> list[Markup]:
    count = len(episode["step_id"])
    charts = []
    for name, colour in zip(curves, (html.GREEN, html.BLUE, html.ORANGE)):
        lines = [Series("line", np.arange(count), signal, colour) for signal in episode[name].reshape(count, -1).T]
        x_label = "step" if name == curves[-1] else ""
        charts.append(chart(name, x_label, lines, 62, cursor=True))
    return charts


def _frame(image: np.ndarray) -> Markup:
    """Returns a step's image as a PNG. Of a stack of frames it shows the newest. Floats must run from 0 to 1."""
    if image.ndim == 4:
        image = image[-1]
    if image.ndim == 3:
        if image.shape[0] < image.shape[2]:
            image = np.moveaxis(image, 0, 2)
        if image.shape[2] != 3:
            image = image[..., -1]
    if image.dtype != np.uint8:
        image = (np.nan_to_num(image.astype(np.float32)).clip(0, 1) * 255).astype(np.uint8)
    longer_side = max(image.shape[:2])
    stride = math.ceil(longer_side / _MAX_FRAME_SIDE)
    png = encode_png(np.ascontiguousarray(image[::stride, ::stride]), "plot")
    width = _PANEL_WIDTH * image.shape[1] / longer_side
    style = f"display:block;width:{width:.0f}px;max-width:100%;image-rendering:pixelated;margin:0 0 6px"
    return html.image(png, "image/png", "The step's frame", style)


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
