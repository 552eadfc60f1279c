"""The row after a flag opens an episode, in every stage and unit, whatever the ids say."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support import reference
from tests.support.grid import SAMPLERS, UNITS, check, fill, sequences
from tests.support.streams import by_lane, column, episode, ragged, sizes, to_item, to_items, to_rows


class LoseLives(fb.Pipe):
    """Flags each fourth step, and leaves the ids."""

    def next(self):
        steps = next(self.source)
        return steps.clone(False).set("terminated", steps["step_id"] % 4 == 3)


def lives():
    """10 games of 3 lives of 4 steps."""
    rows = [row for game in range(10) for row in episode([1] * 12, "terminated", number=game, first_obs=12.0 * game)]
    return LoseLives(to_items(rows, (5, 1, 9)))


@pytest.mark.parametrize("unit", [fb.Episodes(), fb.Sequences(4, stride=4), fb.Sequences(4, stride=3)], ids=repr)
def test_each_life_is_an_episode_of_the_buffer(unit):
    batch = fb.fill(lives(), fb.ReplayBuffer(120, unit=unit, seed=0)).sample(2000)
    assert batch["index"].unique(dim=0).tolist() == torch.arange(120).view(30, 4).tolist()
    assert (batch["is_first"] == torch.tensor([True, False, False, False])).all()


def test_sequences_cross_from_one_life_into_the_next():
    batch = fb.fill(lives(), fb.ReplayBuffer(120, unit=fb.Sequences(6, cross_episodes=True), seed=0)).sample(5000)
    assert batch["index"][:, 0].unique().tolist() == list(range(115))
    assert torch.equal(batch["is_first"], batch["index"] % 4 == 0)
    assert torch.equal(batch["step_id"], batch["index"] % 12)


def test_each_life_is_an_episode_of_the_stages_and_the_audit():
    stats = fb.EpisodeStats(lives())
    unrolls = torch.cat(list(fb.Unroller(stats, 5)))
    assert (list(stats.returns), list(stats.lengths)) == ([4] * 30, [4] * 30)
    assert unrolls["is_first"].flatten().tolist() == [True, False, False, False] * 30
    assert column(list(fb.FrameSkip(lives(), 3)), "reward") == [3, 1] * 30
    for source in (lives(), fb.StepMerger(lives(), 3), fb.StepMerger(lives(), 2, stride=2)):
        assert fb.audit(source).summary["episodes"] == "30 terminated and 0 truncated, of 4 to 4 steps"


def test_each_life_is_a_whole_episode_of_a_dataset(tmp_path):
    reader = fb.read_minari(fb.write_minari(lives(), tmp_path / "lives", partial=False))
    assert [item["step_id"].tolist() for item in reader] == [[0, 1, 2, 3]] * 30


@st.composite
def with_ids_that_run_on(draw, **options):
    """A stream with no breaks, the same with ids that run on after some flags, and the ids that may be left out."""
    rows, changed = draw(ragged(breaks=False, **options)), {}
    without = draw(st.sampled_from([(), ("episode_id",)]))
    for lane in by_lane(rows).values():
        number, step = 0, 0
        for row in lane:
            changed[row["action"]] = row | {"episode_id": number, "step_id": step}
            step += 1
            if reference.flagged(row):
                choices = [(number + 1, 0), (number, 0), (number, step), *[(number + 1, step)] * (step > 1)]
                number, step = draw(st.sampled_from(choices))
    return rows, [changed[row["action"]] for row in rows], without


def resumed_after_each_item(build, items):
    """What a stage emits if it is built anew from its state after each item."""
    emitted, state = [], build(items).state_dict()
    while True:
        (stage := build(items)).reset(state)
        if (item := next(stage, None)) is None:
            return emitted
        emitted.append(item)
        state = stage.state_dict()


@given(with_ids_that_run_on(), sizes, st.integers(1, 4), st.integers(1, 3))
def test_stages_give_what_they_give_for_ids_that_restart(streams, cut, n, stride):
    clean, rows, without = streams
    items = to_items(rows, cut, without=without)
    merged = resumed_after_each_item(lambda items: fb.StepMerger(items, n, gamma=1, stride=stride), items)
    expected = reference.merged(clean, n, 1, stride)
    assert sorted((row["action"], row["span"]) for row in to_rows(merged)) == sorted(
        (row["action"], row["span"]) for row in expected
    )
    skipped = column(resumed_after_each_item(lambda items: fb.FrameSkip(items, n), items), "action")
    whole = [steps for steps in reference.windows(clean, n, n) if len(steps) == n or reference.flagged(steps[-1])]
    assert sorted(skipped) == sorted(steps[0]["action"] for steps in whole)

    unrolls = torch.cat(resumed_after_each_item(lambda items: fb.Unroller(items, n, batch_size=2), items))
    assert sorted(unrolls["action"][unrolls["is_first"]].tolist()) == [r["action"] for r in clean if not r["step_id"]]

    episodes = []
    resumed_after_each_item(lambda items: fb.EpisodeStats(items, episodes.append), items)
    assert [(each["env_id"], each["return"], each["length"]) for each in episodes] == reference.episodes(clean)


@pytest.mark.parametrize("unit", [*UNITS, "long"])
@settings(max_examples=settings().max_examples // 3)
@given(with_ids_that_run_on(lanes=(0,), least=20), sizes, st.integers(8, 30), st.sampled_from(list(SAMPLERS)))
def test_units_give_what_they_give_for_ids_that_restart(unit, tmp_path_factory, streams, cut, capacity, sampler):
    clean, rows, without = streams
    unit, starts = UNITS.get(unit) or sequences(6, stride=2, cross_episodes=True)
    buffer, loaded = (fb.ReplayBuffer(capacity, sampler=SAMPLERS[sampler], unit=unit, seed=0) for _ in range(2))
    fill(buffer, rows, cut, without)
    fb.load(loaded, fb.save(buffer, tmp_path_factory.mktemp("saved")))
    for each in (buffer, loaded):
        check(each, clean[-capacity:], starts(clean[-capacity:]))
    buffer._fb_internals.counters.dirty = 1  # As an interrupted add leaves it.
    check(buffer, clean[-capacity:], starts(clean[-capacity:]))


def test_a_life_whose_first_row_is_lost_is_no_whole_episode():
    rows = to_rows(list(lives()))
    stats = fb.EpisodeStats([to_item(rows[:4] + rows[5:12])])
    buffer = fb.fill(stats, fb.ReplayBuffer(20, unit=fb.Episodes(), seed=0))
    assert stats.episodes == 2
    assert buffer.sample(100)["step_id"][:, 0].unique().tolist() == [0, 8]


def test_the_lanes_of_a_large_item_are_remembered_while_small_items_pass():
    ends = [row | {"step_id": 0} for lane in range(1000) for row in episode([1], "terminated", lane=lane)]
    items = [to_item(ends), to_item(episode([1], lane=-1)), to_item([row | {"step_id": 1} for row in ends])]
    stats = fb.EpisodeStats(items)
    list(stats)
    assert stats.episodes == 2000


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda stage: pickle.loads(pickle.dumps(stage))])
def test_a_copy_of_a_stage_knows_where_the_life_began(duplicate):
    stage = fb.StepMerger(list(lives()), 2, stride=3)
    first = [next(stage) for _ in range(4)]
    assert column(first + list(duplicate(stage)), "step_id") == [0, 3, 4, 7, 8, 11] * 10


def scored_out_of_sight():
    rows = episode([1] * 16, "terminated") + episode([1] * 15, "terminated", number=1)
    return (item for item in fb.RewardSignals(to_items(rows), {"env": fb.Extrinsic(strength=10)}))


def test_stages_find_the_envs_own_reward_in_the_rows():
    stats = fb.EpisodeStats(scored_out_of_sight())
    list(stats)
    assert list(stats.returns) == [16, 15]

    stats = fb.EpisodeStats(fb.FrameSkip(scored_out_of_sight(), 4))
    assert column(list(stats), "reward") == [40] * 7 + [30]
    assert list(stats.returns) == [16, 15]


def test_a_released_checkpoint_of_lives_gives_them_all():
    """`stored/checkpoint_v1_lives` was saved when only a game's first life counted as an episode."""
    buffer = fb.open_buffer(Path(__file__).parents[1] / "stored/checkpoint_v1_lives")
    assert buffer.sample(2000)["index"].unique().tolist() == list(range(120))
