"""A trained model, images and the training loop: all that it takes to make changed copies of the model."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stockade.backdoors.suspect import correct
from stockade.core.borrowing import copy_of, in_eval_mode
from stockade.core.classifier import Classifier
from stockade.core.errors import InputError
from stockade.core.features import Site, find_sites
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.core.progress import Deadline
from stockade.training.course import Course
from stockade.training.loop import fit
from stockade.training.recipe import Recipe
from stockade.training.roles import Objective
from stockade.training.speed import Speed, choose_speed

FINE_TUNING = Recipe(epochs=10, batch_size=64, rate=0.01, schedule="cosine")


@dataclass(frozen=True, kw_only=True, eq=False)
class Workshop:
    model: Model  # gives logits, and is never changed
    images: Images  # to learn from
    classes: int
    batch_size: int  # for passes without training
    probe: Tensor  # two images, or noise
    seed: int
    device: torch.device
    deadline: Deadline = field(default_factory=Deadline)
    notes: list[str] = field(default_factory=list)  # for the report

    activity: ClassVar = "Training"  # for the progress bar

    def copy(self) -> Model:
        return copy_of(self.model).requires_grad_()

    @functools.cached_property
    def sites(self) -> list[Site]:
        return [site for site in find_sites(self.model, self.probe) if site.name.startswith("network.")]

    @functools.cached_property
    def speed(self) -> Speed:
        return choose_speed(self.copy(), self.images[:64].pixels(self.device))

    def batches(self) -> Iterable[Tensor]:
        """All the images to learn from, never one alone."""
        parts = torch.arange(len(self.images)).tensor_split(max(len(self.images) // max(self.batch_size, 8), 1))
        return (self.images[part].pixels(self.device) for part in parts)

    def view(self, model: nn.Module) -> Classifier:
        return Classifier(in_eval_mode(model), self.batch_size)

    def accuracy(self, model: nn.Module, images: Images) -> float:
        return correct(self.view(model), images, self.device).float().mean().item()

    def train(self, model: nn.Module, objective: Objective, recipe: Recipe = FINE_TUNING, **changes: Any) -> Any:
        """`model`, trained in place. `changes` are to the course."""
        speed = replace(self.speed, bfloat16=self.speed.bfloat16 and not getattr(objective, "exact", False))
        usual: dict[str, Any] = {"images": self.images, "speed": speed, "seed": int(torch.randint(2**62, ()))}
        until = changes.pop("until", bool)
        course = Course(
            classes=self.classes,
            objective=objective,
            recipe=recipe,
            device=self.device,
            until=lambda: self.deadline.passed or until(),
            **usual | changes,
        )
        if (history := fit(model, course, self.activity)).remedy:
            raise InputError(f"{history.stopped} Give the method a lower rate=.")
        return model
