"""A loop over Epochs or a reader that has ended begins a new pass. Any other graph stays ended."""

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata import nodes

import fastrl_buffers as fb
from tests.support.graphs import FLAT
from tests.support.stages import Passing
from tests.support.streams import column


def epochs():
    buffer = fb.ReplayBuffer(6)
    buffer.add({"obs": torch.arange(6.0)})
    return fb.Epochs(buffer, 2, seed=0)


def reader():
    return fb.read_arrays(FLAT | {"next_observations": FLAT["observations"] + 1, "rewards": torch.ones(6)})


class Looping(fb.Pipe):
    def next(self):
        for item in self.source:
            return item
        raise StopIteration


def loader(pipe, **options):
    return DataLoader(pipe.as_datapipe(), batch_size=None, collate_fn=torch.clone, **options)


AFTER = {
    "nothing": lambda pipe: pipe,
    "map and filter": lambda pipe: pipe.map(torch.clone).filter(lambda item: item["obs"] >= 0),
    "own stage": Passing,
    "own stage with a loop": Looping,
    "Prefetch": lambda pipe: fb.Prefetch(pipe.map(torch.clone)),
    "Mapper": lambda pipe: Passing(nodes.Mapper(pipe, torch.clone)),
    "DataPipe": lambda pipe: Passing(pipe.as_datapipe().map(torch.clone)),
    "DataLoader": loader,
    "workers": lambda pipe: loader(pipe, num_workers=2),
    "persistent workers": lambda pipe: loader(pipe, num_workers=2, persistent_workers=True),
    "Prefetch after a DataLoader": lambda pipe: fb.Prefetch(loader(pipe)),
    "Prefetch after workers": lambda pipe: fb.Prefetch(loader(pipe, num_workers=2)),
}


@pytest.mark.grid(1)
@pytest.mark.parametrize("after", AFTER)
@pytest.mark.parametrize("source", [epochs, reader])
def test_each_loop_is_a_whole_pass(source, after):
    graph = AFTER[after](source())
    passes = [column(graph, "obs") for _ in range(3)]
    assert [sorted(each) for each in passes] == [list(range(6))] * 3
    assert (len(set(map(tuple, passes))) > 1) == (source is epochs)


@pytest.mark.long
def test_spawned_workers_finish_a_pass_that_was_begun_and_then_begin_another():
    first = next(graph := epochs().map(torch.clone))
    batches = loader(graph, num_workers=1, multiprocessing_context="spawn")
    assert sorted(column([first, *batches], "obs")) == sorted(column(batches, "obs")) == list(range(6))


@pytest.mark.parametrize("source", [epochs, reader])
def test_a_loop_that_was_left_goes_on_and_next_begins_no_pass(source):
    graph = source().map(torch.clone)
    first = next(iter(graph))
    assert sorted(column([first, *graph], "obs")) == list(range(6))
    assert next(graph, None) is None


def test_a_stage_that_is_built_on_an_ended_reader_gets_a_whole_pass():
    list(source := reader())
    assert len(column(fb.StepMerger(source), "obs")) == 6


def test_a_loaded_graph_that_had_ended_begins_a_new_pass(tmp_path):
    list(graph := epochs().map(torch.clone))
    fb.save(graph, tmp_path)
    fb.load(loaded := epochs().map(torch.clone), tmp_path)
    assert column(loaded, "obs") == column(graph, "obs") != []


@pytest.mark.parametrize(
    "build",
    [
        lambda path: fb.GymStepper("CartPole-v1", max_steps=3),
        lambda path: fb.Store(reader(), fb.ReplayBuffer(99)),
        lambda path: fb.ExperienceReplay(reader(), fb.ReplayBuffer(99), 1).map(torch.clone),
        lambda path: fb.Checkpointer(epochs(), path, every=99),
        lambda path: Passing(item for item in reader()),
    ],
)
def test_a_graph_that_steps_envs_fills_a_buffer_or_has_a_checkpointer_stays_ended(build, tmp_path):
    graph = build(tmp_path)
    assert list(graph)
    assert not list(graph)


def test_a_new_pass_of_one_branch_leaves_the_other_its_own(tmp_path):
    def build():
        return epochs().demux(2, lambda item: item["obs"].long() % 2)

    even, odd = build()
    first = next(odd)
    assert [sorted(column(even, "obs")) for _ in range(3)] == [[0, 2, 4]] * 3
    fb.save([even, odd], tmp_path)
    fb.load(list(loaded := build()), tmp_path)
    for branch in (odd, loaded[1]):
        assert sorted(column([first, *branch], "obs")) == [1, 3, 5]
        assert [sorted(column(branch, "obs")) for _ in range(3)] == [[1, 3, 5]] * 3


def test_torchdatas_nodes_on_two_branches_do_not_restart_their_stepper():
    branches = fb.GymStepper("CartPole-v1", num_envs=2, max_steps=8).demux(2, lambda item: item["env_id"])
    assert [column(nodes.Mapper(branch, torch.clone), "step_id") for branch in branches] == [[0, 1, 2, 3]] * 2


def test_a_stage_that_holds_the_buffer_of_its_epochs_gets_new_passes():
    graph = Passing(source := epochs())
    graph.buffer = source.buffer
    assert len(list(graph)) == len(list(graph)) == 3


def test_each_branch_of_a_demux_gives_a_whole_pass_in_each_loop():
    branches = reader().demux(2, lambda item: item["obs"].long() % 2)
    for _ in range(2):
        assert [column(branch, "obs") for branch in branches] == [[0, 2, 4], [1, 3, 5]]
