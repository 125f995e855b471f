"""What an attack is asked to do, and what it must offer."""

import math
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from stockade.core.classifier import Classifier
from stockade.core.noise import Noise
from stockade.core.threats import Threat


def pick(logits: Tensor, classes: Tensor) -> Tensor:
    """Each row's logit for its own class."""
    return logits.gather(1, classes[:, None]).squeeze(1)


def indices(mask: Tensor) -> Tensor:
    """The rows where `mask` holds. Selecting by index is several times faster than by mask."""
    return mask.nonzero().squeeze(1)


def without(logits: Tensor, classes: Tensor) -> Tensor:
    """The logits, with each row's own class out of the running."""
    return logits.scatter(1, classes[:, None], -math.inf)


@dataclass(frozen=True, eq=False)
class Problem:
    """A batch of images to get misclassified: as `targets` if there are any, or else as anything but `labels`."""

    clean: Tensor
    labels: Tensor
    threat: Threat
    noise: Noise
    targets: Tensor | None = None

    @classmethod
    def of(cls, clean: Tensor, labels: Tensor, threat: Threat, targets: Tensor | None = None, seed: int = 0) -> Problem:
        return cls(clean, labels, threat, Noise.seeded(seed, torch.arange(len(clean)), clean.device), targets)

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, rows: Tensor | slice) -> Problem:
        targets = None if self.targets is None else self.targets[rows]
        return Problem(self.clean[rows], self.labels[rows], self.threat, self.noise[rows], targets)

    def margin(self, logits: Tensor) -> Tensor:
        """How far each row is past the decision boundary, in logits. Above 0 is a success."""
        if self.targets is None:
            return without(logits, self.labels).amax(1) - pick(logits, self.labels)
        return pick(logits, self.targets) - without(logits, self.targets).amax(1)

    def solved(self, logits: Tensor) -> Tensor:
        """Which rows succeed by more than float32 rounding could take back in another batch or on another device."""
        solved = self.margin(logits) > 1e-5 * logits.nan_to_num(0.0, 0.0, 0.0).abs().amax(1)
        return solved | logits.isnan().any(1) if self.targets is None else solved  # no answer is a wrong answer

    def project(self, points: Tensor) -> Tensor:
        return self.threat.project(self.clean, points)

    def distance(self, points: Tensor) -> Tensor:
        return self.threat.size(points - self.clean)


@runtime_checkable
class Attack(Protocol):
    """The attack role.

    A class may also set `norms`, the norms it works in (linf, l2 and l1 if unset; the first is its default),
    and `needs_eps = False` if it looks for the smallest perturbation or has a budget of its own.
    """

    def perturb(self, model: Classifier, problem: Problem) -> Tensor:
        """The best point found for each row, successful or not. The judge decides which of them count."""
        ...
