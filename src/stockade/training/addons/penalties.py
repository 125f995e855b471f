"""Penalties on how fast a network's layers can change. On their own they give little robustness."""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.core.errors import require_positive
from stockade.core.features import capturing, stage_ends
from stockade.training.batch import Batch
from stockade.training.learner import Learner
from stockade.training.roles import Addon


@dataclass(frozen=True, kw_only=True)
class LipschitzPenalty(Addon):
    """Add `weight` times the sum of the layers' squared operator norms. It is no certificate.

    Each norm is that of the whole convolution, tracked by one power iteration a step. After Szegedy et al. 2014.
    """

    weight: float = 0.01

    def __post_init__(self) -> None:
        require_positive(self, "weight", or_zero=True)

    def penalty(self, learner: Learner, batch: Batch) -> Tensor | float:
        total: Tensor | float = 0.0
        for site in learner.sites:
            if isinstance(site.layer, nn.Conv2d | nn.Linear):
                if (key := f"singular.{site.name}") not in batch.memory:
                    shape = site.takes if isinstance(site.layer, nn.Conv2d) else site.takes[-1:]
                    batch.memory[key] = torch.randn(1, *shape, device=batch.clean.device)
                vector = batch.memory[key].detach().requires_grad_()
                (pulled,) = torch.autograd.grad(_linear_part(site.layer, vector).square().sum(), vector)
                if pulled.any():  # a layer that starts at zero would lose its vector for good
                    batch.memory[key] = pulled / pulled.norm()
                total = total + _linear_part(site.layer, batch.memory[key]).square().sum()
        return self.weight * total


def _linear_part(layer: nn.Conv2d | nn.Linear, vector: Tensor) -> Tensor:
    if isinstance(layer, nn.Linear):
        return F.linear(vector, layer.weight)
    return F.conv2d(vector, layer.weight, None, layer.stride, layer.padding, layer.dilation, layer.groups)


@dataclass(frozen=True, kw_only=True)
class Contractive(Addon):
    """Add `weight` times the squared Frobenius norm of each stage's Jacobian or, with `whole`, the whole model's.

    Each is estimated from one random vector of signs. It is taken in train mode, or shrinking the weights before a
    batch norm would lower it for nothing. Gu and Rigazio 2015.
    """

    weight: float = 1e-5
    whole: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "weight", or_zero=True)

    def penalty(self, learner: Learner, batch: Batch) -> Tensor:
        pixels = batch.clean.detach().requires_grad_()
        ends = [] if self.whole else [site.layer for site in stage_ends(learner.sites)[:-1]]
        with capturing(ends) as features:
            logits = learner.model(pixels.clone())
        total = pixels.new_zeros(())
        for before, after in itertools.pairwise([pixels, *features, logits]):
            probe = (after * batch.noise.signs(*after.shape[1:])).sum()
            total = total + torch.autograd.grad(probe, before, create_graph=True)[0].square().sum()
        return self.weight * total / len(batch)
