"""How stages mix with torchdata's nodes, torch's DataPipes and plain iterables."""

import threading
import time
from functools import partial
from itertools import islice

import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes.iter import IterableWrapper
from torchdata import nodes
from tqdm import tqdm

import fastrl_buffers as fb
from tests.support.envs import Counting
from tests.support.stages import STAGES, Double, items
from tests.support.streams import column, to_rows


class Hiding:
    def __init__(self, source):
        self._source = source

    def __iter__(self):
        yield from self._source


FOREIGN = {
    "own class": Hiding,
    "Prefetch": fb.Prefetch,
    "Mapper": lambda source: nodes.Mapper(source, lambda item: item),
    "Prefetcher": lambda source: nodes.Prefetcher(source, 2),
    "ParallelMapper": lambda source: nodes.ParallelMapper(source, lambda item: item, num_workers=2),
    "Loader": nodes.Loader,
    "DataPipe": lambda source: source.as_datapipe().map(TensorDict.clone).filter(torch.is_tensor, input_col="obs"),
}
foreign = pytest.mark.parametrize("node", FOREIGN.values(), ids=FOREIGN)


@foreign
def test_foreign_nodes_fit_between_stages(node):
    def build(between):
        stepper = fb.GymStepper("CartPole-v1", num_envs=2, seed=0, max_steps=80)
        return fb.AdvantageBuffer(between(fb.StepMerger(stepper)), lambda obs: obs[:, 0], size=32)

    with build(node) as pipe:
        assert to_rows(pipe) == to_rows(build(lambda source: source))
        assert pipe.find(fb.GymStepper).steps == 80
        assert (pipe.find(fb.AdvantageBuffer), pipe.find(fb.Minibatcher)) == (pipe, None)


@foreign
def test_close_reaches_through_foreign_nodes_and_stops_their_threads(node):
    env, threads = Counting(), set(threading.enumerate())
    with fb.StepMerger(node(Double(fb.GymStepper(env)))) as pipe:
        next(pipe)
    pipe.close()
    assert env.closes == 1
    assert set(threading.enumerate()) <= threads
    with pytest.raises(RuntimeError, match="StepMerger is closed"):
        next(pipe)


@pytest.mark.parametrize("node", ["Mapper", "Prefetcher", "Prefetch", "DataPipe"])
def test_a_loader_resumes_a_mixed_graph(node):
    def build():
        return nodes.Loader(STAGES["minibatch"](FOREIGN[node](fb.StepMerger(items()))))

    loader, fresh = build(), build()
    first = list(islice(loader, 5))
    fresh.load_state_dict(loader.state_dict())
    assert to_rows([*first, *fresh]) == to_rows(build())


def test_each_epoch_of_a_loader_brings_new_episodes():
    loader = nodes.Loader(fb.StepMerger(fb.GymStepper(lambda: Counting(9), max_steps=2)))
    assert [column(loader, "episode_id") for _ in range(2)] == [[0, 0], [1, 1]]


@pytest.mark.parametrize("wrap", [tuple, iter, IterableWrapper, nodes.IterableWrapper])
def test_any_iterable_is_a_source(wrap):
    assert to_rows(fb.StepMerger(wrap(items()))) == to_rows(fb.StepMerger(items()))


def test_a_datapipe_continues_and_does_not_close_its_pipe():
    datapipe = fb.GymStepper(lambda: Counting(9)).as_datapipe()
    assert isinstance(datapipe, IterDataPipe)
    assert [column(islice(datapipe, 2), "step_id") for _ in range(2)] == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    "wrap",
    [
        FOREIGN["DataPipe"],
        fb.Prefetch,
        Hiding,
        nodes.Loader,
        partial(map, TensorDict.clone),
        partial(tqdm, disable=True),
    ],
)
def test_an_interrupt_inside_a_foreign_iterable_does_not_end_the_stream(wrap):
    stepper = fb.GymStepper(Counting(9, faults={2: KeyboardInterrupt}), max_steps=4)
    pipe = fb.StepMerger(wrap(stepper))
    with pytest.raises(KeyboardInterrupt):
        list(pipe)
    assert column(pipe, "span") == [1, 3, 2, 1]


def test_an_iterable_whose_generator_an_error_ended_asks_for_a_reset():
    pipe = Double(IterableWrapper([0, 99, 1]).map(items().__getitem__))
    with pytest.raises(IndexError):
        list(pipe)
    with pytest.raises(RuntimeError, match=r"cannot go on .* reset\(\)"):
        next(pipe)


def test_breaking_out_of_a_yield_from_does_not_close_the_pipe():
    stepper = fb.GymStepper(Counting)
    assert [column(islice(Hiding(stepper), 1), "step_id") for _ in range(2)] == [[0], [1]]


def test_close_waits_for_a_step_that_a_prefetcher_has_begun():
    env, begun = Counting(), threading.Event()

    def slow(obs):
        if env.calls == 1:
            begun.set()
            time.sleep(1)
        return torch.zeros(1, dtype=torch.int64)

    with Double(nodes.Prefetcher(fb.GymStepper(env, slow), 2)) as pipe:
        next(pipe)
        begun.wait()
    assert (env.calls, env.closes) == (2, 1)
