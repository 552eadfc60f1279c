"""Hierarchical timers. Each thread records its own tree of scopes, so entering a scope takes no lock."""

import functools
import json
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any, Self, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
Tree = dict[str, Any]  # The form that `Timers.to_dict` describes.

# The timers that are running, if any. Code that runs every step tests this itself, so idle timers cost only that test.
running: "Timers | None" = None


class _Scope:
    """A node in a tree of timings: the total time and count of one scope name under one parent."""

    __slots__ = ("children", "count", "is_parallel", "name", "opened", "parent", "total")

    def __init__(self, name: str, parent: "_Scope | None" = None) -> None:
        self.name = name
        self.parent = parent
        self.children: dict[str, _Scope] = {}
        self.is_parallel = False  # Whether it ran in parallel with its parent, whose time then excludes it.
        self.total = 0.0
        self.count = 0
        self.opened = 0.0  # The time at which it was entered, or 0 while it is not open.

    def child(self, name: str) -> "_Scope":
        return self.children.get(name) or self.children.setdefault(name, _Scope(name, self))

    def merge(self, tree: Tree) -> None:
        """Adds the children of another thread's or process's tree to this scope's children."""
        for name, branch in tree["children"].items():
            scope = self.child(name)
            scope.total += branch["total"]
            scope.count += branch["count"]
            scope.is_parallel = branch["is_parallel"] and not tree["is_parallel"]
            scope.merge(branch)

    def to_tree(self, now: float, parallel: bool = False) -> Tree:
        """Returns this scope and all below it as dicts. Open scopes count up to `now`."""
        scopes = self.children.copy()  # Another thread may add to them.
        parallel = parallel or self.is_parallel
        children = {name: scope.to_tree(now, parallel) for name, scope in scopes.items()}
        in_children = sum(children[name]["total"] for name, scope in scopes.items() if not scope.is_parallel)
        opened = self.opened  # It is read once, since another thread may leave the scope.
        total = max(self.total + (now - opened if opened else 0.0), in_children)
        return {
            "name": self.name,
            "total": total,
            "count": self.count,
            "self": total - in_children,
            "is_parallel": parallel,
            "children": children,
        }


class _ThreadState(threading.local):
    scope: _Scope | None = None  # The thread's innermost open scope.


class Timers:
    """Times every stage, env, policy and critic of this process, and each `timed` scope, while it is running.

        with fb.Timers() as timers:
            for batch in pipe: ...
        print(timers)

    Only one Timers runs at a time, so starting one stops any other. If it is started again, it adds to its totals.
    """

    def __init__(self) -> None:
        self._root = _Scope("root")
        self._threads: list[_Scope] = []  # The root scopes of all threads but the one that started the timers.
        self._fb_thread = _ThreadState()

    def start(self) -> Self:
        """Starts timing, and returns these timers."""
        global running
        if running is not None:
            running.stop()
        self._fb_thread = _ThreadState()
        self._fb_thread.scope = self._root
        self._root.count += 1
        self._root.opened = perf_counter()
        running = self
        return self

    def stop(self) -> None:
        """Stops timing. Scopes that are still open count up to this moment."""
        global running
        if running is not self:
            return
        running = None
        now = perf_counter()
        scopes = [self._root, *self._threads]
        for scope in scopes:  # The list grows as the loop runs.
            if scope.opened:
                scope.total, scope.opened = scope.total + now - scope.opened, 0.0
            scopes += scope.children.copy().values()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _fb_add_thread(self) -> _Scope:
        """Gives the calling thread a root scope of its own, and returns that scope."""
        root = _Scope("root")
        self._fb_thread.scope = root
        self._threads.append(root)
        return root

    def add_worker(self, tree: Tree) -> None:
        """Merges a worker process's tree below the calling thread's open scope."""
        workers = (self._fb_thread.scope or self._fb_add_thread()).child("workers")
        workers.count += 1
        workers.is_parallel = True
        workers.merge(tree)

    def to_dict(self) -> Tree:
        """Returns the timings so far as a tree of dicts, in seconds.

        Each scope has `name`, `total`, `count`, `self`, `is_parallel`, and its `children` by name.
        """
        now = perf_counter()
        tree = self._root.to_tree(now)
        if self._threads:
            threads = _Scope("other threads")
            for root in self._threads.copy():
                threads.count += 1
                threads.merge(root.to_tree(now))
            tree["children"][threads.name] = threads.to_tree(now, parallel=True)
        return tree

    def write_json(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_dict()` to a JSON file, which has the format of ML-Agents' timers.json."""
        Path(path).write_text(json.dumps(self.to_dict(), indent=2), "utf-8")

    def __repr__(self) -> str:
        table = table_of(self.to_dict())
        label_width, *widths = (max(map(len, column)) for column in zip(*table))
        return "\n".join(
            "  ".join([label.ljust(label_width), *map(str.rjust, figures, widths)]) for label, *figures in table
        )


def table_of(root: Tree) -> list[tuple[str, ...]]:
    """Returns the cells of the printed table, with its head."""
    return [("", "count", "total s", "self s", "self %", "µs each"), *_lines(root, 0, root["total"] or 1.0)]


def _lines(tree: Tree, depth: int, run_seconds: float, parent_is_parallel: bool = False) -> Iterator[tuple[str, ...]]:
    """Yields the label and the figures of each line of the printed table, slowest scopes first."""
    label = "  " * depth + tree["name"]
    if tree["is_parallel"] and not parent_is_parallel:
        label += " (parallel)"
    total, own, count = tree["total"], tree["self"], tree["count"]
    percent = 100 * own / run_seconds
    microseconds_each = 1e6 * total / (count or 1)
    yield (
        label,
        f"{count:,}",
        f"{total:.3f}",
        f"{own:.3f}",
        f"{percent:.1f}",
        f"{microseconds_each:,.{int(microseconds_each < 1000)}f}",
    )
    for branch in sorted(tree["children"].values(), key=lambda branch: -branch["total"]):
        yield from _lines(branch, depth + 1, run_seconds, tree["is_parallel"])


class timed:
    """Times a block or a function as a named scope: `with timed("update"):` or `@timed("update")`.

    It does nothing unless a `Timers` is running.
    """

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, as in @timed('update'), not {type(name).__name__}")
        self._name = name

    def __enter__(self) -> None:
        timers = running
        if timers is None:
            return
        thread = timers._fb_thread
        outer = thread.scope or timers._fb_add_thread()
        scope = outer.children.get(self._name) or outer.child(self._name)
        thread.scope = scope
        scope.count += 1
        scope.opened = perf_counter()

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        timers = running
        if timers is None:
            return
        now = perf_counter()
        thread = timers._fb_thread
        scope = own = thread.scope
        while own is not None and own.name != self._name:  # An interrupt or a generator left inner scopes open.
            own = own.parent
        if own is None or own.parent is None:  # This scope was entered before the timers started.
            return
        thread.scope = own.parent
        while scope is not None and scope is not own.parent:
            scope.total += now - (scope.opened or now)
            scope.opened = 0.0
            scope = scope.parent

    def __call__(self, function: F) -> F:
        @functools.wraps(function)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            with self:
                return function(*arguments, **keywords)

        return cast(F, wrapper)


def within(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function(*arguments)` inside the timed scope `name`."""
    with timed(name):
        return function(*arguments)
