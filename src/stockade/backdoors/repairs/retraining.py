"""Repairs that train all the weights on the trusted images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.backdoors.patient import Patient
from stockade.backdoors.workshop import FINE_TUNING
from stockade.core.borrowing import copy_of, same_draws
from stockade.core.errors import require, require_positive
from stockade.core.features import capturing, convolutional, stage_ends
from stockade.core.model import Model
from stockade.training.batch import Batch
from stockade.training.learner import Learner
from stockade.training.objectives.one_step import Standard
from stockade.training.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class FineTuning(Standard):
    """Ordinary training on the trusted images. It often leaves the backdoor. Liu, Xie and Srivastava 2017."""

    epochs: int = 10
    rate: float = 0.01
    augment: bool | None = None  # shifts and mirroring; by default for colour images

    def __post_init__(self) -> None:
        require_positive(self, "epochs", or_zero=True)
        require_positive(self, "rate")

    @property
    def schedule(self) -> Recipe:
        return replace(FINE_TUNING, epochs=self.epochs, rate=self.rate, augment=self.augment)

    def tuned(self, patient: Patient, model: Model, **changes: Any) -> Model:
        return patient.train(model, self, self.schedule, **changes) if self.epochs else model

    def repair(self, patient: Patient) -> Model:
        return self.tuned(patient, patient.copy())


@dataclass(frozen=True, kw_only=True)
class TriggerUnlearning(FineTuning):
    """Fine-tuning with the scan's triggers on a share of the images, which keep their true labels. Wang et al. 2019."""

    epochs: int = 5
    share: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.share <= 1, f"trigger-unlearning: share lies between 0 and 1, not {self.share}.")

    def repair(self, patient: Patient) -> Model:
        found = patient.scan()
        require(
            found.verdict == "backdoored" and found.triggers,
            f"trigger-unlearning needs a trigger, and the scan's verdict is {found.verdict}. Leave out --method.",
        )
        return self.unlearn(patient, [one.trigger for one in found.triggers if one.aim == found.lead])

    def unlearn(self, patient: Patient, triggers: Sequence[Callable[[Tensor], Tensor]]) -> Model:
        return self.tuned(patient, patient.copy(), prepared={"triggers": triggers})

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        pixels, triggers, count = batch.clean.clone(), batch.prepared["triggers"], round(self.share * len(batch))
        for number, trigger in enumerate(triggers[:count]):  # the batch is in random order
            pixels[number : count : len(triggers)] = trigger(pixels[number : count : len(triggers)])
        return pixels


def sharpest_moves(weights: Sequence[Tensor], gradients: Sequence[Tensor], rho: float) -> list[Tensor]:
    scaled = [weight.detach() * gradient for weight, gradient in zip(weights, gradients, strict=True)]
    norm = torch.stack([part.norm() for part in scaled]).norm()
    return [weight.detach() * part * (rho / (norm + 1e-12)) for weight, part in zip(weights, scaled, strict=True)]


@dataclass(frozen=True, kw_only=True)
class FtSam(FineTuning):
    """Fine-tuning that takes each gradient at the worst nearby weights, where large weights may move furthest.

    The move is rho w^2 g / |w g|. Zhu, Wei, Shen, Fan and Wu 2023.
    """

    rho: float = 2.0
    smoothing: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "rho", or_zero=True)
        require(0 <= self.smoothing < 1, f"ft-sam: smoothing lies between 0 and 1, not {self.smoothing}.")

    def step(self, learner: Learner, batch: Batch) -> Tensor:
        batch, weights = replace(batch, smoothing=self.smoothing), learner.weights
        with same_draws(learner.course.device):
            gradients = torch.autograd.grad(learner.score(batch, batch.clean), weights, materialize_grads=True)
        # Batch statistics come from the first pass alone.
        moving = [*weights, *learner.model.buffers()]
        saved = [part.detach().clone() for part in moving]
        for weight, move in zip(weights, sharpest_moves(weights, gradients, self.rho), strict=True):
            weight.data.add_(move)
        loss = learner.backward(learner.score(batch, batch.clean))
        for part, before in zip(moving, saved, strict=True):
            part.data.copy_(before)
        learner.update()
        return loss


def attention(features: Tensor) -> Tensor:
    """Of a map (N x C x H x W) or of tokens (N x T x C): the energy at each place, scaled to length 1."""
    energy = features.float().square().sum(1 if features.ndim == 4 else 2).flatten(1)
    return energy / (energy.norm(dim=1, keepdim=True) + 1e-6)


def attended_layers(patient: Patient) -> list[str]:
    """The ends of the last three stages, or a transformer's last three blocks."""
    maps = [site for site in convolutional(patient.model, patient.sites) if site.shape[1:] != (1, 1)]
    # A stage ends before its pooling layer.
    stages = stage_ends([site for site in maps if site.takes[-2:] == site.shape[-2:]]) or stage_ends(maps)
    tokens = list({site.tensor: site for site in patient.sites if site.on_trunk and len(site.shape) == 2}.values())
    return [site.name for site in (tokens[-3:] if len(tokens) > len(stages) else stages[-3:])]


@dataclass(frozen=True, kw_only=True)
class Nad(FineTuning):
    """The original model learns to look where a fine-tuned copy looks, at the end of each stage.

    `beta` weighs the mean squared difference in attention; the first stage gets half. Li et al. 2021.
    """

    epochs: int = 20
    rate: float = 0.1  # a tenth of it after the first tenth of the run
    beta: float = 1000
    teacher_epochs: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "beta", "teacher_epochs", or_zero=True)

    @property
    def schedule(self) -> Recipe:
        return replace(super().schedule, schedule="steps", drops=(0.1,), weight_decay=1e-4)

    def repair(self, patient: Patient) -> Model:
        layers = attended_layers(patient)
        require(layers, "nad needs feature maps or patch tokens, and this model has none. Use another repair.")
        patient.notes.append(f"It matches the layers {', '.join(name.removeprefix('network.') for name in layers)}.")
        teacher = FineTuning(epochs=self.teacher_epochs, augment=self.augment).repair(patient).eval()
        patient.speed.lay_out(teacher)
        return self.tuned(patient, patient.copy(), prepared={"teacher": teacher, "layers": layers})

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        teacher, layers = batch.prepared["teacher"], batch.prepared["layers"]
        with torch.no_grad(), capturing(list(map(teacher.get_submodule, layers))) as wanted:
            teacher(crafted)
        with capturing(list(map(model.get_submodule, layers))) as found:
            loss = super().score(model, batch, crafted)
        for depth, (mine, theirs) in enumerate(zip(found, wanted, strict=True)):
            loss = loss + self.beta / (1 if depth else 2) * F.mse_loss(attention(mine), attention(theirs))
        return loss


class Curve(nn.Module):
    """A path between two sets of weights. Only its bend learns, and each pass takes a random point of it."""

    def __init__(self, first: nn.Module, last: nn.Module, chain: bool) -> None:
        super().__init__()
        self.body, self.chain = copy_of(first).requires_grad_(False), chain
        self.ends = {name: (end, last.get_parameter(name).detach()) for name, end in self.body.named_parameters()}
        self.bend = nn.ParameterList((start + stop) / 2 for start, stop in self.ends.values())

    def at(self, place: float) -> dict[str, Tensor]:
        shares = (1 - place) ** 2, 2 * place * (1 - place), place**2
        if self.chain:
            shares = max(1 - 2 * place, 0), 1 - abs(1 - 2 * place), max(2 * place - 1, 0)
        return {
            name: shares[1] * bend + shares[0] * start + shares[2] * stop
            for (name, (start, stop)), bend in zip(self.ends.items(), self.bend, strict=True)
        }

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.func.functional_call(self.body, self.at(torch.rand(()).item()), pixels)


@dataclass(frozen=True, kw_only=True)
class Mcr(FineTuning):
    """Trains a curve from the model to a fine-tuned copy, and takes a point far from both ends. Zhao et al. 2020."""

    curve: Literal["bezier", "chain"] = "bezier"
    place: float | None = None  # by default the furthest along that costs at most `cost` of accuracy
    cost: float = 0.03

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= (self.place or 0) <= 1, f"mcr: place lies between 0 and 1, not {self.place}.")

    def repair(self, patient: Patient) -> Model:
        curve = Curve(patient.model, super().repair(patient), self.curve == "chain")
        curve = self.tuned(patient, curve)  # type: ignore[arg-type,assignment]

        @torch.no_grad()
        def model_at(place: float) -> Model:
            model = patient.copy()
            for name, weight in curve.at(place).items():
                model.get_parameter(name).copy_(weight)
            torch.optim.swa_utils.update_bn(patient.batches(), model)
            return model

        if self.place is not None:
            return model_at(self.place)
        return patient.boldest("place on the curve", (0.5, 0.4, 0.3, 0.2, 0.1), model_at, self.cost)
