"""Two real ranks of a gloo group, in processes of their own."""

import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from torch import distributed

import fastrl_buffers as fb
from tests.support.envs import Party


def numbers():
    buffer = fb.ReplayBuffer(64, seed=0)
    buffer.add({"x": torch.arange(64)})
    return buffer


def work_of_a_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    early = fb.Epochs(numbers(), 8)
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for refused in (lambda: next(early), lambda: fb.Epochs(numbers(), 8, seed=0)):
        with pytest.raises(ValueError, match="Epochs runs on 2 ranks"):
            refused()
    with pytest.raises(ValueError, match="pass sync=True"):
        fb.UpdateNormalizer([], fb.Normalizer(1))

    norm = fb.Normalizer(1)
    list(fb.UpdateNormalizer([{"obs": torch.arange(3.0 + rank)[:, None] + 10 * rank}] * 2, norm, sync=True))
    with fb.AsyncStepper("CartPole-v1", num_envs=2, min_ready=2, seed=0, start_method="fork") as workers:
        in_workers = next(workers).to_dict()
    results = {
        "steps": next(fb.GymStepper("CartPole-v1", num_envs=2, seed=0)).to_dict(),
        "workers": in_workers,
        "agents": next(fb.MultiAgentStepper(Party))["env_id"],
        "own lanes": fb.GymStepper("CartPole-v1", first_env_id=0).first_env_id,
        "sample": numbers().sample(16)["x"],
        "all rows": len(next(fb.Epochs(numbers(), 64, world_size=1))),
        "scores": fb.evaluate("CartPole-v1", seed=0)["return"],
        "norm": norm.state_dict(),
    }
    torch.save(results, folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.long
def test_ranks_have_lanes_and_samples_of_their_own_and_one_set_of_statistics(tmp_path):
    torch.multiprocessing.start_processes(work_of_a_rank, (tmp_path,), 2, start_method="spawn")
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    one_process = next(fb.GymStepper("CartPole-v1", num_envs=4, seed=0))
    for name in ("steps", "workers"):
        for key in ("env_id", "obs"):
            assert torch.equal(torch.cat([first[name][key], second[name][key]]), one_process[key])
    assert not set(first["agents"].tolist()) & set(second["agents"].tolist())
    assert not torch.equal(first["sample"], second["sample"])
    assert torch.equal(first["scores"], second["scores"])
    assert (second["own lanes"], second["all rows"]) == (0, 64)
    values = torch.tensor([0, 1, 2, 10, 11, 12, 13] * 2).double()[:, None]
    wanted = {"mean": values.mean(0), "var": values.var(0, correction=0), "count": torch.tensor(14)}
    for results in (first, second):
        torch.testing.assert_close(dict(results["norm"]), wanted)


def test_the_state_of_one_ranks_epochs_serves_the_other(tmp_path):
    def epochs(rank):
        return fb.Epochs(numbers(), 8, epochs=2, seed=0, rank=rank, world_size=2)

    next(first := epochs(0))
    fb.save(first, tmp_path)
    fb.load(loaded := epochs(1), tmp_path)
    assert [batch["x"].tolist() for batch in loaded] == [batch["x"].tolist() for batch in epochs(1)][1:]


def ppo_on_two_ranks(folder, port):
    command = [sys.executable, "-m", "fastrl_buffers.examples.ppo_ddp", "--steps=2048", "--save-every=32"]
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    return [
        subprocess.Popen(
            [*command, f"--checkpoint={folder}"],
            env=os.environ | group | {"RANK": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.long
def test_ppo_on_two_ranks_resumes_after_a_kill_to_the_same_weights(tmp_path):
    ranks = ppo_on_two_ranks(tmp_path / "killed", free_port())
    while ranks[0].poll() is None and not (tmp_path / "killed/b").exists():
        time.sleep(0.002)
    for process in ranks:
        process.kill()
        process.communicate()
    assert [process.returncode for process in ranks] == [-signal.SIGKILL] * 2

    saves = []
    for folder in (tmp_path / "killed", tmp_path / "whole"):
        ranks = ppo_on_two_ranks(folder, free_port())
        printed = [process.communicate()[0] for process in ranks]
        assert [process.returncode for process in ranks] == [0, 0]
        assert float(printed[0].split()[-1]) > 60  # Random actions score 22.
        saves += [fb.load(None, folder / (folder / "newest").read_text() / f"rank-{rank}") for rank in (0, 1)]
    for saved in saves:
        assert (saved["updates"], saved["agent"]["norm.count"]) == (320, 2 * 1920)
        torch.testing.assert_close(saved["agent"], saves[0]["agent"], rtol=0, atol=0)
