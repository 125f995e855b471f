"""One training batch, with all that an objective may need to know."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.attacks.losses import Loss
from stockade.core.borrowing import in_eval_mode
from stockade.core.classifier import Classifier
from stockade.core.problem import Problem
from stockade.training.shifting import Shift

Memory = dict[str, Tensor]


@dataclass(frozen=True, eq=False, kw_only=True)
class Batch(Problem):
    """`clean` is augmented already. Where labels are mixed, `labels` has the class with the larger share."""

    mixed: Tensor | None = None  # a share for each class
    smoothing: float = 0.0
    positions: Tensor = field(default_factory=lambda: torch.zeros(1, dtype=torch.long))  # among this rank's images
    population: int = 1  # how many images those are
    shift: Shift | None = None
    epoch: int = 0
    done: float = 1.0  # the share of the run
    memory: Memory = field(default_factory=dict)  # it lasts for the run, and is saved in checkpoints
    teachers: tuple[Classifier, ...] = ()
    prepared: Mapping[str, Any] = field(default_factory=dict)  # the course's
    tuned: Callable[[], Classifier] | None = None

    def frozen(self, model: nn.Module) -> Classifier:
        """The model in eval mode, for an attack. In the loop it is a tuned copy with the current weights."""
        return Classifier(in_eval_mode(model), len(self)) if self.tuned is None else self.tuned()

    def live(self, model: nn.Module) -> Classifier:
        """The model in train mode, for an attack. The batch stays in one piece, for its statistics."""
        return Classifier(model, len(self))

    def cross_entropy(self, logits: Tensor) -> Tensor:
        """Each row's training loss, with any mixing and smoothing of its label."""
        return _cross_entropy(logits, self._targets, self.smoothing)

    @property
    def attack_loss(self) -> Loss:
        """The same without smoothing, for an attack to raise."""
        return Loss(_cross_entropy, (self._targets,))

    def shares(self, classes: int) -> Tensor:
        """The labels as a share for each class."""
        return F.one_hot(self.labels, classes).float() if self.mixed is None else self.mixed

    @property
    def _targets(self) -> Tensor:
        return self.labels if self.mixed is None else self.mixed


def _cross_entropy(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    loss = F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
    for weight, scores in getattr(logits, "heads", ()):  # an edit's own heads learn the labels too
        loss = loss + weight * _cross_entropy(scores, targets, smoothing)
    return loss


def divergence(clean_logits: Tensor, logits: Tensor) -> Tensor:
    """Each row's KL(p(clean) || p), with gradients through both. In log space, so a zero probability does no harm."""
    clean = clean_logits.log_softmax(1)
    return (clean.exp() * (clean - logits.log_softmax(1))).sum(1)
