import gymnasium as gym
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv
from torchrl.objectives.value.functional import generalized_advantage_estimate

import fastrl_buffers as fb
from fastrl_buffers.returns import _deltas, scanned_trace
from tests.support.returns import random_inputs
from tests.support.streams import fractions


def scanned_gae(*arguments):
    return scanned_trace(*_deltas(arguments[:5], *arguments[5:]))


@pytest.mark.parametrize(("flag", "expected"), [("truncated", [1.5, 2, -12]), ("terminated", [0.5, -2, -12])])
def test_gae_matches_a_worked_example(flag, expected):
    flags = {name: torch.tensor([False, name == flag, False]) for name in ("terminated", "truncated")}
    reward, value, next_value = torch.tensor([[1.0, 2, 3], [2, 4, 20], [4, 8, 10]])
    advantage, target = fb.gae(reward, value, next_value, **flags, gamma=0.5, lam=0.5)
    assert advantage.tolist() == expected
    assert target.tolist() == (advantage + value).tolist()


@given(st.integers(1, 40), st.integers(1, 20), st.integers(0, 99), fractions, fractions)
def test_gaes_kernel_and_torch_path_agree_with_torchrl(steps, lanes, seed, gamma, lam):
    reward, value, next_value, terminated, truncated = inputs = random_inputs((steps, lanes), seed)
    theirs = [x.T[..., None] for x in (value, next_value, reward, terminated | truncated, terminated)]
    expected = [x[..., 0].T for x in generalized_advantage_estimate(gamma, lam, *theirs)]
    torch.testing.assert_close(list(fb.gae(*inputs, gamma=gamma, lam=lam)), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(scanned_gae(*inputs, gamma, lam), expected[0], atol=1e-4, rtol=1e-4)


def test_advantages_of_a_real_rollout_agree_with_sb3_and_torchrl():
    """SB3's PPO gathers a rollout with both kinds of end. We step the same envs with its actions and critic."""

    def make():
        return gym.make("CartPole-v1", max_episode_steps=18)

    model = PPO("MlpPolicy", DummyVecEnv([make] * 4), n_steps=128, gamma=0.9, gae_lambda=0.8, seed=3, device="cpu")
    model.train = lambda: None
    theirs = model.learn(512).rollout_buffer
    actions = iter(theirs.actions[..., 0])
    stepper = fb.GymStepper(make, lambda obs: next(actions), num_envs=4, seed=3)
    steps = next(fb.AdvantageBuffer(stepper, model.policy.predict_values, size=512, gamma=0.9, lam=0.8)).view(128, 4)
    assert steps["terminated"].any()
    assert steps["truncated"].any()
    # SB3 bootstraps a step that has both flags only if it is not terminated, as we do.
    torch.testing.assert_close(steps["advantage"], torch.from_numpy(theirs.advantages), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(steps["value_target"], torch.from_numpy(theirs.returns), atol=1e-4, rtol=1e-4)

    next_value = model.policy.predict_values(steps["next_obs"].flatten(0, 1)).view(128, 4).detach()
    inputs = steps["reward"], steps["value"], next_value, steps["terminated"], steps["truncated"]
    torch.testing.assert_close(fb.gae(*inputs, gamma=0.9, lam=0.8)[0], steps["advantage"], atol=1e-5, rtol=1e-5)
    columns = (inputs[1], inputs[2], inputs[0], inputs[3] | inputs[4], inputs[3])
    torchrl = generalized_advantage_estimate(0.9, 0.8, *(x.T[..., None] for x in columns))[0]
    torch.testing.assert_close(torchrl[..., 0].T, steps["advantage"], atol=1e-4, rtol=1e-4)


def test_gae_takes_any_trailing_shape_and_strides():
    inputs = random_inputs((3, 2, 9))
    advantage, _ = fb.gae(*(x.permute(2, 0, 1) for x in inputs))
    torch.testing.assert_close(advantage[:, 2, 1], fb.gae(*(x[2, 1] for x in inputs))[0])
    for shape in ((0,), (0, 3), (3, 0)):
        assert fb.gae(*random_inputs(shape))[0].shape == shape


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_gae_returns_at_least_float32_without_gradients(dtype):
    reward, value, *rest = random_inputs((5,), dtype=dtype)
    advantage, target = fb.gae(reward, value.clone().requires_grad_(), *rest)
    assert advantage.dtype == target.dtype == torch.promote_types(dtype, torch.float32)
    assert not target.requires_grad
    exact, _ = fb.gae(reward.double(), value, *rest)
    torch.testing.assert_close(advantage, exact.to(advantage.dtype))


def test_a_nan_does_not_cross_an_episodes_end():
    reward, next_value = torch.tensor([[1, 1, torch.nan], [0, torch.nan, 0]])
    ends = torch.tensor([False, True, False])
    inputs = reward, torch.zeros(3), next_value, ends, torch.zeros_like(ends)
    assert fb.gae(*inputs, gamma=1, lam=1)[0][:2].tolist() == scanned_gae(*inputs, 1, 1)[:2].tolist() == [2, 1]


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (1, lambda x: x[:, None], r"value is \[4, 1\]"),
        (2, lambda x: x[:3], r"next_value is \[3\]"),
        (3, lambda x: x.float(), "terminated must be bool"),
        (0, lambda x: x.bool(), "reward must be real"),
        (0, lambda x: x[0], "reward is a scalar"),
        (4, lambda x: None, "'truncated' must be a tensor"),
        (1, lambda x: x.to("meta"), "value is .* on meta"),
    ],
)
def test_the_error_for_a_wrong_input_of_gae_names_it(position, change, message):
    inputs = list(random_inputs((4,)))
    inputs[position] = change(inputs[position])
    with pytest.raises((TypeError, ValueError), match=message):
        fb.gae(*inputs)


@pytest.mark.parametrize("lanes", [1, 40])
@pytest.mark.parametrize(("gamma", "lam", "expected"), [(0.5, 0, [2, 3]), (0, 0.5, [0, 1])])
def test_without_a_trace_a_later_nan_is_not_read(lanes, gamma, lam, expected):
    reward = torch.tensor([[1], [2], [torch.nan]]).repeat(1, lanes)
    value, never = torch.ones_like(reward), torch.zeros_like(reward, dtype=torch.bool)
    advantage, _ = fb.gae(reward, value, 4 * value, never, never, gamma=gamma, lam=lam)
    assert advantage[:2].T.tolist() == [expected] * lanes


@pytest.mark.parametrize("position", [0, 1, 2])
def test_one_float64_input_keeps_its_precision(position):
    numbers, never = list(torch.zeros(3, 1)), torch.tensor([False])
    numbers[position] = torch.tensor([1 + 2**-40], dtype=torch.float64)
    advantage, _ = fb.gae(*numbers, never, never, gamma=1)
    assert abs(advantage.item()) == 1 + 2**-40


@pytest.mark.parametrize("lanes", [1, 40])
def test_gamma_0_does_not_read_the_next_value(lanes):
    reward, never = torch.full((2, lanes), 3.0), torch.zeros(2, lanes, dtype=torch.bool)
    advantage, _ = fb.gae(reward, reward - 2, reward * torch.nan, never, never, gamma=0)
    assert (advantage == 2).all()


@pytest.mark.parametrize(
    "odd",
    [
        lambda x: x.clone().requires_grad_(),
        lambda x: x.T.contiguous().T,
        lambda x: torch.complex(x, -x).conj().imag,
        torch.nn.Parameter,
        torch.Tensor.numpy,
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_an_input_unlike_the_last_is_converted_or_refused(odd, mode):
    reward, value, *rest = random_inputs((6, 5))
    given = odd(value)
    with mode():
        expected = fb.gae(reward, value, *rest)
        torch.testing.assert_close(fb.gae(reward, given, *rest), expected)
        with pytest.raises(ValueError, match="value"):
            fb.gae(reward, value[:5], *rest)
