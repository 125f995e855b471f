"""Fixed filters. Where one has no useful gradient it carries a stand-in, so that no attack is misled."""

import itertools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stockade.core.classifier import with_gradient_of
from stockade.core.errors import require, require_positive
from stockade.core.guarded import Context

# ITU-R BT.601 at full range, as in JPEG, without the offsets.
TO_YCBCR = torch.tensor([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
TO_RGB = TO_YCBCR.inverse()


def recoloured(pixels: Tensor, matrix: Tensor) -> Tensor:
    """Images that are not RGB stay as they are."""
    return (matrix.to(pixels) @ pixels.flatten(2)).view(pixels.shape) if pixels.shape[1] == 3 else pixels


def mirrored(pixels: Tensor, before: int, after: tuple[int, int]) -> Tensor:
    """Padded with the edge pixel repeated, which torch's own reflection leaves out."""
    for dim, extra in zip((2, 3), after, strict=True):
        size = pixels.shape[dim]
        places = torch.arange(-before, size + extra, device=pixels.device) % (2 * size)
        ends = torch.minimum(places, 2 * size - 1 - places).split([before, size, extra])
        pixels = torch.cat([pixels.index_select(dim, ends[0]), pixels, pixels.index_select(dim, ends[2])], dim)
    return pixels


@dataclass(frozen=True, kw_only=True)
class BitDepth:
    """Round each value to the nearest of 2^bits levels: by default 1 bit for grey images, and 5 for colour.

    Xu, Evans and Qi 2018.
    """

    bits: int | None = None

    def __post_init__(self) -> None:
        require(self.bits is None or 1 <= self.bits <= 8, f"bit-depth: bits must lie between 1 and 8, not {self.bits}.")

    def purify(self, pixels: Tensor, context: Context) -> Tensor:
        top = 2 ** (self.bits or (1 if pixels.shape[1] == 1 else 5)) - 1
        return with_gradient_of((pixels.detach() * top).round_().div_(top), pixels)


@dataclass(frozen=True, kw_only=True)
class MedianSmoothing:
    """Replace each value by the median of its window. An even window reaches up and left, and takes the upper one.

    Xu, Evans and Qi 2018.
    """

    size: int = 2

    def __post_init__(self) -> None:
        require(1 <= self.size <= 7, f"median-smoothing: size must lie between 1 and 7, not {self.size}.")

    def purify(self, pixels: Tensor, context: Context) -> Tensor:
        size, (height, width) = self.size, pixels.shape[2:]
        if pixels.is_cpu and len(pixels) > (most := max(2**18 // pixels[0].numel(), 1)):  # to stay in cache
            return torch.cat([self.purify(part, context) for part in pixels.split(most)])
        padded = mirrored(pixels, size // 2, ((size - 1) // 2,) * 2)
        # Insertion into a sorted list of the larger half. Whole-image minima and maxima far outrun a sort.
        largest: list[Tensor] = []
        wanted = size**2 - size**2 // 2
        for top, left in itertools.product(range(size), repeat=2):
            value = padded[..., top : top + height, left : left + width]
            for place, held in enumerate(largest):
                largest[place] = torch.maximum(held, value)
                value = torch.minimum(held, value) if place < wanted - 1 else value
            largest += [value] * (len(largest) < wanted)
        return largest[-1]


@dataclass(frozen=True, kw_only=True)
class NonLocalMeans:
    """Average each pixel with those in a `search` window whose `patch` looks alike.

    The weights are exp(-d / h^2), with d the patches' mean squared difference and h = strength / 255.
    Buades, Coll and Morel 2005; Xu, Evans and Qi 2018.
    """

    search: int = 13
    patch: int = 3
    strength: float = 2.0

    def __post_init__(self) -> None:
        require_positive(self, "search", "patch", "strength")
        odd = self.search % 2 == self.patch % 2 == 1
        require(odd and max(self.search, self.patch) <= 35, "non-local-means: search and patch must be odd, up to 35.")

    def purify(self, pixels: Tensor, context: Context) -> Tensor:
        """Its gradient is the identity: the true one is rugged, and costly."""
        reach, rim, (height, width) = self.search // 2, self.patch // 2, pixels.shape[2:]
        padded = mirrored(pixels.detach(), reach + rim, (reach + rim,) * 2)
        windows = padded.unfold(2, height + 2 * rim, 1).unfold(3, width + 2 * rim, 1)
        scale = -1 / (pixels.shape[1] * self.patch**2 * (self.strength / 255) ** 2)
        total, weights = torch.zeros_like(pixels.detach()), torch.zeros_like(pixels.detach()[:, :1])
        for top, left in itertools.product(range(self.search), repeat=2):
            other = windows[:, :, top, left]
            squares = (other - windows[:, :, reach, reach]).square_().sum(1, keepdim=True)
            rows = sum(squares[:, :, at : at + height] for at in range(1, self.patch)) + squares[:, :, :height]
            boxes = sum(rows[..., at : at + width] for at in range(1, self.patch)) + rows[..., :width]
            weight = boxes.mul_(scale).clamp_min_(-60).exp_()  # below that, floats are slow and count for nothing
            total.addcmul_(other[..., rim : rim + height, rim : rim + width], weight)
            weights += weight
        return with_gradient_of((total / weights).clamp_(0, 1), pixels)


@dataclass(frozen=True, kw_only=True)
class WaveletDenoise:
    """BayesShrink: soft-threshold each Haar detail band of Y, Cb and Cr, for noise of size `sigma`.

    T = sigma^2 / sqrt(mean(c^2) - sigma^2). Chang, Yu and Vetterli 2000.
    """

    sigma: float = 0.04

    def __post_init__(self) -> None:
        require_positive(self, "sigma", or_zero=True)

    def purify(self, pixels: Tensor, context: Context) -> Tensor:
        if not self.sigma:
            return pixels
        levels = max(int(math.log2(min(pixels.shape[2:]))) - 3, 1)
        return recoloured(self._shrunk(recoloured(pixels, TO_YCBCR), levels), TO_RGB).clamp(0, 1)

    def _shrunk(self, planes: Tensor, levels: int) -> Tensor:
        height, width = planes.shape[2:]
        haar = planes.new_tensor([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]) / 2  # its own inverse
        blocks = F.pixel_unshuffle(mirrored(planes, 0, (height % 2, width % 2)), 2).unflatten(1, (-1, 4))
        coarse, details = (haar @ blocks.flatten(3)).view(blocks.shape).split([1, 3], 2)
        signal = (details.square().mean((3, 4), keepdim=True) - self.sigma**2).clamp_min(1e-12).sqrt()
        details = details.sign() * (details.abs() - self.sigma**2 / signal).relu()
        coarse = self._shrunk(coarse[:, :, 0], levels - 1)[:, :, None] if levels > 1 else coarse
        blocks = (haar @ torch.cat([coarse, details], 2).flatten(3)).view(blocks.shape)
        return F.pixel_shuffle(blocks.flatten(1, 2), 2)[..., :height, :width]
