"""Users' samplers, Recent and OnlineQueue. `test_grid.py` checks their draws under every unit."""

import copy
import pickle

import numpy as np
import pytest
import torch

import fastrl_buffers as fb
from tests.support.graphs import InTurn


class Returning(fb.Sampler):
    def __init__(self, result):
        self.result = result

    def draw(self, count, size, rng):
        return self.result


def filled(sampler, **options):
    buffer = fb.ReplayBuffer(5, sampler=sampler, seed=0, **options)
    buffer.add({"x": torch.arange(8)})
    return buffer


def drawn(buffer, count):
    return buffer.sample(count)["x"].tolist()


@pytest.mark.parametrize("positions", [[4, 0], (4, 0), torch.tensor([4, 0]), np.uint8([4, 9, 0])[::2]])
def test_position_0_is_the_oldest_row(positions):
    assert drawn(filled(Returning(positions)), 2) == [7, 3]
    assert filled(Returning((positions, [2, 0.5]))).sample(2)["weight"].tolist() == [2, 0.5]


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        ([0, 5], IndexError, "Returning.draw returned the position 5, but positions go from 0 to size - 1 = 4"),
        ([-1, 0], IndexError, "position -1"),
        (np.uint64([0, 2**63]), IndexError, f"position {2**63}"),
        ([0.0, 1.0], TypeError, "integer positions, not float"),
        ([True, False], TypeError, "integer positions, not bool"),
        ([0], ValueError, r"count=2 positions, not the shape \[1\]"),
        (None, TypeError, "Returning.draw"),
        (([0, 1], [1]), ValueError, "2 real weights"),
        (([0, 1], [1, np.nan]), ValueError, "the weight nan"),
    ],
)
def test_a_wrong_draw_is_named(result, error, message):
    with pytest.raises(error, match=message):
        filled(Returning(result)).sample(2)


def test_a_samplers_state_is_in_checkpoints_and_pickles(tmp_path):
    buffer = filled(InTurn())
    assert drawn(buffer, 2) == [3, 4]
    fb.save(buffer, tmp_path)
    loaded = fb.ReplayBuffer(5, sampler=InTurn())
    fb.load(loaded, tmp_path)
    for each in (loaded, fb.open_buffer(tmp_path, sampler=InTurn()), pickle.loads(pickle.dumps(buffer)), buffer):
        assert drawn(each, 4) == [5, 6, 7, 3]
    with pytest.raises(ValueError, match="has_state_dict was True"):
        fb.load(fb.ReplayBuffer(5, sampler=Returning([0])), tmp_path)


def test_the_window_can_be_set_and_is_restored(tmp_path):
    buffer = filled(fb.Recent(99))
    assert set(drawn(buffer, 200)) == {3, 4, 5, 6, 7}
    buffer.sampler.window = 2
    with pytest.raises(ValueError, match="window"):
        buffer.sampler.window = 0
    loaded = fb.ReplayBuffer(5, sampler=fb.Recent(99))
    fb.load(loaded, fb.save(buffer, tmp_path))
    for each in (buffer, loaded, fb.open_buffer(tmp_path)):
        assert set(drawn(each, 200)) == {6, 7}


def test_a_queue_keeps_its_place_in_copies_and_checkpoints(tmp_path):
    buffer = filled(fb.OnlineQueue(fb.Recent(1)))
    assert drawn(buffer, 2) == [3, 4]
    for each in (copy.deepcopy(buffer), fb.open_buffer(fb.save(buffer, tmp_path)), buffer):
        assert drawn(each, 5) == [5, 6, 7, 7, 7]


def test_copies_of_a_memmap_buffer_share_one_queue(tmp_path):
    with filled(fb.OnlineQueue(), memmap_dir=tmp_path) as buffer:
        assert drawn(buffer, 2) + drawn(pickle.loads(pickle.dumps(buffer)), 2) + drawn(buffer, 1) == [3, 4, 5, 6, 7]


def test_a_queue_falls_back_on_priorities():
    buffer = filled(fb.OnlineQueue(fb.Prioritized(eps=0)))
    buffer.update_priority(buffer.indices, [0, 1, 0, 0, 0])
    assert drawn(buffer, 8) == [3, 4, 5, 6, 7, 4, 4, 4]


def test_starts_go_back_into_the_queue_if_its_fallback_fails():
    buffer = filled(fb.OnlineQueue(Returning([99])))
    with pytest.raises(IndexError, match="position 99"):
        buffer.sample(6)
    assert drawn(buffer, 5) == [3, 4, 5, 6, 7]
