"""What a reader of a training report should know, and should doubt."""

from dataclasses import asdict
from typing import Any

import torch

from stockade.commands.trainee import Trainee
from stockade.core import catalogue
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.core.threats import Threat
from stockade.reports.robustness import NEAR_CHANCE, RobustnessReport
from stockade.training.combination import Combination
from stockade.training.course import Course
from stockade.training.loop import History


def how_trained(combination: Combination, course: Course, threat: Threat | None) -> dict[str, Any]:
    return {
        "method": catalogue.spell(course.objective),
        "addons": list(map(catalogue.spell, combination.parts)),
        "threat": threat and {"norm": threat.norm, "eps": threat.eps},
        "recipe": asdict(course.recipe)
        | {"epochs": round(course.batches * course.replays / course.batches_per_epoch, 2)},
        "batches": course.batches,
        "training_images": len(course.images),
        "validation_images": len(course.validation.images) if course.validation else 0,
        "pretrained": course.pretrained,
        "seed": course.seed,
    }


def notes_on(trainee: Trainee, network: Model, course: Course, rate_given: bool) -> list[str]:
    notes = [*trainee.notes, *trainee.images.notes, *course.notes]
    if course.pretrained and not rate_given:
        notes.append(f"The model is trained already, so the rate was lowered to {course.recipe.rate:g}.")
    if network.edits:
        edits = ", ".join(edit.record["id"] for edit in network.edits)  # type: ignore[index, misc]
        notes.append(
            f"The model is edited ({edits}), so open it with stockade; model.safetensors alone is not the model."
        )
    if network.card.heads and (network.card.architecture or {"source": "python"})["source"] == "python":
        notes.append(f"To load model.safetensors without stockade, give your class {trainee.classes} outputs.")
    return notes


def note_on_sifting(history: History, images: Images) -> list[str]:
    if not history.set_aside or images.labels is None:
        return []
    counts = images.labels[torch.isin(images.indices, torch.tensor(history.set_aside))].bincount()
    return [
        f"{len(history.set_aside):,} of {len(images):,} images were set aside, {int(counts.max()):,} of them from "
        f"{images.class_name(int(counts.argmax()))}. The method does so with clean data too, so that is no finding."
    ]


def doubts_about(history: History, closing: RobustnessReport) -> list[str]:
    doubts = [warning for warning in closing.warnings if not warning.startswith(NEAR_CHANCE)]
    kept = f"The weights of epoch {history.kept}" if history.kept else "The starting weights"
    if any(record["epoch"] == history.kept and record.get("one_class") for record in history.epochs):
        doubts.append("Training collapsed: the model names one class only. Lower --rate or --eps, or raise --epochs.")
    elif doubts != closing.warnings:
        doubts.append("The model learned next to nothing. Lower --rate or --eps, or raise --epochs.")
    if history.fell_back:
        doubts.append(f"Robustness collapsed in epoch {history.fell_back}, so the run went on with a stronger attack.")
    if history.remedy:
        doubts.append(f"{history.stopped} {kept} were kept. {history.remedy}")
    elif history.epochs and (history.epochs[-1]["epoch"] in history.collapses or history.epochs[-1].get("one_class")):
        doubts += [f"The last epoch had collapsed. {kept} were kept."] * (history.kept != history.epochs[-1]["epoch"])
    elif history.kept == 0:
        doubts.append("No epoch did as well as the starting weights, so those were kept. A lower --rate may help.")
    return doubts
