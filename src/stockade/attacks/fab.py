"""The Fast Adaptive Boundary attack."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.linalg import vecdot

from stockade.attacks import losses
from stockade.attacks.minimum_norm import Search, require_norm
from stockade.attacks.planes import nearest_plane, rescaled, smallest_move
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.problem import Problem, indices
from stockade.core.threats import TINY, per_image, unit


@dataclass(frozen=True, kw_only=True)
class Fab:
    """Find the smallest perturbation by stepping onto the linearised boundary, with a pull towards the clean image.

    Croce and Hein 2020, "Minimally distorted adversarial examples with a fast adaptive boundary attack".
    With a budget, an image that is broken within it skips the remaining runs.
    """

    steps: int = 100
    restarts: int = 1  # the first starts at the clean image
    classes: int = 9  # each step linearises this many of the highest wrong classes
    targets: int = 0  # above 0, run against each of this many wrong classes in turn instead, as AutoAttack does
    alpha_max: float = 0.1  # the largest weight of the pull towards the clean image
    eta: float = 1.05  # steps overshoot the boundary by this factor
    beta: float = 0.9  # a success is drawn back to this share of its distance

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2", "l1")
    needs_eps: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_positive(self, "steps", "restarts", "classes", "eta", "beta")
        require_positive(self, "targets", "alpha_max", or_zero=True)
        require(max(self.alpha_max, self.beta) <= 1, "Fab: alpha_max and beta are shares, so at most 1.")

    def perturb(self, model: Classifier, problem: Problem) -> Tensor:
        require_norm("fab", self.norms, problem)
        require(
            problem.targets is None or not self.targets,
            "fab's option `targets` accepts any wrong class, so it cannot go with a chosen target. Drop one of them.",
        )
        search = Search.begin(model, problem)
        ranks = range(min(self.targets, search.clean_logits.shape[1] - 1)) if self.targets else [None]
        left = search
        for rank in ranks:
            for restart in range(self.restarts):
                if len(left):
                    self._run(model, left, _random_start(left) if restart else left.problem.clean, rank)
                if problem.threat.bounded:
                    left = left[indices(left.distance > problem.threat.eps)]
        _final_search(model, search[indices(search.distance.isfinite())])
        return search.closest

    def _run(self, model: Classifier, search: Search, points: Tensor, rank: int | None) -> None:
        """One run: against the wrong class of this rank at the clean image, or else whichever is nearest."""
        problem, clean, logits = search.problem, search.problem.clean, search.clean_logits
        fixed_rival = None if rank is None else search.rivals(logits, rank + 1)[:, rank:]
        for _ in range(self.steps):
            if problem.targets is None:
                rivals = search.rivals(logits, self.classes) if fixed_rival is None else fixed_rival
                gap, normal = nearest_plane(model, search, points, rivals)
            else:
                slope = model.slope(points, losses.margin(problem))
                gap, normal = rescaled(search.clearance - slope.loss, slope.gradient)

            clean_gap = gap + vecdot(normal.flatten(1), (points - clean).flatten(1))
            move = smallest_move(points, normal, gap, problem.threat.norm)
            clean_move = smallest_move(clean, normal, clean_gap, problem.threat.norm)
            size, clean_size = problem.threat.size(move), problem.threat.size(clean_move)
            alpha = (size / (size + clean_size).clamp_min(TINY)).clamp_max(self.alpha_max)
            points = move.mul_(self.eta).add_(points)
            points.lerp_(clean_move.mul_(self.eta).add_(clean), per_image(alpha, clean)).clamp_(0, 1)

            logits = model(points)
            solved = search.offer(points, logits)
            points.lerp_(clean, per_image(solved * (1 - self.beta), clean))


def _random_start(search: Search) -> Tensor:
    """A point at half the closest distance so far, or half the budget if that is less."""
    clean, threat, noise = search.problem.clean, search.problem.threat, search.problem.noise
    shape = clean.shape[1:]
    direction = unit(noise.uniform(*shape) - 0.5 if threat.norm == "linf" else noise.normal(*shape), threat.order)
    radius = search.distance.clamp_max(threat.eps)
    # With neither to go by, as under a flat gradient, the scale is that of changing every value by a half.
    radius = torch.where(radius.isfinite(), radius, 0.5 * shape.numel() ** (1 / threat.order))
    return (clean + direction * per_image(radius / 2, clean)).clamp_(0, 1)


def _final_search(model: Classifier, search: Search) -> None:
    """Take back the overshoot, with three secant steps between the clean image and the closest success."""
    if not len(search):
        return
    problem = search.problem
    inside, outside = problem.clean, search.closest[search.rows]
    below, above = (problem.margin(logits) - search.clearance for logits in (search.clean_logits, model(outside)))
    for _ in range(3):
        share = (below / (below - above)).nan_to_num(1.0).clamp(0, 1)
        points = inside.lerp(outside, per_image(share, inside)).clamp_(0, 1)
        logits = model(points)
        solved, level = search.offer(points, logits), problem.margin(logits) - search.clearance
        inside, below = torch.where(per_image(solved, points), inside, points), torch.where(solved, below, level)
        outside, above = torch.where(per_image(solved, points), points, outside), torch.where(solved, level, above)
