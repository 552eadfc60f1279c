"""Discounted sums: n-step returns, generalised advantage estimation (Schulman et al., 2016) and other traces.

Terms beyond an episode's end are left out by a branch, never by multiplying with 0, so a NaN in one episode
cannot reach another. K is the number of reward signals.
"""

from typing import Any

import numpy as np

from .frames import are_equal
from .jit import inlined, kernel
from .memory import flat
from .windows import FIRST, NEXT, SPAN

REWARD = np.dtype([("reward", np.float32)])  # As a record, it may lie at any byte of a packed row.
_WIDE = 28  # From this many lanes on, it pays to work on them side by side.


@kernel
def n_step(
    marks: np.ndarray,
    rewards: np.ndarray,
    order: np.ndarray,
    windows: np.ndarray,
    gamma: np.ndarray,
    endless: np.ndarray,
    reward: np.ndarray,
    span: np.ndarray,
    discount: np.ndarray,
) -> np.ndarray:
    """Writes each window's `reward`, `span` and `discount`. Returns its first and last step, as `[2, windows]`.

    For a window with k steps, and for each signal:

        reward   = sum over i < k of gamma**i * r[i]
        span     = k
        discount = gamma**k, or 0 if step k - 1 is terminated and the signal is not `endless`

    Args:
        marks: The steps' `lanes.MARK` records `[steps]`.
        rewards: The steps' `REWARD` records `[steps, K]`.
        order, windows: As in `windows.cut_windows`.
        gamma: The discount per step, `[K]`.
        endless: Whether a signal bootstraps from a terminal state, `[K]`.
        reward, span, discount: Contiguous columns with at least a row for each window.
    """
    signals = len(gamma)
    flat_reward, flat_discount = flat(reward), flat(discount)
    ends = np.empty((2, len(windows)), np.int64)
    for w in range(len(windows)):
        first = row = windows[w, FIRST]
        span[w] = windows[w, SPAN]
        for s in range(signals):
            total, scale = 0.0, 1.0
            for i in range(span[w]):
                row = order[row, NEXT] if i else first
                total += scale * rewards[row, s]["reward"]
                scale *= gamma[s]
            flat_reward[w * signals + s] = total
            flat_discount[w * signals + s] = 0.0 if marks[row]["terminated"] and not endless[s] else scale
        ends[0, w], ends[1, w] = first, row
    return ends


@kernel
def sum_windows(
    rewards: np.ndarray, order: np.ndarray, windows: np.ndarray, gamma: np.ndarray, sums: np.ndarray
) -> None:
    """Writes the flat `sums` of further `rewards` as `n_step` does. Unless each has a gamma, all take the first."""
    count = rewards.shape[1]
    for w in range(len(windows)):
        for s in range(count):
            row, total, scale = windows[w, FIRST], 0.0, 1.0
            for _ in range(windows[w, SPAN]):
                total += scale * rewards[row, s]["reward"]
                row, scale = order[row, NEXT], scale * gamma[s if count == len(gamma) else 0]
            sums[w * count + s] = total


@kernel
def n_step_of_runs(
    rewards: np.ndarray,
    span: np.ndarray,
    terminated: np.ndarray,
    gamma: np.ndarray,
    endless: np.ndarray,
    reward: np.ndarray,
    discount: np.ndarray,
) -> None:
    """As `n_step`, for `rewards` `[steps * K]` that lie window after window. `terminated` is the last step's."""
    signals, first = len(gamma), 0
    for w in range(len(span)):
        for s in range(signals):
            total, scale = 0.0, 1.0
            for step in range(first, first + span[w]):
                total += scale * rewards[step * signals + s]
                scale *= gamma[s]
            reward[w * signals + s] = total
            discount[w * signals + s] = 0.0 if terminated[w] and not endless[s] else scale
        first += span[w]


@kernel
def episode_returns(
    rewards: np.ndarray, rows: np.ndarray, gamma: np.ndarray, return_to_go: np.ndarray, total: np.ndarray
) -> None:
    """Writes each step's discounted return, and the plain sum, of the episode at these `rows` of `REWARD` records."""
    flat_returns, flat_totals, signals = flat(return_to_go), flat(total), len(gamma)
    for s in range(signals):
        discounted = plain = 0.0
        for t in range(len(rows) - 1, -1, -1):
            discounted = rewards[rows[t], s]["reward"] + (gamma[s] * discounted if gamma[s] else 0.0)
            plain += rewards[rows[t], s]["reward"]
            flat_returns[t * signals + s] = discounted
        for t in range(len(rows)):
            flat_totals[t * signals + s] = plain


@kernel
def linked_gae(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    discount: np.ndarray,
    decay: np.ndarray,
    successor: np.ndarray,
) -> np.ndarray:
    """Computes GAE advantages `[rows, K]` for rows that are linked to their successors.

        delta[i]     = reward[i] + discount[i] * next_value[i] - value[i]
        advantage[i] = delta[i] + discount[i] * decay[i] * advantage[successor[i]]

    `reward`, `value`, `next_value` and `discount` are `[rows, K]`. `decay` `[rows]` is lambda to the power of each
    row's span. `successor` `[rows]` is the index of a later row, or -1 for none.
    """
    advantage = np.empty(reward.shape, np.float64)
    for i in range(len(reward) - 1, -1, -1):
        for s in range(reward.shape[1]):
            total = np.float64(reward[i, s]) - value[i, s]
            if discount[i, s] != 0:
                total += discount[i, s] * next_value[i, s]
                if successor[i] >= 0 and decay[i] != 0:
                    total += discount[i, s] * decay[i] * advantage[successor[i], s]
            advantage[i, s] = total
    return advantage


@inlined
def _gae_step(step: tuple[Any, ...], later: float, gamma: float, decay: float) -> float:
    """Returns the advantage of one step, given the advantage `later` of the next. `decay` is gamma * lambda."""
    reward, value, next_value, terminated, truncated = step
    bootstrap = gamma * next_value
    trace = decay * later
    bootstrap = 0.0 if terminated | (gamma == 0) else bootstrap
    trace = 0.0 if terminated | truncated | (decay == 0) else trace
    return reward + bootstrap - value + trace


@kernel
def _gae_row(row: tuple[Any, ...], trace: np.ndarray, gamma: float, decay: float) -> None:
    """Computes one time step of many lanes. `trace` holds the next step's advantages, and is given this step's.

    The compiler vectorises this loop only if it is in a function of its own.
    """
    reward, value, next_value, terminated, truncated, advantage, target = row
    for i in range(len(trace)):
        own = _gae_step((reward[i], value[i], next_value[i], terminated[i], truncated[i]), trace[i], gamma, decay)
        trace[i], advantage[i], target[i] = own, own, own + value[i]


@kernel
def dense_gae(arrays: tuple[Any, ...], gamma: float, lam: float, start: int, stop: int) -> None:
    """Computes GAE for the lanes `start:stop` of time-first arrays `[T, lanes]`.

        delta[t]     = reward[t] + gamma * next_value[t] - value[t]     (no next_value if terminated)
        advantage[t] = delta[t] + gamma * lam * advantage[t + 1]        (no last term if terminated or truncated)
        target[t]    = advantage[t] + value[t]

    `arrays` are `reward`, `value`, `next_value`, `terminated` and `truncated`, and then the two outputs to fill in:
    `advantage` and `target`.
    """
    reward, value, next_value, terminated, truncated, advantage, target = arrays
    if stop - start < _WIDE:  # Each lane in turn, with its trace in a register.
        for i in range(start, stop):
            own = 0.0
            for t in range(len(reward) - 1, -1, -1):
                at = np.uint64(t), np.uint64(i)  # Unsigned indices need no test for negative ones.
                step = reward[at], value[at], next_value[at], terminated[at], truncated[at]
                own = _gae_step(step, own, gamma, gamma * lam)
                advantage[at], target[at] = own, own + value[at]
        return
    trace = np.zeros(stop - start, np.float64)
    part = slice(start, stop)
    for t in range(len(reward) - 1, -1, -1):
        inputs = reward[t, part], value[t, part], next_value[t, part], terminated[t, part], truncated[t, part]
        _gae_row((*inputs, advantage[t, part], target[t, part]), trace, gamma, gamma * lam)


@kernel
def dense_trace(delta: np.ndarray, decay: np.ndarray, trace: np.ndarray) -> None:
    """Fills in `trace`, the discounted sum of later deltas. All arrays are `[T, lanes]`.

    trace[t] = delta[t] + decay[t] * trace[t + 1]     (no last term if decay[t] is 0, or at the last step)
    """
    steps, lanes = delta.shape
    later = np.zeros(lanes, np.float64)
    for t in range(steps - 1, -1, -1):
        for i in range(lanes):
            later[i] = delta[t, i] + (0.0 if decay[t, i] == 0 or t == steps - 1 else decay[t, i] * later[i])
            trace[t, i] = later[i]


@kernel
def equal_rows(a: np.ndarray, a_rows: np.ndarray, b: np.ndarray, b_rows: np.ndarray) -> np.ndarray:
    """Marks each `i` for which `a[a_rows[i]]` has the bytes of `b[b_rows[i]]`. `a` and `b` are uint8 `[rows, size]`."""
    equal = np.empty(len(a_rows), np.bool_)
    for i in range(len(a_rows)):
        equal[i] = are_equal(a[a_rows[i]], b[b_rows[i]])
    return equal
