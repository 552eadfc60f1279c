import math

import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule
from torch import nn

import fastrl_buffers as fb
from tests.support.datasets import SAMPLES, samples
from tests.support.signals import CARTPOLE, points

OBS = spaces.Box(-9, 9, (4,))


def test_the_cloning_rate_follows_the_policys_and_falls_to_nothing():
    policy = nn.Linear(4, 2)
    optimiser = torch.optim.SGD(policy.parameters(), 0.1)
    cloning = fb.Cloning(CARTPOLE, points(1), policy, lr=optimiser, strength=0.5, steps=100)
    policy.bias.grad, before = torch.ones(2), policy.bias.clone()
    assert cloning.update(20)["lr"] == pytest.approx(0.04)
    torch.testing.assert_close(policy.bias - before, torch.tensor([0.04, -0.04]))  # Adam's first step is its rate.
    assert (policy.bias.grad.tolist(), policy.weight.grad) == ([1, 1], None)
    optimiser.param_groups[0]["lr"] = 0.2
    assert cloning.update(50)["lr"] == pytest.approx(0.05)
    before = policy.bias.clone()
    assert cloning.update(100) == cloning.update(999) == {"lr": 0}
    assert torch.equal(policy.bias, before)
    assert fb.Cloning(CARTPOLE, points(1), policy, lr=0.1).update(10**9)["lr"] == 0.1


class Fixed(nn.Module):
    def __init__(self, *values):
        super().__init__()
        self.values = nn.Parameter(torch.tensor(values))

    def forward(self, obs):
        return self.values.expand(len(obs), -1)

    def nested(self, obs):
        return {"b": self(obs)[:, 5:], "a": self(obs)[:, :5]}

    def normal(self, obs):
        return torch.distributions.Normal(self(obs), 1)


def test_each_branch_has_its_own_softmax():
    space = spaces.Dict(a=spaces.MultiDiscrete([2, 3], start=[0, 1]), b=spaces.Box(-1, 1, (1,)))
    demos = {"obs": torch.zeros(1, 4), "action": {"a": torch.tensor([[1, 1]]), "b": torch.tensor([[7.0]])}}
    policy = Fixed(0, math.log(3), 9, 9, 9, 0.5)
    for method in (policy, policy.nested):
        loss = fb.Cloning((OBS, space), demos, method, lr=0).pretrain(1)
        assert loss == pytest.approx([-math.log(3 / 4) - math.log(1 / 3) + 0.25])
    with pytest.raises(ValueError, match=r"logits or means \[256, 6\].* the shape \[256, 2\]"):
        fb.Cloning((OBS, space), demos, Fixed(0.0, 0)).update()


def test_a_distribution_is_fitted_by_its_likelihood():
    demos, policy = {"obs": torch.zeros(2, 4), "action": torch.tensor([[1.0], [2.0]])}, Fixed(0.0)
    losses = fb.Cloning((OBS, spaces.Box(-9, 9, (1,))), demos, policy.normal, lr=0.05).pretrain(200)
    assert (losses[0], policy.values.item()) == pytest.approx((1.25 + math.log(2 * math.pi) / 2, 1.5), abs=1e-3)
    with pytest.raises(ValueError, match=r"distribution of shape \[256, 1\], not \[256\]"):
        fb.Cloning(CARTPOLE, points(0), policy.normal).update()


def test_a_loss_that_is_not_finite_changes_nothing():
    policy = Fixed(0.0, torch.inf)
    with pytest.raises(ValueError, match="nothing was learned"):
        fb.Cloning(CARTPOLE, points(0), policy).update()
    assert policy.values[0] == 0


def test_a_tensordict_module_writes_its_logits_as_the_action():
    policy = TensorDictModule(nn.Linear(4, 2), ["obs"], ["action"])
    assert fb.Cloning(CARTPOLE, points(1), policy, lr=0.1).pretrain(30)[-1] < 0.01


def test_cloning_resumes_exactly(tmp_path):
    demos = torch.cat([points(1, 0), points(0, 1)])
    policies = [nn.Linear(4, 2) for _ in range(2)]
    first, second = (fb.Cloning(CARTPOLE, demos, policy, batch_size=8) for policy in policies)
    first.pretrain(1)
    fb.save(first, tmp_path, policies[0].state_dict())
    policies[1].load_state_dict(fb.load(second, tmp_path))
    assert first.pretrain(2) == second.pretrain(2)
    with pytest.raises(ValueError, match=r"learners \['Cloning'\], and here are \['Curiosity'\]"):
        fb.load(fb.Curiosity(CARTPOLE), tmp_path)


@samples
@pytest.mark.parametrize("version", ["current", "v0.9"])
def test_cloning_fits_a_real_experts_demonstration(version):
    path, policy = SAMPLES / "mlagents" / version / "ExpertBasic.demo", nn.Linear(20, 3)
    env = spaces.Box(0, 1, (20,)), spaces.Discrete(3)
    losses = fb.Cloning(env, fb.read_demo(path), policy, lr=0.05, seed=0).pretrain(200)
    rows = fb.fill(fb.read_demo(path))[:]
    counts = torch.zeros(20, 3).index_put_((rows["obs"].argmax(1), rows["action"]), torch.tensor(1.0), accumulate=True)
    assert (policy(rows["obs"]).argmax(1) == rows["action"]).sum() == counts.amax(1).sum()  # No rule does better.
    assert losses[-1] < losses[0] / 2
