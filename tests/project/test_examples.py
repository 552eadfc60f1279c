"""Short runs of the examples. `make learn` has the long ones."""

import importlib
import os
import shutil
import signal
import subprocess
import sys
import time

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers.examples import atari, grpo, ppo


@pytest.fixture
def run(monkeypatch, capsys):
    def run(example, *flags):
        monkeypatch.setattr(sys, "argv", [example, *map(str, flags)])
        importlib.import_module(f"fastrl_buffers.examples.{example}").main()
        printed = capsys.readouterr()
        assert "100%" in printed.err
        label, _, score = printed.out.splitlines()[-1].partition(": ")
        assert label == "evaluation return"
        return float(score)

    yield run
    torch.set_flush_denormal(False)


@pytest.mark.parametrize(("example", "steps"), [("ppo", 8000), ("dqn", 8000)])
@pytest.mark.long
def test_an_example_learns_and_draws_its_curve(run, tmp_path, example, steps):
    assert run(example, "--steps", steps, "--plot", tmp_path / "curve.png") > 80  # Random actions score 22.
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.xdist_group("ray")
@pytest.mark.long
def test_apex_runs_on_ray(run, tmp_path):
    assert run("apex", "--steps", 5000, "--checkpoint", tmp_path) > 0
    saved = fb.load(None, tmp_path)
    assert saved["agent"]["updates"] > 150
    rows = fb.open_buffer(tmp_path, 1)[:]
    assert rows["policy_version"].max() > 100
    assert rows["error"].abs().min() > 0
    assert len(saved["curve"]) > 20


@pytest.fixture
def demos(tmp_path):
    expert = fb.GymStepper("CartPole-v1", lambda obs: (obs[:, 2] + obs[:, 3] > 0).long(), seed=0, max_steps=1000)
    fb.write_minari(expert, tmp_path / "expert-v0")
    return tmp_path / "expert-v0"


@pytest.mark.long
def test_imitation_learns_from_a_dataset_alone(run, demos, tmp_path):
    assert run("imitation", "--demos", demos, "--steps", 8000, "--checkpoint", tmp_path / "run") > 45


def test_imitation_runs_and_refuses_another_envs_dataset(run, demos):
    assert run("imitation", "--demos", demos, "--steps", 160, "--eval-episodes", 1) > 0
    with pytest.raises(SystemExit, match=r"\[4\], but the env has \[6\]"):
        run("imitation", "--demos", demos, "--env", "Acrobot-v1", "--signals", "env", "curiosity", "--clone")


@pytest.mark.long
def test_ppo_learns_continuous_actions(run):
    assert run("ppo", "--env", "fastrl/Walk-v0", "--steps", 20_000) > -1.6  # One full stride scores -1.


@pytest.mark.parametrize("offline", [0, 300])
@pytest.mark.long
def test_sac_learns_with_and_without_offline_rows(run, offline):
    assert run("sac", "--env", "fastrl/Walk-v0", "--steps", 1500, "--offline", offline) > -1.4


def test_atari_ends_episodes_at_lost_lives_but_reports_true_scores():
    gym.register_envs(ale_py)
    envs, games = atari.make_envs("ALE/SpaceInvaders-v5", 1), []
    stats = fb.EpisodeStats(fb.GymStepper(envs, seed=0, max_steps=1200, info={"lives": 0}), games.append)
    rows = torch.cat(list(fb.EpisodicLife(stats)))
    first_game = rows[rows["episode_id"] == 0]
    assert first_game["info", "lives"][first_game["terminated"]].tolist() == [2, 1, 0]
    assert games[0]["return"] == first_game["reward"].sum() >= 5 * first_game["reward"].count_nonzero() > 0


@pytest.mark.long
def test_atari_learns_to_catch(run):
    assert run("atari", "--env", "Catch-v0", "--steps", 5000) > 30  # Random actions score 2.


@pytest.mark.long
def test_recurrent_ppo_learns_without_velocities(run):
    assert run("recurrent_ppo", "--steps", 30_000) > 80  # The plain example stays below 60.


@pytest.mark.long
def test_grpo_goes_from_under_20_to_over_90_percent_right(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["grpo", "--steps", "25000", "--eval-episodes", "300"])
    grpo.main()
    before, *_, after = capsys.readouterr().out.splitlines()
    assert float(before.removeprefix("evaluation return of the untrained model: ")) < 20
    assert float(after.removeprefix("evaluation return: ")) > 90


def test_grpo_resumes_exactly_from_the_middle_of_a_rollout(run, tmp_path, monkeypatch):
    flags = "--steps", 512, "--save-every", 256, "--eval-episodes", 2, "--checkpoint"
    loss, batches, stop_at = grpo.loss, [], None

    def watched_loss(model, batch, entropy_bonus):
        if len(batches) == stop_at:
            raise KeyboardInterrupt
        batches.append(batch["action"].tolist())
        return loss(model, batch, entropy_bonus)

    monkeypatch.setattr(grpo, "loss", watched_loss)
    run("grpo", *flags, tmp_path / "whole")
    whole, batches, stop_at = batches, [], len(batches) - 3
    with pytest.raises(SystemExit, match="130"):
        run("grpo", *flags, tmp_path / "stopped")
    batches, stop_at = [], None
    run("grpo", *flags, tmp_path / "stopped")
    assert 3 <= len(batches) < len(whole)
    assert batches == whole[-len(batches) :]
    found, wanted = (fb.load(None, tmp_path / name)["model"] for name in ("stopped", "whole"))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_ppo_on_mujoco_normalises_and_logs(run, tmp_path):
    flags = "--env", "Hopper-v5", "--steps", 300, "--eval-episodes", 1
    assert run("ppo", *flags, "--checkpoint", tmp_path, "--log", tmp_path / "log.csv") > 0
    saved = fb.load(None, tmp_path)
    assert saved["agent"]["norm.count"] == 300
    assert np.loadtxt(tmp_path / "log.csv", delimiter=",", skiprows=1) == pytest.approx(saved["curve"])


def test_a_checkpoint_of_another_env_with_the_same_spaces_is_refused_and_kept(run, tmp_path):
    flags = "--steps", 20, "--eval-episodes", 1, "--checkpoint", tmp_path
    run("ppo", "--env", "CartPole-v0", *flags)
    with pytest.raises(SystemExit, match="env was CartPole-v0, and is CartPole-v1"):
        run("ppo", *flags)
    assert [file.name for file in tmp_path.glob("*.json")] == ["checkpoint-000001.json"]


@pytest.mark.long
def test_a_copy_of_an_example_runs_and_keeps_its_curve_after_ctrl_c(tmp_path):
    script = shutil.copy(ppo.__file__, tmp_path / "mine.py")
    command = [sys.executable, script, "--checkpoint", "run", "--save-every", "500", "--log", "log.csv"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not list(tmp_path.glob("run/checkpoint-*.json")):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        printed = process.communicate()[1]
    assert process.returncode == 130
    assert printed.endswith("the same command resumes from any save\n")
    assert len(np.loadtxt(tmp_path / "log.csv", delimiter=",", skiprows=1)) > 5


def test_atari_without_ale_names_the_extra(run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(SystemExit):
        run("atari")
    assert "fastrl_buffers[atari]" in capsys.readouterr().err


def test_the_seed_decides_a_run(run):
    flags = "--env", "Pendulum-v1", "--steps", 64, "--eval-episodes", 1
    scores = [run("ppo", *flags, "--seed", seed) for seed in (1, 1, 2)]
    assert scores[0] == scores[1] != scores[2]


@pytest.mark.long
def test_ppo_with_workers_is_the_same_run_in_other_processes(run):
    flags, before = ("--env", "Pendulum-v1", "--steps", 3000), sum(os.times()[2:4])
    alone = run("ppo", *flags)
    assert sum(os.times()[2:4]) == before
    assert run("ppo", *flags, "--workers", 3) == alone
    assert sum(os.times()[2:4]) > before  # The time of child processes that have ended.


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env", "Nowhere-v0"], "--env Nowhere-v0"),
        (["--env", "Pendulum-v1"], "this example needs Discrete"),
        (["--steps", "0"], "--steps and --save-every must be at least 1"),
        (["--plot", "no/such/folder/curve.png"], "a folder that exists"),
    ],
)
def test_wrong_flags_are_refused_before_training(run, capsys, flags, message):
    with pytest.raises(SystemExit):
        run("dqn", *flags)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("example", "steps", "model"), [("ppo", 4000, "agent"), ("dqn", 2400, "agent"), ("sac", 800, "learner")]
)
@pytest.mark.long
def test_a_run_that_is_killed_and_resumed_ends_with_the_same_weights(run, tmp_path, example, steps, model):
    flags = ["--steps", steps, "--save-every", steps // 8, "--checkpoint"]
    command = [sys.executable, "-m", f"fastrl_buffers.examples.{example}", *map(str, flags), tmp_path / "killed"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(tmp_path.glob("killed/checkpoint-00000[2-9].json")):
            time.sleep(0.005)
        process.kill()
    halfway = fb.load(None, tmp_path / "killed")[model]
    assert run(example, *flags, tmp_path / "killed") == run(example, *flags, tmp_path / "whole")
    found, wanted = (fb.load(None, tmp_path / name) for name in ("killed", "whole"))
    torch.testing.assert_close(found[model], wanted[model], rtol=0, atol=0)
    assert not all(map(torch.equal, halfway.values(), wanted[model].values()))
    numbers = [next(tmp_path.glob(f"{name}/*.json")).name for name in ("killed", "whole")]
    assert numbers[0] == numbers[1]  # It did not begin again.
