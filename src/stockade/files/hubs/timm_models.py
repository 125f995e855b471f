"""`timm/resnet18.a1_in1k`, or `timm/resnet18` for its default weights."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from stockade.core.errors import import_extra, require
from stockade.core.model import Card, Framing
from stockade.files.checkpoints import Checkpoint
from stockade.files.hubs import OTHER_CROP, blaming, no_head, unknown_name


def describe(name: str) -> Card:
    name, config = _look_up(name)
    data = import_extra("timm.data", "timm")
    channels, height, width = config.input_size
    stretches = config.crop_mode == "squash" and config.crop_pct == 1
    notes = [] if stretches or config.crop_mode == "center" else [OTHER_CROP]

    subset = data.infer_imagenet_subset({"num_classes": config.num_classes})
    if config.num_classes and not subset:
        notes.append(f"timm/{name} has no ImageNet head. Check that its outputs are classes, not an embedding.")
    return Card(
        architecture={"source": "timm", "name": name},
        mean=tuple(config.mean),
        std=tuple(config.std),
        channels=channels,
        framing=Framing(
            size=(height, width),
            crop=None if stretches else config.crop_pct,
            interpolation=config.interpolation,
        ),
        class_names=tuple(data.ImageNetInfo(subset).label_descriptions()) if subset else None,
        notes=tuple(notes),
    )


def pretrained(name: str, card: Card, new_classes: int | None) -> nn.Module:
    name, config = _look_up(name)
    require(config.has_weights, f"timm publishes no weights for {name}. Give yours with --weights.")
    if not (config.num_classes or new_classes):
        raise no_head(f"timm/{name}")
    with blaming(f"The weights of timm/{name} could not be fetched", "Check the connection, or give --weights."):
        head = {} if config.num_classes else {"num_classes": new_classes}
        return import_extra("timm", "timm").create_model(name, pretrained=True, **head)


def restore(architecture: Mapping[str, Any], checkpoint: Checkpoint) -> nn.Module:
    name, config = _look_up(architecture["name"])
    heads = [config.classifier] if isinstance(config.classifier, str) else config.classifier or []
    # Without a head in the weights, the network still gets one, so that the load fails.
    classes = checkpoint.head_size(f"({'|'.join(map(re.escape, heads))})") or checkpoint.head_size() or 1000
    return checkpoint.load_into(import_extra("timm", "timm").create_model(name, pretrained=False, num_classes=classes))


def _look_up(name: str) -> tuple[str, Any]:
    """The name with its tag, and timm's record of it. Only listed names pass: timm would also open paths and URLs."""
    timm = import_extra("timm", "timm")
    builder, _, tag = name.partition(".")
    if not timm.is_model(builder) or (tag and name not in timm.list_models(builder, include_tags=True)):
        raise unknown_name("timm", name, timm.list_models(include_tags=bool(tag)))
    config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    return f"{builder}.{config.tag}" if config.tag else builder, config
