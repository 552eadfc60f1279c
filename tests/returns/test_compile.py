"""The estimators compile as one graph."""

import pytest
import torch

import fastrl_buffers as fb
from tests.support.returns import random_inputs


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("estimator", [fb.gae, fb.vtrace, fb.retrace])
def test_a_compiled_estimator_equals_the_kernel(estimator):
    inputs = [*random_inputs((5, 3)), torch.randn(5, 3)][: 5 if estimator is fb.gae else 6]
    torch.testing.assert_close(compiled(estimator)(*inputs, gamma=0.9), estimator(*inputs, gamma=0.9))


def test_compiled_lambda_returns_have_the_same_gradients():
    inputs = [torch.rand(5, 3, requires_grad=True) for _ in range(4)]
    found, wanted = (
        torch.autograd.grad(f(*inputs).sum(), inputs) for f in (compiled(fb.lambda_returns), fb.lambda_returns)
    )
    torch.testing.assert_close(found, wanted)
