"""The optimisers that a recipe can name."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from stockade.training.recipe import Recipe


def make_optimiser(
    model: nn.Module, recipe: Recipe, undecayed: Collection[Tensor], dtype: torch.dtype
) -> torch.optim.Optimizer:
    spared = set(map(id, undecayed))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in weights if id(weight) not in spared], "weight_decay": recipe.weight_decay},
        {"params": [weight for weight in weights if id(weight) in spared], "weight_decay": 0.0},
    ]
    if recipe.optimiser == "muon":
        return Muon(groups, recipe.rate, dtype)
    if recipe.optimiser == "lamb":
        return Lamb(groups, recipe.rate)
    if recipe.optimiser == "adam":
        return torch.optim.Adam(groups, recipe.rate, foreach=True)
    return torch.optim.SGD(groups, recipe.rate, momentum=0.9, foreach=True)


class Lamb(torch.optim.Optimizer):
    """Adam, with each tensor's step a fixed share of its size, so one rate suits any trained model. You et al. 2020."""

    def __init__(self, groups: Iterable[dict[str, Any]], rate: float) -> None:
        super().__init__(groups, {"lr": rate})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if not (state := self.state[weight]):
                    state.update(mean=torch.zeros_like(weight), square=torch.zeros_like(weight), steps=0)
                state["steps"] += 1
                mean = state["mean"].lerp_(weight.grad, 0.1) / (1 - 0.9 ** state["steps"])
                square = state["square"].lerp_(weight.grad.square(), 0.001) / (1 - 0.999 ** state["steps"])
                step = mean.div_(square.sqrt_().add_(1e-10)).add_(weight, alpha=group["weight_decay"])
                size = weight.norm().clamp_min(1e-3 * weight.numel() ** 0.5)  # or a tensor of zeros would never move
                weight.sub_(step.mul_(group["lr"] * size / (step.norm() + 1e-12)))


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose step for each convolution is made orthogonal. Jordan et al. 2024.

    All other weights take plain SGD steps. torch's own Muon takes no convolutions, and always uses bfloat16.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], rate: float, dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": rate})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                momentum = self.state[weight]["momentum"].mul_(0.9).add_(weight.grad)
                step = weight.grad.add(momentum, alpha=0.9)
                if weight.ndim == 4:
                    rows = step.movedim(1, -1)  # the order of a channels-last weight, so that nothing is copied
                    step = orthogonalised(rows.flatten(1).to(self.dtype)).view(rows.shape).movedim(-1, 1)
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(step, alpha=group["lr"])


def orthogonalised(matrix: Tensor, rounds: int = 3) -> Tensor:
    """The matrix with its larger singular values pushed to about 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T, rounds).T.contiguous()
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(rounds):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix
