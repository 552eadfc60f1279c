"""What users' own samplers, units and tables hear and may do. The grid holds their samples to the reference."""

import copy
import pickle

import numpy as np
import pytest
import torch

import fastrl_buffers as fb
from tests.support.graphs import same
from tests.support.own_parts import ByError, Pairs, RowByRow
from tests.support.streams import episode, to_item

STEPS = to_item(episode(range(6), "terminated"))


class Listening(ByError):
    def __init__(self):
        self.heard = []

    def on_add(self, starts, index):
        self.heard.append(("add", index.tolist(), starts.read("x", index).tolist()))

    def on_update_priority(self, starts, index, error):
        self.heard.append(("error", index.tolist(), error.tolist()))


@pytest.mark.parametrize("queued", [False, True])
def test_a_sampler_hears_of_the_rows_that_are_held(queued):
    sampler = Listening()
    buffer = fb.ReplayBuffer(3, sampler=fb.OnlineQueue(sampler) if queued else sampler)
    buffer.add({"x": torch.tensor([10, 11])}, error=[1, 2])
    buffer.add({"x": torch.tensor([12, 13, 14, 15])})
    mixer = fb.Mixer([fb.ReplayBuffer(1), buffer], [0, 1])
    buffer.update_priority([0, 4], [7, 8])
    mixer.update_priority(mixer.indices[-1:], [9])
    assert sampler.heard == [
        ("add", [0, 1], [10, 11]),
        ("error", [0, 1], [1, 2]),
        ("add", [3, 4, 5], [13, 14, 15]),
        ("error", [4], [8]),
        ("error", [5], [9]),
    ]


def test_what_a_sampler_keeps_leaves_with_its_row_and_goes_into_copies_and_checkpoints(tmp_path):
    buffer = fb.ReplayBuffer(2, sampler=ByError(), seed=0)
    buffer.add({"x": torch.arange(2)}, error=[50, 4])
    buffer.add({"x": torch.tensor([2])})
    fb.save(buffer, tmp_path)
    opened = fb.open_buffer(tmp_path, sampler=ByError())
    for each in (pickle.loads(pickle.dumps(buffer)), copy.deepcopy(buffer), opened, buffer):
        batch = each.sample(99)
        assert dict(zip(batch["x"].tolist(), batch["weight"].tolist(), strict=True)) == {1: 0.25, 2: 1}


def test_a_sampler_with_priorities_draws_as_prioritized_does():
    class Squared(fb.Sampler):
        def priority_of(self, error):
            return error**2

        def choose(self, starts, count, rng):
            return starts.draw(count, rng, 0.5)

    buffers = [fb.ReplayBuffer(9, sampler=each, seed=0) for each in (Squared(), fb.Prioritized(2, 0.5, 0))]
    for buffer in buffers:
        buffer.add(STEPS, error=torch.arange(1.0, 7))
    same(*([buffer.sample(50)] for buffer in buffers))


def test_a_sampler_that_chooses_a_row_which_is_no_start_is_named():
    class Last(fb.Sampler):
        def choose(self, starts, count, rng):
            return np.full(count, 5)

    with pytest.raises(IndexError, match=r"Last.choose returned the index 5, which is no eligible start"):
        fb.fill([STEPS], fb.ReplayBuffer(9, sampler=Last(), unit=Pairs())).sample(1)


class Earlier(fb.Unit):
    adds = ("earlier",)

    def __init__(self, steps):
        super().__init__(history=steps)
        self.steps = steps

    def read(self, steps):
        earlier, _ = steps.shift(steps.starts, -self.steps)
        return steps.read(steps.starts) | {"earlier": steps.read(earlier, ["obs"])["obs"]}


def test_a_unit_gets_only_starts_whose_history_is_held():
    buffer = fb.ReplayBuffer(5, unit=Earlier(2), seed=0)
    buffer.add(STEPS)
    for batch in (buffer.sample(99), buffer.sample((2, 50)).reshape(-1), *fb.Epochs(buffer, 9)):
        assert set(batch["obs"].tolist()) == {3, 4, 5}
        assert torch.equal(batch["earlier"], batch["obs"] - 2)
    assert set(buffer.sample(1, keys=["reward"]).keys()) == {"reward", "earlier", "index", "weight"}


def test_a_checkpoint_needs_the_same_unit_and_its_rows_open_without_it(tmp_path):
    fb.save(fb.fill([STEPS], fb.ReplayBuffer(9, unit=Earlier(2))), tmp_path)
    with pytest.raises(ValueError, match="steps was 2, and is 1"):
        fb.load(fb.ReplayBuffer(9, unit=Earlier(1)), tmp_path)
    assert fb.open_buffer(tmp_path, unit=Earlier(2)).sample(9)["obs"].min() >= 2
    same([fb.open_buffer(tmp_path)[:]], [STEPS])
    with pytest.raises(ValueError, match=r"your own unit Earlier.*pass it as unit="):
        fb.open_buffer(tmp_path).sample(1)


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda steps: [steps.starts], "must return a dict of tensors"),
        (lambda steps: {"x": torch.zeros(3)}, r"gave 'x' the shape \[3\], which must begin \[2\]"),
        (lambda steps: steps.sequences(0, 2), "sets start_step"),
        (lambda steps: steps.read(steps.starts + 99), "never issued"),
        (lambda steps: steps.read(steps.starts, ["other"]), "'other'"),
    ],
)
def test_what_a_unit_gets_wrong_is_named(read, message):
    unit = type("Wrong", (fb.Unit,), {"read": staticmethod(read)})()
    with pytest.raises((TypeError, ValueError, LookupError), match=message):
        fb.fill([STEPS], fb.ReplayBuffer(9, unit=unit)).sample(2)


class Spread(fb.Unit):
    start_step = 1

    def read(self, steps):
        index, _ = steps.shift(steps.starts[:, None], [-2, 0, 2])
        return steps.read(index) | {"index": index}


def test_an_update_finds_the_start_of_a_users_sequences():
    buffer = fb.fill([STEPS], fb.ReplayBuffer(9, sampler=fb.Prioritized(1, eps=0), unit=Spread(length=3)))
    index = buffer.sample(1)["index"]
    buffer.update_priority(index, [7])
    assert (buffer.priorities(buffer.indices) == 7).nonzero().tolist() == [[index[0, 1]]]
    with pytest.raises(ValueError, match="pass a sample's 'index' whole"):
        buffer.update_priority(index[:, 1:], [9])
    buffer.unit.start_step = 0
    with pytest.raises(ValueError, match="step 0 is not the start"):
        buffer.sample(99)


def test_a_sampler_cannot_keep_floats_as_integers():
    sampler = type("Whole", (ByError,), {"keeps": {"error": 1}})()
    with pytest.raises(TypeError, match=r"'error' is kept as int64.*write 0\.0"):
        fb.ReplayBuffer(9, sampler=sampler).add(STEPS, error=torch.full((6,), 0.5))


def test_a_unit_may_not_overwrite_a_stored_key():
    with pytest.raises(ValueError, match="Earlier reserves the key 'earlier'"):
        fb.ReplayBuffer(9, unit=Earlier(1)).add(STEPS.clone().set("earlier", STEPS["obs"]))


def test_a_table_may_keep_the_rows_that_it_is_given():
    buffer, column = fb.ReplayBuffer(3, table=RowByRow), np.zeros(1)
    for value in range(4):
        column[0] = value
        buffer.add({"x": column})
    assert buffer[:]["x"].tolist() == pickle.loads(pickle.dumps(buffer))[:]["x"].tolist() == [1, 2, 3]


def test_what_a_table_gets_wrong_is_named():
    class Narrow(RowByRow):
        def read(self, index, part):
            return {key: leaf.half() for key, leaf in super().read(index, part).items()}

    buffer = fb.ReplayBuffer(3, table=Narrow)
    buffer.add({"x": torch.ones(2)})
    with pytest.raises(TypeError, match=r"Narrow.read must return 2 rows of each key.*float16"):
        buffer.sample(2)


@pytest.mark.parametrize("part", [fb.Prioritized(0.5), fb.OnlineQueue(fb.Recent(3)), fb.NStep(2), fb.Sequences(4)])
def test_a_built_in_part_is_pickled_as_its_public_name_and_arguments(part):
    assert type(part).__module__.encode() not in pickle.dumps(part)
    assert repr(pickle.loads(pickle.dumps(part))) == repr(part)
