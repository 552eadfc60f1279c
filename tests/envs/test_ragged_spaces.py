"""Text, Sequence and Graph spaces in every stepper, against a plain loop over the same env."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from pettingzoo import ParallelEnv
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import fastrl_buffers as fb

from ..support.devices import DEVICE
from ..support.ragged import plain

WORDS = ["", "open it", "打开 🚪", "nul\0", "x" * 20_000]


class Story(gym.Env):
    """Each leaf follows from `number`, which counts on from a random start. It reuses the memory of its arrays."""

    observation_space = spaces.Dict(
        number=spaces.Box(0, 1e9, (), np.int64),
        text=spaces.Text(20_000, min_length=0),
        units=spaces.Sequence(spaces.Box(-np.inf, np.inf, (2,), np.float64), stack=True),
        cards=spaces.Sequence(spaces.Dict(rank=spaces.Discrete(9))),
        map=spaces.Graph(spaces.Box(0, 1e9, (1,)), spaces.Discrete(9)),
    )
    action_space = spaces.Dict(
        say=spaces.Text(5, min_length=0), play=spaces.Sequence(spaces.Discrete(4)), push=spaces.Discrete(2)
    )

    def __init__(self):
        self.memory = np.zeros((3, 2))

    def observe(self):
        number, size = self.number, self.number % 3
        self.memory[:] = number
        links = (np.full(size, 7), np.zeros((size, 2), np.int32)) if size else (None, None)
        return {
            "number": np.array(number),
            "text": WORDS[number % 5],
            "units": self.memory[:size],
            "cards": tuple({"rank": rank} for rank in range(number % 4)),
            "map": spaces.GraphInstance(np.full((1 + size, 1), number, np.float32), *links),
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = int(self.np_random.integers(1000))
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.number += 1
        info = {"heard": f"{action['say']}{[int(card) for card in action['play']]}"} if self.number % 2 else {}
        return self.observe(), float(len(action["say"])), self.number % 7 == 0, False, info


def assert_obs_fits(obs):
    numbers = obs["number"].reshape(-1).tolist()
    assert plain(obs["text"]) == [WORDS[number % 5] for number in numbers]
    assert plain(obs["units"]) == [[[number] * 2] * (number % 3) for number in numbers]
    assert plain(obs["cards", "rank"]) == [[*range(number % 4)] for number in numbers]
    assert plain(obs["map", "nodes"]) == [[[number]] * (1 + number % 3) for number in numbers]
    assert plain(obs["map", "edges"]) == [[7] * (number % 3) for number in numbers]
    assert fb.graph(obs["map"]).edge_index.shape == (2, sum(number % 3 for number in numbers))
    assert obs["units"].dtype is torch.float32


def assert_rows_fit(rows):
    assert_obs_fits(rows["obs"])
    assert_obs_fits(rows["next_obs"])
    assert (rows["next_obs", "number"] == rows["obs", "number"] + 1).all()
    said, played = plain(rows["action", "say"]), plain(rows["action", "play"])
    assert rows["reward"].reshape(-1).tolist() == [*map(len, said)]
    was_heard = (rows["next_obs", "number"] % 2).reshape(-1).tolist()
    heard = [f"{say}{play}" if is_heard else "nothing" for say, play, is_heard in zip(said, played, was_heard)]
    assert plain(rows["info", "heard"]) == heard


def policy(obs):
    assert_obs_fits(obs)
    numbers, shape = obs["number"].reshape(-1).tolist(), obs["number"].shape
    obs["units"].flat()[0].zero_()  # It is the policy's own copy.
    action = {
        "say": np.array(["ab"[: number % 3] for number in numbers]).reshape(shape).tolist(),
        "play": fb.Ragged([[1, 3][: number % 3] for number in numbers], torch.int64).reshape(shape),
        "push": torch.zeros(shape, dtype=torch.int64),
    }
    return {"action": action, "thought": fb.Ragged([[0.5] * (number % 4) for number in numbers]).reshape(shape)}


class Players(ParallelEnv):
    metadata, possible_agents = {}, ["first", "second"]

    def __init__(self):
        self.stories = {name: Story() for name in self.possible_agents}

    def observation_space(self, agent):
        return Story.observation_space

    def action_space(self, agent):
        return Story.action_space

    def reset(self, seed=None, options=None):
        self.agents = [*self.possible_agents]
        obs = {name: self.stories[name].reset(seed=seed and seed + i)[0] for i, name in enumerate(self.agents)}
        return obs, {name: {} for name in self.agents}

    def step(self, actions):
        results = {name: self.stories[name].step(actions[name]) for name in self.agents}
        self.agents = [name for name in self.agents if not results[name][2]]
        return [{name: result[part] for name, result in results.items()} for part in range(5)]


def vector(mode):
    return lambda *arguments, **options: fb.GymStepper(
        SyncVectorEnv([Story] * 3, autoreset_mode=mode), *arguments, **options
    )


STEPPERS = {
    "one env": lambda *arguments, **options: fb.GymStepper(Story, *arguments, **options),
    "envs": lambda *arguments, **options: fb.GymStepper(Story, *arguments, num_envs=3, **options),
    "together": lambda *arguments, **options: fb.GymStepper(Story, *arguments, num_envs=3, sync_reset=True, **options),
    "next step": vector(AutoresetMode.NEXT_STEP),
    "same step": vector(AutoresetMode.SAME_STEP),
    "workers": lambda *arguments, **options: fb.AsyncStepper(Story, *arguments, num_envs=4, num_workers=2, **options),
    "workers with options": lambda *arguments, **options: fb.AsyncStepper(
        Story, *arguments, num_envs=4, num_workers=2, min_ready=2, reset_options=lambda *ids: {}, **options
    ),
    "agents": lambda *arguments, **options: fb.MultiAgentStepper(Players, *arguments, **options),
}
OPTIONS = {"seed": 1, "info": {"heard": "nothing"}}


@pytest.mark.parametrize("acting", [None, policy], ids=["random", "policy"])
@pytest.mark.parametrize("stepper", STEPPERS)
def test_each_stepper_records_what_its_envs_gave_and_were_given(stepper, acting):
    with STEPPERS[stepper](acting, max_steps=60, **OPTIONS) as steps:
        rows = torch.cat(list(steps))
    assert_rows_fit(rows)
    assert rows["terminated"].sum() > 3
    if acting:
        assert rows["thought"].lengths().tolist() == (rows["obs", "number"] % 4).tolist()


@pytest.mark.parametrize("stepper", ["envs", "next step", "same step", "agents"])
def test_a_replay_resumes_exactly(stepper, tmp_path):
    options = OPTIONS | {"resume": "replay", "previous": True, "obs_history": 2, "max_steps": 70}
    with STEPPERS[stepper](**options) as steps, STEPPERS[stepper](**options) as resumed:
        for _ in range(11):
            next(steps)
        fb.save(steps, tmp_path)
        fb.load(resumed, tmp_path)
        rest, resumed_rest = torch.cat(list(steps)), torch.cat(list(resumed))
    assert all(torch.equal(leaf, resumed_rest[key]) for key, leaf in rest.items(True, True))


def test_a_module_is_given_the_history_and_the_previous_action():
    def act(obs, said_before):
        assert obs.shape[0] == len(said_before)
        assert obs["text"].shape == (len(obs), 2)
        assert_obs_fits(obs)
        return TensorDict(policy(obs.apply(lambda leaf: leaf[:, -1]))["action"], [len(obs)])

    module = TensorDictModule(act, ["obs", ("prev_action", "say")], ["action"])
    rows = torch.cat(list(fb.GymStepper(Story, module, previous=True, obs_history=2, max_steps=30, **OPTIONS)))
    assert_rows_fit(rows)
    said = ["", *rows["action", "say"].tolist()]
    assert rows["prev_action", "say"].tolist() == ["" if first else say for first, say in zip(rows["is_first"], said)]


def test_joint_rows_have_an_entry_for_each_agent():
    item = next(fb.MultiAgentStepper(Players, policy, joint=True, **OPTIONS))
    assert item["obs", "text"].shape == (1, 2)
    assert_rows_fit(item)


def test_a_recorder_and_a_buffer_take_a_users_own_loop():
    env, buffer = Story(), fb.ReplayBuffer(50, unit=fb.NStep(1))
    recorder = fb.Recorder(env, info=OPTIONS["info"])
    recorder.reset(env.reset(seed=0)[0])
    for _ in range(20):
        action = env.action_space.sample()
        result = env.step(action)
        buffer.add(recorder.step(action, *result, extras={"note": "mine"}))
        if result[2]:
            recorder.reset(env.reset()[0])
    assert_rows_fit(buffer.sample(30))
    assert buffer[:]["note"].tolist() == ["mine"] * 20


@pytest.mark.device
def test_the_policy_and_the_rows_get_them_on_a_device():
    def on_device(obs):
        assert obs["units"].flat()[0].device.type == DEVICE
        return policy(obs.cpu())

    item = next(fb.StepMerger(fb.GymStepper(Story, on_device, num_envs=2, device=DEVICE, **OPTIONS), 1))
    assert item["obs", "units"].flat()[0].device.type == DEVICE
    assert_rows_fit(item.cpu())


@pytest.mark.parametrize("space", [spaces.Text(4), Story.observation_space["map"], Story.observation_space["units"]])
def test_a_ragged_space_need_not_be_nested_and_a_policy_may_hand_back_its_obs(space):
    class Echo(gym.Env):
        observation_space = action_space = space

        def reset(self, *, seed=None, options=None):
            return space.sample(), {}

        def step(self, action):
            assert space.contains(action)
            return action, 0.0, False, False, {}

    item = next(fb.GymStepper(Echo, lambda obs: obs, num_envs=2))
    assert (item["next_obs"] == item["obs"]).all()


@pytest.mark.parametrize("make", [fb.GymStepper, fb.AsyncStepper])
def test_minigrids_mission_is_text(make):
    name = "minigrid:BabyAI-GoToObj-v0"
    with make(name, num_envs=2, seed=0) as steps:
        item = next(steps)
    expected = [gym.make(name).reset(seed=seed)[0]["mission"] for seed in item["env_id"].tolist()]
    assert item["obs", "mission"].tolist() == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"say": "ab"}, r"\('action', 'say'\) needs \[2\] entries"),
        ({"say": [1, 2]}, r"\('action', 'say'\) is text"),
        ({"play": [[0.5], []]}, r"\('action', 'play'\) holds the float64 value 0.5"),
        ({"play": torch.ones(2)}, r"\('action', 'play'\) has an entry of shape \[\]"),
    ],
)
def test_a_wrong_action_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        next(fb.GymStepper(Story, lambda obs: policy(obs)["action"] | change, num_envs=2))


def test_a_tuple_for_each_env_is_never_taken_for_the_parts():
    class Tools(gym.Env):
        observation_space = action_space = spaces.Tuple([spaces.Text(9)] * 2)

        def reset(self, *, seed=None, options=None):
            return ("a", "b"), {}

        def step(self, action):
            return action, 0.0, False, False, {}

    calls = [("tool0", "arg0"), ("tool1", "arg1")]
    with pytest.raises(ValueError, match=r"give tuple\(zip\(\*tuples\)\)"):
        next(fb.GymStepper(Tools, lambda obs: calls, num_envs=2))
    item = next(fb.GymStepper(Tools, lambda obs: tuple(zip(*calls)), num_envs=2))
    assert item["next_obs", "0"].tolist() == ["tool0", "tool1"]
