"""Tests, on a sample of the images that held, of whether the model's gradients can be trusted."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stockade.attacks import losses, unmasking
from stockade.attacks.losses import Loss
from stockade.attacks.square import Square
from stockade.auditing.blind import search_blind
from stockade.auditing.schedule import OPENING
from stockade.auditing.search import Case
from stockade.core.classifier import Classifier
from stockade.core.problem import Problem, without
from stockade.core.progress import OutOfTime

_COARSE = 2 / 255  # enough to span a few steps of an 8-bit staircase


class Guide(NamedTuple):
    """The source of gradients for the search."""

    model: Classifier
    repair: str | None  # which repair of masked gradients it is, if any
    faithful: bool  # whether its gradients predict how the model's output moves


def best_guide(case: Case, truth: Classifier, tuned: Classifier) -> Guide:
    rows = case.sample()
    problem, exact = case.problem[rows], replace(tuned, rough_forward=None)
    with case.log.stage("Self-check: can the gradients be trusted?", len(rows)):
        probe = _Probe(truth, problem, case.found.point[rows])
        plain = probe.gradient(exact)
        repairs = _repairs(exact, probe, plain)
        if not probe.is_useful(plain):
            repairs["steep"] = unmasking.blurred(exact, probe.reach)
        # bfloat16 can be too coarse for a small budget.
        if tuned.rough_forward and _gain(truth, exact, problem, 2) > 1.1 * _gain(truth, tuned, problem, 2):
            tuned = exact
        if repairs:
            gains = {name: _gain(truth, view, problem, 8) for name, view in repairs.items()}
            best = max(gains, key=lambda name: gains[name])
            if gains[best] > 1.02 * _gain(truth, tuned, problem, 8):
                return Guide(repairs[best], best, probe.is_useful(probe.gradient(repairs[best])))
        return Guide(tuned, None, probe.is_true(plain))


class _Probe:
    """Gradients beside finite differences, near the best points so far but off the 8-bit grid."""

    def __init__(self, truth: Classifier, problem: Problem, points: Tensor) -> None:
        eps, values = problem.threat.eps, points[0].numel()
        # About what the budget allows if it is spread over every pixel, but no more than a smooth model bears.
        reach = min({"linf": eps, "l2": eps / values**0.5}.get(problem.threat.norm, _COARSE), _COARSE)
        self.truth, self.noise, self.reach = truth, problem.noise, reach
        self.points = (points + (self.noise.uniform(*points.shape[1:]) - 0.5) / 255).clamp(_COARSE, 1 - _COARSE)
        rivals = without(truth(self.points), problem.labels).argmax(1)
        self.loss: Loss = losses.rival_margin(problem.labels, rivals)

    def gradient(self, view: Classifier) -> Tensor:
        return view.slope(self.points, self.loss).gradient

    def is_true(self, gradient: Tensor) -> bool:
        """Whether no path through the model is missing from it. Very deep networks need the finer step."""
        return any(self._predicts(gradient, levels / 255, tolerance=0.3) for levels in (0.05, 0.005))

    def is_useful(self, gradient: Tensor) -> bool:
        """Whether it says anything about a step of real size."""
        return self._predicts(gradient, self.reach, tolerance=0.6)

    def _predicts(self, gradient: Tensor, size: float, tolerance: float) -> bool:
        if self.truth.random:  # its differences would be all noise
            return True
        measured, predicted = [], []
        for _ in range(math.ceil(12 / len(self.points))):
            step = size * self.noise.signs(*self.points.shape[1:])
            measured.append((self.loss(self.truth(self.points + step)) - self.loss(self.truth(self.points - step))) / 2)
            predicted.append((gradient * step).flatten(1).sum(1))
        change = torch.cat(measured)
        return bool((change - torch.cat(predicted)).abs().sum() <= tolerance * change.abs().sum())


def _repairs(model: Classifier, probe: _Probe, plain: Tensor) -> dict[str, Classifier]:
    """The repairs that change this model's gradient, and so might help."""
    views = {
        "rounding": unmasking.straight_through(model),
        "detached": unmasking.reconnected(model),
        "preprocessing": unmasking.bridged(model),
    }
    useful, seen = {}, [plain]
    for name, view in views.items():
        try:
            gradient = probe.gradient(view)
        except OutOfTime:
            raise
        except Exception:  # a repair may not suit the model's code
            continue
        if gradient.any() and all(_alignment(gradient, other) < 0.98 for other in seen):
            useful[name] = view
            seen.append(gradient)
    return useful


def _alignment(first: Tensor, second: Tensor) -> float:
    return float(F.cosine_similarity(first.flatten(1).double(), second.flatten(1).double(), eps=1e-200).mean())


def _gain(truth: Classifier, view: Classifier, problem: Problem, steps: int) -> float:
    """How far a short search with these gradients moves the true margin. It runs on past the boundary."""
    climb = replace(OPENING, steps=steps, keep="last")
    points = climb.run(truth, view, problem, losses.margin(problem), problem.clean).point
    gains = problem.margin(truth(points)) - problem.margin(truth(problem.clean))
    return float(gains.nan_to_num(0.0, 0.0, 0.0).clamp_min(0).mean())


def square_rivals_gradients(case: Case, model: Classifier) -> bool:
    """Whether a few blind queries gain about as much as all the gradients did, on a quarter of a sample."""
    rows = case.sample()
    problem, reached = case.problem[rows], case.found.loss[rows]
    start = problem.margin(model(problem.clean))
    blind = search_blind(case, model, rows, Square(queries=16, rescale=False), stage="Self-check: gradient-free search")
    return bool((blind - start >= 0.9 * (reached - start)).float().mean() >= 0.25)
