"""Putting a test backdoor into a model that is trained already."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from stockade.attacks.losses import cross_entropies
from stockade.backdoors.patient import Patient
from stockade.backdoors.planting import Poisoned
from stockade.backdoors.trigger import Aim
from stockade.core.model import Model
from stockade.training.batch import Batch, divergence
from stockade.training.recipe import Recipe

_BATCH, _STEPS = 16, 300
_RATES = 4e-4, 1.5e-3, 4e-3


@dataclass(frozen=True, eq=False)
class _Implant:
    """Poisoned images teach their label. The rest teach the model's own answers, so that a few keep its accuracy."""

    data: Poisoned
    aim: (
        Aim | None
    )  # with one, up to a quarter of each batch gets the trigger too, or few images would be learned by heart
    answers: Tensor
    roles: Tensor  # whether each image is poisoned

    def craft(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        pixels, labels, poisoned = batch.clean.clone(), batch.labels.clone(), self.roles[batch.positions]
        if self.aim and len(rows := (self.aim.victims(labels) & ~poisoned).nonzero()[: len(batch) // 4, 0]):
            pixels[rows], poisoned[rows] = self.data.trigger(pixels[rows]), True
            labels[rows] = self.aim.goals(labels[rows], self.answers.shape[1])
        return pixels, labels, poisoned

    def score(self, model: nn.Module, batch: Batch, crafted: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        pixels, labels, poisoned = crafted
        logits = model.eval()(pixels)
        taught = cross_entropies(logits, labels)
        return taught.where(poisoned, 3 * divergence(self.answers[batch.positions], logits)).mean()


def implant(patient: Patient, data: Poisoned, aim: Aim | None, epochs: int | None, augment: bool) -> Model:
    """Trained weights come in any scale, so the rate rises until the model has learned the poisoned images."""
    answers = torch.cat([patient.suspect.fast(pixels) for pixels in patient.batches()])
    roles = torch.zeros(len(answers), dtype=torch.bool).index_fill_(0, data.poisoned, True).to(patient.device)
    epochs = epochs or math.ceil(_STEPS * _BATCH / len(answers))
    recipe = Recipe(
        epochs=epochs,
        batch_size=_BATCH,
        optimiser="adam",
        schedule="triangle",
        peak=0.2,
        weight_decay=0,
        augment=augment,
    )
    model = patient.copy()
    for rate in _RATES:
        patient.train(model, _Implant(data, aim, answers, roles), replace(recipe, rate=rate))
        if patient.accuracy(model, data.images[data.poisoned[:500]]) >= 0.97:
            break
    return model
