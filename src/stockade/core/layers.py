"""Faster forward passes for frozen layers. Each computes the same function, and gives no weight gradients."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def norm_as_affine(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """The scale and shift that a batch norm applies in eval mode."""
    assert norm.running_mean is not None
    assert norm.running_var is not None
    scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    return scale, (norm.bias if norm.affine else 0) - norm.running_mean * scale


class Affine:
    """Batch norm in eval mode as one multiply-add, whose backward pass is several times cheaper."""

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        self.scale, self.shift = (part.view(-1, 1, 1) for part in norm_as_affine(norm))

    def __call__(self, features: Tensor) -> Tensor:
        return torch.addcmul(self.shift.to(features.dtype), features, self.scale.to(features.dtype))


class Convolution:
    """A channels-last convolution, with any batch norm that follows it folded in.

    CPU kernels for the backward pass are slow when they are strided or have few channels to write, as in every
    network's first layer. The same sums are a plain forward convolution with one output for each input channel and
    position within the stride, followed by a pixel shuffle.
    """

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d | None, dtype: torch.dtype) -> None:
        weight, bias = conv.weight.detach(), conv.bias
        if norm is not None:
            scale, shift = norm_as_affine(norm)
            weight, bias = weight * scale.view(-1, 1, 1, 1), shift if bias is None else shift + bias * scale
        self.weight = weight.to(dtype, memory_format=torch.channels_last)
        self.bias = None if bias is None else bias.detach().to(dtype)
        self.geometry: tuple[Any, ...] = conv.stride, conv.padding, conv.dilation, conv.groups
        self.reverse: Tensor | None = None
        plain = conv.groups == 1 and conv.dilation == (1, 1) and not isinstance(conv.padding, str)
        if weight.is_cpu and plain and conv.in_channels <= 4 and conv.stride[0] == conv.stride[1] > 1:
            self.reverse = _reverse_kernel(weight, conv.stride[0]).to(dtype, memory_format=torch.channels_last)

    def __call__(self, features: Tensor) -> Tensor:
        features = features.to(self.weight.dtype)
        if self.reverse is not None and features.requires_grad:
            return _ShuffledBackward.apply(features, self)
        return self.convolve(features)

    def convolve(self, features: Tensor) -> Tensor:
        return F.conv2d(features, self.weight, self.bias, *self.geometry)


def _reverse_kernel(weight: Tensor, stride: int) -> Tensor:
    weight = F.pad(weight, (0, -weight.shape[3] % stride, 0, -weight.shape[2] % stride))
    return F.pixel_unshuffle(weight, stride).transpose(0, 1).flip(2, 3)


class _ShuffledBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, layer: Convolution) -> Tensor:
        ctx.layer, ctx.size = layer, features.shape[2:]
        return layer.convolve(features)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        kernel, (height, width) = ctx.layer.reverse, ctx.size
        (stride, _), (top, left), *_ = ctx.layer.geometry
        phases = F.conv2d(gradient, kernel, padding=(kernel.shape[2] - 1, kernel.shape[3] - 1))
        padded = F.pixel_shuffle(phases.contiguous(), stride)
        # Negative amounts crop away the padding; positive ones restore edge pixels that no window reached.
        return F.pad(padded, (-left, left + width - padded.shape[3], -top, top + height - padded.shape[2])), None


class Dense:
    """A linear layer that keeps its own precision, whatever it is given."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        self.weight = linear.weight.detach().to(dtype)
        self.bias = None if linear.bias is None else linear.bias.detach().to(dtype)

    def __call__(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return F.linear(features.to(self.weight.dtype), self.weight, self.bias)
