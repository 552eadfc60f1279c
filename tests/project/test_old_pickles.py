"""SB3 keeps a buffer as a pickle, so those that a release made must go on loading.

`stored/pickles_v1.xz` holds `filled(name)` and `STAGES[name]()` for each name, from the release with version 1 of the
checkpoint format. `stored/pickled_graphs_v1.xz` holds the pickle of each `pickled.in_mid_run(name)`, from the same.
"""

import lzma
import pickle
from itertools import islice
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import fastrl_buffers as fb
from fastrl_buffers import sb3
from tests.support import pickled
from tests.support.graphs import same
from tests.support.streams import episode, to_items, to_rows

SPACES = spaces.Box(0, 99, (2, 5)), spaces.Discrete(99), "cpu", 2
BUFFERS = {
    "sb3": lambda: sb3.ReplayBuffer(100, *SPACES, seed=0),
    "sb3, pooled, 3-step": lambda: sb3.ReplayBuffer(100, *SPACES, True, n_steps=3, gamma=0.5, seed=0),
    "prioritized": lambda: fb.ReplayBuffer(100, sampler=fb.Prioritized(), seed=0),
    "sequences": lambda: fb.ReplayBuffer(100, sampler=fb.Prioritized(), unit=fb.Sequences(3), seed=0),
}
STAGES = {
    "unroller": lambda: fb.Unroller(to_items(episode([1, 2], "terminated") + episode([3], number=1)), 4),
    "interleave": lambda: fb.Interleave([to_items(episode([1, 2])), to_items(episode([3]))]),
    "recorder": lambda: fb.Recorder(gym.make("CartPole-v1").unwrapped),
}


def stored(name, file="pickles_v1.xz"):
    return pickle.loads(lzma.decompress((Path(__file__).parents[1] / "stored" / file).read_bytes()))[name]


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
    pair = [feed(buffer, range(70, 90)) for buffer in (stored(name), filled(name))]
    old, new = (getattr(buffer, "buffer", buffer) for buffer in pair)
    assert len(old) == 100
    torch.testing.assert_close(old[:].to_dict(), new[:].to_dict())
    torch.testing.assert_close(old.sample(50).to_dict(), new.sample(50).to_dict())


@pytest.mark.parametrize("name", STAGES)
def test_a_released_pickle_of_a_stage_gives_a_new_stages_rows(name):
    def rows(stage):
        if name != "recorder":
            return [item.apply(torch.Tensor.flatten, batch_size=[item.numel()]) for item in stage]
        stage.reset(np.ones(4, np.float32))
        return [stage.step(1, np.zeros(4, np.float32), 2.0, True, False, {})]

    assert to_rows(rows(stored(name))) == to_rows(rows(STAGES[name]())) != []


@pytest.mark.parametrize("name", pickled.GRAPHS)
def test_a_released_pickle_of_a_graph_goes_on_from_where_it_was(name):
    old = pickle.loads(stored(name, "pickled_graphs_v1.xz"))
    copied_again = pickle.loads(pickle.dumps(old))
    wanted = list(islice(pickled.in_mid_run(name), 20))
    assert len(wanted) > 3
    same(islice(old, 20), wanted)
    same(islice(copied_again, 20), wanted)
