"""What a training step minimises."""

from dataclasses import dataclass
from typing import ClassVar, Protocol, runtime_checkable

import torch.nn.functional as F
from torch import Tensor, nn

from stockade.attacks import losses
from stockade.attacks.ascent import ascend
from stockade.attacks.pgd import fixed_steps
from stockade.core.classifier import Classifier
from stockade.core.errors import require_positive
from stockade.core.problem import Problem
from stockade.training.recipe import Recipe


@runtime_checkable
class Objective(Protocol):
    """The objective role. Both calls find the model in train mode.

    A class may also set `recipe`, its default Recipe, and `norms`, the norms it needs a threat in (none if empty).
    """

    def craft(self, model: nn.Module, batch: Problem) -> Tensor:
        """The inputs to learn from. It leaves no gradient on the weights."""
        ...

    def score(self, model: nn.Module, batch: Problem, crafted: Tensor) -> Tensor:
        """The mean loss."""
        ...


@dataclass(frozen=True, kw_only=True)
class Standard:
    """Ordinary training: cross-entropy on the clean images. It gives no robustness."""

    norms: ClassVar[tuple[str, ...]] = ()
    recipe: ClassVar = Recipe()

    def craft(self, model: nn.Module, batch: Problem) -> Tensor:
        return batch.clean

    def score(self, model: nn.Module, batch: Problem, crafted: Tensor) -> Tensor:
        return F.cross_entropy(model(crafted), batch.labels)


@dataclass(frozen=True, kw_only=True)
class FastAt(Standard):
    """Adversarial training with one gradient step from a random start, at twice the cost of ordinary training.

    The step is `step` times eps. The rate rises and falls linearly, and training stops at the last good epoch if
    robustness collapses. Wong, Rice and Kolter 2020.
    """

    step: float = 1.25
    norms: ClassVar = ("linf", "l2")
    recipe: ClassVar = Recipe(epochs=15, rate=0.2, schedule="triangle")

    def __post_init__(self) -> None:
        require_positive(self, "step")

    def craft(self, model: nn.Module, batch: Problem) -> Tensor:
        whole = Classifier(model, batch_size=len(batch))  # in one piece, for the batch statistics
        start, rule = batch.threat.random_point(batch.clean, batch.noise), fixed_steps(self.step * batch.threat.eps)
        return ascend(whole, batch, start, losses.cross_entropy(batch), rule, 1, keep="last").point
