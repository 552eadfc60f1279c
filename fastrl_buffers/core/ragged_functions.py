"""What torch's functions do with a Ragged. Each handler is given the function and its arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .private_apis import call_on_tensor_itself
from .ragged import HANDLERS, Entries, Ragged, are_equal, arithmetic_error, as_operand, empty_entries, ragged_of_entries


def _on_host(argument: Any) -> Any:
    """Returns an index, or the like, as it can be applied to the numbers."""
    if type(argument) in (tuple, list):
        return type(argument)(map(_on_host, argument))
    if isinstance(argument, Ragged):
        raise arithmetic_error("use as an index")
    return argument.cpu() if isinstance(argument, Tensor) else argument


def _rearrange(function: Any, ragged: Any, *arguments: Any, **keywords: Any) -> Any:
    if not isinstance(ragged, Ragged) or keywords.get("out") is not None or torch.dtype in map(type, arguments):
        raise arithmetic_error(function.__name__)
    function = Tensor.reshape if function is Tensor.view else function
    result: Any = function(
        ragged.numbers, *_on_host(arguments), **{key: _on_host(each) for key, each in keywords.items()}
    )
    entries = ragged._entries  # noqa: SLF001
    if isinstance(result, Tensor):
        return ragged_of_entries(entries, result, result.shape)
    return tuple(ragged_of_entries(entries, part, part.shape) for part in result)


def _rearrange_as(function: Any, ragged: Any, other: Tensor) -> Any:
    return getattr(ragged, function.__name__.removesuffix("_as"))(other.shape)


def _zeros(function: Any, ragged: Any, *size: Any, **options: Any) -> Ragged:
    """Empty entries stand for zeros."""
    shape = function(ragged.numbers, *size).shape
    return empty_entries(ragged.kind, shape, options.get("device") or ragged.device)


def _in_one_pool(name: str, parts: Sequence[Any]) -> tuple[Entries, list[Tensor]]:
    """Returns a copy of the entries of all parts, and the numbers that each part has among those."""
    if not all(isinstance(part, Ragged) for part in parts):
        raise TypeError(f"{name} cannot mix a Ragged with a tensor of a fixed shape; make that one with fb.Ragged")
    filled = [part for part in parts if part.is_text or part.nbytes or part.kind.shape] or parts[:1]
    if len(kinds := {part.kind for part in filled}) > 1:
        raise TypeError(f"{name} cannot mix {' and '.join(sorted(map(str, kinds)))}; make them alike")
    nothing = empty_entries(kinds.pop(), (0,), filled[0].device)  # It gives the result its kind.
    entries = Entries.joined([part.entries_in_order() for part in (nothing, *parts)])
    numbers = torch.from_numpy(np.arange(len(entries))).split([part.shape.numel() for part in parts])
    return entries, [own.view(part.shape) for own, part in zip(numbers, parts)]


def _join(function: Any, tensors: Sequence[Any], *arguments: Any, out: Any = None, **keywords: Any) -> Tensor:
    entries, numbers = _in_one_pool(function.__name__, tensors)
    joined: Any = function(numbers, *arguments, **keywords)
    result = ragged_of_entries(entries, joined, joined.shape)
    return result if out is None else out.copy_(result)


def _where(function: Any, *arguments: Any, **keywords: Any) -> Ragged:
    names = ("condition", "input", "other") if function is torch.where else ("input", "condition", "other")
    given = dict(zip(names, arguments)) | keywords
    condition, chosen, other = given["condition"], given["input"], given["other"]
    entries, numbers = _in_one_pool("where", [as_operand(chosen, other), as_operand(other, chosen)])
    result: Any = torch.where(_on_host(condition), *numbers)
    return ragged_of_entries(entries, result, result.shape)


def _assign(function: Any, ragged: Any, *arguments: Any, **keywords: Any) -> Any:
    """The new entries are appended, so that every view of the Ragged finds them."""
    *places, new = arguments[:1] if function is Tensor.copy_ else arguments
    new = as_operand(new, ragged)
    if not isinstance(ragged, Ragged) or not isinstance(new, Ragged):
        raise TypeError("a Ragged and a tensor of a fixed shape cannot be written into each other; set the key anew")
    if new.kind != ragged.kind and (new.nbytes or new.is_text):
        raise TypeError(f"{new.kind} cannot be written into {ragged.kind}; make them alike")
    entries, numbers = ragged._entries, ragged.numbers  # noqa: SLF001
    joined = Entries.joined([entries, new.to(ragged.device).entries_in_order()])  # type: ignore[attr-defined]
    new_numbers = torch.from_numpy(np.arange(len(entries), len(joined)).reshape(new.shape))
    entries.values, entries.offsets = joined.values, joined.offsets
    function(numbers, *_on_host(places), new_numbers)
    return None if function is Tensor.__setitem__ else ragged


def _copy_each(function: Any, targets: Any, sources: Any, **keywords: Any) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source)


def _convert(function: Any, ragged: Any, *arguments: Any, **keywords: Any) -> Ragged:
    if not isinstance(ragged, Ragged):
        return call_on_tensor_itself(function, ragged, *arguments, **keywords)
    keywords.pop("memory_format", None)
    return ragged.map_values(lambda values: function(values, *arguments, **keywords))


def _ask_values(function: Any, ragged: Ragged, *arguments: Any) -> Any:
    result = function(ragged._entries.values, *arguments)  # noqa: SLF001
    return ragged if isinstance(result, Tensor) else result


def _get(function: Any, ragged: Ragged) -> Any:
    name = function.__self__.__name__
    if name == "data":
        return ragged.detach()
    return ragged.permute(*range(ragged.ndim)[::-1]) if name == "T" else call_on_tensor_itself(function, ragged)


def _equal(function: Any, first: Any, second: Any) -> bool:
    return (
        type(first) is type(second) and first.shape == second.shape and bool(are_equal(function, first, second).all())
    )


_BY_NAME: dict[str, Callable[..., Any]] = {
    name: handler
    for handler, names in (
        (_rearrange, "__getitem__ index_select gather masked_select take take_along_dim select narrow flip roll"),
        (_rearrange, "reshape view flatten unflatten ravel squeeze unsqueeze permute transpose swapaxes t movedim"),
        (
            _rearrange,
            "expand broadcast_to repeat repeat_interleave tile split split_with_sizes tensor_split chunk unbind",
        ),
        (_rearrange_as, "reshape_as view_as expand_as"),
        (_zeros, "zeros_like new_zeros"),
        (_join, "cat concat concatenate stack"),
        (_where, "where"),
        (_assign, "__setitem__ copy_ index_copy_"),
        (_copy_each, "_foreach_copy_"),
        (_convert, "to cpu cuda clone detach contiguous pin_memory float double half bfloat16 long int"),
        (_ask_values, "record_stream share_memory_ is_shared is_pinned"),
        (_get, "__get__"),
        (are_equal, "eq ne"),
        (_equal, "equal"),
        (call_on_tensor_itself, "size dim ndimension numel nelement __len__ __dir__ element_size data_ptr"),
        (call_on_tensor_itself, "is_contiguous is_floating_point is_complex is_conj is_neg is_inference get_device"),
    )
    for name in names.split()
}
HANDLERS.update(_BY_NAME)
