"""PixelDefend, and its PixelCNN."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.core.classifier import with_gradient_of
from stockade.core.errors import require, require_positive
from stockade.core.guarded import Context
from stockade.core.model import Model
from stockade.guards.denoisers import Learned
from stockade.training.batch import Batch

_WIDTH, _RIM = 32, 3


class _Masked(nn.Module):
    """A convolution that sees only earlier pixels, and with `centre` its own. It has no weights for the others."""

    def __init__(self, inputs: int, size: int, centre: bool) -> None:
        super().__init__()
        self.size, self.taps = size, size * size // 2 + centre
        self.linear = nn.Linear(self.taps * inputs, _WIDTH)

    def forward(self, features: Tensor) -> Tensor:
        rows = self.size // 2 + 1  # those below the centre are all hidden
        weight = F.pad(self.linear.weight.view(_WIDTH, self.taps, -1), (0, 0, 0, rows * self.size - self.taps))
        weight = weight.view(_WIDTH, rows, self.size, -1).permute(0, 3, 1, 2)
        return F.conv2d(features, weight, self.linear.bias, padding=self.size // 2)[:, :, : features.shape[2]].relu()

    def at(self, canvas: Tensor, places: Tensor, stride: int) -> Tensor:
        """The same at a few places of a canvas, which is N x places x C with a rim of zeros and rows of `stride`."""
        taps = torch.arange(self.taps, device=places.device)
        offsets = (taps // self.size - self.size // 2) * stride + taps % self.size - self.size // 2
        seen = canvas.index_select(1, (places[:, None] + offsets).flatten())
        return self.linear(seen.view(len(canvas), len(places), -1)).relu_()


class PixelCnn(nn.Module):
    """For each value, logits over its levels given the earlier pixels: N x H x W x C x levels."""

    def __init__(self, channels: int, levels: int) -> None:
        super().__init__()
        self.levels = levels
        self.layers: Any = nn.Sequential(_Masked(channels, 7, False), *(_Masked(_WIDTH, 3, True) for _ in range(4)))
        self.head = nn.Linear(_WIDTH, channels * levels)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.logits(self.layers(2 * pixels - 1).movedim(1, -1))

    def logits(self, features: Tensor) -> Tensor:
        return self.head(features).unflatten(-1, (-1, self.levels))


@dataclass(frozen=True, kw_only=True)
class PixelDefend(Learned):
    """In reading order, move each value to the level within `reach` that a PixelCNN finds likeliest.

    Each choice depends on those already made. By default `reach` is 16 of 255 with 64 `levels`, and for grey images
    77 with 16. Song et al. 2018.
    """

    reach: int | None = None
    levels: int | None = None

    def __post_init__(self) -> None:
        require_positive(self, "epochs")
        require_positive(self, "reach", or_zero=True)
        require(2 <= (self.levels or 2) <= 256, f"pixel-defend: levels must lie between 2 and 256, not {self.levels}.")

    def network(self, layout: dict[str, Any], model: Model) -> nn.Module:
        return PixelCnn(layout["shape"][0], self.levels or (16 if layout["shape"][0] == 1 else 64))

    def loss(self, model: Any, batch: Batch, crafted: Tensor) -> Tensor:
        levels = (crafted * (model.levels - 1)).round()
        logits = model(levels / (model.levels - 1))
        return F.cross_entropy(logits.flatten(0, 3), levels.movedim(1, -1).flatten().long())

    def purify(self, pixels: Tensor, context: Context) -> Tensor:
        with torch.no_grad():
            parts = [self._sweep(part, context.state.net) for part in pixels.split(context.model.batch_size)]
        return with_gradient_of(torch.cat(parts), pixels)

    def _sweep(self, pixels: Tensor, net: Any) -> Tensor:
        """No pixel sees beyond 3 columns to the right in the rows above. So all on a line of slope 4 can go at once,
        and with each layer's output kept, the whole sweep costs about one pass."""
        count, channels, height, width = pixels.shape
        reach, top = (self.reach if self.reach is not None else 77 if channels == 1 else 16) / 255, net.levels - 1
        given, stride = F.pad(pixels, (_RIM, _RIM, _RIM, 0)).flatten(2).mT, width + 2 * _RIM
        canvases = [pixels.new_zeros(count, given.shape[1], size) for size in (channels, *[_WIDTH] * 4)]
        levels, result = torch.arange(net.levels, device=pixels.device) / top, torch.zeros_like(given)
        for line in range(width + 4 * (height - 1)):
            rows = torch.arange(max(0, (line - width) // 4 + 1), min(height, line // 4 + 1), device=pixels.device)
            if not len(rows):
                continue
            places = (rows + _RIM) * stride + line - 4 * rows + _RIM
            for number, layer in enumerate(net.layers):
                features = layer.at(canvases[number], places, stride)
                if number + 1 < len(canvases):
                    canvases[number + 1][:, places] = features
            gaps = (levels - given[:, places, :, None]).abs_()
            barred = gaps > max(reach, 0.5 / top) + 1e-6  # the nearest level is always allowed
            chosen = net.logits(features).masked_fill_(barred, -torch.inf).argmax(3) / top
            result[:, places], canvases[0][:, places] = chosen, 2 * chosen - 1
        return result.mT.reshape(count, channels, -1, stride)[:, :, _RIM:, _RIM:-_RIM]
