import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

import fastrl_buffers as fb
from tests.support import reference
from tests.support.stages import Passing
from tests.support.streams import column, episode, streams, to_item, to_rows


def numbered(count):
    return TensorDict({"x": torch.arange(count), "twice": {"x": 2 * torch.arange(count)}}, [count])


def test_each_epoch_gives_every_row_once_in_a_new_order():
    batches = list(fb.Minibatcher([numbered(10), numbered(3)], 4, epochs=2, seed=0))
    assert [len(batch) for batch in batches] == [4, 4, 2, 4, 4, 2, 3, 3]
    first, second = column(batches[:3], "x"), column(batches[3:6], "x")
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert all((batch["twice", "x"] == 2 * batch["x"]).all() for batch in batches)


def test_the_seed_decides_the_order_of_minibatches():
    orders = [column(fb.Minibatcher([numbered(20)], 8, seed=seed), "x") for seed in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2]


def test_writing_into_a_batch_or_the_input_leaves_later_epochs_alone():
    item = numbered(5)
    batches = fb.Minibatcher([item], 5, epochs=2)
    next(batches)["x"].zero_()
    item["x"].zero_()
    assert sorted(next(batches)["x"].tolist()) == [0, 1, 2, 3, 4]


@given(streams(), st.integers(1, 6), st.integers(1, 5), st.booleans())
def test_sequences_agree_with_the_reference(stream, length, batch_size, strided):
    rows, without = stream
    item = to_item(rows, without, strided)
    batches = list(fb.Minibatcher([item], batch_size, sequence_length=length, seed=0))
    assert all(batch.shape == (batch_size, length) for batch in batches[:-1])
    assert set(batches[0].keys()) == {*item.keys(), "mask"}
    expected = []
    for run in reference.runs(rows):
        for start in range(0, len(run), length):
            steps = run[start : start + length]
            padding = length - len(steps)
            expected.append(
                (
                    [row["action"] for row in steps + steps[-1:] * padding],
                    [row["reward"] for row in steps] + [0] * padding,
                    [True] * len(steps) + [False] * padding,
                )
            )
    assert sorted(zip(*(column(batches, key) for key in ("action", "reward", "mask")), strict=True)) == sorted(expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.bfloat16])
def test_batches_of_large_rows_from_a_rollout_equal_those_from_a_copy_and_share_no_memory(dtype):
    def batches(between):
        steps = TensorDict(
            obs=torch.arange(12)[:, None].expand(12, 5000).to(dtype),
            depth=torch.arange(12).to(dtype),
            reward=torch.ones(12),
            terminated=torch.arange(12) % 5 == 4,
            truncated=torch.zeros(12, dtype=torch.bool),
            step_id=torch.arange(12) % 5,
            batch_size=[12],
        )
        steps["next_obs"] = steps["obs"].clone()
        rollouts = fb.AdvantageBuffer(steps.split(2), lambda obs: obs[:, 0].float(), size=6)
        seen = []
        for batch in fb.Minibatcher(between(rollouts), 4, epochs=2, seed=0):
            seen.append({key: leaf.float().tolist() for key, leaf in batch.items()})
            batch.zero_()
        return seen

    assert batches(lambda pipe: pipe) == batches(Passing)


def test_a_rollout_of_depth_images_survives_a_pickle():
    depth = np.arange(8 * 4096, dtype=np.uint16).reshape(8, 4096)
    steps = {"obs": depth, "next_obs": depth, "reward": np.ones(8, np.float32), "step_id": np.arange(8)}
    steps |= dict.fromkeys(("terminated", "truncated"), np.zeros(8, np.bool_))
    pipe = fb.Minibatcher(fb.AdvantageBuffer([steps], no_value, size=8), 2, seed=0)
    next(pipe)
    assert to_rows(pickle.loads(pickle.dumps(pipe))) == to_rows(pipe)


def no_value(obs):
    return torch.zeros(len(obs))


def test_sequences_refuse_merged_rows():
    with pytest.raises(ValueError, match="already merged"):
        next(fb.Minibatcher(fb.StepMerger([to_item(episode([1] * 5))]), 2, sequence_length=2))


@pytest.mark.parametrize(
    ("keys", "leaves"), [(["x"], ["x"]), ("twice", [("twice", "x")]), ([("twice", "x"), "x"], ["x", ("twice", "x")])]
)
def test_keys_names_leaves_or_their_tops_and_changes_nothing_else(keys, leaves):
    whole, part = (fb.Minibatcher([numbered(10)], 4, epochs=2, seed=0, keys=chosen) for chosen in (None, keys))
    for full, batch in zip(whole, part, strict=True):
        assert set(batch.keys(True, True)) == set(leaves)
        assert (batch == full.select(*leaves)).all()


@pytest.mark.parametrize("keys", [["obs"], ["obs", "mask"], ["reward", "step_id"]])
def test_sequences_with_keys_are_cut_as_without_and_resume(keys):
    def batches(chosen):
        steps = to_item(episode([1] * 5, "terminated") + episode([2] * 4, number=1))
        return fb.Minibatcher([steps], 2, epochs=2, sequence_length=3, seed=0, keys=chosen)

    first, resumed = batches(keys), batches(keys)
    found = [next(first)]
    resumed.reset(first.state_dict())
    for full, batch in zip(batches(None), found + list(resumed), strict=True):
        assert set(batch.keys()) == {*keys, "mask"}
        assert (batch == full.select(*keys, "mask")).all()


def test_wrong_keys_are_named():
    with pytest.raises(ValueError, match=r"keys has 'y', but .* only \['x', \('twice', 'x'\)\]"):
        next(fb.Minibatcher([numbered(3)], 2, keys=["x", "y"]))
    with pytest.raises(TypeError, match="keys must be a list of keys"):
        fb.Minibatcher([numbered(3)], 2, keys=[])


@given(st.integers(1, 40), st.integers(1, 9), st.booleans())
def test_num_batches_gives_sizes_that_differ_by_one_at_most(count, num_batches, drop_last):
    pipe = fb.Minibatcher([numbered(count)], num_batches=num_batches, epochs=2, drop_last=drop_last)
    epochs = [[], []]
    for batch in pipe:
        epochs[pipe.epoch].append(batch)
    for batches in epochs:
        parts = max(1, min(num_batches, count // 2))
        sizes = [len(part) for part in torch.arange(count - drop_last * (count % parts)).tensor_split(parts)]
        assert [*map(len, batches)] == [size for size in sizes if size]
        assert len(set(column(batches, "x"))) == sum(sizes)


def test_a_batch_of_one_row_joins_the_one_before_unless_it_is_dropped_or_asked_for():
    pipes = (
        fb.Minibatcher([numbered(9)] * 2, 4),
        fb.Minibatcher([numbered(9), numbered(3)], 4, drop_last=True),
        fb.Minibatcher([numbered(2)], 1),
    )
    assert [[*map(len, pipe)] for pipe in pipes] == [[4, 5] * 2, [4, 4], [1, 1]]


def test_skip_goes_on_to_the_next_item():
    pipe, seen = fb.Minibatcher([numbered(4), numbered(6)], num_batches=2, epochs=3), []
    for batch in pipe:
        seen.append((pipe.epoch, len(batch)))
        if pipe.epoch == 1:
            pipe.skip()
    assert seen == [(0, 2), (0, 2), (1, 2), (0, 3), (0, 3), (1, 3)]


def test_sequences_are_shuffled_along_their_first_dimension():
    (unrolls,) = fb.Unroller([to_item(episode(range(18)))], 4, batch_size=5)
    batches = list(fb.Minibatcher([unrolls], num_batches=2, keys=["obs"], seed=0))
    assert [batch.shape for batch in batches] == [(3, 4), (2, 4)]
    joined = torch.cat(batches)
    assert (joined[joined["obs"][:, 0].argsort()] == unrolls.select("obs", "mask")).all()


@given(streams(), st.integers(1, 6))
def test_cross_episodes_cuts_as_an_unroller_does(stream, length):
    item = to_item(*stream)
    (found,) = fb.Minibatcher([item], num_batches=1, sequence_length=length, cross_episodes=True)
    wanted = torch.cat(list(fb.Unroller([item], length))).exclude(*stream[1])
    found, wanted = (each[each["action"][:, 0].argsort()] for each in (found, wanted))
    torch.testing.assert_close(found.to_dict(), wanted.to_dict())


def with_tokens(lengths):
    """An episode whose row `x` has that many tokens, each of which is `x`."""
    item = to_item(episode([1] * len(lengths))).set("x", torch.arange(len(lengths)))
    return item.set(("reply", "tokens"), fb.Ragged([[x] * length for x, length in enumerate(lengths)], torch.int64))


TOKENS = ("reply", "tokens")


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=30),
    st.integers(1, 20),
    st.sampled_from(["rows", "sequences", "across episodes", "unrolls"]),
    st.booleans(),
    st.sampled_from([None, ["x"]]),
)
def test_a_budget_cuts_the_shuffled_order_as_a_plain_loop_does(lengths, limit, kind, drop_last, keys):
    def build(**options):
        items = [with_tokens(lengths)]
        if kind == "unrolls":
            items = list(fb.Unroller(items, 3, batch_size=99))
        elif kind != "rows":
            options |= {"sequence_length": 3, "cross_episodes": kind != "sequences"}
        return fb.Minibatcher(items, epochs=2, seed=0, keys=keys, **options)

    def total(entries):
        return sum(lengths[x] for x in np.ravel(entries))

    entries, expected = column(build(batch_size=1), "x"), []
    for order in (entries[: len(entries) // 2], entries[len(entries) // 2 :]):
        batches = [order[:1]]
        for entry in order[1:]:
            if total([*batches[-1], entry]) > limit:
                batches.append([])
            batches[-1].append(entry)
        expected += batches[:-1] if drop_last and total(batches[-1]) < limit else batches

    pipe = build(budget=(TOKENS, limit), drop_last=drop_last)
    if not expected:
        with pytest.raises(ValueError, match=r"drop_last has left no batch .* lower budget"):
            next(pipe)
        return
    for wanted in expected:
        state, pipe = pipe.state_dict(), build(budget=(TOKENS, limit), drop_last=drop_last)
        pipe.reset(state)
        batch = next(pipe)
        assert batch["x"].tolist() == wanted
        if keys is None:
            assert batch[TOKENS].flat()[0].tolist() == [x for x in np.ravel(wanted) for _ in range(lengths[x])]
    assert not list(pipe)


@pytest.mark.parametrize("limit", [255, 256, 257, 1024, 2000])
def test_a_budget_may_hold_many_rows(limit):
    sizes = [*map(len, fb.Minibatcher([with_tokens([1] * 2000)], budget=(TOKENS, limit)))]
    assert sizes == [*map(len, torch.arange(2000).split(limit))]


def test_a_row_with_an_advantage_is_not_doubled_past_the_budget():
    item = with_tokens([4]).set("advantage", torch.ones(1))
    assert [*map(len, fb.Minibatcher([item], budget=(TOKENS, 5)))] == [1]


def test_the_size_that_was_assigned_last_holds_also_after_a_load(tmp_path):
    pipe, resumed = (fb.Minibatcher([with_tokens([2] * 20)], 2, seed=0, keys=["x"]) for _ in range(2))
    assert len(next(pipe)) == 2
    for wrong, message in ((("x", 6), "no ragged key"), (None, "budget must be"), (6, "budget must be")):
        pipe.budget = TOKENS, 6
        with pytest.raises(ValueError, match=message):
            pipe.budget = wrong
    assert (pipe.batch_size, pipe.budget, len(next(pipe))) == (None, (TOKENS, 6), 3)
    fb.save(pipe, tmp_path)
    fb.load(resumed, tmp_path)
    assert next(resumed)["x"].tolist() == next(pipe)["x"].tolist()
    pipe.num_batches = 5
    assert (pipe.budget, [*map(len, pipe)]) == (None, [4, 4, 4])


def test_a_checkpoint_with_another_budget_is_refused(tmp_path):
    fb.save(fb.Minibatcher([], budget=(TOKENS, 6)), tmp_path)
    fb.load(fb.Minibatcher([], budget=[TOKENS, 6]), tmp_path)
    with pytest.raises(ValueError, match="budget was"):
        fb.load(fb.Minibatcher([], budget=(TOKENS, 7)), tmp_path)


def test_a_wrong_budget_is_named():
    for wrong in (16, "ab", ("tokens", 0), (16, "tokens"), ("reply", "tokens", 16)):
        with pytest.raises(TypeError, match="budget must be a ragged key and a whole number"):
            fb.Minibatcher([], budget=wrong)
    with pytest.raises(TypeError, match="only one of the three"):
        fb.Minibatcher([], 2, budget=(TOKENS, 4))
    with pytest.raises(ValueError, match=r"budget names 'reply'.* one of \[\('reply', 'tokens'\)\]"):
        next(fb.Minibatcher([with_tokens([1])], budget=("reply", 4)))
    with pytest.raises(ValueError, match="give a batch_size in its place"):
        next(fb.Minibatcher([numbered(3)], budget=("x", 4)))


def test_a_failed_load_gives_back_the_way_in_which_batches_are_cut(tmp_path):
    rollouts = [TensorDict({"x": torch.arange(8)}, [8])] * 2
    saved, here = (fb.Minibatcher(rollouts, num_batches=2) for _ in range(2))
    saved.batch_size = 3
    fb.save(saved, tmp_path)
    here.batch_size, here.num_batches = 5, 4
    here.source.reset = lambda state=None: None if state is None or state["count"] else 1 / 0
    next(here)
    with pytest.raises(Exception, match="division by zero"):
        fb.load(here, tmp_path)
    assert (here.batch_size, here.num_batches) == (None, 4)
