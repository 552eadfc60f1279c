"""view_episode: an episode to step through."""

from typing import Any

import numpy as np
import torch

from ..core.checks import check_int, check_keys
from ..core.layout import Key, as_array, as_tensor, key_path, keys_under, leaves_and_count
from ..datasets.images import encode_png
from . import html
from .charts import Series, chart
from .html import View
from .step_scan import Evidence, at_rest

_SIDE = 320  # The most pixels of a frame that are kept, each way.
_PANEL = 300  # The width of a step's frame and numbers, where the pane has room.

# The scripts are the same for every viewer, and hold nothing of the user's.
_SLIDE = (
    "const viewer=this.parentNode;"
    "viewer.querySelectorAll('[data-step]').forEach(panel=>panel.hidden=panel.dataset.step!=this.value);"
    "viewer.querySelectorAll('[data-cursor]').forEach(line=>line.style.left=100*this.value/(+this.max||1)+'%')"
)
# JupyterLab would take the arrow keys to change cells. All other keys, such as Ctrl+S, must still reach it.
_KEEP_ARROWS = "if(/^(Arrow|Page|Home|End)/.test(event.key))event.stopPropagation()"


def _frame(image: np.ndarray) -> html.Markup:
    """Of a stack of frames, the newest. Floats are taken to run from 0 to 1."""
    image = image[-1] if image.ndim == 4 else image
    if image.ndim == 3:
        image = np.moveaxis(image, 0, 2) if image.shape[0] < image.shape[2] else image
        image = image if image.shape[2] == 3 else image[..., -1]
    if image.dtype != np.uint8:
        image = (np.nan_to_num(image.astype(np.float32)).clip(0, 1) * 255).astype(np.uint8)
    step = -(-max(image.shape[:2]) // _SIDE)
    data = encode_png(np.ascontiguousarray(image[::step, ::step]), "plot")
    width = _PANEL * image.shape[1] / max(image.shape[:2])
    style = f"display:block;width:{width:.0f}px;max-width:100%;image-rendering:pixelated;margin:0 0 6px"
    return html.image(data, "image/png", "The step's frame", style)


def _slider(count: int) -> list[html.Markup]:
    """The slider, and a hint that shows only where it is dead.

    The sanitiser that disables the slider also removes the style sheet that hides the hint. It removes the hint's data
    attribute too, so the style sheet of a trusted notebook in the same window does not hide it.
    """
    handlers = {"oninput": _SLIDE, "onkeydown": _KEEP_ARROWS}
    style = "display:block;width:100%;margin:6px 0"
    slider = html.tag("input", type="range", min=0, max=count - 1, value=0, title="step", style=style, **handlers)
    advice = "To use the slider, trust this notebook or run the cell again."
    hint = html.tag("div", advice, data_fastrl_hint="", style="font-style:italic;margin-bottom:6px")
    return [slider, hint, html.tag("style", "[data-fastrl-hint]{display:none}")]


def _numbers(values: np.ndarray) -> str:
    flat = values.reshape(-1)
    return ", ".join(f"{value:.3g}" if flat.dtype.kind == "f" else str(value) for value in flat[:8]) + ", …" * (
        len(flat) > 8
    )


def _episode(steps: Any, env_id: int | None, episode_id: int | None, most: int) -> tuple[dict[Key, np.ndarray], str]:
    marks = (seen := Evidence(at_rest("steps", steps), None)).marks
    chosen = np.ones(len(marks), bool)
    for name, given in (("env_id", env_id), ("episode_id", episode_id)):
        present = marks[name][chosen]
        wanted = (
            present[np.argmax(marks["step_id"][chosen] == 0)] if given is None else check_int(name, given, -(2**63))
        )
        if wanted not in present:
            raise ValueError(f"{name}={given} is not among these steps, which have {_numbers(np.unique(present))}")
        chosen &= marks[name] == wanted
    rows, parts, start = np.flatnonzero(chosen), [], 0
    if (again := np.flatnonzero(marks["step_id"][rows] == marks["step_id"][rows[0]])[1:]).size and not seen.shuffled:
        rows = rows[: again[0]]  # Another run has the same ids.
    title = f"lane {marks['env_id'][rows[0]]}, episode {marks['episode_id'][rows[0]]}: {len(rows):,} steps"
    title += " (a part of it)" * bool(marks["step_id"][rows].min() > 0 or not seen.ended[rows].any())
    title += f", of which the first {most:,} are shown" * (len(rows) > most)
    rows = rows[:most][np.argsort(marks["step_id"][rows[:most]], kind="stable")]
    for item in at_rest("steps", steps):
        leaves, count = leaves_and_count(item)
        if len(own := np.sort(rows[(start <= rows) & (rows < start + count)]) - start):
            parts.append(
                {key: as_array(key, as_tensor(key, leaf)[torch.from_numpy(own)]) for key, leaf in leaves.items()}
            )
        start += count
    order = np.argsort(np.argsort(rows))
    joined = {key: np.concatenate([part[key] for part in parts])[order] for key in parts[0]}
    return joined | {"step_id": marks["step_id"][rows]}, title


def view_episode(
    steps: Any,
    env_id: int | None = None,
    episode_id: int | None = None,
    *,
    key: Key | None = None,
    max_steps: int = 500,
) -> View:
    """A slider through one episode of a TensorDict, a list of them or a buffer: by default the first that begins there.

    It shows the frames under `key`, or else `pixels` or the first image of `obs`, with rewards, values and advantages.
    """
    rows, title = _episode(steps, env_id, episode_id, check_int("max_steps", max_steps))
    images = [each for each, leaf in rows.items() if 3 <= leaf.ndim <= 5 and sorted(leaf.shape[1:])[-2] >= 5]
    if key is not None and (key := check_keys("key", [key])[0]) not in images:
        raise ValueError(f"key={key!r} is no image of these steps, whose images are {images}")
    shown = key or next(iter([*keys_under(images, "pixels"), *keys_under(images, "obs")]), None)
    curves = [name for name in ("reward", "value", "advantage") if name in rows]
    listed = [
        "step_id",
        *(each for each in keys_under(rows, "obs") if each not in images),
        *keys_under(rows, "action"),
        *curves,
    ]
    count, panels, charts = len(rows["step_id"]), [], []
    for t in range(count):
        facts = {"/".join(key_path(each)): _numbers(rows[each][t]) for each in listed}
        facts |= {name: "yes" for name in ("terminated", "truncated") if rows[name][t]}
        frame = [_frame(rows[shown][t])] if shown else []
        hidden = {"hidden": "hidden"} if t else {}
        panels.append(html.tag("div", *frame, html.facts(facts), data_step=t, **hidden))
    for name, colour in zip(curves, (html.GREEN, html.BLUE, html.ORANGE)):
        lines = [Series("line", np.arange(count), each, colour) for each in rows[name].reshape(count, -1).T]
        label = "step" * (name == curves[-1])
        charts.append(chart(name, label, lines, 62, cursor=True))
    left = html.tag("div", *panels, style=f"width:{_PANEL}px;min-width:0")
    body = html.row(left, html.tag("div", *charts, style="flex:1 1 260px;min-width:0"), align="flex-start")
    text = title + (
        f", with the rewards summing to {_numbers(rows['reward'].sum(0))}"
        if "reward" in rows and "span" not in rows
        else ""
    )
    return View(text, html.page(html.tag("div", html.tag("b", title), *_slider(count), body, style="max-width:820px")))
