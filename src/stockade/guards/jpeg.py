"""JPEG compression."""

import functools
import io
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from stockade.core.classifier import with_gradient_of
from stockade.core.errors import require
from stockade.core.guarded import Context
from stockade.guards.filters import TO_RGB, TO_YCBCR, BitDepth, recoloured

_SMALL = 64 * 64  # pixels; up to this, tensors outrun a call of the codec for each image
_ANGLES = torch.outer(torch.arange(8.0), torch.arange(8.0) + 0.5) * math.pi / 8
_DCT = _ANGLES.cos() / _ANGLES.cos().norm(dim=1, keepdim=True)
_BLOCK_DCT = torch.kron(_DCT, _DCT)  # on an 8 x 8 block, row by row


@functools.cache
def tables(quality: int) -> Tensor:
    """The 64 steps for luminance and for chrominance, as libjpeg scales the standard ones."""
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
        if pixels[0, 0].numel() <= _SMALL:
            in_8_bits = BitDepth(bits=8).purify
            return in_8_bits(self.imitated(in_8_bits(pixels, context)), context)
        coded = self.coded(pixels.detach())
        return with_gradient_of(coded, self.imitated(pixels)) if pixels.requires_grad else coded

    def coded(self, pixels: Tensor) -> Tensor:
        """By libjpeg. Channels that are not RGB are grey images of their own."""
        colour, (height, width) = pixels.shape[1] == 3, pixels.shape[2:]
        mode, planes = ("RGB", 3) if colour else ("L", 1)

        def through(part: Tensor) -> Tensor:
            levels, decoded = (part * 255).round_().clamp_(0, 255).byte().cpu().numpy(), bytearray()
            for image in levels.reshape(-1, planes, height, width):
                bands = [Image.frombuffer("L", (width, height), band.tobytes(), "raw", "L", 0, 1) for band in image]
                Image.merge(mode, bands).save(file := io.BytesIO(), "jpeg", quality=self.quality)
                decoded += Image.open(file, formats=["JPEG"]).tobytes()
            return torch.frombuffer(decoded, dtype=torch.uint8).view(-1, height, width, planes).movedim(3, 1)

        with ThreadPoolExecutor(threads := torch.get_num_threads()) as pool:  # the codec lets other threads run
            parts = list(pool.map(through, pixels.chunk(threads)))
        return torch.cat(parts).reshape(pixels.shape).to(pixels).div_(255)

    def imitated(self, pixels: Tensor) -> Tensor:
        """The same steps on tensors, which differ by rounding only, and have a gradient."""
        (height, width), (luminance, chrominance) = pixels.shape[2:], tables(self.quality).to(pixels)
        planes = F.pad(recoloured(pixels * 255 - 128, TO_YCBCR), (0, -width % 16, 0, -height % 16), "replicate")
        if planes.shape[1] == 3:
            colour = F.interpolate(
                _quantised(F.avg_pool2d(planes[:, 1:], 2), chrominance), scale_factor=2, mode="bilinear"
            )
            planes = torch.cat([_quantised(planes[:, :1], luminance), colour], 1)
        else:
            planes = _quantised(planes, luminance)
        return ((recoloured(planes, TO_RGB)[..., :height, :width] + 128) / 255).clamp(0, 1)


def _quantised(planes: Tensor, steps: Tensor) -> Tensor:
    blocks = planes.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4)
    transform = _BLOCK_DCT.to(planes)
    exact = blocks.reshape(-1, 64) @ (transform.T / steps)
    rounded = exact.detach().round()
    rounded = with_gradient_of(rounded, (exact - rounded) ** 3)
    return (rounded @ (steps[:, None] * transform)).view(blocks.shape).transpose(3, 4).reshape(planes.shape)
