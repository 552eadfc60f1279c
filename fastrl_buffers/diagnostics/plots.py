"""An episode to step through, plots of returns and values, and scalars for TensorBoard."""

import base64
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from .._checks import key_list, real, whole
from .._layout import Key, as_array, as_tensor, path, under, unpack
from ..datasets.finite import items
from ..datasets.images import encode_png
from ..kernels.returns import linked_gae
from ..replay.buffer import AnyBuffer
from ..stages.stats import EpisodeStats
from ..timers import Timers, Tree
from . import html
from .evidence import Evidence
from .html import View

_SIDE = 320  # The most pixels of a frame that are kept, each way.
_SLIDE = (  # It is the same for every viewer, and holds nothing of the user's.
    "const all=this.parentNode;"
    "all.querySelectorAll('[data-step]').forEach(e=>e.style.display=e.dataset.step==this.value?'':'none');"
    "all.querySelectorAll('[data-width]').forEach(e=>e.setAttribute("
    "'transform','translate('+e.dataset.width*this.value/(+this.max||1)+')'))"
)


def _at_rest(name: str, steps: Any) -> Iterator[Any]:
    if not isinstance(steps, TensorDictBase | Mapping | list | tuple | AnyBuffer):
        raise TypeError(
            f"{name} must be a TensorDict, a list of them or a buffer, not a {type(steps).__name__}, which showing "
            "would advance; take items from a pipe first"
        )
    for item in items(name, steps, name, False):
        if isinstance(item, TensorDictBase) and "mask" in item and item.ndim > 1:
            raise ValueError(
                f"{name} are sequences, which cut episodes up; pass the rollout or buffer that they are of"
            )
        yield item


def _frame(image: np.ndarray) -> html.Markup:
    """Of a stack of frames, the newest. Floats are taken to run from 0 to 1."""
    image = image[-1] if image.ndim == 4 else image
    if image.ndim == 3:
        image = np.moveaxis(image, 0, 2) if image.shape[0] < image.shape[2] else image
        image = image if image.shape[2] == 3 else image[..., -1]
    if image.dtype != np.uint8:
        image = (np.nan_to_num(image.astype(np.float32)).clip(0, 1) * 255).astype(np.uint8)
    step = -(-max(image.shape[:2]) // _SIDE)
    data = base64.b64encode(encode_png(np.ascontiguousarray(image[::step, ::step]), "plot")).decode()
    style = "display:block;width:300px;max-height:300px;object-fit:contain;image-rendering:pixelated;margin-bottom:6px"
    return html.tag("img", src=f"data:image/png;base64,{data}", style=style)


def _numbers(values: np.ndarray) -> str:
    flat = values.reshape(-1)
    return ", ".join(f"{value:.3g}" if flat.dtype.kind == "f" else str(value) for value in flat[:8]) + ", …" * (
        len(flat) > 8
    )


def _episode(steps: Any, env_id: int | None, episode_id: int | None, most: int) -> tuple[dict[Key, np.ndarray], str]:
    marks = (seen := Evidence(_at_rest("steps", steps), None)).marks
    chosen = np.ones(len(marks), bool)
    for name, given in (("env_id", env_id), ("episode_id", episode_id)):
        present = marks[name][chosen]
        wanted = present[np.argmax(marks["step_id"][chosen] == 0)] if given is None else whole(name, given, -(2**63))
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
    for item in _at_rest("steps", steps):
        leaves, count = unpack(item)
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
    rows, title = _episode(steps, env_id, episode_id, whole("max_steps", max_steps))
    images = [each for each, leaf in rows.items() if 3 <= leaf.ndim <= 5 and sorted(leaf.shape[1:])[-2] >= 5]
    if key is not None and (key := key_list("key", [key])[0]) not in images:
        raise ValueError(f"key={key!r} is no image of these steps, whose images are {images}")
    shown = key or next(iter([*under(images, "pixels"), *under(images, "obs")]), None)
    curves = [name for name in ("reward", "value", "advantage") if name in rows]
    listed = ["step_id", *(each for each in under(rows, "obs") if each not in images), *under(rows, "action"), *curves]
    count, panels, charts = len(rows["step_id"]), [], []
    for t in range(count):
        facts = {"/".join(path(each)): _numbers(rows[each][t]) for each in listed}
        facts |= {name: "yes" for name in ("terminated", "truncated") if rows[name][t]}
        frame = [_frame(rows[shown][t])] if shown else []
        panels.append(html.tag("div", *frame, html.facts(facts), data_step=t, style="display:none" * (t > 0)))
    for name, colour in zip(curves, (html.GREEN, html.BLUE, html.ORANGE)):
        lines = [("line", np.arange(count), each, colour) for each in rows[name].reshape(count, -1).T]
        label = "step" * (name == curves[-1])
        charts.append(html.chart(name, label, lines, 118 if label else 90, cursor=True))
    slider = html.tag(
        "input",
        type="range",
        min=0,
        max=count - 1,
        value=0,
        oninput=_SLIDE,
        data_lm_suppress_shortcuts="true",
        style="width:100%;margin:6px 0",
    )
    body = html.row(html.tag("div", *panels, style="width:300px"), html.tag("div", *charts), align="flex-start")
    text = title + (
        f", with the rewards summing to {_numbers(rows['reward'].sum(0))}"
        if "reward" in rows and "span" not in rows
        else ""
    )
    return View(text, html.page(html.tag("div", html.tag("b", title), slider, body)))


def plot_returns(returns: EpisodeStats | Iterable[Any], window: int = 20) -> View:
    """Episodes' returns and their running mean: of an EpisodeStats, a list of numbers, or what `on_episode` got."""
    if not isinstance(returns, EpisodeStats | Sequence | np.ndarray | Tensor):
        raise TypeError(f"returns must be an EpisodeStats or a list, not {type(returns).__name__}")
    given = returns.returns if isinstance(returns, EpisodeStats) else returns
    values = np.array([np.sum(as_array("returns", x["return"] if isinstance(x, Mapping) else x)) for x in given], float)
    window, place = whole("window", window), np.arange(1, len(values) + 1)
    means = np.convolve(np.append(values, 0), np.ones(min(window, len(values) + 1)))[: len(values)]
    means /= np.minimum(place, window)
    number = place + (returns.episodes - len(values) if isinstance(returns, EpisodeStats) else 0)
    series = [("dots", number, values, html.BLUE), ("line", number, means, html.ORANGE)]
    text = f"{len(values):,} episodes" + (
        f"; the last {min(window, len(values))} average {means[-1]:.4g}" if len(values) else ""
    )
    return View(text, html.page(html.chart(f"return, and its mean over {window} episodes", "episode", series)))


def plot_values(steps: Any, gamma: float = 0.99, *, signal: int = 0) -> View:
    """Each row's `value` against the discounted return that followed it, where its episode ends among these steps.

    After a truncation, the last row's `value_target` stands for the rest. Merged rows bring their own discount.
    """
    seen, gamma = Evidence(_at_rest("steps", steps), None), real("gamma", gamma, 0, 1)
    if not {"value", "reward"} <= set(seen.columns) or seen.shuffled:
        raise ValueError("steps must be in time order, with 'reward' and 'value', as an AdvantageBuffer emits them")
    if whole("signal", signal, 0) >= seen.columns["reward"][0].size:
        raise ValueError(f"signal={signal} is not among the {seen.columns['reward'][0].size} rewards of a row")

    def column(name: str, default: float) -> np.ndarray:
        values = seen.columns.get(name, np.full(seen.count, default)).reshape(seen.count, -1).astype(np.float64)
        return values[:, [min(signal, values.shape[1] - 1)]]

    value, reward, none = column("value", 0), column("reward", 0), np.zeros((seen.count, 1))
    reward = np.where((seen.ended & ~seen.terminated)[:, None], column("value_target", np.nan), reward)
    reward[~seen.ended & (seen.successor < 0)] = np.nan
    returns = linked_gae(reward, none, none, column("discount", gamma), np.ones(seen.count), seen.successor)
    value, returns = value[np.isfinite(returns)], returns[np.isfinite(returns)]
    if not len(returns):
        raise ValueError("no episode ends among these steps, so no return is known; pass more of them")
    explained = 1 - (returns - value).var() / returns.var() if returns.var() else np.nan
    title, ends = f"value against return: {explained:.0%} of the variance explained", [returns.min(), returns.max()]
    series = [("dots", returns, value, html.BLUE), ("line", ends, ends, html.GREY)]
    return View(f"{title}, in {len(value):,} rows", html.page(html.chart(title, "discounted return", series, 280)))


def write_scalars(writer: Any, step: int, *sources: EpisodeStats | Timers | Mapping[str, Any]) -> None:
    """Gives a TensorBoard `SummaryWriter` recent episodes' means, timers' own seconds so far, and dicts of numbers."""
    scalars: dict[str, Any] = {}
    for source in sources:
        if isinstance(source, EpisodeStats):
            means = np.atleast_1d(source.mean_return) if source.returns else ()
            scalars |= {f"episodes/return{f'_{k}' * (len(means) > 1)}": mean for k, mean in enumerate(means)}
            scalars |= {"episodes/length": np.mean(source.lengths)} if source.lengths else {}
            scalars |= {"episodes/count": source.episodes}
        elif isinstance(source, Timers):
            scalars |= dict(_own_seconds("seconds", source.to_dict()))
        elif isinstance(source, Mapping):
            scalars |= source
        else:
            raise TypeError(f"sources must be EpisodeStats, Timers or dicts of numbers, not {type(source).__name__}")
    for name, value in scalars.items():
        writer.add_scalar(name, value, whole("step", step, 0))


def _own_seconds(prefix: str, tree: Tree) -> Iterator[tuple[str, float]]:
    for name, child in tree["children"].items():
        yield f"{prefix}/{name}", child["self"]
        yield from _own_seconds(f"{prefix}/{name}", child)
