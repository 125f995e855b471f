"""`plant`."""

import functools
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch

from stockade.backdoors.encoders.bad_encoder import BadEncoder
from stockade.backdoors.implanting import implant
from stockade.backdoors.planting import Backdoor, Poisoned, poison
from stockade.backdoors.poisons import Poison
from stockade.backdoors.suspect import correct
from stockade.backdoors.trigger import successes
from stockade.commands.encoder_planting import plant_in_encoder
from stockade.commands.holding_out import held_out_count, split, without_copies
from stockade.commands.inputs import (
    ModelName,
    Naming,
    check_options,
    check_seed,
    class_index,
    describe,
    input_settings,
    open_labelled,
)
from stockade.commands.poisoning import plant_poison
from stockade.commands.quick import train_quickly
from stockade.commands.repairing import patient_of, restored
from stockade.commands.suspects import open_suspect
from stockade.commands.trainee import class_count, describing, is_untrained
from stockade.core import catalogue
from stockade.core.borrowing import choose_device, isolated
from stockade.core.classifier import Classifier
from stockade.core.errors import require
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.core.progress import Deadline
from stockade.files.folder import save_model
from stockade.reports.planting import EncoderPlantReport, PlantReport, PoisonReport
from stockade.reports.report import Report
from stockade.training.job import with_logits

_HELD_OUT = 2000


def plant(
    model: ModelName | None,
    data: object,
    *,
    method: str | Backdoor | Poison | BadEncoder | None = None,
    target: int | str | None = None,
    test_data: object = None,
    references: object = None,
    victim: int | None = None,
    epochs: int | None = None,
    augment: bool = False,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    force: bool = False,
    **naming: Unpack[Naming],
) -> PlantReport | PoisonReport | EncoderPlantReport:
    """Poison a copy of the data with a test backdoor and, given a model, train it in. That is `report.model`.

    Args:
        model: A built-in architecture, a model to train or to fine-tune, or None for the poisoned data alone.
            A poison without a trigger is only crafted on it, and bad-encoder takes an encoder.
        method: A backdoor or a poison, by id or as an object. The default is "badnets".
        target: The class that the trigger leads to, by index or name, in place of the method's own option.
        test_data: Images to measure on. With a model and without these, a tenth of `data` is held out.
        references: For bad-encoder: images of the wanted class. With labels, each class gets a trigger of its own.
        victim: For a poison that misleads about one image: its index in `test_data`. By default the first that fits.
        augment: Shift and mirror the images in training, which moves the trigger too.
    """
    started, roles = time.perf_counter(), "backdoor or poison or encoder-backdoor"
    chosen: Any = catalogue.resolve(method or "badnets", roles, object)
    require(
        isinstance(chosen, Backdoor | Poison | BadEncoder),
        f"{method!r} is no backdoor or poison. Give an id, a subclass of Backdoor, or an object that has brew.",
    )
    require(epochs is None or epochs > 0, f"epochs must be above 0, not {epochs}.")
    require(references is None or isinstance(chosen, BadEncoder), "--references is for bad-encoder.")
    require(victim is None or isinstance(chosen, Poison), "--victim is for feature-collision and gradient-matching.")
    require(not augment or isinstance(chosen, Backdoor), "--augment is for the backdoors that are trained in.")
    check_options(naming, Naming)
    kind: dict[type, type[Report]] = {Poison: PoisonReport, BadEncoder: EncoderPlantReport, Backdoor: PlantReport}
    next(report for role, report in kind.items() if isinstance(chosen, role)).check_destination(out, force)
    seed, device = check_seed(seed), choose_device(device)

    report: PlantReport | PoisonReport | EncoderPlantReport
    with isolated(seed, device):
        if isinstance(chosen, BadEncoder):
            require(
                model is not None and test_data is None, "bad-encoder takes an encoder as --model, and no --test-data."
            )
            report = plant_in_encoder(model or "", data, chosen, references, target, epochs, naming, seed, device)
        elif isinstance(chosen, Poison):
            report = plant_poison(model, data, chosen, target, victim, test_data, epochs, naming, seed, device)
        else:
            report = _plant_backdoor(model, data, chosen, target, test_data, epochs, augment, naming, seed, device)
    return report.conclude(started, out, force)


def _plant_backdoor(
    model: ModelName | None,
    data: object,
    backdoor: Backdoor,
    target: int | str | None,
    test_data: object,
    epochs: int | None,
    augment: bool,
    naming: Naming,
    seed: int,
    device: torch.device,
) -> PlantReport:
    require(model is not None or test_data is None, "--test-data is for measuring a model. Give --model too.")
    fresh = model is None or is_untrained(model, naming)
    opened = None if fresh or model is None else open_suspect(model, data, naming, seed, device, most=None)
    if opened is None:
        images = open_labelled(data, naming, seed, None)
        classes, notes = class_count(images), list(images.notes)
        settings = input_settings(model, None, data, images, naming) | {"seed": seed, "device": str(device)}
    else:
        images = opened.images[opened.images.indices.argsort()]
        classes, notes, settings = opened.classes, opened.notes, opened.settings
        # Only a network without weights of its own may know nothing of the images.
        untrained = opened.labelled and naming.get("weights") is None and not opened.model.card.history
        require(untrained or not opened.doubts, " ".join(opened.doubts))
        notes += ["The model did not know the task, so it was trained on the poisoned images."] * bool(opened.doubts)
    if target is not None:
        backdoor = replace(backdoor, target=class_index(target, images.class_names, classes))

    held_out = images[:0]
    if test_data is not None:
        card = describing(Model(torch.nn.Identity(), None if opened is None else opened.model.card), images).card
        held_out = open_labelled(test_data, {"limit": _HELD_OUT}, seed, card)
        images, more, _ = without_copies(images, held_out, "training", most=1)
        notes += more
    elif model is not None:
        images, held_out = split(images, held_out_count(images, _HELD_OUT), seed)
    knows = opened is not None and not opened.doubts

    @functools.cache
    def surrogate() -> Classifier:
        if opened is not None and knows:
            return opened.subject.tuned
        return Classifier(train_quickly(images, seed, device, epochs=epochs, augment=augment).requires_grad_(False))

    poisoned = poison(backdoor, images, classes, seed, device, surrogate)
    result, figures = None, dict[str, Any]()
    if opened is not None and knows:
        patient = patient_of(opened, poisoned.images, held_out, Deadline())
        aim = backdoor.aim if backdoor.dirty and not len(poisoned.decoys) else None
        notes += ["In fine-tuning, a further quarter of each batch got the trigger."] * (aim is not None)
        result = restored(implant(patient, poisoned, aim, epochs, augment), opened)
    elif model is not None:
        result = train_quickly(poisoned.images, seed, device, model, naming, epochs, augment)
    if result is not None:
        figures = _measured(result.to(device), held_out, poisoned, backdoor, device)
        figures["labelled"] = opened is None or opened.labelled or test_data is not None
        result.card = replace(result.card, history={"backdoor": catalogue.spell(backdoor), "seed": seed}, notes=())

    settings |= {"method": catalogue.spell(backdoor), "test_data": describe(test_data), "epochs": epochs}
    settings |= {"augment": augment, "fine_tuned": knows}
    return PlantReport.of(
        poisoned,
        backdoor.aim,
        figures,
        example=images[:1].pixels()[0],
        model=result and result.cpu(),
        save_model=save_model,
        settings=settings,
        notes=notes,
    )


def _measured(
    model: Model, images: Images, poisoned: Poisoned, backdoor: Backdoor, device: torch.device
) -> dict[str, Any]:
    logits = Classifier(with_logits(model, images[:8].pixels(device)), 64)
    hits, victims = successes(logits, images, poisoned.trigger, backdoor.aim, device)
    right = int(correct(logits, images, device).sum())
    return {"held_out": len(images), "clean_correct": right, "victims": victims, "misled": hits}
