"""What we rely on of dependencies' private APIs. torchdata's `_shutdown` is tested by closing, in test_pipe."""

import subprocess
import sys

import pytest
import torch
from tensordict import TensorDict

from fastrl_buffers._layout import flatten, pack, recogniser


@pytest.mark.parametrize("device", [None, torch.device("meta")])
def test_tensordicts_private_constructor_builds_what_the_public_one_does(device):
    leaves = {"a": torch.ones(2), ("b", "c"): torch.ones(2, 3), ("b", "d", "e"): torch.ones(2)}
    ours, theirs = pack(dict(leaves), (2,), device), TensorDict(leaves, [2], device=device)
    assert repr(ours) == repr(theirs)
    assert list(flatten(ours)) == list(leaves)
    assert repr(torch.stack([ours, ours])[0, :1].lock_()) == repr(theirs[:1])
    with pytest.raises(RuntimeError, match="batch"):
        ours["b", "f"] = torch.ones(5)


def test_torchs_guards_tell_every_difference_that_matters_to_a_raw_copy():
    usual = torch.ones(3, 3, dtype=torch.complex64)
    is_usual = recogniser([usual, usual])
    assert is_usual(usual, torch.from_numpy(usual.numpy().copy()))
    views = [usual.T, usual[:2], usual[None], usual[:1].expand(3, 3), usual.conj(), usual._neg_view()]
    kinds = [usual.view(torch.float64), usual.to("meta"), usual.to_sparse(), torch.nn.Parameter(usual, False)]
    for odd in (*views, *kinds, usual.numpy(), None):
        assert not is_usual(usual, odd)


FINALIZER = """
import multiprocessing, time
from fastrl_buffers.envs.crew import _finalizer

class Owner: pass

called, collected, kept = Owner(), Owner(), Owner()
fork = multiprocessing.get_context("fork")
(endless := fork.Process(target=time.sleep, args=(1000,))).start()
_finalizer(kept, lambda: (print("exit"), endless.kill()))
_finalizer(collected, print, "collected")
once = _finalizer(called, print, "called")
(child := fork.Process(target=once)).start()
child.join()
once(), once()
del collected
"""


def test_multiprocessings_finalizer_runs_once_in_the_parent_and_before_children_are_awaited():
    done = subprocess.run([sys.executable, "-uc", FINALIZER], capture_output=True, text=True, timeout=60, check=True)
    assert done.stdout.split() == ["called", "collected", "exit"]
