"""`Discounted`, the base of the stages that have a `gamma`, which follows their stream's unless they have their own."""

from typing import Any

import numpy as np

from ..core.layout import Layout
from ..core.pipe import Pipe
from ..core.settings import KeptSetting
from ..core.spec import (
    Flags,
    Gamma,
    bootstrap_for,
    check_bootstrap,
    check_gamma,
    check_signal_count,
    gamma_for,
    own_bootstrap,
    own_gamma,
    per_signal,
    require_known_gamma,
    spec_of,
)

Discounting = tuple[np.ndarray, np.ndarray]  # Each signal's gamma, and whether it bootstraps from a terminal state.


class Discounted(Pipe):
    """Reading `gamma` gives the value in use. An assigned value holds whatever the stream's is, and None follows it."""

    gamma: Any  # Each subclass declares it, with `gamma_setting`.
    _fb_own_gamma: Gamma | None = None
    _fb_own_bootstrap: Flags | None = None
    _fb_fixed_discounting: tuple[Layout, Discounting] | None = None  # Kept while nothing upstream can change it.

    def _fb_set_discounting(self, gamma: Gamma | None, bootstrap_terminal: Flags | None = None) -> None:
        """Takes the constructor's arguments. It raises if they disagree with the stream."""
        spec = spec_of(self.source)
        self._fb_own_gamma = own_gamma(None if gamma is None else check_gamma(gamma), spec)
        self._fb_own_bootstrap = own_bootstrap(
            None if bootstrap_terminal is None else check_bootstrap(bootstrap_terminal), spec
        )

    def _fb_refuse_twice(self, name: str) -> None:
        if spec_of(self.source).summed_by == name:
            raise ValueError(f"{name} would overwrite what the {name} upstream has added (was a cell run twice?)")

    def _fb_discounting(self, layout: Layout) -> Discounting:
        """Returns what to apply to single steps of this layout."""
        fixed = self._fb_fixed_discounting
        if fixed is not None and fixed[0] is layout:
            return fixed[1]
        spec = spec_of(self.source)
        if "gamma" not in self._fb_assigned:  # The spec of a RayStepper is known only from its first rows on.
            self._fb_own_gamma = own_gamma(self._fb_own_gamma, spec)
        require_known_gamma(type(self).__name__, self._fb_own_gamma, spec, layout)
        bootstrap = bootstrap_for(self._fb_own_bootstrap, spec) if "bootstrap_terminal" in self._fb_declared else False
        discounting = per_signal(gamma_for(self._fb_own_gamma, spec), bootstrap, layout.fields["reward"].shape)
        if spec.gamma is None:
            self._fb_fixed_discounting = layout, discounting
        return discounting

    def _fb_assign_gamma(self, gamma: Gamma | None) -> None:
        self._fb_own_gamma = None if gamma is None else check_signal_count(self.gamma, check_gamma(gamma))
        self._fb_fixed_discounting = None

    def _fb_assign_bootstrap(self, flags: Flags | None) -> None:
        self._fb_own_bootstrap = None if flags is None else check_signal_count(self.gamma, check_bootstrap(flags))
        self._fb_fixed_discounting = None

    def _fb_settings(self) -> dict[str, Any]:
        """What follows the stream is left out. The stage that sets it is in the checkpoint too."""
        settings, spec = super()._fb_settings(), spec_of(self.source)
        if self._fb_own_gamma is None and spec.gamma is not None:
            del settings["gamma"]
        if self._fb_own_bootstrap is None and spec.bootstrap_terminal is not None:
            settings.pop("bootstrap_terminal", None)
        return settings

    def _fb_changed(self) -> set[str]:
        owns = {"gamma": self._fb_own_gamma, "bootstrap_terminal": self._fb_own_bootstrap}
        return super()._fb_changed() - {name for name, own in owns.items() if own is None}


def gamma_setting() -> Any:
    def in_use(stage: Discounted) -> Gamma:
        return gamma_for(stage._fb_own_gamma, spec_of(stage.source))

    return KeptSetting(in_use, lambda stage, gamma: stage._fb_assign_gamma(gamma), shown=True, saved=True)


def bootstrap_setting() -> Any:
    def in_use(stage: Discounted) -> Flags:
        return bootstrap_for(stage._fb_own_bootstrap, spec_of(stage.source))

    return KeptSetting(in_use, lambda stage, flags: stage._fb_assign_bootstrap(flags), saved=True)
