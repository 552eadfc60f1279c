"""`fb.stats` against numpy, and the Normalizers that map its ranges to -1..1."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import fastrl_buffers as fb


def check(stats, values, entry=()):
    wanted = {"mean": values.mean(0), "std": values.std(0), "min": values.min(0), "max": values.max(0)}
    wanted |= {f"q{share:02}": np.quantile(values, share / 100, 0) for share in (1, 10, 50, 90, 99)}
    for name, value in wanted.items():
        np.testing.assert_allclose(stats[name][entry], value, atol=1e-5)


def robot(width, lengths, unit=None, **others):
    """Returns a buffer, and the actions of each of its episodes."""
    actions, ends = np.random.default_rng(width).normal(width, 1, (sum(lengths), width)), np.cumsum(lengths)
    buffer, is_last = fb.ReplayBuffer(len(actions), unit=unit), np.isin(np.arange(len(actions)), ends - 1)
    buffer.add({"action": actions, "obs": actions[:, ::-1], "terminated": is_last, "truncated": is_last, **others})
    return buffer, np.split(actions, ends[:-1])


def test_they_are_a_readers_own():
    flat = {"observations": {"top": torch.randint(256, (30, 6, 6, 3), dtype=torch.uint8), "state": torch.randn(30, 2)}}
    reader = fb.read_arrays(flat | {"actions": torch.randn(30, 3), "timeouts": torch.arange(30) % 10 == 9})
    for source in (
        reader,
        list(reader),
        fb.fill(reader),
        fb.Epochs(fb.fill(reader), 7, keys=["obs", "action", "reward"]),
    ):
        torch.testing.assert_close(fb.stats(source).to_dict(), reader.stats.to_dict())
    assert set(fb.stats(reader, [("obs", "state"), "next_obs"]).keys()) == {"obs", "next_obs"}


@settings(max_examples=settings().max_examples // 2)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.integers(1, 4), st.integers(1, 9), st.booleans())
def test_relative_chunks_count_their_real_steps_alone(lengths, horizon, batch_size, as_sequences):
    unit = fb.Sequences(horizon, pad=True) if as_sequences else fb.Offsets({"action": range(horizon), "obs": [0]})
    buffer, episodes = robot(3, lengths, unit)
    relative = fb.Epochs(buffer, batch_size).map(lambda batch: {"action": batch["action"] - batch["obs"][:, :1]})
    steps = np.concatenate([own[t : t + horizon] - own[t, ::-1] for own in episodes for t in range(len(own))])
    stats = fb.stats(relative)
    check(stats["action"], steps)
    assert (stats["action", "count"], set(stats.keys())) == (len(steps), {"action", "obs"})


def test_what_a_mixer_has_padded_does_not_count():
    (narrow, (few,)), (wide, (many,)) = robot(1, [4]), robot(2, [4], top=np.full((4, 2, 2, 3), 9, np.uint8))
    stats = fb.stats(fb.Epochs(fb.Mixer([narrow, wide, robot(3, [1])[0]], [1, 1, 0], pad=True), 1))
    check(stats["action"], np.concatenate([few[:, 0], many[:, 0]]), 0)
    check(stats["action"], many[:, 1], 1)
    check(stats["action"], np.zeros(1), 2)
    assert (stats["top", "min"].unique().tolist(), stats["top", "count"]) == ([9], 4)


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        (fb.Epochs(robot(1, [2])[0], 1, epochs=None), None, "source must end"),
        ([], None, "source gave no rows"),
        ([{"x": [1.0], "task": ["a"]}], ["task"], "keys names 'task'"),
        ([{"x": [[1.0]]}, {"x": [[1.0, 2.0]]}], None, r"'x' has the shape \[1\] in one item"),
        ([{"x": [[1.0]], "mask": {"x": [[True, False]]}}], ["x"], "change both alike"),
    ],
)
def test_a_wrong_source_is_named(source, keys, message):
    with pytest.raises(ValueError, match=message):
        fb.stats(source, keys)


@given(arrays(np.float32, (9, 3), elements=st.integers(-40, 40).map(lambda n: n / 8)), st.booleans())
def test_a_range_maps_to_minus_one_to_one_and_back(values, by_quantiles):
    stats = fb.stats([{"obs": {"state": values}}])["obs"]
    norm = fb.Normalizer.from_stats(stats, mode="quantile" if by_quantiles else "min_max")
    low, high = np.quantile(values, [0.01, 0.99] if by_quantiles else [0, 1], 0)
    wanted = np.where(low == high, 0, 2 * (values - low) / np.where(low == high, 1, high - low) - 1)
    loaded = fb.Normalizer({"state": (3,)}, clip=None)
    loaded.load_state_dict(norm.state_dict())
    for each in (norm, loaded):
        result = each({"state": torch.from_numpy(values)})
        np.testing.assert_allclose(result["state"], wanted, atol=1e-4)
        np.testing.assert_allclose(each.inverse(result)["state"], values, atol=1e-5)


def test_constant_and_rarely_used_entries_stay_small():
    actions = torch.tensor([[5.0, 0, 0]] * 100 + [[5.0, 0, 1e-3]] * 100 + [[5, 255, 1e-3]])
    norm = fb.Normalizer.from_stats(fb.stats([{"action": actions}])["action"], mode="quantile")
    torch.testing.assert_close(norm(actions[[0, -1]]), torch.tensor([[0.0, -1, -1], [0, 1, 1]]))
    assert norm(torch.tensor([5.5, 0, 0]))[0] == 0.5


def test_a_range_cannot_be_updated_and_wrong_stats_are_named():
    norm = pickle.loads(pickle.dumps(fb.Normalizer.from_stats({"min": [0.0], "max": [4.0]}, mode="min_max")))
    with pytest.raises(ValueError, match="fixed range of mode='min_max'"):
        norm.update(torch.ones(3, 1))
    assert repr(norm) == "Normalizer([1], min_max, -1 at 0, 1 at 4, clip=None)"
    for stats, mode, message in (
        ({"min": 0, "max": 1}, "range", "mode must be one of"),
        ({"min": 0, "max": 1}, "quantile", r"needs 'q01' and 'q99', .* fb\.stats"),
        ({"min": 2, "max": 1}, "min_max", "'min' above its 'max'"),
        ({"min": 0, "max": np.inf}, "min_max", "needs a finite 'min' and 'max'"),
    ):
        with pytest.raises(ValueError, match=message):
            fb.Normalizer.from_stats(stats, mode=mode)


@pytest.mark.parametrize("shape", [(32, 40, 3), (1, 32, 40)])
def test_a_float_images_are_for_each_channel(shape):
    frames = np.random.default_rng(0).random((6, *shape), np.float32) * np.arange(1, shape[2] + 1, dtype=np.float32)
    is_last = shape[2] == 3
    pixels = frames.reshape(-1, 3 if is_last else 1).astype(np.float64)
    arrays = {"obs": frames, "action": np.zeros(6), "timeouts": np.arange(6) % 3 == 2}
    for stats in (fb.read_arrays(arrays).stats["obs"], fb.stats(fb.read_arrays(arrays))["obs"]):
        assert (stats["mean"].shape, stats["count"]) == ((1, 1, 3) if is_last else (1, 1, 1), 6)
        check(stats, pixels, (0, 0))


def test_each_endless_source_has_its_own_remedy():
    buffer, _ = robot(2, [3])
    with pytest.raises(ValueError, match="this Epochs does not; give it epochs=1"):
        fb.stats(fb.Epochs(buffer, 2, epochs=None))
    with pytest.raises(ValueError, match="this Batches does not; give its buffer"):
        fb.stats(fb.Batches(buffer, 2))
