"""I-BAU: adversarial unlearning of one added pattern."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.attacks.losses import Loss, cross_entropies
from stockade.backdoors.patient import Patient
from stockade.core.errors import require_positive
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.core.problem import Problem
from stockade.core.threats import Linf
from stockade.training.batch import Batch
from stockade.training.learner import Learner
from stockade.training.objectives.one_step import Standard
from stockade.training.recipe import Recipe


def hypergradient(inner: Tensor, outer: Tensor, offset: Tensor, weights: Sequence[Tensor], rounds: int) -> list[Tensor]:
    """The gradient of `outer` in the weights, where `offset` follows them by minimising `inner`."""
    *direct, pull = torch.autograd.grad(outer, [*weights, offset], materialize_grads=True)
    if not rounds:
        return direct
    moved, vector = offset - 0.1 * torch.autograd.grad(inner, offset, create_graph=True)[0], pull
    for _ in range(rounds - 1):
        vector = torch.autograd.grad((moved * vector).sum(), offset, retain_graph=True)[0] + pull
    implicit = torch.autograd.grad((moved * vector).sum(), weights, materialize_grads=True)
    return [one + other for one, other in zip(direct, implicit, strict=True)]


@dataclass(frozen=True, kw_only=True)
class IBau(Standard):
    """In turns, finds the one added pattern that hurts most, and unlearns it by its implicit hypergradient.

    Zeng, Chen, Park, Mao, Jin and Jia 2022.
    """

    epochs: int = 5
    rate: float = 1e-3
    iterations: int = 5  # of the implicit term; 0 leaves it out
    share: float = 0.01  # of each batch gets the pattern, and at least one image
    exact: ClassVar = True

    def __post_init__(self) -> None:
        require_positive(self, "epochs", "rate", "share")
        require_positive(self, "iterations", or_zero=True)

    def repair(self, patient: Patient) -> Model:
        recipe = Recipe(
            epochs=self.epochs,
            batch_size=100,
            optimiser="adam",
            rate=self.rate,
            drops=(),
            weight_decay=0,
            augment=False,
        )
        model, method = patient.copy(), self
        try:
            trial = Problem.of(patient.probe, model(patient.probe).argmax(1), Linf(0))
            self._direction(model, trial, trial, torch.zeros_like(patient.probe[0]))
        except RuntimeError:  # as in fused attention
            method = replace(self, iterations=0)
            patient.notes.append("The model has no second derivatives, so the implicit term was left out.")
        return patient.train(model, method, recipe, prepared={"rounds": {}})

    def step(self, learner: Learner, batch: Batch) -> Tensor:
        model, rounds = learner.model.eval(), batch.prepared["rounds"]
        if batch.epoch not in rounds:
            rounds.clear()
            rounds[batch.epoch] = self._worst_offset(learner, learner.course.images), batch
        offset, first = rounds[batch.epoch]
        with learner.course.speed.applied(learner.course.device):
            loss, gradients = self._direction(model, batch, first, offset)
        for weight, gradient in zip(learner.weights, gradients, strict=True):
            weight.grad = gradient
        learner.update()
        return loss

    def _worst_offset(self, learner: Learner, images: Images) -> Tensor:
        model, offset = learner.frozen(), torch.zeros_like(learner.probe[0])
        for start in range(0, len(images), 100):
            pixels = images[start : start + 100].pixels(offset.device)
            slope = model.slope(pixels + offset, Loss(cross_entropies, (model(pixels).argmax(1),)))
            offset = offset + 10 * (slope.gradient.mean(0) - 0.002 * offset)
            offset = offset * (10 / offset.norm()).clamp(max=1)
        return offset

    def _direction(
        self, model: nn.Module, batch: Problem, first: Problem, offset: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        offset, pixels = offset.detach().requires_grad_(), batch.clean
        marked = torch.arange(len(pixels), device=pixels.device) < max(round(self.share * len(pixels)), 1)
        outer = F.cross_entropy(model(pixels + marked.view(-1, 1, 1, 1) * offset), batch.labels)
        inner = 0.001 * offset.square().sum()
        if self.iterations:
            inner = inner - F.cross_entropy(model(first.clean + offset), first.labels)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        return outer.detach(), hypergradient(inner, outer, offset, weights, self.iterations)
