"""What the signals that learn share: an encoder of observations, an optimiser, and a generator of their own."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from ..core.checks import check_device, check_float, check_int
from ..core.layout import CPU
from ..core.seeding import Stream, seeded_generator
from ..core.settings import Setting
from .gradient_step import descend
from .inputs import spaces_of
from .networks import Encoder, _Pixels, _Standardise  # noqa: F401  Pickled signals name them here.
from .reward_signals import RewardSignal

_TURN = threading.RLock()  # One for all signals, which may share an encoder, and can then be pickled.


class LearnedSignal(RewardSignal):
    """A subclass adds its networks to `networks` inside `_building`, and writes `_reward` and `update`."""

    def __init__(self, env: Any, seed: int | None, device: torch.device | str | None, **settings: Any) -> None:
        super().__init__(**settings)
        self._observations, self._actions = spaces_of(env)
        self._rng, self._device = seeded_generator(seed, Stream.LEARNED_SIGNALS), check_device(device) or CPU
        self.networks, self.updates, self._seed = nn.ModuleDict(), 0, seed

    def _set_lr(self, lr: float) -> None:
        self.optimiser.param_groups[0]["lr"] = check_float("lr", lr)

    lr = Setting(lambda self: self.optimiser.param_groups[0]["lr"], assign=_set_lr)
    hidden = Setting("_hidden")
    seed = Setting("_seed")
    device = Setting("_device")

    @contextmanager
    def _building(self, encoder: nn.Module | None, hidden: int, lr: float) -> Iterator[int]:
        """Gives the number of features. Torch's global generator is left as it was."""
        if not isinstance(encoder, nn.Module | None):
            raise TypeError(f"encoder must be an nn.Module, not {type(encoder).__name__}")
        hidden, lr = check_int("hidden", hidden), check_float("lr", lr)
        self._hidden = hidden
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(self._rng.integers(2**62)))
            self._encode = self.networks["encoder"] = Encoder(self._observations, encoder, hidden)
            self.networks.to(self._device)
            blank = [
                torch.tensor(getattr(leaf.space, "start", 0), device=self._device).expand(2, *leaf.shape)
                for leaf in self._observations.leaves
            ]
            with torch.no_grad(), self._mode(False):
                features = self._encode(self._encode.prepare(blank)).shape[1]
            yield features
        self.optimiser = torch.optim.Adam(self.networks.to(self._device).parameters(), lr, fused=True)

    def _reward(self, steps: TensorDictBase) -> Tensor:
        raise NotImplementedError

    def reward(self, steps: TensorDictBase) -> Tensor:
        """0 until the first update."""
        with torch.no_grad(), self._mode(False):
            reward = self._reward(steps)
        return reward if self.updates else torch.zeros_like(reward)

    @contextmanager
    def _training(self, *values: list[Tensor]) -> Iterator[None]:
        """Only inside do dropout and batch norm of a user's encoder act. A NaN would spoil the signal for good."""
        if not all(value.isfinite().all() for each in values for value in each if value.is_floating_point()):
            raise ValueError(f"{type(self).__name__} got NaN or inf in 'obs' or 'action'; find it with a NanGuard")
        with self._mode(True), torch.enable_grad():
            yield

    @contextmanager
    def _mode(self, training: bool) -> Iterator[None]:
        """A user's encoder is left in the mode that it had. A Prefetch does not score during an update."""
        own = self._encode.own
        with _TURN:
            modes = [(module, module.training) for module in (own.modules() if own is not None else ())]
            try:
                if own is not None:
                    own.train(training)
                yield
            finally:
                for module, mode in modes:
                    module.training = mode

    def _descend(self, loss: Tensor) -> None:
        descend(type(self).__name__, self.optimiser, loss)
        self.updates += 1

    def state_dict(self) -> dict[str, Any]:
        own = {"updates": self.updates, "rng": self._rng.bit_generator.state}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.updates, self._rng.bit_generator.state = state["updates"], state["rng"]
