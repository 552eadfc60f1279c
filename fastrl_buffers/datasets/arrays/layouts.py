"""The layouts of arrays that `read_arrays` knows, and how a file's names choose one."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ...core.files import BadFile
from ...core.leaves import Key


class Mark(Enum):
    """What an array says about episodes. The first eight have a flag for each row."""

    TERMINATED = auto()
    TRUNCATED = auto()
    DONE = auto()  # The step is terminated or truncated.
    GOES_ON = auto()  # 0 where the step is terminated.
    FIRST = auto()  # The row is an episode's first.
    LAST = auto()  # The row is an episode's last.
    IS_STEP = auto()  # 0 on an episode's last row. It takes the place of LAST.
    IS_TERMINAL = auto()  # The row's observation is a terminal state.
    STOPS = auto()  # For each episode, the row after its last.
    CUTS = auto()  # STOPS without the last episode's, where each episode has one more observation than steps.
    UNUSED = auto()


ENDS = frozenset({Mark.FIRST, Mark.LAST, Mark.IS_STEP, Mark.STOPS, Mark.CUTS})
_FLAGS = {"terminated": Mark.TERMINATED, "truncated": Mark.TRUNCATED, "terminals": Mark.TERMINATED, "dones": Mark.DONE}

EPISODE_NAME = r"(?:demo|ep|episode|rollout|traj|trajectory)_?(\d+)"  # Of a group or a file, with its number.
USUAL_NAMES = {  # The stream's keys for the names that mean the same in all layouts.
    "observations": "obs",
    "next_observations": "next_obs",
    "actions": "action",
    "rewards": "reward",
    "terminations": "terminated",
    "timeouts": "truncated",
    "truncations": "truncated",
    "infos": "info",
}


@dataclass(frozen=True)
class ArrayLayout:
    """How one family of files stores its episodes. Names are those after `USUAL_NAMES` and the user's `rename`.

    Attributes:
        title: The reader's `format`.
        forms: A file of this layout has all names of one form. A name that starts with "/" is the file's own.
        may_have: Further names of rewards and ends that it may have.
        never_has: Names that rule it out.
        marks: What each array says about episodes, where that is not as in `_FLAGS`.
        keys: The stream's keys for its own names.
        groups: If each episode is a group: the groups that may hold them, and the pattern of their names.
        folders: The groups that its arrays may lie in, which are no part of the keys.
        has_final_rows: Without `next_obs`, an episode's last row is only its final observation.
        flags_stay_on: The arrays after whose flags the episode went on, so that only their last step's count.
        may_jump: A jump of the observations truncates, though the layout has ends of its own.
        rest_is_obs: Without `obs`, all arrays but the action, reward and marks are observations.
        swaps_colours: Its image files have red and blue exchanged.
    """

    title: str
    forms: tuple[tuple[str, ...], ...] = ((),)
    may_have: tuple[str, ...] = ("reward", *_FLAGS)
    never_has: tuple[str, ...] = ()
    marks: Mapping[str, Mark] = field(default_factory=dict)
    keys: Mapping[str, Key] = field(default_factory=dict)
    groups: tuple[tuple[str, ...], str] | None = None
    folders: tuple[str, ...] = ()
    has_final_rows: bool = False
    flags_stay_on: tuple[str, ...] = ()
    may_jump: bool = False
    rest_is_obs: bool = False
    swaps_colours: bool = False

    @cached_property
    def declares_ends(self) -> bool:
        """Whether the layout has a way of its own to tell episodes apart. Otherwise each flag ends one."""
        return self.groups is not None or not ENDS.isdisjoint(self.marks.values())

    def mark_of(self, name: Key) -> Mark | None:
        """Returns what the array says about episodes, or None if it is an ordinary one."""
        return self.marks.get(name) or _FLAGS.get(name) if isinstance(name, str) else None


LAYOUTS: Mapping[str, ArrayLayout] = {
    "steps": ArrayLayout("flat arrays", may_have=("reward", "terminated", "truncated", "dones")),
    "d4rl": ArrayLayout("D4RL", forms=(("terminals",),), may_have=("reward", "truncated", "dones")),
    "ogbench": ArrayLayout(
        "OGBench",
        forms=(
            ("terminals",),
            ("terminals", "valids"),
            ("terminals", "reward", "masks", "next_obs"),
            ("terminals", "reward", "masks", "valids"),
        ),
        may_have=(),
        never_has=("truncated",),
        may_jump=True,
        marks={"terminals": Mark.LAST, "valids": Mark.IS_STEP, "masks": Mark.GOES_ON},
        has_final_rows=True,
    ),
    "rlds": ArrayLayout(
        "RLDS steps",
        forms=(("is_first", "is_last"), ("is_last", "is_terminal")),
        may_have=("reward", "is_first", "is_terminal", "discount"),
        marks={"is_first": Mark.FIRST, "is_last": Mark.LAST, "is_terminal": Mark.IS_TERMINAL},
        keys={"observation": "obs", "discount": ("info", "discount")},  # The stream's own `discount` is another thing.
        folders=("steps",),
        has_final_rows=True,
    ),
    "stable_baselines": ArrayLayout(
        "Stable-Baselines", forms=(("episode_starts",),), marks={"episode_starts": Mark.FIRST}
    ),
    "diffusion_policy": ArrayLayout(
        "Diffusion Policy",
        forms=(("episode_ends",),),
        marks={"episode_ends": Mark.STOPS},
        folders=("data", "meta"),
        rest_is_obs=True,
    ),
    "imitation": ArrayLayout(
        "imitation",
        forms=(("indices",),),
        may_have=("reward", "rews", "terminal", *_FLAGS),
        marks={"indices": Mark.CUTS, "terminal": Mark.UNUSED},  # `terminal` is set at a time limit too.
        keys={"acts": "action", "rews": "reward"},
    ),
    "aloha": ArrayLayout(
        "ALOHA",
        forms=(("/observations/qpos", "/action"),),
        marks={"compress_len": Mark.UNUSED},
        swaps_colours=True,  # Its recorder hands RGB frames to OpenCV, which takes them for BGR.
    ),
    "robomimic": ArrayLayout("robomimic", groups=(("data",), r"demo_(\d+)"), flags_stay_on=("dones",)),
    "maniskill": ArrayLayout("ManiSkill", groups=(("",), r"traj_(\d+)"), flags_stay_on=("terminated", "truncated")),
    "groups": ArrayLayout(
        "groups of arrays",
        groups=(("", "data", "demos", "episodes", "trajectories"), EPISODE_NAME),
    ),
}


class _Lookalike(NamedTuple):
    """Names that seem to hold rewards or ends. A file that has one is read only if its layout knows what it is."""

    pattern: str
    meaning: str
    new_name: str | None  # The name under which it would be read.
    harmless_with: frozenset[str]  # If other arrays tell all of these, it is an ordinary array.


_REWARD, _LIMITS, _BOTH = frozenset({"reward"}), frozenset({"ends"}), frozenset({"ends", "terminations"})
_EPISODE = r"(ep|episode|traj|trajectory)"
_LOOKALIKES = (
    _Lookalike(r"r|rews?|rewards?", "rewards", "reward", _REWARD),
    _Lookalike(r"(is_)?(time_?outs?|timed_?out|trunc(ated|ations?)?s?)", "time limits", "truncated", _LIMITS),
    _Lookalike(r"(is_)?last", "last steps", "truncated", _BOTH),
    _Lookalike(r"(is_)?(terminals?|terminat(ed|ions?)s?)(_flags?)?", "terminations", "terminated", _BOTH),
    _Lookalike(rf"d|(is_|{_EPISODE}_)?dones?(_float|_flags?)?", "ends", "dones", _BOTH),
    _Lookalike(
        rf"(is_)?(first|init)s?|starts|({_EPISODE}|is)_starts?(_(idx|index|indices))?",
        "first steps",
        "episode_starts",
        _LIMITS,
    ),
    _Lookalike(rf"indices|ends|{_EPISODE}_ends?", "the rows where episodes stop", "episode_ends", _LIMITS),
    _Lookalike(rf"{_EPISODE}(_(ids?|idx|index|indices))?", "episodes' numbers", "episode_id", _LIMITS),
    _Lookalike(
        rf"valids|lengths|end|resets?|episodes|step_type|{_EPISODE}_(len(gth)?s?|boundaries|offsets)",
        "ends",
        None,
        _LIMITS,
    ),
    _Lookalike(r"masks|not_?dones?|non_?terminals?|discounts?", "ends", None, _BOTH),
)


def choose_layout(path: Path, candidates: list[str], names: Collection[str], is_named: bool) -> ArrayLayout:
    """Returns the one of `candidates` that knows most of a file's `names`, and all that seem to hold rewards or ends.

    `is_named` says that the user has named the only candidate, whose forms then need not match exactly.
    """
    known = {name: _known_names(LAYOUTS[name], names, is_named) for name in candidates}
    strays = {name: _strays(LAYOUTS[name], names, found) for name, found in known.items() if found is not None}
    if not strays:
        needs = " or ".join(str(list(form)) for form in LAYOUTS[candidates[0]].forms)
        raise BadFile(path, f"layout={candidates[0]!r} needs the arrays {needs}; name another layout, or none")
    counts = {name: len(known[name] or ()) for name in strays if not strays[name]}
    if not counts:
        closest = min(strays, key=lambda name: len(strays[name]))
        raise BadFile(path, _why_none_fits(strays[closest], names, has_groups=LAYOUTS[closest].groups is not None))
    best = [name for name, count in counts.items() if count == max(counts.values())]
    if len(best) > 1:
        choices = " or ".join(f"layout={name!r} ({_how_it_ends(LAYOUTS[name], names)})" for name in best)
        raise BadFile(path, f"its arrays fit more than one layout; say which with {choices}")
    return LAYOUTS[best[0]]


def _known_names(layout: ArrayLayout, names: Collection[str], is_named: bool) -> set[str] | None:
    """Returns those of `names` that the layout describes, or None if they make none of its forms."""
    forms = [form for form in layout.forms if all(name in names or (is_named and "/" in name) for name in form)]
    if not forms or (not is_named and any(name in names for name in layout.never_has)):
        return None
    return set(names) & {*layout.may_have, *(name for form in (layout.forms if is_named else forms) for name in form)}


def _strays(layout: ArrayLayout, names: Collection[str], known: set[str]) -> dict[str, _Lookalike]:
    """Returns the names that seem to hold what the layout would otherwise lack."""
    marks = {layout.mark_of(name) for name in known}
    told = set()
    if any(layout.keys.get(name, name) == "reward" for name in known):
        told.add("reward")
    if (
        layout.declares_ends
        or "episode_id" in names
        or Mark.TRUNCATED in marks
        or {Mark.DONE, Mark.TERMINATED} <= marks
    ):
        told.add("ends")
    if marks & {Mark.TERMINATED, Mark.GOES_ON, Mark.IS_TERMINAL}:
        told.add("terminations")
    strays = {}
    for name in sorted(name for name in set(names) - known if not name.startswith("/")):
        last_part = re.split(r"[/.]", name)[-1]
        for lookalike in _LOOKALIKES:
            if re.fullmatch(lookalike.pattern, last_part, re.IGNORECASE) and not lookalike.harmless_with <= told:
                strays[name] = lookalike
    return strays


def _why_none_fits(strays: dict[str, _Lookalike], names: Collection[str], has_groups: bool) -> str:
    looks = " and ".join(f"its {name!r} looks like {lookalike.meaning}" for name, lookalike in strays.items())
    rename: dict[str, Key] = {}
    has_terminations = any(lookalike.new_name == "terminated" for lookalike in strays.values())
    for name, lookalike in strays.items():
        new_name = lookalike.new_name
        if new_name == "dones" and _FLAGS.keys().isdisjoint(names) and not has_terminations:
            new_name = "terminated"  # Without another flag, the two are read alike.
        rename[name] = new_name if new_name and new_name not in (*names, *rename.values()) else ("info", name)
    ordinary = {name: ("info", name) for name in strays}
    can_rename = rename != ordinary and all(lookalike.new_name for lookalike in strays.values())
    remedies = [f"if so, pass rename={rename}"] if can_rename else []
    remedies += [
        f"if it is that, pass layout={name!r} ({_how_it_ends(layout, names)})"
        for name, layout in LAYOUTS.items()
        if not has_groups
        and set(strays) & set(layout.marks)
        and (known := _known_names(layout, names, True))
        and not _strays(layout, names, known)
    ]
    remedies = remedies or ["if so, work out 'terminated' and 'truncated' from it, and give those in its place"]
    remedies.append(f"if not, pass rename={ordinary}")
    return f"{looks}, but no layout has that beside the other arrays; {'; '.join(remedies)}"


def _how_it_ends(layout: ArrayLayout, names: Collection[str]) -> str:
    if layout.has_final_rows and "next_obs" not in names:
        return f"{layout.title}: an episode's last row is only its final observation"
    if layout.declares_ends:
        return f"{layout.title}: an episode's end is no termination"
    return f"{layout.title}: each row is a step, and a terminal one ends its episode"
