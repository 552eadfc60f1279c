"""What `read_arrays` costs follows what is asked for, whatever a file declares."""

import io
import os
import tracemalloc
import zipfile
from contextlib import contextmanager

import h5py
import numpy as np
import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers.datasets.arrays import npz
from tests.support.arrays import as_hdf5, as_npz, as_plain_npz

files = pytest.mark.parametrize("store", [as_hdf5, as_npz, as_plain_npz])


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """Runs a test also with its npz file counted as too large to be loaded whole."""
    if request.param == "large":
        monkeypatch.setattr(npz, "_SMALL_BYTES", 0)


@contextmanager
def allocating_at_most(nbytes):
    next(fb.read_arrays(random_steps(2, 1, 2)))  # A process's first read loads the kernels.
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < nbytes
    finally:
        tracemalloc.stop()


def random_steps(rows, width, length):
    seen = np.random.default_rng(0).integers(0, 16, (rows, width), np.uint8)
    return {"observations": seen, "actions": np.arange(rows), "timeouts": np.arange(rows) % length == length - 1}


def npz_of_zeros(path, shape, written, fortran_order=False):
    """Its observations declare `shape`, and hold `written` MiB. Each episode has two steps."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open("observations.npy", "w") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": fortran_order, "shape": shape})
            for _ in range(written):
                file.write(bytes(1 << 20))
        for name, values in (("actions", np.zeros(shape[0])), ("timeouts", np.arange(shape[0]) % 2)):
            np.save(data := io.BytesIO(), values)
            archive.writestr(f"{name}.npy", data.getvalue())
    return path


def test_an_npz_is_unpacked_only_as_far_as_it_is_read(tmp_path):
    file = npz_of_zeros(tmp_path / "big.npz", (1024, 1 << 16), 64)
    with allocating_at_most(4 << 20):
        assert next(fb.read_arrays(file))["obs"].shape == (2, 1 << 16)


def test_an_npz_that_must_be_loaded_whole_may_not_expand_without_limit(tmp_path):
    file = npz_of_zeros(tmp_path / "big.npz", (130, 1 << 20), 130, fortran_order=True)
    with allocating_at_most(4 << 20), pytest.raises(ValueError, match=r"Fortran order, so all its 136,314,880 bytes"):
        fb.read_arrays(file)
    with np.load(file) as arrays:
        assert fb.read_arrays(arrays).rows == 130


def test_an_npz_is_not_sized_by_its_declaration(tmp_path):
    with pytest.raises(ValueError, match=r"observations declares the shape .* which the file does not hold"):
        fb.read_arrays(npz_of_zeros(tmp_path / "a.npz", (4, 1 << 40), 1))


@pytest.mark.parametrize(("shape", "message"), [((10**9,), "does not hold"), ((10**12, 0), "limit of 64 GiB")])
@pytest.mark.parametrize("group", ["", "data/demo_0/"])
def test_an_hdf5_file_is_not_sized_by_its_declaration(group, shape, message, tmp_path):
    with h5py.File(tmp_path / "empty.h5", "w") as file:
        for name in ("obs", "actions"):
            file.create_dataset(group + name, shape, "f", chunks=True if all(shape) else None)
    with allocating_at_most(4 << 20), pytest.raises(ValueError, match=message):
        fb.read_arrays(tmp_path / "empty.h5")


def test_the_number_of_episodes_is_limited():
    every_row = np.broadcast_to(True, 10**9)
    with pytest.raises(ValueError, match="timeouts gives more than the limit of 10,000,000 episodes"):
        fb.read_arrays({"observations": every_row, "actions": every_row, "timeouts": every_row})


@files
@pytest.mark.parametrize("length", [7, 3000])
@pytest.mark.usefixtures("any_size")
def test_episodes_come_whole_in_any_order(store, length, tmp_path):
    arrays = random_steps(6000, 100, length)
    file, numbers = store(arrays, tmp_path), np.arange(6000 // length)
    for order in (numbers, np.random.default_rng(0).permutation(numbers)[:60], [1, 1, 0]):
        rows = (length * np.array(order)[:, None] + np.arange(length)).ravel()
        steps = torch.cat(list(fb.read_arrays(file, order)))
        assert np.array_equal(steps["obs"], arrays["observations"][rows])
        assert np.array_equal(steps["action"], rows)


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="it needs Linux's count of the bytes read")
@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.usefixtures("any_size")
def test_a_pass_over_a_compressed_npz_reads_it_about_once_or_twice(is_shuffled, tmp_path):
    file = as_npz(random_steps(400, 20_000, 10), tmp_path)
    source = fb.read_arrays(file, np.random.default_rng(0).permutation(40) if is_shuffled else None)
    next(fb.read_arrays(file, [0]))  # It loads the modules and kernels.
    before = bytes_read()
    assert sum(map(len, source)) == 400
    assert bytes_read() - before < (4 if is_shuffled else 2) * file.stat().st_size


@pytest.mark.parametrize("store", [as_npz, as_plain_npz])
def test_a_changed_byte_in_an_npz_is_noticed(store, tmp_path):
    file = store(random_steps(400, 10_000, 10), tmp_path)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(ValueError, match=r"set\.npz: .*damaged"):
        list(fb.read_arrays(file))


def test_an_array_does_not_vanish_with_a_damaged_name(tmp_path):
    file = as_npz(random_steps(4, 1, 2), tmp_path)
    before, _, after = file.read_bytes().rpartition(b"timeouts.npy")
    file.write_bytes(before + b"timeouts.npx" + after)
    with pytest.raises(ValueError, match=r"set\.npz: .*damaged"):
        fb.read_arrays(file)


@files
@pytest.mark.parametrize("levels", [34, 3000])
def test_a_name_is_nested_within_a_limit(store, levels, tmp_path):
    arrays = {"observations": np.zeros(4), "actions": np.zeros(4)}
    assert len(next(fb.read_arrays(store(arrays | {"/".join("a" * 33): np.zeros(4)}, tmp_path)))) == 4
    with pytest.raises(ValueError, match=r"set\.\w+: .* 32 "):
        fb.read_arrays(store(arrays | {"/".join("a" * levels): np.zeros(4)}, tmp_path))


def test_a_mapping_that_holds_itself_is_refused():
    arrays = {"observations": np.zeros(4), "actions": np.zeros(4)}
    arrays["again"] = arrays["twice"] = arrays
    with pytest.raises(ValueError, match="or holds itself"):
        fb.read_arrays(arrays)
