"""Hierarchical timers. Each thread grows a tree of its own, so a scope takes no lock."""

import functools
import json
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any, Self, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
Tree = dict[str, Any]

running: "Timers | None" = None  # Hot paths test this themselves, which is all that they pay while it is None.


class _Node:
    __slots__ = ("beside", "children", "count", "name", "opened", "parent", "total")

    def __init__(self, name: str, parent: "_Node | None" = None) -> None:
        self.name, self.parent = name, parent
        self.beside = False  # It ran in parallel with its parent, so its time is no part of the parent's.
        self.children: dict[str, _Node] = {}
        self.total, self.count = 0.0, 0
        self.opened = 0.0  # When the scope was entered, if it has not been left.

    def child(self, name: str) -> "_Node":
        return self.children.get(name) or self.children.setdefault(name, _Node(name, self))

    def absorb(self, tree: Tree) -> None:
        """Adds the children of another thread's or process's tree to this node's own."""
        for name, branch in tree["children"].items():
            node = self.child(name)
            node.total, node.count = node.total + branch["total"], node.count + branch["count"]
            node.beside = branch["is_parallel"] and not tree["is_parallel"]
            node.absorb(branch)

    def tree(self, now: float, parallel: bool = False) -> Tree:
        nodes, parallel = self.children.copy(), parallel or self.beside
        children = {name: node.tree(now, parallel) for name, node in nodes.items()}
        inner = sum(children[name]["total"] for name, node in nodes.items() if not node.beside)
        opened = self.opened
        total = max(self.total + (now - opened if opened else 0.0), inner)
        counts = {"name": self.name, "total": total, "count": self.count, "self": total - inner}
        return counts | {"is_parallel": parallel, "children": children}


class _Place(threading.local):
    node: _Node | None = None  # The thread's innermost open scope.


class Timers:
    """While it runs, it times every stage, env, policy and critic of this process, and each `timed` scope.

        with fb.Timers() as timers:
            for batch in pipe: ...
        print(timers)

    One runs at a time: starting one stops the other. Started again, it adds to what it holds.
    """

    def __init__(self) -> None:
        self._root, self._place = _Node("root"), _Place()
        self._threads: list[_Node] = []  # The roots of threads other than the one that started it.

    def start(self) -> Self:
        global running
        if running is not None:
            running.stop()
        self._place = _Place()
        self._place.node = root = self._root
        root.opened, root.count = perf_counter(), root.count + 1
        running = self
        return self

    def stop(self) -> None:
        """Scopes that are still open count up to now."""
        global running
        if running is self:
            running, now, nodes = None, perf_counter(), [self._root, *self._threads]
            for node in nodes:
                if node.opened:
                    node.total, node.opened = node.total + now - node.opened, 0.0
                nodes += node.children.copy().values()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _join(self) -> _Node:
        self._place.node = root = _Node("root")
        self._threads.append(root)
        return root

    def _add_worker(self, tree: Tree) -> None:
        """Merges a worker's tree below this thread's open scope."""
        node = (self._place.node or self._join()).child("workers")
        node.count, node.beside = node.count + 1, True
        node.absorb(tree)

    def to_dict(self) -> Tree:
        """The tree so far: `name`, `total`, `count`, `self`, `is_parallel`, and `children` by name. In seconds."""
        now = perf_counter()
        tree = self._root.tree(now)
        if self._threads:
            threads = _Node("other threads")
            for root in self._threads.copy():
                threads.count += 1
                threads.absorb(root.tree(now))
            tree["children"][threads.name] = threads.tree(now, True)
        return tree

    def write_json(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_dict()`, which has the shape of ML-Agents' timers.json."""
        Path(path).write_text(json.dumps(self.to_dict(), indent=2), "utf-8")

    def __repr__(self) -> str:
        root = self.to_dict()
        lines = list(_lines(root, 0, root["total"] or 1.0))
        width = max(len(label) for label, _ in lines)
        head = f"{'count':>11}{'total s':>11}{'self s':>11}{'self %':>8}{'µs each':>13}"
        return "\n".join(label.ljust(width) + figures for label, figures in [("", head), *lines])


def _lines(tree: Tree, depth: int, whole: float, parallel: bool = False) -> Iterator[tuple[str, str]]:
    label = "  " * depth + tree["name"] + (" (parallel)" if tree["is_parallel"] and not parallel else "")
    total, own, count = tree["total"], tree["self"], tree["count"]
    yield label, f"{count:>11,}{total:>11.3f}{own:>11.3f}{100 * own / whole:>8.1f}{1e6 * total / (count or 1):>13,.1f}"
    for branch in sorted(tree["children"].values(), key=lambda branch: -branch["total"]):
        yield from _lines(branch, depth + 1, whole, tree["is_parallel"])


class timed:
    """A scope of the running `Timers`, as `with timed("update"):` or as `@timed("update")`. Without one, a no-op."""

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, as in @timed('update'), not {type(name).__name__}")
        self._name = name

    def __enter__(self) -> None:
        if (timers := running) is not None:
            place = timers._place
            outer = place.node or timers._join()
            place.node = node = outer.children.get(self._name) or outer.child(self._name)
            node.count += 1
            node.opened = perf_counter()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if (timers := running) is not None:
            now, place = perf_counter(), timers._place
            own = node = place.node
            while own is not None and own.name != self._name:  # An interrupt or a generator left inner ones open.
                own = own.parent
            if own is not None and own.parent is not None:  # Or it was entered before the timers started.
                place.node = own.parent
                while node is not None and node is not own.parent:
                    node.total += now - (node.opened or now)
                    node.opened, node = 0.0, node.parent

    def __call__(self, function: F) -> F:
        @functools.wraps(function)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            with self:
                return function(*arguments, **keywords)

        return cast(F, wrapper)


def within(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)` in a scope."""
    with timed(name):
        return function(*arguments)
