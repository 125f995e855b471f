"""Useful gradients for models that hide theirs. Each view keeps the true forward pass and edits only the backward."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stockade.core.classifier import Classifier, with_gradient_of
from stockade.core.outputs import Forward
from stockade.core.threats import TINY, per_image

_STAIRCASES = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn"}
_CASTS = {"to", "type", "byte", "char", "short", "int", "long"}
_RECTIFIERS = {"relu", "leaky_relu"}


class Approximated(nn.Module):
    """Runs `stage` forward, and `stand_in` (by default the identity) backward. Athalye, Carlini and Wagner 2018."""

    def __init__(self, stage: Forward, stand_in: Forward | None = None) -> None:
        super().__init__()
        self.stage, self.stand_in = stage, stand_in or nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        return with_gradient_of(self.stage(inputs.detach().clone()), self.stand_in(inputs))


class _StraightThrough(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name.rstrip("_") in _STAIRCASES and args and args[0].requires_grad:
            with torch.no_grad():
                result = func(*args, **kwargs)
            return result if name.endswith("_") else with_gradient_of(result, args[0])
        return func(*args, **kwargs)


class _Reconnect(_StraightThrough):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, source = getattr(func, "__name__", ""), args[0] if args else None
        with torch.enable_grad():
            if not (isinstance(source, Tensor) and source.requires_grad):
                return func(*args, **(kwargs or {}))
            if name == "detach" or func == Tensor.data.__get__:  # type: ignore[attr-defined]
                return source.clone()
            result = super().__torch_function__(func, types, args, kwargs)
            if name in _CASTS and isinstance(result, Tensor) and not result.is_floating_point():
                return with_gradient_of(result.to(source.dtype), source)
            return result


class _Bridge(_StraightThrough):
    def __init__(self, pixels: Tensor) -> None:
        super().__init__()
        self.pixels: Tensor | None = pixels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.pixels is not None and func in (F.conv2d, F.linear) and args:
            with torch.enable_grad():
                stand_in = _resembling(self.pixels, args[0], args[1])
            if stand_in is not None:
                torch.set_grad_enabled(stand_in.requires_grad)  # until the end of any no_grad block of the model's
                args, self.pixels = (with_gradient_of(args[0], stand_in.to(args[0].dtype)), *args[1:]), None
        return super().__torch_function__(func, types, args, kwargs)


def _resembling(pixels: Tensor, features: Tensor, weight: Tensor) -> Tensor | None:
    """The pixels in the shape of a learned layer's input, or None if this is a filter or is not fed an image."""
    if len(weight) <= pixels.shape[1] and weight.ndim == 4:
        return None
    if features.ndim == 4 and features.shape[:2] == pixels.shape[:2] and features.shape != pixels.shape:
        return F.interpolate(pixels, features.shape[2:], mode="bilinear")
    return pixels.reshape(features.shape) if features.numel() == pixels.numel() else None


class _WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, slope: Tensor, activate: Callable[[], Tensor]) -> Tensor:
        ctx.slope, result = slope, activate()
        if result is features:
            ctx.mark_dirty(features)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.slope, None, None


class Softening(TorchFunctionMode):
    """Gives ReLUs a sigmoid's slope, so that units which are just off still show the way.

    `width` is the sigmoid's scale, as a share of the layer's mean absolute input. It may change between passes.
    """

    def __init__(self, width: float) -> None:
        super().__init__()
        self.width = width

    def applied_to(self, model: Classifier) -> Classifier:
        return _rewrap(model, lambda forward, pixels: _under(self, forward, pixels))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name.rstrip("_") not in _RECTIFIERS or not args or not args[0].requires_grad or args[0].ndim < 2:
            return func(*args, **kwargs)
        features = args[0]
        with torch.no_grad():
            total = features.abs().sum(tuple(range(1, features.ndim)))  # `mean` would first copy bfloat16 to float32
            scale = total.mul_(self.width / features[0].numel()).clamp_min_(TINY)
            slope = (features / per_image(scale, features)).sigmoid_()
            if name.startswith("leaky"):
                leak = args[1] if len(args) > 1 else kwargs.get("negative_slope", 0.01)
                slope.mul_(1 - leak).add_(leak)
        return _WithSlope.apply(features, slope, lambda: func(*args, **kwargs))


def _rewrap(model: Classifier, wrap: Callable[[Forward, Tensor], Tensor]) -> Classifier:
    exact, rough = model.forward, model.rough_forward
    return replace(
        model,
        forward=lambda pixels: wrap(exact, pixels),
        rough_forward=None if rough is None else lambda pixels: wrap(rough, pixels),
    )


def _under(mode: TorchFunctionMode, forward: Forward, pixels: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return forward(pixels)
    with torch.enable_grad(), mode:  # the first restores the grad mode, should the second change it
        return forward(pixels)


def straight_through(model: Classifier) -> Classifier:
    """`round` and its relatives pass gradients on unchanged, anywhere in the model."""
    return _rewrap(model, lambda forward, pixels: _under(_StraightThrough(), forward, pixels))


def reconnected(model: Classifier) -> Classifier:
    """As `straight_through`, and gradients also pass `detach`, `no_grad` and casts to integers."""
    return _rewrap(model, lambda forward, pixels: _under(_Reconnect(), forward, pixels))


def guided_by(model: Classifier, source: Forward) -> Classifier:
    """The model's own logits, with the gradients of another function."""

    def forward(pixels: Tensor) -> Tensor:
        with torch.no_grad():
            logits = model.forward(pixels.clone())
        return with_gradient_of(logits, source(pixels)) if torch.is_grad_enabled() else logits

    return replace(model, forward=forward, rough_forward=None)


def blurred(model: Classifier, radius: float, draws: int = 8) -> Classifier:
    """Gradients averaged over noise in the pixels, which turns a steep staircase into a slope."""

    def mean_logits(pixels: Tensor) -> Tensor:
        model.passes.forward += draws * len(pixels)
        model.passes.backward += (draws - 1) * len(pixels)
        noisy = (pixels + torch.empty_like(pixels).uniform_(-radius, radius) for _ in range(draws))
        return torch.stack([model.forward(with_gradient_of(points.clamp(0, 1), points)) for points in noisy]).mean(0)

    return replace(guided_by(model, mean_logits), batch_size=max(1, model.batch_size // draws))


def bridged(model: Classifier) -> Classifier:
    """As `straight_through`, and all before the first learned layer is the identity, even if it leaves PyTorch."""
    return _rewrap(model, lambda forward, pixels: _under(_Bridge(pixels), forward, pixels.detach().clone()))
