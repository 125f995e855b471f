"""Interval bound propagation: training, and its certificate."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stockade.core.borrowing import evaluating
from stockade.core.errors import require, require_positive
from stockade.core.intervals import check_bounds, least_margins
from stockade.core.problem import Problem, without
from stockade.training.batch import Batch
from stockade.training.recipe import Recipe

_LARGEST_LOSS = 10.0


@dataclass(frozen=True, kw_only=True)
class Ibp:
    """Train against interval bounds on the margins, so that `certify` can prove robustness. It needs no attack.

    kappa CE(z) + (1 - kappa) CE(-m), where m bounds the margins from below. After the first `warm_up` of the run,
    eps grows to `overshoot` times its size over the next `ramp`, while kappa falls from 1. Gowal et al. 2018.
    Their linear ramp needs very long runs, so this one is cubic, and batch norm takes its statistics from the clean
    images (Shi et al. 2021).
    """

    kappa: float = 0.5
    overshoot: float = 1.1
    warm_up: float = 0.03
    ramp: float = 0.5
    norms: ClassVar = ("linf",)
    recipe: ClassVar = Recipe(optimiser="adam", rate=1e-3, batch_size=100, weight_decay=0, drops=(0.75, 0.9), ramp=0)
    exact: ClassVar = True

    def __post_init__(self) -> None:
        require_positive(self, "overshoot", "ramp")
        require(0 <= self.kappa <= 1, f"ibp: kappa must lie between 0 and 1, not {self.kappa}.")
        require(self.warm_up >= 0 and self.warm_up + self.ramp <= 1, "ibp: warm_up and ramp must sum to at most 1.")

    def check(self, model: nn.Module, probe: Tensor) -> None:
        check_bounds(model, probe)

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        return batch.clean

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        grown = min(max((batch.done - self.warm_up) / self.ramp, 0), 1)
        kappa, eps = 1 - grown * (1 - self.kappa), grown**3 * self.overshoot * batch.threat.eps
        affines: dict[nn.Module, tuple[Tensor, Tensor]] = {}

        def normalise(norm: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
            """The clean pass fixes what each batch norm does, and the bounds then go through just that."""
            if norm.training:
                variance, mean = torch.var_mean(inputs[0], (0, *range(2, output.ndim)), correction=0)
                scale = (variance + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
                shape = -1, *[1] * (output.ndim - 2)
                affines[norm] = scale.view(shape), ((norm.bias if norm.affine else 0) - mean * scale).view(shape)
            elif norm in affines:
                return inputs[0] * affines[norm][0] + affines[norm][1]
            return None

        with ExitStack() as stack:
            for layer in model.modules():
                if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                    stack.enter_context(layer.register_forward_hook(normalise))
            fit = batch.cross_entropy(model(crafted))
            stack.enter_context(evaluating(model))
            worst = batch.cross_entropy(-least_margins(model, crafted, batch.labels, eps)) if grown else fit
        # Early bounds can be a million times too wide, and one such gradient would stall Adam for good.
        damping = (_LARGEST_LOSS / worst.detach().mean()).clamp_max(1)
        return (kappa * fit + (1 - kappa) * damping * worst).mean()

    @torch.no_grad()
    def holds(self, model: nn.Module, problem: Problem) -> Tensor:
        """The certificate: whether no point within the budget changes the class. `model` must be in eval mode."""
        margins = least_margins(model, problem.clean, problem.labels, problem.threat.eps)
        rounding = 1e-5 * margins.abs().amax(1).clamp_min(1)
        return -without(-margins, problem.labels).amax(1) > rounding
