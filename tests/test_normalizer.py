"""Normalizer and UpdateNormalizer, against numpy and SB3."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from tensordict import TensorDict
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import fastrl_buffers as fb
from tests.support.devices import devices
from tests.support.envs import NESTED, Echo
from tests.support.streams import episode, to_item, to_items

close = torch.testing.assert_close


@given(st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(sum), st.sampled_from([(), (3,), (2, 1)]))
def test_the_statistics_are_those_of_all_rows(counts, shape):
    norm, rows = fb.Normalizer(shape), torch.randn(sum(counts), *[4 if size == 1 else size for size in shape]) * 3 + 1e4
    for part in rows.split(counts):
        norm.update(part)
    axes = (0, 2) if shape == (2, 1) else 0
    mean, var = (torch.tensor(f(rows.double().numpy(), axes)).view(shape) for f in (np.mean, np.var))
    close((norm.mean, norm.var, norm.count.item()), (mean, var, len(rows)))
    close(norm(rows), ((rows - mean.float()) / (var + 1e-8).sqrt().float()).clamp(-10, 10))


def test_it_gives_what_sb3_gives():
    theirs, ours = VecNormalize(make_vec_env("Pendulum-v1", 4, seed=0), clip_obs=1.5), fb.Normalizer((3,), clip=1.5)
    theirs.reset()
    ours.update(theirs.get_original_obs())
    for _ in range(50):
        wanted, *_ = theirs.step(np.ones((4, 1)))
        ours.update(theirs.get_original_obs())
        close(
            ours(theirs.get_original_obs()), torch.tensor(wanted), rtol=0, atol=1e-3
        )  # Theirs has a prior of 1e-4 rows.


def test_it_begins_as_0_and_1_and_a_call_changes_nothing():
    norm = fb.Normalizer(spaces.Box(0, 255, (2,), np.uint8))
    assert norm(torch.tensor([3, 200]).byte()).tolist() == [3, 200]
    assert {name: value.tolist() for name, value in norm.state_dict().items()} == {
        "mean": [0, 0],
        "var": [1, 1],
        "count": 0,
    }


def test_a_row_still_counts_after_a_billion_and_in_an_agent_that_was_cast():
    norm = fb.Normalizer(()).float()
    norm.update(torch.tensor([999.0, 1001]))
    norm.count.fill_(10**9)
    for _ in range(10):
        norm.update(torch.tensor([2000.0]))
    assert norm.count == 10**9 + 10
    assert (norm.mean.item() - 1000, norm.var.item() - 1) == pytest.approx((1e-5, 1e-2), rel=1e-4)


@devices
def test_nested_observations_keep_their_form(device):
    norm = fb.Normalizer(NESTED).to(device)
    obs = torch.cat(list(fb.GymStepper(lambda: Echo(NESTED), max_steps=50, device=device)))["obs"]
    norm.update(obs)
    result = norm(obs.set("other", torch.full((50,), 99, device=device))).cpu()
    close(norm["a", "b"].mean.cpu(), obs["a", "b"].cpu().double().mean(0))
    close(result["a", "b"].std(0, correction=0), torch.ones(2))
    close(result["t"].to_dict(), obs["t"].cpu().to_dict())  # These are discrete.
    assert (result["other"] == 99).all()
    plain = norm({"t": (obs["t", "0"], obs["t", "1"])})
    close(plain["t"][1].cpu(), result["t", "1"])
    close(norm.inverse(norm(obs))["a", "b"], obs["a", "b"])
    twin = fb.Normalizer(NESTED)
    twin.load_state_dict(norm.state_dict())
    close(twin(obs.cpu()).to_dict(), result.to_dict())


def test_a_datasets_statistics_scale_actions_there_and_back():
    stats = {
        "action": {"mean": [1.0, 2], "std": [2.0, 4]},
        "obs": {"a.b": {"mean": np.ones((3, 1, 1)), "std": np.ones((3, 1, 1))}},
    }
    norm = fb.Normalizer.from_stats(stats["action"])
    assert norm(torch.tensor([[[3.0, 10]]])).tolist() == [[[1, 2]]]
    assert norm.inverse(torch.tensor([1.0, 2])).tolist() == [3, 10]
    batch = TensorDict({"obs": {"a.b": torch.full((5, 3, 8, 8), 4).byte()}}, [5])
    assert (fb.Normalizer.from_stats(stats)(batch)["obs", "a.b"] == 3).all()
    with pytest.raises(ValueError, match="stats needs 'mean' and 'std', but has"):
        fb.Normalizer.from_stats({"mean": [0.0]})


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_is_named_and_changes_no_leaf(value):
    norm = fb.Normalizer({"a": (), "b": ()})
    norm.update({"a": torch.tensor([1.0, 2]), "b": torch.tensor([3.0, 5])})
    before = copy.deepcopy(norm.state_dict())
    with pytest.raises(ValueError, match=r"\('obs', 'b'\) has a NaN or an infinity"):
        norm.update({"a": torch.ones(2), "b": torch.tensor([1, value])})
    close(norm.state_dict(), before, rtol=0, atol=0)
    norm.update({"a": torch.ones(2), "b": torch.tensor([1, value])}, torch.tensor([True, False]))
    assert norm["b"].mean == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fb.Normalizer(3)(torch.zeros(5, 4)), r"'obs' has the shape \[5, 4\].*end in \[3\]"),
        (lambda: fb.Normalizer({"a": 1, "b": 1}).update({"a": torch.zeros(1)}), r"lacks the keys \['b'\]"),
        (lambda: fb.Normalizer(spaces.Text(3)), "space_or_shape must be a space of numbers"),
        (lambda: fb.Normalizer(3, clip=-1), "clip must be"),
        (lambda: next(fb.UpdateNormalizer([to_item(episode([1]))], fb.Normalizer(()), "state")), "key='state'"),
    ],
)
def test_wrong_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_it_compiles_whole_and_passes_gradients():
    norm, obs = fb.Normalizer(2), torch.ones(3, 2, requires_grad=True)
    compiled = torch.compile(norm, fullgraph=True, backend="eager")
    compiled(obs)
    with torch.inference_mode():
        norm.update(torch.tensor([[0.0, 0], [4, 8]]))
    compiled(obs).sum().backward()
    close(obs.grad[0], torch.tensor([1 / 2, 1 / 4]))


def test_an_item_is_fed_when_the_next_is_asked_for_or_the_stream_ends():
    norm = fb.Normalizer(())
    pipe = fb.UpdateNormalizer(to_items(episode([1] * 6), [3, 2, 1]), norm)
    assert [(item["obs"].fill_(99), norm.count.item())[1] for item in pipe] == [0, 3, 5]
    assert (norm.count, norm.mean) == (6, 2.5)


def test_padding_is_not_fed_and_a_nan_is_named_by_the_stages_key():
    norm = fb.Normalizer(())
    list(fb.UpdateNormalizer(fb.Unroller(to_items(episode([1] * 6)), 4), norm, "next_obs"))
    assert (norm.count, norm.mean) == (6, 3.5)
    pipe = fb.UpdateNormalizer(to_items(episode([np.nan, 10.5])), norm, "reward")
    with pytest.raises(ValueError, match="'reward' has a NaN"):
        list(pipe)
    assert (len(list(pipe)), norm.count, norm.mean) == (1, 7, 4.5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_agent_of_16_bits_keeps_exact_statistics(dtype):
    agent, rows = torch.nn.Sequential(fb.Normalizer((2,)), torch.nn.Linear(2, 1)), 1000 + torch.randn(99, 2)
    agent[0].update(rows)
    wanted = agent[0](rows).to(dtype)
    agent.to(dtype)
    close(agent[0].mean, rows.double().mean(0))
    close(agent[0](rows), wanted)
    assert agent(rows).dtype is dtype


def test_a_discrete_leaf_that_a_saved_model_has_standardised_stays_so():
    norm = fb.Normalizer(spaces.Discrete(9))
    norm.load_state_dict({"mean": torch.tensor(4.0), "var": torch.tensor(4.0), "count": torch.tensor(10)})
    assert norm(torch.tensor([8])).tolist() == [2]


@given(st.integers(0, 99), st.sampled_from([(), (3,), (2, 3)]), st.sampled_from([None, 1.0]))
def test_a_call_gives_the_same_bits_with_and_without_gradients(seed, shape, clip):
    torch.manual_seed(seed)
    norm, obs = fb.Normalizer(shape, clip), 5 * torch.randn(4, 2, *shape)
    obs.view(-1)[:2] = torch.tensor([torch.nan, torch.inf])
    for _ in range(2):
        close(norm(obs), norm(obs.clone().requires_grad_()).detach(), rtol=0, atol=0, equal_nan=True)
        norm.update(torch.randn(7, *shape))


@pytest.mark.filterwarnings("ignore")
def test_whatever_records_or_transforms_a_call_sees_it():
    norm, (obs, other) = fb.Normalizer((3,)), torch.randn(2, 4, 3)
    norm.update(3 * torch.randn(9, 3))
    wanted = norm(other)
    for recorded in (torch.jit.trace(norm, obs), make_fx(norm)(obs), torch.export.export(norm, (obs,)).module()):
        close(recorded(other), wanted)
    close(torch.vmap(norm)(other), wanted)
    with torch.inference_mode():
        close(norm(other.clone()), wanted)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(norm(forward_ad.make_dual(obs, torch.ones(4, 3)))).tangent
    close(tangent[0], (1 / norm.var.sqrt()).float())
