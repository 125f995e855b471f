"""Opening a model and data for training: from scratch, or to fine-tune, with a new head if the classes differ."""

from dataclasses import dataclass, replace

import torch

from stockade import zoo
from stockade.backdoors.encoders.adapter import as_encoder, is_encoder
from stockade.commands.inputs import HEADLESS, ModelName, Naming, open_images, open_labelled, open_model
from stockade.core.borrowing import copy_of, unwrapped
from stockade.core.classifier import Classifier
from stockade.core.errors import InputError, require
from stockade.core.guarded import Guarded
from stockade.core.heads import find_heads, resize_heads
from stockade.core.images import Images
from stockade.core.model import Framing, Model
from stockade.core.subject import count_outputs
from stockade.files.class_names import match_names
from stockade.files.labels import are_other_numbers
from stockade.files.models import Task
from stockade.training.job import with_logits
from stockade.training.objectives.dpa import Votes


@dataclass(frozen=True, eq=False)
class Trainee:
    model: Model  # our own copy, whose card describes the data
    images: Images
    classes: int
    pretrained: bool = False
    knows_task: bool = False
    notes: tuple[str, ...] = ()


def open_trainee(
    name: ModelName, data: object, naming: Naming, seed: int, device: torch.device, blind: bool = False
) -> Trainee:
    """If `blind`, no choice depends on what the images show."""
    if is_untrained(name, naming):
        images = open_labelled(data, naming, seed, None)
        return Trainee(fresh_model(name, images, naming, device), images, class_count(images))

    model = _own_copy(name, naming, device)
    if is_encoder(model):  # fine-tuned whole, under a new head
        del model.edits[-1]
    require(any(True for _ in model.parameters()), "The model has no weights to train.")
    known = model.card.class_names
    numbered = known is not None and are_other_numbers(known)
    images = open_labelled(data, naming, seed, model.card if numbered else replace(model.card, class_names=None))
    probe = torch.rand(8, *images.shape, device=device) if blind else images[:8].pixels(device)
    classes, own = max(count_outputs(model, probe), 2), class_count(images)

    matches = match_names(images.class_names, known) if images.class_names and known else []
    by_name = bool(matches) and all(len(match) == 1 for match in matches)
    if by_name and images.labels is not None:
        images = replace(images, labels=torch.tensor(matches)[images.labels, 0], class_names=known)
    unnamed = images.class_names is None
    fitting = by_name or own == classes or (unnamed and own < classes)
    knows = fitting and not blind and knows_the_task(model, images, device)
    notes = [*model.card.notes]
    if by_name or knows or (own == classes and not matches):
        images = replace(images, class_names=images.class_names or known)
    else:
        require(
            not any(edit.reads_logits for edit in model.edits),
            "The data has other classes than the model, whose cas heads or ensemble members are tied to the old ones.",
        )
        heads, classes = find_heads(model, probe), own
        resize_heads(model.network, heads, own)
        require(
            count_outputs(model, probe) == own, "The model's head could not be replaced. Give it a new one yourself."
        )
        model.card = replace(model.card, heads=tuple(heads))
        notes.append(f"The data's classes are not the model's, so {heads[0]} became a new head for {own} classes.")
    pretrained = knows or _is_pretrained(model, naming)
    return Trainee(describing(model, images), images, classes, pretrained, knows, tuple(notes))


def open_encoder_trainee(
    name: ModelName, data: object, naming: Naming, seed: int, device: torch.device, blind: bool = False
) -> Trainee:
    """The images need no labels, and any that they have are their own affair."""
    if is_untrained(name, naming):
        images = open_images(data, naming, seed, None)
        model = open_model(name, naming, Task(images.shape, 2)).to(device).eval()
    else:
        model = _own_copy(name, naming, device)
        images = open_images(data, naming, seed, replace(model.card, class_names=None))
    encoder, notes = as_encoder(
        model, torch.rand(2, *images.shape, device=device) if blind else images[:2].pixels(device)
    )
    classes = 0 if images.labels is None else int(images.labels.max()) + 1
    pretrained = _is_pretrained(model, naming)
    return Trainee(describing(encoder, images), images, classes, pretrained, notes=(*model.card.notes, *notes))


def open_headless_trainee(
    name: ModelName, data: object, naming: Naming, seed: int, device: torch.device, blind: bool = False
) -> Trainee:
    """An encoder, and labelled images for its new head."""
    trainee = open_encoder_trainee(name, data, naming, seed, device, blind)
    require(trainee.classes, "A head needs labels. Give a folder of class folders, a CSV, or (images, labels).")
    return replace(trainee, classes=class_count(trainee.images))


def is_untrained(name: object, naming: Naming) -> bool:
    return isinstance(name, str) and zoo.knows(name) and naming.get("weights") is None


def why_unchangeable(model: Model) -> str | None:
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in model.modules()):
        return "A TorchScript model cannot be changed. Give its Python class and its weights."
    if any(isinstance(edit, Votes) for edit in model.edits):
        return "The model was trained with dpa, and changing it would void its certificate. Train a new one."
    return None


def check_changeable(model: Model) -> None:
    if why := why_unchangeable(model):
        raise InputError(why)


def _own_copy(name: ModelName, naming: Naming, device: torch.device) -> Model:
    model = copy_of(open_model(name, naming, HEADLESS)).to(device).float().eval()
    require(not isinstance(model, Guarded), "The model has guards, which fit its present weights. Train the bare one.")
    check_changeable(model)
    model.network = unwrapped(model.network)
    return model if any(weight.requires_grad for weight in model.parameters()) else model.requires_grad_()


def _is_pretrained(model: Model, naming: Naming) -> bool:
    published = (model.card.architecture or {}).get("source") in ("torchvision", "timm", "transformers")
    if published or model.card.history or naming.get("weights") is not None:
        return True
    # A module or a factory may be trained too. Batch norm says so; without one, a head for other classes does.
    variances = [value for name, value in model.named_buffers() if name.endswith("running_var")]
    return any((value != 1).any() for value in variances) if variances else bool(model.card.heads)


def fresh_model(name: ModelName, images: Images, naming: Naming, device: torch.device) -> Model:
    return describing(open_model(name, naming, Task(images.shape, class_count(images))).to(device), images)


def describing(model: Model, images: Images) -> Model:
    """The same model, whose card now says how these images were read."""
    framing = replace(model.card.framing or Framing(size=(0, 0)), size=(images.shape[1], images.shape[2]))
    model.card = replace(model.card, channels=images.shape[0], framing=framing, class_names=images.class_names)
    return model


def class_count(images: Images) -> int:
    assert images.labels is not None
    classes = len(images.class_names or range(int(images.labels.max()) + 1))
    require(classes >= 2, "The data has only one class, and a classifier needs at least two.")
    require(classes <= 100_000, f"The labels go up to {classes - 1}. Number the classes from 0, without gaps.")
    return classes


def knows_the_task(model: Model, images: Images, device: torch.device) -> bool:
    """Whether it does clearly better, on a sample, than always naming the commonest class."""
    sample = images[torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[:64]]
    assert sample.labels is not None
    pixels = sample.pixels(device)
    answers = Classifier(with_logits(model, pixels[:8]), batch_size=8)(pixels).argmax(1).cpu()
    guessing = sample.labels.bincount().max() / len(sample)
    return bool((answers == sample.labels).float().mean() > guessing + (1 - guessing) / 4)
