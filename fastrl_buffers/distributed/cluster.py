"""Connects to a Ray cluster or starts a local one, and places, calls and ends actors on it."""

import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from ..core.files import import_optional

# If each actor reserved a CPU, those beyond a machine's cores would wait for ever. If it reserved nothing at all, Ray
# would place it at random. So it reserves a token amount of memory.
_DEFAULT_OPTIONS = {"num_cpus": 0, "memory": 1 << 20, "scheduling_strategy": "SPREAD"}
_RESERVED_OPTIONS = {"max_restarts", "max_task_retries", "max_concurrency", "name"}
_CLUSTER_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_CLOSE_SECONDS = 10  # How long an actor may take to close before it is killed.


@contextmanager
def without_outside_calls(address: str) -> Iterator[None]:
    """Gives this address to the Ray node that is started inside the block, and keeps it from calling outside hosts.

    This is the only use of Ray's private API, and Ray has no option for either part. Its API server asks for cloud
    metadata even without a dashboard or usage statistics. And it finds its address by aiming a socket at a public DNS
    server, even where it has been told one, and takes 127.0.0.1 to mean that address.
    """
    from unittest.mock import patch  # It is slow to import.

    previous = os.environ.get(_CLUSTER_VARIABLE)
    try:
        with (
            patch("ray._private.services.node_ip_address_from_perspective", return_value=address),
            patch("ray._private.node.Node.start_api_server"),
        ):
            # Ray reads this on import. So it only stops the node's other processes from looking for their address.
            os.environ[_CLUSTER_VARIABLE] = "0"
            yield
    finally:
        if previous is None:
            del os.environ[_CLUSTER_VARIABLE]
        else:
            os.environ[_CLUSTER_VARIABLE] = previous


def connected() -> Any:
    """Returns the module `ray`, connected to the cluster of `ray.init` or RAY_ADDRESS, or else to a new local one."""
    ray = import_optional("ray", "ray")
    if ray.is_initialized():
        return ray
    if threading.current_thread() is threading.main_thread():
        _connect(ray)
    else:
        done: Future[None] = Future()
        threading.Thread(target=_connect_and_stay_alive, args=(ray, done), name="Ray's parent", daemon=True).start()
        done.result()
    return ray


def _connect(ray: Any) -> None:
    if os.environ.get("RAY_ADDRESS"):
        ray.init(ignore_reinit_error=True)
    else:
        with without_outside_calls("127.0.0.1"):
            ray.init("local", include_dashboard=False, ignore_reinit_error=True)


def _connect_and_stay_alive(ray: Any, done: Future[None]) -> None:
    """Connects, and never returns: on Linux, Ray's processes are killed when the thread that started them ends."""
    try:
        _connect(ray)
    except BaseException as error:
        done.set_exception(error)
    else:
        done.set_result(None)
        threading.Event().wait()


def actor_options(ray_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Checks the user's `ray_options`, and returns them merged with the default options for placing an actor."""
    if not isinstance(ray_options, Mapping | None):
        raise TypeError(f"ray_options must be a dict such as {{'num_cpus': 1}}, not {ray_options!r}")
    options = dict(ray_options or {})
    reserved = _RESERVED_OPTIONS & options.keys()
    if reserved:
        raise ValueError(f"ray_options cannot set {sorted(reserved)}; leave them out")
    return _DEFAULT_OPTIONS | options


@cache
def remote(cls: type) -> Any:
    """Returns the Ray actor class for a plain class."""
    return import_optional("ray", "ray").remote(cls)


def fetch(references: Any, timeout: float | None = None) -> Any:
    """Calls `ray.get`. An actor's exception is raised with its own type, and with the remote traceback as its cause."""
    ray = import_optional("ray", "ray")
    try:
        return ray.get(references, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, StopIteration):  # It must not pass for the end of the stream.
            raise RuntimeError("an actor raised StopIteration") from error
        raise error.cause from error


def dismiss(actors: list[Any]) -> None:
    """Calls each actor's `close`, and then kills it. After `ray.shutdown` there is nothing to do."""
    ray = import_optional("ray", "ray")
    if actors and ray.is_initialized():
        with suppress(ray.exceptions.RayError, ValueError):  # Raised for the actors of an earlier cluster.
            ray.wait([actor.close.remote() for actor in actors], num_returns=len(actors), timeout=_CLOSE_SECONDS)
            for actor in actors:
                ray.kill(actor)
