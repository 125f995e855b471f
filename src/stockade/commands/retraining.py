"""Training new models as a given one was trained, from the history in its card."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch

from stockade.commands.holding_out import held_out_count, split
from stockade.commands.inputs import ModelName
from stockade.commands.quick import QUICK_RECIPE, unread_images
from stockade.commands.training import train
from stockade.core import catalogue
from stockade.core.borrowing import afresh, copy_of
from stockade.core.errors import StockadeWarning, require
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.core.threats import threat_named
from stockade.privacy.guarantee import Private
from stockade.privacy.membership import Retrained

_RECIPE_KEYS = ("epochs", "batch_size", "rate", "weight_decay", "optimiser", "schedule", "augment")
_OBJECTIVES, _PARTS = "objective or encoder-objective or private-objective", "training-addon or model-edit"


def as_trained(model: Model, images: Images, digest: str | None = None) -> tuple[Images, Images, list[str], list[str]]:
    """Those of the images that `train` learned from, and those that it held out. Then notes and warnings.

    `digest` is that of the images, where it is known already.
    """
    history, others = model.card.history, images[:0]
    if "training_images" not in history:
        return images, others, [], []
    doubt = "train may have held some of these images out. Counted as members, they make the leak look smaller."
    if history.get("data") != (digest or images.digest()):
        return images, others, [], [doubt]
    rest, held_out = split(images, held_out_count(images), history["seed"])
    members, others = (rest, held_out) if held_out.digest() == history["held_out"] else (images, others)
    watched = len(members) - history["training_images"]
    if watched != history.get("validation_images", watched):  # copies were left out, which shifts the draw
        return members, others, [], [doubt]
    members = split(members, watched, history["seed"] + 1)[0]
    note = f"{len(images) - len(members):,} of the images are not counted as members, since train held them out."
    return members, others, [note] * (len(members) < len(images)), []


@dataclass(frozen=True, eq=False)
class Retrainer:
    model: Model
    start: ModelName | None
    classes: int
    device: torch.device
    notes: list[str]  # it adds to them

    def objective(self) -> Any:
        if "method" not in self.model.card.history:
            self.notes.append("The model's recipe is unknown, so new ones had a quick one. That weakens the test.")
        return _own(self.model.card.history.get("method", "standard"), _OBJECTIVES)

    def train(self, images: Images, objective: Any, seed: int) -> Retrained:
        history, card, private = self.model.card.history, self.model.card, isinstance(objective, Private)
        recipe = history.get("recipe", QUICK_RECIPE) or {}
        options = {key: recipe[key] for key in _RECIPE_KEYS if key in recipe}
        options |= {"epochs": max(round(options["epochs"]), 1)} if "epochs" in options else {}
        options |= {"mean": card.mean, "std": card.std, "seed": seed, "device": self.device}
        options |= {"addons": [_own(text, _PARTS) for text in history.get("addons", ())]}
        budget = history.get("threat")
        threat = threat_named(budget["norm"], repr(budget["eps"])) if budget else None
        names = card.class_names or tuple(map(str, range(self.classes)))  # so that no missing class is lost
        images = replace(images, indices=torch.arange(len(images)), class_names=names)
        with warnings.catch_warnings(action="ignore", category=StockadeWarning):
            unread = None if private else unread_images(images.shape)
            model = train(self._beginning(), images, threat, method=objective, test_data=unread, **options).model
        return Retrained(model, torch.isin(images.indices, as_trained(model, images)[0].indices))

    def _beginning(self) -> ModelName:
        card = self.model.card
        source, name = (card.architecture or {}).get("source"), (card.architecture or {}).get("name", "")
        if self.start is not None:
            return self.start
        require(
            not card.history.get("pretrained"), "The model was fine-tuned. Give the one that it began as, with --start."
        )
        if source == "stockade":
            return name
        if "pretrained" not in card.history:
            self.notes.append("New models began with random weights. If this one was fine-tuned, give --start.")
        return Model(afresh(copy_of(self.model.network).requires_grad_()), replace(card, history={}, heads=()))


def _own(text: object, roles: str) -> Any:
    """A folder never makes code run, so only a catalogue id is followed."""
    require(
        isinstance(text, str) and ".py:" not in text and text.partition(":")[0] in catalogue.ids(roles),
        f"The model was trained with {text!r}, which is not stockade's own. Use loss-membership.",
    )
    return catalogue.resolve(text, roles, object)
