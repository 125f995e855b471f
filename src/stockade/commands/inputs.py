"""Opening the model and data that a command was given, and recording what they were."""

import platform
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import nn

import stockade
from stockade.backdoors.encoders.adapter import is_encoder
from stockade.core import catalogue
from stockade.core.borrowing import copy_of, unwrapped
from stockade.core.errors import InputError, require
from stockade.core.images import Images
from stockade.core.model import Card, Model
from stockade.core.subject import count_outputs
from stockade.core.threats import Linf, Threat
from stockade.files.data import read_images
from stockade.files.models import Task, load
from stockade.files.normalisation import PerChannel

ModelName = str | Path | nn.Module
HEADLESS = Task((), 2)  # lets a backbone without a head open. The head that it gets is replaced, or never read


class Naming(TypedDict, total=False):
    """The options that complete the naming of a model (docs/models.md) and of data (docs/data.md)."""

    weights: str | Path | None
    mean: PerChannel | None
    std: PerChannel | None
    logits: str | int | None
    guard: object
    classes: str | Path | Sequence[str] | None
    size: int | tuple[int, int] | None
    limit: int | None
    first: int | None


def check_options(options: Naming, known: type) -> None:
    unknown = sorted(options.keys() - known.__annotations__.keys())
    require(not unknown, f"There is no option {', '.join(unknown)}. Check the spelling.")


def check_seed(seed: object) -> int:
    if not isinstance(seed, Integral):
        raise InputError(f"The seed must be a whole number, not {seed!r}.")
    return int(seed)


def check_gate(min_robust: float | None) -> None:
    require(
        min_robust is None or 0 <= min_robust <= 1,
        f"min-robust is a share between 0 and 1, not {min_robust}. For 40%, write 0.4.",
    )


def listed(given: object) -> list[Any]:
    """One value where several may be given."""
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def open_model(model: ModelName, naming: Naming, fresh_for: Task | None = None) -> Model:
    options: dict[str, Any] = {name: naming.get(name) for name in ("weights", "mean", "std", "logits", "guard")}
    opened = load(model, **options, fresh_for=fresh_for)
    require(
        fresh_for or not is_encoder(opened),
        "The model is an encoder, and names no classes. Give it a head first: stockade train --method linear-probe",
    )
    return opened


def frozen_copy(model: Model, device: torch.device) -> Model:
    """In eval mode and float32, for learning from; its layers have the names that they are saved under."""
    copy = copy_of(model).to(device).float().eval().requires_grad_(False)
    copy.network = unwrapped(copy.network)
    return copy


def with_training_noise(method: Any, model: Model) -> Any:
    """Randomized smoothing takes its sigma from the model's guard or its training, unless it has one."""
    if catalogue.id_of(method) != "randomized-smoothing" or method.sigma is not None:
        return method
    guards = [guard.method for guard in getattr(model, "guards", ()) if isinstance(guard.method, type(method))]
    addons = model.card.history.get("addons")
    texts = [
        text
        for text in listed(addons)
        if isinstance(text, str) and re.fullmatch("gaussian-noise:sigma=[0-9.e-]+", text)
    ]
    known: list[Any] = [*guards, *(catalogue.resolve(text, "training-addon", object) for text in texts)]
    return replace(method, sigma=known[0].sigma if known else method.size)


def open_images(data: object, naming: Naming, seed: int, card: Card | None, model: Model | int | None = None) -> Images:
    """Any labels are checked against the class count of `model`, which must be in eval mode, or is that count."""

    def count_classes(shape: tuple[int, ...]) -> int:
        if not isinstance(model, Model):
            return model or 0
        device = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
        return max(count_outputs(model, torch.full((2, *shape), 0.5, device=device)), 2)

    options: dict[str, Any] = {name: naming.get(name) for name in ("classes", "size", "limit", "first")}
    if isinstance(options["size"], Integral):
        options["size"] = (options["size"],) * 2
    return read_images(data, card=card, seed=seed, count_classes=None if model is None else count_classes, **options)


def open_labelled(
    data: object, naming: Naming, seed: int, card: Card | None, model: Model | int | None = None
) -> Images:
    images = open_images(data, naming, seed, card, model)
    require(
        images.labels is not None,
        "The data has no labels, and accuracy needs them. Give a folder of class folders, a CSV, or (images, labels).",
    )
    return images


def class_index(target: int | str, names: Sequence[str] | None, classes: int) -> int:
    if isinstance(target, str) and names and names.count(target) == 1:
        return names.index(target)
    require(
        str(target).isdecimal() and int(target) < classes,
        f"The target {target!r} is not one of the model's classes. Give a class name, or 0 to {classes - 1}.",
    )
    return int(target)


def check_threat(threat: object, norms: Sequence[str], method: str, needs_eps: bool = True) -> Threat:
    if not isinstance(threat, Threat):
        raise InputError(f"{method} needs a threat, such as --eps 8/255 or stockade.Linf(8 / 255), not {threat!r}.")
    require(threat.norm in norms, f"{method} has no {threat.norm} form. Choose --norm from: {', '.join(norms)}.")
    require(threat.bounded or not needs_eps, f"{method} needs a budget. Give --eps, as in --eps 8/255.")
    return threat


def usual_threat(images: Images) -> Threat:
    """The budgets of the papers on MNIST and on CIFAR-10."""
    return Linf(0.3 if images.shape[0] == 1 and max(images.shape[1:]) <= 32 else 8 / 255)


def describe(value: object) -> Any:
    """A path or name as it was given, and anything held in memory by its type."""
    if value is None or isinstance(value, str | Path):
        return value and str(value)
    if isinstance(value, Model):
        return (value.card.architecture or {}).get("name") or describe(value.network)
    return f"<{type(value).__name__}>"


def input_settings(
    name: ModelName | None, model: Model | None, data: object, images: Images, naming: Naming
) -> dict[str, Any]:
    classes, card = naming.get("classes"), Card() if model is None else model.card
    return {
        "model": describe(name),
        "weights": describe(naming.get("weights")),
        "weights_sha256": model and model.digest(),
        "mean": card.mean,
        "std": card.std,
        "logits": card.logits,
        "framing": card.framing and asdict(card.framing),
        "data": describe(data),
        "data_sha256": images.digest(),
        "image_shape": images.shape,
        "classes": describe(classes) if isinstance(classes, str | Path | None) else list(map(str, classes)),
        "size": naming.get("size") and images.shape[1:],
        "limit": naming.get("limit") and len(images),
        "first": naming.get("first") and len(images),
        "versions": {"stockade": stockade.__version__, "torch": torch.__version__, "python": platform.python_version()},
    }
