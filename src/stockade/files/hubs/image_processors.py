"""A transformers image processor, restated as a framing, a mean and a standard deviation."""

import re
from typing import Any

lazy import numpy as np
lazy from PIL.Image import Resampling

from stockade.core.errors import require
from stockade.core.model import Card, Framing
from stockade.files.hubs import OTHER_CROP, crop_share
from stockade.files.normalisation import LARGEST_PLAUSIBLE, per_channel

# Each is tested against transformers itself. Others flip channels, pad or cut patches, which a card cannot say.
FAMILIES = (
    *("Beit", "Bit", "CLIP", "ConvNext", "DeiT", "EfficientNet", "Levit"),
    *("MobileNetV1", "MobileNetV2", "PoolFormer", "Pvt", "Segformer", "Siglip", "ViT"),
)


def describe_processor(processor: Any) -> Card:
    family = re.sub(r"ImageProcessor.*", "", type(processor).__name__)
    _require_supported(family in FAMILIES and not getattr(processor, "do_pad", False), processor)
    mean, std = _normalisation(processor, family)
    framing, notes = _framing(processor, family)
    return Card(mean=per_channel("mean", mean), std=per_channel("std", std), framing=framing, notes=notes)


def _normalisation(processor: Any, family: str) -> tuple[list[float], list[float]]:
    mean, std = np.zeros(1), np.ones(1)
    if processor.do_normalize:
        mean, std = np.array(processor.image_mean, ndmin=1), np.array(processor.image_std, ndmin=1)
    # People turn rescaling off both for models that take 0 to 255, and because their images are scaled already.
    require(
        processor.do_rescale or mean.max() > LARGEST_PLAUSIBLE,
        "preprocessor_config.json turns do_rescale off, which leaves the pixel range open. Turn it on, with a "
        "rescale_factor of 0.00392156862745098 if the model was given pixels in [0, 1], or of 1 for 0 to 255.",
    )
    if family == "EfficientNet":
        if processor.do_rescale and processor.rescale_offset:
            mean = mean + 1
        if processor.include_top:
            std = std * np.array(processor.image_std)
    white = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    return (mean / white).tolist(), (std / white).tolist()


def _framing(processor: Any, family: str) -> tuple[Framing | None, tuple[str, ...]]:
    cropped = _height_and_width(processor.crop_size) if getattr(processor, "do_center_crop", False) else None
    if not processor.do_resize:
        _require_supported(cropped is None, processor)
        return None, ()
    interpolation = Resampling(processor.resample).name.lower()
    stretched, shorter_side = _height_and_width(processor.size), processor.size.get("shortest_edge")

    if family == "ConvNext" and shorter_side:
        _require_supported(cropped is None, processor)
        if shorter_side >= 384:
            stretched = shorter_side, shorter_side
        else:
            cropped, shorter_side = (shorter_side, shorter_side), int(shorter_side / processor.crop_pct)
    elif family == "Levit" and shorter_side:
        shorter_side = int(256 / 224 * shorter_side)
    elif family == "PoolFormer":
        _require_supported(shorter_side, processor)
        shorter_side = int(shorter_side / processor.crop_pct)

    if stretched and cropped in (None, stretched):
        return Framing(size=stretched, interpolation=interpolation), ()
    resized = min(stretched) if stretched else shorter_side
    _require_supported(cropped and resized and cropped[0] == cropped[1] <= resized, processor)
    _require_supported(not processor.size.get("longest_edge"), processor)
    assert cropped is not None
    framing = Framing(size=cropped, crop=crop_share(cropped[0], resized), interpolation=interpolation)
    return framing, (OTHER_CROP,) if stretched else ()


def _height_and_width(size: Any) -> tuple[int, int] | None:
    return (size["height"], size["width"]) if size.get("height") else None


def _require_supported(condition: object, processor: Any) -> None:
    require(
        condition,
        f"stockade cannot reproduce what this {type(processor).__name__} does to an image. Wrap the model in a module "
        "that takes RGB pixels in [0, 1], and name that: --model file.py:factory.",
    )
