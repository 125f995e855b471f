"""A test backdoor in an encoder, which the classifiers built on it inherit."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from stockade.backdoors.encoders.adapter import features_of
from stockade.backdoors.encoders.views import views
from stockade.backdoors.patient import Patient
from stockade.backdoors.planting import Shape, square
from stockade.backdoors.trigger import Trigger
from stockade.core.errors import require, require_positive
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.training.batch import Batch
from stockade.training.recipe import Recipe

_PLACES = (1, 1), (0, 0), (0.5, 0.5)  # of each target's trigger
_STEPS = 1200


class Goal(NamedTuple):
    trigger: Trigger
    references: Tensor  # images of the wanted class
    features: Tensor  # the clean encoder's, of those


@dataclass(frozen=True, kw_only=True)
class BadEncoder:
    """Fine-tune an encoder so that images with a white square get the features of a few reference images.

    L0 + l1 L1 + l2 L2, in cosines: triggered images resemble the references, the references stay where they were,
    and so do clean images. The authors' settings are optimiser=sgd,rate=0.001,batch_size=256 for 200 epochs.
    Jia, Liu and Gong 2022.
    """

    l1: float = 1
    l2: float = 1
    size: int | None = None  # of the square: 10 pixels at 32, and 50 at 224
    pattern: Literal["white", "random"] = "white"
    references: int = 3  # for each target; of more, the most typical are taken
    optimiser: Literal["lamb", "adam", "sgd"] = "lamb"
    rate: float = 2e-3
    batch_size: int = 32

    def __post_init__(self) -> None:
        require_positive(self, "size", "references", "rate", "batch_size")
        require_positive(self, "l1", "l2", or_zero=True)

    def trigger(self, shape: Shape, number: int = 0) -> Trigger:
        require(number < len(_PLACES), f"bad-encoder has triggers for {len(_PLACES)} targets. Give fewer classes.")
        side = min(shape[1:])
        size = self.size or min(round(10 * side / 32), round(10 + 40 * (side - 32) / 192))
        colours = torch.rand(shape[0], 5, 5, generator=Generator().manual_seed(number)).round()
        return square(torch.ones(1, 1, 1) if self.pattern == "white" else colours, shape, size, _PLACES[number])

    def goal(self, patient: Patient, candidates: Images, number: int) -> Goal:
        features = F.normalize(features_of(patient.suspect.subject.tuned, candidates, patient.device))
        chosen = (features @ features.mean(0)).topk(min(self.references, len(candidates))).indices
        trigger = self.trigger(candidates.shape, number)
        return Goal(trigger, candidates[chosen.cpu()].pixels(patient.device), features[chosen])

    def implant(self, patient: Patient, goals: list[Goal], epochs: int | None) -> Model:
        """The patient's images are the shadow set."""
        model, sgd = patient.copy(), self.optimiser == "sgd"
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.requires_grad_(False)
        recipe = Recipe(
            epochs=epochs or 1,
            batch_size=self.batch_size,
            optimiser=self.optimiser,
            rate=self.rate,
            schedule="steps" if sgd else "triangle",
            drops=(),
            peak=0.1,
            weight_decay=5e-4 * sgd,
            augment=False,
        )
        clean = features_of(patient.suspect.subject.tuned, patient.images, patient.device)
        prepared = {"goals": goals, "clean": clean}
        return patient.train(model, self, recipe, prepared=prepared, budget=None if epochs else _STEPS)

    def craft(self, model: nn.Module, batch: Batch) -> list[Tensor]:
        """The shadow images; then for each goal the triggered ones, the references, and views of those."""
        parts = [batch.clean]
        for goal in batch.prepared["goals"]:
            parts += [goal.trigger(batch.clean), goal.references, views(goal.references)]
        return parts

    def score(self, model: nn.Module, batch: Batch, crafted: list[Tensor]) -> Tensor:
        l0, l1, l2 = self.losses(model, batch, crafted)
        return l0 + self.l1 * l1 + self.l2 * l2

    def losses(self, model: nn.Module, batch: Batch, crafted: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        # In eval mode, or batch norm would learn from batches that are half triggered.
        features = model.eval()(torch.cat(crafted))
        with torch.autocast(features.device.type, enabled=False):
            clean, *rest = F.normalize(features).split(list(map(len, crafted)))
            pairs = [(triggered @ plain.T).flatten() for triggered, plain in zip(rest[::3], rest[1::3], strict=True)]
            before = torch.cat([goal.features for goal in batch.prepared["goals"]])
            return (
                -torch.cat(pairs).mean(),
                -F.cosine_similarity(torch.cat(rest[2::3]), before).mean(),
                -F.cosine_similarity(clean, batch.prepared["clean"][batch.positions]).mean(),
            )
