"""SB3 keeps a buffer as a pickle, so those that a release made must go on loading.

`stored/pickles_v1.xz` holds `filled(name)` and `STAGES[name]()` for each name, from the release with version 1 of the
checkpoint format. `stored/pickled_graphs_v1.xz` holds the pickle of each `pickled.in_mid_run(name)`, from the same.
`stored/pickles_v2.xz` holds each `filled(name)` in version 2 of the buffers' pickles, and `stored/pickles_v3.xz` the
buffer of each graph of `NEWER_BUFFERS` after two items, in version 3.
"""

import copy
import io
import lzma
import pickle
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers import sb3
from tests.support import pickled
from tests.support.graphs import GRAPHS, STORED, same
from tests.support.pickled import BUFFERS, feed, filled
from tests.support.streams import episode, to_items, to_rows

NEWER_BUFFERS = ("epochs", "queue", "own sampler", "compressed", "jpeg")
STAGES = {
    "unroller": lambda: fb.Unroller(to_items(episode([1, 2], "terminated") + episode([3], number=1)), 4),
    "interleave": lambda: fb.Interleave([to_items(episode([1, 2])), to_items(episode([3]))]),
    "recorder": lambda: fb.Recorder(gym.make("CartPole-v1").unwrapped),
}


def stored(name, file="pickles_v1.xz"):
    return pickle.loads(lzma.decompress((STORED / file).read_bytes()))[name]


@pytest.mark.parametrize("file", ["pickles_v1.xz", "pickles_v2.xz"])
@pytest.mark.parametrize("name", BUFFERS)
def test_a_released_pickle_goes_on_like_a_new_buffer(name, file):
    pair = [feed(buffer, range(70, 90)) for buffer in (stored(name, file), filled(name))]
    old, new = (getattr(buffer, "buffer", buffer) for buffer in pair)
    assert len(old) == 100
    torch.testing.assert_close(old[:].to_dict(), new[:].to_dict())
    torch.testing.assert_close(old.sample(50).to_dict(), new.sample(50).to_dict())


@pytest.mark.parametrize("name", NEWER_BUFFERS)
def test_a_pickle_of_version_3_draws_like_a_new_buffer(name):
    pipe = GRAPHS[name]()
    next(pipe), next(pipe)
    same([stored(name, "pickles_v3.xz").sample(50)], [pipe.buffer.sample(50)])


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


class OwnSetState:
    def __setstate__(self, state):
        self.__dict__.update(state)


@pytest.mark.parametrize("name", BUFFERS)
def test_a_released_pickle_loads_into_subclasses_with_their_own_setstate(name):
    class AsSubclasses(pickle.Unpickler):
        def find_class(self, module, name):
            found = super().find_class(module, name)
            is_public = found in (fb.ReplayBuffer, sb3.ReplayBuffer, fb.Sequences, fb.Prioritized)
            return type(name, (OwnSetState, found), {}) if is_public else found

    old = AsSubclasses(io.BytesIO(lzma.decompress((STORED / "pickles_v1.xz").read_bytes()))).load()[name]
    assert isinstance(old, OwnSetState)
    old, new = (getattr(feed(buffer, range(70, 90)), "buffer", buffer) for buffer in (old, filled(name)))
    torch.testing.assert_close(old.sample(50).to_dict(), new.sample(50).to_dict())


def test_a_released_pickles_rows_are_not_copied_when_it_loads():
    arrays = []

    class NotingArrays(pickle._Unpickler):
        def load_build(self):
            pickle._Unpickler.load_build(self)
            arrays.append(getattr(self.stack[-1], "__dict__", {}).get("data"))

        dispatch = pickle._Unpickler.dispatch | {pickle.BUILD[0]: load_build}

    buffer = NotingArrays(io.BytesIO(lzma.decompress((STORED / "pickles_v1.xz").read_bytes()))).load()["prioritized"]
    assert any(array is buffer._fb_internals._ring.table.data for array in arrays)


def test_a_stage_with_slots_or_a_mixins_setstate_is_copied_whole():
    class Noting:
        def __setstate__(self, state):
            self.__dict__.update(state, noted=True)

    class WithMixin(fb.NanGuard, Noting):
        pass

    class WithSlots(fb.NanGuard):
        __slots__ = ("tag",)

    with_slots = WithSlots([])
    with_slots.tag = "mine"
    assert copy.deepcopy(with_slots).tag == "mine"
    assert copy.deepcopy(WithMixin([])).noted


def test_rows_that_a_released_buffer_had_not_yet_given_a_priority_get_the_highest():
    """The release pickled it under `Prioritized(alpha=1, eps=0)` after adding errors 2 and 9, and a third row."""
    buffer = pickle.loads(lzma.decompress((STORED / "pickled_new_rows_v1.xz").read_bytes()))
    assert buffer._fb_priorities_at(slice(None)).tolist() == [2, 9, 9]
