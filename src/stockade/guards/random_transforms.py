"""Random changes to the image. Each image gets draws of its own, on every call."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stockade.core.classifier import with_gradient_of
from stockade.core.errors import require, require_positive
from stockade.core.guarded import Context


def _bilinear(places: Tensor, size: int) -> Tensor:
    """For each image, the matrix that reads a line of `size` pixels at these places."""
    return (1 - (places[..., None] - torch.arange(size, device=places.device)).abs()).relu()


def _resampled(pixels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return (rows[:, None] @ pixels @ columns[:, None].mT).clamp(0, 1)


@dataclass(frozen=True, kw_only=True)
class RandomResizePad:
    """Enlarge the image at random, and put it at a random place on a black canvas of `canvas` times its size.

    The canvas is then resized to the model's own size. Xie et al. 2018.
    """

    canvas: float = 1.107

    def __post_init__(self) -> None:
        require(1 < self.canvas <= 2, f"random-resize-pad: canvas must be above 1 and at most 2, not {self.canvas}.")

    def purify(self, pixels: Tensor, context: Context) -> Tensor:
        return F.interpolate(self.padded(pixels, context), pixels.shape[2:], mode="bilinear")

    def padded(self, pixels: Tensor, context: Context) -> Tensor:
        growth, matrices = context.uniform(len(pixels), 1), []
        for side in pixels.shape[2:]:
            canvas = max(round(self.canvas * side), side + 1)
            sizes = side + (growth * (canvas - side)).floor()
            offsets = (context.uniform(len(pixels), 1) * (canvas - sizes + 1)).floor()
            within = torch.arange(canvas, device=pixels.device) - offsets
            places = ((within + 0.5) * side / sizes - 0.5).clamp(0, side - 1)
            matrices.append(_bilinear(places, side) * ((within >= 0) & (within < sizes))[..., None])
        return _resampled(pixels, *matrices)


@dataclass(frozen=True, kw_only=True)
class CropRescale:
    """Average the probabilities of several random crops, each enlarged to the image's size. Guo et al. 2018."""

    crops: int = 10
    side: float = 0.85  # as a share of the image's

    def __post_init__(self) -> None:
        require(1 <= self.crops <= 1000, f"crop-rescale: crops must lie between 1 and 1,000, not {self.crops}.")
        require(0 < self.side <= 1, f"crop-rescale: side must be above 0 and at most 1, not {self.side}.")

    def classify(self, pixels: Tensor, context: Context) -> Tensor:
        crops = min(self.crops, 2) if context.searching else self.crops
        answers = [context.behind(self._cropped(pixels, context)).log_softmax(1) for _ in range(crops)]
        return torch.stack(answers).logsumexp(0) - math.log(crops)

    def _cropped(self, pixels: Tensor, context: Context) -> Tensor:
        matrices = []
        for side in pixels.shape[2:]:
            length = max(round(self.side * side), 1)
            within = ((torch.arange(side, device=pixels.device) + 0.5) * length / side - 0.5).clamp(0, length - 1)
            matrices.append(_bilinear(within + context.integers(side - length + 1, len(pixels), 1), side))
        return _resampled(pixels, *matrices)


@dataclass(frozen=True, kw_only=True)
class TvMinimisation:
    """Keep a random share of the pixels, and rebuild the simplest image that fits them.

    It minimises sum M (u - x)^2 + weight * TV(u), by primal-dual steps. Guo et al. 2018.
    """

    keep: float = 0.5
    weight: float = 0.03
    steps: int = 100

    def __post_init__(self) -> None:
        require_positive(self, "steps")
        require_positive(self, "weight", or_zero=True)
        require(0 < self.keep <= 1, f"tv-minimisation: keep must be above 0 and at most 1, not {self.keep}.")

    def purify(self, pixels: Tensor, context: Context) -> Tensor:
        """Its gradient is that of a local mean of the kept pixels, which costs far less than the solver's."""
        kept = (context.uniform(len(pixels), 1, *pixels.shape[2:]) < self.keep).float()
        solved = self.solved(pixels.detach(), kept, self.steps)
        if not pixels.requires_grad:
            return solved
        near = F.avg_pool2d(pixels * kept, 3, 1, 1) / F.avg_pool2d(kept, 3, 1, 1).clamp_min(1e-3)
        return with_gradient_of(solved, near.lerp(pixels, kept / 2))

    def solved(self, image: Tensor, kept: Tensor, steps: int) -> Tensor:
        size, ahead = 0.35, image
        shrink = 1 / (1 + 2 * size * kept)
        anchor, down, across = (1 - shrink) * image, torch.zeros_like(image[:, :, 1:]), torch.zeros_like(image[..., 1:])
        for _ in range(steps):
            down.add_(ahead.diff(dim=2), alpha=size).clamp_(-self.weight, self.weight)
            across.add_(ahead.diff(dim=3), alpha=size).clamp_(-self.weight, self.weight)
            moved = image.clone()
            moved[:, :, 1:].sub_(down, alpha=size)
            moved[:, :, :-1].add_(down, alpha=size)
            moved[..., 1:].sub_(across, alpha=size)
            moved[..., :-1].add_(across, alpha=size)
            moved = torch.addcmul(anchor, moved, shrink)
            ahead, image = image.lerp(moved, 2), moved
        return image.clamp(0, 1)
