"""Copying, listing, dropping, splitting, merging and appending, in Python and with the command."""

import json

import av
import gymnasium as gym
import minari
import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers.cli import main
from tests.support.datasets import SAMPLES, assert_same, copy_of, samples, varied
from tests.support.lerobot import G1, files_of, moving


def command(*arguments):
    return main(list(map(str, arguments)))


def rows_of(source):
    return torch.cat(list(source)).exclude("task_index")


def packets_of(files):
    found = []
    for file in sorted(files):
        with av.open(file) as video:
            found += [bytes(packet) for packet in video.demux(video=0) if packet.size]
    return found


@pytest.mark.long
@samples
def test_a_real_recording_is_copied_with_its_names_and_its_encoded_video(tmp_path, capsys):
    assert command("convert", G1, tmp_path, "--to", "lerobot", "--episodes", 29, 30) == 0
    assert "writing LeRobot v3.0" in capsys.readouterr().out
    old, new = (json.loads((root / "meta/info.json").read_text()) for root in (G1, tmp_path))
    assert [new[name] for name in ("robot_type", "fps", "features")] == [old["robot_type"], 30, old["features"]]
    assert packets_of(tmp_path.rglob("*.mp4")) == packets_of(G1.rglob("*.mp4"))
    source, copy = fb.read_lerobot(G1, [29, 30], image_size=(24, 32)), fb.read_lerobot(tmp_path, image_size=(24, 32))
    assert copy.tasks == source.tasks
    assert_same(copy, rows := rows_of(source))
    torch.testing.assert_close(copy.stats["action", "mean"], rows["action"].mean(0))


@samples
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_whole_copy_keeps_the_statistics_and_a_part_keeps_its_frames(version, tmp_path):
    sample = SAMPLES / f"lerobot/{version}_mixed"
    copy = fb.read_lerobot(fb.write_lerobot(fb.read_lerobot(sample), tmp_path / "all"))
    torch.testing.assert_close(copy.stats.to_dict(), fb.read_lerobot(sample).stats.to_dict())
    part = fb.read_lerobot(fb.write_lerobot(fb.read_lerobot(sample).without([0]), tmp_path / "part"))
    assert part.episode_table() == [{"episode": 0, "length": 7, "return": 21, "task": "push"}]
    assert_same(part, rows_of(fb.read_lerobot(sample, [1])))


def test_names_pass_through_a_stage(tmp_path):
    names = {"robot_type": "arm", "features": {"action": {"names": ["elbow"]}}}
    steps = fb.GymStepper("Pendulum-v1", max_steps=5)
    first = fb.read_lerobot(fb.write_lerobot(steps, tmp_path / "a", 20, "swing", metadata=names))
    second = fb.read_lerobot(fb.write_lerobot(fb.NanGuard(first), tmp_path / "b"))
    assert (second.metadata["robot_type"], second.metadata["features"]["action"]["names"]) == ("arm", ["elbow"])
    assert (second.fps, second.tasks) == (20, {0: "swing"})


def test_minari_to_minari_keeps_the_spec_and_the_reference_scores(tmp_path):
    fb.write_minari(fb.GymStepper("CartPole-v1", max_steps=30), tmp_path / "a-v0", env="CartPole-v1")
    minari.MinariDataset(tmp_path / "a-v0/data").storage.update_metadata(
        {"ref_min_score": 22.0, "ref_max_score": 500.0}
    )
    fb.write_minari(fb.read_minari(tmp_path / "a-v0"), tmp_path / "b-v0", data_format="arrow")
    copy = minari.MinariDataset(tmp_path / "b-v0/data")
    assert (copy.env_spec.id, copy.storage.metadata["ref_max_score"]) == ("CartPole-v1", 500)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_raw_images_of_an_early_minari_are_read(data_format, tmp_path):
    steps = moving(1, 3).apply(lambda leaf: leaf[:, :, :32] if leaf.ndim == 4 else leaf)
    file = fb.write_minari(steps, tmp_path, data_format=data_format) / "data/metadata.json"
    metadata = json.loads(file.read_text())
    space = minari.serialization.serialize_space(gym.spaces.Box(0, 255, (32, 32, 3), "uint8"))
    del metadata["jpeg_encoding"], metadata["fastrl_buffers"]
    file.write_text(json.dumps(metadata | {"observation_space": space}))
    assert torch.equal(next(fb.read_minari(tmp_path))["next_obs"], steps["next_obs"])


def test_the_command_lists_drops_splits_and_merges(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steps = moving(5, 3)
    fb.write_lerobot(steps.set("reward", steps["episode_id"].float()), "all", 5, "push", video=True)
    assert command("episodes", "all", "--drop", 0, 1, "--drop", 3) == 0
    assert capsys.readouterr().out.split() == "episode length return task 2 3 6 push 4 3 12 push".split()  # noqa: SIM905
    assert command("split", "all", "train", "valid", "--validation", 0.5, "--drop", 2) == 0
    assert command("convert", "train", "valid", "merged") == 0
    train, valid, merged = (
        [row["return"] for row in fb.read_lerobot(name).episode_table()] for name in ("train", "valid", "merged")
    )
    assert (len(valid), merged, sorted(merged)) == (2, train + valid, [0, 3, 9, 12])
    wanted = rows_of(fb.read_lerobot("all", [int(total / 3) for total in merged]))
    assert_same(fb.read_lerobot("merged"), wanted)


@pytest.mark.parametrize("video", [False, True])
@pytest.mark.parametrize("is_copy", [False, True])
def test_an_append_adds_episodes_and_tasks(video, is_copy, tmp_path):
    root, more = fb.write_lerobot(varied(), tmp_path / "set", 5, "old", video=video), varied()
    if is_copy:
        more = fb.read_lerobot(fb.write_lerobot(more, tmp_path / "more", 5, "new", video=video))
    fb.write_lerobot(more, root, task="new", append=True)
    assert [row["task"] for row in fb.read_lerobot(root).episode_table()] == ["old"] * 3 + ["new"] * 3
    assert_same(fb.read_lerobot(root), rows_of(fb.concat([[varied()], [varied()]])))
    assert fb.read_lerobot(root).stats["action", "arm", "count"] == 14


@samples
def test_steps_are_appended_to_another_programs_dataset(tmp_path):
    root = copy_of("lerobot/v3.0_mixed", tmp_path)
    before = rows_of(fb.read_lerobot(root))
    fb.write_lerobot(fb.NanGuard(fb.read_lerobot(SAMPLES / "lerobot/v3.0_mixed")), root, append=True)
    after = rows_of(fb.read_lerobot(root))
    assert_same([after[:12]], before)
    assert torch.equal(after["action"][12:], before["action"])
    assert (after["obs", "images", "cam"][12:] - before["obs", "images", "cam"].float()).abs().mean() < 3


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [(varied(), {}, "obs"), (moving(1, 2), {"fps": 6}, "fps is 6"), (moving(1, 2), {"overwrite": True}, "exclude")],
)
def test_an_append_that_does_not_fit_changes_nothing(steps, options, message, tmp_path):
    root = fb.write_lerobot(moving(1, 2), tmp_path / "set", 5, "old")
    before = files_of(tmp_path)
    with pytest.raises(ValueError, match=message):
        fb.write_lerobot(steps, root, task="new", append=True, **options)
    assert files_of(tmp_path) == before


@pytest.mark.parametrize("targets", [("set", "b", "--overwrite"), ("b", "b", "--overwrite"), ("b", "taken")])
def test_a_split_that_would_lose_episodes_writes_nothing(targets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("set", "taken"):
        fb.write_lerobot(moving(2, 2), name, 5, "old")
    before = files_of(tmp_path)
    assert command("split", "set", *targets) == 1
    assert files_of(tmp_path) == before


def test_joints_in_another_order_are_not_merged(tmp_path):
    steps, readers = moving(1, 2).set("action", torch.zeros(2, 2)), []
    for order in ("xy", "yx"):
        names = {"features": {"action": {"names": list(order)}}}
        readers.append(fb.read_lerobot(fb.write_lerobot(steps, tmp_path / order, 5, "task", metadata=names)))
    with pytest.raises(ValueError, match="action has its entries in the order"):
        fb.write_lerobot(fb.concat(readers), tmp_path / "both")
    with pytest.raises(ValueError, match="action has its entries in the order"):
        fb.write_lerobot(readers[0], tmp_path / "yx", append=True)
