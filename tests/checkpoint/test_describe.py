"""`fastrl-buffers info` on a checkpoint."""

from itertools import islice

import pytest

import fastrl_buffers as fb
from fastrl_buffers.cli import main
from tests.support.graphs import mixed

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_info_lists_a_checkpoints_manifests_extra_stages_and_buffers(tmp_path, capsys):
    list(islice(pipe := mixed(), 3))
    for _ in range(2):
        fb.save(pipe, tmp_path, {"model\x1b": 1}, keep=2)
    assert main(["info", str(tmp_path)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    wanted = ["manifest checkpoint-000002.json", "also kept checkpoint-000001.json", r"extra model\x1b"]
    wanted += ["stages GymStepper -> ExperienceReplay", "buffer 1 70 of 99 rows, Uniform(replacement=True)"]
    assert {*wanted, "obs float32 [4]"} <= set(lines)
