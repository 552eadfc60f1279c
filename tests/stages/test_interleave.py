from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support import reference
from tests.support.envs import Counting
from tests.support.streams import IDS, by_lane, column, episode, ragged, sizes, to_items, to_rows


@given(st.lists(ragged(lanes=(0, 1, -1, 7)), min_size=1, max_size=3), sizes)
def test_each_sources_lanes_stay_apart(streams, sizes):
    found = to_rows(fb.StepMerger(fb.Interleave([to_items(rows, sizes) for rows in streams]), 3, gamma=0.5))
    for i, rows in enumerate(streams):
        own = [row | {"env_id": row["env_id"] // len(streams)} for row in found if row["env_id"] % len(streams) == i]
        assert by_lane(own) == by_lane(reference.merged(rows, 3, 0.5))


def test_sources_take_turns_resume_and_may_lack_ids():
    def build():
        return fb.Interleave([to_items(episode([1, 2, 3]), without=IDS), to_items(episode([10]))])

    assert [(row["env_id"], row["step_id"]) for row in to_rows(build())] == [(0, 0), (1, 0), (0, 1), (0, 2)]
    pipe, fresh = build(), build()
    next(pipe)
    fresh.reset(pipe.state_dict())
    assert column(fresh, "reward") == column(pipe, "reward") == [10, 2, 3]
    pipe.reset()
    assert column(pipe, "reward") == [1, 10, 2, 3]


def test_find_and_close_reach_every_source_and_a_running_one_is_not_restarted():
    envs = [Counting(9), Counting(9)]
    steppers = [fb.GymStepper(env) for env in envs]
    next(steppers[0])
    with fb.EpisodeStats(fb.Interleave([steppers[0], fb.NanGuard(steppers[1])])) as pipe:
        assert column(islice(pipe, 2), "step_id") == [1, 0]
        assert pipe.find(fb.NanGuard).source is steppers[1]
    assert [env.closes for env in envs] == [1, 1]
    with pytest.raises(RuntimeError, match="closed"):
        next(pipe)
