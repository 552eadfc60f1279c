"""optimize_memory: rows read back bit for bit, and equal frames are stored once."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support.buffers import add_atari_stacks, frames_used


def images(numbers):
    return torch.tensor(numbers, dtype=torch.uint8)[..., None, None].repeat_interleave(5, -1).repeat_interleave(5, -2)


@pytest.mark.parametrize(
    ("capacity", "steps", "frames"),
    [
        (5, [(1, 2), (100, 101)], 4),
        (3, [(0, 1), (1, 2), (2, 3), (3, 4)], 4),
        (5, [(3, 4), (50, 51)], 4),
        (4, [([1, 1, 1], [1, 1, 2]), ([1, 1, 2], [1, 2, 3]), ([9, 9, 9], [9, 9, 8])], 5),
        (2, [([1, 1, 1], [1, 1, 2]), ([1, 1, 2], [1, 2, 3]), ([9, 9, 9], [9, 9, 8]), ([9, 9, 8], [9, 8, 7])], 3),
    ],
)
def test_equal_frames_are_stored_once_and_read_back_exactly(capacity, steps, frames):
    buffer = fb.ReplayBuffer(capacity, optimize_memory=True)
    for count, (obs, next_obs) in enumerate(steps, 1):
        buffer.add({"obs": images([obs]), "next_obs": images([next_obs])})
        for key, expected in zip(("obs", "next_obs"), zip(*steps[:count][-capacity:])):
            assert torch.equal(buffer[:][key], images(expected))
    assert frames_used(buffer) == frames


def test_bits_are_kept_where_values_are_equal_or_too_large_for_a_float():
    bits = torch.tensor([0, -(2**31), 0x7FC00000, 0x7FC00001], dtype=torch.int32)[:, None].repeat(1, 8)
    large = torch.tensor([16_777_216, 16_777_217] * 2)[:, None].repeat(1, 4)
    item = {"obs": bits.view(torch.float32), "next_obs": bits.flip(0).view(torch.float32), "x": large, "next_x": large}
    buffer = fb.ReplayBuffer(4, optimize_memory=True)
    buffer.add(item)
    assert all(torch.equal(buffer[:][key].view(torch.int32), leaf.view(torch.int32)) for key, leaf in item.items())


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=4),
    st.sampled_from([torch.uint8, torch.bool, torch.bfloat16, torch.float32, torch.complex64]),
    st.sampled_from([0, 1, -1, None]),
    st.integers(1, 12),
    st.lists(st.integers(0, 15), min_size=1, max_size=8),
    st.sampled_from([2, 200]),
)
def test_agrees_with_a_plain_buffer(shape, dtype, axis, capacity, counts, values):
    pooled, plain = fb.ReplayBuffer(capacity, optimize_memory=True, frame_axis=axis), fb.ReplayBuffer(capacity)
    for count in counts:
        leaves = torch.randint(values, (count + 2, *shape)).to(dtype)
        item = {"obs": {"a": leaves[:-2], "alone": leaves[1:-1]}, "next_obs": {"a": leaves[2:]}}
        for buffer in (pooled, plain):
            buffer.add(item)
        torch.testing.assert_close(pooled[:].to_dict(), plain[:].to_dict(), atol=0, rtol=0)
        assert pooled[:0].shape == (0,)
        pooled = copy.deepcopy(pooled)


def test_frames_that_have_left_make_room():
    buffer = fb.ReplayBuffer(20, optimize_memory=True)
    for _ in range(300):
        buffer.add({"obs": torch.rand(3, 2, 3, 3), "next_obs": torch.rand(3, 2, 3, 3)})
    assert frames_used(buffer) == 80
    assert buffer._fb_internals._ring.table._pools["obs"]._state[0] <= 80 + 12
    buffer.clear()
    assert frames_used(buffer) == 0


@pytest.mark.long
@pytest.mark.parametrize("axis", [0, -1])
def test_merged_pong_stacks_take_about_one_frame_a_row(axis):
    pooled, plain = fb.ReplayBuffer(500, optimize_memory=True, frame_axis=axis), fb.ReplayBuffer(500)
    add_atari_stacks("Pong", axis, pooled, plain)
    assert plain[:]["truncated"].any()
    assert (pooled[:] == plain[:]).all()
    assert 250 < frames_used(pooled) <= 1.05 * 500


def test_a_wrong_axis_is_named():
    with pytest.raises(ValueError, match=r"frame_axis=3 is not an axis of 'obs'.*\[4, 5, 5\]"):
        fb.ReplayBuffer(9, optimize_memory=True, frame_axis=3).add({"obs": torch.zeros(1, 4, 5, 5)})
