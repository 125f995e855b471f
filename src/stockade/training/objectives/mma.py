"""Max-margin adversarial training."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from stockade.attacks.ascent import Walk, ascend
from stockade.attacks.losses import Loss
from stockade.core.classifier import Classifier
from stockade.core.errors import require_positive
from stockade.core.problem import Problem, indices, pick, without
from stockade.core.threats import TINY, per_image
from stockade.training.batch import Batch
from stockade.training.objectives.one_step import both
from stockade.training.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class Mma:
    """Each image is trained at its own distance from the boundary, up to `reach` times eps.

    PGD at the image's last distance (at least `least` times eps) gives a direction, and bisection finds the boundary
    along it. CE(x) / 3 + 2/3 CE at the boundary; a wrong image stays clean. Ding et al. 2020.
    """

    steps: int = 10
    bisections: int = 10
    reach: float = 1.5
    least: float = 0.16
    norms: ClassVar = ("linf", "l2")
    recipe: ClassVar = Recipe()

    def __post_init__(self) -> None:
        require_positive(self, "steps", "bisections", "reach", "least")

    def craft(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        view, eps = batch.frozen(model), batch.threat.eps
        if "radii" not in batch.memory:
            batch.memory["radii"] = batch.clean.new_zeros(batch.population)
        points, distances = batch.clean.clone(), batch.clean.new_zeros(len(batch))
        rows = indices(_soft_margin(view(batch.clean), batch.labels) < 0)
        if len(rows) and eps:
            radii = batch.memory["radii"][batch.positions[rows]].clamp(self.least * eps, 1.05 * self.reach * eps)
            points[rows], distances[rows] = self._boundary(view, batch[rows], radii)
        batch.memory["radii"][batch.positions] = distances
        return points, distances < max(self.reach * eps, TINY)

    def _boundary(self, view: Classifier, part: Problem, radii: Tensor) -> tuple[Tensor, Tensor]:
        clean, threat, sizes = part.clean, part.threat, per_image(radii, part.clean)

        def project(points: Tensor) -> Tensor:
            offsets = points - clean
            if threat.norm == "linf":
                return (clean + offsets.clamp(-sizes, sizes)).clamp_(0, 1)
            return (clean + offsets * (sizes / per_image(threat.size(offsets), clean)).clamp_max(1)).clamp_(0, 1)

        def rule(walk: Walk) -> Tensor:
            return project(walk.point + 2.5 * sizes / self.steps * threat.direction(walk.gradient))

        start = project(clean + (threat.random_point(clean, part.noise) - clean) * sizes / threat.eps)
        end = ascend(view, part, start, Loss(_soft_margin, (part.labels,)), rule, self.steps, keep="last").point

        def along(distances: Tensor) -> Tensor:
            return (clean + per_image(distances, clean) * (end - clean) / sizes).clamp_(0, 1)

        holds = _soft_margin(view(end), part.labels) < 0
        low, high = radii * holds, torch.where(holds, 1.05 * self.reach * threat.eps, radii)
        for _ in range(self.bisections):
            middle = (low + high) / 2
            holds = _soft_margin(view(along(middle)), part.labels) < 0
            low, high = torch.where(holds, middle, low), torch.where(holds, high, middle)
        return along((low + high) / 2), (low + high) / 2

    def score(self, model: nn.Module, batch: Batch, crafted: tuple[Tensor, Tensor]) -> Tensor:
        points, within_reach = crafted
        clean, attacked = (batch.cross_entropy(logits) for logits in both(model, batch.clean, points))
        return (clean + 2 * attacked * within_reach).mean() / 3


def _soft_margin(logits: Tensor, labels: Tensor) -> Tensor:
    return without(logits, labels).logsumexp(1) - pick(logits, labels)
