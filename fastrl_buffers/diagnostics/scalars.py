"""The numbers that a run logs, as a dict for any logger or straight to TensorBoard."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ..core.checks import check_int
from ..core.leaves import Key, as_array, flatten, key_path, not_dense_error
from ..core.ragged import Ragged, is_text
from ..core.timers import Timers, Tree
from ..evaluation.scores import Scores
from ..stages.episode_stats import EpisodeStats

Source = EpisodeStats | Timers | Mapping[str, Any]


def scalars(*sources: Source) -> dict[str, Any]:
    """Returns a flat dict of numbers, as `wandb.log` takes it.

    An EpisodeStats gives its recent episodes' means under `episodes/`, among them the rates of its `info`. The result
    of `evaluate` gives its means under `evaluation/`, Timers each scope's own seconds so far, and a dict its numbers.
    Text in `info` has no mean, and is left out.
    """
    numbers: dict[str, Any] = {}
    for source in sources:
        if isinstance(source, EpisodeStats):
            recent = {"return": source.returns, "length": source.lengths, **source.recent_info}
            numbers.update(_means("episodes", {name: list(values) for name, values in recent.items()}))
            numbers["episodes/count"] = source.episodes
        elif isinstance(source, Scores):
            for prefix, columns in columns_by_agent(source).items():
                numbers.update(_means(f"evaluation/{prefix}".rstrip("/"), columns))
        elif isinstance(source, Timers):
            numbers.update(_own_seconds("seconds", source.to_dict()))
        elif isinstance(source, Mapping):
            for key, value in flatten(source).items():
                numbers["/".join(map(str, key_path(key)))] = _plain(key, value)
        else:
            raise TypeError(
                f"sources must be EpisodeStats, Timers, evaluate's results or dicts, not {type(source).__name__}"
            )
    return numbers


def write_scalars(writer: Any, step: int, *sources: Source) -> None:
    """Logs `scalars(*sources)` to a TensorBoard `SummaryWriter` at `step`."""
    for name, value in scalars(*sources).items():
        writer.add_scalar(name, value, check_int("step", step, 0))


def columns_by_agent(scores: Scores) -> dict[str, dict[str, np.ndarray]]:
    """Returns the numbers that are no ids: under "", or if the episodes are of several agents, under "agent_0" on."""
    columns = {str(name): as_array(name, each) for name, each in scores.items(True, True) if type(each) is not Ragged}
    columns.pop("env_id", None)
    agent_ids = columns.pop("agent_id", None)
    if agent_ids is None:
        return {"": columns}
    return {
        f"agent_{agent}": {name: column[agent_ids == agent] for name, column in columns.items()}
        for agent in np.unique(agent_ids)
    }


def _plain(key: Key, value: Any) -> Any:
    if type(value) is Ragged:
        raise not_dense_error(key, value.kind, "scalars")
    is_one_number = isinstance(value, Tensor | np.ndarray | np.generic) and np.prod(value.shape) == 1
    return value.item() if is_one_number else value


def _means(prefix: str, columns: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """A column with several numbers for each episode, as of several reward signals, gives a mean for each."""
    for name, values in columns.items():
        if not is_text(values) and np.size(values):
            means = np.mean(np.atleast_1d(values), 0, dtype=np.float64).ravel().tolist()
            for i, mean in enumerate(means):
                yield (f"{prefix}/{name}_{i}" if len(means) > 1 else f"{prefix}/{name}"), mean


def _own_seconds(prefix: str, tree: Tree) -> Iterator[tuple[str, float]]:
    for name, child in tree["children"].items():
        yield f"{prefix}/{name}", child["self"]
        yield from _own_seconds(f"{prefix}/{name}", child)
