"""What both writers promise, and the round trip through their readers."""

import pickle
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from torchdata.nodes import Loader

import fastrl_buffers as fb
from fastrl_buffers.datasets import episode_sorter
from fastrl_buffers.datasets.lerobot import new_files
from tests.support import reference
from tests.support.datasets import WRITERS, assert_same, edit_json, varied, writers
from tests.support.streams import column, episode, ragged, sizes, to_item, to_items, to_rows

STORED = Path(__file__).parents[1] / "stored"


@writers
def test_a_round_trip_loses_nothing(write, read, tmp_path):
    steps = varied()
    assert_same(read(write(steps.split(2), tmp_path / "new" / "set")), steps)
    assert_same([steps], varied())


@pytest.mark.parametrize(("name", "read"), [("lerobot_v1", fb.read_lerobot), ("minari_v1", fb.read_minari)])
def test_what_each_version_of_the_notes_stored_still_opens(name, read):
    assert_same(read(STORED / name), varied())


def as_episodes(rows):
    """Each unbroken run, without the two ids that a dataset numbers anew."""
    keys = ("obs", "next_obs", "action", "reward", "terminated", "truncated", "step_id")
    return sorted([[row[key] for key in keys] for row in run] for run in reference.runs(rows))


@pytest.mark.parametrize("kind", ["lerobot", "hdf5"])
@settings(max_examples=40)
@given(ragged(), sizes)
def test_ragged_lanes_are_sorted_into_episodes(kind, rows, sizes):
    write, read = WRITERS[kind]
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(episode_sorter, "BATCH_ITEMS", 2)
        patch.setattr(new_files, "FILE_EPISODES", 3)
        patch.setattr(new_files, "CHUNK_FILES", 2)
        items = list(read(write(to_items(rows, sizes), folder)))
    assert as_episodes(to_rows(items)) == as_episodes(rows)
    assert [set(item["episode_id"].tolist()) for item in items] == [{i} for i in range(len(reference.runs(rows)))]


@writers
def test_a_buffer_that_has_wrapped_is_written_with_or_without_its_partial_episodes(write, read, tmp_path):
    with pytest.warns(UserWarning, match="holds only 150"):
        buffer = fb.fill(fb.GymStepper("CartPole-v1", num_envs=3, seed=0, max_steps=400), fb.ReplayBuffer(150))
    held = as_episodes(to_rows([buffer[:]]))
    assert as_episodes(to_rows(read(write(buffer, tmp_path / "all")))) == held
    whole = [run for run in held if run[0][-1] == 0 and run[-1][4]]
    assert as_episodes(to_rows(read(write(buffer, tmp_path / "whole", partial=False)))) == whole
    assert 0 < len(whole) < len(held) - 3


@writers
def test_an_episode_is_cut_where_next_obs_is_not_the_next_obs(write, read, tmp_path):
    rows = episode([1] * 4, "terminated")
    rows[1]["next_obs"] = 99.0
    with pytest.raises(ValueError, match=r"'next_obs' at step_id 1 .* pass partial=True"):
        write(to_items(rows), tmp_path, partial=False)
    write(to_items(rows), tmp_path, partial=True)
    assert [item["next_obs"].tolist() for item in read(tmp_path)] == [[1, 99], [3, 4]]


@writers
def test_chosen_episodes_and_keys_resume_and_reset(write, read, tmp_path):
    steps = varied()
    make = partial(read, write(steps, tmp_path), [2, 0, 2], keys=[("obs", "camera"), "log_prob"], env_id=4)
    with make() as source, make() as other:
        items = [next(source)]
        other.reset(source.state_dict())
        items += source
        assert to_rows(other) == to_rows(items[1:])
        assert (source.rows, source.episodes, column(Loader(source), "episode_id")[::3]) == (9, [2, 0, 2], [3, 4, 5])
    found = torch.cat(items).exclude("task_index")
    assert set(found.keys()) == set(steps.keys()) - {
        "pixels",
        "next_pixels",
        "next_hidden",
        "info",
        "timestamp",
        "deep",
    }
    assert torch.equal(found["next_obs", "camera"], steps["next_obs", "camera"][[4, 5, 6, 0, 1, 2, 4, 5, 6]])
    assert (list(found["obs"].keys()), set(found["env_id"].tolist())) == (["camera"], {4})
    for wrong, message in (({"episodes": [3]}, "episodes has 3.* 0 to 2"), ({"keys": ["nope"]}, "keys has 'nope'")):
        with pytest.raises(ValueError, match=message):
            read(tmp_path, **wrong)


@writers
def test_nothing_is_overwritten_unasked_or_by_a_write_that_fails(write, read, tmp_path):
    def interrupted():
        yield from to_items(episode([1] * 600, "terminated") + episode([1], number=1))
        raise KeyboardInterrupt

    path = write([to_item(episode([1, 2]))], tmp_path / "set")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write(varied(), path)
    with pytest.raises(FileExistsError, match="is no dataset"):
        write(varied(), tmp_path, overwrite=True)
    for target in (path, tmp_path / "other"):
        with pytest.raises(KeyboardInterrupt):
            write(interrupted(), target, overwrite=True)
    write(read(path), path, overwrite=True)
    assert (column(read(path), "reward"), list(tmp_path.iterdir())) == ([1, 2], [path])
    assert_same(read(write(varied(), path, overwrite=True)), varied())


@writers
@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([], "got no steps"),
        ("some/path", "needs a reader"),
        (fb.GymStepper("CartPole-v1"), "max_steps"),
        ([varied().set("span", torch.ones(7).long())], "before the StepMerger"),
        ([varied().exclude("action")], "needs the key 'action'"),
        ([varied().exclude(("next_obs", "on"))], r"needs \('next_obs', 'on'\)"),
        ([varied().set("wave", torch.ones(7).cfloat())], "cannot store 'wave'"),
        ([varied(), varied().exclude("deep")], "lacks.*deep"),
    ],
)
def test_wrong_steps_are_named_and_leave_nothing(write, read, steps, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        write(steps, tmp_path / "set")
    assert list(tmp_path.iterdir()) == []


def test_notes_of_a_newer_version_are_refused(tmp_path):
    edit_json(WRITERS["lerobot"][0](varied(), tmp_path) / "meta/fastrl_buffers.json", lambda x: x.update(version=3))
    with pytest.raises(ValueError, match=r"fastrl_buffers\.json: its version 3 is unknown; upgrade") as caught:
        fb.read_lerobot(tmp_path)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_missing_dependency_names_its_extra(monkeypatch, tmp_path):
    for module in ("pyarrow.parquet", "minari"):
        monkeypatch.setitem(sys.modules, module, None)
    for kind, extra in (("lerobot", "lerobot"), ("hdf5", "minari")):
        for call in (partial(WRITERS[kind][0], varied()), WRITERS[kind][1]):
            with pytest.raises(ImportError, match=rf"fastrl_buffers\[{extra}\]"):
                call(tmp_path)


@pytest.mark.parametrize("marker", ['{"my": "notes"}', None])
def test_overwrite_spares_a_folder_with_more_than_a_dataset(marker, tmp_path):
    fb.write_minari([varied()], folder := tmp_path / "set")
    mine = folder / ("data/metadata.json" if marker else "train.py")
    mine.write_text(marker or "pass")
    with pytest.raises(FileExistsError, match="is no dataset" if marker else r"also holds \['train.py'\]"):
        fb.write_minari([varied()], folder, overwrite=True)
    assert mine.exists()


@writers
def test_an_endless_stepper_is_refused_behind_our_stages(write, read, tmp_path):
    with pytest.raises(ValueError, match="this GymStepper does not"):
        write(fb.EpisodeStats(fb.GymStepper("CartPole-v1")), tmp_path / "set")


@writers
def test_an_interrupted_write_takes_its_bar_off_the_screen(write, read, tmp_path, monkeypatch, capsys):
    def interrupt(parts):
        raise KeyboardInterrupt

    monkeypatch.setattr(episode_sorter, "BATCH_ITEMS", 1)
    monkeypatch.setattr(episode_sorter, "_join_and_clear", interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:  # Like a notebook, it keeps the traceback.
        write(varied().split(2), tmp_path, progress=True)
    *_, drawn, erased, rest = capsys.readouterr().err.split("\r")
    assert caught.traceback
    assert (drawn[:6], erased.strip(), rest) == ("write_", "", "")
