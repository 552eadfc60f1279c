"""ML-Agents demonstrations: real ones, and small ones from an encoder of the tests' own."""

import io
import random
import struct

import numpy as np
import pytest
import torch
from PIL import Image

import fastrl_buffers as fb
from tests.support import reference
from tests.support.datasets import SAMPLES, assert_same, samples, writers
from tests.support.streams import column, to_rows


@samples
@pytest.mark.parametrize(
    ("name", "rows", "terminated", "truncated", "reward", "obs", "action"),
    [
        ("v0.9/test.demo", 55, 1, 0, 4.4, (8,), (2,)),
        ("v0.9/ExpertBasic.demo", 79, 13, 0, 12.21, (20,), ()),
        ("v0.9/testdcvis.demo", 135, 0, 0, 6.0, (84, 84, 3), (4,)),
        ("v0.9/test_demo_dir", 165, 3, 0, 13.2, (8,), (2,)),
        ("current/test.demo", 2122, 0, 21, 211.7, (8,), (2,)),
        ("current/ExpertBasic.demo", 62, 10, 0, 9.38, (20,), ()),
        ("current/testdcvis.demo", 37, 0, 0, 0, (84, 84, 3), (4,)),
        ("current/testhybridvis.demo", 24, 0, 0, 4.0, (), ()),
    ],
)
def test_the_samples_read_to_their_check_values(name, rows, terminated, truncated, reward, obs, action):
    steps = torch.cat(list(source := fb.read_demo(SAMPLES / "mlagents" / name)))
    assert (len(steps), source.rows) == (rows, rows)
    assert (steps["terminated"].sum(), steps["truncated"].sum()) == (terminated, truncated)
    assert float(steps["reward"].sum()) == pytest.approx(reward, abs=1e-3)
    assert (steps["obs"].shape[1:], steps["action"].shape[1:]) == (obs, action)


@samples
@pytest.mark.parametrize("layout", ["v0.9", "current"])
def test_each_action_is_the_one_that_moved_the_agent(layout):
    """In Basic, obs is the cell as one-hot; action 1 goes left, and 2 right."""
    steps = torch.cat(list(fb.read_demo(SAMPLES / "mlagents" / layout / "ExpertBasic.demo")))
    moved = steps["next_obs"].argmax(1) - steps["obs"].argmax(1)
    assert torch.equal(moved, torch.tensor([0, -1, 1])[steps["action"]] * ~steps["final_obs_missing"])
    assert moved.any()


@samples
def test_each_action_is_the_one_that_turned_the_platform():
    """In 3DBall, the two actions turn the platform about the axes whose angles are the first two observations."""
    steps = torch.cat(list(fb.read_demo(SAMPLES / "mlagents/current/test.demo")))
    steps = steps[~steps["final_obs_missing"]]
    turned = steps["next_obs"] - steps["obs"]
    for axis in range(2):
        assert np.corrcoef(turned[:, axis], steps["action"][:, axis].clamp(-1, 1))[0, 1] > 0.99


@samples
def test_in_a_converted_demo_the_picture_changes_with_the_action():
    """This agent decides at every fifth record, and its camera's picture changes only in the step that follows."""
    steps = torch.cat(list(fb.read_demo(SAMPLES / "mlagents/current/testdcvis.demo")))
    has_moved = (steps["next_obs"] != steps["obs"]).flatten(1).any(1)
    is_new_action = (steps["action"][1:] != steps["action"][:-1]).any(1)
    assert has_moved[1:][is_new_action].tolist() == [True] * 6


@samples
def test_no_transition_joins_two_files():
    rows = to_rows(fb.read_demo(SAMPLES / "mlagents/v0.9/test_demo_dir"))
    assert [len(run) for run in reference.runs(rows)] == [51, 4] * 3


@samples
@writers
def test_a_demo_goes_through_the_other_formats(write, read, tmp_path):
    path = SAMPLES / "mlagents/current/testhybridvis.demo"
    assert_same(read(write(fb.read_demo(path), tmp_path)), torch.cat(list(fb.read_demo(path))))


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def message(*fields):
    """From pairs of a number and an int, a float, bytes, or a list of ints or of floats."""
    parts = []
    for number, value in fields:
        if isinstance(value, list):
            value = b"".join(struct.pack("<f", each) if type(each) is float else varint(each) for each in value)
        wire = {float: 5, bytes: 2}.get(type(value), 0)
        body = struct.pack("<f", value) if wire == 5 else varint(len(value)) + value if wire else varint(value)
        parts.append(varint(8 * number + wire) + body)
    return b"".join(parts)


def demo(brain, records, steps=None):
    head, *rest = (varint(len(each)) + each for each in (message((1, 1), (3, steps or len(records))), brain, *records))
    return head.ljust(33, b"\0") + b"".join(rest) + b"\x07left over"


def png(*colour):
    Image.new("RGB", (4, 2), colour).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def current(shape=(4, 2, 4), mapping=(), steps=None):
    def record(t, *more):
        camera = message((1, list(shape)), (2, 1), (3, png(t, 10, 20) + png(30, 50, 0)), (5, list(mapping)))
        vector = message((1, [1]), (4, message((1, [float(t)]))))
        info = message((7, t / 2), (13, camera), (13, message((1, [0]), (4, b""))), (13, vector), *more)
        return message((1, info), (2, message((6, [t + 0.5]), (7, [t % 2, 2]))))

    records = [record(0, (11, [0, 1, 1, 0, 0])), record(1), record(2, (8, 1), (9, 1)), record(3, (8, 1))]
    records += [record(4), record(5, (11, 1), (11, 0), (11, 0), (11, 0), (11, 0))]
    return demo(message((9, message((1, 1), (2, 2), (3, [2, 3])))), records, steps)


def old():
    brain = message((1, 1), (2, 2), (3, [3]), (4, message((1, 4), (2, 2), (3, 1))))
    records = [message((1, [t + 0.0, 9.0]), (2, png(3 * t, 0, 0)), (4, [t + 0.0]), (8, t == 2)) for t in range(3)]
    return demo(brain, records)


def read(folder, data):
    (folder / "a.demo").write_bytes(data)
    return torch.cat(list(fb.read_demo(folder)))


def test_a_demo_gives_its_hybrid_actions_masks_and_episode_ends(tmp_path):
    (tmp_path / "._a.demo").write_bytes(b"\0\5\26\7")
    steps = read(tmp_path, current())
    keys = ("reward", "terminated", "truncated", "final_obs_missing", "episode_id", "step_id")
    assert [column([steps], key) for key in keys] == [
        [0.5, 1, 2.5],
        [0] * 3,
        [0, 1, 0],
        [0, 1, 0],
        [0, 0, 1],
        [0, 1, 0],
    ]
    assert (steps["obs", "1"].tolist(), steps["next_obs", "1"].tolist()) == ([[0], [1], [4]], [[1], [1], [5]])
    assert steps["action", "continuous"].tolist() == [[1.5], [2.5], [5.5]]
    assert steps["action", "discrete"].tolist() == [[1, 2], [0, 2], [1, 2]]
    assert steps["action_mask"].tolist() == [[1, 0, 0, 1, 1], [1] * 5, [1] * 5]
    assert steps["next_action_mask"].tolist() == [[1] * 5, [1] * 5, [0, 1, 1, 1, 1]]


def walk(places, actions, name=b"", is_done=True, field=6):
    """A current demo with a record for each place on a line. An action of None is left out."""
    records = []
    for t, (place, action) in enumerate(zip(places, actions, strict=True)):
        seen = message((1, [1]), (4, message((1, [place]))), (8, name))
        info = message((8, is_done and t == len(places) - 1), (13, seen))
        records.append(message((1, info), (2, b"" if action is None else message((field, [action])))))
    return demo(message((9, message((1, 1)))), records)


@pytest.mark.parametrize(
    ("actions", "field", "count"),
    [([0.0, 1.0, -4.0, 8.0], 6, 3), ([1.0, -4.0, 8.0, None], 1, 3), ([0.0, 1.0, -4.0, None], 6, 2)],
    ids=["recorded", "converted", "last action lost"],
)
def test_an_action_explains_the_step_that_follows_it(actions, field, count, tmp_path):
    steps = read(tmp_path, walk([1.0, 2.0, -2.0, 6.0], actions, is_done=False, field=field))
    assert len(steps) == count
    assert torch.equal(steps["next_obs"] - steps["obs"], steps["action"])


@pytest.mark.parametrize(
    ("name", "recorded", "final", "is_missing"),
    [(b"VectorSensor", 3.0, 3, False), (b"VectorSensor", 0.0, 2, True), (b"Rays", 2.0, 2, True), (b"", 3.0, 2, True)],
    ids=["recent", "cleared", "repeated", "older"],
)
def test_a_done_records_observation_is_kept_where_it_is_the_final_one(name, recorded, final, is_missing, tmp_path):
    steps = read(tmp_path, walk([1.0, 2.0, recorded], [0.0, 1.0, 1.0], name))
    assert steps["next_obs"].tolist() == [[2], [final]]
    assert (steps["final_obs_missing"].tolist(), steps["terminated"].tolist()) == ([False, is_missing], [False, True])


@pytest.mark.parametrize(
    ("shape", "mapping", "pixel"),
    [
        ((4, 2, 4), (), [4, 10, 20, 30]),
        ((2, 4, 5), (), [4, 10, 20, 30, 50]),
        ((2, 2, 4), (1, 1, -1, 0, 0, -1), [40, 7]),
    ],
)
def test_images_of_several_pngs_are_hwc(shape, mapping, pixel, tmp_path):
    assert read(tmp_path, current(shape, mapping))["obs", "0"][2].tolist() == [[pixel] * 4] * 2


def test_the_old_layout_is_read_with_its_gray_camera_and_stacked_vectors(tmp_path):
    steps = read(tmp_path, old())
    assert (steps["action"].tolist(), steps["terminated"].tolist()) == ([1, 2], [False, True])
    assert (steps["obs", "1"].tolist(), steps["obs", "0"][1].tolist()) == ([[0, 9], [1, 9]], [[[1]] * 4] * 2)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (current()[:-200], "cut off"),
        (current(steps=2**30)[:-10], "cut off after 6 of"),
        (current(shape=(2**30, 2, 4)), "channels has 2 images"),
        (current(shape=(4, 2**30, 2**30)), r"images of size \[2, 4\]"),
        (demo(message((3, [2**30])), [b""]), "past the limit"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"", "cut off"),
        (old(), "the files before it have"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_names_its_file_and_cause(data, cause, tmp_path):
    (tmp_path / "b.demo").write_bytes(data)
    with pytest.raises(ValueError, match=rf"b\.demo: .*{cause}"):
        read(tmp_path, current())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("whole", [current(), old()], ids=["current", "old"])
def test_damage_gives_rows_or_an_error_that_names_the_file(whole, tmp_path):
    rng, outcomes, path = random.Random(0), [], tmp_path / "a.demo"
    for _ in range(600):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 1, 1, 5])] = rng.choice([rng.randbytes(1), b"\xff" * 5, b"\0"])
        path.write_bytes(data)
        try:
            outcomes.append(sum(map(len, fb.read_demo(path))) <= 5)
        except ValueError as error:
            outcomes.append(str(error).startswith(f"{path}: ") and "refused")
    assert set(outcomes) == {True, "refused"}
    assert np.mean([each is True for each in outcomes]) > 0.02
