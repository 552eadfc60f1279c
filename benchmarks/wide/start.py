"""A new process."""

import compileall
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import fastrl_buffers as fb

from .common import new_path
from .timing import job, reported

STARTS = {
    "import": "",
    "readme": "b = fb.ReplayBuffer(100_000, sampler=fb.Prioritized()); s = fb.GymStepper('CartPole-v1', num_envs=8)\n"
    "x = next(fb.ExperienceReplay(fb.StepMerger(s), b, 256, warmup=1000)); b.update_priority(x['index'], x['reward'])",
    "uniform": "b = fb.ReplayBuffer(1000); b.add(rows); b.sample(32)",
    "prioritized": "b = fb.ReplayBuffer(1000, sampler=fb.Prioritized()); b.add(rows)\n"
    "x = b.sample(32); b.update_priority(x['index'], x['reward'])",
    "compressed": "b = fb.ReplayBuffer(1000, compress=True); f = torch.zeros(100, 4, 84, 84).byte()\n"
    "b.add(rows | {'obs': f, 'next_obs': f}); b.sample(32)",
    "sequences": "b = fb.ReplayBuffer(1000, unit=fb.Sequences(8)); b.add(rows); b.sample(32)",
}


@job(("cold", "readme"), slow=[("warm", "import"), ("warm", "readme"), *(("cold", name) for name in [*STARTS][2:])])
def start(cache_state, what):
    """From a new interpreter to the first batch. Peer: SB3's, with its import."""

    def run(code, **variables):
        code = f"import time, torch\n{code}\nprint(time.process_time())"
        done = subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True, check=True)
        reported.seconds += float(done.stdout.split()[-1])

    compileall.compile_dir(Path(fb.__file__).parent, quiet=1)  # An installer does so, and has done so for the peer.
    rows = "z = torch.zeros(100); rows = dict(obs=z, next_obs=z, reward=z, terminated=z > 0, truncated=z > 0)"

    def ours():
        folder = {"NUMBA_CACHE_DIR": str(new_path())} if cache_state == "cold" else {}  # An empty one for each round.
        run(f"import fastrl_buffers as fb\n{rows}\n{STARTS[what]}", **folder)

    if cache_state == "warm":
        ours()
    peer = (
        "import gymnasium as gym, numpy as np; from stable_baselines3.common.buffers import ReplayBuffer\n"
        "e = gym.make('CartPole-v1'); b = ReplayBuffer(1000, e.observation_space, e.action_space, 'cpu')\n"
        "o = e.reset()[0]; b.add(o, o, np.zeros(1), 0, False, [{}]); b.sample(32)"
    )
    return ours, partial(run, peer), reported
