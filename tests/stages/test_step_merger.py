import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

import fastrl_buffers as fb
from tests.support import reference
from tests.support.streams import by_lane, column, episode, fractions, sizes, streams, to_item, to_items, to_rows


def through_windows(window, gamma):
    """`first_last`, but as a custom merge, for which the windows are really built."""
    return fb.first_last(window, gamma)


both_paths = pytest.mark.parametrize("merge", [fb.first_last, through_windows])


def merge_rows(rows, merge=fb.first_last, cut=(1,)):
    return list(fb.StepMerger(to_items(rows, cut), 3, gamma=0.5, merge=merge))


def then_a_rich_episode(end):
    return episode([1, 2, 4, 8], end) + episode([100] * 3, number=1, first_obs=50.0)


@both_paths
def test_truncation_cuts_windows_and_keeps_the_bootstrap(merge):
    items = merge_rows(then_a_rich_episode("truncated"), merge)
    assert column(items, "reward")[:4] == [3, 6, 8, 8]
    assert column(items, "discount")[:4] == [0.125, 0.125, 0.25, 0.5]
    assert column(items, "next_obs")[:4] == [3, 4, 4, 4]
    assert column(items, "span") == [3, 3, 2, 1, 3, 2, 1]


@both_paths
def test_termination_stops_the_bootstrap(merge):
    items = merge_rows(then_a_rich_episode("terminated"), merge)
    assert column(items, "discount")[:4] == [0.125, 0, 0, 0]
    assert column(items, "terminated")[:4] == [False, True, True, True]


@both_paths
def test_rewards_are_not_summed_in_place(merge):
    item = to_item(episode([1, 2, 4], "terminated"))
    before = item.clone()
    assert column(list(fb.StepMerger([item], 3, gamma=0.5, merge=merge)), "reward") == [3, 4, 4]
    assert set(item.keys()) == set(before.keys())
    assert (item == before).all()


@both_paths
def test_each_lanes_windows_stop_at_its_own_episodes_end(merge):
    a, b = episode([1, 2], "terminated"), episode([4, 4, 4], "truncated", lane=1)
    lanes = by_lane(to_rows(merge_rows([a[0], b[0], a[1], b[1], b[2]], merge, cut=(2,))))
    assert [(row["reward"], row["discount"]) for row in lanes[0]] == [(2, 0), (2, 0)]
    assert [(row["reward"], row["discount"]) for row in lanes[1]] == [(7, 0.125), (6, 0.25), (4, 0.5)]


@both_paths
@given(streams(), sizes, st.integers(1, 5), st.integers(1, 4), fractions, st.booleans())
def test_merged_rows_agree_with_the_reference(merge, stream, cut, n, stride, gamma, strided):
    rows, without = stream
    items = to_items(rows, cut, without=without, strided=strided)
    found = by_lane(to_rows(fb.StepMerger(items, n, gamma=gamma, merge=merge, stride=stride)))
    expected = by_lane(reference.merged(rows, n, gamma, stride))
    assert found == {lane: [pytest.approx(row, abs=1e-5) for row in rows] for lane, rows in expected.items()}


@given(streams(), sizes, st.integers(1, 5), st.integers(1, 3))
def test_merged_rows_and_their_order_do_not_depend_on_the_items_sizes(stream, cut, n, stride):
    rows, without = stream
    whole, pieces = ([to_item(rows, without)], to_items(rows, cut, without=without))
    assert to_rows(fb.StepMerger(pieces, n, stride=stride)) == to_rows(fb.StepMerger(whole, n, stride=stride))


@both_paths
def test_a_quiet_lanes_window_survives_a_long_stream_of_wide_rows(merge):
    rows = episode([5], lane=9) + episode(range(300), "truncated")
    items = [item.set("pixels", item["obs"][:, None].repeat(1, 5000)) for item in to_items(rows, (1, 3, 40))]
    found = list(fb.StepMerger(items, 4, gamma=0.5, merge=merge))
    assert all((item["pixels"] == item["obs"][:, None]).all() for item in found)
    assert by_lane(to_rows(item.exclude("pixels") for item in found)) == by_lane(reference.merged(rows, 4, 0.5))


@both_paths
def test_next_keys_come_from_the_last_step_and_other_keys_from_the_first(merge):
    item = to_item(episode([1, 1, 1], "terminated"))
    for key in ("obs", "next_obs"):
        item[key] = {"a": {"b": item[key]}}
    item["hidden"], item["next_hidden"] = torch.arange(3).bfloat16(), torch.arange(1, 4).bfloat16()
    item["info", "next_level"] = torch.arange(3)
    item["final_obs_missing"] = item["terminated"]
    (rows,) = fb.StepMerger([item], 2, merge=merge)
    assert rows["final_obs_missing"].tolist() == [False, True, True]
    assert rows["obs", "a", "b"].tolist() == rows["hidden"].tolist() == rows["info", "next_level"].tolist() == [0, 1, 2]
    assert rows["next_obs", "a", "b"].tolist() == rows["next_hidden"].tolist() == [2, 3, 3]
    assert (rows["span"].dtype, rows["discount"].dtype) == (torch.int64, torch.float32)


@both_paths
def test_a_nan_reward_stays_in_its_own_windows(merge):
    rows = episode([1, 1], "truncated") + episode([float("nan")], "truncated", number=1)
    assert column(merge_rows(rows, merge, cut=(3,)), "reward")[:2] == [1.5, 1]


def test_merge_sees_padded_windows_and_gets_the_missing_keys():
    seen = []

    def largest(window, gamma):
        seen.append(window)
        return {"best": window["reward"].amax(1)}

    (rows,) = merge_rows(episode([1, 5, 2, 3], "terminated", lane=4), largest, cut=(4,))
    assert seen[0]["mask"].sum(1).tolist() == [3, 3, 2, 1]
    assert seen[0]["obs"].tolist() == [[0, 1, 2], [1, 2, 3], [2, 3, 3], [3, 3, 3]]
    assert seen[0]["reward"].tolist() == [[1, 5, 2], [5, 2, 3], [2, 3, 0], [3, 0, 0]]
    assert {key: value.tolist() for key, value in rows.items()} == {
        "best": [5, 5, 3, 3],
        "span": [3, 3, 2, 1],
        "discount": [0.125, 0, 0, 0],
        "env_id": [4] * 4,
        "episode_id": [0] * 4,
        "step_id": [0, 1, 2, 3],
    }


def test_a_merge_that_writes_into_its_window_harms_no_later_one():
    def careless(window, gamma):
        rows = fb.first_last(window, gamma)
        window["reward"].zero_()
        return rows

    assert column(merge_rows(episode([1, 2, 4, 8], "truncated"), careless), "reward") == [3, 6, 8, 8]


@pytest.mark.parametrize(
    "wrong",
    [lambda rows: None, lambda rows: rows[:1], lambda rows: rows.unsqueeze(1), lambda rows: {"x": torch.tensor(1.0)}],
)
def test_a_wrong_merge_raises_an_error_that_names_it_and_loses_no_rows(wrong):
    faults = [wrong]
    merger = fb.StepMerger(
        [to_item(episode([1, 2, 4], "terminated"))],
        gamma=0.5,
        merge=lambda window, gamma: (faults.pop() if faults else lambda rows: rows)(fb.first_last(window, gamma)),
    )
    with pytest.raises((TypeError, ValueError), match="merge must return one row for each of 3 windows"):
        next(merger)
    assert column(list(merger), "reward") == [3, 4, 4]


@given(st.integers(0, 999), st.integers(1, 4), st.sampled_from([(), (2,)]), st.booleans(), st.booleans())
def test_first_last_gives_the_same_rows_with_and_without_gradients(seed, n, signals, bootstraps, has_dead_ends):
    torch.manual_seed(seed)
    mask = (torch.rand(5, n) < 0.6).scatter(1, torch.randint(n, (5, 1)), True)
    window = TensorDict(
        obs={"a": torch.randn(5, n, 3).half()},
        next_obs={"a": torch.randn(5, n, 3).half()},
        reward=torch.randn(5, n, *signals).where(mask.view(5, n, *[1] * len(signals)), torch.nan),
        env_reward=torch.randn(5, n),
        terminated=torch.rand(5, n) < 0.3,
        final_obs_missing=torch.rand(5, n) < 0.2 * has_dead_ends,
        is_first=mask,
        mask=mask,
        batch_size=[5, n],
    )
    options = {"gamma": (0.5, 0.9) if signals else 0.5, "bootstrap_terminal": bootstraps}
    with_gradients = fb.first_last(window.clone().set("reward", window["reward"].clone().requires_grad_()), **options)
    assert with_gradients["reward"].requires_grad
    for _ in range(2):  # The second call knows the layout.
        torch.testing.assert_close(fb.first_last(window, **options).to_dict(), with_gradients.detach().to_dict())


def test_first_last_takes_padding_on_either_side():
    window = to_item(episode([1, 2, 4, 8])).expand(2, 4).clone()
    window["mask"] = torch.tensor([[False, True, True, False], [True] * 4])
    window["is_first"] = window["step_id"] == 0
    rows = fb.first_last(window, 0.5)
    assert [rows[key].tolist() for key in ("obs", "next_obs", "reward", "span")] == [[1, 0], [3, 4], [4, 4], [2, 4]]
    assert not {"mask", "is_first"} & set(rows.keys())


def test_first_last_refuses_an_input_that_is_not_a_masked_window():
    steps = to_item(episode([1, 2]))
    with pytest.raises(ValueError, match=r"\[windows, n\]"):
        fb.first_last(steps, 0.5)
    with pytest.raises(ValueError, match="'mask'"):
        fb.first_last(steps[None], 0.5)
    with pytest.raises(ValueError, match="all False"):
        fb.first_last(TensorDict({**steps[None], "mask": torch.zeros(1, 2, dtype=torch.bool)}, [1, 2]), 0.5)


def test_merging_twice_is_refused():
    with pytest.raises(ValueError, match="already merged; use one StepMerger"):
        fb.StepMerger(fb.StepMerger(to_items(episode([1] * 9))))
