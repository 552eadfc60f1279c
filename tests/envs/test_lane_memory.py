"""`previous`, `obs_history`, `action_chunk`, `reset_options` and `rate`, on every kind of stepper."""

import time
from functools import partial
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from tensordict.nn import TensorDictModule

import fastrl_buffers as fb
from tests.support import reference
from tests.support.devices import DEVICES
from tests.support.envs import LENGTHS, NESTED, VECTORS, Counting, CountingTensors, Echo, Party
from tests.support.graphs import same
from tests.support.grid import assert_equal
from tests.support.streams import column, to_rows

FACTORIES = [partial(Counting, length, rewards=(1, 2, 3, 4)) for length in (5, 1, 3)]
STEPPERS = {
    "list": partial(fb.GymStepper, FACTORIES),
    "sync_reset": partial(fb.GymStepper, FACTORIES, sync_reset=True),
    "workers": partial(fb.AsyncStepper, FACTORIES, num_workers=2),
    "agents": partial(fb.MultiAgentStepper, [partial(Party, "+++x", " +++++t")] * 2),
}
for mode in AutoresetMode:
    STEPPERS[mode.name] = lambda *a, mode=mode, **k: fb.GymStepper(VECTORS[f"sync-{mode.name}"](FACTORIES), *a, **k)
    for device in DEVICES:
        STEPPERS[f"{device} tensors, {mode.name}"] = lambda *a, mode=mode, device=device, **k: fb.GymStepper(
            CountingTensors(device, mode), *a, **k
        )
steppers = pytest.mark.parametrize("stepper", STEPPERS.values(), ids=STEPPERS)


def rows_of(stepper):
    with stepper:
        return torch.cat(list(stepper)).cpu()


@steppers
def test_previous_is_the_row_before_and_0_at_a_first_step(stepper):
    def policy(step_id, *previous):
        return (step_id + 1) % 2, torch.stack([each.float() for each in previous], 1)

    module = TensorDictModule(policy, ["step_id", "prev_action", "prev_reward", "is_first"], ["action", "seen"])
    for run in reference.runs(to_rows([rows_of(stepper(module, previous=True, max_steps=40))])):
        wanted = [[0, 0, True], *([row["action"], row["reward"], False] for row in run[:-1])]
        assert [[row["prev_action"], row["prev_reward"], row["is_first"]] for row in run] == wanted
        assert [row["seen"] for row in run] == wanted


@steppers
@pytest.mark.parametrize("is_module", [False, True])
def test_a_policy_is_shown_the_history_that_offsets_samples(stepper, is_module):
    def policy(obs):
        return {"action": obs.new_zeros(len(obs)).long(), "shown": obs}

    if is_module:
        policy = TensorDictModule(policy, ["obs"], ["action", "shown"])
    rows = rows_of(stepper(policy, obs_history=3, max_steps=40))
    buffer = fb.ReplayBuffer(99, unit=fb.Offsets({"obs": [-2, -1, 0], "shown": 0}))
    buffer.add(rows)
    (batch,) = fb.Epochs(buffer, 99)
    assert len(batch) == len(rows)
    assert torch.equal(batch["shown"], batch["obs"])
    assert (batch["shown"][:, 0] != batch["shown"][:, 1]).any()


@steppers
def test_a_chunk_is_played_to_its_end_or_its_episodes_and_only_then_asked_for_again(stepper):
    asked = []

    def policy(env_id, episode_id, step_id):
        asked.extend(torch.stack([env_id, episode_id, step_id], 1).tolist())
        return (env_id[:, None] + step_id[:, None] // 2 + torch.arange(5, device=env_id.device)) % 2, step_id

    module = TensorDictModule(policy, ["env_id", "episode_id", "step_id"], ["action", "planned_at"])
    rows = rows_of(stepper(module, action_chunk=2, max_steps=40))
    assert torch.equal(rows["planned_at"], rows["step_id"] // 2 * 2)
    assert torch.equal(rows["action"], (rows["env_id"] + rows["step_id"] // 2 + rows["step_id"] % 2) % 2)
    due = [[row["env_id"], row["episode_id"], row["step_id"]] for row in to_rows([rows]) if row["step_id"] % 2 == 0]
    assert all(asked.count(ids) == 1 for ids in due)
    assert len(asked) <= len(due) + 3  # Workers may have steps under way.


def test_nested_spaces_have_a_history_a_previous_action_and_chunks():
    def policy(obs):
        assert obs["t", "1"].shape == (len(obs), 3, 2)
        return obs

    for first, second in reference.runs(
        to_rows(fb.GymStepper(partial(Echo, NESTED), policy, previous=True, obs_history=3, action_chunk=3, max_steps=6))
    ):
        assert first["action", "a", "b"] == second["action", "a", "b"] == first["obs", "a", "b"]
        assert (first["prev_action", "a", "b"], second["prev_action", "a", "b"]) == ([0, 0], first["obs", "a", "b"])


def test_joint_agents_have_a_previous_reward_each():
    rows = rows_of(fb.MultiAgentStepper(Party, joint=True, previous=True, max_steps=4))
    assert rows["prev_reward"].tolist() == [[0, 0], [1, 2], [1, 2], [0, 0]]


def test_the_previous_action_is_the_one_that_was_executed():
    rows = rows_of(
        fb.GymStepper(partial(Counting, 3), lambda obs: [0], action_from_info="t", previous=True, max_steps=3)
    )
    assert rows["prev_action"].tolist() == [0, 1, 2]


def remembering(form):
    def policy(obs, prev_action, hidden):
        total = obs.flatten(1).sum(1) + prev_action + hidden
        return ((total[:, None] * 1e3).long() >> torch.arange(3)) % 2, total.sin()

    def make():
        return gym.make("CartPole-v1", max_episode_steps=8)

    module = TensorDictModule(policy, ["obs", "prev_action", "hidden"], ["action", "next_hidden"])
    options = {"previous": True, "obs_history": 2, "action_chunk": 3, "hidden": 0.5, "resume": "replay", "seed": 0}
    options["reset_options"] = lambda env_id, episode_id: {"low": -0.1 - episode_id / 99, "high": env_id / 50}
    return fb.GymStepper([make] * 2 if form == "list" else VECTORS[form]([make] * 2), module, max_steps=40, **options)


@pytest.mark.parametrize("form", ["list", "sync-DISABLED"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_all_of_them_resume_exactly(form, tmp_path):
    wanted = list(pipe := remembering(form))
    for done in range(len(wanted)):
        list(islice(pipe := remembering(form), done))
        fb.load(resumed := remembering(form), fb.save(pipe, tmp_path / str(done)))
        same(resumed, wanted[done:])


def test_a_policy_that_fails_changes_nothing():
    def run(faults):
        def policy(obs):
            if next(faults, False):
                raise OSError
            return obs[..., 0].long() % 3

        stepper, items = fb.GymStepper(partial(Counting, 5), policy, obs_history=2, action_chunk=2, previous=True), []
        while len(items) < 9:
            try:
                items.append(next(stepper))
            except OSError:
                continue
        return items

    same(run(iter([False, True, True, False, True])), run(iter([])))


def test_rows_with_is_first_pass_through_every_stage_and_unit():
    items = list(fb.GymStepper(partial(Counting, 3), previous=True, max_steps=6))
    assert column(fb.StepMerger(items, 2), "is_first") == [True, False, False] * 2
    assert next(fb.Unroller(items, 7))["is_first"].tolist() == [[True, False, False] * 2 + [False]]
    batch = fb.fill(items, fb.ReplayBuffer(6, unit=fb.Sequences(2, burn_in=1))).sample(50)
    assert torch.equal(batch["is_first"], batch["mask"] & (batch["step_id"] == 0))
    assert torch.equal(batch["prev_action"][:, 2], batch["action"][:, 1])


def test_a_critic_is_given_the_previous_step_of_next_obs():
    critic = TensorDictModule(
        lambda action, reward, first: action + 10 * reward + 100 * first,
        ["prev_action", "prev_reward", "is_first"],
        ["value"],
    )
    steps = fb.GymStepper(partial(Counting, 2, rewards=(3, 4)), lambda obs: [2], previous=True, max_steps=2)
    (rollout,) = fb.AdvantageBuffer(steps, critic, gamma=1, lam=0)
    assert (rollout["value"].tolist(), rollout["value_target"].tolist()) == ([100, 32], [3 + 32, 4 + 42])


# reset_options


class Told(Counting):
    """Its first observation is its reset's option."""

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed)
        obs[:] = (options or {}).get("at", 0)
        return obs, info


class ToldTensors(CountingTensors):
    def reset(self, *, seed=None, options=None):
        if options:
            self.episode[options["reset_mask"]] = options["at"] // 10 - 1
        return super().reset(options=options)


class ToldParty(Party):
    def reset(self, seed=None, options=None):
        obs, info = super().reset()
        return dict.fromkeys(obs, np.float32(options["at"])), info


TOLD = [partial(Told, length) for length in LENGTHS]


@pytest.mark.parametrize(
    "stepper",
    [
        partial(fb.GymStepper, TOLD),
        lambda **options: fb.GymStepper(VECTORS["sync-DISABLED"](TOLD), **options),
        lambda **options: fb.GymStepper(VECTORS["async-DISABLED"](TOLD), **options),
        lambda **options: fb.GymStepper(ToldTensors(mode=AutoresetMode.DISABLED), **options),
        partial(fb.AsyncStepper, TOLD, num_workers=2, min_ready=2),
        partial(fb.AsyncStepper, TOLD),
        partial(fb.AsyncStepper, TOLD, sync_reset=True),
        partial(fb.MultiAgentStepper, [partial(ToldParty, "++x")] * 3),
        partial(fb.MultiAgentStepper, [ToldParty] * 3, joint=True),
    ],
)
def test_each_reset_gets_the_options_for_its_lane_and_episode(stepper):
    asked = []

    def options(env_id, episode_id):
        asked.append((env_id, episode_id))
        return {"at": 1000 * env_id + 10 * episode_id}

    rows = rows_of(stepper(reset_options=options, first_env_id=4, max_steps=40))
    firsts = rows[rows["step_id"] == 0]
    assert firsts["episode_id"].max() > 2
    assert torch.equal(
        firsts["obs"].view(len(firsts), -1)[:, 0].long(), 1000 * firsts["env_id"] + 10 * firsts["episode_id"]
    )
    assert len(set(asked)) == len(asked) >= len(firsts)


# rate


def test_rate_holds_steps_to_a_grid_and_counts_the_late_ones(monkeypatch):
    clock, costs, times = [0.0], iter([0, 0.03, 0.13, 0.03, 0.5, 0.03]), []

    def policy(obs):
        clock[0] += next(costs)
        return [0]

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: clock.__setitem__(0, clock[0] + seconds + 0.01))
    stepper = fb.GymStepper(Counting, policy, rate=10, max_steps=6)
    times = [clock[0] for _ in stepper]
    assert times == pytest.approx([0, 0.11, 0.24, 0.31, 0.81, 0.92])
    assert stepper.late_steps == 2


@pytest.mark.parametrize("name", ["list", "SAME_STEP", "cpu tensors, SAME_STEP", "agents"])
def test_steps_come_no_sooner_than_the_rate_allows(name):
    start = time.monotonic()
    assert len(list(islice(STEPPERS[name](rate=200), 11))) == 11
    assert time.monotonic() - start >= 0.05


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(STEPPERS["NEXT_STEP"], reset_options=max), "reset_options cannot reach.*DISABLED"),
        (partial(STEPPERS["workers"], rate=5), "rate needs all workers to step together; pass min_ready=2"),
        (partial(STEPPERS["list"], rate=0), "rate must be"),
        (partial(STEPPERS["list"], obs_history=0), "obs_history must be at least 1"),
        (lambda: next(STEPPERS["list"](reset_options=max)), "reset_options must return a dict or None, not int"),
        (lambda: next(STEPPERS["list"](torch.zeros_like, action_chunk=2)), r"action_chunk=2 needs \[3, H\]"),
    ],
)
def test_what_cannot_work_is_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_an_lstms_state_is_two_tensors():
    cell = torch.nn.LSTMCell(1, 3)
    outputs = ["action", ("next_hidden", "0"), ("next_hidden", "1")]
    policy = TensorDictModule(
        lambda obs, *state: (torch.zeros(1).long(), *cell(obs, state)),
        ["obs", ("hidden", "0"), ("hidden", "1")],
        outputs,
    )
    rows = rows_of(fb.GymStepper(Counting, policy, hidden=(torch.zeros(3), torch.ones(3)), max_steps=3))
    assert rows["hidden", "1"][::2].tolist() == [[1, 1, 1]] * 2
    assert_equal(rows["hidden"][1], rows["next_hidden"][0].to_dict())
