"""The Jacobian-based saliency map attack."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from stockade.attacks.minimum_norm import Search, log_odds, require_norm
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.problem import Problem, indices

_MOST_CANDIDATES = 128


@dataclass(frozen=True, kw_only=True)
class Jsma:
    """Change two pixel values at a time: the pair that most raises the target class and lowers all others.

    Without a target it makes for the runner-up. Where no pair does both, the paper gives up; this takes the pair
    with the best net effect, or else a model with a constant logit would look robust.
    Papernot et al. 2016, "The limitations of deep learning in adversarial settings".
    """

    theta: float = 1.0  # added to each chosen value; below 0, it darkens
    gamma: float = 0.145  # the largest share of the values to change
    # The paper's rule reads the logits. On probabilities it becomes the two values that most raise the target's.
    outputs: Literal["logits", "probabilities"] = "logits"

    norms: ClassVar[tuple[str, ...]] = ("l0",)
    needs_eps: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_positive(self, "gamma")
        require(self.gamma <= 1, f"Jsma: gamma is a share of the image, so at most 1, not {self.gamma}.")
        require(0 < abs(self.theta) <= 1, f"Jsma: theta must be between -1 and 1, and not 0. It is {self.theta}.")
        require(self.outputs in ("logits", "probabilities"), "Jsma: outputs must be logits or probabilities.")

    def perturb(self, model: Classifier, problem: Problem) -> Tensor:
        require_norm("jsma", self.norms, problem)
        search = Search.begin(model, problem)
        aims = search.aims()
        points = search.problem.clean.clone(memory_format=torch.contiguous_format)
        # Even an image too small for gamma to allow a pair gets one.
        for _ in range(max(math.floor(self.gamma * points.shape[1:].numel() / 2), 1)):
            if not len(search):
                break
            logits, rise, fall = self._effects(model, points, aims, search.clean_logits.shape[1])
            solved = search.offer(points, logits)
            values = points.flatten(1)
            pair, helps = best_pair(rise, fall, values < 1 if self.theta > 0 else values > 0)
            values.scatter_(1, pair, (values.gather(1, pair) + self.theta).clamp_(0, 1))
            left = indices(helps & ~solved)
            if len(left) < len(search):
                search, points, aims = search[left], points[left], aims[left]
        if len(search):
            search.offer(points, model(points))
        return search.closest

    def _effects(self, model: Classifier, points: Tensor, aims: Tensor, classes: int) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, and how far a push on each value raises the target and lowers the other classes."""
        sign = math.copysign(1, self.theta)
        if self.outputs == "probabilities":
            slope = model.slope(points, lambda logits, rows: sign * log_odds(logits, aims[rows]))
            return slope.logits, slope.gradient.flatten(1), slope.gradient.flatten(1)
        target = F.one_hot(aims, classes).float()
        logits, gradients = model.jacobian(points, sign * torch.stack([target, target - 1], 1))
        return logits, gradients[:, 0].flatten(1), gradients[:, 1].flatten(1)


def best_pair(rise: Tensor, fall: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """The allowed pair (N, 2) with the largest product of summed `rise` and summed `fall`, and whether it helps."""
    rise, fall = rise.masked_fill(~allowed, -math.inf), fall.masked_fill(~allowed, -math.inf)
    places, needed = _candidates(rise, fall)
    rise, fall = rise.gather(1, places).masked_fill_(~needed, -math.inf), fall.gather(1, places)
    rises, falls = rise[:, :, None] + rise[:, None], fall[:, :, None] + fall[:, None]
    rises.diagonal(dim1=1, dim2=2).fill_(-math.inf)
    qualifies = (rises > 0) & (falls > 0)
    products = (rises.double() * falls).where(qualifies, 0)  # in float32, faint gradients would underflow
    saliency = torch.where(qualifies.any((1, 2), keepdim=True), products, rises + falls)
    score, best = saliency.flatten(1).max(1)
    return places.gather(1, torch.stack([best // places.shape[1], best % places.shape[1]], 1)), score > 0


def _candidates(rise: Tensor, fall: Tensor) -> tuple[Tensor, Tensor]:
    """The few places that can be in the best pair, and a mask without the padding. This spares a table of all pairs.

    A value that two others beat in both `rise` and `fall` can be swapped for one of them, so it is never needed.
    """
    order = rise.argsort(dim=1, descending=True, stable=True)
    falls = fall.gather(1, order)
    best_before = F.pad(falls.cummax(1).values[:, :-1], (1, 0), value=-math.inf)
    second_before = F.pad(falls.minimum(best_before).cummax(1).values[:, :-1], (1, 0), value=-math.inf)
    needed = torch.zeros_like(falls, dtype=torch.bool).scatter_(1, order, falls > second_before)
    ranked = (rise + fall).masked_fill_(~needed, -math.inf).topk(min(_MOST_CANDIDATES, rise.shape[1]), dim=1)
    places = ranked.indices[:, : max(int(needed.sum(1).max()), 1)]
    return places, needed.gather(1, places)
