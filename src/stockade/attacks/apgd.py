"""Auto-PGD: projected ascent that finds its own step size."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from stockade.attacks import losses
from stockade.attacks.ascent import Found, Rule, Walk, ascend, best_of, where_rows
from stockade.attacks.losses import Loss
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.problem import Problem, indices, without
from stockade.core.threats import L1, per_image


@dataclass(frozen=True, kw_only=True)
class Apgd:
    """PGD with momentum and a step size that halves itself when progress stalls.

    With `targets` above 0 it aims at that many wrong classes in turn, likeliest first, and any wrong answer is a
    success. DLR needs 3 classes and its targeted form 4; with fewer the plain margin stands in. In L1,
    `shrinking` spends 30%, 30% and 40% of the steps at 3, 2 and 1 times eps. Croce and Hein 2020 and 2021.
    """

    steps: int = 100
    loss: Literal["ce", "dlr"] = "ce"
    targets: int = 0
    restarts: int = 1
    shrinking: bool = True

    def __post_init__(self) -> None:
        require_positive(self, "steps", "restarts")
        require_positive(self, "targets", or_zero=True)
        require(self.loss in ("ce", "dlr"), f"apgd: loss must be ce or dlr, not {self.loss!r}.")

    def perturb(self, model: Classifier, problem: Problem) -> Tensor:
        aims = self._losses(model, problem)

        def run(number: int, rows: Tensor) -> Found:
            return self._run(model, problem[rows], aims[number // self.restarts][rows])

        return best_of(problem, len(aims) * self.restarts, run).point

    def _losses(self, model: Classifier, problem: Problem) -> list[Loss]:
        if self.targets:
            require(problem.targets is None, "apgd: give either its `targets` option or --target, not both.")
            logits = model(problem.clean)
            rivals = without(logits, problem.labels).topk(min(self.targets, logits.shape[1] - 1)).indices.unbind(1)
        elif problem.targets is not None:
            rivals = (problem.targets,)
        else:
            return [losses.cross_entropy(problem) if self.loss == "ce" else losses.dlr(problem)]
        if self.loss == "ce":
            return [losses.cross_entropy(replace(problem, targets=rival)) for rival in rivals]
        return [losses.rival_dlr(problem.labels, rival) for rival in rivals]

    def _run(self, model: Classifier, problem: Problem, loss: Loss) -> Found:
        threat, shape = problem.threat, problem.clean.shape[1:]
        if threat.norm != "l1":
            offset = 2 * problem.noise.uniform(*shape) - 1 if threat.norm == "linf" else problem.noise.normal(*shape)
            start = problem.project(problem.clean + threat.eps * offset / per_image(threat.size(offset), offset))
            return ascend(model, problem, start, loss, halving_steps(self.steps), self.steps)

        early = math.ceil(0.3 * self.steps) if self.shrinking and self.steps >= 3 else 0
        point, warm = problem.clean + problem.noise.normal(*shape), False
        for scale in (3, 2) if early else ():
            wide = replace(problem, threat=L1(scale * threat.eps))
            rule = sparse_steps(early, warm)
            point, warm = ascend(model, wide, wide.project(point), loss, rule, early, keep="best").point, True
        steps = self.steps - 2 * early
        return ascend(model, problem, problem.project(point), loss, sparse_steps(steps, warm), steps)


def checkpoints(steps: int) -> dict[int, int]:
    """The steps at which the step size is reviewed, each with the number of steps since the last review."""
    gaps, gap = {}, max(int(0.22 * steps), 1)
    at = gap
    while at <= steps:
        gaps[at] = gap
        gap = max(gap - max(int(0.03 * steps), 1), int(0.06 * steps), 1)
        at += gap
    return gaps


def _remember_best(walk: Walk) -> None:
    memory = walk.memory
    if walk.step == 0:
        memory.update(best_point=walk.point.clone(), best_gradient=walk.gradient.clone(), best_loss=walk.loss.clone())
    rows = indices(walk.loss > memory["best_loss"])
    for name, value in (("best_point", walk.point), ("best_gradient", walk.gradient), ("best_loss", walk.loss)):
        memory[name].index_copy_(0, rows, value.index_select(0, rows))


def _return_to_best(walk: Walk, rows: Tensor) -> None:
    walk.point = where_rows(rows, walk.memory["best_point"], walk.point)
    walk.gradient = where_rows(rows, walk.memory["best_gradient"], walk.gradient)


def halving_steps(steps: int) -> Rule:
    """The Linf and L2 rule."""
    reviews = checkpoints(steps)

    def rule(walk: Walk) -> Tensor:
        memory, problem = walk.memory, walk.problem
        _remember_best(walk)
        if walk.step == 0:
            memory.update(previous=walk.point, last_loss=walk.loss, reviewed_loss=walk.loss)
            memory.update(size=torch.full_like(walk.loss, 2 * problem.threat.eps), rises=torch.zeros_like(walk.loss))
            memory["halved"] = torch.ones_like(walk.loss, dtype=torch.bool)
        memory.update(rises=memory["rises"] + (walk.loss > memory["last_loss"]), last_loss=walk.loss)
        if walk.step in reviews:
            swinging = memory["rises"] <= 0.75 * reviews[walk.step]
            halve = swinging | (~memory["halved"] & (memory["best_loss"] <= memory["reviewed_loss"]))
            memory.update(size=torch.where(halve, memory["size"] / 2, memory["size"]), halved=halve)
            memory.update(rises=torch.zeros_like(walk.loss), reviewed_loss=memory["best_loss"].clone())
            _return_to_best(walk, halve)

        direction = problem.threat.direction(walk.gradient)
        point = problem.project(walk.point.addcmul(direction, per_image(memory["size"], direction)))
        if walk.step > 0:
            point = problem.project(walk.point.lerp(point, 0.75).add_(walk.point - memory["previous"], alpha=0.25))
        memory["previous"] = walk.point
        return point

    return rule


def sparse_steps(steps: int, warm: bool) -> Rule:
    """The L1 rule. A warm start takes its sparsity from the starting point."""

    def rule(walk: Walk) -> Tensor:
        memory, problem, threat = walk.memory, walk.problem, walk.problem.threat
        assert isinstance(threat, L1)
        _remember_best(walk)
        if walk.step % max(int(0.04 * steps), 1) == 0:
            changed = (memory["best_point"] != problem.clean).flatten(1).sum(1).float()
            count = changed / 1.5
            if walk.step == 0:
                size = torch.full_like(changed, threat.eps)
                if not warm:
                    changed = torch.full_like(changed, walk.point[0].numel())
                    count = 0.2 * changed
            else:
                sparser = changed < 0.95 * memory["changed"]
                size = torch.where(sparser, threat.eps, (memory["size"] / 1.5).clamp_min(threat.eps / 10))
                _return_to_best(walk, sparser)
            memory.update(changed=changed, count=count.ceil().long(), size=size)
        direction = threat.direction(walk.gradient, memory["count"])
        return problem.project(walk.point.addcmul(direction, per_image(memory["size"], direction)))

    return rule
