"""NStep: the unit that merges n-step transitions at sample time."""

from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..core.checks import check_int
from ..core.devices import send, send_floats
from ..core.discounting import Flags, Gamma, check_bootstrap, check_gamma, per_signal
from ..core.layout import Key, Layout
from ..core.setting_property import Setting
from ..core.steps import FLOAT, MERGED, comes_from_last_step, refuse_keys, require_fields
from ..kernels import links
from ..kernels.returns import n_step_of_runs
from ..kernels.starts import StartRule
from .row_reader import RowReader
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

    An episode's end, a break or the lane's newest row cuts a window short, so every row is eligible at once. `n` and
    `gamma` can be set at any time. With `[K]` rewards, `gamma` and `bootstrap_terminal` may be given per signal.
    """

    def __init__(self, n: int, gamma: Gamma = 0.99, *, bootstrap_terminal: Flags = False) -> None:
        self.n = n
        self.gamma = gamma
        self._bootstrap = check_bootstrap(bootstrap_terminal)
        self._first_arguments = {"n": self._n, "gamma": np.asarray(self._gamma).tolist()}

    bootstrap_terminal = Setting("_bootstrap")

    @property
    def n(self) -> int:
        """The most steps in a window."""
        return self._n

    @n.setter
    def n(self, n: int) -> None:
        self._n = check_int("n", n, 1, MOST_STEPS)

    @property
    def gamma(self) -> Gamma:
        """The discount per step."""
        return self._gamma

    @gamma.setter
    def gamma(self, gamma: Gamma) -> None:
        self._gamma = check_gamma(gamma)

    @property
    def _fb_min_rows(self) -> int:
        return 1

    @property
    def _fb_added_keys(self) -> tuple[Key, ...]:
        return tuple(MERGED)

    @property
    def _fb_start_step(self) -> None:
        return None

    def _fb_arguments(self) -> dict[str, Any]:
        bootstrap = self._bootstrap
        return {"bootstrap_terminal": list(bootstrap) if isinstance(bootstrap, tuple) else bootstrap}

    @classmethod
    def _fb_from_saved(cls, arguments: dict[str, Any], state: dict[str, Any]) -> Self:
        return cls(**state | arguments)

    def _fb_get_state(self) -> dict[str, Any]:
        return {"n": self._n, "gamma": self._gamma}

    def _fb_set_state(self, state: dict[str, Any]) -> None:
        self.n, self.gamma = state["n"], state["gamma"]

    def _fb_requirement(self) -> str:
        return "one step"

    def _fb_check_layout(self, layout: Layout) -> None:
        refuse_keys("NStep", layout.keys, MERGED)
        if not layout.has("reward"):
            raise ValueError(f"NStep needs the key 'reward', but the rows have only {list(layout.keys)}")
        require_fields("NStep", layout, {"reward": FLOAT})
        per_signal(self._gamma, self._bootstrap, layout.fields["reward"].shape)

    def _fb_start_rule(self) -> StartRule:
        return StartRule(1, pad=True)

    def _fb_keys_needed(self, layout: Layout) -> list[Key]:
        return ["reward", "terminated"]

    def _fb_parts(self, layout: Layout) -> _Parts:
        first = layout.select(key for key in layout.keys if not comes_from_last_step(key) and key != "reward")
        return _Parts(first, layout.select(filter(comes_from_last_step, layout.keys)), layout.select(["reward"]))

    def _fb_read(
        self, rows: RowReader, oldest: int, starts: np.ndarray, weights: np.ndarray, rng: np.random.Generator
    ) -> dict[Key, Tensor]:
        parts, count = rows.parts, len(starts)
        signals = parts.reward.fields["reward"].shape
        gamma, bootstraps = _per_signal(self._gamma, self._bootstrap, signals)
        last, span = np.empty(count, np.int64), np.empty(count, np.int64)
        steps = links.runs(rows.links, oldest, starts, self._n, last, span)
        rewards = rows.table.read(steps, parts.reward)["reward"].numpy(force=True).ravel()
        leaves = rows.table.read(starts, parts.first) | rows.table.read(last, parts.last)

        reward, discount = np.empty((count, *signals), np.float32), np.empty((count, *signals), np.float32)
        terminated = leaves["terminated"].numpy(force=True)
        n_step_of_runs(rewards, span, terminated, gamma, bootstraps, reward.ravel(), discount.ravel())
        computed = {"reward": reward, "span": span, "discount": discount, "index": starts, "weight": weights}
        return leaves | {key: torch.from_numpy(column) for key, column in computed.items()}

    @property
    def _fb_cuts_on_device(self) -> bool:
        return True

    def _fb_read_on_device(self, rows: RowReader, oldest: int, starts: np.ndarray) -> dict[Key, Tensor]:
        parts, device, n = rows.parts, rows.layout.device, self._n
        signals = parts.reward.fields["reward"].shape
        gamma, bootstraps = _per_signal(self._gamma, self._bootstrap, signals)
        serials, _, ahead = rows.windows_on_device(oldest, starts, 0, n)
        leaves = rows.table.read(starts, parts.first) | rows.table.read(serials.gather(1, ahead)[:, 0], parts.last)

        powers = gamma ** np.arange(n + 1)[:, None]
        scales, if_terminated = send_floats(np.stack([powers, powers * bootstraps]), device)
        rewards = rows.table.read(serials, parts.reward)["reward"].view(len(starts), n, -1)
        is_real = send(np.arange(n), device) <= ahead
        span = ahead[:, 0] + 1
        reward = torch.where(is_real[..., None], rewards * scales[:n], 0.0).sum(1)
        discount = torch.where(leaves["terminated"][:, None], if_terminated[span], scales[span])
        shape = (len(starts), *signals)
        return leaves | {"reward": reward.float().view(shape), "span": span, "discount": discount.float().view(shape)}

    def __repr__(self) -> str:
        bootstrap = "" if self._bootstrap is False else f", bootstrap_terminal={self._bootstrap}"
        return f"NStep({self._n}, gamma={self._gamma}{bootstrap})"
