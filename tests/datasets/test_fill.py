"""fill, and the command."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torchdata.nodes import Mapper

import fastrl_buffers as fb
from fastrl_buffers.cli import main
from tests.support import reference
from tests.support.datasets import SAMPLES, assert_same, samples, varied
from tests.support.streams import IDS, column, to_rows


def test_keys_are_renamed_and_chosen_with_their_twins():
    steps = varied()
    rename = {("obs", "pair", "1"): "obs", "action": "act", ("action", "grip"): "action"}
    held = fb.fill(steps.split(3), fb.ReplayBuffer(7), rename=rename, keys=["obs", "action", "act"])[:]
    wanted = steps.select(*IDS, "terminated", "truncated").set("action", steps["action", "grip"])
    wanted.update(
        {key: steps[key, "pair", "1"] for key in ("obs", "next_obs")} | {"act": {"arm": steps["action", "arm"]}}
    )
    assert_same([held], wanted)


def test_a_dataset_is_made_like_a_live_env_and_mixed_with_it(tmp_path):
    recorded = torch.cat(list(fb.GymStepper("Pendulum-v1", seed=0, max_steps=30)))
    stored = recorded.clone().update({key: {"state": recorded[key].double()} for key in ("obs", "next_obs")})
    fb.write_lerobot(stored.set("action", stored["action"][:, 0]), tmp_path, fps=20, task="swing")
    live = fb.fill(fb.StepMerger(fb.GymStepper("Pendulum-v1", seed=1, max_steps=30)), fb.ReplayBuffer(99))
    merged = fb.StepMerger(fb.read_lerobot(tmp_path, env_id=0))
    offline = fb.fill(merged, fb.ReplayBuffer(30), rename={("obs", "state"): "obs"}, like=live)
    assert_same([offline[:]], torch.cat(list(fb.StepMerger([recorded]))))
    assert fb.Mixer([live, offline], [1, 1]).sample(8)["source"].sum() == 4


@samples
def test_a_reader_sizes_its_own_buffer_and_feeds_gae():
    path = SAMPLES / "mlagents/v0.9/test_demo_dir"
    buffer = fb.fill(fb.read_demo(path))
    assert len(buffer) == buffer.capacity == 165
    (rollout,) = fb.AdvantageBuffer(fb.read_demo(path), lambda obs: 0 * obs[:, 0], gamma=1, lam=1)
    for run in reference.runs(to_rows([rollout])):
        assert run[0]["value_target"] == pytest.approx(sum(row["reward"] for row in run), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buffer": None}, "buffer is needed"),
        ({"rename": {"nope": "obs"}}, "rename has 'nope'"),
        ({"rename": {"deep": "x", "log_prob": "x"}}, "two keys one name"),
        ({"rename": {("obs", "on"): "obs"}}, r"no place for \('obs', 'camera'\)"),
        ({"keys": ["nope"]}, r"keys has \['nope'\]"),
        ({"like": fb.ReplayBuffer(1)}, "already has rows"),
        ({"like": {"other": torch.ones(1)}}, r"like has the keys \['other'\]"),
        ({"like": {"reward": torch.ones(1, 3)}}, r"'reward' has rows of shape \[2\], but like has \[3\]"),
        ({"like": {"log_prob": torch.ones(1).long()}}, "which cannot hold its values"),
        ({"like": {"obs": {"camera": torch.ones(1, 6, 9, 3)}}}, "may be on another scale"),
    ],
)
def test_what_does_not_fit_is_named_and_adds_nothing(options, message):
    buffer = fb.ReplayBuffer(9)
    with pytest.raises((TypeError, ValueError), match=message):
        fb.fill([varied()], **({"buffer": buffer} | options))
    assert len(buffer) == 0


def test_whole_numbers_and_flags_are_cast_where_their_values_survive():
    rows = {"grip": torch.tensor([0.0, 1]), "state": torch.tensor([3, 200], dtype=torch.uint8), "on": torch.arange(2)}
    like = {"grip": torch.tensor([0]), "state": torch.tensor([0]), "on": torch.tensor([True])}
    held = fb.fill(rows, fb.ReplayBuffer(2), like=like)[:]
    assert {key: (held[key].dtype, held[key].tolist()) for key in like} == {
        key: (like[key].dtype, rows[key].tolist()) for key in like
    }
    with pytest.raises(TypeError, match="cannot hold its values"):
        fb.fill({"on": torch.tensor([-1])}, fb.ReplayBuffer(2), like={"on": torch.ones(1).byte()})


def test_a_buffer_that_freezes_keeps_the_first_rows():
    buffer = fb.fill(counting(rows=10), fb.ReplayBuffer(25, freeze_when_full=True))
    with pytest.warns(UserWarning, match="gave 20 rows, of which the buffer holds only 15"):
        fb.fill(counting(10, rows=20), buffer)
    assert buffer[:]["action"].tolist() == [*range(25)]


def test_it_says_so_if_the_rows_that_are_left_out_had_all_the_rewards():
    last = np.arange(10) % 5 == 4
    reader = fb.read_arrays({"observations": np.arange(10.0), "actions": last, "rewards": last / 1, "timeouts": last})
    like = next(reader).exclude("final_obs_missing")
    with pytest.warns(UserWarning, match="all 2 rewards of source were left out"):
        fb.fill(reader, fb.ReplayBuffer(10), like=like)
    ended = reader.map(lambda item: {"terminated": item["reward"] != 0})
    assert fb.fill(ended, fb.ReplayBuffer(10), like=like)[:]["reward"].sum() == 2


def counting(first=0, rows=100):
    numbers = torch.arange(first, first + rows, dtype=torch.float32)
    return fb.read_arrays({"observations": numbers, "actions": numbers, "timeouts": numbers % 10 == 9})


@pytest.mark.parametrize("look", [next, fb.audit, list])
@pytest.mark.parametrize(
    "graph", [lambda reader: reader, fb.NanGuard, lambda reader: fb.concat([reader]), lambda x: Mapper(x, torch.clone)]
)
def test_all_of_a_dataset_is_taken_whatever_was_read_before(look, graph, tmp_path):
    look(source := graph(counting()))
    assert fb.fill(source, fb.ReplayBuffer(100))[:]["action"].tolist() == list(range(100))
    assert column(fb.read_minari(fb.write_minari(source, tmp_path)), "action") == list(range(100))


def test_a_reader_beside_other_rows_is_taken_whole_or_refused():
    next(reader := counting())
    both = fb.Interleave([reader, iter([next(counting(100))])])
    assert sorted(fb.fill(both, fb.ReplayBuffer(110))[:]["action"].tolist()) == list(range(110))
    with pytest.raises(ValueError, match=r"has given rows of .* call its reset"):
        fb.fill(both, fb.ReplayBuffer(110))


@pytest.mark.parametrize("is_size_known", [True, False])
def test_fill_pushes_no_row_out(is_size_known):
    buffer = fb.fill(counting(), fb.ReplayBuffer(150))
    with pytest.raises(ValueError, match=r"no room .* capacity of 150, of which 100 were in use"):
        fb.fill(counting(100) if is_size_known else list(counting(100)), buffer)
    assert buffer[:]["action"].tolist() == list(range(100 if is_size_known else 150))


@pytest.mark.long
def test_the_command_converts_there_and_back(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fb.write_lerobot(varied(), "a", fps=5, task=lambda step: f"task {int(step['terminated'])}")
    assert main(["convert", "a", "b"]) == 0
    assert "wrote 7 rows to b" in capsys.readouterr().out
    for flags, message in ((["b", "c"], "needs --fps"), (["a", "b"], "--overwrite"), ([".", "c"], "is no dataset")):
        assert main(["convert", *flags]) == 1
        assert message in capsys.readouterr().err
    assert main(["convert", "b", "c", "--fps", "5", "--video"]) == 0
    first, last = fb.read_lerobot("a"), fb.read_lerobot("c")
    assert (last.tasks, len(list(Path("c").rglob("*.mp4")))) == (first.tasks, 3)
    assert_same(last, varied())

    command = [Path(sys.executable).with_name("fastrl-buffers"), "info", "b", "--keys", "obs/camera"]
    lines = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
    assert lines[:3] == [["format", "Minari", "hdf5"], ["episodes", "3"], ["rows", "7"]]
    assert [line for line in lines if line[0].startswith("obs")] == [["obs/camera", "uint8", "[6,", "9,", "3]"]]


def test_the_command_gives_an_arguments_value_as_a_flags(tmp_path, capsys):
    fb.write_lerobot(varied(), tmp_path / "a", fps=5, task="task")
    assert main(["convert", str(tmp_path / "a"), str(tmp_path / "b"), "--video", "av1", "--fps", "300"]) == 1
    assert "--video av1 takes an fps of at most 240, not 300; pass --video h264" in capsys.readouterr().err


@samples
def test_the_command_names_the_episodes_of_a_partly_downloaded_dataset(tmp_path, capsys):
    path = str(SAMPLES / "lerobot/g1_v2.1")
    assert main(["info", path, "--keys", "observation.state"]) == 0
    assert "2 of the 100 listed" in capsys.readouterr().out
    assert main(["convert", path, str(tmp_path)]) == 1
    assert "--episodes 29 30" in capsys.readouterr().err


def test_like_does_not_let_merged_rows_pass_for_steps():
    live = next(fb.GymStepper("CartPole-v1"))
    with pytest.raises(ValueError, match="are merged"):
        fb.fill(fb.StepMerger(fb.GymStepper("CartPole-v1", max_steps=9)), fb.ReplayBuffer(9), like=live)


@pytest.mark.parametrize(("alpha", "share"), [(1, 0.99), (0.5, 99**0.5 / (1 + 99**0.5))])
def test_rows_keep_their_errors_from_one_prioritized_buffer_to_another(tmp_path, alpha, share):
    small = fb.ReplayBuffer(2, sampler=fb.Prioritized(alpha=1, eps=0))
    small.add({"x": [7, 0, 1]}, error=[5, 1, 99])
    larger = fb.ReplayBuffer(10, sampler=fb.Prioritized(alpha=alpha, eps=0), seed=0)
    fb.fill(fb.open_buffer(fb.save(small, tmp_path)), larger)
    assert larger.sample(100_000)["x"].float().mean() == pytest.approx(share, abs=0.004)


def test_the_command_names_a_layout_as_a_flag_that_works(tmp_path, capsys):
    np.savez(
        file := str(tmp_path / "demos.npz"), observations=np.arange(4.0), actions=np.zeros(4), terminals=[0, 1, 0, 1]
    )
    assert main(["episodes", file]) == 1
    assert "--layout d4rl" in capsys.readouterr().err
    assert main(["episodes", file, "--layout", "d4rl"]) == 0
    assert capsys.readouterr().out.split()[4:] == ["0", "2", "0", "1", "2", "0"]


def test_a_function_of_the_users_gets_one_episode_at_a_time():
    ends = np.arange(8) % 2 == 1
    arrays = {"observations": np.zeros((8, 1)), "actions": np.zeros((8, 1)), "rewards": np.ones(8), "terminals": ends}
    reader = fb.read_arrays(arrays | {"timeouts": ends & False})
    steps = reader.map(lambda episode: {"so_far": episode["reward"].cumsum(0)})
    assert fb.fill(steps, fb.ReplayBuffer(8))[:]["so_far"].tolist() == [1, 2] * 4
