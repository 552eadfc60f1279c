"""What runs in each of a RayStepper's actors."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

from ..checkpoint.differences import stage_differences
from ..checkpoint.graph import Graph
from ..core.files import import_optional
from ..core.layout import Key, Layout, Rows
from ..core.seeding import Stream, seeded_generator
from ..core.steps import VERSION, OrderedPipe, StepReader
from ..core.timers import Timers, Tree
from ..datasets.single_pass import endless_source, told
from ..stages.episode_stats import EpisodeStats
from .cluster import deal, from_wire, to_wire


class Beginning(NamedTuple):
    """From where an actor's graph is to go on."""

    state: bytes | None
    restart: bool  # Then it is reset.
    seed: int | None  # For torch.
    failures: int  # How often it has failed from there.


class Order(NamedTuple):
    """What an actor is asked for. It gets all of it each time, so a new actor needs nothing else."""

    rows: int
    version: int
    weights: Any  # A reference, which is only fetched for a new version.
    timed: bool
    shards: int  # If not 0, the rows are dealt to that many parts, which stay in Ray's store.
    beginning: Beginning | None


class Chunk(NamedTuple):
    leaves: dict[Key, Any]
    parts: dict[int, Any]  # By shard, a reference to leaves.
    layout: list[Any]
    lanes: list[int]
    versions: dict[int, int]  # How many rows each has.
    episodes: list[dict[str, Any]]
    timers: Tree | None
    state: bytes  # After these rows. It is seldom needed, and so left packed.
    ended: bool
    about: dict[str, Any]  # After a beginning: the spaces, and whether the graph is known to be endless.


class _Chunks(OrderedPipe):
    """Checks the user's items, gives them ids, and copies them, since a source may reuse its tensors."""

    _fb_timed = _fb_in_checkpoint = False

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self._reader = StepReader("RayStepper")

    def take(self, count: int) -> Iterator[Rows]:
        while count > 0:
            try:
                rows = self._reader.pull(self.source)[1]
            except StopIteration:
                return
            count -= rows.count
            yield Rows(rows.layout, rows.count, [tensor.clone() for tensor in rows.tensors])


class Collector:
    def __init__(self, recipe: bytes, first_env_id: int) -> None:
        self._recipe, self._first_env_id = recipe, first_env_id
        self._pipe: _Chunks | None = None

    def _begin(self, beginning: Beginning) -> None:
        self.close()
        make_pipe, self._on_weights = pickle.loads(self._recipe)
        state = beginning.state and pickle.loads(beginning.state)
        self._version, self._rows = 0, state["rows"] if state else 0
        if beginning.seed is not None:
            rng = seeded_generator(
                beginning.seed, Stream.RAY_ACTORS, self._first_env_id, self._rows, beginning.failures
            )
            torch.manual_seed(rng.integers(2**62))
        self._made = make_pipe(self._first_env_id)
        try:
            self._pipe = pipe = _Chunks(self._made)
        except TypeError as error:
            raise TypeError(f"make_pipe must return a stream of steps: {error}") from None
        graph = Graph(pipe)
        self._stages, self._steppers = graph.stage_entries(), graph.steppers()
        if any(stepper._fb_replays_whole_run() for stepper in self._steppers):
            raise ValueError(
                "with resume='replay', a vector env or PettingZoo env would send all its actions with each chunk; "
                "leave resume out, or give GymStepper an id, a factory or a list of envs"
            )
        if state and (found := list(stage_differences(state["stages"], self._stages))):
            raise ValueError(f"make_pipe builds another graph than was saved: {'; '.join(found)}")
        self._episodes: list[dict[str, Any]] = []
        if stats := pipe.find(EpisodeStats):
            stats.on_episode = self._reporter(stats.on_episode)
        pipe._fb_start()
        if state:
            pipe.reset(state["pipe"])
        if beginning.restart:
            pipe.reset(None)
        for stepper in self._steppers if beginning.failures else ():
            stepper._fb_reseed(beginning.failures)

    def _reporter(self, own: Callable[[dict[str, Any]], object] | None) -> Callable[[dict[str, Any]], object]:
        def report(episode: dict[str, Any]) -> object:
            self._episodes.append(episode)
            return own and own(episode)

        return report

    def _load(self, weights: dict[Key, torch.Tensor]) -> None:
        if self._on_weights is not None:
            self._on_weights(self._made, weights)
            return
        policies = [getattr(stepper.policy, "__self__", stepper.policy) for stepper in self._steppers]
        if not policies or not all(hasattr(policy, "load_state_dict") for policy in policies):
            raise TypeError(
                "publish needs a stepper whose policy is a module or a method of one; for any other, give the "
                "RayStepper on_weights(pipe, state_dict)"
            )
        for policy in policies:
            policy.load_state_dict(weights)

    def collect(self, order: Order) -> Chunk | None:
        """After an error it does nothing until it is told where to begin."""
        if self._pipe is None and order.beginning is None:
            return None
        try:
            return self._collect(order)
        except BaseException:
            self.close()
            raise

    def _about(self) -> dict[str, Any]:
        about = {name: told(self._pipe, name) for name in ("observation_space", "action_space")}
        known = {name: values[0] if len(values) == 1 else None for name, values in about.items()}
        graph = Graph(self._pipe)
        learning = [each for each in graph.learners if each.state_dict().keys() != {"_strength"}]
        unsaved = [type(each).__name__ for each in (*graph.buffers, *learning)]
        return known | {"endless": endless_source(self._pipe) is not None, "unsaved": unsaved}

    def _collect(self, order: Order) -> Chunk:
        ray = import_optional("ray", "ray")
        if order.beginning is not None:
            self._begin(order.beginning)
        assert self._pipe is not None
        if order.version != self._version:
            self._load(from_wire(ray.get(order.weights)))
            self._version = order.version
        for stepper in self._steppers:
            stepper._fb_policy_version = self._version
        with Timers() if order.timed else nullcontext() as timers:
            items = list(self._pipe.take(order.rows))
        count, leaves = sum(rows.count for rows in items), self._joined(items) if items else {}
        self._rows, episodes, self._episodes = self._rows + count, self._episodes, []
        state = pickle.dumps({"pipe": self._pipe.state_dict(), "stages": self._stages, "rows": self._rows})
        wire = to_wire(leaves)
        return Chunk(
            leaves={} if order.shards else wire,
            parts={i: ray.put(part) for i, part in deal(wire, wire["env_id"], order.shards).items()}
            if order.shards and items
            else {},
            layout=Layout.of(leaves).to_json() if items else [],
            lanes=np.unique(wire.get("env_id", [])).tolist(),
            versions=dict(zip(*(each.tolist() for each in np.unique(wire.get(VERSION, []), return_counts=True)))),
            episodes=episodes,
            timers=timers.to_dict() if timers else None,
            state=state,
            ended=count < order.rows,
            about=self._about() if order.beginning else {},
        )

    def _joined(self, items: list[Rows]) -> dict[Key, torch.Tensor]:
        columns = zip(*(rows.tensors for rows in items))
        leaves = dict(zip(items[0].layout.keys, map(torch.cat, columns)))
        if self._pipe is not None and "env_id" in self._pipe._reader.supplied:
            leaves["env_id"] += self._first_env_id
        leaves.setdefault(VERSION, torch.full_like(leaves["env_id"], self._version))
        return leaves

    def close(self) -> None:
        pipe, self._pipe = self._pipe, None
        if pipe is not None:
            pipe.close()
