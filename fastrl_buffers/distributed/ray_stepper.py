"""RayStepper: a source whose rows come from graphs that run in Ray actors."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from gymnasium import Space
from tensordict import TensorDictBase
from torch import Tensor

from ..core import timers
from ..core.checks import check_callable, check_float, check_int
from ..core.files import import_optional
from ..core.leaves import as_tensor, to_tensordict
from ..core.pipe import Pipe, State, derived
from ..core.settings import KeptSetting, Setting, or_none
from ..core.spec import UNKNOWN, Spec
from ..core.state_dicts import state_dict_of
from ..core.steps import VERSION
from ..system.processes import LoaderWorker
from .actor_pool import ActorPool, Weights
from .cluster import actor_options
from .collector import Chunk, Episode, GraphInfo
from .parcels import fresh, from_wire


class RayStepper(Pipe):
    """Runs `make_pipe(first_env_id)` in each of `num_actors` Ray actors, and emits their rows as they arrive.

    Each item is one chunk of rows from one actor. Each row gets an int64 `policy_version`, the version of the weights
    that chose its action: 0 at first, and one more after each `publish`.

    Args:
        make_pipe: A function that builds a stream of steps. It is pickled when the RayStepper is built, and each actor
            imports the modules that it uses.
        lanes_per_actor: Actor i gets `i * lanes_per_actor` as its `first_env_id`. A prime spreads lanes over shards.
            In a `torch.distributed` group, each rank's actors are counted on from those of the rank before.
        chunk_size: The least number of rows in a chunk.
        in_flight: How many chunks an actor may be ahead of the learner.
        max_steps: The stream ends with the item that brings it to this many rows or more, or when every actor's
            stream has ended.
        max_staleness: Rows that are more than this many versions behind are dropped, which breaks their lanes.
        seed: Seeds torch's generator in the actors. Envs get their seeds in `make_pipe`.
        timeout: The seconds to wait for a chunk from any actor before raising a TimeoutError. None waits for ever.
        on_weights: `on_weights(pipe, state_dict)` applies published weights in an actor. By default they are loaded
            into the stepper's policy, which must be a module or a method of one.
        on_episode: A function that is called in this process with each episode that the actors' EpisodeStats report.
        ray_options: Ray's options for each actor, such as `{"num_cpus": 1}`. By default, actors spread over the nodes.

    `steps` counts the rows emitted, `dropped` the rows that were too stale or lost, and `restarts` the actors that
    died.
    """

    _fb_shown = ("steps", "version")
    steps: int
    dropped: int
    restarts: int
    _fb_steps_envs = True

    def __init__(
        self,
        make_pipe: Callable[[int], Iterable[Any]],
        *,
        num_actors: int,
        lanes_per_actor: int = 1009,
        chunk_size: int = 128,
        in_flight: int = 2,
        max_steps: int | None = None,
        max_staleness: int | None = None,
        seed: int | None = None,
        timeout: float | None = 600,
        on_weights: Callable[[Any, dict[str, Tensor]], object] | None = None,
        on_episode: Callable[[dict[str, Any]], object] | None = None,
        ray_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.max_steps = max_steps
        self.max_staleness = max_staleness
        self.timeout = timeout
        self.on_episode = on_episode
        self.on_weights = on_weights
        self.ray_options = ray_options
        self._fb_actors = ActorPool(
            num_actors=check_int("num_actors", num_actors),
            lanes_per_actor=check_int("lanes_per_actor", lanes_per_actor),
            chunk_size=check_int("chunk_size", chunk_size),
            in_flight=check_int("in_flight", in_flight),
            seed=None if seed is None else check_int("seed", seed, 0),
            ray_options=actor_options(ray_options),
            recipe=_pickled_recipe(check_callable("make_pipe", make_pipe), on_weights),
        )
        self.steps = 0
        self.dropped = 0
        self.restarts = 0
        self._steps_at_reset = 0
        self._returns: deque[Any] = deque(maxlen=100)
        self._unreported: deque[Episode] = deque()  # Episodes that `on_episode` has not been called with yet.

    num_actors = KeptSetting(lambda self: len(self._fb_actors.slots), shown=True, saved=True)
    lanes_per_actor = KeptSetting("_fb_actors.lanes_per_actor", saved=True)
    chunk_size = KeptSetting("_fb_actors.chunk_size", assign=lambda self, rows: self._set_chunk_size(rows))
    in_flight = KeptSetting("_fb_actors.in_flight")
    max_staleness = Setting(or_none(lambda name, versions: check_int(name, versions, 0)))
    seed = KeptSetting("_fb_actors.seed")
    timeout = Setting(or_none(check_float))
    max_steps = Setting(or_none(check_int))
    on_episode = Setting(or_none(check_callable))
    on_weights = Setting(or_none(check_callable), fixed=True)
    ray_options = Setting(fixed=True)

    def _set_chunk_size(self, rows: int) -> None:
        self._fb_actors.chunk_size = check_int("chunk_size", rows)

    @property
    def _fb_recent_returns(self) -> Iterable[Any]:
        return self._returns

    @property
    def version(self) -> int:
        """The number of times that weights have been published."""
        return self._fb_actors.weights.version

    @property
    def observation_space(self) -> Space[Any] | None:
        """The observation space of the actors' envs. Reading it starts the actors, and waits for the first chunk."""
        info = self._wait_for_graph_info()
        return None if info is None else info.spec.observation_space

    @property
    def action_space(self) -> Space[Any] | None:
        """The action space of the actors' envs. Reading it starts the actors, and waits for the first chunk."""
        info = self._wait_for_graph_info()
        return None if info is None else info.spec.action_space

    def _wait_for_graph_info(self) -> GraphInfo | None:
        """Returns what the actors report of their graph, or None if the stream is over before any of them has."""
        with suppress(StopIteration):
            while self._fb_actors.graph_info is None and not self._fb_closed:
                self._fb_peek(wait=True)
        return self._fb_actors.graph_info

    @derived
    def spec(self) -> Spec:
        """That of the actors' graphs. It is unknown until their first rows have come."""
        info = self._fb_actors.graph_info
        return UNKNOWN if info is None else info.spec

    def _fb_unsaved(self) -> str | None:
        info = self._fb_actors.graph_info
        if info is None or not info.unsaved:
            return None
        return f"the {info.unsaved[0]} in its actors' graphs; keep buffers and signals that learn outside make_pipe"

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        worker.refuse("a RayStepper's actors")

    def _fb_is_endless(self) -> bool:
        if self.max_steps is not None:
            return False
        info = self._wait_for_graph_info()
        return info is not None and info.endless

    def publish(self, weights: Any) -> int:
        """Copies the weights of a module or a state dict for the actors, and returns their version.

        Chunks that are ordered from now on use them. They are only sent with an order, so it is cheap to publish often.
        """
        state = state_dict_of(weights)
        copies = {name: as_tensor(name, value).to("cpu", copy=True) for name, value in state.items()}
        self._fb_actors.weights = Weights(self.version + 1, copies)
        return self.version

    def next(self) -> TensorDictBase:
        if self._fb_actors.num_shards:
            raise RuntimeError("this RayStepper's rows go to a RayReplay's buffer; iterate over the RayReplay")
        while True:
            chunk = self._fb_peek(wait=True)
            if chunk is None:
                continue
            oldest_version = self._fb_oldest_version()
            leaves = fresh(chunk.leaves, oldest_version) if chunk.count_fresh(oldest_version) else {}
            self._fb_take(chunk)
            if leaves:
                return to_tensordict(from_wire(leaves), leaves[VERSION].shape)

    def _fb_oldest_version(self) -> int:
        """Returns the oldest `policy_version` that `max_staleness` lets through."""
        return 0 if self.max_staleness is None else self.version - self.max_staleness

    def _fb_peek(self, wait: bool) -> Chunk | None:
        """Returns the next chunk, which stays next until `_fb_take`, or None if none is ready and `wait` is false.

        At the end of the stream it raises StopIteration.
        """
        while self._unreported and self.on_episode:  # Done before a chunk is taken, so that an error loses no rows.
            self.on_episode(self._unreported.popleft())
        if self.max_steps is not None and self.steps - self._steps_at_reset >= self.max_steps:
            raise StopIteration
        return self._fb_actors.peek(wait, self.timeout, on_death=self._count_restart)

    def _count_restart(self) -> None:
        self.restarts += 1

    def _fb_take(self, chunk: Chunk) -> None:
        """Consumes the chunk that `_fb_peek` has returned: counts its rows, and collects its timers and episodes."""
        fresh_rows = chunk.count_fresh(self._fb_oldest_version())
        stale_rows = sum(chunk.rows_by_version.values()) - fresh_rows
        self._fb_actors.take(chunk)
        self.steps += fresh_rows
        self.dropped += stale_rows
        if timers.running is not None and chunk.timers is not None:
            timers.running.add_worker(chunk.timers)
        self._returns.extend(episode["return"] for episode in chunk.episodes)
        if self.on_episode:
            self._unreported.extend(chunk.episodes)

    def get_state(self) -> State:
        weights = self._fb_actors.weights
        return {
            "counts": (self.steps, self._steps_at_reset, self.dropped, self.restarts),
            "published": (weights.version, weights.state_dict),
            "unreported": list(self._unreported),
            "actors": self._fb_actors.get_state(),
        }

    def reset(self, initial_state: State | None = None) -> None:
        """Restarts the actors' graphs, or takes them back to a `state_dict()`.

        The chunks in flight are dropped, and each actor calls `make_pipe` again.
        """
        if initial_state is not None and (count := len(initial_state["actors"])) != self.num_actors:
            raise ValueError(f"the state is of {count} actors, but num_actors is {self.num_actors}")
        super().reset(initial_state)
        if self._fb_starting:
            return
        if initial_state is None:
            self._fb_actors.restart_graphs()
            self._steps_at_reset = self.steps
        else:
            self._fb_actors.set_state(initial_state["actors"])
            self._fb_actors.weights = Weights(*initial_state["published"])
            self.steps, self._steps_at_reset, self.dropped, self.restarts = initial_state["counts"]
            self._unreported = deque(initial_state["unreported"])

    def close(self) -> None:
        """Closes the actors' graphs, and ends the actors. Ray itself keeps running."""
        if not self._fb_closed:
            super().close()
            self._fb_actors.close()


def _pickled_recipe(make_pipe: Callable[..., object], on_weights: Callable[..., object] | None) -> bytes:
    try:
        return import_optional("ray.cloudpickle", "ray").dumps((make_pipe, on_weights))
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise TypeError(f"make_pipe cannot be sent to an actor ({error}); build such things inside it") from error
