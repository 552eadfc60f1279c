"""Stored files with text and ragged leaves go on loading, and damage to their entries is an error.

`stored/ragged_v4.tar.xz` holds a checkpoint of each of `GRAPHS` after five items, in version 4 of the format, with
`EXTRA`. Beside each is the pickle of its buffer, in version 5.
"""

import base64
import json
import pickle
from itertools import islice

import numpy as np
import pytest
import torch
import xxhash

import fastrl_buffers as fb
from tests.checkpoint.test_folder import rewrite
from tests.support.checkpoints import unpacked
from tests.support.ragged import assert_entries_fit, plain, steps


def replay(**options):
    items = steps(count=24)
    for item in items:
        item["pixels"] = item["obs", "number"].to(torch.uint8)[:, None, None, None].repeat(1, 1, 32, 32)
    buffer = fb.ReplayBuffer(15, sampler=fb.Prioritized(), seed=0, **options)
    return fb.ExperienceReplay(fb.StepMerger(items, 3), buffer, 4, steps_per_batch=4)


GRAPHS = {"plain": replay, "compressed": lambda: replay(compress=True)}
EXTRA = {"text": fb.Ragged([["a", ""], ["打开", "\ud800"]]), "values": fb.Ragged([[[1, 2]], []], torch.bfloat16)}


def in_mid_run(name):
    graph = GRAPHS[name]()
    list(islice(graph, 5))
    return graph


def assert_same(found, wanted):
    found, wanted = torch.cat(list(found)), torch.cat(list(wanted))
    assert_entries_fit(found)
    assert (found == wanted).all()


@pytest.mark.parametrize("saved", GRAPHS)
@pytest.mark.parametrize("name", GRAPHS)
def test_a_stored_checkpoint_goes_on_in_either_storage(saved, name, tmp_path):
    extra = fb.load(graph := GRAPHS[name](), unpacked("ragged_v4.tar.xz", tmp_path) / saved)
    assert_same(graph, in_mid_run(name))
    assert extra["text"].tolist() == [["a", ""], ["打开", "\ud800"]]
    assert (plain(extra["values"]), extra["values"].dtype) == ([[[1, 2]], []], torch.bfloat16)


@pytest.mark.parametrize("name", GRAPHS)
def test_a_stored_pickle_draws_like_a_new_buffer(name, tmp_path):
    old = pickle.loads((unpacked("ragged_v4.tar.xz", tmp_path) / f"{name}.pickle").read_bytes())
    assert_same([old.sample(50)], [in_mid_run(name).buffer.sample(50)])


def offsets(*numbers):
    data = base64.b64encode(np.array(numbers, "<i8").tobytes()).decode()
    return {"offsets": {"$": "array", "dtype": "<i8", "shape": [len(numbers)], "base64": data}}


@pytest.mark.parametrize(
    "change",
    [
        offsets(0, 1, 2**40),
        offsets(0, 4, 3),
        offsets(-1, 1, 3),
        offsets(0, 3),
        offsets(),
        {"offsets": [0, 1, 3]},
        {"field": ["int64", [2], [2]]},
        {"field": ["int64", [2]]},
        {"field": ["int64", [2], [0]]},
        {"field": ["int64", [2], [-1]]},
        {"field": ["int64", [-1, -2], []]},
        {"field": ["int64", [10**12], []]},
    ],
)
def test_damaged_offsets_are_an_error_despite_a_right_checksum(change, tmp_path):
    fb.save([], tmp_path, fb.Ragged([[1], [2, 3]]))
    rewrite(tmp_path, lambda manifest: manifest["content"]["extra"].update(change))
    with pytest.raises(ValueError, match=r"checkpoint-000001\.json"):
        fb.load(None, tmp_path)


def put(place, value, dtype):
    def change(data):
        data[place : place + np.dtype(dtype).itemsize] = np.array(value, dtype).tobytes()

    return change


@pytest.mark.parametrize(
    ("file", "change"),
    [
        *[(0, put(8, number, "<i8")) for number in (-1, 2, 2**62)],
        *[(1, put(0, size, "<u4")) for size in (0, 7, 16, 2**32 - 1)],
        *[(1, put(8, key, "<i8")) for key in (0, 2**40)],
        (1, put(16, 9, "u1")),
        (1, lambda data: data.__delitem__(slice(-16, None))),
        (1, lambda data: data.__delitem__(slice(-32, None))),
    ],
)
def test_damaged_records_are_an_error_despite_a_right_checksum(file, change, tmp_path):
    """A segment's first file has the rows, and its second their records."""

    def damage(manifest):
        name = manifest["content"]["buffers"][0]["segments"][0]["files"][file]
        change(data := bytearray((tmp_path / name).read_bytes()))
        (tmp_path / name).write_bytes(data)
        manifest["content"]["files"][name] = [len(data), xxhash.xxh3_64_hexdigest(data)]

    buffer = fb.ReplayBuffer(2)
    buffer.add({"x": fb.Ragged([[1], [2, 3]])})
    fb.save(buffer, tmp_path)
    rewrite(tmp_path, damage)
    buffer.add({"x": [[4]]})
    with pytest.raises(ValueError, match="'x' is damaged"):
        fb.load(buffer, tmp_path)
    assert plain(buffer[:]["x"]) == [[2, 3], [4]]


def test_a_load_names_the_key_whose_kind_differs(tmp_path):
    saved, other = fb.ReplayBuffer(2), fb.ReplayBuffer(2)
    saved.add({"x": ["a"]})
    other.add({"x": torch.zeros(1, dtype=torch.uint8)})
    manifest = json.loads(fb.save(saved, tmp_path).read_bytes())
    assert manifest["content"]["buffers"][0]["layout"] == [[["x"], "uint8", [], "text"]]
    with pytest.raises(ValueError, match=r"'x'.*text.*uint8"):
        fb.load(other, tmp_path)
