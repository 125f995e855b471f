"""The one-pixel attack: differential evolution that needs the logits and no gradients."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from stockade.attacks.minimum_norm import log_odds, require_norm
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.noise import Noise
from stockade.core.problem import Problem, indices


@dataclass(frozen=True, kw_only=True)
class OnePixel:
    """Evolve the places and colours of a few pixels until the class changes.

    Su, Vargas and Sakurai 2019, "One pixel attack for fooling deep neural networks".
    """

    pixels: int | None = None  # eps if there is a budget, or else 1
    population: int = 400
    generations: int = 100
    scale: float = 0.5  # the paper's F

    norms: ClassVar[tuple[str, ...]] = ("l0",)
    needs_eps: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_positive(self, "pixels", "scale")
        require_positive(self, "generations", or_zero=True)
        require(self.population >= 3, "OnePixel: each child has three parents, so population must be 3 or more.")

    def perturb(self, model: Classifier, problem: Problem) -> Tensor:
        require_norm("one-pixel", self.norms, problem)
        best, pixels = problem.clean.clone(), self._pixel_count(problem)
        if not pixels:
            return best
        unsolved = indices(~problem.solved(model(problem.clean)))
        # A population with many pixels is larger than its image, so few rows have one at a time.
        group = max(2**20 // (self.population * pixels), 1)
        for first in range(0, len(unsolved), group):
            rows = unsolved[first : first + group]
            best[rows] = self._evolve(model, problem[rows], pixels)
        return best

    def _pixel_count(self, problem: Problem) -> int:
        eps = problem.threat.eps
        pixels = self.pixels or (math.floor(eps) if problem.threat.bounded else 1)
        require(pixels <= eps, f"one-pixel: {pixels} pixels exceed the budget of {eps:g}. Lower pixels, or raise eps.")
        return min(pixels, problem.clean.shape[2:].numel())

    def _evolve(self, model: Classifier, problem: Problem, pixels: int) -> Tensor:
        """A member is `pixels` tuples of row, column and one value a channel, all scaled to [0, 1]."""
        best, rows = problem.clean.clone(), torch.arange(len(problem), device=problem.clean.device)
        places = problem.noise.uniform(self.population, pixels, 2)
        colours = 0.5 + 0.5 * problem.noise.normal(self.population, pixels, best.shape[1])
        members = torch.cat([places, colours.clamp_(0, 1)], 3)
        fitness = _fitness(model, problem, members)
        for generations_left in range(self.generations, -1, -1):
            top, fittest = fitness.max(1)
            best[rows] = _paint(problem.clean, members[torch.arange(len(rows), device=rows.device), fittest])
            left = indices(top < math.inf)
            if not len(left) or not generations_left:
                break
            rows, problem, members, fitness = rows[left], problem[left], members[left], fitness[left]

            first, second, third = (
                members.take_along_dim(parent[:, :, None, None], 1)
                for parent in parents(problem.noise, self.population)
            )
            children = (first + self.scale * (second - third)).clamp_(0, 1)
            child_fitness = _fitness(model, problem, children)
            members = torch.where((child_fitness > fitness)[:, :, None, None], children, members)
            fitness = fitness.maximum(child_fitness)
        return best


def parents(noise: Noise, population: int) -> tuple[Tensor, Tensor, Tensor]:
    """Three distinct random members for each child."""
    first, second, third = (noise.integers(population - taken, population) for taken in range(3))
    second += second >= first
    third += third >= first.minimum(second)
    third += third >= first.maximum(second)
    return first, second, third


def _fitness(model: Classifier, problem: Problem, members: Tensor) -> Tensor:
    """Higher is fitter, and a success is infinite."""
    owners = torch.arange(len(problem), device=members.device).repeat_interleave(members.shape[1])
    scores = []
    for rows, batch in zip(owners.split(model.batch_size), members.flatten(0, 1).split(model.batch_size), strict=True):
        part = problem[rows]
        logits = model(_paint(part.clean, batch))
        score = -log_odds(logits, part.labels) if part.targets is None else log_odds(logits, part.targets)
        scores.append(score.nan_to_num(-math.inf).masked_fill_(part.solved(logits), math.inf))
    return torch.cat(scores).view(members.shape[:2])


def _paint(images: Tensor, members: Tensor) -> Tensor:
    """Each image, with the pixels of its member overwritten."""
    count, _, height, width = images.shape
    painted, rows = images.clone(), torch.arange(count, device=images.device)
    down, across = (
        (members[:, :, axis] * size).long().clamp_max_(size - 1) for axis, size in enumerate((height, width))
    )
    for pixel in range(members.shape[1]):  # in turn, so that the later of two tuples for one place wins on any device
        painted[rows, :, down[:, pixel], across[:, pixel]] = members[:, pixel, 2:]
    return painted
