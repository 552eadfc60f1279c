"""Groups, against a reference of plain lists."""

import copy
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support import reference
from tests.support.devices import devices
from tests.support.ragged import WORDS, assert_entries_fit, steps
from tests.support.stages import Passing
from tests.support.streams import column, episode, sizes, streams, to_item, to_items

NAMES = {  # Each turns small numbers into a key that tells them apart.
    "number": lambda numbers: torch.tensor(numbers),
    "vector": lambda numbers: torch.tensor([[0.5, number] for number in numbers], dtype=torch.bfloat16),
    "text": lambda numbers: fb.Ragged([WORDS[number] for number in numbers]),
    "tokens": lambda numbers: fb.Ragged([[0] * number for number in numbers], torch.int64),
    "parts": lambda numbers: {
        "left": fb.Ragged(["a" * number for number in numbers]),
        "right": fb.Ragged(["a" * (2 - number) for number in numbers]),
    },
}


def replies(*rewards, prompts=None):
    """Items of one episode of one row each."""
    items = [to_item(episode([0], "terminated", number=number)) for number in range(len(rewards))]
    for item, reward, prompt in zip(items, rewards, prompts or "a" * len(rewards), strict=True):
        item["reward"], item["prompt"] = torch.tensor([reward], dtype=torch.float32), fb.Ragged([prompt])
    return fb.Returns(items, gamma=1)


def advantages_of(returns, baseline, normalize):
    others = [
        returns[:place] + returns[place + 1 :] if baseline != "mean" else returns for place in range(len(returns))
    ]
    scale = (statistics.stdev(returns) or 1) if normalize else 1
    return [(own - statistics.mean(rest)) / scale for own, rest in zip(returns, others)]


@given(
    streams(),
    sizes,
    st.sampled_from(sorted(NAMES)),
    st.integers(2, 3),
    st.integers(1, 3),
    st.sampled_from(["mean", "leave_one_out"]),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_groups_agree_with_the_reference(stream, cut, name, size, batch_size, baseline, normalize, drop_equal, short):
    rows, without = stream
    if short:  # Episodes of one row fill many groups.
        rows = [row | {"terminated": True, "step_id": 0, "episode_id": row["action"]} for row in rows]
        rows = [row | {"reward": row["reward"] % 2} for row in rows]

    def build():
        named = Passing(to_items(rows, cut, without=without)).map(
            lambda item: {"task": {"name": NAMES[name]((item["action"] % 3).tolist()), "other": item["action"]}}
        )
        options = {"baseline": baseline, "normalize": normalize, "drop_equal": drop_equal, "batch_size": batch_size}
        return fb.Groups(fb.Returns(named, 0.5), size, ("task", "name"), **options)

    whole = [run for run in reference.runs(rows) if run[0]["step_id"] == 0 and reference.flagged(run[-1])]
    waiting, expected, equal = {}, [], 0
    for run in sorted(whole, key=lambda run: run[-1]["action"]):
        waiting.setdefault(run[0]["action"] % 3, []).append(run)
        if len(waiting[run[0]["action"] % 3]) == size:
            group = waiting.pop(run[0]["action"] % 3)
            returns = [sum(row["reward"] for row in member) for member in group]
            equal += len(set(returns)) == 1
            if len(set(returns)) > 1 or not drop_equal:
                pairs = zip(group, advantages_of(returns, baseline, normalize))
                expected.append([(row["action"], advantage) for member, advantage in pairs for row in member])

    pipe = build()
    for start in range(0, len(expected), batch_size):
        state, pipe = pipe.state_dict(), build()
        pipe.reset(state)
        actions, advantages = zip(*(row for group in expected[start : start + batch_size] for row in group))
        item = next(pipe)
        assert item["action"].tolist() == list(actions)
        torch.testing.assert_close(item["advantage"], torch.tensor(advantages, dtype=torch.float32))
    assert not list(pipe)
    assert not list(pipe)
    assert (pipe.equal_groups, pipe.incomplete_groups) == (equal, len(waiting))


@pytest.mark.parametrize("baseline", ["mean", "leave_one_out"])
@pytest.mark.parametrize("rewards", [[0] * 3, [0.1] * 3, [3e38] * 3, [1, 1, 1 + 2**-23]])
def test_returns_that_are_equal_but_for_rounding_have_the_advantage_0(rewards, baseline):
    pipe = fb.Groups(replies(*rewards), 3, "prompt", baseline=baseline, normalize=True)
    assert column(pipe, "advantage") == [0, 0, 0]
    assert pipe.equal_groups == 1


def test_each_signal_has_its_advantage_and_a_group_is_equal_only_in_all():
    pipe = fb.Groups(replies([1, 5], [1, 5], [1, 2], [1, 4]), 2, "prompt", normalize=True, drop_equal=True)
    torch.testing.assert_close(next(pipe)["advantage"], torch.tensor([[0, -(0.5**0.5)], [0, 0.5**0.5]]))
    assert pipe.equal_groups == 1


def test_both_zeros_name_one_group():
    signed = replies(1, 3).map(lambda item: {"zero": (item["reward"] - 2) * 0})
    assert column(fb.Groups(signed, 2, "zero"), "advantage") == [-1, 1]


def test_a_map_may_change_the_return_and_a_filter_may_drop_rows_and_episodes():
    rows = [row for number in range(3) for row in episode([number, 1, 1], "terminated", number=number)]
    episodes = fb.Returns([to_item(rows)]).map(lambda item: {"episode_return": 10 * item["episode_return"]})
    kept = episodes.filter(lambda item: (item["episode_id"] != 1) & (item["step_id"] != 2))
    assert column(fb.Groups(kept, 2, "obs"), "advantage") == [-10, -10, 10, 10]


def test_a_reward_that_is_changed_after_returns_raises_unless_the_return_follows():
    with pytest.raises(ValueError, match=r"change rewards before fb\.Returns"):
        next(fb.Groups(replies(0, 0).map(lambda item: {"reward": item["episode_id"] + 1.0}), 2, "prompt"))
    scored = replies(0, 0).map(lambda item: dict.fromkeys(("reward", "episode_return"), item["episode_id"] + 1.0))
    assert column(fb.Groups(scored, 2, "prompt"), "advantage") == [-0.5, 0.5]


def test_an_item_may_hold_several_episodes_but_not_a_part_of_one():
    episodes = torch.cat(list(fb.Returns(steps(lanes=2, count=10))))
    assert [len(item) for item in fb.Groups([episodes], 2, "episode_id")] == [10, 10]
    with pytest.raises(ValueError, match="one piece, but that of env_id 0, episode_id 0 came in several"):
        next(fb.Groups(episodes.split(3), 2, "episode_id"))


def test_a_source_may_write_to_an_item_that_it_has_given():
    def reusing():
        item = next(replies(0)).exclude("reward")
        for number in (0, 4):
            item["episode_return"].fill_(number)
            yield item

    item = next(fb.Groups(reusing(), 2, "prompt"))
    assert (item["episode_return"].tolist(), item["advantage"].tolist()) == ([0, 4], [-2, 2])


def test_groups_that_never_fill_raise_and_lose_nothing():
    pipe = fb.Groups(replies(1, 2, 3, 5, prompts="abca"), 2, "prompt", max_rows=2)
    for each in (pipe, pipe, copy.deepcopy(pipe)):
        with pytest.raises(RuntimeError, match=r"3 rows wait in 3 groups .* each 'prompt'.* or raise max_rows"):
            next(each)
    pipe.max_rows = 3
    assert column(pipe, "advantage") == [-2, 2]
    assert pipe.incomplete_groups == 2


def test_a_long_run_of_dropped_groups_warns():
    flags = {"terminated": torch.ones(2000).bool(), "truncated": torch.zeros(2000).bool()}
    with pytest.warns(UserWarning, match="dropped the last 1,000 groups"):
        assert not list(fb.Groups([flags | {"episode_return": torch.ones(2000)}], 2, "truncated", drop_equal=True))


def test_a_return_that_is_not_finite_raises_and_spares_its_group():
    pipe = fb.Groups(replies(1, torch.nan, 3), 2, "prompt")
    with pytest.raises(ValueError, match="'episode_return' is not finite at env_id 0, episode_id 1"):
        next(pipe)
    assert column(pipe, "advantage") == [-1, 1]


@devices
def test_ragged_rows_stay_on_their_device_and_resume_from_a_file(device, tmp_path):
    def build():
        items = [item.to(device) for item in steps(lanes=3, count=20)]
        return fb.Groups(fb.Returns(items), 2, ("obs", "task"), normalize=True)

    pipe, resumed = build(), build()
    next(pipe)
    fb.save(pipe, tmp_path)
    fb.load(resumed, tmp_path)
    rest = list(pipe)
    assert rest
    for item, again in zip(rest, resumed, strict=True):
        assert item["advantage"].device == again["obs", "units"].flat()[0].device == item["reward"].device
        assert item["reward"].device.type == torch.device(device).type
        assert item["obs", "number"].tolist() == again["obs", "number"].tolist()
        assert item["obs", "task"][0].item() == item["obs", "task"][5].item()
        assert_entries_fit(again)


def test_a_checkpoint_of_other_groups_is_refused(tmp_path):
    fb.save(fb.Groups(replies(1), 2, ("obs", "a")), tmp_path)
    fb.load(fb.Groups(replies(1), 2, ("obs", "a"), max_rows=5), tmp_path)
    with pytest.raises(ValueError, match="size was 2, and is 3"):
        fb.load(fb.Groups(replies(1), 3, ("obs", "a")), tmp_path)


def test_settings_take_effect_from_the_next_item_or_are_fixed():
    pipe = fb.Groups(replies(0, 4, 1, 1, 0, 2, 0, 8), 2, "prompt")
    assert next(pipe)["advantage"].tolist() == [-2, 2]
    pipe.normalize, pipe.drop_equal, pipe.batch_size = True, True, 2
    assert next(pipe)["advantage"].tolist() == pytest.approx([-(0.5**0.5), 0.5**0.5] * 2)
    assert repr(pipe).endswith("Groups(size=2, key='prompt', equal_groups=1, incomplete_groups=0)")
    for name, value in {"size": 3, "key": "obs", "baseline": "leave_one_out"}.items():
        with pytest.raises(AttributeError, match=f"{name} is fixed"):
            setattr(pipe, name, value)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (lambda: replies(1), {"size": 1}, "size must be at least 2"),
        (lambda: replies(1), {"key": ["obs"]}, "key must be one key"),
        (lambda: replies(1), {"baseline": "median"}, "baseline must be one of"),
        (lambda: replies(1), {"key": "task"}, r"key is 'task', but the episodes have only .*'prompt'"),
        (lambda: fb.GymStepper("CartPole-v1"), {}, "put fb.Returns before it"),
        (lambda: fb.Groups(replies(1), 2, "obs"), {}, "overwrite the 'advantage' of the Groups"),
        (lambda: replies(1).map(lambda item: {"advantage": item["reward"]}), {}, "reserves the key 'advantage'"),
        (
            lambda: fb.Returns(steps()).map(lambda item: {"episode_return": item["return_to_go"]}),
            {},
            "'episode_return' varies within",
        ),
    ],
)
def test_what_it_would_get_wrong_is_named(source, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        next(fb.Groups(source(), **{"size": 2, "key": "obs"} | options))


def test_rewards_that_cancel_leave_no_advantage():
    items = [to_item(episode([0] * length, "terminated", number=number)) for number, length in enumerate((11, 1))]
    for item, rewards in zip(items, ([-0.1] * 10 + [1.0], [0.0]), strict=True):
        item["reward"], item["prompt"] = torch.tensor(rewards), torch.zeros(len(rewards))
    groups = fb.Groups(fb.Returns(items, gamma=1), 2, "prompt", normalize=True)
    rows = next(groups)
    assert rows["episode_return"][0] != 0
    assert (groups.equal_groups, rows["advantage"].abs().max()) == (1, 0)
