"""Our stages hand each other arrays. Whatever a user puts between them still gets TensorDicts, and the same rows."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import fastrl_buffers as fb
from tests.support.stages import Passing
from tests.support.streams import to_rows


@pytest.mark.parametrize("extra", [torch.float32, torch.bfloat16])
def test_stages_give_the_same_rows_whether_they_hand_over_arrays_or_tensordicts(extra):
    def policy(obs):
        return {"action": (obs[:, 0] > 0).long(), "aside": {"first": obs[:, :2].to(extra)}}

    def stored(between):
        pipe = between(
            fb.EpisodeStats(between(fb.GymStepper("CartPole-v1", policy, num_envs=3, seed=0, max_steps=200)))
        )
        pipe, buffer = between(fb.StepMerger(between(fb.FrameSkip(pipe, 2)))), fb.ReplayBuffer(500, seed=0)
        return to_rows(fb.ExperienceReplay(pipe, buffer, 2)), to_rows([buffer[:]])

    assert stored(lambda pipe: pipe) == stored(Passing)


@pytest.mark.parametrize("how", ["next", "__next__", "instance"])
def test_a_users_own_next_and_add_are_called_with_tensordicts(how):
    seen = []

    def spy(method, name):
        return lambda *given: seen.append((name, type(result := method(*given)), *map(type, given[1:]))) or result

    members = {} if how == "instance" else {how: spy(getattr(fb.GymStepper, how), "step")}
    stepper = type("Own", (fb.GymStepper,), members)("CartPole-v1")
    if how == "instance":
        stepper.next = spy(stepper.next, "step")
    buffer = type("Own", (fb.ReplayBuffer,), {"add": spy(fb.ReplayBuffer.add, "add")})(10)
    next(fb.ExperienceReplay(fb.StepMerger(stepper, 1), buffer, 1))
    assert seen == [("step", TensorDict), ("add", range, TensorDict)]


@pytest.mark.parametrize(("kind", "name"), [(fb.Pipe, "__next__"), (fb.ReplayBuffer, "add")])
def test_a_patch_of_next_or_add_on_our_classes_is_called_with_tensordicts(kind, name, monkeypatch):
    ours, seen = getattr(kind, name), []
    monkeypatch.setattr(kind, name, lambda *given: seen.append((*given, result := ours(*given))) or result)
    stepper = fb.GymStepper("CartPole-v1")
    next(fb.ExperienceReplay(stepper, buffer := fb.ReplayBuffer(10), 1))
    assert seen[0][0] is (stepper if kind is fb.Pipe else buffer)
    assert type(seen[0][1]) is TensorDict


def test_a_pipe_may_use_its_sources_next_method_as_its_own():
    pipe = Passing(fb.GymStepper("CartPole-v1"))
    pipe.next = pipe.source.next
    assert next(fb.StepMerger(pipe))["step_id"].tolist() == [0]


def test_arrays_unlike_the_last_ones_are_converted_or_refused():
    buffer, usual = fb.ReplayBuffer(100), np.arange(9, dtype=np.float32).reshape(3, 3)
    frozen = usual.copy()
    frozen.flags.writeable = False
    for odd in (usual.T, usual[::-1], usual.astype(">f4"), frozen, np.ma.masked_array(usual), torch.tensor(usual)):
        buffer.add({"a": usual, "b": usual})
        buffer.add({"b": odd, "a": usual + 1})
        assert (buffer[-3:]["a"].tolist(), buffer[-3:]["b"].tolist()) == ((usual + 1).tolist(), odd.tolist())
    for wrong in (usual[:2], usual[:, :2].copy(), usual.view(np.int32), None):
        buffer.add({"a": usual, "b": usual})
        with pytest.raises((TypeError, ValueError), match="'b'"):
            buffer.add({"a": usual, "b": wrong})
