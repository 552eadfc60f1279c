"""A reader's `stats`, and those that a LeRobot dataset stores, against numpy on the rows."""

import json
import tempfile

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import fastrl_buffers as fb
from fastrl_buffers.datasets.lerobot import stats as lerobot_stats
from fastrl_buffers.datasets.statistics import NumberStats, quantiles_of
from tests.support.datasets import WRITERS, edit_json, samples
from tests.support.lerobot import EPISODES, G1, as_another_program_writes, edit_table

CAMERA = "observation.images.top"


def stats_of_numbers(rows):
    return NumberStats(1).add(rows) | quantiles_of(rows)


def noisy(lengths, **more):
    """Each episode's actions and pixels have a range of their own."""
    rng, level = np.random.default_rng(0), np.repeat(np.arange(1, len(lengths) + 1), lengths)
    frames = rng.integers(50 * level[:, None, None, None], size=(len(level), 16, 16, 3)).astype(np.uint8)
    action = (rng.random((len(level), 2)) * 10.0 ** level[:, None]).astype(np.float32)
    flat = {"observations": {"top": frames} | more, "actions": action, "timeouts": np.diff(level, append=0) != 0}
    return fb.read_arrays(flat)


def assert_stats(found, rows, tolerance=1e-4, has_quantiles=True):
    values = rows.double().numpy().reshape(-1, rows.shape[-1])
    wanted = {name: getattr(np, name)(values, 0) for name in ("mean", "std", "min", "max")}
    method = "inverted_cdf" if rows.dtype is torch.uint8 else "linear"
    for percent in (1, 10, 50, 90, 99) if has_quantiles else ():
        wanted[f"q{percent:02d}"] = np.quantile(values, percent / 100, 0, method=method)
    assert set(found.keys()) == {*wanted, "count"}
    assert np.ravel(found["count"]).tolist() == [len(rows)]
    for name, value in wanted.items():
        np.testing.assert_allclose(np.ravel(found[name]), value, rtol=1e-4, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("kind", ["lerobot", "lerobot video", "hdf5"])
@settings(max_examples=6)
@given(st.lists(st.integers(1, 6), min_size=4, max_size=4), st.lists(st.integers(0, 3), min_size=1, max_size=4))
def test_stats_are_those_of_the_chosen_episodes(kind, lengths, episodes):
    write, read = WRITERS[kind]
    with tempfile.TemporaryDirectory() as folder:
        whole = read(write(noisy(lengths), folder))
        assert whole.stats["action", "count"] == sum(lengths)
        for reader in (read(folder, episodes), whole.split(0.25)[0], whole.without(episodes[:1])):
            rows = torch.cat(list(reader))
            for key in ("action", ("obs", "top")):
                assert_stats(reader.stats[key], rows[key])


@pytest.fixture
def many_frames(monkeypatch):
    """Any dataset now has too many frames to decode them all for its statistics."""
    monkeypatch.setattr(lerobot_stats, "_FEW_PIXELS", 1)


def test_stored_camera_stats_serve_for_many_frames_unless_they_cannot_be_right(many_frames, tmp_path):
    root = fb.write_lerobot(noisy([4, 5, 6]), tmp_path, 10, "sort")
    frames = torch.cat(list(fb.read_lerobot(root, [2, 0])))["obs", "top"]
    assert_stats(fb.read_lerobot(root, [2, 0]).stats["obs", "top"], frames, has_quantiles=False)
    edit_table(root / EPISODES, **{f"stats/{CAMERA}/std": [[[[0.004]]] * 3] * 3})
    assert_stats(fb.read_lerobot(root, [2, 0]).stats["obs", "top"], frames)


def test_resized_frames_have_their_own_stats_from_an_even_sample(many_frames, tmp_path, monkeypatch):
    monkeypatch.setattr(lerobot_stats, "_SAMPLED_FRAMES", 30)
    reader = fb.read_lerobot(fb.write_lerobot(noisy([20, 30, 40]), tmp_path, 10, "sort"), image_size=(8, 8))
    frames = torch.cat(list(reader))["obs", "top"].double()
    for name, value in (("mean", frames.mean()), ("std", frames.std())):
        assert (reader.stats["obs", "top", name] - value).abs().max() < 2


@samples
def test_a_real_recordings_stats_are_those_of_its_rows():
    reader = fb.read_lerobot(G1, [30])
    rows = torch.cat([item.select("action", "obs")[::8] for item in fb.read_lerobot(G1, [30])])
    assert_stats(reader.stats["action"], torch.cat(list(fb.read_lerobot(G1, [30], keys=["action"])))["action"])
    pixels = rows["obs", "images", "cam_high"].flatten(0, 2)[::7].double()
    for name, value in (("mean", pixels.mean(0)), ("std", pixels.std(0))):
        assert (reader.stats["obs", "images", "cam_high", name].ravel() - value).abs().max() < 3


def stored(root, name):
    stats = json.loads((root / "meta/stats.json").read_text())[name]
    return {key: np.array(value) * (255 if name == CAMERA and key != "count" else 1) for key, value in stats.items()}


@pytest.mark.parametrize("is_copy", [False, True])
def test_an_append_stores_true_moments_and_no_quantiles(is_copy, tmp_path):
    root, more = fb.write_lerobot(noisy([9, 3]), tmp_path / "set", 10, "sort"), noisy([1, 2, 8])
    edit_json(root / "meta/stats.json", lambda stats: stats[CAMERA].update(std=[[[0.004]]] * 3))
    edit_json(root / "meta/stats.json", lambda stats: stats["action"].update(mean=[1e6, 1e6]))
    more = fb.read_lerobot(fb.write_lerobot(more, tmp_path / "more", 10, "sort")) if is_copy else more
    rows = torch.cat(list(fb.read_lerobot(fb.write_lerobot(more, root, task="sort", append=True))))
    assert_stats(stored(root, "action"), rows["action"], has_quantiles=False)
    assert_stats(stored(root, CAMERA), rows["obs", "top"], has_quantiles=False)
    assert_stats(fb.read_lerobot(root).stats["action"], rows["action"])


def test_an_append_does_not_pass_its_own_stats_off_as_the_datasets(tmp_path):
    root = fb.write_lerobot(noisy([2]), tmp_path, 10, "sort")
    edit_json(root / "meta/stats.json", lambda stats: stats.pop("action"))
    fb.write_lerobot(noisy([3]), root, task="sort", append=True)
    assert "action" not in json.loads((root / "meta/stats.json").read_text())


def test_a_part_of_a_dataset_without_stats_for_each_episode_stores_its_own(tmp_path):
    root = fb.write_lerobot(noisy([3, 4]), tmp_path / "set", 10, "sort", video=True)
    edit_table(root / EPISODES, **{name: None for name in pq.read_schema(root / EPISODES).names if "stats/" in name})
    copy = fb.write_lerobot(fb.read_lerobot(root, [0]), tmp_path / "copy")
    assert_stats(stored(copy, CAMERA), next(fb.read_lerobot(root))["obs", "top"])


def test_an_append_follows_lerobots_form_of_a_matrixs_stats(tmp_path):
    cloud = np.random.default_rng(0).random((5, 4, 3), np.float32)
    root = as_another_program_writes(fb.write_lerobot(noisy([5], cloud=cloud), tmp_path, 10, "sort"))
    theirs = {name: value.tolist() for name, value in stats_of_numbers(cloud.reshape(-1, 3)).items()} | {"count": [5]}
    edit_table(root / EPISODES, **{f"stats/observation.cloud/{name}": [value] for name, value in theirs.items()})
    edit_json(root / "meta/stats.json", lambda stats: stats.update({"observation.cloud": theirs}))
    fb.write_lerobot(fb.read_lerobot(root), root, append=True)
    assert_stats(stored(root, "observation.cloud"), torch.tensor(cloud).repeat(2, 1, 1), has_quantiles=False)


@given(arrays(np.float32, st.tuples(st.integers(30, 200), st.just(2)), elements=st.floats(-1e6, 1e6, width=32)))
def test_the_stats_of_any_numbers_are_possible(rows):
    assert lerobot_stats.is_possible(stats_of_numbers(rows))


def test_quantiles_past_the_limit_come_from_a_uniform_sample():
    numbers = NumberStats(sample_values=2000)
    for part in np.arange(100_000.0).reshape(50, -1):
        numbers.add(part)
    assert abs(numbers.total()["q50"] - 50_000) < 4000


@given(st.integers(1, 120), st.integers(0, 9))
def test_quantiles_are_numpys(count, seed):
    rows = np.random.default_rng(seed).normal(size=(count, 2, 3)).astype(np.float32)
    rows[0, 0, 0] = np.nan
    wanted = np.quantile(rows.astype(np.float64), [0.01, 0.1, 0.5, 0.9, 0.99], 0)
    np.testing.assert_allclose([*quantiles_of(rows).values()], wanted, rtol=1e-12, atol=1e-12)
