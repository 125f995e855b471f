"""A quick model, for the commands that need one and were given none."""

import warnings
from typing import Any

import torch

from stockade.commands.inputs import ModelName, Naming
from stockade.commands.training import train
from stockade.core.errors import StockadeWarning
from stockade.core.images import Images
from stockade.core.model import Model

EPOCHS = 10
QUICK_RECIPE = {"epochs": EPOCHS, "schedule": "triangle", "batch_size": 64, "rate": 0.05, "augment": False}


def unread_images(shape: tuple[int, ...]) -> Images:
    """For a closing audit that nobody reads: two that cannot be among the training images."""
    return Images.of(torch.rand(2, *shape, generator=torch.Generator()), torch.zeros(2, dtype=torch.long))


def train_quickly(
    images: Images,
    seed: int,
    device: torch.device,
    name: ModelName = "small-cnn",
    naming: Naming | None = None,
    epochs: int | None = None,
    augment: bool = False,
) -> Model:
    """By default without augmentation, which slows the learning of a trigger."""
    options: dict[str, Any] = {key: (naming or {}).get(key) for key in ("weights", "mean", "std", "logits")}
    options |= QUICK_RECIPE | {"epochs": epochs or EPOCHS, "augment": augment}
    unread = unread_images(images.shape)
    with warnings.catch_warnings(action="ignore", category=StockadeWarning):
        return train(name, images, test_data=unread, seed=seed, device=device, **options).model.to(device)
