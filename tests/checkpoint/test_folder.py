"""A checkpoint folder survives kills, full disks and Ctrl-C, and damage to it is found."""

import errno
import fcntl
import json
import multiprocessing
import os
import random
import resource
import signal
import stat
import threading
import time

import pytest
import torch
import xxhash

import fastrl_buffers as fb
from tests.support.checkpoints import strays

ROWS = 4000


def rows(start, count):
    return {"x": torch.arange(start, start + count)[:, None].expand(-1, 32)}


def advance(buffer, count):
    buffer.add(rows(count * 700, 700))
    return {"count": count + 1, "weights": torch.full((2000,), count + 1)}


def checked_count(folder):
    """Loads the folder, checks that its buffer and `extra` are of the same save, and returns that save's number."""
    buffer = fb.ReplayBuffer(ROWS, sampler=fb.Prioritized())
    extra = fb.load(buffer, folder)
    stop = extra["count"] * 700
    assert (extra["weights"] == extra["count"]).all()
    assert torch.equal(buffer[:]["x"], rows(max(0, stop - ROWS), min(stop, ROWS))["x"])
    return extra["count"]


@pytest.fixture
def buffer(tmp_path):
    buffer = fb.ReplayBuffer(ROWS, sampler=fb.Prioritized())
    fb.save(buffer, tmp_path, advance(buffer, 0))
    return buffer


def save_for_ever(folder, finished, ready):
    buffer = fb.ReplayBuffer(ROWS, sampler=fb.Prioritized())
    count = fb.load(buffer, folder)["count"]
    while True:
        extra = advance(buffer, count)
        ready.send_bytes(b"")
        fb.save(buffer, folder, extra, keep=2)
        finished.value = count = count + 1


@pytest.mark.long
def test_200_kills_at_random_moments_lose_no_finished_checkpoint(buffer, tmp_path):
    finished, rng, torn = multiprocessing.RawValue("q", checked_count(tmp_path)), random.Random(0), 0
    for _ in range(200):
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.Process(target=save_for_ever, args=(tmp_path, finished, theirs))
        process.start()
        theirs.close()
        ours.recv_bytes()
        began = time.perf_counter()
        ours.recv_bytes()
        time.sleep(rng.random() * (time.perf_counter() - began))  # Somewhere in a save like the last.
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        count = checked_count(tmp_path)
        assert count - finished.value in (0, 1)
        finished.value, torn = count, torn + bool(strays(tmp_path))
    assert torn > 20
    fb.save(buffer, tmp_path)
    assert not strays(tmp_path)


def fail_at_each_size(buffer, folder):
    extra = advance(buffer, 1) | {"text": "x" * 100_000}  # The manifest is the largest file.
    for limit in (0, 10_000, 20_000, 90_000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        with pytest.raises(OSError, match=f"{folder} cannot take the checkpoint .* still load"):
            fb.save(buffer, folder, extra)
        assert (checked_count(folder), strays(folder)) == (1, set())
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    fb.save(buffer, folder, extra)


def test_a_write_that_the_system_refuses_leaves_the_last_checkpoint(buffer, tmp_path):
    checked_count(tmp_path)
    process = multiprocessing.Process(target=fail_at_each_size, args=(buffer, tmp_path))
    process.start()
    process.join()
    assert (process.exitcode, checked_count(tmp_path)) == (0, 2)


def test_ctrl_c_at_any_moment_of_a_save_leaves_a_checkpoint_and_a_usable_buffer(buffer, tmp_path, ctrl_c_in):
    rng, interrupted, before = random.Random(0), 0, 1
    for count in range(1, 60):
        extra = advance(buffer, count)
        try:
            ctrl_c_in(rng.uniform(1e-5, 0.005))
            fb.save(buffer, tmp_path, extra)
            ctrl_c_in(0)
        except KeyboardInterrupt:
            interrupted += 1
        now = checked_count(tmp_path)
        assert now in (before, count + 1)
        before = now
    assert interrupted


def test_a_load_during_another_threads_saves_sees_only_whole_checkpoints(buffer, tmp_path):
    thread = threading.Thread(target=lambda: [fb.save(buffer, tmp_path, advance(buffer, i)) for i in range(1, 30)])
    thread.start()
    while thread.is_alive():
        checked_count(tmp_path)
    assert checked_count(tmp_path) == 30


def flipped(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


@pytest.mark.parametrize("damage", [flipped, lambda data: data[:-1], lambda data: b"", lambda data: data + b"0", None])
def test_damage_to_any_file_is_found_and_named(buffer, tmp_path, damage):
    for file in [*tmp_path.glob("data/*"), *tmp_path.glob("*.json")]:
        whole = file.read_bytes()
        file.unlink() if damage is None else file.write_bytes(damage(whole))
        named = file.name if damage or file.suffix == ".bin" else "holds no finished checkpoint"
        with pytest.raises((ValueError, FileNotFoundError), match=named):
            checked_count(tmp_path)
        file.write_bytes(whole)
    assert checked_count(tmp_path) == 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_save_beside_a_damaged_manifest_deletes_no_data_and_no_good_checkpoint(tmp_path):
    buffer = fb.ReplayBuffer(1)
    first, second = (buffer.add({"x": [i]}) and fb.save(buffer, tmp_path, keep=2) for i in range(2))
    text = second.read_text()
    second.write_text(text.replace("saved", "Saved"))
    buffer.add({"x": [2]})
    fb.save(buffer, tmp_path, keep=2)
    second.write_text(text)
    assert [fb.open_buffer(path)[0]["x"] for path in (first, second, tmp_path)] == [0, 1, 2]
    second.write_text("")
    fb.save(buffer, tmp_path, keep=2)
    assert len(list(tmp_path.glob("*.json"))) + len(list(tmp_path.glob("data/*"))) == 2 + 1


def rewrite(folder, change):
    """Edits the manifest as docs/checkpoints.md describes it, with a checksum to match."""
    (file,) = folder.glob("*.json")
    manifest = json.loads(file.read_bytes())
    change(manifest)
    manifest["xxh3"] = xxhash.xxh3_64_hexdigest(json.dumps(manifest["content"], separators=(",", ":")).encode())
    file.write_text(json.dumps(manifest, indent=1), "utf-8-sig", newline="\r\n")


def test_a_reformatted_manifest_still_loads(buffer, tmp_path):
    rewrite(tmp_path, lambda manifest: None)
    assert checked_count(tmp_path) == 1


def test_a_checkpoint_of_a_newer_format_is_neither_read_nor_written_over(buffer, tmp_path):
    rewrite(tmp_path, lambda manifest: manifest.update(version=5))
    for verb in (fb.load, fb.save):
        with pytest.raises(ValueError, match=r"000001.json: its format version is 5, not 4; upgrade"):
            verb(buffer, tmp_path)
    assert not strays(tmp_path)


def array(dtype, shape):
    return {"$": "array", "dtype": dtype, "shape": shape, "base64": "AAAAAAAAAAA="}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content["files"].update({"../x": [1, 1]}), "none of a checkpoint's files"),
        (lambda content: content.update(extra=array("|O", [1])), "an array of object"),
        (lambda content: content.update(extra=array("<f8", [10**12])), "is given 8 bytes"),
        (lambda content: content.update(extra={"$": "os.system"}), "unknown kind"),
        (lambda content: content.update(extra={"$": "dtype", "text": "load"}), "no dtype of torch"),
        (lambda content: content["buffers"][0].update(written=10**12), "do not fit a capacity"),
        (lambda content: content["buffers"][0]["segments"].pop(), "its rows end at"),
        (lambda content: content["buffers"][0].pop("tasks"), "'tasks' is missing"),
        (lambda content: content["buffers"][0]["by_row"].clear(), "'priorities' is missing"),
        (lambda content: content.pop("origin"), "'origin' is missing"),
    ],
)
def test_a_manifest_with_impossible_content_is_refused_despite_a_right_checksum(buffer, tmp_path, change, message):
    rewrite(tmp_path, lambda manifest: change(manifest["content"]))
    with pytest.raises(ValueError, match=f"checkpoint-000001.json: .*{message}"):
        checked_count(tmp_path)


def test_other_files_in_the_folder_are_left_alone(buffer, tmp_path):
    for name in (names := ("notes.json", "data/mine.bin")):
        (tmp_path / name).write_text("mine")
    (tmp_path / "checkpoint-000001.json").write_text("damaged")
    fb.save(buffer, tmp_path, advance(buffer, 1))
    assert (checked_count(tmp_path), [(tmp_path / name).read_text() for name in names]) == (2, ["mine"] * 2)
    with pytest.raises(NotADirectoryError, match="is a file"):
        fb.save(buffer, tmp_path / "notes.json")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        fb.load(buffer, os.path.join(tmp_path, "nowhere"))


def test_a_stages_missing_state_is_not_skipped(tmp_path):
    next(pipe := fb.GymStepper("CartPole-v1"))
    fb.save(pipe, tmp_path)
    rewrite(tmp_path, lambda manifest: manifest["content"]["state"]["pipes"].clear())
    with pytest.raises(ValueError, match="0 states for 1"):
        fb.load(pipe, tmp_path)


def test_a_save_does_not_reuse_a_file_that_was_damaged_since(buffer, tmp_path):
    for file in tmp_path.glob("data/*"):
        before = file.stat()
        file.write_bytes(flipped(file.read_bytes()))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    fb.save(buffer, tmp_path, advance(buffer, 1))
    assert (checked_count(tmp_path), strays(tmp_path)) == (2, set())


def test_files_that_were_only_touched_are_reused(buffer, tmp_path):
    for file in (files := list(tmp_path.glob("data/*"))):
        file.touch()
    fb.save(buffer, tmp_path, {"count": 1, "weights": torch.full((2000,), 1)})
    assert set(tmp_path.glob("data/*")) == set(files)


def test_a_folder_that_cannot_be_synced_still_saves(buffer, tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(os, "fsync", fsync)
    fb.save(buffer, tmp_path / "new", advance(buffer, 1))
    assert checked_count(tmp_path / "new") == 2


def load_without_rights(folder):
    os.chdir(folder)  # The folders above it are closed to other users.
    if os.getuid() == 0:
        os.setuid(65534)
    assert not os.access(".", os.W_OK)
    assert fb.load(None, ".")["count"] == 1


@pytest.mark.parametrize("has_lock_file", [True, False])
def test_a_read_only_folder_loads(buffer, tmp_path, has_lock_file):
    if not has_lock_file:
        (tmp_path / "checkpoint.lock").unlink()
    for path in (tmp_path, *tmp_path.rglob("*")):
        path.chmod(0o555)
    (process := multiprocessing.Process(target=load_without_rights, args=[tmp_path])).start()
    process.join()
    for path in (tmp_path, tmp_path / "data"):
        path.chmod(0o755)
    assert process.exitcode == 0


def test_a_save_waits_for_the_lock_on_a_file(buffer, tmp_path):
    """NFS passes the locks of files on to other hosts, but not those of folders."""
    thread = threading.Thread(target=fb.save, args=(buffer, tmp_path, advance(buffer, 1)))
    with (tmp_path / "checkpoint.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        thread.start()
        thread.join(0.2)
        assert checked_count(tmp_path) == 1
    thread.join()
    assert checked_count(tmp_path) == 2
