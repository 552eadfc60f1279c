"""A save carries all of a graph's state, or raises and writes nothing."""

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata import nodes

import fastrl_buffers as fb
from tests.support.graphs import FLAT, filled, replay, same, stepper
from tests.support.stages import Passing


class Counting(Passing):
    def get_state(self):
        return super().get_state() | {"count": 1}


class Alone(Counting):
    def reset(self, initial_state=None):
        pass


class Forgetting(Passing):
    def get_state(self):
        return {}

    def reset(self, initial_state=None):
        super().reset(initial_state)


class Unloadable(fb.Uniform):
    def state_dict(self):
        return {}


class Noting(fb.ReplayBuffer):
    def state_dict(self):
        return {"note": self.note}


class Wrapping:
    def __init__(self, pipe):
        self.pipe = pipe

    def __iter__(self):
        while True:
            first, second = next(self.pipe), next(self.pipe)
            yield first
            yield second


def one_branch():
    first, second = stepper().demux(2, lambda item: item["env_id"])
    next(fb.StepMerger(second))
    return first


def in_workers(pipe):
    return Passing(DataLoader(pipe.as_datapipe(), batch_size=None, collate_fn=torch.clone, num_workers=1))


LOSING = {
    "GymStepper that is hidden inside a generator": lambda: Passing(item for item in stepper()),
    "ExperienceReplay that is hidden inside a map": lambda: Passing(map(torch.clone, replay())),
    "Epochs that is hidden": lambda: Passing(item for item in fb.Epochs(filled(), 2)),
    "rows that a ShufflerIterDataPipe may hold": lambda: Passing(stepper().as_datapipe().shuffle(buffer_size=3)),
    "rows that a Wrapping may hold": lambda: Passing(Wrapping(stepper())),
    "state of Counting.*extend both": lambda: Counting(stepper()),
    "stages before Alone.*super.*reset": lambda: Alone(stepper()),
    "stages before Forgetting.*super.*get_state": lambda: Forgetting(stepper()),
    "state of Unloadable": lambda: replay(sampler=Unloadable()),
    "state that Noting adds": lambda: fb.Store(stepper(), Noting(9)),
    "position of this Epochs in a DataLoader's workers": lambda: in_workers(fb.Epochs(filled(), 2)),
    "position of this GymStepper in a DataLoader's workers": lambda: in_workers(stepper()),
    "Prefetcher has read ahead through a ExperienceReplay": lambda: Passing(nodes.Prefetcher(replay(), 2)),
    "stages after branch 1": one_branch,
}


@pytest.mark.parametrize("lost", LOSING)
def test_a_save_names_what_it_would_lose(lost, tmp_path):
    with LOSING[lost]() as graph:
        next(graph)
        with pytest.raises(RuntimeError, match=f"cannot carry .*{lost}"):
            fb.save(graph, tmp_path)
    assert not list(tmp_path.glob("*.json"))


def test_a_checkpointer_takes_one_pipe(tmp_path):
    with pytest.raises(TypeError, match=r"not a list.*also="):
        fb.Checkpointer([replay(), replay()], tmp_path, every=1)


def test_a_checkpointer_raises_at_its_first_item(tmp_path):
    with pytest.raises(RuntimeError, match="hidden inside a generator"):
        next(fb.Checkpointer((item for item in stepper()), tmp_path, every=10**6))


@pytest.mark.parametrize("read_ahead", [fb.Prefetch, lambda pipe: Passing(nodes.Prefetcher(pipe, 2)), in_workers])
def test_nothing_may_read_ahead_of_a_checkpointer(read_ahead, tmp_path):
    with read_ahead(fb.Checkpointer(stepper(), tmp_path, every=2)) as graph:  # noqa: SIM117
        with pytest.raises(RuntimeError, match="Prefetch before the Checkpointer"):
            next(graph)


def test_a_reader_inside_a_generator_resumes(tmp_path):
    def build():
        return Passing(item for item in fb.read_arrays(FLAT).map(torch.clone))

    next(graph := build())
    fb.save(graph, tmp_path)
    fb.load(loaded := build(), tmp_path)
    same(list(loaded), wanted := list(graph))
    assert wanted


def test_a_subclass_of_a_buffer_has_its_own_state_carried(tmp_path):
    class Restoring(Noting):
        def load_state_dict(self, state):
            self.note = state["note"]

    saved, loaded = Restoring(9), Restoring(9)
    saved.note, loaded.note = "saved", "new"
    fb.save(saved, tmp_path)
    fb.load(loaded, tmp_path)
    assert loaded.note == "saved"


def test_epochs_is_saved_between_two_loops_of_its_workers(tmp_path):
    epochs = fb.Epochs(filled(), 7, seed=0)
    assert len(list(in_workers(epochs))) == 10
    fb.save(epochs, tmp_path)
    fb.load(loaded := fb.Epochs(filled(), 7, seed=0), tmp_path)
    assert len(list(in_workers(loaded))) == 10
