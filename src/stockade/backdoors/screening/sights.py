"""Ways of seeing an image, in each of which some kind of trigger is one fixed offset. And whitening them."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stockade.backdoors.suspect import Suspect
from stockade.core.features import convolutional, find_sites, last_linear, stage_ends

Sight = Callable[[Tensor], Tensor]  # pixels to one row for each image
_SIDE, _WIDEST = 32, 1024
_RIDGE = 0.1  # in images for each dimension


@functools.cache
def _cosines(size: int) -> Tensor:
    return F.normalize(torch.cos(math.pi * torch.arange(size)[:, None] * (torch.arange(size) + 0.5) / size))


def _spectrum(maps: Tensor) -> Tensor:
    """Images' frequencies are nearly uncorrelated, which is the best guess where there are too few to measure it."""
    if max(maps.shape[2:]) > _SIDE:
        maps = F.adaptive_avg_pool2d(maps, (min(maps.shape[2], _SIDE), min(maps.shape[3], _SIDE)))
    channels, rows, columns = (_cosines(size).to(maps) for size in maps.shape[1:])
    return (channels @ (rows @ maps @ columns.T).flatten(2)).flatten(1)


def colours(pixels: Tensor) -> Tensor:
    """For patches in a fixed place, blends and added patterns."""
    return _spectrum(pixels)


def texture(pixels: Tensor) -> Tensor:
    """How rough the image is at each place, across and down. A warp blurs and stretches the same places each time."""
    grey = F.pad(pixels.mean(1, keepdim=True), (1, 1, 1, 1), mode="replicate")
    bends = torch.cat([grey.diff(n=2, dim=2)[..., 1:-1], grey.diff(n=2, dim=3)[..., 1:-1, :]], 1)
    return _spectrum((bends.abs() + 1 / 255).log())


def activations(suspect: Suspect) -> Sight | None:
    """The peak and the mean of each channel at the end of each stage, and the last hidden layer.

    For triggers that move or vary, if the model has learned them.
    """
    sites = find_sites(suspect.model, suspect.pixels[:2])
    sites = [site for site in sites if site.name.startswith("network.") and site.name not in suspect.subject.folds]
    maps = stage_ends(convolutional(suspect.model, sites))
    layers = [site.name.removeprefix("network.") for site in sites if site in maps]
    head, subject = last_linear(sites), suspect.subject
    if not layers and head is None:
        return None
    bare = suspect.bare(rough=True)

    def read(pixels: Tensor) -> Tensor:
        outputs = bare(pixels).read(pixels, layers, head and head.name.removeprefix("network."))
        parts = [torch.cat([one.amax((2, 3)), one.mean((2, 3))], 1) if one.ndim == 4 else one for one in outputs]
        return torch.cat([F.adaptive_avg_pool1d(part, min(part.shape[1], _WIDEST)) for part in parts], 1)

    return torch.no_grad()(lambda pixels: torch.cat([read(part) for part in pixels.split(subject.tuned.batch_size)]))


@dataclass(frozen=True, eq=False)
class Whitener:
    """It maps the rows to where their scatter about their own class's mean is the identity, but for a ridge."""

    means: Tensor  # of each class
    centre: Tensor  # of all
    root: Tensor

    @classmethod
    def fit(cls, chunks: Iterable[tuple[Tensor, Tensor]], classes: int) -> Whitener:
        """From rows with their labels, in one pass."""
        origin = None
        for rows, labels in chunks:
            if origin is None:  # sums of squares about a nearby point lose no digits
                origin, counts = rows.mean(0), rows.new_zeros(classes)
                scatter, sums = rows.new_zeros(len(origin), len(origin)), rows.new_zeros(classes, len(origin))
            rows = rows - origin
            scatter.addmm_(rows.T, rows)
            sums.index_add_(0, labels, rows)
            counts += labels.bincount(minlength=classes)
        assert origin is not None
        means, variances = sums / counts.clamp_min(1)[:, None], scatter.diagonal() / counts.sum()
        scatter = scatter.double().addmm_(sums.T.double(), means.double(), alpha=-1)
        # The second term outweighs float32's rounding, however many rows there are.
        scatter.diagonal().add_(variances.clamp_min(1e-8) * max(_RIDGE * len(origin), 1e-3 * counts.sum().item()))
        return cls(origin + means, origin + sums.sum(0) / counts.sum(), torch.linalg.cholesky(scatter).T.float())

    def __call__(self, offsets: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.root, offsets, upper=True, left=False)
