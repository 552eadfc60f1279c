"""follow_lerobot: each episode once, in order, from a dataset that grows."""

import shutil
import signal
import threading
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import fastrl_buffers as fb
from fastrl_buffers.datasets.lerobot import new_files, reader
from tests.support.datasets import SAMPLES, samples, tagged, tags_in
from tests.support.graphs import same


def append(path, *tags, task="Go.", **options):
    return fb.write_lerobot(tagged(*tags), path, 10, task, append=True, **options)


def tags(source):
    return tags_in(lambda _: source, None)


def follow(path, **options):
    return fb.follow_lerobot(path, wait=False, **options)


def test_each_loop_gives_what_has_come_since_the_last(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrivals = follow("run/episodes")
    assert (tags(arrivals), arrivals.spec.fps) == ([], None)
    append("run/episodes", 1, 2)
    assert (tags(arrivals), tags(arrivals), arrivals.spec.fps) == ([1, 2], [], 10)
    append("run/episodes", 3)
    arrivals.reset()
    assert (tags(arrivals), arrivals.episodes_read) == ([3], 3)


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5), st.booleans()), min_size=1, max_size=5))
def test_any_order_of_appends_pulls_and_resumes_gives_the_readers_rows(tmp_path_factory, turns):
    path, found, count = tmp_path_factory.mktemp("set"), [], 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "PIECE_BYTES", 1000)  # Each episode is two items.
        patch.setattr(new_files, "FILE_EPISODES", 2)
        patch.setattr(new_files, "CHUNK_FILES", 2)
        arrivals = follow(append(path, 0))
        for episodes, items, resumes in turns:
            if episodes:
                append(path, *range(count, count + episodes))
            count += episodes
            found += islice(arrivals, items)
            if resumes:
                state, arrivals = arrivals.state_dict(), follow(path)
                arrivals.reset(state)
        same([*found, *arrivals], list(fb.read_lerobot(path, env_id=-2)))


@samples
@pytest.mark.parametrize("name", ["v2.1_mixed", "v3.0_mixed"])
def test_another_programs_dataset_reads_as_with_the_reader_also_after_a_load(name, tmp_path):
    path, options = SAMPLES / "lerobot" / name, {"image_size": (8, 8), "float_dtype": torch.float64, "env_id": 4}
    first, second = follow(path, **options), follow(path, **options)
    item = next(first)
    fb.save(first, tmp_path)
    fb.load(second, tmp_path)
    same([item, *second], list(fb.read_lerobot(path, **options)))


def test_a_look_reads_nothing_of_the_older_episodes(tmp_path):
    arrivals = follow(tmp_path)
    for tag in range(5):
        append(tmp_path, tag)
    assert tags(arrivals) == [*range(5)]
    append(tmp_path, 5)
    for file in tmp_path.rglob("file-00[0-2].*"):
        file.write_bytes(b"")
    assert tags(arrivals) == [5]


def test_it_waits_for_the_dataset_and_a_prefetch_behind_it_saves_and_closes(tmp_path):
    arrivals = fb.follow_lerobot(tmp_path / "set")
    with pytest.raises(ValueError, match="wait=False"):
        fb.fill(arrivals, fb.ReplayBuffer(9))
    writer = threading.Timer(0.05, lambda: [append(tmp_path / "set", tag) for tag in (1, 2)])
    writer.start()
    with fb.Prefetch(arrivals) as ahead:
        assert tags(islice(ahead, 2)) == [1, 2]
        fb.save(ahead, tmp_path / "run")
    writer.join()


def test_episodes_chooses_among_those_that_come(tmp_path):
    later, some = follow(tmp_path, episodes=range(2, 10**9)), follow(tmp_path, episodes=[3, 0])
    append(tmp_path, 0, 1)
    assert (tags(later), tags(some)) == ([], [0])
    append(tmp_path, 2, 3)
    assert (tags(later), tags(some)) == ([2, 3], [3])


@pytest.mark.parametrize("new_tags", [(), (7,), (7, 8, 9), (1, 3, 4)])
def test_a_dataset_that_was_replaced_is_not_taken_for_the_old_one(new_tags, tmp_path):
    arrivals = follow(append(tmp_path / "set", 1, 2))
    assert tags(arrivals) == [1, 2]
    (tmp_path / "set").rename(tmp_path / "old")
    if new_tags:
        append(tmp_path / "set", *new_tags)
    with pytest.raises((ValueError, FileNotFoundError), match="bring back the dataset"):
        next(arrivals)
    shutil.rmtree(tmp_path / "set", ignore_errors=True)
    append(shutil.copytree(tmp_path / "old", tmp_path / "set"), 3)
    assert tags(arrivals) == [3]


def test_an_interrupt_just_after_an_episode_was_read_does_not_lose_it(tmp_path, monkeypatch):
    def interrupt(reader):
        raise KeyboardInterrupt

    arrivals = follow(append(tmp_path, 1))
    with monkeypatch.context() as patch:
        patch.setattr(reader.LeRobotDataset, "get_state", interrupt)
        with pytest.raises(KeyboardInterrupt):
            next(arrivals)
    append(tmp_path, 2)
    assert tags(arrivals) == [1, 2]


def test_it_goes_on_in_a_copy_that_takes_the_datasets_place(tmp_path):
    for tag in range(3):
        append(tmp_path, tag)
    arrivals = follow(tmp_path)
    next(arrivals)
    fb.write_lerobot(fb.read_lerobot(tmp_path), tmp_path, overwrite=True)
    assert tags(arrivals) == [1, 2]


@pytest.mark.filterwarnings("error")
def test_having_caught_up_is_no_fault(tmp_path):
    arrivals, handler = follow(append(tmp_path / "set", 1)), signal.getsignal(signal.SIGUSR1)
    with fb.Checkpointer(arrivals, tmp_path / "run", every=9, save_on=[signal.SIGUSR1]) as saving:
        list(saving)
        fb.fill(arrivals, fb.ReplayBuffer(9))
        append(tmp_path / "set", 2)
        next(saving)
        assert signal.getsignal(signal.SIGUSR1) != handler


STAGES = {
    "Store": lambda arrivals, buffer: list(fb.Store(arrivals, buffer)),
    "Interleave": lambda arrivals, buffer: list(fb.Store(fb.Interleave([arrivals]), buffer)),
    "fill": lambda arrivals, buffer: fb.fill(arrivals, buffer),
}


@pytest.mark.parametrize("store", STAGES.values(), ids=STAGES)
def test_a_task_that_comes_later_keeps_its_text_in_a_buffer(store, tmp_path):
    def append_more(item):
        if item["action"][0] == 3:
            append(tmp_path / "set", 4, task="task 4")
        return item

    for tag in (1, 2):
        append(tmp_path / "demos", tag, task=f"task {tag}")
    buffer = fb.fill(fb.read_lerobot(tmp_path / "demos"), fb.ReplayBuffer(99))
    store(follow(append(tmp_path / "set", 3, task="task 3")).map(append_more), buffer)
    assert [buffer.tasks[int(row["task_index"])] for row in buffer[::3]] == [f"task {tag}" for tag in (1, 2, 3, 4)]


def test_its_episodes_do_not_join_a_readers_in_one_buffer(tmp_path):
    (steps,) = tagged(1)
    demos = fb.fill(
        fb.read_lerobot(fb.write_lerobot(steps[:2], tmp_path / "demos", 10, "Go.")),
        fb.ReplayBuffer(9, unit=fb.NStep(3)),
    )
    for steps in follow(append(tmp_path / "live", 2)):
        demos.add(steps[2:])
    assert demos.sample(99)["reward"].max() <= 2


def test_the_stages_behind_it_go_on_in_each_loop(tmp_path):
    buffer = fb.ReplayBuffer(99)
    batches = fb.ExperienceReplay(fb.StepMerger(fb.EpisodeStats(follow(tmp_path)), 2), buffer, 2, warmup=1)
    for tag in range(1, 4):
        append(tmp_path, tag)
        assert list(batches)
        assert buffer[:]["action"].tolist() == [each for each in range(1, tag + 1) for _ in range(3)]


def test_what_cannot_work_raises_at_once(tmp_path):
    for path, options, message in [
        ("hf://datasets/a/b", {}, "must be a folder"),
        (tmp_path, {"done": "never"}, "done must be"),
        (tmp_path, {"episodes": 3}, "episodes must be"),
        (tmp_path, {"image_size": 3}, "image_size"),
        (append(tmp_path, 1) / "meta/info.json", {}, "info.json"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            follow(path, **options)
    with pytest.raises(ValueError, match="give the folder that the actor writes"):
        next(follow(tmp_path / "meta"))
    with pytest.raises(RuntimeError, match="num_workers=0"):
        list(DataLoader(follow(tmp_path).as_datapipe(), None, num_workers=1))
