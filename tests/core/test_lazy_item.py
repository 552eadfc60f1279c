"""The item that a function is given behaves as a plain TensorDict does, though it copies only what is read."""

import copy
import pickle
import tracemalloc
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import fastrl_buffers as fb


def steps():
    columns = {"obs": torch.arange(6.0).view(3, 2), "reward": torch.ones(3), "info": {"lives": torch.arange(3)}}
    return TensorDict(columns, [3])


def set_nested(item):
    item["info", "lives"] += 1


def delete(item):
    if "reward" in item:
        del item["reward"]


CHANGES = {
    "read": lambda item: item.get("obs"),
    "ask": lambda item: ("reward" in item, "absent" in item.keys(), item.get("absent", None)),  # noqa: SIM118
    "write in place": lambda item: item["obs"].mul_(2),
    "write through numpy": lambda item: item["obs"].numpy().fill(7),
    "reshape in place": lambda item: item["obs"].unsqueeze_(1),
    "set": lambda item: item.set("reward", torch.zeros(3)),
    "set another dtype": lambda item: item.set("obs", item["obs"].double()),
    "set a dtype that numpy lacks": lambda item: item.set("half", torch.ones(3, dtype=torch.bfloat16)),
    "set a view": lambda item: item.set("first", item["obs"][..., 0]),
    "add nested": lambda item: item.set(("more", "x"), torch.ones(3)),
    "change nested": set_nested,
    "delete": delete,
    "select in place": lambda item: item.select("obs", "info", inplace=True),
    "exclude in place": lambda item: item.exclude("reward", inplace=True),
    "update": lambda item: item.update({"reward": torch.full([3], 5.0)}),
    "list": lambda item: list(item.items()),
    "clone": lambda item: item.clone()["obs"].zero_(),
    "pickle": lambda item: pickle.loads(pickle.dumps(item))["obs"].zero_(),
    "deep copy": lambda item: copy.deepcopy(item)["obs"].zero_(),
}
RESULTS = {
    "the item": lambda item: item,
    "no key": lambda item: {},
    "a key": lambda item: {"reward": item["obs"].flatten(1).sum(1)},
    "a leaf for nested keys": lambda item: {"info": torch.zeros(3)},
    "nested keys for a leaf": lambda item: {"obs": {"x": np.zeros(3)}},
    "another mapping": lambda item: OrderedDict(reward=torch.zeros(3)),
    "a selection": lambda item: item.select("obs"),
}


@example(["select in place"], "the item")
@example(["exclude in place"], "no key")
@given(st.lists(st.sampled_from(list(CHANGES)), max_size=4), st.sampled_from(list(RESULTS)))
def test_a_map_gives_what_its_function_makes_of_a_plain_tensordict(changes, result):
    def function(item):
        for change in changes:
            CHANGES[change](item)
        return RESULTS[result](item)

    expected = steps()
    returned = function(expected)
    if isinstance(returned, dict):
        for key, value in returned.items():
            expected.pop(key, None)
            expected[key] = value
    else:
        expected = returned
    source = [steps()]
    got = next(Source(source).map(function))
    torch.testing.assert_close(got.to_dict(), expected.to_dict())
    torch.testing.assert_close(source[0].to_dict(), steps().to_dict())


class Source(fb.Pipe):
    def pull(self, want):
        return self.source.pull(want)


def keys_after(function):
    return set(next(Source([steps()]).map(function)).keys(include_nested=True, leaves_only=True))


def test_nested_keys_take_the_place_of_a_leaf_that_was_read_and_join_those_that_were_set():
    others = {"reward", ("info", "lives")}
    assert keys_after(lambda item: {("obs", "state"): item["obs"]}) == others | {("obs", "state")}
    both = keys_after(lambda item: {"z": {"b": item.set(("z", "a"), item["reward"])["reward"]}})
    assert both == others | {"obs", ("z", "a"), ("z", "b")}
    assert keys_after(lambda item: item.set("obs", {})) == others
    assert keys_after(lambda item: (item.popitem(), item)[1]) == {"obs", "reward"}


def test_a_function_can_still_resize_a_tensor_that_it_has_returned():
    scratch = torch.empty(0)
    pipe = fb.GymStepper("CartPole-v1").map(
        lambda item: {"reward": torch.mul(item["reward"], 2, out=scratch.resize_(0))}
    )
    assert [pipe.pull(fb.Want(rows))["reward"].tolist() for rows in (1, 40)] == [[2], [2] * 40]


def test_a_tensor_that_a_function_writes_to_again_is_copied():
    scratch, kept = torch.zeros(1), []

    def function(item):
        kept.append(item)
        return {"count": scratch.add_(1), "obs": item["obs"]}

    pipe = fb.GymStepper("CartPole-v1", seed=0).map(function)
    rows = [pipe.pull() for _ in range(3)]
    for item in kept:
        item.zero_()
    plain = fb.GymStepper("CartPole-v1", seed=0)
    for count, each in enumerate(rows, 1):
        assert (each.to_tensordict() == next(plain).set("count", torch.full([1], float(count)))).all()


def test_an_item_that_a_function_keeps_holds_no_other_rows():
    kept = []

    def keep_some(item):
        if item["step_id"].item() == 0:
            kept.append(item)
        return {}

    pipe = Source(TensorDict(x=torch.zeros(1, 1000), step_id=[i % 100], batch_size=[1]) for i in range(2000))
    pipe = pipe.map(keep_some)
    pipe.pull()
    tracemalloc.start()
    try:
        for _ in range(1999):
            pipe.pull()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(kept) == 20
    assert held < 1 << 20


@pytest.mark.long
@pytest.mark.parametrize(
    "function",
    [lambda item: {"reward": item["reward"] + item["obs"][:, 0]}, TensorDictModule(torch.neg, ["obs"], ["mirrored"])],
)
def test_a_function_may_be_compiled_into_one_graph(function):
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    ours, plain = (fb.GymStepper("CartPole-v1", num_envs=2, seed=0).map(each) for each in (compiled, function))
    assert all((next(ours) == next(plain)).all() for _ in range(30))
