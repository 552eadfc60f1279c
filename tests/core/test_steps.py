"""The rules of the step stream, for every stage that needs time order."""

import itertools
import pickle

import pytest
import torch

import fastrl_buffers as fb
from tests.support.streams import IDS, column, episode, to_item, to_items, to_rows

STAGES = {
    "StepMerger": fb.StepMerger,
    "AdvantageBuffer": lambda source: fb.AdvantageBuffer(source, torch.sin, size=4),
    "Minibatcher": lambda source: fb.Minibatcher(source, 2, sequence_length=2, seed=0),
    "EpisodeStats": fb.EpisodeStats,
}
stages = pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)


@stages
@pytest.mark.parametrize("cut", [(1,), (4,)])
def test_interleaved_envs_without_ids_are_refused(stage, cut):
    a, b = episode([1, 1]), episode([1, 1], first_obs=50.0)
    with pytest.raises(ValueError, match="'env_id'"):
        list(stage(to_items([a[0], b[0], a[1], b[1]], cut, without=IDS)))


def test_nan_observations_do_not_look_like_interleaving():
    items = to_items(episode([1, 1], first_obs=torch.nan), without=IDS)
    assert column(fb.StepMerger(items), "span") == [2, 1]


@stages
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda item: item.exclude("truncated"), "'truncated'"),
        (lambda item: item.set("reward", item["reward"].double()), "'reward'.*float"),
        (lambda item: item.set("reward", item["reward"][:, None]), r"'reward'.* shape"),
        (lambda item: item.set("terminated", item["terminated"].long()), "'terminated'.*bool"),
        (lambda item: item.set("env_id", item["env_id"].int()), "'env_id'.*int64"),
        (lambda item: item.exclude("step_id").set(("step_id", "x"), item["step_id"]), "'step_id'"),
        (lambda item: item.set_non_tensor("note", None), "'note'"),
        (lambda item: item[0], "one batch dimension"),
        (lambda item: (item, 1), "must be a TensorDict"),
    ],
)
@pytest.mark.parametrize("position", [0, 2])
def test_a_bad_item_is_named_and_the_stage_loses_nothing(stage, change, message, position):
    items = to_items(episode([1, 2, 3, 4, 5, 6], "truncated"), (1, 2))
    pipe, found = stage([*items[:position], change(items[position].clone()), *items[position:]]), []
    with pytest.raises((TypeError, ValueError), match=message):
        found.extend(pipe)
    assert to_rows([*found, *pipe]) == to_rows(stage(items))


@pytest.mark.parametrize(
    ("stage", "key"),
    [
        *(("StepMerger", key) for key in ("span", "discount", "mask", "is_first")),
        *(("AdvantageBuffer", key) for key in ("advantage", "value_target")),
        ("Minibatcher", "mask"),
    ],
)
def test_a_users_key_is_never_overwritten(stage, key):
    with pytest.raises(TypeError if key == "is_first" else ValueError, match=f"{stage}.*'{key}'"):
        next(STAGES[stage]([to_item(episode([1, 1])).set(key, torch.ones(2))]))


@pytest.mark.parametrize("without", [IDS, IDS[1:]])
def test_without_step_ids_rows_lost_to_an_interrupt_are_still_a_break(without):
    class Lossy(fb.Pipe):
        def next(self):
            item = next(self.source)
            if item["action"] == 2:
                raise KeyboardInterrupt
            return item

    merger = fb.StepMerger(Lossy(to_items(episode([1] * 5), without=without)))
    with pytest.raises(KeyboardInterrupt):
        next(merger)
    assert column(merger, "span") == [2, 1, 2, 1]


def test_a_source_may_reuse_its_tensors():
    def reusing():
        item = to_item(episode([0]))
        for step in to_items(episode([1, 2, 4], "terminated")):
            yield item.copy_(step)

    assert column(fb.StepMerger(reusing(), gamma=0.5), "reward") == [3, 4, 4]
    assert column(fb.AdvantageBuffer(reusing(), torch.zeros_like, gamma=0.5, lam=1), "advantage") == [3, 4, 4]


def test_nor_does_that_change_a_state():
    item = to_item(episode([1, 2, 4]))
    batches = fb.Minibatcher([item], 3, epochs=2)
    next(batches)
    state = batches.state_dict()
    item["reward"].zero_()
    batches.reset(state)
    assert sorted(next(batches)["reward"].tolist()) == [1, 2, 4]


def test_lost_rows_are_a_break_in_a_lane_that_the_next_item_lacks():
    class Lossy(fb.Pipe):
        def next(self):
            item = next(self.source)
            if item["obs"] == 1:
                raise KeyboardInterrupt
            return item

    own, other = episode([1] * 3), episode([1], "terminated", lane=1, first_obs=9.0)
    merger = fb.StepMerger(Lossy(to_items([*own[:2], *other, own[2]], without=IDS[1:])))
    with pytest.raises(KeyboardInterrupt):
        next(merger)
    assert column(merger, "span") == [1, 1, 1]


@pytest.mark.parametrize("without", [(), ("step_id",)])
@pytest.mark.parametrize(
    "stage", [fb.StepMerger, fb.EpisodeStats, lambda source: fb.Unroller(source, 3, cross_episodes=False)]
)
def test_lanes_that_have_ended_leave_nothing_in_a_stages_state(stage, without):
    rows = [row for lane in range(600) for row in episode([1, 1], "truncated", lane=lane)]
    pipe, sizes = stage(to_items(rows, (2,), without=without)), []
    for _ in range(2):
        assert len(list(itertools.islice(pipe, 280))) == 280
        sizes.append(len(pickle.dumps(pipe.state_dict())))
    assert sizes[1] < sizes[0] + 200
