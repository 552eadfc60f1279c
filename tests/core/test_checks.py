import inspect
from functools import partial

import numpy as np
import pytest

import fastrl_buffers as fb
from tests.support.envs import Counting, Party

COUNTS = (0, -1, 1.5, "3", True, float("inf"), 2**63)
SHARES = (-0.1, 1.1, float("nan"), "0.5", [0.5])
AMOUNTS = (-1, float("inf"), float("nan"), None)
SEEDS = (-1, 0.5, "0")
DEVICES = ("gpu", "cuda:99", 1.5)
WRONG = [
    (
        partial(fb.GymStepper, Counting),
        {"num_envs": COUNTS, "max_steps": COUNTS, "seed": SEEDS, "first_env_id": SEEDS, "device": DEVICES}
        | {"float_dtype": (np.float32, "float32"), "policy": (1,), "action_from_info": (True,)}
        | {"action_mask": (True,), "limits": (True, (-1, 1)), "render": (1, True), "sync_reset": (1,)},
    ),
    (
        partial(fb.AsyncStepper, env=Counting, num_envs=1),
        {"env": (Counting(), [], 5), "num_envs": COUNTS, "num_workers": (*COUNTS, 2), "min_ready": (*COUNTS, 2)}
        | {"timeout": (0, "1"), "restart": (1,), "start_method": ("thread",), "device": DEVICES},
    ),
    (
        partial(fb.MultiAgentStepper, env=Party),
        {"env": ("simple_v3", [], Counting), "joint": (1,), "state": (1,), "num_envs": COUNTS},
    ),
    (partial(fb.Recorder, env=Counting()), {"env": ("CartPole-v1",), "device": DEVICES}),
    (partial(fb.EpisodeStats, []), {"on_episode": (1,), "window": COUNTS}),
    (
        partial(fb.StepMerger, source=[]),
        {"source": (None, "CartPole-v1", {}, Counting()), "n": (*COUNTS, 10**7), "stride": COUNTS}
        | {"gamma": SHARES, "merge": ("sum",), "bootstrap_terminal": (1, [True, 0])},
    ),
    (partial(fb.FrameSkip, []), {"k": (*COUNTS, 10**7)}),
    (partial(fb.NanGuard, []), {"on_error": ("ignore", True), "ignore": (1, [1])}),
    (partial(fb.Interleave), {"sources": ([], None, [1], [{}], fb.Prefetch([]), [[]] * 2)}),
    (partial(fb.timed), {"name": (len, None)}),
    (
        partial(fb.AdvantageBuffer, [], critic=len),
        {"critic": (None,), "size": COUNTS, "gamma": SHARES, "lam": SHARES, "critic_batch_size": COUNTS}
        | {"normalize": ("no",)},
    ),
    (partial(fb.gae, *[None] * 5), {"gamma": SHARES, "lam": SHARES}),
    (
        partial(fb.Minibatcher, [], batch_size=1),
        {"batch_size": COUNTS, "epochs": COUNTS, "sequence_length": COUNTS, "seed": SEEDS},
    ),
    (
        partial(fb.ReplayBuffer, capacity=1),
        {"capacity": COUNTS, "sampler": (fb.Uniform, "prioritized", 0), "device": DEVICES, "seed": SEEDS},
    ),
    (partial(fb.ReplayBuffer(1).sample), {"batch_size": COUNTS}),
    (
        partial(fb.ReplayBuffer, 9),
        {"unit": (fb.Episodes, 4), "optimize_memory": (1,), "frame_axis": (0.5,), "memmap_dir": (True, "")}
        | {"storage_device": DEVICES, "freeze_when_full": (1,)},
    ),
    (
        partial(fb.Sequences, length=1),
        {"length": COUNTS, "burn_in": SEEDS, "stride": COUNTS, "cross_episodes": (1,), "pad": (1,)},
    ),
    (partial(fb.Episodes), {"min_length": COUNTS}),
    (
        partial(fb.Hindsight, compute_reward=len),
        {"compute_reward": (None,), "compute_terminated": (True,), "strategy": ("last",), "ratio": SHARES}
        | {"length": COUNTS},
    ),
    (
        partial(fb.Mixer, buffers=[fb.ReplayBuffer(1), fb.ReplayBuffer(1)], ratios=[1, 1]),
        {"buffers": ([], [1], fb.ReplayBuffer(1)), "ratios": (0.5, [1], [0, 0], [1, -1]), "keys": ([], [1], 1)},
    ),
    (partial(fb.Store, [], buffer=fb.ReplayBuffer(1)), {"buffer": (None,), "where": ("intervened",)}),
    (partial(fb.Batches, buffer=fb.ReplayBuffer(1), batch_size=1), {"buffer": (None,), "batch_size": COUNTS}),
    (partial(fb.Prefetch, []), {"depth": COUNTS}),
    (
        partial(fb.RandomShift, [], keys=["obs"], layout="CHW"),
        {"keys": ([], None), "layout": ("NCHW",), "pad": (*SEEDS, 2**62), "seed": SEEDS},
    ),
    (partial(fb.Uniform), {"replacement": ("no",)}),
    (partial(fb.Prioritized), {"alpha": AMOUNTS, "beta": AMOUNTS, "eps": AMOUNTS, "normalize": (True, "max")}),
    (
        partial(fb.ExperienceReplay, [], buffer=fb.ReplayBuffer(9), batch_size=1),
        {"buffer": (9, []), "batch_size": COUNTS, "warmup": SEEDS, "steps_per_batch": (0, *AMOUNTS)},
    ),
]


@pytest.mark.parametrize(("build", "arguments"), WRONG, ids=[build.func.__name__ for build, _ in WRONG])
def test_the_error_for_a_wrong_argument_names_it(build, arguments):
    for name, values in arguments.items():
        for value in values:
            with pytest.raises((TypeError, ValueError), match=f"^{name}( must|=)"):
                build(**{name: value})


def test_numpy_numbers_and_whole_floats_are_accepted_as_arguments():
    merger = fb.StepMerger([], np.int32(2), gamma=np.float32(0.5))
    assert (merger.n, merger.gamma, fb.ReplayBuffer(1e6).capacity) == (2, 0.5, 1_000_000)


def test_every_export_has_a_docstring():
    assert all(inspect.getdoc(getattr(fb, name)) for name in fb.__all__)
