"""V-trace and Retrace, against worked examples, the papers' sums, GAE and TorchRL."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrl.objectives.value.functional import vtrace_advantage_estimate

import fastrl_buffers as fb
from fastrl_buffers import returns as estimators
from fastrl_buffers.returns import scanned_trace
from tests.support.returns import random_inputs
from tests.support.streams import fractions

close = torch.testing.assert_close
shapes = st.tuples(st.integers(1, 20), st.integers(1, 4))


def off_policy(shape, seed=0):
    return *random_inputs(shape, seed, torch.float64), random_inputs(shape, seed + 1, torch.float64)[0]


def gae_in_torch(reward, value, next_value, terminated, truncated, gamma=0.99, lam=0.95):
    delta = reward + gamma * next_value * ~terminated - value
    later, advantages = 0, []
    for t in reversed(range(len(delta))):
        later = delta[t] + gamma * lam * later * ~(terminated[t] | truncated[t])
        advantages.append(later)
    return torch.stack(advantages[::-1])


def test_the_results_are_detached_and_the_docstrings_remedies_give_gradients():
    reward, value, next_value, terminated, truncated, log_ratio = off_policy((6, 2))
    inputs = reward.requires_grad_(), value.requires_grad_(), next_value.requires_grad_(), terminated, truncated
    advantage, target = fb.gae(*inputs)
    weighted, corrected = fb.vtrace(*inputs, log_ratio.requires_grad_())
    for each in (target, corrected, fb.retrace(*inputs, log_ratio)):
        assert not each.requires_grad
        close(torch.autograd.grad((value - each).square().sum() / 2, value)[0], value - each)
    assert not advantage.requires_grad
    close(torch.autograd.grad((weighted * log_ratio).sum(), log_ratio)[0], weighted)
    close(gae_in_torch(*inputs), advantage)
    assert torch.autograd.gradcheck(gae_in_torch, inputs)


def test_vtrace_and_retrace_match_a_worked_example():
    """The ratios are 2, 1/2 and 1/4, and the deltas 1, 2 and -12."""
    inputs = *torch.tensor([[1.0, 2, 3], [2, 4, 20], [4, 8, 10]]), *torch.zeros(2, 3, dtype=torch.bool)
    log_ratio = torch.tensor([2, 0.5, 0.25]).log()
    advantage, target = fb.vtrace(*inputs, log_ratio, gamma=0.5)
    close((advantage, target), (torch.tensor([1.125, 0.25, -3]), torch.tensor([3.125, 4.25, 17])))
    close(fb.retrace(*inputs, log_ratio, gamma=0.5), torch.tensor([3.125, 4.5, 8]))
    close(fb.vtrace(*inputs, log_ratio, gamma=0.5, rho_max=3)[1][0], torch.tensor(4.125))
    close(fb.vtrace(*inputs, log_ratio, gamma=0.5, c_max=3)[1][0], torch.tensor(3.25))


@given(shapes, st.integers(0, 99), fractions, fractions)
def test_on_policy_vtrace_and_retrace_equal_gae(shape, seed, gamma, lam):
    *inputs, log_ratio = off_policy(shape, seed)
    expected = fb.gae(*inputs, gamma=gamma, lam=lam)
    for clipped in (0 * log_ratio, log_ratio.abs()):
        close(fb.vtrace(*inputs, clipped, gamma=gamma, lam=lam), expected)
        close(fb.retrace(*inputs, clipped, gamma=gamma, lam=lam), expected[1])


@given(shapes, st.integers(0, 99))
def test_for_actions_that_would_never_be_taken_nothing_is_traced(shape, seed):
    *inputs, log_ratio = off_policy(shape, seed)
    close(fb.vtrace(*inputs, log_ratio - torch.inf), (0 * inputs[1], inputs[1]))
    close(fb.retrace(*inputs, log_ratio - torch.inf), fb.gae(*inputs, lam=0)[1])


@given(shapes, st.integers(0, 99), fractions)
def test_vtrace_targets_agree_with_torchrl(shape, seed, gamma):
    reward, value, next_value, terminated, truncated, log_ratio = inputs = off_policy(shape, seed)
    theirs = (log_ratio, 0 * log_ratio, value, next_value, reward, terminated | truncated, terminated)
    expected = vtrace_advantage_estimate(gamma, *(x.T[..., None] for x in theirs), rho_thresh=2.0, c_thresh=0.5)[1]
    close(fb.vtrace(*inputs, gamma=gamma, rho_max=2, c_max=0.5)[1], expected[..., 0].T, atol=1e-5, rtol=1e-5)


@given(st.integers(1, 20), st.integers(0, 99), fractions)
def test_retrace_equals_the_sum_in_its_paper(steps, seed, lam):
    reward, q, next_value, terminated, truncated, log_ratio = inputs = off_policy((steps,), seed)
    expected = q.clone()
    for start in range(steps):
        scale = 1.0
        for t in range(start, steps):
            scale *= 0.9 * lam * min(1, log_ratio[t].exp()) if t > start else 1
            expected[start] += scale * (reward[t] + (0 if terminated[t] else 0.9 * next_value[t]) - q[t])
            if terminated[t] or truncated[t]:
                break
    close(fb.retrace(*inputs, gamma=0.9, lam=lam), expected)


@pytest.mark.parametrize("estimator", [fb.vtrace, fb.retrace])
def test_a_nan_stays_in_its_episode_in_the_kernel_and_in_the_torch_path(estimator, monkeypatch):
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in off_policy((23, 2, 3))]
    inputs[4][9] = True
    clean = estimator(*inputs)
    for i in (0, 1, 2, 5):
        inputs[i].data[10] = torch.nan
    found = estimator(*inputs)
    for ours, expected in zip(*[each if estimator is fb.vtrace else [each] for each in (found, clean)]):
        close((ours[:10], ours[11:]), (expected[:10], expected[11:]))
        assert ours[10].isnan().all()
        assert not ours.requires_grad
    monkeypatch.setattr(estimators, "_trace", scanned_trace)
    close(estimator(*inputs), found, equal_nan=True)
    with pytest.raises(ValueError, match=r"log_ratio is \[23, 2\]"):
        estimator(*inputs[:5], inputs[5][..., 0])
