"""Each record's gradient, layer by layer, from one backward pass through a whole batch.

A record is one image, or its augmented copies in consecutive rows.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight
from torch.overrides import TorchFunctionMode


class Part(Protocol):
    """The records' gradients for one weight tensor. Both results are in float32, and come from the same numbers."""

    def squares(self) -> Tensor:
        """Each record's squared norm, or a little more."""
        ...

    def weighted(self, factors: Tensor) -> Tensor: ...


class Rows:
    def __init__(self, gradients: Tensor) -> None:
        self.rows = gradients.reshape(len(gradients), -1).float()

    def squares(self) -> Tensor:
        return self.rows.square().sum(1)

    def weighted(self, factors: Tensor) -> Tensor:
        return factors @ self.rows


@dataclass(frozen=True)
class Products:
    """Gradients that are never formed. Each is slopes' inputs, where both have a row for each position."""

    inputs: Tensor
    slopes: Tensor

    def squares(self) -> Tensor:
        terms = (self.inputs @ self.inputs.mT) * (self.slopes @ self.slopes.mT)
        # Large terms may cancel, and leave less than their rounding.
        return terms.sum((1, 2)).clamp_min(0) + 2**-21 * terms.diagonal(0, 1, 2).sqrt().sum(1).square()

    def weighted(self, factors: Tensor) -> Tensor:
        return (self.slopes * factors[:, None, None]).flatten(0, 1).T @ self.inputs.flatten(0, 1)


def _has_few_positions(slopes: Tensor, weight: Tensor, records: int) -> bool:
    positions = slopes.numel() // (records * len(weight))
    return 2 * positions * (len(weight) + weight[0].numel()) < weight.numel()


def _linear(call: dict[str, Any], slopes: Tensor, records: int) -> Part:
    inputs, slopes = (one.reshape(records, -1, one.shape[-1]) for one in (call["input"].to(slopes.dtype), slopes))
    if _has_few_positions(slopes, call["weight"], records):
        return Products(inputs.float(), slopes.float())
    return Rows(slopes.mT @ inputs)


def _convolution(call: dict[str, Any], slopes: Tensor, records: int) -> Part:
    inputs, weight, groups = call["input"].to(slopes.dtype), call["weight"], call.get("groups", 1)
    options = {name: call[name] for name in ("stride", "padding", "dilation") if name in call}
    if isinstance(options.get("padding"), str):
        spans = (torch.tensor(weight.shape[2:]) - 1) * torch.tensor(call.get("dilation", 1))
        high, wide = (spans * (options.pop("padding") == "same")).tolist()
        inputs = F.pad(inputs, (wide // 2, wide - wide // 2, high // 2, high - high // 2))
    if groups == 1 and _has_few_positions(slopes, weight, records):
        pair = F.unfold(inputs, weight.shape[2:], **options), slopes.flatten(2)
        return Products(*(one.mT.reshape(records, -1, one.shape[1]).float() for one in pair))
    # Each record is a group of one wide convolution, whose batch is the record's copies.
    inputs, slopes = (one.unflatten(0, (records, -1)).transpose(0, 1).flatten(1, 2) for one in (inputs, slopes))
    shape = records * len(weight), *weight.shape[1:]
    return Rows(conv2d_weight(inputs, shape, slopes, groups=records * groups, **options).view(records, -1))


# The functions that are covered, with their leading arguments.
_ARGUMENTS: dict[Callable[..., Tensor], tuple[str, ...]] = {
    F.linear: ("input", "weight", "bias"),
    F.conv2d: ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    F.group_norm: ("input", "num_groups", "weight", "bias", "eps"),
    F.layer_norm: ("input", "normalized_shape", "weight", "bias", "eps"),
    F.batch_norm: ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"),
}


class Layerwise(TorchFunctionMode):
    """Run the model in here, and then `gradients`. A weight that any other function uses gets no part."""

    def __init__(self, weights: Collection[Tensor], records: int) -> None:
        super().__init__()
        self.wanted, self.records, self.parts = set(map(id, weights)), records, dict[int, Part]()
        self.anchor = torch.zeros((), requires_grad=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = dict(zip(_ARGUMENTS.get(func, ()), args, strict=False)) | (kwargs or {})
        learned = {name: call[name] for name in ("weight", "bias") if id(call.get(name)) in self.wanted}
        if func not in _ARGUMENTS or not learned:
            return func(*args, **kwargs or {})
        output = func(**call | {name: weight.detach() for name, weight in learned.items()})
        # The first must join the graph. The others are views, whose hook an in-place activation would bypass.
        if not output.requires_grad or (func is F.linear and output.ndim > 2):
            output = output + self.anchor
        output.register_hook(functools.partial(self._note, func, call | {"input": call["input"].detach()}, learned))
        return output

    def gradients(self, loss: Tensor) -> dict[int, Part]:
        """By the id of each weight."""
        torch.autograd.grad(loss, self.anchor)
        return self.parts

    def _note(self, func: Any, call: dict[str, Any], learned: dict[str, Tensor], slopes: Tensor) -> None:
        for name, weight in learned.items():
            if id(weight) in self.parts:
                raise NotImplementedError("the norms of a shared weight's uses do not add up")
            if name == "weight" and func in (F.linear, F.conv2d):
                self.parts[id(weight)] = (_linear if func is F.linear else _convolution)(call, slopes, self.records)
                continue
            terms = slopes * func(**call | {"weight": None, "bias": None}) if name == "weight" else slopes
            if func not in (F.linear, F.layer_norm):  # their channels come first
                terms = terms.reshape(*terms.shape[:2], -1).sum(2)
            self.parts[id(weight)] = Rows(terms.reshape(self.records, -1, weight.numel()).sum(1))
        call.clear()  # frees the input
