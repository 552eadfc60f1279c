"""Text and ragged leaves in every stage."""

import copy

import pytest
import torch

import fastrl_buffers as fb

from ..support.devices import DEVICE
from ..support.ragged import assert_entries_fit, plain, steps


def critic(obs):
    return obs["units"].lengths().float() + obs["task"].lengths()


class Passing(fb.Pipe):
    def next(self):
        return next(self.source)


def rollouts(source):
    return fb.AdvantageBuffer(source, critic, size=10)


STAGES = {
    "own": Passing,
    "map": lambda source: Passing(source).map(lambda item: {"said": item["obs", "task"].tolist()}),
    "filter": lambda source: Passing(source).filter(lambda item: item["obs", "task"] != ""),
    "demux": lambda source: Passing(source).demux(2, lambda item: item["env_id"])[1],
    "merger": lambda source: fb.StepMerger(source, 3),
    "custom merge": lambda source: fb.StepMerger(source, 3, merge=lambda window, gamma: fb.first_last(window, gamma)),
    "frame skip": lambda source: fb.FrameSkip(source, 2),
    "unroller": lambda source: fb.Unroller(source, 4),
    "returns": fb.Returns,
    "rollouts": rollouts,
    "minibatches": lambda source: fb.Minibatcher(rollouts(source), 4, epochs=2, seed=0),
    "sequences": lambda source: fb.Minibatcher(rollouts(source), 2, sequence_length=3, seed=0),
    "nan guard": fb.NanGuard,
    "statistics": fb.EpisodeStats,
    "scaling": fb.ScaleRewards,
    "interleave": lambda source: fb.Interleave([source, steps(count=3)]),
    "prefetch": fb.Prefetch,
    "store": lambda source: fb.Store(source, fb.ReplayBuffer(9)),
    "replay": lambda source: fb.ExperienceReplay(source, fb.ReplayBuffer(9, seed=0), 5, steps_per_batch=2),
}


def dense(item):
    return item.exclude(*(key for key, leaf in item.items(True, True) if isinstance(leaf, fb.Ragged)))


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_keeps_each_rows_entries_also_across_a_checkpoint(stage, tmp_path):
    with STAGES[stage](steps(count=24)) as pipe, STAGES[stage](steps(count=24)) as resumed:
        first = [next(pipe) for _ in range(2)]
        fb.save(pipe, tmp_path)
        fb.load(resumed, tmp_path)
        rest, resumed_rest = list(pipe), list(resumed)
    for item in (*first, *rest, *resumed_rest):
        assert_entries_fit(item)
    assert len(rest) == len(resumed_rest) > 0
    assert all((dense(one) == dense(other)).all() for one, other in zip(rest, resumed_rest))


@pytest.mark.parametrize("stage", sorted(STAGES.keys() - {"prefetch"}))
def test_a_write_to_an_items_values_reaches_no_other_item(stage):
    source = steps(count=24)
    pipe = STAGES[stage](Passing(source).map(lambda item: item))
    next(pipe)
    for item in copy.deepcopy(pipe):
        assert_entries_fit(item)
        item["obs", "units"].flat()[0].zero_()
    assert_entries_fit(torch.cat(source))


@pytest.mark.device
@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_keeps_the_entries_on_their_device(stage):
    with STAGES[stage]([item.to(DEVICE) for item in steps()]) as pipe:
        item = next(pipe)
    assert item["obs", "units"].flat()[0].device == item["reward"].device
    assert_entries_fit(item)


@pytest.mark.device
@pytest.mark.parametrize("unit", [None, fb.NStep(3), fb.Sequences(3)], ids=repr)
@pytest.mark.parametrize("argument", ["device", "storage_device"])
def test_samples_go_to_a_device(argument, unit):
    buffer = fb.ReplayBuffer(15, unit=copy.deepcopy(unit), **{argument: DEVICE})
    for item in steps():
        buffer.add(item)
    batch = copy.deepcopy(buffer).sample(6)
    assert {each.device.type for each in (*batch["action"].flat(), *batch["action"].padded())} == {
        torch.device(DEVICE).type
    }
    assert_entries_fit(batch)


def test_advantages_are_those_of_the_same_values_from_dense_rows():
    def with_dense_obs(item):
        return dense(item).set("obs", critic(item["obs"])).set("next_obs", critic(item["next_obs"]))

    expected = next(fb.AdvantageBuffer(map(with_dense_obs, steps()), lambda obs: obs, size=10))
    torch.testing.assert_close(next(rollouts(steps()))["advantage"], expected["advantage"])


def test_rows_without_ids_are_checked_for_jumps_in_their_text():
    def rows(*pairs):
        flags = {"reward": torch.ones(1), "terminated": torch.tensor([False]), "truncated": torch.tensor([False])}
        return [{"obs": fb.Ragged([obs]), "next_obs": fb.Ragged([after])} | flags for obs, after in pairs]

    assert plain(next(fb.StepMerger(rows("ab", "bc"), 2))["next_obs"]) == ["c"]
    with pytest.raises(ValueError, match="needs time order"):
        next(fb.StepMerger(rows("ab", "cd"), 2))


def test_nan_guard_finds_the_row_of_a_ragged_value():
    items = steps()
    items[1]["obs", "units"].flat()[0][-1, 1] = torch.inf
    with pytest.raises(ValueError, match="holds inf at env_id 1, episode_id 0, step_id 1"):
        list(fb.NanGuard(items))
