"""Discounted sums: n-step returns, generalised advantage estimation (Schulman et al., 2016) and other traces.

What lies beyond an episode's end is left out by selection, never by multiplying with 0, so a NaN
there stays there.
"""

import numpy as np
import torch

from .jit import kernel

REWARD = np.dtype([("reward", np.float32)])  # As a record, it may lie at any byte of a packed row.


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


@kernel
def dense_gae(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    gamma: float,
    lam: float,
    advantage: np.ndarray,
    target: np.ndarray,
) -> None:
    """Fills in the same recurrence on `[T, lanes]`, where the successor is the next step, and value targets."""
    steps, lanes = reward.shape
    trace = np.zeros(lanes, np.float64)
    decay = gamma * lam
    for t in range(steps - 1, -1, -1):
        for i in range(lanes):
            ahead, later = gamma * next_value[t, i], decay * trace[i]
            ahead = 0.0 if terminated[t, i] | (gamma == 0) else ahead
            later = 0.0 if terminated[t, i] | truncated[t, i] | (decay == 0) else later
            trace[i] = reward[t, i] + ahead - value[t, i] + later
            advantage[t, i] = trace[i]
            target[t, i] = trace[i] + value[t, i]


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
