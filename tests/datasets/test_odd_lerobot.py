"""LeRobot datasets as people really have them: old, odd, or slightly wrong."""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers.datasets.lerobot import new_files
from tests.support.datasets import SAMPLES, assert_same, copy_of, edit_json, samples, tagged
from tests.support.lerobot import DATA, EPISODES, as_another_program_writes, edit_table, feature, info, moving
from tests.support.streams import column


def rows_of(root, **options):
    return torch.cat(list(fb.read_lerobot(root, **options))).exclude("task_index")


def version_2_0(root):
    info(codebase_version="v2.0")(root)
    (root / "meta/episodes_stats.jsonl").unlink()


def without_frame_index(root):
    version_2_0(root)
    edit_json(root / "meta/info.json", lambda value: value["features"].pop("frame_index"))
    for file in root.glob("data/*/*.parquet"):
        edit_table(file, frame_index=None)


def with_jitter(root):
    timestamps = pq.read_table(root / DATA)["timestamp"].to_pylist()
    edit_table(root / DATA, timestamp=[time + 0.003 * (i % 3 - 1) for i, time in enumerate(timestamps)])


def in_a_cache_with_shared_blobs(root):
    cache = root.parent / "hub"
    for folder in ("blobs/ab", "datasets--me--set/blobs", "datasets--me--set/snapshots"):
        (cache / folder).mkdir(parents=True)
    root = root.rename(cache / "datasets--me--set/snapshots/main")
    for i, file in enumerate([file for file in root.rglob("*") if file.is_file()]):
        (blob := cache / f"datasets--me--set/blobs/{i}").symlink_to(file.rename(cache / f"blobs/ab/{i}"))
        file.symlink_to(blob)
    return root


@samples
@pytest.mark.parametrize(
    ("version", "change"),
    [
        ("v2.1", version_2_0),
        ("v2.1", without_frame_index),
        ("v3.0", info(storage_format="lerobot")),
        ("v3.0", with_jitter),
        ("v3.0", in_a_cache_with_shared_blobs),
    ],
)
def test_an_old_or_unusual_dataset_gives_the_same_rows_and_statistics(version, change, tmp_path):
    root = copy_of(sample := f"lerobot/{version}_mixed", tmp_path)
    root = change(root) or root
    assert_same(fb.read_lerobot(root), wanted := rows_of(SAMPLES / sample))
    torch.testing.assert_close(fb.read_lerobot(root).stats["action", "mean"], wanted["action"].mean(0))


@samples
def test_tolerance_limits_how_far_off_a_frame_may_be(tmp_path):
    with_jitter(root := copy_of("lerobot/v3.0_mixed", tmp_path))
    with pytest.raises(ValueError, match=r"no frame at .* see tolerance="):
        rows_of(root, tolerance=0.001)


@samples
def test_rename_comes_before_transitions_and_a_warning_names_it(tmp_path):
    root = copy_of("lerobot/v3.0_image", tmp_path)
    names = {"observation.state": "state", "observation.images.cam": "image", "action": "actions"}
    table = pq.read_table(root / DATA)
    pq.write_table(table.rename_columns([names.get(name, name) for name in table.column_names]), root / DATA)
    edit_json(
        root / "meta/info.json", lambda x: x.update(features={names.get(n, n): f for n, f in x["features"].items()})
    )
    with pytest.warns(UserWarning, match="rename="):
        fb.read_lerobot(root)
    rename = {"state": ("obs", "state"), "image": ("obs", "images", "cam"), "actions": "action"}
    assert_same(fb.read_lerobot(root, rename=rename), rows_of(SAMPLES / "lerobot/v3.0_image"))


@pytest.fixture
def foreign(tmp_path):
    """Three recordings of four frames, as another program would write them."""
    return as_another_program_writes(fb.write_lerobot(moving(3, 4), tmp_path / "set", 10, "push", video=True))


@pytest.mark.parametrize(
    ("done", "terminated"), [("terminated", [1, 1, 1]), ("truncated", [0, 0, 0]), ("success", [0, 1, 0])]
)
def test_done_on_the_last_two_frames_ends_one_episode(foreign, done, terminated):
    flags = {"next.done": [False, False, True, True] * 3, "next.success": [i in (6, 7) for i in range(12)]}
    edit_table(foreign / DATA, **flags, **{"next.truncated": [False] * 12})
    feature("next.success", dtype="bool", shape=[1])(foreign)
    rows = rows_of(foreign, done=done)
    assert rows["step_id"].tolist() == [0, 1, 2, 3] * 3
    assert (rows["terminated"][3::4].tolist(), (~rows["truncated"][3::4]).tolist()) == (terminated, terminated)


def test_two_episodes_that_claim_the_same_frames_are_refused_only_if_they_are_read(foreign):
    camera = "videos/observation.images.image"
    edit_table(
        foreign / EPISODES, **{f"{camera}/from_timestamp": [0, 0.4, 0], f"{camera}/to_timestamp": [0.4, 0.8, 0.4]}
    )
    with pytest.raises(ValueError, match=r"to both episode.* 0 and .*2"):
        rows_of(foreign)
    assert len(rows_of(foreign, episodes=[1])) == 4


def test_a_stale_file_index_is_read_past_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(new_files, "FILE_EPISODES", 2)
    root = fb.write_lerobot(steps := moving(3, 4), tmp_path, 10, "push")
    for file in root.glob("meta/episodes/*/*"):
        edit_table(file, **{"data/file_index": [0] * pq.read_metadata(file).num_rows})
    with pytest.warns(UserWarning, match=r"wrong data file for the episodes \[2\]"):
        assert_same(fb.read_lerobot(root), steps)


def test_an_odd_feature_stops_nothing_unless_it_is_asked_for(foreign):
    feature("sound", dtype="audio", shape=[1])(foreign)
    with pytest.raises(ValueError, match="sound has the unknown dtype"):
        fb.read_lerobot(foreign)
    assert len(rows_of(foreign, keys=["obs"])) == 12


def fill_both(readers):
    buffer = fb.ReplayBuffer(99)
    for reader in readers:
        fb.fill(reader, buffer)
    return buffer


@pytest.mark.parametrize("join", [fb.concat, fb.Interleave, fill_both])
def test_joined_datasets_keep_their_tasks_apart(join, tmp_path):
    roots = [fb.write_lerobot(moving(1, 2), tmp_path / str(i), 10, task) for i, task in enumerate("aba")]
    buffer = fb.fill(join([fb.read_lerobot(root) for root in roots]), fb.ReplayBuffer(6))
    fb.save(buffer, tmp_path / "saved")
    opened = fb.open_buffer(tmp_path / "saved")
    assert opened.tasks == {0: "a", 1: "b"}
    assert [opened.tasks[index] for index in column([opened[:]], "task_index")] == list("aabbaa")


def test_float_frames_do_not_silently_miss_the_video(tmp_path):
    steps = moving(1, 4)
    steps.update({key: steps[key].permute(0, 3, 1, 2) / 255 for key in ("obs", "next_obs")})
    with pytest.warns(UserWarning, match="uint8"):
        fb.write_lerobot(steps, tmp_path / "a", 10, "push", video="h264")
    with warnings.catch_warnings(action="error"):
        fb.write_lerobot(steps, tmp_path / "b", 10, "push")


@samples
def test_image_size_and_float_dtype():
    rows = rows_of(SAMPLES / "lerobot/v3.0_mixed", image_size=(32, 48), float_dtype=torch.float16)
    assert (rows["action"].dtype, rows["reward"].dtype) == (torch.float16, torch.float32)
    for name, full in rows_of(SAMPLES / "lerobot/v3.0_mixed")["next_obs", "images"].items():
        halved = full.float().unflatten(2, (48, 2)).unflatten(1, (32, 2)).mean((2, 4))
        assert (rows["next_obs", "images", name] - halved).abs().mean() < 2


def with_outcomes(root, lengths, successes):
    """Another program's dataset, with `next.done` at each episode's end, and no `next.truncated`."""
    steps = torch.cat(
        [moving(1, length).set("episode_id", torch.full([length], i)) for i, length in enumerate(lengths)]
    )
    as_another_program_writes(fb.write_lerobot(steps, root, 10, "push"))
    ends = [(step == length - 1, won) for length, won in zip(lengths, successes) for step in range(length)]
    flags = {"next.done": [is_end for is_end, _ in ends], "next.success": [is_end and won for is_end, won in ends]}
    edit_table(root / DATA, **flags, **{"next.truncated": None})
    edit_json(root / "meta/info.json", lambda value: value["features"].pop("next.truncated"))
    feature("next.success", dtype="bool", shape=[1])(root)
    return root


def assert_runs_are_read_as_single_episodes_are(root, **options):
    """`fill` and `as_buffer` read many episodes at a time, and a loop reads one."""
    expected = rows_of(root, **options)
    assert_same([fb.fill(fb.read_lerobot(root, **options))[:]], expected)
    assert_same([fb.read_lerobot(root, **options).as_buffer()[:]], expected)


@pytest.mark.parametrize("keys", [None, ["action"]])
@pytest.mark.parametrize("done", [None, "terminated", "success"])
def test_runs_of_another_programs_episodes(tmp_path, done, keys):
    root = with_outcomes(tmp_path, [2, 3, 1, 1, 5, 5, 2, 5], [False, True, False, True, False, True, True, False])
    assert_runs_are_read_as_single_episodes_are(root, done=done, keys=keys)
    assert_runs_are_read_as_single_episodes_are(root, done=done, keys=keys, episodes=[0, 2, 3, 4, 7, 5, 6])


def test_runs_of_our_own_episodes_of_which_some_are_partial(tmp_path):
    steps = torch.cat(list(fb.GymStepper("CartPole-v1", seed=0, max_steps=300)))
    is_lost = (steps["episode_id"] == 4) & (steps["step_id"] < 3) | (steps["episode_id"] == 8) & (steps["step_id"] > 5)
    root = fb.write_lerobot([steps[~is_lost]], tmp_path, 10, "balance")
    assert_runs_are_read_as_single_episodes_are(root)
    assert torch.equal(fb.fill(fb.read_lerobot(root))[:]["next_obs"], steps[~is_lost]["next_obs"])


def test_done_without_success_at_the_longest_length_is_a_time_limit_also_in_a_part_or_a_copy(tmp_path):
    def terminated(root, *episodes, **options):
        return [bool(item["terminated"][-1]) for item in fb.read_lerobot(root, episodes or None, **options)]

    root = with_outcomes(tmp_path / "set", [3, 5, 5, 2], [False, False, True, True])
    assert terminated(root) == terminated(root, keys=["obs"]) == [True, False, True, True]
    assert terminated(root, done="terminated") == [True] * 4
    copy = fb.write_lerobot(fb.read_lerobot(root, [0, 3], keys=["obs"]), tmp_path / "copy")
    assert terminated(root, 0, 3) == terminated(copy) == [True, True]


def test_episodes_that_lerobot_has_recorded_into_our_dataset_are_read_and_copied(tmp_path):
    root = fb.write_lerobot(moving(1, 3), tmp_path / "set", 10, "push")
    for _ in range(2):
        fb.write_lerobot(moving(1, 3), root, task="push", append=True)
    (root / "meta/fastrl_buffers/chunk-000/file-001.parquet").unlink()
    for path in (root, fb.write_lerobot(fb.read_lerobot(root), tmp_path / "copy")):
        rows = rows_of(path)
        assert rows["final_obs_missing"].nonzero().tolist() == [[5]]
        assert rows["next_obs"][:, 0, 0, 0].tolist() == [2, 4, 6, 2, 4, 4, 2, 4, 6]
        assert_same([fb.read_lerobot(path).as_buffer()[:]], rows)


def test_an_append_does_not_drop_rewards_for_which_the_dataset_has_no_place(foreign):
    edit_json(foreign / "meta/info.json", lambda value: value["features"].pop("next.reward"))
    with pytest.raises(ValueError, match=r"no feature next\.reward.* set it to zero"):
        fb.write_lerobot(moving(1, 4), foreign, task="push", append=True)
    fb.write_lerobot(moving(1, 4).set("reward", torch.zeros(4)), foreign, task="push", append=True)
    assert len(rows_of(foreign)) == 16


def test_a_relative_path_may_have_a_colon(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_same(fb.read_lerobot(fb.write_lerobot(moving(1, 2), "at-12:30", 10, "push")), moving(1, 2))
    assert_same(fb.read_minari(fb.write_minari(moving(1, 2), "at-12:31", data_format="arrow")), moving(1, 2))


def test_nesting_and_size_past_the_limits_are_refused(foreign):
    text = (foreign / "meta/info.json").read_text()
    for entry in ('"x": ' + "[" * 600 + "]" * 600, '"features": {"' + ".".join("a" * 3000) + '": {}}'):
        (foreign / "meta/info.json").write_text(f"{text.rstrip()[:-1]}, {entry}}}")
        with pytest.raises(ValueError, match=r"info\.json: .*limit of \d+ levels"):
            fb.read_lerobot(foreign)

    (foreign / "meta/info.json").write_text(text)
    rows = 2**24 + 1
    zeros = pa.array(np.zeros(rows, np.bool_))
    pq.write_table(
        pa.table(dict.fromkeys(("action", "next.reward", "next.done", "next.truncated"), zeros)), foreign / DATA
    )
    pq.write_table(pq.read_table(foreign / EPISODES).slice(0, 1), foreign / EPISODES)
    edit_table(foreign / EPISODES, length=[rows], dataset_to_index=[rows])
    info(total_episodes=1, total_frames=rows)(foreign)
    with pytest.raises(ValueError, match="past the limit of 16,777,216 steps"):
        next(fb.read_lerobot(foreign))


def test_notes_that_would_give_a_feature_another_shape_are_refused(tmp_path):
    root = fb.write_lerobot(moving(1, 2), tmp_path, 10, "push")
    edit_json(
        root / "meta/fastrl_buffers.json", lambda x: [c.update(shape=[3, 32, 48]) for c in x["columns"] if c["shape"]]
    )
    with pytest.raises(ValueError, match=r"the shape \[3, 32, 48\], but info.json has \[32, 48, 3\]"):
        fb.read_lerobot(root)


@pytest.mark.parametrize(
    ("column", "change", "message"),
    [("frame_index", lambda old: old + 1, "gives episode 2"), ("timestamp", lambda old: 2 * old, "s apart")],
)
def test_the_episodes_before_a_faulty_one_are_read(column, change, message, tmp_path):
    fb.write_lerobot(tagged(1, 2, 3, 4), tmp_path / "set", fps=10, task="Go.")
    table = pq.read_table(tmp_path / "set" / DATA)
    values = table[column].to_numpy().copy()
    values[6:9] = change(values[6:9])
    pq.write_table(table.set_column(table.schema.get_field_index(column), column, [values]), tmp_path / "set" / DATA)
    reader = fb.read_lerobot(tmp_path / "set")
    assert [len(next(reader)) for _ in range(2)] == [3, 3]
    with pytest.raises(ValueError, match=message):
        next(reader)
    assert len(fb.fill(reader.without([2]))) == 9
