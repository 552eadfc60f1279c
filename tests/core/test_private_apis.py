"""What we rely on of dependencies' private APIs.

torchdata's `_shutdown` is tested by closing, in test_pipe. numba's dispatcher and dynamo's list of folders are tested
in test_compilation, and the path of minari's storage in test_full_disk.
"""

import subprocess
import sys

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from fastrl_buffers.core.layout import allocator, flatten, leaves_and_count, recogniser, to_tensordict
from fastrl_buffers.kernels import memory


@pytest.mark.parametrize("device", [None, torch.device("meta")])
def test_tensordicts_private_constructor_builds_what_the_public_one_does(device):
    leaves = {"a": torch.ones(2), ("b", "c"): torch.ones(2, 3), ("b", "d", "e"): torch.ones(2)}
    ours, theirs = to_tensordict(dict(leaves), (2,), device), TensorDict(leaves, [2], device=device)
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


def test_a_tensordicts_private_dict_holds_its_items_and_is_not_handed_out():
    item = TensorDict({"a": torch.ones(2), "b": torch.ones(2)}, [2]).rename_key_("a", "c").lock_()
    leaves, count = leaves_and_count(item)
    assert ([(key, id(leaf)) for key, leaf in leaves.items()], count) == ([(k, id(v)) for k, v in item.items()], 2)
    leaves.clear()
    assert set(item.keys()) == {"b", "c"}


def test_torchs_private_allocator_makes_what_the_public_one_does():
    forms = [((3,), torch.bool), ((2, 1, 5), torch.bfloat16), ((0, 3), torch.int64), ((4, 0, 2), torch.complex64)]
    with torch.device("meta"):
        made = allocator(forms)()
    for tensor, (shape, dtype) in zip(made, forms, strict=True):
        assert (type(tensor), tensor.shape, tensor.dtype, tensor.is_cpu) == (torch.Tensor, shape, dtype, True)
        assert tensor.is_contiguous()
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


def test_an_arrays_data_is_found_from_its_id():
    table, source = np.zeros((2, 3), np.uint8), np.arange(9, dtype=np.uint8)[3:].reshape(2, 3)
    memory.scatter(table, np.array([1, 0]), np.array([[0, 3]]), [source])
    assert table.tolist() == [[6, 7, 8], [3, 4, 5]]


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
