"""`read_lerobot(image_size=, fit=)`."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import fastrl_buffers as fb
from fastrl_buffers.datasets.images import encode_png
from tests.support.graphs import same
from tests.support.lerobot import DATA, edit_table, feature, moving


def ramps():
    """Steps whose 32×48 frames get redder to the right and greener downwards, and are nowhere black."""
    steps = moving(2, 3)
    for key in ("obs", "next_obs"):
        steps[key][..., 0] = 40 + 4 * torch.arange(48)
        steps[key][..., 1] = 40 + 6 * torch.arange(32)[:, None]
    return steps


def by_pillow(frames, size, fit):
    fitted = {"pad": ImageOps.pad, "crop": ImageOps.fit}[fit]
    return np.stack(
        [fitted(Image.fromarray(frame), size[::-1], Image.Resampling.BILINEAR) for frame in np.asarray(frames)]
    )


@pytest.mark.parametrize("video", [False, True])
@pytest.mark.parametrize(("size", "fit"), [((24, 24), "pad"), ((16, 40), "pad"), ((16, 16), "crop"), ((8, 24), "crop")])
def test_frames_and_final_observations_are_fitted_as_pillow_fits_them(video, size, fit, tmp_path):
    steps = ramps()
    reader = fb.read_lerobot(fb.write_lerobot(steps, tmp_path, 5, "x", video=video), image_size=size, fit=fit)
    rows = torch.cat(list(reader))
    for key in ("obs", "next_obs"):
        assert np.abs(rows[key].int().numpy() - by_pillow(steps[key], size, fit)).max() <= 4
    buffer = pickle.loads(pickle.dumps(reader.as_buffer()))
    same([buffer[:].select("obs", "next_obs")], [rows.select("obs", "next_obs")])
    torch.testing.assert_close(reader.stats["obs", "mean"].flatten(), rows["obs"].float().mean((0, 1, 2)))


def test_frames_whose_channels_come_first_are_fitted_and_written_as_they_are_read(tmp_path):
    steps = ramps()
    wanted = by_pillow(steps["obs"], (24, 24), "pad")
    steps.update({key: steps[key].permute(0, 3, 1, 2) for key in ("obs", "next_obs")})
    reader = fb.read_lerobot(fb.write_lerobot(steps, tmp_path / "set", 5, "x"), image_size=(24, 24), fit="pad")
    copy = fb.read_lerobot(fb.write_lerobot(reader, tmp_path / "copy"))
    assert np.array_equal(torch.cat(list(copy))["obs"].permute(0, 2, 3, 1), wanted)
    assert copy.stats["obs", "min"].max() == 0


@pytest.mark.parametrize("fit", ["pad", "crop"])
def test_depths_are_not_averaged(fit, tmp_path):
    root = fb.write_lerobot(moving(1, 2), tmp_path, 5, "x")
    depths = np.random.default_rng(0).integers(1000, 60000, (2, 12, 24), np.uint16)
    edit_table(root / DATA, **{"observation.depth": [{"bytes": encode_png(each), "path": None} for each in depths]})
    feature("observation.depth", dtype="image", shape=[12, 24, 1])(root)
    (root / "meta/fastrl_buffers.json").unlink()
    read = next(fb.read_lerobot(root, image_size=(4, 4), fit=fit))["obs", "depth"].numpy()[..., 0]
    wanted = np.pad(depths[:, 3::6, 3::6], [(0, 0), (1, 1), (0, 0)]) if fit == "pad" else depths[:, 1::3, 7:18:3]
    assert np.array_equal(read, wanted)


def test_a_fit_needs_a_size(tmp_path):
    with pytest.raises(ValueError, match="pass image_size="):
        fb.read_lerobot(tmp_path, fit="pad")
