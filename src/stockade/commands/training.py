"""`train`."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from stockade.backdoors.encoders.simclr import SimClr
from stockade.commands.auditing import audit
from stockade.commands.holding_out import hold_out, split, without_copies
from stockade.commands.inputs import (
    ModelName,
    Naming,
    check_options,
    check_seed,
    check_threat,
    describe,
    input_settings,
    listed,
)
from stockade.commands.marking import mark_trained, marks_among
from stockade.commands.pretraining import pretrain
from stockade.commands.private_training import train_privately
from stockade.commands.resuming import claim, identity_of, open_store
from stockade.commands.teachers import ready, starts_as
from stockade.commands.trainee import Trainee, fresh_model, open_headless_trainee, open_trainee
from stockade.commands.training_findings import doubts_about, how_trained, note_on_sifting, notes_on
from stockade.core import catalogue
from stockade.core.borrowing import choose_device, isolated, reseed
from stockade.core.errors import StockadeWarning, require
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.core.pooling import Tap
from stockade.core.ranks import current_ranks
from stockade.core.threats import Linf, Threat
from stockade.files.data import read_images
from stockade.files.folder import save_model
from stockade.files.keys import write_key
from stockade.files.models import load
from stockade.files.normalisation import PerChannel
from stockade.ownership.commitment import commitment_to
from stockade.privacy.guarantee import Private
from stockade.reports.robustness import percent
from stockade.reports.training import TrainReport
from stockade.training.addons.mixing import GaussianNoise
from stockade.training.combination import Combination, resolve_parts
from stockade.training.course import Course
from stockade.training.job import choose_network, run_job
from stockade.training.recipe import Recipe
from stockade.training.roles import Objective
from stockade.training.validation import EarlyStopping, Validation


def train(
    model: ModelName | None,
    data: object,
    threat: Threat | None = None,
    *,
    method: str | Objective | None = None,
    addons: Sequence[object] = (),
    test_data: object = None,
    extra_data: object = None,
    teacher: ModelName | Sequence[ModelName] = (),
    teacher_weights: str | Path | None = None,
    teacher_mean: PerChannel | None = None,
    teacher_std: PerChannel | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    rate: float | None = None,
    weight_decay: float | None = None,
    optimiser: str | None = None,
    schedule: str | None = None,
    augment: bool | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    force: bool = False,
    resume: bool = False,
    **naming: Unpack[Naming],
) -> TrainReport:
    """Train a model, then audit it on held-out images. The result is `report.model`; the given model is not changed.

    Args:
        model: A built-in architecture, or any model to fine-tune. None chooses a network, or a copy of the
            teacher for feature distillation.
        method: An objective, by id or as an object. The default is "auto-at" if there is a threat, or else "standard".
            With a teacher and a model they are "rslad" and "knowledge-distillation"; with a teacher alone,
            "feature-map-distillation". "simclr" needs no labels, and gives an encoder.
            "dp-sgd:epsilon=3" trains with differential privacy, and then only `test_data` is measured on.
        addons: Add-ons and model edits, such as "awp" or "smooth-at". A mark, such as "auto-mark", is made once
            training ends, and gives `report.key`.
        test_data: Images for the closing audit. Without them a seeded tenth of `data` is held out, up to 1,000.
        extra_data: Further images, labelled or not, for self-training.
        teacher: The frozen model to distil, or the sources of ensemble-at.
        teacher_weights, teacher_mean, teacher_std: As weights, mean and std, for one teacher.
        minutes: Fit the number of steps, and any network that is left to us, to this time.
        epochs, batch_size, rate, weight_decay, optimiser, schedule, augment: These override the method's own recipe.
        resume: Go on from the checkpoint in `out`, if there is one.
    """
    started, teachers = time.perf_counter(), listed(teacher)
    marker, addons = marks_among(listed(addons))
    combination, threat = combine(
        method, addons, threat, extra_data=extra_data is not None, teachers=len(teachers), student=model is not None
    )
    completing: dict[str, Any] = {"weights": teacher_weights, "mean": teacher_mean, "std": teacher_std}
    require(
        len(teachers) == 1 or all(value is None for value in completing.values()),
        "--teacher-weights, --teacher-mean and --teacher-std are for exactly one --teacher.",
    )
    given: dict[str, Any] = {"epochs": epochs, "batch_size": batch_size, "rate": rate, "weight_decay": weight_decay}
    given |= {"optimiser": optimiser, "schedule": schedule, "augment": augment}
    changes: dict[str, Any] = {name: np.asarray(value).item() for name, value in given.items() if value is not None}
    Recipe(**changes)  # checks them
    require(minutes is None or 0 < minutes < np.inf, f"minutes must be above 0, not {minutes}.")
    check_options(naming, Naming)
    seed, device, ranks = check_seed(seed), choose_device(device), current_ranks()

    objective, name = combination.objective, catalogue.id_of(combination.objective)
    require(
        marker is None or not (hasattr(objective, "run") or isinstance(objective, SimClr | Private)),
        f"{name} cannot be combined with a mark, which needs a classifier and would void any guarantee.",
    )
    if hasattr(objective, "run"):
        require(minutes is None and ranks.size == 1, f"{name} takes no --minutes, and runs without torchrun.")
    by_content = getattr(objective, "by_content", False)
    require(
        not ((by_content or isinstance(objective, Private)) and (naming.get("limit") or naming.get("first"))),
        f"{name} takes no --limit or --first, since one more image would change which others are taken.",
    )

    with isolated(seed, device):
        store = open_store(out, force, resume, ranks)
        if isinstance(objective, SimClr):
            require(threat is None and test_data is None, "An encoder is not audited. Leave out --eps and --test-data.")
            network_name = "resnet8" if model is None else model
            report = pretrain(network_name, data, naming, combination, changes, minutes, store, resume, seed, device)
            return report.conclude(started, out, force=True)
        if isinstance(objective, Private):
            require(minutes is None, f"{name} sets its noise for a number of steps. Give --epochs, not --minutes.")
            report = train_privately(
                model, data, test_data, threat, naming, combination, changes, store, resume, seed, device
            )
            return report.conclude(started, out, force=True)
        opened = [load(name, **completing) for name in teachers]
        if combination.teacher == "features" and starts_as(model, opened[0], naming):
            model = opened[0] = load(opened[0], mean=naming.get("mean"), std=naming.get("std"))
        trainee = _open(model, data, naming, objective, seed, device)
        settings = input_settings(model, trainee.model, data, trainee.images, naming)
        images, held_out, notes, doubts = hold_out(trainee, test_data, seed, by_content=by_content)
        overlaps = bool(doubts)
        if by_content and trainee.pretrained:
            doubts += ["The members share their starting weights. The proof holds only if those never saw this data."]
        sources, more_notes, more_doubts = ready(opened, combination.teacher == "features", trainee, device)
        notes, doubts, audited = notes + more_notes, doubts + more_doubts, held_out.digest()
        insiders = {"starting model": trainee.model} if trainee.knows_task else {}
        insiders |= {"teacher": opened[0]} if opened and combination.teacher in ("logits", "optional") else {}
        doubts += [
            f"The {role} may have learned from the audited images. If so, give others as --test-data."
            for role, one in insiders.items()
            if test_data is None and one.card.history.get("held_out") != audited
        ]
        course = _plan(combination, threat, trainee, images, changes, seed, device)
        extra = None if extra_data is None else _open_extra(extra_data, trainee, seed)
        for judged in (held_out, course.validation and course.validation.images):
            if extra and judged:
                extra, more_notes, more_doubts = without_copies(extra, judged, "extra", most=0.9)
                notes, doubts, overlaps = notes + more_notes, doubts + more_doubts, overlaps or bool(more_doubts)
        course = replace(course, extra=extra, teachers=sources, ranks=ranks, store=store)
        require(course.batches_per_epoch, f"Training needs at least {2 * ranks.size} images, besides those held out.")

        inputs: dict[str, Any] = {"minutes": minutes, "processes": ranks.size, "test_data_sha256": audited}
        inputs |= {"extra_data_sha256": extra and extra.digest(), "teacher_sha256": [one.digest() for one in opened]}
        if opened:
            inputs["teacher_normalisation"] = [[one.card.mean, one.card.std] for one in opened]
        claim(store, resume, identity_of(settings, combination, course) | inputs)

        network, left = trainee.model, None if minutes is None else 60 * minutes
        if model is None:
            build = partial(fresh_model, images=trainee.images, naming=naming, device=device)
            settings["model"] = store.once("network", lambda: choose_network(build, combination, course, left))
            reseed(seed, device)
            network = build(settings["model"])
            settings["weights_sha256"] = network.digest()
        left = left and left - (time.perf_counter() - started)
        history, course = run_job(network, combination, course, left, epochs is not None, len(held_out))

    how = how_trained(combination, course, threat)
    network.card = replace(network.card, history=how | {"held_out": audited, "data": settings["data_sha256"]}, notes=())
    keyed: dict[str, Any] = {}
    if marker is not None:
        marking = mark_trained(marker, network, course, out if resume else None)
        notes, doubts, inputs["mark"] = notes + marking.notes, doubts + marking.doubts, catalogue.spell(marker)
        keyed = {"key": marking.secret, "write_key": write_key, "commitment": commitment_to(marking.secret)}
    shown = ["cam"] if teachers and _has_maps(network, held_out[:2].pixels(device)) else []
    with warnings.catch_warnings(action="ignore", category=StockadeWarning):
        closing = audit(network, held_out, threat or Linf(0), addons=shown, seed=seed, device=device)
    named = {
        "test_data": describe(test_data),
        "extra_data": describe(extra_data),
        "teacher": list(map(describe, teachers)),
        "teacher_weights": describe(teacher_weights),
    }
    accuracy = f"The model gets {percent(closing.clean_accuracy)} of {closing.images:,} held-out images right."
    report = TrainReport.of(
        history,
        finding=accuracy if threat is None else closing.finding,
        warnings=doubts_about(history, closing) + doubts,
        notes=notes_on(trainee, network, course, rate is not None) + notes + note_on_sifting(history, images),
        settings=settings | how | named | inputs | {"device": str(device), "speed": asdict(course.speed)},
        validation_images=len(course.validation.images) if course.validation else 0,
        overlaps=overlaps,
        audit=closing,
        model=network.cpu(),
        save_model=save_model,
        **keyed,
    )
    return report.conclude(started, out, force=True)  # the folder was claimed at the start


def combine(
    method: object, addons: object, threat: Threat | None, *, extra_data: bool, teachers: int, student: bool
) -> tuple[Combination, Threat | None]:
    """What to train with, checked against the threat. It reads no model and no data."""
    if method is None and teachers:
        compressing = "knowledge-distillation" if threat is None else "rslad"
        method = compressing if student else "feature-map-distillation"
    parts = resolve_parts(listed(addons))
    noisy = any(isinstance(part, GaussianNoise) for part in parts)
    method = method or ("standard" if threat is None or noisy else "auto-at")
    combination = Combination.of(method, parts, extra_data=extra_data, teachers=teachers)
    norms = getattr(combination.objective, "norms", None)
    if norms or threat is not None:
        threat = check_threat(threat, norms or ("linf", "l2", "l1"), catalogue.id_of(combination.objective))
    return combination, threat


def _open(
    model: ModelName | None, data: object, naming: Naming, objective: Objective, seed: int, device: torch.device
) -> Trainee:
    if not getattr(objective, "takes_encoder", False):
        return open_trainee("small-cnn" if model is None else model, data, naming, seed, device)
    require(model is not None, f"{catalogue.id_of(objective)} needs an encoder. Give --model.")
    return replace(open_headless_trainee(model or "", data, naming, seed, device), pretrained=False)  # the head is new


def _plan(
    combination: Combination,
    threat: Threat | None,
    trainee: Trainee,
    images: Images,
    changes: dict[str, Any],
    seed: int,
    device: torch.device,
) -> Course:
    objective = combination.objective
    asked = next((addon for addon in combination.addons if isinstance(addon, EarlyStopping)), None)
    rule, validation = asked or Validation.DEFAULT_RULE, None
    # Where labels may be poisoned, the epoch that fits them best is no better for it.
    watching = not (hasattr(objective, "run") or hasattr(objective, "sifts"))
    if watching and (count := min(rule.images, len(images) // 10)) >= (1 if asked else 10):
        images, watched = split(images, count, seed + 1)
        validation = Validation(watched, rule, strict=asked is not None, knows_task=trainee.knows_task)
    require(
        validation or not (asked or getattr(objective, "patience", None)),
        "There are too few images to hold some out for validation. Leave out early-stopping and patience.",
    )
    course = Course(
        images=images,
        classes=trainee.classes,
        objective=objective,
        addons=combination.addons,
        recipe=getattr(objective, "recipe", Recipe()),
        # Only if it is trained against: an ordinary model has no robustness to watch.
        threat=None if getattr(objective, "norms", None) == () else threat,
        validation=validation,
        pretrained=trainee.pretrained,
        seed=seed,
        device=device,
    )
    if hasattr(objective, "fitted"):
        with_relus, course = course.networks, objective.fitted(trainee.model, course)
        if "smooth-at" in map(catalogue.id_of, combination.parts):
            course = replace(course, networks=with_relus)
    recipe = replace(course.recipe, rate=course.recipe.rate / (10 if trainee.pretrained else 1))
    return replace(course, recipe=replace(recipe, **changes))


def _open_extra(data: object, trainee: Trainee, seed: int) -> Images:
    extra = read_images(data, card=replace(trainee.model.card, class_names=None), seed=seed)
    require(extra.shape == trainee.images.shape, "The extra images must have the shape of the training images.")
    return replace(extra, labels=None, class_names=None)


def _has_maps(model: Model, probe: torch.Tensor) -> bool:
    try:
        with isolated(0, probe.device):
            return bool(Tap.find(model, probe, spatial=True))
    except Exception:  # the pictures are an extra, and must never cost a finished run
        return False
