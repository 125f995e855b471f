"""Purifiers that use class activation maps to choose where to act."""

from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stockade.core.classifier import with_gradient_of
from stockade.core.errors import require_positive
from stockade.core.guarded import Context, State
from stockade.core.pooling import Tap, activation_maps, stretched
from stockade.guards.filters import WaveletDenoise
from stockade.guards.lesson import Lesson

_NEAR = (-1, 0), (1, 0), (0, -1), (0, 1)


@dataclass(frozen=True, kw_only=True)
class _MapGuided:
    sigma: float = 0.04
    layer: str | None = None

    def fit(self, lesson: Lesson) -> State:
        tap = Tap.find(lesson.model, lesson.raw[:2].pixels(lesson.device), self.layer, spatial=True)
        lesson.notes.append(f"Its activation maps come from {tap}.")
        return State({"tap": asdict(tap)})

    def maps(self, pixels: Tensor, context: Context, classes: int) -> Tensor:
        """For each image's likeliest classes, at its own size, in [0, 1]."""
        bare, tap = context.model, Tap(**context.state.layout["tap"])
        raw = [activation_maps(bare.module, tap, part, classes, bare.forward) for part in pixels.split(bare.batch_size)]
        return stretched(torch.cat(raw), pixels.shape[2:])

    def denoised(self, pixels: Tensor, context: Context) -> Tensor:
        return WaveletDenoise(sigma=self.sigma).purify(pixels, context)


@dataclass(frozen=True, kw_only=True)
class PixelDeflection(_MapGuided):
    """Overwrite random pixels, mostly of the background, with near neighbours; then wavelet-denoise.

    By default there are 20 tries within 3 pixels, and above 64 pixels 200 within 10. Prakash et al. 2018.
    """

    tries: int | None = None
    reach: int | None = None

    def __post_init__(self) -> None:
        require_positive(self, "tries", "reach")
        require_positive(self, "sigma", or_zero=True)

    def purify(self, pixels: Tensor, context: Context) -> Tensor:
        maps = self.maps(pixels, context, 5)
        halves = 0.5 ** torch.arange(maps.shape[1], device=maps.device).view(-1, 1, 1)
        guide = stretched((maps * halves).sum(1, keepdim=True), pixels.shape[2:])
        return self.denoised(self.deflected(pixels, guide, context), context)

    def deflected(self, pixels: Tensor, guide: Tensor, context: Context) -> Tensor:
        count, channels, height, width = pixels.shape
        usual = (200, 10) if min(height, width) > 64 else (20, 3)
        tries, reach = self.tries or usual[0], self.reach or usual[1]

        def draw(side: int) -> tuple[Tensor, Tensor]:
            place = context.integers(side, count, tries)
            low, high = (place - reach).clamp_min(0), (place + reach).clamp_max(side - 1)
            return place, low + (context.uniform(count, tries) * (high - low + 1)).long()

        places, donors = (row * width + column for row, column in zip(draw(height), draw(width), strict=True))
        donors = torch.where(guide.flatten(1).gather(1, places) < context.uniform(count, tries), donors, places)
        sources = torch.arange(height * width, device=pixels.device).repeat(count, 1)
        for place, donor in zip(places.split(1, 1), donors.split(1, 1), strict=True):  # each sees the earlier ones
            sources.scatter_(1, place, sources.gather(1, donor))
        return pixels.flatten(2).gather(2, sources[:, None].expand(-1, channels, -1)).view(pixels.shape)


@dataclass(frozen=True, kw_only=True)
class CiiDefence(_MapGuided):
    """Repaint squares around the `peaks` highest points of the maps of the likeliest `classes`; denoise the rest.

    Diffusion from the holes' edges stands in for the paper's GAN inpainter. Gupta and Rahtu 2019.
    """

    classes: int = 3
    peaks: int = 1
    reach: int = 1

    def __post_init__(self) -> None:
        require_positive(self, "classes", "reach")
        require_positive(self, "sigma", "peaks", or_zero=True)

    def purify(self, pixels: Tensor, context: Context) -> Tensor:
        holes = self.holes(self.maps(pixels, context, self.classes))
        outside = with_gradient_of(self.denoised(pixels.detach(), context), pixels)
        return torch.where(holes, inpainted(pixels, holes), outside)

    def holes(self, maps: Tensor) -> Tensor:
        holes = torch.zeros_like(maps, dtype=torch.bool)
        for _ in range(self.peaks):
            peak = maps.masked_fill(holes, -1).flatten(2).argmax(2, keepdim=True)
            marks = torch.zeros_like(maps).flatten(2).scatter_(2, peak, 1).view(maps.shape)
            holes |= F.max_pool2d(marks, 2 * self.reach + 1, 1, self.reach) > 0
        return holes.any(1, keepdim=True)


def inpainted(pixels: Tensor, holes: Tensor, rounds: int = 100) -> Tensor:
    """Each hole pixel becomes the mean of its four neighbours, over and over. Only the holes are computed."""
    image, _, row, column = holes.nonzero(as_tuple=True)
    height, width = pixels.shape[2:]
    near = [(row + down).clamp(0, height - 1) * width + (column + right).clamp(0, width - 1) for down, right in _NEAR]
    neighbours, own = image * height * width + torch.stack(near), (image * height + row) * width + column
    values = pixels.movedim(1, 3).flatten(0, 2)
    is_hole = holes.flatten()[neighbours][..., None]
    known, among = (values[neighbours] * ~is_hole).sum(0), torch.searchsorted(own, neighbours).clamp_max(len(own) - 1)
    filled = torch.zeros_like(known)
    for _ in range(rounds):
        filled = (known + (filled.index_select(0, among.flatten()).view(4, *known.shape) * is_hole).sum(0)) / 4
    return values.index_copy(0, own, filled).view(len(pixels), height, width, -1).movedim(3, 1)
