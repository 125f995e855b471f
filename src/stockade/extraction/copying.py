"""Training a network on another's answers."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.core.errors import InputError, require
from stockade.core.images import Images
from stockade.core.threats import TINY
from stockade.training.batch import Batch
from stockade.training.course import Course
from stockade.training.loop import fit
from stockade.training.recipe import Recipe
from stockade.training.speed import Speed, choose_speed

Loss = Literal["mse", "soft", "hard"]


def imitation_loss(logits: Tensor, answers: Tensor, loss: Loss, temperature: float = 1) -> Tensor:
    """`soft` is T^2 * KL(answers || student), both softened by T. It has the gradient of the cross-entropy."""
    if loss == "hard":
        return F.cross_entropy(logits, answers.argmax(1))
    if loss == "mse":
        return (logits.softmax(1) - answers).square().sum(1).mean()
    softened = (answers.clamp_min(TINY).log() / temperature).masked_fill(answers == 0, -torch.inf).softmax(1)
    return temperature**2 * F.kl_div((logits / temperature).log_softmax(1), softened, reduction="batchmean")


@dataclass(frozen=True, eq=False)
class _Imitation:
    answers: Tensor
    loss: Loss
    temperature: float

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        return batch.clean

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        return imitation_loss(model(crafted).float(), self.answers[batch.positions], self.loss, self.temperature)


def imitate(
    student: nn.Module,
    images: Images,
    answers: Tensor,
    loss: Loss,
    recipe: Recipe,
    device: torch.device,
    seed: int,
    temperature: float = 1,
    speed: Speed | None = None,
) -> nn.Module:
    """`student`, which gives logits, trained in place. An answer of all zeros was refused, and is left out."""
    answered = answers.sum(1) > 0
    require(answered.sum() >= 2, "The model answered fewer than 2 of the queries, which is too few to learn from.")
    images, answers = images[answered], answers[answered]
    course = Course(
        images=replace(images, labels=answers.argmax(1)),
        classes=answers.shape[1],
        objective=_Imitation(answers.to(device), loss, temperature),
        recipe=recipe,
        device=device,
        seed=seed,
        speed=speed or choose_speed(student, images[:64].pixels(device)),
    )
    if (history := fit(student, course, "Training the copy")).remedy:
        raise InputError(f"{history.stopped} Give the method a lower rate=.")
    return student
