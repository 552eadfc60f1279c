"""A buffer pickles a plain state with a version. `tests/project/test_old_pickles.py` loads the stored ones."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces

import fastrl_buffers as fb
from fastrl_buffers import sb3
from fastrl_buffers.replay.parts import new_part
from tests.support.pickled import BUFFERS, feed, filled


def rows_of(buffer):
    return getattr(buffer, "buffer", buffer)


def assert_same_from_here_on(one, other):
    one, other = (rows_of(feed(buffer, range(70, 90))) for buffer in (one, other))
    torch.testing.assert_close(one[:].to_dict(), other[:].to_dict())
    torch.testing.assert_close(one.sample(50).to_dict(), other.sample(50).to_dict())


@pytest.mark.parametrize("name", BUFFERS)
def test_a_pickle_names_no_class_of_this_package_but_the_buffers(name):
    named = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            found = super().find_class(module, name)
            if module.startswith("fastrl_buffers"):
                named.add(found)
            return found

    twin = Recording(io.BytesIO(pickle.dumps(filled(name)))).load()
    assert fb.ReplayBuffer in named
    assert named <= {fb.ReplayBuffer, sb3.ReplayBuffer, new_part}
    assert_same_from_here_on(twin, filled(name))


@pytest.mark.parametrize("name", ["prioritized", "sb3"])
def test_a_pickle_from_a_later_release_is_refused(name):
    state = filled(name).__getstate__()
    state["_fb_pickled"]["version"] = 99
    buffer = object.__new__(type(filled(name)))
    with pytest.raises(ValueError, match=r"format version 99, not \d; upgrade fastrl_buffers"):
        buffer.__setstate__(state)


class Noting:
    def __setstate__(self, state):
        super().__setstate__(state)
        self.restored = True


class Mine(Noting, fb.ReplayBuffer):
    pass


class MineForSb3(Noting, sb3.ReplayBuffer):
    pass


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
@pytest.mark.parametrize("subclass", [Mine, MineForSb3])
def test_a_subclass_keeps_its_rows_and_attributes(subclass, duplicate):
    if issubclass(subclass, sb3.ReplayBuffer):
        buffer = subclass(100, spaces.Box(0, 99, (2, 5)), spaces.Discrete(99), "cpu", 2, n_steps=3, gamma=0.5, seed=0)
    else:
        buffer = subclass(100, sampler=fb.Prioritized(), unit=fb.Sequences(3), seed=0)
    buffer.note = "mine"
    twin = duplicate(feed(buffer, range(70)))
    assert (twin.note, twin.restored) == ("mine", True)
    assert_same_from_here_on(twin, buffer)


def test_a_pickle_holds_the_rows_and_not_the_free_room():
    buffer = fb.ReplayBuffer(100_000)
    buffer.add({"obs": np.ones((10, 100))})
    assert len(pickle.dumps(buffer)) < 20_000


def test_a_copy_still_refuses_rows_without_ids_that_do_not_go_on_from_its_last():
    def rows(first):
        obs, no = torch.arange(first, first + 3.0), torch.zeros(3, dtype=torch.bool)
        return {"obs": obs, "next_obs": obs + 1, "terminated": no, "truncated": no}

    buffer = fb.ReplayBuffer(20, unit=fb.Sequences(2))
    buffer.add(rows(0))
    with pytest.raises(ValueError, match="needs time order"):
        copy.deepcopy(buffer).add(rows(100))
