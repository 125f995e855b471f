"""The settings of the training loop, and the augmentation that they can ask for."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from stockade.core.errors import require, require_positive
from stockade.core.noise import Noise


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """SGD with momentum 0.9. "steps" divides the rate by 10 at 50% and 75%; "triangle" peaks at mid-run."""

    epochs: int = 30
    batch_size: int = 128
    rate: float = 0.1
    schedule: Literal["steps", "triangle"] = "steps"
    weight_decay: float = 5e-4
    augment: bool | None = None  # None: colour images only, since grey ones are often digits or text

    def __post_init__(self) -> None:
        require_positive(self, "epochs", "rate")
        require(self.batch_size >= 2, f"Training needs a batch size of at least 2, not {self.batch_size}.")

    def rate_at(self, done: float) -> float:
        """The rate when this share of the steps is done."""
        if self.schedule == "triangle":
            return self.rate * (1 - abs(2 * done - 1))
        return self.rate / 10 ** ((done >= 0.5) + (done >= 0.75))


def crop_and_flip(pixels: Tensor, noise: Noise) -> Tensor:
    """Shift each image by up to an eighth of its shorter side, filling with black, and mirror half of them."""
    height, width = pixels.shape[2:]
    margin = min(height, width) // 8
    top, left = noise.integers(2 * margin + 1, 2).unbind(1)
    windows = F.pad(pixels, (margin,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    shifted = windows[torch.arange(len(pixels), device=pixels.device), :, top, left]
    return torch.where(noise.uniform(1, 1, 1) < 0.5, shifted.flip(3), shifted)
