"""What a thief does to a copy to rid it of a mark."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from stockade.backdoors.workshop import FINE_TUNING
from stockade.core import catalogue
from stockade.core.borrowing import afresh, evaluating
from stockade.core.errors import InputError, require, require_positive
from stockade.core.heads import find_heads
from stockade.core.keys import Key
from stockade.core.model import Model
from stockade.extraction.copying import Loss, imitate
from stockade.ownership.roles import Attempt, Owner, Secret, Thief
from stockade.training.batch import Batch
from stockade.training.learner import Learner
from stockade.training.objectives.one_step import Standard
from stockade.training.recipe import Recipe
from stockade.training.roles import Addon

_MODES = ("ftll", "ftal", "rtll", "rtal")


class _Still(Standard):
    """In eval mode, or batch norm would go on learning its statistics."""

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        with evaluating(model):
            return super().score(model, batch, crafted)


@dataclass(frozen=True, kw_only=True)
class FineTune:
    """Train on the thief's images: the last layer (ftll) or all (ftal), or either with a new last layer (rtll, rtal).

    By default it tries all four modes at the rates 0.001, 0.01 and 0.05, since a tiny rate makes every mark look
    robust. Adi et al. 2018.
    """

    mode: Literal["ftll", "ftal", "rtll", "rtal"] | None = None
    rate: float | None = None
    epochs: int = 5

    def __post_init__(self) -> None:
        require_positive(self, "rate", "epochs")
        require(self.mode in (None, *_MODES), f"removal-fine-tune: mode is one of {', '.join(_MODES)}.")

    def remove(self, thief: Thief) -> Iterator[Attempt]:
        heads = find_heads(thief.model, thief.probe)
        for mode in [self.mode] if self.mode else _MODES:
            for rate in [self.rate] if self.rate else (0.001, 0.01, 0.05):
                model = thief.copy().requires_grad_(mode.endswith("al"))
                for head in map(model.network.get_submodule, heads):
                    (afresh(head) if mode.startswith("rt") else head).requires_grad_()
                objective = Standard() if mode.endswith("al") else _Still()
                try:
                    thief.train(model, objective, replace(FINE_TUNING, epochs=self.epochs, rate=rate))
                except InputError:
                    thief.notes.append(f"Fine-tuning by {mode} diverged at the rate {rate:g}.")
                else:
                    yield Attempt(f"{mode} at rate {rate:g}", model)


def _matrices(model: nn.Module) -> list[Tensor]:
    """The weights of convolutions, linear layers and attention."""
    kinds = nn.Conv2d | nn.Linear | nn.MultiheadAttention
    layers = [layer for layer in model.modules() if isinstance(layer, kinds)]
    weights = {weight for layer in layers for name, weight in layer.named_parameters() if "bias" not in name}
    found = [weight for weight in model.parameters() if weight in weights and weight.ndim > 1]
    require(found, "The model has no convolution or linear layer to change.")
    return list(found)


def survivors(weights: list[Tensor], share: float) -> list[Tensor]:
    """For each tensor, which of its values are not among the smallest `share` of them all."""
    sizes = torch.cat([weight.detach().abs().flatten() for weight in weights])
    kept = torch.ones_like(sizes, dtype=torch.bool)
    kept[sizes.argsort(stable=True)[: math.floor(share * len(sizes) + 1e-9)]] = False
    parts = kept.split([weight.numel() for weight in weights])
    return [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]


@dataclass(frozen=True, eq=False)
class _Masked(Addon):
    weights: list[Tensor]
    masks: list[Tensor]

    @torch.no_grad()
    def after_update(self, learner: Learner | None = None) -> None:
        for weight, mask in zip(self.weights, self.masks, strict=True):
            weight.mul_(mask)


@dataclass(frozen=True, kw_only=True)
class Prune:
    """Zero the smallest `share` of the weights, of the whole network or `per_layer`.

    Then fine-tune for `epochs` with the zeros held. `sweep` tries 0.2, 0.5, 0.7 and 0.9. Han et al. 2015.
    """

    share: float = 0.5
    sweep: bool = False
    per_layer: bool = False
    epochs: int = 0

    def __post_init__(self) -> None:
        require(0 <= self.share < 1, f"removal-prune: share is at least 0 and below 1, not {self.share}.")
        require_positive(self, "epochs", or_zero=True)

    @property
    def needs_data(self) -> bool:
        return self.epochs > 0

    def remove(self, thief: Thief) -> Iterator[Attempt]:
        for share in (0.2, 0.5, 0.7, 0.9) if self.sweep else (self.share,):
            weights = _matrices(model := thief.copy())
            groups = [[weight] for weight in weights] if self.per_layer else [weights]
            masked = _Masked(weights, [mask for group in groups for mask in survivors(group, share)])
            masked.after_update()
            if self.epochs:
                thief.train(model, Standard(), replace(FINE_TUNING, epochs=self.epochs), addons=(masked,))
            yield Attempt(f"{share:.0%} pruned", model)


def quantised(weight: Tensor, bits: int) -> Tensor:
    step = weight.abs().max() / (2 ** (bits - 1) - 1)
    return step * (weight / step).round() if step > 0 else weight


@dataclass(frozen=True, kw_only=True)
class Quantise:
    """Round each weight tensor to an even grid of `bits`, kept as floats.

    `sweep` tries 8, 5, 4 and 3 bits. Lukas et al. 2022.
    """

    bits: int = 5
    sweep: bool = False
    needs_data: ClassVar = False

    def __post_init__(self) -> None:
        require(2 <= self.bits <= 24, f"removal-quantise: bits lies between 2 and 24, not {self.bits}.")

    def remove(self, thief: Thief) -> Iterator[Attempt]:
        for bits in (8, 5, 4, 3) if self.sweep else (self.bits,):
            for weight in _matrices(model := thief.copy()):
                weight.data = quantised(weight.data, bits)
            yield Attempt(f"{bits} bits", model)


def from_scratch(epochs: int, rate: float = 0.003) -> Recipe:
    """Adam, since one rate of it suits networks with and without batch norm."""
    return Recipe(
        epochs=epochs, batch_size=64, optimiser="adam", rate=rate, schedule="triangle", peak=0.2, weight_decay=0
    )


def distilled(owner: Owner, answers: Tensor, loss: Loss, recipe: Recipe, temperature: float = 1) -> Model:
    """A network like the owner's, with new weights, that has learned these answers to the owner's images."""
    student, seed = afresh(owner.copy()), int(torch.randint(2**62, ()))
    imitate(student, owner.images, answers, loss, recipe, owner.device, seed, temperature, owner.speed)
    return student


@dataclass(frozen=True, kw_only=True)
class Distil:
    """Train a new network on the model's answers to the thief's images. Most marks do not survive it.

    The loss is T^2 * KL at `temperature` T, or with `hard` the cross-entropy of the labels. The answers are those
    behind any guards. Hinton, Vinyals and Dean 2015.
    """

    temperature: float = 3.0
    hard: bool = False
    epochs: int = 20
    rate: float = 0.003
    augment: bool | None = None

    def __post_init__(self) -> None:
        require_positive(self, "temperature", "epochs", "rate")

    def remove(self, thief: Thief) -> Iterator[Attempt]:
        answers = thief.ask.about(thief.images)
        recipe = replace(from_scratch(self.epochs, self.rate), augment=self.augment)
        yield Attempt("distilled", distilled(thief, answers, "hard" if self.hard else "soft", recipe, self.temperature))


@dataclass(frozen=True, kw_only=True)
class Overwrite:
    """Embed a second mark by the same method with a new key, and then dispute who marked first.

    A mark of bits is also tried with four times as many, if the layer has room. Uchida et al. 2017.
    """

    def remove(self, thief: Thief) -> Iterator[Attempt]:
        name = catalogue.id_of(thief.method)
        require(
            name not in catalogue.ids("fingerprint") and name != "dawn",
            f"{name} puts nothing into the weights, so there is nothing to overwrite. Try removal-fine-tune.",
        )
        methods: dict[str, Any] = {"overwritten": thief.method}
        if hasattr(thief.method, "place"):
            layer, _, bits = thief.method.place(thief)
            same = {"layer": layer.removeprefix("network.")} if hasattr(thief.method, "layer") else {}
            with suppress(InputError):
                (longer := replace(thief.method, bits=4 * bits, **same)).place(thief)
                methods[f"overwritten with {4 * bits} bits"] = longer
        for label, method in methods.items():
            made = method.make(thief, key := Key.fresh())
            yield Attempt(label, made.model, Secret.of(method, key, thief, made))
