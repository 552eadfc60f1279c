"""Text and ragged keys in the readers and writers, `fill` and the command."""

import json
import pickle
import tarfile
from functools import partial

import gymnasium as gym
import h5py
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from tensordict import TensorDict

import fastrl_buffers as fb
from fastrl_buffers.cli import main
from fastrl_buffers.system.escaping import escaped
from tests.support import ragged
from tests.support.arrays import containers
from tests.support.datasets import SAMPLES, edit_json, samples, writers
from tests.support.graphs import STORED
from tests.support.lerobot import DATA
from tests.support.ragged import plain

pytestmark = pytest.mark.filterwarnings("ignore:.*is (set to )?None")
formats = pytest.mark.parametrize("kind", ["hdf5", "arrow"])
WORDS = ["", "open it", "打开 🚪", "<b>\x1b[31m\n", "é" * 100_000, " ", "last"]


def talk(words=WORDS, **more):
    """Two episodes of three steps. They see the `words` in turn, and the first ends with the second's first."""
    count = len(words) - 1
    steps = {
        "obs": {"state": torch.arange(count * 1.0), "mission": fb.Ragged(words[:-1])},
        "next_obs": {"state": torch.arange(count) + 1.0, "mission": fb.Ragged(words[1:])},
        "action": fb.Ragged(words[:0:-1]),
        "reward": torch.ones(count),
        "terminated": torch.arange(count) % 3 == 2,
        "truncated": torch.zeros(count, dtype=torch.bool),
        "info": {"room": fb.Ragged(words[1:])},
    }
    return TensorDict(steps | {key: fb.Ragged(texts) for key, texts in more.items()}, [count])


def column(source, key):
    source.reset()
    return [each for item in source for each in plain(item[key])]


def assert_has_text(rows, steps):
    for key, leaf in steps.items(True, True):
        assert plain(rows[key]) == plain(leaf) if isinstance(leaf, fb.Ragged) else torch.equal(rows[key], leaf)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


# Both writers


@writers
def test_text_is_read_back_as_it_was_written(write, read, tmp_path):
    source = read(write([talk()], tmp_path / "set"))
    assert_has_text(torch.cat(list(source)), talk())
    assert_has_text(fb.fill(source)[:], talk())
    assert set(source.stats.keys()) == {"obs", "reward"}
    assert list(source.stats["obs"].keys()) == ["state"]
    assert_has_text(torch.cat(list(read(write(source.without([0]), tmp_path / "copy")))), talk()[3:])
    assert ("obs", "mission") not in next(read(tmp_path / "set", keys=[("obs", "state")])).keys(True)


@writers
def test_lanes_of_text_are_sorted_into_episodes(write, read, tmp_path):
    steps = talk().update({"env_id": torch.arange(6) // 3, "step_id": torch.arange(6) % 3})
    buffer = fb.fill([steps[[0, 3]], steps[[1, 4]], steps[[2, 5]]], fb.ReplayBuffer(6))
    assert_has_text(torch.cat(list(read(write(buffer, tmp_path / "set")))), talk())


@writers
def test_a_jump_of_text_cuts_the_episode(write, read, tmp_path):
    steps = talk().update({"env_id": torch.zeros(6).long(), "step_id": torch.arange(6) % 3})
    steps["next_obs", "mission"][0] = "elsewhere"
    source = read(write([steps], tmp_path / "set"))
    assert (len(source.episodes), column(source, ("next_obs", "mission"))[0]) == (3, "elsewhere")


@writers
def test_ragged_numbers_are_refused_with_remedies_that_work(write, read, tmp_path):
    steps = talk(tokens=[[1], [], [2, 3], [4], [5], [6]])
    with pytest.raises(TypeError, match=r"'tokens', which is ragged int64 \[\*\].*padded\(length\).*fb.save"):
        write([steps], tmp_path / "set")
    assert not list(tmp_path.iterdir())
    values, mask = steps["tokens"].padded(2)
    rows = torch.cat(list(read(write([steps.clone().update({"tokens": values, "real": mask})], tmp_path / "set"))))
    assert plain(fb.Ragged.from_padded(rows["tokens"], rows["real"])) == plain(steps["tokens"])
    fb.save(fb.fill([steps], fb.ReplayBuffer(6)), tmp_path / "saved")
    assert_has_text(fb.open_buffer(tmp_path / "saved")[:], steps)
    with pytest.raises(TypeError, match=r"'pair', which is \[2\] of text.*a key of its own"):
        write([talk(pair=[["a", "b"]] * 6)], tmp_path / "other")


@writers
def test_a_lone_surrogate_is_refused(write, read, tmp_path):
    steps = talk()
    steps["next_obs", "mission"][5] = "\ud800"
    with pytest.raises(ValueError, match=r"'mission'\) has the lone surrogate '\\ud800'"):
        write([steps], tmp_path / "set")
    assert not list(tmp_path.iterdir())


def test_a_nul_is_kept_or_refused(tmp_path):
    inside, at_end = talk(["a\0b"] * 7), talk(["a\0"] * 7)
    with pytest.raises(ValueError, match=r"NUL.*HDF5.*data_format='arrow'"):
        fb.write_minari([inside], tmp_path / "a")
    with pytest.raises(ValueError, match=r"'room'\) has a NUL character at the end"):
        fb.write_minari([at_end], tmp_path / "a", data_format="arrow")
    for name, steps in (("b", inside), ("c", at_end.exclude("info"))):
        assert_has_text(
            fb.fill(fb.read_minari(fb.write_minari([steps], tmp_path / name, data_format="arrow")))[:], steps
        )
    assert_has_text(fb.fill(fb.read_lerobot(fb.write_lerobot([at_end], tmp_path / "d", 5, "try")))[:], at_end)


# Minari


@formats
def test_minaris_text_spaces_are_read_and_its_text_infos_where_they_are_named(kind, home):
    text, seen = spaces.Text(9), WORDS[:5]
    episode = EpisodeBuffer(
        observations={"pair": (seen, np.arange(5))},
        actions=WORDS[3:],
        rewards=[0.0] * 4,
        terminations=[False] * 3 + [True],
        truncations=[False] * 4,
        infos={"room": seen, "deep": {"hint": seen}, "lives": [1] * 5},
    )
    space = spaces.Dict(pair=spaces.Tuple([text, spaces.Discrete(9)]))
    minari.create_dataset_from_buffers("a-v0", [episode], observation_space=space, action_space=text, data_format=kind)
    for keys in (None, ["obs", "info"]):
        (item,) = fb.read_minari("a-v0", keys=keys)
        assert (plain(item["obs", "pair", "0"]), plain(item["next_obs", "pair", "0"])) == (seen[:-1], seen[1:])
        assert (plain(item["action"]), list(item["info"].keys())) == (WORDS[3:], ["lives"])
    (item,) = fb.read_minari("a-v0", keys=["obs", ("info", "room"), ("info", "deep", "hint")])
    assert plain(item["info", "room"]) == plain(item["info", "deep", "hint"]) == seen[1:]
    assert column(fb.read_minari("a-v0", rename={"infos/room": "task"}), "task") == seen[1:]


@formats
def test_minari_reads_our_text_and_its_spaces_hold_it(kind, home):
    fb.write_minari([talk()], home / "a-v0", data_format=kind)
    theirs = minari.load_dataset("a-v0")
    assert [episode.observations["mission"] for episode in theirs] == [WORDS[:4], WORDS[3:]]
    assert [text for episode in theirs for text in episode.actions] == WORDS[:0:-1]
    assert [text.decode() if kind == "hdf5" else text for text in theirs[0].infos["room"]] == WORDS[:4]
    assert all(text in theirs.observation_space["mission"] for text in WORDS)
    assert theirs.action_space.max_length == 100_000


@formats
@pytest.mark.parametrize("names_env", [False, True])
def test_minigrids_mission_is_written(kind, names_env, home):
    pytest.importorskip("minigrid")
    name = "MiniGrid-Fetch-5x5-N2-v0"
    steps = partial(fb.GymStepper, partial(gym.make, name, max_steps=4), seed=0, max_steps=12)
    fb.write_minari(steps(), home / "a-v0", data_format=kind, env=name if names_env else None)
    wanted = column(steps(), ("obs", "mission"))
    assert [text for each in minari.load_dataset("a-v0") for text in each.observations["mission"][:-1]] == wanted
    assert column(fb.read_minari("a-v0"), ("obs", "mission")) == wanted


def test_minari_datasets_of_text_are_converted_and_merged(home):
    silent = talk([""] * 7)
    parts = [fb.read_minari(fb.write_minari([steps], home / name)) for name, steps in (("a", talk()), ("b", silent))]
    converted = fb.read_minari(fb.write_minari(parts[0], home / "c", data_format="arrow"))
    merged = fb.read_minari(fb.write_minari(fb.concat([converted, parts[1]]), home / "d"))
    assert_has_text(fb.fill(merged)[:], torch.cat([talk(), silent]))


def test_bytes_that_are_no_text_stop_only_a_reader_that_asks_for_them(home):
    fb.write_minari([talk()], home / "a-v0")
    edit_json(home / "a-v0/data/metadata.json", lambda metadata: metadata.pop("fastrl_buffers"))
    with h5py.File(home / "a-v0/data/main_data.hdf5", "a") as file:
        file["episode_0/infos/room"][1] = b"\xff"
    assert len(fb.fill(fb.read_minari("a-v0"))) == 6
    with pytest.raises(ValueError, match=r"episode 0, \('info', 'room'\) has the bytes.*keys="):
        next(fb.read_minari("a-v0", keys=[("info", "room")]))


# Tasks


@pytest.fixture
def tasked(tmp_path):
    return fb.write_lerobot([talk(task=WORDS[:6])], tmp_path / "tasked", fps=10)


def test_a_text_task_becomes_lerobots_tasks_and_is_read_where_it_is_named(tasked, tmp_path):
    assert fb.read_lerobot(tasked).tasks == dict(enumerate(WORDS[:6]))
    assert "task" not in next(fb.read_lerobot(tasked))
    source = fb.read_lerobot(tasked, keys=["obs", "task"])
    assert (
        column(source, "task") == plain(fb.fill(source)[:]["task"]) == plain(source.as_buffer()[:]["task"]) == WORDS[:6]
    )
    fb.write_lerobot([talk(task=["new"] * 6)], tasked, append=True)
    parts = [fb.read_lerobot(tasked, [number], keys=["obs", "task"]) for number in (2, 1)]
    assert column(fb.concat(parts), "task") == ["new"] * 3 + WORDS[3:6]
    fb.write_minari(fb.read_lerobot(tasked, [0]), tmp_path / "minari")
    assert column(fb.read_minari(tmp_path / "minari", keys=["task"]), "task") == WORDS[:3]


@samples
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_an_offsets_that_names_the_task_gets_it(version, tmp_path):
    source, unit = fb.read_lerobot(SAMPLES / f"lerobot/{version}_mixed"), fb.Offsets({"obs": 0, "task": [0, 1]})
    buffer = source.as_buffer(unit, seed=0)
    fb.save(buffer, tmp_path / "saved")
    fb.load(again := source.as_buffer(unit), tmp_path / "saved")
    for each in (buffer, again, pickle.loads(pickle.dumps(buffer)), fb.fill(source, fb.ReplayBuffer(12, unit=unit))):
        batch = each.sample(16)
        assert batch["task"].tolist() == [[["reach", "push"][int(n)]] * 2 for n in batch["obs", "state"][:, 0]]
    source.reset()
    assert "task" not in next(source)


def test_fill_gives_the_task_where_keys_or_like_names_it(tasked):
    source = fb.read_lerobot(tasked)
    assert plain(fb.fill(source, keys=["task"])[:]["task"]) == WORDS[:6]
    assert plain(fb.fill(fb.fill(source), like=talk(task=[""] * 6))[:]["task"]) == WORDS[:6]
    assert plain(fb.fill(source, keys=["task"], rename={("info", "room"): "task"})[:]["task"]) == WORDS[1:]


def test_the_task_of_a_step_may_be_its_text_and_two_that_disagree_are_refused(tasked, tmp_path):
    root = fb.write_lerobot([talk()], tmp_path / "a", 10, task=lambda step: step["obs", "mission"])
    assert list(fb.read_lerobot(root).tasks.values()) == WORDS[:6]
    source = fb.read_lerobot(tasked, keys=["obs", "task"])
    assert fb.read_lerobot(fb.write_lerobot(fb.fill(source), tmp_path / "b", 10)).tasks == source.tasks
    buffer = fb.fill(source)
    buffer.update(torch.tensor([1]), {"task": ["reworded"]})
    with pytest.raises(ValueError, match="'reworded', but its task_index stands for 'open it'; exclude one"):
        fb.write_lerobot(buffer, tmp_path / "c", 10)
    with pytest.raises(ValueError, match="'task' has the lone surrogate"):
        fb.write_lerobot([talk()], tmp_path / "c", 10, "\ud800")


def test_a_reader_without_tasks_refuses_the_key(tmp_path):
    with pytest.raises(ValueError, match="keys has 'task', but"):
        fb.read_minari(fb.write_minari([talk()], tmp_path / "set"), keys=["task"])


# LeRobot's own text


PLAN = {"role": "assistant", "content": "打开", "style": "plan", "timestamp": 0.5, "camera": None, "tool_calls": None}
SAY = {"role": "assistant", "content": None, "style": None, "camera": None, "tool_calls": ['{"type": "function"}']}


@pytest.fixture
def annotated(tmp_path):
    """Another program's dataset, with a string feature and both language columns."""
    root = fb.write_lerobot([talk().exclude("info")], tmp_path / "annotated", 10, "try")
    (root / "meta/fastrl_buffers.json").unlink()
    columns = {"caption": WORDS[:6], "language_persistent": [[PLAN]] * 6, "language_events": [[], [SAY], None] * 2}
    table = pq.read_table(root / DATA).drop_columns("action")
    for name, values in (columns | {"action": [0] * 6}).items():
        table = table.append_column(name, pa.array(values))
        feature = {"dtype": {"caption": "string", "action": "int64"}.get(name, "language"), "shape": [1], "names": None}
        edit_json(root / "meta/info.json", lambda info, new={name: feature}: info["features"].update(new))
    pq.write_table(table, root / DATA)
    return root


def test_lerobots_text_features_are_read_where_they_are_named(annotated):
    for keys in (None, ["obs"]):
        item = next(fb.read_lerobot(annotated, keys=keys))
        assert not any(isinstance(leaf, fb.Ragged) for leaf in item.values(True, True))
    source = fb.read_lerobot(
        annotated, keys=["observation.mission", "caption", "language_persistent", "language_events"]
    )
    assert column(source, "caption") == column(source, ("obs", "mission")) == WORDS[:6]
    assert column(source, ("next_obs", "mission"))[:3] == [*WORDS[1:3], WORDS[2]]
    assert [*map(json.loads, column(source, "language_persistent"))] == [[PLAN]] * 6
    assert [*map(json.loads, plain(source.as_buffer()[:]["language_events"]))] == [[], [SAY], []] * 2
    assert column(fb.read_lerobot(annotated, rename={"caption": "task"}), "task") == WORDS[:6]


def test_language_columns_are_written_as_lerobot_has_them(annotated, tmp_path):
    keys = ["obs", "language_persistent", "language_events"]
    root = fb.write_lerobot(fb.fill(fb.read_lerobot(annotated, keys=keys)), tmp_path / "new", 10)
    assert json.loads((root / "meta/info.json").read_text())["features"]["language_events"]["dtype"] == "language"
    rows = pq.read_table(root / DATA).to_pydict()
    assert (rows["language_persistent"], rows["language_events"]) == ([[PLAN]] * 6, [[], [SAY], []] * 2)


@pytest.mark.parametrize("text", ["go", "{}", '[{"role": "user", "mood": 1}]', "[{}]", '[{"role": 1}]'])
def test_text_that_is_no_list_of_messages_is_refused_as_a_language_column(text, tmp_path):
    with pytest.raises(ValueError, match="each row of 'language_events' to be a JSON list of messages"):
        fb.write_lerobot([talk(language_events=[text] * 6)], tmp_path / "set", 10, "try")


def test_an_append_needs_text_where_the_dataset_has_it(tasked):
    with pytest.raises(ValueError, match=r"'action' is torch.uint8 \[\], but .* has action as string"):
        fb.write_lerobot([talk().set("action", torch.zeros(6).byte())], tasked, task="try", append=True)


# Arrays, and formats of one's own


@containers
def test_text_arrays_are_read_where_they_are_named_or_needed(store, tmp_path):
    arrays = {"observations/state": np.arange(7.0), "observations/mission": WORDS, "actions": WORDS[:6]}
    arrays |= {"task": np.array([text.encode() for text in WORDS[1:]]), "timeouts": np.arange(6) % 3 == 2}
    source = store(arrays, tmp_path)
    assert fb.read_arrays(source).metadata["left_out"] == {"observations/mission": "is text", "task": "is text"}
    assert column(fb.read_arrays(source), "action") == WORDS[:6]
    reader = fb.read_arrays(source, keys=["obs", ("obs", "mission"), "task"])
    rows = fb.fill(reader)[:]
    assert plain(rows["obs", "mission"]) == WORDS[:6]
    assert plain(rows["next_obs", "mission"]) == [*WORDS[1:3], WORDS[2], *WORDS[4:]]  # Only the last has its final one.
    assert plain(rows["task"]) == WORDS[1:]
    assert [row["task"] for row in reader.episode_table()] == [WORDS[1], WORDS[4]]


def test_a_mapping_may_have_any_text_and_a_ragged():
    steps = torch.cat(ragged.steps(lanes=1, count=10))
    assert_has_text(fb.fill(fb.read_arrays(steps))[:], steps.exclude("env_id"))
    arrays = {"obs": ["a\0", "\ud800"], "action": [0, 1]}
    assert column(fb.read_arrays(arrays), "obs") == arrays["obs"]
    with pytest.raises(ValueError, match="its obs has None among its text"):
        next(fb.read_arrays({"obs": ["a", None], "action": [0, 1]}))
    with pytest.raises(ValueError, match="its note has 1 rows, but there are 2 actions"):
        fb.read_arrays(arrays | {"note": ["a"]}, keys=["note"])


class Dialogues(fb.Dataset):
    def read_episode(self, number):
        tokens = fb.Ragged([np.float64([number] * length) for length in (2, 0, 1)])
        return {"obs": {"said": WORDS[:3], "tokens": tokens}, "action": np.array(["a", "b"]), "task_index": [1, 0]}


@pytest.mark.parametrize("float_dtype", [None, torch.float32])
def test_a_format_of_ones_own_may_give_text_and_a_ragged(float_dtype):
    source = Dialogues(".", [2, 2], keys=["obs", "task"], float_dtype=float_dtype)
    source.tasks = {0: "ask", 1: "tell"}
    rows = fb.fill(source)[:]
    assert (plain(rows["next_obs", "said"]), plain(rows["task"])) == (WORDS[1:3] * 2, ["tell", "ask"] * 2)
    assert plain(rows["next_obs", "tokens"]) == [[], [0], [], [1]]
    assert (rows["obs", "tokens"].dtype, list(source.stats.keys())) == (float_dtype or torch.float64, ["reward"])


def test_text_without_a_final_observation_is_repeated_and_a_reward_is_no_text():
    class Short(fb.Dataset):
        def read_episode(self, number):
            return {"obs": ["a", "b"], "action": [0, 1]} | ({"reward": ["good", "bad"]} if number else {})

    source = Short(".", [2, 2])
    assert plain(next(source)["next_obs"]) == ["b", "b"]
    with pytest.raises(ValueError, match="'reward' is text"):
        next(source)


# fill, and the command


def test_fill_renames_casts_and_fills_in_ragged_keys():
    steps = torch.cat(ragged.steps())
    buffer = fb.fill([steps], fb.ReplayBuffer(24))
    ragged.assert_entries_fit(fb.fill(buffer)[:])
    renamed = fb.fill(buffer, rename={("obs", "task"): "said"}, keys=["said"])[:]
    assert plain(renamed["next_said"]) == plain(steps["next_obs", "task"])

    like = steps.select("obs", "reward")
    like["obs", "units"] = like["obs", "units"].double()
    like.update({"note": like["obs", "task"], "none": like["obs", "units"], "some": steps["action"]})
    rows = fb.fill(buffer, like=like, defaults={"note": "é", "none": [], "some": [7, 8]})[:]
    assert (rows["obs", "units"].dtype, plain(rows["obs", "units"])) == (torch.float64, plain(steps["obs", "units"]))
    assert [plain(rows[key]) for key in ("note", "none", "some")] == [["é"] * 24, [[]] * 24, [[7, 8]] * 24]


@pytest.mark.parametrize(("key", "value"), [("task", 0), ("units", ""), ("units", [1]), ("units", 0), ("number", "1")])
def test_a_default_of_another_kind_is_refused(key, value):
    with pytest.raises(ValueError, match=f"defaults gives '{key}' the value"):
        fb.fill([talk()], fb.ReplayBuffer(6), like=ragged.obs_of([1]), defaults={key: value})


def test_like_refuses_text_for_numbers():
    with pytest.raises(TypeError, match=r"'action' is text, but like has uint8 \[\]"):
        fb.fill([talk()], fb.ReplayBuffer(6), like={"action": torch.zeros(1).byte()})


def test_the_command_describes_lists_and_converts_text(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    fb.write_minari([talk(task=WORDS[3:4] * 6)], "a")
    for command in ("convert a b --fps 5", "convert b c", "info c --keys obs task", "episodes a", "episodes b"):
        assert main(command.split()) == 0
    lines = capsys.readouterr().out.splitlines()
    assert all(line.isprintable() for line in lines)
    assert ["obs/mission", "text"] in [line.split() for line in lines]
    assert sum(line.endswith(escaped(WORDS[3])) for line in lines) == 4
    assert_has_text(fb.fill(fb.read_minari("c"))[:], talk())


@pytest.mark.parametrize(("name", "read"), [("lerobot", fb.read_lerobot), ("minari-v0", fb.read_minari)])
def test_stored_datasets_whose_notes_have_version_2_open(name, read, tmp_path):
    with tarfile.open(STORED / "datasets_with_text_v2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert_has_text(torch.cat(list(read(tmp_path / name))), talk(["", "open it", "打开 🚪", "a", "b", " ", "last"]))
