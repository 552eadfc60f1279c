import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

import fastrl_buffers as fb
from fastrl_buffers.kernels.shift import gathered_shift

CAMERAS = (("wrist", 8), ("front", 16))


def shifted(item, keys=("obs",), layout="CHW", **options):
    return next(fb.RandomShift([item], keys, layout=layout, **{"seed": 0} | options))


def crops(planes, pad):
    """Every crop of `[planes, height, width]` after torch's own replicate padding, by its offset."""
    padded, (height, width) = torch.nn.functional.pad(planes.float(), [pad] * 4, "replicate"), planes.shape[1:]
    places = range(2 * pad + 1)
    return {(y - pad, x - pad): padded[:, y : y + height, x : x + width] for y in places for x in places}


def offsets(before, after, pad):
    return [
        next(offset for offset, crop in crops(old.flatten(0, -3), pad).items() if (crop == new.flatten(0, -3)).all())
        for old, new in zip(before, after)
    ]


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(1, 9), st.integers(1, 9)),
    st.integers(0, 4),
    st.sampled_from([torch.uint8, torch.bfloat16, torch.float32]),
    st.integers(1, 2),
)
def test_each_sample_is_one_crop_of_its_padded_images_for_all_time(shape, pad, dtype, batch_dims):
    images = torch.randint(256, shape).to(dtype)
    planar = shifted(TensorDict({"obs": images}, shape[:batch_dims]), pad=pad)["obs"]
    packed = shifted(TensorDict({"obs": images.movedim(2, 4)}, shape[:batch_dims]), layout="HWC", pad=pad)["obs"]
    assert planar.dtype == packed.dtype == dtype
    assert torch.equal(packed.movedim(4, 2), planar)
    assert torch.equal(gathered_shift(images.movedim(2, 4), torch.tensor(offsets(images, planar, pad))), packed)


def test_cameras_of_any_size_shift_independently_and_over_the_whole_range():
    cameras = {name: torch.arange(size * size).view(1, size, size).repeat(200, 1, 1, 1) for name, size in CAMERAS}
    item = TensorDict({"obs": cameras, "next_obs": cameras, "reward": torch.ones(200)}, [200]).lock_()
    before, after = item.clone(), shifted(item, ["obs", ("next_obs", "wrist")], pad=1)
    found = [offsets(item[key], after[key], 1) for key in (("obs", "wrist"), ("obs", "front"), ("next_obs", "wrist"))]
    assert all(len(set(each)) == 9 for each in found)
    assert len(set(map(tuple, found))) == 3
    assert torch.equal(after["next_obs", "front"], item["next_obs", "front"])
    assert (item == before).all()


def test_the_seed_decides_the_shifts():
    item = TensorDict({"obs": torch.rand(9, 6, 6)}, [9])
    results = [shifted(item, "obs", seed=seed)["obs"].tolist() for seed in (1, 1, 2)]
    assert results[0] == results[1] != results[2]


def test_the_error_for_a_missing_key_or_one_that_is_not_an_image_names_it():
    item = TensorDict({"obs": {"state": torch.zeros(2, 3, 7)}}, [2, 3])
    with pytest.raises(ValueError, match="keys names 'pixels'"):
        shifted(item, ["pixels"])
    with pytest.raises(ValueError, match=r"\('obs', 'state'\) has the shape \[7\] .* no CHW image"):
        shifted(item)
