"""Each of a DataLoader's workers gets its own draws, or its own share, from every source."""

import multiprocessing
from itertools import islice

import gymnasium as gym
import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader, IterableDataset

import fastrl_buffers as fb
from tests.support.stages import Passing
from tests.support.streams import column, episode, to_item, to_items

fork = multiprocessing.get_context("fork")


def same(item):
    return item


def loaded(dataset, count=None, epochs=1, **options):
    dataset = dataset.as_datapipe() if isinstance(dataset, fb.Pipe) else dataset
    loader = DataLoader(dataset, batch_size=None, collate_fn=same, **{"num_workers": 2, "timeout": 120} | options)
    return [item for _ in range(epochs) for item in islice(loader, count)]


def distinct(items, key):
    return len({tuple(item[key].flatten().tolist()) for item in items})


def filled(**options):
    buffer = fb.ReplayBuffer(1000, seed=0, **options)
    buffer.add({"x": torch.arange(1000)})
    buffer.sample(1)
    return buffer


class Wrapped(IterableDataset):
    def __init__(self, pipe):
        self.pipe = pipe

    def __iter__(self):
        yield from self.pipe


@pytest.mark.parametrize("kind", ["ram", "memmap", "mixer", "wrapped"])
def test_workers_never_repeat_a_buffers_batch(kind, tmp_path):
    buffer = filled(memmap_dir=tmp_path if kind == "memmap" else None)
    pipe = fb.Batches(fb.Mixer([buffer, filled()], [1, 1]) if kind == "mixer" else buffer, 16)
    assert distinct(loaded(Wrapped(pipe) if kind == "wrapped" else pipe, 10, epochs=2), "x") == 20


@pytest.mark.long
def test_spawned_workers_never_repeat_a_buffers_batch():
    assert distinct(loaded(fb.Batches(filled(), 16), 10, epochs=2, multiprocessing_context="spawn"), "x") == 20


def test_the_same_torch_seed_gives_the_same_batches_from_workers():
    runs = []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append(column(loaded(fb.Batches(filled(), 16), 6), "x"))
    assert runs[0] == runs[1]


def test_each_fork_of_a_buffer_draws_its_own_batches():
    buffer, results = filled(), fork.SimpleQueue()
    for _ in range(2):
        (child := fork.Process(target=lambda: results.put(buffer.sample(16)["x"].tolist()))).start()
        child.join()
    assert len({tuple(each) for each in (results.get(), results.get(), buffer.sample(16)["x"].tolist())}) == 3


@pytest.mark.grid(1)
@pytest.mark.parametrize("env", [lambda: ["CartPole-v1"] * 2, lambda: gym.make_vec("CartPole-v1", 2, "sync")])
@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("started", [False, True])
def test_each_workers_stepper_gets_its_own_episodes_and_lanes(env, seed, started):
    pipe = fb.Minibatcher(fb.StepMerger(fb.GymStepper(env(), seed=seed, max_steps=60), 3), 1)
    if started:
        next(pipe)
    rows = torch.cat(loaded(pipe, epochs=1 if started else 2))
    assert len(rows["obs"].unique(dim=0)) == len(rows) > 100
    assert rows["env_id"].unique().tolist() == [0, 1, 2, 3]


@pytest.mark.long
def test_workers_cannot_share_the_processes_of_a_stepper():
    with fb.AsyncStepper("CartPole-v1") as stepper, pytest.raises(RuntimeError, match="pass num_workers=0"):
        loaded(stepper, 1)


def test_each_worker_shifts_images_in_its_own_way():
    buffer = fb.ReplayBuffer(1)
    buffer.add({"image": torch.arange(400.0).view(1, 1, 20, 20)})
    pipe = fb.RandomShift(fb.Batches(buffer, 8), ["image"], layout="CHW", seed=0)
    assert distinct(loaded(pipe, 4, epochs=2), "image") == 8


@pytest.fixture
def reader(tmp_path):
    rows = [row for i in range(5) for row in episode([1] * 4, "terminated", number=i, first_obs=10.0 * i)]
    return fb.read_minari(fb.write_minari([to_item(rows)], tmp_path / "five"))


EVERY_OBS = [10 * i + t for i in range(5) for t in range(4)]


def test_a_readers_episodes_are_shared_out_among_the_workers(reader):
    first = [next(reader)]
    stats = fb.EpisodeStats(first + loaded(fb.StepMerger(reader, 1).as_datapipe().map(without_merge_keys)))
    assert sorted(column(list(stats), "obs")) == EVERY_OBS
    assert stats.episodes == 5


def without_merge_keys(rows):
    return rows.exclude("span", "discount")


def test_with_a_sharding_filter_each_row_still_comes_once(reader):
    pipe = fb.Minibatcher(reader, 1, seed=0).as_datapipe().sharding_filter()
    assert sorted(column(loaded(pipe), "obs")) == EVERY_OBS


def test_rows_are_shared_out_once_however_often_the_graph_passes_through_a_datapipe(reader):
    for source in (fb.Prefetch(list(reader)).as_datapipe(), reader.as_datapipe().sharding_filter()):
        reader.reset()
        assert sorted(column(loaded(fb.Minibatcher(source, 2)), "obs")) == EVERY_OBS


def test_a_graph_over_a_list_gives_each_row_once_and_keeps_its_windows():
    rows = torch.cat(loaded(fb.StepMerger(to_items(episode([1] * 9, "terminated")), 3, gamma=1)))
    assert rows["reward"][rows["step_id"].argsort()].tolist() == [3] * 7 + [2, 1]

    batches = loaded(fb.Minibatcher([TensorDict(x=torch.arange(40), batch_size=[40])], 10, seed=0), epochs=2)
    assert sorted(column(batches, "x")) == sorted([*range(40)] * 2)
    assert distinct(batches, "x") == 8


@pytest.mark.long
def test_beside_a_users_own_code_it_must_be_said_who_shares_out_the_rows(reader):
    for unclear in (Wrapped(reader), Wrapped(reader.as_datapipe()), Passing(reader), reader.as_datapipe().filter(len)):
        with pytest.raises(RuntimeError, match=r"may be sharing out .*five.*share_out=True"):
            loaded(unclear)
    for clear in (Wrapped(reader.as_datapipe(share_out=True)), Passing(reader).as_datapipe(share_out=True)):
        assert sorted(column(loaded(clear), "obs")) == EVERY_OBS
    assert sorted(column(loaded(reader.map(same).filter(lambda item: item["obs"] >= 0)), "obs")) == EVERY_OBS
    assert sorted(column(loaded(Passing(reader), num_workers=1), "obs")) == EVERY_OBS


class OwnShare(fb.Pipe):
    def next(self):
        worker = torch.utils.data.get_worker_info()
        return next(item for item in self.source if item["episode_id"][0] % worker.num_workers == worker.id)


def test_rows_that_the_user_shares_out_are_not_shared_out_again(reader):
    def choose_episodes(number):
        reader.episodes = reader.episodes[number::2]

    assert sorted(column(loaded(reader, worker_init_fn=choose_episodes), "obs")) == EVERY_OBS
    assert sorted(column(loaded(OwnShare(reader).as_datapipe(share_out=False)), "obs")) == EVERY_OBS
    assert sorted(column(loaded(OwnShare(list(reader)).as_datapipe(share_out=False)), "obs")) == EVERY_OBS


def test_under_a_sharding_filter_the_workers_make_one_stream():
    rows = torch.cat(loaded(fb.GymStepper("CartPole-v1", seed=0, max_steps=8).as_datapipe().sharding_filter()))
    assert (rows["step_id"].tolist(), rows["env_id"].unique().tolist()) == (list(range(8)), [0])
    assert torch.equal(rows["obs"][1:], rows["next_obs"][:-1])
