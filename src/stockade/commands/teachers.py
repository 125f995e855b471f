"""Opening the frozen models that a student learns from."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.commands.inputs import ModelName, Naming, describe, frozen_copy
from stockade.commands.trainee import Trainee, knows_the_task
from stockade.core.errors import InputError, require
from stockade.core.model import Model
from stockade.core.subject import count_outputs
from stockade.files.class_names import match_names
from stockade.training.job import with_logits

_FLAG = r"--teacher-\1"


class _Translated(nn.Module):
    """A teacher that takes the student's images, and answers in the student's order of classes."""

    def __init__(self, teacher: nn.Module, size: tuple[int, int] | None, order: list[int] | None) -> None:
        super().__init__()
        self.teacher, self.size, self.order = teacher, size, order

    def forward(self, pixels: Tensor) -> Tensor:
        if self.size not in (None, tuple(pixels.shape[2:])):
            pixels = F.interpolate(pixels, self.size, mode="bilinear", antialias=True)
        logits = self.teacher(pixels)
        return logits if self.order is None else logits[:, self.order]


def starts_as(student: ModelName | None, teacher: Model, naming: Naming) -> bool:
    """Feature distillation starts from the teacher's weights, unless another network or other weights are named."""
    weights = naming.get("weights")
    require(
        student is not None or not weights, "--weights are the student's. Give --model too, or use --teacher-weights."
    )
    return student is None or (not weights and teacher.card.architecture == {"source": "stockade", "name": student})


def ready(
    opened: Sequence[Model], for_features: bool, trainee: Trainee, device: torch.device
) -> tuple[tuple[Model, ...], list[str], list[str]]:
    """Frozen copies, then notes and warnings."""
    teachers, notes, doubts = list[Model](), list[str](), list[str]()
    for given in opened:
        teacher = frozen_copy(given, device)
        own = (note for note in given.card.notes if note not in trainee.notes)
        notes += [f"Teacher: {re.sub('--(weights|mean|std)', _FLAG, note)}" for note in own]
        if for_features:
            _count_classes(teacher, trainee.images[:2].pixels(device))
        else:
            teacher, more_notes, more_doubts = _for_answers(teacher, trainee, device)
            notes, doubts = notes + more_notes, doubts + more_doubts
        teachers.append(teacher)
    return tuple(teachers), notes, doubts


def _count_classes(teacher: nn.Module, probe: Tensor) -> int:
    try:
        return max(count_outputs(teacher, probe), 2)
    except InputError as error:
        raise InputError(f"Teacher: {error}") from error


def _for_answers(teacher: Model, trainee: Trainee, device: torch.device) -> tuple[Model, list[str], list[str]]:
    """The teacher as a source of logits for the student's images and classes, then notes and warnings."""
    name, probe, card = describe(teacher), trainee.images[:8].pixels(device), teacher.card
    sized = _Translated(teacher, card.framing.size if card.framing else None, None)
    classes = _count_classes(sized, probe)
    own, known = trainee.images.class_names, card.class_names
    matches = match_names(own, known) if own and known and own != known else []
    order = [match[0] for match in matches] if matches and all(len(match) == 1 for match in matches) else None
    require(
        order or classes == trainee.classes,
        f"The teacher {name} has {classes} classes, not {trainee.classes}. To carry its robustness to other classes, "
        "use a feature method, such as feature-map-distillation.",
    )
    notes = ["The teacher's classes were matched to the data's by name."] * bool(order)
    if sized.size not in (None, trainee.images.shape[1:]):
        notes.append(f"The teacher sees the images resized to its own {sized.size}.")
    logits = with_logits(teacher, F.interpolate(probe, sized.size or probe.shape[2:]))
    translated = Model(_Translated(logits, sized.size, order), replace(card, mean=None, std=None, logits=None)).eval()
    doubt = (
        f"The teacher {name} does little better than guessing on this data. Check the order of its classes, and "
        "--teacher-weights, --teacher-mean and --teacher-std."
    )
    return translated, notes, [] if knows_the_task(translated, trainee.images, device) else [doubt]
