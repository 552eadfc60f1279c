"""SB3 keeps a buffer as a pickle, so those that a release made must go on loading.

`stored/pickles_v1.xz` holds `filled(name)` and `STAGES[name]()` for each name, from the release with version 1 of the
checkpoint format. `stored/pickled_graphs_v1.xz` holds the pickle of each `pickled.in_mid_run(name)`, from the same.
`stored/pickles_v2.xz` holds each `filled(name)` in version 2 of the buffers' pickles.
"""

import lzma
import pickle
from itertools import islice
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import fastrl_buffers as fb
from tests.support import pickled
from tests.support.graphs import same
from tests.support.pickled import BUFFERS, feed, filled
from tests.support.streams import episode, to_items, to_rows

STAGES = {
    "unroller": lambda: fb.Unroller(to_items(episode([1, 2], "terminated") + episode([3], number=1)), 4),
    "interleave": lambda: fb.Interleave([to_items(episode([1, 2])), to_items(episode([3]))]),
    "recorder": lambda: fb.Recorder(gym.make("CartPole-v1").unwrapped),
}


def stored(name, file="pickles_v1.xz"):
    return pickle.loads(lzma.decompress((Path(__file__).parents[1] / "stored" / file).read_bytes()))[name]


@pytest.mark.parametrize("file", ["pickles_v1.xz", "pickles_v2.xz"])
@pytest.mark.parametrize("name", BUFFERS)
def test_a_released_pickle_goes_on_like_a_new_buffer(name, file):
    pair = [feed(buffer, range(70, 90)) for buffer in (stored(name, file), filled(name))]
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
