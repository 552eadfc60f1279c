"""What errors and the command say of files of other formats, and of text that would steer a terminal."""

import pickle
import shutil
import traceback

import h5py
import numpy as np
import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers.cli import main
from tests.support.datasets import WRITERS, edit_json, varied

ESCAPE = "\x1b[2J\x9b\r"


def write_hdf5(file):
    with h5py.File(file, "w") as root:
        root["observations"] = np.zeros(3)


@pytest.mark.parametrize(
    ("name", "write", "advice"),
    [
        ("a.npy", lambda file: np.save(file, [1]), "numpy.load"),
        ("a.pkl", lambda file: file.write_bytes(pickle.dumps({"x": [1] * 99})), "if you trust it"),
        ("a.pt", lambda file: torch.save({}, file), "torch.load"),
        ("a.zip", lambda file: shutil.make_archive(file.with_suffix(""), "zip", file.parent, "."), "unpack it"),
        ("a.csv", lambda file: file.write_text("obs,action\n1,2\n"), "load it yourself"),
        ("a.json", lambda file: file.write_text("{}"), "load it yourself"),
    ],
)
def test_a_sound_file_of_another_format_is_not_called_damaged(name, write, advice, tmp_path, capsys):
    write(file := tmp_path / name)
    assert main(["info", str(file)]) == 1
    assert advice in capsys.readouterr().err
    for read in (fb.read_demo, fb.read_minari, fb.read_lerobot):
        with pytest.raises((ValueError, FileNotFoundError), match=f"{advice}.* write_minari"):
            read(file)
    with pytest.raises(ValueError, match="is no fastrl_buffers checkpoint"):
        fb.load(None, file)


@pytest.mark.parametrize("name", ["a.h5", "a.hdf5", "a", "a.npz"])
def test_plain_arrays_lead_to_their_reader_and_to_rename(name, tmp_path, capsys):
    file = tmp_path / name
    if name.endswith("npz"):
        np.savez(file, observations=[1])
    else:
        write_hdf5(file)
    assert main(["info", str(file)]) == 1
    assert "--rename NAME=action" in capsys.readouterr().err
    for read in (fb.read_demo, fb.read_minari, fb.read_lerobot):
        with pytest.raises((ValueError, FileNotFoundError), match="use read_arrays"):
            read(file)


@pytest.mark.parametrize("kind", ["lerobot video", "hdf5", "arrow"])
def test_a_part_of_a_dataset_names_its_folder(kind, tmp_path, capsys):
    folder = WRITERS[kind][0](varied(), tmp_path / "set")
    for file in folder.rglob("*.*"):
        if file.is_file():
            assert main(["info", str(file)]) == 1
            assert capsys.readouterr().err.endswith(f"give the folder {folder}\n")


def shown(call, *arguments):
    """What a terminal gets from the error, with its causes."""
    with pytest.raises((ValueError, OSError)) as caught:
        call(*arguments)
    text = "".join(traceback.format_exception(caught.value))
    assert text.replace("\n", "").isprintable()
    return text


@pytest.mark.parametrize(
    "change",
    [
        lambda info: info["features"].update({ESCAPE: {"dtype": "odd", "shape": [1]}}),
        lambda info: info["features"].update({ESCAPE: {"dtype": "int64", "shape": [-1]}}),
        lambda info: info.update(data_path=f"../{ESCAPE}"),
        lambda info: info.update(data_path=f"{{{ESCAPE}}}"),
    ],
)
def test_an_error_escapes_the_text_of_a_dataset(change, tmp_path, capsys):
    edit_json(WRITERS["lerobot"][0](varied(), tmp_path) / "meta/info.json", change)
    assert r"\x1b[2J" in shown(fb.read_lerobot, tmp_path)
    assert main(["info", str(tmp_path)]) == 1
    assert capsys.readouterr().err.removesuffix("\n").isprintable()


def test_a_librarys_error_is_escaped_where_it_is_the_cause(tmp_path):
    fb.write_minari(varied(), tmp_path, data_format="arrow")
    (tmp_path / f"data/0/{ESCAPE}.arrow").write_text("damaged")
    cause, _ = shown(fb.read_minari, tmp_path).split("direct cause")
    assert r"\x1b[2J" in cause


def test_the_name_of_a_file_is_escaped(tmp_path, capsys):
    (folder := tmp_path / ESCAPE).mkdir()
    for call in (fb.read_demo, fb.read_lerobot, fb.read_minari, fb.open_buffer):
        assert r"\x1b[2J" in shown(call, folder)
    (folder / "a.demo").write_bytes(b"\xff")
    assert r"\x1b[2J" in shown(fb.read_demo, folder)
    assert r"\x1b[2J" in shown(fb.write_minari, varied(), folder)
    assert r"\x1b[2J" in shown(fb.save, fb.ReplayBuffer(4), folder / "a.demo")
    fb.write_minari(varied(), folder / "set")
    assert main(["convert", str(folder / "set"), str(folder / "new"), "--to", "minari"]) == 0
    assert r"\x1b[2J" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["info", "one", ESCAPE])
    assert r"\x1b[2J" in capsys.readouterr().err
