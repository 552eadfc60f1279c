import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastrl_buffers as fb
from fastrl_buffers.kernels import sumtree


def filled(errors, capacity=None, **options):
    sampler = fb.Prioritized(**{"alpha": 1, "eps": 0, "beta": 1} | options)
    buffer = fb.ReplayBuffer(capacity or len(errors), sampler=sampler, seed=0)
    buffer.add({"x": torch.arange(len(errors))}, error=errors)
    return buffer


def assert_shares(buffer, expected, draws=200_000):
    """Each row, oldest first, is drawn within five standard deviations of its share."""
    batch, share = buffer.sample(draws), np.array(expected) / np.sum(expected)
    counts = (batch["x"] - buffer[0]["x"]).bincount(minlength=len(share)).numpy()
    assert (abs(counts - draws * share) <= 5 * np.sqrt(draws * share * (1 - share)) + 2 * (share > 0)).all()
    return batch


def weights(batch):
    return dict(zip(batch["x"].tolist(), batch["weight"].tolist(), strict=True))


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf"), 1e300])
def test_an_error_that_is_not_finite_changes_nothing(bad):
    buffer = filled([1, 3], capacity=4)
    with pytest.raises(ValueError, match=r"error\[1\]"):
        buffer.update_priority([0, 1], [50, bad])
    with pytest.raises(ValueError, match=r"error\[0\]"):
        buffer.add({"x": torch.tensor([2])}, error=[bad])
    buffer.add({"x": torch.tensor([2])})
    assert_shares(buffer, [1, 3, 3])


def test_eps_is_added_to_the_absolute_error():
    assert_shares(filled([0, -3], eps=0.01), [1 / 302, 301 / 302])


def test_a_huge_priority_leaves_no_trace_in_the_total():
    buffer = filled([1, 1])
    buffer.update_priority([0], [1e17])
    buffer.update_priority([0], [1])
    assert_shares(buffer, [1, 1])


@pytest.mark.parametrize("leaves", [[1, 2, 3, 0], [0, 0, 1], [0.1] * 17 + [0] * 300, [0] * 256 + [1e-300, 0]])
def test_a_draw_at_either_end_of_the_total_finds_a_real_row(leaves):
    tree, real = sumtree.Tree(*filled(leaves)._fb_internals._ring.starts.tree_arrays), np.flatnonzero(leaves)
    assert sumtree.find(tree.sums, tree.level_starts, np.array([0.0, 1.0])).tolist() == [real[0], real[-1]]


def test_a_late_update_does_not_reach_the_row_that_took_its_slot():
    buffer = filled([4, 4])
    buffer.add({"x": torch.tensor([2])})
    buffer.update_priority([0], [0.01])
    assert_shares(buffer, [1, 1])


@pytest.mark.parametrize(("normalize", "expected"), [("batch", {1: 1, 2: 0.5}), ("buffer", {1: 0.5, 2: 0.25})])
def test_importance_weights_equal_the_worked_values(normalize, expected):
    buffer = filled([1, 4, 16], alpha=0.5, normalize=normalize)
    batches = (weights(buffer.sample(2)) for _ in range(100))
    assert next(batch for batch in batches if set(batch) == {1, 2}) == expected


def test_a_new_row_gets_the_highest_priority_and_alpha_is_applied_once():
    buffer = filled([1, 4, 16], capacity=4, alpha=0.5)
    buffer.add({"x": torch.tensor([3])})
    assert_shares(buffer, [1 / 11, 2 / 11, 4 / 11, 4 / 11])


def test_beta_can_be_annealed():
    buffer = filled([1, 4])
    assert weights(buffer.sample(100)) == {0: 1, 1: 0.25}
    buffer.sampler.beta = 0.5
    assert weights(buffer.sample(100)) == {0: 1, 1: 0.5}


def test_a_buffer_whose_priorities_are_all_zero_refuses_to_sample():
    buffer = filled([0, 0])
    assert not buffer.can_sample(1)
    with pytest.raises(ValueError, match="every priority in the buffer is 0"):
        buffer.sample(1)


def test_errors_may_be_a_column_with_gradients():
    buffer = filled([1, 1])
    buffer.update_priority(torch.tensor([1, 0]), torch.tensor([[3.0], [1.0]], requires_grad=True).bfloat16())
    assert_shares(buffer, [1, 3])


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        ([0, 2], [9, 9], "index 2 was never issued"),
        ([0, -(2**63)], [9, 9], "was never issued"),
        ([0, 1], [9], "error needs one number for each of 2 rows"),
        ([0, 1], [[9, 9], [9, 9]], "error needs one number"),
        ([0], [True], "error must hold real numbers"),
    ],
)
def test_a_bad_update_changes_nothing(index, error, message):
    buffer = filled([1, 2], capacity=5)
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        buffer.update_priority(index, error)
    assert_shares(buffer, [1, 2])


errors = st.sampled_from([0.0, 0.25, -1.0, 2.0, 9.0])
operations = st.one_of(
    st.tuples(st.just("add"), st.integers(1, 300)),
    st.tuples(st.just("add with errors"), st.lists(errors, min_size=1, max_size=20)),
    st.tuples(st.just("update"), st.lists(st.tuples(st.integers(1, 40), errors), min_size=1, max_size=20)),
    st.tuples(st.just("clear"), st.none()),
)


@given(st.sampled_from([1, 2, 15, 16, 17, 256, 257]), st.lists(operations, max_size=8), st.sampled_from([0, 0.7]))
def test_agrees_with_a_dict_of_priorities(capacity, script, alpha):
    buffer = fb.ReplayBuffer(capacity, sampler=fb.Prioritized(alpha, 0.5, 0, "buffer"), seed=0)
    model, written, highest = {}, 0, 1.0
    for verb, argument in [("add", 1), *script]:
        changes = []
        if verb == "clear":
            buffer.clear()
            model, highest = {}, 1.0
        elif verb == "update":
            changes = [(max(written - age, 0), error) for age, error in argument]
            buffer.update_priority(*zip(*changes, strict=True))
        else:
            new = range(written, written + (argument if verb == "add" else len(argument)))
            buffer.add({"x": torch.tensor(new)}, None if verb == "add" else argument)
            changes = [] if verb == "add" else list(zip(new, argument, strict=True))
            model, written = dict(list((model | dict.fromkeys(new, highest)).items())[-capacity:]), new.stop
        for serial, error in changes:
            if serial in model:
                model[serial] = abs(error) ** alpha
                highest = max(highest, model[serial])
    assert buffer.can_sample(1) == any(model.values())
    if any(model.values()):
        lowest = min(filter(None, model.values()))
        found = weights(assert_shares(buffer, list(model.values()), draws=20_000))
        assert found == pytest.approx({serial: (lowest / model[serial]) ** 0.5 for serial in found}, rel=1e-6)


def test_the_highest_priority_outlasts_later_and_lower_updates():
    buffer = filled([1, 8], capacity=3)
    buffer.update_priority([1], [2])
    buffer.add({"x": torch.tensor([2])})
    assert_shares(buffer, [1, 2, 8])


@pytest.mark.parametrize("lowest", [1e-20, 1e-44, 1e-60])
def test_weights_hold_where_the_ratio_of_priorities_is_below_float32s_range(lowest):
    buffer = filled(np.array([lowest, 1]), beta=0.25, normalize="buffer")
    assert weights(buffer.sample(4)) == {1: pytest.approx(lowest**0.25, rel=1e-5, abs=0)}
