"""Local linearity regularisation."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from stockade.attacks.ascent import Walk, ascend
from stockade.attacks.pgd import fixed_steps
from stockade.core.errors import require_positive
from stockade.core.threats import per_image
from stockade.training.batch import Batch
from stockade.training.objectives.many_steps import Iterative


@dataclass(frozen=True, kw_only=True)
class Llr(Iterative):
    """Make the loss nearly linear, and flat, around each image. Best with smooth-at:activation=softplus.

    With g the gradient at x, PGD finds the d with the largest gap = |L(x + d) - L(x) - <d, g>|.
    The loss is L(x) + weight * gap + mu * |<d, g>|. Qin et al. 2019.
    """

    weight: float = 4.0
    mu: float = 3.0
    exact: ClassVar = True  # the gap is a small difference of large numbers

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "weight", "mu", or_zero=True)

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        view, step = batch.frozen(model), fixed_steps(self.size(batch.threat.eps))
        _, loss, gradient = view.slope(batch.clean, batch.attack_loss)

        def rule(walk: Walk) -> Tensor:
            gap = walk.loss - loss - _dot(walk.point - batch.clean, gradient)
            walk.gradient = per_image(gap.sign(), gradient) * (walk.gradient - gradient)
            return step(walk)

        return ascend(view, batch, self.start(batch), batch.attack_loss, rule, self.steps, keep="last").point

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        # All in train mode. With running statistics, the penalty could be met by shrinking weights that batch norm
        # then scales back, and training goes nowhere.
        logits = model(clean := batch.clean.detach().requires_grad_())
        fit, here, there = batch.cross_entropy(logits), batch.attack_loss(logits), batch.attack_loss(model(crafted))
        linear = _dot(crafted - batch.clean, torch.autograd.grad(here.sum(), clean, create_graph=True)[0])
        return (fit + self.weight * (there - here - linear).abs() + self.mu * linear.abs()).mean()


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).flatten(1).sum(1)
