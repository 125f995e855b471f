"""Smooth adversarial training."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stockade.core.borrowing import evaluating
from stockade.core.errors import require, require_positive
from stockade.core.model import Edit, Model
from stockade.training.edits import Layout


@dataclass(frozen=True, kw_only=True)
class SmoothAt:
    """Replace every ReLU, whether a layer or a function call, by a smooth `activation`, which gives better gradients.

    `sharpness` is that of the softplus. Xie et al. 2020.
    """

    activation: Literal["silu", "gelu", "elu", "softplus"] = "silu"
    sharpness: float = 10.0

    def __post_init__(self) -> None:
        require_positive(self, "sharpness")
        require(self.activation in ("silu", "gelu", "elu", "softplus"), f"smooth-at has no {self.activation!r}.")

    def survey(self, model: Model, probe: Tensor) -> Layout:
        with evaluating(model), torch.no_grad(), _Replacing(torch.relu) as replacing:
            model(probe.clone())
        require(replacing.count, "smooth-at replaces ReLUs, and this model runs none that it can reach. Leave it out.")
        return {}

    def build(self, network: nn.Module, layout: Layout) -> Edit:
        softplus = self.activation == "softplus"
        return Smoothing(partial(F.softplus, beta=self.sharpness) if softplus else getattr(F, self.activation))


class Smoothing(Edit):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, run: Callable[[Tensor], Tensor], network: nn.Module, inputs: Tensor) -> Tensor:
        with _Replacing(self.function):
            return run(inputs)


class _Replacing(TorchFunctionMode):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function, self.count = function, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name not in ("relu", "relu_"):
            return func(*args, **kwargs)
        self.count += 1
        features = args[0] if args else kwargs["input"]
        if name == "relu_" or kwargs.get("inplace"):  # the caller may go on with the old name
            return features.copy_(self.function(features.clone()))
        return self.function(features)
