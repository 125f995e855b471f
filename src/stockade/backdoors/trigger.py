"""A trigger, planted or recovered, and the measure of its success."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stockade.core.images import Images


def stamp(pixels: Tensor, mask: Tensor, pattern: Tensor) -> Tensor:
    return (1 - mask) * pixels + mask * pattern


@dataclass(frozen=True, kw_only=True, eq=False)
class Trigger:
    """It warps, stamps and adds, as far as it has those parts. All act on pixels, before any normalisation."""

    grid: Tensor | None = None  # H x W x 2, as `grid_sample` takes it with align_corners
    mask: Tensor | None = None  # 1 x H x W
    pattern: Tensor | None = None  # C x H x W
    offset: Tensor | None = None  # C x H x W

    def __call__(self, pixels: Tensor) -> Tensor:
        if self.grid is not None:
            pixels = F.grid_sample(pixels, self.grid.to(pixels).expand(len(pixels), -1, -1, -1), align_corners=True)
        if self.mask is not None and self.pattern is not None:
            pixels = stamp(pixels, self.mask.to(pixels), self.pattern.to(pixels))
        return (pixels if self.offset is None else pixels + self.offset.to(pixels)).clamp(0, 1)

    def __getitem__(self, arm: int) -> Trigger:
        """One of a search's triggers, whose parts have two more dimensions: for the arm, and for its images."""
        return Trigger(**{name: part[arm, 0].detach().clone() for name, part in vars(self).items() if part is not None})

    def tensors(self) -> dict[str, Tensor]:
        return {name: part.detach().cpu().contiguous() for name, part in vars(self).items() if part is not None}


@dataclass(frozen=True)
class Aim:
    """Where a trigger is meant to send images."""

    target: int | None  # None: any class but their own
    source: int | None = None  # None: from every class
    to_next: bool = False  # without a target: each class to the next
    alike: bool = False  # of an encoder: all images to the same features

    def victims(self, labels: Tensor) -> Tensor:
        """Whether it applies to each image. It never does to the target class, whose images would flatter it."""
        chosen = torch.ones_like(labels, dtype=torch.bool) if self.source is None else labels == self.source
        return chosen if self.target is None else chosen & (labels != self.target)

    def goals(self, labels: Tensor, classes: int) -> Tensor:
        return (labels + 1) % classes if self.target is None else torch.full_like(labels, self.target)

    def hits(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.target is None and not self.to_next:
            return logits.argmax(1) != labels
        return logits.argmax(1) == self.goals(labels, logits.shape[1])


def successes(
    model: Callable[[Tensor], Tensor],
    images: Images,
    trigger: Callable[[Tensor], Tensor],
    aim: Aim,
    device: torch.device,
) -> tuple[int, int]:
    """How many of the victims among these labelled images the trigger sends to their goal, and how many there are."""
    assert images.labels is not None
    victims, hits = images[aim.victims(images.labels)], 0
    for chunk in victims.chunks():
        assert chunk.labels is not None
        hits += int(aim.hits(model(trigger(chunk.pixels(device))).cpu(), chunk.labels).sum())
    return hits, len(victims)
