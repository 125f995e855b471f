"""Detectors that ask whether the model answers alike for changed copies of an image.

Each offers those answers as `copies`, N x copies x classes, so that the audit can make them all agree.
"""

import itertools
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.core.errors import require, require_positive
from stockade.core.guarded import Context, State
from stockade.core.model import Model
from stockade.guards.denoisers import MagnetReformer
from stockade.guards.filters import BitDepth, MedianSmoothing, NonLocalMeans
from stockade.guards.heads import Binary, highest_rank, labelled
from stockade.guards.lesson import MIXED, Lesson, attacks_named
from stockade.guards.networks import Autoencoder, perceptron
from stockade.training.batch import divergence


def answers_to(copies: list[Tensor], context: Context) -> Tensor:
    return torch.stack([context.model(copy) for copy in copies], 1)


def changes(pixels: Tensor, copies: Tensor, context: Context) -> Tensor:
    """For each copy, the L1 distance of its probabilities from the image's."""
    return (copies.softmax(2) - context.model(pixels).softmax(1)[:, None]).abs().sum(2)


@dataclass(frozen=True, kw_only=True)
class FeatureSqueezing:
    """The most that the probabilities change, in L1, under bit-depth, median-smoothing or non-local-means.

    Grey images get the first two only. Xu, Evans and Qi 2018.
    """

    bits: int | None = None
    size: int = 2

    def __post_init__(self) -> None:
        self._squeezers(3)

    def _squeezers(self, channels: int) -> list[Any]:
        return [BitDepth(bits=self.bits), MedianSmoothing(size=self.size), *[NonLocalMeans()] * (channels > 1)]

    def copies(self, pixels: Tensor, context: Context) -> Tensor:
        return answers_to([one.purify(pixels, context) for one in self._squeezers(pixels.shape[1])], context)

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        return changes(pixels, self.copies(pixels, context), context).amax(1)


@dataclass(frozen=True, kw_only=True)
class DropoutUncertainty:
    """The summed variance of the probabilities over `draws` passes with dropout on.

    A model without dropout gets some, at `rate`, before its last linear layer. The paper's full detector is this
    with kde. Feinman et al. 2017.
    """

    draws: int = 50
    rate: float = 0.2

    def __post_init__(self) -> None:
        require(2 <= self.draws <= 1000, f"dropout-uncertainty: draws must lie between 2 and 1,000, not {self.draws}.")
        require(0 <= self.rate < 1, f"dropout-uncertainty: rate must be at least 0 and below 1, not {self.rate}.")

    def fit(self, lesson: Lesson) -> State:
        layers = {site.name: site.layer for site in lesson.sites}
        own = {
            name: layer.p for name, layer in layers.items() if isinstance(layer, nn.Dropout | nn.Dropout2d) and layer.p
        }
        if own:
            return State({"rates": own, "last": False})
        head, probe = lesson.head(), lesson.pixels[:8]
        lesson.notes.append(f"The model has no dropout layer, so one of {self.rate:g} was put before {head}.")
        with torch.no_grad():
            bare = lesson.front.bare(probe)
            answers, logits = layers[head](bare.read(probe, head=head)[0]), bare(probe)
        last = answers.shape == logits.shape and torch.allclose(answers, logits, atol=1e-3)
        return State({"rates": {head: self.rate}, "last": last})

    def copies(self, pixels: Tensor, context: Context) -> Tensor:
        bare, rates = context.model, context.state.layout["rates"]
        find = bare.module.get_submodule("network").get_submodule

        def dropped(rate: float, layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            whole = isinstance(layer, nn.Dropout2d)  # it drops channels
            kept = context.uniform(*inputs[0].shape[: 2 if whole else None], *[1, 1] * whole) >= rate
            return inputs[0] * kept / (1 - rate)

        if context.state.layout["last"]:  # only the last layer need run again
            ((name, rate),) = rates.items()
            hidden = bare.read(pixels, head=name)[0][:, None].expand(-1, self.draws, -1)
            return find(name)(dropped(rate, find(name), (hidden,))).float()
        with ExitStack() as hooks:
            for name, rate in rates.items():
                hooks.enter_context(find(name).register_forward_pre_hook(partial(dropped, rate)))
            return torch.stack([bare.forward(pixels) for _ in range(4 if context.searching else self.draws)], 1)

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        return self.copies(pixels, context).softmax(2).var(1, correction=0).sum(1)


@dataclass(frozen=True, kw_only=True)
class TransformInconsistency:
    """A small network reads the logits of 45 copies: 9 shifts by `shift` pixels, each at 5 angles up to twice `angle`.

    With `jitter`, each angle moves at random by up to that many degrees. Tian, Yang and Cai 2018.
    """

    shift: int = 2
    angle: float = 10.0
    jitter: float = 0.0
    attack: str = MIXED
    slow: ClassVar = True

    def __post_init__(self) -> None:
        require_positive(self, "shift", "angle", "jitter", or_zero=True)
        attacks_named(self.attack)

    def network(self, layout: dict[str, Any], model: Model) -> nn.Module:
        return perceptron(45 * layout["classes"])

    def fit(self, lesson: Lesson) -> State:
        examples, layout = lesson.examples(self.attack, most=600), {"classes": lesson.classes}
        clean, attacked = (lesson.measure(self.copies, State(), part) for part in (examples.clean, examples.attacked))
        data = labelled([clean.flatten(1)], attacked.flatten(1))
        return State(layout, lesson.train(self.network(layout, lesson.model), Binary(), 20, data, weight_decay=1e-3))

    def moved(self, pixels: Tensor, right: int, down: int, degrees: Tensor) -> Tensor:
        (height, width), turn = pixels.shape[2:], degrees.deg2rad()
        rows = (
            (turn.cos(), turn.sin() * height / width, torch.full_like(turn, -2 * right / width)),
            (-turn.sin() * width / height, turn.cos(), torch.full_like(turn, -2 * down / height)),
        )
        matrices = torch.stack([torch.stack(row, 1) for row in rows], 1)
        grid = F.affine_grid(matrices, list(pixels.shape), align_corners=False)
        return F.grid_sample(pixels, grid, align_corners=False)

    def copies(self, pixels: Tensor, context: Context) -> Tensor:
        answers, shifts = list[Tensor](), (-self.shift, 0, self.shift)
        followed = int(torch.randint(9, ())) if context.searching else None
        for right, down, turns in itertools.product(shifts, shifts, range(-2, 3)):
            degrees = pixels.new_full((len(pixels),), turns * self.angle)
            if self.jitter:
                degrees += self.jitter * (2 * context.uniform(len(pixels)) - 1)
            # For a search, a ninth of the copies stand in for all on the backward pass.
            skipped = context.searching and len(answers) % 9 != followed
            with torch.set_grad_enabled(torch.is_grad_enabled() and not skipped):
                answers.append(context.model(self.moved(pixels, right, down, degrees)))
        return torch.stack(answers, 1)

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        return context.state.net(self.copies(pixels, context))[:, 0]


@dataclass(frozen=True, kw_only=True)
class _Restyler(MagnetReformer):
    def network(self, layout: dict[str, Any], model: Model) -> nn.Module:
        return Autoencoder(layout["shape"][0], (32, 32), stride=2)


@dataclass(frozen=True, kw_only=True)
class StyleInconsistency:
    """The mean change in the probabilities over `draws` copies whose style moved by `share` towards a clean image's.

    The style is the mean and spread of each channel of a small autoencoder, which stands in for the paper's
    StyleGAN2. Wang et al. 2022.
    """

    draws: int = 8
    share: float = 0.3
    epochs: int | None = None

    def __post_init__(self) -> None:
        require_positive(self, "draws", "epochs")
        require(0 <= self.share <= 1, f"style-inconsistency: share must lie between 0 and 1, not {self.share}.")

    def network(self, layout: dict[str, Any], model: Model) -> nn.Module:
        return _Restyler().network(layout, model)

    def fit(self, lesson: Lesson) -> State:
        state: Any = _Restyler(epochs=self.epochs).fit(lesson)
        return state.add(styles=lesson.each(lambda part: self.style(state.net.encode(part)), lesson.pixels[:256]))

    def style(self, code: Tensor) -> Tensor:
        """N x 2 x C x 1 x 1."""
        variance, mean = torch.var_mean(code, (2, 3), keepdim=True, correction=0)
        return torch.stack([mean, variance.clamp_min(1e-10).sqrt()], 1)

    def restyled(self, code: Tensor, donors: Tensor) -> Tensor:
        own = self.style(code)
        mean, spread = own.lerp(donors, self.share).unbind(1)
        return spread * (code - own[:, 0]) / own[:, 1] + mean

    def copies(self, pixels: Tensor, context: Context) -> Tensor:
        net, styles = context.state.net, context.state.styles
        code, donors = (
            net.encode(pixels),
            context.integers(len(styles), 2 if context.searching else self.draws, len(pixels)),
        )
        return answers_to([net.decode(self.restyled(code, styles[row]), pixels.shape[2:]) for row in donors], context)

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        return changes(pixels, self.copies(pixels, context), context).mean(1)


@dataclass(frozen=True, kw_only=True)
class Magnet(MagnetReformer):
    """Reject what an autoencoder rebuilds badly, or what the model then sees otherwise; pass the rest through it.

    The score is the highest rank among clean images of the L1 and L2 errors, and of the Jensen-Shannon divergence of
    the two answers at temperatures 10 and 40. Meng and Chen 2017.
    """

    def fit(self, lesson: Lesson) -> State:
        state = super().fit(lesson)
        return state.add(
            clean=lesson.measure(self.statistics, state, lesson.pixels[:2000]).T.sort().values.contiguous()
        )

    def copies(self, pixels: Tensor, context: Context) -> Tensor:
        return answers_to([self.purify(pixels, context)], context)

    def statistics(self, pixels: Tensor, context: Context) -> Tensor:
        rebuilt = self.purify(pixels, context)
        errors, logits = (pixels - rebuilt).abs().flatten(1), (context.model(pixels), context.model(rebuilt))
        divergences = (jensen_shannon(*(one / temperature for one in logits)) for temperature in (10, 40))
        return torch.stack([errors.mean(1), errors.square().mean(1), *divergences], 1)

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        return highest_rank(self.statistics(pixels, context), context.state.clean)


def jensen_shannon(first: Tensor, second: Tensor) -> Tensor:
    """Of two rows of logits."""
    first, second = first.double().log_softmax(1), second.double().log_softmax(1)
    middle = torch.logaddexp(first, second)
    return ((divergence(first, middle) + divergence(second, middle)) / 2).float()
