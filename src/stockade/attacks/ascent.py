"""The one projected-ascent loop. An attack gives it a start, a loss and a rule for the next point."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from stockade.attacks.losses import Loss
from stockade.core.classifier import Classifier
from stockade.core.problem import Problem, indices
from stockade.core.threats import per_image

# A random model must be fooled on this many fresh draws in a row before a search leaves the image.
_CONVINCING_DRAWS = 16


@dataclass(eq=False)
class Found:
    """The best point so far of each row: a success where there was one, or else the highest loss."""

    point: Tensor
    loss: Tensor
    solved: Tensor

    @classmethod
    def nothing(cls, points: Tensor) -> Found:
        loss = points.new_full((len(points),), -math.inf)
        return cls(points.clone(), loss, torch.zeros_like(loss, dtype=torch.bool))

    def __getitem__(self, rows: Tensor) -> Found:
        return Found(self.point[rows], self.loss[rows], self.solved[rows])

    def offer(self, other: Found, rows: Tensor | None = None) -> None:
        """Take from `other`, which stands for the distinct `rows` of this one, whatever is better."""
        rows = torch.arange(len(self.loss), device=self.loss.device) if rows is None else rows
        better = torch.where(other.solved == self.solved[rows], other.loss > self.loss[rows], other.solved)
        chosen = indices(better)
        rows = rows[chosen]
        self.point.index_copy_(0, rows, other.point.index_select(0, chosen))
        self.loss[rows], self.solved[rows] = other.loss[chosen], other.solved[chosen]


@dataclass(eq=False)
class Walk:
    """The rows that are still climbing. A rule keeps its own per-row tensors in `memory`."""

    problem: Problem
    point: Tensor
    step: int = 0
    logits: Tensor = field(init=False)
    loss: Tensor = field(init=False)
    gradient: Tensor = field(init=False)
    memory: dict[str, Tensor] = field(default_factory=dict)

    def keep(self, rows: Tensor) -> None:
        self.problem, self.point = self.problem[rows], self.point[rows]
        self.logits, self.loss, self.gradient = self.logits[rows], self.loss[rows], self.gradient[rows]
        self.memory = {name: value[rows] for name, value in self.memory.items()}


Keep = Literal["first-success", "best", "last"]
Rule = Callable[[Walk], Tensor]  # the next point, already projected
Until = Callable[[Walk, Tensor], Tensor]


def ascend(
    model: Classifier,
    problem: Problem,
    start: Tensor,
    loss: Loss,
    rule: Rule,
    steps: int,
    *,
    keep: Keep = "first-success",
    guide: Classifier | None = None,
    until: Until | None = None,
) -> Found:
    """Take `steps` steps, testing every point on the way. With "first-success", solved rows leave at once.

    The steps follow `guide`, such as a low-precision twin, if there is one. Successes are confirmed on `model`.
    With "last" nothing is tested, and only `point` has a meaning in the result. Then `until(walk, rows)` may say,
    before each step, which of the rows still climbing stay where they are.
    """
    climber = guide or model
    doubtful = climber is not model or model.random
    found, walk = Found.nothing(start), Walk(problem, start)
    rows = torch.arange(len(problem), device=start.device)
    for walk.step in range(steps + (keep != "last")):
        if walk.step < steps:
            walk.logits, walk.loss, walk.gradient = climber.slope(walk.point, loss)
        else:
            walk.logits = climber(walk.point)
            walk.loss = loss(walk.logits)

        leaving = until(walk, rows) if until else None
        if keep != "last":
            solved = walk.problem.solved(walk.logits)
            if doubtful:
                solved = confirm(model, walk.problem, walk.point, solved)
            found.offer(Found(walk.point, walk.loss, solved), rows)
            leaving = solved if keep == "first-success" else None
        if walk.step == steps or (leaving is not None and leaving.all()):
            break
        if leaving is not None and leaving.any():
            if keep == "last":
                found.point[rows[leaving]] = walk.point[leaving]
            going = indices(~leaving)
            rows, loss = rows[going], loss[going]
            walk.keep(going)
        walk.point = rule(walk)
    if keep == "last":
        found.point[rows] = walk.point
    return found


def confirm(model: Classifier, problem: Problem, points: Tensor, claimed: Tensor) -> Tensor:
    """Which claimed successes hold in full precision and, on a random model, are not luck."""
    holds, single = claimed.clone(), replace(model, draws=1)
    for _ in range(_CONVINCING_DRAWS if model.random else 1):
        rows = indices(holds)
        if len(rows):
            holds[rows] = problem[rows].solved(single(points[rows]))
    return holds


def best_of(problem: Problem, runs: int, run: Callable[[int, Tensor], Found], stop_early: bool = True) -> Found:
    """The best over restarts or target classes. `run(number, rows)` attacks the rows that are still unsolved."""
    found = Found.nothing(problem.clean)
    for number in range(runs):
        rows = indices(~(found.solved & stop_early))
        if len(rows):
            found.offer(run(number, rows), rows)
    return found


def inward(walk: Walk) -> Tensor:
    """The gradient, less the entries that point out of the pixel range from a pixel already on its edge."""
    return walk.gradient * (walk.point != walk.gradient.sign().clamp_min_(0))


def where_rows(condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(per_image(condition, chosen), chosen, otherwise)
