"""One short gradient search, as a value. The audit is a schedule of these."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from stockade.attacks.ascent import Found, Keep, Until, Walk, ascend, inward
from stockade.attacks.losses import Loss
from stockade.attacks.unmasking import Softening
from stockade.core.classifier import Classifier
from stockade.core.problem import Problem
from stockade.core.threats import TINY, per_image, unit

_FINAL_SOFTNESS = 0.004


@dataclass(frozen=True, kw_only=True)
class Climb:
    """Steps that shrink to nothing along a half cosine.

    With `softness`, ReLUs start with that width of sigmoid slope and sharpen as the steps shrink. The early steps
    then follow a smoothed loss, past the local peaks and flat regions that adversarial training leaves.
    """

    name: str
    steps: int
    start: Literal["clean", "best", "random"]
    size: float = 1.0  # the first step, in units that suit the norm
    momentum: float = 0.0
    softness: float = 0.0
    roam: float = 1.0  # in L1 and L2, first climb in a ball this many times larger, to find the pixels that matter
    keep: Keep = "first-success"
    exact: bool = False  # float32 even where there is a faster twin

    def run(self, truth: Classifier, guide: Classifier, problem: Problem, loss: Loss, best: Tensor) -> Found:
        """Follow the gradients of `guide`, and confirm successes on `truth`."""
        guide, threat = guide if self.exact else guide.rough, problem.threat
        climb, start = self, self._start(problem, best)
        if self.roam > 1 and threat.norm != "linf":
            wide = replace(problem, threat=type(threat)(self.roam * threat.eps))
            start = problem.project(self._ascend(truth, guide, wide, loss, start, "last").point)
            climb = replace(self, softness=0)
        found = climb._ascend(truth, guide, problem, loss, start, self.keep)
        if truth.random:  # the highest of many noisy scores flatters its point
            found.loss = loss(replace(truth, draws=4 * truth.draws)(found.point))
        return found

    def follow(
        self, guide: Classifier, problem: Problem, loss: Loss, best: Tensor | None = None, until: Until | None = None
    ) -> Tensor:
        """The last points, where the caller does all the testing."""
        start = self._start(problem, problem.clean if best is None else best)
        return self._ascend(guide, guide, problem, loss, start, "last", until).point

    def _start(self, problem: Problem, best: Tensor) -> Tensor:
        if self.start == "random":
            return problem.threat.random_point(problem.clean, problem.noise)
        return best if self.start == "best" else problem.clean

    def _ascend(
        self,
        truth: Classifier,
        guide: Classifier,
        problem: Problem,
        loss: Loss,
        start: Tensor,
        keep: Keep,
        until: Until | None = None,
    ) -> Found:
        softening = Softening(self.softness)

        def rule(walk: Walk) -> Tensor:
            if self.softness:
                softening.width *= (_FINAL_SOFTNESS / self.softness) ** (1 / self.steps)
            return self._step(walk, self.size * (1 + math.cos(math.pi * walk.step / self.steps)) / 2)

        guide = softening.applied_to(guide) if self.softness else guide
        return ascend(truth, problem, start, loss, rule, self.steps, keep=keep, guide=guide, until=until)

    def _step(self, walk: Walk, size: float) -> Tensor:
        problem, eps, norm = walk.problem, walk.problem.threat.eps, walk.problem.threat.norm
        heading = walk.gradient if norm == "linf" else inward(walk)
        if self.momentum:
            heading = unit(heading, 2).add_(walk.memory.get("heading", 0), alpha=self.momentum)
            walk.memory["heading"] = heading
        if norm == "linf":
            return problem.project(walk.point.add(heading.sign(), alpha=size * eps))
        if norm == "l2":
            return _project_l2(problem, walk.point.add(unit(heading, 2), alpha=2 * size * eps))
        # A dense step, which the projection makes sparse. No L1 offset is longer than this root in L2.
        return problem.project(walk.point.add(unit(heading, 2), alpha=4 * size * min(eps, math.sqrt(eps))))


def _project_l2(problem: Problem, points: Tensor) -> Tensor:
    """Project, then spend on the free pixels the budget that clipping to [0, 1] took from the others."""
    clean, threat = problem.clean, problem.threat
    offsets = points - clean
    scale = (threat.eps / threat.size(offsets).clamp_min(TINY)).clamp_max(1)
    scaled = offsets * per_image(scale, offsets)
    clipped = torch.clamp(scaled, -clean, 1 - clean)
    spare = (threat.eps**2 * (1 - 2e-6) - threat.size(clipped) ** 2).clamp_min(0)
    free = threat.size(clipped.mul_(clipped == scaled)) ** 2
    scale = (scale * (1 + spare / free.clamp_min(1e-20)).sqrt()).clamp_max(1)
    return torch.addcmul(clean, offsets, per_image(scale, offsets)).clamp_(0, 1)
