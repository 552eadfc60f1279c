"""An actor that was started by itself attaches to a memmap buffer, and goes on adding while that is saved."""

import errno
import multiprocessing
import os
import signal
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


# Actors that count their ids from 0


def act(folder, life, count, turn=None, first_env_id=None):
    """Adds CartPole's steps, which say whose they are. It waits for each `turn`, and is killed at the end."""
    stepper = fb.GymStepper("CartPole-v1", seed=life, first_env_id=first_env_id)
    marked = stepper.map(lambda rows: {"life": torch.full_like(rows["env_id"], life)})
    stored = fb.Store(marked, fb.ReplayBuffer.attach(folder))
    for _ in range(count):
        next(stored)
        if turn is not None:
            turn.wait(60)
    os.kill(os.getpid(), signal.SIGKILL)


def run_actors(*all_arguments):
    actors = [multiprocessing.get_context("fork").Process(target=act, args=each) for each in all_arguments]
    for actor in actors:
        actor.start()
    for actor in actors:
        actor.join()
    assert [actor.exitcode for actor in actors] == [-signal.SIGKILL] * len(actors)


def assert_lives_are_apart(buffer, steps_a_life):
    """Each life's rows are those of the same stepper here, and no other life has their ids."""
    rows = buffer[:]
    episodes = set(zip(*(rows[key].tolist() for key in ("env_id", "episode_id", "life"))))
    assert len({episode[:2] for episode in episodes}) == len(episodes)
    for life in rows["life"].unique().tolist():
        own = rows[rows["life"] == life]
        first_env_id = own["env_id"][0].item() % 10**9
        expected = torch.cat(
            list(fb.GymStepper("CartPole-v1", seed=life, first_env_id=first_env_id, max_steps=steps_a_life))
        )
        expected["episode_id"] += own["episode_id"][0]
        assert (own.exclude("life", "env_id") == expected.exclude("env_id")).all()
    sample = buffer.sample(200)
    assert (sample["life"] == sample["life"][:, :1]).all()


@pytest.mark.long
def test_actors_that_are_restarted_or_run_together_stay_apart(tmp_path):
    options = {"unit": fb.Sequences(4), "optimize_memory": True}
    with fb.ReplayBuffer(2000, memmap_dir=tmp_path, **options) as buffer:
        with fb.ReplayBuffer(9, memmap_dir=tmp_path / "warm", **options) as warm:
            next(fb.Store(fb.GymStepper("CartPole-v1"), warm))  # The forks then find their kernels loaded.
        run_actors((tmp_path, 0, 50))
        for life in (1, 4, 7):
            turn = multiprocessing.get_context("fork").Barrier(3)
            run_actors((tmp_path, life, 50, turn), (tmp_path, life + 1, 50, turn), (tmp_path, life + 2, 50, turn, 7))
        assert_lives_are_apart(buffer, 50)
        rows = buffer[:]
        assert rows["env_id"].unique().tolist() == [0, 7, 10**9]
        assert rows["life"][rows["env_id"] == 7].unique().tolist() == [3, 6, 9]
        fb.write_lerobot(buffer, tmp_path / "dataset", 10, "Balance.")
        _, lengths = torch.stack([rows["life"], rows["episode_id"]]).unique(dim=1, return_counts=True)
        assert sorted(map(len, fb.read_lerobot(tmp_path / "dataset"))) == sorted(lengths.tolist())


def episode_of(values, first_step=0, episode_id=0):
    obs = torch.tensor(values).float()
    never = torch.zeros(len(obs), dtype=torch.bool)
    ids = {
        "env_id": never.long(),
        "episode_id": never.long() + episode_id,
        "step_id": torch.arange(len(obs)) + first_step,
    }
    return {"obs": obs, "next_obs": obs + 1, "terminated": never, "truncated": never, **ids}


@pytest.mark.parametrize(
    ("later", "stored_episode"),
    [
        (episode_of([3, 4], 3, 5), 5),  # The same actor has attached again.
        (episode_of([0, 1], 0, 8), 8),
        (episode_of([0, 1], 0, 0), 6),  # It was restarted.
        (episode_of([3, 4], 2, 5), 6),  # It was resumed from an earlier step.
        (episode_of([50, 51], 3, 5), 6),  # Another actor happens to have the next ids.
    ],
)
def test_an_episode_goes_on_only_if_its_rows_do(later, stored_episode, tmp_path):
    with fb.ReplayBuffer(9, memmap_dir=tmp_path / "first") as buffer:
        fb.ReplayBuffer.attach(tmp_path / "first").add(episode_of([0, 1, 2], 0, 5))
        fb.save(buffer, tmp_path / "saved")
    given = later["episode_id"].clone()
    with fb.open_buffer(tmp_path / "saved", memmap_dir=tmp_path / "second") as buffer:
        fb.ReplayBuffer.attach(tmp_path / "second").add(later)
        assert buffer[:]["episode_id"].tolist() == [5] * 3 + [stored_episode] * 2
        assert not buffer[:]["env_id"].any()
    assert torch.equal(later["episode_id"], given)


def test_two_attached_copies_in_one_process_are_two_actors(tmp_path):
    with fb.ReplayBuffer(9, memmap_dir=tmp_path) as buffer:
        one, other, third = (fb.ReplayBuffer.attach(tmp_path) for _ in range(3))
        for step in range(2):
            one.add(episode_of([step], step))
            other.add_one({key: leaf[0] for key, leaf in episode_of([step], step).items()})
        one.close()
        third.add(episode_of([0]))
        assert buffer[:]["env_id"].tolist() == [0, 10**9, 0, 10**9, 0]
        assert buffer[:]["episode_id"].tolist() == [0, 0, 0, 0, 1]
