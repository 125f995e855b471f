"""Attacks that make a wrong answer look like a natural one. Tramer, Carlini, Brendel and Madry 2020."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from stockade.attacks import losses
from stockade.attacks.ascent import Found, ascend, best_of, where_rows
from stockade.attacks.losses import Loss
from stockade.attacks.pgd import fixed_steps
from stockade.core.classifier import Classifier
from stockade.core.errors import require_positive
from stockade.core.problem import Problem, without
from stockade.core.threats import per_image


def with_noisy_copies(model: Classifier, sigma: float, draws: int) -> Classifier:
    """Its output is N x (1 + draws) x classes: the logits of the image, then those of noisy copies."""

    def forward(pixels: Tensor) -> Tensor:
        model.passes.forward += count * len(pixels)
        copies = ((pixels + sigma * torch.randn_like(pixels)).clamp(0, 1) for _ in range(count))
        return torch.stack([model.forward(copy) for copy in (pixels, *copies)], 1)

    count = draws if sigma else 0
    return replace(model, forward=forward, rough_forward=None, batch_size=max(model.batch_size // (count + 1), 1))


def bisect(problem: Problem, far: Tensor, accept: Callable[[Tensor], Tensor], halvings: int) -> Tensor:
    """The accepted point nearest the clean image on the way to `far`, or `far` itself."""
    low, high = far.new_zeros(len(far)), far.new_ones(len(far))
    for _ in range(halvings):
        middle = (low + high) / 2
        good = accept(problem.clean.lerp(far, per_image(middle, far)))
        low, high = torch.where(good, low, middle), torch.where(good, middle, high)
    return problem.clean.lerp(far, per_image(high, far))


@dataclass(frozen=True, kw_only=True)
class LogitMatching:
    """Give the image the logits of a clean image of another class, and keep them under noise. It beats log-odds.

    It minimises |z(x') - z*|^2 over x' and `draws` copies with Gaussian `noise`. The guide z* is the nearest among the
    images attacked together; a class that has none gets the image's own logits, with two of them swapped.
    """

    steps: int = 100
    noise: float = 0.05
    draws: int = 4
    norms: ClassVar = ("linf", "l2")

    def __post_init__(self) -> None:
        require_positive(self, "steps")
        require_positive(self, "noise", "draws", or_zero=True)

    def perturb(self, model: Classifier, problem: Problem) -> Tensor:
        return self.towards(model, problem, self.guides(model(problem.clean), problem))

    def towards(self, model: Classifier, problem: Problem, guides: Tensor) -> Tensor:
        loss = Loss(lambda logits, guides: -(logits - guides[:, None]).square().sum(2).mean(1), (guides,))
        view, rule = (
            with_noisy_copies(model.rough, self.noise, self.draws),
            fixed_steps(2.5 * problem.threat.eps / self.steps),
        )
        return ascend(view, problem, problem.clean, loss, rule, self.steps, keep="last").point

    def guides(self, logits: Tensor, problem: Problem) -> Tensor:
        labels, targets = problem.labels, problem.targets
        fitting = (labels != labels[:, None] if targets is None else labels == targets[:, None]) & (
            logits.argmax(1) == labels
        )
        nearest = torch.cdist(logits, logits).masked_fill(~fitting, torch.inf).argmin(1)
        rivals = without(logits, labels).argmax(1) if targets is None else targets
        pair = torch.stack([labels, rivals], 1)
        return where_rows(fitting.any(1), logits[nearest], logits.scatter(1, pair, logits.gather(1, pair.flip(1))))


@dataclass(frozen=True, kw_only=True)
class BoundaryBisection:
    """Find a wrong answer that withstands noise and yet lies near the boundary. It beats two-criteria.

    PGD goes deep into another class. Bisection then comes back for as long as Gaussian `noise` changes the
    probabilities by at most `tolerance`, in L1. If the model rejects that point, deeper ones and other classes follow.
    """

    steps: int = 100
    halvings: int = 20
    noise: float = 0.01
    draws: int = 10
    tolerance: float = 0.05
    restarts: int = 3
    norms: ClassVar = ("linf", "l2")

    def __post_init__(self) -> None:
        require_positive(self, "steps", "halvings", "draws", "tolerance", "restarts")
        require_positive(self, "noise", or_zero=True)

    def perturb(self, model: Classifier, problem: Problem) -> Tensor:
        logits = model(problem.clean)
        rivals = without(logits, problem.labels).topk(min(self.restarts, logits.shape[1] - 1)).indices

        def run(number: int, rows: Tensor) -> Found:
            part = problem[rows]
            aim = losses.margin(part if part.targets is not None else replace(part, targets=rivals[rows, number]))
            loss = Loss(
                lambda copies, *given: torch.stack([aim.function(one, *given) for one in copies.unbind(1)]).sum(0),
                aim.arguments,
            )
            view, rule = with_noisy_copies(model.rough, self.noise, 1), fixed_steps(2.5 * part.threat.eps / self.steps)
            return self.back_from(
                model, part, ascend(view, part, part.clean, loss, rule, self.steps, keep="last").point
            )

        return best_of(problem, rivals.shape[1], run).point

    def back_from(self, model: Classifier, problem: Problem, far: Tensor) -> Found:
        def accept(points: Tensor) -> Tensor:
            logits = with_noisy_copies(model, self.noise, self.draws)(points)
            chances = logits.softmax(2)
            change = (chances - chances[:, :1]).abs().sum((1, 2)) / self.draws
            return problem.solved(logits[:, 0]) & (change <= self.tolerance)

        near, found = bisect(problem, far, accept, self.halvings), Found.nothing(far)
        for depth in (0, 0.05, 0.15, 0.4, 1) if model.rejects else (0,):
            points = problem.project(near.lerp(far, depth))
            solved = problem.solved(model(points)) & ~(model.rejects(points) if model.rejects else found.solved)
            found.offer(Found(points, torch.full_like(found.loss, -depth), solved))
        return found
