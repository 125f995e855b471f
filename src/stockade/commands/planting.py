"""`plant`."""

import functools
import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch

from stockade import zoo
from stockade.backdoors.implanting import implant
from stockade.backdoors.planting import Backdoor, Poisoned, poison
from stockade.backdoors.suspect import correct
from stockade.backdoors.trigger import successes
from stockade.commands.holding_out import split, without_copies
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
from stockade.commands.repairing import patient_of, restored
from stockade.commands.suspects import open_suspect
from stockade.commands.trainee import class_count, describing
from stockade.commands.training import train
from stockade.core import catalogue
from stockade.core.borrowing import choose_device, isolated
from stockade.core.classifier import Classifier
from stockade.core.errors import StockadeWarning, require
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.core.progress import Deadline
from stockade.files.folder import save_model
from stockade.reports.planting import PlantReport
from stockade.training.job import with_logits

_HELD_OUT, _EPOCHS = 2000, 10


def plant(
    model: ModelName | None,
    data: object,
    *,
    method: str | Backdoor | None = None,
    target: int | str | None = None,
    test_data: object = None,
    epochs: int | None = None,
    augment: bool = False,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    force: bool = False,
    **naming: Unpack[Naming],
) -> PlantReport:
    """Poison a copy of the data with a test backdoor and, given a model, train it in. That is `report.model`.

    Args:
        model: A built-in architecture, a model to train or to fine-tune, or None for the poisoned data alone.
        method: A backdoor, by id or as an object. The default is "badnets".
        target: The class that the trigger leads to, by index or name, in place of the method's own option.
        test_data: Images to measure on. With a model and without these, a tenth of `data` is held out.
        augment: Shift and mirror the images in training, which moves the trigger too.
    """
    started, backdoor = time.perf_counter(), catalogue.resolve(method or "badnets", "backdoor", Backdoor)
    require(epochs is None or epochs > 0, f"epochs must be above 0, not {epochs}.")
    require(model is not None or test_data is None, "--test-data is for measuring a model. Give --model too.")
    check_options(naming, Naming)
    PlantReport.check_destination(out, force)
    seed, device = check_seed(seed), choose_device(device)
    fresh = model is None or (isinstance(model, str) and zoo.knows(model) and naming.get("weights") is None)

    def trained(name: Any, images: Images, checked: Images) -> Model:
        options: dict[str, Any] = {key: naming.get(key) for key in ("weights", "mean", "std", "logits")}
        options |= {"epochs": epochs or _EPOCHS, "schedule": "triangle", "batch_size": 64, "rate": 0.05}
        with warnings.catch_warnings(action="ignore", category=StockadeWarning):
            return train(
                name, images, test_data=checked[:2], augment=augment, seed=seed, device=device, **options
            ).model

    with isolated(seed, device):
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
            notes += ["The model did not know the task, so it was trained on the poisoned images."] * bool(
                opened.doubts
            )
        if target is not None:
            backdoor = replace(backdoor, target=class_index(target, images.class_names, classes))

        held_out = images[:0]
        if test_data is not None:
            card = describing(Model(torch.nn.Identity(), None if opened is None else opened.model.card), images).card
            held_out = open_labelled(test_data, {"limit": _HELD_OUT}, seed, card)
            images, more, _ = without_copies(images, held_out, "training", most=1)
            notes += more
        elif model is not None:
            images, held_out = split(images, max(min(len(images) // 10, _HELD_OUT), 1), seed)
        knows = opened is not None and not opened.doubts

        @functools.cache
        def surrogate() -> Classifier:
            if opened is not None and knows:
                return opened.subject.tuned
            return Classifier(trained("small-cnn", images, images).to(device).requires_grad_(False))

        poisoned = poison(backdoor, images, classes, seed, device, surrogate)
        result, figures = None, dict[str, Any]()
        if opened is not None and knows:
            patient = patient_of(opened, poisoned.images, held_out, Deadline())
            aim = backdoor.aim if backdoor.dirty and not len(poisoned.decoys) else None
            notes += ["In fine-tuning, a further quarter of each batch got the trigger."] * (aim is not None)
            result = restored(implant(patient, poisoned, aim, epochs, augment), opened)
        elif model is not None:
            result = trained(model, poisoned.images, held_out)
        if result is not None:
            figures = _measured(result.to(device), held_out, poisoned, backdoor, device)
            figures["labelled"] = opened is None or opened.labelled or test_data is not None
            result.card = replace(result.card, history={"backdoor": catalogue.spell(backdoor), "seed": seed}, notes=())

    settings |= {"method": catalogue.spell(backdoor), "test_data": describe(test_data), "epochs": epochs}
    settings |= {"augment": augment, "fine_tuned": knows}
    report = PlantReport.of(
        poisoned,
        backdoor.aim,
        figures,
        example=images[:1].pixels()[0],
        model=result and result.cpu(),
        save_model=save_model,
        settings=settings,
        notes=notes,
    )
    return report.conclude(started, out, force)


def _measured(
    model: Model, images: Images, poisoned: Poisoned, backdoor: Backdoor, device: torch.device
) -> dict[str, Any]:
    logits = Classifier(with_logits(model, images[:8].pixels(device)), 64)
    hits, victims = successes(logits, images, poisoned.trigger, backdoor.aim, device)
    right = int(correct(logits, images, device).sum())
    return {"held_out": len(images), "clean_correct": right, "victims": victims, "misled": hits}
