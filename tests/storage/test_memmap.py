"""memmap_dir: who owns the files, and real processes that share them."""

import copy
import errno
import gc
import multiprocessing
import os
import pickle
import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastrl_buffers as fb
from tests.support.buffers import assert_whole, steps
from tests.support.ragged import assert_entries_fit, obs_of

fork = multiprocessing.get_context("fork")


def write_and_read(buffer, lane, results):
    for start in range(0, 3000, 10):
        buffer.add(steps(lane, start, 10))
        batch = buffer.sample(16)
        assert_whole(batch)
        buffer.update_priority(batch["index"], torch.rand(16))
    results.put(lane)


def write_for_ever(buffer, lane):
    for start in range(0, 10**9, 40):
        buffer.add(steps(lane, start % 100_000, 40, 5000))


def draw(buffer, results):
    results.put(buffer.sample(20)["index"].tolist())


FULL = {"sampler": fb.Prioritized(), "unit": fb.Sequences(3), "optimize_memory": True}
options = pytest.mark.parametrize("options", [{}, FULL], ids=["plain", "full"])


@pytest.mark.parametrize(
    ("method", "options"), [("fork", {}), ("fork", FULL), pytest.param("spawn", FULL, marks=pytest.mark.long)]
)
def test_processes_add_and_sample_with_no_torn_row(tmp_path, method, options):
    context, buffer = multiprocessing.get_context(method), fb.ReplayBuffer(200, memmap_dir=tmp_path, **options)
    results = context.Queue()
    workers = [context.Process(target=write_and_read, args=(buffer, lane, results)) for lane in (1, 2)]
    for worker in workers:
        worker.start()
    while any(worker.is_alive() for worker in workers):
        if buffer.can_sample(64):
            assert_whole(buffer.sample(64))
    assert [worker.exitcode for worker in workers] == [0, 0]
    buffer.add(steps(0, 0, 3))
    assert (len(buffer), buffer.sample(5000)["index"].max()) == (200, 6002)


@pytest.mark.long
@options
def test_a_writer_that_is_killed_blocks_nobody_and_tears_nothing(tmp_path, options):
    buffer, unsettled = fb.ReplayBuffer(100, memmap_dir=tmp_path, **options), 0
    buffer.add(steps(0, 0, 100, 5000))
    for attempt in range(200):
        writer = fork.Process(target=write_for_ever, args=(buffer, attempt % 9 + 1))
        writer.start()
        time.sleep(0.03 + attempt % 10 / 1000)
        writer.kill()
        writer.join()
        unsettled += bool(buffer._fb_internals.counters.dirty or len(buffer) < 100)  # It was killed inside an add.
        assert_whole(buffer[:])
        assert_whole(buffer.sample(100))
        if unsettled == 10:
            break
    assert unsettled == 10


def write_and_read_entries(buffer, first):
    for start in range(first, first + 600, 20):
        numbers = 37 * torch.arange(start, start + 20) + torch.arange(20) % 8
        buffer.add({"obs": obs_of(numbers), "next_obs": obs_of(numbers + 1)})
        assert_entries_fit(buffer.sample(8))


def test_processes_share_text_and_ragged_entries_while_their_log_grows(tmp_path):
    with fb.ReplayBuffer(1100, memmap_dir=tmp_path) as buffer:
        buffer.add({"obs": obs_of([0]), "next_obs": obs_of([1])})
        assert_entries_fit(buffer.sample(1))
        workers = [fork.Process(target=write_and_read_entries, args=(buffer, first)) for first in (0, 10_000)]
        for worker in workers:
            worker.start()
        while any(worker.is_alive() for worker in workers):
            assert_entries_fit(buffer.sample(16))
        assert ([worker.exitcode for worker in workers], len(buffer)) == ([0, 0], 1100)
        assert_entries_fit(fb.ReplayBuffer.attach(tmp_path)[:])


def test_each_copy_draws_its_own_batches(tmp_path):
    buffer, results = fb.ReplayBuffer(100, memmap_dir=tmp_path, seed=0), fork.Queue()
    buffer.add(steps(0, 0, 100))
    for _ in range(2):
        worker = fork.Process(target=draw, args=(buffer, results))
        worker.start()
        worker.join()
    for own in (copy.copy(buffer), buffer):
        draw(own, results)
    assert len({tuple(results.get()) for _ in range(4)}) == 4


@options
def test_a_copy_shares_the_rows_and_never_removes_them(tmp_path, options):
    buffer = fb.ReplayBuffer(2000, memmap_dir=tmp_path, **options)
    buffer.add(steps(0, 0, 1000))
    assert len(pickle.dumps(buffer)) < 2000
    with pickle.loads(pickle.dumps(buffer)) as twin:
        for start in range(0, 1500, 100):  # No frame is shared, so the pool grows.
            twin.add(steps(1, 1000 + start, 100) | {"next_obs": torch.rand(100, 8)})
        rows = twin[:]
    del twin
    gc.collect()
    assert (buffer[:] == rows).all()
    assert len(copy.deepcopy(buffer)) == 2000


@pytest.mark.parametrize("end", ["close", "collect"])
def test_the_files_go_with_their_owner_and_the_folder_stays(tmp_path, end):
    (tmp_path / "notes.txt").write_text("mine")
    buffer = fb.ReplayBuffer(10, memmap_dir=tmp_path)
    buffer.add(steps(0, 0, 4))
    handle = pickle.dumps(buffer)
    with pytest.raises(ValueError, match="is in use by another buffer"):
        fb.ReplayBuffer(10, memmap_dir=str(tmp_path / "x" / ".."))
    assert len(buffer) == 4
    if end == "close":
        buffer.close()
        buffer.close()
        with pytest.raises(RuntimeError, match="closed"):
            buffer.sample(1)
    else:
        del buffer
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    with pytest.raises(FileNotFoundError, match="keep the buffer that made them open"):
        pickle.loads(handle)
    assert len(fb.ReplayBuffer(10, memmap_dir=tmp_path)) == 0


def test_a_fork_that_closes_its_copy_leaves_the_files(tmp_path):
    buffer = fb.ReplayBuffer(10, memmap_dir=tmp_path)
    worker = fork.Process(target=buffer.close)
    worker.start()
    worker.join()
    buffer.add(steps(0, 0, 4))
    assert (worker.exitcode, len(copy.copy(buffer))) == (0, 4)
    with pytest.raises(ValueError, match="is in use"):
        fb.ReplayBuffer(10, memmap_dir=tmp_path)


def own_and_die(folder):
    buffer = fb.ReplayBuffer(10, memmap_dir=folder)
    buffer.add(steps(0, 0, 4))
    os.kill(os.getpid(), 9)


@pytest.mark.long
def test_files_go_at_exit_and_those_of_a_killed_owner_with_the_next(tmp_path):
    owner = fork.Process(target=own_and_die, args=(tmp_path,))
    owner.start()
    owner.join()
    assert len(list(tmp_path.glob("*/*/rows"))) == 1
    code = f"import fastrl_buffers as fb; b = fb.ReplayBuffer(9, memmap_dir={str(tmp_path)!r}); b.add({{'x': [1]}})"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert list(tmp_path.iterdir()) == []


def test_a_buffer_beyond_the_disk_is_refused_with_its_size(tmp_path):
    buffer = fb.ReplayBuffer(shutil.disk_usage(tmp_path).total, memmap_dir=tmp_path)
    with pytest.raises(OSError, match=r"need [\d,.]+ GB .* memmap_dir=.* free") as raised:
        buffer.add(steps(0, 0, 1))
    assert (raised.value.errno, len(buffer)) == (errno.ENOSPC, 0)


@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="blocks cannot be reserved here")
def test_the_disks_blocks_are_taken_at_the_first_add(tmp_path):
    buffer = fb.ReplayBuffer(100_000, memmap_dir=tmp_path, **FULL)
    buffer.add(steps(0, 0, 1))
    assert all(path.stat().st_blocks * 512 >= path.stat().st_size for path in tmp_path.glob("*/*/*"))


def test_a_pool_that_cannot_grow_changes_nothing(tmp_path):
    buffer = fb.ReplayBuffer(1000, memmap_dir=tmp_path, **FULL)
    buffer.add(steps(0, 0, 1000, 100))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (450_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"memmap_dir=.* cannot take a file"):
            buffer.add(steps(1, 0, 500, 100))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert buffer[:]["step_id"].tolist() == list(range(1000))
    buffer.add(steps(1, 0, 500, 100))
    assert_whole(buffer.sample(2000))


def test_a_file_in_place_of_the_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"memmap_dir=.*file must be a writable folder"):
        fb.ReplayBuffer(9, memmap_dir=tmp_path / "file")


@pytest.mark.parametrize("option", ["memmap_dir", "optimize_memory"])
def test_options_for_the_host_are_refused_on_another_device(tmp_path, option):
    with pytest.raises(ValueError, match=f"{option} needs storage_device='cpu'"):
        fb.ReplayBuffer(9, storage_device="meta", **{option: tmp_path if option == "memmap_dir" else True})


def test_ctrl_c_never_leaves_the_lock_taken(tmp_path, ctrl_c_in):
    def add_until_signal(seconds):
        ctrl_c_in(seconds)
        while True:
            buffer.add({"x": [1]})

    buffer = fb.ReplayBuffer(10, memmap_dir=tmp_path)
    buffer.add({"x": [1]})
    ours, theirs = fork.Pipe()
    worker = fork.Process(target=lambda: [theirs.send(buffer.can_sample(size)) for size in iter(theirs.recv, 0)])
    worker.daemon = True
    worker.start()
    for i in range(300):
        with pytest.raises(KeyboardInterrupt) as kept:  # A notebook keeps the traceback too.
            add_until_signal(0.001 + i * 1e-6)
        ours.send(1)
        assert ours.poll(60), kept
        assert ours.recv()
    ours.send(0)
    worker.join()


def use_in_threads(buffers):
    torch.set_num_threads(1)  # After a fork, torch rebuilds its thread pool at first use, and two threads race there.
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda buffer: [buffer.add(steps(0, 0, 50, 2000)) for _ in range(1500)], buffers))


@pytest.mark.long
def test_threads_of_two_processes_on_two_buffers_are_no_deadlock(tmp_path):
    buffers = [fb.ReplayBuffer(100, memmap_dir=tmp_path / name) for name in "ab"]
    worker = fork.Process(target=use_in_threads, args=(buffers,))
    worker.start()
    use_in_threads(buffers)
    worker.join()
    assert (worker.exitcode, buffers[0].sample(3000)["index"].max()) == (0, 149_999)
