"""Opening the network that a thief trains."""

from pathlib import Path

import torch

from stockade.backdoors.encoders.adapter import as_encoder
from stockade.commands.inputs import (
    HEADLESS,
    ModelName,
    Naming,
    frozen_copy,
    open_model,
)
from stockade.commands.trainee import check_changeable, describing, is_untrained
from stockade.core.errors import InputError, require
from stockade.core.guarded import Guarded
from stockade.core.images import Images
from stockade.core.model import Card, Model
from stockade.core.subject import count_outputs
from stockade.extraction.substitute import Substitute
from stockade.extraction.transfer import TransferExtraction
from stockade.files.models import Task
from stockade.training.edits import attach_edit


def open_substitute(
    name: ModelName, weights: str | Path | None, attack: object, images: Images, classes: int, device: torch.device
) -> Substitute:
    options = attack if isinstance(attack, TransferExtraction) else TransferExtraction()
    naming, probe = Naming(weights=weights), images[:64]
    if pretrained := not is_untrained(name, naming):
        try:
            model = frozen_copy(open_model(name, naming, HEADLESS), device)
        except InputError as error:  # --weights are the victim's
            raise InputError(f"The substitute: {str(error).replace('--weights', '--substitute-weights')}") from error
        require(not isinstance(model, Guarded), "The substitute has guards. Give a bare model.")
        check_changeable(model)
        model = _transferred(model, options.size, probe, classes, device)
    else:
        model = open_model(name, naming, Task(images.shape, classes)).to(device)
    recipe = options.recipe(model, pretrained)
    return Substitute(describing(model, images), pretrained and options.frozen, recipe, options.epochs, probe, device)


def _transferred(model: Model, side: int | None, images: Images, classes: int, device: torch.device) -> Model:
    """By default a large encoder sees small images at 64 pixels. One that takes only its own size gets that."""
    card, channels = model.card, model.card.channels or images.shape[0]
    own = card.framing.size if card.framing else images.shape[1:]
    size = (
        (side, side)
        if side
        else tuple(min(max(ours, 64), its) for ours, its in zip(images.shape[1:], own, strict=True))
    )
    try:
        count_outputs(model, torch.rand(2, channels, *size, device=device))
    except InputError:
        if side or size == own:
            raise
        size = own
    probe = torch.rand(2, channels, *size, device=device)
    encoder = as_encoder(model, probe)[0]
    layout = {"size": list(size), "channels": channels, "mean": list(card.mean or [0]), "std": list(card.std or [1])}
    layout |= {"features": count_outputs(encoder, probe), "classes": classes}
    plain = Card(architecture=card.architecture, logits=encoder.card.logits, heads=card.heads)
    attach_edit(TransferExtraction(), whole := encoder.with_card(plain), layout, device)
    return whole
