"""lambda_returns, against its recurrence and TorchRL."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrl.objectives.value.functional import td_lambda_return_estimate

import fastrl_buffers as fb
from tests.support.streams import fractions


@given(st.integers(1, 20), fractions, fractions)
def test_it_gives_torchrls_returns(steps, gamma, lam):
    reward, next_value = torch.randn(2, steps, 3, 1)
    terminated, truncated = torch.rand(2, steps, 3, 1) < 0.2
    wanted = td_lambda_return_estimate(gamma, lam, next_value, reward, terminated | truncated, terminated, time_dim=0)
    torch.testing.assert_close(fb.lambda_returns(reward, next_value, gamma * ~terminated, lam * ~truncated), wanted)


def test_a_worked_table_with_soft_discounts():
    reward, next_value, discount = torch.tensor([[1.0, 2, 3], [4, 8, 10], [0.5, 0.25, 0.5]])
    assert fb.lambda_returns(reward, next_value, discount, 0.5).tolist() == [3, 4, 8]


def test_gradients_reach_every_input():
    inputs = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 2), (4, 2), (4, 2), (4, 1))]
    assert torch.autograd.gradcheck(fb.lambda_returns, inputs)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"next_value": torch.ones(3, 1)}, r"next_value is \[3, 1\] on cpu, but reward is \[3\]"),
        ({"discount": 0.99}, "discount must be a tensor"),
        ({"lam": 2}, "lam must be from 0 to 1"),
        ({"lam": torch.ones(2)}, r"lam is \[2\], but must broadcast"),
    ],
)
def test_a_wrong_input_is_named(wrong, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fb.lambda_returns(**dict.fromkeys(("reward", "next_value", "discount"), torch.ones(3)) | wrong)
