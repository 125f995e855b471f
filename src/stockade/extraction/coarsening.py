"""Defences that need only the answer itself."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from stockade.core.errors import require, require_positive
from stockade.core.guarded import Context


def normalised(answers: Tensor) -> Tensor:
    return answers / answers.sum(1, keepdim=True)


@dataclass(frozen=True, kw_only=True)
class TopK:
    """Answer with the k largest probabilities only. With k = 1 that is the label alone.

    Tramer et al. 2016; Orekondy, Schiele and Fritz 2019.
    """

    k: int = 1
    keeps_label: ClassVar = True

    def __post_init__(self) -> None:
        require_positive(self, "k")

    def respond(self, pixels: Tensor, answers: Tensor, context: Context) -> Tensor:
        dropped = answers.argsort(dim=1, descending=True, stable=True)[:, self.k :]
        return normalised(answers.scatter(1, dropped, 0))


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """Round the probabilities to a few decimals, and scale them to sum to 1 again. Tramer et al. 2016."""

    decimals: int = 2
    keeps_label: ClassVar = True  # so the pipeline breaks a tie in the label's favour

    def __post_init__(self) -> None:
        require(0 <= self.decimals <= 7, f"rounding: decimals must lie between 0 and 7, not {self.decimals}.")

    def respond(self, pixels: Tensor, answers: Tensor, context: Context) -> Tensor:
        rounded, label = answers.round(decimals=self.decimals), F.one_hot(answers.argmax(1), answers.shape[1])
        return normalised(torch.where(rounded.any(1, keepdim=True), rounded, label))


@dataclass(frozen=True, kw_only=True)
class ReverseSigmoid:
    """Bend each probability so that different ones give the same answer.

    It answers y - beta * (sigmoid(gamma * logit(y)) - 1/2), scaled to sum to 1. With `keeps_label`, a new top class
    swaps its entry with the true one. Lee, Edwards, Molloy and Su 2019.
    """

    beta: float = 0.3
    gamma: float = 0.2
    keeps_label: bool = True

    def __post_init__(self) -> None:
        require_positive(self, "gamma")
        require(0 <= self.beta <= 1, f"reverse-sigmoid: beta must lie between 0 and 1, not {self.beta}.")

    def respond(self, pixels: Tensor, answers: Tensor, context: Context) -> Tensor:
        bend = (self.gamma * answers.double().logit(1e-7)).sigmoid() - 0.5
        return normalised(answers - self.beta * bend)
