"""The step stream: its keys, and the reader that every stage which needs time order shares."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels import lanes, memory
from .layout import Field, Key, Layout, Rows, key_of, key_path, leaves_and_count
from .pipe import Pipe, State, pull

IDS = ("env_id", "episode_id", "step_id")
FLAGS = ("terminated", "truncated")
VERSION = "policy_version"
MARKS = Layout(  # The columns of `lanes.MARK`, in its order.
    {**dict.fromkeys(IDS, Field(torch.int64, ())), **dict.fromkeys(FLAGS, Field(torch.bool, ()))}
)
FLOAT = Field(torch.float32, ())
MERGED: dict[Key, Field] = {"span": Field(torch.int64, ()), "discount": FLOAT}


def is_next(key: Key) -> bool:
    """Whether the key describes the state after a step, as `next_obs` and `next_hidden` do."""
    return key_path(key)[0].startswith("next_")


def next_key(key: Key) -> Key:
    """The key of the same thing after a step."""
    return f"next_{key}" if isinstance(key, str) else (f"next_{key[0]}", *key[1:])


def refuse_keys(owner: str, keys: Iterable[Key], names: Iterable[Key]) -> None:
    """Raises if any of `keys` is, or lies under, one of the `names` that `owner` writes."""
    tops = {key_path(key)[0] for key in keys}
    for name in names:
        if name in tops:
            raise ValueError(
                f"{owner} reserves the key {name!r}, but its input already has one; rename or exclude it "
                "(or was this stage applied twice?)"
            )


def require_fields(
    owner: str, layout: Layout, fields: dict[Key, Field], per_signal: Iterable[Key] = ("reward", "discount")
) -> None:
    """Raises if the layout has one of these keys in another dtype, or not as a scalar or else `per_signal`."""
    for key, field in fields.items():
        found = layout.fields.get(key)
        if found is None and layout.has(key_path(key)[0]):
            raise TypeError(f"{owner} needs {key!r} to be one tensor, not nested keys")
        if found and found.dtype is not field.dtype:
            raise TypeError(f"{owner} needs {key!r} as {field.dtype}, not {found.dtype}; cast it")
        if found and found.shape and not (key in per_signal and len(found.shape) == 1 and found.shape[0] > 1):
            raise ValueError(
                f"{owner} needs one {key!r} a row, but each row has shape {list(found.shape)}; give it the shape [rows]"
                + (", or [rows, K] for two or more signals" if key in per_signal else "")
            )


def marks_first(layout: Layout) -> Layout:
    """The layout of steps with all their ids, whose packed rows begin with a `lanes.MARK` record."""
    return Layout(layout.fields | MARKS.fields, layout.device, within=Layout(MARKS.fields | layout.fields))


def host_columns(rows: Rows, part: Layout) -> Rows:
    columns = [*map(rows.values.__getitem__, map(rows.layout.keys.index, part.keys))]
    return Rows(part, rows.count, columns if rows.layout.target is None else [column.cpu() for column in columns])


def marks_of(rows: Rows) -> np.ndarray:
    """Rows whose marks a `StepReader` has admitted, as `lanes.MARK` records."""
    data = np.empty((rows.count, MARKS.width), np.uint8)
    memory.scatter(data, np.arange(rows.count), MARKS.columns, host_columns(rows, MARKS).values)
    return np.frombuffer(data, lanes.MARK)


class StepReader:
    """Pulls items from a step stream, checks them, and supplies the ids that they lack.

    `needs` are keys that `owner` reads besides the flags, and `writes` those that it adds.
    `unmerged`, if given, is the remedy to offer when it meets merged rows, which it then refuses.
    """

    clock = np.empty(0, lanes.CLOCK)  # What `ages` remembers of the lanes. It is replaced, and never written to.

    def __init__(
        self, owner: str, *, needs: tuple[str, ...] = (), writes: tuple[str, ...] = (), unmerged: str = ""
    ) -> None:
        self._owner, self._needs, self._writes, self._unmerged = owner, needs, writes, unmerged
        self.given: Layout | None = None  # The items' own layout.
        self.supplied: tuple[str, ...] = ()  # The ids that they lack.
        self._newest = np.empty(0, lanes.MARK)  # The newest row of each lane whose ids are counted from it.
        self._next_obs: dict[Key, Tensor] = {}  # If there are no ids: that of the newest row.
        self._disturbed = False  # An exception passed through, so rows may have been lost.

    def pull(self, source: Iterator[Any]) -> tuple[Any, Rows]:
        """The next item that has rows, perhaps as `Arrays`, and those with all three ids. A bad one changes nothing."""
        disturbed, self._disturbed = self._disturbed, True
        count = 0
        while not count:
            item = pull(source)
            leaves, count = leaves_and_count(item)
        return item, self.read(leaves, count, disturbed)

    def read(self, leaves: dict[Key, Any], count: int, disturbed: bool = False) -> Rows:
        """The same for an item that is at hand, as its leaves."""
        given = self.given or self._admit(Layout.of(leaves))
        rows = given.check(leaves, count)
        if self.supplied:
            rows = self._number(rows, disturbed)
        self.given, self._disturbed = given, False
        return rows

    def ages(self, marks: np.ndarray) -> np.ndarray:
        """The steps since each row's episode began. Call it once for each item, in order."""
        marks = marks.copy()
        self.clock = lanes.count_ages(self.clock, marks, "episode_id" in self.supplied)
        return marks["step_id"]

    def _admit(self, layout: Layout) -> Layout:
        owner, merged = self._owner, layout.has("span")
        if merged and self._unmerged:
            raise ValueError(f"{owner} got rows that are already merged (they have 'span'); {self._unmerged}")
        refuse_keys(owner, layout.keys, self._writes)
        for name in (*self._needs, *FLAGS, *(("discount", "step_id") if merged else ())):
            if not layout.has(name):
                raise ValueError(f"{owner} needs the key {name!r}, but its items have only {list(layout.keys)}")
        reward: dict[Key, Field] = {"reward": FLOAT} if "reward" in self._needs else {}
        require_fields(owner, layout, MARKS.fields | reward | (MERGED if merged else {}))
        self.supplied = tuple(name for name in IDS if name not in layout.fields)
        self._full = marks_first(layout)
        return layout if self.supplied else self._full

    def _number(self, rows: Rows, disturbed: bool) -> Rows:
        leaves, known = rows.leaves(), len(self._newest)
        marks = np.zeros(known + rows.count, lanes.MARK)
        marks[:known] = self._newest
        for name in (*IDS, *FLAGS):
            if name in leaves:
                marks[name][known:] = leaves[name].numpy(force=True)
        gap = np.zeros(len(marks), np.bool_)
        gap[:known] = disturbed  # Without step ids, lost rows would leave no trace.
        next_obs = self._find_gaps(leaves, marks, gap) if self.supplied == IDS else {}
        # Several merged rows carry each flag, so flags cannot count their episodes; `step_id` cuts them.
        episodes = "episode_id" in self.supplied and "span" not in leaves
        after = lanes.number(marks, known, episodes, "step_id" in self.supplied, gap)
        ids = [torch.from_numpy(marks[name][known:].copy()).to(rows.layout.device) for name in self.supplied]
        marks["step_id"][:known] += gap[:known]  # A lane that is not in this item may have lost rows too.
        needed = (after < 0) & (episodes | ~(marks["terminated"] | marks["truncated"]))
        self._newest, self._next_obs = marks[needed], next_obs
        return Rows(self._full, rows.count, rows.tensors + ids)

    def _find_gaps(self, leaves: dict[Key, Tensor], marks: np.ndarray, gap: np.ndarray) -> dict[Key, Tensor]:
        """Checks that a stream with no ids is one lane, and settles `gap`. Returns the newest `next_obs`."""
        jumps = np.zeros(len(marks) - 1, np.bool_)  # Between each row and the next.
        newest = {}
        for key, next_obs in leaves.items():
            top, *rest = key_path(key)
            obs = leaves.get(key_of(("obs", *rest)))
            if top == "next_obs" and obs is not None and obs.shape == next_obs.shape:
                before = torch.cat([self._next_obs[key], next_obs[:-1]]) if self._next_obs else next_obs[:-1]
                now = obs[len(obs) - len(before) :]
                differs = (before != now) & ~(before.isnan() & now.isnan())
                jumps[len(jumps) - len(before) :] |= differs.unsqueeze(-1).flatten(1).any(1).numpy(force=True)
                newest[key] = next_obs[-1:].detach().clone()
        if newest:
            jumps &= ~(marks["terminated"] | marks["truncated"])[:-1]
            if (jumps & ~gap[:-1]).any():
                raise ValueError(
                    f"{self._owner} needs time order, but an unflagged row's 'next_obs' is not the next row's "
                    "'obs'. If the stream interleaves envs, give each row an int64 'env_id'; if rows are "
                    "missing, a 'step_id'"
                )
            gap[:-1] &= jumps
        return newest

    def get_state(self) -> dict[str, Any]:
        return {"newest": self._newest, "next_obs": self._next_obs, "disturbed": self._disturbed, "clock": self.clock}

    def reset(self, state: dict[str, Any] | None) -> None:
        """Goes back to `state`. Without one, each lane's next row opens a new episode."""
        self.clock = (state or {}).get("clock", StepReader.clock)
        if state is None:
            self._newest = self._newest.copy()
            self._newest["truncated"] = True
        else:
            self._newest, self._next_obs, self._disturbed = (state["newest"], state["next_obs"], state["disturbed"])


class OrderedPipe(Pipe):
    """A stage that takes its source's rows through a `StepReader`, whose state is part of its own."""

    _reader: StepReader

    def get_state(self) -> State:
        return super().get_state() | {"reader": self._reader.get_state()}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._reader.reset(initial_state["reader"] if initial_state else None)
