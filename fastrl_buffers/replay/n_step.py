"""NStep: the unit that merges n-step transitions at sample time."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.checks import check_int
from ..core.devices import send, send_floats
from ..core.layout import Layout
from ..core.leaves import Key
from ..core.settings import KeptSetting, Setting
from ..core.spec import (
    DEFAULT_GAMMA,
    ENV_REWARD,
    REWARDS,
    UNKNOWN,
    Flags,
    Gamma,
    Spec,
    bootstrap_for,
    check_bootstrap,
    check_gamma,
    env_gamma,
    gamma_for,
    own_bootstrap,
    own_gamma,
    per_signal,
    require_known_gamma,
)
from ..core.steps import FLOAT, comes_from_last_step, require_fields
from ..kernels import links
from ..kernels.returns import n_step_of_runs
from .dead_ends import dead_ends_at
from .parts import State
from .row_reader import Steps
from .units import MOST_STEPS, Unit

_per_signal = lru_cache(maxsize=16)(per_signal)


class _Parts(NamedTuple):
    """The keys that are read at a window's first step, at its last, and at each of its steps."""

    first: Layout
    last: Layout
    reward: Layout


class NStep(Unit):
    """Samples the n-step rows that a StepMerger would give, from a buffer of single steps.

    The flags and every `next_*` key come from a window's last step, and the other keys from its first. For its k steps:

        reward   = sum over i < k of gamma**i * r[i]
        span     = k
        discount = gamma**k, or 0 if terminated and not `bootstrap_terminal`

    An episode's end, a break or the lane's newest row cuts a window short, so every row is eligible at once. Only a
    row that has `final_obs_missing` and is not terminated is never drawn, and windows stop before it. Any `env_reward`
    is summed as `reward` is. `n` and `gamma` can be set at any time.
    With `[K]` rewards, `gamma` and `bootstrap_terminal` may be given per signal.
    Both default to those of the stream that the buffer is fed, and otherwise to 0.99 and False.
    """

    def _set_gamma(self, gamma: Gamma | None) -> None:
        self._own_gamma, self._gamma_holds = _optional_gamma(gamma), gamma is not None

    n = Setting(lambda name, value: check_int(name, value, 1, MOST_STEPS))
    gamma = KeptSetting(lambda self: gamma_for(self._own_gamma, self._stream), _set_gamma)
    bootstrap_terminal = KeptSetting(lambda self: bootstrap_for(self._own_bootstrap, self._stream))
    adds = ("span", "discount")
    _fb_bootstraps = True
    _stream: Spec
    _gamma_holds = False  # An assigned gamma holds whatever the stream's is, as it does in a stage.

    def __init__(self, n: int, gamma: Gamma | None = None, *, bootstrap_terminal: Flags | None = None) -> None:
        super().__init__(pad=True)
        self.n = n
        # Each is None where it follows the stream. `_stream` has the discounting of the last one that told any.
        self._own_gamma, self._own_bootstrap = _optional_gamma(gamma), _optional_bootstrap(bootstrap_terminal)
        self._stream = UNKNOWN
        first = {"n": self.n, "gamma": self.gamma, "bootstrap_terminal": self.bootstrap_terminal}
        self._first_arguments = {**self._first_arguments, **{key: np.array(first[key]).tolist() for key in first}}

    def accept(self, spec: Spec) -> None:
        gamma = self._own_gamma if self._gamma_holds else own_gamma(self._own_gamma, spec)
        bootstrap = own_bootstrap(self._own_bootstrap, spec)
        if spec.gamma is not None:
            self._stream = _discounting(spec.gamma, spec.bootstrap_terminal, spec.gamma_source)
            self._own_gamma, self._own_bootstrap = gamma, bootstrap

    def sample_spec(self, spec: Spec) -> Spec:
        stream = self._stream if spec.gamma is None else spec
        gamma, bootstrap = gamma_for(self._own_gamma, stream), bootstrap_for(self._own_bootstrap, stream)
        source = stream.gamma_source or "NStep"
        return spec.replace(kind="merged", gamma=gamma, bootstrap_terminal=bootstrap, gamma_source=source)

    def check(self, layout: Layout) -> None:
        super().check(layout)
        if not layout.has("reward"):
            raise ValueError(f"NStep needs the key 'reward', but the rows have only {list(layout.keys)}")
        require_fields("NStep", layout, dict.fromkeys(REWARDS, FLOAT))
        per_signal(self.gamma, self.bootstrap_terminal, layout.fields["reward"].shape)

    def keys_needed(self, layout: Layout) -> list[Key]:
        return ["reward", "terminated"]

    def prepare(self, layout: Layout) -> _Parts:
        first = layout.select(key for key in layout.keys if not comes_from_last_step(key) and key not in REWARDS)
        rewards = layout.select(key for key in REWARDS if key in layout.fields)
        return _Parts(first, layout.select(filter(comes_from_last_step, layout.keys)), rewards)

    def _per_signal(self, steps: Steps, signals: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Returns `gamma` and `bootstrap_terminal`. Where buffers share this unit, each follows its own stream."""
        gamma, stream = self._own_gamma, self._stream if steps.spec.gamma is None else steps.spec
        if gamma is None:
            if stream.gamma is None and ENV_REWARD in steps.reader.table.layout.fields:
                require_known_gamma("NStep", None, stream, steps.reader.table.layout)
            gamma = gamma_for(None, stream)
        return _per_signal(gamma, bootstrap_for(self._own_bootstrap, stream), signals)

    def read(self, steps: Steps) -> Mapping[Key, Any]:
        rows, starts = steps.reader, steps.starts
        parts, count = rows.parts, len(starts)
        signals = parts.reward.fields["reward"].shape
        gamma, bootstraps = self._per_signal(steps, signals)
        last, span = np.empty(count, np.int64), np.empty(count, np.int64)
        runs = links.runs(rows.links, rows.counts, steps.oldest, starts, self.n, last, span)
        leaves = rows.table.read(starts, parts.first) | rows.table.read(last, parts.last)
        terminated = leaves["terminated"].numpy(force=True)
        computed: dict[Key, np.ndarray] = {}
        for key, rewards in rows.table.read(runs, parts.reward).items():
            shape = (count, *parts.reward.fields[key].shape)
            total, discount = np.empty(shape, np.float32), np.empty(shape, np.float32)
            key_gamma, key_bootstraps = gamma, bootstraps
            if key != "reward":
                key_gamma = env_gamma(gamma, total.size // count)
                key_bootstraps = np.zeros(len(key_gamma), np.bool_)
            flat = rewards.numpy(force=True).ravel()
            n_step_of_runs(flat, span, terminated, key_gamma, key_bootstraps, total.ravel(), discount.ravel())
            computed |= {key: total, "span": span, "discount": discount} if key == "reward" else {key: total}
        computed |= {"index": starts, "weight": steps.weights}
        return leaves | {key: torch.from_numpy(column) for key, column in computed.items()}

    def read_on_device(self, steps: Steps) -> dict[Key, Tensor]:
        rows, starts = steps.reader, steps.starts
        parts, device, n = rows.parts, rows.layout.device, self.n
        signals = parts.reward.fields["reward"].shape
        gamma, bootstraps = self._per_signal(steps, signals)
        serials, _, ahead = rows.windows_on_device(steps.oldest, starts, 0, n)
        if steps.chosen is not None:
            serials, ahead = serials[steps.chosen], ahead[steps.chosen]
        if len(rows.counts):
            ahead = ahead.minimum((~dead_ends_at(rows.table, serials)[:, 1:]).cumprod(1).sum(1, keepdim=True))
        count, span = len(serials), ahead[:, 0] + 1
        leaves = rows.table.read(serials[:, 0], parts.first) | rows.table.read(
            serials.gather(1, ahead)[:, 0], parts.last
        )

        powers = gamma ** np.arange(n + 1)[:, None]
        scales, if_terminated = send_floats(np.stack([powers, powers * bootstraps]), device)
        is_real = (send(np.arange(n), device) <= ahead)[..., None]
        for key, rewards in rows.table.read(serials, parts.reward).items():
            own_scales = scales if rewards.shape[2:] == signals else scales[:, :1]
            discounted = rewards.view(count, n, -1) * own_scales[:n]
            leaves[key] = torch.where(is_real, discounted, 0.0).sum(1).float().view(count, *rewards.shape[2:])
        discount = torch.where(leaves["terminated"][:, None], if_terminated[span], scales[span])
        return leaves | {"span": span, "discount": discount.float().view(count, *signals)}

    def __repr__(self) -> str:
        bootstrap = "" if self.bootstrap_terminal is False else f", bootstrap_terminal={self.bootstrap_terminal}"
        return f"{type(self).__name__}({self.n}, gamma={self.gamma}{bootstrap})"

    def _fb_get_settings(self) -> State:
        stream = self._stream
        return {
            "n": self.n,
            "gamma": self.gamma,
            "own": [self._own_gamma, self._own_bootstrap],
            "holds": self._gamma_holds,
            "stream": [stream.gamma, stream.bootstrap_terminal, stream.gamma_source],
        }

    def _fb_set_settings(self, state: State) -> None:
        self.n = state["n"]
        if "own" in state:
            gamma, bootstrap = state["own"]
            self._own_gamma, self._own_bootstrap = _optional_gamma(gamma), _optional_bootstrap(bootstrap)
            self._stream, self._gamma_holds = _discounting(*state["stream"]), state["holds"]
        elif self._own_gamma is not None or state["gamma"] != DEFAULT_GAMMA:  # Older states spell out the default.
            gamma = check_gamma(state["gamma"])
            self._own_gamma, self._gamma_holds = gamma, gamma != self.gamma


def _optional_gamma(gamma: Gamma | None) -> Gamma | None:
    return None if gamma is None else check_gamma(gamma)


def _optional_bootstrap(bootstrap_terminal: Flags | None) -> Flags | None:
    return None if bootstrap_terminal is None else check_bootstrap(bootstrap_terminal)


def _discounting(gamma: Gamma | None, bootstrap_terminal: Flags | None, source: str | None) -> Spec:
    bootstrap = _optional_bootstrap(bootstrap_terminal)
    return Spec(gamma=_optional_gamma(gamma), bootstrap_terminal=bootstrap, gamma_source=source)
