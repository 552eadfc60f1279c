"""Returns, against a row-by-row reference."""

from itertools import pairwise

import torch
from hypothesis import given

import fastrl_buffers as fb
from tests.support import reference
from tests.support.streams import by_lane, column, episode, fractions, sizes, streams, to_item, to_items


@given(streams(), sizes, fractions)
def test_whole_episodes_come_with_their_returns_and_the_others_are_counted(stream, cut, gamma):
    rows, without = stream
    pipe = fb.Returns(to_items(rows, cut, without=without), gamma)
    found = {item["action"][0].item(): item for item in pipe}
    whole = [run for run in reference.runs(rows) if run[0]["step_id"] == 0 and reference.flagged(run[-1])]
    assert sorted(found) == sorted(run[0]["action"] for run in whole)
    for run in whole:
        item, rewards = found[run[0]["action"]], [row["reward"] for row in run]
        to_go = [sum(gamma**k * reward for k, reward in enumerate(rewards[t:])) for t in range(len(run))]
        torch.testing.assert_close(item["return_to_go"], torch.tensor(to_go))
        assert item["episode_return"].tolist() == [sum(rewards)] * len(run)
        assert (item["action"].tolist(), item["reward"].tolist()) == ([row["action"] for row in run], rewards)
    episodes = sum(
        1
        + sum(
            reference.flagged(a) or a["episode_id"] != b["episode_id"] or b["step_id"] == 0 for a, b in pairwise(lane)
        )
        for lane in by_lane(rows).values()
    )
    assert pipe.dropped == episodes - len(whole)


def test_each_signal_has_its_gamma_and_a_lost_life_ends_an_episode():
    item = to_item(episode([1, 2, 4, 8], "truncated"))
    item["reward"], item["terminated"][1] = item["reward"][:, None].repeat(1, 2), True
    assert column(fb.Returns([item], [0.5, 1]), "return_to_go") == [[2, 3], [2, 2], [8, 12], [8, 8]]
