"""Stages hand each other Rows. Whatever a user puts between them still gets TensorDicts, and the same rows."""

import copy
import gc
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict, tensorclass

import fastrl_buffers as fb
from tests.support.stages import Passing
from tests.support.streams import episode, to_item, to_rows


@pytest.mark.parametrize("extra", [torch.float32, torch.bfloat16])
def test_stages_give_the_same_rows_whether_they_hand_over_arrays_or_tensordicts(extra):
    def policy(obs):
        return {"action": (obs[:, 0] > 0).long(), "aside": {"first": obs[:, :2].to(extra)}}

    def stored(between):
        pipe = between(
            fb.EpisodeStats(between(fb.GymStepper("CartPole-v1", policy, num_envs=3, seed=0, max_steps=200)))
        )
        pipe, buffer = between(fb.StepMerger(between(fb.FrameSkip(pipe, 2)))), fb.ReplayBuffer(500, seed=0)
        return to_rows(fb.ExperienceReplay(pipe, buffer, 2)), to_rows([buffer[:]])

    assert stored(lambda pipe: pipe) == stored(Passing)


@pytest.mark.parametrize("how", ["next", "__next__", "instance"])
def test_a_users_own_next_and_add_are_called_with_tensordicts(how):
    seen = []

    def spy(method, name):
        return lambda *given: seen.append((name, type(result := method(*given)), *map(type, given[1:]))) or result

    members = {} if how == "instance" else {how: spy(getattr(fb.GymStepper, how), "step")}
    stepper = type("Own", (fb.GymStepper,), members)("CartPole-v1")
    if how == "instance":
        stepper.next = spy(stepper.next, "step")
    buffer = type("Own", (fb.ReplayBuffer,), {"add": spy(fb.ReplayBuffer.add, "add")})(10)
    next(fb.ExperienceReplay(fb.StepMerger(stepper, 1), buffer, 1))
    assert seen == [("step", TensorDict), ("add", range, TensorDict)]


def test_a_pipe_may_use_its_sources_next_method_as_its_own():
    pipe = Passing(fb.GymStepper("CartPole-v1"))
    pipe.next = pipe.source.next
    assert next(fb.StepMerger(pipe))["step_id"].tolist() == [0]


def test_arrays_unlike_the_last_ones_are_converted_or_refused():
    buffer, usual = fb.ReplayBuffer(100), np.arange(9, dtype=np.float32).reshape(3, 3)
    frozen = usual.copy()
    frozen.flags.writeable = False
    for odd in (usual.T, usual[::-1], usual.astype(">f4"), frozen, np.ma.masked_array(usual), torch.tensor(usual)):
        buffer.add({"a": usual, "b": usual})
        buffer.add({"b": odd, "a": usual + 1})
        assert (buffer[-3:]["a"].tolist(), buffer[-3:]["b"].tolist()) == ((usual + 1).tolist(), odd.tolist())
    for wrong in (usual[:2], usual[:, :2].copy(), usual.view(np.int32), None):
        buffer.add({"a": usual, "b": usual})
        with pytest.raises((TypeError, ValueError), match="'b'"):
            buffer.add({"a": usual, "b": wrong})


def stepped(count=6):
    """Rows that lie in a stepper's columns, behind others."""
    stepper = fb.GymStepper("CartPole-v1", seed=0, info={"a": 1.0, "b": 2})
    stepper.pull(fb.Want(3))
    return stepper.pull(fb.Want(count))


FORMS = {"stepped": stepped, "tensors": lambda: fb.Rows.of(stepped().to_tensordict())}
in_each_form = pytest.mark.parametrize("make", FORMS.values(), ids=FORMS)
CHANGES = {
    "reward": [np.arange(6, dtype=np.float32), torch.arange(12.0)[::2], np.arange(6), torch.ones(6, 2).bfloat16()],
    "obs": [np.arange(24, dtype=np.float32).reshape(4, 6).T, {"x": torch.ones(6)}],
    "new": [np.arange(6), [0.5] * 6],
    "info": [torch.ones(6, 3)],
    ("info", "a"): [np.arange(6, dtype=np.float32)],
    ("other", "c"): [np.arange(6)],
}
changes = st.sampled_from([(key, value) for key, values in CHANGES.items() for value in values])


@given(st.sampled_from([*FORMS.values()]), st.lists(changes, max_size=4, unique_by=lambda change: str(change[0])[:6]))
def test_replace_gives_what_a_tensordict_would_and_leaves_the_rows_alone(make, changes):
    rows = first = make()
    expected, before = rows.to_tensordict(), to_rows([rows.to_tensordict()])
    for key, value in changes:
        if key == ("info", "a") and isinstance(expected["info"], torch.Tensor):
            del expected["info"]
        rows = rows.replace({key: value})
        expected[key] = (
            value if isinstance(value, dict) else torch.as_tensor(np.array(value) if key == "new" else value)
        )
    gc.collect(0)
    buffer = fb.ReplayBuffer(9)
    buffer.add(rows)
    for found in (rows.to_tensordict(), buffer[:], pickle.loads(pickle.dumps(rows)).to_tensordict()):
        assert set(found.keys(True, True)) == set(expected.keys(True, True))
        assert all(torch.equal(found[key], leaf) for key, leaf in expected.items(True, True))
    assert to_rows([first.to_tensordict()]) == before


@in_each_form
def test_columns_are_no_copies_and_a_tensordict_is_one(make):
    rows = make()
    assert rows["obs"].data_ptr() == rows.numpy("obs").ctypes.data == rows.select("obs")["obs"].data_ptr()
    for copied in (rows.to_tensordict(), fb.Rows.of(rows.to_tensordict()), copy.deepcopy(rows), rows.take(slice(None))):
        assert torch.equal(copied["obs"], rows["obs"])
        assert copied["obs"].data_ptr() != rows["obs"].data_ptr()


@in_each_form
def test_select_and_take_choose_keys_and_rows(make):
    rows = make()
    assert (len(rows), "info" in rows, "infos" in rows, rows["info"]["b"].tolist()) == (6, True, False, [2] * 6)
    assert rows.select("info", "reward").keys() == rows.select(["reward", "info"]).keys()
    assert set(rows.select("info", "reward").keys()) == {("info", "a"), ("info", "b"), "reward"}
    for index in ([4, -1], slice(1, None, 2), rows["step_id"] > 6, np.array([0, 0]), []):
        assert rows.take(index)["step_id"].tolist() == torch.arange(3, 9)[index].tolist()


@in_each_form
def test_mistakes_with_rows_are_named(make):
    rows = make()
    for error, words, mistake in [
        (ValueError, r"'reward' has shape \[5\]", lambda: rows.replace({"reward": np.zeros(5, np.float32)})),
        (ValueError, r"'new' has shape \[\]", lambda: rows.replace({"new": np.array(1)})),
        (TypeError, "'new' must be a tensor", lambda: rows.replace({"new": np.array([None] * 6)})),
        (TypeError, "rows.replace", lambda: rows.__setitem__("reward", 0)),
        (TypeError, "rows.take", lambda: rows[0]),
        (KeyError, "no key 'rewards'", lambda: rows["rewards"]),
        (KeyError, "no single column", lambda: rows.numpy("info")),
        (KeyError, "no key 'x'", lambda: rows.select("x")),
        (IndexError, "out of bounds", lambda: rows.take([6])),
        (IndexError, "boolean index", lambda: rows.take([True])),
        (TypeError, "index must be", lambda: rows.take([0.5])),
    ]:
        with pytest.raises(error, match=words):
            mistake()


def test_rows_that_were_handed_over_are_never_written_again():
    def collect(keep):
        merger = fb.StepMerger(fb.GymStepper("CartPole-v1", num_envs=3, seed=0))
        return [keep(merger.pull(fb.Want(50 * (i % 7) + 1))) for i in range(70)]

    assert to_rows([rows.to_tensordict() for rows in collect(lambda rows: rows)]) == to_rows(
        collect(fb.Rows.to_tensordict)
    )


def test_a_stage_may_keep_rows_whatever_its_source_and_its_consumer_write():
    class Keeps(fb.Pipe):
        def pull(self, want):
            kept.append(self.source.pull(want))
            return kept[-1]

    def reusing(item):
        for reward in range(3):
            yield item.fill_("reward", reward)

    item = to_item(episode([0]))
    reusing_map = fb.GymStepper("CartPole-v1", max_steps=3).map(
        lambda step: {"reward": item["reward"].copy_(step["step_id"])}
    )
    for source in (reusing(item), Passing(reusing(item)), reusing_map):
        kept = []
        for emitted in Keeps(source):
            emitted["reward"].fill_(-1)
        assert [rows["reward"].item() for rows in kept] == [0, 1, 2]


def test_an_item_of_one_step_keeps_no_other_rows_alive():
    item = next(fb.GymStepper("CartPole-v1"))
    assert item["obs"].untyped_storage().resizable()  # A view of a stepper's numpy columns would not be.


def test_sequences_keep_their_shape_through_a_stage_that_pulls():
    class Doubles(fb.Pipe):
        def pull(self, want):
            rows = self.source.pull(want)
            return rows.replace({"reward": 2 * rows["reward"]}).take([1, 0])

    item = next(Doubles(fb.Unroller(fb.GymStepper("CartPole-v1", num_envs=2), 4)))
    assert (item.shape, item["reward"].tolist(), item["env_id"][:, 0].tolist()) == ((2, 4), [[2] * 4] * 2, [1, 0])


def test_a_nested_tensorclass_is_read():
    @tensorclass
    class Pose:
        position: torch.Tensor

    item = to_item(episode([1, 2])).set("pose", Pose(torch.ones(2, 3), batch_size=[2]))
    assert next(fb.StepMerger([item], 1))["pose", "position"].shape == (2, 3)


def test_one_row_of_a_record_array_is_read():
    buffer = fb.ReplayBuffer(3)
    buffer.add({"x": np.array([(7, True)], [("x", "i8"), ("done", "?")])["x"]})
    assert buffer[:]["x"].tolist() == [7]


def test_a_kernel_follows_a_column_whose_memory_has_moved():
    rows = fb.Rows.of({"x": torch.ones(4, 64, dtype=torch.bfloat16)})
    before = rows.handles
    rows["x"].share_memory_()
    assert rows.handles != before
