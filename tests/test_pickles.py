"""SB3 keeps a buffer as a pickle, so those that a release made must go on loading.

`stored/pickles_v1.xz` holds `filled(name)` for each name, from the release with version 1 of the checkpoint format.
"""

import lzma
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import fastrl_buffers as fb
from fastrl_buffers import sb3

SPACES = spaces.Box(0, 99, (2, 5)), spaces.Discrete(99), "cpu", 2
BUFFERS = {
    "sb3": lambda: sb3.ReplayBuffer(100, *SPACES, seed=0),
    "sb3, pooled, 3-step": lambda: sb3.ReplayBuffer(100, *SPACES, True, n_steps=3, gamma=0.5, seed=0),
    "prioritized": lambda: fb.ReplayBuffer(100, sampler=fb.Prioritized(), seed=0),
    "sequences": lambda: fb.ReplayBuffer(100, sampler=fb.Prioritized(), unit=fb.Sequences(3), seed=0),
}


def feed(buffer, times):
    for t in times:
        obs, done = np.full((2, 2, 5), t, np.float32), t % np.array([7, 11]) == 6
        if isinstance(buffer, sb3.ReplayBuffer):
            buffer.add(obs, obs + 1, np.array([t, t]), np.float32([t, -t]), done, [{}, {}])
        else:
            rows = {"obs": obs, "env_id": np.arange(2), "terminated": done, "truncated": done & False}
            buffer.add(rows, error=np.float32([t, 1]))
    return buffer


def filled(name):
    return feed(BUFFERS[name](), range(70))


@pytest.mark.parametrize("name", BUFFERS)
def test_a_released_pickle_goes_on_like_a_new_buffer(name):
    stored = pickle.loads(lzma.decompress((Path(__file__).parent / "stored/pickles_v1.xz").read_bytes()))
    pair = [feed(buffer, range(70, 90)) for buffer in (stored[name], filled(name))]
    old, new = (getattr(buffer, "buffer", buffer) for buffer in pair)
    assert len(old) == 100
    torch.testing.assert_close(old[:].to_dict(), new[:].to_dict())
    torch.testing.assert_close(old.sample(50).to_dict(), new.sample(50).to_dict())
