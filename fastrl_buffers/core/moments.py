"""The running mean and variance of a stream of batches (Chan et al., 1979)."""

from typing import NamedTuple

import torch
from torch import Tensor


class Moments(NamedTuple):
    mean: Tensor
    var: Tensor  # The mean squared deviation, without Bessel's correction.
    count: Tensor  # type: ignore[assignment]

    def merged(self, batch: "Moments") -> "Moments":
        """The moments of both sets of values together."""
        count = self.count + batch.count
        share = batch.count.to(self.mean.dtype) / count.clamp(min=1)
        shift = batch.mean - self.mean
        var = (1 - share) * (self.var + share * shift.square()) + share * batch.var
        return Moments(self.mean + share * shift, var, count)

    def is_finite(self) -> Tensor:
        return (self.mean + self.var).isfinite().all()

    def where(self, condition: Tensor, other: "Moments") -> "Moments":
        """These moments if the condition holds, and else the others. It does not wait for a device."""
        return Moments(*(torch.where(condition, own, others) for own, others in zip(self, other)))
