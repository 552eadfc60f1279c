from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

import fastrl_buffers as fb
from tests.support.envs import FORMS, NESTED, Counting, Echo

SPACES = [
    (spaces.Box(-1, 1, (2, 3), np.float64), {(): ((2, 3), torch.float32)}),
    (spaces.Box(0, 255, (2,), np.uint8), {(): ((2,), torch.uint8)}),
    (spaces.Box(0, 1, ()), {(): ((), torch.float32)}),
    (spaces.Discrete(3, start=-1), {(): ((), torch.int64)}),
    (spaces.MultiDiscrete([[2, 3], [4, 5]]), {(): ((2, 2), torch.int64)}),
    (spaces.MultiBinary([2, 2]), {(): ((2, 2), torch.int8)}),
    (NESTED, {("a", "b"): ((2,), torch.float32), ("t", "0"): ((), torch.int64), ("t", "1"): ((2,), torch.int8)}),
]


@pytest.mark.filterwarnings("ignore:.*Casting input x to numpy array")
@pytest.mark.parametrize("form", ["list", "sync-NEXT_STEP", "sync-SAME_STEP", "sync-DISABLED", "async-SAME_STEP"])
@pytest.mark.parametrize(("space", "leaves"), SPACES, ids=lambda value: type(value).__name__)
def test_observations_and_actions_of_every_space_keep_their_shapes_and_dtypes(form, space, leaves):
    with fb.GymStepper(FORMS[form]([partial(Echo, space)] * 5), seed=0, max_steps=20) as stepper:
        items = list(stepper)
    assert len(items) == 4
    for item in items:
        for route, (shape, dtype) in leaves.items():
            obs, action, next_obs = (item[name, *route] for name in ("obs", "action", "next_obs"))
            assert {(leaf.shape, leaf.dtype) for leaf in (obs, action, next_obs)} == {((5, *shape), dtype)}
            assert torch.equal(next_obs, action)


@pytest.mark.parametrize("wrap", [lambda obs: obs, lambda obs: {"action": obs}, lambda obs: obs.to_dict()])
def test_a_policy_takes_and_gives_nested_values(wrap):
    item = next(fb.GymStepper(partial(Echo, NESTED), wrap, num_envs=2))
    assert (item["obs"] == item["next_obs"]).all()
    assert (item["obs"] == item["action"]).all()


def test_random_actions_cover_the_space():
    space = spaces.MultiDiscrete([2, 3], start=[5, -1])
    actions = next(fb.GymStepper(partial(Echo, space), num_envs=100, seed=0))["action"]
    assert actions.unique(dim=0).tolist() == [[a, b] for a in (5, 6) for b in (-1, 0, 1)]


@pytest.mark.parametrize("float_dtype", [None, torch.float16, torch.bfloat16, torch.float32])
def test_float_dtype_applies_to_all_floats_but_the_reward(float_dtype):
    env = Echo(spaces.Box(0, 1, (2,), np.float64))
    item = next(fb.GymStepper(env, float_dtype=float_dtype, info={"x": 0.0}))
    assert {item[key].dtype for key in ("obs", "action", "next_obs", ("info", "x"))} == {float_dtype or torch.float64}
    assert item["reward"].dtype is torch.float32


@pytest.mark.parametrize("odd", [spaces.OneOf([spaces.Discrete(2)]), spaces.Sequence(spaces.Text(4)), spaces.Space()])
def test_a_space_of_no_fixed_shape_names_its_key_and_a_wrapper(odd):
    with pytest.raises(TypeError, match=r"\('obs', 'odd'\) is a .*FilterObservation"):
        fb.GymStepper(Echo(spaces.Dict(fine=spaces.Discrete(2), odd=odd)))


@pytest.mark.parametrize(
    ("obs", "space", "message"),
    [
        (np.zeros(3), spaces.Box(0, 1, (2,)), r"'obs' has shape \[1, 3\]"),
        (np.array([0.5]), spaces.Box(0, 255, (1,), np.uint8), "'obs' holds the float64 value 0.5"),
        ({"a": {"b": [1, 2]}}, NESTED, r"\('obs', 't', '0'\) is missing"),
    ],
)
def test_an_observation_that_is_not_of_its_space_is_named(obs, space, message):
    with pytest.raises((TypeError, ValueError), match=message):
        next(fb.GymStepper(TransformObservation(Counting(), lambda _: obs, space)))
