"""Offsets in seconds, against Offsets in steps."""

import math
import pickle
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrl_buffers as fb
from tests.support.streams import episode, to_item

ROWS = to_item(episode(range(12), "terminated") + episode(range(7), "truncated", number=1))
TIMES = {"obs": [-0.1, 0], "reward": [0, 0.1, 0.2]}


def filled(unit, fps=None, **options):
    buffer = fb.ReplayBuffer(len(ROWS), unit=unit, seed=0, **options)
    buffer.accept(fb.Spec(fps=fps))
    buffer.add(ROWS)
    return buffer


def entries(buffer):
    batch = next(fb.Epochs(buffer, len(buffer)))
    return {key: leaf.tolist() for key, leaf in batch[batch["index"].argsort()].items(True, True)}


def nearest_step(hundredths, fps):
    steps = math.floor(Fraction(abs(hundredths) * fps, 100) + Fraction(1, 2))
    return -steps if hundredths < 0 else steps


@settings(max_examples=settings().max_examples // 2)
@given(st.lists(st.integers(-15, 20), min_size=1, max_size=5), st.booleans(), st.booleans())
def test_one_unit_reads_the_nearest_steps_at_each_buffers_rate(hundredths, pad, as_float32):
    times = torch.tensor(hundredths) / 100 if as_float32 else [each / 100 for each in hundredths]
    unit = fb.Offsets({"reward": times, "obs": times[0]}, pad=pad, seconds=True)
    for fps, buffer in [(fps, filled(unit, fps)) for fps in (5, 10, 30)]:
        steps = [nearest_step(each, fps) for each in hundredths]
        assert entries(buffer) == entries(filled(fb.Offsets({"reward": steps, "obs": steps[0]}, pad=pad)))
        assert (buffer.unit.fps, unit.fps) == (fps, None)


@pytest.mark.parametrize("pad", [True, False])
def test_the_rate_goes_with_pickles_checkpoints_and_attached_copies(tmp_path, pad):
    unit = fb.Offsets(TIMES, pad=pad, seconds=True)
    buffer, loaded = filled(unit, 20, memmap_dir=tmp_path / "rows"), fb.ReplayBuffer(len(ROWS), unit=unit)
    fb.load(loaded, fb.save(buffer, tmp_path / "saved"))
    copies = [loaded, pickle.loads(pickle.dumps(loaded)), fb.open_buffer(tmp_path / "saved")]
    for copy in (*copies, fb.ReplayBuffer.attach(tmp_path / "rows")):
        assert entries(copy) == entries(buffer)
    with pytest.raises(ValueError, match=r"fps was 20\.0, and is 10\.0 here"):
        fb.load(filled(unit, 10), tmp_path / "saved")


def test_a_checkpoint_of_steps_does_not_load_as_seconds(tmp_path):
    fb.save(filled(fb.Offsets({"obs": [0, 1]})), tmp_path)
    with pytest.raises(ValueError, match="offsets was"):
        fb.load(filled(fb.Offsets({"obs": [0, 1]}, seconds=True), 10), tmp_path)


def test_rows_without_a_rate_are_refused_and_both_remedies_work():
    flat = {"observations": torch.rand(9, 2), "actions": torch.rand(9, 1)}
    flat |= {"rewards": torch.arange(9.0), "timeouts": torch.arange(9) == 8}
    buffer = fb.ReplayBuffer(20, unit=fb.Offsets(TIMES, seconds=True))
    with pytest.raises(ValueError, match=r"without an fps; give their reader fps=, .* seconds=True, fps=30"):
        fb.fill(fb.read_arrays(flat), buffer)
    assert entries(fb.fill(fb.read_arrays(flat, fps=20), buffer))["reward"][0] == [0, 2, 4]
    assert entries(filled(fb.Offsets(TIMES, seconds=True, fps=30)))["reward"][0] == [0, 3, 6]


def test_a_rate_that_does_not_fit_is_refused_and_changes_nothing():
    buffer = filled(fb.Offsets(TIMES, seconds=True), 10)
    with pytest.raises(ValueError, match=r"fps=30, .* fps=10; give each rate a buffer"):
        buffer.accept(fb.Spec(fps=30))
    small = fb.ReplayBuffer(5, unit=fb.Offsets(TIMES, pad=False, seconds=True))
    with pytest.raises(ValueError, match="capacity=5 is too small"):
        small.accept(fb.Spec(fps=30))
    assert (buffer.spec.fps, small.spec.fps, small.unit.fps) == (10, None, None)


@pytest.mark.parametrize(
    ("offsets", "options", "error", "message"),
    [
        (TIMES, {}, TypeError, "pass seconds=True"),
        ({"obs": 0}, {"fps": 10}, ValueError, "needs seconds=True"),
        (TIMES, {"seconds": True, "fps": 0}, ValueError, "fps must be"),
        ({"obs": math.nan}, {"seconds": True}, ValueError, "the offset of 'obs'"),
        ({"obs": 1e5}, {"seconds": True, "fps": 30}, ValueError, "span at most"),
    ],
)
def test_wrong_arguments_are_named(offsets, options, error, message):
    with pytest.raises(error, match=message):
        fb.Offsets(offsets, **options)
