"""DeepFool: Newton steps to the nearest decision boundary."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from stockade.attacks.minimum_norm import Search, require_norm
from stockade.attacks.planes import nearest_plane
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.problem import Problem, indices
from stockade.core.threats import per_image


@dataclass(frozen=True, kw_only=True)
class DeepFool:
    """Step to the nearest linearised decision boundary until the class changes.

    The paper has no pixel range. Here its steps are clipped to the range, and so can fall short. The second half
    of them is lengthened to make up for that, or images with most pixels at 0 or 1 would never get there.
    Moosavi-Dezfooli, Fawzi and Frossard 2016, "DeepFool: a simple and accurate method to fool deep neural networks".
    """

    steps: int = 50
    overshoot: float = 0.02
    classes: int = 9  # how many of the highest wrong classes at the clean image are candidates

    norms: ClassVar[tuple[str, ...]] = ("l2", "linf")
    needs_eps: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_positive(self, "steps", "classes")
        require_positive(self, "overshoot", or_zero=True)

    def perturb(self, model: Classifier, problem: Problem) -> Tensor:
        require_norm("deepfool", self.norms, problem)
        require(problem.targets is None, "deepfool has no targeted form. Drop the target, or use carlini-wagner.")
        search = Search.begin(model, problem)
        rivals = search.rivals(search.clean_logits, self.classes)
        points = reached = search.problem.clean  # with and without the overshoot
        for step in range(self.steps):
            if not len(search):
                break
            gap, normal = nearest_plane(model, search, points, rivals)
            direction = problem.threat.direction(normal)
            if 2 * step >= self.steps:
                direction *= torch.where(normal > 0, points < 1, points > 0)
            gain = (direction * normal).flatten(1).sum(1)
            length = (gap.abs() / gain + 1e-4).nan_to_num(0.0)
            reached = reached.addcmul(direction, per_image(length, direction)).clamp_(0, 1)
            points = search.problem.clean.lerp(reached, 1 + self.overshoot).clamp_(0, 1)

            left = indices(~search.offer(points, model(points)) & (gain > 0))
            search, rivals, points, reached = search[left], rivals[left], points[left], reached[left]
        return search.closest
