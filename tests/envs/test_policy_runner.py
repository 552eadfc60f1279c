from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule

import fastrl_buffers as fb
from tests.support.envs import FORMS, Counting
from tests.support.streams import column, to_rows


def zeros(obs):
    return torch.zeros(len(obs), dtype=torch.int64)


def test_extras_ride_along_as_copies_without_gradients():
    scale, reused = torch.nn.Parameter(torch.ones(())), torch.zeros(2)

    def policy(obs):
        assert not torch.is_grad_enabled()
        return {"action": zeros(obs), "log_prob": scale * obs.neg_()[:, 0], "more": {"calls": reused.add_(1)}}

    items = list(fb.GymStepper(Counting, policy, num_envs=2, max_steps=4))
    assert column(items, "log_prob") == [-10, -10, -11, -11]
    assert column(items, ("more", "calls")) == [1, 1, 2, 2]
    assert column(items, "obs") == [[10], [10], [11], [11]]


def test_actions_are_stored_as_given_even_if_the_env_clips_them_in_place():
    env = gym.make("Pendulum-v1")
    env = gym.wrappers.TransformAction(env, lambda action: np.clip(action, -2, 2, out=action), None)
    assert next(fb.GymStepper(env, lambda obs: torch.full((1, 1), 9.0)))["action"].tolist() == [[9]]


def test_the_step_after_an_update_is_taken_by_the_updated_policy():
    action = torch.tensor([0])
    stepper = fb.GymStepper(Counting, lambda obs: action)
    rollouts = fb.AdvantageBuffer(fb.EpisodeStats(stepper), zeros, size=3)
    for expected, batch in zip((0, 1, 2), fb.Minibatcher(rollouts, 3), strict=False):
        assert (batch["action"].tolist(), stepper.steps) == ([expected] * 3, 3 * expected + 3)
        action += 1


@pytest.mark.parametrize("form", ["list", "sync-NEXT_STEP", "sync-SAME_STEP", "sync-DISABLED"])
def test_hidden_is_fed_back_per_lane_and_starts_anew_each_episode(form):
    def count(hidden):
        return zeros(hidden), hidden.add_(1)

    policy = TensorDictModule(count, ["hidden"], ["action", "next_hidden"])
    env = FORMS[form]([partial(Counting, length) for length in (1, 2, 4)])
    rows = to_rows(list(fb.GymStepper(env, policy, hidden=torch.tensor([5.0, 0.0]), max_steps=40)))
    assert [row["hidden"] for row in rows] == [[5 + row["step_id"], row["step_id"]] for row in rows]
    assert [row["next_hidden"] for row in rows] == [[6 + row["step_id"], 1 + row["step_id"]] for row in rows]


def test_hidden_may_nest_as_an_lstms_does():
    cell = torch.nn.LSTMCell(1, 3)
    policy = TensorDictModule(
        lambda obs, h, c: (zeros(obs), *cell(obs, (h, c))),
        ["obs", ("hidden", "h"), ("hidden", "c")],
        ["action", ("next_hidden", "h"), ("next_hidden", "c")],
    )
    first, second, third = fb.GymStepper(
        Counting, policy, hidden={"h": torch.zeros(3), "c": torch.ones(3)}, max_steps=3
    )
    assert (second["hidden"] == first["next_hidden"]).all()
    assert (third["hidden"] == first["hidden"]).all()
    assert torch.equal(
        second["next_hidden", "h"], cell(second["obs"], (second["hidden", "h"], second["hidden", "c"]))[0]
    )


keep_hidden = TensorDictModule(lambda hidden: (zeros(hidden), hidden), ["hidden"], ["action", "next_hidden"])


@pytest.mark.parametrize("c", [torch.ones(4), torch.ones(3, requires_grad=True), torch.ones(3).bfloat16()])
def test_the_parts_of_a_tuple_for_hidden_may_differ(c):
    rows = next(fb.GymStepper(Counting, keep_hidden, hidden=(torch.zeros(3), c)))
    assert torch.equal(rows["next_hidden", "1"][0], c)


@pytest.mark.parametrize("kind", [tuple, list])
@pytest.mark.filterwarnings("error")
def test_tensors_for_hidden_have_a_key_each_and_numbers_are_one_tensor(kind):
    item = next(fb.GymStepper(Counting, keep_hidden, hidden=kind([torch.zeros(1), torch.ones(1)])))
    assert (item["hidden", "0"].tolist(), item["hidden", "1"].tolist()) == ([[0]], [[1]])
    assert next(fb.GymStepper(Counting, keep_hidden, hidden=kind([0.0, 1.0])))["hidden"].tolist() == [[0, 1]]


def test_hidden_needs_a_module_that_writes_next_hidden():
    with pytest.raises(TypeError, match="hidden needs a policy that is a TensorDictModule"):
        fb.GymStepper(Counting, zeros, hidden=torch.zeros(1))
    with pytest.raises(ValueError, match="policy must write 'next_hidden'"):
        next(fb.GymStepper(Counting, TensorDictModule(zeros, ["obs"], ["action"]), hidden=torch.zeros(1)))


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda obs: zeros(obs).expand(2, 2), r"the policy's 'action' has shape \[2, 2\], but needs \[2\]"),
        (lambda obs: 0, r"the policy's 'action' has shape \[\]"),
        (lambda obs: None, "the policy's 'action' must be a tensor"),
        (lambda obs: (zeros(obs), obs), "the policy's 'action'"),
        (lambda obs: zeros(obs) + 0.5, "'action' holds the float32 value 0.5"),
        (lambda obs: {"act": zeros(obs)}, "policy must give the key 'action'"),
        (lambda obs: {"action": zeros(obs), "log_prob": obs.sum()}, "the extra 'log_prob' has shape"),
        (lambda obs: {"action": zeros(obs), "reward": obs}, "the extra 'reward' would replace"),
        (lambda obs: next(iter([])), "policy raised StopIteration"),
    ],
)
def test_a_wrong_policy_is_named_and_loses_nothing(policy, message):
    stepper = fb.GymStepper(Counting, zeros, num_envs=2)
    next(stepper)
    stepper.policy = policy
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        next(stepper)
    stepper.policy = zeros
    item = next(stepper)
    assert (item["obs"].tolist(), item["step_id"].tolist()) == ([[11], [11]], [1, 1])
