"""Every way of naming a model."""

import copy
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from stockade import zoo
from stockade.core.borrowing import unwrapped
from stockade.core.errors import InputError, first_line, require
from stockade.core.guarded import Guarded
from stockade.core.heads import resize_heads
from stockade.core.model import Card, Framing, Model
from stockade.core.user_code import load_attribute
from stockade.files.checkpoints import Checkpoint, read_checkpoint
from stockade.files.folder import CARD_FILE, WEIGHTS_FILE, complete, is_model_folder, read_card, read_json
from stockade.files.normalisation import PerChannel, per_channel, show
lazy from stockade.files.hubs import timm_models, torchvision_models, transformers_models

_NOT_NORMALISED = (
    "No mean or std is known, so the network was given pixels in [0, 1] as they are. "
    "If it was trained on normalised pixels, give --mean and --std."
)
_MAYBE_NORMALISED_TWICE = (
    "The network seems to hold a normalisation layer of its own, and the mean and std were applied before it. "
    "If that normalises twice, leave out --mean and --std."
)


@dataclass(frozen=True)
class Task:
    """What a network is about to be trained for."""

    shape: tuple[int, ...]  # channels, height, width
    classes: int


@dataclass(frozen=True)
class _Weights:
    checkpoint: Checkpoint
    card: Card | None  # that of the model folder which they came from
    folder: Path | None = None
    own_guards: Sequence[object] = ()


def load(
    model: str | Path | nn.Module,
    *,
    weights: str | Path | None = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    logits: str | int | None = None,
    guard: object = (),
    fresh_for: Task | None = None,
) -> Model:
    """A model that maps pixels in [0, 1] to logits, in eval mode on the CPU.

    A module given without `weights` is wrapped just as it is. With them it is copied, and never changed.

    Args:
        model: A module, a model folder, a built-in architecture, `torchvision/NAME`, `timm/NAME`, a Hugging Face
            name, a `save_pretrained` folder, or `file.py:factory`.
        weights: Safetensors, a PyTorch checkpoint (`file.pt:key` picks one of several), or a model folder.
        mean: Subtracted from the pixels, in place of any mean that came with the model.
        std: Divides them afterwards, in place of any that came with the model.
        logits: The key or position of the logits, where the network returns several tensors.
        guard: Any guards of your own that the model folder was made with, as `file.py:Class` or objects.
        fresh_for: For training only. It allows untrained weights, drawn from torch's global generator.
    """
    given = {"mean": per_channel("mean", mean), "std": per_channel("std", std)}
    if isinstance(model, nn.Module) and weights is None:
        model = unwrapped(model) if hasattr(unwrapped(model), "rejects") else model  # a wrapper would hide it
        loaded = model if isinstance(model, Model) else Model(model)
    else:
        devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        # Weights made in inference mode would give no gradients.
        with torch.random.fork_rng(devices, enabled=fresh_for is None), torch.inference_mode(False):
            own = tuple(guard) if isinstance(guard, list | tuple) else (guard,) * (guard is not None)
            loaded = _open(model, None if weights is None else _read_weights(weights, own), fresh_for, own).cpu().eval()
        _require_finite(loaded.network)

    card = _normalised(loaded, {name: values for name, values in given.items() if values is not None})
    if logits is not None:
        card = replace(card, logits=str(logits))
    return loaded if card == loaded.card else loaded.with_card(card)


def _open(model: object, weights: _Weights | None, task: Task | None, own_guards: Sequence[object]) -> Model:
    if isinstance(model, nn.Module):
        try:
            twin = copy.deepcopy(model)
        except (TypeError, RuntimeError) as error:
            raise InputError(
                f"The module cannot be copied to take the weights ({first_line(error)}). Load them into it yourself."
            ) from error
        return _open_module(twin, None, weights)
    if not isinstance(model, str | Path):
        raise InputError(f"The model must be a torch.nn.Module, a name or a path, not a {type(model).__name__}.")

    name, path = str(model), Path(model).expanduser()
    if match := re.fullmatch(r"(.+\.py):(\w+)", name):
        return _open_factory(match[1], match[2], weights, task)
    if isinstance(model, str) and zoo.knows(name):
        return _open_built_in(name, weights, task)
    if is_model_folder(path):
        return _open_folder(path, weights, own_guards)
    if (path / "config.json").is_file():
        return _open_published("transformers", str(path), weights, task)
    if isinstance(model, str) and (match := re.fullmatch(r"(\w[\w.-]*)/(\w[\w.-]*)", name)):
        if match[1] in ("torchvision", "timm"):
            return _open_published(match[1], match[2], weights, task)
        # Under a folder that exists it is a mistyped path, which must not fetch a stranger's model of that name.
        if not path.parent.is_dir() and path.suffix not in (".py", ".pt", ".pth", ".safetensors"):
            return _open_published("transformers", name, weights, task)
    raise _not_a_model(name, path)


def _open_module(module: nn.Module, architecture: Mapping[str, Any] | None, weights: _Weights | None) -> Model:
    model = module if isinstance(module, Model) else Model(module, Card(architecture=architecture))
    if weights is None:
        return model
    if weights.card is not None and weights.card.heads:
        classes = weights.checkpoint.head_size(re.escape(weights.card.heads[0]))
        require(classes, f"The weights lack their head {weights.card.heads[0]}. Copy the folder again.")
        resize_heads(model.network, weights.card.heads, classes or 0)
    extended = bool(model.edits) or isinstance(model, Guarded)
    return _with_weights(weights.checkpoint.load_into(model.network), model.card, weights, extended)


def _open_factory(file: str, attribute: str, weights: _Weights | None, task: Task | None) -> Model:
    name, factory = f"{file}:{attribute}", load_attribute(file, attribute)
    try:
        module = factory if isinstance(factory, nn.Module) else factory()
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{name} failed with {first_line(error)}. It must build the network when called with no arguments."
        ) from error
    require(isinstance(module, nn.Module), f"{name} gave a {type(module).__name__}. It must return a torch.nn.Module.")
    model = _open_module(module, {"source": "python", "name": name}, weights)
    if weights is None and task is None:
        note = f"No --weights were given, so the network is just as {name} made it: untrained, unless that loads some."
        model.card = _noting(model.card, note)
    return model


def _open_built_in(name: str, weights: _Weights | None, task: Task | None) -> Model:
    architecture = {"source": "stockade", "name": name}
    if weights is not None:
        network = _restore(architecture, weights.checkpoint)
        channels = next((weight.shape[1] for weight in network.parameters() if weight.ndim == 4), None)
        return _with_weights(network, Card(architecture=architecture, channels=channels), weights)
    if task is None:
        raise InputError(
            f"{name} is a built-in architecture, and untrained. Give --weights, or train it first. "
            f"(For a folder of that name, write ./{name})"
        )
    channels, height, width = task.shape
    network = zoo.build(name, channels=channels, size=(height, width), classes=task.classes)
    return Model(network, Card(architecture=architecture, channels=channels, framing=Framing(size=(height, width))))


def _open_folder(folder: Path, weights: _Weights | None, own_guards: Sequence[object]) -> Model:
    card = read_card(folder)
    if card.architecture is None or card.architecture["source"] == "python":
        factory = "file.py:factory" if card.architecture is None else card.architecture["name"]
        raise InputError(
            f"{folder} holds the weights of a network defined in Python, and a folder never makes code run. "
            f"Name the code yourself: --model {shlex.quote(factory)} --weights {shlex.quote(str(folder))}"
        )
    weights = weights or _read_weights(folder, own_guards)
    extended = bool(read_json(folder / CARD_FILE).keys() & {"edits", "guards"})
    return _with_weights(_restore(card.architecture, weights.checkpoint), card, weights, extended)


def _open_published(source: str, name: str, weights: _Weights | None, task: Task | None) -> Model:
    library = _library(source)
    card = library.describe(name)
    if weights is None:
        return Model(library.pretrained(name, card, task and task.classes), card)
    return _with_weights(library.restore(card.architecture, weights.checkpoint), card, weights)


def _restore(architecture: Mapping[str, Any], checkpoint: Checkpoint) -> nn.Module:
    if architecture["source"] == "stockade":
        return checkpoint.load_into(zoo.build_fitting(architecture["name"], checkpoint.state))
    return _library(architecture["source"]).restore(architecture, checkpoint)


def _library(source: str) -> ModuleType:
    return {"timm": timm_models, "torchvision": torchvision_models, "transformers": transformers_models}[source]


def _read_weights(weights: str | Path, own_guards: Sequence[object]) -> _Weights:
    require(isinstance(weights, str | Path), f"weights must be a path, not a {type(weights).__name__}.")
    path = Path(weights).expanduser()
    # The weights of a model folder are never parted from their normalisation.
    folder = path.parent if path.name == WEIGHTS_FILE else path
    if is_model_folder(folder):
        card = read_card(folder)
        return _Weights(read_checkpoint(folder / WEIGHTS_FILE), card, folder, own_guards)
    if path.is_dir():
        raise _not_a_model_folder(path)
    return _Weights(read_checkpoint(weights), None)


def _with_weights(network: nn.Module, card: Card, weights: _Weights, extended: bool = False) -> Model:
    """The model for a network that was given `weights`, where `card` and any edits or guards go with other ones."""
    if weights.card is not None and weights.folder is not None:
        card = replace(weights.card, architecture=card.architecture)
        return complete(weights.folder, network, card, weights.own_guards)
    require(
        not extended, "The model is edited or guarded, and a weights file holds neither. Give a folder as --weights."
    )

    card, origin = replace(card, history={}), weights.checkpoint.origin
    if card.mean is None and card.std is None:
        card = _noting(card, _NOT_NORMALISED)
    else:
        size = "any size" if card.framing is None else " x ".join(map(str, card.framing.size))
        card = _noting(
            card,
            f"{origin} does not say how images were prepared. The named model's own way was assumed: "
            f"{size}, mean {show(card.mean)}, std {show(card.std)}.",
        )
    if card.class_names is not None:
        outputs = [len(layer.weight) for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        if outputs[-1:] == [len(card.class_names)]:
            card = _noting(card, f"{origin} names no classes. The named model's own, in their order, were assumed.")
        else:
            card = replace(card, class_names=None)
    return Model(network, card)


def _normalised(model: Model, given: dict[str, Any]) -> Card:
    """The model's card with the caller's mean and std in place of its own, and notes where either may be wrong."""
    card = model.card
    if given:
        card = replace(card, **given, notes=tuple(note for note in card.notes if note != _NOT_NORMALISED))
        if any(_normalises(layer) for layer in model.network.modules()):
            card = _noting(card, _MAYBE_NORMALISED_TWICE)
    elif card.mean is None and card.std is None:
        library = type(model.network).__module__.partition(".")[0]
        if library in ("timm", "torchvision", "transformers"):
            card = _noting(card, _NOT_NORMALISED)

    for name, values, own in (("mean", card.mean, model.card.mean), ("std", card.std, model.card.std)):
        if own is not None and values != own:
            card = _noting(card, f"The given {name} {show(values)} replaced the model's own {show(own)}.")
        if values is not None and card.channels is not None:
            require(
                len(values) in (1, card.channels),
                f"{name} has {len(values)} values, but the model takes {card.channels} channel(s). "
                "Give one value, or one for each channel.",
            )
    return card


def _normalises(layer: nn.Module) -> bool:
    if isinstance(layer, Model):
        return layer.mean is not None or layer.std is not None
    return re.search("normali[sz]", type(layer).__name__, re.IGNORECASE) is not None


def _noting(card: Card, note: str) -> Card:
    return card if note in card.notes else replace(card, notes=(*card.notes, note))


def _require_finite(network: nn.Module) -> None:
    # Other buffers are left alone: attention masks, for one, hold infinities on purpose.
    statistics = [(name, value) for name, value in network.named_buffers() if "running_" in name]
    for name, value in (*network.named_parameters(), *statistics):
        require(
            nn.parameter.is_lazy(value) or value.isfinite().all(),
            f"The weights hold NaN or infinite values (in {name}), as after a training run that diverged. "
            "Use an earlier checkpoint.",
        )


def _not_a_model(name: str, path: Path) -> InputError:
    if path.is_dir():
        return _not_a_model_folder(path)
    if path.suffix == ".py":
        return InputError(f"Name the function or class that builds the network too: --model {name}:factory")
    if path.is_file():
        return InputError(f"{name} is a file. Give it as --weights, and name its architecture with --model.")
    return InputError(
        f"There is no folder or model {name!r}. Check the path, or name file.py:factory, torchvision/NAME, timm/NAME, "
        f"a Hugging Face OWNER/NAME, or one of {', '.join(zoo.NAMES)}."
    )


def _not_a_model_folder(path: Path) -> InputError:
    if is_model_folder(path / "model"):
        return InputError(f"{path} is not a model folder. Did you mean {path / 'model'}?")
    if (path / "config.json").is_file():
        return InputError(f"{path} is a save_pretrained folder. Give it as --model, without --weights.")
    return InputError(f"{path} is not a model folder: it holds neither stockade.json nor config.json. Check the path.")
