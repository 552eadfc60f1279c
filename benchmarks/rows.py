"""The rows that buffers are timed on."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

import fastrl_buffers as fb

CAPACITY, BATCH, EPISODE = 1_000_000, 256, 1000


def make_rows(count: int) -> dict[str, np.ndarray]:
    """Returns random rows whose reward is their own position, by which a sample can be checked."""
    rng = np.random.default_rng(0)
    return {
        "obs": rng.random((count, 17), np.float32),
        "action": rng.random((count, 6), np.float32),
        "reward": np.arange(count, dtype=np.float32),
        "next_obs": rng.random((count, 17), np.float32),
        "terminated": rng.random(count) < 0.01,
        "truncated": np.zeros(count, np.bool_),
    }


def check_sample(rows: dict[str, np.ndarray], batch: Any, count: int = BATCH) -> np.ndarray:
    """Asserts that the batch holds `count` whole rows, and returns their positions."""
    if isinstance(batch, tuple):
        batch = dict(zip(("obs", "action", "next_obs", "terminated", "reward"), batch, strict=False))
    position = np.asarray(batch["reward"]).reshape(count).astype(np.int64)
    for key in ("obs", "action", "next_obs", "terminated"):
        np.testing.assert_array_equal(np.asarray(batch[key]).reshape(count, -1), rows[key][position].reshape(count, -1))
    return position


def filled(rows: dict[str, np.ndarray], sampler: Any = None) -> fb.ReplayBuffer:
    buffer = fb.ReplayBuffer(CAPACITY, sampler=sampler, seed=0)
    buffer.add(rows)
    return buffer


def episodes(count: int) -> TensorDict:
    """Returns episodes of one lane, whose reward is the step's number."""
    rows, step = TensorDict(make_rows(count), [count]), torch.arange(count) % EPISODE
    ids = {"env_id": 0 * step, "episode_id": torch.arange(count) // EPISODE, "step_id": step}
    return rows.update(ids | {"reward": step.float(), "terminated": step == EPISODE - 1})
