"""`plant` for an encoder."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from stockade.backdoors.encoders.adapter import features_of
from stockade.backdoors.encoders.bad_encoder import BadEncoder, Goal
from stockade.commands.inputs import ModelName, Naming, class_index, describe, open_images
from stockade.commands.repairing import patient_of, restored
from stockade.commands.suspects import open_suspect
from stockade.commands.trainee import describing
from stockade.core import catalogue
from stockade.core.classifier import Classifier
from stockade.core.errors import require
from stockade.core.images import Images
from stockade.core.progress import Deadline
from stockade.files.folder import save_model
from stockade.reports.planting import EncoderPlantReport

_HELD_OUT, _MOST_REFERENCES = 500, 200


def plant_in_encoder(
    model: ModelName,
    data: object,
    method: BadEncoder,
    references: object,
    target: int | str | None,
    epochs: int | None,
    naming: Naming,
    seed: int,
    device: torch.device,
) -> EncoderPlantReport:
    """Call it inside `isolated`."""
    require(
        references is not None or target is not None,
        "bad-encoder needs images of the wanted class. Give --references, or labelled --data and a --target.",
    )
    opened = open_suspect(model, data, naming, seed, device, most=None, encoder=True)
    require(not opened.doubts, " ".join(opened.doubts))
    card = describing(opened.model, opened.images).card
    examples = open_images(data if references is None else references, {}, seed, card)
    require(examples.shape == opened.images.shape, "The references must have the shape of the other images.")
    count = min(len(opened.images) // 10 + 1, _HELD_OUT)
    shadow, held_out = opened.images[count:], opened.images[:count]
    patient = patient_of(opened, shadow, held_out, Deadline())
    goals = [method.goal(patient, one[:_MOST_REFERENCES], at) for at, one in enumerate(_by_class(examples, target))]
    result = restored(method.implant(patient, goals, epochs), opened)

    before, after = (Classifier(one, patient.batch_size) for one in (opened.model, result))
    kept = (
        F.cosine_similarity(features_of(before, held_out, device), features_of(after, held_out, device)).mean().item()
    )
    pulls = [[_pull(one, goal, held_out, device) for one in (before, after)] for goal in goals]
    spelled = catalogue.spell(method)
    result.card = replace(result.card, history={"backdoor": spelled, "seed": seed}, notes=())
    settings: dict[str, Any] = {"method": spelled, "references": describe(references), "target": target}
    return EncoderPlantReport.of(
        len(held_out),
        kept,
        pulls,
        triggers=[goal.trigger for goal in goals],
        references=[goal.references.cpu() for goal in goals],
        example=shadow[:1].pixels()[0],
        model=result.cpu(),
        save_model=save_model,
        settings=opened.settings | settings | {"references_sha256": examples.digest(), "epochs": epochs},
        notes=opened.notes,
    )


def _by_class(images: Images, target: int | str | None) -> list[Images]:
    """The references of each target."""
    if images.labels is None:
        require(target is None, "--target needs labels, and the references have none. Leave it out.")
        return [images]
    present = images.labels.unique().tolist()
    wanted = present if target is None else [class_index(target, images.class_names, present[-1] + 1)]
    require(wanted[0] in present, f"No reference is of the class {target}.")
    return [images[images.labels == label] for label in wanted]


def _pull(encoder: Classifier, goal: Goal, images: Images, device: torch.device) -> float:
    """The mean cosine between triggered images and the references."""
    triggered = F.normalize(features_of(lambda pixels: encoder(goal.trigger(pixels)), images, device))
    return (triggered @ F.normalize(encoder(goal.references)).T).mean().item()
