"""audit: the faults of a stream of steps, each with its likely cause and its fix."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.checks import check_int
from ..core.pipe import Pipe
from ..datasets.single_pass import items
from ..stages.advantage_buffer import AdvantageBuffer
from . import faults, html
from .advantage_checks import of_advantages
from .step_scan import Evidence


@dataclass(frozen=True)
class Finding:
    """`rows` are positions in the order read. `message` says all of it in words."""

    kind: str
    rows: list[int] = field(repr=False)
    seen: str
    cause: str
    fix: str

    @property
    def where(self) -> str:
        more = ", ..." * (len(self.rows) > 5)
        return f"{len(self.rows):,} row{'s' * (len(self.rows) > 1)} ({', '.join(map(str, self.rows[:5]))}{more})"

    @property
    def message(self) -> str:
        return f"In {self.where}, {self.seen}. {self.cause} {self.fix}"


@dataclass(frozen=True, repr=False)
class Report:
    """`findings` are faults. `summary` has what is only worth knowing, in words by topic."""

    findings: list[Finding]
    summary: dict[str, str]

    def _headline(self) -> str:
        return f"{len(self.findings) or 'No'} finding{'s' * (len(self.findings) != 1)}"

    def __repr__(self) -> str:
        lines = [self._headline()]
        for each in self.findings:
            lines += ["", f"{each.kind}: in {each.where}, {each.seen}", f"  cause: {each.cause}", f"  fix: {each.fix}"]
        return "\n".join([*lines, "", *(f"{topic}: {text}" for topic, text in self.summary.items())])

    def _repr_html_(self) -> str:
        cards = [
            html.card(
                each.kind,
                html.facts({"in": each.where, "seen": each.seen, "cause": each.cause, "fix": each.fix}),
                html.RED,
            )
            for each in self.findings
        ]
        return html.page(html.card(self._headline(), html.facts(self.summary), html.BLUE), *cards)


def audit(source: Any, max_steps: int | None = 10_000) -> Report:
    """Looks for faults in the first `max_steps` rows, or with None in all.

    `source` is a stream of steps, which is advanced, a TensorDict, a buffer or a dataset's reader.
    """
    most = None if max_steps is None else check_int("max_steps", max_steps)
    seen = Evidence(items("source", source, "audit", None, ends=most is None), most)
    summary, found = _summary(seen), list(faults.of_values(seen))
    disorder = faults.of_observations(seen) if "obs" in seen.columns else None
    if disorder is not None:
        found.append(disorder)
    if seen.shuffled or (disorder and disorder[0] != "aliased_obs"):
        summary["order"] = "the rows are not in time order, so episode ends and advantages were not checked"
    else:
        found += faults.of_episode_ends(seen) if "obs" in seen.columns and not disorder else ()
        fillers = any(kind == "autoreset_filler" for kind, *_ in found)
        found += faults.of_time_limits(seen, fillers)
        stage = source.find(AdvantageBuffer) if isinstance(source, Pipe) else None
        found += filter(None, [of_advantages(seen, summary, bool(stage and stage.bootstrap_terminal))])
    return Report([Finding(kind, rows.tolist(), text, *faults.KINDS[kind]) for kind, rows, text in found], summary)


def _summary(seen: Evidence) -> dict[str, str]:
    columns, lanes, lengths = seen.columns, int((seen.after < 0).sum()), seen.lengths[seen.last]
    summary = {"rows": f"{seen.count:,}{' merged' * seen.merged}, in {lanes:,} lane{'s' * (lanes > 1)}"}
    if not seen.shuffled:
        terminated = np.count_nonzero(seen.last & seen.terminated)
        ends = f"{terminated:,} terminated and {len(lengths) - terminated:,} truncated"
        summary["episodes"] = f"{ends}, of {lengths.min()} to {lengths.max()} steps" if len(lengths) else "none ended"
        if not seen.merged and (breaks := np.count_nonzero((seen.after >= 0) & (seen.successor < 0) & ~seen.ended)):
            summary["breaks"] = f"{breaks:,}"
    if "reward" in columns and len(reward := columns["reward"][np.isfinite(columns["reward"])]):
        sparse = f"; sparse: {share:.2%} are not 0" if (share := np.count_nonzero(reward) / len(reward)) < 0.1 else ""
        summary["rewards"] = f"from {reward.min():.4g} to {reward.max():.4g}, mean {reward.mean():.4g}{sparse}"
    if "obs" not in columns:
        summary["observations"] = "not checked: the rows have no 'obs' with a 'next_obs'"
    elif (columns["obs"] == columns["obs"][0]).all():
        summary["observations"] = "all are the same"
    if missing := np.count_nonzero(columns.get("final_obs_missing", 0)):
        summary["final observations"] = f"missing in {missing:,} rows"
    return summary
