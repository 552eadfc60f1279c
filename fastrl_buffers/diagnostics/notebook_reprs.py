"""Renders pipes, readers, buffers and results for a notebook. Nothing here advances a pipe or draws a random number."""

import math
from collections.abc import Iterable
from itertools import groupby
from time import monotonic
from typing import Any

import numpy as np
from torchdata.nodes import BaseNode

from ..core.graph import inputs_of
from ..core.layout import Layout
from ..core.leaves import Key, key_path
from ..core.pipe import Pipe
from ..core.settings import shown_values
from ..core.steps import FLAGS, IDS
from ..core.timers import Timers, table_of
from ..datasets.base_reader import Dataset
from ..evaluation.scores import Scores
from ..normalizer import Normalizer
from ..replay.buffer import ReplayBuffer
from ..replay.mixer import Mixer
from ..replay.ring import Ring
from ..stages.prefetch import Prefetch
from ..storage.serials import batches_of, slot_views
from ..system.escaping import escaped_lines
from . import html
from .charts import Series, chart
from .scalars import columns_by_agent

_MOST_TASKS_SHOWN = 10
_MOST_RANGES_SHOWN = 12
# A reader's card looks for tasks in its rows, and must not take long however large the dataset is.
_LEAST_EPISODES_SEARCHED, _MOST_EPISODES_SEARCHED = 10, 200
_SEARCH_SECONDS = 2


def _format_bytes(count: float) -> str:
    power = min(4, int(np.log10(max(count / 0.9995, 1)) // 3))  # 999.5 and more would print as 1e+03.
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _format_setting(value: Any) -> str:
    if type(value) is int:
        return f"{value:,}"
    return f"{value:.6g}" if type(value) is float else f"{value!s:.200}"


def name_of(key: Key) -> str:
    """Spells a key as all views do, such as "obs/state"."""
    return "/".join(key_path(key))


def format_ranges(numbers: Iterable[int]) -> str:
    """Lists numbers in rising order, such as "0 to 2, 4, 5"."""
    parts: list[str] = []
    for _, places_and_numbers in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in places_and_numbers]
        parts += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else map(str, run)
    if len(parts) > _MOST_RANGES_SHOWN:
        parts[_MOST_RANGES_SHOWN - 1 : -1] = ["…"]
    return ", ".join(parts)


# Pipes


def pipe_html(pipe: Pipe) -> str:
    """Renders a pipe's graph as cards joined by arrows."""
    return str(html.page(html.row(*_chain(pipe, set()))))


def _chain(node: Any, downstream_ids: set[int]) -> list[html.Markup]:
    """Returns the cards and arrows from the sources to this node. Several inputs lie one above the other."""
    inputs = [
        source
        for source in _visible_inputs(node)
        if id(source) not in downstream_ids and (isinstance(node, BaseNode) or isinstance(source, BaseNode))
    ]
    chains = [_chain(source, downstream_ids | {id(node)}) for source in inputs]
    card = _stage_card(node)
    if not chains:
        return [card]
    upstream = chains[0] if len(chains) == 1 else [html.page(*(html.row(*chain) for chain in chains))]
    arrow = html.tag("div", "→", style="font-size:18px;opacity:.7")
    return [*upstream, html.tag("div", arrow, card, style="display:flex;align-items:center;gap:8px;min-width:0")]


def _visible_inputs(node: Any) -> list[Any]:
    """Returns what the node pulls from, skipping the stages that only wrap a plain iterable."""
    inputs = []
    for source in inputs_of(node):
        if isinstance(source, Pipe) and not source._fb_timed:
            inputs += _visible_inputs(source)
        else:
            inputs.append(source)
    return inputs


def _stage_card(node: Any) -> html.Markup:
    name = type(node).__name__.lstrip("_")
    if not isinstance(node, Pipe):
        return html.card(name, html.facts({"items": f"{len(node):,}"} if isinstance(node, list | tuple) else {}))
    facts: dict[str, str] = {}
    for key, value in shown_values(node).items():
        if isinstance(value, ReplayBuffer | Mixer):
            facts[key] = f"{len(value):,} of {value.capacity:,} rows"
        else:
            facts[key] = _format_setting(value)
    return html.card(name, html.facts(facts | _progress_facts(node)), html.BLUE if inputs_of(node) else html.GREEN)


def _progress_facts(node: Pipe) -> dict[str, str]:
    """Returns how many items the stage has emitted, and its own time for each while timers ran."""
    count = node._fb_tally.items
    facts = {"emitted": "1 item" if count == 1 else f"{count:,} items"}
    if node._fb_closed:
        facts["emitted"] += " (closed)"
    if node._fb_tally.timed_items:
        own_seconds = max(0, node._fb_tally.seconds - _upstream_seconds(node))
        facts["time"] = f"{1e6 * own_seconds / node._fb_tally.timed_items:,.0f} µs an item"
    return facts


def _upstream_seconds(node: Any) -> float:
    """Returns the time that the node's own thread has spent in the stages that it pulls from."""
    if isinstance(node, Prefetch):
        return 0.0
    return sum(
        source._fb_tally.seconds if isinstance(source, Pipe) else _upstream_seconds(source)
        for source in _visible_inputs(node)
    )


# Dataset readers


def reader_html(reader: Dataset) -> str:
    """Renders the episodes, tasks and keys that a reader holds."""
    facts = {"format": reader.format, "episodes": f"{len(reader.episodes):,}"}
    if reader.episodes:
        facts["numbers"] = format_ranges(reader.episodes)
    facts["rows"] = f"{reader.rows:,}"
    if reader.fps:
        facts["fps"] = f"{reader.fps:g}"
    summary = html.card(reader.name, html.facts(facts | _task_facts(reader) | _progress_facts(reader)), html.GREEN)
    return str(html.page(html.row(summary, *_reader_key_cards(reader), align="flex-start")))


def _task_facts(reader: Dataset) -> dict[str, str]:
    if not (reader.tasks and reader.episodes):
        return {}
    try:
        held, searched = _find_tasks(reader)
    except Exception as error:  # The rest of the view still helps with a dataset that cannot be read.
        return {"tasks": f"They cannot be read: {error}"}
    facts = {f"task {index}": escaped_lines(f"{reader.tasks[index]!s:.200}") for index in held[:_MOST_TASKS_SHOWN]}
    if searched < len(reader.episodes) and len(held) < len(reader.tasks):
        facts["tasks"] = f"{len(held):,} in a sample of {searched:,} of its episodes; episode_table() lists each one's"
    elif len(held) > _MOST_TASKS_SHOWN:
        facts["tasks"] = f"{len(held):,} in all"
    return facts


def _find_tasks(reader: Dataset) -> tuple[list[int], int]:
    """Returns the `task_index` values in some evenly spread episodes, and the number of those episodes."""
    if len(reader.tasks) == 1:
        return [*reader.tasks], len(reader.episodes)
    spread = reader.episodes[:: math.ceil(len(reader.episodes) / _MOST_EPISODES_SEARCHED)]
    unseen, searched, deadline = set(reader.tasks), 0, monotonic() + _SEARCH_SECONDS
    with reader._fb_with_episodes(spread)._fb_new_frames().numbered_reader() as twin:
        while unseen and searched < len(spread) and (searched < _LEAST_EPISODES_SEARCHED or monotonic() < deadline):
            item = twin.next()
            unseen -= set(item["task_index"].unique().tolist() if "task_index" in item else reader.tasks)
            searched += 1
    return [index for index in reader.tasks if index not in unseen], searched


def _reader_key_cards(reader: Dataset) -> list[html.Markup]:
    """Returns a card with the reader's keys, or none if it has no episodes."""
    try:
        layout = reader._fb_peek_layout()
    except Exception as error:  # The rest of the view still helps with a dataset that cannot be read.
        return [html.card("keys", f"The first episode cannot be read: {error}", html.RED)]
    if layout is None:
        return []
    keys = {name_of(key): str(field) for key, field in layout.fields.items()}
    return [html.card("keys", html.facts(keys | dict.fromkeys(IDS, "int64 []")))]


# Buffers


def _episodes(ring: Ring, oldest: int, written: int) -> dict[str, str]:
    """Counts the episodes that end in a buffer's rows, if those have both flags."""
    names = [name for name in (*FLAGS, "span") if name in ring.layout.fields and not ring.layout.fields[name].shape]
    if not set(FLAGS) <= set(names):
        return {}
    terminated = truncated = 0
    for start, stop in batches_of(oldest, written):
        rows = ring.table.read(np.arange(start, stop), ring.layout.select(names))
        last = rows["span"] == 1 if "span" in rows else True  # Several n-step rows carry an episode's flag.
        terminated += int((rows["terminated"].bool() & last).sum())
        truncated += int((rows["truncated"].bool() & ~rows["terminated"].bool() & last).sum())
    return {"episodes": f"{terminated:,} terminated, {truncated:,} truncated"}


def _priorities(ring: Ring, oldest: int, written: int) -> list[html.Markup]:
    """Returns a histogram of a buffer's priorities, or no chart if it has none."""
    by_slot = ring.starts.by_slot().get("priorities")
    if by_slot is None:
        return []
    priorities = np.concatenate(slot_views(by_slot, oldest, written))
    priorities = priorities[priorities > 0]
    if not len(priorities):
        return []
    counts, edges = np.histogram(np.log10(priorities), 30)
    series = Series("bars", (edges[1:] + edges[:-1]) / 2, counts, html.ORANGE)
    return [chart("rows by priority", "log10 of the priority", [series], 94)]


def _key_lines(layout: Layout, count: int, logs: dict[tuple[Key, ...], int]) -> list[tuple[str, str, str]]:
    """Returns each key's name, kind and bytes. Those of the keys that share a log are counted with the first."""
    sizes = {key: _format_bytes(field.nbytes * count) for key, field in layout.fields.items()}
    for (first, *others), nbytes in logs.items():
        sizes[first] = _format_bytes(nbytes + layout.select([first, *others]).nbytes * count)
        sizes |= dict.fromkeys(others, f"with {name_of(first)}")
    return [(name_of(key), str(field), sizes[key]) for key, field in layout.fields.items()]


def buffer_html(buffer: ReplayBuffer) -> str:
    """Renders a buffer's fill, keys, bytes, episodes and priorities."""
    internals = buffer._fb_internals
    if internals.is_closed:
        return _buffer_page(buffer, None)
    return internals.use(lambda ring: _buffer_page(buffer, ring))


def _buffer_page(buffer: ReplayBuffer, ring: Ring | None) -> str:
    facts = {"sampler": repr(buffer.sampler)}
    if buffer.unit:
        facts["unit"] = repr(buffer.unit)
    if buffer.compress:
        facts["frames"] = "JPEG, which is lossy" if buffer.compress == "jpeg" else "compressed without loss"
    keys, charts = [], []
    oldest, written = buffer._fb_internals.serial_range()
    count = written - oldest
    if ring is not None:
        width, logs = sum(field.nbytes for field in ring.layout.fields.values()), ring.table.bytes_of_entries()
        total = width * count + sum(logs.values())
        a_row = (
            f"{_format_bytes(total / count)} a row on average" if logs and count else f"{_format_bytes(width)} a row"
        )
        facts["bytes"] = f"{a_row}, {_format_bytes(total)} in all"
        if ring.table.encoding is not None and count:
            facts["bytes"] += f", stored in {_format_bytes(ring.table.nbytes)}"
        facts |= _episodes(ring, oldest, written)
        charts = _priorities(ring, oldest, written)
        keys = _key_lines(ring.layout, count, logs)
    title = f"ReplayBuffer: {count:,} of {buffer.capacity:,} rows"
    if buffer._fb_internals.is_closed:
        title += " (closed)"
    state = html.card(title, html.tag("div", html.bar(count / buffer.capacity), html.facts(facts), *charts), html.BLUE)
    cards = [state, html.card("keys", html.grid(keys, 3))] if keys else [state]
    return html.page(html.row(*cards, align="flex-start"))


def mixer_html(mixer: Mixer) -> str:
    """Renders each of a Mixer's buffers under the share of a batch that it can give now."""
    ratios = [
        ratio if not buffer._fb_internals.is_closed and buffer.can_sample(1) else 0
        for buffer, ratio in zip(mixer.buffers, mixer.ratios)
    ]
    sources = []
    for i, (buffer, now, meant) in enumerate(zip(mixer.buffers, ratios, mixer.ratios)):
        share, meant_share = f"{now / (sum(ratios) or 1):.0%}", f"{meant / sum(mixer.ratios):.0%}"
        note = "" if share == meant_share else f", and {meant_share} once all can be sampled"
        sources.append(html.tag("div", f"source {i}: {share} of a batch{note}", buffer_html(buffer)))
    return str(html.page(*sources))


# Normalizer, evaluate's result and Timers


def normalizer_html(normalizer: Normalizer) -> str:
    lines = {key or "values": line for key, line in normalizer._fb_summary().items()}
    return str(html.page(html.row(html.card("Normalizer", html.facts(lines | {"clip": str(normalizer.clip)})))))


def scores_html(scores: Scores) -> str | None:
    """Renders each column's mean and range, and each episode's return."""
    if scores.ndim != 1 or not len(scores) or "return" not in scores:
        return None
    cards = []
    for agent, columns in columns_by_agent(scores).items():
        lines: list[tuple[str, ...]] = [("", "mean", "lowest", "highest")]
        for name, column in columns.items():
            if column.dtype == np.bool_:
                lines.append((name, f"{column.mean():.0%}", "", ""))
            else:
                lines.append((name, *(f"{number:,.5g}" for number in (column.mean(), column.min(), column.max()))))
        returns = columns["return"].reshape(len(columns["return"]), -1).sum(1)
        dots = chart("return", "episode", [Series("dots", np.arange(1, len(returns) + 1), returns, html.BLUE)], 110)
        title = "1 episode" if len(returns) == 1 else f"{len(returns):,} episodes"
        cards.append(
            html.card(f"{agent}: {title}" if agent else title, html.tag("div", html.grid(lines, 4), dots), html.GREEN)
        )
    return str(html.page(html.row(*cards, align="flex-start")))


def timers_html(timers: Timers) -> str:
    """Renders the printed table, which scrolls sideways where the pane is narrow."""
    cells = []
    for label, *figures in table_of(timers.to_dict()):
        indent = len(label) - len(label.lstrip())
        cells.append(html.tag("div", label.lstrip(), style=f"padding-left:{4 * indent}px;white-space:nowrap"))
        cells += [html.tag("div", figure, style="text-align:right;white-space:nowrap") for figure in figures]
    style = "display:grid;grid-template-columns:repeat(6,auto);gap:0 12px;justify-content:start;overflow-x:auto"
    return str(html.page(html.tag("div", *cells, style=style)))


def register() -> None:
    """Attaches each view to its class. The classes lie in lower layers, so they cannot import the views themselves."""
    views: dict[Any, Any] = {
        Pipe: pipe_html,
        Dataset: reader_html,
        ReplayBuffer: buffer_html,
        Mixer: mixer_html,
        Normalizer: normalizer_html,
        Scores: scores_html,
        Timers: timers_html,
    }
    for cls, view in views.items():
        cls._repr_html_ = view
