"""`train`."""

import time
import warnings
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from stockade import zoo
from stockade.commands.auditing import audit
from stockade.commands.examination import NEAR_CHANCE
from stockade.commands.inputs import (
    ModelName,
    Naming,
    check_options,
    check_seed,
    check_threat,
    describe,
    input_settings,
    open_labelled,
    open_model,
)
from stockade.core import catalogue
from stockade.core.borrowing import choose_device, copy_of, isolated
from stockade.core.classifier import Classifier
from stockade.core.errors import StockadeWarning, require
from stockade.core.images import Images
from stockade.core.model import Framing, Model
from stockade.core.outputs import Readout
from stockade.core.threats import Linf, Threat
from stockade.files.folder import save_model
from stockade.files.models import Task
from stockade.reports.robustness import percent
from stockade.reports.training import TrainReport
from stockade.training.loop import fit
from stockade.training.objectives import Objective
from stockade.training.recipe import Recipe

_AUDITED = 1000  # held-out images in the closing audit, at most


def train(
    model: ModelName | None,
    data: object,
    threat: Threat | None = None,
    *,
    method: str | Objective | None = None,
    test_data: object = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    rate: float | None = None,
    augment: bool | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    force: bool = False,
    **naming: Unpack[Naming],
) -> TrainReport:
    """Train a model, then audit it on held-out images. The result is `report.model`; the given model is not changed.

    Args:
        model: A built-in architecture (None means "small-cnn"), or any model with the data's classes, to train on.
        method: "standard" or "fast-at". The default is "fast-at" if there is a threat.
        test_data: Held-out images. Without them a seeded tenth of `data` is held out, up to 1,000 images.
        epochs, batch_size, rate, augment: These override the method's own recipe.
    """
    started = time.perf_counter()
    objective = catalogue.resolve(method or ("standard" if threat is None else "fast-at"), "objective", Objective)
    norms = getattr(objective, "norms", ())
    if norms or threat is not None:
        threat = check_threat(threat, norms or ("linf", "l2", "l1"), catalogue.id_of(objective))
    changes: dict[str, Any] = {"epochs": epochs, "batch_size": batch_size, "rate": rate, "augment": augment}
    changes = {name: np.asarray(value).item() for name, value in changes.items() if value is not None}
    recipe = replace(getattr(objective, "recipe", Recipe()), **changes)
    check_options(naming, Naming)
    TrainReport.check_destination(out, force)
    model, seed, device = "small-cnn" if model is None else model, check_seed(seed), choose_device(device)

    with isolated(seed, device):
        trainee, images = _open(model, data, naming, seed, device)
        settings = input_settings(model, trainee, data, images, naming)
        notes = [*trainee.card.notes, *images.notes]
        if test_data is None:
            images, held_out = _split(images, seed)
        else:
            held_out = open_labelled(test_data, {"limit": _AUDITED}, seed, trainee.card, trainee)
        if rate is None and _knows_the_task(trainee, images, device):
            recipe = replace(recipe, rate=recipe.rate / 10)
            notes.append(f"The model is trained already, so the rate was lowered to {recipe.rate:g}.")
        # The threat goes to the loop only if it is trained against: an ordinary model has no robustness to lose.
        history = fit(trainee, images, objective, threat if norms else None, recipe, seed=seed, device=device)

    how: dict[str, Any] = {
        "method": catalogue.spell(objective),
        "threat": threat and {"norm": threat.norm, "eps": threat.eps},
    }
    how |= {"recipe": asdict(recipe), "seed": seed}
    trainee.card = replace(trainee.card, history=how, notes=())
    with warnings.catch_warnings(action="ignore", category=StockadeWarning):
        closing = audit(trainee, held_out, threat or Linf(0), seed=seed, device=device)
    doubts = [warning for warning in closing.warnings if not warning.startswith(NEAR_CHANCE)]
    if doubts != closing.warnings:
        doubts.append("The model learned next to nothing. Lower --rate or --eps, or raise --epochs.")
    if history.stopped:
        kept = f"weights of epoch {len(history.epochs)}" if history.epochs else "starting weights"
        doubts.append(f"{history.stopped} The {kept} were kept. A lower --rate may help.")
    accuracy = f"The model gets {percent(closing.clean_accuracy)} of {closing.images:,} held-out images right."
    report = TrainReport(
        command="train",
        finding=accuracy if threat is None else closing.finding,
        warnings=doubts,
        notes=notes,
        seconds=time.perf_counter() - started,
        settings=settings | how | {"test_data": describe(test_data), "device": str(device)},
        images_per_second=history.images_per_second,
        epochs=history.epochs,
        stopped=history.stopped,
        audit=closing,
        model=trainee.cpu(),
        save_model=save_model,
    )
    if out is not None:
        report.save(out, force=force)
    for warning in doubts:
        warnings.warn(warning, StockadeWarning, stacklevel=2)
    return report


def _open(name: ModelName, data: object, naming: Naming, seed: int, device: torch.device) -> tuple[Model, Images]:
    """A model of our own to train, whose card describes the data, and that data."""
    if isinstance(name, str) and zoo.knows(name) and naming.get("weights") is None:
        images = open_labelled(data, naming, seed, None)
        assert images.labels is not None
        classes = len(images.class_names or range(int(images.labels.max()) + 1))
        require(classes >= 2, "The data has only one class, and a classifier needs at least two.")
        require(classes <= 100_000, f"The labels go up to {classes - 1}. Number the classes from 0, without gaps.")
        model = open_model(name, naming, Task(images.shape, classes)).to(device)
    else:
        model = copy_of(open_model(name, naming)).to(device).float().eval()
        if not any(weight.requires_grad for weight in model.parameters()):
            model.requires_grad_()
        images = open_labelled(data, naming, seed, model.card, model)
        with torch.no_grad():
            readout = Readout.detect(model, images[:8].pixels(device))
        require(
            readout.kind in ("logits", "log-softmax") and readout.outputs > 1,
            "Training needs one logit for each class. Remove the model's last softmax or sigmoid, or widen its head.",
        )
    framing = replace(model.card.framing or Framing(size=(0, 0)), size=(images.shape[1], images.shape[2]))
    model.card = replace(model.card, channels=images.shape[0], framing=framing, class_names=images.class_names)
    return model, images


@torch.no_grad()
def _knows_the_task(model: Model, images: Images, device: torch.device) -> bool:
    """Whether it does clearly better, on a sample, than always naming the commonest class."""
    sample = images[:: max(1, len(images) // 64)]
    assert sample.labels is not None
    answers = Classifier(model.eval(), batch_size=8)(sample.pixels(device)).argmax(1).cpu()
    guessing = sample.labels.bincount().max() / len(sample)
    return bool((answers == sample.labels).float().mean() > guessing + (1 - guessing) / 4)


def _split(images: Images, seed: int) -> tuple[Images, Images]:
    require(len(images) >= 3, "Training needs at least 3 images, one of them to hold out.")
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed % 2**63))
    count = min(max(len(images) // 10, 1), _AUDITED)
    return images[order[count:].sort().values], images[order[:count].sort().values]
