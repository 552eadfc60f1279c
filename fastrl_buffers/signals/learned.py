"""`LearnedSignal`, the base of Curiosity and GAIL: an encoder of observations, an optimiser and a random generator."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from ..core.checks import check_device, check_float, check_int
from ..core.leaves import CPU
from ..core.ragged import Ragged, values_of
from ..core.seeding import Stream, seeded_generator
from ..core.settings import KeptSetting, Setting
from ..envs.spaces import Leaf
from .network_inputs import inputs_for
from .networks import Encoder, gradient_step
from .reward_signals import RewardSignal

# It is held while a signal scores or learns. All signals have one lock, because they may share an encoder, and because
# a signal with a lock of its own could not be pickled.
_NETWORK_LOCK = threading.RLock()


def _blank(leaf: Leaf) -> Tensor:
    """Returns a value that broadcasts to the leaf's. A ragged one has one element, and text is one of its space."""
    if leaf.kind is None:
        return torch.tensor(getattr(leaf.space, "start", 0))
    if leaf.element is None:
        space = copy.deepcopy(leaf.space)
        space.seed(0)
        return Ragged([space.sample()])
    return Ragged([_blank(leaf.element).expand(1, *leaf.element.shape)], leaf.kind.dtype)


class LearnedSignal(RewardSignal):
    """A reward signal with networks of its own.

    A subclass adds its networks to `networks` inside `with self._building(...)`, and writes `_reward` and `update`.
    """

    networks: nn.ModuleDict
    optimiser: torch.optim.Optimizer
    updates: int

    def __init__(self, env: Any, seed: int | None, device: torch.device | str | None, **settings: Any) -> None:
        super().__init__(**settings)
        self._observations, self._actions = inputs_for(env)
        self._rng = seeded_generator(seed, Stream.LEARNED_SIGNALS)
        self.device = check_device(device) or CPU
        self.seed = seed
        self.networks = nn.ModuleDict()
        self.updates = 0

    def _get_lr(self) -> float:
        return self.optimiser.param_groups[0]["lr"]

    def _set_lr(self, lr: float) -> None:
        self.optimiser.param_groups[0]["lr"] = check_float("lr", lr)

    lr = KeptSetting(_get_lr, _set_lr)
    hidden = Setting(check_int, fixed=True)
    seed = Setting(fixed=True)
    device = Setting(fixed=True)

    @contextmanager
    def _building(self, encoder: nn.Module | None, hidden: int, lr: float) -> Iterator[int]:
        """Builds the encoder and yields its number of features. After the block, it builds the optimiser.

        Inside the block, weights are initialised from the signal's seed. Torch's global generator is left as it was.
        """
        if not isinstance(encoder, nn.Module | None):
            raise TypeError(f"encoder must be an nn.Module, not {type(encoder).__name__}")
        if encoder is None:
            self._observations.require_dense(
                f"{type(self).__name__}'s own encoder",
                "give it an encoder of yours, or as env a pair of spaces that lacks that key",
            )
        self.hidden = hidden
        lr = check_float("lr", lr)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(self._rng.integers(2**62)))
            self._encode = Encoder(self._observations, encoder, self.hidden)
            self.networks["encoder"] = self._encode
            self.networks.to(self.device)
            yield self._fb_count_features()
        self.optimiser = torch.optim.Adam(self.networks.to(self.device).parameters(), lr, fused=True)

    def _fb_count_features(self) -> int:
        """Runs the encoder on two blank observations, since a user's module does not say how wide its output is."""
        blank = [_blank(leaf).to(self.device).expand(2, *leaf.shape) for leaf in self._observations.leaves]
        with torch.no_grad(), self._fb_using_networks(training=False):
            return self._encode(self._encode.prepare(blank)).shape[1]

    def _reward(self, steps: TensorDictBase) -> Tensor:
        raise NotImplementedError

    def reward(self, steps: TensorDictBase) -> Tensor:
        """Returns the reward of each of `[n]` steps. It is 0 until the first update."""
        with torch.no_grad(), self._fb_using_networks(training=False):
            reward = self._reward(steps)
        return reward if self.updates else torch.zeros_like(reward)

    @contextmanager
    def _training(self, *inputs: list[Tensor]) -> Iterator[None]:
        """Turns on gradients and training mode for an update, once its inputs are known to be finite.

        One NaN would spoil the weights and the running statistics for good.
        """
        for values in inputs:
            if not all(values_of(value).isfinite().all() for value in values if value.is_floating_point()):
                raise ValueError(f"{type(self).__name__} got NaN or inf in 'obs' or 'action'; find it with a NanGuard")
        with self._fb_using_networks(training=True), torch.enable_grad():
            yield

    @contextmanager
    def _fb_using_networks(self, training: bool) -> Iterator[None]:
        """Takes the lock, so that a Prefetch does not score during an update, and sets the mode of a user's encoder.

        Its dropout and batch norm act only while `training`. Afterwards it gets back the mode that it had.
        """
        users_encoder = self._encode.own
        with _NETWORK_LOCK:
            if users_encoder is None:
                yield
                return
            modes = [(module, module.training) for module in users_encoder.modules()]
            try:
                users_encoder.train(training)
                yield
            finally:
                for module, mode in modes:
                    module.training = mode

    def _fb_gradient_step(self, loss: Tensor) -> None:
        gradient_step(type(self).__name__, self.optimiser, loss)
        self.updates += 1

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"updates": self.updates, "rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.updates = state["updates"]
        self._rng.bit_generator.state = state["rng"]
