"""`as_buffer`: a read-only buffer whose frames stay in their files."""

import lzma
import multiprocessing
import pickle

import psutil
import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers.datasets.lerobot import new_files
from fastrl_buffers.datasets.lerobot.video_index import VideoIndex
from tests.support.datasets import SAMPLES, samples, varied
from tests.support.graphs import STORED, same
from tests.support.lerobot import G1, moving


@pytest.fixture
def root(tmp_path):
    return fb.write_lerobot(moving(), tmp_path / "set", fps=5, task="x", video=True)


@pytest.mark.parametrize("size", [None, (4, 6)])
@pytest.mark.parametrize(
    "source", [False, True, *(pytest.param(f"lerobot/{v}_mixed", marks=samples) for v in ("v2.1", "v3.0"))]
)
def test_rows_and_samples_equal_those_of_a_filled_buffer(source, size, tmp_path):
    root = SAMPLES / source if isinstance(source, str) else fb.write_lerobot(varied(), tmp_path, 5, "x", video=source)
    reader = fb.read_lerobot(root, image_size=size)
    unit = fb.Offsets({"obs": [-1, 0], "action": range(3)})
    lazy = reader.as_buffer(unit, seed=0)
    filled = fb.fill(reader, fb.ReplayBuffer(reader.rows, unit=unit, seed=0))
    same([lazy[:], lazy.sample(9)], [filled[:], filled.sample(9)])
    assert lazy.tasks == reader.tasks


@samples
def test_any_frames_of_a_real_av1_recording_equal_the_readers():
    reader = fb.read_lerobot(G1, [30, 29], image_size=(120, 160))
    batch = reader.as_buffer(seed=0).sample(40)
    wanted = torch.cat(list(reader))[batch["index"]]
    same([batch.select("obs", "next_obs", "action")], [wanted.select("obs", "next_obs", "action")])


def test_only_the_frames_that_are_asked_for_are_decoded(root, monkeypatch):
    buffer, packets, read_packet = fb.read_lerobot(root).as_buffer(), [], VideoIndex.read_packet
    monkeypatch.setattr(VideoIndex, "read_packet", lambda *args: packets.append(args[2]) or read_packet(*args))
    buffer.sample(8, keys=["action"])
    fb.read_lerobot(root).episode_table()
    assert not packets
    buffer.read(torch.tensor([60]), keys=["obs"])
    assert 0 < len(packets) < 10


def test_no_video_stays_open(tmp_path, monkeypatch):
    monkeypatch.setattr(new_files, "FILE_EPISODES", 1)
    buffer = fb.read_lerobot(fb.write_lerobot(moving(4, 3), tmp_path, 5, "x", video=True)).as_buffer()
    assert len(buffer[:]) == 12
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


def test_it_survives_a_fork_and_a_pickle_without_its_rows(root):
    buffer = fb.read_lerobot(root).as_buffer(seed=0)
    wanted = buffer[:]
    child = multiprocessing.get_context("fork").Process(target=lambda: same([buffer[:]], [wanted]))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    pickled = pickle.dumps(buffer)
    assert len(pickled) < wanted["obs"].nbytes / 10
    same([pickle.loads(pickled).sample(5)], [buffer.sample(5)])


def test_it_is_read_only_but_has_priorities(root):
    buffer = fb.read_lerobot(root).as_buffer(sampler=fb.Prioritized(alpha=1), seed=0)
    for change in (lambda: buffer.add(buffer[:2]), buffer.clear, lambda: buffer.update([0], {"reward": [1.0]})):
        with pytest.raises(TypeError, match="read-only"):
            change()
    buffer.update_priority([7], [1e9])
    assert buffer.sample(4)["index"].tolist() == [7] * 4


def test_a_video_that_is_damaged_in_mid_training_is_named_and_the_rest_is_still_read(root):
    buffer = fb.read_lerobot(root).as_buffer()
    first = buffer[:5]
    (file,) = root.rglob("*.mp4")
    packet = VideoIndex(file).packets[40]
    with file.open("r+b") as video:
        video.seek(packet["place"])
        video.write(b"\xff" * packet["size"])
    with pytest.raises(ValueError, match=r"file-000\.mp4: its frame at 8\.0+ s is damaged"):
        buffer[40:41]
    same([buffer[:5]], [first])


@pytest.mark.parametrize("video", [False, True])
@pytest.mark.parametrize("has_been_read", [False, True])
def test_no_row_gets_the_frame_of_a_dataset_that_has_taken_the_place_of_its_own(video, has_been_read, tmp_path):
    root = fb.write_lerobot(moving(), tmp_path, 5, "x", video=video)
    reader = fb.read_lerobot(root)
    buffer = reader.as_buffer()
    if has_been_read:
        buffer[:30]
    fb.write_lerobot(fb.read_lerobot(root, [2, 1, 0]), root, overwrite=True)
    for read in (lambda: buffer[50:], lambda: next(reader)):
        with pytest.raises(ValueError, match=r"replaced.*open the dataset anew"):
            read()


def test_an_append_leaves_an_open_buffer_as_it_was(root):
    buffer = fb.read_lerobot(root).as_buffer()
    fb.write_lerobot(moving(1), root, task="y", append=True)
    assert torch.equal(buffer[:]["obs"], moving()["obs"])


def test_one_that_the_release_pickled_still_opens(monkeypatch):
    """0.1.0 pickled `read_lerobot("lerobot_v1", follow_links=True).as_buffer(seed=0)`, from inside `stored/`."""
    monkeypatch.chdir(STORED)
    old = pickle.loads(lzma.decompress((STORED / "pickled_as_buffer_v3.xz").read_bytes()))
    new = fb.read_lerobot("lerobot_v1").as_buffer(seed=0)
    same([old[:], old.sample(9)], [new[:], new.sample(9)])
