"""One pass over a finite source or a buffer, with a progress bar."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tensordict import TensorDictBase
from tqdm import tqdm

from ..core.checks import check_bool
from ..core.graph import graph_of
from ..core.layout import Layout, leaves_and_count
from ..core.pipe import Pipe
from ..replay.buffer import AnyBuffer
from ..stages.batches import Batches
from .base_reader import Dataset

BATCH_BYTES = 4 << 20
_QUIET_SECONDS = 2


def _steps_envs(node: Any) -> bool:
    return isinstance(node, Pipe) and node._fb_steps_envs


def told(source: Any, name: str) -> list[Any]:
    """The distinct values of an attribute among the readers and steppers that `source` draws from."""
    values: list[Any] = []
    for node in graph_of(source) if isinstance(source, Pipe) else ():
        if (isinstance(node, Dataset) or _steps_envs(node)) and (value := getattr(node, name, None)) not in values:
            values.append(value)
    return values


def endless_source(source: Any) -> Any:
    """A source that never ends, if only our own stages, which pass that on, come after it."""
    nodes = graph_of(source) if isinstance(source, Pipe) else []
    if all(type(node).__module__.startswith("fastrl_buffers.") for node in nodes):
        for node in nodes:
            if isinstance(node, Batches) or (_steps_envs(node) and node._fb_is_endless()):
                return node
    return None


def known_rows(source: Any) -> int | None:
    return len(source) if isinstance(source, AnyBuffer) else source.rows if isinstance(source, Dataset) else None


def items(name: str, source: Any, label: str, progress: bool | None, ends: bool = True) -> Iterator[Any]:
    """The bar shows at once, never, or with None once the work has taken a while. With `ends`, the source must."""
    if isinstance(source, str | bytes) or not isinstance(source, Iterable | AnyBuffer):
        raise TypeError(
            f"{name} must be a pipe, an iterable of TensorDicts or a ReplayBuffer, not {type(source).__name__}; "
            "a path needs a reader, such as read_minari"
        )
    if ends and (endless := endless_source(source)) is not None:
        raise ValueError(f"{name} must end, but this {type(endless).__name__} does not; give a stepper max_steps")
    delay = _QUIET_SECONDS if progress is None else 0
    options = {"desc": label, "delay": delay, "disable": progress is not None and not check_bool("progress", progress)}
    given = _slices(source) if isinstance(source, AnyBuffer) else [source] if isinstance(source, Mapping) else source
    return _with_bar(given, total=known_rows(source), **options)


def _with_bar(source: Iterable[Any], **options: Any) -> Iterator[Any]:
    with tqdm(unit="row", **options) as bar:
        for item in source:
            yield item
            bar.update(item.numel() if isinstance(item, TensorDictBase) else leaves_and_count(item)[1])


def _slices(buffer: Any) -> Iterator[Any]:
    if count := len(buffer):
        size = 1 + BATCH_BYTES // max(1, Layout.of(leaves_and_count(buffer[:1])[0]).width)
        for start in range(0, count, size):
            yield buffer[start : start + size]
