"""Adversarial distributional training."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.core.classifier import Classifier
from stockade.core.errors import require_positive
from stockade.training.batch import Batch
from stockade.training.objectives.one_step import Standard


@dataclass(frozen=True, kw_only=True)
class Adt(Standard):
    """Train on a sample from a distribution of perturbations that is both harmful and wide.

    d = eps tanh(mu + softplus(rho) n). Sign steps on mu and rho raise the mean CE over `samples` draws, plus
    `entropy` times the entropy of d. This is the explicit variant of Dong et al. 2020.
    """

    steps: int = 7
    samples: int = 5
    entropy: float = 0.01
    rate: float = 0.3
    norms: ClassVar = ("linf",)

    def __post_init__(self) -> None:
        require_positive(self, "steps", "samples", "rate")
        require_positive(self, "entropy", or_zero=True)

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        return _sample(batch, *self.distribution(batch.frozen(model), batch))[0]

    def distribution(self, view: Classifier, batch: Batch) -> tuple[Tensor, Tensor]:
        """mu and rho."""
        shape = torch.zeros(2, *batch.clean.shape, device=batch.clean.device)
        for _ in range(self.steps):
            total = shape.requires_grad_().new_zeros(())
            for _ in range(self.samples):
                points, entropy = _sample(batch, shape[0], shape[1])
                gradient = view.slope(points, batch.attack_loss).gradient
                total = total + (points * gradient).sum() + self.entropy * entropy.sum()
            shape = shape.detach() + self.rate * torch.autograd.grad(total, shape)[0].sign()
        return shape[0], shape[1]


def _sample(batch: Batch, mu: Tensor, rho: Tensor) -> tuple[Tensor, Tensor]:
    """Perturbed images, and each one's estimate of the entropy, less a constant."""
    sigma = F.softplus(rho)
    squashed = torch.tanh(mu + sigma * batch.noise.normal(*mu.shape[1:]))
    entropy = (sigma * (1 - squashed.square() + 1e-8)).log().flatten(1).mean(1)
    return (batch.clean + batch.threat.eps * squashed).clamp(0, 1), entropy
