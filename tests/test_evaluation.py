"""evaluate."""

from functools import partial

import pytest
import torch

import fastrl_buffers as fb
from tests.support.devices import devices
from tests.support.envs import FORMS, Counting, CountingTensors, Party

FACTORIES = [partial(Counting, 1, "terminated"), partial(Counting, 9, rewards=[2])]


@pytest.mark.parametrize("form", ["list", "sync-NEXT_STEP", "sync-SAME_STEP", "sync-DISABLED"])
def test_short_episodes_are_not_favoured(form):
    result = fb.evaluate(FORMS[form](FACTORIES), lambda obs: [0, 0], episodes=5, first_env_id=3)
    wanted = {"return": [1.0] * 3 + [18.0] * 2, "length": [1] * 3 + [9] * 2, "terminated": [True] * 3 + [False] * 2}
    torch.testing.assert_close(result.to_dict(), {key: torch.tensor(column) for key, column in wanted.items()})


@devices
def test_a_tensor_env_and_fewer_episodes_than_lanes(device):
    assert fb.evaluate(CountingTensors(device), episodes=2)["length"].tolist() == [2, 1]


def test_a_stepper_is_reset_and_keeps_its_policy():
    with fb.AsyncStepper(FACTORIES) as workers:
        next(workers)
        for _ in range(2):
            assert fb.evaluate(workers, lambda obs: obs[:, 0] * 0, 4)["length"].tolist() == [1, 1, 9, 9]
        assert workers.policy is None
    assert fb.evaluate(fb.MultiAgentStepper(Party), episodes=4)["return"].tolist() == [2, 2, 6, 6]
    assert fb.evaluate(fb.MultiAgentStepper(Party, joint=True), episodes=1)["return"].tolist() == [[2, 6]]


def test_it_closes_just_the_envs_that_it_made_and_a_seed_repeats_it():
    mine, made = Counting(), Counting()
    fb.evaluate(mine), fb.evaluate(lambda: made)
    assert (mine.closes, made.closes) == (0, 1)
    first, again, other = (fb.evaluate("CartPole-v1", num_envs=4, seed=seed)["return"].tolist() for seed in (0, 0, 9))
    assert first == again != other


def test_max_steps_ends_a_run_whose_episodes_do_not():
    with pytest.raises(ValueError, match="max_steps=5 ended the run after 2 of 20 episodes"):
        fb.evaluate(Counting, max_steps=5)
