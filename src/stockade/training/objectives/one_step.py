"""Ordinary training, and adversarial training with one gradient step."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from stockade.attacks import losses
from stockade.core.errors import require, require_positive
from stockade.core.threats import noisy, per_image
from stockade.training.batch import Batch
from stockade.training.recipe import Recipe


def step_from(start: Tensor, gradient: Tensor, batch: Batch, size: Tensor | float) -> Tensor:
    """The steepest step of this size, kept within the pixel range."""
    return (start + size * batch.threat.direction(gradient)).clamp_(0, 1)


@dataclass(frozen=True, kw_only=True)
class Standard:
    """Ordinary training: cross-entropy on the clean images. It gives no robustness."""

    norms: ClassVar[tuple[str, ...]] = ()
    recipe: ClassVar = Recipe()

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        return batch.clean

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        return batch.cross_entropy(model(crafted)).mean()


@dataclass(frozen=True, kw_only=True)
class _OneStep(Standard):
    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")
    one_step: ClassVar = True


@dataclass(frozen=True, kw_only=True)
class FgsmAt(_OneStep):
    """Clean and FGSM images together. The model often learns to beat FGSM alone.

    alpha * CE(x) + (1 - alpha) * CE(x'). Goodfellow, Shlens and Szegedy 2015.
    """

    alpha: float = 0.5

    def __post_init__(self) -> None:
        require(0 <= self.alpha <= 1, f"fgsm-at: alpha must lie between 0 and 1, not {self.alpha}.")

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        gradient = batch.frozen(model).slope(batch.clean, batch.attack_loss).gradient
        return step_from(batch.clean, gradient, batch, batch.threat.eps)

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        clean, attacked = (batch.cross_entropy(logits) for logits in both(model, batch.clean, crafted))
        return (self.alpha * clean + (1 - self.alpha) * attacked).mean()


def both(model: nn.Module, clean: Tensor, crafted: Tensor) -> tuple[Tensor, Tensor]:
    """The logits of clean and crafted images, from one pass.

    In two passes, batch norm would tell the model which kind it has, and in eval mode nothing does.
    """
    logits = model(torch.cat([clean, crafted]))
    halves = logits.chunk(2)
    for number, half in enumerate(halves):
        vars(half)["heads"] = [(weight, scores.chunk(2)[number]) for weight, scores in getattr(logits, "heads", ())]
    return halves[0], halves[1]


@dataclass(frozen=True, kw_only=True)
class KurakinAt(_OneStep):
    """A `share` of each batch takes one step of random size towards its least likely class, and counts `weight`.

    Sizes are |N(0, eps^2)|, cut off at 2 eps. It resists one-step attacks only. Kurakin, Goodfellow and Bengio 2017.
    """

    share: float = 0.5
    weight: float = 0.3
    white_box: ClassVar = False

    def __post_init__(self) -> None:
        require_positive(self, "weight")
        require(0 < self.share <= 1, f"kurakin-at: share must be above 0 and at most 1, not {self.share}.")

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        part, view = batch[: self._count(batch)], batch.frozen(model)  # batches come shuffled
        unlikely = losses.Loss(lambda logits: logits.log_softmax(1).min(1).values, ())
        sizes = torch.special.ndtri(0.5 + 0.47724986 * part.noise.uniform()) * batch.threat.eps  # P(0 < N < 2)
        moved = step_from(part.clean, view.slope(part.clean, unlikely).gradient, batch, per_image(sizes, part.clean))
        return torch.cat([moved, batch.clean[len(moved) :]])

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        weights = crafted.new_ones(len(batch))
        weights[: self._count(batch)] = self.weight
        return (weights * batch.cross_entropy(model(crafted))).sum() / weights.sum()

    def _count(self, batch: Batch) -> int:
        return max(round(self.share * len(batch)), 1)


@dataclass(frozen=True, kw_only=True)
class FastAt(_OneStep):
    """One gradient step from a random start, at twice the cost of ordinary training.

    The step is `step_share` times eps. Training stops at the best epoch if robustness collapses.
    Wong, Rice and Kolter 2020.
    """

    step_share: float = 1.25
    recipe: ClassVar = Recipe(epochs=15, rate=0.2, schedule="triangle")

    def __post_init__(self) -> None:
        require_positive(self, "step_share")

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        start = batch.threat.random_point(batch.clean, batch.noise)
        gradient = batch.live(model).slope(start, batch.attack_loss).gradient
        return batch.project(step_from(start, gradient, batch, self.step_share * batch.threat.eps))


@dataclass(frozen=True, kw_only=True)
class NFgsm(_OneStep):
    """FGSM from strong noise, with no projection. It costs as much as fast-at, and seldom collapses.

    x0 = clip(x + U(-noise eps, noise eps)), then x' = clip(x0 + eps sign(grad)). de Jorge et al. 2022.
    """

    noise: float = 2.0
    norms: ClassVar = ("linf",)
    recipe: ClassVar = Recipe(epochs=30, rate=0.2, schedule="triangle")

    def __post_init__(self) -> None:
        require_positive(self, "noise", or_zero=True)

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        start = noisy(batch.clean, batch.noise, self.noise * batch.threat.eps)
        return step_from(start, batch.live(model).slope(start, batch.attack_loss).gradient, batch, batch.threat.eps)
