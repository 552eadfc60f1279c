"""What reads the values of leaves takes text and ragged ones, or names the key that it cannot take."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minigrid.core.mission import MissionSpace
from tensordict import NonTensorStack, TensorDict
from torch.utils.data import DataLoader

import fastrl_buffers as fb
from fastrl_buffers.core.layout import rows_of
from fastrl_buffers.core.spec import unfit_spaces

from ..support.devices import DEVICE, cuda
from ..support.ragged import assert_entries_fit, plain, steps, text_of

POINT = spaces.Box(-1, 1, (2,))
MISSION = MissionSpace(lambda: "open it")


class Telling(gym.Env):
    """It tells the number of each step, and its episodes have 3, 4, 5, ... steps."""

    observation_space, action_space = spaces.Dict(point=POINT, mission=MISSION), spaces.Discrete(2)
    length = 2

    def reset(self, *, seed=None, options=None):
        self.length, self.time = self.length + 1, 0
        return {"point": np.zeros(2, np.float32), "mission": "open it"}, {}

    def step(self, action):
        self.time += 1
        obs = {"point": np.full(2, self.time, np.float32), "mission": "open it"}
        return obs, 1.0, self.time == self.length, False, {"said": f"step {self.time}\0", "time": self.time}


# Spaces


SPACES_AND_VALUES = [
    (spaces.Text(5), fb.Ragged(["a"])),
    (spaces.Box(0, 255, (), np.uint8), torch.zeros(1, dtype=torch.uint8)),
    (spaces.Sequence(spaces.Discrete(3)), fb.Ragged([[1]], torch.uint8)),
    (spaces.Sequence(POINT, stack=True), fb.Ragged([[[1.0, 2]]])),
    (POINT, torch.zeros(1, 2)),
    (spaces.Sequence(spaces.Dict(at=POINT)), {"at": fb.Ragged([[[1.0, 2]]])}),
    (spaces.Graph(POINT, None), {"nodes": fb.Ragged([[[1.0, 2]]]), "edge_links": fb.Ragged([[[0, 0]]])}),
]


def test_each_space_fits_just_its_own_kind_of_rows():
    for space, own in [*SPACES_AND_VALUES, (MISSION, SPACES_AND_VALUES[0][1])]:
        for _, value in SPACES_AND_VALUES:
            unfit = unfit_spaces(fb.Spec(observation_space=space), rows_of({"obs": value}).layout)
            assert unfit == ([] if value is own else ["observation_space"])


def test_a_map_keeps_a_space_until_it_turns_text_into_numbers():
    kept = fb.GymStepper(Telling).map(lambda item: {"x": item["reward"]})
    changed = fb.GymStepper(Telling).map(lambda item: {("obs", "mission"): item["obs", "mission"].lengths()})
    next(kept), next(changed)
    assert (kept.spec.observation_space, changed.spec.observation_space) == (Telling.observation_space, None)


# Normalizer


def test_a_normalizer_passes_on_a_spaces_text():
    norm = fb.Normalizer(Telling.observation_space)
    rows = torch.cat([*fb.UpdateNormalizer(fb.GymStepper(Telling, max_steps=3), norm)])
    result = copy.deepcopy(norm)(rows["obs"])
    torch.testing.assert_close(result["point"][:, 0], torch.tensor([-1.0, 0, 1]) * 1.5**0.5)
    assert result["mission"].tolist() == norm.inverse(result)["mission"].tolist() == ["open it"] * 3
    assert norm(Telling().reset()[0])["mission"] == "open it"
    with pytest.raises(TypeError, match="must be a space of numbers"):
        fb.Normalizer(spaces.Dict(mission=MISSION))


@pytest.mark.parametrize("space", [spaces.Sequence(spaces.Discrete(3)), spaces.Graph(spaces.Discrete(3), None)])
def test_a_normalizer_passes_on_ragged_choices(space):
    norm = fb.Normalizer(spaces.Dict(point=POINT, cards=space))
    rows = {"point": torch.ones(1, 2), "cards": object()}
    norm.update(rows)
    assert norm(rows)["cards"] is rows["cards"]


def test_a_normalizer_names_the_ragged_numbers_that_it_cannot_take():
    with pytest.raises(TypeError, match=r"\('obs', 'a', 'units'\) is ragged.*without that key"):
        fb.Normalizer({"a": spaces.Dict(point=POINT, units=spaces.Sequence(POINT))})
    with pytest.raises(TypeError, match=r"\('obs', 'nodes'\) is ragged"):
        fb.Normalizer(spaces.Graph(POINT, None))
    obs, norm = steps()[1]["obs"], fb.Normalizer({"number": (), "units": (2,)})
    for use in (norm, norm.update, norm.inverse):
        with pytest.raises(TypeError, match=r"\('obs', 'units'\) is ragged float32"):
            use(obs)
    with pytest.raises(TypeError, match="'action' is ragged int64"):
        next(fb.UpdateNormalizer(steps(), fb.Normalizer(()), "action"))
    assert norm["number"].count == 0

    without = fb.Normalizer({"number": ()})
    assert len(list(fb.UpdateNormalizer(steps(), without))) * 2 == without["number"].count
    assert plain(without(obs)["units"]) == plain(obs["units"])


# Episodes


def with_info(items):
    return [item.set("info", {"task": item["next_obs", "task"], "number": item["obs", "number"]}) for item in items]


@pytest.mark.parametrize("size", [1, 2, 24])
@pytest.mark.parametrize("device", ["cpu", pytest.param(DEVICE, marks=pytest.mark.device)])
def test_episode_stats_reports_an_episodes_last_text(size, device, tmp_path):
    def build():
        items = list(torch.cat(with_info(steps(lanes=3))).to(device).split(size))
        return fb.EpisodeStats(items, seen.append, info=["task", "number"])

    seen = []
    next(stats := build())
    fb.save(stats, tmp_path)
    fb.load(stats := build(), tmp_path)
    list(stats)
    assert [episode["task"] for episode in seen] == [text_of(episode["number"] + 1) for episode in seen]
    assert list(stats.recent_info["task"]) == [episode["task"] for episode in seen]
    assert len(seen) == 6
    assert [name for name in fb.scalars(stats) if "task" in name] == []


def test_evaluate_gives_each_episodes_last_text():
    scores = fb.evaluate(Telling, episodes=3, info={"said": "", "time": 0})
    assert scores["said"].tolist() == [f"step {length}\0" for length in scores["length"].tolist()]
    assert fb.scalars(scores)["evaluation/time"] == scores["length"].float().mean()
    assert "3 episodes" in scores._repr_html_()


# What cannot be ragged


def test_stages_name_the_key_that_cannot_be_ragged():
    items = [item.set("info", {"lives": item["action"]}) for item in steps()]
    for stage in (fb.EpisodeStats(items, info=["lives"]), fb.EpisodicLife(items)):
        with pytest.raises(TypeError, match=r"\('info', 'lives'\) is ragged"):
            next(stage)
    with pytest.raises(TypeError, match=r"\('obs', 'units'\) is ragged.*no image"):
        next(fb.RandomShift(items, [("obs", "units")], layout="CHW"))


def test_random_shift_passes_other_keys_on():
    items = [item.set("pixels", torch.rand(2, 1, 5, 5)) for item in steps()]
    assert_entries_fit(torch.cat([*fb.RandomShift(items, ["pixels"], layout="CHW")]))


def test_returns_name_a_ragged_input():
    dense, ragged, flags = torch.ones(2), fb.Ragged([[1.0], [2.0]]), torch.zeros(2, dtype=torch.bool)
    fb.gae(dense, dense, dense, flags, flags)
    for call in (
        lambda: fb.gae(dense, dense, ragged, flags, flags),
        lambda: fb.vtrace(dense, dense, ragged, flags, flags, dense),
        lambda: fb.retrace(dense, dense, ragged, flags, flags, dense),
        lambda: fb.lambda_returns(dense, ragged, dense),
    ):
        with pytest.raises(TypeError, match="'next_value' is ragged"):
            call()


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (["a"], torch.zeros(1, dtype=torch.uint8), "text in buffer 0 but torch.uint8"),
        (["a"], fb.Ragged([[1]], torch.uint8), "text in buffer 0 but ragged uint8"),
        (fb.Ragged([[1.0]]), fb.Ragged([[[1.0]]]), r"ragged float32 \[\*\] in buffer 0 but ragged float32 \[\*, 1\]"),
    ],
)
def test_a_mixer_names_the_key_whose_kinds_differ(first, second, message):
    buffers = [fb.ReplayBuffer(1), fb.ReplayBuffer(1)]
    for buffer, column in zip(buffers, (first, second)):
        buffer.add({"x": column, "y": [1]})
    with pytest.raises(ValueError, match=f"'x' is {message}"):
        fb.Mixer(buffers, [1, 1]).sample(2)
    assert len(fb.Mixer(buffers, [1, 1], keys=["y"]).sample(2)) == 2


def test_a_mixer_pads_episodes_of_entries_to_one_length():
    buffers = [fb.fill(steps(length=length), fb.ReplayBuffer(24, unit=fb.Episodes())) for length in (2, 5)]
    batch = fb.Mixer(buffers, [1, 1]).sample(4)
    assert batch["mask"].sum(1).tolist() == [2, 2, 5, 5]
    assert_entries_fit(batch)


# Loaders


@pytest.mark.parametrize("pin_memory", [False, pytest.param(True, marks=cuda)])
def test_a_dataloaders_workers_send_entries(pin_memory):
    epochs = fb.Epochs(fb.fill(steps(), fb.ReplayBuffer(24)), 5)
    options = {"num_workers": 2, "collate_fn": lambda batch: batch, "pin_memory": pin_memory, "timeout": 120}
    batches = list(DataLoader(epochs.as_datapipe(), None, **options))
    assert batches[0]["obs", "task"].is_pinned() == pin_memory
    assert sorted(torch.cat(batches)["index"].tolist()) == [*range(24)]
    assert_entries_fit(torch.cat(batches))


@cuda
def test_prefetched_entries_follow_the_consumer_to_another_stream():
    buffer = fb.fill(steps(), fb.ReplayBuffer(24, device="cuda"))
    with fb.Prefetch(fb.Epochs(buffer, 4)) as batches:
        assert_entries_fit(next(batches))
        with torch.cuda.stream(torch.cuda.Stream()):
            for batch in batches:
                assert_entries_fit(batch)


# Adapters


def test_entries_go_to_torchrl_and_back():
    rows = torch.cat(steps())
    rows["advantage"] = rows["action"].float()
    theirs = fb.to_torchrl(rows)
    assert theirs["advantage"].shape == (24,)
    assert (fb.from_torchrl(theirs) == rows).all()


def test_torchrls_strings_become_text():
    flags = torch.zeros(2, 2, 1, dtype=torch.bool)
    texts = torch.stack([NonTensorStack("a", "b"), NonTensorStack("", "打开")])
    batch = TensorDict({"task": texts, "next": {"terminated": flags, "done": flags}}, [2, 2])
    batch["kind"] = "same"
    rows = fb.from_torchrl(batch, as_steps=True)
    assert type(rows["task"]) is fb.Ragged
    assert (rows["task"].tolist(), rows["kind"].tolist()) == (["a", "b", "", "打开"], ["same"] * 4)


def test_sb3s_buffer_names_a_ragged_space():
    from fastrl_buffers import sb3

    with pytest.raises(TypeError, match=r"\('obs', 'mission'\) is text.*FilterObservation"):
        sb3.ReplayBuffer(9, Telling.observation_space, Telling.action_space)
