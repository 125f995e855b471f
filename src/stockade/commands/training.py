"""`train`."""

import copy
import time
import warnings
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

import torch

from stockade import zoo
from stockade.commands.auditing import audit
from stockade.commands.inputs import (
    ModelName,
    Naming,
    check_options,
    check_threat,
    describe,
    input_settings,
    open_labelled,
    open_model,
)
from stockade.core import catalogue
from stockade.core.borrowing import choose_device, isolated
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
    recipe = getattr(objective, "recipe", Recipe())
    recipe = replace(recipe, **{name: value for name, value in changes.items() if value is not None})
    check_options(naming, Naming)
    TrainReport.check_destination(out, force)
    model, device = "small-cnn" if model is None else model, choose_device(device)

    with isolated(seed, device):
        trainee, images = _open(model, data, naming, seed, device)
        settings = input_settings(model, trainee, data, images, naming)
        notes = [*trainee.card.notes, *images.notes]
        if test_data is None:
            images, held_out = _split(images, seed)
        else:
            held_out = open_labelled(test_data, {"limit": _AUDITED}, seed, trainee.card, trainee)
        # The threat goes to the loop only if it is trained against: an ordinary model has no robustness to lose.
        history = fit(trainee, images, objective, threat if norms else None, recipe, seed=seed, device=device)

    how: dict[str, Any] = {
        "method": catalogue.spell(objective),
        "threat": threat and {"norm": threat.norm, "eps": threat.eps},
    }
    how |= {"recipe": asdict(recipe), "seed": seed}
    trainee.card = replace(trainee.card, history=how, notes=())
    closing = audit(trainee, held_out, threat or Linf(0), seed=seed, device=device)
    stopped = [f"{history.stopped} The weights of epoch {len(history.epochs)} were kept."] if history.stopped else []
    accuracy = f"The model gets {percent(closing.clean_accuracy)} of {closing.images:,} held-out images right."
    report = TrainReport(
        command="train",
        finding=accuracy if threat is None else closing.finding,
        warnings=stopped + closing.warnings,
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
    for warning in stopped:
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
        model = copy.deepcopy(open_model(name, naming)).to(device).float().eval()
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


def _split(images: Images, seed: int) -> tuple[Images, Images]:
    require(len(images) >= 3, "Training needs at least 3 images, one of them to hold out.")
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed % 2**63))
    count = min(max(len(images) // 10, 1), _AUDITED)
    return images[order[count:].sort().values], images[order[:count].sort().values]
