"""A copy within one format loses nothing, also of what we do not read, or it refuses and names what would go."""

import json

import gymnasium as gym
import h5py
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from minari.data_collector import EpisodeBuffer

import fastrl_buffers as fb
from fastrl_buffers.cli import main
from tests.support.datasets import SAMPLES, copy_of, edit_json, samples, tagged, tags_in
from tests.support.lerobot import (
    DATA,
    EPISODES,
    as_another_program_writes,
    decoded,
    edit_table,
    feature,
    files_of,
    info,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*is (set to )?None")
DEPTH = "observation.images.depth"


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture
def rich(tmp_path):
    """Another program's LeRobot dataset of three episodes, with much that we do not read."""
    (steps,) = tagged(10, 11, 12)
    steps.update({key: {"images": {"image": steps[key], "depth": steps[key] + 100}} for key in ("obs", "next_obs")})
    root = fb.write_lerobot(steps, tmp_path / "set", 10, lambda step: f"task {int(step['action'])}", video=True)
    (as_another_program_writes(root) / "meta/fastrl_buffers/chunk-000/file-000.parquet").unlink()
    feature(DEPTH, info={"is_depth_map": True, "video.depth_max": 4})(root)
    feature("caption", dtype="string", shape=[1])(root)
    feature("timestamp", dtype="float64")(root)
    info(splits={"train": "0:2", "test": "2:3"})(root)
    edit_table(root / DATA, caption=list("abcdefghi"), undeclared=range(9), timestamp=[1e-9, 0.1, 0.2] * 3)
    edit_table(root / EPISODES, subtasks=[["reach"], [], ["grasp", "lift"]])
    edit_table(root / "meta/tasks.parquet", level=["easy", "fair", "hard"])
    for name in ("README.md", "meta/modality.json", *(f"notes/episode_00{i}.txt" for i in range(3))):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(name)
    (root / "meta/quality.jsonl").write_text("".join(f'{{"episode_index": {i}, "mark": {i}}}\n' for i in range(3)))
    scores = {"index": [1, 4, 7], "episode_index": [0, 1, 2], "frame_index": [1, 1, 1], "score": [0.0, 0.5, 1.0]}
    pq.write_table(pa.table(scores), root / "scores.parquet")
    return root


@pytest.mark.parametrize("options", [{}, {"video": False}, {"task": lambda step: f"task {int(step['action'])}"}])
@pytest.mark.parametrize("in_place", [False, True])
def test_dropping_an_episode_keeps_all_of_the_others(rich, options, in_place, tmp_path):
    target = rich if in_place else tmp_path / "copy"
    copy = fb.write_lerobot(fb.read_lerobot(rich).without([1]), target, overwrite=True, **options)
    assert [(row["return"], row["task"]) for row in fb.read_lerobot(copy).episode_table()] == [
        (30, "task 10"),
        (36, "task 12"),
    ]
    assert [decoded(video)[:, 0, 0, 0].tolist() for video in copy.glob(f"videos/{DEPTH}/*/*")] == [
        [110] * 3 + [112] * 3
    ]
    rows, about = pq.read_table(copy / DATA).to_pydict(), json.loads((copy / "meta/info.json").read_text())
    assert (rows["caption"], rows["undeclared"], rows["timestamp"][3]) == (list("abcghi"), [0, 1, 2, 6, 7, 8], 1e-9)
    assert (about["splits"], about["features"][DEPTH]["info"]["video.depth_max"]) == (
        {"train": "0:1", "test": "1:2"},
        4,
    )
    assert pq.read_table(copy / EPISODES)["subtasks"].to_pylist() == [["reach"], ["grasp", "lift"]]
    assert "task" in options or pq.read_table(copy / "meta/tasks.parquet")["level"].to_pylist()[2] == "hard"
    assert [(copy / name).read_text() for name in ("README.md", "meta/modality.json")] == [
        "README.md",
        "meta/modality.json",
    ]
    assert {file.name[-5]: file.read_text()[-5] for file in copy.glob("notes/*")} == {"0": "0", "1": "2"}
    assert lines_of(copy / "meta/quality.jsonl") == [{"episode_index": 0, "mark": 0}, {"episode_index": 1, "mark": 2}]
    assert list(pq.read_table(copy / "scores.parquet").to_pydict().values()) == [[1, 4], [0, 1], [1, 1], [0, 1]]


def test_a_merge_and_an_append_keep_all_of_both(rich, tmp_path):
    info(splits={"train": "0:3"})(rich)
    other = fb.write_lerobot(fb.read_lerobot(rich, [2]), tmp_path / "other")
    (other / "README.md").write_text("another")
    merged = fb.write_lerobot(fb.concat([fb.read_lerobot(rich, [0]), fb.read_lerobot(other)]), tmp_path / "merged")
    fb.write_lerobot(fb.read_lerobot(rich, [1]), merged, append=True)
    assert pq.read_table(merged / "meta/episodes")["subtasks"].to_pylist() == [["reach"], ["grasp", "lift"], []]
    assert [row["mark"] for row in lines_of(merged / "meta/quality.jsonl")] == [0, 2, 1]
    assert pq.read_table(merged / "scores.parquet")["index"].to_pylist() == [1, 4, 7]
    assert sorted(file.read_text() for file in merged.glob("README*")) == ["README.md", "another"]


def test_a_split_can_be_run_again_and_its_parts_number_their_tasks_alike(rich, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in "01":
        assert main(["split", "set", "train", "valid", "--overwrite", "--seed", seed]) == 0
    assert fb.read_lerobot("train").tasks == fb.read_lerobot("valid").tasks == fb.read_lerobot("set").tasks
    (tmp_path / "train/README.md").write_text("edited since")
    assert main(["split", "set", "train", "valid", "--overwrite"]) == 1


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.jsonl", '{"episode_index": "1"}'),
        ("labels.jsonl", '{"episode_index": 1, "same_as_episode": 2}'),
        ("labels.csv", "label,episode\ngood,1"),
        ("review.json", '{"bad_episodes": [1]}'),
        ("marks/episode_000001.json", '{"episode_index": 1}'),
        ("marks/000001.txt", "good"),
    ],
)
def test_a_file_whose_numbers_are_in_doubt_is_copied_only_if_no_number_changes(name, text, tmp_path):
    root = fb.write_lerobot(tagged(1, 2, 3), tmp_path / "set", 10, "task")
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_text(text)
    assert (fb.write_lerobot(fb.read_lerobot(root), tmp_path / "all") / name).read_text() == text
    with pytest.raises(ValueError, match=f"{name}: it refers to episodes"):
        fb.write_lerobot(fb.read_lerobot(root, [1]), root, overwrite=True)


def test_numbers_that_are_no_episodes_are_left_as_they_are(tmp_path):
    root = fb.write_lerobot(tagged(1, 2), tmp_path, 10, "task")
    mine = {
        "runs.jsonl": '{"episode_id": 648649}',
        "run_episode_20240101.log": "log",
        "rig.json": '{"num_episodes": 1}',
    }
    for name, text in mine.items():
        (root / name).write_text(text)
    fb.write_lerobot(fb.read_lerobot(root, [1]), root, overwrite=True)
    assert {name: (root / name).read_text() for name in mine} == mine


def test_a_merge_renumbers_the_tasks_of_a_table_and_keeps_an_episodes_further_tasks(tmp_path):
    first, second = (fb.write_lerobot(tagged(1), tmp_path / task, 10, task) for task in "ab")
    (second / "marks.jsonl").write_text('{"episode_index": 0, "task_index": 0}')
    edit_table(second / EPISODES, tasks=[["b", "in other words"]])
    merged = fb.write_lerobot(fb.concat([fb.read_lerobot(first), fb.read_lerobot(second)]), tmp_path / "merged")
    assert lines_of(merged / "marks.jsonl") == [{"episode_index": 1, "task_index": 1}]
    assert pq.read_table(merged / EPISODES)["tasks"].to_pylist() == [["a"], ["b", "in other words"]]


def test_the_command_replaces_a_dataset_by_one_of_its_format_and_loses_nothing_to_the_other(rich):
    assert main(["convert", str(rich), str(rich), "--overwrite", "--episodes", "0", "2"]) == 0
    assert list(rich.glob(f"videos/{DEPTH}/*/*"))
    with pytest.raises(ValueError, match=f"{DEPTH}.*which would be lost"):
        fb.write_minari(fb.read_lerobot(rich), rich, overwrite=True)


def test_metadata_does_not_let_joints_in_another_order_be_appended(tmp_path):
    (steps,), roots = tagged(1), []
    for order in ("xy", "yx"):
        names = {"features": {"action": {"names": list(order)}}}
        roots.append(
            fb.write_lerobot(steps.set("action", torch.zeros(3, 2)), tmp_path / order, 10, "t", metadata=names)
        )
    other = fb.read_lerobot(roots[1])
    for metadata in (other.metadata, {"robot_type": None}):
        with pytest.raises(ValueError, match="in the order"):
            fb.write_lerobot(other, roots[0], append=True, metadata=metadata)


def by_episode(root):
    (root / "meta/labels.csv").write_text("episode,label\n0,good\n")


@pytest.mark.parametrize(
    ("prepare", "steps", "message"),
    [
        (None, lambda root: fb.read_lerobot(root, image_size=(8, 8)), f"{DEPTH}.*caption.*subtasks.*image_size"),
        (None, lambda root: fb.NanGuard(fb.read_lerobot(root)), f"{DEPTH}.*to take its place"),
        (None, lambda root: fb.read_lerobot(root, [0, 2, 1]), "split 'train' would not follow one another"),
        (by_episode, lambda root: fb.read_lerobot(root, [1]), r"labels\.csv: it refers to episodes"),
    ],
)
def test_what_cannot_be_carried_is_named_and_rows_only_leaves_it_out(rich, prepare, steps, message, tmp_path):
    if prepare:
        prepare(rich)
    before = files_of(tmp_path)
    with pytest.raises(ValueError, match=f"{message}.*rows_only=True"):
        fb.write_lerobot(steps(rich), rich, overwrite=True)
    assert files_of(tmp_path) == before
    wanted = torch.cat(list(steps(rich)))["action"]
    fb.write_lerobot(steps(rich), rich, overwrite=True, rows_only=True)
    assert torch.equal(torch.cat(list(fb.read_lerobot(rich)))["action"], wanted)
    assert ((rich / "README.md").exists(), (rich / "scores.parquet").exists()) == (True, False)


def test_an_append_refuses_annotations_for_which_the_dataset_has_no_place(tmp_path):
    root, other = (fb.write_lerobot(tagged(1), tmp_path / name, 10, "task") for name in "ab")
    edit_table(other / EPISODES, operator=["Ada"])
    with pytest.raises(ValueError, match=r"column operator would be lost.*rows_only=True"):
        fb.write_lerobot(fb.read_lerobot(other), root, append=True)
    assert tags_in(fb.read_lerobot, fb.write_lerobot(fb.read_lerobot(other), root, append=True, rows_only=True)) == [
        1,
        1,
    ]


@samples
def test_the_further_fields_of_v2_episodes_and_unused_tasks_are_copied(tmp_path):
    root = copy_of("lerobot/v2.1_mixed", tmp_path)
    first, second = lines_of(root / "meta/episodes.jsonl")
    (root / "meta/episodes.jsonl").write_text(f"{json.dumps(first)}\n{json.dumps(second | {'scene': {'cups': 2}})}")
    with (root / "meta/tasks.jsonl").open("a") as file:
        file.write('{"task_index": 2, "task": "valid"}')
    copy = fb.write_lerobot(fb.read_lerobot(root), tmp_path / "out")
    assert pq.read_table(copy / EPISODES)["scene"].to_pylist() == [None, {"cups": 2}]
    assert fb.read_lerobot(copy).tasks == {0: "reach", 1: "push", 2: "valid"}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["y", "x"], "in the order"),
        ({"motors": ["x", "z"]}, "if they mean the same"),
        ({"y": 1, "x": 0}, None),
        (None, None),
    ],
)
def test_concat_refuses_entries_whose_names_or_order_differ(names, message, tmp_path):
    (steps,), readers = tagged(1), []
    for i, own in enumerate((["x", "y"], names)):
        root = fb.write_lerobot(steps.clone().set("action", torch.zeros(3, 2)), tmp_path / str(i), 10, "task")
        feature("action", names=own)(root)
        readers.append(fb.read_lerobot(root))
    if message:
        with pytest.raises(ValueError, match=message):
            fb.concat(readers)
        readers[1].metadata["features"]["action"]["names"] = ["x", "y"]
    assert fb.read_lerobot(fb.write_lerobot(fb.concat(readers), tmp_path / "both")).rows == 6


# Minari


def recorded_by_minari(name, data_format, author="Ada"):
    image = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    space = gym.spaces.Dict(
        image=image, mission=gym.spaces.Text(20), pair=gym.spaces.Tuple([gym.spaces.Discrete(9)] * 2)
    )
    frames = np.random.default_rng(0).integers(256, size=(3, 4, 32, 32, 3), dtype=np.uint8)
    episodes = [
        EpisodeBuffer(
            seed=100 + i,
            options={"level": i},
            observations={"image": frames[i], "mission": [f"door{i}"] * 4, "pair": (np.arange(4), np.arange(4) + i)},
            actions=np.arange(3) % 2,
            rewards=[0.1] * 3,
            terminations=[False, False, True],
            truncations=[False] * 3,
            infos={"qpos": np.arange(8.0).reshape(4, 2) + i, "room": ["hall"] * 4, "lives": [3, 3, 2, 1]},
        )
        for i in range(3)
    ]
    options = {"action_space": gym.spaces.Discrete(2), "data_format": data_format, "author": author}
    dataset = minari.create_dataset_from_buffers(name, episodes, observation_space=space, **options)
    dataset.storage.update_episode_metadata([{"operator": f"shift {i}"} for i in range(3)])
    return dataset


def as_minari_reads(dataset, numbers):
    def plain(value):
        if isinstance(value, dict):
            return {name: plain(inner) for name, inner in value.items()}
        if isinstance(value, bytes):
            return value.decode()
        return (
            [*map(plain, value)] if isinstance(value, tuple | list) or np.ndim(value) == 1 else np.array(value).tolist()
        )

    episodes = zip(dataset.storage.get_episodes(numbers), dataset.storage.get_episode_metadata(numbers))
    return [plain(episode | details | {"id": None}) for episode, details in episodes]


@pytest.fixture
def minari_home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    ("source", "target"), [("hdf5", None), ("arrow", None), ("parquet", None), ("hdf5", "arrow"), ("arrow", "hdf5")]
)
def test_minari_reads_a_copy_as_it_reads_its_source(source, target, minari_home):
    wanted = as_minari_reads(recorded_by_minari("a-v0", source), [2, 0])
    (minari_home / "a-v0/README.md").write_text("card")
    fb.write_minari(fb.read_minari("a-v0", [2, 0]), minari_home / "a-v0", data_format=target, overwrite=True)
    copy = minari.load_dataset("a-v0")
    assert as_minari_reads(copy, [0, 1]) == wanted
    assert ([each.id for each in copy], copy.total_steps, copy.storage.FORMAT) == ([0, 1], 6, target or source)
    assert (minari_home / "a-v0/README.md").read_text() == "card"
    assert fb.read_minari("a-v0").rows == 6


def test_a_merge_of_minari_datasets_keeps_what_they_disagree_on(minari_home):
    sources = [recorded_by_minari("a-v0", "hdf5", "Ada"), recorded_by_minari("b-v0", "arrow", "Bo")]
    edit_json(minari_home / "b-v0/data/metadata.json", lambda metadata: metadata.update(ref_max_score=9))
    fb.write_minari(fb.concat([fb.read_minari(name, [1]) for name in ("a-v0", "b-v0")]), minari_home / "c-v0")
    merged = minari.load_dataset("c-v0")
    assert as_minari_reads(merged, [0, 1]) == [as_minari_reads(source, [1])[0] for source in sources]
    assert (merged.storage.metadata["author"], merged.storage.metadata["merged_from"][1]["ref_max_score"]) == (
        {"Ada", "Bo"},
        9,
    )


def test_a_minari_reader_that_changes_its_rows_names_what_they_lack(minari_home):
    recorded_by_minari("a-v0", "hdf5")
    with pytest.raises(ValueError, match=r"seed.*infos of each reset.*float_dtype.*rows_only=True"):
        fb.write_minari(fb.read_minari("a-v0", float_dtype=torch.float32), minari_home / "b-v0")
    fb.write_minari(fb.read_minari("a-v0", float_dtype=torch.float32), minari_home / "b-v0", rows_only=True)
    fb.write_minari(fb.read_minari("a-v0", keys=[("obs", "pair")]), minari_home / "c-v0")
    assert [list(minari.load_dataset(name).observation_space) for name in ("b-v0", "c-v0")] == [
        ["image", "mission", "pair"],
        ["pair"],
    ]


def test_what_lies_beside_minaris_episodes_is_carried_or_named(minari_home):
    for name, data_format in (("a-v0", "hdf5"), ("b-v0", "arrow")):
        recorded_by_minari(name, data_format)
    with h5py.File(minari_home / "a-v0/data/main_data.hdf5", "a") as file:
        file["calibration"] = [1, 2]
    (minari_home / "b-v0/data/2/_note.txt").write_text("mine")
    for name in "ab":
        fb.write_minari(fb.read_minari(f"{name}-v0", [2]), minari_home / f"{name}-v1")
    with h5py.File(minari_home / "a-v1/data/main_data.hdf5") as file:
        assert (file["calibration"][:].tolist(), (minari_home / "b-v1/data/0/_note.txt").read_text()) == (
            [1, 2],
            "mine",
        )
    with pytest.raises(ValueError, match=r"\['calibration'\] beside its episodes"):
        fb.write_minari(fb.read_minari("a-v0"), minari_home / "a-v2", data_format="arrow")


@samples
def test_a_dataset_of_minaris_and_one_of_ours_are_merged(tmp_path):
    theirs = fb.read_minari(SAMPLES / "minari/cartpole/hdf5-v0")
    ours = fb.read_minari(fb.write_minari(fb.GymStepper("CartPole-v1", seed=0, max_steps=9), tmp_path / "ours"))
    merged = fb.read_minari(fb.write_minari(fb.concat([theirs, ours]), tmp_path / "merged"))
    assert torch.equal(torch.cat(list(merged))["next_obs"], torch.cat([*theirs, *ours])["next_obs"])
