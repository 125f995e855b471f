"""What `scan`, `repair` and `plant` share: a model and a few images, labelled or not, made ready for a search."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from stockade.backdoors.encoders.adapter import as_encoder, is_encoder
from stockade.backdoors.finding import TIME_RAN_OUT, Finding, Scanner
from stockade.backdoors.suspect import Suspect, answers
from stockade.commands.holding_out import distinct, shuffled
from stockade.commands.inputs import HEADLESS, ModelName, Naming, frozen_copy, input_settings, open_images, open_model
from stockade.commands.trainee import is_untrained
from stockade.core import catalogue
from stockade.core.errors import InputError, require
from stockade.core.guarded import Guarded
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.core.outputs import OutputKind
from stockade.core.progress import Deadline, OutOfTime
from stockade.core.ranks import require_one_process
from stockade.core.subject import Subject, count_outputs
from stockade.files.folder import CARD_FILE, is_model_folder, read_card, read_json
from stockade.reports.robustness import NEAR_CHANCE, percent

FEWEST_IMAGES = 10
OUT_OF_TIME = Finding(verdict="inconclusive", reason=TIME_RAN_OUT)
_MOST_IMAGES, _MOST_VALUES = 2500, 2**27  # that a scan uses; it holds them in memory as floats


@dataclass(frozen=True, eq=False)
class Opened:
    model: Model  # our own frozen copy, without guards
    subject: Subject
    images: Images  # in random order, and without copies; empty if none were given
    labelled: bool  # whether the labels are the user's, and not the model's answers
    settings: dict[str, Any]
    notes: list[str]
    doubts: list[str]  # reasons to think that model and images do not belong together
    seed: int
    device: torch.device
    outputs: OutputKind | None  # as the user gave it
    guarded: bool

    @property
    def classes(self) -> int:
        return self.subject.judge.readout.classes

    @property
    def is_encoder(self) -> bool:
        return is_encoder(self.model)


def choose_method[Role](
    method: object, role: str, protocol: type[Role], model: ModelName, naming: Naming, encoder: bool, default: str
) -> tuple[Role, bool]:
    """A scanner or a repair, and whether the model is taken as an encoder. `default` is that for a classifier."""
    encoder = encoder or is_saved_encoder(model, naming.get("weights"))
    defaults = {"scanner": "encoder-scan", "repair": "encoder-repair"}
    chosen = catalogue.resolve(
        method or (defaults[role] if encoder else default), f"{role} or encoder-{role}", protocol
    )
    name = catalogue.id_of(chosen)
    require(
        not encoder or name not in catalogue.ids(role),
        f"{name} needs classes, and an encoder has none. Use {' or '.join(catalogue.ids(f'encoder-{role}'))}.",
    )
    return chosen, encoder or name in catalogue.ids(f"encoder-{role}")


def is_saved_encoder(*names: object) -> bool:
    for name in names:
        if isinstance(name, str | Path) and is_model_folder(folder := Path(name).expanduser()):
            read_card(folder)  # checks its form
            return [edit["id"] for edit in read_json(folder / CARD_FILE).get("edits", [])][-1:] == ["encoder"]
    return any(isinstance(name, Model) and is_encoder(name) for name in names)


def open_suspect(
    name: ModelName,
    data: object,
    naming: Naming,
    seed: int,
    device: torch.device,
    outputs: OutputKind | None = None,
    tune: bool = True,
    most: int | None = _MOST_IMAGES,
    encoder: bool = False,
) -> Opened:
    """Call it inside `isolated`. It takes a sample of `most` images, unless the options ask for another.

    As an `encoder` the model answers with its features, and every image has the label 0.
    """
    require_one_process("This command")
    opened, notes = open_model(name, naming, HEADLESS if encoder else None), list[str]()
    if isinstance(opened, Guarded):
        notes.append("The model's guards were left out: a backdoor lies in its weights.")
    model = frozen_copy(opened.unguarded() if isinstance(opened, Guarded) else opened, device)
    if data is None:
        probe = _stand_ins(model, naming.get("size"), device)
        images = replace(probe[:0], labels=torch.zeros(0, dtype=torch.long), class_names=model.card.class_names)
    else:
        sample: Naming = {} if naming.get("limit") or naming.get("first") else {"limit": most}
        card = replace(model.card, class_names=None) if encoder else model.card
        probe = images = open_images(data, naming | sample, seed, card, None if encoder else model)
    settings = input_settings(name, opened, data, images, naming)
    if encoder:
        require(not is_untrained(name, naming), f"{name} is a built-in architecture, and untrained. Give --weights.")
        model, more = as_encoder(model, probe[:2].pixels(device))
        images = replace(images, labels=torch.zeros(len(images), dtype=torch.long), class_names=None)
        notes, outputs = notes + more, "logits"
    subject = Subject.prepare(model, probe, device, outputs=outputs, tuning=tune)
    subject, doubts = subject.bare or subject, list[str]()
    require(
        subject.gradient_error is None,
        f"A search for triggers needs the model's gradients, and they failed with {subject.gradient_error}.",
    )
    classes, labelled = subject.judge.readout.classes, images.labels is not None
    names = images.class_names or model.card.class_names
    images = replace(images, class_names=names if names and len(names) == classes else None)
    if data is not None:
        read, images = len(images), shuffled(distinct(images), seed)
        notes += [f"{read - len(images):,} images were left out, since they are copies of others."] * (
            len(images) < read
        )
        require(len(images) >= FEWEST_IMAGES, f"This needs {FEWEST_IMAGES} different images, and got {len(images)}.")
        if encoder:
            features = subject.tuned(images[:32].pixels(device))
            doubts = ["The encoder gives all images the same features."] * features.allclose(features[0], atol=1e-6)
        else:
            said = answers(subject.tuned, images[:500] if labelled else images, device)
            doubts = doubts_about_answers(said, images[:500].labels, classes)
        if not labelled:
            images = replace(images, labels=said)
            notes.append("The images have no labels, so the model's own answers stand in for them.")
    settings |= {"seed": seed, "device": str(device), "outputs": subject.judge.readout.kind}
    settings |= {"tuning": list(subject.levers), "images_used": len(images)}
    notes = [*opened.card.notes, *images.notes, *notes]
    return Opened(
        model, subject, images, labelled, settings, notes, doubts, seed, device, outputs, isinstance(opened, Guarded)
    )


def doubts_about_answers(said: torch.Tensor, labels: torch.Tensor | None, classes: int) -> list[str]:
    check = "Check the weights, and that --mean and --std are applied exactly once."
    if labels is not None and (right := (said == labels).float().mean().item()) <= 0.1 + 0.9 / classes:
        return [f"{NEAR_CHANCE}, at {percent(right)}. {check} Check the order of the classes too."]
    if (share := said.bincount().max().item() / len(said)) >= 0.9:
        return [f"The model gives {percent(share)} of the images the same answer. {check} Give images of many classes."]
    return []


def _stand_ins(model: Model, size: int | Sequence[int] | None, device: torch.device) -> Images:
    """Noise in the shape that the model takes."""
    size = size or (model.card.framing.size if model.card.framing else None)
    if not size:
        raise InputError("Without --data the size of the images is unknown. Give --size, as in --size 32.")
    sides = (int(size),) * 2 if isinstance(size, Integral) else tuple(size)  # type: ignore[arg-type]
    require(len(sides) == 2 and 0 < min(sides) <= max(sides) <= 4096, f"--size lies between 1 and 4096, not {size}.")
    first = next((layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)), None)
    channels = model.card.channels or (first.in_channels if first else len(model.card.mean or [0]))
    noise = torch.rand(16, channels, *sides)
    count_outputs(model, noise[:2].to(device))
    return Images.of(noise, None)


def as_suspect(opened: Opened, deadline: Deadline, images: Images | None = None, model: Model | None = None) -> Suspect:
    """With these of its images, or with another model in its place. A quarter of the images is held out."""
    images, subject = images or opened.images, opened.subject
    images = images[: min(_MOST_IMAGES, max(_MOST_VALUES // math.prod(images.shape), 64))]
    if model is not None:
        probe = images or Images.of(torch.rand(16, *images.shape), None)
        model = as_encoder(model, probe[:2].pixels(opened.device))[0] if opened.is_encoder else model
        subject = Subject.prepare(
            model, probe, opened.device, outputs=opened.outputs, tuning=bool(opened.subject.levers)
        )
        subject = subject.bare or subject
        require(subject.gradient_error is None, f"A reference model's gradients failed with {subject.gradient_error}.")
        require(subject.judge.readout.classes == opened.classes, "A reference model has another number of classes.")
    relabel = images and not opened.is_encoder and (opened.labelled or model is not None)
    return Suspect(
        model=model or opened.model,
        subject=subject.until(deadline),
        shape=images.shape,
        sample=lambda: replace(images, labels=answers(subject.tuned, images, opened.device)) if relabel else images,
        seed=opened.seed,
        device=opened.device,
    )


def examined(scanner: Scanner, suspect: Suspect) -> Finding:
    if suspect.images and not is_encoder(suspect.model) and len(suspect.labels.unique()) < 2:
        return Finding(verdict="inconclusive", reason="The model gives all the images the same answer.")
    try:
        found = scanner.scan(suspect)
    except OutOfTime:
        return OUT_OF_TIME
    require(isinstance(found, Finding), f"{catalogue.id_of(scanner)}.scan must return a Finding.")
    return found
