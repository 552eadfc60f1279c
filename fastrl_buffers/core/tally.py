"""What a stage keeps of its own running, and how a pipe that is pulled from inside a foreign iterable says so."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from threading import get_ident
from typing import Any, TypeVar

from ..system import processes
from ..system.processes import WorkerVisits
from .layout import Layout
from .outbox import Outbox

T = TypeVar("T")


class Activity(Enum):
    IDLE = auto()
    BUSY = auto()  # It is making an item.
    ENDED = auto()  # It was last asked for an item in vain.


IDLE, BUSY, ENDED = Activity  # Every step reads these, and a global is quicker to read than an enum's member.


@dataclass(slots=True, eq=False)
class Tally:
    """What a stage has emitted, and where it runs. A stage's own attributes are too slow to assign at every step."""

    items: int = 0
    timed_items: int = 0  # Those that it emitted while timers ran.
    seconds: float = 0.0  # The time that those took.
    layout: Layout | None = None  # Of the last item that it had to check.
    copies: Outbox = field(default_factory=Outbox)  # Of the items that a user's code has given it.
    unfit_spaces: Mapping[str, None] = field(default_factory=dict)  # The spec's spaces that its rows do not fit.
    activity: Activity = IDLE
    resets_its_source: bool = False  # Whether its `reset` has been seen to call that of Pipe.
    consumer: "Tally | None" = None  # That of the stage which has this one as its source.
    process: processes.Process = field(default_factory=lambda: processes.current)  # The one in which it last ran.
    visits: WorkerVisits = field(default_factory=WorkerVisits)

    @property
    def is_from_another_process(self) -> bool:
        return self.process is not processes.current


Listener = Callable[[Any, Any], None]
listeners: dict[int, Listener] = {}  # By thread, while that runs foreign code on behalf of a stage.


def call_with_listener(listener: Listener | None, function: Callable[..., T], *arguments: Any) -> T:
    """Calls the function. Each pipe that it pulls from calls `listener(pipe, item)`."""
    thread = get_ident()
    outer = listeners.get(thread)
    try:
        _listen(thread, listener)
        result = function(*arguments)
        _listen(thread, outer)
    except BaseException:  # Unlike a `finally`, this also follows a Ctrl-C that comes just after the call.
        _listen(thread, outer)
        raise
    return result


def _listen(thread: int, listener: Listener | None) -> None:
    if listener is None:
        listeners.pop(thread, None)
    else:
        listeners[thread] = listener


def take_and_tell(take: Callable[..., T], pipe: Any, *arguments: Any) -> T:
    """Takes a pipe's item, and tells this thread's listener. What the pipe pulls from in turn is its own affair."""
    item = call_with_listener(None, take, pipe, *arguments)
    listeners[get_ident()](pipe, item)
    return item
