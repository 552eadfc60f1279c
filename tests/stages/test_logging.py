"""What a lab logs: EpisodeStats' info, lost lives, `scalars` and Progress."""

import json
from itertools import pairwise

import pytest
import torch
from hypothesis import given

import fastrl_buffers as fb
from tests.support import reference
from tests.support.devices import DEVICE, devices, no_waiting
from tests.support.envs import Counting, CountingTensors
from tests.support.streams import episode, ragged, sizes, to_item, to_items, to_rows


def with_info(items, **functions):
    return [item.update({"info": {name: function(item) for name, function in functions.items()}}) for item in items]


@given(ragged(), sizes)
def test_each_episode_has_its_last_value_and_whether_that_was_ever_set(rows, item_sizes):
    items = with_info(
        to_items(rows, item_sizes), success=lambda item: item["reward"] > 5, length=lambda item: item["action"]
    )
    episodes = []
    stats = fb.EpisodeStats(items, episodes.append, info=["success", "length"])
    list(stats)
    runs = {run[-1]["action"]: run for run in reference.runs(rows)}
    for found in episodes:
        run = runs[found["info/length"]][-found["length"] :]
        assert found["return"] == sum(row["reward"] for row in run)
        assert found["success"] is (run[-1]["reward"] > 5)
        assert found["success_once"] is any(row["reward"] > 5 for row in run)
    list(plain := fb.EpisodeStats(items))
    assert len(episodes) == plain.episodes
    assert list(stats.recent_info.get("success", ())) == [found["success"] for found in episodes]


@devices
def test_a_simulators_info_is_counted_and_goes_through_a_checkpoint(device, tmp_path):
    def build():
        return fb.EpisodeStats(fb.GymStepper(CountingTensors(device), max_steps=18, info={"t": 0}), info=["t"])

    list(stats := build())
    fb.save(stats, tmp_path)
    fb.load(loaded := build(), tmp_path)
    numbers = fb.scalars(loaded, {"loss": torch.tensor(0.5)})
    assert numbers["episodes/t"] == numbers["episodes/length"] == 18 / 11
    assert json.loads(json.dumps(numbers)) == fb.scalars(stats) | {"loss": 0.5}


def test_an_entry_that_the_stepper_does_not_record_is_named():
    with pytest.raises(ValueError, match="'success' in info, but the rows' info has only \\['t'\\]"):
        next(fb.EpisodeStats(fb.GymStepper(Counting, info={"t": 0}), info=["success"]))


@given(ragged(), sizes)
def test_a_row_is_terminated_just_where_it_has_fewer_lives_than_the_step_before(rows, item_sizes):
    items = with_info(to_items(rows, item_sizes), lives=lambda item: item["reward"].long())
    lost = {
        row["action"]
        for run in reference.runs(rows)
        for before, row in pairwise(run)
        if row["reward"] < before["reward"]
    }
    found = to_rows([item.exclude("info") for item in fb.EpisodicLife(items)])
    assert found == [row | {"terminated": row["terminated"] or row["action"] in lost} for row in rows]


def test_episodic_life_says_how_to_record_lives():
    with pytest.raises(ValueError, match=r"give the stepper info=\{'lives': 0\}"):
        next(fb.EpisodicLife([to_item(episode([1]))]))


def test_progress_shows_steps_and_the_return_and_a_checkpoint_ignores_it(capsys, tmp_path):
    def build():
        return fb.Minibatcher(fb.EpisodeStats(fb.GymStepper(lambda: Counting(2, rewards=[3.5]), max_steps=10)), 1)

    next(first := build())
    fb.save(first, tmp_path)
    fb.load(shown := fb.Progress(build(), "run"), tmp_path)
    assert len(list(shown)) == 9
    lines = capsys.readouterr().err.strip().split("\r")
    assert "1/10" in lines[0]
    assert lines[-1].startswith("run: 100%")
    assert "step/s, return=7]" in lines[-1]
    list(fb.Progress([to_item(episode([1]))] * 3))
    assert capsys.readouterr().err.split("\r")[-1].startswith("3item")


@pytest.mark.device
def test_progress_does_not_wait_for_a_device():
    next(steps := fb.Progress(fb.EpisodeStats(fb.GymStepper(CountingTensors(DEVICE)))))
    with no_waiting(DEVICE):
        steps._next_drawing = 0
        next(steps)


def test_scalars_flattens_nested_dicts():
    assert fb.scalars({"loss": {"q": torch.tensor(0.5)}, "step": 3}) == {"loss/q": 0.5, "step": 3}
