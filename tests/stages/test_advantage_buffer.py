import math
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictModuleBase

import fastrl_buffers as fb
from tests.support import reference
from tests.support.streams import column, episode, fractions, ragged, sizes, streams, to_item, to_items, to_rows


def identity(obs):
    return obs


def worked_table(flag):
    """Rewards [1,2,3], V(obs) [2,4,20] and V(next_obs) [4,8,10] for a critic that returns obs."""
    rows = episode([1, 2], flag) + episode([3], number=1)
    for row, obs, next_obs in zip(rows, (2.0, 4.0, 20.0), (4.0, 8.0, 10.0), strict=True):
        row.update(obs=obs, next_obs=next_obs)
    return rows


def rollout(rows, critic=identity, **options):
    (item,) = fb.AdvantageBuffer(to_items(rows), critic, **{"gamma": 0.5, "lam": 0.5} | options)
    return item


def test_truncation_bootstraps_from_the_final_obs_and_cuts_the_trace():
    item = rollout(worked_table("truncated"))
    assert item["advantage"].tolist() == [1.5, 2, -12]
    assert item["value_target"].tolist() == [3.5, 6, 8]
    assert item["value"].tolist() == [2, 4, 20]


def test_termination_does_not_bootstrap():
    assert rollout(worked_table("terminated"))["advantage"].tolist() == [0.5, -2, -12]
    assert rollout(episode([1, 1], "terminated", first_obs=1.0))["advantage"].tolist() == [0.75, -1]


def test_the_value_of_a_terminal_obs_is_not_read():
    item = rollout(worked_table("terminated"), lambda obs: obs.masked_fill(obs == 8, torch.nan))
    assert item["advantage"].tolist() == [0.5, -2, -12]


@given(st.lists(st.lists(st.integers(-5, 5), min_size=1, max_size=9), min_size=1, max_size=4), st.integers(1, 6))
def test_with_lam_1_the_target_is_the_discounted_return(episodes, n):
    rows = [row for i, rewards in enumerate(episodes) for row in episode(rewards, "terminated", number=i)]
    (item,) = fb.AdvantageBuffer(fb.StepMerger(to_items(rows), n, gamma=0.9), torch.sin, lam=1)
    tails = [rewards[t:] for rewards in episodes for t in range(len(rewards))]
    returns = [sum(0.9**i * reward for i, reward in enumerate(tail)) for tail in tails]
    assert item["value_target"].tolist() == pytest.approx(returns, abs=1e-4)


def check_against_reference(rollouts, rows, gamma, lam):
    assert column(rollouts, "action") == [row["action"] for row in rows]
    for item in rollouts:
        own, rows = rows[: len(item)], rows[len(item) :]
        expected = [reference.advantage(own, i, math.sin, gamma, lam) for i in range(len(own))]
        assert item["advantage"].tolist() == pytest.approx(expected, abs=1e-4)
        torch.testing.assert_close(item["value_target"], item["advantage"] + item["obs"].sin())


@given(streams(), sizes, st.integers(1, 50), fractions, fractions, st.booleans())
def test_advantages_of_single_steps_agree_with_the_reference(stream, cut, size, gamma, lam, strided):
    rows, without = stream
    items = to_items(rows, cut, without=without, strided=strided)
    rollouts = list(fb.AdvantageBuffer(items, torch.sin, size=size, gamma=gamma, lam=lam))
    assert all(size <= len(item) < size + max(cut) for item in rollouts[:-1])
    assert set(rollouts[0].keys()) == {*items[0].keys(), "value", "advantage", "value_target"}
    check_against_reference(rollouts, rows, gamma, lam)


@given(ragged(), sizes, st.integers(1, 50), st.sampled_from([(1, 1), (3, 1), (4, 2), (3, 3)]), fractions, fractions)
def test_advantages_of_merged_rows_agree_with_the_reference(rows, cut, size, window, gamma, lam):
    merged = list(fb.StepMerger(to_items(rows, cut), window[0], stride=window[1], gamma=gamma))
    rollouts = list(fb.AdvantageBuffer(merged, torch.sin, size=size, gamma=gamma, lam=lam))
    check_against_reference(rollouts, to_rows(merged), None, lam)


def test_normalize_leaves_the_target_alone():
    item, raw = rollout(worked_table("truncated"), normalize=True), torch.tensor([1.5, 2, -12])
    torch.testing.assert_close(item["advantage"], (raw - raw.mean()) / raw.std())
    assert item["value_target"].tolist() == [3.5, 6, 8]
    assert rollout(episode([1]), normalize=True)["advantage"].tolist() == [0]


def test_for_next_values_a_module_critic_gets_each_next_key_under_its_plain_name():
    rows = [row | {"hidden": 0.0, "next_hidden": 10.0, "value": 99.0} for row in episode([0], "truncated")]
    critic = TensorDictModule(lambda obs, hidden: (obs + hidden)[:, None], ["obs", "hidden"], ["value"])
    item = rollout(rows, critic)
    assert (item["value"].tolist(), item["advantage"].tolist(), item["hidden"].tolist()) == ([0], [5.5], [0])


def test_the_critic_runs_in_chunks_without_gradients_on_copies():
    calls = []

    def critic(obs):
        calls.append((len(obs), torch.is_grad_enabled()))
        return obs.mul_(2) / 2

    item = rollout(worked_table("truncated"), critic, critic_batch_size=2)
    assert calls == [(2, False), (1, False), (2, False)]  # The three rows, and then the two bootstraps.
    assert (item["obs"].tolist(), item["advantage"].tolist()) == ([2, 4, 20], [1.5, 2, -12])


@pytest.mark.parametrize(
    "wrong",
    [torch.sum, torch.diag, lambda obs: obs[None], lambda obs: None, TensorDictModule(identity, ["obs"], ["v"])],
)
def test_a_wrong_critic_raises_an_error_that_names_it_and_loses_no_rows(wrong):
    pipe = fb.AdvantageBuffer(to_items(worked_table("truncated")), wrong, gamma=0.5, lam=0.5)
    with pytest.raises((TypeError, ValueError), match="critic"):
        next(pipe)
    pipe.critic = identity
    assert next(pipe)["advantage"].tolist() == [1.5, 2, -12]


@pytest.mark.parametrize("wrap_merger", [identity, list])
def test_a_gamma_or_stride_that_does_not_fit_merged_rows_is_refused(wrap_merger):
    items = [to_item(episode([1] * 12))]
    with pytest.raises(ValueError, match=r"gamma=0\.5 disagrees"):
        next(fb.AdvantageBuffer(wrap_merger(fb.StepMerger(items, gamma=0.9)), identity, gamma=0.5))
    with pytest.raises(ValueError, match="stride=2 does not divide n=3"):
        next(fb.AdvantageBuffer(wrap_merger(fb.StepMerger(items, 3, stride=2)), identity))


def test_later_rollouts_and_states_share_no_memory_with_a_rollout():
    pipe = fb.AdvantageBuffer(fb.GymStepper("CartPole-v1", num_envs=2, seed=0), lambda obs: obs[:, 0], size=20)
    first = next(pipe)
    kept = first.clone()
    next(pipe).zero_()
    assert (first == kept).all()


def test_a_short_last_rollout_holds_no_spare_memory():
    steps = fb.GymStepper("CartPole-v1", seed=0, max_steps=10)
    tracemalloc.start()  # It sees numpy's arrays.
    try:
        rollout = next(fb.AdvantageBuffer(steps, lambda obs: obs[:, 0], size=10**9))
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(rollout) == 10
    assert held < 1 << 28 < peak


@pytest.mark.parametrize("declared", [{}, {"in_keys": ["obs"], "out_keys": ["value"]}])
def test_a_module_with_its_own_forward_may_read_keys_that_it_does_not_declare(declared):
    def forward(self, steps):
        return steps.set("value", 10.0 * steps["step_id"])

    critic = type("Own", (TensorDictModuleBase,), declared | {"forward": forward})()
    steps = fb.GymStepper("CartPole-v1", seed=0)
    assert next(fb.AdvantageBuffer(steps, critic, size=4, gamma=1, lam=0))["advantage"].tolist() == [1] * 4


@pytest.mark.parametrize(
    ("rewards", "critic", "cause"),
    [([1, 2, math.nan], identity, "step_id 2 .* its 'reward'"), ([1, 2, 3], lambda obs: 1 / obs, "value of its 'obs'")],
)
def test_an_advantage_that_is_not_finite_raises_with_its_cause(rewards, critic, cause):
    with pytest.raises(ValueError, match=cause):
        next(fb.AdvantageBuffer(to_items(episode(rewards)), critic, size=3, gamma=0.5, lam=0))


def test_the_critic_is_asked_in_eval_mode():
    critic = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
    next(fb.AdvantageBuffer(fb.GymStepper("CartPole-v1", seed=0), critic, size=9))
    assert critic.training
    assert critic[0].num_batches_tracked == 0


def recording(seen):
    def critic(obs):
        seen.extend(obs.tolist())
        return obs.sin()

    return critic


def bootstraps(rows):
    """The `next_obs` of the rows that are not terminated, and whose run of steps stops with them."""
    last_rows = [run[-1] for run in reference.runs(rows)]
    return [row["next_obs"] for row in last_rows if not row["terminated"]]


@given(ragged(), sizes)
def test_the_critic_sees_each_row_once_and_then_the_bootstraps(rows, cut):
    seen = []
    list(fb.AdvantageBuffer(to_items(rows, cut), recording(seen)))
    assert seen[: len(rows)] == [row["obs"] for row in rows]
    assert sorted(seen[len(rows) :]) == sorted(bootstraps(rows))


@given(ragged(), sizes, fractions, st.booleans())
def test_with_reuse_values_the_critic_sees_only_the_bootstraps(rows, cut, lam, as_column):
    seen = []
    valued = [row | {"value": [math.sin(row["obs"])] if as_column else math.sin(row["obs"])} for row in rows]
    rollouts = list(fb.AdvantageBuffer(to_items(valued, cut), recording(seen), gamma=0.9, lam=lam, reuse_values=True))
    check_against_reference(rollouts, rows, 0.9, lam)
    assert sorted(seen) == sorted(bootstraps(rows))


def test_reuse_values_keeps_the_policys_values_where_the_critic_would_give_others():
    rows = [row | {"value": value} for row, value in zip(episode([1, 2]), (10.0, 20.0), strict=True)]
    item = rollout(rows, reuse_values=True)
    assert item["value"].tolist() == [10, 20]
    assert item["advantage"].tolist() == [(1 + 0.5 * 20 - 10) + 0.25 * -17, 2 + 0.5 * 2 - 20]


@pytest.mark.parametrize(
    ("extra", "message"),
    [({}, "reuse_values=True needs the key 'value'"), ({"value": [1.0, 2.0]}, "'value' must have")],
)
def test_reuse_values_names_a_missing_or_misshapen_value(extra, message):
    with pytest.raises(ValueError, match=message):
        rollout([row | extra for row in episode([1, 2, 3])], reuse_values=True)


@pytest.mark.parametrize("reuse_values", [False, True])
def test_a_next_obs_that_is_not_the_successors_obs_gets_a_value_of_its_own(reuse_values):
    rows = [row | {"value": row["obs"]} for row in episode([0, 0, 0])]
    rows[0]["next_obs"] = 50.0  # As after a stage that augments `obs` and `next_obs` apart.
    assert rollout(rows, lam=0, reuse_values=reuse_values)["advantage"].tolist() == [25, 0, -0.5]


@pytest.mark.parametrize("key", ["action", "hidden"])
def test_a_value_is_shared_only_if_all_that_a_module_reads_is_the_same(key):
    rows = [row | {"hidden": 0, "next_hidden": t} for t, row in enumerate(episode([0, 0, 0]))]
    critic = TensorDictModule(lambda obs, other: obs + 10 * other, ["obs", key], ["value"])
    item = rollout(rows, critic, lam=0)
    assert (item["advantage"] + item["value"]).tolist() == [0.5 * 1, 0.5 * 12, 0.5 * 23]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.bfloat16])
def test_one_changed_pixel_in_a_rollout_of_images_is_noticed(dtype):
    frames = torch.randint(0, 2, (41, 4, 84, 84), generator=torch.Generator().manual_seed(0)).to(dtype)
    next_frames = frames[1:].clone()
    next_frames[33, -1, -1, -1] = 100
    steps = to_item(episode([0] * 40))
    steps.update({"obs": TensorDict(image=frames[:-1]), "next_obs": TensorDict(image=next_frames)})
    calls = []

    def critic(obs):
        calls.append(len(obs))
        return obs["image"].float().sum((1, 2, 3))

    (item,) = fb.AdvantageBuffer([steps], critic, gamma=1, lam=0)
    assert calls == [40, 2]
    assert item["value_target"].tolist() == next_frames.float().sum((1, 2, 3)).tolist()
