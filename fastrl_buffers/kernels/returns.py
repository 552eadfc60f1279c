"""Discounted sums: n-step returns, generalised advantage estimation (Schulman et al., 2016) and other traces.

What lies beyond an episode's end is left out by selection, never by multiplying with 0, so a NaN
there stays there.
"""

from typing import Any

import numpy as np
import torch

from .jit import inlined, kernel

REWARD = np.dtype([("reward", np.float32)])  # As a record, it may lie at any byte of a packed row.
_WIDE = 28  # From this many lanes on, it pays to work on them side by side.


@kernel
def n_step(
    marks: np.ndarray, rewards: np.ndarray, rows: np.ndarray, span: np.ndarray, gamma: np.ndarray, endless: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For windows `rows` `[windows, n]` into `marks` and `rewards` `[rows, K]`, with k = `span` real steps each:

    reward   = sum over i < k of gamma**i * r[i]
    discount = gamma**k, or 0 if step k - 1 is terminated and the signal is not `endless`

    Both results are flat, with the K signals of a window side by side.
    """
    signals = len(gamma)
    reward = np.empty(len(rows) * signals, np.float32)
    discount = np.empty(len(rows) * signals, np.float32)
    for w in range(len(rows)):
        for s in range(signals):
            total, scale = 0.0, 1.0
            for i in range(span[w]):
                total += scale * rewards[rows[w, i], s]["reward"]
                scale *= gamma[s]
            reward[w * signals + s] = total
            discount[w * signals + s] = 0.0 if marks[rows[w, -1]]["terminated"] and not endless[s] else scale
    return reward, discount


@kernel
def linked_gae(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    discount: np.ndarray,
    decay: np.ndarray,
    successor: np.ndarray,
) -> np.ndarray:
    """Advantages `[rows, K]`, in any order in which each row's successor (-1 for none) comes later:

    advantage = reward + discount * next_value - value + discount * decay * advantage[successor]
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
    reward, value, next_value, terminated, truncated = step
    ahead, later = gamma * next_value, decay * later
    ahead, later = 0.0 if terminated | (gamma == 0) else ahead, 0.0 if terminated | truncated | (decay == 0) else later
    return reward + ahead - value + later


@kernel
def _gae_row(row: tuple[Any, ...], trace: np.ndarray, gamma: float, decay: float) -> None:
    """One step of many lanes. The compiler vectorises this loop only in a function of its own."""
    reward, value, next_value, terminated, truncated, advantage, target = row
    for i in range(len(trace)):
        own = _gae_step((reward[i], value[i], next_value[i], terminated[i], truncated[i]), trace[i], gamma, decay)
        trace[i], advantage[i], target[i] = own, own, own + value[i]


@kernel
def dense_gae(arrays: tuple[Any, ...], gamma: float, lam: float, start: int, stop: int) -> None:
    """The same recurrence for the lanes `start:stop` of `[T, lanes]`, where the successor is the next step.

    `arrays` are the rewards, values, next values and the two flags, and the advantages and value targets to fill in.
    """
    reward, value, next_value, terminated, truncated, advantage, target = arrays
    if stop - start < _WIDE:  # Each lane in turn, with its trace in a register.
        for i in range(start, stop):
            own = 0.0
            for t in range(len(reward) - 1, -1, -1):
                at = np.uint64(t), np.uint64(i)
                step = reward[at], value[at], next_value[at], terminated[at], truncated[at]
                own = _gae_step(step, own, gamma, gamma * lam)
                advantage[at], target[at] = own, own + value[at]
        return
    trace, part = np.zeros(stop - start, np.float64), slice(start, stop)
    for t in range(len(reward) - 1, -1, -1):
        given = reward[t, part], value[t, part], next_value[t, part], terminated[t, part], truncated[t, part]
        _gae_row((*given, advantage[t, part], target[t, part]), trace, gamma, gamma * lam)


@kernel
def dense_trace(delta: np.ndarray, decay: np.ndarray, trace: np.ndarray) -> None:
    """Fills in `trace[t] = delta[t] + decay[t] * trace[t + 1]` on `[T, lanes]`. A decay of 0 cuts it."""
    steps, lanes = delta.shape
    later = np.zeros(lanes, np.float64)
    for t in range(steps - 1, -1, -1):
        for i in range(lanes):
            later[i] = delta[t, i] + (0.0 if decay[t, i] == 0 or t == steps - 1 else decay[t, i] * later[i])
            trace[t, i] = later[i]


def scanned_trace(delta: torch.Tensor, decay: torch.Tensor) -> torch.Tensor:
    """`dense_trace` in torch, for any device, in log2(T) rounds.

    Before the round with a given `reach`, each step holds the sum of that many deltas, and the product of their
    decays.
    """
    trace, decay, reach = delta.clone(), decay.clone(), 1
    while reach < len(trace):
        own, cut = decay[:-reach], decay[:-reach] == 0
        trace[:-reach] += torch.where(cut, 0.0, own * trace[reach:])
        decay[:-reach] = torch.where(cut | (decay[reach:] == 0), 0.0, own * decay[reach:])
        reach *= 2
    return trace
