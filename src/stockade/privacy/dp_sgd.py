"""Differentially private SGD."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stockade.backdoors.encoders.adapter import is_encoder
from stockade.core.errors import require, require_positive
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.core.noise import Noise
from stockade.privacy import secret
from stockade.privacy.accounting import Budget, calibrate
from stockade.privacy.clipping import Clipper, choose_clipper
from stockade.privacy.features import lone_head, new_head, read_features
from stockade.privacy.guarantee import Private, Release
from stockade.privacy.probes import noise_images
from stockade.training.batch import Batch
from stockade.training.course import Course
from stockade.training.learner import Learner
from stockade.training.loop import fit
from stockade.training.recipe import Recipe
from stockade.training.shifting import Shift

_LENGTH = 64  # of an encoder's features while its head learns, so that most gradients are clipped


@dataclass(frozen=True, eq=False)
class Plan:
    images: Images  # this rank's share of the private ones
    clipper: Clipper
    budget: Budget
    expected: float  # images in a sample, over all ranks
    augment: bool


@dataclass(frozen=True, kw_only=True)
class DpSgd(Private):
    """Differential privacy for any network: clip each image's gradient, sum them over a Poisson sample, and add noise.

    The noise is the least that the accountant allows for `epsilon` and `delta`. Abadi et al. 2016.
    """

    epsilon: float = 3
    delta: float = 1e-5
    clip: float = 1
    copies: int = 1  # augmented forms of each image, whose gradients are averaged before clipping
    head_only: bool = False  # freeze a pretrained network, and train a new linear head on its features
    population: int | None = None  # the number of images, as it may be made public. By default the true one
    recipe: ClassVar = Recipe(batch_size=512, schedule="triangle", peak=0.05, weight_decay=0, augment=False)
    network: ClassVar = "scatter-net"

    def __post_init__(self) -> None:
        require_positive(self, "epsilon", "clip", "copies", "population")
        require(0 < self.delta < 0.5, f"dp-sgd: delta is a small chance, such as 1e-5, not {self.delta}.")

    @property
    def takes_encoder(self) -> bool:
        return self.head_only

    def release(self, model: Model, course: Course, changes: dict[str, Any]) -> Release:
        images, device, augment = course.images, course.device, changes.get("augment", self.copies > 1)
        require(augment or self.copies == 1, "dp-sgd: without augmentation all copies are the same. Leave one out.")
        learning: nn.Module = model
        if probing := is_encoder(model):
            require(not augment, "dp-sgd reads an encoder's features once, so it takes no copies and no --augment.")
            images = read_features(model, images, device, _LENGTH)
            learning = nn.Sequential(nn.Flatten(), head := new_head(model, images.shape[0], course.classes, device))
        elif not augment and (parts := lone_head(model, noise_images(images.shape, 2).pixels(device))):
            images, learning = read_features(parts[0], images, device), nn.Sequential(nn.Flatten(), parts[1])

        count, ranks, linear = self.population or len(images), course.ranks, learning is not model
        recipe = replace(replace(self.recipe, batch_size=4096, epochs=40) if linear else self.recipe, **changes)
        samples = math.ceil(count / recipe.batch_size)  # in an epoch
        budget = ranks.share(calibrate(self.epsilon, self.delta, 1 / samples, math.ceil(recipe.epochs * samples)))
        rate = self._rate(recipe, budget, count / samples, linear, course.pretrained)
        recipe = replace(recipe, rate=changes.get("rate", rate), augment=augment)
        clipper = choose_clipper(learning, images.shape, self.copies, device)
        plan = Plan(images[ranks.rank :: ranks.size], clipper, budget, count / samples, augment)

        # The loop gets blanks, so that nothing which it counts, logs or saves comes from the private images.
        blanks = Images.of(torch.zeros(2 * ranks.size * samples, 1, 1, 1), torch.zeros(2 * ranks.size * samples).long())
        idle = replace(recipe, batch_size=2 * ranks.size, augment=False)
        # A run may go on only with the noise that it began with, whatever has changed in the accountant.
        require(
            course.store.once("budget", lambda: asdict(budget)) == asdict(budget),
            "The accountant gives another noise than when this run began. Resume it with the versions of that time.",
        )
        history = fit(
            learning, replace(course, images=blanks, recipe=idle, budget=budget.steps, prepared={"plan": plan})
        )
        if probing:
            head.weight.data *= _LENGTH
        history = replace(history, images=round(history.batches * plan.expected), epochs=[])
        notes = ["The looser RDP accountant was used, for want of a PRV bound."] * (budget.accountant == "rdp")
        how = {"clip": self.clip, "gradients": clipper.way, "bfloat16": clipper.bfloat16}
        guarantee = asdict(budget) | {"neighbours": "add or remove one image", "images": count} | how
        return Release(guarantee, history, recipe, notes)

    def _rate(self, recipe: Recipe, budget: Budget, expected: float, linear: bool, pretrained: bool) -> float:
        """The rate at which all the noise together moves a weight by a set distance."""
        distance, most = (0.25, 4) if linear else (0.01, 0.05) if pretrained else (0.12, 0.5)
        if recipe.optimiser != "sgd":
            return most / 100
        momentum = 10  # how many times a step counts
        drift = momentum * budget.noise_multiplier * math.sqrt(budget.steps) / expected
        return min(distance / drift, most) / self.clip

    def step(self, learner: Learner, batch: Batch) -> Tensor:
        plan, ranks = batch.prepared["plan"], learner.course.ranks
        total = self.clipped_sum(plan).double()
        # The loop takes the mean over the ranks, so the first adds the noise for all.
        total = (self.noisy(total, plan) if ranks.leads else total) * (ranks.size / plan.expected)
        for weight, gradient in zip(
            learner.weights, total.split([one.numel() for one in learner.weights]), strict=True
        ):
            weight.grad = gradient.view(weight.shape).to(weight.dtype)
        learner.update()
        learner.settle()
        return batch.clean.new_zeros(())  # the loss is private

    def clipped_sum(self, plan: Plan) -> Tensor:
        drawn = plan.images[secret.poisson_sample(len(plan.images), plan.budget.sample_rate)]
        return plan.clipper.total(self._records(drawn, plan), self.clip)

    def noisy(self, total: Tensor, plan: Plan) -> Tensor:
        return total + plan.budget.noise_multiplier * self.clip * secret.gaussian(len(total), total.device)

    def _records(self, drawn: Images, plan: Plan) -> Iterator[tuple[Tensor, Tensor]]:
        device = plan.clipper.weights[0].device
        for start in range(0, len(drawn), plan.clipper.size):
            chunk = drawn[start : start + plan.clipper.size]
            assert chunk.labels is not None
            pixels = chunk.pixels(device)
            if plan.augment:
                pixels = pixels.repeat_interleave(self.copies, 0)
                # Fresh keys, since a shift that followed from the place in the batch would depend on the others.
                keys = (secret.uniform(len(pixels)) * 2**52).long()
                pixels = Shift.drawn(pixels, Noise.seeded(0, keys, device))(pixels)
            yield pixels.unflatten(0, (len(chunk), -1)), chunk.labels.to(device)
