"""ActorPool: starts a RayStepper's actors, orders chunks from them, and replaces those that die."""

import pickle
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..core import ranks, timers
from ..core.leaves import Key
from ..storage.pool_choice import FrameOptions
from .cluster import connected, dismiss, fetch, remote
from .collector import Beginning, Chunk, Collector, GraphInfo, Order
from .parcels import to_wire

# Ray's errors which say that an actor, its node or its chunk is gone. The memory monitor's kill is an OutOfMemoryError.
_DEATHS = ("RayActorError", "ObjectLostError", "OutOfMemoryError", "NodeDiedError", "WorkerCrashedError")
_MAX_DEATHS = 3  # An actor that dies this often without delivering a chunk is given up.
_MAX_TRACKED_LANES = 1 << 16  # Beyond this many, only the lanes in an actor's first chunk have their owner recorded.

ActorState = tuple[dict[str, Any] | None, bool, bool]  # A slot's unpickled `state`, its `restart` and its `ended`.


class Weights(NamedTuple):
    """The policy weights that were last published. Version 0 stands for those that `make_pipe` builds."""

    version: int
    state_dict: dict[Key, Tensor]


@dataclass(eq=False)
class ActorSlot:
    """The learner's record of one actor. It outlives the actor's process, so that a new process can take over."""

    number: int
    actor: Any = None  # Ray's handle, once the actor has been started.
    orders: deque[Any] = field(default_factory=deque)  # References to the chunks in flight, oldest first.
    state: bytes | None = None  # The graph's state after the last chunk taken. With no orders, it is rebuilt from this.
    restart: bool = False  # Whether the graph is to be reset after that.
    ended: bool = False  # Whether the graph's stream has ended.
    failures: int = 0  # Errors and deaths since the last chunk taken.
    deaths: int = 0  # Deaths since the last chunk taken.


class ActorPool:
    """The actors of one RayStepper, as a queue of chunks: `peek` returns the next chunk, and `take` removes it.

    Each actor has up to `in_flight` orders. A chunk counts only once it has been taken, so after an error, a death
    or a reset, an actor continues from the state in its last chunk that was taken. The arguments are RayStepper's,
    apart from `recipe`, which is Collector's.
    """

    def __init__(
        self,
        recipe: bytes,
        *,
        num_actors: int,
        lanes_per_actor: int,
        chunk_size: int,
        in_flight: int,
        seed: int | None,
        ray_options: dict[str, Any],
    ) -> None:
        self._recipe = recipe
        self._rank = ranks.rank()
        self._ray_options = ray_options
        self.slots = [ActorSlot(number) for number in range(num_actors)]
        self.lanes_per_actor = lanes_per_actor
        self.chunk_size = chunk_size
        self.in_flight = in_flight
        self.seed = seed
        self.weights = Weights(0, {})
        self.num_shards = 0  # If not 0, the actors split their rows among that many shards, for a RayReplay.
        self.frames = FrameOptions()  # How those shards store frames.
        self.task_changes: dict[int, int] = {}  # How their buffer renumbers the actors' tasks.
        self.graph_info: GraphInfo | None = None  # It comes with the first chunk.
        self._stored_weights: Weights | None = None  # The weights that were last put in Ray's object store.
        self._weights_reference: Any = None
        self._ready: deque[ActorSlot] = deque()  # The slots whose oldest order has been answered, in their turns.
        self._lane_owners: dict[int, int] = {}  # By `env_id`, the number of the actor that gives it.

    def peek(self, wait: bool, timeout: float | None, on_death: Callable[[], None]) -> Chunk | None:
        """Returns the next chunk without removing it, or None if none is ready and `wait` is false.

        It raises StopIteration once every actor's stream has ended, and raises any error of an actor's graph. An
        actor that has died is replaced, after a call to `on_death`.
        """
        ray = connected()
        while True:
            if not self._ready:
                self._poll(wait, timeout)
                if not self._ready:
                    return None
            slot = self._ready[0]
            try:
                chunk: Chunk = fetch(slot.orders[0])
                self._require_own_lanes(slot, chunk)
                if chunk.graph_info is not None:
                    self.graph_info = _with_tasks_of(self.graph_info, chunk.graph_info)
            except Exception as error:
                self._ready.popleft()
                slot.orders.clear()
                slot.failures += 1
                if not isinstance(error, tuple(getattr(ray.exceptions, name) for name in _DEATHS)):
                    raise
                on_death()
                self._discard_dead_actor(slot, error)
            else:
                return chunk

    def take(self, chunk: Chunk) -> None:
        """Removes the chunk that `peek` has returned, and orders another from its actor."""
        slot = self._ready.popleft()
        if not chunk.ended:
            self._send_order(slot, None)
        slot.orders.popleft()
        slot.state = chunk.state
        slot.restart = False
        slot.ended = chunk.ended
        slot.deaths = slot.failures = 0

    def _poll(self, wait: bool, timeout: float | None) -> None:
        """Tops up each actor's orders, and queues all the actors that have answered, so that each gets its turn."""
        ray = connected()
        running = [slot for slot in self.slots if not slot.ended]
        if not running:
            raise StopIteration
        for slot in running:
            if not slot.orders:
                self._send_order(slot, Beginning(slot.state, slot.restart, self.seed, slot.failures))
            while len(slot.orders) < self.in_flight:
                self._send_order(slot, None)
        oldest_orders = {slot.orders[0]: slot for slot in running}
        if wait:
            answered, _ = ray.wait(list(oldest_orders), timeout=timeout)
            if not answered:
                raise TimeoutError(
                    f"no actor sent a chunk within timeout={timeout:g} s; check that the cluster has what "
                    "ray_options asks for and that the envs do not hang, or raise timeout"
                )
        answered, _ = ray.wait(list(oldest_orders), num_returns=len(running), timeout=0)
        self._ready.extend(oldest_orders[order] for order in answered)

    def _send_order(self, slot: ActorSlot, beginning: Beginning | None) -> None:
        """Orders a chunk with the newest weights, and starts the slot's actor if it has none."""
        ray = connected()
        weights = self.weights  # Read once, since another thread may publish meanwhile.
        if self._stored_weights is not weights:
            self._weights_reference = ray.put(to_wire(weights.state_dict))
            self._stored_weights = weights
        if slot.actor is None:
            first_env_id = (self._rank * len(self.slots) + slot.number) * self.lanes_per_actor
            slot.actor = remote(Collector).options(**self._ray_options).remote(self._recipe, first_env_id)
        order = Order(
            rows=self.chunk_size,
            version=weights.version,
            weights=self._weights_reference,
            timed=timers.running is not None,
            num_shards=self.num_shards,
            frames=self.frames,
            beginning=beginning,
            task_changes=self.task_changes,
        )
        slot.orders.append(slot.actor.collect.remote(order))

    def _require_own_lanes(self, slot: ActorSlot, chunk: Chunk) -> None:
        """Raises if the chunk has an `env_id` that another actor has given."""
        owners = self._lane_owners
        record = len(owners) < _MAX_TRACKED_LANES or slot.state is None
        for lane in chunk.lanes:
            owner = owners.setdefault(lane, slot.number) if record else owners.get(lane, slot.number)
            if owner != slot.number:
                raise ValueError(
                    f"actors {owner} and {slot.number} both give env_id {lane}; make_pipe must pass first_env_id to "
                    f"its stepper, and have at most lanes_per_actor={self.lanes_per_actor} lanes"
                )

    def _discard_dead_actor(self, slot: ActorSlot, error: Exception) -> None:
        """Empties the slot, so that its next order starts a new actor. Raises if the actor keeps dying."""
        connected().kill(slot.actor)
        slot.actor = None
        slot.deaths += 1
        if slot.deaths >= _MAX_DEATHS:
            raise RuntimeError(
                f"actor {slot.number} died {slot.deaths} times without delivering a chunk; look in Ray's logs for why"
            ) from error
        warnings.warn(
            f"actor {slot.number} died ({type(error).__name__}), so a new one continues from its last chunk; its envs "
            "may start new episodes",
            RuntimeWarning,
            stacklevel=2,
        )

    def drop_orders(self) -> None:
        """Forgets the chunks in flight, so that each actor rebuilds its graph from its last chunk that was taken."""
        self._ready.clear()
        for slot in self.slots:
            slot.orders.clear()

    def restart_graphs(self) -> None:
        """Has each actor reset its graph, as `Pipe.reset()` does."""
        self.drop_orders()
        for slot in self.slots:
            slot.restart = slot.state is not None
            slot.ended = False

    def get_state(self) -> list[ActorState]:
        return [(pickle.loads(slot.state) if slot.state else None, slot.restart, slot.ended) for slot in self.slots]

    def set_state(self, states: list[ActorState]) -> None:
        """Has each actor continue from what `get_state` returned."""
        self.drop_orders()
        self._lane_owners = {}
        for slot, (state, restart, ended) in zip(self.slots, states):
            slot.state = pickle.dumps(state) if state else None
            slot.restart = restart
            slot.ended = ended
            slot.deaths = slot.failures = 0

    def close(self) -> None:
        """Closes the actors' graphs, and ends the actors."""
        dismiss([slot.actor for slot in self.slots if slot.actor is not None])
        for slot in self.slots:
            slot.actor = None
            slot.orders = deque()


def _with_tasks_of(known: GraphInfo | None, new: GraphInfo) -> GraphInfo:
    """Returns what an actor has reported of its graph, with the tasks of the other actors beside its own."""
    if known is None or not known.spec.tasks:
        return new
    tasks = dict(known.spec.tasks)
    for number, text in (new.spec.tasks or {}).items():
        if tasks.setdefault(number, text) != text:
            raise ValueError(
                f"task_index {number} is {tasks[number]!r} in one actor, and {text!r} in another; give each actor's "
                "tasks numbers of their own, with .map(function, tasks={number: text}) in make_pipe"
            )
    return new._replace(spec=new.spec.replace(tasks=tasks))
