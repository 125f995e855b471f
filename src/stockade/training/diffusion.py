"""A small denoising diffusion model (Ho, Jain and Abbeel 2020), with the DDIM sampler (Song, Meng and Ermon 2021)."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.core.progress import progress
from stockade.core.threats import per_image
from stockade.training.batch import Batch

TIMES = 1000
SIGNAL = (1 - torch.linspace(1e-4, 0.02, TIMES, dtype=torch.float64)).cumprod(0).float()  # its share of the variance


@dataclass(frozen=True, kw_only=True)
class Denoising:
    """The objective: predict the noise that was added to an image scaled to [-1, 1]."""

    def craft(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        return batch.noise.integers(TIMES), torch.randn_like(batch.clean)

    def score(self, model: nn.Module, batch: Batch, crafted: tuple[Tensor, Tensor]) -> Tensor:
        times, noise = crafted
        signal = per_image(SIGNAL.to(times.device)[times], noise)
        noisy = signal.sqrt() * (2 * batch.clean - 1) + (1 - signal).sqrt() * noise
        return F.mse_loss(model(noisy, times).float(), noise)


@torch.no_grad()
def generate(
    predict: Callable[[Tensor, Tensor], Tensor], count: int, shape: tuple[int, ...], steps: int, device: torch.device
) -> Tensor:
    """8-bit NCHW images, on the CPU."""
    times = torch.linspace(TIMES - 1, 0, min(steps, TIMES)).long().tolist()
    levels = list(itertools.pairwise([*SIGNAL[times].tolist(), 1.0]))
    images = torch.empty(count, *shape, dtype=torch.uint8)
    size = max(2 ** (16 if device.type == "cpu" else 20) // math.prod(shape[1:]), 1)
    with progress("Generating", count) as show:
        for start in range(0, count, size):
            points = torch.randn(min(size, count - start), *shape, device=device)
            for time, (signal, following) in zip(times, levels, strict=True):
                noise = predict(points, torch.full((len(points),), time, device=device)).float()
                clean = ((points - math.sqrt(1 - signal) * noise) / math.sqrt(signal)).clamp_(-1, 1)
                # The noise that goes with the clamped image; the first estimate would undo the clamp.
                noise = (points - math.sqrt(signal) * clean) / math.sqrt(1 - signal)
                points = math.sqrt(following) * clean + math.sqrt(1 - following) * noise
            images[start : start + size] = ((points + 1) * 127.5).round().byte().cpu()
            show(start + size)
    return images


class UNet(nn.Module):
    """Three resolutions, of `width`, twice and twice that many channels. It takes any image size."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.width, wide = width, 2 * width
        self.clock = nn.Sequential(nn.Linear(wide, wide), nn.SiLU(), nn.Linear(wide, wide), nn.SiLU())
        self.stem = nn.Conv2d(channels, width, 3, padding=1)
        self.down = nn.ModuleList([_Block(width, width, wide), _Block(width, wide, wide), _Block(wide, wide, wide)])
        self.up = nn.ModuleList([_Block(2 * wide, wide, wide), _Block(wide + width, width, wide)])
        self.head = _convolution(width, channels)

    def forward(self, images: Tensor, times: Tensor) -> Tensor:
        angles = times[:, None] * 10_000 ** -(torch.arange(self.width, device=times.device) / self.width)
        clock = self.clock(torch.cat([angles.sin(), angles.cos()], 1))
        features, skips = self.down[0](self.stem(images), clock), []
        for block in self.down[1:]:
            skips.append(features)
            features = block(F.avg_pool2d(features, 2, ceil_mode=True), clock)
        for block, skip in zip(self.up, reversed(skips), strict=True):
            features = block(torch.cat([F.interpolate(features, skip.shape[2:]), skip], 1), clock)
        return self.head(features)


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, clock: int) -> None:
        super().__init__()
        self.first, self.second = _convolution(inputs, outputs), _convolution(outputs, outputs)
        self.clock = nn.Linear(clock, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, features: Tensor, clock: Tensor) -> Tensor:
        return self.shortcut(features) + self.second(self.first(features) + self.clock(clock)[:, :, None, None])


def _convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(4, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
