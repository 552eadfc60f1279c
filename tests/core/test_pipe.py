"""What every stage promises: it resumes from any state, continues in a second loop, and shares no tensors."""

import pickle
from itertools import islice

import pytest
import torch

import fastrl_buffers as fb
from tests.support.envs import Counting
from tests.support.stages import STAGES, Double, items, stages
from tests.support.streams import IDS, column, to_rows


def replay(source):
    return fb.ExperienceReplay(source, fb.ReplayBuffer(100, seed=0), 4, steps_per_batch=1.5)


@stages
@pytest.mark.parametrize("without", [(), IDS])
def test_a_stage_resumes_from_its_state_after_any_item(stage, without):
    pipe = stage(items(without))
    states, outputs = [pipe.state_dict()], []
    for output in pipe:
        states.append(pipe.state_dict())
        outputs.append(output)
    assert len(outputs) > 2
    for done, state in enumerate(states):
        fresh = stage(items(without))
        fresh.reset(pickle.loads(pickle.dumps(state)))
        pipe.reset(state)
        assert to_rows(fresh) == to_rows(pipe) == to_rows(outputs[done:])
        if isinstance(pipe, fb.EpisodeStats):
            assert list(fresh.returns) == list(pipe.returns) == [1, 10, 27, 52]


def test_experience_replay_resumes_its_ratio_and_leaves_the_buffer_alone():
    pipe, total = replay(items()), len(list(replay(items())))
    list(islice(pipe, 3))
    fresh = fb.ExperienceReplay(items(), pipe.buffer, 4, steps_per_batch=1.5)
    fresh.reset(pipe.state_dict())
    assert len(list(fresh)) == total - 3
    fresh.reset()
    fresh.close()
    assert column([pipe.buffer[:]], "obs") == column(items(), "obs")


def test_a_resumed_stepper_starts_new_episodes_after_a_break():
    def build():
        return fb.StepMerger(fb.GymStepper(lambda: Counting(9), seed=0, max_steps=8))

    pipe, fresh = build(), build()
    first = list(islice(pipe, 2))
    fresh.reset(pipe.state_dict())
    rows = first + list(fresh)
    assert column(rows, "episode_id") == [0] * 4 + [1] * 4
    assert column(rows, "span") == [3, 3, 2, 1] * 2
    assert column(rows, "action") == column(build(), "action")


@stages
def test_a_second_loop_over_a_stage_continues_where_the_first_stopped(stage):
    pipe = stage(items())
    for first in pipe:  # noqa: B007
        break
    assert to_rows([first, *pipe]) == to_rows(stage(items()))
    assert list(pipe) == []


def test_a_new_stage_does_not_restart_a_running_source():
    stepper = fb.GymStepper(lambda: Counting(9))
    next(stepper)
    assert next(fb.StepMerger(Double(stepper)))["obs"].item() == 11


@pytest.mark.parametrize("stage", [*STAGES.values(), replay])
def test_inputs_and_emitted_items_are_never_written_or_shared(stage):
    inputs, outputs, copies = items(), [], []
    for output in stage(inputs):
        outputs.append(output)
        copies.append(output.clone())
    assert to_rows(inputs) == to_rows(items())
    for output, copy in zip(outputs, copies, strict=True):
        for key, leaf in output.items():
            assert torch.equal(leaf, copy[key])
            leaf.fill_(7)


def test_a_steppers_items_are_the_users_to_overwrite():
    found = []
    for item in fb.GymStepper("CartPole-v1", num_envs=2, seed=0, max_steps=100):
        found.append(item.clone())
        item.zero_()
    assert to_rows(found) == to_rows(fb.GymStepper("CartPole-v1", num_envs=2, seed=0, max_steps=100))


def test_the_repr_of_a_stage_shows_its_whole_graph():
    assert repr(replay(fb.StepMerger(fb.GymStepper(Counting)))) == (
        "GymStepper(num_envs=1, steps=0) -> StepMerger(n=3, gamma=0.99, stride=1) -> "
        "ExperienceReplay(buffer=ReplayBuffer(0 of 100 rows, Uniform(replacement=True)), batch_size=4)"
    )
