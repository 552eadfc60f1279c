"""ScaleRewards: divides rewards by the running standard deviation of the discounted return."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.checks import check_bool, check_float
from ..core.devices import LateAlarm, send, send_floats
from ..core.leaves import Key, as_array, as_tensor
from ..core.pipe import State, derived
from ..core.rows import ONE_STEP, Rows, Want
from ..core.settings import Setting, or_none
from ..core.spec import ENV_REWARD, Gamma, Spec, gamma_for, require_unsummed, spec_of
from ..core.steps import MARKS, OrderedPipe, StepReader, marks_of
from ..core.whole_steps import continues, lanes_of_rows
from ..kernels.lanes import MARK
from ..kernels.reward_scale import COUNT, EPS, VAR, scale_rewards
from ..normalizer import Moments
from .discounted import Discounted, gamma_setting

_FIRST_COUNT = 1e-4  # The first mean and variance, 0 and 1, weigh as much as this many returns.
_NOT_FINITE = "'reward' has a NaN or an infinity, so ScaleRewards has left those rows out; a NanGuard finds them"


class _OnHost(NamedTuple):
    """The arguments of `scale_rewards` that last from item to item."""

    running: np.ndarray
    returns: np.ndarray
    moments: np.ndarray


class _OnDevice(NamedTuple):
    """The same for whole steps of these `lanes`, with an entry for each of them."""

    lanes: range
    marks: dict[Key, Tensor]
    returns: Tensor
    moments: Moments


class ScaleRewards(OrderedPipe, Discounted):
    """Divides each reward by the running standard deviation of the discounted return, as SB3's VecNormalize does.

        return = gamma * return + reward      (for each lane; it begins anew after an episode's end or a break)
        reward = clip(reward / sqrt(var(all returns so far) + 1e-8))

    The env's own reward is kept as `env_reward`. `gamma` defaults to the stream's, or else to 0.99, and later stages
    follow it. With `[K]` rewards, each signal has its own scale, and `gamma` may be given per signal.
    `clip=None` clips nothing. `std` is the present divisor.

    Scaled rewards would go stale in a replay buffer. There, `track_only=True` leaves the rewards raw, and
    `batches.map(scaler.apply)` scales each batch by the present divisor.
    """

    _fb_shown = ("std",)
    track_only = Setting(check_bool, fixed=True)

    gamma = gamma_setting()
    clip = Setting(or_none(check_float), shown=True, saved=True)

    def __init__(
        self,
        source: Iterable[Any],
        gamma: Gamma | None = None,
        clip: float | None = 10.0,
        *,
        track_only: bool = False,
    ) -> None:
        super().__init__(source)
        self._reader = StepReader(
            "ScaleRewards", self.source, needs=("reward",), remedy_if_merged="put it before the StepMerger"
        )
        require_unsummed("ScaleRewards", spec_of(self.source))
        self._fb_set_discounting(gamma)
        self.clip, self.track_only = clip, track_only
        self._state: _OnHost | _OnDevice | None = None  # It is replaced, and never written to.
        self._alarm = LateAlarm()

    @derived
    def spec(self) -> Spec:
        """A gamma that it was given may be meant for the scale alone, so later stages may have another."""
        steps, own = super().spec, self._fb_own_gamma
        scaled = steps.scaled or not self.track_only
        if steps.gamma_source is not None:
            return steps.replace(scaled=scaled)
        source = "ScaleRewards" if own is None else None
        return steps.replace(gamma=gamma_for(own, steps), gamma_source=source, scaled=scaled)

    @property
    def std(self) -> Any:
        """The number by which the last rewards were divided, or with `[K]` rewards an array of them."""
        std = np.ones(1) if self._state is None else np.sqrt(_to_host(self._state).moments[VAR] + EPS)
        return std.item() if len(std) == 1 else std

    def apply(self, batch: Mapping[Any, Any]) -> dict[str, Tensor]:
        """Returns a batch's `reward` under the present divisor, and its `env_reward`. It never waits for a device."""
        if not self.track_only:
            raise ValueError("apply would scale the rewards a second time; build the ScaleRewards with track_only=True")
        reward, state = as_tensor("reward", batch["reward"]), self._state or _first_state(1)
        variance = state.moments.var if isinstance(state, _OnDevice) else state.moments[VAR]
        scaled = (reward / (send_floats(variance, reward.device) + EPS).sqrt()).to(reward.dtype).view_as(reward)
        if self.clip is not None:
            scaled = scaled.clamp(-self.clip, self.clip)
        return {"reward": scaled, ENV_REWARD: batch.get(ENV_REWARD, reward)}

    def pull(self, want: Want = ONE_STEP) -> Rows:
        if self._alarm.has_gone_off():
            raise ValueError(_NOT_FINITE)
        try:
            rows = self._reader.pull(self.source, want)
        except StopIteration:
            if self._alarm.has_gone_off(wait=True):
                raise ValueError(_NOT_FINITE) from None
            raise
        gamma, _ = self._fb_discounting(rows.layout)
        clip = math.inf if self.clip is None else self.clip
        scaled: np.ndarray | Tensor
        if rows.layout.device_or_none is None:
            scaled = self._scale_on_host(marks_of(rows), reward := rows.numpy("reward"), gamma, clip)
        elif (lanes := lanes_of_rows(rows)) is not None:
            scaled = self._scale_on_device(rows.leaves(), lanes, gamma, clip)
            reward = rows["reward"]
        else:
            scaled = self._scale_on_host(marks_of(rows), as_array("reward", reward := rows["reward"]), gamma, clip)
            scaled = send(scaled, rows.layout.device)
        if self.track_only:
            return self._reader.without_added_ids(rows)
        columns = {"reward": scaled} if ENV_REWARD in rows.layout.fields else {"reward": scaled, ENV_REWARD: reward}
        return self._reader.without_added_ids(rows.with_own_columns(columns))

    def _scale_on_host(self, marks: np.ndarray, reward: np.ndarray, gamma: np.ndarray, clip: float) -> np.ndarray:
        state = _first_state(len(gamma)) if self._state is None else _to_host(self._state)
        scaled, shape = np.empty_like(reward), (len(marks), len(gamma))
        state = _OnHost(*scale_rewards(*state, marks, reward.reshape(shape), gamma, clip, scaled.reshape(shape)))
        if not math.isfinite(state.moments.sum()):
            raise ValueError(_NOT_FINITE)
        self._state = state
        return scaled

    def _scale_on_device(self, leaves: dict[Key, Tensor], lanes: range, gamma: np.ndarray, clip: float) -> Tensor:
        reward, state = leaves["reward"], self._state or _first_state(len(gamma))
        if not (isinstance(state, _OnDevice) and state.lanes == lanes):
            state = _to_device(_to_host(state), lanes, reward.device)
        dtype = state.returns.dtype
        decay = gamma.item() if len(gamma) == 1 else send(torch.from_numpy(gamma).to(dtype), reward.device)
        by_signal = reward.view(len(lanes), -1)
        returns = by_signal + torch.where(continues(state.marks, leaves)[:, None], decay * state.returns, 0)
        var, mean = torch.var_mean(returns, 0, correction=0)
        moments = state.moments.merged(Moments(mean, var, torch.full_like(var, len(lanes))))
        is_finite = moments.is_finite()
        self._alarm.note(~is_finite)
        moments = moments.where(is_finite, state.moments)
        marks = {key: leaves[key].clone() for key in MARKS.keys[1:]}
        self._state = _OnDevice(lanes, marks, torch.where(is_finite, returns, 0), moments)
        return (by_signal / (moments.var + EPS).sqrt()).clamp(-clip, clip).float().view_as(reward)

    def get_state(self) -> State:
        return super().get_state() | {"scale": None if self._state is None else tuple(_to_host(self._state))}

    def reset(self, initial_state: State | None = None) -> None:
        """A restart drops the returns of the episodes in progress, and keeps the statistics."""
        super().reset(initial_state)
        if initial_state:
            self._state = initial_state["scale"] and _OnHost(*initial_state["scale"])
        elif self._state is not None:
            running, returns, moments = _to_host(self._state)
            self._state = _OnHost(running[:0], returns[:0], moments)


def _first_state(signals: int) -> _OnHost:
    return _OnHost(np.empty(0, MARK), np.empty((0, signals)), np.array([[0.0], [1], [_FIRST_COUNT]]).repeat(signals, 1))


def _to_host(state: _OnHost | _OnDevice) -> _OnHost:
    if isinstance(state, _OnHost):
        return state
    running = np.empty(len(state.lanes), MARK)
    running["env_id"] = state.lanes
    for key, column in state.marks.items():
        running[str(key)] = as_array(key, column)
    returns, moments = (
        as_array("reward", part).astype(np.float64) for part in (state.returns, torch.stack([*state.moments]))
    )
    return _OnHost(running, returns, moments)


def _to_device(state: _OnHost, lanes: range, device: torch.device) -> _OnDevice:
    """The episodes of other lanes are dropped."""
    running, returns = np.zeros(len(lanes), MARK), np.zeros((len(lanes), state.moments[COUNT].size))
    running["truncated"] = True
    _, places, rows = np.intersect1d(lanes, state.running["env_id"], return_indices=True)
    running[places], returns[places] = state.running[rows], state.returns[rows]
    floats = (send_floats(part, device) for part in (returns, *state.moments))
    marks = {key: send(running[str(key)].copy(), device) for key in MARKS.keys[1:]}
    return _OnDevice(lanes, marks, next(floats), Moments(*floats))
