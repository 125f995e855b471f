"""What the attacks that look for the smallest perturbation share."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from stockade.core.classifier import Classifier
from stockade.core.errors import require
from stockade.core.problem import Problem, indices, pick, without


def log_odds(logits: Tensor, classes: Tensor) -> Tensor:
    """log(p / (1 - p)) for each row's own class. It ranks as p does, but never saturates."""
    return pick(logits, classes) - without(logits, classes).logsumexp(1)


def require_norm(name: str, norms: tuple[str, ...], problem: Problem) -> None:
    require(problem.threat.norm in norms, f"{name} has no {problem.threat.norm} form. Choose from: {', '.join(norms)}.")


@dataclass(frozen=True, eq=False)
class Search:
    """Some rows of a problem, and a record of each row's closest success, which all subsets share."""

    problem: Problem
    clean_logits: Tensor
    # How far past the boundary to aim, in logits, so that a point which lands there counts as a success.
    clearance: Tensor
    confidence: float  # the margin that a success must reach
    rows: Tensor  # this subset's places in the record
    closest: Tensor  # the record: the clean image, until there is a success
    distances: Tensor  # infinite until then

    @classmethod
    def begin(cls, model: Classifier, problem: Problem, confidence: float = 0.0) -> Search:
        """A search of the rows that are not solved as they are."""
        logits = model(problem.clean)
        clearance = 4e-5 * logits.nan_to_num(0.0, 0.0, 0.0).abs().amax(1)
        solved = problem.solved(logits) & (problem.margin(logits) >= confidence)
        rows = torch.arange(len(problem), device=logits.device)
        distances = torch.where(solved, 0, math.inf)
        return cls(problem, logits, clearance, confidence, rows, problem.clean.clone(), distances)[indices(~solved)]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Tensor | slice) -> Search:
        per_row = self.problem[rows], self.clean_logits[rows], self.clearance[rows]
        return Search(*per_row, self.confidence, self.rows[rows], self.closest, self.distances)

    @property
    def distance(self) -> Tensor:
        return self.distances[self.rows]

    def offer(self, points: Tensor, logits: Tensor) -> Tensor:
        """Say which points succeed, and record those that are the closest so far."""
        # With two classes both logits can vanish at the boundary, which leaves `solved` no scale for rounding error.
        solved = self.problem.solved(logits) & (self.problem.margin(logits) >= self.confidence + self.clearance / 4)
        if solved.any():
            distance = self.problem.distance(points)
            closer = indices(solved & (distance < self.distance))
            self.closest[self.rows[closer]], self.distances[self.rows[closer]] = points[closer], distance[closer]
        return solved

    def rivals(self, logits: Tensor, count: int) -> Tensor:
        """Each row's highest wrong classes, in falling order: `count` of them, or all there are."""
        # The floor keeps a class that the model rules out ahead of the true one.
        wrong = without(logits.nan_to_num(), self.problem.labels)
        return wrong.topk(min(count, logits.shape[1] - 1), dim=1).indices

    def aims(self) -> Tensor:
        """The class for a targeted attack to make for: the target or, without one, the runner-up."""
        return self.rivals(self.clean_logits, 1)[:, 0] if self.problem.targets is None else self.problem.targets
