"""Square Attack: random search that needs the logits and no gradients."""

import bisect
import functools
import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from stockade.attacks.minimum_norm import require_norm
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.problem import Problem, indices, pick
from stockade.core.threats import TINY, per_image

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


@dataclass(frozen=True, kw_only=True)
class Square:
    """Change one random square of the image at a time, and keep the changes that help.

    Andriushchenko, Croce, Flammarion and Hein 2020, "Square Attack: a query-efficient black-box adversarial attack
    via random search". The L1 form is from Croce and Hein 2021, "Mind the box".
    """

    queries: int = 5000  # for each image, besides one look at the clean image
    p_init: float = 0.8  # the share of the image that the first squares cover
    rescale: bool = True  # fit the schedule that shrinks the squares, made for 10,000 queries, to `queries`

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2", "l1")
    needs_eps: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_positive(self, "queries", "p_init")
        require(self.p_init <= 1, f"Square: p_init is a share of the image, so at most 1, not {self.p_init}.")

    def perturb(self, model: Classifier, problem: Problem) -> Tensor:
        return self.search(model, problem)[0]

    def search(self, model: Classifier, problem: Problem, start: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The best points and their margins. `start`, if given, must be within budget."""
        require_norm("square", self.norms, problem)
        require(problem.threat.bounded, "square needs a budget. Give eps.")
        initial, propose = (_stripes, _set_square) if problem.threat.norm == "linf" else (_tiles, _move_mass)

        best = (problem.clean if start is None else start).clone(memory_format=torch.contiguous_format)
        best_logits = model(best).clone()
        rows = indices(~problem.solved(best_logits))
        active, points = problem[rows], best[rows]
        loss = _loss(active, best_logits[rows]).nan_to_num(-math.inf)
        if start is None:
            loss.fill_(-math.inf)  # so that the paper's first point, proposed at step -1, is always kept

        for step in range(-1 if start is None else 0, self.queries - 1):
            if not len(rows) or problem.threat.eps == 0:
                break
            proposal = initial(active) if step < 0 else propose(active, points, self.side(step, active))
            logits = model(proposal)
            new_loss, solved = _loss(active, logits), active.solved(logits)
            kept = indices((new_loss > loss) | solved)
            if not len(kept):
                continue
            points[kept], loss[kept], best_logits[rows[kept]] = proposal[kept], new_loss[kept], logits[kept]
            if solved.any():
                best[rows[solved]] = points[solved]
                left = indices(~solved)
                rows, active, points, loss = rows[left], active[left], points[left], loss[left]
        best[rows] = points
        return best, problem.margin(best_logits)

    def side(self, step: int, problem: Problem) -> int:
        """The side of the square at this step."""
        height, width = problem.clean.shape[2:]
        halvings = bisect.bisect_left(_HALVINGS, step * 10_000 // self.queries if self.rescale else step)
        side = max(round(math.sqrt(self.p_init / 2**halvings * height * width)), 1)
        if problem.threat.norm != "linf":
            side = max(side | 1, 3)  # odd, so that the pattern has a centre
        return min(side, height, width)


def _loss(problem: Problem, logits: Tensor) -> Tensor:
    return problem.margin(logits) if problem.targets is None else pick(logits.log_softmax(1), problem.targets)


def _stripes(problem: Problem) -> Tensor:
    _, channels, _, width = problem.clean.shape
    return (problem.clean + problem.threat.eps * problem.noise.signs(channels, 1, width)).clamp_(0, 1)


def _set_square(problem: Problem, points: Tensor, side: int) -> Tensor:
    """The Linf proposal: one square goes to +eps or -eps in each channel."""
    draws = problem.noise.uniform(2 + points.shape[1], 1)  # one call, since each has a fixed cost
    cells = _cells(draws[:, :2], side, points)
    clean = problem.clean.flatten(2).gather(2, cells)
    offsets = torch.where(draws[:, 2:] < 0.5, -problem.threat.eps, problem.threat.eps)
    # A square that is there already would waste the query, so it takes the opposite signs.
    change = (clean + offsets).clamp_(0, 1).sub_(points.flatten(2).gather(2, cells)).abs_().amax((1, 2), keepdim=True)
    square = clean.add_(torch.where(change < 1e-7, -offsets, offsets)).clamp_(0, 1)
    return points.flatten(2).scatter(2, cells, square).view_as(points)


def _tiles(problem: Problem) -> Tensor:
    """Patterns of random sign, five to the shorter side of the image."""
    _, channels, height, width = problem.clean.shape
    side = max(min(height, width) // 5, 1)
    down, across = height // side, width // side
    patterns = _patterns(side, problem.threat.order, problem.clean.device)[problem.noise.integers(2, 1, down, across)]
    tiles = patterns.unflatten(-1, (side, side)) * problem.noise.signs(channels, down, across, 1, 1)
    grid = tiles.transpose(3, 4).reshape(-1, channels, down * side, across * side)
    offsets = problem.clean.new_zeros(problem.clean.shape)
    top, left = height % side // 2, width % side // 2
    offsets[:, :, top : top + down * side, left : left + across * side] = grid
    return _spend_budget(problem, offsets)


def _move_mass(problem: Problem, points: Tensor, side: int) -> Tensor:
    """The L2 and L1 proposal: one square is cleared, and its share of the budget goes to a pattern in another."""
    channels, order = points.shape[1], problem.threat.order
    draws = problem.noise.uniform(5 + channels, 1)
    filled, cleared = _cells(draws[:, :2], side, points), _cells(draws[:, 2:4], side, points)
    pattern = _patterns(side, order, points.device)[(draws[:, 4] < 0.5).long()] * torch.where(draws[:, 5:] < 0.5, -1, 1)

    def mass(values: Tensor) -> Tensor:
        return (values.square() if order == 2 else values.abs()).sum(2, keepdim=True)

    def unit(values: Tensor) -> Tensor:
        return values / (mass(values) ** (1 / order)).clamp_min_(1e-12)

    offsets = (points - problem.clean).flatten(2)
    unspent = (problem.threat.eps**order - mass(offsets).sum(1, keepdim=True)).clamp_min_(0)
    old = offsets.gather(2, filled)
    freed = mass(old) + mass(offsets.scatter_(2, filled, 0.0).gather(2, cleared))  # counts an overlap once
    size = (freed + unspent / channels) ** (1 / order)
    if order == 1:
        size *= channels  # as in the authors' code: the projection then takes the excess from the smallest entries
    offsets.scatter_(2, cleared, 0.0).scatter_(2, filled, unit(pattern + unit(old)) * size)
    return _spend_budget(problem, offsets.view_as(points))


def _spend_budget(problem: Problem, offsets: Tensor) -> Tensor:
    if problem.threat.norm == "l1":
        return problem.project(problem.clean + offsets)
    scale = problem.threat.eps / problem.threat.size(offsets).clamp_min(math.sqrt(TINY))
    return offsets.mul_(per_image(scale, offsets)).add_(problem.clean).clamp_(0, 1)


def _cells(draws: Tensor, side: int, images: Tensor) -> Tensor:
    """Indices (N, C, side * side) into flattened channels, of the squares that uniform draws (N, 2, 1) place."""
    _, channels, height, width = images.shape
    top, left = (draws[:, :1] * (height - side + 1)).long(), (draws[:, 1:] * (width - side + 1)).long()
    return (left.add_(top, alpha=width) + _first_square(side, width, images.device)).expand(-1, channels, -1)


@functools.lru_cache(maxsize=16)
def _first_square(side: int, width: int, device: torch.device) -> Tensor:
    steps = torch.arange(side, device=device)
    return (steps[:, None] * width + steps).flatten()


@functools.lru_cache(maxsize=16)
def _patterns(side: int, order: float, device: torch.device) -> Tensor:
    """A peak above a trough, and its transpose, flattened and of norm 1. The L1 form is the sharper."""

    def peak(height: int) -> Tensor:
        down, across = ((torch.arange(length, device=device) - length // 2).abs() for length in (height, side))
        rings = torch.arange(1, side // 2 + 2, device=device).float() ** (-2 if order == 2 else -4)
        values = rings.flip(0).cumsum(0).flip(0)[torch.maximum(down[:, None], across)]
        return values / torch.linalg.vector_norm(values, order)

    pattern = torch.cat([peak(side // 2), -peak(side - side // 2)])
    return torch.stack([pattern, pattern.T]).flatten(1) / torch.linalg.vector_norm(pattern, order)
