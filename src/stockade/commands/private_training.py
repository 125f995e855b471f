"""`train` under differential privacy. Apart from the weights, nothing that it returns comes from the images."""

import warnings
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from stockade.backdoors.encoders.adapter import Headless
from stockade.commands.auditing import audit
from stockade.commands.holding_out import without_copies
from stockade.commands.inputs import ModelName, Naming, describe, input_settings, open_labelled
from stockade.commands.resuming import claim, identity_of
from stockade.commands.suspects import is_saved_encoder
from stockade.commands.trainee import Trainee, open_headless_trainee, open_trainee
from stockade.commands.training_findings import notes_on
from stockade.core import catalogue
from stockade.core.errors import StockadeWarning, require
from stockade.core.images import Images
from stockade.core.threats import Linf, Threat
from stockade.files.folder import save_model
from stockade.privacy.guarantee import Private, rounded_up
from stockade.privacy.norms import GroupNorm, batch_norms
from stockade.privacy.probes import noise_images
from stockade.reports.robustness import percent
from stockade.reports.training import TrainReport
from stockade.training.combination import Combination
from stockade.training.course import Course
from stockade.training.edits import apply_edit
from stockade.training.job import giving_logits
from stockade.training.recipe import Recipe
from stockade.training.store import Store

_SAFE_PARTS = ("weight-averaging", "smooth-at", "group-norm")  # they read no image
_TESTED = 10_000


def train_privately(
    name: ModelName | None,
    data: object,
    test_data: object,
    threat: Threat | None,
    naming: Naming,
    combination: Combination,
    changes: dict[str, Any],
    store: Store,
    resume: bool,
    seed: int,
    device: torch.device,
) -> TrainReport:
    """Call it inside `isolated`. `changes` are to the recipe."""
    method = combination.objective
    assert isinstance(method, Private)
    _check(combination, threat, test_data)
    name = method.network if name is None else name
    encoder = method.takes_encoder or is_saved_encoder(name, naming.get("weights"))
    trainee = (open_headless_trainee if encoder else open_trainee)(name, data, naming, seed, device, blind=True)
    model, images = trainee.model, trainee.images
    settings = input_settings(name, model, data, images, naming)
    store.ranks.require_same({"data": settings["data_sha256"]})
    doubts = _doubts_on_start(trainee, settings["data_sha256"])
    settings["data_sha256"] = None
    tested = None if test_data is None else _open_tested(test_data, trainee, threat, seed)

    course = Course(
        images=images,
        classes=trainee.classes,
        objective=method,
        addons=combination.addons,
        recipe=getattr(method, "recipe", Recipe()),
        pretrained=trainee.pretrained,
        seed=seed,
        device=device,
        ranks=store.ranks,
        store=store,
    )
    inputs = {"changes": changes, "images": getattr(method, "population", None) or len(images)}
    inputs |= {"image_shape": images.shape, "classes": images.class_names or trainee.classes}
    resumed = ["No hash of the images is kept, so they were not compared with those that the run began with."]
    resumed *= resume and store.has_progress()
    claim(store, resume, identity_of(settings, combination, course) | inputs | {"processes": store.ranks.size})
    probe, edits, norms = noise_images(images.shape), list(combination.edits), batch_norms(model.network)
    edits += [GroupNorm()] * (not trainee.pretrained)
    for edit in edits:
        apply_edit(edit, model, probe[:2].pixels(device))
    model.edits = nn.ModuleList(sorted(model.edits, key=lambda edit: encoder and isinstance(edit, Headless)))  # last
    if encoder:
        guarantee, history, recipe, notes = method.release(model, course, changes)
    else:
        with giving_logits(model, replace(course, images=probe)):
            guarantee, history, recipe, notes = method.release(model, course, changes)

    grouped = any(edit.record["id"] == "group-norm" for edit in model.edits)  # type: ignore[index]
    change = "act as group norms" if grouped else "keep their pretrained statistics"
    notes = [*notes, *[f"The {len(norms)} batch norms {change}, since a batch's statistics would leak."] * bool(norms)]
    how = {
        "method": catalogue.spell(method),
        "addons": list(map(catalogue.spell, combination.parts)),
        "recipe": recipe and asdict(recipe),
        "pretrained": trainee.pretrained,
        "seed": seed,
    }
    model.eval().card = replace(model.card, history=how | {"privacy": guarantee | {"weights_sha256": model.digest()}})
    model.card = replace(model.card, notes=())
    finding = f"The model is ({rounded_up(guarantee['epsilon'])}, {guarantee['delta']:g})-differentially private."
    closing = None
    if tested:
        with warnings.catch_warnings(action="ignore", category=StockadeWarning):
            closing = audit(model, tested, threat or Linf(0), seed=seed, device=device)
        accuracy = f"It gets {percent(closing.clean_accuracy)} of {closing.images:,} test images right."
        finding, doubts = f"{finding} {closing.finding if threat else accuracy}", doubts + closing.warnings
    else:
        notes.append("Accuracy on the private images would leak, so none was measured. Give --test-data.")
    if guarantee["delta"] * guarantee["images"] >= 1:
        doubts.append("Such a delta would allow whole images to be published. Make it less than 1 / their number.")
    doubts += [f"{history.stopped} {history.remedy}"] * bool(history.remedy)
    # What reading the images noted, such as their sizes and names, is private too.
    quiet = replace(trainee, images=replace(images, notes=()))
    return TrainReport.of(
        history,
        finding=finding,
        warnings=doubts,
        notes=notes_on(quiet, model, course, rate_given=True) + notes + resumed,
        settings=settings | how | {"test_data": describe(test_data), "device": str(device), "batch_norms": norms},
        epsilon=guarantee["epsilon"],
        delta=guarantee["delta"],
        privacy=guarantee,
        audit=closing,
        model=model.cpu(),
        save_model=save_model,
    )


def _check(combination: Combination, threat: Threat | None, test_data: object) -> None:
    method = catalogue.id_of(combination.objective)
    for part in map(catalogue.id_of, combination.parts):
        require(part in _SAFE_PARTS, f"{part} is outside {method}'s proof. It takes only {', '.join(_SAFE_PARTS)}.")
    require(threat is None or test_data is not None, "--eps is for an audit, which needs --test-data here.")


def _doubts_on_start(trainee: Trainee, digest: str) -> list[str]:
    model = trainee.model
    require(
        model.card.history.get("data") != digest,
        "The starting model learned from these images without privacy, so no guarantee can hold. Start from another.",
    )
    if "privacy" in model.card.history:
        return ["The starting model was trained privately too. If on the same images, the two budgets add up."]
    return ["The guarantee does not cover what the starting model learned from."] * bool(model.card.history)


def _open_tested(test_data: object, trainee: Trainee, threat: Threat | None, seed: int) -> Images:
    limit: Naming = {"limit": 1000 if threat else _TESTED}
    tested = open_labelled(test_data, limit, seed, trainee.model.card, trainee.classes)
    require(
        not without_copies(tested, trainee.images, "test", most=0.1)[2],
        "Much of --test-data is in --data too, and the report on it gets no noise. Give images that may be public.",
    )
    return tested
