"""The one ascent loop, for scores that are no attack's loss."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from stockade.attacks.ascent import Rule, Walk, ascend
from stockade.attacks.losses import Loss
from stockade.backdoors.inversion import adam, adam_start
from stockade.core.classifier import Classifier
from stockade.core.problem import Problem
from stockade.core.threats import Linf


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
