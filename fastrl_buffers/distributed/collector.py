"""Collector, which runs the user's graph inside each of a RayStepper's actors, and the messages that it exchanges."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

from ..checkpoint.graph import Graph
from ..checkpoint.mismatches import stage_differences
from ..core.files import import_optional
from ..core.layout import Layout
from ..core.leaves import Key
from ..core.rows import Rows, Want, concatenated
from ..core.seeding import Stream, seeded_generator
from ..core.spec import Spec
from ..core.state_dicts import named_like
from ..core.steps import VERSION, OrderedPipe, StepReader
from ..core.tasks import renumbered
from ..core.timers import Timers, Tree
from ..datasets.single_pass import endless_source
from ..stages.episode_stats import EpisodeStats
from ..storage.pool_choice import FrameOptions
from .parcels import WireLeaves, from_wire, parcel_of_rows, rows_by_shard, to_wire

Episode = dict[str, Any]  # What EpisodeStats reports of a finished episode.


class Beginning(NamedTuple):
    """Tells an actor to build its graph anew, and where that graph continues from."""

    state: bytes | None  # The `state` of the last chunk that the learner took, if it has taken one.
    restart: bool  # Whether the graph is reset after it has been given that state.
    seed: int | None  # For torch's global generator.
    failures: int  # How often the actor has failed from that state.


class Order(NamedTuple):
    """A request for one chunk. It is complete in itself, so an actor that has just been started can fill it."""

    rows: int  # The least number of rows.
    version: int  # The version of the weights to act with.
    weights: Any  # A Ray reference to those weights. The actor fetches it only if the version is new.
    timed: bool  # Whether the chunk is to carry the actor's timers.
    num_shards: int  # If not 0, the rows are split among that many shards, and stay in Ray's object store.
    frames: FrameOptions  # How those shards store frames. If they compress them, the rows travel compressed.
    beginning: Beginning | None  # None continues the graph that is running.
    task_changes: Mapping[int, int] = {}  # The new number of each `task_index` that the shards' buffer has renumbered.


class GraphInfo(NamedTuple):
    """What the learner needs to know of an actor's graph."""

    spec: Spec
    endless: bool  # Whether the graph is known never to end.
    unsaved: list[str]  # The class names of its buffers and learning signals, which a checkpoint leaves out.


class Chunk(NamedTuple):
    """An actor's answer to an order."""

    leaves: WireLeaves  # The rows, unless they were split among shards.
    parts: dict[int, Any]  # If they were split: by shard, a Ray reference to its rows.
    layout: list[Any]  # The rows' Layout as JSON.
    lanes: list[int]  # The distinct `env_id`s of the rows.
    rows_by_version: dict[int, int]  # How many rows each `policy_version` has.
    episodes: list[Episode]  # The episodes that ended in this chunk.
    timers: Tree | None
    state: bytes  # The graph's state after these rows. It is seldom needed, and so stays pickled.
    ended: bool  # Whether the graph's stream has ended.
    graph_info: GraphInfo | None  # Only in the first chunk after a beginning.

    def count_fresh(self, oldest_version: int) -> int:
        """Returns how many rows have a `policy_version` of `oldest_version` or later."""
        return sum(count for version, count in self.rows_by_version.items() if version >= oldest_version)


class _Chunks(OrderedPipe):
    """The last stage in an actor. It checks the user's items, and adds the ids that they lack."""

    _fb_timed = False
    _fb_in_checkpoint = False

    def __init__(self, source: Iterable[Any]) -> None:
        super().__init__(source)
        self._reader = StepReader("RayStepper")

    @property
    def missing_ids(self) -> tuple[str, ...]:
        """The ids that the user's items lack."""
        return self._reader.missing_ids

    def take(self, count: int) -> Iterator[Rows]:
        """Yields the source's next rows, until there are `count` of them."""
        while count > 0:
            try:
                rows = self._reader.pull(self.source, Want(count))
            except StopIteration:
                return
            count -= rows.count
            yield rows


class Collector:
    """The Ray actor that builds the user's graph and answers each order with a chunk of rows.

    `recipe` is the pickled pair of the user's `make_pipe` and `on_weights`.
    """

    def __init__(self, recipe: bytes, first_env_id: int) -> None:
        self._recipe = recipe
        self._first_env_id = first_env_id
        self._pipe: _Chunks | None = None

    def collect(self, order: Order) -> Chunk | None:
        """Fills an order. After an error, it returns None until an order comes with a beginning."""
        if self._pipe is None and order.beginning is None:
            return None
        try:
            if order.beginning is not None:
                self._build_graph(order.beginning)
            self._update_weights(order)
            return self._make_chunk(order)
        except BaseException:
            self.close()
            raise

    def _build_graph(self, beginning: Beginning) -> None:
        self.close()
        make_pipe, self._on_weights = pickle.loads(self._recipe)
        state = pickle.loads(beginning.state) if beginning.state else None
        self._version = 0
        self._total_rows = state["rows"] if state else 0
        self._episodes: list[Episode] = []
        if beginning.seed is not None:
            rng = seeded_generator(
                beginning.seed, Stream.RAY_ACTORS, self._first_env_id, self._total_rows, beginning.failures
            )
            torch.manual_seed(rng.integers(2**62))

        self._users_pipe = make_pipe(self._first_env_id)
        try:
            self._pipe = pipe = _Chunks(self._users_pipe)
        except TypeError as error:
            raise TypeError(f"make_pipe must return a stream of steps: {error}") from None
        graph = Graph(pipe)
        self._stages = graph.stage_entries()
        self._steppers = graph.steppers()
        if any(stepper._fb_saver.replays_whole_run for stepper in self._steppers):
            raise ValueError(
                "with resume='replay', a vector env or PettingZoo env would send all its actions with each chunk; "
                "leave resume out, or give GymStepper an id, a factory or a list of envs"
            )
        mismatches = list(stage_differences(state["stages"], self._stages)) if state else []
        if mismatches:
            raise ValueError(f"make_pipe builds another graph than was saved: {'; '.join(mismatches)}")
        stats = pipe.find(EpisodeStats)
        if stats:
            stats.on_episode = self._recording_episodes(stats.on_episode)

        pipe._fb_start()
        if state:
            pipe.reset(state["pipe"])
        if beginning.restart:
            pipe.reset(None)
        if beginning.failures:
            for stepper in self._steppers:
                stepper._fb_reseed(beginning.failures)

    def _recording_episodes(self, users_callback: Callable[[Episode], object] | None) -> Callable[[Episode], None]:
        """Returns an `on_episode` that keeps each episode for the next chunk, and calls the user's own as well."""

        def on_episode(episode: Episode) -> None:
            self._episodes.append(episode)
            if users_callback:
                users_callback(episode)

        return on_episode

    def _update_weights(self, order: Order) -> None:
        if order.version != self._version:
            self._load_weights(from_wire(import_optional("ray", "ray").get(order.weights)))
            self._version = order.version
        for stepper in self._steppers:
            stepper._fb_policy_version = self._version

    def _load_weights(self, weights: dict[Key, torch.Tensor]) -> None:
        if self._on_weights is not None:
            self._on_weights(self._users_pipe, weights)
            return
        policies: list[Any] = [getattr(stepper.policy, "__self__", stepper.policy) for stepper in self._steppers]
        if not policies or not all(hasattr(policy, "load_state_dict") for policy in policies):
            raise TypeError(
                "publish needs a stepper whose policy is a module or a method of one; for any other policy, give the "
                "RayStepper on_weights(pipe, state_dict)"
            )
        for policy in policies:
            own_keys = policy.state_dict() if isinstance(policy, torch.nn.Module) else ()
            policy.load_state_dict(named_like(weights, own_keys))

    def _make_chunk(self, order: Order) -> Chunk:
        pipe = self._pipe
        assert pipe is not None
        with Timers() if order.timed else nullcontext() as timers:
            items = list(pipe.take(order.rows))
        count = sum(rows.count for rows in items)
        leaves = self._concatenate(items, pipe.missing_ids) if items else {}
        leaves = renumbered(leaves, dict(order.task_changes))
        self._total_rows += count
        episodes = self._episodes
        self._episodes = []
        state = pickle.dumps({"pipe": pipe.state_dict(), "stages": self._stages, "rows": self._total_rows})

        wire = to_wire(leaves)
        parts = {}
        if order.num_shards and items:
            ray = import_optional("ray", "ray")
            by_shard = rows_by_shard(wire, wire["env_id"], order.num_shards)
            parts = {shard: ray.put(parcel_of_rows(rows, order.frames)) for shard, rows in by_shard.items()}
        versions, counts = np.unique(wire.get(VERSION, []), return_counts=True)
        return Chunk(
            leaves={} if order.num_shards else wire,
            parts=parts,
            layout=Layout.of(leaves).to_json() if items else [],
            lanes=np.unique(wire.get("env_id", [])).tolist(),
            rows_by_version=dict(zip(versions.tolist(), counts.tolist())),
            episodes=episodes,
            timers=timers.to_dict() if timers else None,
            state=state,
            ended=count < order.rows,
            graph_info=_graph_info(pipe) if order.beginning else None,
        )

    def _concatenate(self, items: list[Rows], missing_ids: tuple[str, ...]) -> dict[Key, torch.Tensor]:
        """Joins the items' rows, and fills in the `env_id` and `policy_version` that the user's graph did not give."""
        leaves = concatenated(items).leaves()
        if "env_id" in missing_ids:
            leaves["env_id"] += self._first_env_id
        leaves.setdefault(VERSION, torch.full_like(leaves["env_id"], self._version))
        return leaves

    def close(self) -> None:
        pipe = self._pipe
        self._pipe = None
        if pipe is not None:
            pipe.close()


def _graph_info(pipe: _Chunks) -> GraphInfo:
    graph = Graph(pipe)
    # A signal whose only state is its strength, such as Extrinsic, learns nothing that could be lost.
    learning = [learner for learner in graph.learners if learner.state_dict().keys() != {"_strength"}]
    return GraphInfo(
        spec=pipe.spec,
        endless=endless_source(pipe) is not None,
        unsaved=[type(unsaved).__name__ for unsaved in (*graph.buffers, *learning)],
    )
