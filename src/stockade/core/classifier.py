"""A model as attacks see it: logits and input gradients, in batches of the right size, with every pass counted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from stockade.core.progress import Deadline

# Takes the logits of some rows, and the slice that says which. Gives one value for each row.
RowLoss = Callable[[Tensor, slice], Tensor]


@dataclass
class Passes:
    """One image through the model is one pass."""

    forward: int = 0
    backward: int = 0
    flat: Tensor | int = 0  # gradients that came back all zero; a tensor, so that counting never waits for a GPU


class Slope(NamedTuple):
    logits: Tensor
    loss: Tensor
    gradient: Tensor


@dataclass(frozen=True, eq=False)
class Classifier:
    """Calls take any number of rows, whatever the caller's grad mode. Missing or NaN gradients come back as 0."""

    forward: Callable[[Tensor], Tensor]  # float32 NCHW pixels to float32 logits, at least two a row
    batch_size: int = 256
    passes: Passes = field(default_factory=Passes)
    random: bool = False  # whether the model's answer changes from call to call
    draws: int = 1  # above 1, results are means over that many calls
    rough_forward: Callable[[Tensor], Tensor] | None = None
    deadline: Deadline = field(default_factory=Deadline)  # a pass that starts after it raises OutOfTime
    rejects: Callable[[Tensor], Tensor] | None = None  # where the model has detectors

    @property
    def rough(self) -> Classifier:
        """A faster twin in lower precision, where there is one. Confirm on `self` what it seems to break."""
        if self.rough_forward is None:
            return self
        return replace(self, forward=self.rough_forward, rough_forward=None, batch_size=2 * self.batch_size)

    def __call__(self, points: Tensor) -> Tensor:
        with torch.no_grad():
            return _join([self._mean(lambda: (self._logits(points[rows]),))[0] for rows in self._batches(points)])  # noqa: B023

    def slope(self, points: Tensor, loss: RowLoss) -> Slope:
        """The logits, each row's loss, and the gradient of that loss."""

        def once(rows: slice) -> tuple[Tensor, ...]:
            inputs = points[rows].detach().requires_grad_()
            logits = self._logits(inputs)
            values = loss(logits, rows)
            return logits.detach(), values.detach(), self._gradient(values.sum(), inputs)

        with torch.enable_grad():
            parts = [self._mean(lambda: once(rows)) for rows in self._batches(points)]  # noqa: B023
        return Slope(*map(_join, zip(*parts, strict=True)))

    def jacobian(self, points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the gradients (N, K, C, H, W) of K weighted sums of them; `weights` is (N, K, classes)."""

        def once(rows: slice) -> tuple[Tensor, ...]:
            inputs = points[rows].detach().requires_grad_()
            logits = self._logits(inputs)
            gradients = [
                self._gradient((logits * weight).sum(), inputs, again=True) for weight in weights[rows].unbind(1)
            ]
            return logits.detach(), torch.stack(gradients, 1)

        with torch.enable_grad():
            parts = [self._mean(lambda: once(rows)) for rows in self._batches(points)]  # noqa: B023
        logits, gradients = map(_join, zip(*parts, strict=True))
        return logits, gradients

    def _batches(self, points: Tensor) -> Iterator[slice]:
        assert len(points), "many models fail on an empty batch"
        return (slice(start, start + self.batch_size) for start in range(0, len(points), self.batch_size))

    def _mean(self, once: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        # One call for each draw, since many random layers draw once for a whole batch.
        totals = once()
        for _ in range(self.draws - 1):
            totals = tuple(total + part for total, part in zip(totals, once(), strict=True))
        return totals if self.draws == 1 else tuple(total / self.draws for total in totals)

    def _logits(self, points: Tensor) -> Tensor:
        self.deadline.check()
        self.passes.forward += len(points)
        return self.forward(points.clone())  # some models normalise their input in place

    def _gradient(self, total: Tensor, inputs: Tensor, again: bool = False) -> Tensor:
        # Always of a scalar: given `grad_outputs`, autograd first imports sympy, which takes longer than a small audit.
        self.passes.backward += len(inputs)
        if total.requires_grad:
            (gradient,) = torch.autograd.grad(total, inputs, retain_graph=again, materialize_grads=True)
            gradient = gradient.detach().contiguous().nan_to_num(0.0, 0.0, 0.0)
        else:
            gradient = torch.zeros_like(inputs)
        self.passes.flat = self.passes.flat + (torch.linalg.vector_norm(gradient.flatten(1), dim=1) == 0).sum()
        return gradient


def with_gradient_of(value: Tensor, stand_in: Tensor, scale: float = 1) -> Tensor:
    """Exactly `value`, differentiated as if it were `scale` times `stand_in`."""
    return value.detach().add(stand_in - stand_in.detach(), alpha=scale) if stand_in.requires_grad else value.detach()


def _join(parts: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
