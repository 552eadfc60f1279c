"""The arguments that all steppers and the Recorder share."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..core import ranks
from ..core.checks import check_bool, check_device, check_float_dtype, check_int
from ..core.settings import KeptSetting


class Options(NamedTuple):
    """The arguments of a stepper that decide what its rows hold. GymStepper's docstring explains each."""

    first_env_id: Any  # An int, or until `with_lanes` also None.
    info: Mapping[str, Any] | None
    float_dtype: torch.dtype | None
    device: torch.device | str | None
    action_from_info: str | None
    action_mask: str | None = None
    render: bool = False
    sync_reset: bool = False

    def checked(self) -> "Options":
        """Returns the options with `first_env_id` as a plain int, or raises an error that names a wrong one."""
        check_float_dtype(self.float_dtype)
        if not isinstance(self.info, Mapping | None):
            raise TypeError(f"info must map names to their defaults, such as {{'lives': 0}}, not be {self.info!r}")
        for name in ("action_from_info", "action_mask"):
            if not isinstance(getattr(self, name), str | None):
                raise TypeError(f"{name} must be the name of an entry of info, not {getattr(self, name)!r}")
        check_device(self.device)
        check_bool("render", self.render)
        check_bool("sync_reset", self.sync_reset)
        first = self.first_env_id
        return self._replace(first_env_id=None if first is None else check_int("first_env_id", first, 0))

    def with_lanes(self, count: int) -> "Options":
        """Returns the options for this many lanes. By default, each rank's lanes follow those of the rank before."""
        return self._replace(first_env_id=ranks.rank() * count) if self.first_env_id is None else self

    @property
    def extra_obs(self) -> list[str]:
        """The keys that these options record beside `obs`, both before and after each step."""
        keys = []
        if self.action_mask is not None:
            keys.append("action_mask")
        if self.render:
            keys.append("pixels")
        return keys


def option_setting(name: str) -> KeptSetting:
    """Makes one of the `Options` readable as an attribute of a class that keeps its backend in `_fb_backend`."""
    return KeptSetting(f"_fb_backend.schema.options.{name}")
