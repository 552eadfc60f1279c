"""Videos as cameras and other programs make them, against PyAV's own decoding and against worked colours."""

import os
import subprocess
import sys
import tempfile
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support.datasets import copy_of, samples, tagged
from tests.support.lerobot import DATA, as_another_program_writes, decoded, edit_table, moving

CAMERA, KEY = "observation.images.image", ("obs", "images", "image")


def panning(count, height=64, width=64):
    scene = np.random.default_rng(0).integers(256, size=(8, 40, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    return np.stack([scene[:height, 2 * i : 2 * i + width] for i in range(count)])


def robot(folder, lengths, size=(64, 64)):
    """Another program's dataset, whose action is the row's number. It returns its folder and its video's path."""
    rows = np.arange(sum(lengths))
    arrays = {
        "observations": panning(len(rows), *size),
        "actions": rows,
        "timeouts": np.isin(rows + 1, np.cumsum(lengths)),
    }
    steps = (item.exclude("final_obs_missing") for item in fb.read_arrays(arrays))
    root = as_another_program_writes(fb.write_lerobot(steps, Path(folder) / "set", 10, "sort", video="h264"))
    return root, next(root.rglob("*.mp4"))


def encode(path, frames, codec="libx264", options=(), first=0, rate=10, has_sound=False, **settings):
    frames = [f if isinstance(f, av.VideoFrame) else av.VideoFrame.from_ndarray(f.copy(), "rgb24") for f in frames]
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate, options=dict(options), height=frames[0].height, width=frames[0].width)
        sound = file.add_stream("aac", 8000, layout="mono") if has_sound else None
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for number, frame in enumerate(frames, first):
            frame.pts, frame.time_base = number, 1 / Fraction(rate)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if sound:
            noise = av.AudioFrame.from_ndarray(np.ones((1, 4096), np.float32), "fltp", "mono")
            noise.sample_rate = 8000
            file.mux([*sound.encode(noise), *sound.encode()])


def assert_frames(root, frames):
    """Each row has the frame of its number, in order and shuffled."""
    reader = fb.read_lerobot(root)
    in_order = torch.cat(list(reader))
    shuffled = torch.cat(list(fb.Epochs(reader.as_buffer(), 3, seed=0, keys=[KEY, "action"])))
    for rows in (in_order, shuffled):
        assert np.array_equal(rows[KEY], frames[rows["action"].numpy()])


@pytest.mark.parametrize("codec", ["libx264", "libvpx-vp9"])
@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize(("space", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)])
def test_colours_are_those_that_were_filmed(codec, is_full_range, space, red, blue, tmp_path):
    rgb = np.array([200, 40, 60])
    luma = rgb @ [red, 1 - red - blue, blue]
    chroma = (rgb[[2, 0]] - luma) / [2 - 2 * blue, 2 - 2 * red]
    planes = (luma, *128 + chroma) if is_full_range else (16 + luma * 219 / 255, *128 + chroma * 224 / 255)
    pixels = np.repeat(np.round(planes), [4096, 1024, 1024]).astype(np.uint8).reshape(96, 64)
    frames, tags = [av.VideoFrame.from_ndarray(pixels, "yuv420p") for _ in range(2)], (space, 1 + is_full_range)
    for frame in frames:
        frame.colorspace, frame.color_range = tags
    root, video = robot(tmp_path, [2])
    encode(video, frames, codec, colorspace=tags[0], color_range=tags[1])
    copy = fb.write_lerobot(fb.read_lerobot(root), tmp_path / "copy")
    for reader in (fb.read_lerobot(root), fb.read_lerobot(root, image_size=(20, 30)), fb.read_lerobot(copy)):
        assert np.abs(next(reader)[KEY].numpy() - rgb).max() <= 3


def tag_matrix(video, a, b, c, d):
    """Writes the display matrix into the video's track header, which has it 44 bytes after its name."""
    data = bytearray(video.read_bytes())
    place = data.rindex(b"tkhd") + 44
    data[place : place + 20] = (np.array([a, b, 0, c, d]) << 16).astype(">i4").tobytes()
    video.write_bytes(data)


@pytest.mark.parametrize("matrix", [(0, -1, 1, 0), (-1, 0, 0, -1), (0, 1, -1, 0), (-1, 0, 0, 1)])
def test_frames_are_turned_upright_also_in_a_copy(matrix, tmp_path):
    root, video = robot(tmp_path, [2, 2], (32, 64))
    as_encoded = decoded(video)
    tag_matrix(video, *matrix)
    with av.open(str(video)) as file:
        turns = next(file.decode(video=0)).rotation // 90  # Counterclockwise, as numpy has them.
    upright = as_encoded[:, :, ::-1] if matrix == (-1, 0, 0, 1) else np.rot90(as_encoded, turns, (1, 2))
    assert_frames(root, upright)
    assert_frames(fb.write_lerobot(fb.read_lerobot(root, [1]), tmp_path / "copy"), upright)
    assert_frames(fb.write_lerobot(fb.read_lerobot(root, [1]), tmp_path / "png", video=False), upright)
    assert next(fb.read_lerobot(root, image_size=(8, 12)))[KEY].shape == (2, 8, 12, 3)


@samples
@pytest.mark.parametrize(
    ("count", "options"), [(9, {}), (10, {"first": -5}), (5, {"rate": Fraction(125, 10)}), (5, {"rate": 8})]
)
def test_spare_or_hidden_frames_and_a_clock_that_is_off_leave_each_row_its_frame(count, options, tmp_path):
    root = copy_of("lerobot/v2.1_video", tmp_path)
    video = next(root.rglob("episode_000000.mp4"))
    encode(video, panning(count, 64, 96), options={"g": "30", "bf": "0"}, **options)
    copy = fb.write_lerobot(fb.read_lerobot(root), tmp_path / "out")
    for path in (root, copy):
        assert np.array_equal(next(fb.read_lerobot(path))["obs", "images", "cam"], decoded(video)[:5])


@samples
def test_a_video_that_ran_on_for_long_is_read_with_the_tolerance_that_the_error_names(tmp_path):
    root = copy_of("lerobot/v2.1_video", tmp_path)
    encode(video := next(root.rglob("episode_000000.mp4")), panning(30, 64, 96))
    with pytest.raises(ValueError, match=r"it has 30 frames, but episode 0 has 5.* pass tolerance=3"):
        next(fb.read_lerobot(root))
    assert np.array_equal(next(fb.read_lerobot(root, tolerance=3))["obs", "images", "cam"], decoded(video)[:5])


@pytest.mark.parametrize("pace", [0.92, 1.08])
def test_timestamps_that_drift_give_way_to_the_count_of_frames(pace, tmp_path):
    root, video = robot(tmp_path, [20, 20])
    edit_table(root / DATA, timestamp=np.tile(np.arange(20, dtype=np.float32) * pace / 10, 2))
    assert_frames(root, decoded(video))
    assert_frames(fb.write_lerobot(fb.read_lerobot(root, [1]), tmp_path / "copy"), decoded(video))


def test_timestamps_that_name_frames_exactly_are_followed(tmp_path):
    root, video = robot(tmp_path, [3, 4])
    edit_table(root / DATA, timestamp=np.float32([0, 0.1, 0.2, 0, 0.1, 0.2, 0.4]))
    encode(video, panning(8))
    assert_frames(root, decoded(video)[[0, 1, 2, 3, 4, 5, 7]])


ENCODINGS = {
    "open hevc": ("libx265", {"g": "2", "x265-params": "log-level=none:pools=1"}),
    "long open hevc": ("libx265", {"g": "6", "x265-params": "log-level=none:pools=1:bframes=3:b-adapt=0:scenecut=0"}),
    "open h264": ("libx264", {"g": "6", "x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}),
    "closed h264": ("libx264", {"g": "5", "bf": "2"}),
    "vp9": ("libvpx-vp9", {"g": "4"}),
}


@pytest.fixture(scope="module", params=ENCODINGS)
def recording(request, tmp_path_factory):
    root, video = robot(tmp_path_factory.mktemp("video"), [7, 9, 1, 12, 11])
    encode(video, panning(40), *ENCODINGS[request.param])
    return root, decoded(video)


@pytest.mark.long
@settings(max_examples=12)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=6))
def test_any_episodes_of_any_encoding_are_copied_with_their_very_frames(recording, episodes):
    root, frames = recording
    with tempfile.TemporaryDirectory() as folder:
        copy = fb.write_lerobot(fb.read_lerobot(root, episodes), folder)
        assert_frames(copy, frames)
        assert all(len(decoded(video)) for video in copy.rglob("*.mp4"))


def test_a_copy_of_all_episodes_is_one_video_with_each_frame_once(recording, tmp_path):
    root, frames = recording
    (video,) = fb.write_lerobot(fb.read_lerobot(root), tmp_path).rglob("*.mp4")
    assert np.array_equal(decoded(video), frames)


def test_sound_is_copied_or_named(tmp_path):
    root, video = robot(tmp_path, [3, 3])
    encode(video, panning(6), has_sound=True)
    copy = fb.write_lerobot(fb.read_lerobot(root, [1]), tmp_path / "copy")
    assert_frames(copy, decoded(video))
    with av.open(str(next(copy.rglob("*.mp4")))) as file:
        assert list(file.decode(audio=0))
    with pytest.raises(ValueError, match=r"has sound.*rows_only=True"):
        fb.write_lerobot(fb.read_lerobot(root), tmp_path / "png", video=False)
    assert_frames(
        fb.write_lerobot(fb.read_lerobot(root), tmp_path / "png", video=False, rows_only=True), decoded(video)
    )


def test_each_episode_that_we_encode_begins_with_a_key_frame(tmp_path):
    (video,) = fb.write_lerobot(tagged(1, 2, 3), tmp_path, 10, "task", video=True).rglob("*.mp4")
    with av.open(str(video)) as file:
        assert [frame.key_frame for frame in file.decode(video=0)][::3] == [True] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_thread_is_left_or_runs_at_another_priority_for_av1(tmp_path):
    def policies():
        return {os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")}

    before, meanwhile = policies(), set()
    fb.write_lerobot(moving(2, 3), tmp_path, 10, lambda step: meanwhile.update(policies()) or "task", video="av1")
    assert policies() == meanwhile == before


def test_narrow_frames_are_written_as_av1_unless_its_encoder_would_crash(tmp_path):
    write = partial(fb.write_lerobot, tagged(1, 2), tmp_path / "set", 10, "task", video="av1")
    if av.__version__.startswith("15."):
        with pytest.raises(ValueError, match="16 pixels wide"):
            write()
        assert not list(tmp_path.iterdir())
    else:
        assert fb.read_lerobot(write()).rows == 6


FORK_AFTER_VIDEO = """
import gc, os, signal, sys, torch
os.register_at_fork(after_in_child=lambda: (signal.alarm(30), gc.collect()))  # It runs before the package's own.
import fastrl_buffers as fb
from fastrl_buffers.datasets.lerobot import reader
from tests.support.datasets import tagged
from tests.support.lerobot import moving
gc.disable()
reader.PIECE_BYTES = 2000
source = fb.read_lerobot(fb.write_lerobot(tagged(1, 2, length=9), sys.argv[1], 10, "task", video="av1"))
cycle = [fb.read_lerobot(sys.argv[1])]
next(source), next(cycle[0]), cycle.append(cycle)
del cycle  # Only the collector can free its decoder now, and in a fork that would wait for threads that are gone.
frozen = gc.get_freeze_count()
if not (child := os.fork()):
    assert gc.get_freeze_count() == frozen
    gc.collect()
    assert sum(map(len, source)) == 15
    sys.exit(0)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.long
def test_a_fork_is_left_alone_and_can_go_on_with_a_video_that_was_half_read(tmp_path):
    subprocess.run([sys.executable, "-c", FORK_AFTER_VIDEO, tmp_path / "set"], check=True, timeout=120)
