"""Store: adds steps to a buffer as they pass."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from tensordict import TensorDictBase

from ..core.checks import check_callable
from ..core.layout import as_tensor, leaves_and_count
from ..core.pipe import Pipe, State
from ..core.user_code import call_without_grad
from ..replay.protocol import Buffer, check_buffer


class Store(Pipe):
    """Passes steps on unchanged, and adds them to `buffer`.

    `where(steps)`, if given, returns one bool for each row, and only the rows where it is True are added.
    """

    _fb_shown = ("buffer",)

    def __init__(
        self, source: Iterable[Any], buffer: Buffer, where: Callable[[TensorDictBase], Any] | None = None
    ) -> None:
        super().__init__(source)
        self.buffer = check_buffer(buffer)
        self.where = None if where is None else check_callable("where", where)
        self._held: TensorDictBase | None = None  # An item stays here until `where` returns, in case that raises.

    def next(self) -> TensorDictBase:
        item = next(self.source) if self._held is None else self._held
        to_add = item
        if self.where is not None:
            leaves, count = leaves_and_count(item)
            self._held = item
            chosen = as_tensor("the result of where", call_without_grad("where", self.where, item))
            if chosen.dtype is not torch.bool or chosen.shape != (count,):
                raise ValueError(
                    f"where must return one bool for each of {count} rows, not {chosen.dtype} of shape "
                    f"{list(chosen.shape)}"
                )
            tensors = {key: as_tensor(key, leaf) for key, leaf in leaves.items()}
            to_add = {key: leaf[chosen.to(leaf.device)] for key, leaf in tensors.items()} if chosen.any() else {}
        self._held = None
        self.buffer.add(to_add)
        return item

    def get_state(self) -> State:
        return super().get_state() | {"held": self._held}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._held = initial_state["held"] if initial_state else None
