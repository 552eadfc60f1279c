"""What we rely on of dependencies' private APIs, and the public calls that take over when one is missing or lies.

Others are tested where they are used: torchdata's `_shutdown` in test_foreign_sources; numba's dispatcher and dynamo's
list of files in kernels/test_jit; and the path of minari's storage in test_full_disk.
"""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper
from torchdata import nodes

import fastrl_buffers as fb
from fastrl_buffers import returns
from fastrl_buffers.core import private_apis
from fastrl_buffers.core.layout import leaves_and_count
from fastrl_buffers.core.leaves import flatten, to_tensordict
from fastrl_buffers.core.private_apis import cpu_allocator, tensor_matcher
from fastrl_buffers.kernels import memory
from tests.support.returns import random_inputs
from tests.support.streams import to_rows

REAL = torch._C._dynamo.guards
PROBES = private_apis._guards_work, private_apis._allocator_works
PROPERTIES = {
    "class": type,
    "dtype": lambda tensor: tensor.dtype,
    "shape": lambda tensor: tensor.shape,
    "strides": lambda tensor: tensor.stride(),
    "device": lambda tensor: tensor.device,
    "requires_grad": lambda tensor: tensor.requires_grad,
    "conj": lambda tensor: tensor.is_conj(),
    "neg": lambda tensor: tensor.is_neg(),
}


def guards(check):
    """A stand-in for torch's TensorGuards that answers `check(examples, values)`."""
    return lambda *examples, **options: SimpleNamespace(check=lambda *values: check(examples, values))


def guards_blind_to(name):
    def describe(tensors):
        return [torch.is_tensor(t) and [read(t) for key, read in PROPERTIES.items() if key != name] for t in tensors]

    return guards(lambda examples, values: describe(examples) == describe(values))


def empty(shape, dtype, device="cpu"):
    return torch.empty(shape, dtype=dtype, device=device)


def shrunk(tensor):
    tensor.untyped_storage().resize_(1)
    return tensor


def reusing_its_tensors():
    made = {}
    return lambda shape, strides, dtype: made.setdefault((shape, dtype), empty(shape, dtype))


# None stands for an API that is missing.
BAD_GUARDS = {
    "missing": None,
    "other arguments": lambda: None,
    "accepts all": guards(lambda examples, values: True),
    "rejects all": guards(lambda examples, values: False),
    "checks only the first": guards(lambda examples, values: private_apis._public_matcher(examples[:1])(values[0])),
} | {f"blind to {name}": guards_blind_to(name) for name in PROPERTIES}
BAD_ALLOCATORS = {
    "missing": None,
    "other arguments": lambda shape: None,
    "wrong dtype": lambda shape, strides, dtype: empty(shape, torch.uint8),
    "wrong shape": lambda shape, strides, dtype: empty(shape[:1], dtype),
    "wrong strides": lambda shape, strides, dtype: empty(shape[::-1], dtype).permute(*reversed(range(len(shape)))),
    "wrong device": lambda shape, strides, dtype: empty(shape, dtype, "meta"),
    "too little memory": lambda shape, strides, dtype: shrunk(empty(shape, dtype)),
    "shared memory": reusing_its_tensors(),
}


def forget_probes():
    for cached in PROBES:
        cached.cache_clear()
    returns._matchers.clear()


@pytest.fixture(autouse=True)
def _fresh_probes():
    forget_probes()
    yield
    forget_probes()


@pytest.fixture
def replace_in_torch(monkeypatch):
    """Makes the package see these members of torch's guards module in place of the real ones, and probe them anew."""

    def replace(**replaced):
        members = {"TensorGuards": REAL.TensorGuards, "_empty_strided_cpu": REAL._empty_strided_cpu} | replaced
        module = SimpleNamespace(**{name: member for name, member in members.items() if member is not None})
        monkeypatch.setattr(private_apis, "_guards_module", lambda: module)
        forget_probes()

    return replace


def results():
    """Rows and advantages from all that is copied by address: tensors of each awkward kind, arrays, and samples."""
    usual = torch.complex(torch.arange(9.0), torch.ones(9)).view(3, 3)
    buffer = fb.ReplayBuffer(50, seed=0)
    for odd in (usual.T, usual.conj(), usual._neg_view(), torch.nn.Parameter(usual), usual.numpy()):
        buffer.add({"a": usual, "b": usual})
        buffer.add({"a": usual, "b": odd})
    for wrong in (usual[:2], usual.view(torch.float64), usual.to("meta"), None):
        buffer.add({"a": usual, "b": usual})
        with pytest.raises((TypeError, ValueError), match="'b'"):
            buffer.add({"a": usual, "b": wrong})

    steps = fb.StepMerger(fb.GymStepper("CartPole-v1", num_envs=2, seed=0, max_steps=20))
    batches = list(fb.ExperienceReplay(steps, fb.ReplayBuffer(50, seed=0), 4))

    reward, value, *rest = random_inputs((4, 4))
    advantages = [fb.gae(reward, odd, *rest)[0].tolist() for odd in (value, value.clone().requires_grad_(), value.T)]
    return buffer[:]["b"].tolist(), to_rows(batches), advantages


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.device("meta")])
def test_the_installed_versions_pass_every_probe_in_any_mode_of_torch(mode):
    with mode():
        assert [probe() for probe in PROBES] == [True, True]


def test_a_flat_tensordict_is_like_one_from_the_public_constructor():
    leaves = {"a": torch.arange(3), "b": torch.ones(3, 2)}
    built, public = private_apis.tensordict_around(dict(leaves), torch.Size([3])), TensorDict(leaves, [3])
    assert private_apis.tensordict_around is private_apis._from_attributes
    assert repr(built) == repr(public)
    assert (torch.cat([built, built[1:]]) == torch.cat([public, public[1:]])).all()
    built["c"] = torch.zeros(3)
    assert list(private_apis.inner_dict(built)) == ["a", "b", "c"]


def test_a_flat_tensordict_comes_from_tensordict_if_that_sets_other_attributes(monkeypatch):
    def with_a_new_attribute(*arguments, **options):
        built = TensorDict._new_unsafe(*arguments, **options)
        built._new = True
        return built

    monkeypatch.setattr(private_apis, "unchecked_tensordict", with_a_new_attribute)
    assert private_apis._quickest_builder()({"a": torch.arange(3)}, torch.Size([3]))._new


def test_set_grad_enabled_switches_torchs_grad_mode():
    with torch.enable_grad():
        for enabled in (False, True):
            private_apis.set_grad_enabled(enabled)
            assert (torch.ones(1, requires_grad=True) + 1).requires_grad is enabled


def test_the_private_apis_are_used_and_each_is_probed_once(monkeypatch):
    assert [probe() for probe in PROBES] == [True, True]
    monkeypatch.delattr(private_apis, "_public_matcher")
    monkeypatch.delattr(private_apis, "_public_allocator")
    results()
    assert [probe.cache_info().misses for probe in PROBES] == [1, 1]


def test_the_probes_accept_honest_stand_ins(replace_in_torch):
    replace_in_torch(TensorGuards=guards_blind_to(None), _empty_strided_cpu=lambda shape, _, dtype: empty(shape, dtype))
    assert [probe() for probe in PROBES] == [True, True]


@pytest.mark.parametrize("bad", BAD_GUARDS.values(), ids=BAD_GUARDS)
def test_guards_that_are_missing_or_lie_change_no_result(bad, replace_in_torch):
    expected = results()
    replace_in_torch(TensorGuards=bad)
    assert [probe() for probe in PROBES] == [False, True]
    assert results() == expected


@pytest.mark.parametrize("bad", BAD_ALLOCATORS.values(), ids=BAD_ALLOCATORS)
def test_an_allocator_that_is_missing_or_lies_changes_no_result(bad, replace_in_torch):
    expected = results()
    replace_in_torch(_empty_strided_cpu=bad)
    assert [probe() for probe in PROBES] == [True, False]
    assert results() == expected


def test_a_torch_without_the_guards_module_changes_no_result(monkeypatch):
    expected = results()
    monkeypatch.delattr(torch._C._dynamo, "guards")
    forget_probes()
    assert [probe() for probe in PROBES] == [False, False]
    assert results() == expected


@pytest.mark.parametrize("api", [REAL.TensorGuards, None], ids=["private", "public"])
def test_a_matcher_tells_every_difference_that_matters_to_a_raw_copy(api, replace_in_torch):
    replace_in_torch(TensorGuards=api)
    usual = torch.ones(3, 3, dtype=torch.complex64)
    is_usual = tensor_matcher([usual, usual])
    assert is_usual(usual, torch.from_numpy(usual.numpy().copy()))
    views = [usual.T, usual[:2], usual[None], usual[:1].expand(3, 3), usual.conj(), usual._neg_view()]
    kinds = [usual.view(torch.float64), usual.to("meta"), usual.to_sparse(), torch.nn.Parameter(usual, False)]
    for odd in (*views, *kinds, usual.clone().requires_grad_(), usual.numpy(), None):
        assert not is_usual(usual, odd)


@pytest.mark.parametrize("api", [REAL._empty_strided_cpu, None], ids=["private", "public"])
def test_an_allocator_makes_contiguous_cpu_tensors_whatever_the_default_device(api, replace_in_torch):
    replace_in_torch(_empty_strided_cpu=api)
    specs = [((3,), torch.bool), ((2, 1, 5), torch.bfloat16), ((0, 3), torch.int64), ((4, 0, 2), torch.complex64)]
    with torch.device("meta"):
        made = cpu_allocator(specs)()
    for tensor, (shape, dtype) in zip(made, specs, strict=True):
        assert (type(tensor), tensor.shape, tensor.dtype, tensor.is_cpu) == (torch.Tensor, shape, dtype, True)
        assert tensor.is_contiguous()
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


def test_a_kernel_finds_the_data_of_a_view():
    table, source = np.zeros((2, 3), np.uint8), np.arange(9, dtype=np.uint8)[3:].reshape(2, 3)
    memory.scatter(table, np.array([1, 0]), np.array([[0, 3]]), [source])
    assert table.tolist() == [[6, 7, 8], [3, 4, 5]]


@pytest.mark.parametrize("device", [None, torch.device("meta")])
def test_tensordicts_private_constructor_builds_what_the_public_one_does(device):
    leaves = {"a": torch.ones(2), ("b", "c"): torch.ones(2, 3), ("b", "d", "e"): torch.ones(2)}
    ours, theirs = to_tensordict(dict(leaves), (2,), device), TensorDict(leaves, [2], device=device)
    assert repr(ours) == repr(theirs)
    assert list(flatten(ours)) == list(leaves)
    assert repr(torch.stack([ours, ours])[0, :1].lock_()) == repr(theirs[:1])
    with pytest.raises(RuntimeError, match="batch"):
        ours["b", "f"] = torch.ones(5)


def test_a_tensordicts_private_dict_holds_its_items_and_is_not_handed_out():
    item = TensorDict({"a": torch.ones(2), "b": torch.ones(2)}, [2]).rename_key_("a", "c").lock_()
    leaves, count = leaves_and_count(item)
    assert ([(key, id(leaf)) for key, leaf in leaves.items()], count) == ([(k, id(v)) for k, v in item.items()], 2)
    leaves.clear()
    assert set(item.keys()) == {"b", "c"}


def test_a_dataloaders_datapipe_is_found_inside_its_wrapper():
    for dataset in ([1], IterableWrapper([1])):
        assert private_apis.dataset_of(DataLoader(dataset)) is dataset


def test_the_threads_in_which_torchdata_reads_ahead_are_told_from_others():
    def ask(item):
        return private_apis.in_torchdata_thread()

    assert list(nodes.Mapper(nodes.IterableWrapper([1]), ask)) == [False]
    assert list(nodes.Prefetcher(nodes.Mapper(nodes.IterableWrapper([1]), ask), 1)) == [True]


FINALIZER = """
import multiprocessing, time
from fastrl_buffers.core.private_apis import finalizer

class Owner: pass

called, collected, kept = Owner(), Owner(), Owner()
fork = multiprocessing.get_context("fork")
(endless := fork.Process(target=time.sleep, args=(1000,))).start()
finalizer(kept, lambda: (print("exit"), endless.kill()))
finalizer(collected, print, "collected")
once = finalizer(called, print, "called")
(child := fork.Process(target=once)).start()
child.join()
once(), once()
del collected
"""


@pytest.mark.long
def test_multiprocessings_finalizer_runs_once_in_the_parent_and_before_children_are_awaited():
    done = subprocess.run([sys.executable, "-uc", FINALIZER], capture_output=True, text=True, timeout=60, check=True)
    assert done.stdout.split() == ["called", "collected", "exit"]
