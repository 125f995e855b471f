"""The batches of a run. Any of them can be drawn from its number alone."""

import functools

import torch
from torch import Tensor

from stockade.core.images import Images
from stockade.core.noise import Noise
from stockade.core.threats import Linf
from stockade.training.batch import Batch
from stockade.training.course import Course
from stockade.training.shifting import Shift


class Feed:
    """Each rank keeps the same images all along, so what a method remembers about an image stays on one rank."""

    def __init__(self, course: Course) -> None:
        self.course, mine = course, slice(course.ranks.rank, None, course.ranks.size)
        self.images = course.images[mine]
        self.extra = course.extra[mine] if course.extra and course.extra_share else None
        self._order = functools.lru_cache(8)(self._shuffle)

    def __getitem__(self, number: int) -> Batch:
        course, recipe = self.course, self.course.recipe
        epoch, within = divmod(number, course.batches_per_epoch)
        if self.extra is None:
            # Near-equal batches, so that every image is used once an epoch.
            start, stop = (len(self.images) * edge // course.batches_per_epoch for edge in (within, within + 1))
            positions = self._order(len(self.images), epoch)[start:stop]
            pixels, labels = self._read(self.images, positions)
        else:
            size = max(min(recipe.batch_size, len(course.images)) // course.ranks.size, 2)
            extras = min(round(course.extra_share * size), size - 1)
            own, other = self._run(self.images, number, size - extras), self._run(self.extra, number, extras)
            parts = zip(self._read(self.images, own), self._read(self.extra, other), strict=True)
            mingled = self._shuffle(size, -1 - number)
            pixels, labels = (torch.cat(part)[mingled] for part in parts)
            positions = torch.cat([own, other + len(self.images)])[mingled]

        noise = Noise.seeded(
            course.seed_for("noise", number, course.ranks.rank), torch.arange(len(labels)), course.device
        )
        augment = pixels.shape[1] > 1 if recipe.augment is None else recipe.augment
        shift = Shift.drawn(pixels, noise, augment)
        # At full eps from the start, short runs learn one class only.
        ramp = (
            min(course.batches_per_epoch, course.batches / 5) if recipe.ramp is None else recipe.ramp * course.batches
        )
        threat = course.threat or Linf(0)
        return Batch(
            shift(pixels) if augment else pixels,
            labels,
            type(threat)(threat.eps * min((number + 1) / max(ramp, 1), 1)),
            noise,
            positions=positions.to(course.device),
            population=len(self.images) + len(self.extra or ()),
            shift=shift,
            epoch=epoch,
            done=(number + 0.5) / course.batches,
        )

    def _read(self, images: Images, positions: Tensor) -> tuple[Tensor, Tensor]:
        chosen = images[positions]
        assert chosen.labels is not None
        return chosen.pixels(self.course.device), chosen.labels.to(self.course.device)

    def _shuffle(self, count: int, lap: int) -> Tensor:
        seed = self.course.seed_for("order", count, lap, self.course.ranks.rank)
        return torch.randperm(count, generator=torch.Generator().manual_seed(seed))

    def _run(self, images: Images, number: int, size: int) -> Tensor:
        """The `number`th run of `size` positions, in an endless chain of shuffles."""
        first, offset = divmod(number * size, len(images))
        laps = range(first, first + (offset + size) // len(images) + 1)
        return torch.cat([self._order(len(images), lap) for lap in laps])[offset : offset + size]
