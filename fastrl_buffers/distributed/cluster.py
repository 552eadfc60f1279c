"""Reaching Ray, and what travels over it."""

import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.files import import_optional
from ..core.layout import NUMPY_DTYPES, Key, as_tensor
from ..core.steps import VERSION

# A CPU each would leave the actors beyond a machine's cores waiting for ever, and with no resource at all Ray
# places them at random.
_PLACING = {"num_cpus": 0, "memory": 1 << 20, "scheduling_strategy": "SPREAD"}
_CLUSTER = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
CLOSING = 10  # Seconds that an actor is given to close.


@contextmanager
def on_loopback() -> Iterator[None]:
    """The Ray nodes that are started inside listen only on loopback, and call no other host.

    The one use of Ray's private parts. It has no option for the first, since it takes 127.0.0.1 to mean the
    machine's address. And even without a dashboard or usage stats, its API server asks for cloud metadata.
    """
    from unittest.mock import patch  # It is slow to import.

    before, os.environ[_CLUSTER] = os.environ.get(_CLUSTER), "0"
    try:
        with (
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            patch("ray._private.node.Node.start_api_server"),
        ):
            yield
    finally:
        del os.environ[_CLUSTER]
        os.environ.update({} if before is None else {_CLUSTER: before})


def connected() -> Any:
    """The module `ray`: on the cluster that `ray.init` or RAY_ADDRESS has chosen, or else on a new local one."""
    ray = import_optional("ray", "ray")
    if ray.is_initialized():
        return ray
    if threading.current_thread() is threading.main_thread():
        _connect(ray)
    else:
        done: Future[None] = Future()
        threading.Thread(target=_connect_and_stay, args=(ray, done), name="Ray's parent", daemon=True).start()
        done.result()
    return ray


def _connect(ray: Any) -> None:
    if os.environ.get("RAY_ADDRESS"):
        ray.init(ignore_reinit_error=True)
    else:
        with on_loopback():
            ray.init("local", include_dashboard=False, ignore_reinit_error=True)


def _connect_and_stay(ray: Any, done: Future[None]) -> None:
    """On Linux, Ray's processes are killed when the thread that started them ends."""
    try:
        _connect(ray)
    except BaseException as error:
        done.set_exception(error)
    else:
        done.set_result(None)
        threading.Event().wait()


def placing(ray_options: Any) -> dict[str, Any]:
    if not isinstance(ray_options, Mapping | None):
        raise TypeError(f"ray_options must be a dict such as {{'num_cpus': 1}}, not {ray_options!r}")
    if taken := {"max_restarts", "max_task_retries", "max_concurrency", "name"} & set(ray_options or ()):
        raise ValueError(f"ray_options cannot set {sorted(taken)}; leave them out")
    return _PLACING | dict(ray_options or {})


@cache
def remote(cls: type) -> Any:
    return import_optional("ray", "ray").remote(cls)


def fetch(references: Any, timeout: float | None = None) -> Any:
    """`ray.get`. What an actor raised comes as it was, with the remote traceback as its cause."""
    ray = import_optional("ray", "ray")
    try:
        return ray.get(references, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        cause = error.cause
        raise (RuntimeError("an actor raised StopIteration") if isinstance(cause, StopIteration) else cause) from error


def dismiss(actors: list[Any]) -> None:
    """Has the actors `close`, and ends them. After `ray.shutdown` there is nothing to do."""
    ray = import_optional("ray", "ray")
    if actors and ray.is_initialized():
        with suppress(ray.exceptions.RayError, ValueError):  # They are of an earlier cluster.
            ray.wait([actor.close.remote() for actor in actors], num_returns=len(actors), timeout=CLOSING)
            for actor in actors:
                ray.kill(actor)


def to_wire(leaves: Mapping[Key, Tensor]) -> dict[Key, Any]:
    """Ray moves numpy's arrays as they are, and pickles tensors slowly."""
    return {key: leaf.numpy(force=True) if leaf.dtype in NUMPY_DTYPES else leaf.cpu() for key, leaf in leaves.items()}


def from_wire(leaves: Mapping[Key, Any]) -> dict[Key, Tensor]:
    """What lies in Ray's store is read-only, and so is copied."""
    return {key: as_tensor(key, leaf) for key, leaf in leaves.items()}


def chosen(leaves: Mapping[Key, Any], rows: np.ndarray) -> dict[Key, Any]:
    """Of arrays and tensors, the rows where `rows` is True."""
    return {key: leaf[rows if isinstance(leaf, np.ndarray) else torch.from_numpy(rows)] for key, leaf in leaves.items()}


def deal(leaves: Mapping[Key, Any], lanes: np.ndarray, shards: int) -> dict[int, dict[Key, Any]]:
    """By shard, its rows."""
    homes = lanes % shards
    used = np.unique(homes).tolist()
    return {i: chosen(leaves, homes == i) if used[1:] else dict(leaves) for i in used}


def fresh(leaves: Mapping[Key, Any], oldest_version: int) -> dict[Key, Any]:
    kept = leaves[VERSION] >= oldest_version
    return dict(leaves) if kept.all() else chosen(leaves, kept)
