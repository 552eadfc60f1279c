"""Isaac Lab and ManiSkill, by stand-ins that follow their sources."""

import gc
from itertools import islice

import gymnasium as gym
import pytest
import torch

import fastrl_buffers as fb
from tests.support.devices import devices
from tests.support.simulators import IsaacLab, ManiSkill, Simulator, policy


def stepped(env, **options):
    return torch.cat(list(islice(fb.GymStepper(env, policy, **options), 12)))


def recorded(env, **options):
    recorder, items = fb.Recorder(env, **options), []
    obs, _ = env.reset()
    recorder.reset(obs)
    for _ in range(12):
        action = policy(obs)
        obs, *results = env.step(action)
        items.append(recorder.step(action, obs, *results))
    return torch.cat(items)


either_way = pytest.mark.parametrize("rows_of", [stepped, recorded])


@devices
@either_way
@pytest.mark.parametrize("compute_final_obs", [False, True])
@pytest.mark.filterwarnings("error")
def test_isaac_lab_gives_rows_and_its_log(device, rows_of, compute_final_obs):
    env = gym.wrappers.OrderEnforcing(IsaacLab(device, compute_final_obs))
    rows = rows_of(env, info={"log": {"Episode_Reward/alive": 0.0, "Episode_Termination/fell": 0}})
    assert {leaf.device.type for leaf in rows.values(True, True)} == {device}
    rows, wanted = rows.cpu(), stepped(Simulator())
    ended = wanted["terminated"] | wanted["truncated"]
    assert torch.equal(rows["final_obs_missing"], ended & (not compute_final_obs))
    torch.testing.assert_close(
        rows["next_obs", "policy"], wanted["obs"].where(rows["final_obs_missing"][:, None], wanted["next_obs"])
    )
    for key in ("reward", "terminated", "truncated", "episode_id", "step_id"):
        torch.testing.assert_close(rows[key], wanted[key])
    log = rows["info", "log"][:16]  # Lanes 0 and 7 fall in the second step.
    assert log["Episode_Termination/fell"].tolist() == [0] * 8 + [2] * 8
    assert log["Episode_Reward/alive"][8:].tolist() == pytest.approx([wanted["reward"][8:16].mean().item()] * 8)


def test_a_simulator_is_closed_only_by_its_steppers_close():
    env, closes = IsaacLab(), []
    env.close = lambda: closes.append(1)
    fb.Recorder(env)
    with fb.GymStepper(env):
        gc.collect()
        assert not closes
    assert closes == [1]


@devices
@either_way
def test_maniskills_rows_stay_on_its_device_and_have_their_final_observations(device, rows_of):
    rows = rows_of(ManiSkill(device), info={"elapsed_steps": 0})
    assert {leaf.device.type for leaf in rows.values(True, True)} == {device}
    assert torch.equal(rows["info", "elapsed_steps"], rows["step_id"] + 1)
    torch.testing.assert_close(rows.exclude("info").cpu().to_dict(), stepped(Simulator()).to_dict())
