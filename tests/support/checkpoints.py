"""Checks of a checkpoint's folder, and the stored runs."""

import json
import tarfile
from pathlib import Path

import torch

import fastrl_buffers as fb


def strays(folder):
    """Returns the data files and unfinished manifests in the folder that no manifest refers to."""
    used = {name for file in folder.glob("*.json") for name in json.loads(file.read_bytes())["content"]["files"]}
    return {file.relative_to(folder).as_posix() for file in [*folder.glob("data/*"), *folder.glob("*.partial")]} - used


def extras(folder):
    """Returns the `extra` of each of the folder's checkpoints, oldest first."""
    return [fb.load(None, file) for file in sorted(folder.glob("checkpoint-*.json"))]


def unpacked(name, folder):
    """Returns the folder, with the files of the stored archive of that name."""
    with tarfile.open(Path(__file__).parents[1] / "stored" / name) as archive:
        archive.extractall(folder, filter="data")
    return folder


def stored_run(folder, n=3, env="CartPole-v1", steps=30):
    """The run in `run_v2.tar.xz`, which 0.1.0 saved, and in `run_v3.tar.xz`. Its model is NaN from step 20 on."""
    stepper = fb.GymStepper(env, seed=0, max_steps=steps, resume="replay")
    buffer = fb.ReplayBuffer(50, sampler=fb.Prioritized(), unit=fb.NStep(n), seed=0)

    def extra():
        return {"steps": stepper.steps, "model": torch.full((2,), 1 if stepper.steps < 20 else torch.nan)}

    return fb.Checkpointer(fb.Store(stepper, buffer), folder, every=10, keep=3, extra=extra)
