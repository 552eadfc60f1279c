"""Lanes are told apart whatever their ids are."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fastrl_buffers.kernels import lanes

IDS = st.integers(-9, 9) | st.integers(-9, 9).map(lambda i: i << 40) | st.integers(-(2**63), 2**63 - 1)


@given(st.lists(IDS, min_size=1, max_size=9).flatmap(lambda ids: st.lists(st.sampled_from(ids), max_size=30)))
def test_each_row_is_followed_by_the_next_one_of_its_lane(ids):
    marks = np.zeros(len(ids), lanes.MARK)
    marks["env_id"] = ids
    expected = [ids.index(lane, i + 1) if lane in ids[i + 1 :] else -1 for i, lane in enumerate(ids)]
    assert lanes.following(marks).tolist() == expected
