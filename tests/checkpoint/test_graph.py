"""Whole graphs continue from a checkpoint, a graph that differs is refused, and a failed load changes nothing."""

import pickle
import shutil
import tarfile
import time
from itertools import islice

import gymnasium as gym
import pytest
import torch
from torchdata import nodes

import fastrl_buffers as fb
from fastrl_buffers.core.graph import graph_of
from tests.support.envs import Counting
from tests.support.graphs import GRAPHS, STORED, Learner, mixed, off_policy, on_policy, same, stepper
from tests.support.pickled import frames, sprites
from tests.support.stages import Double, items
from tests.support.streams import by_lane, column, to_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Minibatcher leaves a batch of one row")


@pytest.mark.parametrize("build", GRAPHS.values(), ids=GRAPHS)
@pytest.mark.parametrize("most_items", [8, pytest.param(40, marks=pytest.mark.long)])
def test_every_stage_resumes_bit_for_bit_at_every_point(build, most_items, tmp_path):
    pipe, untouched = build(), build()
    outputs, files = [], [fb.save(pipe, tmp_path, 0, keep=99)]
    for output in islice(pipe, most_items):
        outputs.append(output)
        files.append(fb.save(pipe, tmp_path, len(outputs), keep=99))
    assert len(outputs) > 2
    same(outputs, islice(untouched, most_items))
    for done, file in enumerate(files):
        fresh = build()
        for graph in (fresh, pipe) if done % 3 == 1 else (fresh,):  # A graph that has run ahead is restored too.
            assert fb.load(graph, file) == done
            same(islice(graph, most_items - done), outputs[done:])
        fb.Pipe(fresh).close()
    fb.Pipe(pipe).close()
    fb.Pipe(untouched).close()


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A folder with a checkpoint of each graph after two items, in the first version of the format that can hold it."""
    folder = tmp_path_factory.mktemp("released")
    for file in STORED.glob("checkpoints_of_graphs_v*.tar.xz"):
        with tarfile.open(file) as archive:
            archive.extractall(folder, filter="data")
    return folder


def test_released_weights_load_and_their_versions_go_on(released):
    weights, module = fb.Weights(released / "weights"), torch.nn.Linear(2, 1)
    assert (weights.load_into(module), module(torch.tensor([10.0, 100])).item()) == (1, 213)
    assert weights.publish(module) == 2


@pytest.mark.parametrize("name", GRAPHS)
def test_every_stage_continues_from_a_released_checkpoint(name, released):
    loaded, untouched = GRAPHS[name](), GRAPHS[name]()
    fb.load(loaded, released / name)
    found, wanted = list(islice(loaded, 10)), list(islice(untouched, 2, 12))
    assert wanted
    torch.testing.assert_close([item.to_dict() for item in found], [item.to_dict() for item in wanted])
    fb.Pipe(loaded).close()
    fb.Pipe(untouched).close()


def test_the_resumed_graphs_include_every_exported_stage():
    exported = {each for each in vars(fb).values() if isinstance(each, type) and issubclass(each, fb.Pipe)}
    tested = {type(node) for build in GRAPHS.values() for node in graph_of(build())}
    apart = {fb.AsyncStepper, fb.Checkpointer, fb.RayStepper, fb.RayReplay}  # These have tests of their own.
    assert exported - tested == {fb.Pipe, fb.Dataset, *apart}


@pytest.mark.parametrize("kind", [fb.GymStepper, fb.AsyncStepper])
def test_by_default_envs_start_new_episodes_after_a_load_and_no_pending_row_is_lost(kind, tmp_path):
    def build():
        return fb.StepMerger(kind(lambda: Counting(99), num_envs=2, seed=0, max_steps=24))

    with build() as pipe, build() as fresh:
        rows = list(islice(pipe, 3))
        fb.save(pipe, tmp_path)
        taken = pipe.source.steps
        fb.load(fresh, tmp_path)
        rows += fresh
        assert len(to_rows(rows)) == fresh.source.steps
    assert column(rows, "episode_id").count(0) == taken
    for lane in by_lane(to_rows(rows)).values():
        for number in (0, 1):
            own = [row for row in lane if row["episode_id"] == number]
            assert [(row["step_id"], row["span"]) for row in own] == [
                (t, min(3, len(own) - t)) for t in range(len(own))
            ]


class SlowToSave(fb.Pipe):
    """Sleeps after the graph's state is taken, so that an unpaused thread would add rows before they are saved."""

    def next(self):
        return next(self.source)

    def get_state(self):
        state = super().get_state()
        time.sleep(0.02)
        return state


def test_a_buffer_upstream_of_a_prefetch_gets_each_row_once_across_a_save_and_load(tmp_path):
    def build():
        slow = nodes.Mapper(stepper(max_steps=400), lambda item: time.sleep(0.0005) or item)
        return SlowToSave(fb.Prefetch(fb.Store(fb.Prefetch(slow), fb.ReplayBuffer(400)), 300))

    for done in range(0, 60, 19):
        with build() as pipe, build() as fresh:
            first = list(islice(pipe, done))
            fb.save(pipe, tmp_path)
            fb.load(fresh, tmp_path)
            assert (
                to_rows([*first, *fresh])
                == to_rows([fresh.find(fb.Store).buffer[:]])
                == to_rows(stepper(max_steps=400))
            )


def test_several_roots_are_saved_in_any_order_and_a_loader_is_refused(tmp_path):
    def build():
        steps = fb.Prefetch(fb.Store(stepper(), buffer := fb.ReplayBuffer(99)))
        slow = nodes.Mapper(nodes.Mapper(steps, torch.clone), lambda item: time.sleep(0.02) or item)
        return steps, fb.Prefetch(fb.StepMerger(fb.EpisodeStats(slow)), 99), buffer

    roots, fresh = build(), build()
    first = next(roots[1])
    fb.save(roots[::-1], tmp_path / "back")
    fb.save(roots, tmp_path)
    fb.load(fresh, tmp_path)
    assert len(first) + len(to_rows(fresh[1])) >= 66
    with pytest.raises(TypeError, match=r"Loader .* use its root"):
        fb.save(nodes.Loader(stepper()), tmp_path)


class HoldsBuffers(Double):
    def __init__(self, source):
        super().__init__(source)
        self.listed = [*[None] * 99, fb.ReplayBuffer(9)]
        self.named = {"demos": fb.ReplayBuffer(9)}


def test_buffers_in_lists_and_dicts_are_saved_and_numbered_from_the_source_on(tmp_path):
    pipe = HoldsBuffers(fb.Store(items(), fb.ReplayBuffer(9)))
    for i, buffer in enumerate((pipe.source.buffer, pipe.listed[-1], pipe.named["demos"])):
        buffer.add({"x": [i]})
    fb.save(pipe, tmp_path)
    fb.load(fresh := [fb.ReplayBuffer(9) for _ in range(3)], tmp_path)
    assert [buffer[0]["x"] for buffer in fresh] == [0, 1, 2]


class RefusesLaterStates(Double):
    def reset(self, initial_state=None):
        super().reset(initial_state)
        if initial_state and initial_state["source"]["count"]:
            raise KeyError("refused")


def test_a_failed_load_takes_nothing_from_a_generator(tmp_path):
    pipe, fresh = (RefusesLaterStates(iter(items())) for _ in range(2))
    next(pipe)
    fb.save(pipe, tmp_path)
    with pytest.raises(KeyError, match="refused"):
        fb.load(fresh, tmp_path)
    assert len(list(fresh)) == len(items())


@pytest.mark.parametrize("resume", ["restart", "replay"])
def test_an_env_whose_load_state_dict_raises_is_refused_and_a_modules_methods_are_ignored(resume, tmp_path):
    class Faulty(gym.Wrapper):
        state_dict, load_state_dict = lambda self: 1, lambda self, state: 1 / 0

    class Encoder(gym.Wrapper, torch.nn.Module):
        pass

    def build():
        return stepper(lambda: Encoder(Faulty(gym.make("CartPole-v1"))), resume=resume)

    next(pipe := build())
    fb.save(pipe, tmp_path)
    with pytest.raises(ValueError, match=r"could not take their saved state \(ZeroDivisionError"):
        fb.load(build(), tmp_path)


def test_another_discrete_space_is_refused(tmp_path):
    list(fb.Checkpointer(stepper("FrozenLake-v1"), tmp_path, every=50))
    with pytest.raises(ValueError, match=r"'obs' was Discrete\(16\), and is Discrete\(48\)"):
        fb.load(stepper("CliffWalking-v1"), tmp_path)


def replay(source=None, n=3, capacity=24, sampler=None, batch_size=4):
    buffer = fb.ReplayBuffer(capacity, sampler=sampler or fb.Prioritized())
    return Learner(
        fb.ExperienceReplay(
            fb.StepMerger(fb.EpisodeStats(source or stepper()), n), buffer, batch_size, steps_per_batch=3
        )
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: replay(n=5), "StepMerger's n was 3, and is 5 here"),
        (lambda: replay(capacity=9), "the buffer's capacity was 24, and is 9 here"),
        (lambda: replay(batch_size=2), "ExperienceReplay's batch_size was 4, and is 2"),
        (lambda: replay(sampler=fb.Uniform()), "sampler was Prioritized, and is Uniform"),
        (lambda: replay(sampler=fb.Prioritized(alpha=1)), "sampler alpha was 0.6, and is 1.0"),
        (lambda: replay(stepper(num_envs=3)), "GymStepper's num_envs was 2, and is 3"),
        (lambda: replay(stepper("Acrobot-v1")), r"key 'obs' was float32 \[4\], and is float32 \[6\]"),
        (lambda: replay(stepper(info={"x": 0})), r"key \('info', 'x'\) was missing"),
        (lambda: replay(fb.NanGuard(stepper())), "GymStepper -> EpisodeStats .* here they are GymStepper -> NanGuard"),
        (lambda: [fb.ReplayBuffer(1), fb.ReplayBuffer(1)], r"it has 1 buffer\(s\), and here are 2"),
    ],
)
def test_loading_into_another_graph_raises_and_names_the_difference(build, message, tmp_path):
    next(pipe := replay())
    fb.save(pipe, tmp_path)
    with pytest.raises(ValueError, match=f"checkpoint-000001.json is of another graph: .*{message}"):
        fb.load(build(), tmp_path)


class FailsOnce(fb.Pipe):
    """Raises `error` from the next reset to a state."""

    error = None

    def next(self):
        return next(self.source)

    def reset(self, initial_state=None):
        super().reset(initial_state)
        if error := initial_state and self.error:
            self.error = None
            raise error


@pytest.mark.parametrize("resume", ["restart", "replay"])
@pytest.mark.parametrize("memmap", [False, True])
@pytest.mark.parametrize("cause", ["damage", KeyboardInterrupt, KeyError])
def test_a_failed_load_leaves_the_graph_as_it_was(cause, memmap, resume, tmp_path):
    def build(folder):
        buffer = fb.ReplayBuffer(24, sampler=fb.Prioritized(), seed=0, memmap_dir=tmp_path / folder if memmap else None)
        return FailsOnce(Learner(fb.ExperienceReplay(fb.StepMerger(stepper(resume=resume)), buffer, 4)))

    pipe, twin = build("a"), build("b")
    same(islice(pipe, 5), islice(twin, 5))
    fb.save(pipe, tmp_path / "saved")
    same(islice(pipe, 9), islice(twin, 9))
    if cause == "damage":
        file = max((tmp_path / "saved/data").iterdir(), key=lambda file: file.stat().st_size)
        file.write_bytes(file.read_bytes()[::-1])
    else:
        pipe.error = cause
    with pytest.raises(ValueError if cause == "damage" else cause):
        fb.load(pipe, tmp_path / "saved")
    same(pipe, twin)
    assert len(list(tmp_path.glob("a/*/*/rows"))) == memmap


def stored_graphs():
    """The graphs of `tests/stored/checkpoint_v1`, which was saved after 5 items of each. They must not change."""
    pooled = fb.ReplayBuffer(12, unit=fb.Sequences(2), optimize_memory=True, seed=0)
    pooled = fb.ExperienceReplay(stepper("Acrobot-v1"), pooled, 2, steps_per_batch=4)
    names = ("guard, no ids", "interleave", "skip", "store", "prefetch", "shift", "agents", "minari")
    return [off_policy(), on_policy(), mixed(), pooled, *(GRAPHS[name]() for name in names)]


def test_a_checkpoint_of_format_1_still_loads(tmp_path):
    graphs = stored_graphs()
    extra = fb.load(graphs, shutil.copytree(STORED / "checkpoint_v1", tmp_path / "copy"))
    assert (extra["note"], extra["weights"].tolist()) == (("é", 1), list(range(600)))
    for graph, untouched in zip(graphs, stored_graphs()):
        found, wanted = ([item.to_dict() for item in each] for each in (graph, islice(untouched, 5, None)))
        torch.testing.assert_close(found, wanted, equal_nan=True)


@pytest.mark.parametrize("compress", [True, "jpeg"])
@pytest.mark.parametrize("name", ["plain frames", "pooled frames"])
def test_frames_of_format_1_load_into_a_compressed_buffer(name, compress, tmp_path):
    """The release with that format saved `fill(frames(), ReplayBuffer(50))`, without and with `optimize_memory`."""
    with tarfile.open(STORED / "frames_v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    loaded, filled = (fb.ReplayBuffer(50, compress=compress) for _ in range(2))
    fb.load(loaded, tmp_path / name)
    filled.add(torch.cat(frames()))
    same([loaded[:]], [filled[:]])
    assert loaded.nbytes < (0.1 if compress is True else 0.8) * 50 * 20 * 20 * 3


def test_patched_frames_of_format_3_load(tmp_path):
    """`sprites()` in a `ReplayBuffer(50, compress=True)` was saved and pickled."""
    with tarfile.open(STORED / "frames_v3.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    loaded = fb.ReplayBuffer(50, compress=True)
    fb.load(loaded, tmp_path / "patched frames")
    unpickled = pickle.loads((tmp_path / "patched frames.pickle").read_bytes())
    same([loaded[:], unpickled[:]], [sprites(), sprites()])
