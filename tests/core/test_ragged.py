"""`Ragged` by itself and in a TensorDict, against plain lists, and `graph`."""

import copy
import pickle
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

import fastrl_buffers as fb

from ..support.ragged import assert_entries_fit, obs_of, plain

OPERATIONS = {
    "a row": lambda item: item[2],
    "a slice": lambda item: item[1::2],
    "a list": lambda item: item[[3, 3, 0]],
    "a mask": lambda item: item[item["obs", "number"] % 2 == 0],
    "no row": lambda item: item[:0],
    "an array": lambda item: item[np.array([[1, 0], [5, 5]])],
    "cat": lambda item: torch.cat([item[4:], item[:1], item[:0]]),
    "stack": lambda item: torch.stack([item[:3], item[3:]], 1),
    "stack of rows": lambda item: torch.stack(list(item)),
    "reshape": lambda item: item.reshape(2, 3),
    "view": lambda item: item.view(3, 2),
    "permute": lambda item: item.reshape(2, 3).permute(1, 0).reshape(-1),
    "transpose": lambda item: item.unflatten(0, (3, 2)).transpose(0, 1).flatten(0, 1),
    "squeeze": lambda item: item.unsqueeze(0).squeeze(0),
    "expand": lambda item: item.expand(2, 6),
    "expand_as": lambda item: item[:1].expand_as(item),
    "repeat": lambda item: item.repeat(2).repeat_interleave(2, 0),
    "split": lambda item: item.split(4)[1],
    "chunk": lambda item: item.chunk(3)[1],
    "unbind": lambda item: item.reshape(2, 3).unbind(1)[1],
    "gather": lambda item: item.gather(0, torch.tensor([4, 1])),
    "masked_select": lambda item: item.masked_select(torch.arange(6) > 2),
    "where": lambda item: torch.where(torch.arange(6) % 2 == 0, item, item[[5, 4, 3, 2, 1, 0]]),
    "clone": lambda item: item[1:].clone().detach().contiguous(),
    "to": lambda item: item.to("cpu"),
    "pickle": lambda item: pickle.loads(pickle.dumps(item[1:])),
    "deepcopy": copy.deepcopy,
    "rows": lambda item: fb.Rows.of(item).take([4, 0]).to_tensordict(),
}


def item_of(count=6):
    return TensorDict({"obs": obs_of(np.arange(count) * 5)}, [count])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_it_follows_a_tensordicts_operations(operation, mode):
    item = item_of()
    with mode():
        result = OPERATIONS[operation](item)
    assert_entries_fit(result)
    assert_entries_fit(item)
    assert "Ragged" in repr(result["obs", "task"])
    assert "units" in repr(result)


def test_an_assignment_shows_in_views_and_not_in_copies():
    item = item_of()
    view, clone = item[2:], item.clone()
    item[[3, 0]] = item_of(9)[7:]
    view[2] = clone[1]
    item.update_(item[[5, 4, 3, 2, 1, 0]])
    for each in (item, view, clone):
        assert_entries_fit(each)
    assert item["obs", "number"].tolist() == [25, 5, 35, 10, 5, 40]
    item["obs", "task"][0] = "new"
    assert item["obs", "task"][0].item() == "new"


@given(st.lists(st.lists(st.integers(-9, 9), max_size=4), min_size=1, max_size=6), st.data())
def test_its_values_come_flat_padded_and_jagged(entries, data):
    places = data.draw(st.lists(st.integers(0, len(entries) - 1), min_size=1, max_size=6))
    ragged, chosen = fb.Ragged(entries, torch.int64)[places], [entries[place] for place in places]
    (values, offsets), (padded, mask) = ragged.flat(), ragged.padded(5, value=77)
    assert [values[start:stop].tolist() for start, stop in pairwise(offsets)] == chosen
    assert padded.tolist() == [entry + [77] * (5 - len(entry)) for entry in chosen]
    assert ragged.lengths().tolist() == mask.sum(1).tolist() == [*map(len, chosen)]
    assert [entry.tolist() for entry in ragged.jagged().unbind()] == chosen
    assert plain(fb.Ragged.from_flat(values, offsets)) == plain(fb.Ragged.from_padded(padded, mask)) == chosen
    assert (ragged == ragged[:1]).tolist() == [entry == chosen[0] for entry in chosen]


@given(st.lists(st.text(st.characters(exclude_categories=())), min_size=1, max_size=5))
def test_any_text_comes_back(texts):
    ragged = pickle.loads(pickle.dumps(fb.Ragged([texts, texts[::-1]])))
    assert ragged.tolist() == [texts, texts[::-1]]
    assert (ragged[0] != texts[0]).tolist() == [text != texts[0] for text in texts]
    assert repr(ragged).isprintable()


def test_zeros_are_empty_entries_and_numbers_in_lists_take_one_dtype():
    assert torch.zeros_like(item_of(2))["obs", "task"].tolist() == ["", ""]
    assert item_of().new_zeros(2, 1)["obs", "units"].padded()[0].shape == (2, 1, 0, 2)
    assert plain(fb.Ragged([[1, 2], [0.5]])) == [[1, 2], [0.5]]
    assert "open it" in item_of()["obs", "task"]


def test_casts_and_gradients_reach_its_values_and_leave_text_alone():
    weight = torch.ones(3, requires_grad=True)
    fb.Ragged([weight * 2, weight[:1]]).double().padded()[0].sum().backward()
    assert weight.grad.tolist() == [3, 2, 2]
    halved = item_of().half()
    assert halved["obs", "units"].flat()[0].dtype is torch.float16
    assert halved["obs", "task"].tolist() == item_of()["obs", "task"].tolist()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.bfloat16, torch.complex64])
def test_it_takes_any_dtype(dtype):
    ragged = fb.Ragged([torch.ones(2).to(dtype), torch.zeros(1).to(dtype)])
    buffer = fb.ReplayBuffer(4)
    buffer.add({"x": pickle.loads(pickle.dumps(ragged[[1, 0]]))})
    assert buffer[:]["x"].padded()[0].tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    "compute",
    [lambda x: x + 1, lambda x: 2 * x, lambda x: x > 0, lambda x: x == 0, torch.sum, np.asarray, torch.nn.Linear(2, 2)],
)
def test_arithmetic_names_the_ways_to_its_values(compute):
    with pytest.raises(TypeError, match=r"flat\(\) or padded\(\)"):
        compute(fb.Ragged([[1.0, 2.0], [3.0]]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fb.Ragged.from_flat(torch.ones(3), [0, 4]), "offsets must"),
        (lambda: fb.Ragged.from_flat(torch.ones(3), [0, 2, 1, 3]), "offsets must"),
        (lambda: fb.Ragged.from_flat(torch.ones(3), [-1, 3]), "offsets must"),
        (lambda: fb.Ragged([torch.ones(1, 2), torch.ones(1, 3)]), "only the first dimension"),
        (lambda: fb.Ragged([1, 2]), "entry 0"),
        (lambda: fb.Ragged(["a", None]), "one is a NoneType"),
        (lambda: fb.Ragged("text"), "a list with an entry for each row"),
        (lambda: fb.Ragged([[1, 2]]).padded(1), "would cut"),
        (lambda: torch.cat([fb.Ragged(["a"]), fb.Ragged([[1]])]), "cannot mix"),
    ],
)
def test_bad_entries_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_graph_joins_graphs_and_refuses_a_link_out_of_one():
    nodes, edges = fb.Ragged([[[1.0], [2.0]], [], [[3.0], [4.0], [5.0]]]), fb.Ragged([[7], [], [8, 9]])
    joined = fb.graph({"nodes": nodes, "edges": edges, "edge_links": fb.Ragged([[[1, 0]], [], [[0, 2], [2, 1]]])})
    assert [each.tolist() for each in joined] == [
        [[1], [2], [3], [4], [5]],
        [[1, 2, 4], [0, 4, 3]],
        [7, 8, 9],
        [0, 0, 2, 2, 2],
        [0, 2, 2, 5],
    ]
    with pytest.raises(ValueError, match=r"\[2, 0\] in graph 0, which has 2 nodes"):
        fb.graph({"nodes": nodes, "edge_links": fb.Ragged([[[2, 0]], [], []])})


def test_a_padding_value_must_fit():
    with pytest.raises(ValueError, match=r"value=-100 does not fit torch\.uint8"):
        fb.Ragged(["ab", ""]).padded(value=-100)
