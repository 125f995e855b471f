"""Parseval networks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stockade.core.borrowing import evaluating
from stockade.core.errors import require
from stockade.core.features import Site, find_sites, rewriting
from stockade.core.model import Edit, Model
from stockade.training.course import Course
from stockade.training.edits import Layout
from stockade.training.learner import Learner
from stockade.training.roles import Addon


@dataclass(frozen=True, kw_only=True)
class Parseval(Addon):
    """Keep each hidden layer nearly orthogonal. On its own it gives little robustness.

    After each update W = (1 + beta) W - beta W W'W, with no weight decay; a fresh built-in starts orthogonal.
    `full` also edits the model: a k x k convolution is divided by k, and a residual sum becomes a learned convex one.
    Cisse et al. 2017.
    """

    beta: float = 0.01
    full: bool = False

    def __post_init__(self) -> None:
        require(0 <= self.beta <= 0.5, f"parseval: beta must lie between 0 and 0.5, not {self.beta}.")

    def survey(self, model: Model, probe: Tensor) -> Layout | None:
        if not self.full:
            return None
        with evaluating(model), torch.no_grad(), _ConvexSums(None) as sums:
            model(probe.clone())
        return {"sums": sums.count}

    def build(self, network: nn.Module, layout: Layout) -> Edit:
        return Contraction(layout["sums"])

    def prepare(self, model: Model, course: Course) -> Course:
        fresh = not course.pretrained and (model.card.architecture or {}).get("source") == "stockade"
        for weight in () if not fresh else _hidden(find_sites(model, course.images[:2].pixels(course.device))):
            weight.data.copy_(nn.init.orthogonal_(torch.empty(weight.shape)))
        return course

    def undecayed(self, learner: Learner) -> list[Tensor]:
        return _hidden(learner.sites)

    @torch.no_grad()
    def after_update(self, learner: Learner) -> None:
        for weight in _hidden(learner.sites):
            weight.copy_(self.retracted(weight.flatten(1)).view(weight.shape))
        for edit in learner.model.modules():
            if isinstance(edit, Contraction):
                edit.shares.clamp_(0, 1)

    def retracted(self, matrix: Tensor) -> Tensor:
        return (1 + self.beta) * matrix - self.beta * torch.linalg.multi_dot([matrix, matrix.T, matrix])


def _hidden(sites: list[Site]) -> list[Tensor]:
    layers = [site.layer for site in sites if isinstance(site.layer, nn.Conv2d | nn.Linear)]
    return [layer.weight for layer in layers[:-1] if layer.weight.requires_grad]


class Contraction(Edit):
    def __init__(self, sums: int) -> None:
        super().__init__()
        self.shares = nn.Parameter(torch.full((sums,), 0.5))

    def forward(self, run: Callable[[Tensor], Tensor], network: nn.Module, inputs: Tensor) -> Tensor:
        convolutions = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
        scales = {layer: partial(torch.mul, other=math.prod(layer.kernel_size) ** -0.5) for layer in convolutions}
        with rewriting(scales), _ConvexSums(self.shares):
            return run(inputs)


class _ConvexSums(TorchFunctionMode):
    """Counts the sums of two feature maps and, given shares, weights each."""

    def __init__(self, shares: Tensor | None) -> None:
        super().__init__()
        self.shares, self.count = shares, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("add", "add_") and not kwargs and all(getattr(term, "ndim", 0) == 4 for term in args):
            first, second = args
            if first.shape == second.shape:
                self.count += 1
                if self.shares is not None:
                    difference = (second - first) * (1 - self.shares[self.count - 1])
                    return func(first, difference)
        return func(*args, **(kwargs or {}))
