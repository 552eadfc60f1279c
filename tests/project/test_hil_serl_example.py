"""The example in which a robot learns online. `python -m benchmarks.learn hil_serl` shows that it learns."""

import shutil
import signal
import subprocess
import sys
import time
from argparse import Namespace
from contextlib import ExitStack

import pytest
import torch

import fastrl_buffers as fb
from fastrl_buffers.examples import hil_serl


@pytest.fixture
def start(tmp_path):
    """Starts a command of a copy of the example, and kills it at the test's end."""
    script = shutil.copy(hil_serl.__file__, tmp_path / "mine.py")
    with ExitStack() as stack:

        def start(*flags):
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            process = stack.enter_context(subprocess.Popen([sys.executable, script, *flags], cwd=tmp_path, **output))
            stack.callback(process.kill)
            return process

        yield start


def test_the_learner_refuses_demos_of_another_rate(tmp_path):
    fb.write_lerobot(hil_serl.robot(0, max_steps=5), tmp_path / "fast", 30, hil_serl.TASK)
    with pytest.raises(SystemExit, match=r"--demos .*fast: source has fps=30, .* rate=10"):
        hil_serl.demonstrations(Namespace(demos=tmp_path / "fast", seed=0))


def read_until(process, text):
    printed = ""
    while text not in printed:
        line = process.stdout.readline()
        assert line, printed
        printed += line


def transitions(rows):
    return rows.select("obs", "action", "reward", "next_obs", "terminated", "step_id", "info").to_dict()


@pytest.mark.long
def test_a_learner_that_is_killed_resumes_with_each_of_the_actors_episodes_once(start, tmp_path):
    run = tmp_path / "plug-run"
    learner, actor = start("learner"), start("actor")
    read_until(learner, "update 400:")
    learner.kill()
    learner.wait()
    saved, rows_saved = fb.load(None, run / "checkpoint")["sac"], len(fb.open_buffer(run / "checkpoint", 0))
    version = fb.Weights(run / "weights").load_into(hil_serl.Policy())

    rows_at_kill = fb.read_lerobot(run / "episodes").rows
    while actor.poll() is None and fb.read_lerobot(run / "episodes").rows == rows_at_kill:
        time.sleep(0.2)
    actor.send_signal(signal.SIGINT)
    assert actor.stdout.read().endswith("the same command resumes the run\n")
    assert actor.wait() == 130

    printed = start("learner", "--updates", "410").stdout.read()
    assert f"starting at update {saved['updates']}, with {rows_saved} steps" in printed
    assert printed.splitlines()[-1].startswith("evaluation return: ")

    episodes, recorded = (fb.fill(fb.read_lerobot(run / name))[:] for name in ("episodes", "demos"))
    online, demos = (fb.open_buffer(run / "checkpoint", which)[:] for which in (0, 1))
    interventions = episodes[episodes["info", "intervened"]]
    assert rows_saved < len(episodes)
    assert 0 < len(interventions) < len(episodes)
    torch.testing.assert_close(transitions(online), transitions(episodes), rtol=0, atol=0)
    torch.testing.assert_close(transitions(demos), transitions(torch.cat([recorded, interventions])), rtol=0, atol=0)

    moved = (episodes["obs", "state"] + 0.05 * episodes["action"]).clamp(torch.zeros(3), torch.tensor([1, 1, 0.4]))
    torch.testing.assert_close(episodes["next_obs", "state"], moved)  # So the person's actions were recorded.

    published, sac = hil_serl.Policy(), hil_serl.SAC()
    assert fb.Weights(run / "weights").load_into(published) > version > 0
    sac.load_state_dict(fb.load(None, run / "checkpoint")["sac"])
    assert sac.updates == 410
    torch.testing.assert_close(published.state_dict(), sac.policy.state_dict(), rtol=0, atol=0)
