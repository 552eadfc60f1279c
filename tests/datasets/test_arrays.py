"""`read_arrays`, and formats of a user's own. The wanted rows are worked out by hand."""

import io
import json
import pickle

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from tensordict import TensorDict

import fastrl_buffers as fb
from fastrl_buffers.cli import main
from tests.support.arrays import as_hdf5, as_npz, columns, containers, remedies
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


def test_a_jump_beside_timeouts_ends_an_episode_too():
    seen = np.float32([0, 1, 2, 10, 11, 12])
    arrays = D4RL | {"observations": seen, "next_observations": seen + 1, "terminals": np.zeros(6)}
    source = fb.read_arrays(arrays | {"timeouts": np.arange(6) == 5})
    assert column(fb.Returns(source, gamma=1), "return_to_go") == [3, 2, 1, 3, 2, 1]


@pytest.mark.parametrize("has_timeouts", [False, True])
@pytest.mark.parametrize(
    "saved",
    [
        lambda values: values.astype(np.float32),
        lambda values: values.astype(np.float16),
        lambda values: values.round(2),
        lambda values: values + np.random.default_rng(1).normal(0, 0.05, values.shape),
        lambda values: np.where(np.arange(3) == 1, np.nan, values),
    ],
    ids=["float32", "float16", "two decimals", "noise", "NaN"],
)
def test_rounding_and_noise_are_no_jumps(saved, has_timeouts):
    walks = np.random.default_rng(0).normal(0, 0.1, (6, 501, 3)).cumsum(1) + 20 * (np.arange(6) % 2)[:, None, None]
    seen, following = walks[:, :-1].reshape(-1, 3), saved(walks[:, 1:].reshape(-1, 3))
    seen = np.where(np.isnan(following), np.nan, seen)
    arrays = {"observations": seen, "next_observations": following, "actions": np.zeros(3000)}
    source = fb.read_arrays(arrays | ({"timeouts": np.arange(3000) % 1500 == 1499} if has_timeouts else {}))
    assert np.flatnonzero(column(source, "truncated")).tolist() == list(range(499, 3000, 500))


def test_shuffled_transitions_are_not_chained():
    seen = np.random.default_rng(0).permutation(200) * 2.0
    arrays = {"observations": seen, "next_observations": seen + 1, "actions": seen, "timeouts": np.zeros(200)}
    assert column(fb.read_arrays(arrays), "step_id") == [0] * 200


def test_terminals_without_rewards_fit_two_layouts_and_both_remedies_work():
    arrays = {"observations": SEEN, "actions": -SEEN, "terminals": np.float32([0, 0, 1, 0, 0, 1])}
    found = [
        columns(fb.read_arrays(arrays, **remedy), "obs", "next_obs", "terminated", "truncated")
        for remedy in remedies(arrays)
    ]
    assert found == [
        [[0, 1, 2, 3, 4, 5], [1, 2, 2, 4, 5, 5], [0, 0, 1, 0, 0, 1], [0] * 6],
        [[0, 1, 3, 4], [1, 2, 4, 5], [0] * 4, [0, 1, 0, 1]],
    ]
    assert fb.read_arrays(arrays, rename={"terminals": "terminated"}).rows == 6


ENDS = np.arange(6) % 3 == 2


@pytest.mark.parametrize(
    ("more", "returns"),
    [
        ({"rew": np.ones(6), "done": ENDS}, [3, 3]),
        ({"Rewards": np.ones(6), "time_outs": ENDS}, [3, 3]),
        ({"rewards": np.ones(6), "terminals": ENDS & False, "is_last": ENDS}, [3, 3]),
        ({"is_first": np.roll(ENDS, 1)}, [0, 0]),
        ({"episode_index": np.arange(6) // 3}, [0, 0]),
        ({"traj_ends": [3, 6]}, [0, 0]),
        ({"episode_ends": ENDS}, [0, 0]),
        ({"indices": [3]}, [0, 0]),
        ({"rewards": np.ones(6), "terminals": ENDS, "masks": np.ones(6)}, [2, 2]),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_arrays_that_look_like_ends_or_rewards_are_refused_with_remedies_that_work(more, returns):
    arrays = {"observations": SEEN, "actions": SEEN} | more
    if_so, if_not = (fb.read_arrays(arrays, **remedy) for remedy in remedies(arrays))
    assert [row["return"] for row in if_so.episode_table()] == returns
    assert sum(map(len, if_not)) == 6


def test_done_beside_timeouts_is_not_advised_to_terminate_at_a_time_limit():
    arrays = {"observations": SEEN, "actions": SEEN, "done": ENDS, "timeouts": np.arange(6) == 5}
    source = fb.read_arrays(arrays, **remedies(arrays)[0])
    assert columns(source, "terminated", "truncated") == [[0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1]]


def test_flags_for_each_agent_are_refused():
    with pytest.raises(ValueError, match="its dones/red is nested"):
        fb.read_arrays({"observations": SEEN, "actions": SEEN, "dones": {"red": ENDS, "blue": ENDS}})


@pytest.mark.parametrize(
    "more",
    [{"masks": np.ones((6, 4))}, {"indices": np.arange(6)}, {"reward_ctrl": np.ones(6)}, {"done": ENDS}],
    ids=" ".join,
)
def test_an_array_that_is_merely_unusual_is_a_column(more):
    assert set(more) <= set(next(fb.read_arrays(D4RL | more)).keys())


def test_a_named_layout_must_exist_and_fit():
    with pytest.raises(ValueError, match=r"layout must be one of .*'ogbench'"):
        fb.read_arrays(D4RL, layout="OGBench")
    for layout in ("rlds", "robomimic"):
        with pytest.raises(ValueError, match=f"layout='{layout}'.*name another"):
            fb.read_arrays(D4RL, layout=layout)


def test_ogbenchs_masks_terminate_inside_a_trajectory():
    arrays = {"observations": SEEN, "next_observations": SEEN + 1, "actions": SEEN, "rewards": -np.ones(6)}
    source = fb.read_arrays(arrays | {"masks": [1.0, 0, 1, 1, 1, 0], "terminals": ENDS})
    assert columns(source, "terminated", "truncated") == [[0, 1, 0, 0, 0, 1], [0, 0, 1, 0, 0, 0]]


def test_an_unfinished_rlds_episode_keeps_its_last_step():
    steps = {"observation": SEEN, "action": SEEN, "is_first": np.roll(ENDS, 1), "is_last": np.arange(6) == 2}
    found = columns(fb.read_arrays({"steps": steps}), "obs", "next_obs", "final_obs_missing", "truncated")
    assert found == [[0, 1, 3, 4, 5], [1, 2, 4, 5, 5], [0, 0, 0, 0, 1], [0, 1, 0, 0, 1]]


def test_imitations_terminal_terminates_if_the_user_says_so():
    arrays = {"obs": SEEN, "acts": SEEN[:4], "indices": [1], "terminal": [True, False]}
    assert column(fb.read_arrays(arrays), "terminated") == [0] * 4
    assert column(fb.read_arrays(arrays, rename={"terminal": "terminated"}), "terminated") == [1, 0, 0, 0]


def jpegs(colours):
    """As ALOHA's recorder writes them: OpenCV takes the first channel for blue."""
    files = []
    for red, green, blue in colours:
        Image.new("RGB", (48, 32), (blue, green, red)).save(data := io.BytesIO(), "JPEG", quality=95)
        files.append(data.getvalue())
    return files


def padded(files):
    return np.stack([np.frombuffer(file.ljust(900, b"\0"), np.uint8) for file in files])


def of_any_length(files):
    return np.fromiter((np.frombuffer(file, np.uint8) for file in files), h5py.vlen_dtype(np.uint8))


@pytest.mark.parametrize(
    ("packed", "store"), [(padded, as_hdf5), (np.array, as_hdf5), (of_any_length, as_hdf5), (np.array, as_npz)]
)
def test_alohas_jpeg_cameras_are_decoded_in_their_true_colours(packed, store, tmp_path):
    colours = [(200, 60 * step, 10) for step in range(4)]
    arrays = {"observations/qpos": SEEN[:4], "action": SEEN[:4], "compress_len": np.ones((4, 4))}
    file = store(arrays | {"observations/images/top": packed(jpegs(colours))}, tmp_path)
    steps = next(fb.read_arrays(file))
    assert (steps["obs", "images", "top"].shape, "compress_len" in steps) == ((4, 32, 48, 3), False)
    assert np.abs(steps["obs", "images", "top"][:, 9, 9].numpy() - np.array(colours)).max() <= 2
    assert next(fb.read_arrays(file, layout="steps"))["obs", "images", "top"][0, 9, 9, 2] > 190


def test_a_damaged_frame_is_named_and_can_be_left_out():
    first, second = jpegs([(0, 0, 0)] * 2)
    arrays = {"observations": {"qpos": SEEN[:2], "top": [first, second[:200]]}, "action": SEEN[:2]}
    with pytest.raises(ValueError, match=r"observations/top has no sound image in row 1.*keys="):
        next(fb.read_arrays(arrays))
    assert len(next(fb.read_arrays(arrays, keys=[("obs", "qpos")]))) == 2


@containers
def test_an_array_that_is_left_out_is_listed_and_is_an_error_if_it_was_asked_for(store, tmp_path):
    more = {"goal": np.zeros(2), "words": np.array([b"go"] * 6), "metadata/seed": np.array(7)}
    source = store(D4RL | more, tmp_path)
    left_out = {"goal": "has 2 rows, but there are 6 actions", "words": "is text"}
    assert fb.read_arrays(source).metadata == {"seed": 7, "left_out": left_out}
    with pytest.raises(ValueError, match="its goal has 2 rows"):
        fb.read_arrays(source, keys=["goal"])


def test_an_observation_is_never_left_out_unasked():
    arrays = {"observations": {"state": SEEN, "points": [np.zeros(n) for n in range(6)]}, "actions": SEEN}
    with pytest.raises(ValueError, match=r"observations/points is no plain array.*keys="):
        fb.read_arrays(arrays)
    assert fb.read_arrays(arrays, keys=[("obs", "state")]).rows == 6


def test_maniskills_states_have_their_next_values_and_can_be_the_observation():
    arrays = {"traj_0": {"obs": {}, "actions": SEEN[:2], "env_states": {"cube": SEEN[:3]}}, "notes": [1]}
    source = fb.read_arrays(arrays, rename={"env_states": "obs"})
    assert (columns(source, ("next_obs", "cube")), list(source.metadata["left_out"])) == ([[1, 2]], ["notes"])
    arrays["traj_0"]["obs"] = SEEN[:3]
    assert columns(fb.read_arrays(arrays), ("env_states", "cube"), ("next_env_states", "cube")) == [[0, 1], [1, 2]]


@pytest.mark.parametrize(("number", "message"), [(0, "episode 1 lacks rewards"), (1, "rewards is not in the first")])
def test_groups_that_differ_in_their_arrays_are_refused(number, message):
    arrays = {f"traj_{each}": {"obs": SEEN, "actions": SEEN} for each in range(2)}
    arrays[f"traj_{number}"]["rewards"] = np.ones(6)
    with pytest.raises(ValueError, match=message):
        list(fb.read_arrays(arrays))


@containers
@pytest.mark.parametrize(
    "saved",
    [
        lambda values: values.astype(">f8"),
        lambda values: values.reshape(6, -1).astype(np.float32),
        lambda values: np.asfortranarray(values.astype(np.int16)),
    ],
    ids=["big-endian", "columns of floats", "Fortran order"],
)
def test_arrays_read_the_same_however_they_were_saved(saved, store, tmp_path):
    arrays = D4RL | {"observations": np.arange(18).reshape(6, 3)}
    keys = ("obs", "next_obs", "action", "reward", "terminated", "truncated")
    source = fb.read_arrays(store({name: saved(values) for name, values in arrays.items()}, tmp_path))
    assert columns(source, *keys) == columns(fb.read_arrays(arrays), *keys)


@containers
def test_arrays_without_rows_have_no_episodes(store, tmp_path):
    assert list(fb.read_arrays(store({name: values[:0] for name, values in D4RL.items()}, tmp_path))) == []


def test_any_mapping_will_do(tmp_path):
    wanted = columns(fb.read_arrays(D4RL), "next_obs", ("info", "qpos"))
    with np.load(as_npz(D4RL | {"extra": np.array([{}])}, tmp_path)) as npz, h5py.File(as_hdf5(D4RL, tmp_path)) as hdf5:
        sources = [fb.read_arrays(mapping) for mapping in (npz, hdf5, TensorDict(D4RL, [6]))]
    assert [columns(source, "next_obs", ("info", "qpos")) for source in sources] == [wanted] * 3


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
    assert "--rename done=terminated" in capsys.readouterr().err
    rename = ["--rename", "states=obs", "moves=action", "done=terminated"]
    assert main(["audit", file, *rename]) in (0, 3)
    assert main(["convert", file, str(tmp_path / "out"), *rename]) == 0
    assert columns(fb.read_minari(tmp_path / "out"), "next_obs", "terminated") == [[1, 2, 3, 4, 5], [0, 0, 0, 0, 1]]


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
    [
        ({"rewards": np.ones(4)}, "rewards has 4 rows"),
        ({"timeouts": np.ones(2)}, "timeouts has 2 rows"),
        ({"terminals": np.arange(6)}, "terminals must be one 0 or 1"),
        ({"terminals": np.full(6, np.nan)}, "terminals must be one 0 or 1"),
        ({"terminals": np.ones((6, 2))}, "terminals must be one 0 or 1"),
        ({"episode_ends": [4, 2]}, "episode_ends must rise"),
        ({"episode_ends": [2, 7]}, "episode_ends must rise"),
    ],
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
