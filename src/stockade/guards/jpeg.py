"""JPEG compression, on whole batches of tensors."""

import functools
import io
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stockade.core.classifier import with_gradient_of
from stockade.core.errors import require
from stockade.core.guarded import Context
from stockade.guards.filters import TO_RGB, TO_YCBCR, recoloured

_ANGLES = torch.outer(torch.arange(8.0), torch.arange(8.0) + 0.5) * math.pi / 8
_DCT = _ANGLES.cos() / _ANGLES.cos().norm(dim=1, keepdim=True)
_BLOCK_DCT = torch.kron(_DCT, _DCT)  # on an 8 x 8 block, row by row


@functools.cache
def tables(quality: int) -> Tensor:
    """The 64 steps for luminance and for chrominance, as libjpeg scales the standard ones."""
    from PIL import Image

    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "jpeg", quality=quality)
    with torch.inference_mode(False):
        return torch.tensor(list(Image.open(file).quantization.values())).float()  # type: ignore[attr-defined]


@dataclass(frozen=True, kw_only=True)
class Jpeg:
    """Encode as JPEG and decode again. Colour is kept at half the resolution.

    Rounding is differentiated as round(u) + (u - round(u))^3. Guo et al. 2018; Shin and Song 2017.
    """

    quality: int = 75

    def __post_init__(self) -> None:
        require(1 <= self.quality <= 100, f"jpeg: quality must lie between 1 and 100, not {self.quality}.")

    def purify(self, pixels: Tensor, context: Context) -> Tensor:
        if pixels.is_cpu and len(pixels) > (size := max(2**17 // pixels[0].numel(), 1)):  # to stay in cache
            return torch.cat([self.purify(part, context) for part in pixels.split(size)])
        (height, width), (luminance, chrominance) = pixels.shape[2:], tables(self.quality).to(pixels)
        levels = with_gradient_of((pixels.detach() * 255).round_().sub_(128), pixels, 255)
        planes = recoloured(levels, TO_YCBCR)
        if height % 16 or width % 16:
            planes = F.pad(planes, (0, -width % 16, 0, -height % 16), "replicate")
        if planes.shape[1] == 3:
            rows = planes[:, 1:, ::2] + planes[:, 1:, 1::2]
            colour = _quantised((rows[..., ::2] + rows[..., 1::2]) / 4, chrominance)
            planes = torch.cat([_quantised(planes[:, :1], luminance), _doubled(colour)], 1)
        else:
            planes = _quantised(planes, luminance)
        levels = recoloured(planes, TO_RGB)[..., :height, :width].clamp(-128, 127)
        return with_gradient_of(levels.detach().round().add_(128).div_(255), levels, 1 / 255)


def _quantised(planes: Tensor, steps: Tensor) -> Tensor:
    blocks = planes.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4)
    transform = _BLOCK_DCT.to(planes)
    exact = blocks.reshape(-1, 64) @ (transform.T / steps)
    rounded = exact.detach().round()
    if exact.requires_grad:
        rounded = with_gradient_of(rounded, (exact - rounded) ** 3)
    return (rounded @ (steps[:, None] * transform)).view(blocks.shape).transpose(3, 4).reshape(planes.shape)


def _doubled(planes: Tensor) -> Tensor:
    """Bilinear, as decoders do it. Two small products outrun `interpolate`."""
    tall, wide = (F.interpolate(torch.eye(size)[None], scale_factor=2, mode="linear")[0] for size in planes.shape[2:])
    return tall.T.to(planes) @ planes @ wide.to(planes)
