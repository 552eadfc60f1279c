"""Reads the info of a vector env that returns tensors, without waiting for its device."""

import warnings
from typing import Any

import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from ...core.devices import send_floats
from ...core.leaves import CPU, NUMPY_DTYPES, Key, as_tensor
from ..info import VectorInfo, lookup
from ..info_warnings import InfoWatch, names_in_vector
from ..row_schema import RowSchema
from ..spaces import cast_tensor, checked_tensor, where_lanes


class TensorInfo:
    """Makes columns on the device of a tensor env's info. `VectorInfo` explains the argument `autoreset`."""

    def __init__(self, env: VectorEnv[Any, Any, Any], schema: RowSchema, device: torch.device) -> None:
        self._schema = schema
        self._device = device
        self._vector_info = VectorInfo(env)
        self._every_lane = torch.ones(schema.num_lanes, dtype=torch.bool, device=device)
        self._defaults = {key: send_floats(default.copy(), device) for key, default in schema.info_defaults.items()}
        self._action_keys: list[Key] = []  # Where `action_from_info` finds each leaf of an action.
        name = schema.options.action_from_info
        if name is not None:
            self._action_keys = [("info", name, *leaf.route) for leaf in schema.actions.leaves]
        self._has_ended = _Latch(device)
        self._latches: dict[str, _Latch | None] = {}  # By warning. It is None once that has been given.
        self._was_lost = {key: _Latch(device) for key in (*self._defaults, *self._action_keys)}

    def columns(self, infos: Any, autoreset: Tensor | None) -> list[Tensor]:
        """Returns the columns that the option `info` names."""
        columns = []
        for key, default in self._defaults.items():
            columns.append(self._entry(key, infos, autoreset, default.expand(self._schema.num_lanes, *default.shape)))
        return columns

    def executed_action(self, action: list[Tensor], infos: Any, autoreset: Tensor | None) -> list[Tensor]:
        """Returns the entry that `action_from_info` names, and the policy's `action` in the lanes that lack it."""
        return [self._entry(key, infos, autoreset, leaf) for key, leaf in zip(self._action_keys, action)]

    def action_mask(self, infos: Any) -> Tensor:
        """Returns the action masks. That of a lane which has none allows everything."""
        allow_all = self._every_lane[:, None].expand(-1, self._schema.choices.size)
        return self._entry(("info", str(self._schema.options.action_mask)), infos, None, allow_all)

    def note_names(self, watch: InfoWatch, infos: Any, ended: Tensor) -> None:
        """Tells the watch which names a step's info has."""
        final_info, _ = lookup(infos, ("info", "final_info"))
        names = names_in_vector(infos) | names_in_vector(final_info)
        watch.note_step(names, self._schema.num_lanes, self._has_ended.update(ended))

    def warn_if_any(self, lanes: Tensor, message: str) -> None:
        """Gives the warning once, some steps after a mask of `lanes` has first held a True."""
        if message not in self._latches:
            self._latches[message] = _Latch(self._device)
        latch = self._latches[message]
        if latch is not None and latch.update(lanes):
            self._latches[message] = None
            warnings.warn(message, stacklevel=2)

    def _entry(self, key: Key, infos: Any, autoreset: Tensor | None, default: Tensor) -> Tensor:
        """Returns the step's own entry of the info, or else the `default`, which has a row for each lane."""
        if autoreset is not None and self._vector_info.may_lose(key, infos):
            _, present = lookup(infos, key)
            if self._was_lost[key].update(self._lanes_with_entry(autoreset, key, present)):
                self._vector_info.report_loss(key)
        column = default.clone(memory_format=torch.contiguous_format)
        for source, source_lanes in self._vector_info.sources(key, infos, autoreset, self._every_lane):
            value, present = lookup(source, key)
            if value is not None:
                value = as_tensor(key, value)
                if not value.ndim:  # One number for all lanes, as in Isaac Lab's "log".
                    value = value.expand(len(column))
                value = checked_tensor(key, value, column.shape, self._device)
                value = cast_tensor(key, value, NUMPY_DTYPES[column.dtype])
                column = where_lanes(self._lanes_with_entry(source_lanes, key, present), value, column)
        return column

    def _lanes_with_entry(self, lanes: Tensor, key: Key, present: Any) -> Tensor:
        """Narrows a mask of lanes to those that have the entry. `present` is the entry's own mask, or True."""
        return lanes if present is True else lanes & checked_tensor(key, present, lanes.shape, self._device)


class _Latch:
    """Tells the host whether a mask on the device has ever held a True. It never waits, so its answer may be late."""

    def __init__(self, device: torch.device) -> None:
        self._on_device = torch.zeros((), dtype=torch.bool, device=device)
        with torch.inference_mode(False):  # Or it could not be written outside inference mode.
            self._on_host = torch.zeros((), dtype=torch.bool, device=CPU, pin_memory=device.type == "cuda")
        self._is_set = self._on_host.numpy()

    def update(self, mask: Tensor) -> bool:
        if not self._is_set:
            self._on_device = self._on_device | mask.any()
            self._on_host.copy_(self._on_device, non_blocking=True)
        return bool(self._is_set)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts unset, since a copied array would not share its tensor's memory."""
        return _Latch, (self._on_device.device,)
