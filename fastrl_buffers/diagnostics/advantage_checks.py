"""Checks whether advantages follow from their own rewards and values, for any gamma and lambda.

A row's bootstrap term is `advantage + value - reward`. Inside an episode, GAE makes it `gamma * value + decay *
advantage` of the next step, where `decay` is gamma times lambda. Both factors are fitted to the rows. At an episode's
end, V(next_obs) is in no row, so there the bootstrap term is compared with what each common mistake would give.
"""

from typing import NamedTuple

import numpy as np

from ..core.spec import ENV_REWARD
from ..core.steps import dead_ends
from .faults import Fault
from .step_scan import StepScan

_MIN_ROWS = 12  # A fit to fewer rows proves nothing.
_LEAKS = "the next episode's advantage leaks into the last step's"


class AdvantageCheck(NamedTuple):
    summary: str  # For the report: what was fitted, or why nothing was checked.
    fault: Fault | None = None


def check_advantages(scan: StepScan, bootstrap_terminal: bool) -> AdvantageCheck:
    """Checks rows that have `advantage`. `bootstrap_terminal` says that terminal rows are meant to bootstrap."""
    result = AdvantageCheck("not checked: that needs 'reward' and 'value' of their shape, finite, in consecutive rows")
    names = [name for name in ("reward", "value", "advantage", "value_target") if name in scan.columns]
    if "reward" not in names or "value" not in names or any(name in scan.not_finite for name in names):
        return result
    columns = [scan.columns[name].reshape(scan.count, -1).astype(np.float64) for name in names]
    if len({column.shape for column in columns}) > 1:
        return result
    signals = columns[0].shape[1]
    may_bootstrap = bootstrap_terminal or signals > 1 or scan.layout.has(ENV_REWARD) or scan.merged
    for signal in reversed(range(signals)):  # So that the summary is the first signal's.
        fit = _GaeFit(scan, *(column[:, signal] for column in columns))
        if len(fit.rows) >= _MIN_ROWS:
            fault = fit.check_targets() or fit.check_inside_episodes() or fit.check_episode_ends(may_bootstrap)
            if fault:
                return AdvantageCheck("checked", fault)
            result = AdvantageCheck(fit.describe())
    return result


def _wrong_advantage(rows: np.ndarray, symptom: str) -> Fault:
    return Fault("wrong_advantage", rows, symptom)


def _robust_fit(columns: list[np.ndarray], target: np.ndarray) -> np.ndarray:
    """Returns the factors of the columns that give `target`, by least squares on the half of the rows that fit best."""
    rows = np.flatnonzero(target)  # Rows of zeros would fit anything.
    rows = rows[:: max(1, len(rows) // 1999) | 1]  # About 2,000, at an odd stride.
    matrix = np.stack([column[rows] for column in columns], 1)
    target = target[rows]
    best = np.arange(len(target))
    for _ in range(8):
        factors = np.linalg.lstsq(matrix[best], target[best], rcond=1e-7)[0]
        best = np.argsort(np.abs(matrix @ factors - target))[: max(_MIN_ROWS - 2, len(target) // 2)]
    return factors


def _are_rollout_ends(scan: StepScan, rows: np.ndarray, misfits: np.ndarray) -> bool:
    """Returns whether the `misfits` among `rows` are evenly spaced in each lane, as the ends of joined rollouts are."""
    by_lane = np.argsort(scan.marks["env_id"], kind="stable")
    env_ids = scan.marks["env_id"][by_lane]
    position = np.empty(scan.count, np.int64)  # Of each row within its lane.
    position[by_lane] = np.arange(scan.count) - np.searchsorted(env_ids, env_ids)
    misfit_positions = np.unique(position[misfits])
    period = int(np.gcd.reduce(np.diff(misfit_positions))) if len(misfit_positions) > 1 else scan.count
    if period < 4:
        return False
    rollout_ends = np.count_nonzero(position[rows] % period == misfit_positions[0] % period)
    return len(misfits) >= max(2, 0.7 * rollout_ends)


class _GaeFit:
    """Fits gamma and lambda to the columns of one reward signal. `rows` are the rows whose next step is known."""

    def __init__(
        self,
        scan: StepScan,
        reward: np.ndarray,
        value: np.ndarray,
        advantage: np.ndarray,
        value_target: np.ndarray | None = None,
    ) -> None:
        self._scan = scan
        self._value = value
        self._advantage = advantage
        self._has_target = value_target is not None
        self._usable = (scan.successor >= 0) & (scan.span == scan.span.max())
        # The advantages as they were before any standardisation.
        raw = self._undo_standardisation(reward - value) if value_target is None else value_target - value
        self._raw_advantage = raw
        self._bootstrap = raw + value - reward
        typical_size = np.abs(value).mean() + np.abs(raw).mean()
        self._tolerance = 1e-4 * typical_size + 1e-5 * (np.abs(value) + np.abs(raw)) + 1e-9
        self.rows = np.flatnonzero(self._usable)
        self._gamma = 0.0
        self._decay = 0.0
        self._factors_are_known = False  # They are, only if values and advantages vary independently.

    def _undo_standardisation(self, reward_less_value: np.ndarray) -> np.ndarray:
        """Fits the scale and shift of each standardised item. An item that is too short for that becomes unusable."""
        scan, advantage = self._scan, self._advantage
        raw = advantage.copy()
        rows_by_item = np.split(np.arange(scan.count), np.flatnonzero(np.diff(scan.columns["item"])) + 1)
        for item_rows, standardised in zip(rows_by_item, scan.standardised):
            if not standardised:
                continue
            rows = item_rows[self._usable[item_rows] & (scan.successor[item_rows] <= item_rows[-1])]
            if len(rows) < _MIN_ROWS:
                self._usable[item_rows] = False
                continue
            next_rows = scan.successor[rows]
            columns = [reward_less_value[rows], self._value[next_rows], advantage[next_rows], np.ones(len(rows))]
            scale, _, decay, shift = _robust_fit(columns, advantage[rows])
            if scale > 0:
                raw[item_rows] = (advantage[item_rows] + shift / (decay - 1 or 1)) / scale
        return raw

    def check_targets(self) -> Fault | None:
        """Checks that from row to row `advantage` changes as `value_target - value` does, by one factor a rollout."""
        if not self._has_target:
            return None
        change = np.diff(self._raw_advantage)
        if (is_dead_end := dead_ends(self._scan.columns)) is not None:  # Its advantage is 0, also where others shift.
            change[is_dead_end[1:] | is_dead_end[:-1]] = 0
        rows = np.flatnonzero(np.abs(change) > 100 * self._tolerance[1:])
        factor = np.diff(self._advantage)[rows] / change[rows]
        is_misfit = (factor[1:] <= 0) | (np.abs(np.diff(factor)) > 0.005 * factor[1:])
        if len(is_misfit) >= _MIN_ROWS and is_misfit.mean() > 0.3:
            return _wrong_advantage(rows[1:][is_misfit], "advantage does not go with value_target - value")
        return None

    def check_inside_episodes(self) -> Fault | None:
        """Fits gamma and lambda, and checks that the rows obey them."""
        scan, rows = self._scan, self.rows
        within_item = scan.columns["item"][rows] == scan.columns["item"][scan.successor[rows]]
        if np.count_nonzero(within_item) >= _MIN_ROWS:
            rows = rows[within_item]
        next_value = self._value[scan.successor[rows]]
        next_advantage = self._raw_advantage[scan.successor[rows]]
        tolerance = self._tolerance[rows]
        self._gamma, self._decay = _robust_fit([next_value, next_advantage], self._bootstrap[rows])

        trace = self._bootstrap[rows] - self._gamma * next_value  # It is 0 where a rollout's end cut the trace.
        misfits = rows[(np.abs(trace - self._decay * next_advantage) > tolerance) & (np.abs(trace) > tolerance)]
        if len(misfits) and not _are_rollout_ends(scan, self.rows, misfits):
            symptom = "advantage does not follow from reward, value and the next step's, for any gamma and lambda"
            return _wrong_advantage(misfits, symptom)

        singular_values = np.linalg.svd(np.stack([next_value[:5000], next_advantage[:5000]]), compute_uv=False)
        self._factors_are_known = singular_values[1] > 100 * tolerance.mean() * np.sqrt(min(5000, len(rows)))
        in_range = -0.01 <= self._decay <= self._gamma + 0.01 and self._gamma <= 1.01
        if self._factors_are_known and not in_range:
            return _wrong_advantage(rows, f"the advantages {self.describe()}, but both must lie from 0 to 1")
        return None

    def describe(self) -> str:
        """Says which gamma and lambda the advantages fit."""
        if not (self._factors_are_known and self._gamma):
            return "fit, though the values are too even to tell gamma and lambda"
        gamma = self._per_step(self._gamma)
        lam = self._per_step(self._decay / self._gamma)
        return f"fit gamma {gamma:.4g}, lambda {lam:.4g}"

    def _per_step(self, factor: float) -> float:
        """Converts the factor of an n-step row to that of one step."""
        return np.sign(factor) * abs(factor) ** (1 / self._scan.span.max())

    def check_episode_ends(self, may_bootstrap: bool) -> Fault | None:
        """Looks for the common mistakes at terminations, and then at truncations."""
        scan = self._scan
        ends = np.flatnonzero(scan.ends_episode & (scan.next_in_lane >= 0))
        if (is_dead_end := dead_ends(scan.columns)) is not None:  # Such a row is right not to bootstrap.
            ends = ends[~is_dead_end[ends]]
        if "obs" in scan.columns:  # If the next episode starts in the final state, right and wrong look alike.
            ends = ends[scan.jumps(ends, scan.next_in_lane)]
        terminations = ends[scan.terminated[ends]]
        fault = self._find_mistake(terminations, terminal=True)
        if fault is None and not may_bootstrap:
            fault = self._check_terminal_bootstrap(terminations)
        return fault or self._find_mistake(ends[~scan.terminated[ends]], terminal=False)

    def _find_mistake(self, ends: np.ndarray, terminal: bool) -> Fault | None:
        """Tries each mistake on these last rows. It counts only where it would differ from the likely right value."""
        bootstrap = self._bootstrap[ends]
        tolerance = self._tolerance[ends]
        likely = self._gamma * self._value[ends]  # V(next_obs) is unknown, but probably near V(obs).
        first_rows = self._scan.next_in_lane[ends]
        from_reset = self._gamma * self._value[first_rows]
        leaked = self._decay * self._raw_advantage[first_rows]
        mistakes = {
            "advantage bootstraps from the next episode's first observation": from_reset,
            "advantage runs on into the next episode": from_reset + leaked,
            _LEAKS: leaked,
        }
        if not terminal:
            mistakes["advantage takes a truncation for a terminal state"] = np.zeros_like(bootstrap)
        for symptom, mistaken in mistakes.items():
            would_show = np.abs(mistaken - likely) > 3 * tolerance
            if terminal:
                would_show &= np.abs(mistaken) > 3 * tolerance
            shows = would_show & (np.abs(bootstrap - mistaken) <= tolerance)
            if shows.sum() >= max(2, 0.75 * would_show.sum(), 0.25 * len(ends)):
                return _wrong_advantage(ends[shows], symptom)
        residual = bootstrap - likely
        if len(ends) >= 8 and residual.std() > 3 * max((residual - leaked).std(), tolerance.max()):
            return _wrong_advantage(ends, _LEAKS)
        return None

    def _check_terminal_bootstrap(self, terminations: np.ndarray) -> Fault | None:
        bootstraps = np.abs(self._bootstrap[terminations]) > 10 * self._tolerance[terminations]
        if len(terminations) >= 2 and bootstraps.mean() > 0.75:
            symptom = "advantage bootstraps at a terminal state, as only bootstrap_terminal should"
            return _wrong_advantage(terminations[bootstraps], symptom)
        return None
