"""A write is whole or not at all, beside other writers too, and deletes only what it can account for."""

import errno
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import fastrl_buffers as fb
from fastrl_buffers.cli import main
from tests.support.datasets import WRITERS, hidden_in, tagged, tags_in, writers
from tests.support.lerobot import files_of

write_video, read_lerobot = WRITERS["lerobot video"]
append = partial(fb.write_lerobot, fps=30, append=True, video=True)


def is_killed_at_move(number, work):
    """Runs `work` in a fork, which is killed just before that many files have been renamed. False if it ends first."""

    def run():
        moves = itertools.count(1)
        sys.addaudithook(lambda event, _: event == "os.rename" and next(moves) == number and os.kill(os.getpid(), 9))
        work()

    child = multiprocessing.Process(target=run)
    child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return bool(child.exitcode)


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "change", "wanted"),
    [
        ("lerobot video", lambda root: append(tagged(3), root, task="new"), [1, 2, 3]),
        ("lerobot video", lambda root: fb.write_lerobot(read_lerobot(root, [1]), root, overwrite=True), [2]),
        ("hdf5", lambda root: fb.write_minari(tagged(3), root, overwrite=True), [3]),
        ("arrow", lambda root: fb.write_minari(fb.read_minari(root, [1]), root, overwrite=True), [2]),
    ],
    ids=["append", "lerobot", "hdf5", "arrow"],
)
def test_a_kill_at_any_move_and_another_while_it_is_undone_leave_the_old_dataset(kind, change, wanted, tmp_path):
    write, read = WRITERS[kind]
    before = files_of(root := write(tagged(1, 2), tmp_path / "set"))
    for move in itertools.count(1):
        if not is_killed_at_move(move, partial(change, root)):
            break
        is_killed_at_move(1 + move // 2, partial(read, root))
        assert tags_in(read, root) == [1, 2]
        assert {name: data for name, data in files_of(root).items() if name[0] != "."} == before
    assert move > 4
    assert (tags_in(read, root), hidden_in(tmp_path)) == (wanted, [])


@writers
@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_writer_leaves_no_dataset_and_the_next_clears_its_draft(write, read, exists, tmp_path):
    root = tmp_path / "set"
    if exists:
        root.mkdir()
    assert is_killed_at_move(3 if exists else 1, partial(write, tagged(1), root))
    assert (root.exists(), bool(hidden_in(tmp_path))) == (exists, True)
    with pytest.raises(FileNotFoundError):
        read(root)
    root.mkdir(exist_ok=True)
    assert (tags_in(read, write(tagged(2), root)), hidden_in(tmp_path)) == ([2], [])


def append_each(root, tags):
    for tag in tags:
        append(tagged(tag), root, task=f"task {tag}")


@pytest.mark.long
def test_processes_and_threads_append_at_once_to_a_new_dataset_while_it_is_read(tmp_path):
    root = tmp_path / "set"
    append(tagged(0), tmp_path / "warm", task="warm")
    children = [multiprocessing.Process(target=append_each, args=(root, range(i, i + 8))) for i in (0, 8)]
    for child in children:
        child.start()
    with ThreadPoolExecutor() as pool:
        threads, seen = [pool.submit(append_each, root, range(i, i + 4)) for i in (16, 20)], []
        while any(child.is_alive() for child in children):
            if root.exists():
                now = tags_in(read_lerobot, root)
                assert now[: len(seen)] == seen
                seen = now
    assert [*(child.exitcode for child in children), *(thread.result() for thread in threads)] == [0, 0, None, None]
    assert sorted(tags := tags_in(read_lerobot, root)) == list(range(24))
    assert [row["task"] for row in read_lerobot(root).episode_table()] == [f"task {tag}" for tag in tags]


def test_a_reader_that_may_not_write_sees_the_dataset_as_it_was_before_a_killed_append(tmp_path, monkeypatch):
    root = write_video(tagged(1), tmp_path / "set")
    for move in itertools.count(1):
        assert is_killed_at_move(move, lambda: append(tagged(2), root, task="new"))
        if (root / "meta/episodes/chunk-000/file-001.parquet").exists():
            break
        read_lerobot(root)
    monkeypatch.setattr(os, "access", lambda *args: False)  # Tests may run as root, who may write anywhere.
    assert tags_in(read_lerobot, root) == [1]
    assert hidden_in(root)


@writers
def test_the_folder_itself_is_kept(write, read, tmp_path, monkeypatch):
    (root := tmp_path / "set").mkdir(0o700)
    before = root.stat()
    monkeypatch.chdir(root)
    write(tagged(1), ".")
    write(tagged(2), ".", overwrite=True)
    assert (tags_in(read, "."), root.stat().st_ino, root.stat().st_mode) == ([2], before.st_ino, before.st_mode)


ON_A_MOUNT_POINT = """
import os, sys, fastrl_buffers as fb
from tests.support.datasets import tagged, tags_in
os.mkdir(f"{sys.argv[1]}/lost+found")
fb.write_minari(tagged(1), sys.argv[1])
for options in ({"overwrite": True}, {"append": True}):
    fb.write_lerobot(tagged(2), sys.argv[1], 10, "task", **options)
assert tags_in(fb.read_lerobot, sys.argv[1]) == [2, 2]
"""


@pytest.mark.long
def test_a_mount_point_is_written_to(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("needs `unshare -rm`, for a mount of its own")
    script = 'mount -t tmpfs none "$2" && exec "$0" -c "$1" "$2"'
    subprocess.run(["unshare", "-rm", "sh", "-c", script, sys.executable, ON_A_MOUNT_POINT, tmp_path], check=True)


@writers
@pytest.mark.parametrize("name", ["videos/take_1.mov", "data/chunk-000/file-007.parquet", "data/7/metadata.json"])
def test_overwrite_refuses_a_file_that_the_dataset_does_not_name_before_any_step(write, read, name, tmp_path):
    root = write(tagged(1), tmp_path / "set")
    for mine in (root / name, root / ".git/config"):
        mine.parent.mkdir(parents=True, exist_ok=True)
        mine.write_text("mine")
    before, steps = files_of(root), fb.GymStepper("CartPole-v1", max_steps=5)
    with pytest.raises(FileExistsError, match=f"also holds .*{name}.* move those out"):
        write(steps, root, overwrite=True)
    assert (files_of(root), steps.steps) == (before, 0)
    (root / name).unlink()
    assert (read(write(steps, root, overwrite=True)).rows, (root / ".git/config").read_text()) == (5, "mine")


def test_an_append_through_a_link_to_elsewhere_is_refused_before_any_step(tmp_path):
    root = write_video(tagged(1), tmp_path / "set")
    (root / "videos").symlink_to((root / "videos").rename(tmp_path / "elsewhere"))
    with pytest.raises(ValueError, match="link to outside the dataset"):
        append(tagged(2), root, task="new")
    assert len(files_of(tmp_path / "elsewhere")) == 1


def test_a_write_from_inside_a_write_of_the_same_folder_raises(tmp_path):
    with pytest.raises(RuntimeError, match="is being written by the call"):
        append(tagged(1), tmp_path, task=lambda step: append(tagged(2), tmp_path, task="inner"))


def test_a_downloaded_plan_cannot_move_files_outside_its_dataset(tmp_path):
    root = write_video(tagged(1), tmp_path / "set")
    (tmp_path / "mine").write_text("mine")
    (draft := root / ".fastrl-buffers.draft/new").mkdir(parents=True)
    (draft / "last").touch()
    (draft.parent / "plan.json").write_text(json.dumps(["../mine", "last"]))
    with pytest.raises(ValueError, match="names files outside"):
        read_lerobot(root)
    assert (tmp_path / "mine").exists()


def test_without_locks_a_second_writer_is_refused_with_a_remedy(tmp_path, monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", no_locks)
    root = write_video(tagged(1), tmp_path / "set")
    assert is_killed_at_move(6, lambda: append(tagged(2), root, task="new"))
    with pytest.raises(FileExistsError, match="if none is running, delete") as caught:
        append(tagged(3), root, task="new")
    os.unlink(str(caught.value).rpartition("delete ")[2])
    assert tags_in(read_lerobot, append(tagged(3), root, task="new")) == [1, 3]


def files_touched_by_an_append(root, count):
    touched = []
    sys.addaudithook(lambda event, _: event in ("open", "os.listdir", "os.scandir", "os.link") and touched.append(1))
    append(tagged(0), root, task="task")
    count.value = len(touched)


def test_an_append_touches_no_more_files_as_the_dataset_grows(tmp_path):
    counts = [multiprocessing.Value("i") for _ in range(2)]
    for count, more in zip(counts, (2, 12)):
        append_each(tmp_path, range(more))
        child = multiprocessing.Process(target=files_touched_by_an_append, args=(tmp_path, count))
        child.start()
        child.join()
    assert 0 < counts[1].value <= counts[0].value


@pytest.mark.parametrize("targets", [("set", "valid"), ("train", "set"), ("out", "out/valid"), (".", "valid")])
def test_a_split_never_writes_over_its_source_by_another_name(targets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fb.write_minari(tagged(1, 2, 3), "set")
    before = files_of(tmp_path)
    assert main(["split", "set/data", *targets, "--overwrite"]) == 1
    assert files_of(tmp_path) == before


def test_a_split_whose_second_part_fails_leaves_the_first_as_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("set", "train", "valid"):
        write_video(tagged(1, 2, 3), name)
    (tmp_path / "valid/notes.txt").write_text("mine")
    before = files_of(tmp_path)
    assert main(["split", "set", "train", "valid", "--overwrite"]) == 1
    assert files_of(tmp_path) == before


def test_ctrl_c_while_a_split_moves_into_place_never_parts_its_two_datasets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fb.write_minari(tagged(1, 2, 3, 4), "set")
    split, real_fsync = ["split", "set", "train", "valid", "--overwrite", "--validation", "0.5", "--seed"], os.fsync
    assert main([*split, "0"]) == 0
    for last in itertools.count(1):
        syncs = itertools.count(1)

        def fsync(file, syncs=syncs, last=last):
            if next(syncs) == last:
                signal.raise_signal(signal.SIGINT)
            real_fsync(file)

        monkeypatch.setattr(os, "fsync", fsync)
        status = main([*split, str(last)])
        assert sorted(tags_in(fb.read_minari, "train") + tags_in(fb.read_minari, "valid")) == [1, 2, 3, 4]
        if not status:
            break
    assert last > 8


def test_a_hugging_face_cache_is_not_written_to(tmp_path):
    root = write_video(tagged(1), tmp_path / "set")
    (root / "meta/info.json").symlink_to((root / "meta/info.json").rename(root / "blob"))
    with pytest.raises(ValueError, match="as in a Hugging Face cache; write to a new path"):
        append(tagged(2), root, task="new")
