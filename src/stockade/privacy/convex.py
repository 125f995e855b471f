"""Linear models with pure differential privacy: delta is 0, and neighbours differ in one replaced image.

All three work in float64, on features of length at most 1, with weights as a matrix that has a row for each logit.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stockade.core.errors import InputError, require, require_positive
from stockade.core.model import Model
from stockade.privacy import secret
from stockade.privacy.features import new_head, read_features
from stockade.privacy.guarantee import Private, Release
from stockade.training.course import Course
from stockade.training.loop import History

_INTERCEPT = 0.2  # the constant feature
_MOST_VALUES = 2**29  # of all the features, which are held in memory


def within_unit_ball(rows: Tensor) -> Tensor:
    return rows.div_(rows.norm(dim=1, keepdim=True).clamp_min(1))


def targets_of(labels: Tensor, classes: int) -> Tensor:
    """One column for two classes, which is the logistic loss. Otherwise one for each class."""
    return F.one_hot(labels, classes).double()[:, classes == 2 :]


def mean_gradient(weights: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    logits = rows @ weights.T
    return ((logits.sigmoid() if len(weights) == 1 else logits.softmax(1)) - targets).T @ rows / len(rows)


def gradient_bound(targets: Tensor) -> float:
    """On the norm of one image's gradient."""
    return 1 if targets.shape[1] == 1 else math.sqrt(2)


def minimiser(gradient: Callable[[Tensor], Tensor], start: Tensor, decay: float, tolerance: float) -> Tensor:
    """Of a loss with this gradient and a curvature of at most 1/2, plus decay / 2 |w|^2.

    Nesterov's method needs no line search, which would stall long before such a tolerance.
    """
    root = math.sqrt((0.5 + decay) / decay)
    point = ahead = start
    for _ in range(math.ceil(100 * root)):
        slope = gradient(ahead) + decay * ahead
        if slope.norm() <= tolerance:
            return ahead
        point, last = ahead - slope / (0.5 + decay), point
        ahead = point + (root - 1) / (root + 1) * (point - last)
    raise InputError("The solver did not reach the exact minimum that the proof needs, so nothing is released.")


@dataclass(frozen=True, kw_only=True)
class Convex(Private):
    decay: float = 0.01  # the weight of |w|^2 / 2
    dimensions: int | None = None  # reduce the features by a random projection, since the noise grows with their count

    def __post_init__(self) -> None:
        require_positive(self, "epsilon", "decay", "dimensions")
        require(self.decay >= 1e-6, f"decay must be at least 1e-6, not {self.decay:g}.")

    def solve(self, rows: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def release(self, model: Model, course: Course, changes: dict[str, Any]) -> Release:
        require(not changes, f"This method has no use for {', '.join(changes)}. See its own options.")
        require(
            not course.addons and course.ranks.size == 1, "This method takes no add-ons, and runs without torchrun."
        )
        started, features = time.perf_counter(), read_features(model, course.images, course.device, 1)
        assert features.labels is not None
        count, width = len(features), features.shape[0]
        size = min(self.dimensions or width, width)
        require(count * size <= _MOST_VALUES, "There are too many features to hold. Give the method dimensions=500.")
        projection = torch.randn(size, width).double() / math.sqrt(size) if size < width else None
        rows = torch.full((count, size + 1), _INTERCEPT, dtype=torch.float64)
        for chunk in features.chunks():
            values = chunk.pixels().flatten(1).double()
            rows[chunk.rows, :-1] = values if projection is None else values @ projection.T

        def solved() -> Tensor:
            assert features.labels is not None
            return self.solve(within_unit_ball(rows), targets_of(features.labels, course.classes))

        weights = course.store.once("state", solved)  # new noise after --resume would spend the budget again
        weights = F.pad(weights, (0, 0, course.classes - len(weights), 0))
        # The head leaves out the clipping, which scales all the logits of an image alike.
        head = new_head(model, width, course.classes, course.device)
        head.weight.data.copy_(weights[:, :-1] if projection is None else weights[:, :-1] @ projection)
        head.bias.data.copy_(_INTERCEPT * weights[:, -1])
        guarantee = {"epsilon": self.epsilon, "delta": 0.0, "neighbours": "replace one image", "images": count}
        return Release(guarantee, History(images=count, seconds=time.perf_counter() - started))


@dataclass(frozen=True, kw_only=True)
class OutputPerturbation(Convex):
    """Fit logistic regression exactly, then add noise to its weights, as far as one image can move them.

    Chaudhuri, Monteleoni and Sarwate 2011, algorithm 1.
    """

    def exact(self, rows: Tensor, targets: Tensor) -> tuple[Tensor, float]:
        """The weights, and their sensitivity. That allows for the solver's tolerance."""
        start, tolerance = rows.new_zeros(targets.shape[1], rows.shape[1]), 1e-8
        weights = minimiser(lambda weights: mean_gradient(weights, rows, targets), start, self.decay, tolerance)
        return weights, 2 * (gradient_bound(targets) / len(rows) + tolerance) / self.decay

    def solve(self, rows: Tensor, targets: Tensor) -> Tensor:
        weights, sensitivity = self.exact(rows, targets)
        return weights + secret.radial(weights.numel(), sensitivity / self.epsilon).view_as(weights)


@dataclass(frozen=True, kw_only=True)
class ObjectivePerturbation(Convex):
    """Add a random linear term to the logistic loss, and release its minimiser. The proof takes that to be exact.

    With more than two classes, each is fitted against the rest, and gets its share of epsilon.
    Chaudhuri, Monteleoni and Sarwate 2011, algorithm 2.
    """

    def corrected(self, epsilon: float, count: int) -> tuple[float, float]:
        """What is left of epsilon for the noise, and any further decay. The loss's curvature is at most 1/4."""
        left = epsilon - 2 * math.log1p(0.25 / (count * self.decay))
        return (left, 0) if left > 0 else (epsilon / 2, 0.25 / (count * math.expm1(epsilon / 4)) - self.decay)

    def solve(self, rows: Tensor, targets: Tensor) -> Tensor:
        left, further = self.corrected(self.epsilon / targets.shape[1], len(rows))
        tilts = torch.stack([secret.radial(rows.shape[1], 2 / left) for _ in targets.T])

        def gradient(weights: Tensor) -> Tensor:
            return (((rows @ weights.T).sigmoid() - targets).T @ rows + tilts) / len(rows)

        return minimiser(gradient, torch.zeros_like(tilts), self.decay + further, 1e-10)


@dataclass(frozen=True, kw_only=True)
class ConvexDpSgd(Convex):
    """SGD on disjoint batches, with noise on each batch's gradient. Each pass gets its share of epsilon.

    Step t has the size rate / sqrt(t). Song, Chaudhuri and Sarwate 2013.
    """

    decay: float = 1e-4
    dimensions: int | None = 50
    batch: int = 1000
    passes: int = 1
    rate: float = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "batch", "passes", "rate")

    def solve(self, rows: Tensor, targets: Tensor) -> Tensor:
        size, scale = min(self.batch, len(rows)), 2 * gradient_bound(targets) * self.passes / self.epsilon
        batches = torch.randperm(len(rows))[: len(rows) // size * size].split(size)
        weights = rows.new_zeros(targets.shape[1], rows.shape[1])
        for step, batch in enumerate(batches * self.passes, 1):
            noise = secret.radial(weights.numel(), scale).view_as(weights)
            slope = self.decay * weights + mean_gradient(weights, rows[batch], targets[batch]) + noise / size
            weights = weights - self.rate / math.sqrt(step) * slope
            weights = weights / (self.decay * weights.norm()).clamp_min(1)
        return weights
