"""RewardSignals, and the base of a signal."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..core import timers
from ..core.checks import check_bool, check_float
from ..core.layout import Key, as_tensor, flatten, to_tensordict
from ..core.models import Learner, call_without_grad
from ..core.pipe import State
from ..core.settings import Setting
from ..stages.per_signal_settings import ENV_REWARD, SignalSource, bootstraps, gammas, like


class RewardSignal(Learner):
    """One reward. Subclass it and write `reward`, and `update` if it learns:

        class Upright(fb.RewardSignal):
            def reward(self, steps):
                return steps["obs"][:, 2].cos()

    Its reward is multiplied by `strength` and discounted by `gamma`, and both may be set at any time. With
    `bootstrap_terminal`, a terminal row still bootstraps, so that the signal does not pay for staying alive.
    The three default to the class's own: 1, 0.99 and False. Attributes that have a `state_dict`,
    such as modules and optimisers, are in checkpoints.
    """

    gamma, bootstrap_terminal = 0.99, False

    def __init__(
        self, *, strength: float | None = None, gamma: float | None = None, bootstrap_terminal: bool | None = None
    ) -> None:
        super().__init__()
        self.strength = check_float("strength", self.strength if strength is None else strength)
        self.gamma = check_float("gamma", self.gamma if gamma is None else gamma, 0, 1)
        endless = self.bootstrap_terminal if bootstrap_terminal is None else bootstrap_terminal
        self.bootstrap_terminal = check_bool("bootstrap_terminal", endless)

    def reward(self, steps: TensorDictBase) -> Any:
        """One number for each of `[n]` steps, whose `reward` is the env's. It runs without gradients."""
        raise NotImplementedError(f"{type(self).__name__} must define reward(steps)")

    def update(self, steps: TensorDictBase) -> Mapping[str, float]:
        """Learns from `[n]` steps, and returns its losses by name."""
        return {}

    def __repr__(self) -> str:
        settings = f"strength={self.strength}, gamma={self.gamma}, bootstrap_terminal={self.bootstrap_terminal}"
        return f"{type(self).__name__}({settings})"


class Extrinsic(RewardSignal):
    """The env's own reward."""

    def reward(self, steps: TensorDictBase) -> Tensor:
        return steps["reward"]


class RewardSignals(SignalSource):
    """Makes `reward` `[K]`: each of the named `signals`' own, times its strength. With one, it stays a scalar.

    The env's reward is kept as `env_reward`. Items are steps, or replayed batches of rows or sequences, which are
    scored afresh. A StepMerger or AdvantageBuffer downstream follows the signals' `gamma` and
    `bootstrap_terminal`, which this stage has as tuples, in the form that `first_last` takes.
    """

    _fb_shown = ("names",)
    _built: Mapping[str, Any] = {}  # Older pickles lack it.

    def __init__(self, source: Iterable[Any], signals: Mapping[str, RewardSignal]) -> None:
        super().__init__(source)
        if not isinstance(signals, Mapping) or not signals:
            raise TypeError("signals must be a dict of one or more, such as {'env': fb.Extrinsic()}")
        for name, signal in signals.items():
            if not isinstance(name, str) or not isinstance(signal, RewardSignal):
                raise TypeError(f"signals needs a name and a RewardSignal instance, not {name!r} and {signal!r}")
        self.signals = dict(signals)
        self._built = {name: self._each(name) for name in ("gamma", "bootstrap_terminal")}
        self._held: Any = None  # An item stays here until it is scored, in case that raises.

    names = property(lambda self: tuple(self.signals), doc="In the order of the rewards.")

    def _fb_settings(self) -> dict[str, Any]:
        return {"names": self.names, "gamma": self.gamma, "bootstrap_terminal": self.bootstrap_terminal}

    def _each(self, name: str) -> Any:
        values = tuple(getattr(signal, name) for signal in self.signals.values())
        values = tuple(value.item() if hasattr(value, "item") else value for value in values)  # A schedule's numbers.
        return values if values[1:] else values[0]

    def _set_each(self, name: str, value: Any) -> None:
        values = value if isinstance(like(self.names, value), tuple) else [value] * len(self.signals)
        for signal, own in zip(self.signals.values(), values):
            setattr(signal, name, own)

    gamma = Setting(
        lambda self: self._each("gamma"), assign=lambda self, value: self._set_each("gamma", gammas(value)), shared=True
    )
    bootstrap_terminal = Setting(
        lambda self: self._each("bootstrap_terminal"),
        assign=lambda self, value: self._set_each("bootstrap_terminal", bootstraps(value)),
        shared=True,
    )

    def _fb_changed(self) -> set[str]:
        return {name for name, built in self._built.items() if built != self._each(name)}

    def next(self) -> TensorDictBase:
        if self._held is None:
            self._held = next(self.source)
        if "advantage" in self._held:
            raise ValueError("RewardSignals got rows that already have 'advantage'; put it before the AdvantageBuffer")
        scored = self.score(self._held)
        self._held = None
        return scored

    def score(self, batch: TensorDictBase) -> TensorDictBase:
        """What this stage would emit for these rows or sequences. No signal learns from them."""
        steps, real_steps = _steps(batch)
        if "span" in steps:
            raise ValueError(
                "RewardSignals got merged rows (they have 'span'); put it before the StepMerger, or for n-step replay "
                "sample Sequences(n, pad=True) and call first_last on its result"
            )
        (count,), own, columns = steps["reward"].shape[:1], steps["reward"], []
        for name, signal in self.signals.items():
            reward = (
                as_tensor(name, call_without_grad(name, signal.reward, to_tensordict(dict(steps), (count,))))
                if count
                else torch.empty(0)
            )
            if reward.shape not in ((count,), (count, 1)):
                raise ValueError(f"the signal {name!r} must give the shape [{count}], not {list(reward.shape)}")
            columns.append(reward.reshape(count).to(own.device, torch.float32) * signal.strength)
        reward = torch.stack(columns, 1) if columns[1:] else columns[0]
        if real_steps is not None:
            reward = reward.new_zeros((*batch.shape, *reward.shape[1:])).index_put_((real_steps,), reward)
        leaves = flatten(batch)
        leaves.setdefault(ENV_REWARD, leaves["reward"])
        return to_tensordict(leaves | {"reward": reward}, batch.shape, batch.device)

    def update(self, batch: TensorDictBase) -> dict[str, float]:
        """Has each signal learn from these rows or sequences. Returns their losses as `{"name/loss": value}`."""
        steps = _steps(batch)[0]
        losses: dict[str, float] = {}
        for name, signal in self.signals.items() if len(steps["reward"]) else ():
            with timers.timed(f"{name}.update"), torch.enable_grad():
                own = signal.update(to_tensordict(dict(steps), steps["reward"].shape[:1])) or {}
            losses |= {f"{name}/{key}": float(as_tensor(key, value)) for key, value in own.items()}
        return losses

    def combine(self, advantage: Tensor, *, normalize: bool = False, mask: Tensor | None = None) -> Tensor:
        """The policy's advantage: the sum of the signals' `[..., K]`.

        `normalize` standardises it, over the real steps where sequences' `mask` is given.
        """
        if (count := len(self.signals)) > 1:
            if advantage.ndim < 2 or advantage.shape[-1] != count:
                raise ValueError(f"advantage needs the shape [..., {count}], not {list(advantage.shape)}")
            advantage = advantage.sum(-1)
        if not check_bool("normalize", normalize):
            return advantage
        counted = advantage if mask is None else advantage[mask]
        return (advantage - counted.mean()) / (counted.std(correction=min(1, counted.numel() - 1)) + 1e-8)

    def discount(self, batch: TensorDictBase) -> Tensor:
        """For unmerged rows, the factor of each signal's V(next_obs): its gamma, or 0 where it stops."""
        terminated = batch["terminated"][..., None] if len(self.signals) > 1 else batch["terminated"]
        gamma = torch.tensor(self.gamma, dtype=torch.float32, device=terminated.device)
        return gamma * (~terminated | terminated.new_tensor(self.bootstrap_terminal))

    def get_state(self) -> State:
        return super().get_state() | {"held": self._held}

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._held = initial_state["held"] if initial_state else None


def _steps(batch: Any) -> tuple[dict[Key, Tensor], Tensor | None]:
    """The real steps in one dimension, with the env's `reward`. For sequences, also where those lie."""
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
