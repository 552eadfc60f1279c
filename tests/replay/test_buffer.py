import copy
import threading
from collections import deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorData, TensorDict

import fastrl_buffers as fb

samplers = pytest.mark.parametrize("sampler", [fb.Uniform(), fb.Prioritized()], ids=["uniform", "prioritized"])


def rows(start, stop):
    x = torch.arange(start, stop)
    return TensorDict({"x": x, "wide": {"y": x[:, None].float().repeat(1, 9)}, "odd": x % 2 == 1}, [len(x)])


def assert_whole(batch):
    assert (batch["wide", "y"] == batch["x"][:, None]).all()
    assert (batch["odd"] == (batch["x"] % 2 == 1)).all()


@samplers
@given(st.integers(1, 40), st.lists(st.integers(-1, 50), min_size=1, max_size=8))
def test_a_buffer_holds_what_a_deque_would(sampler, capacity, counts):
    buffer, model, written = fb.ReplayBuffer(capacity, sampler=sampler, seed=0), deque(maxlen=capacity), 0
    for count in counts:
        if count < 0:
            buffer.clear()
            model.clear()
        else:
            buffer.add(rows(written, written + count))
            model.extend(range(written, written + count))
            written += count
        assert (len(buffer), buffer.can_sample(3)) == (len(model), bool(model))
        if model:
            assert buffer[:]["x"].tolist() == list(model)
            assert buffer[-3::-2]["x"].tolist() == list(model)[-3::-2]
            assert buffer[-1]["x"] == model[-1]
            batch = buffer.sample(1000)
            assert set(batch["x"].tolist()) == set(model)
            assert torch.equal(batch["index"], batch["x"])
            assert torch.equal(batch["weight"], torch.ones(1000))
            assert_whole(batch)


def test_uniform_is_even():
    buffer = fb.ReplayBuffer(10, seed=0)
    buffer.add(rows(0, 17))
    assert (buffer.sample(100_000)["x"].bincount()[7:] / 10_000).tolist() == pytest.approx([1] * 10, abs=0.04)


def test_without_replacement_rows_are_distinct():
    buffer = fb.ReplayBuffer(10, sampler=fb.Uniform(replacement=False))
    buffer.add(rows(0, 13))
    assert sorted(buffer.sample(10)["x"].tolist()) == list(range(3, 13))
    assert not buffer.can_sample(11)
    with pytest.raises(ValueError, match="batch_size=11: without replacement"):
        buffer.sample(11)


@samplers
def test_only_the_seed_decides_a_sample(sampler):
    def draw(seed):
        buffer = fb.ReplayBuffer(100, sampler=sampler, seed=seed)
        buffer.add(rows(0, 100))
        return buffer.sample(20)["x"].tolist()

    state = torch.get_rng_state()
    assert draw(1) == draw(1) != draw(2)
    assert torch.equal(state, torch.get_rng_state())


DTYPES = [torch.bool, torch.uint8, torch.int16, torch.uint32, torch.int64, torch.float16, torch.bfloat16]
DTYPES += [torch.float8_e4m3fn, torch.float32, torch.float64, torch.complex64]


@given(st.lists(st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 13), max_size=2)), min_size=1, max_size=5))
def test_any_dtypes_and_shapes_keep_their_bytes(fields):
    item = {}
    for i, (dtype, shape) in enumerate(fields):
        raw = torch.randint(2 if dtype is torch.bool else 256, (300 * int(np.prod(shape)) + 1, dtype.itemsize))
        item[f"key{i}"] = raw.to(torch.uint8).view(dtype)[1:].view(300, *shape)
    buffer = fb.ReplayBuffer(290, seed=0)
    buffer.add(item)
    batch = buffer.sample(200)
    for key, column in item.items():
        assert (batch[key].dtype, batch[key].shape) == (column.dtype, (200, *column.shape[1:]))
        if column.numel():
            expected = column.reshape(300, -1).view(torch.uint8)[batch["index"]]
            assert torch.equal(batch[key].reshape(200, -1).view(torch.uint8), expected)


VALUES = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]
read_only = np.array(VALUES)
read_only.flags.writeable = False


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "view",
    [
        torch.tensor(VALUES).T.contiguous().T,
        torch.tensor(VALUES[0]).expand(3, 2),
        torch.tensor(VALUES * 2)[3:],
        torch.tensor(VALUES, requires_grad=True),
        torch.nn.Parameter(torch.tensor(VALUES)),
        (torch.tensor(VALUES) * 1j).conj(),
        (torch.tensor(VALUES) * 1j).conj().imag,
        np.array(VALUES)[::-1],
        np.asfortranarray(VALUES),
        np.array(VALUES, ">f8"),
        read_only,
        VALUES,
    ],
)
def test_views_and_arrays_are_stored_by_value(view):
    buffer = fb.ReplayBuffer(6)
    buffer.add({"x": view})
    buffer.add({"x": view})
    assert buffer[:]["x"].tolist() == 2 * (view if isinstance(view, list) else view.tolist())
    assert not buffer[:]["x"].requires_grad


def test_key_order_may_differ_between_adds():
    buffer = fb.ReplayBuffer(4)
    buffer.add({"a": torch.tensor([1]), "b": torch.tensor([2])})
    buffer.add({"b": torch.tensor([4]), "a": torch.tensor([3])})
    assert (buffer[:]["a"].tolist(), buffer[:]["b"].tolist()) == ([1, 3], [2, 4])


def test_nothing_shares_memory_with_storage():
    buffer, item = fb.ReplayBuffer(4), rows(1, 2)
    buffer.add(item)
    first, second = buffer.sample(2), buffer.sample(2)
    for outside in (item, first, buffer[:]):
        outside.zero_()
    assert (buffer[:]["x"].tolist(), second["x"].tolist(), second["weight"].tolist()) == ([1], [1, 1], [1, 1])


def shrunk(tensor, size):
    """A tensor whose shape promises more bytes than its storage has."""
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(size)
    return tensor


@samplers
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda item: item.pop("odd"), r"lacks \['odd'\]"),
        (lambda item: item.update(more=item["x"]), r"new keys \['more'\]"),
        (lambda item: item.update(other=item.pop("odd")), r"lacks \['odd'\] and has the new keys \['other'\]"),
        (lambda item: item.update(x=item["x"].double()), "'x' has dtype torch.float64"),
        (lambda item: item.update(odd=item["odd"][:1]), r"'odd' has shape \[1\]"),
        (lambda item: item.update(odd=item["odd"][:, None]), r"'odd' has shape \[2, 1\]"),
        (lambda item: item["wide"].update(y=torch.zeros(2, 1)), r"\('wide', 'y'\) has shape \[2, 1\]"),
        (lambda item: item.update(odd=["a", "b"]), "'odd' is text, but these rows store it as bool"),
        (lambda item: item.update(odd=None), "'odd' must be a tensor"),
        (lambda item: item.update(odd=item["odd"].to("meta")), "'odd' is on the meta device"),
        (lambda item: item.update(odd=item["odd"].to_sparse()), "'odd' is a sparse"),
        (lambda item: item.update(odd=shrunk(item["odd"], 0)), "freed"),
    ],
)
def test_a_mismatch_names_the_key_and_changes_nothing(sampler, change, message):
    buffer = fb.ReplayBuffer(3, sampler=sampler)
    buffer.add(rows(0, 3))
    item = rows(3, 5).to_dict()
    change(item)
    with pytest.raises((TypeError, ValueError), match=message):
        buffer.add(item)
    assert (buffer[:] == rows(0, 3)).all()


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"index": [1]}, "reserves the key 'index'"),
        ({"weight": {"a": [1]}}, "reserves the key 'weight'"),
        ({"x": 1.0}, "'x' is a scalar"),
        ({"x": [1], "y": [1, 2]}, "'y' has shape"),
        ({"x": [], "y": [1, 2]}, "'y' has shape"),
        ({"x": torch.zeros(1, device="meta")}, "'x' is on the meta device"),
        ({1: [1]}, "1 cannot be a key"),
        (
            TensorDict({"x": torch.zeros(2), "task": NonTensorData(object(), batch_size=[2])}, [2]),
            "'task' must be a tensor",
        ),
        (TensorDict({"x": torch.zeros(2, 3)}, [2, 3]), "one batch dimension"),
        (TensorDict({"x": torch.zeros(2)}), "pass a single row to add_one"),
        ([1, 2], "TensorDict or a mapping"),
    ],
)
def test_a_bad_first_add_fixes_no_keys(item, message):
    buffer = fb.ReplayBuffer(3)
    with pytest.raises((TypeError, ValueError), match=message):
        buffer.add(item)
    buffer.add({"other": [5]})
    assert buffer[:]["other"].tolist() == [5]


@samplers
def test_an_empty_buffer_says_so(sampler):
    buffer = fb.ReplayBuffer(3, sampler=sampler)
    with pytest.raises(ValueError, match="the buffer is empty"):
        buffer.sample(1)
    with pytest.raises(IndexError, match="position 0"):
        buffer[0]
    assert len(buffer[:]) == 0


@samplers
@pytest.mark.parametrize(("capacity", "size"), [(10**9, "28,2"), (2**62, "130,")])
def test_a_capacity_beyond_memory_is_refused_with_its_size(sampler, capacity, size):
    buffer = fb.ReplayBuffer(capacity, sampler=sampler)
    with pytest.raises(MemoryError, match=rf"capacity={capacity:,} rows of 28,224 bytes need {size}[\d,.]+ GB"):
        buffer.add({"obs": torch.zeros(1, 4, 84, 84, dtype=torch.uint8)})
    assert len(buffer) == 0


def test_update_skips_overwritten_rows_and_the_last_duplicate_wins():
    buffer = fb.ReplayBuffer(3)
    buffer.add(rows(0, 5))
    buffer.update([0, 4, 2, 4], {"x": torch.tensor([70, 71, 72, 73])})
    assert buffer[:]["x"].tolist() == [72, 3, 73]
    assert buffer[:]["wide", "y"][:, 0].tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("index", "values", "message"),
    [
        ([0, 3], {"x": [7, 7]}, "index 3 was never issued"),
        ([0, -1], {"x": [7, 7]}, "index -1 was never issued"),
        ([0.0], {"x": [7]}, "index must hold integers"),
        ([[[0]]], {"x": [7]}, "index must have one dimension"),
        ([0, 1], {"x": [7]}, r"'x' has shape \[1\], but must start with index's \[2\]"),
        ([0], {"x": [7], "z": [7]}, "the key 'z'"),
        ([0], {"x": [7], "odd": [0.5]}, "'odd' has dtype"),
    ],
)
def test_a_bad_update_changes_nothing(index, values, message):
    buffer = fb.ReplayBuffer(8)
    buffer.add(rows(0, 3))
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        buffer.update(index, values)
    assert (buffer[:] == rows(0, 3)).all()


@samplers
def test_a_copy_is_independent(sampler):
    buffer = fb.ReplayBuffer(4, sampler=sampler, seed=0)
    buffer.add(rows(0, 3), error=[1, 2, 3])
    twin = copy.deepcopy(buffer)
    assert (twin.sample(50) == buffer.sample(50)).all()
    twin.add(rows(3, 9))
    assert set(twin.sample(200)["x"].tolist()) == {5, 6, 7, 8}
    assert (buffer[:] == rows(0, 3)).all()


@samplers
def test_no_row_is_torn_while_another_thread_adds(sampler):
    buffer = fb.ReplayBuffer(3000, sampler=sampler)
    items = [rows(start, start + 2000) for start in range(0, 600_000, 2000)]
    buffer.add(items[0])
    writer = threading.Thread(target=lambda: [buffer.add(item) for item in items[1:]])
    writer.start()
    batches = [buffer.sample(2000)]
    while writer.is_alive() and len(batches) < 500:
        batches.append(buffer.sample(2000))
    writer.join()
    for batch in batches:
        assert_whole(batch)
        assert torch.equal(batch["index"], batch["x"])


@samplers
def test_a_frozen_buffer_keeps_its_first_rows_until_it_is_cleared(sampler):
    buffer = fb.ReplayBuffer(5, sampler=sampler, freeze_when_full=True)
    for start in (0, 3, 6):
        buffer.add(rows(start, start + 3), error=[1, 2, 3])
    assert (buffer[:] == rows(0, 5)).all()
    buffer.clear()
    buffer.add(rows(10, 30))
    assert set(buffer.sample(200)["x"].tolist()) == set(range(10, 15))


def test_a_sample_as_numpy_arrays():
    first, second = fb.ReplayBuffer(9, seed=0), fb.ReplayBuffer(9, seed=0, device="meta")
    for buffer in (first, second):
        buffer.add(rows(0, 9))
    arrays = second.sample_numpy(4)
    assert (type(arrays), type(arrays["wide"]), type(arrays["wide"]["y"])) == (dict, dict, np.ndarray)
    np.testing.assert_equal(arrays, first.sample(4).numpy())
    assert second.sample(1)["weight"].is_meta


def test_columns_of_every_size_up_to_200_bytes_come_back_whole():
    rng = np.random.default_rng(0)
    rows = {str(size): rng.integers(256, size=(40, size), dtype=np.uint8) for size in range(201)}
    buffer = fb.ReplayBuffer(40, seed=0)
    buffer.add(rows)
    batch = buffer.sample(50)
    for key, column in rows.items():
        np.testing.assert_array_equal(batch[key], column[batch["index"]])
