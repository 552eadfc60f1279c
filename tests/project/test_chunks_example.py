"""The example that clones one policy from several robots."""

import multiprocessing
import os
import signal
import sys

import h5py
import pytest
import torch
from torch import distributed

import fastrl_buffers as fb
from fastrl_buffers.examples import chunks
from fastrl_buffers.examples._tasks import TASKS


def arguments(flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["chunks", *flags.split()])
        return chunks.parse()


@pytest.fixture
def robots(tmp_path):
    """The flags for a LeRobot dataset, and a folder as ALOHA's recorder writes it."""
    frames = torch.arange(0, 240, 2, dtype=torch.uint8).view(-1, 1, 1, 1).repeat(1, 48, 64, 3)
    obs = {"images": {"top": frames, "wrist": frames.flip(0)}, "state": torch.rand(120, 5)}
    flat = {"observations": obs, "actions": torch.rand(120, 6), "timeouts": torch.arange(120) % 40 == 39}
    fb.write_lerobot(fb.read_arrays(flat), tmp_path / "robot", fps=10, task="Stack.", video="h264")
    (tmp_path / "aloha").mkdir()
    for number in range(3):
        with h5py.File(tmp_path / "aloha" / f"episode_{number}.hdf5", "w") as file:
            file["observations/images/top"] = frames[:60, :30].numpy()
            file["observations/qpos"], file["action"] = torch.rand(2, 60, 14).double().numpy()
    return f"--demos {tmp_path}/robot {tmp_path}/aloha --weights 3 1 --size 12 20 --fps 50 --task Fold."


def test_it_trains_on_your_own_robots_and_saves_the_policy(robots, tmp_path, capsys):
    chosen = robots.replace("/robot ", "/robot#0,1 ")
    policy = chunks.run(arguments(f"{chosen} --episodes 1 2 --epochs 1 --save {tmp_path}/policy.pt"))
    assert capsys.readouterr().out.splitlines()[-1].startswith("epoch 0: validation loss 0.")
    torch.testing.assert_close(torch.load(tmp_path / "policy.pt"), policy.state_dict())
    assert chunks.read(f"{tmp_path}/robot#0,2", arguments("--episodes 1 2")).episodes == [0, 2]
    assert policy.cameras == [("obs", "images", "top"), ("obs", "images", "wrist")]
    assert policy.widths == {("obs", "qpos"): 14, ("obs", "state"): 5, "action": 14}
    with pytest.raises(SystemExit, match="--weights: ratios must be 2 numbers"):
        chunks.run(arguments(f"{robots} --weights 1"))


@pytest.mark.long
def test_one_policy_does_on_both_robots_what_its_instruction_says(tmp_path, capsys):
    policy = chunks.run(arguments(f"--demos {tmp_path}/demos --epochs 6"))
    assert list(tmp_path.rglob("*.mp4"))
    scores = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if "Reach the" in line]
    assert len(scores) == 4
    assert min(scores) > 0.8
    for robot in range(2):  # The scenes are the same, and the hand may cross one target on its way to the other.
        assert chunks.solved(policy, robot, TASKS[robot], told=TASKS[1 - robot], seed=0) < 0.35


def work_of_a_rank(rank, flags, folder, last_batch):
    """Notes each batch that it learns from, and is killed after the `last_batch`."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    batches = []

    def note(module, inputs):
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            if len(batches) == last_batch:
                distributed.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            batches.append(inputs[0]["index"].tolist())
            torch.save(batches, folder / f"batches-{rank}.pt")

    torch.nn.modules.module.register_module_forward_pre_hook(note)
    torch.save(chunks.run(arguments(flags), rank, 2).state_dict(), folder / f"policy-{rank}.pt")
    distributed.destroy_process_group()


def three_runs(flags, folder):
    """The ranks are forks of this new process, so that torch is imported once."""
    import torch._dynamo  # An optimiser would import it in each fork.

    torch.set_num_threads(1)
    resumable = f"{flags} --checkpoint {folder}/run --save-every 3"
    for name, own, last_batch in (("whole", flags, None), ("killed", resumable, 7), ("resumed", resumable, None)):
        (folder / name).mkdir()
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=work_of_a_rank, args=(rank, own, folder / name, last_batch)) for rank in (0, 1)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(200)
            rank.kill()


@pytest.mark.long
def test_two_ranks_that_are_killed_in_mid_epoch_resume_with_the_same_batches(robots, tmp_path):
    runs = multiprocessing.get_context("spawn").Process(target=three_runs, args=(f"{robots} --epochs 3", tmp_path))
    runs.start()
    runs.join()
    whole, killed, resumed = (
        [torch.load(tmp_path / name / f"batches-{rank}.pt") for rank in (0, 1)]
        for name in ("whole", "killed", "resumed")
    )
    assert len(whole[0]) == 3 * 4
    assert not set(whole[0][0]) & set(whole[1][0])
    for rank in (0, 1):
        assert (killed[rank], resumed[rank]) == (whole[rank][:7], whole[rank][6:])
        policies = torch.load(tmp_path / "whole/policy-0.pt"), torch.load(tmp_path / f"resumed/policy-{rank}.pt")
        torch.testing.assert_close(*policies, rtol=0, atol=0)
