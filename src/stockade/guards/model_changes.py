"""Guards that change the classifier itself, or bring fine-tuned copies of it."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stockade.core.borrowing import copy_of
from stockade.core.classifier import with_gradient_of
from stockade.core.errors import InputError, first_line, require, require_positive
from stockade.core.features import rewriting
from stockade.core.guarded import Context, State
from stockade.core.heads import find_heads, resize_heads
from stockade.core.model import Model
from stockade.core.problem import indices
from stockade.core.threats import TINY, per_image
from stockade.guards.lesson import Lesson, attacks_named
from stockade.training.objectives.one_step import Standard

_ACTIVATIONS = {"relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "hardswish", "hardtanh", "mish", "tanh"}
FINE_TUNING: dict[str, Any] = {"optimiser": "sgd", "batch_size": 64, "augment": None}


class _Pruning(TorchFunctionMode):
    def __init__(self, method: StochasticActivationPruning, context: Context) -> None:
        super().__init__()
        self.method, self.context, self.layers = method, context, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "").rstrip("_") not in _ACTIVATIONS or result.ndim < 2:
            return result
        self.layers += 1
        pruned = self.method.pruned(result, self.context)
        # A network may drop the result of an activation that works in place.
        return result.copy_(pruned) if args and result is args[0] and not result.requires_grad else pruned


@dataclass(frozen=True, kw_only=True)
class StochasticActivationPruning:
    """After each activation, keep units at random, the larger ones more often, and scale up those that are kept.

    Of r = `draws` times the layer's size, a unit with share p of the total is drawn with chance q = 1 - (1 - p)^r.
    Each is kept with that chance, independently, and divided by it. Dhillon et al. 2018.
    """

    draws: float = 1.0

    def __post_init__(self) -> None:
        require_positive(self, "draws")

    def fit(self, lesson: Lesson) -> State:
        probe = lesson.raw[:2].pixels(lesson.device)
        with torch.no_grad(), _Pruning(self, Context(lesson.front.bare(probe), None, lesson.device)) as pruning:
            lesson.model(probe)
        require(pruning.layers, "stochastic-activation-pruning found no activation function in the model.")
        return State()

    def classify(self, pixels: Tensor, context: Context) -> Tensor:
        with _Pruning(self, context):
            return context.behind(pixels)

    def pruned(self, units: Tensor, context: Context) -> Tensor:
        """Its gradient ignores the pruning, since that of 1 / q is unstable."""
        sizes = units.detach().float().abs()
        shares = sizes.div_(per_image(sizes.flatten(1).sum(1).clamp_min(TINY), sizes))
        chances = shares.neg_().log1p_().mul_(self.draws * units[0].numel()).expm1_().neg_()
        kept = torch.empty_like(chances).uniform_(generator=context.generator).lt_(chances)
        return with_gradient_of(kept.div_(chances.clamp_min_(TINY)).mul_(units.detach()).to(units.dtype), units)


@dataclass(frozen=True, kw_only=True)
class Retrained:
    epochs: int = 2
    last: ClassVar = True

    def __post_init__(self) -> None:
        require_positive(self, "epochs")

    def check(self, lesson: Lesson) -> None:
        readout = lesson.subject.judge.readout
        require(
            readout.kind in ("logits", "log-softmax") and readout.outputs > 1 and not lesson.model.edits,
            "This guard retrains the network, so that must give one logit for each class, and have no model edits.",
        )


@dataclass(frozen=True, kw_only=True)
class RandomEnsemble(Retrained):
    """Answer each image with one of several models, picked at random. One perturbation usually fools them all.

    Besides the model itself they are copies, fine-tuned for `epochs` from other seeds or, with `fresh`, trained anew.
    """

    members: int = 3
    fresh: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(1 <= self.members <= 16, f"random-ensemble needs between 1 and 16 members, not {self.members}.")

    def network(self, layout: dict[str, Any], model: Model) -> nn.ModuleList:
        return nn.ModuleList(copy_of(model) for _ in range(self.members - 1))

    def fit(self, lesson: Lesson) -> State:
        self.check(lesson)
        others = self.network({}, lesson.model)
        for member in others:
            for layer in member.modules() if self.fresh else ():
                getattr(layer, "reset_parameters", lambda: None)()
            lesson.train(member, Standard(), self.epochs, rate=0.1 if self.fresh else 0.002, **FINE_TUNING)
        return State(net=others)

    def classify(self, pixels: Tensor, context: Context) -> Tensor:
        choices = context.integers(self.members, len(pixels))
        groups = [indices(choices == number) for number in range(self.members)]
        members = zip((context.model, *context.state.net), groups, strict=True)
        answers = [member(pixels[rows]).reshape(len(rows), -1) for member, rows in members if len(rows)]
        return torch.cat(answers)[torch.cat(groups).argsort()]


def thermometer_bits(pixels: Tensor, levels: int) -> Tensor:
    """N x C x levels x H x W. The gradient is that of the ramp whose floor is the bit."""
    ramps = pixels[:, :, None] * levels - torch.arange(levels, device=pixels.device).view(-1, 1, 1)
    if not ramps.requires_grad:
        return ramps.ge_(1)
    return with_gradient_of((ramps >= 1).float(), ramps.clamp(0, 1))


class _ReadingBits(nn.Module):
    """A model whose first convolution takes the bits. Its old weights read their mean, which is the value rounded
    down, and new ones that start at 0 read each bit. So any normalisation inside the network can stay."""

    def __init__(self, model: Model, levels: int) -> None:
        super().__init__()
        self.model, self.levels = copy_of(model), levels
        first = self._first()
        require(first is not None, "thermometer needs a network that begins with a convolution.")
        geometry = first.kernel_size, first.stride, first.padding, first.dilation
        self.extra = nn.Conv2d(first.in_channels * levels, first.out_channels, *geometry, bias=False)
        nn.init.zeros_(self.extra.weight)

    def _first(self) -> Any:
        return next((layer for layer in self.model.modules() if isinstance(layer, nn.Conv2d)), None)

    def forward(self, pixels: Tensor) -> Tensor:
        bits = thermometer_bits(pixels, self.levels)
        with rewriting({self._first(): lambda maps: maps + self.extra(bits.flatten(1, 2) - 0.5)}):
            return self.model(bits.mean(2))


@dataclass(frozen=True, kw_only=True)
class Thermometer(Retrained):
    """Turn each value v into `levels` bits, the kth being v >= k / levels, for a copy of the network to learn from.

    The copy's first convolution is widened to take them, and it is fine-tuned for `epochs`. Buckman et al. 2018.
    """

    levels: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        require(2 <= self.levels <= 256, f"thermometer: levels must lie between 2 and 256, not {self.levels}.")

    def network(self, layout: dict[str, Any], model: Model) -> nn.Module:
        return _ReadingBits(model, self.levels)

    def fit(self, lesson: Lesson) -> State:
        self.check(lesson)
        net = self.network({}, lesson.model).to(lesson.device).eval()
        try:
            net(lesson.pixels[:2])
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"thermometer: its first convolution must read the image itself ({first_line(error)})."
            ) from error
        return State(net=lesson.train(net, Standard(), self.epochs, rate=0.002, **FINE_TUNING))

    def classify(self, pixels: Tensor, context: Context) -> Tensor:
        return context.state.net(pixels).reshape(len(pixels), -1)


@dataclass(frozen=True, kw_only=True)
class ExtraClass(Retrained):
    """A copy of the model learns one more class, for attacked images, and answers in its place.

    The score is that class's logit less the best of the others. Grosse et al. 2017.
    """

    epochs: int = 4
    attack: str = "fgsm+pgd"

    def __post_init__(self) -> None:
        super().__post_init__()
        attacks_named(self.attack)

    def network(self, layout: dict[str, Any], model: Model) -> Model:
        wider = copy_of(model)
        resize_heads(wider.network, layout["heads"], layout["classes"] + 1)
        return wider

    def fit(self, lesson: Lesson) -> State:
        self.check(lesson)
        layout: dict[str, Any] = {"heads": find_heads(lesson.model, lesson.pixels[:2]), "classes": lesson.classes}
        net = self.network(layout, lesson.model)
        for name in layout["heads"]:
            heads = (one.network.get_submodule(name).parameters() for one in (net, lesson.model))
            for new, old in zip(*heads, strict=True):
                new.data[:-1], new.data[-1] = old.data, 0
        attacked = lesson.examples(self.attack, in_8_bits=True, most=len(lesson.raw)).attacked
        labels = torch.cat([lesson.labels, lesson.labels.new_full((len(attacked),), lesson.classes)])
        data = torch.cat([lesson.pixels, attacked]), labels
        return State(layout, lesson.train(net, Standard(), self.epochs, data, rate=0.02, **FINE_TUNING))

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        logits = self._logits(pixels, context)
        return logits[:, -1] - logits[:, :-1].amax(1)

    def classify(self, pixels: Tensor, context: Context) -> Tensor:
        return self._logits(pixels, context)[:, :-1]

    def _logits(self, pixels: Tensor, context: Context) -> Tensor:
        if "logits" not in context.memo:
            context.memo["logits"] = context.state.net(pixels).reshape(len(pixels), -1)
        return context.memo["logits"]
