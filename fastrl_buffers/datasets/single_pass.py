"""Iterates once over a finite source or a buffer, with a progress bar, and finds out what is known of a source."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

from tensordict import TensorDictBase
from torchdata.nodes import BaseNode

from ..core.checks import check_bool
from ..core.graph import graph_of, inputs_of
from ..core.layout import Layout, leaves_and_count
from ..core.pipe import Pipe
from ..core.rows import ONE_STEP, Rows, Want, WantEpisodes
from ..core.settings import is_ours
from ..replay.protocol import AnyBuffer
from ..stages.interleave import JoinedSources
from ..system.bars import Bar
from .base_reader import Dataset

BATCH_BYTES = 4 << 20  # Rows are moved in batches of about this size.
_SLICE_BYTES = 1 << 20  # Those of a buffer are copied again at once, and so should stay in the cache.
_RAGGED_SLICE_ROWS = 1024  # The size of such rows is not known before they are read.
_SECONDS_BEFORE_BAR = 2
Items = Generator[Any, None, None]


def _is_stepper(node: object) -> bool:
    return isinstance(node, Pipe) and node._fb_steps_envs


def _upstream_nodes(source: object) -> list[Any]:
    return graph_of(source) if isinstance(source, Pipe) else []


def readers_of(source: object) -> list[Dataset]:
    return [node for node in graph_of(source) if isinstance(node, Dataset)] if isinstance(source, BaseNode) else []


def told(source: object, name: str) -> list[Any]:
    """Returns the distinct values of the attribute `name` among the readers and steppers that feed `source`."""
    values: list[Any] = []
    for node in _upstream_nodes(source):
        if isinstance(node, Dataset) or _is_stepper(node):
            value = getattr(node, name, None)
            if value not in values:
                values.append(value)
    return values


def endless_source(source: object) -> Pipe | None:
    """Returns the stage upstream that makes `source` endless, or None if it may end.

    A stage that is not this package's may stop at any time, so a graph that has one is never called endless.
    """
    nodes = _upstream_nodes(source)
    if all(type(node).__module__.startswith("fastrl_buffers.") for node in nodes):
        for node in nodes:
            if isinstance(node, Pipe) and node._fb_is_endless():
                return node
    return None


def require_end(name: str, source: object) -> None:
    """Raises if the argument `name` is known to be endless."""
    endless = endless_source(source)
    if endless is None:
        return
    raise ValueError(f"{name} must end, but this {type(endless).__name__} does not; {endless._fb_way_to_end}")


def known_row_count(source: object) -> int | None:
    """Returns the number of rows of a buffer, a reader or a `concat` of readers, and None for any other source."""
    if isinstance(source, AnyBuffer):
        return len(source)
    return getattr(source, "rows", None) if isinstance(source, Dataset | JoinedSources) else None


def iterate_once(
    name: str, source: Any, label: str, progress: bool | None, takes_all: bool = True, as_rows: bool = False
) -> Items:
    """Returns an iterator over the items of a pipe, an iterable, a single TensorDict or a buffer.

    Close it, or an exception in the caller would leave its progress bar on the screen.

    Args:
        name: The caller's name for the argument `source`, for error messages.
        label: The title of the progress bar.
        progress: True shows the bar at once, False never, and None once the work has taken 2 s.
        takes_all: Whether to begin at the first row of each reader, and to refuse a source that is known to be endless.
        as_rows: Whether a pipe gives Rows, of many episodes at a time where its readers can.
    """
    if isinstance(source, str | bytes) or not isinstance(source, Iterable | AnyBuffer):
        raise TypeError(
            f"{name} must be a pipe, an iterable of TensorDicts or a ReplayBuffer, not {type(source).__name__}; "
            "a path needs a reader, such as read_minari"
        )
    if takes_all:
        require_end(name, source)
    if progress is not None:
        check_bool("progress", progress)

    if takes_all:
        _rewind_readers(name, source)

    items: Iterable[Any]
    if isinstance(source, AnyBuffer):
        items = _buffer_slices(source)
    elif isinstance(source, Mapping):
        items = [source]
    elif as_rows and isinstance(source, Pipe):
        items = batches_of_rows(source)
    else:
        items = source
    return _with_bar(items, label, known_row_count(source), progress)


def _rewind_readers(name: str, node: Any) -> None:
    """Restarts each reader upstream that has given rows, together with the stages that only readers feed."""
    readers = readers_of(node)
    if not any(reader._fb_has_advanced for reader in readers):
        return
    if all(isinstance(each, Dataset) or inputs_of(each) for each in graph_of(node)):
        node.reset()
        for reader in readers:
            reader._fb_rewind()
    elif isinstance(node, Pipe) and node._fb_tally.items:
        raise ValueError(f"{name} has given rows of {readers[0].path} already; call its reset() to take all of them")
    else:
        for source in inputs_of(node):
            _rewind_readers(name, source)


def progress_bar(label: str, rows: int | None, progress: bool | None) -> Bar:
    """`progress` is as for `iterate_once`."""
    hidden = progress is not None and not check_bool("progress", progress)
    delay = _SECONDS_BEFORE_BAR if progress is None else 0
    return Bar(unit="row", total=rows, desc=label, delay=delay, disable=hidden, miniters=1)


def _with_bar(items: Iterable[Any], label: str, rows: int | None, progress: bool | None) -> Items:
    with progress_bar(label, rows, progress) as bar:
        for item in items:
            yield item
            bar.update(item.numel() if isinstance(item, TensorDictBase) else _count_of(item))


def _count_of(item: Any) -> int:
    return item.count if type(item) is Rows else leaves_and_count(item)[1]


def batches_of_rows(pipe: Pipe) -> Iterator[Rows]:
    """Envs take one step at a time, since their policy may look at what has been done with the rows."""
    iter(pipe)  # As in a loop, a pipe that has ended may begin a new pass.
    want, steps_envs = ONE_STEP, any(map(_is_stepper, graph_of(pipe)))
    if isinstance(pipe, Dataset) and is_ours(type(pipe)) and pipe._fb_row_bytes:
        want = WantEpisodes(1 + BATCH_BYTES // pipe._fb_row_bytes)
    while True:
        try:
            rows = pipe.pull(want)
        except StopIteration:
            return
        if want is ONE_STEP and not steps_envs:
            is_alone = is_ours(type(pipe)) and not inputs_of(pipe)
            want = (WantEpisodes if is_alone else Want)(1 + BATCH_BYTES // max(1, rows.layout.nbytes))
        yield rows


def _buffer_slices(buffer: Any) -> Iterator[TensorDictBase]:
    """Yields a buffer's rows in order, a slice at a time."""
    count = len(buffer)
    if not count:
        return
    layout = Layout.of(leaves_and_count(buffer[:1])[0])
    size = 1 + _SLICE_BYTES // max(1, layout.width)
    if layout.ragged_keys:
        size = min(size, _RAGGED_SLICE_ROWS)
    for start in range(0, count, size):
        yield buffer[start : start + size]
