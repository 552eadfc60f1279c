"""What we rely on of dependencies' private APIs. torchdata's `_shutdown` is tested by closing, in test_pipe."""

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
