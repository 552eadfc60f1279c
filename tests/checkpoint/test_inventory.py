"""A save's work does not grow with the checkpoints that are kept, and it notices what others do to the folder."""

import multiprocessing
import os
import shutil
import signal

import numpy as np
import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers.checkpoint import folder as folder_module
from fastrl_buffers.checkpoint.folder import Draft, manifests
from tests.support.checkpoints import strays


def save(folder, value, keep=1):
    return fb.save(fb.ReplayBuffer(4), folder, torch.full((2000,), value), keep=keep)


def saved_values(folder):
    """Checks that the folder has no stray file, and returns the value in each checkpoint."""
    assert not strays(folder)
    return [int(fb.load(None, file)[0]) for file in manifests(folder).values()]


def in_another_process(work, *arguments):
    process = multiprocessing.Process(target=work, args=arguments)
    process.start()
    process.join()
    return process.exitcode


@pytest.fixture
def accesses(monkeypatch):
    """The names of the manifests that are read, and of the `data` folders that are listed."""
    names = []

    def noting(function):
        def call(path):
            names.append(os.path.basename(path))
            return function(path)

        return call

    monkeypatch.setattr(folder_module, "read_json", noting(folder_module.read_json))
    monkeypatch.setattr(os, "listdir", noting(os.listdir))
    return names


def test_a_save_reads_no_manifest_twice_and_lists_no_data(tmp_path, accesses):
    save(tmp_path, 0, keep=5)
    accesses.clear()
    for value in range(1, 9):
        save(tmp_path, value, keep=5)
    assert accesses == []
    in_another_process(save, tmp_path, 9, 7)
    save(tmp_path, 10)
    assert accesses == ["checkpoint-000010.json", "data"]
    assert saved_values(tmp_path) == [4, 5, 6, 7, 8, 9, 10]


def test_a_shards_draft_reads_only_the_new_manifest(tmp_path, accesses):
    for value in range(3):
        in_another_process(save, tmp_path, value, 9)
        accesses.clear()
        draft = Draft(tmp_path)
        assert accesses == [f"checkpoint-00000{value + 1}.json"]
        assert draft.has([f"data/{file.name}" for file in tmp_path.glob("data/*")])


def test_a_data_file_stays_while_any_manifest_refers_to_it(tmp_path):
    for value in (1, 2, 1, 3):
        save(tmp_path, value, keep=2)
    assert (saved_values(tmp_path), len(os.listdir(tmp_path / "data"))) == ([1, 3], 2)
    in_another_process(save, tmp_path, 1)
    save(tmp_path, 4, keep=2)
    assert saved_values(tmp_path) == [1, 4]


def test_a_save_notices_manifests_that_the_user_has_deleted_replaced_or_damaged(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    for value in (1, 2):
        save(ours, value, keep=3)
        save(theirs, -value, keep=3)
    (ours / "checkpoint-000001.json").unlink()
    save(ours, 3)
    assert saved_values(ours) == [2, 3]
    shutil.rmtree(ours)
    theirs.rename(ours)
    save(ours, 2)
    assert saved_values(ours) == [-1, -2, 2]
    whole = (newest := ours / "checkpoint-000003.json").read_bytes()
    newest.write_text("damaged")
    save(ours, 5)
    newest.write_bytes(whole)
    save(ours, 6, keep=4)
    assert saved_values(ours) == [-2, 2, 5, 6]


def die_in_a_save(folder):
    with folder_module.drafting(folder) as draft:
        draft.put(np.ones(9))
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_save_deletes_the_files_that_a_killed_process_left(tmp_path):
    save(tmp_path, 1)
    assert in_another_process(die_in_a_save, tmp_path) == -signal.SIGKILL
    assert strays(tmp_path)
    save(tmp_path, 2, keep=2)
    assert saved_values(tmp_path) == [1, 2]
