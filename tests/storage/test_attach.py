"""An actor that was started by itself attaches to a memmap buffer, and goes on adding while that is saved."""

import errno
import multiprocessing
import os
import subprocess
import sys

import pytest
import torch

import fastrl_buffers as fb
from tests.support.buffers import assert_whole, steps

ACTOR = """
import sys, fastrl_buffers as fb
buffer = fb.ReplayBuffer.attach(sys.argv[1], timeout=60)
for line in sys.stdin:
    try:
        buffer.add({"x": [int(line)]})
    except FileNotFoundError:
        buffer = fb.ReplayBuffer.attach(sys.argv[1], timeout=60)
        buffer.add({"x": [int(line)]})
    print(flush=True)
"""


@pytest.mark.long
def test_an_actor_attaches_and_does_so_again_after_the_learner_restarts(tmp_path):
    command = [sys.executable, "-c", ACTOR, tmp_path / "replay"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as actor:
        for life in range(2):
            with fb.ReplayBuffer(9, sampler=fb.Prioritized(), memmap_dir=tmp_path / "replay") as buffer:
                if life:
                    fb.load(buffer, tmp_path / "saved")
                print(life, file=actor.stdin, flush=True)
                actor.stdout.readline()
                assert buffer[:]["x"].tolist() == list(range(life + 1))
                fb.save(buffer, tmp_path / "saved")
    with pytest.raises(FileNotFoundError, match="no buffer is open"):
        fb.ReplayBuffer.attach(tmp_path / "replay")


def add_for_ever(folder):
    buffer = fb.ReplayBuffer.attach(folder)
    for start in range(0, 10**9, 10):
        buffer.add(steps(1, start % 100_000, 10, 5000))


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"optimize_memory": True}, {"compress": True}], ids=str)
def test_a_save_beside_an_actor_holds_whole_rows_in_order(options, tmp_path):
    with fb.ReplayBuffer(2000, memmap_dir=tmp_path / "replay", **options) as buffer:
        buffer.add(steps(0, 0, 2000, 5000))
        actor = multiprocessing.get_context("fork").Process(target=add_for_ever, args=[tmp_path / "replay"])
        actor.start()
        try:
            for _ in range(3):
                fb.save(buffer, tmp_path / "saved")
                assert_whole(rows := fb.open_buffer(tmp_path / "saved")[:])
                assert len(rows) == 2000
                assert torch.all(rows["env_id"].diff() >= 0)
            assert actor.is_alive()
        finally:
            actor.kill()
            actor.join()


def test_a_file_system_without_flock_is_named(tmp_path, monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", no_locks)
    with pytest.raises(OSError, match=r"memmap_dir=.* without flock .* local disk"):
        fb.ReplayBuffer(4, memmap_dir=tmp_path)
