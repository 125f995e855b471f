"""Group norm in place of batch norm, which mixes the images of a batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stockade.core.model import Edit, Model
from stockade.training.edits import Layout


def batch_norms(network: nn.Module) -> list[str]:
    return [name for name, layer in network.named_modules() if hasattr(layer, "num_batches_tracked")]


@dataclass(frozen=True, kw_only=True)
class GroupNorm:
    """Every batch norm normalises each image alone, in gcd(32, channels) groups, and keeps its scale and shift.

    dp-sgd adds it to an untrained network. Wu and He 2018.
    """

    def survey(self, model: Model, probe: Tensor) -> Layout | None:
        return {} if batch_norms(model.network) else None

    def build(self, network: nn.Module, layout: Layout) -> Edit:
        return Grouping()


class Grouping(Edit):
    def forward(self, run: Callable[[Tensor], Tensor], network: nn.Module, inputs: Tensor) -> Tensor:
        with _Replacing():
            return run(inputs)


class _Replacing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.batch_norm:
            return func(*args, **kwargs or {})
        features, groups = args[0], math.gcd(32, args[0].shape[1])  # F.batch_norm passes its options on by name
        groups = groups if features[0].numel() >= 4 * groups else 1  # a group of one value would be all zero
        return F.group_norm(features, groups, kwargs["weight"], kwargs["bias"], kwargs["eps"])
