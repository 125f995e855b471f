"""The first attack on neural networks, on a box-constrained L-BFGS that treats each row as a problem of its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.linalg import vecdot

from stockade.attacks.minimum_norm import Search, require_norm
from stockade.core.classifier import Classifier
from stockade.core.errors import require_positive
from stockade.core.problem import Problem, indices, pick
from stockade.core.threats import TINY

# Takes flat points and the rows they belong to. Gives the value and the gradient at each.
Objective = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True, kw_only=True)
class LBfgs:
    """Find the smallest L2 perturbation that gives a chosen class, or without one the runner-up.

    Minimises c * |x' - x|^2 - log p_target(x') within the pixel range, and searches for the largest c that succeeds.
    Szegedy et al. 2014, "Intriguing properties of neural networks".
    """

    steps: int = 50  # of L-BFGS, at most, for each value of c
    rounds: int = 12  # how many values of c to try
    first_constant: float = 1.0
    history: int = 10

    norms: ClassVar[tuple[str, ...]] = ("l2",)
    needs_eps: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_positive(self, "steps", "rounds", "first_constant", "history")

    def perturb(self, model: Classifier, problem: Problem) -> Tensor:
        require_norm("l-bfgs", self.norms, problem)
        search = Search.begin(model, problem)
        for first in range(0, len(search), model.batch_size):  # the history is large, so few rows have one at a time
            part = search[first : first + model.batch_size]
            constant = torch.full_like(part.clearance, self.first_constant)
            low, high = torch.zeros_like(constant), torch.full_like(constant, math.inf)
            for _ in range(self.rounds):
                points = self._solve(model, part, constant)
                solved = part.offer(points, model(points))
                low, high = torch.where(solved, constant, low), torch.where(solved, high, constant)
                constant = torch.where(high.isinf(), 10 * low, torch.where(low == 0, high / 10, (low * high).sqrt()))
        return search.closest

    def _solve(self, model: Classifier, search: Search, constant: Tensor) -> Tensor:
        clean, aims = search.problem.clean, search.aims()

        def objective(flat: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            part, points = search[rows], flat.view(-1, *clean.shape[1:])
            slope = model.slope(points, lambda logits, batch: -pick(logits.log_softmax(1), aims[rows[batch]]))
            part.offer(points, slope.logits)
            offsets = flat - part.problem.clean.flatten(1)
            value = slope.loss + constant[rows] * vecdot(offsets, offsets)
            return value, slope.gradient.flatten(1).addcmul(offsets, constant[rows, None], value=2)

        return minimise_in_box(objective, clean.flatten(1), self.steps, self.history).view_as(clean)


def minimise_in_box(objective: Objective, start: Tensor, steps: int, history: int) -> Tensor:
    """Projected L-BFGS over [0, 1]. PyTorch's own has no bounds, and would couple the rows."""
    result, rows = start.clone(), torch.arange(len(start), device=start.device)
    points = start
    value, gradient = objective(points, rows)
    scale = torch.ones_like(value)[:, None]
    pairs: list[tuple[Tensor, Tensor]] = []  # recent moves, each with the change in the gradient
    for _ in range(steps):
        # As in L-BFGS-B, values that a plain gradient step takes to a bound go there. The rest take Newton's step.
        plain = (points - scale * gradient).clamp_(0, 1)
        free = (plain > 0) & (plain < 1)
        direction = torch.where(free, _quasi_newton(-gradient, free.float(), pairs, scale), plain - points)
        new_points, new_value, new_gradient = _line_search(objective, rows, points, value, gradient, direction)
        result[rows] = new_points

        move, change = new_points - points, new_gradient - gradient
        pairs = [*pairs, (move, change)][-history:]
        curvature, square = _dot(move, change), _dot(change * (move != 0), change)
        scale = torch.where((curvature > TINY) & (square > TINY), curvature / square, scale)

        left = indices(new_value < value)
        points, value, gradient = new_points, new_value, new_gradient
        if len(left) < len(rows):
            rows, points, value, gradient, scale = rows[left], points[left], value[left], gradient[left], scale[left]
            pairs = [(move[left], change[left]) for move, change in pairs]
        if not len(rows):
            break
    return result


def _quasi_newton(vector: Tensor, free: Tensor, pairs: list[tuple[Tensor, Tensor]], scale: Tensor) -> Tensor:
    """The free values' inverse Hessian times `vector`, estimated by the two-loop recursion (Nocedal 1980)."""
    vector, terms = vector * free, []
    for move, change in reversed(pairs):
        curvature = _dot(move * free, change)
        weight = torch.where(curvature > 1e-10, 1 / curvature, 0)  # only upward curvature keeps the step downhill
        share = weight * _dot(move, vector)
        vector.addcmul_(change, share, value=-1).mul_(free)
        terms.append((move, change, weight, share))
    vector *= scale
    for move, change, weight, share in reversed(terms):
        vector.addcmul_(move, share - weight * _dot(change, vector)).mul_(free)
    return vector


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return vecdot(first, second)[:, None]


def _line_search(
    objective: Objective, rows: Tensor, points: Tensor, value: Tensor, gradient: Tensor, direction: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Double or bisect each row's step until it meets the weak Wolfe conditions (Lewis and Overton 2013).

    Gives the lowest point met, with its value and gradient. A row with next to nothing left to gain stays put.
    """
    best, best_value, best_gradient = points.clone(), value.clone(), gradient.clone()
    promise = -vecdot(gradient, direction)
    length, low, high = torch.ones_like(value), torch.zeros_like(value), torch.full_like(value, math.inf)
    trying = indices(promise > 1e-6 * value.abs())
    for _ in range(20):
        if not len(trying):
            break
        start, tried = points[trying], length[trying]
        trial = start.addcmul(direction[trying], tried[:, None]).clamp_(0, 1)
        new_value, new_gradient = objective(trial, rows[trying])
        lower = indices(new_value < best_value[trying])
        kept = trying[lower]
        best[kept], best_value[kept], best_gradient[kept] = trial[lower], new_value[lower], new_gradient[lower]

        expected = vecdot(gradient[trying], trial - start).clamp_max(0)
        too_long = ~(new_value < value[trying] + 1e-4 * expected)
        too_short = ~too_long & (vecdot(new_gradient, trial - start) < 0.9 * expected)
        low[trying], high[trying] = tried.where(too_short, low[trying]), tried.where(too_long, high[trying])
        length = torch.where(high.isfinite(), (low + high) / 2, 2 * low)
        trying = trying[(too_long | too_short) & (promise * (high - low) > 1e-6 * value.abs())[trying]]
    return best, best_value, best_gradient
