"""`RewardSignal`, the base of one reward, and `RewardSignals`, the stage that gives each row several rewards."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core import timers
from ..core.checks import check_bool, check_float, check_fraction
from ..core.layout import rows_of
from ..core.leaves import Key, as_dense, flatten, to_tensordict
from ..core.pipe import Pipe, State, derived
from ..core.rows import ONE_STEP, Rows, Want, as_item
from ..core.settings import KeptSetting, WrongType, is_ours
from ..core.spec import ENV_REWARD, Spec, check_bootstrap, check_gamma, check_signal_count, require_unsummed, spec_of
from ..core.user_code import Learner, call_without_grad

_MERGED = (
    "RewardSignals got merged rows; put it before the StepMerger, or for n-step replay sample Sequences(n, pad=True) "
    "and call first_last on its result"
)
_CHECKS = {"strength": check_float, "gamma": check_fraction, "bootstrap_terminal": check_bool}


class RewardSignal(Learner):
    """The base class of a reward. Subclass it and write `reward`, and `update` if it learns:

        class Upright(fb.RewardSignal):
            def reward(self, steps):
                return steps["obs"][:, 2].cos()

    The reward is multiplied by `strength` and discounted by `gamma`, and both may be set at any time. With
    `bootstrap_terminal`, a terminal row still bootstraps, so that the signal does not reward staying alive.
    The three default to the class attributes of the same names: 1, 0.99 and False. Checkpoints include each public
    attribute that has a `state_dict`, such as a module or an optimiser.
    """

    gamma = 0.99
    bootstrap_terminal = False

    def __init__(
        self, *, strength: float | None = None, gamma: float | None = None, bootstrap_terminal: bool | None = None
    ) -> None:
        super().__init__()
        self.strength = self.strength if strength is None else strength
        self.gamma = self.gamma if gamma is None else gamma
        self.bootstrap_terminal = self.bootstrap_terminal if bootstrap_terminal is None else bootstrap_terminal

    def __setattr__(self, name: str, value: Any) -> None:
        """These three are no `Setting`s, since a subclass may give them other defaults."""
        if name in _CHECKS:  # A schedule may set tensors.
            try:
                value = _CHECKS[name](name, value.item() if hasattr(value, "item") else value)
            except TypeError as error:
                raise WrongType(str(error)) from None
        super().__setattr__(name, value)

    def reward(self, steps: TensorDictBase) -> Any:
        """Returns one number for each of `[n]` steps, whose key `reward` is the env's. It runs without gradients."""
        raise NotImplementedError(f"{type(self).__name__} must define reward(steps)")

    def update(self, steps: TensorDictBase) -> Mapping[str, float]:
        """Learns from `[n]` steps, and returns its losses by name."""
        return {}

    def __repr__(self) -> str:
        settings = f"strength={self.strength}, gamma={self.gamma}, bootstrap_terminal={self.bootstrap_terminal}"
        return f"{type(self).__name__}({settings})"


class Extrinsic(RewardSignal):
    """The reward signal that is the env's own reward."""

    def reward(self, steps: TensorDictBase) -> Tensor:
        return steps["reward"]


class RewardSignals(Pipe):
    """A stage that gives each row one reward for each of the named `signals`, as `reward` of shape `[K]`.

    Each reward is multiplied by its signal's strength. With one signal, `reward` stays a scalar. The env's reward is
    kept as `env_reward`. Items may be steps, or replayed batches of rows or sequences, which are scored afresh.

    The stages and units downstream follow the signals' `gamma` and `bootstrap_terminal`. This stage has both as
    tuples, in the form that `first_last` takes.
    """

    _fb_shown = ("names",)
    signals: dict[str, RewardSignal]

    def __init__(self, source: Iterable[Any], signals: Mapping[str, RewardSignal]) -> None:
        super().__init__(source)
        if not isinstance(signals, Mapping) or not signals:
            raise TypeError("signals must be a dict of one or more, such as {'env': fb.Extrinsic()}")
        for name, signal in signals.items():
            if not isinstance(name, str) or not isinstance(signal, RewardSignal):
                raise TypeError(f"signals needs a name and a RewardSignal instance, not {name!r} and {signal!r}")
        spec = spec_of(self.source)
        if spec.kind == "merged":
            raise ValueError(_MERGED)
        if spec.scaled is not None and spec.order != "drawn":
            raise ValueError("RewardSignals starts from the env's reward, and would undo ScaleRewards; put it first")
        require_unsummed("RewardSignals", spec)
        self.signals = dict(signals)
        self._fb_initial_settings = {name: self._fb_get_from_signals(name) for name in ("gamma", "bootstrap_terminal")}
        self._fb_unscored: Rows | None = None  # Rows stay here until they are scored, in case that raises.

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the signals, in the order of the rewards."""
        return tuple(self.signals)

    def _fb_get_from_signals(self, name: str) -> Any:
        """Returns a tuple of each signal's setting, or with one signal just its value."""
        values = [getattr(signal, name) for signal in self.signals.values()]
        return tuple(values) if len(values) > 1 else values[0]

    def _fb_set_on_signals(self, name: str, value: Any) -> None:
        """Gives each signal its entry of a tuple, or all signals the same value."""
        check_signal_count(self.names, value)  # It raises for a tuple of another length.
        values = value if isinstance(value, tuple) else [value] * len(self.signals)
        for signal, signal_value in zip(self.signals.values(), values):
            setattr(signal, name, signal_value)

    def _get_gamma(self) -> float | tuple[float, ...]:
        return self._fb_get_from_signals("gamma")

    def _set_gamma(self, value: Any) -> None:
        self._fb_set_on_signals("gamma", check_gamma(value))

    def _get_bootstrap_terminal(self) -> bool | tuple[bool, ...]:
        return self._fb_get_from_signals("bootstrap_terminal")

    def _set_bootstrap_terminal(self, value: Any) -> None:
        self._fb_set_on_signals("bootstrap_terminal", check_bootstrap(value))

    gamma = KeptSetting(_get_gamma, _set_gamma, saved=True)
    bootstrap_terminal = KeptSetting(_get_bootstrap_terminal, _set_bootstrap_terminal, saved=True)

    def _fb_settings(self) -> dict[str, Any]:
        return {"names": self.names} | super()._fb_settings()

    def _fb_changed(self) -> set[str]:
        return {
            name for name, initial in self._fb_initial_settings.items() if initial != self._fb_get_from_signals(name)
        }

    @derived
    def spec(self) -> Spec:
        discounting = {"gamma": self.gamma, "bootstrap_terminal": self.bootstrap_terminal}
        return super().spec.replace(**discounting, gamma_source="RewardSignals", rewards="signals")

    def pull(self, want: Want = ONE_STEP) -> Rows:
        """A signal of your own is given one step at a time, since it may remember something of each lane."""
        if self._fb_unscored is None:
            are_ours = all(is_ours(type(signal)) for signal in self.signals.values())
            self._fb_unscored = self.source.pull(want if are_ours else ONE_STEP)
        if "advantage" in self._fb_unscored.layout.fields:
            raise ValueError("RewardSignals got rows that already have 'advantage'; put it before the AdvantageBuffer")
        tally = self._fb_tally
        scored = rows_of(self.score(as_item(self._fb_unscored)), tally.layout)
        self._fb_unscored, tally.layout = None, scored.layout
        return scored

    def score(self, batch: TensorDictBase) -> TensorDictBase:
        """Returns these rows or sequences with their rewards, as this stage would emit them. No signal learns."""
        steps, mask = _unpadded_steps(batch)
        if "span" in steps:
            raise ValueError(_MERGED)
        rewards = [_scaled_reward(name, signal, steps) for name, signal in self.signals.items()]
        reward = torch.stack(rewards, 1) if len(rewards) > 1 else rewards[0]
        if mask is not None:
            reward = reward.new_zeros((*batch.shape, *reward.shape[1:])).index_put_((mask,), reward)
        leaves = flatten(batch)
        leaves.setdefault(ENV_REWARD, leaves["reward"])
        return to_tensordict(leaves | {"reward": reward}, batch.shape, batch.device)

    def update(self, batch: TensorDictBase) -> dict[str, float]:
        """Has each signal learn from these rows or sequences. Returns their losses as `{"name/loss": value}`."""
        steps, _ = _unpadded_steps(batch)
        count = len(steps["reward"])
        if not count:
            return {}
        losses: dict[str, float] = {}
        for name, signal in self.signals.items():
            with timers.timed(f"{name}.update"), torch.enable_grad():
                signal_losses = signal.update(to_tensordict(dict(steps), (count,))) or {}
            losses |= {f"{name}/{key}": float(as_dense(key, value)) for key, value in signal_losses.items()}
        return losses

    def combine(self, advantage: Tensor, *, normalize: bool = False, mask: Tensor | None = None) -> Tensor:
        """Sums the signals' advantages `[..., K]` into the one that the policy learns from.

        `normalize` standardises the sum. For sequences, pass their `mask`, so that padding does not count.
        """
        count = len(self.signals)
        if count > 1:
            if advantage.ndim < 2 or advantage.shape[-1] != count:
                raise ValueError(f"advantage needs the shape [..., {count}], not {list(advantage.shape)}")
            advantage = advantage.sum(-1)
        if not check_bool("normalize", normalize):
            return advantage
        unpadded = advantage if mask is None else advantage[mask]
        return (advantage - unpadded.mean()) / (unpadded.std(correction=min(1, unpadded.numel() - 1)) + 1e-8)

    def discount(self, batch: TensorDictBase) -> Tensor:
        """Returns the factor of each signal's V(next_obs) in single-step rows: its gamma, or 0 with no bootstrap."""
        terminated = batch["terminated"][..., None] if len(self.signals) > 1 else batch["terminated"]
        gamma = torch.tensor(self.gamma, dtype=torch.float32, device=terminated.device)
        return gamma * (~terminated | terminated.new_tensor(self.bootstrap_terminal))

    def get_state(self) -> State:
        return super().get_state() | {"held": None if self._fb_unscored is None else self._fb_unscored.to_tensordict()}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        held = initial_state["held"] if initial_state else None
        self._fb_unscored = None if held is None else Rows.of(held)


def _scaled_reward(name: str, signal: RewardSignal, steps: dict[Key, Tensor]) -> Tensor:
    """Returns one signal's reward for each step, times its strength."""
    env_reward = steps["reward"]
    count = len(env_reward)
    if count:
        reward = as_dense(name, call_without_grad(name, signal.reward, to_tensordict(dict(steps), (count,))))
    else:
        reward = torch.empty(0)
    if reward.shape not in ((count,), (count, 1)):
        raise ValueError(f"the signal {name!r} must give the shape [{count}], not {list(reward.shape)}")
    return reward.reshape(count).to(env_reward.device, torch.float32) * signal.strength


def _unpadded_steps(batch: object) -> tuple[dict[Key, Tensor], Tensor | None]:
    """Returns a batch's steps in one dimension, with the env's `reward`. For sequences, it also returns their mask."""
    if not isinstance(batch, TensorDictBase) or batch.ndim not in (1, 2):
        raise TypeError("RewardSignals needs a TensorDict with the batch_size [rows] or [sequences, time]")
    leaves = flatten(batch)
    if ENV_REWARD in leaves:
        leaves["reward"] = leaves.pop(ENV_REWARD)
    if "reward" not in leaves:
        raise ValueError(f"RewardSignals needs the key 'reward', but its items have only {list(leaves)}")
    if batch.ndim == 1:
        return leaves, None
    mask = leaves.get("mask", torch.ones(batch.shape, dtype=torch.bool, device=leaves["reward"].device))
    return {key: leaf[mask.to(leaf.device)] for key, leaf in leaves.items()}, mask
