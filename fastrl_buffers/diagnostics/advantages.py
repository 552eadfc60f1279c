"""Whether advantages follow from their own rewards and values, for any gamma and lambda.

Inside an episode, `ahead = advantage + value - reward` must be `gamma * value + decay * advantage` of the successor.
Both factors are fitted. At an episode's end V(next_obs) is unknown, so there the usual mistakes are tried.
"""

from collections.abc import Iterator

import numpy as np

from .evidence import Evidence
from .faults import Found

_LEAST = 12  # Rows with a successor, below which a fit proves nothing.
_KIND = "wrong_advantage"


def _fit(columns: list[np.ndarray], target: np.ndarray) -> np.ndarray:
    """Least squares on the half of the rows that fit best."""
    step = max(1, len(target) // 1999) | 1
    matrix, target = np.stack([column[::step] for column in columns], 1), target[::step]
    best = np.arange(len(target))
    for _ in range(8):
        factors = np.linalg.lstsq(matrix[best], target[best], rcond=1e-7)[0]
        best = np.argsort(np.abs(matrix @ factors - target))[: max(_LEAST - 2, len(target) // 2)]
    return factors


def _rollouts(seen: Evidence) -> list[np.ndarray]:
    return np.split(np.arange(seen.count), np.flatnonzero(np.diff(seen.columns["item"])) + 1)


def _unstandardised(
    seen: Evidence, linked: np.ndarray, gain: np.ndarray, value: np.ndarray, given: np.ndarray
) -> np.ndarray:
    """The advantages as they were before each item's were shifted and scaled."""
    raw = given.copy()
    for rows in _rollouts(seen):
        own = rows[linked[rows] & (seen.successor[rows] <= rows[-1])]
        if len(own) >= _LEAST and abs(given[rows].mean()) < 1e-3 and abs(given[rows].std() - 1) < 0.05:
            later = seen.successor[own]
            scale, _, decay, shift = _fit([gain[own], value[later], given[later], np.ones(len(own))], given[own])
            raw[rows] = (given[rows] + shift / (decay - 1 or 1)) / scale if scale > 0 else given[rows]
    return raw


def _are_rollout_ends(seen: Evidence, rows: np.ndarray, odd: np.ndarray) -> bool:
    """Rollouts that were joined together end at even spaces in each lane."""
    order = np.argsort(seen.marks["env_id"], kind="stable")
    lanes, place = seen.marks["env_id"][order], np.empty(seen.count, np.int64)
    place[order] = np.arange(seen.count) - np.searchsorted(lanes, lanes)
    places = np.unique(place[odd])
    period = int(np.gcd.reduce(np.diff(places))) if len(places) > 1 else seen.count
    return period >= 4 and len(odd) >= max(2, 0.7 * np.count_nonzero(place[rows] % period == places[0] % period))


def of_advantages(seen: Evidence, summary: dict[str, str]) -> Iterator[Found]:
    names = [name for name in ("reward", "value", "advantage", "value_target") if name in seen.columns]
    if names[:3] != ["reward", "value", "advantage"] or any(name in seen.not_finite for name in names):
        return
    columns = [seen.columns[name].reshape(seen.count, -1).astype(np.float64) for name in names]
    linked = (seen.successor >= 0) & (seen.span == seen.span.max())
    if len({column.shape for column in columns}) > 1 or np.count_nonzero(linked) < _LEAST:
        summary["advantages"] = "not checked: too few consecutive rows, or shapes that differ"
        return
    for k in range(columns[0].shape[1]):
        reward, value, given, *target = (column[:, k] for column in columns)
        raw = target[0] - value if target else _unstandardised(seen, linked, reward - value, value, given)
        for rows in _rollouts(seen) if target else ():
            spread = min(given[rows].std(), raw[rows].std() - 1e-4 * np.abs(value[rows]).max())
            if len(rows) >= _LEAST and spread > 0 and np.corrcoef(given[rows], raw[rows])[0, 1] < 0.5:
                yield _KIND, rows, "advantage does not go with value_target - value"
                return
        if found := _check(seen, linked, reward, value, raw, summary):
            yield found
            return


def _check(
    seen: Evidence, linked: np.ndarray, reward: np.ndarray, value: np.ndarray, raw: np.ndarray, summary: dict[str, str]
) -> Found | None:
    ahead, rows = raw + value - reward, np.flatnonzero(linked)
    slack = 1e-4 * (np.abs(value).mean() + np.abs(raw).mean()) + 1e-5 * (np.abs(value) + np.abs(raw)) + 1e-9
    later = seen.successor[rows]
    inside = seen.columns["item"][rows] == seen.columns["item"][later]
    fitted = inside if np.count_nonzero(inside) >= _LEAST else np.ones(len(rows), bool)
    gamma, decay = _fit([value[later[fitted]], raw[later[fitted]]], ahead[rows[fitted]])
    one_step = ahead[rows] - gamma * value[later]
    odd = rows[fitted & (np.abs(one_step - decay * raw[later]) > slack[rows]) & (np.abs(one_step) > slack[rows])]
    if len(odd) and not _are_rollout_ends(seen, rows, odd):
        return _KIND, odd, "advantage does not follow from reward, value and the next step's, for any gamma and lambda"
    if value.std() < 100 * slack.mean() or gamma <= 0:  # Then the mistakes below look like what is right.
        return None
    span = seen.span.max()
    summary.setdefault(
        "advantages", f"fit gamma {gamma ** (1 / span):.4g}, lambda {abs(decay / gamma) ** (1 / span):.4g}"
    )
    for flagged in (seen.terminated, ~seen.terminated):
        ends = np.flatnonzero(seen.last & flagged & (seen.after >= 0))
        from_reset, leaked = gamma * value[seen.after[ends]], decay * raw[seen.after[ends]]
        mistakes = {
            "advantage runs on into the next episode": from_reset + leaked,
            "advantage bootstraps from the next episode's first observation": from_reset,
            "the next episode's advantage leaks into the last step's": leaked,
        }
        mistakes = {text: guess for text, guess in mistakes.items() if (np.abs(guess) > slack[ends]).any()}
        if flagged is not seen.terminated:
            mistakes["advantage takes a truncation for a terminal state"] = np.zeros(len(ends))
        for text, guess in mistakes.items():
            if len(ends) >= 2 and (made := np.abs(ahead[ends] - guess) <= slack[ends]).mean() >= 0.75:
                return _KIND, ends[made], text
    return None
