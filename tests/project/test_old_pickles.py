"""SB3 keeps a buffer as a pickle, so those that a release made must go on loading.

`stored/pickles_v1.xz` holds each `filled(name)`, and some stages, from the release with version 1 of the buffers'
pickles. `stored/pickled_graphs_v1.xz` holds the pickle of each `pickled.in_mid_run(name)`, and others, from the same.
`stored/pickles_v2.xz` holds each `filled(name)` in version 2 of the buffers' pickles, and `stored/pickles_v3.xz` the
buffer of each graph of `NEWER_BUFFERS` after two items, in version 3. `stored/pickles_v4.xz` holds all of those in
version 4.
"""

import io
import lzma
import pickle
import re

import pytest
import torch

import fastrl_buffers as fb
from tests.support import pickled
from tests.support.graphs import GRAPHS, STORED, same
from tests.support.pickled import BUFFERS, feed, filled

NEWER_BUFFERS = ("epochs", "queue", "own sampler", "compressed", "jpeg")


class Ignored:
    def __init__(self, *arguments):
        pass

    def __new__(cls, *arguments):
        return super().__new__(cls)


class WithoutStages(pickle.Unpickler):
    """Pickled stages are no longer read. All that a pickled buffer names must be found as `pickle.load` finds it."""

    STAGES = re.compile(r"fastrl_buffers\.(pipe$|envs\.|stages\.(?!merger))")

    def find_class(self, module, name):
        return Ignored if self.STAGES.match(module) else super().find_class(module, name)


def stored(name, file):
    return WithoutStages(io.BytesIO(lzma.decompress((STORED / file).read_bytes()))).load()[name]


@pytest.mark.parametrize("file", ["pickles_v1.xz", "pickles_v2.xz", "pickles_v4.xz"])
@pytest.mark.parametrize("name", BUFFERS)
def test_a_released_pickle_goes_on_like_a_new_buffer(name, file):
    pair = [feed(buffer, range(70, 90)) for buffer in (stored(name, file), filled(name))]
    old, new = (getattr(buffer, "buffer", buffer) for buffer in pair)
    assert len(old) == 100
    torch.testing.assert_close(old[:].to_dict(), new[:].to_dict())
    torch.testing.assert_close(old.sample(50).to_dict(), new.sample(50).to_dict())


@pytest.mark.parametrize("file", ["pickles_v3.xz", "pickles_v4.xz"])
@pytest.mark.parametrize("name", NEWER_BUFFERS)
def test_a_pickle_of_a_later_version_draws_like_a_new_buffer(name, file):
    pipe = GRAPHS[name]()
    next(pipe), next(pipe)
    same([stored(name, file).sample(50)], [pipe.buffer.sample(50)])


@pytest.mark.parametrize("name", pickled.GRAPHS)
def test_a_buffer_of_version_1_has_the_rows_and_draws_of_a_new_one(name):
    old = WithoutStages(io.BytesIO(stored(name, "pickled_graphs_v1.xz"))).load().buffer
    copied_again, new = pickle.loads(pickle.dumps(old)), pickled.in_mid_run(name).buffer
    wanted = [new.read(new.indices), new.sample(9), new.sample(9)]
    for buffer in (old, copied_again):
        same([buffer.read(buffer.indices), buffer.sample(9), buffer.sample(9)], wanted)


def test_rows_that_a_released_buffer_had_not_yet_given_a_priority_get_the_highest():
    """The release pickled it under `Prioritized(alpha=1, eps=0)` after adding errors 2 and 9, and a third row."""
    buffer = pickle.loads(lzma.decompress((STORED / "pickled_new_rows_v1.xz").read_bytes()))
    assert buffer.priorities(buffer.indices).tolist() == [2, 9, 9]


def test_a_released_model_with_a_normalizer_loads_whole_and_as_a_state_dict():
    """It had seen the states [1, 10] and [3, 30], and the x 0 and 4."""
    saved = torch.load(io.BytesIO(lzma.decompress((STORED / "normalizer_v1.pt.xz").read_bytes())), weights_only=False)
    rebuilt = torch.nn.Sequential(fb.Normalizer({"state": (2,), "a.b": {"x": (1,)}}, clip=1.5))
    rebuilt.load_state_dict(saved["state_dict"])
    obs = {"state": torch.tensor([[3.0, 90]]), "a.b": {"x": torch.tensor([[0.0]])}}
    for model in (saved["whole"], rebuilt):
        torch.testing.assert_close(model(obs), {"state": torch.tensor([[1, 1.5]]), "a.b": {"x": -torch.ones(1, 1)}})
        model[0].update(obs)
        assert (model[0]["state"].count, model[0]["a.b", "x"].mean) == (3, pytest.approx(4 / 3))
