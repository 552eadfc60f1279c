"""How pipes, readers and buffers show in a notebook. Nothing here advances a pipe or draws a random number."""

import copy
from itertools import islice
from typing import Any

import numpy as np
from torchdata.nodes import BaseNode

from ..core.graph import inputs_of
from ..core.layout import Layout, dtype_name, key_path
from ..core.pipe import Pipe
from ..core.steps import FLAGS, IDS
from ..datasets.base_reader import Dataset
from ..replay.buffer import ReplayBuffer
from ..replay.mixer import Mixer
from ..replay.ring import Ring
from ..storage.deduplicated import DeduplicatedTable
from ..storage.table import batches_of, runs, serial_range
from . import html
from .charts import Series, chart

_MOST_TASKS = 10


def _size(count: float) -> str:
    power = min(4, int(np.log10(max(count, 1)) // 3))
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _stages_before(node: Any) -> list[Any]:
    """Its inputs, past those that only adapt a source."""
    hidden = [(each, isinstance(each, Pipe) and not each._fb_timed) for each in inputs_of(node)]
    return [stage for each, skip in hidden for stage in (_stages_before(each) if skip else [each])]


def _stage(node: Any) -> html.Markup:
    name = type(node).__name__.lstrip("_")
    if not isinstance(node, Pipe):
        return html.card(name, html.facts({"items": f"{len(node):,}"} if isinstance(node, list | tuple) else {}))
    facts: dict[str, Any] = {}
    for key in node._fb_shown:
        if isinstance(value := getattr(node, key), ReplayBuffer | Mixer):
            facts[key] = f"{len(value):,} of {value.capacity:,} rows"
        elif value is not None:
            facts[key.lstrip("_")] = f"{value:,}" if type(value) is int else f"{value!s:.200}"
    return html.card(name, html.facts(facts | _progress(node)), html.GREEN if not inputs_of(node) else html.BLUE)


def _progress(node: Pipe) -> dict[str, str]:
    facts = {"emitted": f"{node._fb_emitted:,} items" + " (closed)" * node._fb_closed}
    if node._fb_timed_items:
        own_seconds = max(0, node._fb_seconds - _seconds_before(node))
        facts["time"] = f"{1e6 * own_seconds / node._fb_timed_items:,.0f} µs an item"
    return facts


def _seconds_before(node: Any) -> float:
    """The time of the stages that it has pulled from, on its own thread."""
    if getattr(node, "_fb_threaded", False):
        return 0.0
    return sum(each._fb_seconds if isinstance(each, Pipe) else _seconds_before(each) for each in _stages_before(node))


def _chain(node: Any, seen: set[int]) -> list[html.Markup]:
    """Cards and arrows from the sources to this node. Several inputs lie one above the other."""
    inputs = [
        each
        for each in _stages_before(node)
        if id(each) not in seen and (isinstance(node, BaseNode) or isinstance(each, BaseNode))
    ]
    chains = [_chain(each, seen | {id(node)}) for each in inputs]
    if not chains:
        return [_stage(node)]
    before = chains[0] if len(chains) == 1 else [html.page(*(html.row(*chain) for chain in chains))]
    arrow = html.tag("div", "→", style="font-size:18px;opacity:.7")
    return [*before, html.tag("div", arrow, _stage(node), style="display:flex;align-items:center;gap:8px;min-width:0")]


def pipe_html(pipe: Pipe) -> str:
    return str(html.page(html.row(*_chain(pipe, set()))))


def _reader_layout(reader: Dataset) -> Layout | None:
    """A reader knows its layout once it has read an item. Until then it has no open file, so a copy can read one."""
    if reader._layout is not None or not reader.episodes:
        return reader._layout
    with copy.deepcopy(reader) as twin:
        twin.reset()
        twin.next()
        return twin._layout


def _reader_keys(reader: Dataset) -> list[html.Markup]:
    try:
        layout = _reader_layout(reader)
    except Exception as error:  # The rest of the view still helps with a dataset that cannot be read.
        return [html.card("keys", f"The first episode cannot be read: {error}", html.RED)]
    if layout is None:
        return []
    keys = {
        "/".join(key_path(key)): f"{dtype_name(dtype)} {list(shape)}" for key, (dtype, shape) in layout.fields.items()
    }
    return [html.card("keys", html.facts(keys | dict.fromkeys(IDS, "int64 []")))]


def reader_html(reader: Dataset) -> str:
    facts = {"format": reader.format, "episodes": f"{len(reader.episodes):,}", "rows": f"{reader.rows:,}"}
    if reader.fps:
        facts["fps"] = f"{reader.fps:g}"
    for index, text in islice(reader.tasks.items(), _MOST_TASKS):
        facts[f"task {index}"] = f"{text!s:.200}"
    if len(reader.tasks) > _MOST_TASKS:
        facts["tasks"] = f"{len(reader.tasks):,} in all"
    summary = html.card(reader._name, html.facts(facts | _progress(reader)), html.GREEN)
    return str(html.page(html.row(summary, *_reader_keys(reader), align="flex-start")))


def _episodes(ring: Ring, oldest: int, written: int) -> dict[str, str]:
    names = [name for name in (*FLAGS, "span") if name in ring.layout.fields and not ring.layout.fields[name].shape]
    if not set(FLAGS) <= set(names):
        return {}
    terminated = truncated = 0
    for start, stop in batches_of(oldest, written):
        rows = ring.table.read(np.arange(start, stop), ring.layout.select(names))
        last = rows["span"] == 1 if "span" in rows else True  # Several merged rows carry an episode's flag.
        terminated += int((rows["terminated"].bool() & last).sum())
        truncated += int((rows["truncated"].bool() & ~rows["terminated"].bool() & last).sum())
    return {"episodes": f"{terminated:,} terminated, {truncated:,} truncated"}


def _priorities(ring: Ring, oldest: int, written: int) -> list[html.Markup]:
    ring.draws.highest(oldest, written)
    if (by_slot := ring.draws.by_slot().get("priorities")) is None:
        return []
    priorities = np.concatenate(runs(by_slot, oldest, written))
    if not len(priorities := priorities[priorities > 0]):
        return []
    counts, edges = np.histogram(np.log10(priorities), 30)
    series = Series("bars", (edges[1:] + edges[:-1]) / 2, counts, html.ORANGE)
    return [chart("rows by priority", "log10 of the priority", [series], 94)]


def buffer_html(buffer: ReplayBuffer) -> str:
    return _buffer_page(buffer, None) if buffer._closed else buffer._use(lambda ring: _buffer_page(buffer, ring))


def _buffer_page(buffer: ReplayBuffer, ring: Ring | None) -> str:
    facts = {"sampler": repr(buffer.sampler)} | ({"unit": repr(buffer.unit)} if buffer.unit else {})
    keys, charts = [], []
    oldest, written = serial_range(buffer._counters, buffer.capacity)
    count = written - oldest
    if ring is not None:
        pooled = (
            f", stored in {_size(ring.table.nbytes)}" if isinstance(ring.table, DeduplicatedTable) and count else ""
        )
        width = sum(field.nbytes for field in ring.layout.fields.values())
        facts |= {"bytes": f"{_size(width)} a row, {_size(width * count)} in all{pooled}"}
        facts, charts = facts | _episodes(ring, oldest, written), _priorities(ring, oldest, written)
        keys = [
            ("/".join(key_path(key)), f"{dtype_name(field.dtype)} {list(field.shape)}", _size(field.nbytes * count))
            for key, field in ring.layout.fields.items()
        ]
    title = f"ReplayBuffer: {count:,} of {buffer.capacity:,} rows" + " (closed)" * buffer._closed
    state = html.card(title, html.tag("div", html.bar(count / buffer.capacity), html.facts(facts), *charts), html.BLUE)
    return html.page(html.row(state, *[html.card("keys", html.grid(keys, 3))] * bool(keys), align="flex-start"))


def mixer_html(mixer: Mixer) -> str:
    shares = [ratio / sum(mixer.ratios) for ratio in mixer.ratios]
    parts = [(f"source {i}: {shares[i]:.0%} of a batch", buffer_html(each)) for i, each in enumerate(mixer.buffers)]
    return str(html.page(*(html.tag("div", *part) for part in parts)))


def register() -> None:
    """These classes lie below this module, and so cannot import it."""
    for kind, view in ((Pipe, pipe_html), (Dataset, reader_html), (ReplayBuffer, buffer_html), (Mixer, mixer_html)):
        kind._repr_html_ = view  # type: ignore[union-attr]
