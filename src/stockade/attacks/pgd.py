"""FGSM and its iterated relatives."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from stockade.attacks import losses
from stockade.attacks.ascent import Found, Keep, Rule, Walk, ascend, best_of, inward
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.problem import Problem
from stockade.core.threats import L1, unit


def fixed_steps(size: float, sparsity: float = 0.01) -> Rule:
    """Steepest ascent with one step size. In L1 a step is spread over the steepest `sparsity` of the values."""

    def rule(walk: Walk) -> Tensor:
        threat = walk.problem.threat
        if isinstance(threat, L1):
            direction = threat.direction(inward(walk), int(sparsity * walk.point[0].numel()))
        else:
            direction = threat.direction(walk.gradient)
        return walk.problem.project(walk.point.add(direction, alpha=size))

    return rule


def near_start(problem: Problem) -> Tensor:
    """For the KL loss, whose gradient is exactly zero at the clean image."""
    return problem.project(torch.add(problem.clean, problem.noise.normal(*problem.clean.shape[1:]), alpha=1e-3))


@dataclass(frozen=True, kw_only=True)
class Fgsm:
    """One step of the full budget along the gradient. Too weak to be evidence of robustness.

    x' = clip(x + eps * sign(grad CE)). Goodfellow, Shlens and Szegedy 2015.
    """

    norms: ClassVar = ("linf", "l2")

    def perturb(self, model: Classifier, problem: Problem) -> Tensor:
        loss, rule = losses.cross_entropy(problem), fixed_steps(problem.threat.eps)
        return ascend(model.rough, problem, problem.clean, loss, rule, 1, keep="last").point


@dataclass(frozen=True, kw_only=True)
class Bim:
    """Small FGSM steps from the clean image, each projected back into the budget.

    `stop_early` chooses between BIM-a, which stops at the first success, and BIM-b, which takes every step.
    `least_likely` aims at the class with the lowest clean logit. In Linf the defaults are steps of 1/255, and
    min(E + 4, 1.25 E) of them for E = 255 eps; in L2, 10 steps of eps/8. Kurakin, Goodfellow and Bengio 2017.
    """

    steps: int | None = None
    step_size: float | None = None
    stop_early: bool = True
    least_likely: bool = False
    norms: ClassVar = ("linf", "l2")

    def __post_init__(self) -> None:
        require_positive(self, "steps", "step_size")

    def perturb(self, model: Classifier, problem: Problem) -> Tensor:
        eps = problem.threat.eps
        if problem.threat.norm == "linf":
            steps, size = max(1, math.floor(min(255 * eps + 4, 1.25 * 255 * eps) + 0.5)), 1 / 255
        else:
            steps, size = 10, eps / 8
        aim = problem
        if self.least_likely:
            require(problem.targets is None, "bim: least_likely chooses the target itself. Leave out --target.")
            aim = Problem(problem.clean, problem.labels, problem.threat, problem.noise, model(problem.clean).argmin(1))
        rule = fixed_steps(self.step_size or size)
        keep: Keep = "first-success" if self.stop_early else "last"
        loss = losses.cross_entropy(aim)
        return ascend(model, aim, aim.clean, loss, rule, self.steps or steps, keep=keep, guide=model.rough).point


@dataclass(frozen=True, kw_only=True)
class MiFgsm:
    """BIM with momentum, which makes its examples carry over to other models. It always takes every step.

    m = decay * m + g / |g|_1, then a step of eps/steps along m. Dong et al. 2018.
    """

    steps: int = 10
    step_size: float | None = None
    decay: float = 1.0
    norms: ClassVar = ("linf", "l2")

    def __post_init__(self) -> None:
        require_positive(self, "steps", "step_size")
        require_positive(self, "decay", or_zero=True)

    def perturb(self, model: Classifier, problem: Problem) -> Tensor:
        size = self.step_size or problem.threat.eps / self.steps

        def rule(walk: Walk) -> Tensor:
            momentum = walk.memory["momentum"] = self.decay * walk.memory.get("momentum", 0) + unit(walk.gradient, 1)
            return walk.problem.project(walk.point.add(problem.threat.direction(momentum), alpha=size))

        loss = losses.cross_entropy(problem)
        return ascend(model.rough, problem, problem.clean, loss, rule, self.steps, keep="last").point


@dataclass(frozen=True, kw_only=True)
class Pgd:
    """Projected gradient steps from a random start, keeping the worst case over restarts.

    The defaults are 20 steps of eps/4 in Linf, 20 of eps/8 in L2, and 100 of eps/4 in L1, where each step moves
    the steepest `sparsity` of the values. With `steps` given, the step is 2.5 eps/steps. Madry et al. 2018; the
    KL loss is from Zhang et al. 2019, and the L1 step from Tramer and Boneh 2019.
    """

    steps: int | None = None
    step_size: float | None = None
    loss: Literal["ce", "margin", "kl"] = "ce"
    restarts: int = 1
    random_start: bool = True
    stop_early: bool = True
    sparsity: float = 0.01

    def __post_init__(self) -> None:
        require_positive(self, "steps", "step_size", "restarts", "sparsity")
        require(self.loss in ("ce", "margin", "kl"), f"pgd: loss must be ce, margin or kl, not {self.loss!r}.")

    def perturb(self, model: Classifier, problem: Problem) -> Tensor:
        threat = problem.threat
        steps = self.steps or (100 if threat.norm == "l1" else 20)
        coarse = threat.norm == "l1" or (threat.norm == "linf" and self.steps is None)
        rule = fixed_steps(self.step_size or threat.eps * (0.25 if coarse else 2.5 / steps), self.sparsity)
        if self.loss == "kl":
            require(problem.targets is None, "pgd: the kl loss has no target. Use loss=ce or loss=margin.")
            loss = losses.kl_divergence(model(problem.clean))
        else:
            loss = losses.cross_entropy(problem) if self.loss == "ce" else losses.margin(problem)

        def run(_: int, rows: Tensor) -> Found:
            part = problem[rows]
            keep: Keep = "first-success" if self.stop_early else "best"
            return ascend(model, part, self._start(part), loss[rows], rule, steps, keep=keep, guide=model.rough)

        return best_of(problem, self.restarts, run, self.stop_early).point

    def _start(self, problem: Problem) -> Tensor:
        if self.loss == "kl":
            return near_start(problem)
        return problem.threat.random_point(problem.clean, problem.noise) if self.random_start else problem.clean
