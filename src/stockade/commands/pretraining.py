"""`train` without labels: the result is an encoder, and there is nothing to audit."""

from dataclasses import replace
from typing import Any

import torch

from stockade.backdoors.encoders.simclr import SimClr
from stockade.commands.inputs import ModelName, Naming, input_settings
from stockade.commands.resuming import claim, identity_of
from stockade.commands.trainee import open_encoder_trainee
from stockade.commands.training_findings import how_trained, notes_on
from stockade.core.errors import require
from stockade.files.folder import save_model
from stockade.reports.training import TrainReport
from stockade.training.combination import Combination
from stockade.training.course import Course
from stockade.training.job import run_job
from stockade.training.store import Store


def pretrain(
    name: ModelName,
    data: object,
    naming: Naming,
    combination: Combination,
    changes: dict[str, Any],
    minutes: float | None,
    store: Store,
    resume: bool,
    seed: int,
    device: torch.device,
) -> TrainReport:
    """Call it inside `isolated`. `changes` are to the recipe."""
    method = combination.objective
    assert isinstance(method, SimClr)
    trainee = open_encoder_trainee(name, data, naming, seed, device)
    model, images = trainee.model, replace(trainee.images, labels=torch.zeros(len(trainee.images), dtype=torch.long))
    model.card = replace(model.card, class_names=None)
    settings = input_settings(name, model, data, trainee.images, naming)
    recipe = replace(method.recipe, rate=method.recipe.rate / (10 if trainee.pretrained else 1))
    course = Course(
        images=images,
        classes=2,
        objective=method,
        recipe=replace(recipe, **changes),
        pretrained=trainee.pretrained,
        seed=seed,
        device=device,
        ranks=store.ranks,
        store=store,
    )
    require(course.batches_per_epoch, f"Training needs at least {2 * store.ranks.size} images.")
    inputs = {"minutes": minutes, "processes": store.ranks.size}
    claim(store, resume, identity_of(settings, combination, course) | inputs)
    with method.projecting(model, images[:2].pixels(device)):
        history, course = run_job(model, combination, course, minutes and 60 * minutes, "epochs" in changes, 0)

    how = how_trained(combination, course, None)
    model.card = replace(model.card, history=how | {"data": settings["data_sha256"]}, notes=())
    return TrainReport.of(
        history,
        finding=f"An encoder was trained on {len(images):,} images. Its loss is {history.epochs[-1]['loss']:.2f}. "
        "To see what it is worth, train a head on it with --method linear-probe.",
        warnings=[f"{history.stopped} {history.remedy}"] * bool(history.remedy),
        notes=notes_on(trainee, model, course, "rate" in changes),
        settings=settings | how | inputs | {"device": str(device)},
        model=model.cpu(),
        save_model=save_model,
    )
