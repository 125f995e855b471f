"""Add-ons that act on the weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from stockade.core.borrowing import same_draws
from stockade.core.errors import require, require_positive
from stockade.training.batch import Batch
from stockade.training.learner import Learner
from stockade.training.objectives.many_steps import Trades
from stockade.training.roles import Addon


@dataclass(frozen=True, kw_only=True)
class WeightAveraging(Addon):
    """Validate and return a moving average of the weights and batch statistics.

    With `warm_up`, the decay at step t is at most (1 + t) / (10 + t). Izmailov et al. 2018; Rebuffi et al. 2021.
    """

    decay: float = 0.995
    warm_up: bool = True

    def __post_init__(self) -> None:
        require(0 <= self.decay < 1, f"weight-averaging: decay must be at least 0 and below 1, not {self.decay}.")

    def transform(self, learner: Learner, batch: Batch) -> Batch:
        if not learner.updates:
            learner.memory.update({f"average.{name}": value.clone() for name, value in learner.tensors.items()})
        return batch

    @torch.no_grad()
    def after_update(self, learner: Learner) -> None:
        decay = min(self.decay, (1 + learner.updates) / (10 + learner.updates)) if self.warm_up else self.decay
        for name, value in learner.model.state_dict().items():
            average = learner.memory[f"average.{name}"]
            average.lerp_(value, 1 - decay) if value.is_floating_point() else average.copy_(value)

    def result(self, learner: Learner) -> dict[str, Tensor] | None:
        return {name: learner.memory[f"average.{name}"] for name in learner.tensors} if learner.updates else None


@dataclass(frozen=True, kw_only=True)
class Awp(Addon):
    """Adversarial weight perturbation: take each gradient at the worst nearby weights, against robust overfitting.

    Each weight matrix moves by `gamma` times its norm: by default 0.005 with trades, and otherwise 0.01. It starts
    after the first `warm_up` of the run. Wu, Xia and Wang 2020.
    """

    gamma: float | None = None
    warm_up: float = 0.0

    def __post_init__(self) -> None:
        require_positive(self, "gamma", "warm_up", or_zero=True)

    @contextmanager
    def around_update(self, learner: Learner, batch: Batch, score: Callable[[], Tensor]) -> Iterator[None]:
        moves = self.moves(learner, score) if batch.done >= self.warm_up else []
        for weight, move in moves:
            weight.data.add_(move)
        yield
        for weight, move in moves:  # restoring a copy would throw the update away
            weight.data.sub_(move)

    def moves(self, learner: Learner, score: Callable[[], Tensor]) -> list[tuple[Tensor, Tensor]]:
        usual = 0.005 if isinstance(learner.course.objective, Trades) else 0.01
        gamma, weights = usual if self.gamma is None else self.gamma, [w for w in learner.weights if w.ndim > 1]
        statistics = [buffer.clone() for buffer in learner.model.buffers()]
        with same_draws(learner.course.device):
            gradients = torch.autograd.grad(score(), weights, materialize_grads=True)
        for buffer, before in zip(learner.model.buffers(), statistics, strict=True):
            buffer.data.copy_(before)
        learner.course.ranks.average(gradients)  # or adding and subtracting would round differently on each rank
        return [
            (weight, gradient * (gamma * weight.detach().norm() / (gradient.norm() + 1e-20)))
            for weight, gradient in zip(weights, gradients, strict=True)
        ]
