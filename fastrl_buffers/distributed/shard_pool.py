"""The actors of one ShardedBuffer, as one of its users sees them, and its side of a checkpoint."""

import secrets
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoint.folder import Checkpoint, Draft
from ..core.layout import Layout
from ..replay.samplers import Prioritized, Uniform
from .cluster import connected, dismiss, fetch, remote
from .rate_limiter import Coordinator, RateLimiter
from .shard import Shard, Status

Call = tuple[Any, ...]  # The name of a Shard's method, and its arguments.


class ShardPool:
    def __init__(
        self, options: list[dict[str, Any]], limiter: RateLimiter | None, placing: dict[str, Any], timeout: float | None
    ) -> None:
        ray, self._timeout = connected(), timeout
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=False
        )
        name = f"fastrl_buffers-{secrets.token_hex(8)}"  # Ray warns of a handle among a restarting actor's arguments.
        self._coordinator = remote(Coordinator).options(name=name, num_cpus=0, scheduling_strategy=here).remote(limiter)
        # Ray takes many seconds to find a node dead, and until then each retry fails. `timeout` bounds them.
        shard = remote(Shard).options(**placing, max_restarts=-1, max_task_retries=-1)
        self._shards = [shard.remote(i, own, name) for i, own in enumerate(options)]
        self.statuses, self.losses = [Status()] * len(options), 0
        self.layout: Layout | None = None  # That which the coordinator has confirmed.

    @property
    def highest(self) -> float:
        return max(status.highest for status in self.statuses)

    def _require_open(self) -> None:
        if not self._shards:
            raise RuntimeError("this ShardedBuffer is closed; build a new one")

    def send(self, calls: Mapping[int, Call]) -> dict[int, Any]:
        self._require_open()
        return {i: self._shards[i].call.remote(secrets.randbits(63), *call) for i, call in calls.items()}

    def receive(self, sent: Mapping[int, Any]) -> dict[int, Any]:
        """By shard, the results. A loss is reported, and a new highest priority passed on."""
        ray, highest = connected(), self.highest
        try:
            answers = dict(zip(sent, fetch(list(sent.values()), self._timeout)))
        except ray.exceptions.GetTimeoutError:
            raise TimeoutError(
                f"one of the shards {list(sent)} gave no answer within timeout={self._timeout:g} s; check that the "
                "cluster has what ray_options asks for, or raise timeout"
            ) from None
        for i, (_, status) in answers.items():
            before, self.statuses[i] = self.statuses[i], status
            if status.life != before.life:
                self.losses += 1
                warnings.warn(f"shard {i} was lost, and {status.fate}", RuntimeWarning, stacklevel=2)
        if self.highest > highest:
            behind = [i for i, status in enumerate(self.statuses) if status.highest < self.highest]
            self.send(dict.fromkeys(behind, ("expect", self.highest)))
        return {i: result for i, (result, _) in answers.items()}

    def ask(self, calls: Mapping[int, Call]) -> dict[int, Any]:
        return self.receive(self.send(calls))

    def ask_all(self, *call: Any) -> list[Any]:
        return list(self.ask(dict.fromkeys(range(len(self.statuses)), call)).values())

    def survey(self) -> list[Status]:
        self.ask_all("survey")
        return list(self.statuses)

    def coordinate(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        self._require_open()
        return fetch(getattr(self._coordinator, method).remote(*arguments, **keywords))

    def close(self, owned: bool) -> None:
        shards, self._shards, self._coordinator = self._shards, [], None
        dismiss(shards if owned else [])


class ShardedBufferSaver:
    """A `Keeper` whose shards write and read their own files, side by side."""

    def __init__(self, fleet: ShardPool, sampler: Uniform | Prioritized, rng: np.random.Generator) -> None:
        self._fleet, self._sampler, self._rng = fleet, sampler, rng
        self._old: tuple[dict[str, Any], dict[str, Any]] | None = None

    def _own(self) -> dict[str, Any]:
        return {"rng": self._rng.bit_generator.state, "beta": getattr(self._sampler, "beta", None)}

    def _become(self, own: dict[str, Any], facts: dict[str, Any]) -> dict[str, Any]:
        self._rng.bit_generator.state, self._fleet.layout = own["rng"], None
        if isinstance(self._sampler, Prioritized):
            self._sampler.beta = own["beta"]
        return dict(self._fleet.coordinate("facts", **facts))

    def write(self, draft: Draft) -> dict[str, Any]:
        facts, self._id = self._fleet.coordinate("facts"), secrets.token_hex(8)
        entry = self._own() | {"id": self._id, "added": facts["added"], "sampled": facts["sampled"]}
        shards = self._fleet.ask_all("write", draft.folder.resolve())
        for _, files in shards:
            draft.adopt(files)
        return entry | {"layout": facts["layout"], "shards": [saved | {"beta": entry["beta"]} for saved, _ in shards]}

    def committed(self, file: Path) -> None:
        self._fleet.coordinate("facts", checkpoint=(file.resolve(), self._id))

    def differences(self, name: str, saved: dict[str, Any]) -> list[str]:
        if "shards" not in saved:
            return [f"{name} was a ReplayBuffer, and is a ShardedBuffer here"]
        if len(saved["shards"]) != len(self._fleet.statuses):
            return [f"{name}'s num_shards was {len(saved['shards'])}, and is {len(self._fleet.statuses)} here"]
        calls = {i: ("keep", "differences", f"{name}'s shard {i}", own) for i, own in enumerate(saved["shards"])}
        return next(filter(None, self._fleet.ask(calls).values()), [])

    def prepare(self, saved: dict[str, Any], checkpoint: Checkpoint) -> None:
        self._saved, self._file = saved, Path(checkpoint.file).resolve()
        self._fleet.ask({i: ("prepare", own, self._file) for i, own in enumerate(saved["shards"])})

    def install(self) -> None:
        facts = {name: self._saved[name] for name in ("added", "sampled", "layout")}
        self._old = self._own(), self._become(self._saved, facts | {"checkpoint": (self._file, self._saved["id"])})
        self._fleet.ask_all("keep", "install")

    def undo(self) -> None:
        if self._old is not None:
            self._fleet.ask_all("keep", "undo")
            self._become(*self._old)

    def finish(self) -> None:
        self._fleet.ask_all("keep", "finish")
