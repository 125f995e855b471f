"""SimCLR's random views, for a whole batch at once. Each image has its own draws."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# Luma, then two axes of colour. Turning those two changes the hue.
_YIQ = torch.tensor([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def _between(low: float, high: float, pixels: Tensor) -> Tensor:
    return low + (high - low) * torch.rand(len(pixels), device=pixels.device)


def views(pixels: Tensor, smallest: float = 1) -> Tensor:
    """A crop of at least the share `smallest` of the area, a flip, colour jitter and at times no colour.

    Grey images are often digits or text, so they are not flipped.
    """
    with torch.autocast(pixels.device.type, enabled=False):
        return _recoloured(_cropped(pixels, smallest))


def _cropped(pixels: Tensor, smallest: float) -> Tensor:
    area, ratio = _between(smallest, 1, pixels), (math.log(4 / 3) * (smallest < 1) * _between(-1, 1, pixels)).exp()
    frames = pixels.new_zeros(len(pixels), 2, 3)
    for axis, side in enumerate((area * ratio, area / ratio)):
        frames[:, axis, axis] = side.sqrt().clamp(max=1)
        frames[:, axis, 2] = (1 - frames[:, axis, axis]) * _between(-1, 1, pixels)
    frames[:, 0, 0] *= torch.where(_between(0, 1, pixels) < 0.5 * (pixels.shape[1] > 1), -1, 1)
    grid = F.affine_grid(frames, list(pixels.shape), align_corners=False)
    return F.grid_sample(pixels, grid, padding_mode="border", align_corners=False)


def _recoloured(pixels: Tensor) -> Tensor:
    jittered = _between(0, 1, pixels) < 0.8
    brightness, contrast, saturation = (1 + jittered * _between(-0.4, 0.4, pixels) for _ in range(3))
    pixels = (pixels * brightness.view(-1, 1, 1, 1)).clamp_(0, 1)
    pixels = torch.lerp(pixels.mean((1, 2, 3), keepdim=True), pixels, contrast.view(-1, 1, 1, 1)).clamp_(0, 1)
    if pixels.shape[1] != 3:
        return pixels
    turn = 2 * math.pi * jittered * _between(-0.1, 0.1, pixels)
    saturation = saturation * (_between(0, 1, pixels) >= 0.2)
    change = torch.eye(3, device=pixels.device).repeat(len(pixels), 1, 1)
    change[:, 1, 1] = change[:, 2, 2] = saturation * turn.cos()
    change[:, 1, 2], change[:, 2, 1] = -saturation * turn.sin(), saturation * turn.sin()
    yiq = _YIQ.to(pixels)
    return (yiq.inverse() @ change @ yiq @ pixels.flatten(2)).view(pixels.shape).clamp_(0, 1)
