"""`audit` looks for faults in a stream of steps, and reports each with its likely cause and its fix."""

from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.checks import check_int
from ..core.pipe import Pipe
from ..datasets.single_pass import iterate_once
from ..stages.advantage_buffer import AdvantageBuffer
from . import html
from .advantage_checks import check_advantages
from .faults import ADVICE, Fault, check_episode_ends, check_finite, check_observations, check_time_limits
from .step_scan import StepScan

_MOST_ROWS_LISTED = 5


@dataclass(frozen=True)
class Finding:
    """One fault: its `kind`, the `rows` that have it, what was `seen` in them, the likely `cause`, and the `fix`.

    `rows` are positions in the order in which the rows were read. `message` says all of it in one text.
    """

    kind: str
    rows: list[int] = field(repr=False)
    seen: str
    cause: str
    fix: str

    @property
    def where(self) -> str:
        listed = ", ".join(map(str, self.rows[:_MOST_ROWS_LISTED]))
        if len(self.rows) > _MOST_ROWS_LISTED:
            listed += ", ..."
        return f"{_count_of(len(self.rows), 'row')} ({listed})"

    @property
    def message(self) -> str:
        return f"In {self.where}, {self.seen}. {self.cause} {self.fix}"


@dataclass(frozen=True, repr=False)
class Report:
    """The result of an audit. `findings` are the faults, and `summary` has other facts about the rows, by topic."""

    findings: list[Finding]
    summary: dict[str, str]

    def _headline(self) -> str:
        return _count_of(len(self.findings), "finding") if self.findings else "No findings"

    def __repr__(self) -> str:
        lines = [self._headline(), ""]
        for finding in self.findings:
            lines.append(f"{finding.kind}: in {finding.where}, {finding.seen}")
            lines += [f"  cause: {finding.cause}", f"  fix: {finding.fix}", ""]
        lines += [f"{topic}: {text}" for topic, text in self.summary.items()]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        cards = [html.card(self._headline(), html.facts(self.summary), html.BLUE)]
        for finding in self.findings:
            facts = {"in": finding.where, "seen": finding.seen, "cause": finding.cause, "fix": finding.fix}
            cards.append(html.card(finding.kind, html.facts(facts), html.RED))
        return html.page(*cards)


def audit(source: Any, max_steps: int | None = 10_000) -> Report:
    """Looks for faults that make an agent learn worse without any error, and returns a report of them.

    Args:
        source: A stream of steps, a TensorDict, a buffer or a dataset's reader. A stream or a reader is advanced.
        max_steps: The number of rows to read, or None for all.
    """
    if max_steps is not None:
        max_steps = check_int("max_steps", max_steps)
    with closing(iterate_once("source", source, "audit", None, takes_all=max_steps is None)) as items:
        scan = StepScan(items, max_steps)
    summary = _summary(scan)

    has_obs = "obs" in scan.columns
    obs_fault = check_observations(scan) if has_obs else None
    faults: list[Fault | None] = [*check_finite(scan), obs_fault]
    if scan.shuffled or (obs_fault is not None and obs_fault.kind != "aliased_obs"):
        summary["order"] = "the rows are not in time order, so episode ends and advantages were not checked"
    else:
        end_fault = check_episode_ends(scan) if has_obs and obs_fault is None else None
        has_fillers = end_fault is not None and end_fault.kind == "autoreset_filler"
        faults += [end_fault, check_time_limits(scan, has_fillers)]
        if "advantage" in scan.columns:
            check = check_advantages(scan, _bootstraps_terminal(source))
            summary["advantages"] = check.summary
            faults.append(check.fault)
        elif "advantage" in scan.layout.ragged_keys:
            summary["advantages"] = "not checked: they are ragged"
    return Report([_as_finding(fault) for fault in faults if fault is not None], summary)


def _bootstraps_terminal(source: object) -> bool:
    stage = source.find(AdvantageBuffer) if isinstance(source, Pipe) else None
    return bool(stage and stage.bootstrap_terminal)


def _as_finding(fault: Fault) -> Finding:
    advice = ADVICE[fault.kind]
    return Finding(fault.kind, fault.rows.tolist(), fault.symptom, advice.cause, advice.fix)


def _count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}s" if count > 1 else f"{count} {noun}"


def _summary(scan: StepScan) -> dict[str, str]:
    columns = scan.columns
    rows = f"{scan.count:,} merged" if scan.merged else f"{scan.count:,}"
    summary = {"rows": f"{rows}, in {_count_of(int((scan.next_in_lane < 0).sum()), 'lane')}"}
    if not scan.shuffled:
        summary["episodes"] = _describe_episodes(scan)
        breaks = np.count_nonzero((scan.next_in_lane >= 0) & (scan.successor < 0) & ~scan.flagged)
        if breaks and not scan.merged:
            summary["breaks"] = f"{breaks:,}"
    if "reward" in columns:
        finite_rewards = columns["reward"][np.isfinite(columns["reward"])]
        if len(finite_rewards):
            summary["rewards"] = _describe_rewards(finite_rewards)
    if "obs" not in columns:
        summary["observations"] = "not checked: the rows have no 'obs' with a 'next_obs'"
    elif (columns["obs"] == columns["obs"][0]).all():
        summary["observations"] = "all are the same"
    final_obs_missing = np.count_nonzero(columns.get("final_obs_missing", 0))
    if final_obs_missing:
        summary["final observations"] = f"missing in {final_obs_missing:,} rows"
    return summary


def _describe_episodes(scan: StepScan) -> str:
    lengths = scan.episode_length[scan.ends_episode]
    if not len(lengths):
        return "none ended"
    terminated = np.count_nonzero(scan.ends_episode & scan.terminated)
    truncated = len(lengths) - terminated
    return f"{terminated:,} terminated and {truncated:,} truncated, of {lengths.min()} to {lengths.max()} steps"


def _describe_rewards(rewards: np.ndarray) -> str:
    text = f"from {rewards.min():.4g} to {rewards.max():.4g}, mean {rewards.mean():.4g}"
    nonzero_share = np.count_nonzero(rewards) / len(rewards)
    return f"{text}; sparse: {nonzero_share:.2%} are not 0" if nonzero_share < 0.1 else text
