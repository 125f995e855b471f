"""Objectives that fit the strength of the attack, or its weight, to each image and to the stage of training."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stockade.attacks.ascent import Walk, where_rows
from stockade.attacks.pgd import Pgd
from stockade.core.errors import require_positive
from stockade.core.threats import Linf
from stockade.training.batch import Batch
from stockade.training.learner import Learner
from stockade.training.objectives.many_steps import AnyLoss, Iterative
from stockade.training.validation import Validator


@dataclass(frozen=True, kw_only=True)
class CurriculumAt(Iterative):
    """Weak attacks first. At level l, each batch is split into parts that get 0, 1, ..., l steps.

    Each level has an equal share of the run. With `patience`, a level instead ends once held-out accuracy has not
    improved for that many epochs, and the next starts from its best weights. Cai, Liu and Song 2018.
    """

    steps: int = 7
    patience: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "patience")

    def level(self, batch: Batch) -> int:
        if self.patience is None:
            return min(int(batch.done * (self.steps + 1)), self.steps)
        return int(batch.memory.get("level", 0))

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        if not (level := self.level(batch)):
            return batch.clean
        steps = torch.arange(len(batch), device=batch.labels.device) * (level + 1) // len(batch)
        start = where_rows(steps > 0, self.start(batch), batch.clean)
        return self.attack(batch.frozen(model), batch, lambda walk, rows: steps[rows] <= walk.step, start)

    def after_epoch(self, learner: Learner, validator: Validator) -> None:
        memory, weights = learner.memory, learner.model.state_dict()
        level = int(memory.get("level", 0))
        if self.patience is None or level == self.steps:
            return
        size = self.size((learner.course.threat or Linf(0)).eps)
        score = validator.accuracy_under(Pgd(steps=level, step_size=size or None) if level else None, weights)
        if score > float(memory.get("level score", -1)):
            memory.update({f"level weights.{name}": value.clone() for name, value in weights.items()})
            memory.update({"level score": torch.tensor(score, dtype=torch.float64), "level wait": torch.tensor(0)})
        elif memory["level wait"].add_(1) >= self.patience:
            learner.model.load_state_dict({name: memory[f"level weights.{name}"] for name in weights})
            memory.update({"level": torch.tensor(level + 1), "level score": torch.tensor(-1.0)})


@dataclass(frozen=True, kw_only=True)
class Dart(Iterative):
    """Dynamic adversarial training: each attack stops once it has converged well enough, and the bar rises.

    With g the gradient at x', c = eps |g|_1 - <x' - x, g> is 0 at a peak. The allowed c falls from `tolerance` to 0
    over the first `span` of the run. Wang et al. 2019.
    """

    tolerance: float = 0.5
    span: float = 100 / 120

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "span")
        require_positive(self, "tolerance", or_zero=True)

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        allowed = max(0.0, self.tolerance * (1 - batch.done / self.span))
        return self.attack(
            batch.frozen(model), batch, lambda walk, _: (stationarity(walk) <= allowed) & (walk.step > 0)
        )


def stationarity(walk: Walk) -> Tensor:
    """The first-order stationary condition: what the best point of the ball would still gain, were the loss linear."""
    threat, gradient = walk.problem.threat, walk.gradient
    return ((threat.eps * threat.direction(gradient) - (walk.point - walk.problem.clean)) * gradient).flatten(1).sum(1)


@dataclass(frozen=True, kw_only=True)
class Fat(AnyLoss):
    """Friendly adversarial training: each attack stops `tau` steps after it first succeeds, which spares accuracy.

    By default tau is 0, then 1 from 42% of the run and 2 from 75%. Zhang et al. 2020.
    """

    tau: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "tau", or_zero=True)

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        tau = (batch.done > 50 / 120) + (batch.done > 90 / 120) if self.tau is None else self.tau
        credit = torch.full_like(batch.labels, tau)

        def is_done(walk: Walk, rows: Tensor) -> Tensor:
            credit[rows] -= (walk.logits.argmax(1) != walk.problem.labels).long()
            return credit[rows] < 0

        return self.underlying().attack(batch.frozen(model), batch, is_done)


@dataclass(frozen=True, kw_only=True)
class Gairat(Iterative):
    """Images near the boundary count more. Its gain under PGD is masking: an audit finds it weaker than pgd-at.

    An image that stays right for k of K steps has the weight (1 + tanh(shift + 5 (1 - 2k/K))) / 2, once the first
    `burn_in` of the run is over. Zhang et al. 2021.
    """

    shift: float = -1.0
    burn_in: float = 0.5

    def craft(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        held = batch.clean.new_zeros(len(batch))

        def count(walk: Walk, rows: Tensor) -> Tensor:
            held.add_(walk.logits.argmax(1) == batch.labels)
            return torch.zeros_like(rows, dtype=torch.bool)

        points = self.attack(batch.frozen(model), batch, count)
        return points, torch.ones_like(held) if batch.done < self.burn_in else self.weights(held)

    def weights(self, held: Tensor) -> Tensor:
        return torch.sigmoid(2 * (self.shift + 5 * (1 - 2 * held / self.steps)))  # (1 + tanh) / 2, without cancelling

    def score(self, model: nn.Module, batch: Batch, crafted: tuple[Tensor, Tensor]) -> Tensor:
        points, weights = crafted
        return (weights * batch.cross_entropy(model(points))).sum() / weights.sum()
