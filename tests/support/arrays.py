"""Ways to store named arrays for `read_arrays`, and to look at what it gives."""

import ast
import re

import h5py
import numpy as np
import pytest
import torch
import zarr

import fastrl_buffers as fb


def as_mapping(arrays, folder):
    return arrays


def as_hdf5(arrays, folder):
    with h5py.File(folder / "set.hdf5", "w") as file:
        file.update(arrays)
    return folder / "set.hdf5"


def as_npz(arrays, folder):
    np.savez_compressed(folder / "set.npz", **arrays)
    return folder / "set.npz"


def as_plain_npz(arrays, folder):
    np.savez(folder / "set.npz", **arrays)
    return folder / "set.npz"


def as_zarr(arrays, folder, name="set.zarr", **options):
    store = zarr.storage.ZipStore(folder / name, mode="w") if name.endswith(".zip") else folder / name
    group = zarr.open_group(store, mode="w", **options)
    for key, values in arrays.items():
        values = np.asarray(values)
        group.create_array(key, data=values, chunks=(3, *values.shape[1:]))
    group.store.close()
    return folder / name


STORES = [as_mapping, as_hdf5, as_npz, as_plain_npz]
containers = pytest.mark.parametrize("store", STORES)


def columns(source, *keys):
    rows = torch.cat(list(source))
    return [rows[key].flatten().tolist() for key in keys]


def remedies(arrays):
    """The arguments that the refusal of these arrays suggests, in its order."""
    with pytest.raises(ValueError, match=r"layout=|rename=") as caught:
        fb.read_arrays(arrays)
    found = re.findall(r"(layout|rename)=('\w+'|\{.*?\})", str(caught.value))
    return [{name: ast.literal_eval(value)} for name, value in found]
