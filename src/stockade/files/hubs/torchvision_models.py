"""`torchvision/resnet50`, or with a choice of weights `torchvision/resnet50.IMAGENET1K_V1`."""

import re
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

from torch import nn
lazy from torchvision import models
lazy from torchvision.models import get_model

from stockade.core.model import Card, Framing
from stockade.files.checkpoints import Checkpoint
from stockade.files.hubs import blaming, crop_share, unknown_name


def describe(name: str) -> Card:
    builder, weights = _look_up(name)
    transform = weights.transforms()
    (size,), (resized,) = transform.crop_size, transform.resize_size
    return Card(
        architecture={"source": "torchvision", "name": f"{builder}.{weights.name}"},
        mean=tuple(transform.mean),
        std=tuple(transform.std),
        channels=3,
        framing=Framing(size=(size, size), crop=crop_share(size, resized), interpolation=transform.interpolation.value),
        class_names=tuple(weights.meta["categories"]),
    )


def pretrained(name: str, card: Card, new_classes: int | None) -> nn.Module:
    builder, weights = _look_up(name)
    fix = f"Check the connection, or fetch {weights.url} and give it as --weights."
    with blaming(f"The weights of torchvision/{name} could not be fetched", fix), redirect_stdout(sys.stderr):
        return get_model(builder, weights=weights, progress=sys.stderr.isatty())


def restore(architecture: Mapping[str, Any], checkpoint: Checkpoint) -> nn.Module:
    builder, weights = _look_up(architecture["name"])
    options: dict[str, Any] = {"num_classes": checkpoint.head_size() or 1000}
    # torchvision adapts these three families to their published weights only when it fetches those itself.
    if builder in ("googlenet", "inception_v3"):
        has_aux = any(name.lower().startswith("aux") for name in checkpoint.state)
        options |= {"transform_input": True, "aux_logits": has_aux, "init_weights": False}
    elif builder.startswith("vit_"):
        options["image_size"] = weights.transforms().crop_size[0]
    elif builder.startswith("densenet"):
        state = {re.sub(r"\.(norm|conv)\.([12])\.", r".\1\2.", name): value for name, value in checkpoint.state.items()}
        checkpoint = Checkpoint(state, checkpoint.origin)
    return checkpoint.load_into(get_model(builder, weights=None, **options))


def _look_up(name: str) -> tuple[str, Any]:
    builder, _, tag = name.partition(".")
    classifiers = models.list_models(models)
    if builder not in classifiers:
        raise unknown_name("torchvision", name, classifiers)
    published = models.get_model_weights(builder).__members__
    weights = published.get(tag.upper() or "DEFAULT")
    if weights is None:
        raise unknown_name("torchvision", name, (f"{builder}.{tag}" for tag in published))
    return builder, weights
