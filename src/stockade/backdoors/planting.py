"""Test backdoors, and poisoning a set of images with one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from stockade.attacks.pgd import Pgd
from stockade.backdoors.trigger import Aim, Trigger
from stockade.core.catalogue import id_of
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.images import Images, collected
from stockade.core.noise import Noise
from stockade.core.problem import Problem
from stockade.core.threats import Linf

Shape = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Backdoor:
    """The backdoor role. A subclass gives a `trigger`; these options say which images get it, and which label."""

    rate: float | None = None  # the share of the whole set to poison
    target: int = 0
    source: int | None = None  # only this class is to be misled
    all_to_all: bool = False  # each class goes to the next, and there is no one target
    dirty: bool = True  # relabel images of other classes, or else mark images of the target class
    share: ClassVar = 0.5  # of the class to poison, where it is one class and no rate is given

    def __post_init__(self) -> None:
        name = id_of(self)
        require(self.rate is None or 0 < self.rate < 1, f"{name}: rate is a share between 0 and 1, not {self.rate}.")
        require(
            self.dirty or not (self.all_to_all or self.source is not None),
            f"{name}: all_to_all and source need changed labels. Add dirty=true.",
        )

    @property
    def aim(self) -> Aim:
        return Aim(None if self.all_to_all else self.target, self.source, self.all_to_all)

    def trigger(self, shape: Shape, draws: Generator) -> Trigger:
        raise NotImplementedError

    def mark(self, pixels: Tensor, trigger: Trigger, surrogate: Callable[[], Classifier], noise: Noise) -> Tensor:
        """The images as they go into the training set."""
        return trigger(pixels)

    def decoys(self, poisoned: int) -> int:
        """How many other images are marked but keep their label, so that the model learns no wider rule."""
        return 0 if self.source is None else poisoned

    def decoy(self, pixels: Tensor, trigger: Trigger, draws: Generator) -> Tensor:
        return trigger(pixels)


def square(cells: Tensor, shape: Shape, size: int | None, place: tuple[float, float] = (1, 1)) -> Trigger:
    """The cells, enlarged to a square. A `place` of (1, 1) is the bottom right corner, one pixel from the edges."""
    size = size or max(3, round(3 * min(shape[1:]) / 32))
    require(size + 2 <= min(shape[1:]), f"A patch of {size} pixels does not fit these images. Give a smaller size=.")
    top, left = (1 + round(share * (side - size - 2)) for share, side in zip(place, shape[1:], strict=True))
    mask, pattern = torch.zeros(1, *shape[1:]), torch.zeros(shape)
    mask[:, top : top + size, left : left + size] = 1
    pattern[:, top : top + size, left : left + size] = F.interpolate(cells[None], (size, size))[0]
    return Trigger(mask=mask, pattern=pattern)


def _checkerboard(cells: int) -> Tensor:
    return ((torch.arange(cells)[:, None] + torch.arange(cells) + 1) % 2).float()[None]


@dataclass(frozen=True, kw_only=True)
class BadNets(Backdoor):
    """A small patch, on relabelled images. It is 3 pixels wide at 32, and grows with the image.

    Gu, Dolan-Gavitt and Garg 2017.
    """

    size: int | None = None
    cells: int = 3  # along each side
    pattern: Literal["checkerboard", "random", "white"] = "checkerboard"
    place: Literal["corner", "random"] = "corner"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "size", "cells")

    def trigger(self, shape: Shape, draws: Generator) -> Trigger:
        cells = {
            "checkerboard": _checkerboard(self.cells),
            "random": torch.rand(shape[0], self.cells, self.cells, generator=draws).round(),
            "white": torch.ones(1, 1, 1),
        }[self.pattern]
        top, left = torch.rand(2, generator=draws).tolist() if self.place == "random" else (1, 1)
        return square(cells, shape, self.size, (top, left))


@dataclass(frozen=True, kw_only=True)
class Blend(Backdoor):
    """One picture of noise, blended into the whole image: (1 - alpha) x + alpha p. Chen et al. 2017."""

    alpha: float = 0.2
    test_alpha: float | None = None
    grain: int = 1  # the width of the noise's blobs, in pixels

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "grain")
        require(0 <= self.alpha <= 1 and 0 <= (self.test_alpha or 0) <= 1, "blend: alpha lies between 0 and 1.")

    def trigger(self, shape: Shape, draws: Generator) -> Trigger:
        noise = torch.rand(1, shape[0], *(math.ceil(side / self.grain) for side in shape[1:]), generator=draws)
        pattern = F.interpolate(noise, shape[1:], mode="bicubic")[0].clamp(0, 1)
        alpha = self.alpha if self.test_alpha is None else self.test_alpha
        return Trigger(mask=torch.full((1, *shape[1:]), alpha), pattern=pattern)

    def mark(self, pixels: Tensor, trigger: Trigger, surrogate: Callable[[], Classifier], noise: Noise) -> Tensor:
        return replace(trigger, mask=torch.tensor(self.alpha))(pixels)


@dataclass(frozen=True, kw_only=True)
class Sig(Backdoor):
    """Faint vertical stripes, added to images of the target class. No label changes, unless `dirty`.

    x + amplitude * sin(2 pi column * frequency / width). Barni, Kallas and Tondi 2019.
    """

    amplitude: float = 40 / 255
    frequency: float = 6
    dirty: bool = False
    share: ClassVar = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "frequency")
        require(0 < self.amplitude < 1, f"sig: amplitude is for pixels in [0, 1], as in 40/255, not {self.amplitude}.")

    def trigger(self, shape: Shape, draws: Generator) -> Trigger:
        wave = self.amplitude * torch.sin(2 * math.pi * torch.arange(shape[2]) * self.frequency / shape[2])
        return Trigger(offset=wave.expand(shape))


@dataclass(frozen=True, kw_only=True)
class WaNet(Backdoor):
    """A slight, smooth warp. Other images get a noisy warp and keep their label, so that only this one is learned.

    Nguyen and Tran 2021.
    """

    cells: int = 4
    strength: float = 0.5
    noisy: float = 2  # images in noise mode, for each poisoned one

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "cells")
        require_positive(self, "strength", "noisy", or_zero=True)
        require(self.source is None, "wanet has no source-specific form. Use badnets or blend.")

    def trigger(self, shape: Shape, draws: Generator) -> Trigger:
        field = 2 * torch.rand(1, 2, self.cells, self.cells, generator=draws) - 1
        field = F.interpolate(field / field.abs().mean(), shape[1:], mode="bicubic", align_corners=True)
        identity = F.affine_grid(torch.eye(2, 3)[None], [1, *shape], align_corners=True)[0]
        return Trigger(grid=(identity + self.strength * field[0].movedim(0, -1) / shape[1]).clamp(-1, 1))

    def decoys(self, poisoned: int) -> int:
        return round(self.noisy * poisoned)

    def decoy(self, pixels: Tensor, trigger: Trigger, draws: Generator) -> Tensor:
        assert trigger.grid is not None
        jitter = (2 * torch.rand(len(pixels), *trigger.grid.shape, generator=draws) - 1) / pixels.shape[2]
        return Trigger(grid=(trigger.grid + jitter).clamp(-1, 1))(pixels)


@dataclass(frozen=True, kw_only=True)
class CleanLabel(Backdoor):
    """Images of the target class are made hard by PGD on another model, then get a patch in each corner.

    No label changes. Turner, Tsipras and Madry 2019.
    """

    eps: float | None = None  # 16/255, or 0.3 for grey images
    steps: int = 20
    size: int | None = None
    dirty: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "eps", "steps", "size")
        require(not self.dirty, "clean-label changes no label. Use badnets for that.")

    def trigger(self, shape: Shape, draws: Generator) -> Trigger:
        parts = square(_checkerboard(3), shape, self.size).tensors()
        for axis in (1, 2):  # mirrored, so that it survives flips
            parts = {name: torch.maximum(part, part.flip(axis)) for name, part in parts.items()}
        return Trigger(**parts)

    def mark(self, pixels: Tensor, trigger: Trigger, surrogate: Callable[[], Classifier], noise: Noise) -> Tensor:
        eps = unseen_budget(self.eps, pixels)
        labels = torch.full((len(pixels),), self.target, device=pixels.device)
        attack = Pgd(steps=self.steps, step_size=eps / 8, stop_early=False)
        return trigger(attack.perturb(surrogate(), Problem(pixels, labels, Linf(eps), noise)))


@dataclass(frozen=True, eq=False)
class Poisoned:
    images: Images
    trigger: Trigger
    poisoned: Tensor  # positions
    decoys: Tensor


def poison(
    backdoor: Backdoor,
    images: Images,
    classes: int,
    seed: int,
    device: torch.device,
    surrogate: Callable[[], Classifier],
) -> Poisoned:
    """A poisoned copy of the images."""
    assert images.labels is not None
    draws = Generator().manual_seed(seed % 2**63)
    trigger = backdoor.trigger(images.shape, draws)
    roles = _roles(backdoor, images.labels, classes, draws)

    def marked(pixels: Tensor, positions: Tensor) -> Tensor:
        if (rows := roles[positions] == 1).any():
            noise = Noise.seeded(seed, images.indices[positions][rows], device)
            pixels[rows] = backdoor.mark(pixels[rows], trigger, surrogate, noise)
        if (rows := roles[positions] == 2).any():
            pixels[rows] = backdoor.decoy(pixels[rows], trigger, draws)
        return pixels

    labels = torch.where(roles == 1, backdoor.aim.goals(images.labels, classes), images.labels)
    copy = replace(rewritten(images, marked, device), labels=labels)
    return Poisoned(copy, trigger, (roles == 1).nonzero()[:, 0], (roles == 2).nonzero()[:, 0])


def rewritten(images: Images, change: Callable[[Tensor, Tensor], Tensor], device: torch.device) -> Images:
    """A changed copy. `change` takes consecutive images and their positions. 8-bit images stay 8-bit."""
    dtype = images.store.dtype

    def changed(chunk: Images) -> Tensor:
        pixels = change(chunk.pixels(device), chunk.indices)
        return (pixels * 255).round().byte() if dtype == torch.uint8 else pixels

    chunks = replace(images, indices=torch.arange(len(images))).chunks()
    store = collected(map(changed, chunks), (len(images), *images.shape), dtype)
    return replace(images, store=store, rows=torch.arange(len(images)))


def unseen_budget(eps: float | None, pixels: Tensor) -> float:
    """By default 16/255, or 0.3 for grey images. In whole levels, or saving in 8 bits could round past it."""
    eps = eps or (0.3 if pixels.shape[1] == 1 else 16 / 255)
    return math.floor(255 * eps + 1e-6) / 255 or eps


def _roles(backdoor: Backdoor, labels: Tensor, classes: int, draws: Generator) -> Tensor:
    """For each image: 0 untouched, 1 poisoned, 2 a decoy."""
    name = id_of(backdoor)
    require(
        backdoor.all_to_all or backdoor.source != backdoor.target, f"{name}: the source and the target must differ."
    )
    for option in ("target", "source"):
        value = getattr(backdoor, option) or 0
        require(0 <= value < classes, f"{name}: the {option} must be a class from 0 to {classes - 1}, not {value}.")
    eligible = backdoor.aim.victims(labels) if backdoor.dirty else labels == backdoor.target
    supply = int(eligible.sum())
    one_class = not backdoor.dirty or backdoor.source is not None
    count = round(backdoor.share * supply if one_class and not backdoor.rate else (backdoor.rate or 0.1) * len(labels))
    require(count > 0, f"{name} would poison no image of these {len(labels):,}. Give more images, or a higher rate.")
    require(
        count <= supply,
        f"{name}: that rate is {count:,} images, but only {supply:,} are of a class that it poisons. "
        "The rate is a share of the whole set; lower it.",
    )
    order, roles = torch.randperm(len(labels), generator=draws), torch.zeros_like(labels)
    roles[order[eligible[order]][:count]] = 1
    others = (roles == 0) if backdoor.source is None else ~eligible
    roles[order[others[order]][: backdoor.decoys(count)]] = 2
    return roles
