"""`add_one`, and the Python numbers and lists that it and `add` take."""

import copy
import pickle
from collections import OrderedDict

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

import fastrl_buffers as fb

KINDS = {
    "plain": {},
    "prioritized": {"sampler": fb.Prioritized()},
    "n-step": {"unit": fb.NStep(2)},
    "sequences": {"unit": fb.Sequences(2)},
    "pooled": {"optimize_memory": True},
    "frozen": {"freeze_when_full": True},
}


def cartpole_rows(count):
    env, rows = gym.make("CartPole-v1"), []
    obs, _ = env.reset(seed=0)
    for t in range(count):
        next_obs, reward, terminated, truncated, _ = env.step(t % 3 % 2)
        flags = {"terminated": terminated, "truncated": truncated}
        rows.append({"obs": obs, "action": t % 3 % 2, "reward": reward, "next_obs": next_obs} | flags)
        obs = env.reset()[0] if terminated else next_obs
    return rows


def stacked(rows):
    columns = {key: torch.tensor(np.array([row[key] for row in rows])) for key in rows[0]}
    return TensorDict(columns | {"reward": columns["reward"].float()}, [len(rows)])


def assert_same(found, wanted):
    torch.testing.assert_close(found.to_dict(), wanted.to_dict(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
def test_rows_that_come_one_by_one_are_those_of_one_batch(options):
    rows = cartpole_rows(70)
    singly, together = (fb.ReplayBuffer(50, seed=0, **options) for _ in range(2))
    serials = [singly.add_one(row) if t % 2 else singly.add_one(**row) for t, row in enumerate(rows)]
    together.add(stacked(rows))
    assert serials[:50] == [range(t, t + 1) for t in range(50)]
    assert_same(singly[:], together[:])
    assert_same(singly.sample(64), together.sample(64))


def test_a_shared_buffer_a_mixer_and_a_pickled_copy_take_single_rows(tmp_path):
    rows, plain = cartpole_rows(3), fb.ReplayBuffer(5)
    with fb.ReplayBuffer(5, memmap_dir=tmp_path) as shared:
        for row in rows:
            shared.add_one(row)
            index = fb.Mixer([plain, fb.ReplayBuffer(5)], [1, 1]).add_one(**row)
            plain = pickle.loads(pickle.dumps(plain))
        assert_same(shared[:], stacked(rows))
    assert_same(plain[:], stacked(rows))
    assert index.shape == (1,)


NUMBER_FORMS = [float, np.float64, np.float32, np.float16, int, np.int64, np.uint8, bool, np.bool_]


@given(st.lists(st.tuples(st.sampled_from(NUMBER_FORMS), st.integers(0, 1)), min_size=1, max_size=6), st.booleans())
def test_any_number_that_fits_takes_its_columns_dtype(numbers, is_one_by_one):
    dtypes = torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int16, torch.bool
    for dtype in dtypes:
        buffer = fb.ReplayBuffer(9)
        buffer.add({"x": torch.zeros(1, dtype=dtype)})
        values = [form(value) for form, value in numbers]
        for batch in [[value] for value in values] if is_one_by_one else [values]:
            buffer.add_one(x=batch[0]) if is_one_by_one else buffer.add({"x": batch})
        assert_same(buffer[1:], TensorDict(x=torch.tensor([value for _, value in numbers]).to(dtype)))


def test_a_new_buffer_stores_pythons_floats_and_any_reward_as_float32():
    one, batch = fb.ReplayBuffer(2), fb.ReplayBuffer(2)
    row = {"a": 0.1, "b": np.float64(0.1), "c": np.array([0.1]), "d": 1, "e": [[0.1]], "reward": 0, "f": True}
    one.add_one(row)
    batch.add({key: [value] for key, value in row.items()})
    wanted = [torch.float32, torch.float32, torch.float64, torch.int64, torch.float32, torch.float32, torch.bool]
    assert [leaf.dtype for leaf in one[:].values()] == [leaf.dtype for leaf in batch[:].values()] == wanted
    one.add_one(row | {"reward": 0.5})
    assert one[:]["reward"].tolist() == [0, 0.5]


GRID = np.arange(12, dtype=np.float32).reshape(3, 4)
ARRAY_FORMS = {
    "plain": GRID,
    "columns first": np.asfortranarray(GRID),
    "strided": GRID.repeat(2, 1)[:, ::2],
    "swapped bytes": GRID.astype(">f4"),
    "unaligned": np.frombuffer(b"\0" + GRID.tobytes(), np.float32, offset=1).reshape(3, 4),
    "unpickled": pickle.loads(pickle.dumps(GRID)),
    "subclass": np.ma.masked_array(GRID),
    "tensor": torch.tensor(GRID, requires_grad=True),
    "lists": GRID.tolist(),
}


@pytest.mark.parametrize("value", ARRAY_FORMS.values(), ids=ARRAY_FORMS)
@pytest.mark.parametrize("mapping", [dict, OrderedDict])
def test_an_array_in_any_form_gives_the_same_row(value, mapping):
    buffer = fb.ReplayBuffer(5)
    buffer.add_one(obs={"grid": GRID, "n": 0})
    buffer.add_one(obs=mapping(n=1, grid=value))
    buffer.add({"obs": mapping(grid=[value, value], n=(2, 3))})
    assert (buffer[:]["obs", "grid"] == torch.tensor(GRID)).all()
    assert buffer[:]["obs", "n"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": 0.5}, "'action' holds 0.5, which does not fit"),
        ({"action": 2**70}, "'action' must be a tensor"),
        ({"terminated": 2}, "'terminated' holds 2"),
        ({"reward": 1e300}, "'reward' holds 1e"),
        ({"reward": None}, "'reward' must be a tensor"),
        ({"reward": "1"}, "'reward' is text, but these rows store it as float32"),
        ({"reward": [1.0]}, "'reward' has shape"),
        ({"obs": np.zeros(5, np.float32)}, "'obs' has shape"),
        ({"obs": np.zeros((1, 4), np.float32)}, "'obs' has shape"),
        ({"obs": np.zeros(4, np.int32)}, "'obs' has dtype"),
        ({"obs": np.zeros(4)}, "'obs' has dtype"),
        ({"obs": 1.0}, "'obs' has shape"),
        ({"obs": {"x": 1.0}}, r"lacks \['obs'\]"),
        ({"more": 1}, r"new keys \['more'\]"),
    ],
)
@pytest.mark.parametrize("kind", ["plain", "n-step"])
def test_a_bad_row_is_named_and_changes_nothing(change, message, kind):
    rows, buffer = cartpole_rows(4), fb.ReplayBuffer(2, **KINDS[kind])
    for row in rows[:2]:
        buffer.add_one(row)
    with pytest.raises((TypeError, ValueError), match=message):
        buffer.add_one(rows[2] | change)
    assert_same(buffer[:], stacked(rows[:2]))
    assert buffer.add_one(rows[2]) == range(2, 3)


@pytest.mark.parametrize("is_new", [True, False])
def test_add_names_add_one_for_a_single_row(is_new):
    buffer, (row,) = fb.ReplayBuffer(9), cartpole_rows(1)
    if not is_new:
        buffer.add_one(row)
    for single in (row, {key: np.asarray(value) for key, value in row.items()}, TensorDict(row)):
        with pytest.raises(ValueError, match="pass a single row to add_one"):
            buffer.add(single)
    vectors = fb.ReplayBuffer(9)
    vectors.add_one(obs=row["obs"])
    with pytest.raises(ValueError, match="pass a single row to add_one"):
        vectors.add({"obs": row["obs"]})


def test_add_one_takes_a_tensordict_further_keywords_and_an_error():
    buffer = fb.ReplayBuffer(9, sampler=fb.Prioritized(alpha=1, eps=0))
    buffer.add_one(TensorDict(x=torch.ones(2)), y=3, error=4.0)
    assert (buffer[0]["x"].tolist(), buffer[0]["y"].item(), buffer.priorities(0).item()) == ([1, 1], 3, 4)
    for arguments, message in (([], "as keywords"), ([[1]], "not list"), ([buffer[:]], "use add")):
        with pytest.raises((TypeError, ValueError), match=message):
            buffer.add_one(*arguments)
    with pytest.raises(TypeError, match="'y' both in the row and as a keyword"):
        buffer.add_one({"y": 1}, y=2)


def test_add_one_calls_an_add_of_the_users():
    class Doubling(fb.ReplayBuffer):
        def add(self, steps):
            return super().add({"x": 2 * steps["x"]})

    doubling, spied, seen = Doubling(3), fb.ReplayBuffer(3), []
    spied.add = seen.append
    for buffer in (doubling, doubling, spied):
        buffer.add_one(x=1.5)
    assert doubling[:]["x"].tolist() == [3, 3]
    assert [len(batch["x"]) for batch in seen] == [1]


@given(st.lists(st.integers(0, 7), max_size=8))
def test_small_and_large_batches_wrap_around_the_ring(counts):
    buffer, total = fb.ReplayBuffer(5), 0
    for count in [1, *counts]:
        numbers = np.arange(total, total + count)
        added = buffer.add({"n": numbers.tolist(), "wide": numbers[:, None].repeat(10_000, 1)})
        assert list(added) == numbers.tolist()
        total += count
    assert buffer[:]["n"].tolist() == buffer[:]["wide"][:, -1].tolist() == list(range(total))[-5:]


def test_add_one_nests_a_tuple_as_a_stepper_does():
    buffer = fb.ReplayBuffer(9)
    buffer.add(next(fb.GymStepper("Blackjack-v1")).select("obs"))
    buffer.add_one(obs=(12, 3, 0))
    assert [buffer[1:]["obs", part].item() for part in "012"] == [12, 3, 0]
    new = fb.ReplayBuffer(9)
    new.add_one(obs=(np.zeros(2), (np.ones(3), 5)), point=(1.0, 2.0))
    assert set(new[:].keys(True, True)) == {("obs", "0"), ("obs", "1", "0"), ("obs", "1", "1"), "point"}


@given(
    st.lists(st.tuples(st.integers(1, 3), st.sampled_from(["go on"] * 5 + ["end", "clear", "copy"])), max_size=25),
    st.sampled_from([(), ("env_id",), ("env_id", "episode_id")]),
    st.booleans(),
)
def test_a_unit_counts_the_ids_that_added_rows_lack(moves, given_ids, as_tensordict):
    buffer, lanes = fb.ReplayBuffer(100, unit=fb.NStep(3, gamma=1)), 2 if given_ids else 1
    episodes, held, time = [0] * lanes, [], 0
    for count, move in moves:
        rows = []
        for place in range(count):
            lane, ends = time % lanes, move == "end" and place == count // 2
            row = {"obs": np.float32(time), "next_obs": np.float32(-1 if ends else time + lanes), "reward": 1.0}
            ids = {"env_id": lane, "episode_id": episodes[lane]}
            rows.append(row | {"terminated": ends, "truncated": False} | {key: ids[key] for key in given_ids})
            held.append((lane, episodes[lane], ends))
            episodes[lane], time = episodes[lane] + ends, time + 1
        batch = {key: torch.tensor(np.array([row[key] for row in rows])) for key in rows[0]}
        batch["reward"] = batch["reward"].float()
        if as_tensordict:
            buffer.add(TensorDict(batch, [count]))
        else:
            for row in rows:
                buffer.add_one(row)
        if move == "clear":
            buffer.clear()
            held = []
        elif move == "copy":
            buffer = copy.deepcopy(buffer)
    to_end = [sum(later[:2] == row[:2] for later in held[place + 1 :]) for place, row in enumerate(held)]
    assert not held or buffer.shift(buffer.indices, 1000)[1].tolist() == to_end


def test_a_jump_without_a_flag_is_refused_after_many_usual_rows_and_changes_nothing():
    buffer = fb.ReplayBuffer(100, unit=fb.Sequences(2))

    def add(obs, next_obs):
        buffer.add_one(
            obs=np.full(3, obs), next_obs=np.full(3, next_obs), reward=0.0, terminated=False, truncated=False
        )

    for step in range(5):
        add(step, step + 1)
    with pytest.raises(ValueError, match="needs time order"):
        add(4, 5)
    add(5, 6)
    assert buffer.shift(0, 100)[1] == 5
    assert len(buffer) == 6
