"""What a save keeps: other graphs' checkpoints, the folder's `keep`, and the last model that is finite."""

import json
import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import fastrl_buffers as fb
from tests.support.checkpoints import extras, stored_run, strays, unpacked

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def graph(steps=50):
    return fb.Store(fb.GymStepper("CartPole-v1", seed=0, max_steps=steps), fb.ReplayBuffer(99))


def train(pipe, folder, keep):
    list(fb.Checkpointer(pipe, folder, every=10, keep=keep, extra=lambda: pipe.source.steps))
    return pipe


def test_a_plain_save_keeps_as_many_as_the_folder_does_also_before_it_is_full(tmp_path):
    pipe = train(graph(20), tmp_path, keep=4)
    for name in "abc":
        fb.save(pipe, tmp_path, name)
    assert extras(tmp_path) == [20, "a", "b", "c"]


def test_a_checkpointer_that_has_resumed_may_lower_keep(tmp_path):
    train(graph(30), tmp_path, keep=4)
    fb.load(pipe := graph(40), tmp_path)
    fb.save(train(pipe, tmp_path, keep=2), tmp_path, "a")
    assert extras(tmp_path) == [40, "a"]


def test_each_graph_of_a_folder_keeps_and_loads_its_own(tmp_path):
    pipe = train(graph(), tmp_path, keep=2)
    for _ in range(2):
        pipe.buffer.add(pipe.buffer[:1])
        fb.save(pipe.buffer, tmp_path)
        fb.save(fb.GymStepper("Pendulum-v1"), tmp_path)
    assert (extras(tmp_path), strays(tmp_path)) == ([40, 50, None, None], set())
    assert fb.load(None, tmp_path) == 50
    assert len(fb.open_buffer(tmp_path)) == 52
    fb.load(alone := fb.ReplayBuffer(99), tmp_path)
    assert len(alone) == 52
    resumed = fb.Checkpointer(graph(60), tmp_path, every=10, keep=2, extra=lambda: 60)
    assert (resumed.resume(), len(resumed.source.buffer)) == (50, 50)
    list(resumed)
    assert extras(tmp_path) == [50, None, None, 60]
    with pytest.raises(ValueError, match="another graph"):
        fb.load(fb.ReplayBuffer(7), tmp_path)


def test_buffers_with_other_keys_are_other_graphs(tmp_path):
    for key in "xyx":
        (buffer := fb.ReplayBuffer(1)).add({key: [1]})
        fb.save(buffer, tmp_path, key)
    assert extras(tmp_path) == ["y", "x"]


def test_a_setting_that_is_assigned_makes_no_other_graph(tmp_path):
    pipe = fb.ExperienceReplay(graph().source, fb.ReplayBuffer(9, unit=fb.NStep(3)), 2)
    for size in (3, 4):
        fb.save(pipe, tmp_path, size)
        pipe.batch_size = pipe.buffer.unit.n = size
    assert extras(tmp_path) == [4]


def test_a_damaged_manifest_is_not_passed_over_for_an_older_one(tmp_path):
    pipe = train(graph(), tmp_path, keep=2)
    fb.save(pipe.buffer, tmp_path)
    (tmp_path / "checkpoint-000005.json").write_text("")
    with pytest.raises(ValueError, match=r"checkpoint-000005\.json"):
        fb.load(graph(), tmp_path)


def test_a_save_without_extra_spares_the_last_model(tmp_path):
    pipe = train(graph(), tmp_path, keep=1)
    for _ in range(3):
        fb.save(pipe, tmp_path)
    assert extras(tmp_path) == [50, None]


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_run_goes_on_and_keeps_its_last_finite_model(version, tmp_path):
    folder = unpacked(f"run_v{version}.tar.xz", tmp_path / "stored")
    with pytest.raises(FileExistsError):
        next(stored_run(folder))
    pipe, reference = stored_run(folder, steps=60), stored_run(tmp_path / "reference", steps=60)
    assert pipe.resume()["steps"] == 30
    assert (torch.cat(list(pipe)) == torch.cat(list(reference))[30:]).all()
    assert [extra["steps"] for extra in extras(folder)] == [10, 40, 50, 60]


def test_a_plain_save_into_a_folder_of_the_release_keeps_as_many_as_it_holds(tmp_path):
    pipe = stored_run(unpacked("run_v2.tar.xz", tmp_path)).source
    next(iter(pipe))
    fb.save(pipe.buffer, tmp_path, {"steps": "buffer"})
    fb.save(pipe, tmp_path, {"steps": 0})
    assert [extra["steps"] for extra in extras(tmp_path)] == [20, 30, "buffer", 0]


@pytest.mark.parametrize(
    "holding",
    [
        lambda x: x,
        lambda x: {"a": [(np.float32(x),)]},
        lambda x: np.array([1, x], np.float16),
        lambda x: torch.tensor([6e4, 6e4, x], dtype=torch.float16),
        lambda x: torch.tensor([x]).to(torch.float8_e5m2),
        lambda x: torch.tensor([complex(0, x)]),
        lambda x: TensorDict({"a": {"b": torch.nn.Parameter(torch.tensor([x]))}}),
    ],
)
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_the_last_finite_extra_stays_until_there_is_a_newer_one(holding, bad, tmp_path):
    def save(values):
        for number, value in values.items():
            fb.save(fb.ReplayBuffer(1), tmp_path, [number, holding(value)])
        return [number for number, _ in extras(tmp_path)]

    assert save({0: 1.0, 1: 1.0, 2: bad, 3: bad}) == [1, 3]
    assert save({4: 1.0}) == [4]


def test_a_schedulers_inf_and_a_growing_list_of_nans_hide_no_divergence(tmp_path):
    model = torch.nn.Linear(1, 1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(torch.optim.SGD(model.parameters()))
    for step in range(12):
        model.weight.data.fill_(step if step < 8 else math.inf if step < 10 else math.nan)
        extra = {"model": model.state_dict(), "scheduler": scheduler.state_dict(), "means": [math.nan] * step}
        fb.save(fb.ReplayBuffer(1), tmp_path, extra)
    assert [len(extra["means"]) for extra in extras(tmp_path)] == [0, 7, 11]


def test_the_last_good_model_survives_scores_that_became_nan_long_before_it(tmp_path):
    for step in range(12):
        model = [torch.full((2,), step if step < 8 + layer else math.nan) for layer in range(3)]
        fb.save(fb.ReplayBuffer(1), tmp_path, [step, model, np.array([0 if step < 2 else math.nan])])
    assert [step for step, *_ in extras(tmp_path)] == [1, 7, 8, 11]


def test_an_overwriting_run_that_is_nan_from_the_start_spares_the_old_model(tmp_path):
    train(graph(20), tmp_path, keep=2)
    values = iter([math.nan, math.nan, 1.0])
    pipe = fb.Checkpointer(graph(3), tmp_path, every=1, extra=values.__next__, overwrite=True)
    for _ in range(3):
        next(pipe)
    assert str(extras(tmp_path)) == "[20, nan]"
    list(pipe)
    assert extras(tmp_path) == [1.0]


@settings(max_examples=25)
@given(st.lists(st.tuples(*[st.sampled_from([1.0, math.inf, math.nan])] * 2), min_size=1, max_size=7))
def test_the_folder_stays_bounded_and_has_the_last_finite_model(history):
    with tempfile.TemporaryDirectory() as folder:
        for number, (weight, best) in enumerate(history):
            fb.save(fb.ReplayBuffer(1), folder, [number, torch.tensor([weight]), best])
        kept = {number for number, *_ in extras(Path(folder))}
    assert len(kept) <= 4
    for is_good in (lambda *both: True, lambda weight, _: weight == 1, lambda *both: both == (1, 1)):
        assert {*[number for number, values in enumerate(history) if is_good(*values)][-1:]} <= kept


def merging(gamma):
    return fb.StepMerger(fb.GymStepper("CartPole-v1", seed=0, max_steps=20), gamma=gamma)


def test_a_graph_whose_setting_was_assigned_prunes_no_other_graph(tmp_path):
    list(fb.Checkpointer(merging(0.9), tmp_path, every=10))
    other = merging(0.99)
    other.gamma = 0.995
    for _ in range(2):
        fb.save(other, tmp_path)
    saved = [
        json.loads(file.read_text())["content"]["stages"][-1] for file in sorted(tmp_path.glob("checkpoint-*.json"))
    ]
    assert [stage.get("gamma") for stage in saved] == [0.9, None]


def test_a_resume_does_not_start_afresh_after_a_save_that_left_the_model_out(tmp_path):
    list(pipe := fb.Checkpointer(merging(0.9), tmp_path, every=10, extra=lambda: "trained"))
    fb.save(pipe, tmp_path)
    pipe = fb.Checkpointer(merging(0.9), tmp_path, every=10, extra=lambda: "fresh")
    with pytest.raises(ValueError, match="without the run's extra") as caught:
        pipe.resume()
    assert fb.load(pipe, str(caught.value).split("'")[-2]) == "trained"
