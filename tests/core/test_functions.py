"""`map`, `filter`, `pipe` and `demux`."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support import reference
from tests.support.envs import Counting
from tests.support.stages import Passing
from tests.support.streams import by_lane, column, episode, ragged, sizes, streams, to_items, to_rows


def steps(count=40, lanes=2):
    return fb.GymStepper(lambda: Counting(5), num_envs=lanes, seed=0, max_steps=count)


def in_place(item):
    item["reward"] *= 2
    return item


@pytest.mark.parametrize("after", [lambda pipe: pipe, fb.NanGuard], ids=["next", "pull"])
@pytest.mark.parametrize(
    "function",
    [
        lambda item: {"reward": item["reward"] * 2},
        lambda item: item.clone().set("reward", item["reward"] * 2),
        in_place,
        lambda item: in_place(item) is None or {},
    ],
)
def test_map_sets_keys_or_replaces_the_item_and_leaves_a_list_alone(function, after):
    rows = episode([1, 2, 3], "terminated")
    items = to_items(rows, (2, 1))
    assert to_rows(after(fb.NanGuard(items).map(function))) == [row | {"reward": 2 * row["reward"]} for row in rows]
    assert to_rows(items) == rows


def test_map_may_add_drop_and_nest_keys_and_change_the_count_of_rows():
    nested = steps().map(lambda item: {"obs": {"a": item["obs"], "b": item["step_id"]}, "one": torch.ones(len(item))})
    item = next(nested.map(lambda item: item.exclude("next_obs")[:1]).pipe(fb.NanGuard))
    assert (len(item), "next_obs" in item, set(item["obs"].keys()), item["one"].item()) == (1, False, {"a", "b"}, 1)


def test_map_takes_sequences_and_can_merge_them():
    unrolls = steps().pipe(fb.Unroller, 3).map(lambda item: {"reward": torch.ones(item.shape)})
    merged = unrolls.map(lambda item: fb.first_last(item, 0.5), kind="merged")
    assert (next(merged)["reward"].tolist(), merged.spec.kind) == ([1.75, 1.75], "merged")


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: steps().map(lambda item: None), TypeError, "map's function must return an item.*NoneType"),
        (lambda: steps().map(lambda item: {"x": torch.ones(3)}), ValueError, r"map's function.*'x' has shape \[3\]"),
        (lambda: steps().pipe(fb.Unroller, 3).map(lambda item: {"x": torch.ones(2)}), ValueError, "'x' has shape"),
        (lambda: steps().map(lambda item: next(iter([]))), RuntimeError, "raised StopIteration"),
        (lambda: steps().map(3), TypeError, "function must be callable"),
        (lambda: steps().map(dict, fsp=3), TypeError, "no field 'fsp'"),
        (lambda: steps().map(dict, order="random"), ValueError, "order must be"),
        (lambda: steps().filter(lambda item: True), ValueError, "one bool for each of 2 rows"),
        (lambda: steps().filter(lambda item: item["step_id"]), ValueError, "one bool for each of 2 rows"),
        (lambda: steps().demux(2, lambda item: item["reward"])[0], ValueError, "one integer for each"),
        (lambda: steps().demux(2, lambda item: item["env_id"] - 1)[0], ValueError, "gave -1, but the branches are 0"),
    ],
)
def test_a_mistake_in_a_function_is_named(build, error, words):
    with pytest.raises(error, match=words):
        next(build())


@given(streams(), sizes, st.sets(st.integers(0, 39)))
def test_no_window_crosses_a_row_that_filter_has_left_out(stream, cut, dropped):
    rows, without = stream
    source = Passing(to_items(rows, cut, without=without)).map(dict, order="time")
    kept = source.filter(lambda item: [action not in dropped for action in item["action"].tolist()])
    found = {row["action"]: (row["reward"], row["span"]) for row in to_rows(fb.StepMerger(kept, 3, gamma=0.5))}
    expected = reference.merged([row for row in rows if row["action"] not in dropped], 3, 0.5)
    assert found == {row["action"]: (row["reward"], row["span"]) for row in expected}


def test_filter_takes_shuffled_rows_that_have_no_ids():
    (item,) = to_items(episode(range(6)), (6,), without=("env_id", "episode_id", "step_id"))
    assert column(Passing([item[[3, 0, 5, 1]]]).filter(lambda item: item["reward"] > 0), "reward") == [3, 5, 1]


def test_pipe_gives_the_stage_its_source_and_arguments():
    merger = (source := steps()).pipe(fb.StepMerger, 2, gamma=0.5)
    assert (merger.source, merger.n, merger.gamma) == (source, 2, 0.5)


@given(ragged(), sizes, st.lists(st.integers(0, 2)))
def test_demux_gives_each_row_to_its_branch_in_whatever_order_they_are_asked(rows, cut, turns):
    branches = Passing(to_items(rows, cut)).demux(3, lambda item: item["action"] % 3)
    taken = [[], [], []]
    for number in turns:
        taken[number] += [item for item in [next(branches[number], None)] if item is not None]
    for number, branch in enumerate(branches):
        while (item := next(branch, None)) is not None:
            taken[number].append(item)
        assert to_rows(taken[number]) == [row for row in rows if row["action"] % 3 == number]


def test_what_a_branch_has_not_taken_is_in_checkpoints_and_copies(tmp_path):
    def build():
        stepper = fb.GymStepper("CartPole-v1", lambda obs: [0, 1], num_envs=2, seed=0, max_steps=40, resume="replay")
        return [fb.StepMerger(branch) for branch in stepper.demux(2, lambda item: item["env_id"] == 1)]

    graph, resumed = build(), build()
    for _ in range(7):
        next(graph[0])
    fb.load(resumed, fb.save(graph, tmp_path))
    copied = copy.deepcopy(graph)
    expected = [to_rows(pipe) for pipe in graph]
    assert len(expected[1]) == 20
    assert [to_rows(pipe) for pipe in resumed] == [to_rows(pipe) for pipe in copied] == expected


def test_a_branch_that_lags_too_far_stops_the_others_and_loses_nothing():
    first, second = steps().demux(2, lambda item: item["env_id"], max_rows=3)
    taken = [next(first) for _ in range(4)]
    with pytest.raises(RuntimeError, match="4 rows wait for branch 1 of a demux, above max_rows=3"):
        next(first)
    assert [next(second)["step_id"].item() for _ in range(4)] == [0, 1, 2, 3]
    second.close()
    assert to_rows(taken + list(first)) == by_lane(to_rows(steps()))[0]


def test_the_source_is_closed_with_the_last_branch():
    stepper = steps()
    first, second = (fb.Prefetch(branch) for branch in stepper.demux(2, lambda item: item["env_id"]))
    next(first)
    first.close()
    assert len(list(second)) == 20
    second.close()
    with pytest.raises(RuntimeError, match="closed"):
        next(stepper)


def test_each_branch_may_have_a_thread():
    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(to_rows, steps(900, 3).demux(3, lambda item: item["env_id"])))
    assert found == list(by_lane(to_rows(steps(900, 3))).values())


def test_rows_stay_if_the_function_of_a_demux_raises():
    answers = iter([[0, 1], None, [0, 1]])
    first, _ = steps().demux(2, lambda item: next(answers) or 1 / 0)
    next(first)
    with pytest.raises(ZeroDivisionError):
        next(first)
    assert next(first)["step_id"].tolist() == [1]


def test_no_function_or_stage_changes_rows_that_are_not_its_own():
    kept = fb.GymStepper("CartPole-v1", num_envs=4).filter(lambda item: item["reward"].mul_(5) > 0)
    assert next(fb.AdvantageBuffer(kept, lambda obs: obs[:, 0], size=8000))["reward"].unique().tolist() == [1]

    goal = torch.zeros(1)
    item = next(fb.GymStepper("CartPole-v1").map(lambda item: {"raw": item["reward"], "goal": goal}))
    item["reward"].add_(1), item["goal"].add_(1)
    assert (item["raw"], goal) == (1, 0)

    class InPlace(fb.Pipe):
        def next(self):
            return next(self.source).apply_(torch.Tensor.zero_)

    next(InPlace([item]))
    assert item["raw"] == 1


def test_the_state_of_a_maps_function_is_in_checkpoints(tmp_path):
    class Counter:
        count = 0

        def __call__(self, item):
            self.count += 1
            return {"count": torch.tensor([self.count])}

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    saved, loaded = (fb.GymStepper("CartPole-v1").map(Counter()) for _ in range(2))
    next(saved)
    fb.save(saved, tmp_path)
    fb.load(loaded, tmp_path)
    assert next(loaded)["count"] == 2


@pytest.mark.parametrize("change", [{"gamma": 7}, {"fps": "x"}, {"tasks": ["a"]}, {"action_space": 2}])
def test_a_map_refuses_a_bad_value_for_its_spec(change):
    with pytest.raises((TypeError, ValueError), match=next(iter(change))):
        fb.GymStepper("CartPole-v1").map(dict, **change)
