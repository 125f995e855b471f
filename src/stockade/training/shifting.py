"""The standard augmentation: each image is shifted, and perhaps mirrored."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stockade.core.noise import Noise
from stockade.core.threats import per_image


@dataclass(frozen=True, eq=False)
class Shift:
    """For each image, a window into a frame that is `margin` larger on every side."""

    margin: int
    top: Tensor
    left: Tensor
    mirrored: Tensor

    @classmethod
    def drawn(cls, pixels: Tensor, noise: Noise, augment: bool = True) -> Shift:
        """By up to an eighth of the shorter side, and mirroring half; without `augment`, not at all."""
        margin = min(pixels.shape[2:]) // 8 * augment
        top, left = noise.integers(2 * margin + 1, 2).unbind(1)
        return cls(margin, top, left, noise.uniform() < 0.5 * augment)

    def __call__(self, pixels: Tensor) -> Tensor:
        """The images, with black where the window leaves them."""
        return self.read(F.pad(pixels, (self.margin,) * 4))

    def read(self, frames: Tensor) -> Tensor:
        return self._mirror(self._windows(frames)[self._rows, :, self.top, self.left])

    def write(self, frames: Tensor, pixels: Tensor) -> Tensor:
        """The frames, with `pixels` where `read` takes them from."""
        places = torch.arange(frames.numel(), device=frames.device).view(frames.shape)
        return frames.flatten().index_copy(0, self.read(places).flatten(), pixels.flatten()).view(frames.shape)

    @property
    def _rows(self) -> Tensor:
        return torch.arange(len(self.top), device=self.top.device)

    def _windows(self, frames: Tensor) -> Tensor:
        height, width = (side - 2 * self.margin for side in frames.shape[2:])
        return frames.unfold(2, height, 1).unfold(3, width, 1)

    def _mirror(self, pixels: Tensor) -> Tensor:
        return torch.where(per_image(self.mirrored, pixels), pixels.flip(3), pixels)
