"""LeRobot datasets. `make lerobot` has the checks that need LeRobot itself."""

import json
import shutil
import weakref

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers.datasets.lerobot import reader, video_writers
from fastrl_buffers.datasets.lerobot.parquet import ParquetAppender, column_from_numpy
from fastrl_buffers.datasets.lerobot.video_index import VideoIndex
from tests.support.datasets import SAMPLES, assert_same, copy_of, edit_json, samples, varied
from tests.support.lerobot import DATA, EPISODES, G1, MOVIE, edit_table, feature, info, moving
from tests.support.streams import column, episode, to_item


@samples
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("kind", ["image", "video", "mixed"])
def test_the_samples_read_to_their_check_values(version, kind):
    source = fb.read_lerobot(SAMPLES / f"lerobot/{version}_{kind}")
    for ep, (item, length) in enumerate(zip(source, (5, 7), strict=True)):
        time = torch.arange(length)
        last = time == length - 1
        for key, t in (("obs", time), ("next_obs", (time + 1).clip(max=length - 1))):
            assert item[key, "state"].tolist() == [[ep, i, 10 * ep + i] for i in t.tolist()]
            channels = torch.broadcast_tensors(
                20 * t[:, None, None], torch.full((64, 1), 100 * ep), 2 * torch.arange(96)
            )
            cameras = item[key, "images"].keys()
            assert len(cameras) == 1 + (kind == "mixed")
            for name in cameras:
                pixels, lossy = item[key, "images", name], kind != "image" and name == "cam"
                assert pixels.dtype is torch.uint8
                assert (pixels - torch.stack(channels, 3)).abs().float().mean((1, 2, 3)).max() <= 3 * lossy
        assert (item["action"].tolist(), item["reward"].tolist()) == ([[t, -t] for t in range(length)], time.tolist())
        for key, wanted in {"terminated": ep == 0, "truncated": ep == 1, "final_obs_missing": True}.items():
            assert torch.equal(item[key], last & wanted)
        assert {source.tasks[i] for i in item["task_index"].tolist()} == {("reach", "push")[ep]}
        assert (column([item], "env_id"), column([item], "step_id")) == ([-1] * length, time.tolist())


@pytest.mark.long
@samples
def test_a_real_robots_recording_reads_as_its_files_have_it():
    with pytest.raises(FileNotFoundError, match=r"episode_000000\.parquet.*episodes=\[29, 30\]"):
        fb.read_lerobot(G1)
    for number, length in ((29, 221), (30, 277)):
        item = torch.cat(list(fb.read_lerobot(G1, [number])))
        table = pq.read_table(G1 / f"data/chunk-000/episode_{number:06d}.parquet")
        assert item["action"].tolist() == table["action"].to_pylist()
        assert item["truncated"].nonzero().tolist() == item["final_obs_missing"].nonzero().tolist() == [[length - 1]]
        assert item["terminated"].count_nonzero() == item["reward"].count_nonzero() == 0
        with av.open(G1 / f"videos/chunk-000/observation.images.cam_high/episode_{number:06d}.mp4") as movie:
            for frame, found in zip(movie.decode(video=0), item["obs", "images", "cam_high"], strict=True):
                assert np.array_equal(frame.to_ndarray(format="rgb24"), found)


def test_a_video_is_decoded_once_in_order_and_episodes_can_be_picked(tmp_path, monkeypatch):
    steps, decoded, read_packet = moving(), [], VideoIndex.read_packet
    fb.write_lerobot(steps, tmp_path, fps=5, task="x", video=True)
    monkeypatch.setattr(VideoIndex, "read_packet", lambda *args: decoded.append(args[2]) or read_packet(*args))
    monkeypatch.setattr(reader, "PIECE_BYTES", 10 * 32 * 48 * 3)
    assert_same(fb.read_lerobot(tmp_path), steps)
    assert decoded == list(range(75))
    picked = torch.cat(list(fb.read_lerobot(tmp_path, [2, 0, 1, 1])))
    assert torch.equal(picked["next_obs"], steps["next_obs"].unflatten(0, (3, 25))[[2, 0, 1, 1]].flatten(0, 1))


@pytest.mark.parametrize("rows", [1, 2, 4])
@pytest.mark.parametrize("sample", [None, pytest.param("lerobot/v3.0_mixed", marks=samples)])
def test_pieces_of_episodes_give_the_same_rows_and_resume_anywhere(rows, sample, tmp_path, monkeypatch):
    root = SAMPLES / sample if sample else fb.write_lerobot(varied(), tmp_path, fps=5, task="x", video=True)
    whole = torch.cat(list(fb.read_lerobot(root))).exclude("task_index")
    monkeypatch.setattr(reader, "PIECE_BYTES", rows * (2 * 64 * 96 * 3 if sample else 3 * 6 * 9 * 3))
    source, other, done = fb.read_lerobot(root), fb.read_lerobot(root), 0
    while done < len(whole):
        other.reset(source.state_dict())
        assert_same(other, whole[done:])
        piece = next(source)
        assert len(piece) <= rows
        done += len(piece)


@pytest.mark.parametrize("codec", ["h264", "av1"])
def test_lossy_video_stays_close_and_refuses_odd_sizes(codec, tmp_path):
    steps = moving()
    found = torch.cat(list(fb.read_lerobot(fb.write_lerobot(steps, tmp_path / "a", fps=29.97, task="x", video=codec))))
    assert (found["obs"].int() - steps["obs"]).abs().max() < 4
    with av.open(next(tmp_path.rglob("*.mp4"))) as movie:
        assert movie.streams.video[0].codec_context.codec.canonical_name == video_writers.CODECS[codec].name == codec
    with pytest.raises(ValueError, match="even sizes"):
        fb.write_lerobot(varied(), tmp_path / "b", fps=1, task="x", video=codec)


def test_a_written_dataset_has_each_steps_task_and_the_right_statistics(tmp_path, monkeypatch):
    steps, texts = moving().set("action", torch.randn(75, 2) + torch.arange(75)[:, None]), ["<b>é\n", "1"]
    fb.write_lerobot(steps, tmp_path, fps=5, task=lambda step: texts[int(step["step_id"] > 20)])
    source = fb.read_lerobot(tmp_path)
    assert [source.tasks[i] for i in column(source, "task_index")] == ([texts[0]] * 21 + [texts[1]] * 4) * 3
    total, own = (
        json.loads((tmp_path / "meta/stats.json").read_text()),
        pq.read_table(tmp_path / EPISODES).to_pylist()[1],
    )
    pixels = steps["obs"].numpy().reshape(75, -1, 3, 1, 1) / 255
    for stat in ("min", "max", "mean", "std"):
        action, of = steps["action"].double().numpy(), getattr(np, stat)
        np.testing.assert_allclose(total["action"][stat], of(action, 0))
        np.testing.assert_allclose(own[f"stats/action/{stat}"], of(action[25:50], 0))
        np.testing.assert_allclose(total["observation.images.image"][stat], of(pixels, (0, 1)))
    np.testing.assert_allclose(total["action"]["q10"], np.quantile(action, 0.1, 0))
    np.testing.assert_allclose(total["observation.images.image"]["q50"], np.median(pixels, (0, 1)))


def halve(name):
    return lambda root: (root / name).write_bytes((root / name).read_bytes()[: (root / name).stat().st_size // 2])


def put(name, text):
    return lambda root: (root / name).write_text(text)


def link_out(root):
    (root / DATA).symlink_to((root / DATA).rename(root.parent / "elsewhere"))


def lengthen(root):
    info(total_frames=10**12 + 5)(root)
    edit_table(root / EPISODES, length=[5, 10**12], dataset_to_index=[5, 10**12 + 5])


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
START = "videos/observation.images.cam/from_timestamp"
FAULTS = [
    (lambda root: (root / MOVIE).unlink(), r"file-000\.mp4: this file is missing"),
    (lambda root: (root / DATA).unlink(), r"file-000\.parquet: this file is missing"),
    (lambda root: shutil.rmtree(root / "meta/episodes"), r"episodes/chunk-000/file-000\.parquet: this file is missing"),
    *[(halve(name), f"{name}: it is cut off") for name in (DATA, MOVIE, EPISODES, "meta/info.json")],
    *[(put(name, POINTER), f"{name}: it is a Git LFS pointer") for name in (DATA, MOVIE, "meta/tasks.parquet")],
    (put(MOVIE, "ffconcat version 1.0\nfile other.mp4\n"), r"\.mp4: it is cut off, damaged or of another format"),
    (put("meta/info.json", "[" * 100_000), r"info\.json: .*recursion"),
    (info(codebase_version="v4.0"), r"info\.json: its version 'v4\.0' is unknown"),
    (info(total_frames=13), r"info\.json: .*total_frames 13.* 12"),
    (info(fps="10"), "fps must be a positive number"),
    (info(data_path="../copy/" + DATA), "outside the dataset's folder"),
    (info(video_path="/" + MOVIE), "outside the dataset's folder"),
    (info(data_path="{chunk_index.__class__}"), "may have only the fields"),
    (info(data_path="{chunk_index:0999999999999d}"), "may have only the fields"),
    (link_out, "link to outside.*follow_links=True"),
    (lengthen, f"{DATA}: it has 12 rows"),
    (feature("action", shape=[10**12]), f"{DATA}: action has the shape \\[2\\]"),
    (feature("action", dtype="O"), "unknown dtype"),
    (feature("next.reward", dtype="bool"), "next.reward holds float32"),
    (feature("observation.images.cam", shape=[10**6, 10**6, 3]), r"\.mp4: it has images of 64×96"),
    (feature("observation.images.wrist", shape=[96, 64, 3]), r"\.parquet: it has images of 64×96"),
    (feature("extra", dtype="int64", shape=[1]), "lacks the columns.*extra"),
    (lambda root: edit_table(root / EPISODES, length=[6, 6]), "length 6, but its indices span 5"),
    (lambda root: edit_table(root / EPISODES, **{START: [0.0, 0.8]}), r"\.mp4: it ends before the frame at 1\.2"),
    (lambda root: edit_table(root / EPISODES, **{START: [0.0, 0.45]}), r"\.mp4: it has no frame at 0\.45"),
    (lambda root: edit_table(root / DATA, episode_index=[0] * 6 + [1] * 6), "gives episode 1 are not its 7 frames"),
    (lambda root: edit_table(root / DATA, task_index=[2] * 12), "task_index 2"),
    (lambda root: edit_table(root / DATA, action=[[1.0, None]] * 12), "action has empty values"),
]


@samples
@pytest.mark.parametrize(("spoil", "message"), FAULTS)
def test_a_fault_names_its_file_and_cause(spoil, message, tmp_path):
    spoil(root := copy_of("lerobot/v3.0_mixed", tmp_path))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        list(fb.read_lerobot(root))


def as_hub_cache(root):
    (blobs := root.parent / "blobs").mkdir()
    for i, file in enumerate([file for file in root.rglob("*") if file.is_file()]):
        file.symlink_to(file.rename(blobs / str(i)))


def from_windows(root):
    for file in root.glob("meta/*.json*"):
        file.write_text(file.read_text() + "\n", "utf-8-sig", newline="\r\n")


@samples
@pytest.mark.parametrize(
    ("version", "change"),
    [
        ("v2.1", from_windows),
        ("v3.0", as_hub_cache),
        ("v3.0", feature("observation.images.cam", shape=[3, 64, 96], names=["channels", "height", "width"])),
        ("v3.0", feature("note", dtype="string", shape=[1])),
        ("v3.0", lambda root: pq.write_table(pq.read_table(root / DATA), root / DATA, row_group_size=3)),
        ("v3.0", lambda root: edit_table(root / DATA, **{"next.reward": [[t] for t in [*range(5), *range(7)]]})),
    ],
)
def test_other_forms_of_a_lerobot_dataset_give_the_same_rows(version, change, tmp_path):
    change(root := copy_of(sample := f"lerobot/{version}_mixed", tmp_path))
    for chosen in ([0, 1], [1, 0]):
        wanted = torch.cat(list(fb.read_lerobot(SAMPLES / sample, chosen)))
        assert_same(fb.read_lerobot(root, chosen), wanted.exclude("task_index"))


@samples
def test_chosen_keys_need_no_other_files_and_links_can_be_allowed(tmp_path):
    shutil.rmtree((root := copy_of("lerobot/v3.0_mixed", tmp_path)) / "videos")
    link_out(root)
    item = next(fb.read_lerobot(root, [1], keys=["observation.state", "episode_index"], follow_links=True))
    assert (list(item["obs"].keys()), item["episode_index"].tolist()) == (["state"], [1] * 7)


@samples
def test_a_done_inside_a_recording_ends_an_episode_and_other_features_ride_along(tmp_path):
    root, marks = copy_of("lerobot/v3.0_image", tmp_path), [False, False, True, False, True] + [False] * 7
    names = ("next.done", "next.success", "action.grip", "observation.state.raw", "step_id")
    edit_table(root / DATA, **dict.fromkeys(names, marks))
    for name in names:
        feature(name, dtype="bool", shape=[1])(root)
    rows = torch.cat(list(fb.read_lerobot(root)))
    assert rows["episode_id"].tolist() == [0] * 3 + [1] * 2 + [2] * 7
    assert rows["step_id"].tolist() == [0, 1, 2, 0, 1, *range(7)]
    for key in ("terminated", "next_success", "action.grip", ("obs", "state.raw"), "lerobot_step_id"):
        assert rows[key].tolist() == marks


@pytest.fixture
def ours(tmp_path):
    return fb.write_lerobot(fb.GymStepper("Pendulum-v1", seed=0, max_steps=9), tmp_path / "set", fps=10, task="try")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda info: info.update(fps=30), r"info.json: its fps is 30, but the frames in .* are 0.1 s apart"),
        (lambda info: info["features"]["action"].update(dtype="float16"), "action holds float32"),
    ],
)
def test_an_fps_or_a_dtype_that_the_data_belies_is_refused(ours, change, message):
    edit_json(ours / "meta/info.json", change)
    with pytest.raises(ValueError, match=message):
        list(fb.read_lerobot(ours))


def test_features_that_were_added_to_a_dataset_of_ours_are_read(ours):
    file = ours / "data/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(file).append_column("next.success", pa.array(range(9))), file)
    edit_json(
        ours / "meta/info.json", lambda info: info["features"].update({"next.success": info["features"]["index"]})
    )
    assert next(fb.read_lerobot(ours))["next_success"].tolist() == list(range(9))


def test_keys_may_name_a_successor_or_what_always_stays(ours):
    assert "obs" in next(fb.read_lerobot(ours, keys=["next_obs", "step_id"]))


@samples
def test_the_video_of_a_longer_episode_is_refused(tmp_path):
    videos = copy_of("lerobot/g1_v2.1", tmp_path) / "videos/chunk-000/observation.images.cam_high"
    (videos / "episode_000030.mp4").replace(videos / "episode_000029.mp4")
    with pytest.raises(ValueError, match=r"episode_000029.mp4: it has 277 frames, but episode 29 has 221"):
        next(fb.read_lerobot(tmp_path / "copy", [29]))


def test_a_frame_that_the_decoder_had_to_patch_up_is_refused(tmp_path):
    steps, noise = to_item(episode([0] * 40, "truncated")), torch.randint(256, (41, 64, 64, 3), dtype=torch.uint8)
    steps.update({"obs": noise[:-1], "next_obs": noise[1:]})
    (file,) = fb.write_lerobot([steps], tmp_path / "set", fps=10, task="try", video=True).rglob("*.mp4")
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2] + bytes(512) + whole[len(whole) // 2 + 512 :])
    with pytest.raises(ValueError, match=r"file-000.mp4: its frame at .* is damaged"):
        list(fb.read_lerobot(tmp_path / "set"))


def test_rows_that_wait_for_their_row_group_hold_only_the_last_few_arrays(tmp_path):
    appender, held = ParquetAppender(tmp_path / "rows.parquet", None, None), []
    for number in range(100):
        array = np.full((3, 2), number, np.float32)
        appender.add({"action": column_from_numpy(array)})
        held.append(weakref.ref(array))
    assert sum(each() is not None for each in held) <= 8
    appender.close()
    assert pq.read_table(appender.path)["action"].to_pylist() == [[row // 3] * 2 for row in range(300)]
