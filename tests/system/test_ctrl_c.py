"""Ctrl-C at any moment. A trace function raises it before each line of the package in turn."""

import itertools
from functools import partial

import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers.core.user_code import call_without_grad
from tests.support.buffers import assert_whole, frames_used, steps
from tests.support.envs import FORMS, Counting
from tests.support.interrupts import interrupted
from tests.support.streams import to_rows


def assert_sound(rows):
    """Counting's rows, merged with gamma 1, are real transitions, and none is there twice."""
    assert len({(row["env_id"], row["obs"][0]) for row in rows}) == len(rows)
    assert len({(row["env_id"], row["episode_id"], row["step_id"]) for row in rows}) == len(rows)
    for row in rows:
        assert row["next_obs"][0] - row["obs"][0] == row["span"] == row["reward"]
        assert row["obs"][0] % 10 == row["step_id"]
        assert row["truncated"] == (row["next_obs"][0] % 10 == 3 + row["env_id"])


def merged(form):
    stepper = fb.GymStepper(FORMS[form]([lambda: Counting(3), lambda: Counting(4)]), max_steps=24)
    return fb.StepMerger(fb.EpisodeStats(stepper), 2, gamma=1)


@pytest.mark.parametrize("form", ["list", "sync-NEXT_STEP", "sync-SAME_STEP", "sync-DISABLED"])
@pytest.mark.long
def test_an_off_policy_graph_survives_ctrl_c_at_any_line_with_a_whole_buffer(form):
    for line in itertools.count():
        buffer = fb.ReplayBuffer(12, sampler=fb.Prioritized(), seed=0)
        pipe = fb.ExperienceReplay(merged(form), buffer, 300, steps_per_batch=4)
        next(pipe)
        if not interrupted(pipe.__next__, line):
            break
        assert_sound(to_rows([buffer[:]]))
        *_, batch = pipe
        assert_sound(to_rows([buffer[:]]))
        assert len(batch["index"].unique()) == 12
        assert set(pipe.find(fb.EpisodeStats).returns) <= {3, 4}
    assert line > 300


@pytest.mark.long
def test_an_on_policy_graph_survives_ctrl_c_at_any_line():
    for line in itertools.count():
        rollouts = fb.AdvantageBuffer(merged("list"), lambda obs: torch.zeros(len(obs)), size=3, lam=0)
        pipe = fb.Minibatcher(rollouts, 2)
        if not interrupted(pipe.__next__, line):
            break
        rows = to_rows(pipe)
        assert_sound(rows)
        assert len(rows) >= 18
        assert all(row["advantage"] == row["reward"] for row in rows)
    assert line > 300


def test_a_real_signal_arrives_as_a_keyboard_interrupt(ctrl_c_in):
    buffer = fb.ReplayBuffer(500, sampler=fb.Prioritized())
    merger = fb.StepMerger(fb.EpisodeStats(fb.GymStepper(lambda: Counting(3))), 2, gamma=1)
    pipe = fb.ExperienceReplay(merger, buffer, 64)

    def train(count):
        for batch in itertools.islice(pipe, count):
            buffer.update_priority(batch["index"], batch["reward"])

    def train_until_signal(seconds):
        ctrl_c_in(seconds)
        train(10_000)

    train(5)
    for i in range(500):
        with pytest.raises(KeyboardInterrupt):
            train_until_signal(0.001 + i * 1e-6)
    assert_sound(to_rows([buffer[:]]))


@pytest.mark.long
@pytest.mark.parametrize("shared", [False, True])
def test_links_frames_and_priorities_are_repaired_after_ctrl_c_in_an_add(tmp_path, shared):
    options = {"sampler": fb.Prioritized(), "unit": fb.Sequences(3), "optimize_memory": True, "seed": 0}
    for line in itertools.count():
        with fb.ReplayBuffer(8, memmap_dir=tmp_path if shared else None, **options) as buffer:
            buffer.add(steps(0, 0, 7))
            if not interrupted(partial(buffer.add, steps(0, 7, 3), [1, 1, 1]), line):
                break
            for start in (10, 13, 16):
                held, batch = buffer[:]["step_id"].tolist(), buffer.sample(200)
                assert_whole(batch)
                assert set(batch["step_id"][:, 0].tolist()) == {
                    step for step in held if {step + 1, step + 2} <= set(held)
                }
                buffer.add(steps(0, start, 3))
            assert frames_used(buffer) == 9
    assert line > 150


def test_ctrl_c_never_leaves_gradients_off(ctrl_c_in):
    for i in range(300):
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            ctrl_c_in(1e-4 + i * 1e-6)
            while True:
                call_without_grad("policy", int)
        assert torch.is_grad_enabled()
