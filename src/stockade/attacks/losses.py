"""What attacks maximise. Every loss has one value for each row, so rows never affect each other."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from stockade.core.problem import Problem, pick, without


@dataclass(frozen=True, eq=False)
class Loss:
    """`function(logits, *arguments)`. Each argument has one entry a row, so the loss can follow a subset."""

    function: Callable[..., Tensor]
    arguments: tuple[Tensor, ...]

    def __getitem__(self, rows: Tensor) -> Loss:
        return Loss(self.function, tuple(argument[rows] for argument in self.arguments))

    def __call__(self, logits: Tensor, rows: slice = slice(None)) -> Tensor:
        return self.function(logits, *(argument[rows] for argument in self.arguments))


def _towards_goal(problem: Problem, favour: Callable[[Tensor, Tensor], Tensor]) -> Loss:
    """Raise how much the model favours the target or, without one, lower how much it favours the label."""
    if problem.targets is not None:
        return Loss(favour, (problem.targets,))
    return Loss(lambda logits, labels: -favour(logits, labels), (problem.labels,))


def lead(logits: Tensor, classes: Tensor) -> Tensor:
    # max, not amax: among tied rivals it follows one, where their mean gradient could cancel.
    return pick(logits, classes) - without(logits, classes).max(1).values


def cross_entropies(logits: Tensor, classes: Tensor) -> Tensor:
    return F.cross_entropy(logits, classes, reduction="none")


def cross_entropy(problem: Problem) -> Loss:
    return _towards_goal(problem, lambda logits, classes: pick(logits.log_softmax(1), classes))


def margin(problem: Problem) -> Loss:
    return _towards_goal(problem, lead)


def rival_margin(labels: Tensor, rivals: Tensor) -> Loss:
    """z_rival - z_label."""
    return Loss(lambda logits, labels, rivals: pick(logits, rivals) - pick(logits, labels), (labels, rivals))


def kl_divergence(clean_logits: Tensor) -> Loss:
    """KL(p(x) || p(x')), with p(x) held constant."""

    def function(logits: Tensor, clean: Tensor) -> Tensor:
        return F.kl_div(logits.log_softmax(1), clean, reduction="none", log_target=True).sum(1)

    return Loss(function, (clean_logits.log_softmax(1),))


def dlr(problem: Problem) -> Loss:
    """The margin over the spread of the top three logits. With two classes it is the plain margin."""

    def favour(logits: Tensor, classes: Tensor) -> Tensor:
        if logits.shape[1] < 3:
            return lead(logits, classes)
        top = logits.topk(3).values
        return lead(logits, classes) / (top[:, 0] - top[:, 2] + 1e-12)

    return _towards_goal(problem, favour)


def rival_dlr(labels: Tensor, rivals: Tensor) -> Loss:
    """The targeted form of DLR. With fewer than four classes it is z_rival - z_label."""

    def function(logits: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
        gain = pick(logits, rivals) - pick(logits, labels)
        if logits.shape[1] < 4:
            return gain
        top = logits.topk(4).values
        return gain / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12)

    return Loss(function, (labels, rivals))
