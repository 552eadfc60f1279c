"""Minari datasets, against the minari package's own loader and writer."""

import json

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from torchdata.nodes import Mapper

import fastrl_buffers as fb
from tests.support.datasets import SAMPLES, copy_of, edit_json, samples, varied
from tests.support.envs import Echo
from tests.support.streams import column, episode, to_item, to_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*is (set to )?None")
formats = pytest.mark.parametrize("kind", ["hdf5", "arrow"])


@samples
@formats
def test_the_samples_read_to_their_check_values(kind, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(SAMPLES / "minari"))
    name = f"cartpole/{kind}-v0"
    items = list(fb.read_minari(name))
    assert [(len(item), int(item["terminated"].sum()), int(item["truncated"].sum())) for item in items] == [
        (11, 1, 0),
        (15, 0, 1),
        (15, 0, 1),
    ]
    for item, theirs in zip(items, minari.load_dataset(name), strict=True):
        assert np.array_equal(item["obs"], theirs.observations[:-1])
        assert np.array_equal(item["next_obs"], theirs.observations[1:])
        assert (item["action"].tolist(), item["reward"].dtype) == (theirs.actions.tolist(), torch.float32)
    assert to_rows(fb.read_minari(SAMPLES / "minari" / name / "data")) == to_rows(items)


@formats
def test_nested_spaces_jpeg_and_infos_are_read_as_minari_writes_them(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    image, pair = spaces.Box(0, 255, (32, 32, 3), np.uint8), spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 9, (1,))])
    infos = {"t": [0, 1, 2], "deep": {"x": [0.5, 1.5, 2.5]}, "text": ["a", "b", "c"]}
    episode = EpisodeBuffer(
        observations={"image": np.full((3, 32, 32, 3), 90, np.uint8), "mission": ["go", "go", "on"]},
        actions=([7, 8], np.float32([[1], [2]])),
        rewards=[0.5, 1.5],
        terminations=[False, True],
        truncations=[False, False],
        infos=infos | ({"short": [5, 6]} if kind == "hdf5" else {}),
    )
    seen = spaces.Dict(image=image, mission=spaces.Text(2))
    minari.create_dataset_from_buffers("a-v0", [episode], observation_space=seen, action_space=pair, data_format=kind)
    (item,) = fb.read_minari("a-v0")
    assert (list(item["obs"].keys()), item["next_obs", "image"].unique().tolist()) == (["image", "mission"], [90])
    assert item["next_obs", "mission"].tolist() == ["go", "on"]
    assert to_rows([item["action"]]) == [{"0": 7, "1": [1]}, {"0": 8, "1": [2]}]
    wanted = {"t": 2, ("deep", "x"): 2.5} | ({"short": 6} if kind == "hdf5" else {})
    assert to_rows([item["info"]])[1] == wanted


@formats
def test_minari_opens_what_is_written(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space = spaces.Dict(a=spaces.Box(-1, 1, (2,)), t=spaces.Tuple([spaces.Discrete(3, start=4), spaces.MultiBinary(2)]))
    fb.write_minari(fb.GymStepper(Echo(space), seed=0, max_steps=5), tmp_path / "echo-v0", data_format=kind)
    rows, theirs = torch.cat(list(fb.GymStepper(Echo(space), seed=0, max_steps=5))), minari.load_dataset("echo-v0")
    assert (theirs.spec.total_steps, theirs.observation_space, theirs.action_space) == (5, space, space)
    assert np.array_equal(theirs[1].observations["t"][1][1:], rows["next_obs", "t", "1"][2:4])
    assert [episode.truncations.tolist() for episode in theirs] == [[False, True], [False, True], [True]]

    fb.write_minari(steps := varied(), tmp_path / "varied-v0", data_format=kind)
    first = minari.load_dataset("varied-v0")[0]
    assert np.array_equal(first.rewards, steps["reward"][:3].sum(1))
    assert np.array_equal(first.infos["log_prob"][1:], steps["log_prob"][:3])

    pole = list(fb.GymStepper("CartPole-v1", max_steps=3))
    fb.write_minari(pole, tmp_path / "pole-v1", data_format=kind, env="CartPole-v1")
    assert minari.load_dataset("pole-v1").recover_environment().spec.id == "CartPole-v1"
    assert set(minari.list_local_datasets()) == {"echo-v0", "varied-v0", "pole-v1"}
    with pytest.raises(ValueError, match=r"'obs' is float32 of shape \[4\], but env has"):
        fb.write_minari(pole, tmp_path / "wrong", env="Pendulum-v1")


@samples
def test_a_dataset_cannot_run_the_env_that_it_names(tmp_path, monkeypatch):
    def spoil(meta):
        del meta["observation_space"]
        meta["env_spec"] = json.dumps(json.loads(meta["env_spec"]) | {"entry_point": "planted:Env"})

    edit_json((root := copy_of("minari/cartpole/hdf5-v0", tmp_path)) / "data/metadata.json", spoil)
    (tmp_path / "planted.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=r"has no observation_space.*env="):
        fb.read_minari(root)
    assert len(column(fb.read_minari(root, env=gym.make("CartPole-v1")), "reward")) == 41
    with pytest.raises(SystemExit):
        minari.MinariDataset(root / "data")


def meta(**changes):
    return lambda data: edit_json(data / "metadata.json", lambda value: value.update(changes))


def rewards(make):
    def spoil(data):
        with h5py.File(data / "main_data.hdf5", "a") as file:
            del file["episode_1/rewards"]
            make(file["episode_1"])

    return spoil


def cut(name):
    return lambda data: (data / name).write_bytes((data / name).read_bytes()[:900])


HUGE = json.dumps({"type": "Box", "dtype": "float32", "shape": [10**6, 10**6], "low": 0, "high": 1})
OTHER = json.dumps({"type": "Box", "dtype": "float32", "shape": [2], "low": [0, 0], "high": [1, 1]})


@samples
@pytest.mark.parametrize(
    ("kind", "spoil", "message"),
    [
        ("hdf5", meta(minari_version="9.0"), r"metadata\.json: its version '9\.0' is unknown"),
        ("hdf5", meta(data_format="zarr"), "data_format 'zarr' is unknown"),
        ("hdf5", meta(total_episodes=10**12), r"\.hdf5: its episode_3 is missing"),
        ("arrow", meta(total_episodes=10**12), r"3/metadata\.json: this file is missing"),
        ("arrow", meta(total_episodes=2), "counts 41 steps, but its 2 episodes have 26"),
        ("hdf5", meta(observation_space=HUGE), "its bounds have another"),
        ("hdf5", meta(observation_space=OTHER), r"'obs' in the shape \[12, 4\].*\[12, 2\]"),
        ("hdf5", cut("main_data.hdf5"), r"\.hdf5: it is cut off"),
        ("arrow", cut("1/part-0.arrow"), r"1/part-0\.arrow: it is cut off"),
        ("arrow", lambda data: (data / "1/part-0.arrow").unlink(), r"1/part-0\.arrow: this file is missing"),
        ("hdf5", lambda data: (data / "main_data.hdf5").write_text("version https://git-lfs"), "Git LFS"),
        ("hdf5", rewards(lambda group: group.create_dataset("rewards", (10**12,), "f8", chunks=True)), "not hold"),
        ("hdf5", rewards(lambda group: group.update(rewards=h5py.ExternalLink("../x", "/y"))), "is a link"),
        ("hdf5", rewards(lambda group: group.create_dataset("rewards", (15,), "f8", external="x")), "another file"),
        ("hdf5", rewards(lambda group: group.update(rewards=group)), "read before"),
        ("hdf5", rewards(lambda group: group.update(rewards=[1.0])), r"'reward' in the shape \[1\]"),
    ],
)
def test_a_fault_names_its_file_and_cause(kind, spoil, message, tmp_path):
    spoil((root := copy_of(f"minari/cartpole/{kind}-v0", tmp_path)) / "data")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        list(fb.read_minari(root))


def test_arrow_takes_the_longest_episode_that_minari_can_read_and_no_longer(tmp_path):
    def steps(count):
        return [to_item(episode([0] * count, "truncated"))]

    assert len(next(fb.read_minari(fb.write_minari(steps(32_767), tmp_path / "a", data_format="arrow")))) == 32_767
    with pytest.raises(ValueError, match=r"32,768 steps.*write it as hdf5"):
        fb.write_minari(steps(32_768), tmp_path / "b", data_format="arrow")


def test_minari_lists_a_dataset_in_a_namespace(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    fb.write_minari(fb.GymStepper("CartPole-v1", max_steps=5), tmp_path / "me/cart-v0")
    assert list(minari.list_local_datasets()) == ["me/cart-v0"]


def test_spaces_are_taken_only_where_the_sources_agree_and_tasks_are_joined(tmp_path):
    steppers = [fb.GymStepper(name, seed=0, max_steps=9) for name in ("FrozenLake-v1", "CliffWalking-v1")]
    read = fb.read_minari(fb.write_minari(fb.Interleave(steppers), tmp_path / "a"))
    assert (read.observation_space.contains(np.array(36)), read.action_space) == (True, steppers[0].action_space)

    readers = [fb.read_lerobot(fb.write_lerobot([varied()], tmp_path / task, fps=5, task=task)) for task in "xy"]
    assert fb.read_minari(fb.write_minari(fb.Interleave(readers), tmp_path / "b")).tasks == {0: "x", 1: "y"}


def test_values_outside_the_stored_space_bring_a_warning(tmp_path):
    shifted = Mapper(fb.GymStepper("CartPole-v1", max_steps=5), lambda steps: steps.set("action", steps["action"] + 5))
    with pytest.warns(UserWarning, match=r"'action' has values outside Discrete\(2\)"):
        fb.write_minari(fb.NanGuard(shifted), tmp_path / "set")


def test_rewards_and_flags_in_columns_are_read(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    flags = {"terminations": np.array([[False], [True]]), "truncations": np.zeros((2, 1), bool)}
    episode = EpisodeBuffer(observations=np.arange(3), actions=np.arange(2), rewards=np.array([[0.5], [2]]), **flags)
    space = spaces.Discrete(3)
    minari.create_dataset_from_buffers("a-v0", [episode], observation_space=space, action_space=space)
    (item,) = fb.read_minari("a-v0")
    assert (item["reward"].tolist(), item["terminated"].tolist()) == ([0.5, 2], [False, True])


@formats
def test_a_dataset_that_was_replaced_under_its_reader_is_not_read(kind, tmp_path):
    reader = fb.read_minari(fb.write_minari(varied(), tmp_path, data_format=kind))
    fb.write_minari(fb.read_minari(tmp_path, [2, 1, 0]), tmp_path, overwrite=True)
    with pytest.raises(ValueError, match=r"replaced.*open the dataset anew"):
        next(reader)
