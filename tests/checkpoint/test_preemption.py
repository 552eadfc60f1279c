"""A Checkpointer saves on a scheduler's signal."""

import multiprocessing
import os
import signal
from itertools import count, islice

import pytest

import fastrl_buffers as fb

fork = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def run(folder, name="run", every=10**9, **options):
    steps = fb.GymStepper("CartPole-v1", seed=0, resume="replay")
    pipe = fb.ExperienceReplay(steps, fb.ReplayBuffer(1000, optimize_memory=True, seed=0), 4)
    return fb.Checkpointer(pipe, folder, every=every, **{"extra": lambda: name} | options)


def train_for_ever(folder, started):
    with run(folder, extra=lambda: updates, save_on=[signal.SIGTERM]) as pipe:
        for updates, _ in enumerate(pipe, 1):
            if updates == 20:
                started.set()


def test_after_sigterm_the_run_is_saved_at_the_next_item_and_ends(tmp_path):
    (job := fork.Process(target=train_for_ever, args=(tmp_path, started := fork.Event()))).start()
    assert started.wait(120)
    job.terminate()
    job.join(120)
    assert job.exitcode == 128 + signal.SIGTERM
    resumed, reference = run(tmp_path), run(tmp_path / "other")
    updates = resumed.resume()
    assert updates >= 20
    assert (next(resumed) == next(islice(reference, updates, None))).all()


def test_the_previous_handler_is_called_after_the_save_and_is_restored_by_close(tmp_path):
    def handler(number, frame):
        found.append(len(fb.open_buffer(tmp_path)))

    found, previous = [], signal.signal(signal.SIGUSR1, handler)
    try:
        with run(tmp_path, save_on=[signal.SIGUSR1]) as pipe:
            for items in (3, 2):  # The second signal is answered by the close.
                list(islice(pipe, items))
                signal.raise_signal(signal.SIGUSR1)
            assert found == [3]
        assert (found, signal.getsignal(signal.SIGUSR1)) == ([3, 5], handler)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_second_signal_and_a_signal_to_a_forked_child_are_not_held(tmp_path):
    with run(tmp_path, save_on=[signal.SIGINT, signal.SIGTERM]) as pipe:
        next(pipe)
        (child := fork.Process(target=lambda: (os.kill(os.getpid(), signal.SIGTERM), signal.pause()))).start()
        child.join(60)
        assert child.exitcode == 128 + signal.SIGTERM
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(("save_on", "error"), [(["TERM"], TypeError), ([signal.SIGKILL], ValueError)])
def test_save_on_refuses_anything_but_signals_that_can_be_caught(tmp_path, save_on, error):
    with pytest.raises(error, match="save_on"):
        run(tmp_path, save_on=save_on)


def test_a_runs_own_saves_and_loads_are_not_mistaken_for_another_runs(tmp_path):
    pipe, turns = run(tmp_path, every=5, keep=9), count()
    for action in (lambda: fb.save(pipe.source, tmp_path, keep=9), lambda: fb.save(pipe, tmp_path / "best")):
        list(islice(pipe, 7))
        action()
    fb.load(pipe, tmp_path / "checkpoint-000001.json")
    assert [next(turns) for _ in islice(pipe, 12)] == list(range(12))
    assert len(fb.open_buffer(tmp_path)) == 15


@pytest.mark.parametrize("closed", [0, 1, 2])
def test_no_signal_is_lost_to_an_earlier_checkpointer(tmp_path, closed):
    previous = signal.getsignal(signal.SIGTERM)
    pipes = [run(tmp_path / name, save_on=[signal.SIGTERM]) for name in "ab"]
    try:
        next(pipes[1])
        for pipe in pipes[:closed]:
            pipe.close()
        with pytest.raises(SystemExit):  # noqa: PT012
            signal.raise_signal(signal.SIGTERM)
            next(pipes[1])
    finally:
        signal.signal(signal.SIGTERM, previous)
