"""Whether advantages follow from their own rewards and values, for any gamma and lambda.

Inside an episode, `ahead = advantage + value - reward` must be `gamma * value + decay * advantage` of the successor.
Both factors are fitted. At an episode's end V(next_obs) is unknown, so there the usual mistakes are tried.
"""

import numpy as np

from ..stages.per_signal_settings import ENV_REWARD
from .faults import Found
from .step_scan import Evidence

_LEAST = 12  # Rows with a successor, below which a fit proves nothing.
_KIND = "wrong_advantage"


def _fit(columns: list[np.ndarray], target: np.ndarray) -> np.ndarray:
    """Least squares on the half of the rows that fit best. Rows of zeros would fit anything."""
    telling = np.flatnonzero(target)
    telling = telling[:: max(1, len(telling) // 1999) | 1]
    matrix, target = np.stack([column[telling] for column in columns], 1), target[telling]
    best = np.arange(len(target))
    for _ in range(8):
        factors = np.linalg.lstsq(matrix[best], target[best], rcond=1e-7)[0]
        best = np.argsort(np.abs(matrix @ factors - target))[: max(_LEAST - 2, len(target) // 2)]
    return factors


def _are_rollout_ends(seen: Evidence, rows: np.ndarray, odd: np.ndarray) -> bool:
    """Rollouts that were joined together end at even spaces in each lane."""
    order = np.argsort(seen.marks["env_id"], kind="stable")
    lanes, place = seen.marks["env_id"][order], np.empty(seen.count, np.int64)
    place[order] = np.arange(seen.count) - np.searchsorted(lanes, lanes)
    places = np.unique(place[odd])
    period = int(np.gcd.reduce(np.diff(places))) if len(places) > 1 else seen.count
    return period >= 4 and len(odd) >= max(2, 0.7 * np.count_nonzero(place[rows] % period == places[0] % period))


def of_advantages(seen: Evidence, summary: dict[str, str], may_bootstrap: bool) -> Found | None:
    """With `may_bootstrap`, terminal rows are known to be meant to."""
    names = [name for name in ("reward", "value", "advantage", "value_target") if name in seen.columns]
    if "advantage" not in names:
        return None
    summary["advantages"] = "not checked: that needs 'reward' and 'value' of their shape, finite, in consecutive rows"
    if names[:2] != ["reward", "value"] or any(name in seen.not_finite for name in names):
        return None
    columns = [seen.columns[name].reshape(seen.count, -1).astype(np.float64) for name in names]
    if len({column.shape for column in columns}) > 1:
        return None
    may_bootstrap |= columns[0].shape[1] > 1 or seen.layout.has(ENV_REWARD) or seen.merged
    for k in reversed(range(columns[0].shape[1])):
        signal = _Signal(seen, *(column[:, k] for column in columns))
        if len(signal.rows) >= _LEAST:
            found = signal.against_targets() or signal.inside_episodes() or signal.at_ends(may_bootstrap)
            summary["advantages"] = "checked" if found else signal.fitted()
            if found:
                return found
    return None


class _Signal:
    """One reward's columns. `raw` are the advantages before any standardisation, and `rows` those with a successor."""

    def __init__(
        self, seen: Evidence, reward: np.ndarray, value: np.ndarray, given: np.ndarray, target: np.ndarray | None = None
    ) -> None:
        self._seen, self._value, self._given = seen, value, given
        self._linked, self._has_target = (seen.successor >= 0) & (seen.span == seen.span.max()), target is not None
        self._raw = raw = self._unstandardised(reward - value) if target is None else target - value
        self.rows, self._ahead = np.flatnonzero(self._linked), raw + value - reward
        self._slack = 1e-4 * (np.abs(value).mean() + np.abs(raw).mean()) + 1e-5 * (np.abs(value) + np.abs(raw)) + 1e-9
        self._gamma = self._decay = 0.0
        self._sure = False  # Values and advantages vary apart, so that the two factors can be told.

    def _unstandardised(self, gain: np.ndarray) -> np.ndarray:
        """The rows of an item that is too short to tell its scale are no longer linked."""
        seen, given, raw = self._seen, self._given, self._given.copy()
        items = np.split(np.arange(seen.count), np.flatnonzero(np.diff(seen.columns["item"])) + 1)
        for rows in (rows for rows, standardised in zip(items, seen.standardised) if standardised):
            own = rows[self._linked[rows] & (seen.successor[rows] <= rows[-1])]
            later = seen.successor[own]
            if len(own) < _LEAST:
                self._linked[rows] = False
                continue
            scale, _, decay, shift = _fit([gain[own], self._value[later], given[later], np.ones(len(own))], given[own])
            raw[rows] = (given[rows] + shift / (decay - 1 or 1)) / scale if scale > 0 else given[rows]
        return raw

    def against_targets(self) -> Found | None:
        """From row to row, `advantage` must change as `value_target - value` does, by its rollout's one factor."""
        change = np.diff(self._raw)
        rows = np.flatnonzero(np.abs(change) > 100 * self._slack[1:])
        slope = np.diff(self._given)[rows] / change[rows]
        odd = (slope[1:] <= 0) | (np.abs(np.diff(slope)) > 0.005 * slope[1:])
        if self._has_target and len(odd) >= _LEAST and odd.mean() > 0.3:
            return _KIND, rows[1:][odd], "advantage does not go with value_target - value"
        return None

    def inside_episodes(self) -> Found | None:
        seen, rows = self._seen, self.rows
        inside = seen.columns["item"][rows] == seen.columns["item"][seen.successor[rows]]
        rows = rows[inside] if np.count_nonzero(inside) >= _LEAST else rows
        later, slack = [self._value[seen.successor[rows]], self._raw[seen.successor[rows]]], self._slack[rows]
        self._gamma, self._decay = gamma, decay = _fit(later, self._ahead[rows])
        one_step = self._ahead[rows] - gamma * later[0]
        odd = rows[(np.abs(one_step - decay * later[1]) > slack) & (np.abs(one_step) > slack)]
        if len(odd) and not _are_rollout_ends(seen, self.rows, odd):
            return (
                _KIND,
                odd,
                "advantage does not follow from reward, value and the next step's, for any gamma and lambda",
            )
        spreads = np.linalg.svd(np.stack([each[:5000] for each in later]), compute_uv=False)
        self._sure = spreads[1] > 100 * slack.mean() * np.sqrt(min(5000, len(rows)))
        if self._sure and not (-0.01 <= decay <= gamma + 0.01 and gamma <= 1.01):
            return _KIND, rows, f"the advantages {self.fitted()}, but both must lie from 0 to 1"
        return None

    def fitted(self) -> str:
        if not (self._sure and self._gamma):
            return "fit, though the values are too even to tell gamma and lambda"
        gamma, lam = (
            np.sign(x) * abs(x) ** (1 / self._seen.span.max()) for x in (self._gamma, self._decay / self._gamma)
        )
        return f"fit gamma {gamma:.4g}, lambda {lam:.4g}"

    def at_ends(self, may_bootstrap: bool) -> Found | None:
        """A mistake counts only in the rows where it would differ from what is right, or likely to be."""
        seen = self._seen
        known = seen.last & (seen.after >= 0)
        known &= seen.columns["next_obs"] != seen.columns["obs"][seen.after] if "obs" in seen.columns else True
        for terminal in (True, False):
            ends = np.flatnonzero(known & (seen.terminated == terminal))
            ahead, slack, likely = self._ahead[ends], self._slack[ends], self._gamma * self._value[ends]
            from_reset, leaked = self._gamma * self._value[seen.after[ends]], self._decay * self._raw[seen.after[ends]]
            mistakes = {
                "advantage bootstraps from the next episode's first observation": from_reset,
                "advantage runs on into the next episode": from_reset + leaked,
                "the next episode's advantage leaks into the last step's": leaked,
            }
            mistakes |= {} if terminal else {"advantage takes a truncation for a terminal state": 0 * ahead}
            for text, guess in mistakes.items():
                telling = (np.abs(guess - likely) > 3 * slack) & ((np.abs(guess) > 3 * slack) | (not terminal))
                made = telling & (np.abs(ahead - guess) <= slack)
                if made.sum() >= max(2, 0.75 * telling.sum(), 0.25 * len(ends)):
                    return _KIND, ends[made], text
            if len(ends) >= 8 and (ahead - likely).std() > 3 * max((ahead - likely - leaked).std(), slack.max()):
                return _KIND, ends, "the next episode's advantage leaks into the last step's"
            if terminal and not may_bootstrap and len(ends) >= 2 and (odd := np.abs(ahead) > 10 * slack).mean() > 0.75:
                return _KIND, ends[odd], "advantage bootstraps at a terminal state, as only bootstrap_terminal should"
        return None
