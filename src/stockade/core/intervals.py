"""Interval arithmetic through a model's own code. An operation with no sound rule here is refused."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.core.borrowing import evaluating
from stockade.core.errors import InputError, first_line, require
from stockade.core.problem import pick

_ABOUT_SHAPE = {"size", "dim", "numel", "__len__", "is_floating_point", "is_contiguous", "__hash__", "__repr__"}
_PROPERTIES = {"shape", "ndim", "dtype", "device", "is_cuda", "is_cpu", "requires_grad", "layout"}
# Linear with no negative coefficient, so centre and radius both just pass through.
_AVERAGES = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "__getitem__"),
    *("contiguous", "clone", "float", "mean", "sum", "avg_pool2d", "adaptive_avg_pool2d"),
}
# Never falling in any input, so they act on both ends.
_RISING = {
    *("relu", "relu6", "hardtanh", "leaky_relu", "elu", "softplus", "sigmoid", "tanh", "clamp", "clip", "pad"),
    *("max_pool2d", "adaptive_max_pool2d", "amax"),
}
_KEEP_THE_ORDER = {"softmax", "log_softmax"}


class Box(Tensor):
    """All tensors within `radius` of `centre`. Its own values are NaN, so code that slips past us proves nothing."""

    centre: Tensor
    radius: Tensor
    made_by: tuple[Box, Tensor] | None  # the input and weight, if a linear layer made it
    final: bool  # it went through a softmax, and only the order of its entries is known
    shared: bool  # it is a view, or has one, so changing it in place would change another

    @classmethod
    def of(cls, centre: Tensor, radius: Tensor) -> Box:
        box = centre.new_full((), math.nan).expand(centre.shape).as_subclass(cls)
        box.centre, box.radius, box.made_by, box.final, box.shared = centre, radius, None, False, False
        return box

    @classmethod
    def between(cls, low: Tensor, high: Tensor) -> Box:
        return cls.of((low + high) / 2, (high - low) / 2)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__" and (name := func.__self__.__name__) in _PROPERTIES:
            return getattr(args[0].centre, name)
        if name in _ABOUT_SHAPE:
            return func(args[0].centre, *args[1:], **kwargs)
        in_place = kwargs.pop("inplace", False) or (name.endswith("_") and not name.endswith("__"))
        if name in _KEEP_THE_ORDER and args[0].ndim == 2 and kwargs.get("dim", [*args, 1][1]) in (None, 1, -1):
            ranked = cls.of(args[0].centre, args[0].radius)
            ranked.made_by, ranked.final = args[0].made_by, True
            return ranked
        if name.startswith("dropout") and not kwargs.get("training", True):
            return args[0]

        plain = name if name.endswith("__") else name.removesuffix("_")
        result = _apply(
            plain, getattr(F, plain, None) or getattr(Tensor, plain, func) if in_place else func, args, kwargs
        )
        if result is None or (in_place and (not isinstance(args[0], Box) or args[0].shared)):
            raise InputError(
                f"Interval bounds have no rule for this model's use of {name}. They cover convolutions, linear layers, "
                "batch norm, pooling, sums and rising activations such as ReLU."
            )
        if in_place:
            vars(args[0]).update(vars(result))
        return args[0] if in_place else result


def _apply(name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Box | None:
    if name == "cat" and all(isinstance(part, Box) and not part.final for part in args[0]):
        return Box.of(
            *(func([getattr(part, end) for part in args[0]], *args[1:], **kwargs) for end in ("centre", "radius"))
        )
    if any(isinstance(value, Box) for value in kwargs.values()) or any(getattr(arg, "final", False) for arg in args):
        return None
    if name in ("__rsub__", "neg"):
        return _arithmetic("sub", args[1] if args[1:] else 0, args[0])
    if name in ("add", "sub", "mul", "div") and len(args) == 2 and not kwargs:
        return _arithmetic(name, *args)
    box, *rest = args
    if not isinstance(box, Box) or any(isinstance(value, Box) for value in rest):
        return None

    if name in _AVERAGES and not any(isinstance(value, torch.dtype) for value in (*rest, *kwargs.values())):
        func = Tensor.reshape if name == "view" else func
        result = Box.of(func(box.centre, *rest, **kwargs), func(box.radius, *rest, **kwargs))
        result.made_by = box.made_by if result.shape == box.shape and name in ("float", "clone", "contiguous") else None
        if result.centre.untyped_storage().data_ptr() == box.centre.untyped_storage().data_ptr():
            result.shared = box.shared = True
        return result
    numbers = [value for value in (*rest, *kwargs.values()) if isinstance(value, int | float)]
    if name in _RISING and (name not in ("leaky_relu", "elu", "softplus") or min(numbers, default=0) >= 0):
        return Box.between(*(func(box.centre + side * box.radius, *rest, **kwargs) for side in (-1, 1)))
    if name in ("linear", "conv2d") and rest:
        weight, bias, geometry = rest[0], rest[1] if len(rest) > 1 else kwargs.pop("bias", None), rest[2:]
        centre = func(box.centre, weight, bias, *geometry, **kwargs)
        result = Box.of(centre, func(box.radius, weight.abs(), None, *geometry, **kwargs))
        if name == "linear" and box.ndim == 2:
            result.made_by = Box.of(box.centre, box.radius), weight
        return result
    if name == "batch_norm" and len(rest) == 2 and not kwargs["training"]:
        scale = (rest[1] + kwargs["eps"]).rsqrt() * (1 if kwargs["weight"] is None else kwargs["weight"].abs())
        return Box.of(func(box.centre, *rest, **kwargs), box.radius * scale.view(-1, *[1] * (box.ndim - 2)))
    return None


def _arithmetic(name: str, first: Any, second: Any) -> Box | None:
    (left, left_radius), (right, right_radius) = (
        (x.centre, x.radius) if isinstance(x, Box) else (x, 0) for x in (first, second)
    )
    if name in ("add", "sub"):
        centre = left + right if name == "add" else left - right
        return Box.of(centre, torch.zeros_like(centre) + left_radius + right_radius)
    if not isinstance(second, Box):
        return (
            Box.of(left * right, left_radius * abs(right))
            if name == "mul"
            else Box.of(left / right, left_radius / abs(right))
        )
    return Box.of(left * right, right_radius * abs(left)) if name == "mul" and not isinstance(first, Box) else None


def least_margins(model: nn.Module, pixels: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Lower bounds on z_label - z_k over the Linf ball, cut off at the pixel range. The label's own entry is 0."""
    output = model(Box.between((pixels - eps).clamp(0, 1), (pixels + eps).clamp(0, 1)))
    require(
        isinstance(output, Box) and output.ndim == 2 and output.shape[1] > 1,
        "Interval bounds need a model written in PyTorch operations, with one output for each class.",
    )
    if output.made_by is None:
        spread = pick(output.radius, labels)[:, None] + output.radius
    else:  # the last layer is folded into the margins, which is tighter
        before, weight = output.made_by
        size = max(2**24 // weight.numel(), 1)
        parts = zip(labels.split(size), before.radius.split(size), strict=True)
        spread = torch.cat(
            [((weight[own][:, None] - weight).abs() @ radius[:, :, None])[..., 0] for own, radius in parts]
        )
    return (pick(output.centre, labels)[:, None] - output.centre - spread).scatter(1, labels[:, None], 0.0)


@torch.no_grad()
def check_bounds(model: nn.Module, probe: Tensor) -> None:
    """Refuse a model unless its bounds at eps 0 give its own ranking of the classes."""
    with evaluating(model):
        scores = model(probe.clone())
        try:
            margins = least_margins(model, probe, scores.argmax(1) if scores.ndim == 2 else scores.long(), 0)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Interval bounds cannot be taken through this model ({first_line(error)}).") from error
    squashed = torch.allclose((-margins).softmax(1), scores, atol=1e-4)
    own = scores.amax(1, keepdim=True) - scores
    require(
        squashed or (margins - own).abs().max() <= 1e-3 * own.max(),
        "Interval bounds do not reproduce this model's answers. It may be random, or use code outside PyTorch.",
    )
