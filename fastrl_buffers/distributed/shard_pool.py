"""ShardPool: the handles through which one user of a ShardedBuffer calls its shards and its coordinator."""

import secrets
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from ..core.layout import Layout
from ..replay import joining
from .cluster import connected, dismiss, fetch, remote
from .rate_limiter import Coordinator, RateLimiter
from .shard import MAX_RESTARTS, FirstPriority, Shard, Status

Call = tuple[Any, ...]  # The name of a Shard's method, and its arguments.


class ShardPool:
    """Starts a shard for each of `buffer_options`, which are the arguments of its ReplayBuffer."""

    def __init__(
        self,
        buffer_options: list[dict[str, Any]],
        limiter: RateLimiter | None,
        ray_options: dict[str, Any],
        timeout: float | None,
    ) -> None:
        ray = connected()
        on_this_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=False
        )
        # The shards find it by name, since Ray warns of a handle among the arguments of an actor that may restart.
        name = f"fastrl_buffers-{secrets.token_hex(8)}"
        coordinator = remote(Coordinator).options(name=name, num_cpus=0, scheduling_strategy=on_this_node)
        self._coordinator = coordinator.remote(limiter)
        # Ray takes many seconds to find a node dead, and until then each retry fails. `timeout` bounds the retries.
        shard = remote(Shard).options(**ray_options, max_restarts=-1, max_task_retries=-1)
        self._shards = [shard.remote(number, options, name) for number, options in enumerate(buffer_options)]

        self.timeout = timeout
        self.statuses = [Status()] * len(buffer_options)  # As of each shard's last answer.
        self.losses = 0
        self.layout: Layout | None = None  # The rows' layout, once the coordinator has confirmed it.

    @property
    def highest_priority(self) -> FirstPriority:
        return max(status.highest_priority for status in self.statuses)

    def _require_open(self) -> None:
        if not self._shards:
            raise RuntimeError("this ShardedBuffer is closed; build a new one")

    def send(self, calls: Mapping[int, Call], token: int | None = None) -> dict[int, Any]:
        """Starts a call on each of these shards, and returns Ray's references to their answers.

        A shard makes an add only once for each `token`. By default, each call has a new one.
        """
        self._require_open()
        token = secrets.randbits(63) if token is None else token
        return {i: self._shards[i].call.remote(token, *call) for i, call in calls.items()}

    def receive(self, sent: Mapping[int, Any]) -> dict[int, Any]:
        """Waits for the results, by shard. It warns of a lost shard, and tells the others a new highest priority."""
        ray = connected()
        highest_before = self.highest_priority
        try:
            answers = dict(zip(sent, fetch(list(sent.values()), self.timeout)))
        except ray.exceptions.GetTimeoutError:
            raise TimeoutError(
                f"one of the shards {list(sent)} gave no answer within timeout={self.timeout:g} s; check that the "
                "cluster has what ray_options asks for, or raise timeout"
            ) from None
        for i, (_, status) in answers.items():
            was_lost = status.restarts != self.statuses[i].restarts
            self.statuses[i] = status
            if was_lost:
                self.losses += 1
                warnings.warn(f"shard {i} was lost, and {status.restore_note}", RuntimeWarning, stacklevel=2)
        highest = self.highest_priority
        if highest > highest_before:
            behind = [i for i, status in enumerate(self.statuses) if status.highest_priority < highest]
            self.send(dict.fromkeys(behind, ("raise_highest_priority", highest)))
        return {i: result for i, (result, _) in answers.items()}

    def call(self, calls: Mapping[int, Call]) -> dict[int, Any]:
        """Makes these calls side by side, and returns their results by shard."""
        return self.receive(self.send(calls))

    def call_all(self, *call: Any) -> list[Any]:
        """Makes the same call on every shard."""
        return list(self.call(dict.fromkeys(range(len(self.statuses)), call)).values())

    def current_statuses(self) -> list[Status]:
        self.call_all("report")
        return list(self.statuses)

    def call_coordinator(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        self._require_open()
        return fetch(getattr(self._coordinator, method).remote(*arguments, **keywords))

    def close(self, end_shards: bool) -> None:
        shards, self._shards, self._coordinator = self._shards, [], None
        if end_shards:
            dismiss(shards)


# A ShardedBuffer's `index`, which tells a row's shard, its serial number there, and that shard's count of restarts.


_RESTART_BITS = 48  # The count of restarts lies above this many bits, and a joint index below.
_Array = TypeVar("_Array", np.ndarray, Tensor)


class Located(NamedTuple):
    serials: np.ndarray
    shards: np.ndarray
    is_lost: np.ndarray  # Whether the shard has restarted since the row was added.


def index_of(pool: ShardPool, shard: int, serials: _Array) -> _Array:
    """The index of rows that this shard has just told of."""
    return joining.joint_index(serials, shard, len(pool.statuses)) | pool.statuses[shard].restarts << _RESTART_BITS


def locate(pool: ShardPool, index: np.ndarray) -> Located:
    """Finds the rows. It raises for an index that was never issued."""
    restarts = index >> _RESTART_BITS
    serials, shards = joining.split_index(index & ((1 << _RESTART_BITS) - 1), len(pool.statuses))

    def find_lost_and_unissued(statuses: list[Status]) -> tuple[np.ndarray, np.ndarray]:
        is_lost = restarts != np.array([status.restarts for status in statuses])[shards]
        is_unwritten = serials >= np.array([status.written for status in statuses])[shards]
        return is_lost, (restarts < 0) | (restarts >= MAX_RESTARTS) | (is_unwritten & ~is_lost)

    is_lost, is_unissued = find_lost_and_unissued(pool.statuses)
    if is_lost.any() or is_unissued.any():  # Another user may have drawn them after our statuses came.
        is_lost, is_unissued = find_lost_and_unissued(pool.current_statuses())
    if is_unissued.any():
        raise IndexError(f"index {index[is_unissued][0]} was never issued by this buffer; pass a sample's 'index'")
    return Located(serials, shards, is_lost)
