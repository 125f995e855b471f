"""Adam for each row, and the one ascent loop for scores that are no attack's loss."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from stockade.attacks.ascent import Rule, Walk, ascend
from stockade.attacks.losses import Loss
from stockade.core.classifier import Classifier
from stockade.core.problem import Problem
from stockade.core.threats import Linf, per_image


def adam_start(free: Tensor) -> dict[str, Tensor]:
    return {"steps": free.new_zeros(len(free)), "mean": torch.zeros_like(free), "square": torch.zeros_like(free)}


def adam(state: dict[str, Tensor], gradient: Tensor, rate: float, betas: tuple[float, float]) -> Tensor:
    """Adam's step. torch's own cannot follow rows that leave, or that have had different numbers of steps."""
    state["steps"] = state["steps"] + 1
    state["mean"] = state["mean"].lerp(gradient, 1 - betas[0])
    state["square"] = state["square"].lerp(gradient.square(), 1 - betas[1])
    first, second = (per_image(1 - beta ** state["steps"], gradient) for beta in betas)
    return rate * state["mean"] / first / ((state["square"] / second).sqrt() + 1e-8)


def adam_steps(rate: float, projected: bool = True) -> Rule:
    def rule(walk: Walk) -> Tensor:
        walk.memory = walk.memory or adam_start(walk.point)
        point = walk.point + adam(walk.memory, walk.gradient, rate, (0.9, 0.999))
        return walk.problem.project(point) if projected else point

    return rule


def climb(
    model: Classifier,
    start: Tensor,
    loss: Loss,
    rule: Rule,
    steps: int,
    radius: float = math.inf,
    done: Callable[[Walk, Tensor], Tensor] | None = None,
) -> Tensor:
    """The last points. A row stays where it is once it is `done`."""
    problem = Problem.of(start, start.new_zeros(len(start), dtype=torch.long), Linf(radius))
    return ascend(model, problem, start, loss, rule, steps, keep="last", until=done).point
