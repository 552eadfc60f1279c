"""`read_arrays` on folders with a file for each episode, and on zarr stores, and its `image_size`."""

import io
import json
import pickle
import shutil

import h5py
import numpy as np
import pytest
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fastrl_buffers as fb
from fastrl_buffers.cli import main
from fastrl_buffers.datasets.detect_format import read_any
from tests.support.arrays import as_zarr
from tests.support.graphs import same


def aloha_episode(path, steps, salt=0, **more):
    with h5py.File(path, "w") as file:
        file["observations/qpos"] = np.arange(2.0 * steps).reshape(steps, 2) + 100 * salt
        file["action"] = np.full((steps, 2), salt, np.float32)
        file.update(more)


@pytest.fixture
def aloha(tmp_path):
    for number, steps in {10: 2, 2: 3, 0: 4}.items():
        aloha_episode(tmp_path / f"episode_{number}.hdf5", steps, number)
    (tmp_path / "._episode_0.hdf5").write_bytes(b"left by macOS")
    (tmp_path / "episode_0_video.mp4").write_bytes(b"a preview")
    return tmp_path


@pytest.mark.parametrize("pattern", ["", "episode_*", "**/*.hdf5"])
def test_each_file_is_the_episode_that_its_name_gives(aloha, pattern):
    for reader in (fb.read_arrays(aloha / pattern), read_any(str(aloha / pattern))):
        assert (reader.episodes, reader.rows, reader.format, reader.path) == ([0, 2, 10], 9, "ALOHA", aloha)
        rows = torch.cat(list(reader))
        assert rows["action"][:, 0].tolist() == [0] * 4 + [2] * 3 + [10] * 2
        assert rows["step_id"].tolist() == [0, 1, 2, 3, 0, 1, 2, 0, 1]
        assert rows["truncated"].nonzero()[:, 0].tolist() == [3, 6, 8]
        assert rows["next_obs", "qpos"][:, 0].tolist() == [2, 4, 6, 6, 202, 204, 204, 1002, 1002]


def test_only_the_chosen_files_are_opened(aloha):
    (aloha / "episode_2.hdf5").write_bytes(b"\x89HDF\r\n\x1a\n and then a crash")
    with pytest.raises(ValueError, match=r"episode_2\.hdf5"):
        fb.read_arrays(aloha)
    reader = fb.read_arrays(aloha, [10, 0])
    assert [row["length"] for row in reader.episode_table()] == [2, 4]
    assert reader.without([10, 2]).episodes == [0]


def test_files_without_numbers_of_their_own_count_from_zero(tmp_path):
    for salt, name in enumerate(["a/episode_2.h5", "a/episode_10.h5", "b/episode_2.h5"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        aloha_episode(tmp_path / name, 1, salt)
    reader = fb.read_arrays(tmp_path / "*" / "*.h5")
    assert [item["action"][0, 0] for item in reader] == reader.episodes == [0, 1, 2]
    assert reader.metadata["files"][2] == str(tmp_path / "b" / "episode_2.h5")


def test_a_stray_file_never_changes_the_numbers(aloha):
    (aloha / "episode_10.hdf5").rename(aloha / "episode_10_fixed.hdf5")
    assert fb.read_arrays(aloha).episodes == [0, 2, 10]
    aloha_episode(aloha / "another.hdf5", 1, 11)
    reader = fb.read_arrays(aloha)
    assert [item["action"][0, 0] for item in reader] == reader.episodes == [0, 2, 10, 11]
    aloha_episode(aloha / "episode_10.hdf5", 2)
    with pytest.raises(ValueError, match=r"episode_10_fixed\.hdf5: it and episode_10\.hdf5 both have the number 10"):
        fb.read_arrays(aloha)


def test_a_date_is_no_number(tmp_path):
    for name in ("episode_2024-05-31_1200", "episode_2024-05-31_1205", "episode_20240601_0900"):
        aloha_episode(tmp_path / f"{name}.h5", 1)
    assert fb.read_arrays(tmp_path).episodes == [0, 1, 2]


def test_a_pattern_may_lie_below_a_folder_with_brackets(tmp_path, monkeypatch):
    (tmp_path / "run[1]" / "day").mkdir(parents=True)
    for number in (3, 4, 5):
        aloha_episode(tmp_path / "run[1]" / "day" / f"episode_{number}.h5", 1)
    monkeypatch.chdir(tmp_path)
    for pattern in (tmp_path / "run[1]/*/episode_[35].h5", "run[1]/**/episode_[35].h5", "*/day/*[35].h5"):
        assert fb.read_arrays(pattern).episodes == [3, 5]


def test_a_file_is_read_as_it_is_alone(tmp_path):
    """In RLDS steps the last row is no step, and a flag inside a file ends an episode of the stream."""
    for number in range(2):
        last = np.array([0, 0, 1, 0, 1], bool)
        np.savez(
            tmp_path / f"{number}.npz", observation=np.arange(5.0), action=np.ones(5), is_last=last, is_terminal=last
        )
    rows = torch.cat(list(fb.read_arrays(tmp_path)))
    assert rows["next_obs"].tolist() == [1, 2, 4] * 2
    assert rows["episode_id"].tolist() == [0, 0, 1, 2, 2, 3]
    assert rows["terminated"].tolist() == [False, True, True] * 2


def test_files_that_differ_are_named_with_a_remedy_that_works(aloha):
    aloha_episode(aloha / "episode_3.hdf5", 5, **{"observations/effort": np.ones((5, 2))})
    with pytest.raises(ValueError, match=r"episode_3\.hdf5.*only one has \('obs', 'effort'\).*keys="):
        fb.read_arrays(aloha)
    assert sum(map(len, fb.read_arrays(aloha, keys=["observations/qpos"]))) == 14
    with pytest.raises(FileNotFoundError, match="matches no file"):
        fb.read_arrays(aloha / "*.npz")
    (aloha / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match=r"has no \.h5"):
        fb.read_arrays(aloha / "empty")


def test_the_rate_and_the_task_can_be_given(aloha):
    reader = fb.read_arrays(aloha, fps=50, task="fold the towel", keys=["obs", "task"])
    assert (reader.fps, reader.tasks) == (50, {0: "fold the towel"})
    assert next(reader)["task"].tolist() == ["fold the towel"] * 4
    batch = fb.read_arrays(aloha, task="wave").as_buffer(fb.Offsets({"task": 0})).sample(2)
    assert batch["task"].tolist() == ["wave"] * 2
    with pytest.raises(ValueError, match="has a task_index of its own"):
        fb.read_arrays({"obs": [1.0], "action": [0], "task_index": [3]}, task="wave")


# zarr

PUSHT = {"data/state": np.arange(7.0), "data/action": -np.arange(7.0), "meta/episode_ends": np.array([4, 7])}


@pytest.mark.parametrize(("name", "version"), [("set.zarr", 2), ("store", 3), ("set.zarr.zip", 2)])
def test_a_zarr_store_of_diffusion_policy(tmp_path, name, version, capsys):
    path = as_zarr(PUSHT, tmp_path, name, zarr_format=version)
    assert main(["info", str(path)]) == 0
    assert "Diffusion Policy" in capsys.readouterr().out
    for reader in (fb.read_arrays(path), read_any(str(path)), pickle.loads(pickle.dumps(fb.read_arrays(path)))):
        assert reader.format == "Diffusion Policy"
        assert [item["next_obs", "state"].tolist() for item in reader] == [[1, 2, 3, 3], [5, 6, 6]]


@pytest.mark.parametrize("change", [{}, {"dtype": "|O", "fill_value": None, "filters": [{"id": "vlen-utf8"}]}])
def test_a_zarr_store_is_never_unpickled(tmp_path, change):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    path = as_zarr(PUSHT, tmp_path, zarr_format=2)
    described = path / "data" / "action" / ".zarray"
    described.write_text(json.dumps(json.loads(described.read_text()) | {"compressor": {"id": "pickle"}} | change))
    (described.parent / "0").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(ValueError, match="data/action holds pickled objects" if change else "'pickle'"):
        list(fb.read_arrays(path))
    assert not (tmp_path / "touched").exists()


def recording(**changes):
    rng = np.random.default_rng(0)
    arrays = {"img": rng.integers(1, 256, (12, 16, 20, 3), np.uint8), "action": rng.normal(size=(12, 2))}
    arrays |= {"reward": np.arange(12.0) // 3, "count": np.arange(12) // 3} | changes
    return {f"data/{name}": array for name, array in arrays.items()} | {"meta/episode_ends": [5, 12]}


@pytest.mark.parametrize(("version", "file"), [(2, "img/1.0.0.0"), (3, "img/c/3/0/0/0"), (2, "action/2.0")])
def test_a_lost_chunk_is_named_with_a_remedy_that_works(tmp_path, version, file):
    path = as_zarr(recording(), tmp_path, zarr_format=version)
    buffer = fb.read_arrays(path).as_buffer()
    (path / "data" / file).unlink()
    for read in [lambda: list(fb.read_arrays(path)), *[lambda: buffer[:]] * ("img" in file)]:
        with pytest.raises(ValueError, match=f"lacks the file data/{file};"):
            read()
    with zarr.config.set({"array.write_empty_chunks": True}):
        array = zarr.open_array(path / "data" / file.partition("/")[0], mode="r+")
        array[:] = array[:]
    assert sum(map(len, fb.read_arrays(path))) == 12


def test_a_store_that_keeps_its_empty_chunks_has_lost_any_that_it_lacks(tmp_path):
    with zarr.config.set({"array.write_empty_chunks": True}):  # As zarr 2 does by default.
        path = as_zarr(recording(), tmp_path, zarr_format=2)
    (path / "data" / "reward" / "2").unlink()
    zipped = shutil.make_archive(str(path), "zip", path)
    for store in (path, zipped):
        with pytest.raises(ValueError, match="lacks the file data/reward/2;"):
            list(fb.read_arrays(store))


def test_chunks_that_zarr_has_left_out_are_read(tmp_path):
    """Here they are rewards, counts, a pause, a mask, an unused sensor, and the black border of a padded camera."""
    arrays = recording(mask=np.eye(12, dtype=np.uint8)[:, :1, None].repeat(600, 2), force=np.zeros((12, 3)))
    arrays["data/action"][2:6] = arrays["data/img"][:, :4] = 0
    path = as_zarr(arrays, tmp_path)
    zarr.create_array(path, name="data/img", data=arrays["data/img"], chunks=(6, 4, 20, 3), overwrite=True)
    assert not any((path / "data" / file).exists() for file in ("reward/c/0", "action/c/1", "img/c/0/0"))
    rows = fb.read_arrays(path).as_buffer()[:]
    for key in ("action", "reward", ("obs", "count"), ("obs", "mask"), ("obs", "force"), ("obs", "img")):
        assert rows[key].tolist() == arrays["data/" + (key if isinstance(key, str) else key[1])].tolist()
    (path / "data" / "img" / "c" / "1" / "2" / "0" / "0").unlink()
    with pytest.raises(ValueError, match="lacks the file data/img/c/1/2/0/0;"):
        list(fb.read_arrays(path))


# image_size


def fitted_by_pillow(frame, height, width, fit):
    """The scaled size is worked out in whole numbers here, as the side that limits it and the other's share."""
    image = Image.fromarray(frame)
    if fit == "stretch":
        return np.asarray(image.resize((width, height), Image.BILINEAR))
    by_width = (image.width * height > width * image.height) == (fit == "pad")
    size = (width, image.height * width / image.width) if by_width else (image.width * height / image.height, height)
    scaled, canvas = (
        image.resize([max(1, round(side)) for side in size], Image.BILINEAR),
        Image.new("RGB", (width, height)),
    )
    canvas.paste(scaled, (int((width - scaled.width) / 2), int((height - scaled.height) / 2)))
    return np.asarray(canvas)


@given(st.tuples(*[st.integers(5, 40)] * 4), st.sampled_from(["stretch", "pad", "crop"]))
def test_frames_are_fitted_as_pillow_would(sizes, fit):
    frames = np.random.default_rng(0).integers(1, 256, (2, *sizes[:2], 3), np.uint8)
    files = [io.BytesIO(), io.BytesIO()]
    for frame, file in zip(frames, files):
        Image.fromarray(frame).save(file, "PNG")
    seen = {"raw": frames, "planar": frames.transpose(0, 3, 1, 2), "png": [file.getvalue() for file in files]}
    reader = fb.read_arrays({"obs": seen, "action": [0, 1]}, image_size=sizes[2:], fit=fit)
    wanted = torch.from_numpy(np.stack([fitted_by_pillow(frame, *sizes[2:], fit) for frame in frames]))
    for rows in (next(reader), reader.as_buffer()[:]):
        assert torch.equal(rows["obs", "raw"], wanted)
        assert torch.equal(rows["obs", "png"], wanted)
        assert torch.equal(rows["obs", "planar"], wanted.permute(0, 3, 1, 2))


def test_depths_are_not_blended_and_other_matrices_are_left_alone():
    depth = np.tile(np.array([1, 9], np.float32), (2, 40, 30))
    seen = {"rgb": np.full((2, 40, 60, 3), 0.5, np.float32), "depth": depth, "points": np.ones((2, 1024, 3))}
    seen["tokens"] = np.ones((2, 64, 48), np.float32)
    reader = fb.read_arrays({"obs": seen, "action": [0, 1]}, image_size=(14, 21))
    rows = next(reader)
    shapes = {name: tuple(leaf.shape[1:]) for name, leaf in rows["obs"].items()}
    assert shapes == {"rgb": (14, 21, 3), "depth": (14, 21), "points": (1024, 3), "tokens": (64, 48)}
    assert rows["obs", "depth"].unique().tolist() == [1, 9]
    assert rows["obs", "rgb"].unique().tolist() == [0.5]
    same([reader.as_buffer()[:].exclude("index")], [rows])


def test_a_fit_needs_a_size():
    with pytest.raises(ValueError, match="pass image_size"):
        fb.read_arrays({"obs": [1.0], "action": [0]}, fit="pad")
    with pytest.raises(ValueError, match="fit must be"):
        fb.read_arrays({"obs": [1.0], "action": [0]}, image_size=(4, 4), fit="zoom")
