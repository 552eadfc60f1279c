"""RayStepper: graphs in Ray actors, as one source."""

import pickle
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from ..core import timers
from ..core.checks import check_callable, check_float, check_int
from ..core.files import import_optional
from ..core.layout import as_tensor, to_tensordict
from ..core.pipe import Pipe, State
from ..core.settings import Setting, or_none
from ..core.steps import VERSION
from ..system.processes import LoaderWorker
from .cluster import connected, dismiss, fetch, fresh, from_wire, placing, remote, to_wire
from .collector import Beginning, Chunk, Collector, Order

_TRIES = 3  # An actor that dies this often with no chunk between is given up.
_LANES = 1 << 16  # Once the owners of this many are known, only those in an actor's first chunk are noted.


class _Post:
    """One actor's place. It outlives the actor, and knows where the last chunk that was taken left its graph."""

    def __init__(self, number: int) -> None:
        self.number, self.deaths, self.failures = number, 0, 0
        self.actor: Any = None
        self.state: bytes | None = None
        self.restart = self.ended = False
        self.asked: deque[Any] = deque()  # The chunks in flight. With none, the actor begins again from `state`.


class RayStepper(Pipe):
    """Runs `make_pipe(first_env_id)` in each of `num_actors` Ray actors, and emits their rows as they come.

    Each row gets the int64 `policy_version` that acted: 0, and one more after each `publish`.

    Args:
        make_pipe: Builds a stream of steps. It is pickled now, and each actor imports what it takes from modules.
        lanes_per_actor: Actor i is given i times this as `first_env_id`. A prime spreads lanes over shards.
        chunk_size: An item has this many rows or more, of one actor.
        in_flight: How many chunks an actor may be ahead.
        max_steps: The stream ends with the item that brings it to this many rows or more, or with the last actor's.
        max_staleness: Rows that are more versions behind than this are dropped, which is a break.
        seed: For torch's RNG in the actors. Envs take theirs from `make_pipe`.
        timeout: After this many seconds of waiting for any chunk, it raises. None waits for ever.
        on_weights: `on_weights(pipe, state_dict)` takes published weights in an actor. By default they are loaded
            into its policy, a module or a method of one.
        on_episode: It is called here with each episode of the actors' EpisodeStats.
        ray_options: For each actor, such as `{"num_cpus": 1}`. By default they are spread over the nodes.

    `steps` counts the rows emitted, `dropped` those that were too stale or lost, and `restarts` the actors that died.
    """

    _fb_shown = ("num_actors", "steps", "version")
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
        self._posts = [_Post(i) for i in range(check_int("num_actors", num_actors))]
        self._lanes_per_actor = check_int("lanes_per_actor", lanes_per_actor)
        self._chunk_size, self._in_flight = check_int("chunk_size", chunk_size), check_int("in_flight", in_flight)
        self.max_steps = None if max_steps is None else check_int("max_steps", max_steps)
        self._staleness = None if max_staleness is None else check_int("max_staleness", max_staleness, 0)
        self._seed = None if seed is None else check_int("seed", seed, 0)
        self._timeout = None if timeout is None else check_float("timeout", timeout)
        self.on_episode = None if on_episode is None else check_callable("on_episode", on_episode)
        self._placing, self._ray_options, self._on_weights = placing(ray_options), ray_options, on_weights
        recipe = (
            check_callable("make_pipe", make_pipe),
            None if on_weights is None else check_callable("on_weights", on_weights),
        )
        try:
            self._recipe = import_optional("ray.cloudpickle", "ray").dumps(recipe)
        except (TypeError, RuntimeError, pickle.PicklingError) as error:
            raise TypeError(f"make_pipe cannot be sent to an actor ({error}); build such things inside it") from error
        self.steps = self._steps_at_reset = self.dropped = self.restarts = 0
        self._published: tuple[int, dict[Any, Any]] = 0, {}
        self._stored: tuple[Any, Any] = None, None  # What was last put in Ray's store, and its reference.
        self._arrived: deque[_Post] = deque()
        self._unreported: deque[dict[str, Any]] = deque()
        self._about: dict[str, Any] = {}
        self._owners: dict[int, int] = {}  # By lane, its actor.
        self._shards = 0  # Those that a RayReplay has the rows dealt to.

    num_actors = Setting(lambda self: len(self._posts), shared=True)
    lanes_per_actor = Setting("_lanes_per_actor")
    chunk_size = Setting("_chunk_size", check_int)
    in_flight = Setting("_in_flight")
    max_staleness = Setting("_staleness", or_none(lambda name, versions: check_int(name, versions, 0)))
    seed = Setting("_seed")
    timeout = Setting("_timeout", or_none(check_float))
    on_weights = Setting("_on_weights")
    ray_options = Setting("_ray_options")
    version = property(lambda self: self._published[0], doc="How often weights have been published.")
    observation_space = property(lambda self: self._told("observation_space"), doc="It waits for the first chunk.")
    action_space = property(lambda self: self._told("action_space"), doc="The same.")

    def _fb_settings(self) -> dict[str, Any]:
        return {"num_actors": self.num_actors, "lanes_per_actor": self._lanes_per_actor}

    def _told(self, name: str) -> Any:
        with suppress(StopIteration):
            while not (self._about or self._fb_closed):
                self._peek(wait=True)
        return self._about.get(name)

    def _fb_unsaved(self) -> str | None:
        if kinds := self._about.get("unsaved"):
            return f"the {kinds[0]} in its actors' graphs; keep buffers and signals that learn outside make_pipe"
        return None

    def _fb_enter_worker(self, worker: LoaderWorker) -> None:
        worker.refuse("a RayStepper's actors")

    def _fb_is_endless(self) -> bool:
        return self.max_steps is None and bool(self._told("endless"))

    def publish(self, weights: Any) -> int:
        """Takes a copy of a module's weights, or of a state dict, for the chunks ordered from now on.

        Returns their version. They only travel when an actor is asked for a chunk, so it is cheap to call often.
        """
        state = weights.state_dict() if hasattr(weights, "state_dict") else weights
        if not isinstance(state, Mapping):
            raise TypeError(f"weights must be a module or a state dict, not {type(weights).__name__}")
        copies = {name: as_tensor(name, value).to("cpu", copy=True) for name, value in state.items()}
        self._published = self.version + 1, copies
        return self.version

    def _deal_to(self, shards: int) -> None:
        self._shards = shards
        self._recall()

    def _recall(self) -> None:
        """Drops the chunks in flight, so that each actor begins again where the last one taken left it."""
        self._arrived.clear()
        for post in self._posts:
            post.asked.clear()

    def _ask(self, post: _Post, beginning: Beginning | None = None) -> None:
        ray, published = connected(), self._published
        if self._stored[0] is not published:
            self._stored = published, ray.put(to_wire(published[1]))
        if post.actor is None:
            first_env_id = post.number * self._lanes_per_actor
            post.actor = remote(Collector).options(**self._placing).remote(self._recipe, first_env_id)
        timed = timers.running is not None
        order = Order(self._chunk_size, published[0], self._stored[1], timed, self._shards, beginning)
        post.asked.append(post.actor.collect.remote(order))

    def _peek(self, wait: bool) -> Chunk | None:
        """The chunk that is next in turn, which stays there until `_take`. At the end it raises StopIteration."""
        ray = connected()
        while self._unreported and self.on_episode:  # Here an error in it loses no rows.
            self.on_episode(self._unreported.popleft())
        while self.max_steps is None or self.steps - self._steps_at_reset < self.max_steps:
            if not self._arrived and not self._gather(wait):
                return None
            post = self._arrived[0]
            try:
                chunk: Chunk = fetch(post.asked[0])
                self._require_own_lanes(post, chunk)
                self._about |= chunk.about
                return chunk
            except Exception as error:
                self._arrived.popleft()
                post.asked.clear()
                post.failures += 1
                if not isinstance(error, ray.exceptions.RayActorError | ray.exceptions.ObjectLostError):
                    raise
                self._bury(post, error)
        raise StopIteration

    def _gather(self, wait: bool) -> bool:
        """Lines up all actors that have a chunk, so that each gets its turn. Returns whether there is one."""
        ray, posts = connected(), [post for post in self._posts if not post.ended]
        if not posts:
            raise StopIteration
        for post in posts:
            while len(post.asked) < self._in_flight:
                self._ask(post, None if post.asked else Beginning(post.state, post.restart, self._seed, post.failures))
        firsts = {post.asked[0]: post for post in posts}
        if wait and not ray.wait(list(firsts), timeout=self._timeout)[0]:
            raise TimeoutError(
                f"no actor sent a chunk within timeout={self._timeout:g} s; check that the cluster has what "
                "ray_options asks for and that the envs do not hang, or raise timeout"
            )
        self._arrived.extend(firsts[first] for first in ray.wait(list(firsts), num_returns=len(posts), timeout=0)[0])
        return bool(self._arrived)

    def _require_own_lanes(self, post: _Post, chunk: Chunk) -> None:
        owner_of = self._owners.setdefault if len(self._owners) < _LANES or post.state is None else self._owners.get
        for lane in chunk.lanes:
            if (owner := owner_of(lane, post.number)) != post.number:
                raise ValueError(
                    f"actors {owner} and {post.number} both give env_id {lane}; make_pipe must pass first_env_id to "
                    f"its stepper, and have at most lanes_per_actor={self._lanes_per_actor} lanes"
                )

    def _bury(self, post: _Post, error: Exception) -> None:
        connected().kill(post.actor)
        post.actor, post.deaths, self.restarts = None, post.deaths + 1, self.restarts + 1
        if post.deaths >= _TRIES:
            raise RuntimeError(f"actor {post.number} died {post.deaths} times with no chunk between") from error
        cause = type(error).__name__
        warnings.warn(f"actor {post.number} died ({cause}), and restarts behind a break", RuntimeWarning, stacklevel=2)

    def _oldest_version(self) -> int:
        return 0 if self._staleness is None else self.version - self._staleness

    def _usable(self, chunk: Chunk) -> int:
        return sum(count for version, count in chunk.versions.items() if version >= self._oldest_version())

    def _take(self, chunk: Chunk) -> None:
        """Counts the chunk as emitted, and orders another."""
        post, count = self._arrived.popleft(), self._usable(chunk)
        if not chunk.ended:
            self._ask(post)
        post.asked.popleft()
        post.state, post.restart, post.ended = chunk.state, False, chunk.ended
        post.deaths = post.failures = 0
        self.steps, self.dropped = self.steps + count, self.dropped + sum(chunk.versions.values()) - count
        if timers.running is not None and chunk.timers is not None:
            timers.running._add_worker(chunk.timers)
        self._unreported.extend(chunk.episodes if self.on_episode else ())

    def next(self) -> TensorDictBase:
        if self._shards:
            raise RuntimeError("this RayStepper's rows go to a RayReplay's buffer; iterate over that")
        while True:
            if (chunk := self._peek(wait=True)) is not None:
                leaves = fresh(chunk.leaves, self._oldest_version()) if self._usable(chunk) else {}
                self._take(chunk)
                if leaves:
                    return to_tensordict(from_wire(leaves), leaves[VERSION].shape)

    def get_state(self) -> State:
        return {
            "counts": (self.steps, self._steps_at_reset, self.dropped, self.restarts),
            "published": self._published,
            "unreported": [*self._unreported],
            "actors": [(post.state and pickle.loads(post.state), post.restart, post.ended) for post in self._posts],
        }

    def reset(self, initial_state: State | None = None) -> None:
        """The chunks in flight are dropped, and each actor builds its graph anew."""
        if initial_state is not None and (count := len(initial_state["actors"])) != self.num_actors:
            raise ValueError(f"the state is of {count} actors, but num_actors is {self.num_actors}")
        super().reset(initial_state)
        if self._fb_starting:
            return
        self._recall()
        for post in self._posts:
            if initial_state is None:
                post.restart, post.ended = post.state is not None, False
            else:
                state, post.restart, post.ended = initial_state["actors"][post.number]
                post.state, post.deaths, post.failures = state and pickle.dumps(state), 0, 0
        if initial_state is None:
            self._steps_at_reset = self.steps
        else:
            self.steps, self._steps_at_reset, self.dropped, self.restarts = initial_state["counts"]
            self._published, self._owners = initial_state["published"], {}
            self._unreported = deque(initial_state["unreported"])

    def close(self) -> None:
        """Closes the actors' graphs, and ends the actors. Ray itself goes on."""
        if not self._fb_closed:
            super().close()
            dismiss([post.actor for post in self._posts if post.actor is not None])
            for post in self._posts:
                post.actor, post.asked = None, deque()
