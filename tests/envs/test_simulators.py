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


class WithFinalObs(Simulator):
    def __init__(self, device, final_obs):
        super().__init__(device)
        self.final_obs = final_obs

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward, terminated, truncated, {"final_obs": self.final_obs(obs, info["final_obs"], self.t == 0)}


@devices
@either_way
def test_a_final_observation_that_the_reset_overwrites_is_refused(device, rows_of):
    with pytest.raises(ValueError, match="have the env return a copy"):
        rows_of(WithFinalObs(device, lambda obs, final, ended: obs[:]))


@pytest.mark.filterwarnings("error")
def test_obs_may_stand_in_for_the_final_observation_while_no_lane_ends():
    rows = stepped(WithFinalObs("cpu", lambda obs, final, ended: final if ended.any() else obs))
    assert torch.equal(rows["next_obs"], stepped(Simulator())["next_obs"])


def test_final_observations_of_only_the_ended_lanes_are_refused_by_name():
    with pytest.raises(ValueError, match=r"info\['final_obs'\] must be like obs, with a row for every lane"):
        stepped(WithFinalObs("cpu", lambda obs, final, ended: final[ended]))


def test_isaac_lab_takes_a_discrete_action_as_a_column():
    env = IsaacLab()
    env.single_action_space = gym.spaces.Discrete(3)
    rows = next(fb.GymStepper(env, lambda obs: torch.arange(8) % 3))
    assert rows["action"].tolist() == (rows["reward"] - 1).tolist() == [0, 1, 2, 0, 1, 2, 0, 1]


def test_maniskills_empty_extra_has_no_column():
    class WithExtra(Simulator):
        def __init__(self):
            super().__init__()
            self.single_observation_space = gym.spaces.Dict(
                agent=self.single_observation_space, extra=gym.spaces.Dict()
            )

        def reset(self, **options):
            return {"agent": super().reset(**options)[0], "extra": {}}, {}

        def step(self, action):
            obs, *results, info = super().step(action)
            return {"agent": obs, "extra": {}}, *results, {"final_obs": {"agent": info["final_obs"], "extra": {}}}

    rows = torch.cat(list(islice(fb.GymStepper(WithExtra(), lambda obs: policy(obs["agent"])), 12)))
    assert list(rows["obs"].keys()) == ["agent"]
    assert torch.equal(rows["next_obs", "agent"], stepped(Simulator())["next_obs"])
