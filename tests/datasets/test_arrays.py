"""`read_arrays`, and formats of a user's own. The wanted rows are worked out by hand."""

import json
import pickle

import h5py
import numpy as np
import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers.cli import main
from tests.support.streams import column

SEEN = np.arange(6, dtype=np.float32)[:, None]
D4RL = {
    "observations": SEEN,
    "actions": -SEEN,
    "rewards": np.ones(6),
    "terminals": np.array([0, 1, 0, 0, 0, 0], bool),
    "timeouts": np.array([0, 0, 0, 1, 0, 0], bool),
    "infos/qpos": 2 * SEEN,
}


def as_hdf5(arrays, folder):
    with h5py.File(folder / "set.hdf5", "w") as file:
        file.update(arrays)
    return folder / "set.hdf5"


def as_npz(arrays, folder):
    np.savez_compressed(folder / "set.npz", **arrays)
    return folder / "set.npz"


containers = pytest.mark.parametrize("store", [lambda arrays, folder: arrays, as_hdf5, as_npz])


def columns(source, *keys):
    rows = torch.cat(list(source))
    return [rows[key].flatten().tolist() for key in keys]


@containers
def test_d4rl_gets_a_next_obs_that_never_crosses_an_end(store, tmp_path):
    source = fb.read_arrays(store(D4RL, tmp_path))
    assert columns(
        pickle.loads(pickle.dumps(source)), "next_obs", "final_obs_missing", "terminated", "truncated", ("info", "qpos")
    ) == [
        [1, 1, 3, 3, 5, 5],
        [0, 1, 0, 1, 0, 1],
        [0, 1, 0, 0, 0, 0],
        [0, 0, 0, 1, 0, 1],
        [0, 2, 4, 6, 8, 10],
    ]
    assert (source.format, [row["return"] for row in source.episode_table()]) == ("D4RL", [2, 2, 2])
    assert [source.stats["obs", name].item() for name in ("mean", "min", "max")] == [2.5, 0, 5]


def test_a_jump_in_the_observations_is_a_time_limit_where_no_flag_tells():
    arrays = {name: D4RL[name] for name in ("observations", "actions", "rewards", "terminals")}
    source = fb.read_arrays(arrays | {"next_observations": np.float32([[1], [9], [3], [4], [9], [6]])})
    assert columns(source, "next_obs", "step_id") == [[1, 9, 3, 4, 9, 6], [0, 1, 0, 1, 2, 0]]


@containers
def test_ogbenchs_terminals_mark_final_observations(store, tmp_path):
    arrays = {"observations": SEEN, "actions": -SEEN, "terminals": np.float32([0, 0, 1, 0, 0, 1])}
    found = columns(fb.read_arrays(store(arrays, tmp_path)), "obs", "next_obs", "action", "terminated", "truncated")
    assert found == [[0, 1, 3, 4], [1, 2, 4, 5], [0, -1, -3, -4], [0] * 4, [0, 1, 0, 1]]


def test_robomimics_demos_come_in_order_with_their_masks(tmp_path):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        for number in (10, 2):
            demo = {"obs/eef": SEEN[:3] + number, "actions": SEEN[:3], "rewards": [0.0, 1, 1], "dones": [0, 1, 1]}
            file.create_group(f"data/demo_{number}").update(demo)
        file["data"].attrs["env_args"] = json.dumps({"env_name": "Lift"})
        file["mask/valid"] = np.array(["demo_10"], "S")
    source = fb.read_arrays(tmp_path / "demos.hdf5")
    assert source.metadata == {"env_args": {"env_name": "Lift"}, "mask": {"valid": [10]}}
    assert columns(source, ("next_obs", "eef"), "terminated") == [[3, 4, 4, 11, 12, 12], [0, 0, 1, 0, 0, 1]]


def test_the_command_renames_audits_and_converts(tmp_path, capsys):
    file = str(as_npz({"states": SEEN, "moves": SEEN[:5], "done": [0, 0, 0, 0, 1]}, tmp_path))
    assert main(["info", file]) == 1
    assert "--rename NAME=obs" in capsys.readouterr().err
    rename = ["--rename", "states=obs", "moves=action", "done=terminated"]
    assert main(["audit", file, *rename]) in (0, 3)
    assert main(["convert", file, str(tmp_path / "out"), *rename]) == 0
    assert columns(fb.read_minari(tmp_path / "out"), "next_obs", "terminated") == [[1, 2, 3, 4, 5], [0, 0, 0, 0, 1]]


@pytest.mark.parametrize(("usual", "own"), [("rewards", "rews"), ("terminals", "done"), ("timeouts", "time_outs")])
def test_an_array_that_seems_to_be_a_missing_one_brings_a_warning(usual, own):
    with pytest.warns(UserWarning, match=f"pass rename={{'{own}'"):
        fb.read_arrays({own if name == usual else name: array for name, array in D4RL.items()})


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_nothing_is_unpickled(tmp_path):
    objects = np.array([Bomb()] * 6)
    assert fb.read_arrays(as_npz(D4RL | {"extra": objects}, tmp_path)).rows == 6
    with pytest.raises(ValueError, match="pickled objects, which are never loaded"):
        fb.read_arrays(as_npz(D4RL | {"observations": objects}, tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"rewards": np.ones(4)}, "rewards has 4 rows"), ({"terminals": np.arange(6)}, "terminals must be one 0 or 1")],
)
def test_an_error_names_the_array_at_fault(change, message, tmp_path):
    with pytest.raises(ValueError, match=rf"set\.hdf5: its {message}"):
        fb.read_arrays(as_hdf5(D4RL | change, tmp_path))


@pytest.mark.parametrize("store", [as_hdf5, as_npz])
def test_a_cut_off_file_is_named(store, tmp_path):
    file = store(D4RL, tmp_path)
    file.write_bytes(file.read_bytes()[:-300])
    with pytest.raises(ValueError, match=rf"{file.name}: .*cut off"):
        list(fb.read_arrays(file))


def test_an_hdf5_file_cannot_lead_to_another(tmp_path):
    (tmp_path / "other").mkdir()
    link = h5py.ExternalLink(as_hdf5(D4RL, tmp_path / "other"), "observations")
    with pytest.raises(ValueError, match=r"set\.hdf5: .*link"):
        list(fb.read_arrays(as_hdf5(D4RL | {"observations": link}, tmp_path)))


class Counting(fb.Dataset):
    def read_episode(self, number):
        return {"state": np.arange(number + 2.0), "action": np.zeros(number + 1)}


def test_a_format_of_ones_own_is_one_method():
    source = Counting("counts", [1, 2, 9], rename={"state": "obs"}, float_dtype=torch.float32)
    assert column(source.without([2]), "next_obs") == [1, 1, 2]
    with pytest.raises(ValueError, match=r"counts: in episode 2, .* has 9 steps"):
        list(source)


def test_defaults_stand_in_for_keys_that_the_demos_lack():
    live = next(fb.read_arrays(D4RL)).set(("info", "intervened"), torch.zeros(2, dtype=torch.bool))
    with pytest.raises(ValueError, match="defaults"):
        fb.fill(fb.read_arrays(D4RL), like=live)
    buffer = fb.fill(fb.read_arrays(D4RL), like=live, defaults={("info", "intervened"): True})
    assert buffer[:]["info", "intervened"].tolist() == [True] * 6
