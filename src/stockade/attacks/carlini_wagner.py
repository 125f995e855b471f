"""The three attacks of Carlini and Wagner, on one loop of Adam."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from stockade.attacks import losses
from stockade.attacks.minimum_norm import Search, require_norm
from stockade.core.classifier import Classifier
from stockade.core.errors import require_positive
from stockade.core.problem import Problem, indices
from stockade.core.threats import per_image


@dataclass(frozen=True, kw_only=True)
class CarliniWagner:
    """Find the smallest perturbation by minimising its size plus c times the margin still missing, searching for c.

    Carlini and Wagner 2017, "Towards evaluating the robustness of neural networks". Options left unset take the
    authors' values for the norm.
    """

    confidence: float = 0.0  # the paper's kappa: the margin, in logits, that a success must reach
    steps: int = 1000  # of Adam, at most, for each value of c
    rate: float | None = None
    first_constant: float | None = None
    rounds: int = 9  # L2 only: how many values of c to try
    abort_early: bool = True  # L2 only: leave a value of c once a tenth of the steps has brought no gain

    norms: ClassVar[tuple[str, ...]] = ("l2", "linf", "l0")
    needs_eps: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_positive(self, "steps", "rate", "first_constant", "rounds")
        require_positive(self, "confidence", or_zero=True)

    def perturb(self, model: Classifier, problem: Problem) -> Tensor:
        require_norm("carlini-wagner", self.norms, problem)
        search = Search.begin(model, problem, self.confidence)
        forms: dict[str, type[_Descent]] = {"l2": _L2, "linf": _Linf, "l0": _L0}
        forms[problem.threat.norm](self, search).run(model)
        return search.closest


class _Iterate(NamedTuple):
    w: Tensor
    offsets: Tensor
    margin_gradient: Tensor  # with respect to the pixels
    objective: Tensor
    solved: Tensor


class _Descent(ABC):
    """Adam on w, where the image is (tanh(w) + 1) / 2, to minimise penalty + c * max(confidence - margin, 0).

    Rows need very different numbers of steps for each c, so each goes through its outer loop at its own pace.
    Every tensor attribute has one entry a row.
    """

    rate: ClassVar[float] = 0.01
    first_constant: ClassVar[float] = 1e-3

    def __init__(self, options: CarliniWagner, search: Search) -> None:
        self.options, self.search = options, search
        self.w = _to_tanh_space(search.problem.clean)
        self.mean, self.mean_square = torch.zeros_like(self.w), torch.zeros_like(self.w)
        self.constant = self.each(options.first_constant or self.first_constant)
        self.age = self.each(0)  # steps since Adam began
        self.steps = self.each(0)  # steps with this constant

    @abstractmethod
    def review(self, iterate: _Iterate) -> Tensor:
        """The outer loop: move on the rows whose round has ended, and say which rows have finished."""

    def penalty(self, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's penalty, and its gradient."""
        return offsets.flatten(1).square().sum(1), 2 * offsets

    def pixels(self, squashed: Tensor) -> Tensor:
        return squashed

    def run(self, model: Classifier) -> None:
        while len(self.search):
            finished = self.review(self._step(model))
            if finished.any():
                left = indices(~finished)
                per_row = {name: value for name, value in vars(self).items() if isinstance(value, Tensor | Search)}
                vars(self).update({name: value[left] for name, value in per_row.items()})

    def each(self, value: float) -> Tensor:
        return self.w.new_full((len(self.w),), value)

    def restart(self, rows: Tensor, w: Tensor) -> None:
        self.w[rows] = w
        for state in (self.mean, self.mean_square, self.age, self.steps):
            state[rows] = 0

    def double_spent_constants(self) -> None:
        spent = self.steps >= self.options.steps
        self.constant = torch.where(spent, 2 * self.constant, self.constant)
        self.steps.masked_fill_(spent, 0)

    def _step(self, model: Classifier) -> _Iterate:
        w, problem = self.w, self.search.problem
        squashed = (2 * w).sigmoid_()  # equals (tanh(w) + 1) / 2
        points = self.pixels(squashed)
        offsets = points - problem.clean
        logits, margin, margin_gradient = model.slope(points, losses.margin(problem))
        missing = (self.options.confidence + self.search.clearance - margin).clamp_min_(0)
        penalty, gradient = self.penalty(offsets)
        gradient.addcmul_(margin_gradient, per_image(self.constant * (missing > 0), w), value=-1)
        gradient.mul_(squashed).mul_(1 - squashed).mul_(2)

        self.age += 1
        self.steps += 1
        self.mean.lerp_(gradient, 0.1)
        self.mean_square.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
        rate = (self.options.rate or self.rate) * (1 - 0.999**self.age).sqrt() / (1 - 0.9**self.age)
        self.w = w.addcdiv(self.mean * per_image(rate, w), self.mean_square.sqrt().add_(1e-8), value=-1)
        solved = self.search.offer(points, logits)
        return _Iterate(w, offsets, margin_gradient, penalty + self.constant * missing, solved)


class _L2(_Descent):
    """Bisect for the least c that succeeds, starting afresh from the clean image for each."""

    def __init__(self, options: CarliniWagner, search: Search) -> None:
        super().__init__(options, search)
        self.low, self.high = self.each(0), self.each(math.inf)
        self.rounds = self.each(0)
        self.succeeded = self.each(0).bool()  # in this round
        self.last_objective = self.each(math.inf)

    def review(self, iterate: _Iterate) -> Tensor:
        self.succeeded |= iterate.solved
        ended = self.steps >= self.options.steps
        if self.options.abort_early:
            due = (self.steps - 1) % max(self.options.steps // 10, 1) == 0
            ended |= due & (iterate.objective > 0.9999 * self.last_objective)
            self.last_objective = torch.where(due, iterate.objective, self.last_objective)
        if ended.any():
            self.high = torch.where(ended & self.succeeded, self.constant, self.high)
            self.low = torch.where(ended & ~self.succeeded, self.constant, self.low)
            following = torch.where(self.high.isfinite(), (self.low + self.high) / 2, 10 * self.constant)
            self.constant = torch.where(ended, following, self.constant)
            self.rounds += ended
            self.succeeded &= ~ended
            self.last_objective.masked_fill_(ended, math.inf)
            rows = indices(ended)
            self.restart(rows, _to_tanh_space(self.search.problem.clean[rows]))
        return self.rounds >= self.options.rounds


class _FirstCrossing(_Descent):
    def review(self, iterate: _Iterate) -> Tensor:
        self.search.closest[self.search.rows] = (self.search.problem.clean + iterate.offsets).clamp(0, 1)
        return iterate.solved | (self.steps > self.options.steps)


def first_crossing(model: Classifier, problem: Problem, constant: float, steps: int) -> Tensor:
    """The L2 attack with one c. Each row stops at its first success, or else keeps its last point."""
    search = Search.begin(model, problem)
    _FirstCrossing(CarliniWagner(steps=steps, first_constant=constant), search).run(model)
    return search.closest


class _Linf(_Descent):
    """Penalise only what exceeds tau, and lower tau after each success."""

    rate, first_constant = 0.005, 1e-5

    def __init__(self, options: CarliniWagner, search: Search) -> None:
        super().__init__(options, search)
        self.tau = self.each(1)
        self.largest_constant = max(20, options.first_constant or 0)

    def penalty(self, offsets: Tensor) -> tuple[Tensor, Tensor]:
        excess = offsets.abs().sub_(per_image(self.tau, offsets)).clamp_min_(0)
        return excess.flatten(1).sum(1), excess.sign().copysign_(offsets)

    def review(self, iterate: _Iterate) -> Tensor:
        rows = indices(iterate.solved & (iterate.objective < 1e-4 * self.constant))
        if len(rows):
            self.tau[rows] = 0.9 * self.tau[rows].minimum(self.search.problem.threat.size(iterate.offsets[rows]))
            self.restart(rows, iterate.w[rows])
        self.double_spent_constants()
        # The authors' code stops at one 8-bit level, which overstates the distance on undefended models.
        return (self.constant > self.largest_constant) | (self.tau <= 2**-16)


class _L0(_Descent):
    """Solve the L2 problem on the pixels that are still free, and freeze the least useful after each success."""

    def __init__(self, options: CarliniWagner, search: Search) -> None:
        super().__init__(options, search)
        self.free = torch.ones_like(self.w[:, :1], dtype=torch.bool, memory_format=torch.contiguous_format)
        self.largest_constant = max(2e6, options.first_constant or 0)

    def pixels(self, squashed: Tensor) -> Tensor:
        return torch.where(self.free, squashed, self.search.problem.clean)

    def review(self, iterate: _Iterate) -> Tensor:
        rows = indices(iterate.solved)
        if len(rows):
            self._freeze(rows, iterate.offsets[rows], iterate.margin_gradient[rows])
            self.restart(rows, iterate.w[rows])
        self.double_spent_constants()
        return (self.constant > self.largest_constant) | (self.search.distance <= 1)

    def _freeze(self, rows: Tensor, offsets: Tensor, gradient: Tensor) -> None:
        free = self.free[rows].flatten(1)
        scores = (offsets * gradient).sum(1).flatten(1) * self.constant[rows, None]
        changed = (offsets.abs().amax(1) > 1e-4).flatten(1).sum(1, keepdim=True)
        scores, order = scores.masked_fill_(~free, math.inf).sort(dim=1, stable=True)
        # The lowest score always goes, and the first that is above 0.01 is the last to.
        count = torch.minimum((scores <= 0.01).sum(1, keepdim=True) + 1, (0.3 * changed.sqrt()).ceil()).clamp_min(1)
        frozen = torch.zeros_like(free).scatter_(1, order, torch.arange(free.shape[1], device=free.device) < count)
        self.free[rows] = (free & ~frozen).view(-1, *self.free.shape[1:])


def _to_tanh_space(pixels: Tensor) -> Tensor:
    # The authors' code starts within 5e-7 of 0 and 1, from where Adam needs hundreds of steps to move a pixel at all.
    return torch.logit(pixels, eps=1e-3) / 2
