"""A checkpoint folder belongs to one run, and a Checkpointer deletes nothing of a run that it did not resume."""

import copy
import errno
import multiprocessing
import os
import shutil
import signal
from itertools import islice

import pytest

import fastrl_buffers as fb
from fastrl_buffers.checkpoint.folder import Draft
from tests.support.checkpoints import extras, strays

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def run(folder, name, *, steps=30, batch_size=1, **options):
    """Each item is one step, and each checkpoint's `extra` is the name and the steps so far."""
    stepper = fb.GymStepper("CartPole-v1", seed=0, max_steps=steps)
    pipe = fb.ExperienceReplay(stepper, fb.ReplayBuffer(99), batch_size, warmup=1)
    return fb.Checkpointer(pipe, folder, **{"every": 10, "extra": lambda: f"{name} {stepper.steps}"} | options)


def take(pipe, count):
    assert len(list(islice(pipe, count))) == count
    return pipe


def refused(pipe, message):
    steps = pipe.find(fb.GymStepper).steps
    with pytest.raises(FileExistsError, match=message):
        next(pipe)
    assert pipe.find(fb.GymStepper).steps == steps


@pytest.mark.parametrize("batch_size", [1, 2], ids=["same graph", "other graph"])
def test_a_rerun_without_resume_is_refused_before_its_first_step(tmp_path, batch_size):
    list(run(tmp_path, "old"))
    rerun = run(tmp_path, "new", batch_size=batch_size)
    for _ in range(2):
        refused(rerun, r"holds a run .* resume\(\) .* overwrite=True")
    assert extras(tmp_path) == ["old 30"]


def test_after_a_refusal_resume_goes_on(tmp_path):
    list(run(tmp_path, "old"))
    refused(rerun := run(tmp_path, "new", steps=40), "holds a run")
    assert rerun.resume() == "old 30"
    assert len(list(rerun)) == 10
    assert extras(tmp_path) == ["new 40"]


def test_a_folder_with_only_a_damaged_manifest_holds_a_run(tmp_path):
    list(run(tmp_path, "old"))
    (tmp_path / "checkpoint-000003.json").write_text("")
    with pytest.raises(ValueError, match=r"checkpoint-000003\.json"):
        (rerun := run(tmp_path, "new")).resume()
    refused(rerun, "holds a run")


@pytest.mark.parametrize("resumed", [False, True])
def test_the_second_of_two_runs_in_one_process_is_refused(tmp_path, resumed):
    if resumed:
        list(run(tmp_path, "old", steps=10))
    first, second = run(tmp_path, "first"), run(tmp_path, "second")
    assert first.resume() == second.resume() == ("old 10" if resumed else None)
    next(first)
    refused(second, "another run, in this process")
    list(first)
    refused(second, "another run has saved" if resumed else "holds a run")
    assert extras(tmp_path) == ["first 30"]


def step_and_wait(folder, count, parent):
    (pipe := run(folder, "child")).resume()
    take(pipe, count)
    if not os.fork():  # As an env's worker would, this outlives the run for a while.
        parent.send(os.getpid())
    signal.alarm(60)
    signal.pause()


@pytest.mark.parametrize("count", [1, 11])
def test_a_run_in_another_process_keeps_others_out_until_it_is_killed(tmp_path, count):
    ours, theirs = multiprocessing.Pipe()
    (child := multiprocessing.Process(target=step_and_wait, args=(tmp_path, count, theirs))).start()
    assert ours.poll(60)
    worker = ours.recv()
    try:
        (pipe := run(tmp_path, "parent")).resume()
        refused(pipe, "in another process")
        refused(run(tmp_path, "parent", overwrite=True), "in another process")
        child.kill()
        os.waitpid(child.pid, 0)
        list(pipe)
    finally:
        os.kill(worker, signal.SIGKILL)
    assert extras(tmp_path) == ["parent 30"]


def test_without_locks_the_second_run_is_refused_at_its_save(tmp_path, monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", no_locks)
    second = take(run(tmp_path, "second"), 10)
    (child := multiprocessing.Process(target=lambda: list(run(tmp_path, "first")))).start()
    child.join()
    refused(second, "another run has saved")
    assert extras(tmp_path) == ["first 30"]


@pytest.mark.parametrize("count", [1, 15])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_notebooks_cell_runs_again_and_the_old_checkpointer_does_no_harm(tmp_path, count, overwrite):
    if overwrite:
        list(run(tmp_path, "yesterday", steps=10))
    old = take(run(tmp_path, "old", overwrite=overwrite), count)
    (new := run(tmp_path, "new")).resume()
    next(new)
    refused(old, "in this process")
    list(new)
    refused(old, "another run has saved")
    old.close()
    assert extras(tmp_path) == ["new 30"]


def test_closing_a_superseded_checkpointer_leaves_the_folder_to_the_new_one(tmp_path):
    old, third = take(run(tmp_path, "old"), 1), run(tmp_path, "third")
    new = take(run(tmp_path, "new"), 1)
    old.close()
    refused(third, "in this process")
    assert len(list(new)) == 29


def test_a_rerun_that_is_refused_does_not_stop_the_running_one(tmp_path):
    old = take(run(tmp_path, "old"), 15)
    refused(run(tmp_path, "new"), "holds a run")
    refused(copy.deepcopy(take(old, 1)), "in this process")
    list(old)
    assert extras(tmp_path) == ["old 30"]


def test_a_new_checkpointer_around_the_same_graph_goes_on_with_its_run(tmp_path):
    old = take(run(tmp_path, "old"), 15)
    list(fb.Checkpointer(old.source, tmp_path, every=10, extra=lambda: "again"))
    assert extras(tmp_path) == ["again"]


def test_a_load_resumes_too_also_from_an_older_manifest_beside_a_damaged_one(tmp_path):
    list(run(tmp_path, "old", keep=3))
    (tmp_path / "checkpoint-000003.json").write_text("{")
    pipe = run(tmp_path, "new", keep=2)
    with pytest.raises(ValueError, match=r"checkpoint-000003\.json"):
        pipe.resume()
    assert fb.load(pipe.source, tmp_path / "checkpoint-000001.json") == "old 10"
    list(pipe)
    assert (extras(tmp_path), strays(tmp_path)) == (["new 20", "new 30"], set())


def test_a_run_from_another_folder_may_fill_an_empty_one_but_no_others(tmp_path):
    for name in "ab":
        list(run(tmp_path / name, name, steps=10))
    in_used, in_empty = run(tmp_path / "b", "new"), run(tmp_path / "c", "new")
    for pipe in (in_used, in_empty):
        fb.load(pipe, tmp_path / "a")
    refused(in_used, "holds a run")
    list(in_empty)
    assert [extras(tmp_path / name) for name in "abc"] == [["a 10"], ["b 10"], ["new 30"]]


def test_a_copy_of_a_running_folder_resumes_by_itself_also_after_a_move(tmp_path):
    original = take(run(tmp_path / "a", "a"), 15)
    shutil.copytree(tmp_path / "a", tmp_path / "copy").rename(tmp_path / "b")
    (tmp_path / "link").symlink_to("b")
    twin = run(tmp_path / "b", "b")
    assert fb.load(twin, tmp_path / "link") == "a 10"
    list(twin)
    list(original)
    assert [extras(tmp_path / name) for name in "ab"] == [["a 30"], ["b 30"]]


def test_a_folder_that_was_deleted_and_used_again_is_not_the_old_runs(tmp_path):
    old = take(run(tmp_path / "run", "old"), 25)
    shutil.rmtree(tmp_path / "run")
    list(run(tmp_path / "run", "new", steps=10))
    refused(old, "another run has saved")


@pytest.mark.parametrize("batch_size", [1, 2], ids=["same graph", "other graph"])
def test_overwrite_deletes_the_old_run_once_the_new_one_has_a_checkpoint(tmp_path, batch_size):
    list(run(tmp_path, "old", keep=3))
    new = take(run(tmp_path, "new", batch_size=batch_size, keep=3, overwrite=True), 10)
    assert extras(tmp_path) == ["old 10", "old 20", "old 30"]
    next(new)
    assert (extras(tmp_path), strays(tmp_path)) == (["new 10"], set())


def test_overwrite_does_nothing_to_a_run_that_was_resumed(tmp_path):
    list(run(tmp_path, "old", steps=10))
    (pipe := run(tmp_path, "new", keep=3, overwrite=True)).resume()
    list(pipe)
    assert extras(tmp_path) == ["old 10", "new 20", "new 30"]


def test_what_a_killed_overwrite_leaves_is_never_resumed_and_goes_at_the_next_save(tmp_path):
    def overwrite_and_die():
        Draft.delete = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
        list(run(tmp_path, "new", batch_size=2, overwrite=True))

    list(run(tmp_path, "old"))
    (child := multiprocessing.Process(target=overwrite_and_die)).start()
    child.join()
    assert extras(tmp_path) == ["old 30", "new 10"]
    with pytest.raises(ValueError, match="batch_size was 2"):
        run(tmp_path, "old").resume()
    (pipe := run(tmp_path, "new", batch_size=2, keep=9)).resume()
    list(pipe)
    assert extras(tmp_path) == ["new 10", "new 20", "new 30"]


def test_a_plain_save_does_not_make_the_folders_run_ones_own(tmp_path):
    list(run(tmp_path, "old", keep=9))
    fb.save(pipe := run(tmp_path, "new"), tmp_path, "by hand")
    list(pipe)
    fb.save(pipe, tmp_path, "again")
    assert extras(tmp_path) == ["old 10", "old 20", "old 30", "new 30", "again"]


def test_anothers_plain_save_neither_stops_a_run_nor_is_pruned_by_it(tmp_path):
    pipe = take(run(tmp_path, "running"), 15)
    fb.load(other := run(tmp_path, "other").source, tmp_path)
    fb.save(other, tmp_path, "by hand")
    list(pipe)
    assert extras(tmp_path) == ["by hand", "running 30"]


def test_a_ctrl_c_right_after_a_commit_does_not_make_that_another_runs(tmp_path, monkeypatch):
    def interrupted(path):
        if (tmp_path / "checkpoint-000001.json").exists():
            raise KeyboardInterrupt

    pipe = take(run(tmp_path, "run"), 10)
    with monkeypatch.context() as patch:
        patch.setattr("fastrl_buffers.checkpoint.folder.sync_to_disk", interrupted)
        with pytest.raises(KeyboardInterrupt):
            next(pipe)
    list(pipe)
    assert extras(tmp_path) == ["run 30"]


def test_a_path_that_cannot_be_a_folder_is_refused_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="cannot take the checkpoint"):
        next(pipe := run(tmp_path / "file/run", "run"))
    assert pipe.find(fb.GymStepper).steps == 0
